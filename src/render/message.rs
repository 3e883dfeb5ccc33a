//! The events of one notification.

use super::Tone;
use super::stats::{EventOutcome, EventStats};
use crate::model::{Timestamp, VisibleEvent};
use std::sync::Arc;

/// How many events a message retains, for a webhook. The others are only counted.
const MAX_EVENTS: usize = 1_000;

/// How the events were grouped.
#[derive(Clone, Debug, PartialEq)]
pub enum MessageKind {
    /// One event.
    Single,
    /// A burst, or the events deferred by quiet hours, of any users.
    Summary,
    /// The latest event of each task of one array.
    Array { finished: bool },
    /// The events of one scheduled period. `to` is its due time.
    Digest { from: Timestamp, to: Timestamp },
}

/// The content of one notification, independent of any service's format.
#[derive(Clone, Debug)]
pub struct Message {
    /// The same at every attempt.
    pub id: String,
    pub form: MessageKind,
    /// At most `MAX_EVENTS`.
    pub events: Vec<Arc<VisibleEvent>>,
    /// The number of events that are not in `events`.
    pub omitted_count: usize,
    /// `None` for a message that is rendered as a single event.
    pub(super) stats: Option<Arc<EventStats>>,
    pub(super) is_test: bool,
}

impl Message {
    /// `events` are ordered oldest first. There is at least one, and there may be millions.
    pub fn new(id: String, form: MessageKind, events: impl Iterator<Item = VisibleEvent>) -> Self {
        let mut rest = events.map(Arc::new);
        let events: Vec<_> = rest.by_ref().take(MAX_EVENTS).collect();
        let mut omitted = 0;
        let stats = match (&form, events.len()) {
            (MessageKind::Single | MessageKind::Summary, 1) => None,
            (_, ..MAX_EVENTS) => Some(EventStats::from_events(events.iter().cloned(), &form)),
            _ => Some(EventStats::from_events(events.iter().cloned().chain(rest.inspect(|_| omitted += 1)), &form)),
        };
        Self { id, form, events, omitted_count: omitted, stats: stats.map(Arc::new), is_test: false }
    }

    pub(super) fn get_single_event(&self) -> Option<&Arc<VisibleEvent>> {
        if self.stats.is_some() { None } else { self.events.first() }
    }

    /// Returns the owner of the jobs, if they all have the same one.
    pub fn get_common_user(&self) -> Option<&str> {
        match &self.stats {
            Some(stats) => stats.user.as_str(),
            None => self.get_single_event()?.job.user.as_deref(),
        }
    }

    pub fn get_tone(&self) -> Tone {
        match &self.stats {
            Some(stats) => stats.get_worst_tone(),
            None => self.get_single_event().map_or(Tone::Neutral, |event| EventOutcome::from_event(event).to_tone()),
        }
    }

    pub(super) fn get_template_name(&self) -> &'static str {
        match self.form {
            _ if self.stats.is_none() => "single.txt",
            MessageKind::Single | MessageKind::Summary => "summary.txt",
            MessageKind::Array { .. } => "array.txt",
            MessageKind::Digest { .. } => "digest.txt",
        }
    }
}
