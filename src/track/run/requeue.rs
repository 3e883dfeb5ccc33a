//! Distinguishes the runs of one job, and moves from one to the next.

use super::{CLOCK_TOLERANCE, Run, RunStage};
use crate::model::{EventKind, Exit, Job, JobOutcome, Phase, Seconds, Snapshot, State};
use crate::track::{Transition, merge};
use crate::util::time::HOUR;
use std::cmp::Ordering;

/// How a snapshot's run relates to the known one.
pub(super) enum Relation {
    Older,
    SameRun,
    NextRun,
    /// Another job with the same id.
    ReusedId,
}

impl Run {
    pub(super) fn classify_snapshot(&self, Snapshot { at, job, .. }: &Snapshot) -> Relation {
        let known = &self.job;
        let submit = match known.times.submit.zip(job.times.submit) {
            // A capture's zone is a fixed offset, so its times shift when the clocks change.
            Some((old, new))
                if old + Seconds(known.times.utc_offset.into()) == new + Seconds(job.times.utc_offset.into()) =>
            {
                Ordering::Equal
            }
            Some((old, new)) => new.cmp(&old),
            None => Ordering::Equal,
        };
        let restarts = job.restarts.zip(known.restarts).map(|(new, old)| new.cmp(&old));
        let is_superseded = job.outcome.superseded == Some(true);
        // Local time repeats an hour when daylight saving time ends, so close submit times may be in either order.
        let is_order_ambiguous =
            known.times.submit.zip(job.times.submit).is_some_and(|(old, new)| (new - old).abs() <= HOUR);
        match (restarts, submit) {
            (Some(Ordering::Greater), _) if is_order_ambiguous => Relation::NextRun,
            (Some(Ordering::Less), _) if is_order_ambiguous && *at <= self.last_snapshot_at => Relation::Older,
            (_, Ordering::Less) | (Some(Ordering::Less), Ordering::Equal) => Relation::Older,
            (Some(Ordering::Greater), _) => Relation::NextRun,
            (Some(_), Ordering::Greater) => Relation::ReusedId,
            // Without a count of restarts, as in older accounting, the stage and the times decide.
            (None, Ordering::Greater) if self.stage == RunStage::Ended && known.times.end == job.times.end => {
                Relation::SameRun
            }
            (None, Ordering::Greater) if self.stage == RunStage::Ended && known.submission.cron != Some(true) => {
                Relation::ReusedId
            }
            (None, Ordering::Greater) => Relation::NextRun,
            (None, Ordering::Equal) if self.stage == RunStage::Requeued && !is_superseded => Relation::NextRun,
            (None, Ordering::Equal)
                if is_superseded && known.restarts > Some(0) && job.times.end <= known.times.submit =>
            {
                Relation::Older
            }
            (_, Ordering::Equal) => Relation::SameRun,
        }
    }

    /// Accounting shows that this run was requeued. For a scrontab job that is how every run ends.
    pub(super) fn mark_superseded(&mut self) -> EventKind {
        if self.job.submission.cron == Some(true) {
            end_cron_run(&mut self.job);
            return EventKind::from_terminal_state(&self.job.state);
        }
        self.job.outcome.requeued_as = Some(std::mem::replace(&mut self.job.state, State::Pending));
        EventKind::Requeued
    }

    /// Emits this run's ending, unless accounting has shown it, and resets `self` to the run in `next`.
    pub(super) fn start_next_run(&mut self, key: &str, next: &Snapshot, transitions: &mut Vec<Transition>) {
        let previous = (self.stage != RunStage::Unseen).then(|| self.job.state.clone());
        let is_cron = self.job.submission.cron.or(next.job.submission.cron) == Some(true);
        let is_pending = next.job.state.get_phase() == Phase::Pending;
        self.last_snapshot_at = next.at;
        let is_unreported = !matches!(self.stage, RunStage::Ended | RunStage::Requeued);
        let has_node_failed =
            next.job.outcome.failed_node.is_some() && next.job.outcome.failed_node != self.job.outcome.failed_node;
        if self.stage != RunStage::Requeued && !is_cron {
            let mut requeued = self.create_transition(key, EventKind::Requeued, previous);
            let job = &mut requeued.event.job;
            merge::fill_missing_fields(job, &next.job);
            job.state = State::Pending;
            job.reason = if is_pending { next.job.reason.clone() } else { None };
            job.times.start = None;
            job.times.end = None;
            if is_unreported && has_node_failed {
                job.outcome.requeued_as = Some(State::NodeFail);
                job.outcome.failed_node.clone_from(&next.job.outcome.failed_node);
            }
            transitions.push(requeued);
        } else if is_cron && is_pending && is_unreported {
            // The waiting record holds the finished run's exit code, and was submitted as that run ended.
            let job = &mut self.job;
            job.outcome.exit = next.job.outcome.exit;
            job.outcome.derived_exit = next.job.outcome.derived_exit;
            job.reason.clone_from(&next.job.reason);
            job.times.end = next.job.times.submit;
            job.submission.cron = Some(true);
            job.times.run_time =
                job.times.end.zip(job.times.start).map(|(end, start)| (end - start).max(Seconds::ZERO));
            end_cron_run(job);
            transitions.push(self.create_transition(key, EventKind::from_terminal_state(&self.job.state), previous));
        }
        let restarts = next.job.restarts.unwrap_or(self.job.restarts.unwrap_or(0).saturating_add(1));
        *self = Self {
            fired_rules: Vec::new(),
            first_submit_time: self.first_submit_time,
            listing_source: self.listing_source.take(),
            ..Self::new(next, Some(self))
        };
        self.job.restarts = Some(restarts);
        self.job.state = State::Pending;
        self.awaits_requeue_cause = is_unreported && !is_cron && !has_node_failed;
    }

    /// Repeats the `requeued` event that began this run, if `row` is accounting's late record of the run before.
    pub(super) fn explain_requeue(
        &mut self,
        key: &str,
        Snapshot { at, job: row, .. }: &Snapshot,
    ) -> Option<Transition> {
        let restarts = self.job.restarts?.checked_sub(1)?;
        let is_previous_run = match row.restarts {
            Some(count) => count == restarts,
            None => (row.times.end? - self.job.times.submit?).abs() <= CLOCK_TOLERANCE,
        };
        if !self.awaits_requeue_cause || row.outcome.superseded != Some(true) || !is_previous_run {
            return None;
        }
        self.awaits_requeue_cause = false;
        let mut job = Job {
            state: State::Pending,
            restarts: Some(restarts),
            outcome: JobOutcome { requeued_as: Some(row.state.clone()), superseded: None, ..row.outcome.clone() },
            ..row.clone()
        };
        merge::fill_missing_fields(&mut job, &merge::copy_inherited_fields(&self.job));
        let mut transition = self.build_transition(key, EventKind::Requeued, Some(State::Running), job, "");
        transition.event.at = *at;
        transition.is_repeat = true;
        Some(transition)
    }
}

/// Slurm never shows a scrontab run's final state, so it is derived from the exit status.
fn end_cron_run(job: &mut Job) {
    job.state = match (job.get_reason_code(), job.outcome.exit) {
        _ if matches!(job.state, State::Preempted | State::NodeFail) => return,
        (Some("TimeLimit"), _) => State::Timeout,
        (Some("OutOfMemory"), _) | (_, Some(Exit::OUT_OF_MEMORY)) => State::OutOfMemory,
        (_, Some(exit)) if !exit.is_success() && job.get_time_fraction() >= Some(1.0) => State::Timeout,
        (_, Some(exit)) if !exit.is_success() => State::Failed,
        _ => State::Completed,
    };
    job.reason = crate::parse::derive_controller_reason(job).map(Into::into);
}
