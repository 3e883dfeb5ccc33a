//! A rerun on its owner's request: a plan to confirm, and its execution.

use super::dependents::{RerunParent, plan_repairs};
use super::error::Refusal;
use super::execute::RerunReport;
use super::options::RerunOptions;
use super::plan::{Limits, Planner};
use super::record::{Rerun, format_selectors};
use super::resubmit::{Difference, Resubmission, plan_submission};
use super::worker::OwnerClient;
use crate::diagnose::{is_plain_batch_job, suggest_resources};
use crate::model::{Event, Job, Text, Timestamp};

pub struct RerunPlan {
    /// The job, or the first failed task.
    pub event: Event,
    /// The runs that the controller can repeat exactly.
    pub requeues: Vec<Rerun>,
    /// The other runs, and why they cannot be requeued.
    pub submission: Option<(Resubmission, Refusal)>,
    pub dependents: Vec<Text>,
}

impl RerunPlan {
    pub(super) fn list_differences(&self) -> &[Difference] {
        self.submission.as_ref().map_or(&[], |(submission, _)| &submission.differences)
    }

    /// Whether the script would run without the arguments that it may have had.
    pub fn has_unknown_arguments(&self) -> bool {
        self.list_differences().contains(&Difference::UnknownArguments)
    }
}

impl OwnerClient {
    /// Changes nothing. `events` are the diagnosed states of one job or of an array's tasks, from Slurm.
    pub async fn plan_rerun(
        &self,
        events: &[Event],
        options: &RerunOptions,
        now: Timestamp,
    ) -> Result<RerunPlan, Refusal> {
        let failures = select_failures(events, self.get_user())?;
        let needs_nodes = options.excluded_nodes.is_some()
            || failures.iter().any(|event| suggest_resources(event).excluded_node.is_some());
        let state = self.query_state(failures.iter().map(|event| event.job.clone()).collect(), needs_nodes).await?;
        let planner = Planner::new(&failures, &state, options, Limits::default());
        let mut requeues = Vec::new();
        let mut inexact = Vec::new();
        let mut first_inexact = None;
        let mut first_repeat = None;
        for event in &failures {
            if let Some(Err(refusal)) = state.find_record(&event.job).map(|record| record.check_submission(now)) {
                first_repeat.get_or_insert(refusal);
                continue;
            }
            match state.confirm_run(&event.job) {
                Ok(_) => requeues.push(planner.plan_rerun(event)?),
                Err(reason @ (Refusal::Purged | Refusal::NotRequeueable)) => {
                    inexact.push(planner.plan_rerun(event)?);
                    first_inexact.get_or_insert((&event.job, reason));
                }
                Err(refusal) => return Err(refusal),
            }
        }
        let submission = match (first_inexact, first_repeat) {
            (Some((job, reason)), _) => {
                let original = self.fetch_submission(job).await?;
                let job = Job { cluster: self.get_target_cluster().cloned(), ..job.clone() };
                let mut submission = plan_submission(&job, inexact, original, &options.arguments)?;
                if self.is_in_watcher {
                    submission.differences.retain(|difference| *difference != Difference::Environment);
                    submission.differences.insert(0, Difference::WatcherEnvironment);
                }
                Some((submission, reason))
            }
            (None, Some(refusal)) if requeues.is_empty() => return Err(refusal),
            (None, _) if !options.arguments.is_empty() => return Err(Refusal::ArgumentsForRequeue),
            (None, _) => None,
        };
        let parent = RerunParent {
            id: failures[0].job.get_parent_id(),
            tasks: failures.iter().filter_map(|event| event.job.array_task_id.as_ref()?.parse().ok()).collect(),
            new_id: None,
            may_have_purged_failures: false,
        };
        let dependents = format_selectors(plan_repairs(&parent, &state.jobs).values().flatten());
        Ok(RerunPlan { event: failures[0].clone(), requeues, submission, dependents })
    }

    /// A report with an error may still have records, since some tasks can succeed.
    pub async fn execute_plan(&self, plan: RerunPlan) -> RerunReport {
        let mut report = RerunReport::default();
        if !plan.requeues.is_empty() {
            report.add_result(self.requeue_jobs(plan.requeues).await);
        }
        if let Some((submission, _)) = plan.submission {
            report.add_result(self.submit_job(submission).await);
        }
        report
    }
}

/// The result is never empty.
pub(super) fn select_failures<'a>(events: &'a [Event], user: &Text) -> Result<Vec<&'a Event>, Refusal> {
    if let Some(event) = events.iter().find(|event| event.job.user.as_ref() != Some(user)) {
        return Err(Refusal::NotOwner(event.job.user.clone().unwrap_or_default()));
    } else if !events.iter().all(|event| is_plain_batch_job(&event.job)) {
        return Err(Refusal::NotPlainBatchJob);
    }
    let failures: Vec<_> = events.iter().filter(|event| event.is_failure() && !event.job.is_task_range()).collect();
    match events {
        _ if !failures.is_empty() => Ok(failures),
        [event] => Err(Refusal::NotFailed(event.job.state.clone())),
        _ => Err(Refusal::NoFailedTasks),
    }
}
