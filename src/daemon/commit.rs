//! One transaction stores a source's position, the jobs' new states and the messages that they cause.

use super::{StopSignals, Watcher};
use crate::deliver::Dispatcher;
use crate::diagnose::FailureRecord;
use crate::diagnose::script::ScriptRun;
use crate::group::GroupingTime;
use crate::inspect::{SuccessKey, WriterList};
use crate::metrics::Metrics;
use crate::model::{Seconds, Text, Timestamp, Visibility};
use crate::parse::iter_snapshots;
use crate::pipeline::{DeferredEvent, Pipeline, RoutedEvent};
use crate::render::{Message, MessageKind};
use crate::source::capture::Position;
use crate::source::{Batch, SourceState};
use crate::store::{self, Durability, KeyValueTable, PausedQueue, QueuedMessage, StoreWriter};
use crate::subscription::StoredSubscription;
use crate::track::{self, RunKey};
use foldhash::HashSet;
use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::time::Duration;
use tokio::sync::oneshot;

/// The contents of the next commit.
#[derive(Default)]
pub struct Changes {
    pub routed: Vec<RoutedEvent>,
    pub deferred: Vec<DeferredEvent>,
    /// Users whose deferred events have been routed.
    pub recovered_users: Vec<Text>,
    pub source_names: BTreeSet<Text>,
    /// The runs to store, or to delete if the tracker no longer has them.
    pub run_keys: HashSet<RunKey>,
    pub reported_queues: Vec<PausedQueue>,
    file_positions: BTreeMap<(Text, String), Option<Position>>,
    pending_ids: Vec<u64>,
    failure_records: Vec<(Text, Option<FailureRecord>)>,
    subscriptions: Vec<(Text, Option<StoredSubscription>)>,
    log_writers: Vec<(Text, Option<WriterList>)>,
    script_runs: Vec<(SuccessKey, ScriptRun)>,
    /// The earliest of the sources' polls before these batches.
    previous_poll_at: Option<Timestamp>,
    /// A source's first read ends, or a source will delete what it has sent.
    needs_sync: bool,
    acknowledgements: Vec<oneshot::Sender<()>>,
}

impl Changes {
    fn is_empty(&self) -> bool {
        self.routed.is_empty()
            && self.recovered_users.is_empty()
            && self.source_names.is_empty()
            && self.run_keys.is_empty()
            && self.reported_queues.is_empty()
            && self.file_positions.is_empty()
            && self.pending_ids.is_empty()
            && self.failure_records.is_empty()
            && self.subscriptions.is_empty()
            && self.log_writers.is_empty()
            && self.script_runs.is_empty()
    }

    /// A commit without events can be derived again after a power cut.
    fn get_durability(&self) -> Durability {
        let has_events = !self.routed.is_empty() || !self.pending_ids.is_empty();
        if has_events || self.needs_sync { Durability::Full } else { Durability::Lazy }
    }

    /// Returns whether each routed event is new, and the messages that are due at once.
    fn write_events(
        &self,
        writer: &StoreWriter,
        pipeline: &Pipeline,
        now: Timestamp,
    ) -> store::Result<(Vec<bool>, Vec<QueuedMessage>)> {
        let clock = GroupingTime::new(now, self.previous_poll_at);
        let mut are_new = Vec::with_capacity(self.routed.len());
        let mut messages = Vec::new();
        let mut arrays = BTreeSet::new();
        for routed in &self.routed {
            are_new.push(writer.enqueue_event(routed, clock, &mut messages)?);
            let job = &routed.transition.event.job;
            if job.array_job_id.is_some() {
                arrays.insert(track::get_parent_key(job));
            }
        }
        for array in &arrays {
            if let Some(progress) = pipeline.get_array_progress(array) {
                writer.reschedule_array(array, progress, now)?;
            }
        }
        for &id in &self.pending_ids {
            writer.save_pending_event(id, pipeline.pending.get(id).or(pipeline.actions.events.get(id)))?;
        }
        for user in &self.recovered_users {
            writer.delete_deferred_events(user)?;
        }
        for event in &self.deferred {
            writer.insert_deferred_event(&event.user, event, now)?;
        }
        for queue in &self.reported_queues {
            writer.mark_reported(queue)?;
        }
        Ok((are_new, messages))
    }

    fn write_state(
        &self,
        writer: &StoreWriter,
        pipeline: &Pipeline,
        states: &BTreeMap<Text, SourceState>,
    ) -> store::Result<()> {
        let now = pipeline.context.clock.now();
        for key in &self.run_keys {
            match pipeline.tracker.get_run(key) {
                Some(run) => writer.save_run(key, &run, (!run.is_live()).then_some(run.updated_at), now)?,
                None => writer.delete_run(key)?,
            }
        }
        for (key, record) in &self.failure_records {
            writer.save_value(KeyValueTable::FailureRecords, key, record.as_ref())?;
        }
        for (user, subscription) in &self.subscriptions {
            writer.save_value(KeyValueTable::Subscriptions, user, subscription.as_ref())?;
        }
        for (key, writers) in &self.log_writers {
            writer.save_value(KeyValueTable::LogWriters, key, writers.as_ref())?;
        }
        for (key, run) in &self.script_runs {
            writer.save_script_run(key, run, now)?;
        }
        for name in &self.source_names {
            writer.save_value(KeyValueTable::Sources, name, states.get(name))?;
            if !states.contains_key(name) {
                writer.delete_file_positions(name)?;
            }
        }
        for ((source, path), position) in &self.file_positions {
            writer.save_file_position(source, path, position.as_ref())?;
        }
        Ok(())
    }
}

impl Watcher {
    /// Submits `batch` to the pipeline, and returns its record count.
    pub(super) async fn process_batch(&mut self, mut batch: Batch, changes: &mut Changes) -> anyhow::Result<usize> {
        let now = self.now();
        let record_count = batch.snapshots.items.len();
        let state = self.states.entry(batch.source.clone()).or_default();
        changes.previous_poll_at =
            changes.previous_poll_at.into_iter().chain(state.polled_at.or(state.previous_poll_at)).min();
        changes.needs_sync |= (state.cursor.is_none() && batch.cursor.is_some()) || batch.committed.is_some();
        if state.record_batch(&batch, now) {
            changes.source_names.insert(batch.source.clone());
        }
        if batch.poll_result.is_some() {
            // An error that comes with a fresh listing is accounting's, not the controller's.
            let has_listing = now - state.last_record_at < Seconds(5) && state.cursor.is_some();
            self.sources.record_poll(&batch.source, state.error.is_none() || has_listing);
        }
        self.restore_runs(&mut batch).await?;
        changes.routed.extend(self.pipeline.submit_batch(batch.snapshots, now).await);
        let positions = batch.files.into_iter().map(|(path, position)| ((batch.source.clone(), path), position));
        changes.file_positions.extend(positions);
        changes.acknowledgements.extend(batch.committed);
        Ok(record_count)
    }

    /// Loads the stored runs of the jobs in `batch` that the tracker has evicted.
    async fn restore_runs(&mut self, batch: &mut Batch) -> anyhow::Result<()> {
        let mut keys = BTreeSet::new();
        for snapshot in iter_snapshots(&mut batch.snapshots.items) {
            snapshot.job.cluster.clone_from(&batch.snapshots.cluster);
            self.action_runner.observe_job(&snapshot.job);
            let key = track::get_run_key(&snapshot.job);
            if !self.pipeline.tracker.contains_run(&key) {
                keys.insert(key);
            }
        }
        if !keys.is_empty() {
            let store = self.store.lock().await;
            for (key, run) in store.load_runs(keys).map_err(|error| store.explain_error(error))? {
                self.pipeline.tracker.restore_run(key, run);
            }
        }
        Ok(())
    }

    /// Returns `false` if the watcher was stopped before the store could be written.
    pub(super) async fn commit_changes(&mut self, mut changes: Changes) -> anyhow::Result<bool> {
        self.collect_changes(&mut changes).await?;
        let mut are_new = Vec::new();
        if !changes.is_empty() {
            let write = |writer: &StoreWriter| {
                changes.write_state(writer, &self.pipeline, &self.states)?;
                changes.write_events(writer, &self.pipeline, self.pipeline.context.clock.now())
            };
            let durability = changes.get_durability();
            let written = write_with_retry(
                &self.store,
                &self.dispatcher,
                &self.metrics,
                &mut self.stop_signals,
                durability,
                write,
            );
            let Some(written) = written.await? else { return Ok(false) };
            are_new = written;
        }
        self.metrics.record_heartbeat(true);
        self.pipeline.tracker.evict_ended_runs(&changes.run_keys);
        self.pipeline.tracker.pack_runs();
        for acknowledgement in changes.acknowledgements {
            let _ = acknowledgement.send(());
        }
        for (routed, _) in changes.routed.into_iter().zip(are_new).filter(|(_, is_new)| *is_new) {
            self.report_event(routed)?;
        }
        Ok(true)
    }

    /// Adds what the pipeline's stages have changed since the last commit.
    async fn collect_changes(&mut self, changes: &mut Changes) -> anyhow::Result<()> {
        let now = self.now();
        changes.routed.extend(self.pipeline.route_ready(now));
        self.route_deferred(changes, now).await?;
        // Pending events belong to the poll that tracked them, so grouping needs that poll's predecessor.
        changes.previous_poll_at = changes.previous_poll_at.into_iter().chain(self.poll_before_pending).min();
        self.poll_before_pending = if self.pipeline.pending.is_empty() { None } else { changes.previous_poll_at };
        changes.pending_ids = self.pipeline.pending.take_changed_ids();
        changes.pending_ids.extend(self.pipeline.actions.events.take_changed_ids());
        changes.run_keys.extend(self.pipeline.tracker.take_changed());
        changes.failure_records = self.pipeline.history.take_changed_records();
        changes.log_writers = self.pipeline.log_writers.take_changes();
        changes.script_runs = self.pipeline.get_scripts().take_successes();
        let (subscriptions, errors) = self.pipeline.subscriptions.take_changes();
        changes.subscriptions = subscriptions;
        changes.routed.extend(errors.into_iter().map(|error| self.create_subscription_incident(error)));
        Ok(())
    }

    /// Counts a new event, and prints it if no rule applies to its job.
    fn report_event(&self, routed: RoutedEvent) -> std::io::Result<()> {
        let context = &self.pipeline.context;
        let event = routed.transition.event;
        self.metrics.count_event(&event);
        if !routed.has_no_rules {
            return Ok(());
        }
        // A service's output ends up in the system log.
        let is_own = event.job.user.as_ref() == Some(&context.config.user);
        let visibility = if is_own { Visibility::Private } else { Visibility::Public };
        let message =
            Message::new(event.id.clone(), MessageKind::Single, std::iter::once(event.with_visibility(visibility)));
        let text = context.renderer.render_text(&message, crate::host::is_stdout_coloured()) + "\n";
        anstream::stdout().write_all(text.as_bytes())
    }
}

/// Commits `write` and passes its messages to the dispatcher. On a full disk it retries, and the sources wait
/// meanwhile, so nothing is lost. `None` if the watcher was stopped first.
async fn write_with_retry<T>(
    store: &store::SharedStore,
    dispatcher: &Dispatcher,
    metrics: &Metrics,
    stop_signals: &mut StopSignals,
    durability: Durability,
    write: impl Fn(&StoreWriter) -> store::Result<(T, Vec<QueuedMessage>)>,
) -> anyhow::Result<Option<T>> {
    let mut failure_count = 0u32;
    loop {
        let mut store = store.lock().await;
        match store.write_transaction(durability, &write) {
            Ok((result, messages)) => {
                // Under the store's lock, so that messages reach the dispatcher in commit order.
                dispatcher.submit_messages(messages);
                if failure_count > 0 {
                    tracing::info!("the store can be written again");
                }
                return Ok(Some(result));
            }
            Err(error) if store::is_corruption(&error) => return Err(store.explain_error(error)),
            Err(error) if failure_count.is_multiple_of(60) => {
                tracing::error!("{}. Nothing is lost: the sources wait until that clears", store.explain_error(error));
            }
            Err(_) => {}
        }
        drop(store);
        failure_count += 1;
        metrics.record_heartbeat(false);
        if tokio::time::timeout(Duration::from_secs(1), stop_signals.wait_for_signal()).await.is_ok() {
            return Ok(None);
        }
    }
}
