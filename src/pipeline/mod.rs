//! From snapshots to routed events: track, inspect, diagnose, rule. `replay` and `watch` share it.
//!
//! [`core`] holds the synchronous steps. Between them, an event that needs its owner's files waits in a queue
//! while they are read in the background.

mod actions;
pub mod core;
mod crash_checks;
pub mod lookup;
mod queue;
mod site_diagnoses;
mod user_checks;

pub use actions::{ActionOutcome, ActionRequest};
pub use core::{PendingEvent, RoutedEvent};
pub use site_diagnoses::SiteDiagnoses;

use crate::config::{Config, Subscription};
use crate::context::AppContext;
use crate::diagnose::FailureHistory;
use crate::inspect::{LogAccess, LogResult, LogScheduler, LogTask, LogWriters, ReadPurpose, ScriptAccess};
use crate::model::{Event, Job, Phase, Snapshot, State, Text, Timestamp, Trust, WarningKind};
use crate::parse::iter_snapshots;
use crate::rule;
use crate::source::slurm::SampledResources;
use crate::subscription::{StoredSubscription, Subscriptions};
use crate::track::{self, ArrayProgress, SnapshotBatch, Tracker, Transition};
use crate::user_process::{AccountError, Accounts};
use actions::ActionQueue;
use crash_checks::CrashChecks;
use foldhash::{HashMap, HashSet};
use queue::PendingQueue;
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use std::time::Duration;
use user_checks::UserChecks;

/// A diagnosed event that is routed again once its owner's subscription file can be read.
#[derive(Serialize, Deserialize)]
pub struct DeferredEvent {
    pub user: Text,
    pub created_at: jiff::Timestamp,
    event: PendingEvent,
}

pub struct Pipeline {
    pub context: Arc<AppContext>,
    pub tracker: Tracker,
    pub history: FailureHistory,
    pub log_writers: LogWriters,
    pub subscriptions: Arc<Subscriptions>,
    pub pending: PendingQueue,
    pub actions: ActionQueue,
    /// Only a watcher runs rules' actions.
    pub runs_actions: bool,
    /// Not yet stored.
    pub deferred: Vec<DeferredEvent>,
    /// What the sources must sample for the rules.
    pub sampled_resources: SampledResources,
    /// Whether a batch waits for slow users' checks too, because their jobs' snapshots will not come again.
    pub is_single_pass: bool,
    /// Set for a watcher that is not the site's.
    pub site_diagnoses: Option<SiteDiagnoses>,
    logs: LogAccess,
    scheduler: LogScheduler,
    user_checks: UserChecks,
    crash_checks: CrashChecks,
}

impl Pipeline {
    pub fn new(
        context: Arc<AppContext>,
        purpose: ReadPurpose,
        subscriptions: impl IntoIterator<Item = (Text, StoredSubscription)>,
    ) -> Self {
        let accounts = Arc::new(Accounts::default());
        let subscriptions = Arc::new(Subscriptions::new(accounts.clone(), context.clock.clone(), subscriptions));
        let logs = LogAccess { accounts, purpose, scripts: Arc::default() };
        let pipeline = Self {
            sampled_resources: SampledResources::default(),
            is_single_pass: purpose == ReadPurpose::Show,
            context,
            tracker: Tracker::default(),
            history: FailureHistory::default(),
            log_writers: LogWriters::default(),
            pending: PendingQueue::default(),
            actions: ActionQueue::default(),
            runs_actions: false,
            deferred: Vec::new(),
            site_diagnoses: None,
            scheduler: LogScheduler::new(logs.clone()),
            crash_checks: CrashChecks::new(logs.clone()),
            user_checks: UserChecks::new(logs.clone(), subscriptions.clone()),
            subscriptions,
            logs,
        };
        pipeline.select_sampled_resources();
        pipeline
    }

    /// It sends Slurm no request until it is given sources.
    pub fn get_scripts(&self) -> &ScriptAccess {
        &self.logs.scripts
    }

    pub fn set_context(&mut self, context: Arc<AppContext>) {
        self.logs.scripts.set_sources(&context.config);
        self.subscriptions.invalidate_cache();
        self.context = context;
        self.select_sampled_resources();
    }

    fn select_sampled_resources(&self) {
        self.sampled_resources.disable_all();
        self.sampled_resources.enable_for_rules(&self.context.config.rule_set.rules);
        for subscription in self.subscriptions.list_with_sample_rules(&self.context.config) {
            self.sampled_resources.enable_for_rules(&subscription.rule_set.rules);
        }
    }

    /// Tracks `batch`, and routes the events that need no file. The others come from [`Self::route_ready`].
    pub async fn submit_batch(&mut self, batch: SnapshotBatch, now: Timestamp) -> Vec<RoutedEvent> {
        let events = self.track_batch(batch, now).await;
        let mut ready = self.pending.take_ready();
        for event in events {
            match self.get_immediate_result(&event) {
                Some(result)
                    if !self.pending.has_thread(&event.transition.thread)
                        && !self.awaits_subscription(&event)
                        && !self.awaits_site_diagnosis(&event, &result) =>
                {
                    ready.push((event, result));
                }
                result => {
                    let id = self.pending.allocate_id();
                    self.enqueue_event(id, event, result);
                }
            }
        }
        // A queued event follows the events of its job that were not queued.
        ready.extend(self.pending.take_ready());
        self.route_inspected(ready, now)
    }

    /// Like [`Self::submit`], but waits for every file and keeps the events' order.
    pub async fn process_batch(&mut self, batch: SnapshotBatch, now: Timestamp) -> Vec<RoutedEvent> {
        let events = self.track_batch(batch, now).await;
        let tasks =
            events.iter().map(|pending| (&pending.transition.event, pending.needs_logs(), &pending.shared_logs[..]));
        let results = read_all_logs(&self.logs, &mut self.scheduler, tasks, &self.context).await;
        self.route_inspected(events.into_iter().zip(results).collect(), now)
    }

    /// Resumes an event that was pending when the last watcher stopped.
    pub fn restore_pending(&mut self, id: u64, event: PendingEvent) {
        if ActionQueue::owns_id(id) {
            return self.enqueue_action(id, event);
        }
        if let Some(user) = &event.transition.event.job.user {
            self.check_user(user.clone());
        }
        let result = self.get_immediate_result(&event);
        self.enqueue_event(id, event, result);
    }

    /// Starts a background read of `user`'s subscription file.
    pub fn check_user(&mut self, user: Text) {
        self.user_checks.start_check(user, Vec::new(), &self.context);
    }

    /// Whether any file is being read.
    pub fn is_busy(&self) -> bool {
        !self.scheduler.is_idle()
            || !self.user_checks.is_idle()
            || self.site_diagnoses.as_ref().is_some_and(|site| !site.is_idle())
    }

    /// Returns when some files have been read. It is cancel safe.
    pub async fn wait_for_files(&mut self) {
        tokio::select! {
            results = self.scheduler.wait_for_results(self.context.get_read_settings()), if !self.scheduler.is_idle() => {
                for (id, result) in results {
                    self.set_log_result(id, result);
                }
            }
            Some(results) = async { self.site_diagnoses.as_mut()?.wait_for_responses().await } => {
                for (id, result) in results {
                    self.pending.set_log_result(id, result);
                }
            }
            Some(user) = self.user_checks.wait_for_check(&self.context) => self.pending.mark_subscription_checked(&user),
            else => {}
        }
    }

    pub fn route_ready(&mut self, now: Timestamp) -> Vec<RoutedEvent> {
        let mut routed = self.route_acted_events(now);
        let inspected = self.pending.take_ready();
        routed.extend(self.route_inspected(inspected, now));
        routed
    }

    /// `None` if the user had not subscribed when the event happened.
    pub fn route_deferred(&self, deferred: DeferredEvent, now: Timestamp) -> Option<RoutedEvent> {
        let subscription = self.get_subscription(&deferred.event.transition.event.job)?;
        let was_subscribed = self.subscriptions.get_creation_time(&deferred.user)? <= deferred.created_at;
        was_subscribed.then(|| self.route_with_mutes(deferred.event, Some(subscription), now))
    }

    /// Routes an event that no job caused.
    pub fn route_incident(&self, incident: Event, now: Timestamp) -> RoutedEvent {
        core::route_event(Transition::from_event(incident).into(), &self.context.config, None, now)
    }

    /// An array is unfinished while an event of one of its tasks is pending.
    pub fn get_array_progress(&self, array: &str) -> Option<ArrayProgress> {
        if self.pending.has_array(array) || self.actions.events.has_array(array) {
            Some(ArrayProgress::Unfinished)
        } else {
            self.tracker.get_array_progress(array)
        }
    }

    /// Drops what was last updated before `before`.
    pub fn prune_state(&mut self, before: Timestamp, now: Timestamp) {
        self.history.prune_records(before);
        self.log_writers.prune_lists(before);
        self.user_checks.prune_write_times(now);
        self.crash_checks.prune_states(now);
    }

    /// For a caller that has no store.
    pub fn discard_changes(&mut self) {
        self.tracker.take_changed();
        self.history.take_changed_records();
        self.log_writers.take_changes();
        self.subscriptions.take_changes();
        self.deferred.clear();
    }

    async fn track_batch(&mut self, mut batch: SnapshotBatch, now: Timestamp) -> Vec<PendingEvent> {
        track::join_components(&mut batch.items);
        let users = self.check_users(&mut batch).await;
        let subscriptions: HashMap<_, _> = users
            .into_iter()
            .filter_map(|user| Some((user.clone(), self.subscriptions.get(&user, &self.context.config)?)))
            .collect();
        for subscription in subscriptions.values() {
            self.sampled_resources.enable_for_rules(&subscription.rule_set.rules);
        }
        self.check_crashes(&mut batch, &subscriptions).await;
        for Snapshot { at, job, .. } in iter_snapshots(&mut batch.items) {
            self.history.observe_gpu_usage(job, now);
            if job.state == State::Running {
                job.files.crash_cause = self.crash_checks.get_cause(job, *at);
            }
            if job.state.get_phase() == Phase::Running
                && let Some(time) = self.user_checks.get_write_time(job)
            {
                job.record_last_write(Some(time.written_at), time.checked_at.min(*at));
            }
        }
        let get_subscription = |job: &Job| {
            let subscription = subscriptions.get(job.user.as_ref()?)?;
            (!self.context.config.is_served_by_other_watcher(job)).then(|| subscription.clone())
        };
        let mut events = core::track_batch(&mut self.tracker, batch, &self.context.config, get_subscription, now);
        for pending in &events {
            let job = &pending.transition.event.job;
            if self.logs.get_immediate_result(job, &self.context.config).is_none() {
                self.log_writers.observe_job(job, now);
            }
        }
        for pending in &mut events {
            if self.get_immediate_result(pending).is_none() {
                pending.shared_logs = self.log_writers.find_shared_logs(pending.transition.event.get_inspected_job());
            }
        }
        events
    }

    /// Starts the checks of the batch's users and gives their names. Also marks each job with its cluster.
    ///
    /// Rules on live jobs are evaluated during tracking, so this waits briefly. After a late check they fire at the job's
    /// next snapshot, and its other events wait in the queue.
    async fn check_users(&mut self, batch: &mut SnapshotBatch) -> Vec<Text> {
        let mut running_jobs: HashMap<Text, Option<Vec<Job>>> = HashMap::default();
        for Snapshot { job, .. } in iter_snapshots(&mut batch.items) {
            job.cluster.clone_from(&batch.cluster);
            let Some(user) = &job.user else { continue };
            let jobs = running_jobs.entry(user.clone()).or_insert_with(|| {
                let lookup = self.logs.accounts.get_cached(user);
                let has_no_files = matches!(lookup, Some(Err(AccountError::NotFound | AccountError::OtherUser)));
                (!has_no_files).then(Vec::new)
            });
            if let Some(jobs) = jobs
                && job.state.get_phase() == Phase::Running
            {
                jobs.push(job.clone());
            }
        }
        let users = running_jobs.keys().cloned().collect();
        let mut awaited_users = HashSet::default();
        for (user, jobs) in running_jobs {
            let Some(jobs) = jobs else { continue };
            if self.is_single_pass || !self.user_checks.is_slow(&user) {
                awaited_users.insert(user.clone());
            }
            self.user_checks.start_check(user, jobs, &self.context);
        }
        let timeout = if self.is_single_pass { Duration::MAX } else { user_checks::WAIT_TIMEOUT };
        let wait = async {
            while !awaited_users.is_empty()
                && let Some(user) = self.user_checks.wait_for_check(&self.context).await
            {
                self.pending.mark_subscription_checked(&user);
                if !self.user_checks.is_running(&user) {
                    awaited_users.remove(&user);
                }
            }
        };
        let _ = tokio::time::timeout(timeout, wait).await;
        for user in awaited_users {
            self.user_checks.mark_slow(user);
        }
        users
    }

    /// Starts the crash checks that are due for the running jobs in `batch`.
    async fn check_crashes(&mut self, batch: &mut SnapshotBatch, subscriptions: &HashMap<Text, Arc<Subscription>>) {
        self.crash_checks.collect_results(Duration::ZERO).await;
        let config = &self.context.config;
        let now = self.context.clock.now();
        let mut tasks: HashMap<Text, HashMap<_, LogTask>> = HashMap::default();
        let mut has_captures = false;
        for Snapshot { at, job, .. } in iter_snapshots(&mut batch.items) {
            let Some(user) = &job.user else { continue };
            if job.state != State::Running || !self.crash_checks.is_due(job, now) {
                continue;
            }
            let subscription = subscriptions.get(user).filter(|_| !config.is_served_by_other_watcher(job));
            let mut rules = core::list_rules(config, subscription.map(Arc::as_ref));
            if rules.any(|rule| rule::may_report_crash(rule, job, *at))
                && self.logs.get_immediate_result(job, config).is_none()
            {
                has_captures |= job.trust != Trust::Slurm;
                let task = LogTask { job: job.clone(), shared_logs: self.log_writers.find_shared_logs(job) };
                tasks.entry(user.clone()).or_default().insert(track::get_run_key(job), task);
            }
        }
        for (user, tasks) in tasks {
            self.crash_checks.start_check(user, tasks.into_values().collect(), self.is_single_pass, &self.context);
        }
        // Slurm's next poll lists the jobs again, but their next capture may be far off.
        if self.is_single_pass {
            self.crash_checks.collect_results(Duration::MAX).await;
        } else if has_captures {
            self.crash_checks.collect_results(user_checks::WAIT_TIMEOUT).await;
        }
    }

    /// Whether `pending` reports a crash that the logs no longer show. Its rules may then fire again.
    fn retract_crash(&mut self, pending: &PendingEvent, result: &mut LogResult) -> bool {
        let Some(rule_ids) = pending.get_crash_rules() else { return false };
        let job = &pending.transition.event.job;
        crash_checks::discard_outdated_error(result, job);
        if result.report.diagnosis.is_some() {
            return false;
        }
        self.tracker.retract_fired_rules(job, rule_ids);
        self.crash_checks.clear_cause(job);
        true
    }

    fn get_subscription(&self, job: &Job) -> Option<Arc<Subscription>> {
        let subscription = self.subscriptions.get(job.user.as_ref()?, &self.context.config)?;
        (!self.context.config.is_served_by_other_watcher(job)).then_some(subscription)
    }

    fn get_immediate_result(&self, pending: &PendingEvent) -> Option<LogResult> {
        get_immediate_result(&self.logs, &pending.transition.event, pending.needs_logs(), &self.context.config)
    }

    fn awaits_site_diagnosis(&self, pending: &PendingEvent, result: &LogResult) -> bool {
        self.site_diagnoses.is_some() && SiteDiagnoses::is_needed(&pending.transition.event, result)
    }

    fn awaits_subscription(&self, pending: &PendingEvent) -> bool {
        pending.transition.event.job.user.as_ref().is_some_and(|user| self.user_checks.is_running(user))
    }

    fn enqueue_event(&mut self, id: u64, event: PendingEvent, log_result: Option<LogResult>) {
        if log_result.is_none() {
            let job = event.transition.event.get_inspected_job().clone();
            self.scheduler.submit_task(id, LogTask { job, shared_logs: event.shared_logs.clone() });
        }
        let awaits_subscription = self.awaits_subscription(&event);
        self.pending.push(id, event, None, awaits_subscription);
        if let Some(result) = log_result {
            self.set_log_result(id, result);
        }
    }

    /// If the log is another user's, the site's watcher supplies the result later.
    fn set_log_result(&mut self, id: u64, result: LogResult) {
        if let Some(site) = &mut self.site_diagnoses
            && let Some(event) = self.pending.get(id).map(|pending| &pending.transition.event)
            && SiteDiagnoses::is_needed(event, &result)
            && site.submit_request(id, event.job.clone())
        {
            return;
        }
        self.pending.set_log_result(id, result);
    }

    fn route_inspected(&mut self, mut inspected: Vec<(PendingEvent, LogResult)>, now: Timestamp) -> Vec<RoutedEvent> {
        inspected.retain_mut(|(pending, result)| !self.retract_crash(pending, result));
        for (pending, result) in inspected.iter_mut().filter(|(pending, _)| pending.get_crash_rules().is_none()) {
            for file in &mut result.files {
                if let Some(checkpoint) = file.checkpoint.take() {
                    self.log_writers.set_checkpoint(
                        pending.transition.event.get_inspected_job(),
                        &file.pattern,
                        checkpoint,
                    );
                }
            }
        }
        let events = core::diagnose_events(&mut self.history, inspected, &self.context, now);
        events
            .into_iter()
            .filter_map(|event| self.hold_for_action(event).map(|event| self.route_event(event, now)))
            .collect()
    }

    fn route_event(&mut self, event: PendingEvent, now: Timestamp) -> RoutedEvent {
        let job = &event.transition.event.job;
        let subscription = self.get_subscription(job);
        let unknown_user = job.user.clone().filter(|user| self.subscriptions.is_unknown(user));
        let Some(user) = unknown_user else {
            return self.route_with_mutes(event, subscription, now);
        };
        self.deferred.push(DeferredEvent { user, created_at: jiff::Timestamp::now(), event: event.clone() });
        let mut routed = self.route_with_mutes(event, None, now);
        routed.routing.record_unavailable_subscription();
        routed
    }

    fn route_with_mutes(
        &self,
        event: PendingEvent,
        subscription: Option<Arc<Subscription>>,
        now: Timestamp,
    ) -> RoutedEvent {
        let subscription = self.subscriptions.apply_stored_mutes(subscription, &event.transition.event.job, now);
        core::route_event(event, &self.context.config, subscription.as_deref(), now)
    }
}

/// Reads the logs of the jobs that are running or have ended, and diagnoses every event. `why` needs no more of the pipeline than this.
pub async fn diagnose_with_logs(events: &mut [(&mut Event, Option<WarningKind>)], context: &AppContext) {
    diagnose_with_scripts(events, ScriptAccess::default(), context).await;
}

/// Like [`diagnose_with_logs`], and also queries `scripts` for the failed jobs' batch scripts.
async fn diagnose_with_scripts(
    events: &mut [(&mut Event, Option<WarningKind>)],
    scripts: ScriptAccess,
    context: &AppContext,
) {
    let logs = &LogAccess { accounts: Arc::default(), purpose: ReadPurpose::Show, scripts: scripts.into() };
    let tasks = events
        .iter()
        .map(|(event, _)| (&**event, core::needs_logs(event) || event.job.state == State::Running, &[][..]));
    let results = read_all_logs(logs, &mut LogScheduler::new(logs.clone()), tasks, context).await;
    for ((event, warning), result) in events.iter_mut().zip(results) {
        core::diagnose_event(event, result, *warning, context);
    }
}

fn get_immediate_result(logs: &LogAccess, event: &Event, needs_logs: bool, config: &Config) -> Option<LogResult> {
    if needs_logs { logs.get_immediate_result(event.get_inspected_job(), config) } else { Some(LogResult::default()) }
}

/// One result for each event, in order. Each comes with whether it needs its logs.
async fn read_all_logs<'a>(
    logs: &LogAccess,
    scheduler: &mut LogScheduler,
    events: impl Iterator<Item = (&'a Event, bool, &'a [crate::inspect::SharedLog])>,
    context: &AppContext,
) -> Vec<LogResult> {
    let mut results = Vec::new();
    for (index, (event, needs_logs, shared_logs)) in (0..).zip(events) {
        results.push(get_immediate_result(logs, event, needs_logs, &context.config).unwrap_or_else(|| {
            scheduler.submit_task(
                index,
                LogTask { job: event.get_inspected_job().clone(), shared_logs: shared_logs.to_vec() },
            );
            LogResult::default()
        }));
    }
    while !scheduler.is_idle() {
        for (index, result) in scheduler.wait_for_results(context.get_read_settings()).await {
            results[index as usize] = result;
        }
    }
    results
}
