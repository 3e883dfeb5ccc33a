//! Why a job is not rerun or cancelled. Each message is a clause that both an error and a notification can end with.

use crate::diagnose::WorkflowEngine;
use crate::model::{Seconds, State, Text};
use crate::slurm::SlurmError;
use crate::user_process::AccountError;
use crate::util::sbatch::{format_memory, format_time_limit};
use crate::util::text::{format_count, quote_code};
use serde::{Deserialize, Serialize};

/// Where a limit is set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LimitOrigin {
    Slurm,
    Rule,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("it belongs to {}, and only its owner can rerun it", quote_code(.0))]
    NotOwner(Text),
    #[error("it has not failed: its state is {}", quote_code(.0.as_str()))]
    NotFailed(State),
    #[error("it has already ended: its state is {}", quote_code(.0.as_str()))]
    AlreadyEnded(State),
    #[error("none of its tasks has failed")]
    NoFailedTasks,
    #[error("it is an interactive, heterogeneous or scrontab job")]
    NotPlainBatchJob,
    #[error("it was cancelled")]
    Cancelled,
    #[error("{0} submitted it, and has its own retries")]
    Workflow(WorkflowEngine),
    #[error("it hung or was stopped early, so more time would not help")]
    Hang,
    #[error("more memory would not help")]
    MemoryWouldNotHelp,
    #[error("the controller does not have it, so an exact rerun is impossible")]
    Purged,
    #[error("it has `--no-requeue`, so an exact rerun is impossible")]
    NotRequeueable,
    #[error("Slurm does not confirm this failure: the job's owner, submit time, restart count, state or cause differs")]
    Unconfirmed,
    #[error("{} of memory per node exceeds the limit of {} {}", format_memory(*.requested), format_memory(*.limit), describe_origin(*.origin, "max_memory"))]
    MemoryLimit { requested: u64, limit: u64, origin: LimitOrigin },
    #[error("a time limit of {} exceeds the limit of {} {}", format_time_limit(*.requested), format_time_limit(*.limit), describe_origin(*.origin, "max_time"))]
    TimeLimit { requested: Seconds, limit: Seconds, origin: LimitOrigin },
    #[error("excluding {} leaves too few nodes in its partition", quote_code(.0))]
    TooFewNodes(String),
    #[error("it has had {}, which is the rule's `max_reruns`", format_count(*.0, "automatic rerun"))]
    MaxReruns(usize),
    #[error("its last rerun failed in the same way, with no progress")]
    NoProgress,
    #[error("the site forbids automatic reruns (`allow_actions = false`)")]
    Forbidden,
    #[error("the watcher never acts as root or as a system account")]
    SystemAccount,
    #[error("this is a dry run")]
    DryRun,
    #[error("it was already submitted again as job {0}; rerun that job instead")]
    AlreadySubmitted(Text),
    #[error("an interrupted rerun may have submitted it; if `squeue --me` shows no new job, try again in 10 minutes")]
    MaybeSubmitted,
    #[error("Slurm has not kept its script (`AccountingStoreFlags=job_script`), and the script's file cannot be read")]
    NoScript,
    #[error("it can be requeued with its original arguments, which cannot be replaced")]
    ArgumentsForRequeue,
    #[error(transparent)]
    Account(#[from] AccountError),
    #[error(transparent)]
    Worker(#[from] WorkerError),
}

fn describe_origin(origin: LimitOrigin, rule_key: &str) -> String {
    match origin {
        LimitOrigin::Slurm => "of its partition, QOS or association".into(),
        LimitOrigin::Rule => format!("in the rule's `{rule_key}`"),
    }
}

/// An error of the process that acts as the job's owner.
#[derive(Clone, Debug, PartialEq, thiserror::Error, Serialize, Deserialize)]
pub enum WorkerError {
    #[error("{}", quote_code(.0))]
    Slurm(String),
    #[error("the rerun cannot be recorded in {}: {}", quote_code(.path), quote_code(.cause))]
    Journal { path: String, cause: String },
    #[error("it is requeued but still held, until a watcher or `jobherald rerun` can release it: {}", quote_code(.0))]
    StillHeld(String),
    #[error("the job has changed meanwhile")]
    JobChanged,
    #[error("the process that acts as its owner failed or timed out")]
    NoResponse,
}

impl From<SlurmError> for WorkerError {
    fn from(error: SlurmError) -> Self {
        Self::Slurm(error.to_string())
    }
}
