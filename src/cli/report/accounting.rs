//! Answers `list` and `report` from `sacct` and `squeue`, when no watcher runs.

use crate::config::{SlurmSettings, SourceSettings};
use crate::context::AppContext;
use crate::diagnose::{self, FailureHistory};
use crate::model::{Event, EventKind, Job, Phase, Seconds, Snapshot, Timestamp, Visibility};
use crate::parse::{Item, iter_snapshots};
use crate::report::{JobError, JobRecord, Report, ReportBuilder};
use crate::service::{JobList, JobSelection, ListQuery, ListedJob};
use crate::slurm::{self, Cluster, Commands, ReportedError};
use crate::store::RecordDetails;
use crate::util::time::{DAY, MINUTE};
use crate::util::values::List;
use crate::{host, pipeline, track};
use anyhow::{Context, bail};
use foldhash::HashSet;
use std::ops::ControlFlow;

/// The latest failures are diagnosed with their logs, and the others from their records alone.
const MAX_LOG_READS: usize = 1000;
/// A window with fewer rows is followed by one that is twice as wide, up to `MAX_WINDOW`.
const MIN_WINDOW_ROWS: usize = 5000;
const MAX_WINDOW: Seconds = Seconds::days(32);

/// The users whose jobs are selected if neither the arguments nor the configuration name any.
#[derive(Clone, Copy, PartialEq)]
enum DefaultScope {
    Caller,
    AllUsers,
}

fn list_sources(selection: &JobSelection, default_scope: DefaultScope, context: &AppContext) -> Vec<SlurmSettings> {
    let get_slurm_settings = |source| if let SourceSettings::Slurm(settings) = source { Some(settings) } else { None };
    let mut sources: Vec<_> =
        context.config.list_effective_sources().into_iter().filter_map(get_slurm_settings).collect();
    if sources.is_empty() {
        sources.push(SlurmSettings { cluster: context.config.settings.cluster.clone(), ..SlurmSettings::default() });
    }
    let to_list = |name: &String| List(vec![name.clone()]);
    for source in &mut sources {
        if selection.user.is_some() || selection.account.is_some() {
            source.users = selection.user.as_ref().map(to_list);
            source.accounts = selection.account.as_ref().map(to_list);
        } else if source.users.is_none() && default_scope == DefaultScope::AllUsers {
            source.users = Some(List(vec!["all".into()]));
        }
    }
    sources
}

/// A run's key, submit time and end time.
type RunIdentity = (track::RunKey, Option<Timestamp>, Option<Timestamp>);

/// Diagnoses ended runs, one time window after another, so that memory does not grow with the period.
struct AccountingScan<'a> {
    context: &'a AppContext,
    since: Timestamp,
    log_reads_left: usize,
    /// Knows which GPUs report their usage.
    history: FailureHistory,
    /// The source may overlap an earlier one.
    seen_runs: Option<HashSet<RunIdentity>>,
}

impl<'a> AccountingScan<'a> {
    fn new(since: Timestamp, source_count: usize, context: &'a AppContext) -> Self {
        Self {
            context,
            since,
            log_reads_left: MAX_LOG_READS,
            history: FailureHistory::default(),
            seen_runs: (source_count > 1).then(HashSet::default),
        }
    }

    /// Calls `visit` with each window's events, the latest window first.
    async fn visit_windows(
        &mut self,
        source: &SlurmSettings,
        mut visit: impl FnMut(Vec<Event>) -> ControlFlow<()>,
    ) -> anyhow::Result<()> {
        let commands = Commands::new(source.clone(), self.context.config.zone.clone());
        let since = self.since.max(Timestamp::EPOCH + DAY);
        let mut end = self.context.clock.now() + Seconds(1);
        let mut width = DAY;
        let mut max_width = MAX_WINDOW;
        while end > since {
            let start = (end - width).max(since);
            let mut rows = match commands.query_ended(start - Seconds(1), end).await {
                Ok(Some(rows)) => rows,
                Ok(None) => {
                    bail!("no watcher runs, and `sacct` is missing or has no accounting: start `jobherald watch`")
                }
                Err(error) if error.is_kind(ReportedError::TimeRangeTooWide) && width > MINUTE => {
                    width = (end - start) / 2;
                    max_width = width;
                    continue;
                }
                Err(error) => return Err(error).context("cannot query Slurm's accounting"),
            };
            rows.retain(|row| row.times.end.is_some_and(|time| (start..end).contains(&time)));
            if rows.len() < MIN_WINDOW_ROWS {
                width = (width * 2).min(max_width);
            }
            if visit(self.diagnose_rows(rows, source).await).is_break() {
                break;
            }
            end = start;
        }
        Ok(())
    }

    async fn diagnose_rows(&mut self, rows: Vec<Job>, source: &SlurmSettings) -> Vec<Event> {
        let mut jobs = join_components(rows, source);
        if let Some(seen_runs) = &mut self.seen_runs {
            jobs.retain(|job| seen_runs.insert((track::get_run_key(job), job.times.submit, job.times.end)));
        }
        // Twice, because a later row may show that an earlier row's zero was measured.
        let now = self.context.clock.now();
        for _ in 0..2 {
            for job in &mut jobs {
                self.history.observe_gpu_usage(job, now);
            }
        }
        let mut events: Vec<_> = jobs.into_iter().map(create_terminal_event).collect();
        events.sort_by_key(|event| std::cmp::Reverse(event.at));
        let mut with_logs = Vec::new();
        for event in &mut events {
            let is_readable = host::get_uid() == 0 || event.job.user.as_ref() == Some(&self.context.config.user);
            if event.kind == EventKind::Failed && is_readable && self.log_reads_left > 0 {
                self.log_reads_left -= 1;
                with_logs.push((event, None));
            } else {
                diagnose::diagnose_event(event, None, None);
            }
        }
        pipeline::diagnose_with_logs(&mut with_logs, self.context).await;
        events
    }
}

/// Names the cluster in each job, and moves the components of a heterogeneous job into its leader.
fn join_components(jobs: Vec<Job>, source: &SlurmSettings) -> Vec<Job> {
    let is_leader = |job: &&Job| job.het_job_id.is_some() && !job.is_component();
    let leaders: HashSet<_> = jobs.iter().filter(is_leader).map(|job| job.get_parent_id().clone()).collect();
    let to_item = |job| {
        let job = Job { cluster: source.cluster.clone(), ..job };
        Item::from(Snapshot { at: Timestamp::EPOCH, is_dated: false, job })
    };
    let mut items: Vec<_> = jobs.into_iter().map(to_item).collect();
    track::join_components(&mut items);
    let jobs = iter_snapshots(&mut items).map(|snapshot| std::mem::take(&mut snapshot.job));
    jobs.filter(|job| !(job.is_component() && leaders.contains(job.get_parent_id()))).collect()
}

fn create_terminal_event(mut job: Job) -> Event {
    let mut kind = EventKind::from_terminal_state(&job.state);
    if job.outcome.superseded.is_some() {
        job.outcome.requeued_as = Some(job.state.clone());
        kind = EventKind::Requeued;
    }
    Event::new(kind, job.times.end.unwrap_or_default(), job)
}

/// Logs are read with the caller's own rights, so their text is the caller's to see.
fn create_record(event: &Event) -> Option<(JobRecord, Option<JobError>)> {
    let error = event.diagnosis.as_ref().and_then(|_| JobError::from_event(event, Visibility::Private));
    Some((JobRecord::from_event(event)?, error))
}

pub async fn build_report(selection: &JobSelection, context: &AppContext) -> anyhow::Result<Report> {
    let now = context.clock.now();
    let sources = list_sources(selection, DefaultScope::AllUsers, context);
    let mut scan = AccountingScan::new(selection.since, sources.len(), context);
    let mut builder = ReportBuilder::default();
    for source in &sources {
        let add_events = |events: Vec<Event>| {
            for (record, error) in events.iter().filter_map(create_record) {
                builder.add_record(record, error);
            }
            ControlFlow::Continue(())
        };
        scan.visit_windows(source, add_events).await?;
    }
    Ok(builder.build_report(selection.since, now))
}

pub async fn list_jobs(query: &ListQuery, context: &AppContext) -> anyhow::Result<JobList> {
    let default_scope = if host::get_uid() == 0 { DefaultScope::AllUsers } else { DefaultScope::Caller };
    let sources = list_sources(&query.selection, default_scope, context);
    let mut scan = AccountingScan::new(query.selection.since, sources.len(), context);
    let mut ended = Vec::new();
    let mut live = Vec::new();
    for source in &sources {
        let max_length = ended.len() + query.limit;
        let add_events = |events: Vec<Event>| {
            let selected = events.iter().filter(|event| event.is_failure() || !query.is_failed_only);
            ended.extend(selected.filter_map(create_listed_job));
            if ended.len() > max_length { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        scan.visit_windows(source, add_events).await?;
        if !query.is_failed_only {
            let commands = Commands::new(source.clone(), context.config.zone.clone());
            let (mut jobs, _) = slurm::collect_queue(async |jobs| commands.list_queue(jobs).await).await?;
            jobs.retain(|job| job.state.get_phase() != Phase::Ended);
            let now = context.clock.now();
            live.extend(join_components(jobs, source).into_iter().map(|job| ListedJob::from_live_job(job, now)));
        }
    }
    Ok(JobList::new(ended, live, query.limit))
}

fn create_listed_job(event: &Event) -> Option<ListedJob> {
    let (record, error) = create_record(event)?;
    let job = &event.job;
    let details = RecordDetails {
        name: job.get_display_name().map(Into::into),
        state: job.state.as_str().into(),
        run_time: job.times.run_time,
    };
    Some(ListedJob::from_record(record, error, details))
}
