//! One poll, and the wait for the next.

use super::accounting::{AccountingReader, COMPLETING_TIMEOUT, ExpectedRows, OUTAGE_TIMEOUT, await_row};
use super::listing::QueueListing;
use super::mail_calls::MailCalls;
use super::sampler::{SampledResources, UsageSampler};
use crate::config::Scope;
use crate::host;
use crate::model::{Job, Phase, Seconds, Snapshot, Text, Timestamp};
use crate::parse::Item;
use crate::slurm::{
    Cluster, Coverage, Details, DetailsRequest, Priority, SchedulerCache, SlurmError, fetch_exact_exit_codes,
    merge_accounting, resolve_canceller_names,
};
use crate::source::{Batch, Cursor, SourceContext, SourceError};
use crate::track::{JobListing, PackedJobs};
use foldhash::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};
use std::time::Duration;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until, timeout_at};

/// How long after its event a job may be withheld until its mail settings are fetched. Less than the default `MinJobAge`.
const MAX_DEFERRAL: Seconds = Seconds::minutes(4);
/// The minimum time between two polls that MailProg's calls trigger.
const MIN_POLL_INTERVAL: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(240);
/// The shortest time between two queries of the same scheduler state, unless the poll interval is shorter.
const MIN_SCHEDULER_INTERVAL: Duration = Duration::from_secs(15);

pub struct Poller {
    pub cluster: Box<dyn Cluster>,
    pub scope: Scope,
    /// The scopes and cursors of this cluster's other sources. The first poll reports the jobs in those scopes.
    pub previous_sources: Vec<(Scope, Cursor)>,
    pub interval: Duration,
    pub spool_directory: Option<PathBuf>,
    /// Keyed by job or array id.
    pub details: HashMap<Text, Arc<Details>>,
    /// The ids of the jobs that had not ended at the last poll.
    pub live_ids: HashSet<Text>,
    pub sampled_resources: SampledResources,
    pub context: SourceContext,
}

/// The state that is carried between polls.
struct PollState {
    accounting: AccountingReader,
    calls: MailCalls,
    /// The runs that had ended or been requeued at the last poll.
    finished_runs: HashSet<(Text, Option<u32>, bool)>,
    sampler: UsageSampler,
    scheduler: SchedulerCache,
}

impl Poller {
    pub async fn run_poll_loop(mut self) {
        let mut state = PollState {
            accounting: AccountingReader::default(),
            calls: MailCalls::new(self.spool_directory.clone(), self.cluster.get_target_cluster().cloned()),
            finished_runs: HashSet::default(),
            sampler: UsageSampler::new(self.sampled_resources.clone(), self.context.once),
            scheduler: SchedulerCache::new(MIN_SCHEDULER_INTERVAL.min(self.interval / 2)),
        };
        let mut failure_count = 0;
        loop {
            let started_at = Instant::now();
            let result = self.poll_cluster(&mut state).await;
            failure_count = if result.is_ok() { 0 } else { failure_count + 1 };
            // Accounting has its own backoff.
            let cost = if matches!(result, Ok(Some(_))) { Duration::ZERO } else { started_at.elapsed() };
            let poll_result = result.and_then(|error| error.map_or(Ok(()), Err)).map_err(SourceError::Slurm);
            let sent = self
                .send_batch(Batch { poll_result: Some(poll_result), ..self.context.create_batch(Vec::new(), false) })
                .await;
            if sent.is_err() || self.context.once {
                return;
            }
            // A slow or failing controller is polled less often.
            let backoff = (self.interval * 2u32.pow(failure_count.min(4)) / 2).max(cost * 5).min(MAX_BACKOFF);
            let next = started_at + self.interval.max(backoff);
            sleep_until(
                next.min(started_at + if failure_count > 0 { backoff } else { MIN_POLL_INTERVAL.max(cost * 2) }),
            )
            .await;
            let _ = timeout_at(next, state.calls.wait_for_call()).await;
        }
    }

    /// Fails if the controller did. Otherwise it returns the error that left the poll incomplete, if any.
    async fn poll_cluster(&mut self, state: &mut PollState) -> Result<Option<SlurmError>, SlurmError> {
        // Read before the listing, so that a job missing from that is one that Slurm has purged.
        let called = state.calls.read_spool(&self.context.zone);
        let at = self.context.clock.now();
        state.scheduler.start_poll();
        let (queue, coverage) = self.list_queue(&called, &mut state.scheduler, at).await?;
        let QueueListing { mut held, packed, mut ids, ended_ids, parent_ids, mut requests, mut graph, .. } = queue;
        let samples = state.sampler.query_samples(&*self.cluster, queue.sample_candidates).await;

        let finished = find_newly_finished(&held, &mut state.finished_runs);
        let ended = finished.iter().filter(|job| job.state.get_phase() == Phase::Ended && job.array_job_id.is_none());
        let refreshed = ended.filter(|job| !self.is_baseline(job));
        requests.extend(refreshed.map(|job| DetailsRequest::new(job, Priority::Refresh, at)));
        let previous_ids = std::mem::take(&mut self.live_ids).into_iter();
        let vanished = previous_ids.filter(|id| !ids.contains(id)).collect();
        let expected = ExpectedRows { finished, vanished };
        let (details, mut accounting) = tokio::join!(
            async { self.cluster.query_details(&sort_by_priority(requests)).await },
            state.accounting.read_rows(&*self.cluster, self.get_cursor(at), &expected, at)
        );
        self.details.extend(details.found);

        // A job that ended after the listing is reported by the next poll, with the controller's fields.
        accounting.rows.retain(|row| row.times.end < Some(at) || ids.contains(&row.id));
        fetch_exact_exit_codes(&*self.cluster, &mut accounting.rows, &ids).await;
        let row_ids: HashSet<_> = accounting.rows.iter().map(|row| row.id.clone()).collect();
        state.sampler.apply_samples(&samples, &mut held, at);
        let mut live_jobs = PackedJobs::default();
        for mut chunk in packed.into_chunks() {
            state.sampler.apply_samples(&samples, &mut chunk, at);
            held.extend(chunk.extract_if(.., |job| row_ids.contains(&job.id)));
            for job in &mut chunk {
                self.add_details(job);
            }
            state.scheduler.add_limit_facts(&*self.cluster, &mut chunk, at).await;
            for job in &chunk {
                live_jobs.push(job);
                if queue.needs_dependency_facts {
                    graph.insert_job(job);
                }
            }
        }
        let mut jobs = merge_accounting(held, accounting.rows, &ids, at - COMPLETING_TIMEOUT);
        for job in &mut jobs {
            self.add_details(job);
        }
        self.details.retain(|id, _| ids.contains(id) || parent_ids.contains(id));
        ids.retain(|id| !ended_ids.contains(id));
        self.live_ids = ids;
        state.calls.apply_to(&mut jobs);
        resolve_canceller_names(&mut jobs).await;
        state.scheduler.add_limit_facts(&*self.cluster, &mut jobs, at).await;
        let dependency_facts = match queue.needs_dependency_facts {
            true => state.scheduler.resolve_dependencies(&*self.cluster, &mut graph, &jobs).await,
            false => None,
        };

        // Reported now, such a job would go to the default address, and later to its `--mail-user` too.
        let is_deferred = |job: &mut Job| {
            let event_at = if job.state.get_phase() == Phase::Ended { job.times.end } else { job.times.start };
            job.mail.is_none() && details.deferred.contains(job.get_parent_id()) && event_at > Some(at - MAX_DEFERRAL)
        };
        // A MailProg call must result in a message, also in the first poll.
        let is_reported =
            |job: &Job| !is_watcher_job(job) && (!self.is_baseline(job) || called.contains(job.get_parent_id()));
        let mut is_complete = matches!(coverage, Coverage::Complete);
        let mut reported = Vec::new();
        for mut chunk in live_jobs.into_chunks().chain([jobs]) {
            // The last chunk is left for the cursor's commit.
            if !reported.is_empty() {
                self.send_batch(self.build_batch(reported, at, false, None)).await?;
            }
            if let Some(facts) = &dependency_facts {
                facts.add_to(&mut chunk);
            }
            for job in chunk.extract_if(.., is_deferred) {
                await_row(&mut accounting.cursor, &job.id, at);
                is_complete = false;
            }
            let baseline = chunk.extract_if(.., |job| !is_reported(job)).collect();
            self.send_batch(self.build_batch(baseline, at, true, None)).await?;
            reported = chunk;
        }
        let lost_before = accounting.lost_before.map(|time| if is_complete { time } else { at - OUTAGE_TIMEOUT });
        let (committed, is_committed) = oneshot::channel();
        let batch = self.build_batch(reported, at, false, lost_before);
        self.send_batch(Batch { cursor: Some(accounting.cursor.clone()), committed: Some(committed), ..batch }).await?;
        is_committed.await.map_err(|_| SlurmError::Shutdown)?;
        self.context.cursor = Some(accounting.cursor);
        state.calls.remove_processed();
        Ok(match coverage {
            Coverage::Complete => accounting.error,
            Coverage::Partial(error) => Some(error),
        })
    }

    /// A new source continues from where earlier sources of its cluster stopped.
    fn get_cursor(&self, now: Timestamp) -> Cursor {
        let inherited =
            self.previous_sources.iter().map(|(_, cursor)| cursor).max_by_key(|cursor| cursor.accounted_until);
        match (&self.context.cursor, inherited) {
            (Some(cursor), _) => cursor.clone(),
            (None, Some(cursor)) => Cursor { first_poll_at: Some(now), ..cursor.clone() },
            (None, None) => Cursor { accounted_until: now, ..Cursor::default() },
        }
    }

    /// The first poll records the state of existing jobs without reporting them.
    pub(super) fn is_baseline(&self, job: &Job) -> bool {
        self.context.is_first_read() && !self.previous_sources.iter().any(|(scope, _)| scope.contains_job(job))
    }

    pub(super) fn add_details(&self, job: &mut Job) {
        if let Some(details) = self.details.get(job.get_parent_id()) {
            details.add_to(job);
        }
    }

    pub(super) fn build_batch(
        &self,
        jobs: Vec<Job>,
        at: Timestamp,
        is_baseline: bool,
        lost_before: Option<Timestamp>,
    ) -> Batch {
        let build_item = |job: Job| {
            // An ending keeps its own time, however late it is read.
            let has_ended = job.state.get_phase() == Phase::Ended || job.outcome.superseded.is_some();
            let ended = if has_ended { job.times.end } else { None };
            Item::from(Snapshot { at: ended.unwrap_or(at).min(at), is_dated: true, job })
        };
        let items = jobs.into_iter().filter(|job| self.scope.contains_job(job)).map(build_item).collect();
        let mut batch = self.context.create_batch(items, is_baseline);
        batch.snapshots.listing = Some(JobListing { source: self.context.name.clone(), at, lost_before });
        batch
    }

    pub(super) async fn send_batch(&self, batch: Batch) -> Result<(), SlurmError> {
        self.context.batches.send(batch).await.map_err(|_| SlurmError::Shutdown)
    }
}

/// The jobs that have ended or been requeued since `known` was last updated.
fn find_newly_finished<'a>(jobs: &'a [Job], known: &mut HashSet<(Text, Option<u32>, bool)>) -> Vec<&'a Job> {
    let get_run_id = |job: &Job| (job.id.clone(), job.restarts, job.state.get_phase() == Phase::Ended);
    let is_requeued = |job: &Job| job.restarts > Some(0) && job.state.get_phase() != Phase::Indeterminate;
    let finished = jobs.iter().filter(|job| job.state.get_phase() == Phase::Ended || is_requeued(job));
    let before = std::mem::replace(known, finished.clone().map(get_run_id).collect());
    finished.filter(|job| !before.contains(&get_run_id(job))).collect()
}

fn sort_by_priority(mut requests: Vec<DetailsRequest>) -> Vec<DetailsRequest> {
    let mut seen = HashSet::default();
    requests.sort_by_key(|request| request.priority);
    requests.retain(|request| seen.insert(request.id.clone()));
    requests
}

/// A watcher's own job is not reported, nor is any watcher's under scrontab.
fn is_watcher_job(job: &Job) -> bool {
    is_own_job(job) || (job.submission.cron == Some(true) && runs_jobherald(job))
}

/// scrontab names a job after its command.
pub(super) fn runs_jobherald(job: &Job) -> bool {
    is_own_job(job) || job.name.as_ref().is_some_and(|name| name.contains("jobherald"))
}

fn is_own_job(job: &Job) -> bool {
    static OWN: LazyLock<Option<String>> = LazyLock::new(|| std::env::var("SLURM_JOB_ID").ok());
    OWN.as_deref() == Some(&job.id) && job.user == Some(host::get_user_name())
}
