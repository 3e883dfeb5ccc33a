//! The synchronous steps of the pipeline: tracking before a job's files are read, diagnosis and routing after.

use super::crash_checks::discard_outdated_error;
use crate::config::{Config, Subscription};
use crate::context::AppContext;
use crate::diagnose::{self, FailureHistory};
use crate::inspect::{LogResult, SharedLog};
use crate::model::{Event, EventKind, Job, State, Timestamp, WarningKind};
use crate::parse::Item;
use crate::rule::{self, Routing, Rule};
use crate::track::{SnapshotBatch, Tracker, Transition};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// An event that is tracked but not yet routed.
#[derive(Clone, Serialize, Deserialize)]
pub struct PendingEvent {
    pub transition: Transition,
    /// For a `pending` or `running` event, the rules that fired it.
    fired_rules: Option<Vec<u64>>,
    warning: Option<WarningKind>,
    pub shared_logs: Vec<SharedLog>,
}

impl PendingEvent {
    pub fn needs_logs(&self) -> bool {
        needs_logs(&self.transition.event) || self.get_crash_rules().is_some()
    }

    /// If the event reports a crash of a running job, the ids of the rules that fired it.
    pub fn get_crash_rules(&self) -> Option<&[u64]> {
        if let Some(WarningKind::Crash(_)) = self.warning { self.fired_rules.as_deref() } else { None }
    }
}

impl From<Transition> for PendingEvent {
    fn from(transition: Transition) -> Self {
        Self { transition, fired_rules: None, warning: None, shared_logs: Vec::new() }
    }
}

/// An event and its recipients.
pub struct RoutedEvent {
    pub transition: Transition,
    pub routing: Routing,
    /// No rule at all applies to its job.
    pub has_no_rules: bool,
}

/// Gives the subscription that applies to a job.
pub trait SubscriptionLookup: Fn(&Job) -> Option<Arc<Subscription>> {}
impl<F: Fn(&Job) -> Option<Arc<Subscription>>> SubscriptionLookup for F {}

/// `now` is the watcher's clock, which only digests, quiet hours and pruning use.
pub fn track_batch(
    tracker: &mut Tracker,
    batch: SnapshotBatch,
    config: &Config,
    get_subscription: impl SubscriptionLookup,
    now: Timestamp,
) -> Vec<PendingEvent> {
    let mut transitions = Vec::new();
    let mut events = Vec::new();
    let listing_source = batch.listing.as_ref().map(|listing| &listing.source);
    for item in batch.items {
        let live_key = match item {
            Item::Snapshot(snapshot) => tracker.observe_snapshot(*snapshot, listing_source, now, &mut transitions),
            Item::UnknownJob { id, at } => {
                tracker.mark_unknown_job(batch.cluster.as_ref(), &id, at, &mut transitions);
                None
            }
            Item::Damaged { .. } => None,
        };
        events.extend(transitions.drain(..).map(PendingEvent::from));
        while !batch.is_baseline
            && let Some(key) = &live_key
            && let Some(run) = tracker.get_run(key)
            && let Some(firing) =
                rule::find_firing_rules(&run, list_rules(config, get_subscription(&run.job).as_deref()))
            && let Some(transition) = tracker.record_fired_rules(key, firing.kind, &firing.fired_rules)
        {
            let fired_rules = Some(firing.fired_rules.iter().map(|fired| fired.rule).collect());
            events.push(PendingEvent { fired_rules, warning: firing.warning_kind, ..transition.into() });
        }
    }
    if let Some(listing) = &batch.listing
        && let Some(lost_before) = listing.lost_before
    {
        tracker.finish_listing(&listing.source, lost_before, listing.at, &mut transitions);
    }
    tracker.finish_batch(&mut transitions);
    events.extend(transitions.into_iter().map(PendingEvent::from));
    if batch.is_baseline {
        for event in events.drain(..) {
            tracker.suppress_repeats(&event.transition.event.job);
        }
    }
    events
}

/// Diagnoses events, each with the result of reading its logs, and appends the incidents that they complete.
pub fn diagnose_events(
    history: &mut FailureHistory,
    inspected: Vec<(PendingEvent, LogResult)>,
    context: &AppContext,
    now: Timestamp,
) -> Vec<PendingEvent> {
    let mut events = Vec::with_capacity(inspected.len());
    let mut incidents = Vec::new();
    let mut subjects = Vec::with_capacity(inspected.len());
    for (mut pending, log_result) in inspected {
        let subject = log_result.report.subject.clone();
        diagnose_event(&mut pending.transition.event, log_result, pending.warning, context);
        if !pending.transition.is_repeat {
            incidents.extend(history.record_event(&mut pending.transition.event, subject.as_ref(), now));
        }
        events.push(pending);
        subjects.push(subject);
    }
    for (pending, subject) in events.iter_mut().zip(subjects) {
        history.add_node_advice(&mut pending.transition.event);
        if let Some(subject) = subject {
            history.add_error_advice(&mut pending.transition.event, &subject);
        }
    }
    events.extend(incidents.into_iter().map(|incident| PendingEvent::from(Transition::from_event(incident))));
    events
}

pub fn diagnose_event(
    event: &mut Event,
    mut log_result: LogResult,
    warning: Option<WarningKind>,
    context: &AppContext,
) {
    // `log_result` is that of the root, if there is one.
    let root = event.get_root_record().cloned().map(|job| {
        let mut root = Event::new(EventKind::from_terminal_state(&job.state), event.at, job);
        diagnose_event(&mut root, std::mem::take(&mut log_result), None, context);
        root
    });
    let job = &mut event.job;
    job.files.log_status = log_result.status;
    for file in &log_result.files {
        job.set_log_path(&file.pattern, &file.path);
    }
    if let (State::Timeout, Some(end)) = (&job.state, job.times.end) {
        job.record_last_write(log_result.written_at, end);
    }
    if event.kind == EventKind::Running {
        discard_outdated_error(&mut log_result, job);
        job.record_last_write(log_result.written_at, event.at);
    }
    let has_crashed = event.kind == EventKind::Running && log_result.report.diagnosis.is_some();
    diagnose::diagnose_event(event, log_result.report, warning);
    log_result.fix.apply_to(event);
    if has_crashed && let Some(diagnosis) = &mut event.diagnosis {
        diagnose::add_crash_text(diagnosis, &event.job);
    }
    if let Some(root) = &root {
        diagnose::add_root_diagnosis(event, root);
    }
    if let Some(diagnosis) = event.diagnosis.as_mut().filter(|diagnosis| diagnosis.link.is_none()) {
        diagnosis.link = context.catalog.get_link(diagnosis.cause).map(String::from);
    }
}

pub fn route_event(
    pending: PendingEvent,
    config: &Config,
    subscription: Option<&Subscription>,
    now: Timestamp,
) -> RoutedEvent {
    let mut transition = pending.transition;
    let routing = rule::route_event(&transition, pending.fired_rules.as_deref(), config, subscription, now);
    transition.event.notify = routing.list_notifier_names();
    RoutedEvent { has_no_rules: routing.evaluations.is_empty(), transition, routing }
}

pub fn needs_logs(event: &Event) -> bool {
    event.kind.is_terminal() && event.kind != EventKind::Lost || event.get_root_record().is_some()
}

pub fn list_rules<'a>(config: &'a Config, subscription: Option<&'a Subscription>) -> impl Iterator<Item = &'a Rule> {
    config.rule_set.rules.iter().chain(subscription.into_iter().flat_map(|subscription| &subscription.rule_set.rules))
}
