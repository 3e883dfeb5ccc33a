//! Rows of `queues`, `destinations` and `threads`.

use super::{Result, Store, StoreWriter};
use crate::model::{Recipient, Timestamp};
use crate::util::time::HOUR;
use rusqlite::{OptionalExtension, Row, params};

/// The part of a queue's state that survives a restart.
#[derive(Clone, Copy, Debug, Default)]
pub struct QueueState {
    pub seq: i64,
    pub destination: i64,
    pub not_before: Option<Timestamp>,
    pub paused_at: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum QueueChange {
    Throttle {
        not_before: Timestamp,
    },
    Pause {
        reason: String,
        probe_at: Timestamp,
    },
    /// Also requeues its failed messages.
    Resume,
}

/// The columns of [`QueueState`] in `queues q`. `?1` is the current time.
pub(super) const STATE_COLUMNS: &str =
    "q.seq, q.destination, iif(q.throttled_at <= ?1, q.not_before, NULL), q.paused_at";

pub(super) fn read_state(row: &Row) -> Result<QueueState> {
    Ok(QueueState { seq: row.get(0)?, destination: row.get(1)?, not_before: row.get(2)?, paused_at: row.get(3)? })
}

impl Store {
    /// Each queue that has queued messages, with their count.
    pub fn count_queued_messages(&self) -> Result<Vec<(i64, i64)>> {
        let sql = "SELECT queue, count(*) FROM messages WHERE state = 'queued' GROUP BY queue";
        self.db.prepare_cached(sql)?.query_map([], |row| row.try_into())?.collect()
    }

    pub fn get_thread_root(&self, destination: i64, thread: &str) -> Result<Option<String>> {
        self.db
            .prepare_cached("SELECT root FROM threads WHERE destination = ? AND thread = ?")?
            .query_row(params![destination, thread], |row| row.get(0))
            .optional()
    }
}

impl StoreWriter<'_> {
    pub fn get_or_create_queue(&self, recipient: &Recipient, scope: &str, now: Timestamp) -> Result<QueueState> {
        static SELECT: std::sync::LazyLock<String> = std::sync::LazyLock::new(|| {
            format!(
                "SELECT {STATE_COLUMNS}, q.last_used_at FROM destinations d JOIN queues q ON q.destination = d.seq
                 WHERE d.address = ?2 AND q.scope = ?3"
            )
        });
        let existing = self
            .db
            .prepare_cached(&SELECT)?
            .query_row(params![now, recipient.address, scope], |row| {
                Ok((read_state(row)?, row.get::<_, Timestamp>(4)?))
            })
            .optional()?;
        if let Some((queue, last_used_at)) = existing {
            if now - last_used_at > HOUR {
                self.db.execute("UPDATE queues SET last_used_at = ? WHERE seq = ?", params![now, queue.seq])?;
            }
            return Ok(queue);
        }
        let destination = self
            .db
            .prepare_cached(
                "INSERT INTO destinations (address, target) VALUES (?, ?) ON CONFLICT DO UPDATE SET target = target RETURNING seq",
            )?
            .query_row([&recipient.address, &recipient.target], |row| row.get(0))?;
        let seq = self
            .db
            .prepare_cached("INSERT INTO queues (destination, scope, last_used_at) VALUES (?, ?, ?)")?
            .insert(params![destination, scope, now])?;
        Ok(QueueState { seq, destination, ..QueueState::default() })
    }

    /// `message` is the one whose attempt caused `change`.
    pub fn update_queue(&self, queue: i64, change: &QueueChange, message: i64, now: Timestamp) -> Result<()> {
        match change {
            QueueChange::Throttle { not_before } => self
                .db
                .execute("UPDATE queues SET not_before = ?, throttled_at = ? WHERE seq = ?", params![not_before, now, queue])?,
            QueueChange::Pause { reason, probe_at } => self.db.execute(
                "UPDATE queues SET unreported_message = iif(paused_at IS NULL, ?1, unreported_message),
                 paused_at = coalesce(paused_at, ?2), pause_reason = ?3, not_before = ?4, throttled_at = ?2 WHERE seq = ?5",
                params![message, now, reason, probe_at, queue],
            )?,
            QueueChange::Resume => {
                self.db.execute("UPDATE queues SET paused_at = NULL, not_before = NULL WHERE seq = ?", [queue])?;
                self.reopen_messages("state = 'failed' AND queue = ?1", &queue, now)?
            }
        };
        Ok(())
    }

    pub fn save_thread_root(&self, destination: i64, thread: &str, root: &str, now: Timestamp) -> Result<()> {
        let mut replace = self.db.prepare_cached("REPLACE INTO threads VALUES (?, ?, ?, ?)")?;
        replace.execute(params![destination, thread, root, now]).map(drop)
    }
}
