//! The first messages of one queue, in memory. The store holds all of them.

use super::SendRequest;
use crate::model::Text;
use crate::store::{MessageForm, QueuePage, QueuedMessage};
use foldhash::{HashMap, HashSet};
use std::collections::VecDeque;

/// Messages in memory while sends succeed, and while they fail.
const MAX_LENGTH: usize = 10_000;
pub(super) const MAX_LENGTH_WHILE_FAILING: usize = 64;
/// How far the queue is searched for a message whose job has no unrecorded attempt.
const MAX_LOOKAHEAD: usize = 256;
/// A message is coalesced with the rest of the backlog if at least this many others qualify.
const MIN_COALESCED: usize = 8;

#[derive(Default)]
pub(super) struct Backlog {
    messages: VecDeque<QueuedMessage>,
    /// The store has queued messages beyond `messages`.
    pub has_more: bool,
    /// By thread, the messages of each attempt that has started and is not yet recorded. The job's next message waits.
    unrecorded: HashMap<Option<Text>, (i64, Vec<i64>)>,
}

impl Backlog {
    pub fn first(&self) -> Option<&QueuedMessage> {
        self.messages.front()
    }

    pub fn count_loaded(&self) -> usize {
        self.messages.len()
    }

    pub fn is_empty(&self) -> bool {
        self.messages.is_empty() && !self.has_more
    }

    pub fn count_unrecorded(&self) -> usize {
        self.unrecorded.len()
    }

    pub fn has_untried_message(&self) -> bool {
        self.messages.iter().any(|message| message.attempts == 0)
    }

    pub fn push(&mut self, mut message: QueuedMessage, is_failing: bool) {
        self.has_more |= self.count_loaded() >= if is_failing { MAX_LENGTH_WHILE_FAILING } else { MAX_LENGTH };
        if is_failing {
            message.cached_event = None;
        }
        if !self.has_more {
            self.messages.push_back(message);
        }
    }

    /// `page` does not reflect the unrecorded attempts, so their messages keep their state in memory.
    pub fn replace_page(&mut self, page: QueuePage) {
        let unrecorded: HashSet<_> =
            self.unrecorded.values().flat_map(|(seq, merged)| merged.iter().chain([seq])).collect();
        self.messages.retain(|message| unrecorded.contains(&message.seq));
        self.messages.extend(page.messages.into_iter().filter(|message| !unrecorded.contains(&message.seq)));
        self.has_more = page.has_more;
        self.defer_failing_jobs();
    }

    /// Frees the memory of a queue that is not being sent.
    pub fn release_memory(&mut self) {
        let length = self.count_loaded();
        let mut index = 0;
        self.messages.retain_mut(|message| {
            index += 1;
            message.cached_event = None;
            index <= MAX_LENGTH_WHILE_FAILING
                || self.unrecorded.get(&message.thread).is_some_and(|(seq, _)| *seq == message.seq)
        });
        self.messages.shrink_to_fit();
        self.has_more |= self.count_loaded() < length;
    }

    pub fn take_next(&mut self, may_coalesce: bool) -> Option<SendRequest> {
        let is_free = |message: &QueuedMessage| !self.unrecorded.contains_key(&message.thread);
        let index = self.messages.iter().take(MAX_LOOKAHEAD).position(is_free)?;
        let mut message = self.messages.remove(index)?;
        let merged = if may_coalesce { self.coalesce_into(&mut message) } else { Vec::new() };
        self.unrecorded.insert(message.thread.clone(), (message.seq, merged.clone()));
        Some(SendRequest { message, merged })
    }

    pub fn push_front(&mut self, message: QueuedMessage) {
        self.messages.push_front(message);
    }

    pub fn mark_recorded(&mut self, thread: &Option<Text>) {
        self.unrecorded.remove(thread);
    }

    /// Removes the messages that can be merged into `first`, and returns their `seq`.
    fn coalesce_into(&mut self, first: &mut QueuedMessage) -> Vec<i64> {
        // A job's later messages must not overtake one that stays separate.
        let is_pinned = |message: &QueuedMessage| message.attempts > 0 || message.is_warning;
        let pinned_threads: HashSet<_> = self
            .messages
            .iter()
            .filter(|message| is_pinned(message))
            .filter_map(|message| message.thread.clone())
            .collect();
        let can_merge = |message: &QueuedMessage| {
            !matches!(message.form, MessageForm::ArrayEnd | MessageForm::Digest)
                && !is_pinned(message)
                && message.thread.as_ref().map_or(pinned_threads.is_empty(), |thread| !pinned_threads.contains(thread))
                && message.route == first.route
        };
        let merged: Vec<_> =
            self.messages.iter().filter(|message| can_merge(message)).map(|message| message.seq).collect();
        if !can_merge(first) || merged.len() < MIN_COALESCED {
            return Vec::new();
        }
        self.messages.retain(|message| !can_merge(message));
        first.form = MessageForm::Summary;
        first.thread = None;
        first.cached_event = None;
        merged
    }

    /// A summary may share a job with any other message, so it is reordered only after many failures.
    fn may_reorder(&self, failure_count: u32) -> bool {
        failure_count >= 27 || self.messages.iter().all(|message| message.thread.is_some())
    }

    /// Moves the first job's messages to the back, in case the error is caused by their content.
    pub fn defer_first_job(&mut self, failure_count: u32) {
        if let Some(thread) = self.first().map(|message| message.thread.clone())
            && self.may_reorder(failure_count)
        {
            self.messages.make_contiguous().sort_by_key(|message| message.thread == thread);
        }
    }

    /// Moves the jobs that have a message with `attempts >= 3` to the back of a newly loaded page.
    fn defer_failing_jobs(&mut self) {
        let failing: HashSet<_> = self
            .messages
            .iter()
            .filter(|message| message.attempts >= 3)
            .map(|message| message.thread.clone())
            .collect();
        let failure_count: u32 = self.messages.iter().map(|message| message.attempts).sum();
        // Messages with `attempts > 0` cannot be coalesced, so a long outage tries new ones exponentially less often.
        if failure_count >= 3u32.saturating_pow(failing.len() as u32) && self.may_reorder(failure_count) {
            self.messages.make_contiguous().sort_by_key(|message| failing.contains(&message.thread));
        }
    }
}
