//! Sums over any set of runs.

use super::{JobRecord, ResourceUse, RunOutcome};
use crate::model::Seconds;
use crate::util::time::{DAY, HOUR, MINUTE};
use serde::{Deserialize, Serialize};

/// The upper bounds of the wait histogram's buckets. The last bucket is unbounded.
const WAIT_BUCKETS: [Seconds; 5] = [MINUTE, Seconds::minutes(10), HOUR, Seconds::hours(6), DAY];
pub const WAIT_BUCKET_NAMES: [&str; WAIT_BUCKETS.len() + 1] =
    ["Under 1 min", "1 to 10 min", "10 min to 1 h", "1 to 6 h", "6 h to 1 d", "Over 1 d"];

/// In the unit of [`ResourceUse`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ResourceTotals {
    pub allocated: i64,
    /// Of the runs whose usage was measured.
    pub used: i64,
    pub unused: i64,
    /// Allocated to runs that failed.
    pub lost: i64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct UsageTotals {
    pub job_count: i64,
    pub failed_count: i64,
    pub cancelled_count: i64,
    pub requeue_count: i64,
    pub total_wait: Seconds,
    pub longest_wait: Seconds,
    pub wait_counts: [i64; WAIT_BUCKET_NAMES.len()],
    pub cpu: ResourceTotals,
    pub memory: ResourceTotals,
    pub gpu: ResourceTotals,
}

impl ResourceTotals {
    fn from_use(ResourceUse { allocated, used }: ResourceUse, is_lost: bool) -> Self {
        Self {
            allocated,
            used: used.unwrap_or(0),
            unused: used.map_or(0, |used| allocated.saturating_sub(used).max(0)),
            lost: if is_lost { allocated } else { 0 },
        }
    }

    fn list_fields_mut(&mut self) -> [&mut i64; 4] {
        [&mut self.allocated, &mut self.used, &mut self.unused, &mut self.lost]
    }

    fn add_totals(&mut self, other: &Self) {
        add_saturating(&mut self.allocated, other.allocated);
        add_saturating(&mut self.used, other.used);
        add_saturating(&mut self.unused, other.unused);
        add_saturating(&mut self.lost, other.lost);
    }

    pub fn is_measured(&self) -> bool {
        self.used > 0 || self.unused > 0
    }
}

/// The operands come from records that anyone can write.
fn add_saturating(sum: &mut i64, value: i64) {
    *sum = sum.saturating_add(value);
}

impl From<&JobRecord> for UsageTotals {
    fn from(record: &JobRecord) -> Self {
        let count_if = |condition: bool| if condition { record.task_count } else { 0 };
        let is_failed = record.outcome == RunOutcome::Failed;
        let mut totals = Self {
            job_count: count_if(record.outcome != RunOutcome::Requeued),
            failed_count: count_if(is_failed),
            cancelled_count: count_if(record.outcome == RunOutcome::Cancelled),
            requeue_count: count_if(record.outcome == RunOutcome::Requeued),
            cpu: ResourceTotals::from_use(record.cpu, is_failed),
            memory: ResourceTotals::from_use(record.memory, is_failed),
            gpu: ResourceTotals::from_use(record.gpu, is_failed),
            ..Self::default()
        };
        if let Some(wait) = record.wait {
            totals.add_wait(wait);
        }
        totals
    }
}

impl UsageTotals {
    pub fn add_wait(&mut self, wait: Seconds) {
        self.wait_counts[WAIT_BUCKETS.partition_point(|&end| end <= wait)] += 1;
        self.total_wait += wait;
        self.longest_wait = self.longest_wait.max(wait);
    }

    pub fn add_totals(&mut self, other: &Self) {
        add_saturating(&mut self.job_count, other.job_count);
        add_saturating(&mut self.failed_count, other.failed_count);
        add_saturating(&mut self.cancelled_count, other.cancelled_count);
        add_saturating(&mut self.requeue_count, other.requeue_count);
        self.total_wait += other.total_wait;
        self.longest_wait = self.longest_wait.max(other.longest_wait);
        for (sum, count) in self.wait_counts.iter_mut().zip(other.wait_counts) {
            add_saturating(sum, count);
        }
        self.cpu.add_totals(&other.cpu);
        self.memory.add_totals(&other.memory);
        self.gpu.add_totals(&other.gpu);
    }

    /// Returns one node's part: all of the counts, and an equal fraction of the resources.
    pub fn divide_among_nodes(mut self, node_count: usize) -> Self {
        for resource in [&mut self.cpu, &mut self.memory, &mut self.gpu] {
            for amount in resource.list_fields_mut() {
                *amount /= node_count.max(1) as i64;
            }
        }
        self
    }

    pub fn count_started(&self) -> i64 {
        self.wait_counts.iter().sum()
    }

    pub fn get_mean_wait(&self) -> Option<Seconds> {
        self.total_wait.0.checked_div(self.count_started()).map(Seconds)
    }

    /// Every field, in the order of the columns of `daily_totals`.
    pub fn list_fields_mut(&mut self) -> impl Iterator<Item = &mut i64> {
        let counts = [&mut self.job_count, &mut self.failed_count, &mut self.cancelled_count, &mut self.requeue_count];
        let waits = [&mut self.total_wait.0, &mut self.longest_wait.0].into_iter().chain(&mut self.wait_counts);
        let resources = [&mut self.cpu, &mut self.memory, &mut self.gpu];
        counts.into_iter().chain(waits).chain(resources.into_iter().flat_map(ResourceTotals::list_fields_mut))
    }
}
