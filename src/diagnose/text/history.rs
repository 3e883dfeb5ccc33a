//! Text for the incidents that a history of jobs shows.

use super::{create_text, format_percentage};
use crate::diagnose::history::{NodeIncident, NodeRateIncident, SharedErrorIncident};
use crate::model::{DiagnosisText, Job, Text};
use crate::util::text::{format_count, format_duration, quote_code};

pub fn describe_node_incident(incident: &NodeIncident) -> DiagnosisText {
    let node = &incident.node;
    let failures = format!(
        "At least {} of {} failed on it within {}",
        format_count(incident.job_count, "job"),
        format_count(incident.user_count, "user"),
        format_duration(incident.window)
    );
    let job_ids = format_job_ids(&incident.job_ids);
    if incident.is_down {
        return create_text(
            format!("Node {} went down. {failures}: {job_ids}.", quote_code(node)),
            format!(
                "Slurm starts no job on a node that is DOWN. {} shows its state and the reason.",
                quote_code(&format!("scontrol show node {node}"))
            ),
        );
    }
    create_text(
        format!(
            "Node {} is killing jobs. {failures}, from causes that a node can produce; the latest was {}. The jobs include {job_ids}.",
            quote_code(node),
            quote_code(incident.latest_cause.as_str())
        ),
        write_drain_hint(node),
    )
}

/// `job` gives the cluster's UTC offset.
pub fn describe_node_rate(incident: &NodeRateIncident, job: &Job) -> DiagnosisText {
    let summary = format!(
        "Jobs fail on node {} far more often than on its peers. Since {}, {} of {} on it have failed{} ({}), across at least {}. On the other nodes of partition {} the rate is {}. The jobs include {}. These counts omit the failures that a user's other jobs explain.",
        quote_code(&incident.node),
        job.format_local_time(incident.since),
        incident.failure_count,
        format_count(incident.job_count, "job"),
        if incident.has_node_causes { " from causes that a node can produce" } else { "" },
        format_percentage(incident.failure_count as f64 / incident.job_count as f64),
        format_count(incident.user_count, "user"),
        quote_code(&incident.partition),
        format_percentage(incident.peer_rate),
        format_job_ids(&incident.job_ids)
    );
    create_text(summary, write_drain_hint(&incident.node))
}

pub fn describe_shared_error(incident: &SharedErrorIncident) -> DiagnosisText {
    let summary = format!(
        "Jobs of {} are failing with the same error. {}. That many users within {} is far above this error's usual rate. The jobs include {}.",
        format_count(incident.user_count, "user"),
        incident.public_headline,
        format_duration(incident.window),
        format_job_ids(&incident.job_ids)
    );
    let hint = "Look for a recent change to a module, a file system or a service. As root, `jobherald why JOB` quotes the error.";
    create_text(summary, hint)
}

fn write_drain_hint(node: &str) -> String {
    let command = quote_code(&format!("scontrol update NodeName={node} State=DRAIN Reason=failing"));
    format!("Check the node. To keep jobs off it, run {command}.")
}

fn format_job_ids(ids: &[Text]) -> String {
    ids.iter().map(|id| quote_code(id)).collect::<Vec<_>>().join(", ")
}
