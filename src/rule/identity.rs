//! The ids under which a run records that a `pending` or `running` rule has fired.

/// One id for each of a rule's notifiers. The ids are stable across restarts and edits, so that a rule does not fire
/// again for the same notifier.
#[derive(Clone, Debug, Default)]
pub struct RuleIdentity(pub Vec<NotifierIds>);

#[derive(Clone, Debug)]
pub struct NotifierIds {
    pub name: String,
    pub id: u64,
    /// The ids that store format 1 may have recorded for a rule with these conditions that named this notifier.
    pub legacy_ids: Vec<u64>,
}

impl RuleIdentity {
    /// Returns the ids of the notifiers for which `has_fired` is false.
    pub fn find_unfired_ids(&self, has_fired: impl Fn(u64) -> bool) -> Vec<u64> {
        let is_unfired = |ids: &&NotifierIds| !has_fired(ids.id) && !ids.legacy_ids.iter().any(|&id| has_fired(id));
        self.0.iter().filter(is_unfired).map(|ids| ids.id).collect()
    }

    /// Whether `fired_ids` includes the id for `notifier`.
    pub(super) fn has_fired_for(&self, notifier: &str, fired_ids: &[u64]) -> bool {
        self.0.iter().any(|ids| ids.name == notifier && fired_ids.contains(&ids.id))
    }
}
