//! What the connections to all services share: their state, and the backoff between attempts.

use super::handler::Handler;
use super::request::{Conversation, Request, SentTime};
use crate::model::Text;
use crate::notify::{Bot, SendError, Transport};
use crate::service::ChatStatus;
use crate::store::chat::ChatAccount;
use crate::util::text::compute_fingerprint;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use tokio::sync::Notify;

pub const HELLO_TIMEOUT: Duration = Duration::from_secs(15);
pub const MIN_DELAY: Duration = Duration::from_millis(500);
const MAX_DELAY: Duration = Duration::from_secs(30);
const REJECTED_TOKEN_DELAY: Duration = Duration::from_secs(60);
/// A connection that lasts this long resets the backoff.
const STABLE_DURATION: Duration = Duration::from_secs(5);

pub struct Connection {
    pub bot: Bot,
    pub transport: Transport,
    pub handler: Arc<Handler>,
    state: Mutex<ConnectionState>,
    status_changes: Arc<Notify>,
}

struct ConnectionState {
    status: ChatStatus,
    connected_at: Option<std::time::Instant>,
    next_delay: Duration,
}

/// The sender of a request, and what identifies its deliveries.
pub struct RequestHeader<'a> {
    pub id: &'a str,
    pub user_id: &'a str,
    pub team_id: Option<&'a str>,
    pub unix_seconds: Option<i64>,
}

impl Connection {
    pub fn new(
        notifier: Text,
        bot: Bot,
        transport: Transport,
        handler: Arc<Handler>,
        status_changes: Arc<Notify>,
    ) -> Self {
        let service = bot.get_service_name().into();
        let status = ChatStatus { notifier, service, is_connected: false, since: handler.now(), error: None };
        let state = Mutex::new(ConnectionState { status, connected_at: None, next_delay: MIN_DELAY });
        Self { bot, transport, handler, state, status_changes }
    }

    fn lock_state(&self) -> std::sync::MutexGuard<'_, ConnectionState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn get_status(&self) -> ChatStatus {
        self.lock_state().status.clone()
    }

    pub fn submit_request(&self, header: RequestHeader, conversation: impl Conversation + 'static) {
        let server = self.bot.get_server_key();
        self.handler.submit_request(Request {
            id: compute_fingerprint(&[server.as_bytes(), header.id.as_bytes()]),
            account: ChatAccount { server, id: header.user_id.into(), team: header.team_id.map(String::from) },
            service_name: self.bot.get_service_name(),
            sent_at: SentTime::new(header.unix_seconds),
            conversation: Box::new(conversation),
        });
    }

    pub fn mark_connected(&self) {
        let ConnectionState { status, connected_at, .. } = &mut *self.lock_state();
        if !status.is_connected {
            tracing::info!("notifier {}: connected to {} for commands", status.notifier, status.service);
            *status = ChatStatus { is_connected: true, since: self.handler.now(), error: None, ..status.clone() };
            *connected_at = Some(std::time::Instant::now());
            self.status_changes.notify_one();
        }
    }

    /// Records `error`, and sleeps until the next attempt is due.
    pub async fn wait_for_retry(&self, error: SendError) {
        let backoff = self.mark_disconnected(error.to_string());
        tokio::time::sleep(match error {
            SendError::DestinationRejected(_) => REJECTED_TOKEN_DELAY,
            SendError::Transient { retry_after: Some(delay), .. } => delay.max(backoff),
            _ => backoff.mul_f64(1.0 + fastrand::f64() / 4.0),
        })
        .await;
    }

    /// Returns the backoff.
    fn mark_disconnected(&self, error: String) -> Duration {
        let ConnectionState { status, connected_at, next_delay } = &mut *self.lock_state();
        if status.error.as_ref() != Some(&error) {
            tracing::warn!("notifier {}: not connected to {} for commands: {error}", status.notifier, status.service);
        }
        if std::mem::take(&mut status.is_connected) {
            status.since = self.handler.now();
        }
        status.error = Some(error);
        self.status_changes.notify_one();
        if connected_at.take().is_some_and(|time| time.elapsed() >= STABLE_DURATION) {
            *next_delay = MIN_DELAY;
        }
        let delay = *next_delay;
        *next_delay = MAX_DELAY.min(delay * 2);
        delay
    }
}

pub fn create_hello_error() -> SendError {
    SendError::from_transient(format!("no `hello` within {} s", HELLO_TIMEOUT.as_secs()))
}
