//! Evaluates rules, and determines the destinations of an event.

mod action;
mod conditions;
mod identity;
mod live;
pub mod patterns;
mod preferences;
mod requested;
mod route;
#[cfg(test)]
mod tests;

pub use action::{ActionKind, RerunPolicy};
pub use conditions::Conditions;
pub use identity::{NotifierIds, RuleIdentity};
pub use live::{find_firing_rules, may_report_crash};
pub use preferences::{DeliveryPreferences, Mute, OwnerMail};
pub use route::{ResolvedNotifier, Routing, RoutingConfig, route_event};

use crate::model::{EventKind, Mismatch, Phase, Schedule, State, Text};
use conditions::RuleInput;
use patterns::Choice;

/// The name of the built-in notifier that mails a job's owner.
pub const OWNER: &str = "owner";

/// One `[[rule]]` table.
#[derive(Clone, Debug)]
pub struct Rule {
    /// Its `name`, else its number.
    pub label: Text,
    pub identity: RuleIdentity,
    pub conditions: Conditions,
    pub notify: Vec<Text>,
    pub digest: Option<Schedule>,
    pub rerun: Option<RerunPolicy>,
}

impl Rule {
    fn evaluate_facts(&self, input: &RuleInput) -> Result<(), Mismatch> {
        if self.applies_to_kind(input.kind) { self.conditions.evaluate_facts(input) } else { Err(Mismatch::On) }
    }

    /// Whether the rule applies to events of `kind`: those in `on` or, without `on`, those that its other keys imply.
    pub fn applies_to_kind(&self, kind: EventKind) -> bool {
        let conditions = &self.conditions;
        if let Some(on) = &conditions.on {
            on.iter().any(|expected| expected.0 == kind)
        } else if let Some(states) = &conditions.state {
            states.iter().any(|Choice(state)| self.is_entry_event(state, kind))
        } else if conditions.requested == Some(true) {
            kind != EventKind::Incident
        } else if conditions.waited.is_some() {
            kind == EventKind::Pending
        } else if conditions.has_usage_condition() {
            kind == EventKind::Running
        } else if conditions.exit_code.is_some() || conditions.signal.is_some() || conditions.cancelled_by.is_some() {
            kind.is_terminal() && kind != EventKind::Lost
        } else if conditions.cause.is_some() || conditions.reason.is_some() {
            kind != EventKind::Running
        } else {
            kind == EventKind::Failed
        }
    }

    /// Whether an event of `kind` reports that a job has entered `state`.
    fn is_entry_event(&self, state: &State, kind: EventKind) -> bool {
        match state.get_phase() {
            _ if *state == State::Requeued => kind == EventKind::Requeued,
            Phase::Pending => kind == EventKind::Pending,
            Phase::Running if self.conditions.has_usage_condition() || self.conditions.run_time.is_some() => {
                kind == EventKind::Running
            }
            Phase::Running => matches!(kind, EventKind::Started | EventKind::Resumed),
            Phase::Suspended => kind == EventKind::Suspended,
            Phase::Ended => kind == EventKind::from_terminal_state(state),
            Phase::Indeterminate => false,
        }
    }
}
