//! Detects one error that suddenly hits several users, such as a broken module or a full file system.
//!
//! Errors are grouped by a fingerprint, so no text from a log is stored or reported.

use super::{FailureHistory, Recommendation, format_key, is_node_error, text};
use crate::diagnose::log::ErrorSubject;
use crate::model::{Cause, Event, Seconds, Text, Timestamp};
use crate::util::text::{compute_fingerprint, split_headline};
use serde::{Deserialize, Serialize};

const WINDOW: Seconds = Seconds::hours(2);
const MIN_USER_COUNT: usize = 3;
const MAX_HITS: usize = 200;
const MAX_NAMED_JOBS: usize = 5;
/// The time constant of an error's usual rate.
const BASELINE_DECAY: Seconds = Seconds::days(14);
/// The rate in working hours, relative to the mean.
const PEAK_FACTOR: f64 = 2.5;
/// An incident opens if the usual rate gives the observed number of users with less than this probability.
const MAX_PROBABILITY: f64 = 1e-6;
/// An incident closes when its error has not surged for this long.
const INCIDENT_TTL: Seconds = Seconds::hours(24);
/// Owners get advice for this long after the last surge.
const ADVICE_TTL: Seconds = Seconds::hours(6);
/// The captured values that say what is missing or broken.
const SUBJECT_KEYS: [&str; 8] = ["module", "library", "package", "command", "environment", "symbol", "host", "name"];

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ErrorStats {
    /// Each user's first failure within `WINDOW`.
    hits: Vec<Hit>,
    /// The exponentially decayed number of earlier hits, as of `decayed_at`.
    baseline_count: f64,
    decayed_at: Timestamp,
    surged_at: Option<Timestamp>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Hit {
    at: Timestamp,
    user: Text,
    job: Text,
    nodes: Option<Text>,
}

pub struct SharedErrorIncident {
    pub cause: Cause,
    pub public_headline: String,
    pub user_count: usize,
    pub window: Seconds,
    pub job_ids: Vec<Text>,
}

impl ErrorStats {
    fn add_hit(&mut self, hit: Hit) {
        self.baseline_count *= compute_decay((hit.at - self.decayed_at).abs());
        self.decayed_at = hit.at;
        self.baseline_count += self.hits.extract_if(.., |other| (hit.at - other.at).abs() > WINDOW).count() as f64;
        if self.hits.len() < MAX_HITS && self.hits.iter().all(|other| other.user != hit.user) {
            self.hits.push(hit);
        }
    }

    /// `observed_time` is how long the cluster's errors have been recorded.
    fn is_surging(&self, observed_time: Seconds) -> bool {
        let baseline_time = BASELINE_DECAY.as_f64() * (1.0 - compute_decay((observed_time - WINDOW).max(WINDOW)));
        let expected_count = PEAK_FACTOR * self.baseline_count * WINDOW.as_f64() / baseline_time;
        // Beyond the mean, a Poisson tail is close to its first term.
        let log_probability: f64 = (1..=self.hits.len()).map(|count| (expected_count / count as f64).ln()).sum();
        self.hits.len() >= MIN_USER_COUNT
            && self.hits.len() as f64 > expected_count
            && log_probability - expected_count < MAX_PROBABILITY.ln()
    }

    fn has_surged_within(&self, time: Seconds, at: Timestamp) -> bool {
        self.surged_at.is_some_and(|surged_at| (at - surged_at).abs() < time)
    }
}

impl FailureHistory {
    pub(super) fn count_shared_error(
        &mut self,
        event: &Event,
        subject: &ErrorSubject,
        now: Timestamp,
    ) -> Option<SharedErrorIncident> {
        let job = &event.job;
        let key = format_error_key(event, subject)?;
        let first_error_at =
            self.upsert_record(format_key("cluster", job, ""), now).first_error_at.get_or_insert(event.at);
        let observed_time = event.at - *first_error_at;
        let stats = self.upsert_record(key, now).error_stats.get_or_insert_default();
        let nodes = job.allocation.nodes.clone();
        stats.add_hit(Hit { at: event.at, user: job.user.clone()?, job: job.get_label(), nodes });
        // That is a node's incident.
        let is_local = is_node_error(event) && stats.hits.iter().all(|hit| hit.nodes == job.allocation.nodes);
        if is_local || !stats.is_surging(observed_time) {
            return None;
        }
        let is_open = stats.has_surged_within(INCIDENT_TTL, event.at);
        stats.surged_at = Some(event.at);
        if is_open {
            return None;
        }
        Some(SharedErrorIncident {
            cause: subject.cause,
            public_headline: get_public_headline(event)?.into(),
            user_count: stats.hits.len(),
            window: WINDOW,
            job_ids: stats.hits.iter().take(MAX_NAMED_JOBS).map(|hit| hit.job.clone()).collect(),
        })
    }

    /// Adds advice to a job whose error has an open incident. Call it after the entire batch is recorded.
    pub fn add_error_advice(&self, event: &mut Event, subject: &ErrorSubject) {
        let record = format_error_key(event, subject).and_then(|key| self.records.get(&key));
        if let Some(stats) = record.and_then(|record| record.error_stats.as_ref())
            && stats.has_surged_within(ADVICE_TTL, event.at)
        {
            let other_user_count = stats.hits.len().max(MIN_USER_COUNT) - 1;
            let advice = text::describe_recommendation(&Recommendation::SharedError { other_user_count }, &event.job);
            event.advice.insert(0, advice);
        }
    }
}

fn compute_decay(time: Seconds) -> f64 {
    (-time.as_f64() / BASELINE_DECAY.as_f64()).exp()
}

fn get_public_headline(event: &Event) -> Option<&str> {
    let diagnosis = event.diagnosis.as_ref()?;
    Some(diagnosis.public.as_ref().map_or(diagnosis.summary.headline(), |text| split_headline(&text.summary).0))
}

/// `None` unless the job failed with an error that a change to the cluster can cause.
fn format_error_key(event: &Event, subject: &ErrorSubject) -> Option<Text> {
    use Cause::*;
    if !event.is_failure() {
        return None;
    }
    let identity = match subject.cause {
        // Each program words these differently, and names its own file.
        DiskFull | StorageError => String::new(),
        CommandNotFound | PermissionDenied | BadInterpreter | MissingLibrary | MissingPackage | EnvironmentSetup
        | FileNotFound | GpuUnavailable | GpuError | CommunicationError | NetworkError | Authentication
        | ContainerError | LaunchError => identify_subject(subject, event.job.user.as_ref()?),
        _ => return None,
    };
    let fingerprint = compute_fingerprint(&[get_public_headline(event)?.as_bytes(), identity.as_bytes()]);
    Some(format_key("error", &event.job, fingerprint))
}

/// Returns what the error concerns, without the parts that differ between jobs.
fn identify_subject(subject: &ErrorSubject, user: &str) -> String {
    let is_about_file = matches!(subject.cause, Cause::FileNotFound | Cause::PermissionDenied);
    let path = if is_about_file { subject.values.get("path") } else { None };
    if let Some(value) = SUBJECT_KEYS.iter().find_map(|&key| subject.values.get(key)).or(path) {
        return value.clone();
    }
    subject.message.replace(user, "").replace(|character: char| character.is_ascii_digit(), "")
}
