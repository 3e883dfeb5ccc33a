//! Reads accounting from a cursor, and queries again for the rows that are overdue.

use crate::model::{Job, Phase, Seconds, Text, Timestamp};
use crate::slurm::{Cluster, ReportedError, SlurmError};
use crate::source::Cursor;
use crate::util::time::{DAY, HOUR, MINUTE};
use foldhash::{HashMap, HashSet};
use std::time::{Duration, Instant};

/// The overlap of consecutive queries: how far accounting normally lags the controller.
const OVERLAP: Seconds = Seconds::minutes(2);
/// Once in this period the overlap is [`SWEEP_OVERLAP`], for late rows of jobs that the controller never showed.
const SWEEP_PERIOD: Seconds = Seconds::minutes(5);
const SWEEP_OVERLAP: Seconds = Seconds::minutes(30);
/// How long, and for how many jobs, an overdue row is queried by its id.
const AWAIT_TIMEOUT: Seconds = DAY;
const MAX_AWAITED_ROWS: usize = 5000;
/// After this, a job that is still COMPLETING is reported from its row. It must be less than [`OVERLAP`]: the
/// controller may purge such a job as soon as it is done.
pub const COMPLETING_TIMEOUT: Seconds = MINUTE;
/// How long a job may be missing from both the controller and accounting before it is lost.
const MISSING_TIMEOUT: Seconds = Seconds(20);
/// How long a query may fail before a missing job is lost anyway.
pub const OUTAGE_TIMEOUT: Seconds = Seconds::hours(6);
/// The controller updates accounting a moment after it shows a change itself.
const RETRY_DELAYS: [Duration; 2] = [Duration::from_millis(200), Duration::from_millis(800)];
const MAX_WINDOW: Seconds = Seconds::days(30);
const MIN_WINDOW: Seconds = Seconds(30);
/// A poll stops reading a backlog at either limit, and the next one continues.
const MAX_QUERIES: usize = 64;
const MAX_ROWS: usize = 100_000;

#[derive(Default)]
pub struct AccountingReader {
    /// After an error, until when accounting is not queried. A query that hangs would delay every poll.
    backoff: Option<(Instant, SlurmError)>,
}

/// What the controller's listing shows about the rows to expect.
#[derive(Default)]
pub struct ExpectedRows<'a> {
    /// The jobs that have ended or been requeued since the last poll.
    pub finished: Vec<&'a Job>,
    /// The ids of the jobs and arrays that left the controller without being seen to end.
    pub vanished: Vec<Text>,
}

pub struct AccountingResult {
    /// The runs that ended, oldest first.
    pub rows: Vec<Job>,
    pub cursor: Cursor,
    /// A job that the controller last showed before this time, and that has no row, is lost.
    pub lost_before: Option<Timestamp>,
    pub error: Option<SlurmError>,
}

/// The rows of a time range, up to `read_until`.
struct RowRange {
    rows: Vec<Job>,
    read_until: Timestamp,
}

impl AccountingReader {
    /// Reads from `cursor` up to `now`.
    pub async fn read_rows(
        &mut self,
        cluster: &dyn Cluster,
        mut cursor: Cursor,
        expected: &ExpectedRows<'_>,
        now: Timestamp,
    ) -> AccountingResult {
        let previous = cursor.accounted_until.min(now);
        let first_poll_at = *cursor.first_poll_at.get_or_insert(previous);
        let is_sweep = (previous - Timestamp::EPOCH) / SWEEP_PERIOD != (now - Timestamp::EPOCH) / SWEEP_PERIOD;
        let mut from = previous - OVERLAP;
        if is_sweep {
            from = from.min((now - SWEEP_OVERLAP).max(first_poll_at));
        }
        cursor.awaited_rows.retain(|_, since| now - *since < AWAIT_TIMEOUT);
        for id in &expected.vanished {
            await_row(&mut cursor, id, now);
        }

        let result = match self.backoff.clone().filter(|(until, _)| Instant::now() < *until) {
            Some((_, error)) => Err(error),
            None => {
                let started_at = Instant::now();
                let mut result = query_with_retries(cluster, from, now, &mut cursor.window, &expected.finished).await;
                if let Ok(Some(RowRange { rows, .. })) = &mut result
                    && let Err(error) = add_awaited_rows(cluster, rows, &mut cursor, is_sweep, now).await
                {
                    tracing::debug!("cannot query overdue accounting rows: {error}");
                }
                let retry_at = Instant::now() + started_at.elapsed() * 5;
                self.backoff = result.as_ref().err().map(|error| (retry_at, error.clone()));
                result
            }
        };

        let read_until = match &result {
            Ok(Some(rows)) => rows.read_until.max(previous),
            _ => now,
        };
        match (&result, cursor.outage) {
            (Err(_), outage) => cursor.outage = Some((outage.map_or(now, |(since, _)| since), now)),
            // The controller is still sending what it queued while accounting was down.
            (Ok(_), Some((_, last_error_at)))
                if (Seconds::ZERO..OVERLAP).contains(&(now - last_error_at)) && read_until == now => {}
            (Ok(_), _) => {
                cursor.accounted_until = read_until;
                cursor.outage = None;
            }
        }
        let lost_before = match &result {
            Ok(None) => Some(now),
            Ok(Some(_)) => (cursor.accounted_until == now).then_some(now - MISSING_TIMEOUT),
            Err(_) => cursor.outage.filter(|(since, _)| now - *since > OUTAGE_TIMEOUT).map(|_| now - OUTAGE_TIMEOUT),
        };

        let (mut rows, error) = match result {
            Ok(Some(RowRange { rows, .. })) => (rows, None),
            Ok(None) => {
                cursor.awaited_rows.clear();
                return AccountingResult { rows: Vec::new(), cursor, lost_before, error: None };
            }
            Err(error) => (Vec::new(), Some(error)),
        };
        let mut seen = HashSet::default();
        rows.retain(|row| seen.insert((row.id.clone(), row.array_task_id.clone(), row.times.submit, row.times.end)));
        rows.sort_by_key(|row| (row.times.end, row.times.submit));
        let final_ids = collect_final_ids(&rows);
        for job in &expected.finished {
            if job.state.get_phase() == Phase::Ended && job.times.end >= Some(from) && !final_ids.contains(&job.id) {
                await_row(&mut cursor, &job.id, now);
            }
        }
        AccountingResult { rows, cursor, lost_before, error }
    }
}

/// Makes later polls query the row of `id` until it arrives.
pub fn await_row(cursor: &mut Cursor, id: &Text, now: Timestamp) {
    if cursor.awaited_rows.len() < MAX_AWAITED_ROWS {
        cursor.awaited_rows.entry(id.clone()).or_insert(now);
    }
}

/// The ids of the jobs whose last run is among `rows`.
fn collect_final_ids(rows: &[Job]) -> HashSet<Text> {
    rows.iter().filter(|row| row.outcome.superseded.is_none()).map(|row| row.id.clone()).collect()
}

/// Adds the awaited rows that have arrived since their time range was read.
async fn add_awaited_rows(
    cluster: &dyn Cluster,
    rows: &mut Vec<Job>,
    cursor: &mut Cursor,
    is_sweep: bool,
    now: Timestamp,
) -> Result<(), SlurmError> {
    if cursor.awaited_rows.is_empty() {
        return Ok(());
    }
    let final_ids = collect_final_ids(rows);
    cursor.awaited_rows.retain(|id, _| !final_ids.contains(id));
    let due = cursor.awaited_rows.iter().filter(|(_, since)| is_sweep || now - **since < SWEEP_OVERLAP);
    let ids: Vec<_> = due.map(|(id, _)| id.clone()).collect();
    if ids.is_empty() {
        return Ok(());
    }
    let mut late_rows = cluster.query_rows(&ids).await?;
    late_rows.retain(|row| {
        let oldest_end = match cursor.awaited_rows.get(&row.id) {
            // Ids are reused, so a much older row is another job's.
            Some(since) => Some(cursor.accounted_until.min(*since) - DAY),
            // Another task of an awaited array.
            None => cursor.first_poll_at.max(Some(now - AWAIT_TIMEOUT)),
        };
        (row.state.get_phase() == Phase::Ended || row.outcome.superseded.is_some()) && row.times.end >= oldest_end
    });
    let final_ids = collect_final_ids(&late_rows);
    cursor.awaited_rows.retain(|id, _| !final_ids.contains(id));
    rows.append(&mut late_rows);
    Ok(())
}

async fn query_with_retries(
    cluster: &dyn Cluster,
    from: Timestamp,
    now: Timestamp,
    window: &mut Option<Seconds>,
    finished: &[&Job],
) -> Result<Option<RowRange>, SlurmError> {
    let mut result = query_in_windows(cluster, from, now, window).await;
    for delay in RETRY_DELAYS {
        if matches!(&result, Ok(Some(rows)) if rows.read_until == now && lacks_recent_row(&rows.rows, finished, now)) {
            tokio::time::sleep(delay).await;
            result = query_in_windows(cluster, from, now, window).await;
        }
    }
    result
}

/// Splits the range into queries that the site accepts. `window` remembers their width between polls.
async fn query_in_windows(
    cluster: &dyn Cluster,
    from: Timestamp,
    to: Timestamp,
    window: &mut Option<Seconds>,
) -> Result<Option<RowRange>, SlurmError> {
    let mut result = RowRange { rows: Vec::new(), read_until: from };
    let mut width = window.unwrap_or(MAX_WINDOW);
    let mut was_narrowed = false;
    for _ in 0..MAX_QUERIES {
        let start = result.read_until;
        let end = to.min(start + width);
        match cluster.query_ended(start, end + Seconds(1)).await {
            Ok(None) => return Ok(None),
            Ok(Some(rows)) => {
                result.rows.extend(rows);
                result.read_until = end;
            }
            Err(error) if error.is_kind(ReportedError::TimeRangeTooWide) && end - start > MIN_WINDOW => {
                width = (end - start) / 2;
                was_narrowed = true;
            }
            // A wide query may also time out.
            Err(error) => {
                *window = Some(((end - start) / 2).max(HOUR).min(width));
                return if start > from + OVERLAP { Ok(Some(result)) } else { Err(error) };
            }
        }
        if result.read_until == to || result.rows.len() > MAX_ROWS {
            break;
        }
    }
    *window = Some(if was_narrowed { width } else { width * 2 }).filter(|&width| width < MAX_WINDOW);
    Ok(Some(result))
}

/// Whether a run that ended a moment ago has no complete row yet.
fn lacks_recent_row(rows: &[Job], finished: &[&Job], now: Timestamp) -> bool {
    let latest: HashMap<_, _> = rows.iter().map(|row| (&row.id, row)).collect();
    finished.iter().any(|job| {
        // A requeue submits the job anew.
        let end = if job.state.get_phase() == Phase::Ended {
            job.times.end
        } else {
            job.times.submit.map(|submit| submit - Seconds(1))
        };
        let is_complete = |row: &&Job| {
            row.times.end >= end
                && (job.submission.batch != Some(true) || !row.has_run() || row.submission.batch.is_some())
        };
        end >= Some(now - Seconds(5)) && !latest.get(&job.id).is_some_and(is_complete)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{JobTimes, State};
    use crate::slurm::Coverage;
    use tokio::sync::mpsc;

    const START: Timestamp = Timestamp::from_unix(Seconds::days(100).0);

    /// Accounting with `MaxQueryTimeRange` set to one hour.
    struct FakeAccounting(Vec<Job>);

    #[async_trait::async_trait]
    impl Cluster for FakeAccounting {
        async fn list_queue(&self, _: mpsc::Sender<Vec<Job>>) -> Result<Coverage, SlurmError> {
            Ok(Coverage::Complete)
        }

        async fn query_ended(&self, from: Timestamp, to: Timestamp) -> Result<Option<Vec<Job>>, SlurmError> {
            if to - from > HOUR {
                return Err(SlurmError::from_message("sacct", "Too wide of a date range in query"));
            }
            Ok(Some(self.0.iter().filter(|row| (Some(from)..=Some(to)).contains(&row.times.end)).cloned().collect()))
        }

        async fn query_rows(&self, ids: &[Text]) -> Result<Vec<Job>, SlurmError> {
            Ok(self.0.iter().filter(|row| ids.contains(&row.id)).cloned().collect())
        }
    }

    fn build_row(id: &str, end: Timestamp) -> Job {
        Job {
            id: id.into(),
            state: State::Failed,
            times: JobTimes { end: Some(end), ..JobTimes::default() },
            ..Job::default()
        }
    }

    /// One poll of a new process, as under cron.
    async fn poll_once(rows: &[Job], cursor: &mut Cursor, expected: &ExpectedRows<'_>, now: Timestamp) -> Vec<Text> {
        let cluster = FakeAccounting(rows.to_vec());
        let result = AccountingReader::default().read_rows(&cluster, cursor.clone(), expected, now).await;
        assert!(result.error.is_none());
        assert_eq!(result.lost_before.is_some(), result.cursor.accounted_until == now);
        *cursor = result.cursor;
        result.rows.into_iter().map(|row| row.id).collect()
    }

    #[tokio::test]
    async fn a_backlog_wider_than_the_query_limit_is_read_without_errors() {
        let rows: Vec<_> = (0..168).map(|hour| build_row(&hour.to_string(), START + HOUR * hour)).collect();
        let mut cursor = Cursor { accounted_until: START, ..Cursor::default() };
        let mut ids = HashSet::default();
        for poll in 0..8 {
            ids.extend(poll_once(&rows, &mut cursor, &ExpectedRows::default(), START + DAY * 7 + MINUTE * poll).await);
        }
        assert_eq!(ids.len(), rows.len());
    }

    #[tokio::test]
    async fn a_late_row_is_found_by_its_id_or_by_a_sweep() {
        let start = START;
        let mut cursor = Cursor { accounted_until: start, ..Cursor::default() };
        poll_once(&[], &mut cursor, &ExpectedRows { vanished: vec!["1".into()], ..ExpectedRows::default() }, start)
            .await;
        let expected = ExpectedRows::default();
        poll_once(&[], &mut cursor, &expected, start + Seconds::minutes(19)).await;
        let rows =
            [build_row("before the first poll", start - Seconds::minutes(10)), build_row("unseen", start + MINUTE)];
        assert_eq!(poll_once(&rows, &mut cursor, &expected, start + Seconds::minutes(20)).await, ["unseen"]);
        poll_once(&[], &mut cursor, &expected, start + Seconds::hours(5)).await;
        assert_eq!(poll_once(&[build_row("1", start)], &mut cursor, &expected, start + Seconds::hours(6)).await, ["1"]);
        assert!(cursor.awaited_rows.is_empty());
    }
}
