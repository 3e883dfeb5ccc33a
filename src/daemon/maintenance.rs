//! Periodic work: detecting stale sources and paused queues, and pruning old state.

use super::Watcher;
use super::commit::Changes;
use crate::model::{Seconds, Timestamp};
use crate::store::Durability;
use crate::util::time::{DAY, MINUTE};
use std::time::Instant;

/// How long an ended run stays in memory after its last snapshot. After that it is loaded from the store.
pub const RUN_CACHE_TTL: Seconds = Seconds::minutes(10);

/// Detects process stalls and wall-clock steps by comparing `Instant` with the wall clock.
pub struct ClockMonitor {
    running_since: Instant,
    last_instant: Instant,
    last_time: Timestamp,
}

impl ClockMonitor {
    pub fn new(now: Timestamp) -> Self {
        Self { running_since: Instant::now(), last_instant: Instant::now(), last_time: now }
    }

    /// Returns the uptime since the last stall, and the step of the wall clock since the last call.
    fn measure_clock(&mut self, now: Timestamp) -> (Seconds, Seconds) {
        let elapsed = Seconds::from(self.last_instant.elapsed());
        let step = now - self.last_time - elapsed;
        self.last_instant = Instant::now();
        self.last_time = now;
        if elapsed > MINUTE {
            self.running_since = self.last_instant;
        }
        (self.running_since.elapsed().into(), if step.abs() > Seconds(2) { step } else { Seconds::ZERO })
    }
}

impl Watcher {
    pub(super) async fn run_maintenance(&mut self, changes: &mut Changes) -> anyhow::Result<()> {
        let now = self.now();
        self.check_sources(changes, now);
        self.check_deferred_users(now);
        // While the site's watcher serves subscriptions, they are parsed under the site's limits.
        let has_yielded = self.pipeline.context.config.get_other_site_watcher().is_some();
        if std::mem::replace(&mut self.has_yielded, has_yielded) != has_yielded {
            self.pipeline.subscriptions.invalidate_cache();
        }
        let store = self.store.lock().await;
        changes.reported_queues = store.list_unreported_pauses().map_err(|error| store.explain_error(error))?;
        drop(store);
        changes.routed.extend(changes.reported_queues.iter().map(|queue| self.create_pause_incident(queue)));
        if (now - self.pruned_at).abs() >= MINUTE {
            self.prune_state(changes, now);
        }
        Ok(())
    }

    fn check_sources(&mut self, changes: &mut Changes, now: Timestamp) {
        let (uptime, clock_step) = self.clock_monitor.measure_clock(now);
        let mut stale_sources = Vec::new();
        for (name, state) in &mut self.states {
            if clock_step != Seconds::ZERO {
                state.last_record_at = (state.last_record_at + clock_step).min(now);
                state.polled_at = None;
                changes.source_names.insert(name.clone());
            }
            match self.sources.get_settings(name) {
                Some(source) if state.mark_if_stale(source.get_stale_timeout(), uptime, now) => {
                    stale_sources.push((source, state.clone()));
                }
                None if state.is_configured => state.is_configured = false,
                _ => continue,
            }
            changes.source_names.insert(name.clone());
        }
        changes
            .routed
            .extend(stale_sources.iter().map(|(source, state)| self.create_stale_source_incident(source, state)));
    }

    fn prune_state(&mut self, changes: &mut Changes, now: Timestamp) {
        let before = now - self.get_retention();
        changes
            .run_keys
            .extend(self.pipeline.tracker.expire_runs(now - RUN_CACHE_TTL, before.min(now - Seconds::days(2))));
        self.pipeline.prune_state(before, now);
        let removed_sources =
            self.states.extract_if(.., |_, state| !state.is_configured && state.last_record_at < before);
        changes.source_names.extend(removed_sources.map(|(name, _)| name));
        if (now - self.subscriptions_pruned_at).abs() >= DAY {
            self.subscriptions_pruned_at = now;
            // In the background, because it waits for the directory service.
            let subscriptions = self.pipeline.subscriptions.clone();
            let task = tokio::spawn(async move { subscriptions.prune_departed_users(before).await });
            self.subscription_pruning = Some(task);
        }
        self.pruned_at = now;
        self.is_pruning = true;
    }

    fn get_retention(&self) -> Seconds {
        self.pipeline.context.config.settings.keep.map_or(Seconds::days(14), |keep| keep.0)
    }

    /// Deletes one chunk of old rows. Chunks alternate with batches, so pruning keeps up with any event rate.
    pub(super) async fn prune_store(&mut self) {
        let before = self.now() - self.get_retention();
        let mut store = self.store.lock().await;
        let result = store.write_transaction(Durability::Lazy, |writer| {
            writer.prune_deferred_events(before).and_then(|()| writer.prune_expired_rows(before))
        });
        self.is_pruning = result.unwrap_or_else(|error| {
            tracing::warn!("cannot prune: {}", store.explain_error(error));
            false
        });
    }
}
