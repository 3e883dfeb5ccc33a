//! Queues requests by account, drops duplicates, and sends each reply.

use super::command::{Command, parse_command, starts_with_action};
use super::confirmations::Confirmations;
use super::execute::{CommandError, Session};
use super::reply::Reply;
use super::request::{Input, Request};
use crate::context::AppContext;
use crate::metrics::{ChatRequestLabel, Metrics};
use crate::model::{Seconds, Text, Timestamp};
use crate::notify::SendError;
use crate::service::PlannedAction;
use crate::store::chat::RecordKind;
use crate::store::{self, Durability, ReadClass, SharedStore};
use crate::subscription::Subscriptions;
use crate::user_process::Accounts;
use foldhash::HashMap;
use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use tokio::sync::{Semaphore, SemaphorePermit, watch};

const MAX_QUEUED_REQUESTS: usize = 64;
const MAX_CONCURRENT_SLURM_COMMANDS: usize = 8;
pub const MAX_SLURM_COMMANDS_PER_MINUTE: u32 = 60;
const KEY_TTL: Seconds = Seconds::days(1);
const MAX_REPLY_ATTEMPTS: u32 = 4;
const MAX_REPLY_DELAY: Duration = Duration::from_secs(30);

/// A server key and an account id.
type QueueKey = (String, String);

pub struct Handler {
    pub context: watch::Receiver<Arc<AppContext>>,
    pub store: SharedStore,
    pub subscriptions: Arc<Subscriptions>,
    pub accounts: Arc<Accounts>,
    metrics: Arc<Metrics>,
    slurm_permits: Semaphore,
    state: Mutex<HandlerState>,
}

#[derive(Default)]
pub struct HandlerState {
    pub confirmations: Confirmations<PlannedAction>,
    /// An entry exists while a task serves it. One account's requests run in order, so a double click cannot race.
    queues: HashMap<QueueKey, VecDeque<Request>>,
    /// By user: the start of the current minute, and the commands since.
    command_counts: HashMap<Text, (Timestamp, u32)>,
}

impl Handler {
    pub fn new(
        context: watch::Receiver<Arc<AppContext>>,
        store: SharedStore,
        subscriptions: Arc<Subscriptions>,
        metrics: Arc<Metrics>,
    ) -> Self {
        let slurm_permits = Semaphore::new(MAX_CONCURRENT_SLURM_COMMANDS);
        Self {
            context,
            store,
            subscriptions,
            accounts: Arc::default(),
            metrics,
            slurm_permits,
            state: Mutex::default(),
        }
    }

    pub fn lock_state(&self) -> MutexGuard<'_, HandlerState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn now(&self) -> Timestamp {
        self.context.borrow().clock.now()
    }

    /// Returns at once. The request is served even if its connection is lost.
    pub fn submit_request(self: &Arc<Self>, request: Request) {
        let key = (request.account.server.clone(), request.account.id.clone());
        match self.lock_state().queues.entry(key.clone()) {
            Entry::Occupied(queue) if queue.get().len() >= MAX_QUEUED_REQUESTS => {
                self.metrics.count_chat_request(ChatRequestLabel::Refused);
            }
            Entry::Occupied(mut queue) => queue.get_mut().push_back(request),
            Entry::Vacant(entry) => {
                entry.insert([request].into());
                tokio::spawn(self.clone().serve_queue(key));
            }
        }
    }

    /// Bounds the load on Slurm. `None` if `user` has exceeded their rate.
    pub async fn acquire_slurm_permit(&self, user: &Text) -> Option<SemaphorePermit<'_>> {
        let now = self.now();
        let count = {
            let counts = &mut self.lock_state().command_counts;
            counts.retain(|_, (start, _)| (now - *start).abs() < Seconds::minutes(1));
            let (_, count) = counts.entry(user.clone()).or_insert((now, 0));
            *count += 1;
            *count
        };
        if count > MAX_SLURM_COMMANDS_PER_MINUTE { None } else { self.slurm_permits.acquire().await.ok() }
    }

    pub async fn has_key(&self, kind: RecordKind, key: String) -> store::Result<bool> {
        let now = self.now();
        Ok(self
            .store
            .read(ReadClass::Short, move |store| store.find_chat_record::<()>(kind, &key, now))
            .await?
            .is_some())
    }

    pub async fn save_key(&self, kind: RecordKind, key: String) -> store::Result<()> {
        let now = self.now();
        let save = move |writer: &store::StoreWriter| writer.save_chat_record(kind, &key, &(), now + KEY_TTL, now);
        self.store.run_exclusive(|store| store.write_transaction(Durability::Full, save)).await
    }

    async fn serve_queue(self: Arc<Self>, key: QueueKey) {
        while let Some(request) = self.take_request(&key) {
            self.serve_request(request).await;
        }
    }

    fn take_request(&self, key: &QueueKey) -> Option<Request> {
        let queues = &mut self.lock_state().queues;
        let request = queues.get_mut(key)?.pop_front();
        if request.is_none() {
            queues.remove(key);
        }
        request
    }

    async fn serve_request(&self, mut request: Request) {
        let Some(input) = request.conversation.read_input().await else { return };
        let context = self.context.borrow().clone();
        let (label, mut reply) = match self.answer_input(&request, input, context.clone()).await {
            Ok(None) => return,
            Ok(Some(reply)) => (ChatRequestLabel::Ok, reply),
            Err(error) => (ChatRequestLabel::Refused, Reply::from_refusal(&error)),
        };
        self.metrics.count_chat_request(label);
        for attempt in 1.. {
            match request.conversation.send_reply(&reply, &context.renderer).await {
                Ok(()) => return,
                Err(SendError::MessageRejected(_)) if !reply.is_plain => reply.is_plain = true,
                Err(SendError::Transient { retry_after, .. }) if attempt < MAX_REPLY_ATTEMPTS => {
                    tokio::time::sleep(retry_after.unwrap_or(Duration::from_secs(attempt.into())).min(MAX_REPLY_DELAY))
                        .await;
                }
                Err(error) => return tracing::warn!("cannot reply to a command in {}: {error}", request.service_name),
            }
        }
    }

    /// Returns `None` for a duplicate, and for what people write to each other.
    async fn answer_input(
        &self,
        request: &Request,
        input: Input,
        context: Arc<AppContext>,
    ) -> Result<Option<Reply>, CommandError> {
        let session = Session { handler: self, request, context };
        match input {
            Input::Click { action, value } => {
                if !self.claim_request(request).await? {
                    return Ok(None);
                }
                session.execute_click(action, &value).await.map(Some)
            }
            Input::Text { text, thread_job, is_addressed_to_bot } => {
                let command = parse_command(&text);
                let is_chatter = command.is_err()
                    && !is_addressed_to_bot
                    && !(starts_with_action(&text) && session.authenticate_user().await.is_ok());
                if is_chatter || !self.claim_request(request).await? {
                    return Ok(None);
                }
                let command = command?;
                let may_be_chatter = !is_addressed_to_bot && matches!(command, Command::Yes | Command::No);
                match session.execute_command(command, thread_job).await {
                    Err(CommandError::NoQuestion | CommandError::NotLinked) if may_be_chatter => Ok(None),
                    result => result.map(Some),
                }
            }
        }
    }

    /// Returns false for a duplicate. The id is durable before anything runs, so a crash cannot repeat a request.
    async fn claim_request(&self, request: &Request) -> store::Result<bool> {
        if self.has_key(RecordKind::Request, request.id.clone()).await? {
            self.metrics.count_chat_request(ChatRequestLabel::Duplicate);
            return Ok(false);
        }
        self.save_key(RecordKind::Request, request.id.clone()).await.map(|()| true)
    }
}
