//! Detects a node whose jobs fail far more often than its peers', over up to 28 days.
//!
//! The score is a log-likelihood ratio: "since one of its recent failures, the node has killed a fraction of its jobs" against
//! "each job failed with the probability of its user and partition". One user's contribution is capped.

use super::failure_rate::{ANY_CAUSE, NODE_CAUSE, PerClass};
use super::{FailureHistory, FailureRecord, format_key, is_node_error, is_valid_node_name};
use crate::model::{Cause, Event, EventKind, Job, Seconds, Text, Timestamp, nodes};
use crate::util::time::DAY;
use foldhash::HashSet;
use serde::{Deserialize, Serialize};

const WINDOW: Seconds = Seconds::days(28);
const MIN_SCORE: f32 = 12.0;
/// An incident therefore needs three users.
const MAX_USER_SCORE: f32 = 4.5;
const KILLED_FRACTIONS: [f32; 5] = [0.05, 0.12, 0.25, 0.5, 0.85];
/// A user's further failures on a node within this time are not counted: a failing array reuses the slots that it frees.
const REPEAT_INTERVAL: Seconds = Seconds::hours(1);
const MAX_FAILURES: usize = 32;
/// A wider job says little about any one of its nodes.
const MAX_JOB_NODES: usize = 16;
const MIN_PEER_JOBS: usize = 10;
const MIN_RATE_RATIO: f64 = 2.0;
const MAX_NAMED_JOBS: usize = 8;
/// A node is reported at most once in this time.
const INCIDENT_TTL: Seconds = Seconds::days(7);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeStats {
    /// That of its latest job.
    partition: Text,
    job_count: u64,
    days: Vec<DayCounts>,
    /// The latest failures, oldest first.
    failures: PerClass<Vec<Failure>>,
    reported_at: Option<Timestamp>,
}

/// The start of a day, and its numbers of jobs and failures.
type DayCounts = (Timestamp, u32, PerClass<u32>);

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Failure {
    at: Timestamp,
    user: Text,
    job: Text,
    /// The probability of this failure on a healthy node.
    probability: f32,
    /// The node's `job_count` before this job.
    index: u64,
}

/// The failures of `class` from `start_index` on, and their score.
#[derive(Clone, Copy)]
struct ScoredRange {
    score: f32,
    class: usize,
    start_index: usize,
}

pub struct NodeRateIncident {
    pub node: Text,
    pub partition: Text,
    pub since: Timestamp,
    pub has_node_causes: bool,
    pub job_count: usize,
    pub failure_count: usize,
    pub user_count: usize,
    pub peer_rate: f64,
    pub job_ids: Vec<Text>,
}

impl NodeStats {
    /// Returns whether the job was counted as a failure.
    fn add_job(&mut self, event: &Event, has_failed: PerClass<bool>, probabilities: PerClass<f32>) -> bool {
        let at = event.at;
        let user = event.job.user.clone().unwrap_or_default();
        let is_repeat = |failure: &Failure| failure.user == user && (at - failure.at).abs() < REPEAT_INTERVAL;
        if has_failed[ANY_CAUSE] && self.failures[ANY_CAUSE].iter().any(is_repeat) {
            return false;
        }
        self.partition = event.job.submission.partition.clone().unwrap_or_default();
        let day = get_day_start(at);
        let day_index = self.days.iter().rposition(|&(start, ..)| start == day).unwrap_or_else(|| {
            self.days.retain(|&(start, ..)| (day - start).abs() <= WINDOW);
            self.days.push((day, 0, [0; 2]));
            self.days.len() - 1
        });
        let (_, job_count, failure_counts) = &mut self.days[day_index];
        *job_count += 1;
        for class in [ANY_CAUSE, NODE_CAUSE].into_iter().filter(|&class| has_failed[class]) {
            failure_counts[class] += 1;
            let failures = &mut self.failures[class];
            failures.retain(|failure| (at - failure.at).abs() < WINDOW);
            if failures.len() == MAX_FAILURES {
                failures.remove(0);
            }
            let job = event.job.get_label();
            failures.push(Failure {
                at,
                user: user.clone(),
                job,
                probability: probabilities[class],
                index: self.job_count,
            });
        }
        self.job_count += 1;
        has_failed[ANY_CAUSE]
    }

    fn find_best_range(&self, class: usize) -> ScoredRange {
        let failures = &self.failures[class];
        let mut best = ScoredRange { score: 0.0, class, start_index: 0 };
        // Each user's score is accumulated at the index of their first failure.
        let find_user_index =
            |failure: &Failure| failures.iter().take_while(|other| other.user != failure.user).count();
        let user_indices: Vec<_> = failures.iter().map(find_user_index).collect();
        for fraction in KILLED_FRACTIONS {
            let mut user_scores = vec![0.0; failures.len()];
            let mut failure_score = 0.0;
            for (start_index, failure) in failures.iter().enumerate().rev() {
                let user_score = &mut user_scores[user_indices[start_index]];
                let gain = (1.0 - fraction + fraction / failure.probability).ln().min(MAX_USER_SCORE - *user_score);
                *user_score += gain;
                failure_score += gain;
                let success_count =
                    (self.job_count - failure.index).saturating_sub((failures.len() - start_index) as u64);
                let score = failure_score + success_count as f32 * (1.0 - fraction).ln();
                if score > best.score {
                    best = ScoredRange { score, class, start_index };
                }
            }
        }
        best
    }
}

impl FailureRecord {
    pub(super) fn has_rate_incident(&self, at: Timestamp) -> bool {
        let reported_at = self.node_stats.as_ref().and_then(|stats| stats.reported_at);
        reported_at.is_some_and(|reported_at| (at - reported_at).abs() < INCIDENT_TTL)
    }
}

impl FailureHistory {
    pub(super) fn update_node_rates(&mut self, event: &Event, now: Timestamp) -> Option<NodeRateIncident> {
        let job = &event.job;
        let has_failed = classify_outcome(event)?;
        let node_names = list_counted_nodes(job)?;
        let probabilities = self.update_failure_rates(job, has_failed, now)?;
        let keys: Vec<_> = node_names.iter().map(|node| format_key("node", job, node)).collect();
        // A node that is known to be faulty explains the outcome.
        if keys.iter().filter_map(|key| self.records.get(key)).any(|record| record.has_rate_incident(event.at)) {
            return None;
        }
        let mut candidates = Vec::new();
        for (node, key) in node_names.iter().zip(keys) {
            let record = self.upsert_record(key, now);
            let is_reported = record.has_open_incident(event.at);
            let stats = record.node_stats.get_or_insert_default();
            if stats.add_job(event, has_failed, probabilities) && !is_reported {
                let classes = [ANY_CAUSE, NODE_CAUSE].into_iter().filter(|&class| has_failed[class]);
                candidates.extend(classes.map(|class| (node, stats.find_best_range(class))));
            }
        }
        let &(node, range) = candidates.iter().max_by(|(_, left), (_, right)| left.score.total_cmp(&right.score))?;
        // Nodes that have failed only together cannot be distinguished.
        let has_rival =
            candidates.iter().any(|&(other, other_range)| other != node && other_range.score > range.score - 1.0);
        if range.score < MIN_SCORE || has_rival {
            return None;
        }
        self.open_rate_incident(event, node, range)
    }

    fn open_rate_incident(&mut self, event: &Event, node: &str, range: ScoredRange) -> Option<NodeRateIncident> {
        let key = format_key("node", &event.job, node);
        let stats = self.records.get(&key)?.node_stats.as_ref()?;
        let failures = &stats.failures[range.class][range.start_index..];
        let first = failures.first()?;
        let job_count = (stats.job_count - first.index) as usize;
        let peer_rate = [first.at, event.at - WINDOW]
            .into_iter()
            .find_map(|since| self.compute_peer_rate(&event.job, &key, range.class, since))?;
        if (failures.len() as f64) < MIN_RATE_RATIO * peer_rate * job_count as f64 {
            return None;
        }
        let job_ids: Vec<_> = failures.iter().map(|failure| failure.job.clone()).collect();
        let incident = NodeRateIncident {
            node: node.into(),
            partition: stats.partition.clone(),
            since: first.at,
            has_node_causes: range.class == NODE_CAUSE,
            job_count,
            failure_count: failures.len(),
            user_count: failures.iter().map(|failure| &failure.user).collect::<HashSet<_>>().len(),
            peer_rate,
            job_ids: job_ids[job_ids.len().saturating_sub(MAX_NAMED_JOBS)..].to_vec(),
        };
        self.discard_failures(&event.job, &job_ids);
        let stats = NodeStats { reported_at: Some(event.at), ..NodeStats::default() };
        self.records.get_mut(&key)?.node_stats = Some(Box::new(stats));
        Some(incident)
    }

    /// Returns the failure rate on the nodes of `job`'s partition other than `node_key`, if they have run enough jobs.
    fn compute_peer_rate(&self, job: &Job, node_key: &Text, class: usize, since: Timestamp) -> Option<f64> {
        let prefix = format_key("node", job, "");
        let peers = self.records.range(prefix.clone()..).take_while(|(key, _)| key.starts_with(prefix.as_str()));
        let days = peers
            .filter(|&(key, _)| key != node_key)
            .filter_map(|(_, record)| record.node_stats.as_ref())
            .filter(|stats| Some(&stats.partition) == job.submission.partition.as_ref())
            .flat_map(|stats| &stats.days)
            .filter(|&&(start, ..)| start >= get_day_start(since));
        let job_count: usize = days.clone().map(|&(_, job_count, _)| job_count as usize).sum();
        let failure_count: f64 = days.map(|(.., failure_counts)| f64::from(failure_counts[class])).sum();
        (job_count >= MIN_PEER_JOBS).then(|| failure_count / job_count as f64)
    }

    /// Removes `job_ids` from the evidence against every node of `job`'s cluster, once one node explains them.
    fn discard_failures(&mut self, job: &Job, job_ids: &[Text]) {
        let prefix = format_key("node", job, "");
        for (key, record) in
            self.records.range_mut(prefix.clone()..).take_while(|(key, _)| key.starts_with(prefix.as_str()))
        {
            for failures in record.node_stats.iter_mut().flat_map(|stats| &mut stats.failures) {
                if failures.extract_if(.., |failure| job_ids.contains(&failure.job)).count() > 0 {
                    self.changed_keys.insert(key.clone());
                }
            }
        }
    }
}

fn get_day_start(time: Timestamp) -> Timestamp {
    time - (time - Timestamp::EPOCH) % DAY
}

/// Returns whether the job failed, or `None` if its outcome does not depend on the health of its nodes.
fn classify_outcome(event: &Event) -> Option<PerClass<bool>> {
    use Cause::{BadArguments, Cancelled, OutOfMemory, Preempted, SyntaxError, TimeLimit};
    match event.get_cause() {
        _ if is_node_error(event) => Some([true, true]),
        Some(BadArguments | Cancelled | OutOfMemory | Preempted | SyntaxError | TimeLimit) => None,
        _ if event.is_failure() => Some([true, false]),
        _ => (event.kind == EventKind::Completed).then_some([false, false]),
    }
}

fn list_counted_nodes(job: &Job) -> Option<Vec<String>> {
    if job.outcome.failed_node.is_none() && job.allocation.node_count > Some(MAX_JOB_NODES as u32) {
        return None;
    }
    let names = nodes::expand_node_list(job.outcome.failed_node.as_ref().or(job.allocation.nodes.as_ref())?);
    (names.len() <= MAX_JOB_NODES && names.iter().all(|name| is_valid_node_name(name))).then_some(names)
}
