//! The stored state of one source, which `status` shows.

use super::{Batch, Cursor};
use crate::config::Scope;
use crate::host;
use crate::model::{Seconds, Text, Timestamp};
use crate::parse::Item;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SourceState {
    /// `None` until its first read is complete.
    pub cursor: Option<Cursor>,
    pub is_configured: bool,
    /// The users and accounts that it queries, and their cluster.
    pub scope: Option<(Scope, Option<Text>)>,
    /// Where and when it was last polled.
    pub host: String,
    pub polled_at: Option<Timestamp>,
    /// The last poll by the previous watcher process, such as the previous `--once` run.
    #[serde(skip)]
    pub previous_poll_at: Option<Timestamp>,
    /// When it last produced a record or a listing.
    pub last_record_at: Timestamp,
    pub is_stale: bool,
    pub error: Option<String>,
    /// Since when every poll has failed.
    pub failing_since: Option<Timestamp>,
    pub bytes_behind: u64,
    pub skipped_records: u64,
}

impl SourceState {
    /// Returns whether the state changed.
    pub fn record_batch(&mut self, batch: &Batch, now: Timestamp) -> bool {
        let previous = self.clone();
        let items = &batch.snapshots.items;
        let skipped_count = items.iter().filter(|item| matches!(item, Item::Damaged { .. })).count();
        if batch.cursor.is_some() {
            self.cursor.clone_from(&batch.cursor);
        }
        self.bytes_behind = batch.bytes_behind;
        self.skipped_records += skipped_count as u64;
        if items.len() > skipped_count || batch.snapshots.listing.is_some() {
            self.last_record_at = now;
            self.is_stale = false;
        }
        if let Some(result) = &batch.poll_result {
            let error = result.as_ref().err().map(ToString::to_string);
            match (&error, &self.error) {
                (Some(message), _) if error != self.error => tracing::warn!("{}: {message}", batch.source),
                (None, Some(_)) => tracing::info!("{} can be read again", batch.source),
                _ => {}
            }
            self.failing_since = result.is_err().then(|| self.failing_since.unwrap_or(now));
            self.host = host::get_hostname();
            self.polled_at = Some(now);
            self.error = error;
        }
        *self != previous
    }

    /// True once each time that the source has had no record for `timeout`. Time before the watcher's `uptime` counts
    /// only if a poll has shown that no record came in it.
    pub fn mark_if_stale(&mut self, timeout: Seconds, uptime: Seconds, now: Timestamp) -> bool {
        let idle_since = self.last_record_at.max(self.failing_since.unwrap_or_default());
        let is_stale = uptime.min(now - self.last_record_at) > timeout
            || self.polled_at.is_some_and(|polled_at| polled_at - idle_since > timeout);
        is_stale && !std::mem::replace(&mut self.is_stale, true)
    }
}
