//! The state machine of one run of a job.

mod correction;
mod events;
mod remainder;
mod requeue;

use super::packed::impl_pack;
use super::tasks::PendingTasks;
use super::{Transition, merge};
use crate::model::{Cause, EventKind, Job, JobTimes, Phase, Seconds, Snapshot, State, Text, Timestamp, Trust};
use crate::util::time::{DAY, MINUTE};
use correction::TerminalState;
use requeue::Relation;
use serde::{Deserialize, Serialize};

/// The tolerated difference between two sources' times for one moment.
const CLOCK_TOLERANCE: Seconds = MINUTE;

/// A `pending` or `running` rule that has fired, and the cause for which it fired.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FiredRule {
    pub rule: u64,
    pub cause: Option<Cause>,
    /// For a `--mail-type` warning, the percentage of the time limit.
    pub mark: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum RunStage {
    /// Only unclear states have been seen.
    Unseen,
    Pending,
    Running,
    Suspended,
    Ended,
    /// Accounting has shown its requeue, and the next run has not been seen.
    Requeued,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Run {
    pub job: Job,
    /// The time of its latest snapshot.
    pub last_snapshot_at: Timestamp,
    /// When the watcher last had a snapshot of it.
    pub updated_at: Timestamp,
    pub fired_rules: Vec<FiredRule>,
    /// The source that lists it, if one does.
    pub(super) listing_source: Option<Text>,
    pub(super) has_started: bool,
    stage: RunStage,
    is_lost: bool,
    suspension_count: u32,
    /// The first run's submit time. A requeue rewrites the record's.
    first_submit_time: Timestamp,
    /// The latest transition, and the state before it.
    last_transition: Option<(EventKind, Option<State>)>,
    /// Slurm itself has shown this run's ending, so no capture can change it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_ending_confirmed: bool,
    /// Endings that a capture showed and another snapshot contradicted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    retracted_endings: Vec<TerminalState>,
    /// The requeue that began this run was reported without its cause, which accounting may still give.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    awaits_requeue_cause: bool,
    /// The latest snapshot time that was not in the future. A forged capture can set `last_snapshot_at` to a future time.
    #[serde(default)]
    plausible_seen: Timestamp,
    /// Only on an array's remainder.
    pending_tasks: Option<Box<PendingTasks>>,
}

impl_pack!(Run,
    plain: [
        last_snapshot_at, updated_at, fired_rules, listing_source, has_started, stage, is_lost, suspension_count,
        first_submit_time, last_transition, is_ending_confirmed, retracted_endings, awaits_requeue_cause, plausible_seen
    ],
    json: [pending_tasks],
    nested: [job]);

pub(super) struct SnapshotOutcome {
    /// The snapshot was no older than what was known.
    pub is_current: bool,
    pub changed: bool,
}

const STALE: SnapshotOutcome = SnapshotOutcome { is_current: false, changed: false };

impl Run {
    pub(super) fn new(Snapshot { at, job, .. }: &Snapshot, parent: Option<&Run>) -> Self {
        let inherited = parent.map_or_else(
            || Job { trust: Trust::Slurm, ..Job::default() },
            |parent| merge::copy_inherited_fields(&parent.job),
        );
        Self {
            job: Job {
                restarts: job.restarts,
                times: JobTimes { submit: job.times.submit, utc_offset: job.times.utc_offset, ..inherited.times },
                ..inherited
            },
            last_snapshot_at: *at,
            updated_at: Timestamp::EPOCH,
            fired_rules: parent.map(|parent| parent.fired_rules.clone()).unwrap_or_default(),
            listing_source: None,
            has_started: false,
            stage: if parent.is_some() { RunStage::Pending } else { RunStage::Unseen },
            is_lost: false,
            suspension_count: 0,
            first_submit_time: job.times.submit.unwrap_or_default(),
            last_transition: None,
            is_ending_confirmed: false,
            retracted_endings: Vec::new(),
            awaits_requeue_cause: false,
            plausible_seen: Timestamp::EPOCH,
            pending_tasks: None,
        }
    }

    /// Whether an event is still expected for it.
    pub fn is_live(&self) -> bool {
        self.is_active() || self.get_shrink_time().is_some()
    }

    /// Whether the controller should still list it.
    pub(super) fn is_active(&self) -> bool {
        match self.stage {
            _ if self.is_lost => false,
            RunStage::Ended => false,
            // A scrontab run ends by its requeue.
            RunStage::Requeued => self.job.submission.cron != Some(true),
            _ => true,
        }
    }

    /// The event that a rule may fire for it as it is now.
    pub fn get_live_event_kind(&self) -> Option<EventKind> {
        match self.stage {
            // A scrontab job is pending between its scheduled runs, which is not a queue wait.
            RunStage::Pending
                if self.job.submission.cron == Some(true) && self.job.times.eligible > Some(self.last_snapshot_at) =>
            {
                None
            }
            RunStage::Pending => Some(EventKind::Pending),
            RunStage::Running => Some(EventKind::Running),
            _ => None,
        }
    }

    /// Sets `updated_at` to `now`. Returns whether the day changed, so that the run must be stored again.
    pub(super) fn set_updated_at(&mut self, now: Timestamp) -> bool {
        let previous = std::mem::replace(&mut self.updated_at, now);
        (previous - Timestamp::EPOCH) / DAY != (now - Timestamp::EPOCH) / DAY
    }

    pub(super) fn suppress_repeats(&mut self) {
        self.last_transition = None;
        self.awaits_requeue_cause = false;
    }

    pub(super) fn advance_state(
        &mut self,
        key: &str,
        snapshot: Snapshot,
        now: Timestamp,
        transitions: &mut Vec<Transition>,
    ) -> SnapshotOutcome {
        let plausible_seen = if snapshot.at > now + CLOCK_TOLERANCE {
            self.plausible_seen
        } else {
            self.plausible_seen.max(snapshot.at)
        };
        let outcome = self.apply_snapshot(key, snapshot, now, transitions);
        self.plausible_seen = plausible_seen;
        outcome
    }

    fn apply_snapshot(
        &mut self,
        key: &str,
        snapshot: Snapshot,
        now: Timestamp,
        transitions: &mut Vec<Transition>,
    ) -> SnapshotOutcome {
        let is_from_slurm = snapshot.job.trust == Trust::Slurm;
        let mut is_new_run = true;
        match self.classify_snapshot(&snapshot) {
            Relation::SameRun => is_new_run = false,
            Relation::Older if !self.is_disproved_by(&snapshot, now) => {
                let repeat_last_transition = self.explain_requeue(key, &snapshot);
                let changed = repeat_last_transition.is_some();
                transitions.extend(repeat_last_transition);
                return SnapshotOutcome { is_current: false, changed };
            }
            Relation::Older | Relation::ReusedId => *self = Self::new(&snapshot, None),
            // A job is COMPLETING on its way back to the queue, and its record is not yet the next run's.
            Relation::NextRun if snapshot.job.state.get_phase() == Phase::Indeterminate => {
                self.last_snapshot_at = self.last_snapshot_at.max(snapshot.at);
                return STALE;
            }
            Relation::NextRun => self.start_next_run(key, &snapshot, transitions),
        }

        let phase = snapshot.job.state.get_phase();
        let is_ending = phase == Phase::Ended || snapshot.job.outcome.superseded == Some(true);
        if self.is_ending_contradicted_by(&snapshot, now) {
            self.retract_ending();
            self.last_snapshot_at = snapshot.at;
        }
        let confirms_ending = is_ending && is_from_slurm && !self.is_confirmed();
        self.is_ending_confirmed |= is_ending && is_from_slurm;
        if self.is_retracted(&snapshot.job) && (snapshot.at <= self.last_snapshot_at || self.stage == RunStage::Ended) {
            return STALE;
        }
        if self.stage == RunStage::Requeued && !is_ending {
            // The controller still lists this run while it cleans up, so the job is not lost.
            self.last_snapshot_at = self.last_snapshot_at.max(snapshot.at);
        }
        if matches!(self.stage, RunStage::Ended | RunStage::Requeued) {
            let has_new_fields = is_ending && merge::fill_missing_fields(&mut self.job, &snapshot.job);
            if has_new_fields {
                transitions.extend(self.repeat_last_transition(key));
            }
            return SnapshotOutcome { is_current: false, changed: has_new_fields || confirms_ending };
        }
        let is_regression = phase == Phase::Pending && matches!(self.stage, RunStage::Running | RunStage::Suspended);
        if !is_ending && (is_regression || (snapshot.at < self.last_snapshot_at && !is_from_slurm)) {
            self.last_snapshot_at = self.last_snapshot_at.max(snapshot.at);
            return STALE;
        }
        let changed = self.merge_snapshot(key, snapshot, transitions);
        SnapshotOutcome { is_current: phase != Phase::Indeterminate, changed: changed | is_new_run }
    }

    /// Merges a snapshot of this run and emits its transition. Returns whether the run must be stored again.
    fn merge_snapshot(
        &mut self,
        key: &str,
        Snapshot { at, mut job, .. }: Snapshot,
        transitions: &mut Vec<Transition>,
    ) -> bool {
        let previous = (self.stage != RunStage::Unseen).then(|| self.job.state.clone());
        let phase = job.state.get_phase();
        if phase == Phase::Indeterminate
            && !matches!(job.state, State::Other(_))
            && let Some(previous) = &previous
        {
            job.state = previous.clone();
        }
        merge::fill_missing_fields(&mut job, &self.job);
        if self.has_started && job.submission.name_at_start.is_none() && job.name != self.job.name {
            job.submission.name_at_start.clone_from(&self.job.name);
        }
        self.update_pending_tasks(&job, at);
        let changed = merge::has_stored_change(&self.job, &job) | std::mem::take(&mut self.is_lost);
        let has_mail_changed = job.mail != self.job.mail;
        self.job = job;
        self.last_snapshot_at = at;

        let (stage, kind) = match (phase, self.stage) {
            _ if self.job.outcome.superseded.take() == Some(true) => (RunStage::Requeued, Some(self.mark_superseded())),
            (Phase::Ended, _) => (RunStage::Ended, Some(EventKind::from_terminal_state(&self.job.state))),
            (Phase::Pending, _) => (RunStage::Pending, None),
            (Phase::Running, RunStage::Unseen | RunStage::Pending) => (RunStage::Running, Some(EventKind::Started)),
            (Phase::Running, RunStage::Suspended) => (RunStage::Running, Some(EventKind::Resumed)),
            (Phase::Suspended, RunStage::Unseen | RunStage::Pending | RunStage::Running) => {
                (RunStage::Suspended, Some(EventKind::Suspended))
            }
            (_, stage) => (stage, None),
        };
        let has_stage_changed = std::mem::replace(&mut self.stage, stage) != stage;
        self.has_started |= kind == Some(EventKind::Started);
        self.suspension_count += u32::from(kind == Some(EventKind::Suspended));
        if let Some(kind) = kind {
            transitions.push(self.create_transition(key, kind, previous.clone()));
            self.last_transition = Some((kind, previous));
        } else if has_mail_changed {
            transitions.extend(self.repeat_last_transition(key));
        }
        changed | has_stage_changed
    }

    pub(super) fn mark_lost(&mut self, key: &str, at: Timestamp) -> Transition {
        self.is_lost = true;
        // Only a snapshot taken after `at` makes the run live again.
        self.last_snapshot_at = at;
        if let Some((tasks, expression)) = self.pending_tasks.as_mut().zip(self.job.array_task_id.as_ref()) {
            tasks.remove(expression);
        }
        self.create_transition(key, EventKind::Lost, Some(self.job.state.clone()))
    }

    pub(super) fn record_fired_rules(&mut self, key: &str, kind: EventKind, fired: &[FiredRule]) -> Transition {
        self.fired_rules.extend_from_slice(fired);
        self.create_transition(key, kind, (kind == EventKind::Running).then_some(State::Running))
    }
}
