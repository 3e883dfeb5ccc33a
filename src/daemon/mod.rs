//! The watcher: passes the sources' batches through the pipeline, commits the result, and dispatches the messages.

mod commit;
mod deferred;
mod incidents;
mod maintenance;
mod monitoring;
mod reload;
mod socket;
mod sources;

use crate::metrics::Metrics;

use crate::source::SourceState;

use crate::action::ActionRunner;
use crate::chat::{self, ChatServer};
use crate::config::{Config, ConfigError, SourceSettings};
use crate::context::AppContext;
use crate::deliver::{Dispatcher, Sender, ShutdownMode};
use crate::inspect::{LogWriters, ReadPurpose};
use crate::model::{Text, Timestamp};
use crate::pipeline::Pipeline;
use crate::store::{self, KeyValueTable, Lease, Store};
use crate::util::text::format_count;
use anyhow::bail;
use commit::Changes;
use deferred::DeferredUsers;
use maintenance::{ClockMonitor, RUN_CACHE_TTL};
use sd_notify::NotifyState;
use sources::Sources;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{Instant, MissedTickBehavior, interval_at, timeout};

const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(1);
/// Batches that have already arrived share a commit, up to this many records.
const MAX_RECORDS_PER_COMMIT: usize = 1000;
/// Above this the sources wait, which bounds memory when events arrive faster than logs are read.
const MAX_PENDING_EVENTS: usize = 50_000;

#[derive(Clone, Default)]
pub struct WatchOptions {
    /// Replaces the configured sources.
    pub sources: Option<Vec<SourceSettings>>,
    pub from_start: bool,
    pub once: bool,
    pub dry_run: bool,
}

struct Watcher {
    options: WatchOptions,
    store: store::SharedStore,
    pipeline: Pipeline,
    dispatcher: Dispatcher,
    action_runner: ActionRunner,
    sources: Sources,
    states: BTreeMap<Text, SourceState>,
    metrics: Arc<Metrics>,
    socket: Option<socket::SocketServer>,
    chat: Option<ChatServer>,
    can_mail: bool,
    deferred_users: DeferredUsers,
    /// The poll before the one that tracked the oldest pending event.
    poll_before_pending: Option<Timestamp>,
    /// The site's watcher serves subscriptions.
    has_yielded: bool,
    pruned_at: Timestamp,
    /// The store may still hold rows to prune.
    is_pruning: bool,
    subscriptions_pruned_at: Timestamp,
    subscription_pruning: Option<tokio::task::JoinHandle<()>>,
    clock_monitor: ClockMonitor,
    stop_signals: StopSignals,
}

struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl StopSignals {
    async fn wait_for_signal(&mut self) {
        tokio::select! { _ = self.terminate.recv() => {}, _ = self.interrupt.recv() => {} }
    }
}

/// Runs until it is stopped or its sources end. Fails if they ended with something unread or undelivered.
pub async fn run_watcher(context: AppContext, options: WatchOptions) -> anyhow::Result<()> {
    let stop_signals =
        StopSignals { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? };
    let hangups = signal(SignalKind::hangup())?;
    let context = Arc::new(context);
    let config = &context.config;
    let (lease, store) = if options.dry_run {
        (None, Store::open_scratch_copy(&config.state_dir)?)
    } else {
        validate_config(config)?;
        match Lease::acquire(&config.state_dir)? {
            Ok(lease) => (Some(lease), Store::create(&config.state_dir)?),
            Err(holder) => bail!(
                "a watcher is already running on {} (pid {}) with the state in {}",
                holder.host,
                holder.pid,
                config.state_dir.display()
            ),
        }
    };
    let store = store::SharedStore::new(store);
    let watch = async {
        let watcher = Watcher::start(context.clone(), options, store.clone(), lease.clone(), stop_signals).await?;
        watcher.run_loop(hangups).await
    };
    let result = watch.await;
    store.checkpoint_wal().await;
    if let Some(lease) = lease {
        lease.release();
    }
    result
}

/// Sends what is due without reading a source, for `digest --send` and `retry` when no watcher runs.
/// Returns the number of undelivered messages.
pub async fn deliver_now(context: AppContext, lease: Arc<Lease>) -> anyhow::Result<usize> {
    validate_config(&context.config)?;
    let store = Store::create(&context.config.state_dir)?;
    let context = Arc::new(context);
    let pipeline = Pipeline::new(context.clone(), ReadPurpose::Watch, store.load_table(KeyValueTable::Subscriptions)?);
    let store = store::SharedStore::new(store);
    let sender = create_sender(&context, &pipeline, &store, &WatchOptions::default())?;
    let mut dispatcher = Dispatcher::start(sender, Some(lease.clone()), Arc::default()).await?;
    let undelivered_count = dispatcher.shut_down(ShutdownMode::Drain).await;
    store.checkpoint_wal().await;
    lease.release();
    undelivered_count
}

fn validate_config(config: &Config) -> Result<(), ConfigError> {
    let problems = config.list_errors();
    if problems.is_empty() { Ok(()) } else { Err(ConfigError::new(problems.join("; "))) }
}

fn create_sender(
    context: &Arc<AppContext>,
    pipeline: &Pipeline,
    store: &store::SharedStore,
    options: &WatchOptions,
) -> Result<Sender, ConfigError> {
    Ok(Sender {
        context: context.clone(),
        transport: (!options.dry_run).then(|| chat::create_transport(context, store, !options.once)).transpose()?,
        subscriptions: pipeline.subscriptions.clone(),
        store: store.clone(),
    })
}

fn restore_pipeline(
    context: Arc<AppContext>,
    options: &WatchOptions,
    store: &Store,
    now: Timestamp,
) -> store::Result<(Pipeline, DeferredUsers)> {
    let mut pipeline = Pipeline::new(context, ReadPurpose::Watch, store.load_table(KeyValueTable::Subscriptions)?);
    chat::load_stored_mutes(store, &pipeline.subscriptions)?;
    pipeline.is_single_pass = options.once;
    pipeline.runs_actions = true;
    pipeline.site_diagnoses = crate::service::start_site_diagnoses(&pipeline.context);
    pipeline.log_writers = LogWriters::new(store.load_table(KeyValueTable::LogWriters)?);
    store.visit_recent_runs(now - RUN_CACHE_TTL, |key, run| {
        pipeline.tracker.restore_run(key, run);
        pipeline.tracker.pack_runs();
    })?;
    for (key, record) in store.load_table(KeyValueTable::FailureRecords)? {
        pipeline.history.restore_record(key, record);
    }
    let mut deferred_users = DeferredUsers::new();
    // A dry run does not show what the real watcher has yet to route.
    if !options.dry_run {
        for (id, event) in store.load_pending_events()? {
            pipeline.restore_pending(id, event);
        }
        for user in store.list_deferred_users()? {
            pipeline.check_user(user.clone());
            deferred_users.insert(user, now);
        }
    }
    Ok((pipeline, deferred_users))
}

impl Watcher {
    async fn start(
        context: Arc<AppContext>,
        options: WatchOptions,
        store: store::SharedStore,
        lease: Option<Arc<Lease>>,
        stop_signals: StopSignals,
    ) -> anyhow::Result<Self> {
        let config = &context.config;
        let now = context.clock.now();
        let locked_store = store.lock().await;
        let explain_error = |error| locked_store.explain_error(error);
        let (pipeline, deferred_users) =
            restore_pipeline(context.clone(), &options, &locked_store, now).map_err(explain_error)?;
        let mut states = locked_store.load_table(KeyValueTable::Sources).map_err(explain_error)?.into_iter().collect();
        let sources = Sources::start(&options, &pipeline, &locked_store, &mut states)?;
        drop(locked_store);
        pipeline.get_scripts().attach_store(store.clone());
        pipeline.get_scripts().set_sources(config);
        let metrics = Arc::new(Metrics::default());
        if !options.once
            && let Some(settings) = &config.settings.metrics
        {
            monitoring::serve_metrics(settings.listen, metrics.clone(), store.clone(), context.clock.clone()).await?;
        }
        let socket = (!options.once && !options.dry_run).then(|| socket::serve_queries(&context, store.clone()));
        let sender = create_sender(&context, &pipeline, &store, &options)?;
        let start_chat =
            || ChatServer::start(context.clone(), store.clone(), pipeline.subscriptions.clone(), metrics.clone());
        Ok(Self {
            chat: (!options.once && !options.dry_run).then(start_chat),
            can_mail: sender.transport.as_ref().is_none_or(|transport| transport.has_mail_backend()),
            dispatcher: Dispatcher::start(sender, lease, metrics.clone()).await?,
            action_runner: ActionRunner::new(options.dry_run),
            options,
            store,
            pipeline,
            sources,
            states,
            metrics,
            socket,
            deferred_users,
            poll_before_pending: None,
            has_yielded: config.get_other_site_watcher().is_some(),
            pruned_at: Timestamp::EPOCH,
            is_pruning: false,
            subscriptions_pruned_at: Timestamp::EPOCH,
            subscription_pruning: None,
            clock_monitor: ClockMonitor::new(now),
            stop_signals,
        })
    }

    fn now(&self) -> Timestamp {
        self.pipeline.context.clock.now()
    }

    async fn run_loop(mut self, mut hangups: Signal) -> anyhow::Result<()> {
        let mut maintenance = interval_at(Instant::now() + MAINTENANCE_INTERVAL, MAINTENANCE_INTERVAL);
        maintenance.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let _ = sd_notify::notify(&[NotifyState::Ready]);
        let mut has_sources = true;
        while has_sources
            || self.pipeline.is_busy()
            || !self.pipeline.actions.events.is_empty()
            || self.action_runner.is_busy()
        {
            // Every earlier change is committed here, so an action's event is stored before it starts.
            self.action_runner
                .start_batches(std::mem::take(&mut self.pipeline.actions.requests), &self.pipeline.context);
            let mut changes = Changes::default();
            let accepts_batches = has_sources && self.pipeline.pending.len() < MAX_PENDING_EVENTS;
            tokio::select! {
                batch = self.sources.batches.recv(), if accepts_batches => match batch {
                    Some(batch) => self.process_arrived_batches(batch, &mut changes).await?,
                    None => has_sources = false,
                },
                () = self.pipeline.wait_for_files(), if self.pipeline.is_busy() => {}
                outcomes = self.action_runner.wait_for_outcomes() => for (id, outcome) in outcomes? {
                    self.pipeline.actions.set_outcome(id, outcome);
                },
                _ = maintenance.tick() => self.run_maintenance(&mut changes).await?,
                () = std::future::ready(()), if self.is_pruning => self.prune_store().await,
                _ = hangups.recv() => self.reload_config().await,
                () = self.stop_signals.wait_for_signal() => return self.shut_down().await,
            }
            if !self.commit_changes(changes).await? {
                // A later batch's position would skip the events that could not be stored.
                return self.stop_dispatcher().await;
            }
            if self.sources.take_caught_up() {
                self.announce_start();
            }
        }
        self.finish_pass().await
    }

    async fn process_arrived_batches(
        &mut self,
        first: crate::source::Batch,
        changes: &mut Changes,
    ) -> anyhow::Result<()> {
        let mut record_count = self.process_batch(first, changes).await?;
        while record_count < MAX_RECORDS_PER_COMMIT
            && let Ok(batch) = self.sources.batches.try_recv()
        {
            record_count += self.process_batch(batch, changes).await?.max(1);
        }
        Ok(())
    }

    fn announce_start(&self) {
        if !self.options.dry_run {
            self.pipeline.context.config.claim_subscriptions(self.now());
        }
        if !self.options.once {
            tracing::info!("watching {}", self.sources.list_names().map(Text::as_str).collect::<Vec<_>>().join("; "));
        }
    }

    async fn shut_down(mut self) -> anyhow::Result<()> {
        let _ = sd_notify::notify(&[NotifyState::Stopping]);
        // Batches from a pipe cannot be read again.
        let mut changes = Changes::default();
        self.sources.batches.close();
        while let Some(batch) = self.sources.batches.recv().await {
            self.process_batch(batch, &mut changes).await?;
        }
        let _ = timeout(Duration::from_secs(5), self.commit_changes(changes)).await;
        self.stop_dispatcher().await
    }

    async fn stop_dispatcher(mut self) -> anyhow::Result<()> {
        self.dispatcher.shut_down(ShutdownMode::Stop).await?;
        tracing::info!("stopped");
        Ok(())
    }

    /// Sends what is due after the sources have ended, as with `--once`.
    async fn finish_pass(mut self) -> anyhow::Result<()> {
        let _ = sd_notify::notify(&[NotifyState::Stopping]);
        let mut changes = Changes::default();
        self.run_maintenance(&mut changes).await?;
        if let Some(task) = self.subscription_pruning.take() {
            task.await?;
        }
        self.commit_changes(changes).await?;
        while self.is_pruning {
            self.prune_store().await;
        }
        let undelivered_count = tokio::select! {
            count = self.dispatcher.shut_down(ShutdownMode::Drain) => count?,
            () = self.stop_signals.wait_for_signal() => self.dispatcher.shut_down(ShutdownMode::Stop).await?,
        };
        let describe_error = |name: &Text| Some(format!("{name}: {}", self.states.get(name)?.error.as_ref()?));
        let mut errors: Vec<_> = self.sources.list_names().filter_map(describe_error).collect();
        if undelivered_count > 0 {
            let messages = format_count(undelivered_count, "message");
            errors.push(format!("{messages} could not be delivered; `jobherald status` says why"));
        }
        if errors.is_empty() { Ok(()) } else { bail!(errors.join("; ")) }
    }
}
