//! Decides the new limits of a failed job or of an array's failed tasks. It is pure.

use super::error::{LimitOrigin, Refusal};
use super::options::RerunOptions;
use super::record::{Rerun, RerunRecord, ResourceChanges, RunId};
use crate::diagnose::{ResourceFix, suggest_resources};
use crate::model::nodes::contains_node;
use crate::model::{Event, Job, Seconds, Text};
use crate::slurm::JobSettings;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Limits {
    pub max_memory: Option<u64>,
    pub max_time: Option<Seconds>,
    /// The nodes of the partition. Empty if they are unknown.
    pub nodes: Vec<String>,
}

/// What Slurm and the journal hold about some jobs of one user.
#[derive(Default, Serialize, Deserialize)]
pub struct SlurmState {
    /// The controller's records, by raw id.
    pub jobs: BTreeMap<Text, Job>,
    pub settings: BTreeMap<Text, JobSettings>,
    /// By [`get_limits_key`].
    pub limits: BTreeMap<String, Limits>,
    /// By raw id, oldest first.
    pub records: BTreeMap<Text, Vec<RerunRecord>>,
}

/// Jobs with the same key have the same limits.
pub fn get_limits_key(job: &Job) -> String {
    let submission = &job.submission;
    format!("{:?}", (&submission.partition, &submission.qos, &submission.account, job.allocation.node_count))
}

impl SlurmState {
    /// Returns the controller's record of the ended run `job`, if it can be requeued.
    pub fn confirm_run(&self, job: &Job) -> Result<&Job, Refusal> {
        let record = self.jobs.get(&job.id).ok_or(Refusal::Purged)?;
        if !is_same_ending(job, record) {
            Err(Refusal::Unconfirmed)
        } else if !self.settings.get(&job.id).is_some_and(|settings| settings.is_requeueable) {
            Err(Refusal::NotRequeueable)
        } else {
            Ok(record)
        }
    }

    pub fn list_records(&self, job: &Job) -> &[RerunRecord] {
        self.records.get(&job.id).map_or(&[], Vec::as_slice)
    }

    /// Returns the journal's record of the run `job`.
    pub fn find_record(&self, job: &Job) -> Option<&RerunRecord> {
        let is_same_run = |run: &RunId| run.submit == job.times.submit && run.work_dir == job.files.work_dir;
        self.list_records(job).iter().rfind(|record| is_same_run(&record.rerun.run))
    }
}

fn is_same_ending(job: &Job, record: &Job) -> bool {
    job.user == record.user
        && job.times.submit == record.times.submit
        && job.restarts.is_none_or(|restarts| Some(restarts) == record.restarts)
        && job.state == record.state
}

/// Plans reruns of the tasks of one array, or of one job.
pub struct Planner<'a> {
    state: &'a SlurmState,
    options: &'a RerunOptions,
    rule_limits: Limits,
    /// The largest suggestions among the tasks. Tasks share them, so that one request updates many.
    shared_fix: ResourceFix,
    suspect_nodes: Vec<Text>,
}

impl<'a> Planner<'a> {
    pub fn new(events: &[&Event], state: &'a SlurmState, options: &'a RerunOptions, rule_limits: Limits) -> Self {
        let mut shared_fix = ResourceFix::default();
        let mut suspect_nodes = Vec::new();
        for fix in events.iter().map(|event| suggest_resources(event)) {
            shared_fix.memory = shared_fix.memory.max(fix.memory);
            shared_fix.time_limit = shared_fix.time_limit.max(fix.time_limit);
            suspect_nodes.extend(fix.excluded_node);
        }
        suspect_nodes.sort();
        suspect_nodes.dedup();
        Self { state, options, rule_limits, shared_fix, suspect_nodes }
    }

    pub fn plan_rerun(&self, event: &Event) -> Result<Rerun, Refusal> {
        let job = &event.job;
        let fix = suggest_resources(event);
        let no_limits = Limits::default();
        let limits = self.state.limits.get(&get_limits_key(job)).unwrap_or(&no_limits);
        let settings = self.state.settings.get(&job.id);
        let memory = choose_value(
            job.get_memory_per_node(),
            self.options.memory,
            fix.memory.and(self.shared_fix.memory),
            [limits.max_memory, self.rule_limits.max_memory],
        )
        .map_err(|(requested, limit, origin)| Refusal::MemoryLimit { requested, limit, origin })?;
        let time_limit = choose_value(
            job.times.time_limit,
            self.options.time_limit,
            fix.time_limit.and(self.shared_fix.time_limit),
            [limits.max_time, self.rule_limits.max_time],
        )
        .map_err(|(requested, limit, origin)| Refusal::TimeLimit { requested, limit, origin })?;
        let changes = ResourceChanges {
            memory,
            memory_per_cpu: memory.and_then(|memory| convert_to_memory_per_cpu(memory, job, settings?)),
            time_limit,
            excluded_nodes: self.choose_excluded_nodes(job, limits, settings)?,
        };
        let mut logs: Vec<_> = [job.get_stdout_path(), job.get_stderr_path()].into_iter().flatten().collect();
        logs.dedup();
        logs.retain(|path| !path.starts_with("/dev/"));
        Ok(Rerun { run: RunId::from_job(job), changes, logs, failure: None })
    }

    fn choose_excluded_nodes(
        &self,
        job: &Job,
        limits: &Limits,
        settings: Option<&JobSettings>,
    ) -> Result<Option<String>, Refusal> {
        let added = match &self.options.excluded_nodes {
            Some(nodes) => nodes.clone(),
            None if self.suspect_nodes.is_empty() => return Ok(None),
            None => self.suspect_nodes.join(","),
        };
        let nodes = match settings.and_then(|settings| settings.excluded_nodes.as_ref()) {
            Some(current) => format!("{current},{added}"),
            None => added,
        };
        let node_count = job.allocation.node_count.unwrap_or(1) as usize;
        let usable_count = limits.nodes.iter().filter(|node| !contains_node(&nodes, node)).take(node_count).count();
        if usable_count == node_count || limits.nodes.is_empty() {
            Ok(Some(nodes))
        } else if self.options.excluded_nodes.is_some() {
            Err(Refusal::TooFewNodes(nodes))
        } else {
            // The job can only wait for the failed node to return.
            Ok(None)
        }
    }
}

/// A `requested` value must be within the limits. A `suggested` one is reduced to them, if that is still an increase.
/// `limits` are Slurm's and the rule's. The error is the value, the limit that it exceeds, and that limit's origin.
fn choose_value<T: Ord + Copy>(
    current: Option<T>,
    requested: Option<T>,
    suggested: Option<T>,
    limits: [Option<T>; 2],
) -> Result<Option<T>, (T, T, LimitOrigin)> {
    let Some(value) = requested.or(suggested) else { return Ok(None) };
    let limits = limits.into_iter().zip([LimitOrigin::Slurm, LimitOrigin::Rule]);
    match limits.filter_map(|(limit, origin)| Some((limit?, origin))).min_by_key(|(limit, _)| *limit) {
        Some((limit, _)) if value > limit && requested.is_none() && Some(limit) > current => Ok(Some(limit)),
        Some((limit, origin)) if value > limit => Err((value, limit, origin)),
        _ => Ok(Some(value)),
    }
}

/// `None` if `job` requests its memory per node. Otherwise its steps depend on the amount per CPU.
fn convert_to_memory_per_cpu(memory_per_node: u64, job: &Job, settings: &JobSettings) -> Option<u64> {
    // squeue rounds the amount, and a request per CPU is at most half of the node's.
    let is_per_cpu = settings.min_memory? < job.get_memory_per_node()? / 4 * 3;
    let total = memory_per_node.saturating_mul(job.allocation.node_count.unwrap_or(1).into());
    is_per_cpu.then_some(total / u64::from(job.allocation.cpus?.max(1)))
}
