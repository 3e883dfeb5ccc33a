//! Queries that a watcher runs for one user. It has more rights than they do, so each result is checked for ownership.

use super::diagnosis::DiagnosisError;
use super::{DiagnosisQuery, JobList, JobLookup, JobSelection, JobSelector, ListQuery, Principal, jobs, lookup};
use crate::action::RunMarker;
use crate::config::SourceSettings;
use crate::context::AppContext;
use crate::model::{Event, Seconds, Text, get_parent_id};
use crate::pipeline::lookup::{ClusterClient, LookupError};
use crate::store::{ReadClass, SharedStore};
use crate::user_process::Accounts;
use crate::util::text::quote_code;
use serde::{Deserialize, Serialize};
use std::ops::ControlFlow;
use std::sync::Arc;

#[derive(Debug, thiserror::Error)]
pub enum JobError {
    /// An unknown job and another user's give the same error, because a site may hide other users' jobs.
    #[error("Job {} is not yours, or Slurm does not know it. Only a job's owner can ask about it or act on it.", quote_code(.0))]
    NotOwn(String),
    #[error("No recent failed job of yours was found.")]
    NoFailure,
    #[error("Slurm cannot be queried: {}", quote_code(.0))]
    Slurm(String),
    #[error("The watcher cannot use its store: {}", quote_code(&.0.to_string()))]
    Store(#[from] rusqlite::Error),
}

/// A job, an array or a task.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobTarget {
    pub id: String,
    pub cluster: Option<Text>,
    /// The owner that a message named. An action is authorized by Slurm's record instead.
    pub owner: Option<Text>,
    /// The run that a message described. An action is refused once the job has another.
    pub run: Option<RunMarker>,
    /// The message described a pending job. An action is refused once it has started.
    pub is_pending: bool,
}

pub struct OwnJobs {
    pub user: Text,
    pub context: Arc<AppContext>,
    pub store: SharedStore,
    pub accounts: Arc<Accounts>,
}

impl OwnJobs {
    /// As `jobherald why`: returns the event of a job, or one for each task. The result is never empty.
    pub async fn explain_job(&self, argument: Option<&str>, cluster: Option<&Text>) -> Result<Vec<Event>, JobError> {
        let not_found = || argument.map_or(JobError::NoFailure, |job| JobError::NotOwn(job.into()));
        let names = self.list_cluster_names(cluster);
        let job_lookup = JobLookup::new(&names, Some(&self.user), self.context.clone()).await;
        match job_lookup.map_err(|error| JobError::Slurm(error.to_string()))?.explain_argument(argument).await {
            Ok(explanations) => {
                explanations.into_iter().find(|events| self.owns_events(events, cluster)).ok_or_else(not_found)
            }
            Err(errors) => Err(match errors.iter().find_map(lookup::find_lookup_error) {
                Some(error @ (LookupError::Controller(_) | LookupError::Accounting(_))) => {
                    JobError::Slurm(error.to_string())
                }
                _ => not_found(),
            }),
        }
    }

    pub async fn list_jobs(&self, period: Seconds, is_failed_only: bool, limit: usize) -> Result<JobList, JobError> {
        let now = self.context.clock.now();
        let selection = JobSelection { since: now - period, user: None, account: None };
        let query = ListQuery { selection, is_failed_only, limit };
        let principal = Principal::User(self.user.clone());
        Ok(self.store.read(ReadClass::Query, move |store| jobs::list_jobs(store, &principal, &query, now)).await?)
    }

    /// Fails if the store has events of the job `id`, and none of them is the user's.
    pub async fn check_stored_owner(&self, id: &str) -> Result<(), JobError> {
        let parent_id = get_parent_id(id).to_owned();
        let user = self.user.clone();
        let is_foreign = self.store.read(ReadClass::Query, move |store| {
            let mut is_foreign = false;
            store.visit_job_events(&parent_id, None, |event| {
                is_foreign = event.job.user.as_ref() != Some(&user);
                if is_foreign { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            })?;
            Ok(is_foreign)
        });
        if is_foreign.await? { Err(JobError::NotOwn(id.into())) } else { Ok(()) }
    }

    pub(super) async fn load_stored_events(&self, target: &JobTarget) -> Result<Vec<Event>, JobError> {
        let clusters = target.cluster.iter().map(ToString::to_string).collect();
        let query = DiagnosisQuery { selector: JobSelector::Id(target.id.clone()), clusters };
        let principal = Principal::User(self.user.clone());
        let events = self.store.read(ReadClass::Query, move |store| match query.load_events(store, &principal) {
            Ok(events) => Ok(events),
            Err(DiagnosisError::TooManyTasks(_)) => Ok(Vec::new()),
            Err(DiagnosisError::Store(error)) => Err(error),
        });
        Ok(events.await?)
    }

    pub(super) fn owns_events(&self, events: &[Event], cluster: Option<&Text>) -> bool {
        let is_own = |event: &Event| {
            event.job.user.as_ref() == Some(&self.user)
                && cluster.zip(event.job.cluster.as_ref()).is_none_or(|(left, right)| left.eq_ignore_ascii_case(right))
        };
        !events.is_empty() && events.iter().all(is_own)
    }

    pub(super) async fn select_clusters(&self, requested: Option<&Text>) -> Result<Vec<ClusterClient>, JobError> {
        let clusters = ClusterClient::select_clusters(&self.list_cluster_names(requested), &self.context).await;
        clusters.map_err(|error| JobError::Slurm(error.to_string()))
    }

    /// Only the clusters of the watcher's sources are queried. An empty list selects the first source's.
    fn list_cluster_names(&self, requested: Option<&Text>) -> Vec<String> {
        let sources = self.context.config.list_effective_sources().into_iter();
        let names = sources
            .filter_map(|source| if let SourceSettings::Slurm(slurm) = source { Some(slurm.cluster) } else { None });
        let names: Vec<Option<String>> = names.map(|name| name.as_deref().map(String::from)).collect();
        let is_requested = |name: &&String| requested.is_some_and(|requested| requested.eq_ignore_ascii_case(name));
        match names.iter().flatten().find(is_requested) {
            Some(name) => vec![name.clone()],
            None => names.into_iter().collect::<Option<_>>().unwrap_or_default(),
        }
    }
}
