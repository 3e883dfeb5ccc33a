//! Queue times, resource usage and unused allocations of the jobs in a digest.

use crate::model::{Event, EventKind, Job, Seconds, Text, VisibleEvent};
use crate::report::{JobRecord, RunOutcome, UsageTotals};
use crate::util::time::{HOUR, MINUTE};
use std::collections::BTreeMap;
use std::sync::Arc;

const MAX_WASTEFUL_JOBS: usize = 5;
const MAX_USERS: usize = 10_000;

#[derive(Debug, Default)]
pub struct UsageStats {
    /// Its waits include the jobs that are still running.
    pub totals: UsageTotals,
    /// Of the jobs that ended.
    pub by_user: BTreeMap<Text, UsageTotals>,
    pub unused_memory: WasteRanking,
    pub unused_time: WasteRanking,
}

/// The jobs that waste the most, worst first, one for each user's script.
#[derive(Debug, Default)]
pub struct WasteRanking(pub Vec<(f64, Arc<VisibleEvent>)>);

impl UsageStats {
    /// `was_waiting` is false if an earlier event has already shown this run's start.
    pub fn add_event(&mut self, event: &Arc<VisibleEvent>, was_waiting: bool) {
        let job = &event.job;
        if matches!(event.kind, EventKind::Pending | EventKind::Requeued) {
            return;
        }
        if was_waiting
            && job.has_run()
            && let Some(wait) = job.get_queue_wait(event.at)
        {
            self.totals.add_wait(wait);
        }
        // A lost job's ending may still follow.
        let Some(record) = JobRecord::from_event(event).filter(|record| record.outcome != RunOutcome::Lost) else {
            return;
        };
        let totals = UsageTotals::from(&JobRecord { wait: None, ..record });
        self.totals.add_totals(&totals);
        if let Some(user) = &job.user
            && (self.by_user.len() < MAX_USERS || self.by_user.contains_key(user))
        {
            self.by_user.entry(user.clone()).or_default().add_totals(&totals);
        }
        // Only a successful job has representative usage.
        if event.kind == EventKind::Completed && !event.is_failure() && job.times.run_time >= Some(MINUTE) {
            if let Some(requested) = job.allocation.memory.filter(|&requested| requested >= 2 << 30)
                && let Some(fraction @ ..0.5) = job.get_memory_fraction()
            {
                self.unused_memory.add_candidate(requested as f64 * (1.0 - fraction) * get_run_hours(job), event);
            }
            if let Some(limit) = job.times.time_limit.filter(|&limit| limit >= HOUR)
                && let Some(fraction @ ..0.25) = job.get_time_fraction()
            {
                self.unused_time.add_candidate(
                    limit.as_f64() * (1.0 - fraction) * f64::from(job.allocation.cpus.unwrap_or(1)),
                    event,
                );
            }
        }
    }
}

fn get_run_hours(job: &Job) -> f64 {
    job.times.run_time.unwrap_or_default().max(Seconds::ZERO).as_f64() / HOUR.as_f64()
}

impl WasteRanking {
    fn add_candidate(&mut self, waste: f64, event: &Arc<VisibleEvent>) {
        let job = &event.job;
        let is_same_script =
            |other: &Event| other.job.user == job.user && other.job.get_script_key() == job.get_script_key();
        if self.0.iter().any(|(other_waste, other)| *other_waste >= waste && is_same_script(other)) {
            return;
        }
        self.0.retain(|(_, other)| !is_same_script(other));
        self.0.insert(self.0.partition_point(|(other_waste, _)| *other_waste >= waste), (waste, event.clone()));
        self.0.truncate(MAX_WASTEFUL_JOBS);
    }
}
