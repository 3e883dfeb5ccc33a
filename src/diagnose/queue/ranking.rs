//! Each pending job's position in its partition.

use crate::diagnose::pending::{ReasonClass, match_reason};
use crate::model::scheduler::QueueEntry;
use crate::model::{QueuePosition, Text};
use foldhash::HashMap;
use std::cmp::Reverse;

#[derive(Debug, Default)]
pub struct QueueRanking {
    /// Sorted by id, and each job's positions from the best.
    positions: Vec<Position>,
    partitions: Vec<Text>,
}

#[derive(Debug)]
struct Position {
    id: u32,
    partition_index: usize,
    priority: u64,
    /// The job's own tasks until the queue is sorted, and then the tasks ahead of it.
    task_count: usize,
}

impl QueueRanking {
    /// A job that a limit, a hold or a dependency blocks is ahead of no other.
    pub fn new(entries: impl Iterator<Item = QueueEntry>) -> Self {
        use ReasonClass::{NodesBusy, PartitionNodesUnavailable, Priority, Resources};
        let is_eligible = |entry: &QueueEntry| {
            entry.reason.as_deref().is_none_or(|reason| {
                matches!(match_reason(reason), Some(Priority | Resources | NodesBusy | PartitionNodesUnavailable))
            })
        };
        let mut partitions = Vec::new();
        let mut indices: HashMap<Text, usize> = HashMap::default();
        let mut positions = Vec::new();
        for QueueEntry { id, task_count, priority, partition, .. } in entries.filter(is_eligible) {
            let partition_index = *indices.entry(partition).or_insert_with_key(|partition| {
                partitions.push(partition.clone());
                partitions.len() - 1
            });
            positions.push(Position { id, partition_index, priority, task_count });
        }
        positions.sort_unstable_by_key(|position| (Reverse(position.priority), position.id));
        let mut counts = vec![0usize; partitions.len()];
        for position in &mut positions {
            let count = &mut counts[position.partition_index];
            position.task_count = std::mem::replace(count, count.saturating_add(position.task_count));
        }
        positions.sort_unstable_by_key(|position| (position.id, position.task_count, Reverse(position.priority)));
        Self { positions, partitions }
    }

    /// A job with several partitions gets its best position.
    pub fn find_position(&self, id: &str) -> Option<QueuePosition> {
        let id: u32 = id.parse().ok()?;
        let index = self.positions.partition_point(|position| position.id < id);
        let position = self.positions.get(index).filter(|position| position.id == id)?;
        let partition = self.partitions[position.partition_index].clone();
        Some(QueuePosition { partition, ahead_count: position.task_count })
    }
}
