//! The events that wait for their owner's files. Each job's events leave in order.

use super::PendingEvent;
use crate::inspect::LogResult;
use crate::model::Text;
use crate::track::{self, RunKey};
use foldhash::HashMap;
use std::collections::{BTreeSet, VecDeque};

struct PendingEntry {
    event: PendingEvent,
    /// `None` while its logs are being read.
    log_result: Option<LogResult>,
    awaits_subscription: bool,
}

#[derive(Default)]
pub struct PendingQueue {
    entries: HashMap<u64, Box<PendingEntry>>,
    last_id: u64,
    ids_by_thread: HashMap<Text, VecDeque<u64>>,
    ids_awaiting_user: HashMap<Text, Vec<u64>>,
    /// How many entries each array has.
    array_counts: HashMap<RunKey, usize>,
    /// Entries that may have become ready.
    updated_ids: Vec<u64>,
    unstored_ids: BTreeSet<u64>,
    removed_ids: Vec<u64>,
}

impl PendingQueue {
    pub fn with_first_id(id: u64) -> Self {
        Self { last_id: id - 1, ..Self::default() }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn has_thread(&self, thread: &str) -> bool {
        self.ids_by_thread.contains_key(thread)
    }

    pub fn has_array(&self, array: &str) -> bool {
        self.array_counts.contains_key(array)
    }

    pub fn get(&self, id: u64) -> Option<&PendingEvent> {
        self.entries.get(&id).map(|entry| &entry.event)
    }

    pub fn get_mut(&mut self, id: u64) -> Option<&mut PendingEvent> {
        self.entries.get_mut(&id).map(|entry| &mut entry.event)
    }

    /// The id for an event that is not stored yet.
    pub fn allocate_id(&mut self) -> u64 {
        self.last_id += 1;
        self.unstored_ids.insert(self.last_id);
        self.last_id
    }

    /// Ids must ascend.
    pub fn push(&mut self, id: u64, event: PendingEvent, log_result: Option<LogResult>, awaits_subscription: bool) {
        let job = &event.transition.event.job;
        self.last_id = id;
        self.ids_by_thread.entry(event.transition.thread.clone()).or_default().push_back(id);
        if awaits_subscription {
            self.ids_awaiting_user.entry(job.user.clone().unwrap_or_default()).or_default().push(id);
        }
        if job.array_job_id.is_some() {
            *self.array_counts.entry(track::get_parent_key(job)).or_default() += 1;
        }
        self.updated_ids.push(id);
        self.entries.insert(id, Box::new(PendingEntry { event, log_result, awaits_subscription }));
    }

    pub fn set_log_result(&mut self, id: u64, result: LogResult) {
        if let Some(entry) = self.entries.get_mut(&id) {
            entry.log_result = Some(result);
            self.updated_ids.push(id);
        }
    }

    pub fn mark_subscription_checked(&mut self, user: &str) {
        for id in self.ids_awaiting_user.remove(user).unwrap_or_default() {
            if let Some(entry) = self.entries.get_mut(&id) {
                entry.awaits_subscription = false;
                self.updated_ids.push(id);
            }
        }
    }

    /// Removes the events that wait for nothing more, oldest first.
    pub fn take_ready(&mut self) -> Vec<(PendingEvent, LogResult)> {
        let mut ready = Vec::new();
        for id in std::mem::take(&mut self.updated_ids) {
            let Some(thread) = self.get(id).map(|event| event.transition.thread.clone()) else { continue };
            while let Some(next) = self.pop_ready(&thread) {
                ready.push(next);
            }
        }
        ready.sort_by_key(|(id, _)| *id);
        ready.into_iter().map(|(_, entry)| (entry.event, entry.log_result.unwrap_or_default())).collect()
    }

    fn pop_ready(&mut self, thread: &Text) -> Option<(u64, Box<PendingEntry>)> {
        let ids = self.ids_by_thread.get_mut(thread)?;
        let is_ready = |entry: &PendingEntry| entry.log_result.is_some() && !entry.awaits_subscription;
        let id = ids.pop_front_if(|id| is_ready(&self.entries[id]))?;
        if ids.is_empty() {
            self.ids_by_thread.remove(thread);
        }
        if !self.unstored_ids.remove(&id) {
            self.removed_ids.push(id);
        }
        let entry = self.entries.remove(&id)?;
        let job = &entry.event.transition.event.job;
        if job.array_job_id.is_some() {
            let array = track::get_parent_key(job);
            match self.array_counts.get_mut(&array) {
                Some(count) if *count > 1 => *count -= 1,
                _ => drop(self.array_counts.remove(&array)),
            }
        }
        Some((id, entry))
    }

    /// The ids whose rows must be stored, or deleted if [`Self::get`] has no such event.
    pub fn take_changed_ids(&mut self) -> Vec<u64> {
        self.removed_ids.drain(..).chain(std::mem::take(&mut self.unstored_ids)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Cause, Diagnosis, Event, Job, Timestamp};
    use crate::track::Transition;

    fn push_event(queue: &mut PendingQueue, thread: &str, log_result: Option<LogResult>) -> u64 {
        let id = queue.allocate_id();
        let event = Event::new_incident(
            "",
            Timestamp::from_unix(id as i64),
            Job::default(),
            Diagnosis::new(Cause::Unknown, "", ""),
        );
        queue.push(id, Transition { thread: thread.into(), ..Transition::from_event(event) }.into(), log_result, false);
        id
    }

    fn take_ready_ids(queue: &mut PendingQueue) -> Vec<i64> {
        queue.take_ready().iter().map(|(event, _)| event.transition.event.at.as_unix()).collect()
    }

    #[test]
    fn event_waits_only_behind_its_own_job() {
        let mut queue = PendingQueue::default();
        let blocked = push_event(&mut queue, "a", None);
        push_event(&mut queue, "a", Some(LogResult::default()));
        push_event(&mut queue, "b", Some(LogResult::default()));
        assert_eq!(take_ready_ids(&mut queue), [3]);
        assert_eq!(queue.take_changed_ids(), [1, 2]);
        queue.set_log_result(blocked, LogResult::default());
        assert_eq!(take_ready_ids(&mut queue), [1, 2]);
        assert_eq!(queue.take_changed_ids(), [1, 2]);
        assert!(queue.is_empty() && !queue.has_thread("a"));
    }
}
