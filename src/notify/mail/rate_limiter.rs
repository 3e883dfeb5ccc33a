//! Adapts the send rate to the relay's rate-limit replies.

use foldhash::HashMap;
use lettre::Address;
use std::time::Duration;
use tokio::time::Instant;

const INITIAL_INTERVAL: Duration = Duration::from_millis(125);
const MAX_INTERVAL: Duration = Duration::from_secs(8);
/// The minimum delay after a rate-limit reply.
pub const RATE_LIMIT_PAUSE: Duration = Duration::from_secs(1);
/// The interval is halved after each such period without a rate-limit reply.
const RECOVERY_PERIOD: Duration = Duration::from_secs(30);
/// How long a rate-limited recipient is remembered.
const RECIPIENT_TTL: Duration = Duration::from_secs(3600);

/// Enforces a minimum interval between sends. It is zero until the relay limits the rate, and then doubles each time.
pub struct RateLimiter {
    interval: Duration,
    next_send_at: Instant,
    interval_changed_at: Instant,
    /// When each recipient was first rate limited since its last delivery.
    limited_recipients: HashMap<Address, Instant>,
    last_new_recipient_at: Option<Instant>,
}

impl RateLimiter {
    pub fn new(now: Instant) -> Self {
        Self {
            interval: Duration::ZERO,
            next_send_at: now,
            interval_changed_at: now,
            limited_recipients: HashMap::default(),
            last_new_recipient_at: None,
        }
    }

    /// Returns the time at which the caller may start a transaction.
    pub fn reserve_slot(&mut self, now: Instant) -> Instant {
        while !self.interval.is_zero() && now - self.interval_changed_at >= RECOVERY_PERIOD {
            self.interval = if self.interval > INITIAL_INTERVAL { self.interval / 2 } else { Duration::ZERO };
            self.interval_changed_at += RECOVERY_PERIOD;
        }
        let start = self.next_send_at.max(now);
        self.next_send_at = start + self.interval;
        start
    }

    /// Handles a rate limit that applies to all mail.
    pub fn reduce_rate(&mut self, now: Instant) {
        // Concurrent transactions receive the same reply, and count once.
        if self.interval.is_zero() || now - self.interval_changed_at >= RATE_LIMIT_PAUSE {
            self.interval = (self.interval * 2).clamp(INITIAL_INTERVAL, MAX_INTERVAL);
            self.interval_changed_at = now;
        }
        self.next_send_at = self.next_send_at.max(now + RATE_LIMIT_PAUSE);
    }

    /// Handles a rate limit that may apply only to `recipient`. The rate is reduced only while such replies spread to
    /// further recipients. Returns whether this is the first one for `recipient`.
    pub fn record_recipient_limit(&mut self, recipient: &Address, now: Instant) -> bool {
        self.limited_recipients.retain(|_, limited_at| now - *limited_at < RECIPIENT_TTL);
        if self.limited_recipients.contains_key(recipient) {
            return false;
        }
        self.limited_recipients.insert(recipient.clone(), now);
        if self.last_new_recipient_at.replace(now).is_some_and(|previous| now - previous < RECOVERY_PERIOD) {
            self.reduce_rate(now);
        }
        true
    }

    pub fn record_delivery(&mut self, recipient: &Address) {
        self.limited_recipients.remove(recipient);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn measure_interval_ms(limiter: &mut RateLimiter, now: Instant) -> u128 {
        let first_slot = limiter.reserve_slot(now);
        (limiter.reserve_slot(now) - first_slot).as_millis()
    }

    #[test]
    fn interval_doubles_on_rate_limits_and_halves_without_them() {
        let start = Instant::now();
        let add_seconds = |seconds| start + Duration::from_secs(seconds);
        let mut limiter = RateLimiter::new(start);
        assert_eq!(measure_interval_ms(&mut limiter, start), 0);
        limiter.reduce_rate(start);
        limiter.reduce_rate(start);
        assert_eq!(limiter.reserve_slot(start), add_seconds(1));
        assert_eq!(measure_interval_ms(&mut limiter, start), 125);
        limiter.reduce_rate(add_seconds(2));
        assert_eq!([4, 32, 62].map(|seconds| measure_interval_ms(&mut limiter, add_seconds(seconds))), [250, 125, 0]);
    }

    #[test]
    fn rate_is_reduced_only_when_a_second_recipient_is_limited() {
        let now = Instant::now();
        let mut limiter = RateLimiter::new(now);
        let [alice, bob] = ["alice@example.org", "bob@example.org"].map(|address| address.parse().unwrap());
        assert!(limiter.record_recipient_limit(&alice, now));
        assert!(!limiter.record_recipient_limit(&alice, now));
        assert_eq!(measure_interval_ms(&mut limiter, now), 0);
        assert!(limiter.record_recipient_limit(&bob, now));
        assert_eq!(measure_interval_ms(&mut limiter, now), 125);
    }
}
