//! The summary that Jobstats writes to a job's `AdminComment`: `JS1:`, then gzipped JSON in base64.

use crate::model::{FULL_UTILIZATION, GpuUsage, JobstatsSummary};
use base64::Engine;
use serde::Deserialize;
use std::collections::BTreeMap;
use std::io::Read;

/// Enough for about 3,000 nodes. A longer document is truncated, and so is invalid JSON.
const MAX_JSON_BYTES: u64 = 1 << 20;

#[derive(Deserialize)]
struct JobstatsPayload {
    nodes: BTreeMap<String, NodeSummary>,
}

/// The maps are keyed by the GPU's index.
#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeSummary {
    gpu_utilization: BTreeMap<String, f64>,
    gpu_used_memory: BTreeMap<String, f64>,
}

/// `None` for any other comment, and for a summary that lacks a GPU's utilization.
pub fn parse_gpu_usage(admin_comment: &str) -> Option<GpuUsage> {
    let compressed = base64::engine::general_purpose::STANDARD.decode(admin_comment.strip_prefix("JS1:")?).ok()?;
    let mut json = Vec::new();
    flate2::read::GzDecoder::new(&compressed[..]).take(MAX_JSON_BYTES).read_to_end(&mut json).ok()?;
    let JobstatsPayload { nodes } = serde_json::from_slice(&json).ok()?;
    let utilizations: Vec<f64> = nodes.values().flat_map(|node| node.gpu_utilization.values().copied()).collect();
    let is_complete = nodes.values().all(|node| node.gpu_utilization.len() >= node.gpu_used_memory.len());
    let is_valid = utilizations.iter().all(|mean| (0.0..=f64::from(FULL_UTILIZATION)).contains(mean));
    if utilizations.is_empty() || !is_complete || !is_valid {
        return None;
    }
    let memory: f64 = nodes.values().flat_map(|node| node.gpu_used_memory.values()).sum();
    let jobstats = JobstatsSummary {
        gpu_count: utilizations.len() as u32,
        used_count: utilizations.iter().filter(|&&mean| mean > 0.0).count() as u32,
        mean_utilization: utilizations.iter().sum(),
    };
    let peak_memory = Some(memory as u64).filter(|bytes| (1..1 << 60).contains(bytes));
    Some(GpuUsage { jobstats: Some(jobstats), peak_memory, ..GpuUsage::default() })
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;

    fn encode_comment(json: &str) -> String {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(json.as_bytes()).unwrap();
        format!("JS1:{}", base64::engine::general_purpose::STANDARD.encode(encoder.finish().unwrap()))
    }

    const JSON: &str = r#"{"gpus": 3, "nodes": {"a": {"gpu_utilization": {"0": 80.5, "1": 0}},
        "b": {"cpus": 4, "gpu_utilization": {"3": 10}, "gpu_used_memory": {"3": 1024}}}}"#;

    #[test]
    fn gpus_of_all_nodes_are_summed() {
        let usage = parse_gpu_usage(&encode_comment(JSON)).unwrap();
        assert_eq!(usage.jobstats, Some(JobstatsSummary { gpu_count: 3, used_count: 2, mean_utilization: 90.5 }));
        assert_eq!(usage.peak_memory, Some(1024));
    }

    #[test]
    fn unusable_comments_are_ignored() {
        let oversized = encode_comment(&(" ".repeat(MAX_JSON_BYTES as usize) + JSON));
        let incomplete = encode_comment(&JSON.replace(r#""gpu_utilization": {"3": 10},"#, ""));
        let negative = encode_comment(&JSON.replace("80.5", "-1"));
        for comment in
            ["JS1:Short", "JS1:None", "moved", &encode_comment(JSON)[..40], &oversized, &incomplete, &negative]
        {
            assert_eq!(parse_gpu_usage(comment), None);
        }
    }
}
