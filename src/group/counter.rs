//! Counts similar events at one destination.

use crate::model::{Seconds, Timestamp};
use crate::util::time::MINUTE;

/// The minimum time for which a summary stays open.
pub const MIN_GROUP_WAIT: Seconds = Seconds(10);

#[derive(Clone, Copy, Debug, Default)]
pub struct RateCounter {
    pub first: Timestamp,
    pub last: Timestamp,
    pub count: u32,
    /// When the events over the limit are sent.
    pub due: Timestamp,
}

/// One destination's counters, by name.
pub trait RateCounters {
    type Error;

    fn update_counter<T>(&self, name: &str, change: impl FnOnce(&mut RateCounter) -> T) -> Result<T, Self::Error>;
}

pub(super) struct RateLimit {
    pub max_immediate: u32,
    /// The idle period after which the count is reset.
    pub reset_after: Seconds,
}

#[derive(Clone, Copy)]
pub struct GroupingTime {
    pub now: Timestamp,
    /// End of the interval for the idle check: the previous poll, so that gaps between `--once` runs reset no counter.
    observed_until: Timestamp,
}

impl GroupingTime {
    pub fn new(now: Timestamp, previous_poll_at: Option<Timestamp>) -> Self {
        let recent_poll_at =
            previous_poll_at.filter(|&time| (Seconds::ZERO..=Seconds::minutes(10)).contains(&(now - time)));
        Self { now, observed_until: recent_poll_at.unwrap_or(now) }
    }
}

impl RateCounter {
    /// Counts one event, and returns whether it exceeds `limit`.
    pub(super) fn count_event(
        &mut self,
        limit: &RateLimit,
        GroupingTime { now, observed_until }: GroupingTime,
    ) -> bool {
        let idle_until = if self.count > limit.max_immediate { observed_until } else { now };
        let is_clock_set_back = now < self.last - MINUTE;
        if is_clock_set_back || (idle_until - self.last > limit.reset_after && self.due <= now) {
            *self = Self { first: now, ..Self::default() };
        }
        self.last = now;
        self.count = self.count.saturating_add(1);
        self.count > limit.max_immediate || self.due > now
    }

    /// Each wait is twice the burst's duration so far, so summaries are due at 10 s, 30 s, 90 s and so on.
    pub(super) fn advance_due(&mut self, max_wait: Seconds, now: Timestamp) -> Timestamp {
        if self.due <= now {
            self.due = now + ((now - self.first) * 2).clamp(MIN_GROUP_WAIT, max_wait);
        }
        self.due
    }
}
