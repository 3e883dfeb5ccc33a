//! The dispatcher as a state machine from [`Input`] to [`Action`]. It does no I/O and reads no clock.

mod backlog;
mod queue;
#[cfg(test)]
mod tests;

use crate::group::MIN_GROUP_WAIT;
use crate::model::{Seconds, Text, Timestamp};
use crate::store::{QueueChange, QueuePage, QueueState, QueuedMessage, StoredRoute};
use foldhash::{HashMap, HashSet};
use queue::DestinationQueue;
use std::time::{Duration, Instant};

/// How often the store is checked for summaries and digests that are due.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);
const STORE_RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// Wait between commits while many sends are in flight: a commit costs the same for one outcome as for many.
const BATCH_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
pub struct ClockReading {
    pub instant: Instant,
    pub time: Timestamp,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ShutdownMode {
    /// Attempt everything that is due.
    Drain,
    /// Start no more sends.
    Stop,
}

pub enum Input {
    /// These and `Synced` must arrive in the order of their transactions.
    Enqueued(Vec<QueuedMessage>),
    Synced(SyncResult),
    /// The request is returned, to be repeated.
    SyncFailed(SyncRequest),
    Attempted(Box<SendRequest>, AttemptResult),
    /// The configuration or a subscription has changed.
    RoutesChanged,
    Shutdown(ShutdownMode),
}

pub enum Action {
    Send(Box<SendRequest>),
    /// At most one is outstanding.
    Sync(SyncRequest),
    Exit,
}

pub struct SendRequest {
    pub message: QueuedMessage,
    /// Messages to merge into it first.
    pub merged: Vec<i64>,
}

pub enum AttemptResult {
    Sent {
        receipt: SendRecord,
        min_interval: Duration,
    },
    Transient {
        reason: String,
        retry_after: Option<Duration>,
    },
    /// Affects this message only.
    Rejected(String),
    /// An HTTP destination refuses the URL or the credentials, possibly temporarily.
    Refused(String),
    MailboxRefused(String),
    /// The message is now in another queue.
    Moved {
        queue: i64,
    },
    /// Not sent, because the configuration has another address for it.
    StaleRoute,
}

/// The stored details of a successful send.
#[derive(Clone, Debug, Default)]
pub struct SendRecord {
    /// The service's id of the thread that the message started.
    pub thread_root: Option<String>,
    /// Set if the message was dropped or sent through another channel.
    pub note: Option<&'static str>,
}

#[derive(Clone, Debug)]
pub enum DeliveryResult {
    Sent(SendRecord),
    Retry(String),
    Failed(String),
}

/// The changes to store for one attempt.
pub struct AttemptOutcome {
    pub message: i64,
    pub queue: QueueState,
    pub thread: Option<Text>,
    /// `None` if there is nothing to record.
    pub result: Option<DeliveryResult>,
    pub queue_change: Option<QueueChange>,
}

impl AttemptOutcome {
    fn new(message: &QueuedMessage) -> Self {
        Self {
            message: message.seq,
            queue: message.queue,
            thread: message.thread.clone(),
            result: None,
            queue_change: None,
        }
    }
}

/// Work for the store, in the order of the fields.
#[derive(Default)]
pub struct SyncRequest {
    pub outcomes: Vec<AttemptOutcome>,
    /// Close due messages, with this lookahead.
    pub close_lookahead: Option<Seconds>,
    /// Redirect the messages whose route has changed, except these, which are in flight.
    pub redirect_except: Option<HashSet<i64>>,
    /// Load the first page of these, and of each queue that the other steps changed.
    pub queues_to_load: HashSet<i64>,
    pub loads_all_queues: bool,
}

#[derive(Default)]
pub struct SyncResult {
    pub recorded: Vec<AttemptOutcome>,
    pub pages: Vec<QueuePage>,
    /// Messages that could not be redirected.
    pub failed_count: usize,
}

pub struct DispatchState {
    queues: HashMap<i64, DestinationQueue>,
    in_flight: HashSet<i64>,
    next_request: SyncRequest,
    is_syncing: bool,
    next_sync_at: Instant,
    next_poll_at: Instant,
    /// While either is set no send starts, so that no message overtakes one that is being redirected.
    needs_redirect: bool,
    is_redirecting: bool,
    shutdown: Option<ShutdownMode>,
    exit_deadline: Option<Instant>,
    pub failed_count: usize,
}

impl DispatchState {
    pub fn new(now: ClockReading) -> Self {
        Self {
            queues: HashMap::default(),
            in_flight: HashSet::default(),
            next_request: SyncRequest { loads_all_queues: true, ..SyncRequest::default() },
            is_syncing: false,
            next_sync_at: now.instant,
            next_poll_at: now.instant,
            needs_redirect: true,
            is_redirecting: false,
            shutdown: None,
            exit_deadline: None,
            failed_count: 0,
        }
    }

    /// Returns the outcome of an `Attempted` input, for logs and metrics.
    pub fn handle_input(&mut self, input: Input, now: ClockReading) -> Option<&AttemptOutcome> {
        match input {
            Input::Enqueued(messages) => {
                for message in messages {
                    self.get_or_create_queue(message.queue, now).push(message, now);
                }
            }
            Input::Synced(result) => self.handle_sync_result(result, now),
            Input::SyncFailed(request) => self.handle_sync_failure(request, now),
            Input::Attempted(request, result) => return self.handle_attempt(*request, result, now),
            Input::RoutesChanged => self.needs_redirect = true,
            Input::Shutdown(mode) => {
                self.shutdown = Some(mode);
                self.next_poll_at = now.instant;
                self.exit_deadline = (mode == ShutdownMode::Stop).then(|| now.instant + SHUTDOWN_TIMEOUT);
            }
        }
        None
    }

    fn get_or_create_queue(&mut self, state: QueueState, now: ClockReading) -> &mut DestinationQueue {
        self.queues.entry(state.seq).or_insert_with(|| DestinationQueue::new(state, now))
    }

    fn handle_attempt(
        &mut self,
        request: SendRequest,
        result: AttemptResult,
        now: ClockReading,
    ) -> Option<&AttemptOutcome> {
        let SendRequest { message, merged } = request;
        for seq in merged.iter().chain([&message.seq]) {
            self.in_flight.remove(seq);
        }
        match result {
            AttemptResult::Moved { queue } => _ = self.next_request.queues_to_load.insert(queue),
            AttemptResult::StaleRoute => {
                self.needs_redirect = true;
                self.next_request.queues_to_load.insert(message.queue.seq);
            }
            _ => {}
        }
        let outcome = self.queues.get_mut(&message.queue.seq)?.handle_result(message, result, now);
        self.failed_count += usize::from(matches!(outcome.result, Some(DeliveryResult::Failed(_))));
        if outcome.queue_change == Some(QueueChange::Resume) {
            // Loads the failed messages that the resumption reopens.
            self.next_poll_at = now.instant;
        }
        self.next_request.outcomes.push(outcome);
        self.next_request.outcomes.last()
    }

    fn handle_sync_result(&mut self, result: SyncResult, now: ClockReading) {
        self.is_syncing = false;
        self.is_redirecting = false;
        self.failed_count += result.failed_count;
        self.next_sync_at = now.instant + if self.in_flight.len() > 8 { BATCH_INTERVAL } else { Duration::ZERO };
        for outcome in result.recorded {
            if let Some(queue) = self.queues.get_mut(&outcome.queue.seq) {
                queue.backlog.mark_recorded(&outcome.thread);
            }
        }
        for page in result.pages {
            self.get_or_create_queue(page.queue, now).replace_page(page, now);
        }
    }

    fn handle_sync_failure(&mut self, request: SyncRequest, now: ClockReading) {
        self.is_syncing = false;
        self.needs_redirect |= std::mem::take(&mut self.is_redirecting);
        self.next_sync_at = now.instant + STORE_RETRY_INTERVAL;
        self.next_request.outcomes.splice(0..0, request.outcomes);
        self.next_request.queues_to_load.extend(request.queues_to_load);
        self.next_request.loads_all_queues |= request.loads_all_queues;
        if self.shutdown.is_some() {
            self.exit_deadline.get_or_insert(now.instant + SHUTDOWN_TIMEOUT);
        }
    }

    /// `may_send` is false while the lease may have expired.
    pub fn take_actions(&mut self, may_send: bool, now: ClockReading) -> Vec<Action> {
        self.queues.retain(|_, queue| !queue.is_disposable(now));
        let is_stopping = self.shutdown == Some(ShutdownMode::Stop);
        let mut actions = Vec::new();
        if may_send && !is_stopping && !self.needs_redirect && !self.is_redirecting {
            for queue in self.queues.values_mut().filter(|queue| self.shutdown.is_none() || !queue.is_blocked(now)) {
                while let Some(request) = queue.take_next(now) {
                    self.in_flight.extend(request.merged.iter().chain([&request.message.seq]));
                    actions.push(Action::Send(Box::new(request)));
                }
            }
        }
        if !self.is_syncing && now.instant >= self.next_sync_at {
            actions.extend(self.take_sync_request(is_stopping, now).map(Action::Sync));
        }
        let is_finished = |queue: &DestinationQueue| {
            !queue.is_busy() && (is_stopping || queue.backlog.is_empty() || queue.is_blocked(now))
        };
        let is_store_idle = !self.is_syncing && (is_stopping || now.instant >= self.next_sync_at);
        let is_done = self.shutdown.is_some() && is_store_idle && self.queues.values().all(is_finished);
        if is_done || self.exit_deadline.is_some_and(|deadline| now.instant >= deadline) {
            actions.push(Action::Exit);
        }
        actions
    }

    fn take_sync_request(&mut self, is_stopping: bool, now: ClockReading) -> Option<SyncRequest> {
        let mut request = std::mem::take(&mut self.next_request);
        if is_stopping {
            request = SyncRequest { outcomes: request.outcomes, ..SyncRequest::default() };
        } else {
            if now.instant >= self.next_poll_at {
                self.next_poll_at = now.instant + POLL_INTERVAL;
                // During a drain no more events can join a summary.
                request.close_lookahead = Some(if self.shutdown.is_some() { MIN_GROUP_WAIT } else { Seconds::ZERO });
            }
            self.is_redirecting = std::mem::take(&mut self.needs_redirect);
            request.redirect_except = self.is_redirecting.then(|| self.in_flight.clone());
            request
                .queues_to_load
                .extend(self.queues.iter().filter(|(_, queue)| queue.needs_page()).map(|(seq, _)| seq));
        }
        self.is_syncing = !request.outcomes.is_empty()
            || request.close_lookahead.is_some()
            || self.is_redirecting
            || !request.queues_to_load.is_empty()
            || request.loads_all_queues;
        self.is_syncing.then_some(request)
    }

    /// When to call `take_actions` again if no input arrives.
    pub fn get_wake_time(&self, now: ClockReading) -> Instant {
        let queue_times = self.queues.values().filter_map(|queue| queue.get_wake_time(now));
        let store_times = [self.next_sync_at, self.next_poll_at].into_iter().filter(|&time| time > now.instant);
        queue_times.chain(store_times).fold(now.instant + POLL_INTERVAL, Instant::min)
    }

    /// The route of the next message of each queue that is failing.
    pub fn list_failing_routes(&self, now: ClockReading) -> impl Iterator<Item = &StoredRoute> {
        let failing = self.queues.values().filter(move |queue| queue.is_failing(now));
        failing.filter_map(|queue| Some(&queue.backlog.first()?.route))
    }

    /// Whether the queue's messages were already reported as undelivered by an earlier run.
    pub fn is_dormant(&self, queue: i64) -> bool {
        self.queues.get(&queue).is_some_and(|queue| queue.is_dormant)
    }
}
