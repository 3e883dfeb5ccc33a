//! Estimates how likely a job is to fail on a healthy node, from the earlier jobs of its user and its partition.

use super::{FailureHistory, format_key};
use crate::model::{Job, Text, Timestamp};
use serde::{Deserialize, Serialize};

/// Failures are counted twice: all of them, and those with a cause that points to a node.
pub const ANY_CAUSE: usize = 0;
pub const NODE_CAUSE: usize = 1;
/// One value for `ANY_CAUSE` and one for `NODE_CAUSE`.
pub type PerClass<T> = [T; 2];

const MIN_PROBABILITY: PerClass<f32> = [0.02, 0.004];
const SLOW_WEIGHT: f32 = 0.02;
const USER_FAST_WEIGHT: f32 = 0.5;
/// High enough to follow an outage of an entire partition.
const PARTITION_FAST_WEIGHT: f32 = 0.05;
/// A user's fast rate exceeds this after two consecutive failures on different nodes.
const MAX_USER_RATE: f32 = 0.7;

/// Exponentially weighted moving averages of the failure rate.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct FailureRates {
    job_count: u32,
    slow: PerClass<f32>,
    fast: PerClass<f32>,
    last_failed_nodes: Option<Text>,
}

impl FailureRates {
    fn add_job(&mut self, job: &Job, has_failed: PerClass<bool>, fast_weight: f32, updates_slow_rate: bool) {
        // Consecutive failures on one node say nothing about the other nodes.
        if has_failed[ANY_CAUSE] {
            if self.last_failed_nodes == job.allocation.nodes {
                return;
            }
            self.last_failed_nodes.clone_from(&job.allocation.nodes);
        }
        self.job_count = self.job_count.saturating_add(1);
        let slow_weight = if updates_slow_rate { SLOW_WEIGHT.max(1.0 / (self.job_count as f32 + 5.0)) } else { 0.0 };
        for class in [ANY_CAUSE, NODE_CAUSE] {
            let outcome = f32::from(has_failed[class]);
            self.slow[class] += slow_weight * (outcome - self.slow[class]);
            self.fast[class] += fast_weight * (outcome - self.fast[class]);
        }
    }

    fn raise_probabilities(&self, probabilities: &mut PerClass<f32>) {
        for (class, probability) in probabilities.iter_mut().enumerate() {
            *probability = probability.max(self.slow[class]).max(self.fast[class]);
        }
    }
}

impl FailureHistory {
    /// Records the outcome of `job`, and returns the probabilities of failure that it had beforehand.
    /// `None` if its user's jobs were failing on several nodes, so that its outcome says nothing about its own.
    pub(super) fn update_failure_rates(
        &mut self,
        job: &Job,
        has_failed: PerClass<bool>,
        now: Timestamp,
    ) -> Option<PerClass<f32>> {
        let mut probabilities = MIN_PROBABILITY;
        let user = self.upsert_record(format_key("user", job, job.user.as_ref()?), now).rates.get_or_insert_default();
        let is_informative = user.fast[ANY_CAUSE] <= MAX_USER_RATE;
        user.raise_probabilities(&mut probabilities);
        user.add_job(job, has_failed, USER_FAST_WEIGHT, is_informative);
        if !is_informative {
            return None;
        }
        let key = format_key("partition", job, job.submission.partition.as_ref()?);
        let partition = self.upsert_record(key, now).rates.get_or_insert_default();
        partition.raise_probabilities(&mut probabilities);
        partition.add_job(job, has_failed, PARTITION_FAST_WEIGHT, true);
        Some(probabilities)
    }

    /// Whether the latest jobs of `user` on `job`'s cluster have failed on several nodes, with causes that point to a node.
    pub(super) fn is_user_failing_elsewhere(&self, job: &Job, user: &str) -> bool {
        let rates = self.records.get(&format_key("user", job, user)).and_then(|record| record.rates.as_ref());
        // One failure raises the rate by `USER_FAST_WEIGHT`.
        rates.is_some_and(|rates| rates.fast[NODE_CAUSE] > USER_FAST_WEIGHT + 0.05)
    }
}
