//! Follows each job from snapshot to snapshot, and emits its transitions.

mod array;
mod batch;
mod components;
mod merge;
mod packed;
mod run;
mod table;
mod tasks;
#[cfg(test)]
mod tests;

pub use array::ArrayProgress;
pub use batch::{JobListing, SnapshotBatch};
pub use components::join_components;
pub use merge::fill_missing_fields;
pub use packed::PackedJobs;
pub use run::{FiredRule, Run};

use crate::model::{Event, EventKind, Job, Phase, Seconds, Snapshot, State, Text, Timestamp, Trust, format_text};
use array::Arrays;
use foldhash::HashSet;
use serde::{Deserialize, Serialize};
use std::borrow::Cow;
use table::RunTable;

/// Identifies a job or array task across all clusters.
pub type RunKey = Text;

/// An event that is not yet diagnosed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Transition {
    pub event: Event,
    /// The same for all runs of one job, and different for a later job with its id.
    pub thread: Text,
    /// It was emitted before, and is emitted again because the record has new fields that a rule may match.
    pub is_repeat: bool,
    /// A task started, and it was not its array's first.
    pub is_later_task: bool,
}

impl Transition {
    /// An event that belongs to no run.
    pub fn from_event(event: Event) -> Self {
        Self { thread: event.id.as_str().into(), event, is_repeat: false, is_later_task: false }
    }
}

/// The tasks of an array that have not started share one record, whose indices change.
pub fn get_run_key(job: &Job) -> RunKey {
    match &job.array_job_id {
        Some(array) if job.is_task_range() && *array == job.id => format_remainder_key(&get_parent_key(job)),
        _ => format_key(job.cluster.as_ref(), &job.get_label()),
    }
}

/// The key of the array that a task belongs to, or of the job itself.
pub fn get_parent_key(job: &Job) -> RunKey {
    format_key(job.cluster.as_ref(), job.get_parent_id())
}

fn format_remainder_key(array: &str) -> RunKey {
    format_text!("{array}_[]")
}

fn format_key(cluster: Option<&Text>, id: &str) -> RunKey {
    let mut key = cluster.cloned().unwrap_or_default();
    key.push('/');
    key + id
}

#[derive(Default)]
pub struct Tracker {
    runs: RunTable,
    arrays: Arrays,
    changed: HashSet<RunKey>,
    /// The remainders that have lost indices since they were last checked for missing tasks.
    shrunk_remainders: HashSet<RunKey>,
}

impl Tracker {
    pub fn contains_run(&self, key: &str) -> bool {
        self.runs.contains_key(key)
    }

    pub fn get_run(&self, key: &str) -> Option<Cow<'_, Run>> {
        self.runs.get(key)
    }

    pub fn iter_runs(&self) -> impl Iterator<Item = Cow<'_, Run>> {
        self.runs.iter_runs()
    }

    /// Call it between batches. If there are many runs, it packs those that were used since the last call.
    pub fn pack_runs(&mut self) {
        if self.runs.is_large() {
            self.runs.pack_runs();
        }
    }

    /// Restores a stored run.
    pub fn restore_run(&mut self, key: RunKey, run: Run) {
        self.arrays.update_array(&key, &run);
        if run.get_shrink_time().is_some() {
            self.shrunk_remainders.insert(key.clone());
        }
        self.runs.insert(key, run);
    }

    /// Adds the transitions that `snapshot` shows, and returns the run's key if the snapshot is current and the run is live.
    /// `listing_source` names a source that lists all its jobs each time; `now` is the watcher's clock.
    pub fn observe_snapshot(
        &mut self,
        snapshot: Snapshot,
        listing_source: Option<&Text>,
        now: Timestamp,
        transitions: &mut Vec<Transition>,
    ) -> Option<RunKey> {
        if snapshot.job.is_component() {
            return None;
        }
        let key = get_run_key(&snapshot.job);
        let first_index = transitions.len();
        if !self.runs.contains_key(&key) {
            let run = self.create_first_run(&snapshot);
            self.runs.insert(key.clone(), run);
            self.changed.insert(key.clone());
        }
        let run = self.runs.get_mut(&key)?;
        let outcome = run.advance_state(&key, snapshot, now, transitions);
        let is_new_source = listing_source.is_some() && run.listing_source.as_ref() != listing_source;
        if is_new_source {
            run.listing_source = listing_source.cloned();
        }
        let is_live = run.is_live();
        if run.set_updated_at(now) | outcome.changed | is_new_source {
            self.changed.insert(key.clone());
            let had_started = self.arrays.update_array(&key, run);
            for transition in &mut transitions[first_index..] {
                transition.is_later_task = had_started;
            }
            self.update_remainder(&key);
            if transitions.len() > first_index && self.close_emptied_remainder(&key) {
                transitions.truncate(first_index);
            }
        }
        (outcome.is_current && is_live).then_some(key)
    }

    /// A task inherits from its array's remainder.
    fn create_first_run(&mut self, snapshot: &Snapshot) -> Run {
        let job = &snapshot.job;
        let remainder =
            job.array_job_id.as_ref().and_then(|_| self.runs.get_mut(&format_remainder_key(&get_parent_key(job))));
        Run::new(snapshot, remainder.as_deref().filter(|remainder| remainder.job.times.submit == job.times.submit))
    }

    /// Updates the remainder of the array that the run at `key` belongs to.
    fn update_remainder(&mut self, key: &RunKey) {
        let Some(Run { job, last_snapshot_at, .. }) = self.runs.get_mut(key) else { return };
        let Some((array_id, tasks)) = job.array_job_id.as_ref().zip(job.array_task_id.clone()) else { return };
        // The last task inherits the array's id. Queried by its index, any pending task shows that id too.
        let is_last_task = *array_id == job.id
            && !job.is_task_range()
            && (job.trust == Trust::Slurm || job.state.get_phase() != Phase::Pending);
        let lists_all_tasks = job.is_single_task_query.is_none();
        let at = *last_snapshot_at;
        let remainder_key = format_remainder_key(&get_parent_key(job));
        let Some(remainder) = self.runs.get_mut(&remainder_key) else { return };
        let mut has_changed = remainder_key != *key && remainder.remove_pending_tasks(&tasks);
        if is_last_task && remainder.is_active() {
            remainder.close_remainder(at, lists_all_tasks);
            has_changed = true;
        }
        if remainder.get_shrink_time().is_some() {
            self.shrunk_remainders.insert(remainder_key.clone());
        }
        if has_changed {
            self.arrays.update_array(&remainder_key, remainder);
            self.changed.insert(remainder_key);
        }
    }

    /// Cancelling all pending tasks by index leaves a record with the array's id and no index. If the run at `key` is
    /// such a record, this closes the remainder, whose tasks are then reported in its place.
    fn close_emptied_remainder(&mut self, key: &RunKey) -> bool {
        let Some(run) = self.runs.get_mut(key) else { return false };
        if run.job.array_job_id.is_some() || run.job.state != State::Cancelled {
            return false;
        }
        let submit_time = run.job.times.submit;
        let at = run.last_snapshot_at;
        let remainder_key = format_remainder_key(key);
        let remainder = self.runs.get_mut(&remainder_key);
        let Some(remainder) = remainder.filter(|run| run.is_active() && run.job.times.submit == submit_time) else {
            return false;
        };
        remainder.close_remainder(at, true);
        self.arrays.update_array(&remainder_key, remainder);
        self.shrunk_remainders.insert(remainder_key.clone());
        self.changed.insert(remainder_key);
        if let Some(run) = self.runs.get_mut(key) {
            run.suppress_repeats();
        }
        true
    }

    /// Call it after each batch of snapshots. Reports the missing tasks of arrays that no source lists, once
    /// the rest of the array has ended: until then a capture of such a task may still come.
    pub fn finish_batch(&mut self, transitions: &mut Vec<Transition>) {
        self.report_missing_tasks(transitions, |run, live_count| {
            run.listing_source.is_none() && !run.is_active() && live_count <= 1
        });
    }

    /// `is_due` takes a remainder and the number of live runs in its array, including itself.
    fn report_missing_tasks(&mut self, transitions: &mut Vec<Transition>, is_due: impl Fn(&Run, usize) -> bool) {
        let mut keys: Vec<_> = self.shrunk_remainders.drain().collect();
        keys.sort_unstable();
        for key in keys {
            let Some(run) = self.runs.get_mut(&key).filter(|run| run.get_shrink_time().is_some()) else { continue };
            let live_count = self.arrays.count_live_runs(&get_parent_key(&run.job));
            if is_due(run, live_count) {
                transitions.extend(run.report_missing_tasks(&key));
                self.arrays.update_array(&key, run);
                self.changed.insert(key);
            } else {
                self.shrunk_remainders.insert(key);
            }
        }
    }

    /// Marks `id` as lost because Slurm has no record of it: a job, a whole array, or one task by either of its ids.
    pub fn mark_unknown_job(
        &mut self,
        cluster: Option<&Text>,
        id: &str,
        at: Timestamp,
        transitions: &mut Vec<Transition>,
    ) {
        let key = format_key(cluster, id);
        let keys = match self.arrays.list_live_runs(&key) {
            Some(keys) => keys,
            None if self.runs.contains_key(&key) => vec![key],
            None => self.arrays.find_live_tasks(&key),
        };
        self.mark_lost(keys, at + Seconds(1), at, transitions);
    }

    /// `listing_source` has listed all its jobs. Those that it last showed before `seen_before` are lost.
    pub fn finish_listing(
        &mut self,
        listing_source: &Text,
        seen_before: Timestamp,
        at: Timestamp,
        transitions: &mut Vec<Transition>,
    ) {
        let keys = self.runs.find_keys(|run| {
            run.is_active && run.last_snapshot_at < seen_before && run.listing_source.as_ref() == Some(listing_source)
        });
        self.mark_lost(keys, seen_before, at, transitions);
        self.report_missing_tasks(transitions, |run, _| {
            run.listing_source.as_ref() == Some(listing_source) && run.get_shrink_time() <= Some(seen_before)
        });
    }

    fn mark_lost(
        &mut self,
        mut keys: Vec<RunKey>,
        seen_before: Timestamp,
        at: Timestamp,
        transitions: &mut Vec<Transition>,
    ) {
        keys.sort_unstable();
        for key in keys {
            if let Some(run) =
                self.runs.get_mut(&key).filter(|run| run.is_active() && run.last_snapshot_at < seen_before)
            {
                transitions.push(run.mark_lost(&key, at));
                self.arrays.update_array(&key, run);
                self.changed.insert(key);
            }
        }
    }

    /// Records that rules have fired for a live run, and returns their event.
    pub fn record_fired_rules(&mut self, key: &RunKey, kind: EventKind, fired: &[FiredRule]) -> Option<Transition> {
        let transition = self.runs.get_mut(key)?.record_fired_rules(key, kind, fired);
        self.changed.insert(key.clone());
        Some(transition)
    }

    /// Lets the rules with `ids` fire again for the run of `job`, because their event was dropped.
    pub fn retract_fired_rules(&mut self, job: &Job, ids: &[u64]) {
        let key = get_run_key(job);
        if let Some(run) = self.runs.get_mut(&key) {
            run.fired_rules.retain(|fired| !ids.contains(&fired.rule));
            self.changed.insert(key);
        }
    }

    /// Keeps an event from a source's baseline read from being repeated when the record gains fields.
    pub fn suppress_repeats(&mut self, job: &Job) {
        if let Some(run) = self.runs.get_mut(&get_run_key(job)) {
            run.suppress_repeats();
        }
    }

    pub fn get_array_progress(&self, array: &str) -> Option<ArrayProgress> {
        self.arrays.get_progress(array)
    }

    /// The keys of the runs that must be stored again.
    pub fn take_changed(&mut self) -> HashSet<RunKey> {
        std::mem::take(&mut self.changed)
    }

    /// Frees those of `keys` that have ended. They are stored, and are restored if another snapshot comes.
    pub fn evict_ended_runs(&mut self, keys: &HashSet<RunKey>) {
        for key in keys {
            if self.runs.get_summary(key).is_some_and(|run| !run.is_live) {
                self.runs.remove(key);
            }
        }
    }

    /// Frees the runs that ended, and those that still seem live, if no snapshot has shown them since the given times.
    /// Returns the keys of the second kind, which the store should drop too.
    pub fn expire_runs(&mut self, ended_before: Timestamp, live_before: Timestamp) -> Vec<RunKey> {
        let abandoned = self.runs.find_keys(|run| run.is_live && run.updated_at < live_before);
        for key in self.runs.find_keys(|run| !run.is_live && run.updated_at < ended_before).iter().chain(&abandoned) {
            self.runs.remove(key);
        }
        self.runs.prune_dictionaries();
        self.arrays.prune_arrays(ended_before, |key| self.runs.contains_key(key));
        abandoned
    }
}
