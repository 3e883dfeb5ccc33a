//! Detects tasks that leave an array's pending record without getting a record of their own.
//!
//! Slurm cancels a pending task by clearing its index, and neither the controller nor accounting keeps a trace.

use crate::model::{Seconds, Timestamp, indices};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// Slurm's default `MinJobAge`: a task that ran is listed for this long after its end.
const MIN_JOB_AGE: Seconds = Seconds::minutes(5);
/// Bounds the memory and the time that one record can cost.
const MAX_TASK_COUNT: usize = 1_000_000;

/// The tasks that were seen in an array's pending record, and in no other record since.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PendingTasks {
    indices: IndexSet,
    /// When the pending record last lost indices, until [`Self::take_missing`] has checked them.
    pub shrunk_at: Option<Timestamp>,
    /// The record shrank between two snapshots so far apart that a task could have run and been purged.
    has_long_gap: bool,
}

/// Tasks that have no record any more.
pub struct MissingTasks {
    pub expression: String,
    pub may_have_run: bool,
}

impl PendingTasks {
    pub fn insert(&mut self, expression: &str) {
        if indices::count_indices(expression) <= MAX_TASK_COUNT {
            for index in indices::expand_indices(expression) {
                self.indices.insert(index);
            }
        }
    }

    /// Returns whether any task of `expression` was in the set.
    pub fn remove(&mut self, expression: &str) -> bool {
        let mut was_present = false;
        for index in indices::expand_indices(expression) {
            was_present |= self.indices.remove(index);
        }
        if self.indices.0.is_empty() {
            *self = Self::default();
        }
        was_present
    }

    /// Records that the pending record lost indices between the snapshots at `previous_at` and `at`.
    pub fn mark_shrunk(&mut self, previous_at: Timestamp, at: Timestamp) {
        if !self.indices.0.is_empty() {
            self.shrunk_at = Some(at.max(previous_at));
            self.has_long_gap |= at - previous_at > MIN_JOB_AGE;
        }
    }

    /// Removes and returns the tasks that are not in `still_pending`.
    pub fn take_missing(&mut self, still_pending: &str) -> Option<MissingTasks> {
        self.shrunk_at = None;
        // A truncated expression does not show which tasks are still pending.
        if indices::is_truncated(still_pending) {
            return None;
        }
        let may_have_run = std::mem::take(&mut self.has_long_gap);
        let mut missing = std::mem::take(&mut self.indices);
        for index in indices::expand_indices(still_pending) {
            if missing.remove(index) {
                self.indices.insert(index);
            }
        }
        (!missing.0.is_empty()).then(|| MissingTasks { expression: missing.into(), may_have_run })
    }
}

/// A sparse bitmap of 64-bit words, stored as an index expression.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
struct IndexSet(BTreeMap<u32, u64>);

impl IndexSet {
    fn insert(&mut self, index: u32) {
        *self.0.entry(index / 64).or_default() |= 1 << (index % 64);
    }

    fn remove(&mut self, index: u32) -> bool {
        let Some(word) = self.0.get_mut(&(index / 64)) else { return false };
        let mask = 1 << (index % 64);
        let was_present = *word & mask != 0;
        *word &= !mask;
        if *word == 0 {
            self.0.remove(&(index / 64));
        }
        was_present
    }
}

impl From<String> for IndexSet {
    fn from(expression: String) -> Self {
        let mut set = Self::default();
        for index in indices::expand_indices(&expression) {
            set.insert(index);
        }
        set
    }
}

impl From<IndexSet> for String {
    fn from(set: IndexSet) -> Self {
        let list_bits = |(position, word): (u32, u64)| {
            (0..64).filter(move |bit| word >> bit & 1 == 1).map(move |bit| position * 64 + bit)
        };
        indices::compress_indices(set.0.into_iter().flat_map(list_bits).collect())
    }
}
