//! Upgrades a store to the current format, in one transaction per format.

mod json;
#[cfg(test)]
mod tests;

use super::{APPLICATION_ID, Durability, Result, Store, StoreWriter};
use json::ColumnRewrite;

struct Migration {
    sql: &'static str,
    /// Applied after `sql`.
    rewrites: &'static [ColumnRewrite],
    /// Fills new tables from the rewritten rows.
    backfill: fn(&StoreWriter) -> Result<()>,
}

/// Entry `n` upgrades format `n` to `n + 1`. Released entries must not be edited.
const MIGRATIONS: [Migration; 2] = [
    Migration { sql: include_str!("format-1.sql"), rewrites: &[], backfill: |_| Ok(()) },
    Migration {
        sql: include_str!("format-2.sql"),
        rewrites: json::FORMAT_2,
        backfill: |writer| writer.backfill_job_records(),
    },
];

pub const CURRENT_FORMAT: i64 = MIGRATIONS.len() as i64;

pub fn migrate_store(store: &mut Store) -> Result<()> {
    for (migration, format) in MIGRATIONS.iter().zip(1..).skip(store.get_pragma("user_version")? as usize) {
        store.write_transaction(Durability::Full, |writer| {
            writer.db.execute_batch(migration.sql)?;
            for rewrite in migration.rewrites {
                rewrite.rewrite_rows(&writer.db)?;
            }
            (migration.backfill)(writer)?;
            writer.db.pragma_update(None, "application_id", APPLICATION_ID)?;
            writer.db.pragma_update(None, "user_version", format)
        })?;
    }
    Ok(())
}
