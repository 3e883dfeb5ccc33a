//! The run that represents an array's pending tasks.

use super::{Run, RunStage};
use crate::model::{EventKind, Job, JobOutcome, JobTimes, Phase, Seconds, State, Timestamp, indices};
use crate::track::Transition;
use crate::track::tasks::PendingTasks;

impl Run {
    pub(in crate::track) fn get_shrink_time(&self) -> Option<Timestamp> {
        self.pending_tasks.as_ref()?.shrunk_at
    }

    /// Ends a remainder whose last task was seen at `at`.
    pub(in crate::track) fn close_remainder(&mut self, at: Timestamp, lists_all_tasks: bool) {
        self.stage = RunStage::Ended;
        match &mut self.pending_tasks {
            Some(tasks) if lists_all_tasks => tasks.mark_shrunk(self.last_snapshot_at, at),
            _ => self.pending_tasks = None,
        }
    }

    /// Returns whether a remainder still counted any task of `expression` as its own.
    pub(in crate::track) fn remove_pending_tasks(&mut self, expression: &str) -> bool {
        self.pending_tasks.as_mut().is_some_and(|tasks| tasks.remove(expression))
    }

    /// Compares a remainder's next record, taken at `at`, with its current one.
    pub(super) fn update_pending_tasks(&mut self, next: &Job, at: Timestamp) {
        let is_remainder = next.is_task_range() && next.array_job_id.as_ref() == Some(&next.id);
        if !is_remainder {
            return;
        }
        let expression = next.array_task_id.as_deref().unwrap_or_default();
        let previous = self.job.array_task_id.as_deref().unwrap_or_default();
        let is_first = self.pending_tasks.is_none();
        let tasks = self.pending_tasks.get_or_insert_default();
        if next.state.get_phase() == Phase::Ended {
            if indices::is_truncated(expression) {
                **tasks = PendingTasks::default();
            }
            tasks.remove(previous);
            tasks.remove(expression);
        } else if is_first {
            tasks.insert(expression);
        } else if previous != expression {
            if indices::is_truncated(previous) {
                tasks.insert(expression);
            }
            tasks.mark_shrunk(self.last_snapshot_at, at);
        }
    }

    /// The event for the tasks that have left a remainder and have no record of their own.
    pub(in crate::track) fn report_missing_tasks(&mut self, key: &str) -> Option<Transition> {
        let at = self.get_shrink_time()?;
        let still_pending = if self.is_active() { self.job.array_task_id.as_deref()? } else { "" };
        let missing = self.pending_tasks.as_mut()?.take_missing(still_pending)?;
        let mut job = Job {
            array_task_id: Some(missing.expression.as_str().into()),
            state: State::Pending,
            reason: None,
            times: JobTimes { start: None, end: None, ..self.job.times.clone() },
            outcome: JobOutcome { cancelled_by: None, ..self.job.outcome.clone() },
            ..self.job.clone()
        };
        let kind = if missing.may_have_run { EventKind::Lost } else { EventKind::Cancelled };
        if kind == EventKind::Cancelled {
            job.state = State::Cancelled;
            job.times.end = Some(at);
            job.times.run_time = Some(Seconds::ZERO);
        }
        let mut transition = self.build_transition(key, kind, Some(State::Pending), job, &missing.expression);
        transition.event.at = at;
        Some(transition)
    }
}
