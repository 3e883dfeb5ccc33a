//! What the scheduler shows about a job beyond its record: what blocks it, and what it blocks.
//!
//! These facts hold no text from a user's files, and only what `PrivateData` lets the job's owner see.

use super::{Cause, Event, EventKind, Job, State, Text, Timestamp};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// The parts of a pending job's request that are only compared with the scheduler's state.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PendingRequest {
    /// Each trackable resource (TRES) and licence, with its count. Memory is in MiB.
    pub tres: Vec<(Text, u64)>,
    pub required_nodes: Option<Text>,
    pub reservation: Option<Text>,
    pub features: Option<Text>,
    /// With `--time-min`, Slurm lowers the time limit to fit. `None` if that is unknown.
    pub has_time_min: Option<bool>,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct QueueFacts {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub conflicts: Vec<LimitConflict>,
    pub position: Option<QueuePosition>,
    pub reservation: Option<Box<ReservationWindow>>,
    pub outage: Option<Arc<NodeOutage>>,
    pub partition_rule: Option<Box<PartitionRule>>,
    /// A partition that is open to the job, and whose limits and nodes fit it.
    pub alternative_partition: Option<Text>,
    pub root: Option<Box<DependencyRoot>>,
    pub blocked_jobs: Option<Arc<BlockedJobs>>,
}

impl QueueFacts {
    /// Whether the job cannot start unless somebody changes it, a limit or a job that it depends on.
    pub fn is_unschedulable(&self) -> bool {
        self.conflicts.iter().any(|conflict| conflict.is_permanent)
            || self.root.as_ref().is_some_and(|root| root.is_broken)
    }
}

impl Event {
    /// For a pending job, returns the ended job of the same owner at the far end of its dependencies.
    pub fn get_root_record(&self) -> Option<&Job> {
        let record = self.job.queue_facts.as_ref()?.root.as_ref()?.record.as_deref()?;
        (self.kind == EventKind::Pending && record.user == self.job.user).then_some(record)
    }

    /// Returns the job whose logs explain this event.
    pub fn get_inspected_job(&self) -> &Job {
        self.get_root_record().unwrap_or(&self.job)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Limit {
    pub holder: LimitHolder,
    pub scope: LimitScope,
    pub measure: Measure,
    pub value: u64,
    pub used: u64,
}

/// Where a limit is set.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LimitHolder {
    Partition(Text),
    /// The hardware of this partition.
    Nodes(Text),
    Qos(Text),
    /// The user's association with this account.
    Association(Text),
    Account(Text),
    Cluster,
}

/// What a limit's value is compared with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LimitScope {
    Job,
    /// One job's share of one node.
    Node,
    /// One job, for which the value is a lower bound.
    Minimum,
    /// The running jobs of one user.
    User,
    /// The running jobs of one account.
    Account,
    /// All running jobs under the holder.
    Group,
    /// All past and running jobs under the holder.
    Budget,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Measure {
    Jobs,
    Minutes,
    /// The count of a TRES, such as `cpu` or `gres/gpu`. Memory is in MiB.
    Tres(Text),
    /// The count of a TRES times minutes.
    TresMinutes(Text),
}

/// A limit that keeps a job from starting.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LimitConflict {
    pub limit: Limit,
    /// [`Self::UNLIMITED`] for a job without a time limit.
    pub requested: u64,
    /// The request violates the limit even if nothing else runs.
    pub is_permanent: bool,
}

impl LimitConflict {
    pub const UNLIMITED: u64 = u32::MAX as u64;
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct QueuePosition {
    pub partition: Text,
    /// The jobs with a higher rank that wait only for resources.
    pub ahead_count: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReservationWindow {
    pub name: Text,
    pub start: Timestamp,
    pub end: Timestamp,
}

/// The unavailable nodes among those that a job could use.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeOutage {
    pub candidate_count: usize,
    pub unavailable_count: usize,
    /// The largest groups.
    pub groups: Vec<NodeGroup>,
}

/// Nodes with the same state and reason.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeGroup {
    pub first_node: Text,
    pub node_count: usize,
    pub state: Text,
    pub reason: Option<Text>,
}

/// A setting that excludes a job from its partition, such as `State=DOWN` or `AllowQos=long`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PartitionRule {
    pub partition: Text,
    pub key: Text,
    pub value: Text,
}

/// The job at the far end of a chain of dependencies.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DependencyRoot {
    pub id: Text,
    /// The type of the dependency on it, such as `afterok`.
    pub kind: Text,
    /// The chain's first job, if that is not the root.
    pub parent: Option<Text>,
    /// The chain can no longer be satisfied.
    pub is_broken: bool,
    pub state: Option<State>,
    /// Slurm's reason and our cause, if the root is pending.
    pub reason: Option<Text>,
    pub cause: Option<Cause>,
    /// Only for an ended job of the same owner. Its logs are diagnosed.
    pub record: Option<Arc<Job>>,
}

/// The pending jobs of the same owner that cannot start because of one root.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BlockedJobs {
    pub count: usize,
    /// The lowest ids. There are fewer than `count` if the list would be long.
    pub ids: Vec<Text>,
}
