//! Compares pending jobs with the scheduler's state, and states only what their owners may see.

mod dependencies;
mod limits;
mod nodes;
mod ranking;
#[cfg(test)]
mod tests;

pub use dependencies::{DependencyFacts, DependencyGraph};
pub use limits::{JobLimits, find_job_limits};
pub use nodes::list_node_limits;
pub use ranking::QueueRanking;

use super::pending::{ReasonClass, classify_reason};
use crate::model::scheduler::{Partition, SchedulerState};
use crate::model::{Cause, Job, PartitionRule, PendingRequest, QueueFacts, Text, Timestamp};
use nodes::NodeIndex;

/// A part of the scheduler's state that has its own query.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Section {
    Settings,
    Partitions,
    Limits,
    Nodes,
    Reservations,
    Licenses,
    Queue,
}

/// Returns the sections that can explain why `job` is pending.
pub fn list_required_sections(job: &Job) -> impl Iterator<Item = Section> + use<> {
    use ReasonClass::*;
    let specific: &[Section] = match classify_reason(job) {
        Priority | Resources => &[Section::Queue],
        Licenses => &[Section::Licenses],
        Reservation | Maintenance => &[Section::Reservations],
        NodesUnavailable | PartitionNodesUnavailable | NodesBusy => &[Section::Nodes, Section::Reservations],
        DependencyNeverSatisfied => &[],
        class if matches!(class.to_cause(), Cause::NeverStarts | Cause::NodesUnavailable) => &[Section::Nodes],
        _ => &[],
    };
    // Any reason can hide a limit that the job will never satisfy.
    [Section::Settings, Section::Partitions, Section::Limits].into_iter().chain(specific.iter().copied())
}

/// Finds the facts for many jobs, and shares the work that depends only on their nodes.
pub struct QueueAnalyzer<'a> {
    state: &'a SchedulerState,
    ranking: &'a QueueRanking,
    nodes: NodeIndex<'a>,
}

impl<'a> QueueAnalyzer<'a> {
    pub fn new(state: &'a SchedulerState, ranking: &'a QueueRanking) -> Self {
        Self { state, ranking, nodes: NodeIndex::new(state) }
    }

    pub fn find_facts(&mut self, job: &Job, request: &PendingRequest, now: Timestamp) -> QueueFacts {
        use ReasonClass::*;
        let state = self.state;
        let class = classify_reason(job);
        let partitions = list_partitions(job, state);
        let shows_partitions = !state.settings.is_private("partitions");
        let conflicts = limits::find_conflicts(job, request, &partitions, state);
        let mut facts = QueueFacts { conflicts, ..QueueFacts::default() };
        if matches!(class, Priority | Resources) && !state.settings.is_private("jobs") {
            facts.position = self.ranking.find_position(&job.id);
        }
        let lacks_nodes =
            matches!(class, NodesUnavailable | PartitionNodesUnavailable | ComponentUnavailable | NodesBusy);
        if lacks_nodes && shows_partitions && !state.settings.is_private("nodes") {
            facts.outage = self.nodes.find_outage(job, request);
        }
        if !state.settings.is_private("reservations") {
            let reservation = match class {
                Reservation => state
                    .reservations
                    .iter()
                    .find(|reservation| Some(&reservation.window.name) == request.reservation.as_ref()),
                Maintenance => self.nodes.find_blocking_reservation(job, request, now),
                _ if lacks_nodes && facts.outage.is_none() => self.nodes.find_blocking_reservation(job, request, now),
                _ => None,
            };
            facts.reservation = reservation.map(|reservation| Box::new(reservation.window.clone()));
        }
        if shows_partitions {
            if matches!(class, PartitionClosed | AccountNotAllowed) {
                facts.partition_rule =
                    partitions.iter().find_map(|partition| find_partition_rule(job, partition)).map(Box::new);
            }
            if facts.is_unschedulable() || facts.partition_rule.is_some() {
                facts.alternative_partition = self.find_alternative_partition(job, request);
            }
        }
        facts
    }

    fn find_alternative_partition(&mut self, job: &Job, request: &PendingRequest) -> Option<Text> {
        let has_placement = request.required_nodes.is_some() || request.features.is_some();
        if has_placement || request.reservation.is_some() || job.allocation.gpus > Some(0) {
            return None;
        }
        let state = self.state;
        let is_current = |partition: &Partition| iter_partition_names(job).any(|name| partition.name == name);
        let candidates = state.partitions.iter().filter(|partition| {
            !partition.is_restricted
                && !is_current(partition)
                && find_partition_rule(job, partition).is_none()
                && limits::fits_partition(job, request, partition, state)
                && self.nodes.has_fitting_nodes(job, partition)
        });
        candidates.min_by_key(|partition| !partition.is_default).map(|partition| partition.name.clone())
    }
}

fn iter_partition_names(job: &Job) -> impl Iterator<Item = &str> {
    job.submission.partition.iter().flat_map(|names| names.split(','))
}

/// Returns nothing unless all of the job's partitions are known: it may start in any of them.
fn list_partitions<'a>(job: &Job, state: &'a SchedulerState) -> Vec<&'a Partition> {
    let find_partition = |name| state.partitions.iter().find(|partition| partition.name == name);
    iter_partition_names(job).map(find_partition).collect::<Option<_>>().unwrap_or_default()
}

fn find_partition_rule(job: &Job, partition: &Partition) -> Option<PartitionRule> {
    let create_rule = |key: &str, value: &Text| PartitionRule {
        partition: partition.name.clone(),
        key: key.into(),
        value: value.clone(),
    };
    if partition.state != "UP" {
        return Some(create_rule("State", &partition.state));
    }
    let excludes_job = |(key, list): &&(Text, Text)| {
        let name = if key.ends_with("Qos") { &job.submission.qos } else { &job.submission.account };
        list.split(',').any(|item| Some(item) == name.as_deref()) == key.starts_with("Deny")
    };
    partition.access_lists.iter().find(excludes_job).map(|(key, list)| create_rule(key, list))
}
