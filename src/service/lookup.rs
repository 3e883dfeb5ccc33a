//! `why JOB`: queries each cluster, and completes the result from a watcher's store.

use super::JobSelector;
use super::stored_diagnoses::StoredDiagnoses;
use crate::config::SlurmSettings;
use crate::context::AppContext;
use crate::host;
use crate::model::Event;
use crate::pipeline::lookup::{ClusterClient, LookupError, SearchError, SearchTarget, is_job_id};
use crate::slurm::is_federated_id;
use std::sync::Arc;

/// For each cluster that has the job: its event, or one for each task.
type Explanations = Vec<Vec<Event>>;

pub struct JobLookup {
    clusters: Vec<ClusterClient>,
    /// Whose job names and failures are searched.
    user: String,
    stored: StoredDiagnoses,
    context: Arc<AppContext>,
}

impl JobLookup {
    pub async fn new(cluster_names: &[String], user: Option<&str>, context: Arc<AppContext>) -> anyhow::Result<Self> {
        let mut clusters = ClusterClient::select_clusters(cluster_names, &context).await?;
        if let Some(user) = user {
            for cluster in &mut clusters {
                cluster.set_user(user, &context);
            }
        }
        let selects_all = cluster_names.iter().any(|name| name.eq_ignore_ascii_case(SlurmSettings::ALL_CLUSTERS));
        let stored_clusters = if selects_all { Vec::new() } else { cluster_names.to_vec() };
        Ok(Self {
            clusters,
            user: user.map_or_else(|| host::get_user_name().to_string(), String::from),
            stored: StoredDiagnoses { context: context.clone(), clusters: stored_clusters },
            context,
        })
    }

    /// Explains the job with this id or name, or with `None` the latest failure. Fails with each cluster's error.
    pub async fn explain_argument(&self, argument: Option<&str>) -> Result<Explanations, Vec<anyhow::Error>> {
        let user = self.user.clone();
        let selector = match argument {
            Some(id) if is_job_id(id) || is_sluid(id) => JobSelector::Id(id.into()),
            Some(name) => JobSelector::Name { name: name.into(), user },
            None => JobSelector::LatestFailure { user },
        };
        let result = match &selector {
            JobSelector::Id(id) => self.explain_in_clusters(id, &self.clusters).await,
            _ => self.explain_latest(SearchTarget { user: &self.user, name: argument }).await,
        };
        let Err(errors) = result else { return result };
        let events = self.stored.load_events(selector).await;
        // If the controller has purged the job, a stored `started` or `pending` event is out of date.
        let is_purged = errors.iter().any(|error| {
            matches!(
                find_lookup_error(error),
                Some(LookupError::Accounting(_) | LookupError::UnknownWithoutAccounting { .. })
            )
        });
        if events.is_empty() || (is_purged && !events.iter().any(|event| event.kind.is_terminal())) {
            return Err(errors);
        }
        for error in errors.iter().filter(|error| matches!(find_lookup_error(error), Some(LookupError::Controller(_))))
        {
            tracing::warn!("{error}; this is from a watcher's store alone");
        }
        Ok(vec![events])
    }

    async fn explain_latest(&self, target: SearchTarget<'_>) -> Result<Explanations, Vec<anyhow::Error>> {
        let mut matches = Vec::new();
        let mut errors = Vec::new();
        for cluster in &self.clusters {
            match cluster.find_latest_job(target).await {
                Ok((time, id)) => matches.push((time, id, cluster)),
                Err(error) => errors.push(error.into()),
            }
        }
        let (_, id, cluster) = matches.into_iter().max_by_key(|(time, ..)| *time).ok_or(errors)?;
        self.explain_in_clusters(&id, std::slice::from_ref(cluster)).await
    }

    async fn explain_in_clusters(
        &self,
        id: &str,
        clusters: &[ClusterClient],
    ) -> Result<Explanations, Vec<anyhow::Error>> {
        let mut explanations = Vec::new();
        let mut errors = Vec::new();
        for cluster in clusters {
            match cluster.explain_job(id, &self.context).await {
                Ok(mut events) => {
                    self.stored.restore_diagnoses(id, &mut events).await;
                    explanations.push(events);
                    // A federated id is unique, and every member's accounting has the job.
                    if is_federated_id(id) {
                        break;
                    }
                }
                Err(error) => errors.push(error),
            }
        }
        if explanations.is_empty() {
            return Err(errors.into_iter().map(anyhow::Error::from).collect());
        }
        for error in errors {
            if let LookupError::Controller(_) | LookupError::Accounting(_) = error {
                tracing::warn!("another cluster may have a job {id} too: {error}");
            }
        }
        Ok(explanations)
    }
}

pub(super) fn find_lookup_error(error: &anyhow::Error) -> Option<&LookupError> {
    match error.downcast_ref() {
        Some(SearchError::Lookup(error)) => Some(error),
        _ => error.downcast_ref(),
    }
}

/// Slurm 25.11 also identifies a job by its SLUID: `s` and 13 upper-case digits of base 32.
fn is_sluid(text: &str) -> bool {
    let is_digit = |digit: u8| digit.is_ascii_digit() || digit.is_ascii_uppercase();
    text.strip_prefix('s').is_some_and(|digits| digits.len() == 13 && digits.bytes().all(is_digit))
}
