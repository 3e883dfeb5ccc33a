//! Finds a user's latest failure, or their latest job with a name.

use super::{ClusterClient, LookupError};
use crate::model::{EventKind, Job, Phase, Seconds, Timestamp};
use crate::slurm::{ReportedError, Selection, SlurmError};
use crate::util::text::{format_duration, quote_code};
use crate::util::time::{DAY, MINUTE};

/// How far back, and with how many queries, accounting is searched.
const SEARCH_RANGE: Seconds = Seconds::days(30);
const MAX_SEARCH_QUERIES: usize = 100;

#[derive(Clone, Copy)]
pub struct SearchTarget<'a> {
    pub user: &'a str,
    /// `None` for the latest failure.
    pub name: Option<&'a str>,
}

#[derive(Debug, thiserror::Error)]
pub enum SearchError {
    #[error("Slurm knows of no {target} in the last {range}")]
    NotFound { target: String, range: String },
    #[error(
        "the controller knows of no {target}, and forgets a job minutes after its end: try `jobherald why --log` on its output"
    )]
    NotFoundWithoutAccounting { target: String },
    #[error("the controller knows of no {target}, and {error}")]
    Accounting { target: String, error: SlurmError },
    #[error(transparent)]
    Lookup(#[from] LookupError),
}

impl SearchTarget<'_> {
    fn matches_job(&self, job: &Job) -> bool {
        let is_failure =
            || job.state.get_phase() == Phase::Ended && EventKind::from_terminal_state(&job.state) == EventKind::Failed;
        job.outcome.superseded.is_none()
            && self.name.map_or_else(is_failure, |name| job.has_matching_name(|other| other == name))
    }

    /// The time by which the latest of several matches is chosen.
    fn get_time(&self, job: &Job) -> Option<Timestamp> {
        if self.name.is_some() { job.times.submit } else { job.times.end }
    }

    fn format_description(&self) -> String {
        match self.name {
            Some(name) => format!("job named {} of {}", quote_code(name), self.user),
            None => format!("failed job of {}", self.user),
        }
    }
}

impl ClusterClient {
    /// Returns the sort time and the id of the latest job that matches `target`.
    pub async fn find_latest_job(&self, target: SearchTarget<'_>) -> Result<(Option<Timestamp>, String), SearchError> {
        let now = self.clock.now();
        let (queue, (rows, searched_from)) =
            tokio::join!(self.query_queue(Selection::Scope(now, now)), self.search_accounting(target, now));
        if let (Ok(queue), Err(error)) = (&queue, &rows)
            && !queue.iter().any(|job| target.matches_job(job))
        {
            return Err(SearchError::Accounting { target: target.format_description(), error: error.clone() });
        }
        let records = self.merge_records(queue, rows).await?;
        let matches = records.jobs.iter().filter(|job| target.matches_job(job));
        match matches.max_by_key(|job| (target.get_time(job), job.id.parse::<u32>().ok())) {
            Some(job) if target.name.is_some() || job.is_task_range() || job.het_job_id.is_some() => {
                Ok((target.get_time(job), job.get_parent_id().to_string()))
            }
            Some(job) => Ok((target.get_time(job), job.get_label().into())),
            None if records.has_accounting => {
                let range = match now - searched_from {
                    SEARCH_RANGE => "30 days".into(),
                    seconds => format_duration(seconds),
                };
                Err(SearchError::NotFound { target: target.format_description(), range })
            }
            None => Err(SearchError::NotFoundWithoutAccounting { target: target.format_description() }),
        }
    }

    /// Searches backwards, in queries that `MaxQueryTimeRange` allows, until a job matches `target`.
    /// Also returns the start of the range that was searched.
    async fn search_accounting(
        &self,
        target: SearchTarget<'_>,
        now: Timestamp,
    ) -> (Result<Option<Vec<Job>>, SlurmError>, Timestamp) {
        let mut rows = Vec::new();
        let mut end = now;
        let mut width = DAY;
        let mut is_limited = false;
        for _ in 0..MAX_SEARCH_QUERIES {
            let start = (end - width).max(now - SEARCH_RANGE);
            match self.commands.query_sacct(Selection::Scope(start, end + Seconds(1))).await {
                Ok(Some(older)) => {
                    let has_match = older.iter().any(|job| target.matches_job(job));
                    rows.splice(..0, older);
                    end = start;
                    if has_match || end == now - SEARCH_RANGE {
                        break;
                    } else if !is_limited {
                        width = SEARCH_RANGE;
                    }
                }
                Err(error) if error.is_kind(ReportedError::TimeRangeTooWide) && width > MINUTE => {
                    width = (end - start) / 2;
                    is_limited = true;
                }
                result => return (result, end),
            }
        }
        (Ok(Some(rows)), end)
    }
}
