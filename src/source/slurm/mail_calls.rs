//! MailProg's calls. Each triggers a poll, and proves one `--mail-type` and an address of its job.

use super::spool;
use crate::model::{Job, JobOutcome, JobTimes, MailTypes, Phase, Seconds, State, Text, Trust};
use crate::track;
use foldhash::{HashMap, HashSet};
use jiff::tz::TimeZone;
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// How long a call keeps triggering polls while its job is COMPLETING.
const POSTPONE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct MailCalls {
    directory: Option<PathBuf>,
    /// Where several sources share a spool, each takes the calls of its own cluster.
    cluster: Option<Text>,
    /// The spool entries of this poll, each with the job that it describes.
    taken: Vec<(PathBuf, Option<Job>)>,
    processed: Vec<PathBuf>,
    /// Those left in the spool because their job's state was unclear, and since when.
    postponed: HashMap<PathBuf, Instant>,
}

impl MailCalls {
    pub fn new(directory: Option<PathBuf>, cluster: Option<Text>) -> Self {
        Self { directory, cluster, ..Self::default() }
    }

    /// Returns when a call is in the spool.
    pub async fn wait_for_call(&self) {
        let Some(directory) = &self.directory else { return std::future::pending().await };
        while spool::list_calls(directory).is_empty() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    /// Reads the spool, and returns the job and array ids of its entries.
    pub fn read_spool(&mut self, zone: &TimeZone) -> HashSet<Text> {
        let files = self.directory.iter().flat_map(|directory| spool::list_calls(directory));
        let calls = files.filter_map(|path| spool::read_call(&path).map(|call| (path, call)));
        self.taken = calls
            .filter(|(_, call)| self.cluster.as_ref().is_none_or(|cluster| call.is_from_cluster(cluster)))
            .map(|(path, call)| (path, call.to_job(zone)))
            .collect();
        self.processed.clear();
        self.taken.iter().filter_map(|(_, job)| Some(job.as_ref()?.get_parent_id().clone())).collect()
    }

    /// Merges the entries' mail settings into `jobs`, which holds all of Slurm's records for them.
    pub fn apply_to(&mut self, jobs: &mut Vec<Job>) {
        let mut summaries: HashMap<Text, CallSummary> = HashMap::default();
        for call in self.taken.iter().filter_map(|(_, call)| call.as_ref()) {
            let summary = summaries.entry(call.get_parent_id().clone()).or_default();
            track::fill_missing_fields(&mut summary.requested, &Job { mail: call.mail.clone(), ..Job::default() });
            summary.started.extend(requests_mail(call, MailTypes::BEGIN).then(|| call.id.clone()));
        }
        let mut starts = Vec::new();
        for job in jobs.iter_mut() {
            let Some(summary) = summaries.get_mut(job.get_parent_id()) else { continue };
            track::fill_missing_fields(job, &summary.requested);
            summary.is_known = true;
            summary.is_unclear |= job.state.get_phase() == Phase::Indeterminate;
            starts.extend(summary.started.contains(&job.id).then(|| build_missed_start(job)).flatten());
        }
        jobs.splice(..0, starts);

        for (path, call) in std::mem::take(&mut self.taken) {
            let summary = call.as_ref().and_then(|call| summaries.get(call.get_parent_id()));
            if summary.is_some_and(|summary| summary.is_unclear)
                && self.postponed.entry(path.clone()).or_insert_with(Instant::now).elapsed() < POSTPONE_TIMEOUT
            {
                continue;
            }
            // The call's own record of the job is trusted only if Slurm has none.
            let call = call.filter(|call| {
                call.state.get_phase() == Phase::Ended && summary.is_some_and(|summary| !summary.is_known)
            });
            jobs.extend(call.map(|call| Job { trust: Trust::Slurm, ..call }));
            self.postponed.remove(&path);
            self.processed.push(path);
        }
    }

    /// Call it once the poll is committed.
    pub fn remove_processed(&mut self) {
        for path in self.processed.drain(..) {
            if let Err(error) = std::fs::remove_file(&path) {
                tracing::warn!("cannot remove {}: {error}", path.display());
            }
        }
    }
}

/// One poll's calls about a job or array, and its state in Slurm.
#[derive(Default)]
struct CallSummary {
    requested: Job,
    started: HashSet<Text>,
    is_known: bool,
    is_unclear: bool,
}

fn requests_mail(job: &Job, any: MailTypes) -> bool {
    job.mail.as_ref().is_some_and(|mail| mail.types.intersects(any))
}

/// A job that starts and ends between two polls gives only its ending, so one that requested only BEGIN would get no mail.
fn build_missed_start(job: &Job) -> Option<Job> {
    (job.state.get_phase() == Phase::Ended && !requests_mail(job, MailTypes::END)).then(|| Job {
        state: State::Running,
        reason: None,
        times: JobTimes { run_time: Some(Seconds::ZERO), ..job.times.clone() },
        outcome: JobOutcome { exit: None, derived_exit: None, ..job.outcome.clone() },
        ..job.clone()
    })
}
