//! Deletes expired rows.

use super::{Result, StoreWriter};
use crate::model::{Seconds, Timestamp};
use crate::util::time::HOUR;
use rusqlite::params;

/// How long beyond `keep` a failed or paused message is retained for `jobherald retry`.
const FAILED_RETENTION: Seconds = Seconds::days(90);
/// Rows of each kind in one transaction, so that messages do not wait behind it.
const CHUNK_SIZE: i64 = 5000;

impl StoreWriter<'_> {
    /// Deletes one chunk of the rows older than `before` that no unsent message needs. Returns whether more may remain.
    pub fn prune_expired_rows(&self, before: Timestamp) -> Result<bool> {
        self.prune_active_arrays(before)?;
        let mut select_expired = self.db.prepare_cached(
            "SELECT seq FROM events e WHERE stored < ?1 AND parent_id NOT IN (SELECT parent_id FROM active_arrays) AND NOT EXISTS (
                 SELECT 1 FROM outbox o JOIN messages m ON m.seq = o.message
                 WHERE o.event = e.seq AND m.state <> 'sent' AND (m.state <> 'failed' OR m.finished > ?2)) LIMIT ?3",
        )?;
        let events: Vec<i64> = select_expired
            .query_map(params![before, before - FAILED_RETENTION, CHUNK_SIZE], |row| row.get(0))?
            .collect::<Result<_>>()?;
        let mut delete_outbox_entries =
            self.db.prepare_cached("DELETE FROM outbox WHERE event = ? RETURNING message")?;
        let mut delete_message = self.db.prepare_cached(
            "DELETE FROM messages WHERE seq = ?1 AND NOT EXISTS (SELECT 1 FROM outbox WHERE message = ?1)",
        )?;
        let mut delete_event = self.db.prepare_cached("DELETE FROM events WHERE seq = ?")?;
        for event in &events {
            for message in delete_outbox_entries.query_map([event], |row| row.get(0))?.collect::<Result<Vec<i64>>>()? {
                delete_message.execute([message])?;
            }
            delete_event.execute([event])?;
        }
        let run_count = self.db.execute(
            "DELETE FROM runs WHERE rowid IN (SELECT rowid FROM runs WHERE idle_since < ? LIMIT ?)",
            params![before, CHUNK_SIZE],
        )?;
        let has_more = events.len().max(run_count) as i64 == CHUNK_SIZE;
        if !has_more {
            self.db.execute("DELETE FROM rate_counters WHERE last < ?", [before])?;
            self.db.execute("DELETE FROM threads WHERE updated_at < ?", [before])?;
            self.prune_script_runs(before)?;
            self.prune_queues(before)?;
            self.codec.prune_dictionaries(&self.db, before)?;
        }
        Ok(self.roll_up_job_records(before)? || has_more)
    }

    /// An array stays active while it has a recent event, a live task or an unsent summary.
    fn prune_active_arrays(&self, before: Timestamp) -> Result<()> {
        let mut delete = self.db.prepare_cached(
            "DELETE FROM active_arrays WHERE last_event_at < ?
             AND parent_id NOT IN (SELECT coalesce(value ->> '$.job.array_job_id', '') FROM runs WHERE idle_since IS NULL)
             AND parent_id NOT IN (
                 SELECT e.parent_id FROM messages m JOIN events e ON e.seq = (SELECT min(event) FROM outbox WHERE message = m.seq)
                 WHERE m.state <> 'sent' AND m.form LIKE 'array%' AND (m.state <> 'failed' OR m.finished > ?2))",
        )?;
        delete.execute([before, before - FAILED_RETENTION]).map(drop)
    }

    fn prune_queues(&self, before: Timestamp) -> Result<()> {
        self.db.execute(
            "UPDATE messages SET state = 'failed', finished = due
             WHERE state = 'queued' AND queue IN (SELECT seq FROM queues WHERE paused_at < ?1) AND due < ?1",
            [before - FAILED_RETENTION],
        )?;
        let deleted_count = self.db.execute(
            "DELETE FROM queues WHERE last_used_at < ?
             AND seq NOT IN (SELECT queue FROM messages WHERE state <> 'sent' AND queue IS NOT NULL)",
            [before - HOUR],
        )?;
        // This scans `outbox`, so it runs only when a destination may have become unused.
        if deleted_count > 0 {
            self.db.execute_batch(
                "DELETE FROM destinations
                 WHERE seq NOT IN (SELECT destination FROM queues) AND seq NOT IN (SELECT DISTINCT destination FROM outbox);
                 DELETE FROM rate_counters WHERE destination NOT IN (SELECT seq FROM destinations);
                 DELETE FROM threads WHERE destination NOT IN (SELECT seq FROM destinations)",
            )?;
        }
        Ok(())
    }
}
