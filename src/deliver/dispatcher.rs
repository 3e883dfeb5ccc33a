//! The task that feeds [`DispatchState`] and executes its actions.

use super::dry_run::DryRunPrinter;
use super::resolve::Resolution;
use super::state::{
    Action, AttemptOutcome, ClockReading, DeliveryResult, DispatchState, Input, ShutdownMode, SyncRequest,
};
use super::{Sender, format_destination, sync};
use crate::host::Clock;
use crate::metrics::{DeliveryLabel, Metrics};
use crate::model::Text;
use crate::store::{Lease, QueueChange, QueuedMessage, StoredRoute};
use anyhow::Context;
use foldhash::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::mpsc;
use tokio::task::{JoinHandle, JoinSet};

/// How often the subscriptions behind failing queues are read again, in case their address was corrected.
const REFRESH_INTERVAL: Duration = Duration::from_secs(10);

enum DispatcherCommand {
    Input(Input),
    Reload(Arc<Sender>),
    CheckFailingRoutes,
}

pub struct Dispatcher {
    commands: mpsc::UnboundedSender<DispatcherCommand>,
    task: JoinHandle<anyhow::Result<usize>>,
}

impl Dispatcher {
    /// Starts with the messages that an earlier watcher left queued. A dry run has no lease.
    pub async fn start(sender: Sender, lease: Option<Arc<Lease>>, metrics: Arc<Metrics>) -> anyhow::Result<Self> {
        let routes = sender
            .store
            .run_exclusive(|store| store.list_queued_routes().map_err(|error| store.explain_error(error)))
            .await?;
        let users: HashSet<_> = routes.into_iter().filter_map(|(_, route)| route.defined_by).collect();
        sender.subscriptions.refresh_users(users, &sender.context.config).await;
        let (commands, receiver) = mpsc::unbounded_channel();
        let dispatch_loop = DispatchLoop {
            state: DispatchState::new(read_clock(&sender.context.clock)),
            sender: Arc::new(sender),
            lease,
            metrics,
            printer: Arc::default(),
            commands: commands.clone(),
            tasks: JoinSet::new(),
            next_refresh_at: Instant::now() + REFRESH_INTERVAL,
        };
        Ok(Self { commands, task: tokio::spawn(dispatch_loop.run_loop(receiver)) })
    }

    /// Call it after the commit of `messages` and before the store's lock is released.
    pub fn submit_messages(&self, messages: Vec<QueuedMessage>) {
        if !messages.is_empty() {
            let _ = self.commands.send(DispatcherCommand::Input(Input::Enqueued(messages)));
        }
    }

    pub fn set_sender(&self, sender: Sender) {
        let _ = self.commands.send(DispatcherCommand::Reload(Arc::new(sender)));
    }

    /// Returns the number of undelivered messages. It may be called again, to stop a drain.
    pub async fn shut_down(&mut self, mode: ShutdownMode) -> anyhow::Result<usize> {
        let _ = self.commands.send(DispatcherCommand::Input(Input::Shutdown(mode)));
        (&mut self.task).await?
    }
}

fn read_clock(clock: &Clock) -> ClockReading {
    ClockReading { instant: Instant::now(), time: clock.now() }
}

struct DispatchLoop {
    state: DispatchState,
    sender: Arc<Sender>,
    lease: Option<Arc<Lease>>,
    metrics: Arc<Metrics>,
    printer: Arc<DryRunPrinter>,
    commands: mpsc::UnboundedSender<DispatcherCommand>,
    tasks: JoinSet<()>,
    next_refresh_at: Instant,
}

impl DispatchLoop {
    async fn run_loop(mut self, mut receiver: mpsc::UnboundedReceiver<DispatcherCommand>) -> anyhow::Result<usize> {
        loop {
            // A task that panicked never sends its result, so a drain would wait for it forever.
            while let Some(result) = self.tasks.try_join_next() {
                result.context("a delivery task panicked")?;
            }
            let now = read_clock(&self.sender.context.clock);
            let may_send = self.lease.as_ref().is_none_or(|lease| lease.is_held());
            for action in self.state.take_actions(may_send, now) {
                match action {
                    Action::Send(mut request) => {
                        let sender = self.sender.clone();
                        let printer = self.printer.clone();
                        self.spawn_task(async move {
                            let result = sender.attempt_send(&mut request, &printer).await;
                            DispatcherCommand::Input(Input::Attempted(request, result))
                        });
                    }
                    Action::Sync(request) => self.spawn_sync(request),
                    Action::Exit => {
                        self.tasks.shutdown().await;
                        if self.sender.transport.is_none() {
                            self.printer.print_totals();
                        }
                        return self.count_undelivered().await;
                    }
                }
            }
            if now.instant >= self.next_refresh_at {
                self.spawn_refresh(now);
            }
            let mut commands = Vec::new();
            let wake_time = self.state.get_wake_time(now).into();
            let _ = tokio::time::timeout_at(wake_time, receiver.recv_many(&mut commands, 1024)).await;
            let now = read_clock(&self.sender.context.clock);
            for command in commands {
                self.handle_command(command, now);
            }
        }
    }

    fn handle_command(&mut self, command: DispatcherCommand, now: ClockReading) {
        match command {
            DispatcherCommand::Reload(sender) => {
                self.sender = sender;
                self.state.handle_input(Input::RoutesChanged, now);
            }
            DispatcherCommand::CheckFailingRoutes => self.check_failing_routes(|_| true, now),
            DispatcherCommand::Input(Input::Enqueued(messages)) => {
                // A subscription changes without a reload, and these messages may be the first under its new version.
                let users: HashSet<_> =
                    messages.iter().filter_map(|message| message.route.defined_by.as_ref()).collect();
                if !users.is_empty() {
                    self.check_failing_routes(
                        |route| route.defined_by.as_ref().is_some_and(|user| users.contains(user)),
                        now,
                    );
                }
                self.state.handle_input(Input::Enqueued(messages), now);
            }
            DispatcherCommand::Input(Input::Attempted(request, result)) => {
                let QueuedMessage { route, attempts, .. } = &request.message;
                let destination = format_destination(&route.notifier, &route.target);
                let attempt_count = attempts + 1;
                if let Some(outcome) = self.state.handle_input(Input::Attempted(request, result), now) {
                    report_outcome(outcome, &destination, attempt_count, &self.metrics);
                }
            }
            DispatcherCommand::Input(input) => _ = self.state.handle_input(input, now),
        }
    }

    fn check_failing_routes(&mut self, predicate: impl Fn(&StoredRoute) -> bool, now: ClockReading) {
        let has_moved =
            |route: &StoredRoute| predicate(route) && matches!(self.sender.resolve_route(route), Resolution::Moved(_));
        if self.state.list_failing_routes(now).any(has_moved) {
            self.state.handle_input(Input::RoutesChanged, now);
        }
    }

    fn spawn_task(&mut self, task: impl Future<Output = DispatcherCommand> + Send + 'static) {
        let commands = self.commands.clone();
        self.tasks.spawn(async move { _ = commands.send(task.await) });
    }

    fn spawn_refresh(&mut self, now: ClockReading) {
        self.next_refresh_at = now.instant + REFRESH_INTERVAL;
        let users: HashSet<Text> =
            self.state.list_failing_routes(now).filter_map(|route| route.defined_by.clone()).collect();
        let sender = self.sender.clone();
        self.spawn_task(async move {
            sender.subscriptions.refresh_users(users, &sender.context.config).await;
            DispatcherCommand::CheckFailingRoutes
        });
    }

    fn spawn_sync(&mut self, mut request: SyncRequest) {
        let sender = self.sender.clone();
        let commands = self.commands.clone();
        let shared_store = sender.store.clone();
        let execute = move |store: &mut _| {
            let input = match sync::execute_request(store, &sender, &mut request, sender.context.clock.now()) {
                Ok(result) => Input::Synced(result),
                Err(error) => {
                    tracing::warn!("{}; retrying", store.explain_error(error));
                    Input::SyncFailed(request)
                }
            };
            // Sent under the store's lock, so that pages and new messages arrive in the order of their transactions.
            let _ = commands.send(DispatcherCommand::Input(input));
        };
        self.tasks.spawn(async move { shared_store.run_exclusive(execute).await });
    }

    async fn count_undelivered(&mut self) -> anyhow::Result<usize> {
        let counts = self
            .sender
            .store
            .run_exclusive(|store| store.count_queued_messages().map_err(|error| store.explain_error(error)))
            .await?;
        let active_counts = counts.into_iter().filter(|&(queue, _)| !self.state.is_dormant(queue));
        Ok(self.state.failed_count + active_counts.map(|(_, count)| count as usize).sum::<usize>())
    }
}

fn report_outcome(outcome: &AttemptOutcome, destination: &str, attempt_count: u32, metrics: &Metrics) {
    let Some(result) = &outcome.result else { return };
    let is_paused = matches!(outcome.queue_change, Some(QueueChange::Pause { .. }));
    metrics.count_delivery(match result {
        DeliveryResult::Sent(_) => DeliveryLabel::Sent,
        DeliveryResult::Retry(_) if !is_paused => DeliveryLabel::Retry,
        // `status` lists the messages of a paused queue as failed.
        DeliveryResult::Retry(_) | DeliveryResult::Failed(_) => DeliveryLabel::GivenUp,
    });
    let quote_destination = || crate::util::text::quote_code(destination);
    match result {
        DeliveryResult::Sent(_) => tracing::debug!("sent message {} to {}", outcome.message, quote_destination()),
        // A long outage is logged exponentially less often.
        DeliveryResult::Retry(reason) if attempt_count.is_power_of_two() => {
            tracing::warn!("cannot send to {}, will retry: {reason}", quote_destination());
        }
        DeliveryResult::Retry(_) => {}
        DeliveryResult::Failed(reason) => tracing::error!(
            "delivery to {} failed: {reason}. Fix the cause, then run `jobherald retry`",
            quote_destination()
        ),
    }
}
