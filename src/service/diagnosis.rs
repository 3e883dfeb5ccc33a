//! The diagnosis that a watcher stored for a job.

use super::Principal;
use crate::model::{Event, EventKind, Job, Text, get_parent_id, indices};
use crate::store::{self, Store};
use foldhash::HashSet;
use serde::{Deserialize, Serialize};
use std::ops::ControlFlow;

/// Limits the response for an entire array.
const MAX_TASKS: usize = 10_000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum JobSelector {
    /// A job, an array or a task.
    Id(String),
    /// The latest job of `user` with this name.
    Name {
        name: String,
        user: String,
    },
    LatestFailure {
        user: String,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DiagnosisQuery {
    pub selector: JobSelector,
    /// Empty for any cluster.
    pub clusters: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum DiagnosisError {
    #[error("array {0} has more than {MAX_TASKS} stored tasks: specify one task, such as {0}_3")]
    TooManyTasks(String),
    #[error(transparent)]
    Store(#[from] rusqlite::Error),
}

impl DiagnosisQuery {
    /// Returns the latest event of the job, or of each task of an array, as `principal` may see it.
    /// A job that `principal` may not see gives the same empty result as an unknown job.
    pub fn load_events(&self, store: &Store, principal: &Principal) -> Result<Vec<Event>, DiagnosisError> {
        let id = match &self.selector {
            JobSelector::Id(id) => Some(id.into()),
            JobSelector::Name { name, user } => self
                .find_latest(store, principal, user, |event| event.job.has_matching_name(|other| other == name))?
                .map(|job| job.get_parent_id().clone()),
            JobSelector::LatestFailure { user } => self
                .find_latest(store, principal, user, |event| event.kind == EventKind::Failed)?
                .map(|job| if job.is_task_range() { job.get_parent_id().clone() } else { job.get_label() }),
        };
        id.map_or(Ok(Vec::new()), |id: Text| self.load_job_events(store, principal, &id))
    }

    /// Returns the events as a JSON array.
    pub fn execute_query(&self, store: &Store, principal: &Principal) -> anyhow::Result<String> {
        Ok(serde_json::to_string(&self.load_events(store, principal)?)?)
    }

    fn is_selected(&self, job: &Job) -> bool {
        let is_on_cluster = |name: &String| job.cluster.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(name));
        let is_of_user = match &self.selector {
            JobSelector::Id(_) => true,
            JobSelector::Name { user, .. } | JobSelector::LatestFailure { user } => job.user.as_deref() == Some(user),
        };
        is_of_user && (self.clusters.is_empty() || self.clusters.iter().any(is_on_cluster))
    }

    fn find_latest(
        &self,
        store: &Store,
        principal: &Principal,
        user: &str,
        predicate: impl Fn(&Event) -> bool,
    ) -> store::Result<Option<Job>> {
        let mut found = None;
        if principal.get_sole_job_owner().is_none_or(|owner| owner == user) {
            store.visit_user_events(user, |event| {
                if predicate(&event) && self.is_selected(&event.job) && principal.get_visibility(&event.job).is_some() {
                    found = Some(event.job);
                    return ControlFlow::Break(());
                }
                ControlFlow::Continue(())
            })?;
        }
        Ok(found)
    }

    fn load_job_events(&self, store: &Store, principal: &Principal, id: &str) -> Result<Vec<Event>, DiagnosisError> {
        let parent_id = get_parent_id(id);
        let task = id.split_once('_').and_then(|(_, task)| task.parse().ok());
        let mut events: Vec<Event> = Vec::new();
        let mut labels = HashSet::default();
        store.visit_job_events(parent_id, task, |event| {
            let job = &event.job;
            let tasks = job.array_task_id.as_deref().unwrap_or_default();
            // Ids are reused, and differ by cluster. A pending range is outdated by any later event of its array.
            let is_current = events.first().is_none_or(|latest| {
                task.is_none()
                    && (&latest.job.user, &latest.job.cluster) == (&job.user, &job.cluster)
                    && (!job.is_task_range() || event.kind.is_terminal())
            });
            if let Some(visibility) = principal.get_visibility(job)
                && is_current
                && event.kind != EventKind::Incident
                && self.is_selected(job)
                && task.is_none_or(|task| indices::expand_indices(tasks).any(|index| index == task))
                && labels.insert(job.get_label())
            {
                // The names of the site's notifiers are not part of a diagnosis.
                events.push(Event { notify: Vec::new(), ..Event::clone(&event.with_visibility(visibility)) });
            }
            if events.len() > MAX_TASKS { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })?;
        if events.len() > MAX_TASKS {
            return Err(DiagnosisError::TooManyTasks(parent_id.into()));
        }
        events.sort_by_key(|event| event.job.array_task_id.as_ref().and_then(|task| task.parse::<u32>().ok()));
        Ok(events)
    }
}
