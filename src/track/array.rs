//! The progress of job arrays.

use super::{Run, RunKey, format_key, get_parent_key};
use crate::model::Timestamp;
use foldhash::HashMap;
use std::collections::BTreeSet;

#[derive(Default)]
struct Array {
    /// The key of each live run, and the key of its raw job id.
    live: HashMap<RunKey, RunKey>,
    updated_at: Timestamp,
    has_started: bool,
    /// The record with the array's own id was seen, so no pending task is unknown.
    has_seen_array_id: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ArrayProgress {
    Unfinished,
    /// Every task that was seen has ended, but there may be more.
    Idle,
    Finished,
}

#[derive(Default)]
pub(super) struct Arrays {
    by_key: HashMap<RunKey, Array>,
    /// The entries of every [`Array::live`], reversed.
    tasks_by_id: BTreeSet<(RunKey, RunKey)>,
}

impl Arrays {
    /// Updates the array of `run`, and returns whether one of its tasks had started before.
    pub fn update_array(&mut self, key: &RunKey, run: &Run) -> bool {
        let Some(id) = &run.job.array_job_id else { return false };
        let array = self.by_key.entry(get_parent_key(&run.job)).or_default();
        if let Some(previous_id_key) = array.live.remove(key) {
            self.tasks_by_id.remove(&(previous_id_key, key.clone()));
        }
        if run.is_live() {
            let id_key = format_key(run.job.cluster.as_ref(), &run.job.id);
            self.tasks_by_id.insert((id_key.clone(), key.clone()));
            array.live.insert(key.clone(), id_key);
        }
        array.updated_at = array.updated_at.max(run.updated_at);
        array.has_seen_array_id |= *id == run.job.id;
        let had_started = array.has_started;
        array.has_started |= run.has_started;
        had_started
    }

    pub fn get_progress(&self, array_key: &str) -> Option<ArrayProgress> {
        let array = self.by_key.get(array_key)?;
        Some(match (array.live.is_empty(), array.has_seen_array_id) {
            (false, _) => ArrayProgress::Unfinished,
            (true, false) => ArrayProgress::Idle,
            (true, true) => ArrayProgress::Finished,
        })
    }

    pub fn count_live_runs(&self, array_key: &str) -> usize {
        self.by_key.get(array_key).map_or(0, |array| array.live.len())
    }

    /// `None` if `array_key` is no array's.
    pub fn list_live_runs(&self, array_key: &str) -> Option<Vec<RunKey>> {
        Some(self.by_key.get(array_key)?.live.keys().cloned().collect())
    }

    /// The live tasks whose raw job id has the key `id_key`.
    pub fn find_live_tasks(&self, id_key: &RunKey) -> Vec<RunKey> {
        let entries = self.tasks_by_id.range((id_key.clone(), RunKey::new())..);
        entries.take_while(|(known, _)| known == id_key).map(|(_, key)| key.clone()).collect()
    }

    /// Drops the runs that `is_tracked` rejects, and the arrays that have had no live run since `ended_before`.
    pub fn prune_arrays(&mut self, ended_before: Timestamp, is_tracked: impl Fn(&RunKey) -> bool) {
        self.by_key.retain(|_, array| {
            for (key, id_key) in array.live.extract_if(|key, _| !is_tracked(key)) {
                self.tasks_by_id.remove(&(id_key, key));
            }
            !array.live.is_empty() || array.updated_at >= ended_before
        });
    }
}
