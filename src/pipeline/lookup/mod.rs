//! Finds one job in Slurm and diagnoses it on request, without a watcher.

mod cluster;
mod explain;
mod search;

pub use cluster::{ClusterClient, LookupError};
pub use explain::{build_current_event, explain_snapshots};
pub use search::{SearchError, SearchTarget};

/// Whether `text` is the id of a job, a task or a component, such as `1010684`, `203_3` or `17+1`.
pub fn is_job_id(text: &str) -> bool {
    text.splitn(2, ['_', '+']).all(|part| part.parse::<u32>().is_ok() && !part.starts_with('+'))
}

#[derive(Debug, thiserror::Error)]
#[error("expected a job's id, such as 1010684 or 203_3")]
pub struct InvalidJobId;

pub fn parse_job_id(text: &str) -> Result<String, InvalidJobId> {
    if is_job_id(text) { Ok(text.into()) } else { Err(InvalidJobId) }
}
