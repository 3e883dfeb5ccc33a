//! The last successful run of each script.

use super::compression::CompressedTable;
use super::{Result, Store, StoreWriter};
use crate::diagnose::script::ScriptRun;
use crate::inspect::{SuccessKey, SuccessStore};
use crate::model::Timestamp;
use crate::store::{ReadClass, SharedStore};
use rusqlite::{OptionalExtension, params};

/// A workflow manager generates a new script for each job.
const MAX_SCRIPTS_PER_USER: i64 = 200;

impl Store {
    fn load_script_run(&self, key: &SuccessKey) -> Result<Option<ScriptRun>> {
        let mut query =
            self.db.prepare_cached("SELECT dictionary, value FROM script_runs WHERE user = ? AND script = ?")?;
        query.query_row([key.user.as_str(), &key.script], |row| self.decode_value(row, 1)).optional()
    }
}

impl StoreWriter<'_> {
    pub fn save_script_run(&self, key: &SuccessKey, run: &ScriptRun, now: Timestamp) -> Result<()> {
        let mut replace = self.db.prepare_cached("REPLACE INTO script_runs VALUES (?, ?, ?, ?, ?)")?;
        self.codec.encode_row(&self.db, CompressedTable::ScriptRuns, now, |encoder| {
            replace.execute(params![key.user.as_str(), key.script, now, encoder.encode_value(run)?, encoder.dictionary])
        })?;
        let mut delete_oldest = self.db.prepare_cached(
            "DELETE FROM script_runs WHERE rowid IN (
                 SELECT rowid FROM script_runs WHERE user = ? ORDER BY rowid DESC LIMIT -1 OFFSET ?)",
        )?;
        delete_oldest.execute(params![key.user.as_str(), MAX_SCRIPTS_PER_USER]).map(drop)
    }

    pub(super) fn prune_script_runs(&self, before: Timestamp) -> Result<()> {
        self.db.execute("DELETE FROM script_runs WHERE stored_at < ?", [before]).map(drop)
    }
}

#[async_trait::async_trait]
impl SuccessStore for SharedStore {
    async fn load_success(&self, key: SuccessKey) -> Option<ScriptRun> {
        let result = self.read(ReadClass::Short, move |store| store.load_script_run(&key)).await;
        result.inspect_err(|error| tracing::warn!("cannot read a script's last successful run: {error}")).ok()?
    }
}
