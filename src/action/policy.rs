//! The conditions under which a rule does not rerun a job. It is pure.

use super::error::Refusal;
use super::record::{FailurePoint, RerunRecord, RunId, Stage};
use crate::diagnose::{detect_workflow_engine, is_plain_batch_job, suggest_resources};
use crate::model::{Cause, Event, EventKind, Seconds};
use crate::rule::RerunPolicy;
use std::collections::BTreeMap;

/// Two runs of the same work differ by a tenth of their run time, and by this.
const RUN_TIME_TOLERANCE: Seconds = Seconds(10);

/// Refuses the jobs that no rule reruns.
pub fn check_eligibility(event: &Event) -> Result<(), Refusal> {
    if event.kind == EventKind::Cancelled {
        Err(Refusal::Cancelled)
    } else if !is_plain_batch_job(&event.job) || event.job.is_task_range() {
        Err(Refusal::NotPlainBatchJob)
    } else if let Some(engine) = detect_workflow_engine(&event.job) {
        Err(Refusal::Workflow(engine))
    } else if event.get_cause() == Some(Cause::TimeLimit) && suggest_resources(event).time_limit.is_none() {
        Err(Refusal::Hang)
    } else if event.get_cause() == Some(Cause::OutOfMemory) && suggest_resources(event).memory.is_none() {
        Err(Refusal::MemoryWouldNotHelp)
    } else {
        Ok(())
    }
}

/// `records` are the journal's for the id of `run`, oldest first.
pub fn check_history(
    run: &RunId,
    failure: &FailurePoint,
    records: &[RerunRecord],
    policy: &RerunPolicy,
) -> Result<(), Refusal> {
    // By restart count, so that a job's records replace those of an older job with its id.
    let earlier_records: BTreeMap<_, _> = records
        .iter()
        .filter(|record| record.stage != Stage::Requeueing)
        .map(|record| &record.rerun)
        .filter(|rerun| rerun.run.restarts < run.restarts && rerun.run.work_dir == run.work_dir)
        .map(|rerun| (rerun.run.restarts, rerun))
        .collect();
    let failures: Vec<_> = earlier_records.values().filter_map(|rerun| rerun.failure.as_ref()).collect();
    match failures.last() {
        _ if failures.len() >= policy.max_reruns => Err(Refusal::MaxReruns(policy.max_reruns)),
        Some(previous) if !has_progressed(previous, failure) => Err(Refusal::NoProgress),
        _ => Ok(()),
    }
}

fn has_progressed(previous: &FailurePoint, current: &FailurePoint) -> bool {
    let has_run_longer = current.run_time > previous.run_time + previous.run_time / 10 + RUN_TIME_TOLERANCE;
    let has_used_more_memory =
        previous.peak_memory.zip(current.peak_memory).is_some_and(|(old, new)| new > old + old / 4);
    current.cause != previous.cause
        || current.last_output != previous.last_output
        || match current.cause {
            // The job did not cause it.
            Some(Cause::NodeFailure | Cause::Preempted) => true,
            // A higher limit always makes it run longer.
            Some(Cause::TimeLimit) => false,
            Some(Cause::OutOfMemory) => has_run_longer || has_used_more_memory,
            _ => has_run_longer,
        }
}
