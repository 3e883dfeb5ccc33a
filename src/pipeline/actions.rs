//! The diagnosed events that wait for the outcome of a rule's action, and the later events of the same jobs.

use super::queue::PendingQueue;
use super::{PendingEvent, Pipeline, RoutedEvent};
use crate::inspect::LogResult;
use crate::model::{Advice, AdviceKind, Event, Timestamp};
use crate::rule::{RerunPolicy, Rule};

/// They share a table with the events that wait for files, whose ids are lower.
const FIRST_ID: u64 = 1 << 62;

pub struct ActionRequest {
    pub id: u64,
    pub event: Event,
    pub rule: Rule,
    pub policy: RerunPolicy,
}

pub struct ActionOutcome {
    /// What was done, or why nothing was.
    pub description: String,
    /// Replaces the diagnosis's hint if the job runs again.
    pub stop_hint: Option<String>,
    /// Each log's old and new path.
    pub moved_logs: Vec<(String, String)>,
}

pub struct ActionQueue {
    /// An event's log result is set when its action has ended.
    pub events: PendingQueue,
    /// To be started once `events` is stored.
    pub requests: Vec<ActionRequest>,
}

impl Default for ActionQueue {
    fn default() -> Self {
        Self { events: PendingQueue::with_first_id(FIRST_ID), requests: Vec::new() }
    }
}

impl ActionQueue {
    pub fn owns_id(id: u64) -> bool {
        id >= FIRST_ID
    }

    pub fn set_outcome(&mut self, id: u64, outcome: ActionOutcome) {
        if let Some(pending) = self.events.get_mut(id) {
            apply_outcome(&mut pending.transition.event, outcome);
        }
        self.events.set_log_result(id, LogResult::default());
    }
}

impl Pipeline {
    /// Returns `event` unless it has to wait for an action.
    pub(super) fn hold_for_action(&mut self, event: PendingEvent) -> Option<PendingEvent> {
        let is_blocked = self.actions.events.has_thread(&event.transition.thread);
        if !self.runs_actions || !is_blocked && self.find_acting_rule(&event.transition.event).is_none() {
            return Some(event);
        }
        let id = self.actions.events.allocate_id();
        self.enqueue_action(id, event);
        None
    }

    pub(super) fn enqueue_action(&mut self, id: u64, pending: PendingEvent) {
        let event = &pending.transition.event;
        let request = self
            .find_acting_rule(event)
            .and_then(|rule| Some(ActionRequest { id, event: event.clone(), policy: rule.rerun.clone()?, rule }));
        let result = request.is_none().then(LogResult::default);
        self.actions.requests.extend(request);
        self.actions.events.push(id, pending, result, false);
    }

    pub(super) fn route_acted_events(&mut self, now: Timestamp) -> Vec<RoutedEvent> {
        self.actions.events.take_ready().into_iter().map(|(event, _)| self.route_event(event, now)).collect()
    }

    /// The first matching rule of the owner's subscription, or of the configuration if that is the owner's too.
    fn find_acting_rule(&self, event: &Event) -> Option<Rule> {
        if !event.kind.is_terminal() {
            return None;
        }
        let config = &self.context.config;
        let subscription = self.get_subscription(&event.job);
        let own_config = (event.job.user.as_ref() == Some(&config.user)).then_some(&config.rule_set);
        let rule_sets = subscription.iter().map(|subscription| &subscription.rule_set).chain(own_config);
        rule_sets.flat_map(|rule_set| &rule_set.rules).find(|rule| rule.acts_on_event(event)).cloned()
    }
}

fn apply_outcome(event: &mut Event, outcome: ActionOutcome) {
    let kind = if outcome.stop_hint.is_some() { AdviceKind::Rerun } else { AdviceKind::NoRerun };
    if let (Some(hint), Some(diagnosis)) = (outcome.stop_hint, &mut event.diagnosis) {
        if let Some(public) = &mut diagnosis.public {
            public.hint.clone_from(&hint);
        }
        diagnosis.hint = hint;
        // The other advice is about submitting it again, or about the jobs that it blocks.
        event.advice.retain(|advice| advice.kind == AdviceKind::Path);
    }
    for (old_path, new_path) in outcome.moved_logs {
        for pattern in event.job.list_log_patterns() {
            if event.job.expand_likely_path(&pattern) == old_path {
                event.job.set_log_path(&pattern, &new_path);
            }
        }
        let evidence = event.diagnosis.as_mut().and_then(|diagnosis| diagnosis.evidence.as_mut());
        if let Some(evidence) = evidence.filter(|evidence| evidence.path == old_path) {
            evidence.path = new_path;
        }
    }
    event.advice.insert(0, Advice { kind, text: outcome.description });
}
