//! The sources' lag and the unsent messages. The field names are the keys of `status --json`.

use super::Principal;
use crate::model::{Seconds, Text, Timestamp};
use crate::source::SourceState;
use crate::store::{self, KeyValueTable, LeaseHolder, MessageState, Store, UnsentGroup};
use serde::{Deserialize, Serialize};

#[derive(Default, Serialize)]
pub struct Status {
    /// The holder of the lease. [`load_status`] leaves it unset.
    pub watcher: Option<LeaseHolder>,
    pub sources: Vec<SourceStatus>,
    /// Due, and not yet delivered.
    pub waiting: Vec<UnsentGroup>,
    /// Summaries and digests that are not yet due.
    pub held: Vec<UnsentGroup>,
    /// Failed, or in a paused queue.
    pub given_up: Vec<UnsentGroup>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub chat: Vec<ChatStatus>,
}

/// The connection on which a bot receives commands.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ChatStatus {
    pub notifier: Text,
    pub service: Text,
    pub is_connected: bool,
    /// When `is_connected` last changed.
    pub since: Timestamp,
    pub error: Option<String>,
}

impl Status {
    /// A watcher that was killed has left its connections' last states in the store.
    pub fn set_watcher(&mut self, watcher: Option<LeaseHolder>) {
        if watcher.is_none() {
            for connection in &mut self.chat {
                connection.is_connected = false;
                connection.error = Some("no watcher is running".into());
            }
        }
        self.watcher = watcher;
    }
}

#[derive(Serialize)]
pub struct SourceStatus {
    pub name: Text,
    /// The host and the time of the last poll.
    pub host: Option<String>,
    pub last_round: Option<Timestamp>,
    /// Time since the last complete poll without error.
    pub lag_s: Seconds,
    pub bytes_behind: u64,
    pub skipped_records: u64,
    pub is_silent: bool,
    pub error: Option<String>,
}

impl SourceStatus {
    fn new(name: Text, state: SourceState, now: Timestamp) -> Self {
        let up_to_date_at = match state.polled_at {
            Some(polled_at) if state.error.is_none() => polled_at.max(state.last_record_at),
            _ => state.last_record_at,
        };
        Self {
            name,
            host: state.polled_at.is_some().then_some(state.host),
            last_round: state.polled_at,
            lag_s: (now - up_to_date_at).max(Seconds::ZERO),
            bytes_behind: state.bytes_behind,
            skipped_records: state.skipped_records,
            is_silent: state.is_stale,
            error: state.error,
        }
    }
}

pub fn load_status(store: &Store, principal: &Principal, now: Timestamp) -> store::Result<Status> {
    let mut status = Status { chat: store.list_chat_connections()?, ..Status::default() };
    for (name, state) in store.load_table::<SourceState>(KeyValueTable::Sources)? {
        if state.is_configured {
            status.sources.push(SourceStatus::new(name, state, now));
        }
    }
    for group in store.list_unsent_groups(principal.get_user())? {
        match group.state {
            MessageState::Failed => status.given_up.push(group),
            MessageState::Open if group.due > now => status.held.push(group),
            _ => status.waiting.push(group),
        }
    }
    Ok(status)
}
