//! A rule's `action`, and the selection of the rule that acts on an event.

use super::{Rule, RuleInput};
use crate::model::{Event, EventKind, Seconds};
use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ActionKind {
    /// Requeues the failed job with the diagnosed fix.
    Rerun,
}

/// The bounds of `action = "rerun"`.
#[derive(Clone, Debug, PartialEq)]
pub struct RerunPolicy {
    pub max_reruns: usize,
    /// Bytes per node.
    pub max_memory: Option<u64>,
    pub max_time: Option<Seconds>,
}

impl RerunPolicy {
    pub const DEFAULT_MAX_RERUNS: usize = 2;
}

impl Rule {
    /// Whether the rule has an action and matches `event`, which ends a run that did not succeed.
    pub fn acts_on_event(&self, event: &Event) -> bool {
        self.rerun.is_some()
            && (event.is_failure() || event.kind == EventKind::Cancelled)
            && self.evaluate_facts(&RuleInput::from_event(event, false)).is_ok()
    }
}
