//! One queue's concurrency, rate limit, backoff and pause. No queue waits for another.

use super::backlog::{Backlog, MAX_LENGTH_WHILE_FAILING};
use super::{AttemptOutcome, AttemptResult, ClockReading, DeliveryResult, SendRequest};
use crate::model::{Seconds, Timestamp};
use crate::store::{QueueChange, QueuePage, QueueState, QueuedMessage};
use crate::util::time::{DAY, HOUR};
use std::time::{Duration, Instant};

/// Limits for a machine-readable destination. Any other gets one message at a time.
const MAX_IN_FLIGHT: usize = 64;
const MAX_UNRECORDED: usize = 2048;
/// Messages that are sent without the service's minimum interval between them.
const BURST_SIZE: u32 = 3;
/// Consecutive refusals, 1, 2 and 4 s apart, that pause an HTTP destination.
const REFUSALS_TO_PAUSE: u32 = 4;
/// Time between probes of a paused HTTP destination: half the pause's duration, within these bounds.
const MIN_PROBE_INTERVAL: Seconds = Seconds(8);
const MAX_PROBE_INTERVAL: Seconds = HOUR;
/// Relays ban senders that repeat mail to a refused address.
const MAILBOX_PROBE_INTERVAL: Seconds = DAY;
/// A message fails when its destination has been down this long, or has been accepting others that long.
const MAX_OUTAGE: Seconds = Seconds::days(7);
const MAX_MESSAGE_FAILURE: Seconds = HOUR;

pub(super) struct DestinationQueue {
    pub backlog: Backlog,
    in_flight_count: usize,
    resume_at: Instant,
    /// When the sends so far would have finished at the service's rate limit.
    rate_limited_until: Instant,
    /// Consecutive transient failures.
    failure_count: u32,
    /// Refusals since the last success.
    refusal_count: u32,
    paused_at: Option<Timestamp>,
    last_success_at: Option<Timestamp>,
    /// No message has finished since the last page was loaded, so loading again would return the same.
    is_page_fresh: bool,
    /// The backlog was shrunk, and is loaded again before the next send so that it can be coalesced entirely.
    needs_full_page: bool,
    /// It was paused before this process started, and has had no attempt or new message since.
    pub is_dormant: bool,
}

impl DestinationQueue {
    pub fn new(state: QueueState, now: ClockReading) -> Self {
        let wait = state.not_before.map_or(Seconds::ZERO, |time| (time - now.time).min(DAY));
        Self {
            backlog: Backlog::default(),
            in_flight_count: 0,
            resume_at: now.instant + wait.to_duration(),
            rate_limited_until: now.instant,
            failure_count: 0,
            refusal_count: 0,
            paused_at: state.paused_at,
            last_success_at: None,
            is_page_fresh: false,
            needs_full_page: false,
            is_dormant: state.paused_at.is_some(),
        }
    }

    pub fn push(&mut self, message: QueuedMessage, now: ClockReading) {
        self.is_dormant = false;
        self.backlog.push(message, self.is_failing(now));
    }

    pub fn replace_page(&mut self, page: QueuePage, now: ClockReading) {
        // `jobherald retry` has ended the pause.
        if self.paused_at.is_some() && page.queue.paused_at.is_none() && !self.is_busy() {
            *self = Self::new(page.queue, now);
        }
        self.backlog.replace_page(page);
        self.is_page_fresh = true;
        self.needs_full_page = false;
        if self.is_failing(now) {
            self.backlog.release_memory();
        }
    }

    pub fn needs_page(&self) -> bool {
        let is_exhausted =
            self.backlog.count_loaded() == 0 || (!self.is_page_fresh && !self.backlog.has_untried_message());
        self.needs_full_page || (self.backlog.has_more && is_exhausted)
    }

    pub fn is_busy(&self) -> bool {
        self.backlog.count_unrecorded() > 0
    }

    fn has_errors(&self) -> bool {
        self.failure_count > 0 || self.refusal_count > 0 || self.paused_at.is_some()
    }

    pub fn is_failing(&self, now: ClockReading) -> bool {
        self.has_errors() || self.is_blocked(now)
    }

    /// Whether a drain stops waiting for it. It does wait for the probes that confirm a refusal.
    pub fn is_blocked(&self, now: ClockReading) -> bool {
        let max_wait = if self.paused_at.is_some() { Duration::ZERO } else { Duration::from_secs(5) };
        self.failure_count > 0 || self.resume_at > now.instant + max_wait
    }

    /// Whether it has no state that the store lacks.
    pub fn is_disposable(&self, now: ClockReading) -> bool {
        let has_wait =
            self.rate_limited_until > now.instant || (self.paused_at.is_none() && self.resume_at > now.instant);
        self.backlog.is_empty() && !self.is_busy() && !has_wait
    }

    pub fn get_wake_time(&self, now: ClockReading) -> Option<Instant> {
        (self.resume_at > now.instant && !self.backlog.is_empty()).then_some(self.resume_at)
    }

    pub fn take_next(&mut self, now: ClockReading) -> Option<SendRequest> {
        let is_machine_readable = self.backlog.first()?.is_machine_readable;
        let has_capacity = if is_machine_readable && !self.has_errors() {
            self.in_flight_count < MAX_IN_FLIGHT && self.backlog.count_unrecorded() < MAX_UNRECORDED
        } else {
            !self.is_busy()
        };
        if !has_capacity || self.needs_full_page || self.resume_at > now.instant {
            return None;
        }
        // The first message after a start may have been sent already, so it must keep its members.
        let request = self.backlog.take_next(!is_machine_readable && self.last_success_at.is_some())?;
        self.in_flight_count += 1;
        self.is_dormant = false;
        Some(request)
    }

    pub fn handle_result(
        &mut self,
        message: QueuedMessage,
        result: AttemptResult,
        now: ClockReading,
    ) -> AttemptOutcome {
        self.in_flight_count -= 1;
        let mut outcome = AttemptOutcome::new(&message);
        match result {
            AttemptResult::Sent { receipt, min_interval } => {
                outcome.queue_change = self.handle_success(min_interval, now);
                outcome.result = Some(DeliveryResult::Sent(receipt));
            }
            AttemptResult::Transient { reason, retry_after } if !self.has_expired(&message, now) => {
                outcome.queue_change = self.handle_transient_error(message, retry_after, now);
                outcome.result = Some(DeliveryResult::Retry(reason));
            }
            AttemptResult::Refused(reason) if !self.is_refused_alone(&message) => {
                outcome.queue_change = self.handle_refusal(message, &reason, now);
                outcome.result = Some(DeliveryResult::Retry(reason));
            }
            AttemptResult::MailboxRefused(reason) => {
                self.finish_message();
                outcome.queue_change = Some(self.pause_queue(&reason, MAILBOX_PROBE_INTERVAL, now));
                outcome.result = Some(DeliveryResult::Failed(reason));
            }
            AttemptResult::Transient { reason, .. }
            | AttemptResult::Refused(reason)
            | AttemptResult::Rejected(reason) => {
                self.finish_message();
                outcome.result = Some(DeliveryResult::Failed(reason));
            }
            AttemptResult::Moved { .. } => self.finish_message(),
            AttemptResult::StaleRoute => self.backlog.push_front(message),
        }
        outcome
    }

    fn finish_message(&mut self) {
        self.failure_count = 0;
        self.is_page_fresh = false;
    }

    fn handle_success(&mut self, min_interval: Duration, now: ClockReading) -> Option<QueueChange> {
        let was_shrunk = self.backlog.has_more && self.backlog.count_loaded() <= MAX_LENGTH_WHILE_FAILING;
        self.needs_full_page |= was_shrunk && (self.has_errors() || self.last_success_at.is_none());
        self.finish_message();
        self.refusal_count = 0;
        self.last_success_at = Some(now.time);
        self.rate_limited_until = self.rate_limited_until.max(now.instant) + min_interval;
        let next_send_at = self.rate_limited_until.checked_sub(min_interval * (BURST_SIZE - 1));
        self.resume_at = self.resume_at.max(next_send_at.unwrap_or(now.instant));
        self.paused_at.take().map(|_| QueueChange::Resume)
    }

    fn handle_transient_error(
        &mut self,
        message: QueuedMessage,
        retry_after: Option<Duration>,
        now: ClockReading,
    ) -> Option<QueueChange> {
        if self.requeue_message(message, now) {
            self.failure_count += 1;
            let max_backoff = if self.failure_count < 20 { 60.0 } else { 300.0 };
            let backoff = (0.25 * 2f64.powi(self.failure_count.min(20) as i32 - 1)).min(max_backoff);
            self.resume_at = now.instant + Duration::from_secs_f64(backoff * (0.75 + fastrand::f64() / 2.0));
            if self.failure_count >= 3 && 3u32.pow(self.failure_count.ilog(3)) == self.failure_count {
                self.backlog.defer_first_job(self.failure_count);
            }
        }
        let retry_after = retry_after?.min(DAY.to_duration());
        self.resume_at = self.resume_at.max(now.instant + retry_after);
        Some(QueueChange::Throttle { not_before: now.time + Seconds::from(retry_after) + Seconds(1) })
    }

    fn handle_refusal(&mut self, message: QueuedMessage, reason: &str, now: ClockReading) -> Option<QueueChange> {
        if !self.requeue_message(message, now) {
            return None;
        }
        self.failure_count = 0;
        self.refusal_count += 1;
        if self.paused_at.is_none() && self.refusal_count < REFUSALS_TO_PAUSE {
            self.resume_at = now.instant + Duration::from_secs(1 << (self.refusal_count - 1));
            return None;
        }
        if self.refusal_count >= REFUSALS_TO_PAUSE && self.refusal_count.is_power_of_two() {
            self.backlog.defer_first_job(self.refusal_count);
        }
        let pause_duration = now.time - self.paused_at.unwrap_or(now.time);
        Some(self.pause_queue(reason, (pause_duration / 2).clamp(MIN_PROBE_INTERVAL, MAX_PROBE_INTERVAL), now))
    }

    /// Returns whether the failure counts: concurrent requests fail together, and only the first does.
    fn requeue_message(&mut self, mut message: QueuedMessage, now: ClockReading) -> bool {
        message.attempts += 1;
        message.failing_since.get_or_insert(now.time);
        self.backlog.push_front(message);
        self.backlog.release_memory();
        self.resume_at <= now.instant
    }

    fn pause_queue(&mut self, reason: &str, probe_interval: Seconds, now: ClockReading) -> QueueChange {
        self.paused_at.get_or_insert(now.time);
        self.resume_at = now.instant + probe_interval.to_duration();
        self.backlog.release_memory();
        QueueChange::Pause { reason: reason.into(), probe_at: now.time + probe_interval }
    }

    /// Whether the destination keeps refusing `message` although it has accepted another since.
    fn is_refused_alone(&self, message: &QueuedMessage) -> bool {
        message.attempts >= REFUSALS_TO_PAUSE && self.last_success_at > message.failing_since
    }

    /// Requires attempts as well as time, since the watcher may have been down or its clock set forward.
    fn has_expired(&self, message: &QueuedMessage, now: ClockReading) -> bool {
        let Some(since) = message.failing_since else { return false };
        (message.attempts > 1000 && now.time - since > MAX_OUTAGE)
            || (message.attempts > 50 && self.last_success_at.is_some_and(|time| time - since > MAX_MESSAGE_FAILURE))
    }
}
