//! Corrects what a forged capture claimed. A job's comment can imitate a capture of any other job.

use super::{CLOCK_TOLERANCE, Run, RunStage};
use crate::model::{Job, Phase, Seconds, Snapshot, State, Timestamp, Trust};
use serde::{Deserialize, Serialize};

const MAX_RETRACTED_ENDINGS: usize = 16;

/// What distinguishes two claims about how one run ended. Exit codes do not: sources print them differently.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct TerminalState {
    pub state: State,
    end: Option<Timestamp>,
    utc_offset: i32,
}

impl TerminalState {
    fn from_job(job: &Job) -> Self {
        Self { state: job.state.clone(), end: job.times.end, utc_offset: job.times.utc_offset }
    }

    fn matches(&self, job: &Job) -> bool {
        let offset_change = Seconds((job.times.utc_offset - self.utc_offset).into());
        let is_same_time = |(old, new): (Timestamp, Timestamp)| {
            (new - old).abs() <= CLOCK_TOLERANCE || (new - old + offset_change).abs() <= CLOCK_TOLERANCE
        };
        self.state == job.state && self.end.zip(job.times.end).is_none_or(is_same_time)
    }
}

impl Run {
    /// Whether `snapshot` was certainly taken after the latest one.
    fn is_followed_by(&self, snapshot: &Snapshot, now: Timestamp) -> bool {
        let is_in_future = |time: Timestamp| time > now + CLOCK_TOLERANCE;
        let seen = if is_in_future(self.last_snapshot_at) && !is_in_future(snapshot.at) {
            self.plausible_seen
        } else {
            self.last_snapshot_at
        };
        snapshot.is_dated && snapshot.at > seen + CLOCK_TOLERANCE
    }

    /// Whether `snapshot` proves that the known run, which seems newer, came from a forged capture.
    pub(super) fn is_disproved_by(&self, snapshot: &Snapshot, now: Timestamp) -> bool {
        let is_later = self.is_followed_by(snapshot, now)
            || (snapshot.job.trust == Trust::Slurm && snapshot.at > self.last_snapshot_at);
        !self.is_confirmed() && snapshot.job.outcome.superseded.is_none() && is_later
    }

    pub(super) fn is_confirmed(&self) -> bool {
        self.is_ending_confirmed || self.job.trust == Trust::Slurm
    }

    pub(super) fn is_retracted(&self, job: &Job) -> bool {
        job.trust != Trust::Slurm && self.retracted_endings.iter().any(|ending| ending.matches(job))
    }

    /// Whether `snapshot` contradicts this run's ending.
    pub(super) fn is_ending_contradicted_by(&self, snapshot: &Snapshot, now: Timestamp) -> bool {
        let job = &snapshot.job;
        let is_closed_remainder = self.job.state.get_phase() != Phase::Ended;
        if self.stage != RunStage::Ended || self.is_confirmed() || is_closed_remainder {
            return false;
        }
        match job.state.get_phase() {
            // A run has one ending, so another contradicts it whatever the dates are.
            Phase::Ended => !TerminalState::from_job(&self.job).matches(job) && !self.is_retracted(job),
            _ if job.outcome.superseded == Some(true) => job.trust == Trust::Slurm,
            Phase::Indeterminate => false,
            _ => self.is_followed_by(snapshot, now),
        }
    }

    pub(super) fn retract_ending(&mut self) {
        if self.retracted_endings.len() == MAX_RETRACTED_ENDINGS {
            self.retracted_endings.remove(0);
        }
        self.retracted_endings.push(TerminalState::from_job(&self.job));
        self.stage = if self.has_started { RunStage::Running } else { RunStage::Unseen };
        self.last_transition = None;
        self.job.state = State::Running;
        self.job.outcome.exit = None;
        self.job.outcome.derived_exit = None;
        self.job.outcome.cancelled_by = None;
        self.job.outcome.failed_node = None;
    }
}
