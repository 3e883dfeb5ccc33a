//! The pipeline's persistent state, as JSON values by name.

use super::compression::CompressedTable;
use super::{Result, Store, StoreWriter, from_json, get_text, to_json};
use crate::model::{Text, Timestamp};
use rusqlite::{OptionalExtension, params};
use serde::{Serialize, de::DeserializeOwned};

/// A key-value table.
#[derive(Clone, Copy, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum KeyValueTable {
    Sources,
    FailureRecords,
    Subscriptions,
    LogWriters,
}

impl Store {
    pub fn load_table<T: DeserializeOwned>(&self, table: KeyValueTable) -> Result<Vec<(Text, T)>> {
        let mut query = self.db.prepare_cached(&format!("SELECT name, value FROM {}", <&str>::from(table)))?;
        query.query_map([], |row| Ok((get_text(row, 0)?, from_json(row, 1)?)))?.collect()
    }

    /// The positions of one source's files, or with `None` of all sources' files.
    pub fn load_file_positions<T: DeserializeOwned>(&self, source: Option<&str>) -> Result<Vec<(Text, T)>> {
        let mut query = self.db.prepare("SELECT path, value FROM files WHERE source = coalesce(?, source)")?;
        query.query_map([source], |row| Ok((get_text(row, 0)?, from_json(row, 1)?)))?.collect()
    }

    /// Calls `visit` with each run that is live or was seen since `since`.
    pub fn visit_recent_runs<T: DeserializeOwned>(
        &self,
        since: Timestamp,
        mut visit: impl FnMut(Text, T),
    ) -> Result<()> {
        let mut query =
            self.db.prepare("SELECT dictionary, value, name FROM runs WHERE idle_since IS NULL OR idle_since >= ?")?;
        let mut rows = query.query([since])?;
        while let Some(row) = rows.next()? {
            visit(get_text(row, 2)?, self.decode_value(row, 1)?);
        }
        Ok(())
    }

    /// The stored runs among `keys`.
    pub fn load_runs<T: DeserializeOwned>(&self, keys: impl IntoIterator<Item = Text>) -> Result<Vec<(Text, T)>> {
        let transaction = self.db.unchecked_transaction()?;
        let mut query = transaction.prepare_cached("SELECT dictionary, value FROM runs WHERE name = ?")?;
        let mut runs = Vec::new();
        for key in keys {
            if let Some(run) = query.query_row([key.as_str()], |row| self.decode_value(row, 1)).optional()? {
                runs.push((key, run));
            }
        }
        Ok(runs)
    }
}

impl StoreWriter<'_> {
    /// `None` deletes the row.
    pub fn save_value(&self, table: KeyValueTable, name: &str, value: Option<&impl Serialize>) -> Result<()> {
        let table = <&str>::from(table);
        match value {
            Some(value) => self
                .db
                .prepare_cached(&format!("REPLACE INTO {table} VALUES (?, ?)"))?
                .execute([name, &to_json(value)?]),
            None => self.db.prepare_cached(&format!("DELETE FROM {table} WHERE name = ?"))?.execute([name]),
        }
        .map(drop)
    }

    /// `None` deletes the row.
    pub fn save_file_position(&self, source: &str, path: &str, position: Option<&impl Serialize>) -> Result<()> {
        match position {
            Some(position) => {
                let mut replace = self.db.prepare_cached("REPLACE INTO files VALUES (?, ?, ?)")?;
                replace.execute([source, path, &to_json(position)?])
            }
            None => self.db.prepare_cached("DELETE FROM files WHERE source = ? AND path = ?")?.execute([source, path]),
        }
        .map(drop)
    }

    pub fn delete_file_positions(&self, source: &str) -> Result<()> {
        self.db.execute("DELETE FROM files WHERE source = ?", [source]).map(drop)
    }

    /// `idle_since` is `None` while the run is live. A live run is not compressed, since queries filter on its fields.
    pub fn save_run(
        &self,
        key: &str,
        run: &impl Serialize,
        idle_since: Option<Timestamp>,
        now: Timestamp,
    ) -> Result<()> {
        let Some(idle_since) = idle_since else {
            const UPSERT: &str = "INSERT INTO runs VALUES (?1, NULL, ?2, NULL)
                ON CONFLICT DO UPDATE SET idle_since = NULL, value = ?2, dictionary = NULL";
            return self.db.prepare_cached(UPSERT)?.execute(params![key, to_json(run)?]).map(drop);
        };
        // An update in place would leave the page mostly empty.
        let mut replace = self.db.prepare_cached("REPLACE INTO runs VALUES (?, ?, ?, ?)")?;
        self.codec.encode_row(&self.db, CompressedTable::Runs, now, |encoder| {
            replace.execute(params![key, idle_since.min(now), encoder.encode_value(run)?, encoder.dictionary]).map(drop)
        })
    }

    pub fn delete_run(&self, key: &str) -> Result<()> {
        self.db.prepare_cached("DELETE FROM runs WHERE name = ?")?.execute([key]).map(drop)
    }
}
