//! Rewrites the dependencies on a job that is rerun, since Slurm never evaluates a failed one again. It is pure.

use super::record::RunId;
use crate::model::indices::expand_indices;
use crate::model::{Job, Phase, State, Text};
use std::collections::{BTreeMap, BTreeSet};

/// Keeps `Dependency=` below the kernel's limit on one argument.
const MAX_DEPENDENCY_LENGTH: usize = 100_000;

/// A job, or tasks of an array, that are rerun.
pub struct RerunParent<'a> {
    pub id: &'a str,
    pub tasks: BTreeSet<u32>,
    /// The new job's id, if it was submitted again.
    pub new_id: Option<&'a str>,
    /// A task that is not rerun may have failed and been purged.
    pub may_have_purged_failures: bool,
}

/// The pending jobs that depend on `parent`, by their new dependency. Those under `None` cannot be repaired.
pub fn plan_repairs(parent: &RerunParent, jobs: &BTreeMap<Text, Job>) -> BTreeMap<Option<String>, Vec<RunId>> {
    let mut rewritten = BTreeMap::new();
    let mut repairs: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for job in jobs.values().filter(|job| job.state.get_phase() == Phase::Pending) {
        let Some(dependency) = job.submission.dependency.as_deref() else { continue };
        if !parse_dependency(dependency).any(|term| parent.needs_repair(&term)) {
            continue;
        }
        let repaired = rewritten.entry(dependency).or_insert_with(|| parent.rewrite_dependency(dependency, jobs));
        let runs = repairs.entry(repaired.clone()).or_default();
        match &job.array_task_id {
            Some(tasks) => {
                runs.extend(expand_indices(tasks).map(|task| RunId { task: Some(task), ..RunId::from_job(job) }))
            }
            None => runs.push(RunId::from_job(job)),
        }
    }
    repairs
}

/// Whether a job waits for the success of every task of the array `parent_id`.
pub fn has_array_dependent(parent_id: &str, jobs: &BTreeMap<Text, Job>) -> bool {
    let dependencies = jobs.values().filter_map(|job| job.submission.dependency.as_deref());
    dependencies.flat_map(parse_dependency).any(|term| term.id == parent_id && term.is_on_entire_array())
}

/// One part of a dependency, such as `afterok:7_3(failed)`.
struct Term<'a> {
    /// Without the status.
    text: &'a str,
    kind: &'a str,
    id: &'a str,
    /// An index, or `*`.
    task: Option<&'a str>,
    has_failed: bool,
}

impl Term<'_> {
    fn is_on_entire_array(&self) -> bool {
        self.kind == "afterok" && self.task == Some("*")
    }
}

fn parse_dependency(dependency: &str) -> impl Iterator<Item = Term<'_>> {
    dependency.split([',', '?']).map(|term| {
        let (text, status) = term.split_once('(').unwrap_or((term, ""));
        let (kind, target) = text.split_once(':').unwrap_or((text, ""));
        let (id, task) = target.split_once('_').map_or((target, None), |(id, task)| (id, Some(task)));
        Term { text, kind, id, task, has_failed: status == "failed)" }
    })
}

impl RerunParent<'_> {
    fn needs_repair(&self, term: &Term) -> bool {
        let is_rerun = term.task.and_then(|task| task.parse().ok()).is_none_or(|task| self.tasks.contains(&task));
        let needs_success = term.has_failed && matches!(term.kind, "afterok" | "aftercorr");
        term.id == self.id && is_rerun && (needs_success || term.is_on_entire_array())
    }

    fn rewrite_dependency(&self, dependency: &str, jobs: &BTreeMap<Text, Job>) -> Option<String> {
        let is_disjunction = dependency.contains('?');
        let mut terms = Vec::new();
        for term in parse_dependency(dependency) {
            if !self.needs_repair(&term) {
                // Slurm would take a purged job for one that has succeeded.
                let is_known = || jobs.values().any(|job| job.get_parent_id() == term.id);
                if term.has_failed && !is_known() {
                    return None;
                }
                terms.push(term.text.replace("_*", ""));
            } else if term.is_on_entire_array() {
                if is_disjunction || self.may_have_purged_failures {
                    return None;
                }
                terms.push(format!("afterok:{}", self.list_outstanding_ids(jobs).join(":")));
            } else {
                let task = term.task.filter(|task| *task != "*").map_or_else(String::new, |task| format!("_{task}"));
                terms.push(format!("{}:{}{task}", term.kind, self.new_id.unwrap_or(self.id)));
            }
        }
        Some(terms.join(if is_disjunction { "?" } else { "," })).filter(|text| text.len() <= MAX_DEPENDENCY_LENGTH)
    }

    /// An array keeps its highest exit code after a requeue, so `afterok` must name each task that has yet to succeed.
    fn list_outstanding_ids(&self, jobs: &BTreeMap<Text, Job>) -> Vec<String> {
        let unfinished = jobs.values().filter(|job| job.get_parent_id() == self.id && job.state != State::Completed);
        let mut tasks: BTreeSet<_> =
            unfinished.filter_map(|job| job.array_task_id.as_deref()).flat_map(expand_indices).collect();
        match self.new_id {
            Some(_) => tasks.retain(|task| !self.tasks.contains(task)),
            None => tasks.extend(&self.tasks),
        }
        tasks.iter().map(|task| format!("{}_{task}", self.id)).chain(self.new_id.map(String::from)).collect()
    }
}
