//! Rows of `actions`: the reruns and cancellations that users requested.

use super::{Result, Store, StoreWriter, from_json, to_json};
use crate::model::{Seconds, Timestamp};
use rusqlite::params;
use serde::{Serialize, de::DeserializeOwned};

const RETENTION: Seconds = Seconds::days(90);
/// Bounds what one user can store through the socket.
const MAX_ACTIONS_PER_USER: i64 = 2000;

impl StoreWriter<'_> {
    /// Returns the row's `seq`. It also deletes expired rows.
    pub fn insert_action(&self, parent_id: &str, user: &str, action: &impl Serialize, now: Timestamp) -> Result<i64> {
        self.db.execute("DELETE FROM actions WHERE stored_at < ?", [now - RETENTION])?;
        self.db.execute(
            "DELETE FROM actions WHERE seq IN (SELECT seq FROM actions WHERE user = ? ORDER BY seq DESC LIMIT -1 OFFSET ?)",
            params![user, MAX_ACTIONS_PER_USER],
        )?;
        self.db.execute(
            "INSERT INTO actions (parent_id, user, stored_at, value) VALUES (?, ?, ?, ?)",
            params![parent_id, user, now, to_json(action)?],
        )?;
        Ok(self.db.last_insert_rowid())
    }

    pub fn update_action(&self, seq: i64, action: &impl Serialize) -> Result<()> {
        self.db.execute("UPDATE actions SET value = ? WHERE seq = ?", params![to_json(action)?, seq]).map(drop)
    }
}

impl Store {
    /// Oldest first.
    pub fn list_actions<T: DeserializeOwned>(&self, parent_id: &str) -> Result<Vec<T>> {
        let mut query = self.db.prepare_cached("SELECT value FROM actions WHERE parent_id = ? ORDER BY seq")?;
        query.query_map([parent_id], |row| from_json(row, 0))?.collect()
    }
}
