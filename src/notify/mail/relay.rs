//! Sends mail through the SMTP relay, and limits the effect of each error to its scope.

use super::builder::{Email, Format};
use super::connection::SmtpConnector;
use super::error::{ErrorScope, SmtpError, SmtpStage};
use super::permit::run_with_permit;
use super::pool::{AcquireError, ConnectionPool};
use super::rate_limiter::{RATE_LIMIT_PAUSE, RateLimiter};
use crate::notify::SendError;
use foldhash::HashMap;
use lettre::Address;
use std::time::Duration;
use tokio::sync::{Mutex, Semaphore, SemaphorePermit, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

const MAX_ACTIVE_TRANSACTIONS: usize = 4;
/// How long one attempt waits for a connection before the message returns to the outbox.
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(45);
/// How many rate-limit replies one attempt tolerates.
const MAX_RATE_LIMIT_REPLIES: usize = 4;
/// How long to wait for a concurrent delivery whose recipient can serve as a probe.
const PROBE_ADDRESS_TIMEOUT: Duration = Duration::from_secs(2);

/// The most recent message that the relay accepted.
struct RelayDelivery {
    recipient: Address,
    accepted_at: Instant,
}

pub struct Relay {
    pool: ConnectionPool,
    transaction_permits: Semaphore,
    rate_limiter: Mutex<RateLimiter>,
    last_delivery: watch::Sender<Option<RelayDelivery>>,
    /// By recipient: when the relay first rejected a plain-text body for an unknown reason.
    body_rejected_at: Mutex<HashMap<Address, Instant>>,
}

impl From<AcquireError> for SendError {
    fn from(error: AcquireError) -> Self {
        let after = match &error {
            AcquireError::Connect { retry_after, .. } => *retry_after,
            AcquireError::Busy => Some(Duration::from_secs(1)),
        };
        Self::Transient { reason: error.to_string(), retry_after: after }
    }
}

impl Relay {
    pub fn new(connector: SmtpConnector) -> Self {
        Self {
            pool: ConnectionPool::new(connector),
            transaction_permits: Semaphore::new(MAX_ACTIVE_TRANSACTIONS),
            rate_limiter: Mutex::new(RateLimiter::new(Instant::now())),
            last_delivery: watch::Sender::new(None),
            body_rejected_at: Mutex::default(),
        }
    }

    pub async fn check_connection(&self) -> Result<(), SendError> {
        let connection = self.pool.acquire_connection(Instant::now() + ACQUIRE_TIMEOUT).await?;
        self.pool.release_connection(connection).await;
        Ok(())
    }

    pub async fn send_email(&self, email: &Email) -> Result<(), SendError> {
        let deadline = Instant::now() + ACQUIRE_TIMEOUT;
        let mut rate_limit_count = 0;
        loop {
            let Err(error) = self.run_transaction(email, deadline).await? else {
                self.record_delivery(&email.recipient).await;
                return Ok(());
            };
            if !error.is_rate_limit() {
                return Err(self.classify_error(email, error).await);
            }
            rate_limit_count += 1;
            let should_retry = self.record_rate_limit(email, &error).await;
            if !should_retry || rate_limit_count == MAX_RATE_LIMIT_REPLIES || Instant::now() >= deadline {
                return Err(SendError::Transient { reason: error.to_string(), retry_after: Some(RATE_LIMIT_PAUSE) });
            }
            sleep(RATE_LIMIT_PAUSE).await;
        }
    }

    /// The outer error means that no connection was available, and the inner one is the result of the transaction.
    async fn run_transaction(&self, email: &Email, deadline: Instant) -> Result<Result<(), SmtpError>, AcquireError> {
        loop {
            let permit = self.acquire_permit(deadline).await?;
            let mut connection = self.pool.acquire_connection(deadline).await?;
            let is_reused = connection.is_reused();
            let transaction = async {
                let mut result = connection.smtp.send_envelope(email.get_sender(), &email.recipient).await;
                if result.is_ok() {
                    result = connection.smtp.send_body(&email.message).await;
                }
                match &result {
                    Ok(()) => {
                        connection.record_delivery();
                        self.pool.release_connection(connection).await;
                    }
                    Err(error) => self.pool.release_after_error(connection, error).await,
                }
                result
            };
            match run_with_permit(permit, transaction).await {
                // The connection was stale, or had reached a per-session limit. Each iteration closes one.
                Err(error) if is_reused && error.closes_connection() && !error.may_be_delivered() => {
                    if Instant::now() >= deadline {
                        return Ok(Err(error));
                    }
                }
                result => return Ok(result),
            }
        }
    }

    /// Waits for a free transaction slot and for the rate limiter.
    async fn acquire_permit(&self, deadline: Instant) -> Result<SemaphorePermit<'_>, AcquireError> {
        let Ok(Ok(permit)) = timeout_at(deadline, self.transaction_permits.acquire()).await else {
            return Err(AcquireError::Busy);
        };
        let start = self.rate_limiter.lock().await.reserve_slot(Instant::now());
        // An expired timer still waits for the next tick.
        if start > Instant::now() {
            sleep_until(start).await;
        }
        Ok(permit)
    }

    async fn record_delivery(&self, recipient: &Address) {
        self.last_delivery
            .send_replace(Some(RelayDelivery { recipient: recipient.clone(), accepted_at: Instant::now() }));
        self.rate_limiter.lock().await.record_delivery(recipient);
        self.body_rejected_at.lock().await.remove(recipient);
    }

    /// Returns whether the current attempt should send `email` again.
    async fn record_rate_limit(&self, email: &Email, error: &SmtpError) -> bool {
        let mut rate_limiter = self.rate_limiter.lock().await;
        if error.stage == SmtpStage::MailFrom || error.get_scope() == ErrorScope::Sender {
            rate_limiter.reduce_rate(Instant::now());
            return true;
        }
        rate_limiter.record_recipient_limit(&email.recipient, Instant::now())
    }

    async fn classify_error(&self, email: &Email, error: SmtpError) -> SendError {
        let reason = error.to_string();
        if !error.is_permanent() {
            return SendError::from_transient(reason);
        }
        match (error.get_scope(), error.stage) {
            (ErrorScope::Recipient, _) => SendError::DestinationRejected(reason),
            (ErrorScope::Message, _) => SendError::MessageRejected(reason),
            (ErrorScope::Unknown, SmtpStage::RcptTo) if self.probe_other_recipient(email).await => {
                SendError::DestinationRejected(reason)
            }
            (ErrorScope::Unknown, SmtpStage::Data) if self.is_rejection_specific(email).await => {
                SendError::MessageRejected(reason)
            }
            (ErrorScope::Session | ErrorScope::Sender | ErrorScope::Unknown, _) => SendError::from_transient(reason),
        }
    }

    /// Whether the relay still accepts the recipient of the last delivery. No message is sent.
    ///
    /// A reply such as "relay access denied" applies either to one address or to all mail from this host.
    async fn probe_other_recipient(&self, email: &Email) -> bool {
        let mut deliveries = self.last_delivery.subscribe();
        let wait_for_address = async {
            let delivery = deliveries.wait_for(Option::is_some).await.ok()?;
            delivery.as_ref().map(|delivery| delivery.recipient.clone())
        };
        let Ok(Some(address)) = timeout(PROBE_ADDRESS_TIMEOUT, wait_for_address).await else { return false };
        if address == email.recipient {
            return false;
        }
        let deadline = Instant::now() + ACQUIRE_TIMEOUT;
        let Ok(permit) = self.acquire_permit(deadline).await else { return false };
        let Ok(mut connection) = self.pool.acquire_connection(deadline).await else { return false };
        let probe = async {
            let result = connection.smtp.send_envelope(email.get_sender(), &address).await;
            match &result {
                Ok(()) if connection.smtp.reset_transaction().await => self.pool.release_connection(connection).await,
                Ok(()) => {}
                Err(error) => self.pool.release_after_error(connection, error).await,
            }
            result.is_ok()
        };
        run_with_permit(permit, probe).await
    }

    /// Whether a body that was rejected for an unknown reason is itself the cause.
    ///
    /// That is assumed for the full format, so that plain text is tried. For plain text it requires that the relay has
    /// accepted other mail since the previous rejection.
    async fn is_rejection_specific(&self, email: &Email) -> bool {
        if email.format == Format::Full {
            return true;
        }
        let mut rejections = self.body_rejected_at.lock().await;
        let rejected_at = *rejections.entry(email.recipient.clone()).or_insert_with(Instant::now);
        let is_specific = self.last_delivery.borrow().as_ref().is_some_and(|last| last.accepted_at > rejected_at);
        if is_specific {
            rejections.remove(&email.recipient);
        }
        is_specific
    }
}
