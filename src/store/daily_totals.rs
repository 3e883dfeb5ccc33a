//! Rows of `daily_totals`. A record is added to them in the transaction that deletes it, so each run is counted once.

use super::job_records::{RECORD_COLUMN_COUNT, RECORD_COLUMNS, get_first_error_id, read_record};
use super::{RecordFilter, Result, Store, StoreWriter, get_text};
use crate::model::{Cause, Seconds, Text, Timestamp};
use crate::report::{JobOwner, UsageGroups, UsageKey, UsageTotals};
use rusqlite::{OptionalExtension, Row, ToSql, params};
use std::collections::BTreeMap;

const RETENTION: Seconds = Seconds::days(3 * 366);
/// Records in one transaction, so that messages do not wait behind it.
const CHUNK_SIZE: usize = 2000;
const KEY_COLUMN_COUNT: usize = 7;

pub enum DailyKey {
    Usage(UsageKey),
    Node { cluster: Option<Text>, node: Text },
}

impl StoreWriter<'_> {
    /// Moves one chunk of the records stored before `before` to the daily totals. Returns whether more may remain.
    pub fn roll_up_job_records(&self, before: Timestamp) -> Result<bool> {
        // `seq` follows the order of storage, so the expired rows come first.
        let mut select = self.db.prepare_cached(&format!(
            "SELECT {RECORD_COLUMNS}, seq FROM job_records
             WHERE seq IN (SELECT seq FROM job_records ORDER BY seq LIMIT {CHUNK_SIZE}) AND stored_at < ?"
        ))?;
        let expired: Vec<(_, i64)> = select
            .query_map([before], |row| Ok((read_record(row)?, row.get(RECORD_COLUMN_COUNT)?)))?
            .collect::<Result<_>>()?;
        let has_more = !expired.is_empty();
        let mut days = BTreeMap::<_, UsageGroups>::new();
        for (record, seq) in expired {
            self.db.prepare_cached("DELETE FROM job_records WHERE seq = ?")?.execute([seq])?;
            days.entry(UsageKey::truncate_to_day(record.ended_at)).or_default().add_record(record);
        }
        for (day, groups) in days {
            for ((cluster, node), totals) in groups.sum_by_node() {
                self.add_daily_totals(day, [cluster.as_deref(), Some(&node), None, None, None, None], totals)?;
            }
            for (UsageKey { owner, partition, cause, .. }, totals) in groups.by_key {
                let names = [
                    owner.cluster.as_deref(),
                    None,
                    owner.user.as_deref(),
                    owner.account.as_deref(),
                    partition.as_deref(),
                    cause.map(Cause::as_str),
                ];
                self.add_daily_totals(day, names, totals)?;
            }
        }
        if !has_more {
            self.db.execute("DELETE FROM job_errors WHERE id < ?", [get_first_error_id(before)])?;
            self.db.execute("DELETE FROM daily_totals WHERE day < ?", [before - RETENTION])?;
        }
        Ok(has_more)
    }

    fn add_daily_totals(
        &self,
        day: Timestamp,
        names: [Option<&str>; KEY_COLUMN_COUNT - 1],
        mut totals: UsageTotals,
    ) -> Result<()> {
        let names = names.map(Option::unwrap_or_default);
        let mut row: Vec<&dyn ToSql> = vec![&day];
        row.extend(names.iter().map(|name| name as &dyn ToSql));
        let mut select = self.db.prepare_cached(
            "SELECT * FROM daily_totals WHERE (day, cluster, node, user, account, partition, cause) = (?, ?, ?, ?, ?, ?, ?)",
        )?;
        if let Some(stored) = select.query_row(&row[..], read_totals).optional()? {
            totals.add_totals(&stored);
        }
        row.extend(totals.list_fields_mut().map(|field| &*field as &dyn ToSql));
        let placeholders = vec!["?"; row.len()].join(", ");
        self.db
            .prepare_cached(&format!("REPLACE INTO daily_totals VALUES ({placeholders})"))?
            .execute(&row[..])
            .map(drop)
    }
}

impl Store {
    /// Includes the entire day of `filter.since`. A filter on a user or an account excludes the rows of nodes.
    pub fn visit_daily_totals(
        &self,
        filter: &RecordFilter,
        mut visit: impl FnMut(DailyKey, UsageTotals),
    ) -> Result<()> {
        let mut select = self.db.prepare(
            "SELECT * FROM daily_totals
             WHERE day >= ?1 AND (?2 IS NULL OR user = ?2) AND (?3 IS NULL OR account = ?3 COLLATE NOCASE)",
        )?;
        let mut rows = select.query(params![UsageKey::truncate_to_day(filter.since), filter.user, filter.account])?;
        while let Some(row) = rows.next()? {
            visit(read_key(row)?, read_totals(row)?);
        }
        Ok(())
    }
}

fn read_key(row: &Row) -> Result<DailyKey> {
    let read_name = |column| get_text(row, column).map(|name| Some(name).filter(|name| !name.is_empty()));
    let cluster = read_name(1)?;
    if let Some(node) = read_name(2)? {
        return Ok(DailyKey::Node { cluster, node });
    }
    Ok(DailyKey::Usage(UsageKey {
        day: row.get(0)?,
        owner: JobOwner { cluster, user: read_name(3)?, account: read_name(4)? },
        partition: read_name(5)?,
        cause: read_name(6)?.and_then(|name| name.parse().ok()),
    }))
}

fn read_totals(row: &Row) -> Result<UsageTotals> {
    let mut totals = UsageTotals::default();
    for (field, column) in totals.list_fields_mut().zip(KEY_COLUMN_COUNT..) {
        *field = row.get(column)?;
    }
    Ok(totals)
}
