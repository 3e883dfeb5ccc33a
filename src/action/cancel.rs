//! Decides what a cancellation covers. It is pure.

use super::error::Refusal;
use super::record::{RunId, format_selectors};
use crate::model::indices::expand_indices;
use crate::model::{Event, Job, Phase, State, Text, Timestamp};
use serde::{Deserialize, Serialize};

/// Recognizes one run in any source's record. A requeue resets the submit time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunMarker {
    id: Text,
    submit: Option<Timestamp>,
    restarts: Option<u32>,
}

impl RunMarker {
    pub fn from_job(job: &Job) -> Self {
        Self { id: job.id.clone(), submit: job.times.submit, restarts: job.restarts }
    }

    pub fn matches_job(&self, job: &Job) -> bool {
        self.id == job.id
            && self.submit == job.times.submit
            && self.restarts.zip(job.restarts).is_none_or(|(expected, actual)| expected == actual)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cancellation {
    /// A job, an array or a task.
    id: String,
    /// At least one of them must still be active.
    runs: Vec<RunMarker>,
    /// Spares a job or task that has started.
    is_pending_only: bool,
}

impl Cancellation {
    /// `events` are the current states of the job `id` or of its tasks.
    pub fn new(id: &str, events: &[Event], is_pending_only: bool) -> Result<Self, Refusal> {
        let jobs = events.iter().map(|event| &event.job);
        let runs: Vec<_> = jobs.filter(|job| is_active(job)).map(RunMarker::from_job).collect();
        match events.first() {
            Some(event) if runs.is_empty() => Err(Refusal::AlreadyEnded(event.job.state.clone())),
            _ => Ok(Self { id: id.into(), runs, is_pending_only }),
        }
    }

    /// Returns the arguments of `scancel`, or `None` if none of the planned runs is still among the owner's `jobs`.
    pub(super) fn list_selectors(&self, jobs: &[Job]) -> Option<Vec<Text>> {
        let job = jobs.iter().find(|job| self.applies_to_job(job))?;
        let parent_id = job.get_parent_id();
        let is_active_sibling =
            |other: &Job| other.id != job.id && other.get_parent_id() == parent_id && is_active(other);
        Some(match &job.array_task_id {
            Some(tasks) if self.is_pending_only && self.id == **parent_id && jobs.iter().any(is_active_sibling) => {
                let runs = expand_indices(tasks).map(|task| RunId { task: Some(task), ..RunId::from_job(job) });
                format_selectors(&runs.collect::<Vec<_>>())
            }
            _ => vec![self.id.as_str().into()],
        })
    }

    fn applies_to_job(&self, job: &Job) -> bool {
        is_active(job)
            && (!self.is_pending_only || job.state.get_phase() == Phase::Pending)
            && self.runs.iter().any(|run| run.matches_job(job))
    }
}

fn is_active(job: &Job) -> bool {
    job.state.get_phase() != Phase::Ended && job.state != State::Completing
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::EventKind;

    fn create_job(state: State, restarts: u32) -> Job {
        Job { id: "7".into(), state, restarts: Some(restarts), ..Job::default() }
    }

    #[test]
    fn cancellation_applies_only_to_the_planned_run() {
        let events = [Event::new(EventKind::Pending, Timestamp::EPOCH, create_job(State::Pending, 0))];
        let any_state = Cancellation::new("7", &events, false).unwrap();
        assert!(any_state.applies_to_job(&create_job(State::Running, 0)));
        assert!(!any_state.applies_to_job(&create_job(State::Running, 1)));
        assert!(!any_state.applies_to_job(&create_job(State::Completing, 0)));
        let pending_only = Cancellation::new("7", &events, true).unwrap();
        assert!(pending_only.applies_to_job(&create_job(State::Pending, 0)));
        assert!(!pending_only.applies_to_job(&create_job(State::Running, 0)));
    }

    #[test]
    fn cancellation_of_pending_tasks_spares_the_running_ones() {
        let create_task = |id: &str, tasks: &str, state| Job {
            id: id.into(),
            array_job_id: Some("7".into()),
            array_task_id: Some(tasks.into()),
            ..create_job(state, 0)
        };
        let jobs = [create_task("7", "2-4%1", State::Pending), create_task("8", "1", State::Running)];
        let events = jobs.clone().map(|job| Event::new(EventKind::Pending, Timestamp::EPOCH, job));
        let format_selector = |is_pending_only, jobs| {
            Cancellation::new("7", &events, is_pending_only)
                .unwrap()
                .list_selectors(jobs)
                .map(|selectors| selectors.join(" "))
        };
        assert_eq!(format_selector(true, &jobs[..]).as_deref(), Some("7_[2-4]"));
        assert_eq!(format_selector(true, &jobs[..1]).as_deref(), Some("7"));
        assert_eq!(format_selector(true, &jobs[1..]), None);
        assert_eq!(format_selector(false, &jobs[..]).as_deref(), Some("7"));
    }

    #[test]
    fn ended_job_is_refused() {
        let events = [Event::new(EventKind::Failed, Timestamp::EPOCH, create_job(State::Failed, 0))];
        assert_eq!(Cancellation::new("7", &events, false).unwrap_err(), Refusal::AlreadyEnded(State::Failed));
    }
}
