//! Routes events again for users whose subscription file was unavailable when they happened.

use super::Watcher;
use super::commit::Changes;
use crate::model::{Seconds, Text, Timestamp};
use crate::pipeline::DeferredEvent;
use std::collections::BTreeMap;

/// Between two checks of one user's file.
const CHECK_INTERVAL: Seconds = Seconds(3);
/// Bounds the load where many homes are not mounted on this machine.
const MAX_CHECKS_PER_TICK: usize = 50;

/// The users who have deferred events, each with the time of the last check of their file.
pub type DeferredUsers = BTreeMap<Text, Timestamp>;

impl Watcher {
    pub(super) fn check_deferred_users(&mut self, now: Timestamp) {
        let mut users: Vec<_> =
            self.deferred_users.iter_mut().filter(|(_, at)| (now - **at).abs() >= CHECK_INTERVAL).collect();
        users.sort_by_key(|(_, checked_at)| **checked_at);
        for (user, checked_at) in users.into_iter().take(MAX_CHECKS_PER_TICK) {
            *checked_at = now;
            self.pipeline.check_user(user.clone());
        }
    }

    /// Moves the pipeline's deferred events into `changes`, and routes those of users whose file is available again.
    pub(super) async fn route_deferred(&mut self, changes: &mut Changes, now: Timestamp) -> anyhow::Result<()> {
        changes.deferred = std::mem::take(&mut self.pipeline.deferred);
        for event in &changes.deferred {
            self.deferred_users.entry(event.user.clone()).or_insert(now);
        }
        let mut routed = Vec::new();
        for user in self.pipeline.subscriptions.take_recovered_users() {
            if self.pipeline.subscriptions.is_unknown(&user) || self.deferred_users.remove(&user).is_none() {
                continue;
            }
            let mut events: Vec<DeferredEvent> = Vec::new();
            if !self.options.dry_run && self.pipeline.subscriptions.get(&user, &self.pipeline.context.config).is_some()
            {
                let store = self.store.lock().await;
                events = store.load_deferred_events(&user).map_err(|error| store.explain_error(error))?;
            }
            events.extend(changes.deferred.extract_if(.., |event| event.user == user));
            routed.extend(events.into_iter().filter_map(|event| self.pipeline.route_deferred(event, now)));
            changes.recovered_users.push(user);
        }
        // They precede the same jobs' newer events.
        changes.routed.splice(0..0, routed);
        Ok(())
    }
}
