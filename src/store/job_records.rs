//! Rows of `job_records` and `job_errors`, from which `list` and `report` are answered.

use super::{Result, Store, StoreWriter, from_json, get_optional_text, get_text};
use crate::model::{Event, Job, Seconds, Text, Timestamp, Visibility};
use crate::report::{JobError, JobOwner, JobRecord, ResourceUse, RunOutcome};
use crate::util::text::{compute_hash, truncate_text};
use crate::util::time::DAY;
use rusqlite::{Row, params};
use std::collections::BTreeMap;

const MAX_NAME_LENGTH: usize = 64;
/// The low bits of an error's id are a hash, and the others are the day, so that old errors are one range.
const ERROR_HASH_BITS: u32 = 44;

/// The columns that [`read_record`] expects first.
pub(super) const RECORD_COLUMNS: &str = "label, cluster, user, account, partition, nodes, outcome, cause, is_verified, \
    ended_at, task_count, wait, cpu_allocated, cpu_used, memory_allocated, memory_used, gpu_allocated, gpu_used";
pub(super) const RECORD_COLUMN_COUNT: usize = 18;

const ERROR_COLUMNS: &str = "signature, headline, undiagnosed_line, public_signature, public_headline";
const FILTERED_RECORDS: &str = "job_records LEFT JOIN job_errors ON error IS NOT NULL AND id = error AND owner = coalesce(user, '') \
    WHERE ended_at >= ?1 AND (?2 IS NULL OR user = ?2) AND (?3 IS NULL OR account = ?3 COLLATE NOCASE)";

pub struct RecordFilter<'a> {
    pub since: Timestamp,
    pub user: Option<&'a str>,
    pub account: Option<&'a str>,
}

/// The columns that only `list` shows.
pub struct RecordDetails {
    pub name: Option<Text>,
    pub state: Text,
    pub run_time: Option<Seconds>,
}

pub(super) fn get_first_error_id(time: Timestamp) -> i64 {
    ((time - Timestamp::EPOCH) / DAY) << ERROR_HASH_BITS
}

impl StoreWriter<'_> {
    /// Does nothing unless `event` ends a run. A later ending of the same run replaces the row, except that a requeue
    /// of a job that had already ended leaves that ending counted.
    pub fn save_job_record(&self, event: &Event, thread: &str, now: Timestamp) -> Result<()> {
        let Some(record) = JobRecord::from_event(event) else { return Ok(()) };
        let job = &event.job;
        let run_key = compute_hash(&[thread.as_bytes(), &job.restarts.unwrap_or(0).to_le_bytes()]) as i32;
        if record.outcome == RunOutcome::Requeued && self.has_final_outcome(&record.label, run_key)? {
            return Ok(());
        }
        let error = self.save_job_error(event, now)?;
        let mut replace = self.db.prepare_cached(
            "REPLACE INTO job_records VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        )?;
        let row = params![
            record.label.as_str(),
            run_key,
            record.owner.cluster.as_deref(),
            record.owner.user.as_deref(),
            record.owner.account.as_deref(),
            record.partition.as_deref(),
            record.nodes.as_deref(),
            record.outcome,
            record.cause,
            record.is_verified,
            record.ended_at,
            record.task_count,
            record.wait.map(|wait| wait.0),
            record.cpu.allocated,
            record.cpu.used,
            record.memory.allocated,
            record.memory.used,
            record.gpu.allocated,
            record.gpu.used,
            error,
            now,
            job.get_display_name().map(|name| truncate_text(name, MAX_NAME_LENGTH).into_owned()),
            job.state.as_str(),
            job.times.run_time.map(|time| time.0),
        ];
        replace.execute(row).map(drop)
    }

    fn has_final_outcome(&self, label: &str, run_key: i32) -> Result<bool> {
        let sql = "SELECT 1 FROM job_records WHERE label = ? AND run_key = ? AND outcome NOT IN ('requeued', 'lost')";
        self.db.prepare_cached(sql)?.exists(params![label, run_key])
    }

    /// Returns the id of the diagnosis's row.
    fn save_job_error(&self, event: &Event, now: Timestamp) -> Result<Option<i64>> {
        let Some(diagnosis) = &event.diagnosis else { return Ok(None) };
        let exit = event.job.outcome.exit.unwrap_or_default();
        let hash = compute_hash(&[
            diagnosis.summary.as_bytes(),
            diagnosis.public.as_ref().map_or(&[], |text| text.summary.as_bytes()),
            diagnosis.evidence.as_ref().map_or(&[], |evidence| evidence.text.as_bytes()),
            &[exit.code, exit.signal],
        ]);
        let id = get_first_error_id(now) | (hash & ((1 << ERROR_HASH_BITS) - 1));
        let owner = event.job.user.as_deref().unwrap_or_default();
        let mut select = self.db.prepare_cached("SELECT 1 FROM job_errors WHERE id = ? AND owner = ?")?;
        if !select.exists(params![id, owner])?
            && let Some(private) = JobError::from_event(event, Visibility::Private)
            && let Some(public) = JobError::from_event(event, Visibility::Public)
        {
            self.db.prepare_cached("INSERT INTO job_errors VALUES (?, ?, ?, ?, ?, ?, ?)")?.execute(params![
                id,
                owner,
                private.signature,
                private.headline.as_str(),
                private.undiagnosed_line.as_deref(),
                public.signature,
                public.headline.as_str(),
            ])?;
        }
        Ok(Some(id))
    }

    /// Creates the records of the events that an older format stored. An event with invalid JSON is skipped.
    pub(super) fn backfill_job_records(&self) -> Result<()> {
        let mut select = self.db.prepare(
            "SELECT body, thread, stored FROM events WHERE is_terminal OR instr(body, '\"requeued\"') ORDER BY seq",
        )?;
        let mut rows = select.query([])?;
        while let Some(row) = rows.next()? {
            if let Ok(event) = from_json(row, 0) {
                self.save_job_record(&event, &get_text(row, 1)?, row.get(2)?)?;
            }
        }
        Ok(())
    }
}

impl Store {
    /// Runs `read` on one snapshot of the store.
    pub fn read_snapshot<T>(&self, read: impl FnOnce() -> Result<T>) -> Result<T> {
        let _transaction = self.db.unchecked_transaction()?;
        read()
    }

    /// Visits the records to which `get_visibility` gives a visibility, each with its error in that wording.
    pub fn visit_job_records(
        &self,
        filter: &RecordFilter,
        get_visibility: impl Fn(&JobRecord) -> Option<Visibility>,
        mut visit: impl FnMut(JobRecord, Option<JobError>),
    ) -> Result<()> {
        let mut select =
            self.db.prepare(&format!("SELECT {RECORD_COLUMNS}, {ERROR_COLUMNS} FROM {FILTERED_RECORDS}"))?;
        let mut rows = select.query(params![filter.since, filter.user, filter.account])?;
        while let Some(row) = rows.next()? {
            let record = read_record(row)?;
            if let Some(visibility) = get_visibility(&record) {
                visit(record, read_error(row, visibility)?);
            }
        }
        Ok(())
    }

    /// Like [`Self::visit_job_records`], but returns the `max_count` that ended last, in no order.
    pub fn load_latest_job_records(
        &self,
        filter: &RecordFilter,
        get_visibility: impl Fn(&JobRecord) -> Option<Visibility>,
        max_count: usize,
    ) -> Result<Vec<(JobRecord, Option<JobError>, RecordDetails)>> {
        let mut select = self.db.prepare(&format!(
            "SELECT {RECORD_COLUMNS}, {ERROR_COLUMNS}, name, state, run_time, stored_at, seq FROM {FILTERED_RECORDS} ORDER BY seq DESC"
        ))?;
        let first = select.column_count() - 5;
        let mut rows = select.query(params![filter.since, filter.user, filter.account])?;
        let mut latest = BTreeMap::<(Timestamp, i64), _>::new();
        while let Some(row) = rows.next()? {
            // A run ends before it is stored, so no remaining row can be among the latest.
            let stored_at: Timestamp = row.get(first + 3)?;
            if latest.len() == max_count && latest.keys().next().is_some_and(|&(ended_at, _)| ended_at > stored_at) {
                break;
            }
            let record = read_record(row)?;
            let Some(visibility) = get_visibility(&record) else { continue };
            let details = RecordDetails {
                name: get_optional_text(row, first)?,
                state: get_text(row, first + 1)?,
                run_time: row.get::<_, Option<i64>>(first + 2)?.map(Seconds),
            };
            latest.insert((record.ended_at, row.get(first + 4)?), (record, read_error(row, visibility)?, details));
            if latest.len() > max_count {
                latest.pop_first();
            }
        }
        Ok(latest.into_values().collect())
    }

    /// Visits the jobs that have not ended. `filter.since` does not apply to them.
    pub fn visit_live_jobs(&self, filter: &RecordFilter, mut visit: impl FnMut(Job)) -> Result<()> {
        let mut select = self.db.prepare(
            "SELECT value -> '$.job' FROM runs WHERE idle_since IS NULL AND (?1 IS NULL OR value ->> '$.job.user' = ?1)
             AND (?2 IS NULL OR value ->> '$.job.submission.account' = ?2 COLLATE NOCASE)",
        )?;
        let mut rows = select.query([filter.user, filter.account])?;
        while let Some(row) = rows.next()? {
            visit(from_json(row, 0)?);
        }
        Ok(())
    }
}

pub(super) fn read_record(row: &Row) -> Result<JobRecord> {
    let read_use =
        |column: usize| -> Result<_> { Ok(ResourceUse { allocated: row.get(column)?, used: row.get(column + 1)? }) };
    Ok(JobRecord {
        label: get_text(row, 0)?,
        owner: JobOwner {
            cluster: get_optional_text(row, 1)?,
            user: get_optional_text(row, 2)?,
            account: get_optional_text(row, 3)?,
        },
        partition: get_optional_text(row, 4)?,
        nodes: get_optional_text(row, 5)?,
        outcome: row.get(6)?,
        cause: row.get(7)?,
        is_verified: row.get(8)?,
        ended_at: row.get(9)?,
        task_count: row.get(10)?,
        wait: row.get::<_, Option<i64>>(11)?.map(Seconds),
        cpu: read_use(12)?,
        memory: read_use(14)?,
        gpu: read_use(16)?,
    })
}

fn read_error(row: &Row, visibility: Visibility) -> Result<Option<JobError>> {
    let is_private = visibility == Visibility::Private;
    let first = if is_private { RECORD_COLUMN_COUNT } else { RECORD_COLUMN_COUNT + 3 };
    let Some(signature) = row.get(first)? else { return Ok(None) };
    let undiagnosed_line = if is_private { get_optional_text(row, first + 2)? } else { None };
    Ok(Some(JobError { signature, headline: get_text(row, first + 1)?, undiagnosed_line }))
}
