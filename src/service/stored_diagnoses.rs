//! The diagnoses that a watcher has stored, from the caller's own store or the site watcher's socket.

use super::{DiagnosisQuery, JobSelector, Principal, ServiceRequest};
use crate::context::AppContext;
use crate::model::{Advice, AdviceKind, Event, Job, LogStatus};
use crate::store::Store;
use foldhash::HashMap;
use std::sync::Arc;
use std::time::Duration;

/// `why` works without a watcher, so it does not wait long for one that is blocked.
const QUERY_TIMEOUT: Duration = Duration::from_secs(10);

pub struct StoredDiagnoses {
    pub context: Arc<AppContext>,
    /// Empty for any cluster.
    pub clusters: Vec<String>,
}

impl StoredDiagnoses {
    /// Returns the latest stored event of the job, or of each of its tasks. Errors are logged as warnings.
    pub async fn load_events(&self, selector: JobSelector) -> Vec<Event> {
        let query = DiagnosisQuery { selector, clusters: self.clusters.clone() };
        let context = self.context.clone();
        let task = tokio::task::spawn_blocking(move || query_watchers(query, &context));
        let Ok(Ok(mut events)) = tokio::time::timeout(QUERY_TIMEOUT, task).await else {
            tracing::warn!("the watcher's stored diagnosis was not read within {} s", QUERY_TIMEOUT.as_secs());
            return Vec::new();
        };
        if let [event] = &mut events[..] {
            let text = format!("A watcher recorded this on {}.", event.job.format_local_time(event.at));
            event.advice.push(Advice { kind: AdviceKind::History, text });
        }
        events
    }

    /// Replaces each of the job `id`'s `events` from Slurm with the stored event of the same run, if that has more facts.
    pub async fn restore_diagnoses(&self, id: &str, events: &mut [Event]) {
        if !events.iter().any(may_lack_facts) {
            return;
        }
        let stored = self.load_events(JobSelector::Id(id.into())).await;
        let mut stored: HashMap<_, _> = stored.into_iter().map(|event| (event.job.get_label(), event)).collect();
        for event in events {
            if let Some(stored) = stored.remove(&event.job.get_label())
                && stored.kind == event.kind
                && is_same_run(&stored.job, &event.job)
                && has_more_facts(&stored, event)
            {
                *event = stored;
            }
        }
    }
}

/// The site's watcher reads logs that the caller's own cannot, so it is queried unless the own one read them all.
fn query_watchers(query: DiagnosisQuery, context: &AppContext) -> Vec<Event> {
    let config = &context.config;
    let log_error = |error: anyhow::Error| {
        tracing::warn!("cannot read the watcher's stored diagnosis: {error:#}");
        Vec::new()
    };
    let is_readable = std::fs::read_dir(&config.state_dir).is_ok();
    let query_store = || match Store::open(&config.state_dir)? {
        Some(store) => Ok(query.load_events(&store, &Principal::Operator)?),
        None => Ok(Vec::new()),
    };
    let own_events = if is_readable { query_store().unwrap_or_else(log_error) } else { Vec::new() };
    if !own_events.is_empty() && own_events.iter().all(|event| event.kind.is_terminal() && is_log_read(event)) {
        return own_events;
    }
    let Some(response) = ServiceRequest::Diagnosis(query).send_to_socket(config) else { return own_events };
    let site_events: Vec<Event> = response.and_then(|json| Ok(serde_json::from_str(&json)?)).unwrap_or_else(log_error);
    if site_events.is_empty() { own_events } else { site_events }
}

fn is_log_read(event: &Event) -> bool {
    event.job.files.log_status == Some(LogStatus::Read)
}

fn get_evidence_text(event: &Event) -> Option<&str> {
    Some(&event.diagnosis.as_ref()?.evidence.as_ref()?.text)
}

/// False if the diagnosis quotes a log that no other job writes to, or if the job has yet to run.
fn may_lack_facts(event: &Event) -> bool {
    let evidence = event.diagnosis.as_ref().and_then(|diagnosis| diagnosis.evidence.as_ref());
    let has_own_evidence = evidence.is_some_and(|evidence| event.job.is_identified_by(&evidence.path));
    if event.kind.is_terminal() {
        !has_own_evidence || event.job.submission.command.is_none()
    } else {
        event.job.has_run() && !is_log_read(event)
    }
}

fn is_same_run(left: &Job, right: &Job) -> bool {
    let has_same_time = if left.has_run() && right.has_run() {
        left.times.start == right.times.start
    } else {
        left.times.submit == right.times.submit
    };
    has_same_time && left.user == right.user && left.state == right.state
}

fn has_more_facts(stored: &Event, current: &Event) -> bool {
    // Accounting lacks some of the controller's fields.
    let has_lost_details = current.job.submission.command.is_none() && stored.job.submission.command.is_some();
    let get_finding_count = |event: &Event| event.diagnosis.as_ref().map_or(0, |diagnosis| diagnosis.findings.len());
    match (is_log_read(stored), is_log_read(current)) {
        (true, false) => true,
        (false, true) => false,
        (false, false) => has_lost_details && stored.kind.is_terminal(),
        (true, true) if get_evidence_text(stored) == get_evidence_text(current) => {
            has_lost_details && get_finding_count(stored) > get_finding_count(current)
        }
        // The log has changed. Only a log with this job's id in its name can have been completed by late output.
        (true, true) => {
            let evidence = current.diagnosis.as_ref().and_then(|diagnosis| diagnosis.evidence.as_ref());
            !evidence.is_some_and(|evidence| current.job.is_identified_by(&evidence.path))
        }
    }
}
