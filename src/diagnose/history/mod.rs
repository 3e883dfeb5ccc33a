//! Detects patterns across jobs: a script that keeps failing, a faulty node, and an error that several users share.

mod failure_rate;
mod gpu_reporting;
mod node_burst;
mod node_rate;
mod shared_error;

pub use node_burst::NodeIncident;
pub use node_rate::NodeRateIncident;
pub use shared_error::SharedErrorIncident;

use super::advice::Recommendation;
use super::log::ErrorSubject;
use super::{create_diagnosis, text};
use crate::model::{Allocation, Cause, Diagnosis, Event, EventKind, Exit, Job, JobTimes, Text, Timestamp, format_text};
use crate::util::text::truncate_text;
use foldhash::HashSet;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// What is known of one script, node, user, partition, error or cluster. The first word of its key says which.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct FailureRecord {
    /// By the daemon's clock.
    pub updated_at: Timestamp,
    failures_in_a_row: u32,
    /// The time and user of each failure on a node, at most `MIN_INCIDENT_JOBS` per user.
    failures: Vec<(Timestamp, Text)>,
    /// The time and id of the latest failed jobs on a node.
    failed_jobs: Vec<(Timestamp, Text)>,
    /// The time of the latest failure in the node's open incident.
    incident_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    node_stats: Option<Box<node_rate::NodeStats>>,
    /// Of a user or a partition.
    #[serde(skip_serializing_if = "Option::is_none")]
    rates: Option<Box<failure_rate::FailureRates>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error_stats: Option<Box<shared_error::ErrorStats>>,
    /// The time of a cluster's first recorded error.
    #[serde(skip_serializing_if = "Option::is_none")]
    first_error_at: Option<Timestamp>,
}

#[derive(Default)]
pub struct FailureHistory {
    /// Ordered, so that the records of one kind are a range.
    records: BTreeMap<Text, FailureRecord>,
    changed_keys: HashSet<Text>,
}

impl FailureHistory {
    pub fn restore_record(&mut self, key: Text, record: FailureRecord) {
        self.records.insert(key, record);
    }

    /// Returns the records to store. `None` means that the key is to be deleted.
    pub fn take_changed_records(&mut self) -> Vec<(Text, Option<FailureRecord>)> {
        self.changed_keys.drain().map(|key| (key.clone(), self.records.get(&key).cloned())).collect()
    }

    /// Removes the records that were last updated before `cutoff`.
    pub fn prune_records(&mut self, cutoff: Timestamp) {
        self.changed_keys
            .extend(self.records.extract_if(.., |_, record| record.updated_at < cutoff).map(|(key, _)| key));
    }

    fn upsert_record(&mut self, key: Text, now: Timestamp) -> &mut FailureRecord {
        self.changed_keys.insert(key.clone());
        let record = self.records.entry(key).or_default();
        record.updated_at = now;
        record
    }

    /// Records a diagnosed `event`, whose logs show the error `subject`, and adds advice on other failures to it.
    /// Returns the incidents that it opens.
    pub fn record_event(&mut self, event: &mut Event, subject: Option<&ErrorSubject>, now: Timestamp) -> Vec<Event> {
        self.count_script_failures(event, now);
        let mut incidents = Vec::new();
        if let Some(incident) = self.count_node_failures(event, now) {
            let diagnosis = create_diagnosis(Cause::NodeFailure, text::describe_node_incident(&incident));
            incidents.push(create_incident("", event, Some(incident.node), diagnosis));
        }
        if let Some(incident) = self.update_node_rates(event, now) {
            let diagnosis = create_diagnosis(Cause::NodeFailure, text::describe_node_rate(&incident, &event.job));
            incidents.push(create_incident(" rate", event, Some(incident.node), diagnosis));
        }
        if let Some(incident) = subject.and_then(|subject| self.count_shared_error(event, subject, now)) {
            let diagnosis = create_diagnosis(incident.cause, text::describe_shared_error(&incident));
            incidents.push(create_incident(" error", event, None, diagnosis));
        }
        incidents
    }

    /// Adds advice to a job that failed on a node with an incident. Call it after the entire batch is recorded.
    pub fn add_node_advice(&self, event: &mut Event) {
        let Some(node) = node_burst::find_suspect_node(event) else { return };
        let record = self.records.get(&format_key("node", &event.job, node));
        if record.is_some_and(|record| record.has_open_incident(event.at) || record.has_rate_incident(event.at)) {
            let advice = text::describe_recommendation(&Recommendation::ExcludeNode(node.clone()), &event.job);
            event.advice.insert(0, advice);
        }
    }

    fn count_script_failures(&mut self, event: &mut Event, now: Timestamp) {
        let job = &event.job;
        // Array tasks fail concurrently, not consecutively, and every `sbatch --wrap` is named `wrap`.
        let is_script =
            |script: &&str| job.array_job_id.is_none() && job.submission.batch != Some(false) && *script != "wrap";
        let (Some(user), Some(script)) = (&job.user, job.get_script_key().filter(is_script)) else { return };
        let key = format_key("script", job, format_args!("{user} {}", truncate_text(script, 300)));
        if event.is_failure() {
            let record = self.upsert_record(key, now);
            record.failures_in_a_row = record.failures_in_a_row.saturating_add(1);
            if let failure_count @ 3.. = record.failures_in_a_row {
                let advice = text::describe_recommendation(&Recommendation::RepeatedFailure { failure_count }, job);
                event.advice.push(advice);
            }
        } else if event.kind == EventKind::Completed && self.records.remove(&key).is_some() {
            self.changed_keys.insert(key);
        }
    }
}

/// `id_suffix` distinguishes the incidents that one `event` opens.
fn create_incident(id_suffix: &str, event: &Event, node: Option<Text>, diagnosis: Diagnosis) -> Event {
    let scope = Job {
        cluster: event.job.cluster.clone(),
        allocation: Allocation { nodes: node, ..Allocation::default() },
        times: JobTimes { utc_offset: event.job.times.utc_offset, ..JobTimes::default() },
        ..Job::default()
    };
    Event::new_incident(&format!("{}{id_suffix}", event.id), event.at, scope, diagnosis)
}

fn format_key(kind: &str, job: &Job, name: impl std::fmt::Display) -> Text {
    format_text!("{kind} {} {name}", job.cluster.as_deref().unwrap_or_default())
}

/// Whether the job failed with a cause that points to a faulty node.
fn is_node_error(event: &Event) -> bool {
    let job = &event.job;
    let has_node_cause = match event.get_cause() {
        Some(Cause::NodeFailure | Cause::GpuError | Cause::StorageError | Cause::CommunicationError) => true,
        Some(Cause::GpuUnavailable) => job.allocation.gpus != Some(0),
        Some(Cause::LaunchError) => job.outcome.exit != Some(Exit::NO_OUTPUT_FILE),
        _ => false,
    };
    has_node_cause && (event.is_failure() || event.kind == EventKind::Requeued)
}

/// The name goes into a command for an administrator to paste, and a capture can be forged.
fn is_valid_node_name(node: &str) -> bool {
    node.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}
