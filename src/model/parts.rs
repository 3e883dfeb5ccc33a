//! The groups of fields in a [`super::Job`].

use super::{Cause, Exit, GpuUsage, State, Text, Timestamp};
use crate::util::time::Seconds;
use serde::{Deserialize, Serialize};

/// What was requested at submission, other than resources.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Submission {
    /// The name with which this run started, if it has been renamed since. `%x` in a log path expands to it.
    pub name_at_start: Option<Text>,
    pub account: Option<Text>,
    pub partition: Option<Text>,
    pub qos: Option<Text>,
    pub comment: Option<Text>,
    pub command: Option<Text>,
    pub dependency: Option<Text>,
    pub kill_on_invalid_dependency: Option<bool>,
    pub batch: Option<bool>,
    pub cron: Option<bool>,
}

/// Its working directory and logs.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobFiles {
    pub work_dir: Option<Text>,
    pub stdout: Option<Text>,
    pub stderr: Option<Text>,
    /// The time since the last write to its logs, at the last check.
    pub silent_for: Option<Seconds>,
    /// For a running job whose logs are idle: the cause of the fatal error that ends them. Rules on live jobs read it.
    #[serde(skip)]
    pub crash_cause: Option<Cause>,
    /// The outcome of reading its logs for this event. `None` if no read was attempted.
    pub log_status: Option<LogStatus>,
}

/// The result of reading a job's log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LogStatus {
    Read,
    Empty,
    NotFound,
    Unreadable,
    /// The process has no permission to read the owner's files.
    OtherUser,
    /// Log reading is turned off.
    Disabled,
    TimedOut,
    /// A later job has written to the same file.
    Overwritten,
}

/// How a run ended.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobOutcome {
    pub exit: Option<Exit>,
    /// `exit` is from `sacct`'s table, which subtracts 128 from higher codes.
    pub exit_may_be_cut: Option<bool>,
    /// The highest exit status among the job's srun steps.
    pub derived_exit: Option<Exit>,
    /// From accounting, the exit of the previous run.
    pub previous_exit: Option<Exit>,
    /// A user name, or a uid that this host cannot resolve.
    pub cancelled_by: Option<Text>,
    /// Accounting's record of a run that was requeued. Its `state` is the reason.
    pub superseded: Option<bool>,
    /// On a `requeued` event, the final state of the previous run, if accounting has it.
    pub requeued_as: Option<State>,
    pub failed_node: Option<Text>,
}

/// Its times and its time limit.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobTimes {
    pub submit: Option<Timestamp>,
    pub eligible: Option<Timestamp>,
    /// While the job is pending, Slurm's estimate.
    pub start: Option<Timestamp>,
    pub end: Option<Timestamp>,
    pub run_time: Option<Seconds>,
    pub time_limit: Option<Seconds>,
    /// Seconds east of UTC on the cluster's clock.
    pub utc_offset: i32,
}

/// The resources that it was granted, or requests while it is pending. Sizes are bytes.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Allocation {
    pub nodes: Option<Text>,
    pub batch_host: Option<Text>,
    pub node_count: Option<u32>,
    pub task_count: Option<u32>,
    pub cpus: Option<u32>,
    pub gpus: Option<u32>,
    /// Such as `a100`, if all its GPUs have one type.
    pub gpu_type: Option<Text>,
    /// Allocated or requested, over all nodes.
    pub memory: Option<u64>,
}

/// The resources that it used. Sizes are bytes.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ResourceUsage {
    /// From accounting, over all tasks.
    pub peak_memory: Option<u64>,
    /// `peak_memory` is the largest task's peak times the task count, because accounting gave no sum.
    pub peak_memory_is_upper_bound: Option<bool>,
    /// From accounting, an upper bound of the peak on any one node.
    pub node_peak_memory: Option<u64>,
    /// The node count of its widest step. Accounting has no usage for other nodes.
    pub measured_node_count: Option<u32>,
    /// The last sample taken while it ran.
    pub sampled_memory: Option<u64>,
    pub cpu_time: Option<Seconds>,
    pub gpu: Option<Box<GpuUsage>>,
}
