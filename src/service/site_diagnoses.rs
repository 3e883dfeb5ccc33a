//! Fetches diagnoses from the site's watcher for a coordinator's own watcher, which cannot read other users' logs.

use super::principal::Roles;
use super::{DiagnosisQuery, JobSelector, ServiceRequest};
use crate::context::AppContext;
use crate::inspect::LogResult;
use crate::model::{Cause, Event, EventKind, Job, LogStatus, Seconds, Text, Timestamp, Visibility};
use crate::pipeline::SiteDiagnoses;
use foldhash::HashMap;
use serde::de::DeserializeOwned;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

/// How long after a job's end the site's watcher may still be about to poll it: twice the default interval.
const POLL_TIMEOUT: Seconds = Seconds::minutes(1);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(5);
/// With more failed tasks than this, their whole array is queried at once.
const MAX_TASK_QUERIES: usize = 20;

struct Lookup {
    id: u64,
    job: Job,
    deadline: Instant,
}

/// `None` for the site's own watcher.
pub fn start_site_diagnoses(context: &Arc<AppContext>) -> Option<SiteDiagnoses> {
    if context.config.serves_socket() {
        return None;
    }
    let (request_sender, requests) = unbounded_channel();
    let (responses, response_receiver) = unbounded_channel();
    tokio::spawn(serve_lookups(context.clone(), requests, responses));
    Some(SiteDiagnoses::new(request_sender, response_receiver))
}

async fn serve_lookups(
    context: Arc<AppContext>,
    mut requests: UnboundedReceiver<(u64, Job)>,
    responses: UnboundedSender<(u64, LogResult)>,
) {
    let mut lookups = Vec::new();
    loop {
        let mut received = Vec::new();
        tokio::select! {
            count = requests.recv_many(&mut received, usize::MAX) => if count == 0 { return },
            () = tokio::time::sleep(RETRY_INTERVAL), if !lookups.is_empty() => {}
        }
        let now = context.clock.now();
        lookups.extend(received.into_iter().map(|(id, job)| Lookup { id, deadline: compute_deadline(&job, now), job }));
        let context = context.clone();
        let responses = responses.clone();
        let run_attempt = move || {
            let respond = |id, result| drop(responses.send((id, result)));
            answer_lookups(lookups, &context, respond)
        };
        let Ok(remaining) = tokio::task::spawn_blocking(run_attempt).await else { return };
        lookups = remaining;
    }
}

fn compute_deadline(job: &Job, now: Timestamp) -> Instant {
    Instant::now() + (job.times.end.unwrap_or(now).min(now) + POLL_TIMEOUT - now).to_duration()
}

/// Returns the lookups to retry. The others are answered, at worst with the status that the log is another user's.
fn answer_lookups(lookups: Vec<Lookup>, context: &AppContext, respond: impl Fn(u64, LogResult)) -> Vec<Lookup> {
    let roles: Roles = query_site(ServiceRequest::Roles, context).unwrap_or_default();
    let mut by_parent = HashMap::<Text, Vec<Lookup>>::default();
    for lookup in lookups {
        if roles.may_cover_account(lookup.job.submission.account.as_deref()) {
            by_parent.entry(lookup.job.get_parent_id().clone()).or_default().push(lookup);
        } else {
            respond(lookup.id, LogStatus::OtherUser.into());
        }
    }
    let mut remaining = Vec::new();
    let mut is_responding = true;
    for (parent_id, lookups) in by_parent {
        let events = if is_responding { fetch_failures(parent_id, &lookups, context) } else { None };
        is_responding = events.is_some();
        let mut events = events.unwrap_or_default();
        for lookup in lookups {
            match events.remove(&lookup.job.get_label()).filter(|event| is_same_run(&event.job, &lookup.job)) {
                Some(event) => respond(lookup.id, create_log_result(event)),
                None if is_responding && Instant::now() < lookup.deadline => remaining.push(lookup),
                None => respond(lookup.id, LogStatus::OtherUser.into()),
            }
        }
    }
    remaining
}

/// Returns the site's `failed` events by label, or `None` if a query fails.
fn fetch_failures(parent_id: Text, lookups: &[Lookup], context: &AppContext) -> Option<HashMap<Text, Event>> {
    let ids = if lookups.len() > MAX_TASK_QUERIES {
        vec![parent_id]
    } else {
        lookups.iter().map(|lookup| lookup.job.get_label()).collect()
    };
    let mut failures = HashMap::default();
    for id in ids {
        let query = DiagnosisQuery { selector: JobSelector::Id(id.into()), clusters: Vec::new() };
        let events: Vec<Event> = query_site(ServiceRequest::Diagnosis(query), context)?;
        let failed = events.into_iter().filter(|event| event.kind == EventKind::Failed);
        failures.extend(failed.map(|event| (event.job.get_label(), event)));
    }
    Some(failures)
}

fn query_site<T: DeserializeOwned>(request: ServiceRequest, context: &AppContext) -> Option<T> {
    let response = request.send_with_timeout(&context.config, RESPONSE_TIMEOUT)?;
    let result = response.and_then(|text| Ok(serde_json::from_str(&text)?));
    result.inspect_err(|error| tracing::warn!("cannot get a diagnosis from the site's watcher: {error:#}")).ok()
}

/// The two watchers may name the cluster differently.
fn is_same_run(first: &Job, second: &Job) -> bool {
    first.user == second.user && first.times.submit == second.times.submit
}

/// Takes the public wording even for the help desk, because this watcher's rules may send it anywhere.
fn create_log_result(event: Event) -> LogResult {
    let event = event.with_visibility(Visibility::Public);
    let mut result = LogResult::from(event.job.files.log_status.unwrap_or(LogStatus::OtherUser));
    result.report.diagnosis = event.diagnosis.clone().filter(|diagnosis| diagnosis.cause != Cause::Unknown);
    result
}
