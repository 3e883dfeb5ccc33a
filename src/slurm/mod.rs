//! Clients for one cluster: Slurm's commands, and slurmrestd.

mod commands;
mod control;
mod details;
mod error;
mod federation;
mod merge;
mod output;
mod process;
mod rest;
mod scheduler;
mod script;

pub use crate::parse::details::Details;
pub use commands::{Commands, Selection};
pub use control::JobSettings;
pub use details::{DetailsRequest, DetailsResponse, Priority};
pub use error::{ReportedError, SlurmError};
pub use federation::is_federated_id;
pub use merge::{fetch_exact_exit_codes, merge_accounting, resolve_canceller_names};
pub use rest::Rest;
pub use scheduler::{Listing, SchedulerCache, has_pending_dependency};
pub use script::{SubmissionRow, SubmittedScript};

use crate::model::{Job, Text, Timestamp};
use crate::parse::usage::UsageSample;
use foldhash::HashMap;
use tokio::sync::mpsc;

/// Whether a listing of the queue holds every job of its source.
#[derive(Debug)]
pub enum Coverage {
    Complete,
    /// A job that is missing from the listing may still exist.
    Partial(SlurmError),
}

/// Queries one cluster for the jobs of a source.
#[async_trait::async_trait]
pub trait Cluster: Send + Sync {
    /// Sends the controller's jobs in chunks. After an error the listing is incomplete.
    async fn list_queue(&self, jobs: mpsc::Sender<Vec<Job>>) -> Result<Coverage, SlurmError>;

    /// Accounting's rows of the runs that ended between the two times. `None` if the site has no accounting.
    async fn query_ended(&self, from: Timestamp, to: Timestamp) -> Result<Option<Vec<Job>>, SlurmError>;

    /// Accounting's rows of these jobs and arrays, whatever their state and age.
    async fn query_rows(&self, ids: &[Text]) -> Result<Vec<Job>, SlurmError>;

    /// These jobs' rows with exact exit codes, if those of [`Cluster::query_ended`] are truncated.
    async fn query_exact_rows(&self, _ids: &[Text]) -> Vec<Job> {
        Vec::new()
    }

    /// What the queue's listing omits, for as many of `requests` as the request budget allows, in order.
    async fn query_details(&self, _requests: &[DetailsRequest]) -> DetailsResponse {
        DetailsResponse::default()
    }

    /// The current usage of these running jobs.
    async fn query_usage(&self, _ids: &[Text]) -> HashMap<Text, UsageSample> {
        HashMap::default()
    }

    /// The memory that these running jobs have used.
    async fn query_memory(&self, ids: &[Text]) -> HashMap<Text, u64> {
        self.query_usage(ids).await.into_iter().filter_map(|(id, sample)| Some((id, sample.memory?))).collect()
    }

    /// The output of a query for the scheduler's state. `None` if it failed or is not supported.
    async fn query_listing(&self, _listing: Listing) -> Option<String> {
        None
    }

    /// The name given to `--clusters`, if any.
    fn get_target_cluster(&self) -> Option<&Text> {
        None
    }
}

/// Calls `visit_chunk` with each chunk of a listing.
async fn visit_queue(
    list: impl AsyncFnOnce(mpsc::Sender<Vec<Job>>) -> Result<Coverage, SlurmError>,
    mut visit_chunk: impl FnMut(Vec<Job>),
) -> Result<Coverage, SlurmError> {
    let (sender, mut chunks) = mpsc::channel::<Vec<Job>>(1);
    let receive = async {
        while let Some(chunk) = chunks.recv().await {
            visit_chunk(chunk);
        }
    };
    tokio::join!(list(sender), receive).0
}

/// Collects the chunks of a listing.
pub async fn collect_queue(
    list: impl AsyncFnOnce(mpsc::Sender<Vec<Job>>) -> Result<Coverage, SlurmError>,
) -> Result<(Vec<Job>, Coverage), SlurmError> {
    let mut jobs = Vec::new();
    let coverage = visit_queue(list, |chunk| jobs.extend(chunk)).await?;
    Ok((jobs, coverage))
}

/// Slurm's `rl_enable` limits each user's request rate, and the user's own commands draw on the same allowance.
pub fn is_rate_limited() -> bool {
    crate::host::get_uid() != 0
}
