//! Rows of `events`, `outbox` and `rate_counters`.

use super::compression::CompressedTable;
use super::{Result, Store, StoreWriter};
use crate::model::{Event, Mismatch, RuleEvaluation, Text, Timestamp, Visibility};
use rusqlite::{OptionalExtension, params};

/// Value of `events.array_task` for a record that covers several tasks.
pub(super) const TASK_RANGE: i64 = -1;

/// One event at one destination.
pub struct OutboxEntry {
    pub event: i64,
    pub destination: i64,
    pub is_digest: bool,
    pub visibility: Visibility,
    pub is_visible_to_owner: bool,
}

/// An event of a message.
#[derive(Clone, Copy)]
pub struct MessageMember {
    pub event: i64,
    /// Whether the destination may receive text from the log.
    pub visibility: Visibility,
}

/// The columns `first`, `last`, `count` and `due`.
pub type RateCounterRow = (Timestamp, Timestamp, u32, Timestamp);

/// The stored form of a list of [`RuleEvaluation`], one array for each field. The names of the rules are then one
/// match for the compressor, however many there are.
pub(super) type EvaluationColumns = (Vec<Text>, Vec<bool>, Vec<Option<Mismatch>>);

fn to_columns(evaluations: &[RuleEvaluation]) -> (Vec<&Text>, Vec<bool>, Vec<&Option<Mismatch>>) {
    evaluations.iter().map(|result| (&result.rule, result.is_visible_to_owner, &result.mismatch)).collect()
}

pub(super) fn from_columns((rules, visibilities, mismatches): EvaluationColumns) -> Vec<RuleEvaluation> {
    let rows = rules.into_iter().zip(visibilities).zip(mismatches);
    rows.map(|((rule, is_visible_to_owner), mismatch)| RuleEvaluation { rule, is_visible_to_owner, mismatch }).collect()
}

impl StoreWriter<'_> {
    /// Returns the event's `seq`, and whether it is new.
    pub fn upsert_event(
        &self,
        event: &Event,
        thread: &str,
        evaluations: &[RuleEvaluation],
        now: Timestamp,
    ) -> Result<(i64, bool)> {
        let job = &event.job;
        let parent_id = job.get_parent_id().as_str();
        let user = job.user.as_deref();
        let (dictionary, evaluations, body) =
            self.codec.encode_row(&self.db, CompressedTable::Events, now, |encoder| {
                Ok((encoder.dictionary, encoder.encode_value(&to_columns(evaluations))?, encoder.encode_value(event)?))
            })?;
        let task = job.array_task_id.as_ref().map(|task| task.parse().unwrap_or(TASK_RANGE));
        if task.is_some() {
            self.db.prepare_cached("REPLACE INTO active_arrays VALUES (?, ?)")?.execute(params![parent_id, now])?;
        }
        let mut insert = self.db.prepare_cached(
            "INSERT OR IGNORE INTO events (parent_id, id, thread, is_terminal, stored, evaluations, body, array_task, user, dictionary)
             VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        )?;
        let row = params![
            parent_id,
            event.id,
            thread,
            event.kind.is_terminal(),
            now,
            evaluations,
            body,
            task,
            user,
            dictionary
        ];
        // A capture can be forged in another user's name. That event is renamed, and the real one gets its own row.
        const RENAME_FORGED: &str = "UPDATE events SET id = id || seq WHERE parent_id = ? AND id = ? AND user <> ?";
        let rename_forged = || self.db.execute(RENAME_FORGED, params![parent_id, event.id, user]);
        if insert.execute(row)? == 1 || (rename_forged()? == 1 && insert.execute(row)? == 1) {
            return Ok((self.db.last_insert_rowid(), true));
        }
        let seq = self
            .db
            .prepare_cached(
                "UPDATE events SET evaluations = ?, body = ?, user = ?, dictionary = ?, stored = min(stored, ?)
                 WHERE parent_id = ? AND id = ? RETURNING seq",
            )?
            .query_row(params![evaluations, body, user, dictionary, now, parent_id, event.id], |row| row.get(0))?;
        Ok((seq, false))
    }

    pub fn clear_visibility(&self, event: i64) -> Result<()> {
        let sql = "UPDATE outbox SET is_private = 0, is_visible_to_owner = 0 WHERE event = ?";
        self.db.prepare_cached(sql)?.execute([event]).map(drop)
    }

    /// Returns whether the entry exists.
    pub fn update_visibility(&self, entry: &OutboxEntry) -> Result<bool> {
        let mut update = self.db.prepare_cached(
            "UPDATE outbox SET is_private = ?, is_visible_to_owner = ? WHERE event = ? AND destination = ? AND is_digest = ?",
        )?;
        let OutboxEntry { event, destination, is_digest, visibility, is_visible_to_owner } = entry;
        Ok(update.execute(params![visibility, is_visible_to_owner, event, destination, is_digest])? > 0)
    }

    pub fn insert_outbox_entry(&self, entry: &OutboxEntry, message: i64) -> Result<()> {
        let OutboxEntry { event, destination, is_digest, visibility, is_visible_to_owner } = entry;
        let mut insert = self.db.prepare_cached("INSERT INTO outbox VALUES (?, ?, ?, ?, ?, ?)")?;
        insert.execute(params![event, destination, is_digest, message, visibility, is_visible_to_owner]).map(drop)
    }

    pub fn get_rate_counter(&self, destination: i64, name: &str) -> Result<Option<RateCounterRow>> {
        self.db
            .prepare_cached("SELECT first, last, count, due FROM rate_counters WHERE destination = ? AND name = ?")?
            .query_row(params![destination, name], |row| row.try_into())
            .optional()
    }

    pub fn save_rate_counter(&self, destination: i64, name: &str, row: RateCounterRow) -> Result<()> {
        let (first, last, count, due) = row;
        let mut replace = self.db.prepare_cached("REPLACE INTO rate_counters VALUES (?, ?, ?, ?, ?, ?)")?;
        replace.execute(params![destination, name, first, last, count, due]).map(drop)
    }
}

impl Store {
    pub fn list_members(&self, message: i64) -> Result<Vec<MessageMember>> {
        self.select_members("SELECT event, is_private FROM outbox WHERE message = ? ORDER BY event", message)
    }

    /// The latest terminal or member event of each task of the array that `message` summarizes.
    pub fn list_array_members(&self, message: i64) -> Result<Vec<MessageMember>> {
        self.select_members(
            "WITH m AS (SELECT destination, last_event_seq FROM messages WHERE seq = ?1),
                  members AS (SELECT event FROM outbox WHERE message = ?1),
                  latest AS (SELECT max(seq) AS seq FROM events, m
                             WHERE parent_id = (SELECT parent_id FROM events WHERE seq = (SELECT min(event) FROM members))
                             AND seq <= m.last_event_seq AND (is_terminal OR seq IN members) GROUP BY thread)
             SELECT seq, coalesce((SELECT is_private FROM outbox o, m
                                   WHERE o.event = latest.seq AND o.destination = m.destination AND NOT o.is_digest), 0)
             FROM latest ORDER BY seq",
            message,
        )
    }

    fn select_members(&self, sql: &str, message: i64) -> Result<Vec<MessageMember>> {
        let mut query = self.db.prepare_cached(sql)?;
        query.query_map([message], |row| Ok(MessageMember { event: row.get(0)?, visibility: row.get(1)? }))?.collect()
    }

    /// Reads in one transaction, which blocks the writer if the store has no WAL: keep `members` short.
    pub fn load_events(&self, members: &[MessageMember]) -> Result<Vec<Event>> {
        let transaction = self.db.unchecked_transaction()?;
        let mut query = transaction.prepare_cached("SELECT dictionary, body FROM events WHERE seq = ?")?;
        members.iter().map(|member| query.query_row([member.event], |row| self.decode_value(row, 1))).collect()
    }
}
