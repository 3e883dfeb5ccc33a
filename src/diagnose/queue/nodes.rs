//! The outages and reservations of the nodes that a job could use.

use super::list_partitions;
use crate::model::nodes::expand_node_list;
use crate::model::scheduler::{Node, Partition, Reservation, SchedulerState};
use crate::model::{
    Job, Limit, LimitHolder, LimitScope, Measure, NodeGroup, NodeOutage, PendingRequest, Text, Timestamp,
};
use crate::parse::values::MIB;
use foldhash::{HashMap, HashSet};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

const MAX_GROUPS: usize = 3;

/// A job's partitions and its `--nodelist`.
type Placement = (Option<Text>, Option<Text>);

/// Memoizes by placement, so that the cost for a job does not grow with the cluster.
pub struct NodeIndex<'a> {
    state: &'a SchedulerState,
    nodes_by_name: Option<HashMap<&'a str, &'a Node>>,
    outages: HashMap<Placement, Option<Arc<NodeOutage>>>,
    /// Each reservation on the placement's nodes, with the number of nodes that it and the earlier ones leave.
    reservations: HashMap<Placement, Vec<(&'a Reservation, usize)>>,
    /// For each partition, the number of available nodes with the same CPU count and memory.
    node_sizes: HashMap<Text, HashMap<(u64, u64), u64>>,
}

impl<'a> NodeIndex<'a> {
    pub fn new(state: &'a SchedulerState) -> Self {
        Self {
            state,
            nodes_by_name: None,
            outages: HashMap::default(),
            reservations: HashMap::default(),
            node_sizes: HashMap::default(),
        }
    }

    pub fn find_outage(&mut self, job: &Job, request: &PendingRequest) -> Option<Arc<NodeOutage>> {
        let state = self.state;
        let nodes_by_name = self
            .nodes_by_name
            .get_or_insert_with(|| state.nodes.values().flatten().map(|node| (&*node.name, node)).collect());
        let build_outage = || {
            let candidates = list_candidates(job, request, state);
            let mut groups: BTreeMap<_, NodeGroup> = BTreeMap::new();
            for node in candidates.iter().filter_map(|name| nodes_by_name.get(&**name)) {
                let Some(node_state) = &node.unavailable_state else { continue };
                let group = groups.entry((node_state, &node.reason)).or_insert_with(|| NodeGroup {
                    first_node: node.name.clone(),
                    node_count: 0,
                    state: node_state.clone(),
                    reason: node.reason.clone(),
                });
                group.node_count += 1;
            }
            let mut groups: Vec<_> = groups.into_values().collect();
            let unavailable_count = groups.iter().map(|group| group.node_count).sum();
            groups.sort_by_key(|group| Reverse(group.node_count));
            groups.truncate(MAX_GROUPS);
            (unavailable_count > 0)
                .then(|| Arc::new(NodeOutage { candidate_count: candidates.len(), unavailable_count, groups }))
        };
        self.outages.entry(get_placement(job, request)).or_insert_with(build_outage).clone()
    }

    /// Returns the reservation that leaves too few nodes for the job's time limit, or else the first maintenance in it.
    pub fn find_blocking_reservation(
        &mut self,
        job: &Job,
        request: &PendingRequest,
        now: Timestamp,
    ) -> Option<&'a Reservation> {
        let state = self.state;
        let reservations = self.reservations.entry(get_placement(job, request)).or_insert_with(|| {
            let candidates = list_candidates(job, request, state);
            let mut free_nodes: HashSet<_> = candidates.iter().collect();
            let mut overlapping = Vec::new();
            for reservation in state.reservations.iter().filter(|reservation| reservation.window.end > now) {
                if candidates.iter().any(|node| reservation.nodes.contains(node)) {
                    free_nodes.retain(|&node| !reservation.nodes.contains(node));
                    let needs_every_node = request.required_nodes.is_some();
                    overlapping.push((reservation, if needs_every_node { 0 } else { free_nodes.len() }));
                }
            }
            overlapping
        });
        let end = job.times.time_limit.map_or(Timestamp::MAX, |limit| now + limit);
        let mut overlapping = reservations.iter().filter(|(reservation, _)| {
            reservation.window.start < end && Some(&reservation.window.name) != request.reservation.as_ref()
        });
        let node_count = job.allocation.node_count.unwrap_or(1).max(1) as usize;
        let blocking = overlapping.clone().find(|(_, free_count)| *free_count < node_count);
        blocking.or_else(|| overlapping.find(|(reservation, _)| reservation.is_maintenance)).map(|(found, _)| *found)
    }

    /// Whether enough available nodes of `partition` are large enough for the job.
    pub fn has_fitting_nodes(&mut self, job: &Job, partition: &Partition) -> bool {
        let sizes = self.node_sizes.entry(partition.name.clone()).or_insert_with(|| {
            let mut sizes = HashMap::default();
            for node in self.state.nodes.get(&partition.name).into_iter().flatten() {
                *sizes.entry((node.cpus, node.memory)).or_default() += u64::from(node.unavailable_state.is_none());
            }
            sizes
        });
        let node_count = u64::from(job.allocation.node_count.unwrap_or(1).max(1));
        let cpus = u64::from(job.allocation.cpus.unwrap_or(1)).div_ceil(node_count);
        let memory = job.get_memory_per_node().unwrap_or(0) / MIB;
        let fitting = sizes.iter().filter(|((node_cpus, node_memory), _)| *node_cpus >= cpus && *node_memory >= memory);
        fitting.map(|(_, count)| count).sum::<u64>() >= node_count
    }
}

/// Returns the highest CPU count and memory of each partition's nodes.
pub fn list_node_limits(partitions: &HashMap<Text, Vec<Node>>) -> HashMap<Text, Vec<Limit>> {
    let list_limits = |partition: &Text, nodes: &[Node]| {
        let create_limit = |tres: &str, get_size: fn(&Node) -> u64| Limit {
            holder: LimitHolder::Nodes(partition.clone()),
            scope: LimitScope::Node,
            measure: Measure::Tres(tres.into()),
            value: nodes.iter().map(get_size).max().unwrap_or_default(),
            used: 0,
        };
        vec![create_limit("cpu", |node| node.cpus), create_limit("mem", |node| node.memory)]
    };
    partitions.iter().map(|(partition, nodes)| (partition.clone(), list_limits(partition, nodes))).collect()
}

fn get_placement(job: &Job, request: &PendingRequest) -> Placement {
    (job.submission.partition.clone(), request.required_nodes.clone())
}

/// Returns the nodes that the job names, or else those of its partitions.
fn list_candidates(job: &Job, request: &PendingRequest, state: &SchedulerState) -> Vec<Text> {
    let node_lists = match &request.required_nodes {
        Some(list) => vec![list],
        None => list_partitions(job, state).into_iter().map(|partition| &partition.node_list).collect(),
    };
    let mut seen = HashSet::default();
    let names = node_lists.into_iter().flat_map(|list| expand_node_list(list)).map(Text::from);
    names.filter(|name| seen.insert(name.clone())).collect()
}
