//! Records which nodes and GPU types report utilization. Elsewhere, Slurm's zero may mean "not measured".

use super::{FailureHistory, format_key};
use crate::model::{Job, Timestamp, nodes};
use crate::util::time::HOUR;

impl FailureHistory {
    /// Learns from the GPU usage of `job`, or sets its `is_measured` if that usage is zero.
    pub fn observe_gpu_usage(&mut self, job: &mut Job, now: Timestamp) {
        let Some(usage) = &job.usage.gpu else { return };
        let type_key = job.allocation.gpu_type.as_ref().map(|name| format_key("gpu-type", job, name));
        let node_names = nodes::expand_node_list(job.allocation.nodes.as_deref().unwrap_or_default());
        let node_keys: Vec<_> = node_names.iter().map(|node| format_key("gpu-node", job, node)).collect();
        if usage.has_utilization() {
            // A sum over several nodes does not show which of them report.
            let node_key = if node_keys.len() == 1 { node_keys.into_iter().next() } else { None };
            for key in type_key.into_iter().chain(node_key) {
                if self.records.get(&key).is_none_or(|record| now - record.updated_at > HOUR) {
                    self.upsert_record(key, now);
                }
            }
        } else if let Some(usage) = &mut job.usage.gpu {
            usage.is_measured = type_key.is_some_and(|key| self.records.contains_key(&key))
                || (!node_keys.is_empty() && node_keys.iter().all(|key| self.records.contains_key(key)));
        }
    }
}
