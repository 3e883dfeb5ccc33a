//! Events that wait for a user's files.

use super::{Result, Store, StoreWriter, from_json, get_text, to_json};
use crate::model::{Text, Timestamp};
use rusqlite::params;
use serde::{Serialize, de::DeserializeOwned};

impl Store {
    /// Each with its id, in ascending order.
    pub fn load_pending_events<T: DeserializeOwned>(&self) -> Result<Vec<(u64, T)>> {
        let mut query = self.db.prepare("SELECT id, value FROM pending_events ORDER BY id")?;
        query.query_map([], |row| Ok((row.get::<_, i64>(0)?.cast_unsigned(), from_json(row, 1)?)))?.collect()
    }

    pub fn list_deferred_users(&self) -> Result<Vec<Text>> {
        self.db.prepare("SELECT DISTINCT user FROM deferred_events")?.query_map([], |row| get_text(row, 0))?.collect()
    }

    /// Oldest first.
    pub fn load_deferred_events<T: DeserializeOwned>(&self, user: &str) -> Result<Vec<T>> {
        let mut query = self.db.prepare_cached("SELECT value FROM deferred_events WHERE user = ? ORDER BY id")?;
        query.query_map([user], |row| from_json(row, 0))?.collect()
    }
}

impl StoreWriter<'_> {
    /// `None` deletes the row.
    pub fn save_pending_event(&self, id: u64, event: Option<&impl Serialize>) -> Result<()> {
        let id = id.cast_signed();
        match event {
            Some(event) => self
                .db
                .prepare_cached("REPLACE INTO pending_events VALUES (?, ?)")?
                .execute(params![id, to_json(event)?]),
            None => self.db.prepare_cached("DELETE FROM pending_events WHERE id = ?")?.execute([id]),
        }
        .map(drop)
    }

    pub fn insert_deferred_event(&self, user: &str, event: &impl Serialize, now: Timestamp) -> Result<()> {
        let mut insert = self.db.prepare_cached("INSERT INTO deferred_events VALUES (NULL, ?, ?, ?)")?;
        insert.execute(params![user, now, to_json(event)?]).map(drop)
    }

    pub fn delete_deferred_events(&self, user: &str) -> Result<()> {
        self.db.prepare_cached("DELETE FROM deferred_events WHERE user = ?")?.execute([user]).map(drop)
    }

    pub fn prune_deferred_events(&self, before: Timestamp) -> Result<()> {
        self.db.prepare_cached("DELETE FROM deferred_events WHERE stored_at < ?")?.execute([before]).map(drop)
    }
}
