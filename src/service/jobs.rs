//! The queries behind `list` and `report`.

use super::Principal;
use super::principal::JobOwnership;
use crate::diagnose;
use crate::model::{Cause, Event, EventKind, Job, Phase, Seconds, State, Text, Timestamp};
use crate::report::{JobError, JobOwner, JobRecord, Report, ReportBuilder, RunOutcome};
use crate::store::{DailyKey, RecordDetails, RecordFilter, Result, Store};
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;

/// Bounds the watcher's memory for one response.
pub const MAX_LISTED_JOBS: usize = 100_000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobSelection {
    pub since: Timestamp,
    pub user: Option<String>,
    pub account: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListQuery {
    pub selection: JobSelection,
    pub is_failed_only: bool,
    pub limit: usize,
}

/// The field names are the keys of `list --json`.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListedJob {
    pub id: Text,
    pub cluster: Option<Text>,
    pub name: Option<Text>,
    pub user: Option<Text>,
    pub account: Option<Text>,
    pub partition: Option<Text>,
    pub nodes: Option<Text>,
    pub state: Text,
    pub ended_at: Option<Timestamp>,
    pub run_time_s: Option<Seconds>,
    pub cause: Option<Cause>,
    pub summary: Option<Text>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct JobList {
    /// Ended jobs in the order of their ends, then live ones.
    pub jobs: Vec<ListedJob>,
    pub is_truncated: bool,
}

impl JobSelection {
    fn to_filter<'a>(&'a self, principal: &'a Principal) -> RecordFilter<'a> {
        let user = self.user.as_deref().or(principal.get_sole_job_owner());
        RecordFilter { since: self.since, user, account: self.account.as_deref() }
    }
}

impl ListedJob {
    pub fn from_record(record: JobRecord, error: Option<JobError>, details: RecordDetails) -> Self {
        let state = match record.outcome {
            RunOutcome::Requeued => "REQUEUED".into(),
            RunOutcome::Lost => "LOST".into(),
            _ => details.state,
        };
        Self {
            id: record.label,
            cluster: record.owner.cluster,
            name: details.name,
            user: record.owner.user,
            account: record.owner.account,
            partition: record.partition,
            nodes: record.nodes,
            state,
            ended_at: Some(record.ended_at),
            run_time_s: details.run_time,
            cause: record.cause,
            summary: error.map(|error| error.headline),
        }
    }

    /// The diagnosis of a pending job comes from its record alone, so it is public.
    pub fn from_live_job(job: Job, now: Timestamp) -> Self {
        let mut event = Event::new(EventKind::Pending, now, job);
        if event.job.state.get_phase() == Phase::Pending {
            diagnose::diagnose_event(&mut event, None, None);
        }
        let job = event.job;
        // A running job is not stored again when only its run time changes.
        let run_time = match (&job.state, job.times.start) {
            (State::Running, Some(start)) => Some((now - start).max(Seconds::ZERO)),
            _ => job.times.run_time.filter(|_| job.has_run()),
        };
        Self {
            id: job.get_label(),
            name: job.get_display_name().map(Into::into),
            state: job.state.as_str().into(),
            cluster: job.cluster,
            user: job.user,
            account: job.submission.account,
            partition: job.submission.partition,
            nodes: job.allocation.nodes,
            ended_at: None,
            run_time_s: run_time,
            cause: event.diagnosis.as_ref().map(|diagnosis| diagnosis.cause),
            summary: event.diagnosis.map(|diagnosis| diagnosis.summary.headline().into()),
        }
    }
}

impl JobList {
    /// Keeps the latest `limit` of the ended jobs, and as many of the live ones.
    pub fn new(mut ended: Vec<ListedJob>, mut live: Vec<ListedJob>, limit: usize) -> Self {
        let is_truncated = ended.len().max(live.len()) > limit;
        for jobs in [&mut ended, &mut live] {
            jobs.sort_by_cached_key(|job| {
                let numbers: Vec<Option<u64>> = job.id.split(['_', '+']).map(|part| part.parse().ok()).collect();
                Reverse((job.ended_at, numbers))
            });
            jobs.truncate(limit);
            jobs.reverse();
        }
        ended.append(&mut live);
        Self { jobs: ended, is_truncated }
    }
}

fn get_ownership(owner: &JobOwner, is_verified: bool) -> JobOwnership<'_> {
    let JobOwner { cluster, user, account } = owner;
    JobOwnership { user: user.as_deref(), cluster: cluster.as_deref(), account: account.as_deref(), is_verified }
}

pub fn list_jobs(store: &Store, principal: &Principal, query: &ListQuery, now: Timestamp) -> Result<JobList> {
    let filter = query.selection.to_filter(principal);
    let limit = query.limit.min(MAX_LISTED_JOBS);
    let mut ended = Vec::new();
    let mut live = Vec::new();
    let get_visibility = |record: &JobRecord| match record.outcome {
        outcome if query.is_failed_only && outcome != RunOutcome::Failed => None,
        _ => principal.get_visibility(get_ownership(&record.owner, record.is_verified)),
    };
    store.read_snapshot(|| {
        let records = store.load_latest_job_records(&filter, get_visibility, limit + 1)?;
        ended
            .extend(records.into_iter().map(|(record, error, details)| ListedJob::from_record(record, error, details)));
        if query.is_failed_only {
            return Ok(());
        }
        store.visit_live_jobs(&filter, |job| {
            if principal.get_visibility(&job).is_some() {
                live.push(ListedJob::from_live_job(job, now));
            }
        })
    })?;
    Ok(JobList::new(ended, live, limit))
}

pub fn load_report(store: &Store, principal: &Principal, selection: &JobSelection, now: Timestamp) -> Result<Report> {
    let filter = selection.to_filter(principal);
    let is_visible = |owner: &JobOwner| principal.get_visibility(get_ownership(owner, false)).is_some();
    // A node's daily totals have no owner, so they are for those who may see every job.
    let shows_nodes = is_visible(&JobOwner::default());
    let mut builder = ReportBuilder::default();
    store.read_snapshot(|| {
        store.visit_daily_totals(&filter, |key, totals| match key {
            DailyKey::Usage(key) if is_visible(&key.owner) => builder.groups.add_totals(key, &totals),
            DailyKey::Node { cluster, node } if shows_nodes => builder.groups.add_node_totals(cluster, node, &totals),
            _ => {}
        })?;
        store.visit_job_records(
            &filter,
            |record| principal.get_visibility(get_ownership(&record.owner, record.is_verified)),
            |record, error| builder.add_record(record, error),
        )
    })?;
    Ok(builder.build_report(selection.since, now))
}
