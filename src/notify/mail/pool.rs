//! The pool of connections to the SMTP relay.

use super::connection::{SmtpConnection, SmtpConnector};
use super::error::{ErrorScope, SmtpError, SmtpStage};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{Mutex, Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout};

/// Includes connections that are stalled in a slow transaction.
const MAX_CONNECTIONS: usize = 32;
const MAX_IDLE_CONNECTIONS: usize = 4;
/// Firewalls drop idle connections without a reset.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// After a failed connection attempt, queued sends share its error for this long.
const CONNECT_BACKOFF: Duration = Duration::from_millis(250);
/// Longer, so that a wrong password does not lock the account.
const AUTH_BACKOFF: Duration = Duration::from_secs(15);
/// A connection that has delivered mail is replaced after this many consecutive errors of unknown scope, in case the
/// relay has a per-session limit that its reply does not name.
const MAX_CONSECUTIVE_ERRORS: u32 = 2;

#[derive(Debug, thiserror::Error)]
pub enum AcquireError {
    #[error("{error}")]
    Connect { error: SmtpError, retry_after: Option<Duration> },
    #[error("all connections to the SMTP relay are busy")]
    Busy,
}

pub struct PooledConnection {
    pub smtp: SmtpConnection,
    /// When it was last returned to the pool. `None` for a new connection.
    released_at: Option<Instant>,
    has_delivered: bool,
    consecutive_errors: u32,
    _permit: OwnedSemaphorePermit,
}

impl PooledConnection {
    pub fn is_reused(&self) -> bool {
        self.released_at.is_some()
    }

    pub fn record_delivery(&mut self) {
        self.has_delivered = true;
        self.consecutive_errors = 0;
    }
}

pub struct ConnectionPool {
    connector: SmtpConnector,
    /// One permit for each open connection.
    connection_permits: Arc<Semaphore>,
    idle_connections: Mutex<Vec<PooledConnection>>,
    connection_released: Notify,
    /// The last connection error and the end of its backoff. The lock serializes connection attempts.
    last_connect_error: Mutex<Option<(SmtpError, Instant)>>,
}

impl ConnectionPool {
    pub fn new(connector: SmtpConnector) -> Self {
        Self {
            connector,
            connection_permits: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            idle_connections: Mutex::default(),
            connection_released: Notify::new(),
            last_connect_error: Mutex::default(),
        }
    }

    /// If no further connection can be opened, waits until `deadline` for one that is in use.
    pub async fn acquire_connection(&self, deadline: Instant) -> Result<PooledConnection, AcquireError> {
        loop {
            let error = match self.reuse_or_connect().await {
                Ok(connection) => return Ok(connection),
                Err(error) => error,
            };
            let has_open_connections = self.connection_permits.available_permits() < MAX_CONNECTIONS;
            if !has_open_connections || Instant::now() >= deadline {
                return Err(error);
            }
            let _ = timeout(CONNECT_BACKOFF, self.connection_released.notified()).await;
        }
    }

    async fn reuse_or_connect(&self) -> Result<PooledConnection, AcquireError> {
        if let Some(connection) = self.take_idle_connection().await {
            return Ok(connection);
        }
        let mut last_error = self.last_connect_error.lock().await;
        // A connection may have been released while this task waited for the lock.
        if let Some(connection) = self.take_idle_connection().await {
            return Ok(connection);
        }
        let permit = self.connection_permits.clone().try_acquire_owned().map_err(|_| AcquireError::Busy)?;
        let (error, retry_at) = match last_error.take() {
            Some((error, retry_at)) if Instant::now() < retry_at => (error, retry_at),
            _ => match self.connector.open_connection().await {
                Ok(smtp) => {
                    return Ok(PooledConnection {
                        smtp,
                        released_at: None,
                        has_delivered: false,
                        consecutive_errors: 0,
                        _permit: permit,
                    });
                }
                Err(error) => {
                    let backoff = if error.stage == SmtpStage::Auth { AUTH_BACKOFF } else { CONNECT_BACKOFF };
                    (error, Instant::now() + backoff)
                }
            },
        };
        *last_error = Some((error.clone(), retry_at));
        let retry_after = (error.stage == SmtpStage::Auth).then(|| retry_at - Instant::now());
        Err(AcquireError::Connect { error, retry_after })
    }

    async fn take_idle_connection(&self) -> Option<PooledConnection> {
        let mut connections = self.idle_connections.lock().await;
        connections.retain(|connection| connection.released_at.is_some_and(|time| time.elapsed() < IDLE_TIMEOUT));
        connections.pop()
    }

    /// Returns a connection that has no open transaction to the pool.
    pub async fn release_connection(&self, mut connection: PooledConnection) {
        connection.released_at = Some(Instant::now());
        let mut connections = self.idle_connections.lock().await;
        if connections.len() < MAX_IDLE_CONNECTIONS {
            connections.push(connection);
            self.connection_released.notify_one();
        } else {
            // Not awaited: the caller's delivery must be recorded without delay.
            tokio::spawn(connection.smtp.close_connection());
        }
    }

    /// Closes the connection if `error` may recur on it, and otherwise returns it to the pool.
    pub async fn release_after_error(&self, mut connection: PooledConnection, error: &SmtpError) {
        if !matches!(error.get_scope(), ErrorScope::Recipient | ErrorScope::Message) {
            connection.consecutive_errors += 1;
        }
        let may_be_exhausted = connection.has_delivered && connection.consecutive_errors >= MAX_CONSECUTIVE_ERRORS;
        if may_be_exhausted {
            // They may be at the same limit, and each would cost one message further backoffs.
            self.idle_connections.lock().await.clear();
        }
        if error.closes_connection() || may_be_exhausted {
            connection.smtp.close_connection().await;
        } else if connection.smtp.reset_transaction().await {
            self.release_connection(connection).await;
        }
    }
}
