//! Counts many events by outcome and error, each job once.

use super::usage::UsageStats;
use super::{MessageKind, Tone};
use crate::model::{Cause, Event, EventKind, Job, Text, VisibleEvent, indices};
use crate::report::ErrorSignature;
use foldhash::HashMap;
use std::cmp::Reverse;
use std::hash::BuildHasher;
use std::sync::Arc;
use strum::IntoStaticStr;

/// How many examples of a group, and how many incidents, are retained.
const MAX_EXAMPLES: usize = 10;
/// How many jobs of a group are listed by id.
const MAX_MEMBERS: usize = 20;
/// How many distinct errors get a group. Further ones share one group for each outcome and cause.
const MAX_ERROR_GROUPS: usize = 500;
/// How many users, and how many job names, a group distinguishes.
const MAX_DISTINCT_VALUES: usize = 10_000;
/// How many jobs are tracked, at about 25 bytes each. Beyond that, each event counts as a separate job.
const MAX_TRACKED_JOBS: usize = 1_500_000;

/// A job's status after an event, in descending order of severity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum EventOutcome {
    Incident,
    Failed,
    ProbablyFailed,
    Lost,
    Warning,
    Waiting,
    Requeued,
    Suspended,
    Cancelled,
    Running,
    Completed,
}

impl EventOutcome {
    pub fn from_event(event: &Event) -> Self {
        match event.kind {
            EventKind::Incident => Self::Incident,
            EventKind::Failed => Self::Failed,
            EventKind::Completed if event.is_failure() => Self::ProbablyFailed,
            EventKind::Completed => Self::Completed,
            EventKind::Lost => Self::Lost,
            EventKind::Running => Self::Warning,
            EventKind::Pending => Self::Waiting,
            EventKind::Requeued => Self::Requeued,
            EventKind::Suspended => Self::Suspended,
            EventKind::Cancelled => Self::Cancelled,
            EventKind::Started | EventKind::Resumed => Self::Running,
        }
    }

    pub fn is_failure(self) -> bool {
        matches!(self, Self::Failed | Self::ProbablyFailed)
    }

    /// Whether no later event of the same run is expected. A lost job's terminal state may still be found.
    fn is_final(self) -> bool {
        self.is_failure() || matches!(self, Self::Cancelled | Self::Completed)
    }

    pub fn to_tone(self) -> Tone {
        match self {
            Self::Incident | Self::Failed | Self::ProbablyFailed => Tone::Bad,
            Self::Lost | Self::Warning | Self::Waiting | Self::Requeued | Self::Suspended => Tone::Warning,
            Self::Cancelled | Self::Running => Tone::Neutral,
            Self::Completed => Tone::Good,
        }
    }
}

/// A value that every job has in common, if there is one.
#[derive(Debug, Default)]
pub struct CommonValue(Option<Option<Text>>);

impl CommonValue {
    fn add_value(&mut self, value: Option<&str>) {
        match &self.0 {
            None => self.0 = Some(value.map(Text::from)),
            Some(common) if common.as_deref() != value => self.0 = Some(None),
            Some(_) => {}
        }
    }

    pub fn as_str(&self) -> Option<&str> {
        self.0.as_ref()?.as_deref()
    }
}

/// How many jobs have each value of one field.
#[derive(Debug, Default)]
pub struct ValueCounts(HashMap<Text, usize>);

impl ValueCounts {
    fn add_jobs(&mut self, value: Option<&str>, job_count: usize) {
        let Some(value) = value else { return };
        if let Some(count) = self.0.get_mut(value) {
            *count += job_count;
        } else if self.0.len() < MAX_DISTINCT_VALUES {
            self.0.insert(value.into(), job_count);
        }
    }

    fn remove_job(&mut self, value: Option<&str>) {
        if let Some(count) = value.and_then(|value| self.0.get_mut(value)) {
            *count = count.saturating_sub(1);
        }
    }

    pub fn sort_by_frequency(&self) -> Vec<(&str, usize)> {
        let counts = self.0.iter().map(|(value, &count)| (value.as_str(), count));
        let mut counts: Vec<_> = counts.filter(|&(_, count)| count > 0).collect();
        counts.sort_by_key(|&(value, count)| (Reverse(count), value));
        counts
    }
}

/// The jobs with one outcome and error.
#[derive(Debug)]
pub struct ErrorGroup {
    pub outcome: EventOutcome,
    pub cause: Option<Cause>,
    /// Its jobs have different errors, beyond `MAX_ERROR_GROUPS`, so no example is representative.
    pub is_mixed: bool,
    pub count: usize,
    pub users: ValueCounts,
    pub names: ValueCounts,
    /// A few of its jobs, the best example first.
    pub examples: Vec<Arc<VisibleEvent>>,
    /// The jobs with the lowest ids, in ascending order.
    pub members: Vec<Arc<VisibleEvent>>,
}

impl ErrorGroup {
    fn new(outcome: EventOutcome, cause: Option<Cause>, is_mixed: bool) -> Self {
        Self {
            outcome,
            cause,
            is_mixed,
            count: 0,
            users: ValueCounts::default(),
            names: ValueCounts::default(),
            examples: Vec::new(),
            members: Vec::new(),
        }
    }

    fn add_event(&mut self, event: &Arc<VisibleEvent>) {
        let job = &event.job;
        self.count += job.count_tasks();
        self.users.add_jobs(job.user.as_deref(), job.count_tasks());
        self.names.add_jobs(job.get_display_name(), job.count_tasks());
        let rank_example = |event: &Event| {
            let wait = if self.outcome == EventOutcome::Waiting { event.job.get_queue_wait(event.at) } else { None };
            (Reverse(wait), get_sort_key(&event.job))
        };
        insert_sorted(&mut self.examples, event, MAX_EXAMPLES, rank_example);
        insert_sorted(&mut self.members, event, MAX_MEMBERS, |event| get_sort_key(&event.job));
    }

    /// Removes `job`, whose later event is counted instead.
    fn remove_job(&mut self, job: &Job) {
        self.count = self.count.saturating_sub(1);
        self.users.remove_job(job.user.as_deref());
        self.names.remove_job(job.get_display_name());
        let is_other_job = |event: &Arc<VisibleEvent>| {
            event.job.get_parent_id() != job.get_parent_id() || event.job.array_task_id != job.array_task_id
        };
        self.examples.retain(is_other_job);
        self.members.retain(is_other_job);
    }
}

/// Orders jobs numerically by id, then by task index.
fn get_sort_key(job: &Job) -> (u64, Option<u32>) {
    let first_task = job.array_task_id.as_ref().and_then(|tasks| indices::expand_indices(tasks).next());
    (job.get_parent_id().parse().unwrap_or(u64::MAX), first_task)
}

/// Keeps the `max_length` events with the lowest keys.
fn insert_sorted<K: Ord>(
    events: &mut Vec<Arc<VisibleEvent>>,
    event: &Arc<VisibleEvent>,
    max_length: usize,
    get_key: impl Fn(&Event) -> K,
) {
    let key = get_key(event);
    let index = events.partition_point(|other| get_key(other) <= key);
    if index < max_length {
        events.insert(index, event.clone());
        events.truncate(max_length);
    }
}

#[derive(Debug, Default)]
pub struct EventStats {
    /// Ordered by the severity of the outcome, then by descending count.
    pub groups: Vec<ErrorGroup>,
    pub incidents: Vec<Arc<VisibleEvent>>,
    pub incident_count: usize,
    pub user: CommonValue,
    pub account: CommonValue,
    pub name: CommonValue,
    pub cluster: CommonValue,
    /// Of an array, for `sbatch --array=`. `None` if there were too many tasks to track.
    pub failed_indices: Option<String>,
    pub usage: UsageStats,
}

/// The group in which a job was last counted.
#[derive(Clone, Copy)]
struct GroupMembership {
    group: usize,
    run: u32,
}

impl EventStats {
    pub fn from_events(events: impl Iterator<Item = Arc<VisibleEvent>>, form: &MessageKind) -> Self {
        let mut builder = StatsBuilder::default();
        for event in events {
            builder.add_event(event);
        }
        let StatsBuilder { mut stats, memberships, has_overflowed, .. } = builder;
        if matches!(form, MessageKind::Array { .. }) && !has_overflowed {
            let failed =
                memberships.iter().filter(|(_, membership)| stats.groups[membership.group].outcome.is_failure());
            stats.failed_indices = Some(indices::compress_indices(failed.filter_map(|(&(_, task), _)| task).collect()));
        }
        stats.groups.retain(|group| group.count > 0);
        // Known causes sort before `Cause::Unknown`, regardless of count.
        stats.groups.sort_by_key(|group| {
            let first_id = group.members.first().map(|event| get_sort_key(&event.job));
            (group.outcome, group.is_mixed, group.cause == Some(Cause::Unknown), Reverse(group.count), first_id)
        });
        stats
    }

    pub fn get_worst_tone(&self) -> Tone {
        let tones = self.groups.iter().map(|group| group.outcome.to_tone());
        tones.chain(self.incidents.first().map(|_| Tone::Bad)).min().unwrap_or(Tone::Neutral)
    }
}

#[derive(Default)]
struct StatsBuilder {
    stats: EventStats,
    /// By a hash of the cluster and the submitted id, and by task.
    memberships: HashMap<(u64, Option<u32>), GroupMembership>,
    has_overflowed: bool,
    group_indices: HashMap<(EventOutcome, Option<Cause>, Option<ErrorSignature>), usize>,
}

impl StatsBuilder {
    fn add_event(&mut self, event: Arc<VisibleEvent>) {
        let job = &event.job;
        let outcome = EventOutcome::from_event(&event);
        self.stats.cluster.add_value(job.cluster.as_deref());
        if outcome == EventOutcome::Incident {
            self.stats.incident_count += 1;
            if self.stats.incidents.len() < MAX_EXAMPLES {
                self.stats.incidents.push(event);
            }
            return;
        }
        self.stats.user.add_value(job.user.as_deref());
        self.stats.account.add_value(job.submission.account.as_deref());
        self.stats.name.add_value(job.get_display_name());
        let group = self.find_or_add_group(&event);
        let previous_outcome = self.move_to_group(job, group);
        self.stats.groups[group].add_event(&event);
        if !previous_outcome.is_some_and(EventOutcome::is_final) {
            let was_waiting = matches!(previous_outcome, None | Some(EventOutcome::Waiting | EventOutcome::Requeued));
            self.stats.usage.add_event(&event, was_waiting);
        }
    }

    /// Returns the index in `stats.groups` of the group for `event`.
    fn find_or_add_group(&mut self, event: &Event) -> usize {
        let outcome = EventOutcome::from_event(event);
        let cause = event.get_cause();
        let mut key = (outcome, cause, ErrorSignature::from_event(event));
        let groups = &mut self.stats.groups;
        let is_mixed = key.2.is_some() && groups.len() >= MAX_ERROR_GROUPS && !self.group_indices.contains_key(&key);
        if is_mixed {
            key.2 = None;
        }
        *self.group_indices.entry(key).or_insert_with(|| {
            groups.push(ErrorGroup::new(outcome, cause, is_mixed));
            groups.len() - 1
        })
    }

    /// Moves `job` from its previous group to `group`, and returns the previous group's outcome.
    /// A run that ended stays counted when its job runs again, so that no failure is hidden.
    fn move_to_group(&mut self, job: &Job, group: usize) -> Option<EventOutcome> {
        let hasher = self.memberships.hasher();
        let parent_hash = hasher.hash_one((&job.cluster, job.get_parent_id()));
        let run = hasher.hash_one((job.restarts.unwrap_or(0), job.times.submit)) as u32;
        let has_capacity = self.memberships.len() + job.count_tasks() <= MAX_TRACKED_JOBS;
        self.has_overflowed |= !has_capacity;
        if !has_capacity && job.is_task_range() {
            return None;
        }
        let tasks = job.array_task_id.iter().flat_map(|tasks| indices::expand_indices(tasks)).map(Some);
        let mut previous_outcome = None;
        for task in tasks.chain(job.array_task_id.is_none().then_some(None)) {
            let earlier = match has_capacity {
                true => self.memberships.insert((parent_hash, task), GroupMembership { group, run }),
                false => self.memberships.remove(&(parent_hash, task)),
            };
            let Some(earlier) = earlier else { continue };
            let counted = &mut self.stats.groups[earlier.group];
            if earlier.run == run || !counted.outcome.is_final() {
                counted.remove_job(job);
                previous_outcome = Some(counted.outcome);
            }
        }
        previous_outcome
    }
}
