//! Detects an acute node failure: several users' jobs fail on one node within minutes.

use super::{FailureHistory, FailureRecord, format_key, is_node_error, is_valid_node_name};
use crate::model::{Cause, Event, Seconds, State, Text, Timestamp};
use foldhash::HashSet;

/// An incident opens when this many jobs, of at least two users, fail on one node within [`WINDOW`].
const MIN_INCIDENT_JOBS: usize = 3;
const WINDOW: Seconds = Seconds::minutes(30);
const MAX_NAMED_JOBS: usize = 5;
/// An incident closes when its node has had no failure for this long.
const INCIDENT_TTL: Seconds = Seconds::hours(6);

/// The failures on one node that opened an incident.
pub struct NodeIncident {
    pub node: Text,
    pub is_down: bool,
    pub latest_cause: Cause,
    pub job_count: usize,
    pub user_count: usize,
    pub window: Seconds,
    pub job_ids: Vec<Text>,
}

impl FailureRecord {
    pub(super) fn has_open_incident(&self, at: Timestamp) -> bool {
        self.incident_at.is_some_and(|incident_at| (at - incident_at).abs() < INCIDENT_TTL)
    }

    fn add_node_failure(&mut self, at: Timestamp, user: Text, job_id: Text) {
        let is_in_window = |(time, _): &(Timestamp, Text)| (at - *time).abs() <= WINDOW;
        self.failures.retain(is_in_window);
        let is_same_user = |(_, other): &(Timestamp, Text)| *other == user;
        if self.failures.iter().filter(|failure| is_same_user(failure)).count() >= MIN_INCIDENT_JOBS
            && let Some(oldest) = self.failures.iter().position(is_same_user)
        {
            self.failures.remove(oldest);
        }
        self.failures.push((at, user));
        self.failed_jobs.retain(is_in_window);
        if self.failed_jobs.len() >= MAX_NAMED_JOBS {
            self.failed_jobs.remove(0);
        }
        self.failed_jobs.push((at, job_id));
    }
}

impl FailureHistory {
    pub(super) fn count_node_failures(&mut self, event: &Event, now: Timestamp) -> Option<NodeIncident> {
        let job = &event.job;
        let node = find_suspect_node(event)?;
        // Slurm gives these states only after it has set the node DOWN.
        let is_down =
            matches!(job.outcome.requeued_as.as_ref().unwrap_or(&job.state), State::NodeFail | State::BootFail);
        let key = format_key("node", job, node);
        let record = self.upsert_record(key.clone(), now);
        record.add_node_failure(event.at, job.user.clone()?, job.get_label());
        if record.incident_at.is_some_and(|at| event.at - at < INCIDENT_TTL) {
            record.incident_at = Some(event.at);
            return None;
        }
        let users = self.records.get(&key)?.failures.iter().map(|(_, user)| user);
        let users: Vec<_> = users.filter(|user| is_down || !self.is_user_failing_elsewhere(job, user)).collect();
        let job_count = users.len();
        let user_count = users.into_iter().collect::<HashSet<_>>().len();
        if user_count < 2 || job_count < MIN_INCIDENT_JOBS {
            return None;
        }
        let record = self.records.get_mut(&key)?;
        record.incident_at = Some(event.at);
        Some(NodeIncident {
            node: node.clone(),
            is_down,
            latest_cause: event.get_cause()?,
            job_count,
            user_count,
            window: WINDOW,
            job_ids: record.failed_jobs.iter().map(|(_, id)| id.clone()).collect(),
        })
    }
}

/// Returns the node that a job failed on, if a faulty node can produce the diagnosed cause.
pub(super) fn find_suspect_node(event: &Event) -> Option<&Text> {
    event.job.get_suspect_node().filter(|node| is_node_error(event) && is_valid_node_name(node))
}
