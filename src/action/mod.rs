//! Runs a failed job again, on its owner's request or by their rule, or cancels a job on their request.
//!
//! `plan`, `policy`, `dependents` and `resubmit` decide, and are pure. `execute` acts, in a child process with the
//! owner's uid (`worker`), and records each rerun in the `journal` first.

mod automatic;
mod cancel;
mod dependents;
mod error;
mod execute;
mod journal;
mod manual;
mod options;
mod plan;
mod policy;
mod record;
mod resubmit;
mod runner;
#[cfg(test)]
mod tests;
mod text;
mod worker;

pub use cancel::{Cancellation, RunMarker};
pub use error::Refusal;
pub use manual::RerunPlan;
pub use options::RerunOptions;
pub use runner::ActionRunner;
pub use text::{describe_plan, describe_report, list_differences, summarize_report};
pub use worker::{OwnerClient, WORKER_COMMAND, serve_request};
