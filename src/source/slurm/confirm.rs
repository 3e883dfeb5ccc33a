//! Checks captured endings against Slurm's commands. A job's comment can imitate a capture of another job, but not
//! a row of `squeue`.

use crate::config::{CaptureSettings, Config, SourceSettings};
use crate::host::Clock;
use crate::model::{Job, Phase, Snapshot, Text, Timestamp};
use crate::parse::iter_snapshots;
use crate::slurm::{Commands, ReportedError, Selection, SlurmError, collect_queue};
use crate::source::Batch;
use crate::track;
use foldhash::HashMap;
use std::collections::BTreeSet;
use std::time::Duration;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until, timeout};

const QUERY_TIMEOUT: Duration = Duration::from_secs(2);
const MIN_QUERY_INTERVAL: Duration = Duration::from_secs(1);
const ERROR_BACKOFF: Duration = Duration::from_secs(60);
/// Keeps `--jobs` within the kernel's limit on one argument.
const MAX_IDS: usize = 10_000;
/// The batches that share one query.
const MAX_BATCHES: usize = 4;

/// One for each source of captures.
pub struct CaptureVerifier {
    commands: Commands,
    clock: Clock,
    /// Captured jobs that Slurm knows with the same user and submit time, less those that it knows with others.
    /// If positive, the commands query the captured cluster.
    match_balance: i64,
    next_query_at: Instant,
    /// The last query returned a job of the captured cluster, so the next batch waits for its own query.
    is_following_live_jobs: bool,
}

impl CaptureVerifier {
    /// Uses the commands of a `slurm` source of the same cluster if there is one, else those on `PATH`.
    pub fn new(capture: &CaptureSettings, config: &Config, clock: Clock) -> Self {
        let configured = config.sources.iter().find_map(|source| match source {
            SourceSettings::Slurm(slurm) if slurm.cluster == capture.cluster => Some(slurm.clone()),
            _ => None,
        });
        let commands = Commands::new(configured.unwrap_or_default(), config.zone.clone());
        Self { commands, clock, match_balance: 0, next_query_at: Instant::now(), is_following_live_jobs: false }
    }

    /// Returns the sender for the source, and the task that verifies its batches and passes them to `output`.
    pub fn intercept_batches(mut self, output: mpsc::Sender<Batch>) -> (mpsc::Sender<Batch>, impl Future<Output = ()>) {
        let (sender, mut input) = mpsc::channel(MAX_BATCHES);
        let forward = async move {
            let mut batches: Vec<Batch> = Vec::new();
            loop {
                tokio::select! {
                    count = input.recv_many(&mut batches, MAX_BATCHES) => if count == 0 { return },
                    () = output.closed() => return,
                }
                let snapshots = batches.iter_mut().flat_map(|batch| iter_snapshots(&mut batch.snapshots.items));
                let endings = snapshots.filter(|snapshot| is_verifiable_ending(&snapshot.job)).collect();
                self.verify_endings(endings).await;
                for batch in batches.drain(..) {
                    if output.send(batch).await.is_err() {
                        return;
                    }
                }
            }
        };
        (sender, forward)
    }

    /// Replaces each of `endings` with Slurm's record of that job, using one `squeue` call.
    /// Changes nothing if Slurm does not respond, has purged the job, or is another cluster.
    async fn verify_endings(&mut self, mut endings: Vec<&mut Snapshot>) {
        // A backlog of purged jobs, or another cluster's captures, must not be slowed to one batch a second.
        if Instant::now() < self.next_query_at && !self.is_following_live_jobs {
            return;
        }
        let ids: BTreeSet<_> = endings.iter().rev().take(MAX_IDS).map(|snapshot| snapshot.job.id.as_str()).collect();
        if ids.is_empty() {
            return;
        }
        let records = self.query_records(&Vec::from_iter(ids).join(",")).await;
        for Snapshot { job, .. } in endings.iter().map(|snapshot| &**snapshot) {
            match records.get(&job.id) {
                Some(record) if is_same_run(job, record) => self.match_balance += 1,
                Some(record) if !is_earlier_run(job, record) => self.match_balance -= 1,
                _ => {}
            }
        }
        self.is_following_live_jobs = self.match_balance > 0 && !records.is_empty();
        for snapshot in &mut endings {
            let Some(record) = records.get(&snapshot.job.id) else { continue };
            if is_same_run(&snapshot.job, record) || (self.match_balance > 0 && !is_earlier_run(&snapshot.job, record))
            {
                apply_record(snapshot, record, self.clock.now());
            }
        }
    }

    async fn query_records(&mut self, ids: &str) -> HashMap<Text, Job> {
        sleep_until(self.next_query_at).await;
        let query = collect_queue(async |jobs| self.commands.query_squeue(Selection::Job(ids), jobs).await);
        let started_at = Instant::now();
        let result = timeout(QUERY_TIMEOUT, query).await;
        let (jobs, delay) = match result.unwrap_or_else(|_| Err(SlurmError::Timeout { program: "squeue".into() })) {
            Ok((jobs, _)) => (jobs, MIN_QUERY_INTERVAL),
            Err(error) if error.is_kind(ReportedError::UnknownJob) => (Vec::new(), MIN_QUERY_INTERVAL),
            Err(error) => {
                tracing::debug!("captured endings are not verified: {error}");
                (Vec::new(), ERROR_BACKOFF)
            }
        };
        // For several ids squeue fetches all jobs, so a large cluster is queried less often.
        self.next_query_at = Instant::now() + delay.max(started_at.elapsed() * 3);
        jobs.into_iter().map(|job| (job.id.clone(), job)).collect()
    }
}

fn is_verifiable_ending(job: &Job) -> bool {
    job.state.get_phase() == Phase::Ended && job.id.parse::<u32>().is_ok_and(|id| id > 0)
}

fn is_same_run(capture: &Job, record: &Job) -> bool {
    capture.user == record.user && capture.times.submit == record.times.submit
}

/// Whether `capture` is of a run before a requeue, or of an older job with the same id.
fn is_earlier_run(capture: &Job, record: &Job) -> bool {
    capture.times.submit < record.times.submit && capture.times.end <= record.times.submit
}

fn apply_record(snapshot: &mut Snapshot, record: &Job, now: Timestamp) {
    let is_same_job = is_same_run(&snapshot.job, record);
    let mut job = record.clone();
    job.cluster = snapshot.job.cluster.clone();
    match record.state.get_phase() {
        // COMPLETING hides the final state, so only the log paths can be checked.
        Phase::Indeterminate if is_same_job => {
            job.state = snapshot.job.state.clone();
            job.outcome.exit = snapshot.job.outcome.exit;
        }
        Phase::Ended if is_same_job && record.state == snapshot.job.state => {}
        _ => {
            tracing::warn!(
                "a capture shows job {} as {}, but squeue does not; squeue's record is used",
                record.get_label(),
                snapshot.job.state.as_str()
            );
            snapshot.at = now;
            snapshot.is_dated = true;
            snapshot.job = job;
            return;
        }
    }
    // What squeue does not print, such as mail settings, still comes from the capture.
    snapshot.job.files.stdout = None;
    snapshot.job.files.stderr = None;
    track::fill_missing_fields(&mut job, &snapshot.job);
    job.extra = snapshot.job.extra.take();
    snapshot.job = job;
}
