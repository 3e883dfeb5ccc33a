use super::*;
use crate::store::MessageForm;

/// Drives the state machine against a list of queued messages, with a simulated clock.
struct Simulation {
    state: DispatchState,
    now: ClockReading,
    stored: Vec<QueuedMessage>,
    queue_changes: Vec<QueueChange>,
}

fn create_message(seq: i64, queue: i64, job: i64) -> QueuedMessage {
    QueuedMessage {
        seq,
        id: seq.to_string(),
        queue: QueueState { seq: queue, ..QueueState::default() },
        route: StoredRoute::default(),
        thread: Some(job.to_string().into()),
        is_machine_readable: true,
        is_warning: false,
        form: MessageForm::Single,
        owner: None,
        attempts: 0,
        failing_since: None,
        cached_event: None,
    }
}

fn create_success() -> AttemptResult {
    AttemptResult::Sent { receipt: SendRecord::default(), min_interval: Duration::ZERO }
}

fn create_refusal() -> AttemptResult {
    AttemptResult::Refused("HTTP 404".into())
}

impl Simulation {
    const START: Timestamp = Timestamp::from_unix(1_800_000_000);
    const PAGE_LENGTH: usize = 100;

    fn new() -> Self {
        let now = ClockReading { instant: Instant::now(), time: Self::START };
        Self { state: DispatchState::new(now), now, stored: Vec::new(), queue_changes: Vec::new() }
    }

    fn enqueue(&mut self, messages: impl IntoIterator<Item = QueuedMessage>) {
        let messages: Vec<_> = messages.into_iter().collect();
        self.stored.extend(messages.clone());
        self.state.handle_input(Input::Enqueued(messages), self.now);
    }

    /// Returns the second and the `seq` of each attempt.
    fn run_for(&mut self, seconds: i64, respond: impl Fn(&SendRequest) -> AttemptResult) -> Vec<(i64, i64)> {
        let mut attempts = Vec::new();
        for _ in 0..seconds {
            while let actions = self.state.take_actions(true, self.now)
                && !actions.is_empty()
            {
                for action in actions {
                    let input = match action {
                        Action::Send(request) => {
                            attempts.push(((self.now.time - Self::START).0, request.message.seq));
                            let result = respond(&request);
                            Input::Attempted(request, result)
                        }
                        Action::Sync(request) => Input::Synced(self.execute_sync(request)),
                        Action::Exit => return attempts,
                    };
                    self.state.handle_input(input, self.now);
                }
            }
            self.now =
                ClockReading { instant: self.now.instant + Duration::from_secs(1), time: self.now.time + Seconds(1) };
        }
        attempts
    }

    fn execute_sync(&mut self, request: SyncRequest) -> SyncResult {
        for outcome in &request.outcomes {
            self.queue_changes.extend(outcome.queue_change.clone());
            if matches!(outcome.result, Some(DeliveryResult::Sent(_) | DeliveryResult::Failed(_))) {
                self.stored.retain(|message| message.seq != outcome.message);
            }
        }
        let load_page = |&seq: &i64| {
            let of_queue = self.stored.iter().filter(|message| message.queue.seq == seq);
            let messages: Vec<_> = of_queue.take(Self::PAGE_LENGTH).cloned().collect();
            let queue = QueueState { seq, ..QueueState::default() };
            QueuePage { queue, has_more: messages.len() == Self::PAGE_LENGTH, messages }
        };
        SyncResult {
            pages: request.queues_to_load.iter().map(load_page).collect(),
            recorded: request.outcomes,
            failed_count: 0,
        }
    }
}

#[test]
fn refusal_pauses_at_the_fourth_attempt_and_a_successful_probe_drains_the_queue() {
    let mut simulation = Simulation::new();
    simulation.enqueue([create_message(1, 1, 1), create_message(2, 1, 1)]);
    assert_eq!(simulation.run_for(7, |_| create_refusal()), [(0, 1), (1, 1), (3, 1)]);
    assert_eq!(simulation.queue_changes, []);
    assert_eq!(simulation.run_for(1, |_| create_refusal()), [(7, 1)]);
    assert_eq!(simulation.run_for(60, |_| create_success()), [(15, 1), (15, 2)]);
    assert!(matches!(simulation.queue_changes[..], [QueueChange::Pause { .. }, QueueChange::Resume]));
}

#[test]
fn refused_mailbox_is_not_retried_and_delays_no_other_queue() {
    let mut simulation = Simulation::new();
    simulation.enqueue([create_message(1, 1, 1), create_message(2, 1, 1), create_message(3, 2, 1)]);
    let mut attempts = simulation.run_for(3600, |request| match request.message.queue.seq {
        1 => AttemptResult::MailboxRefused("550".into()),
        _ => create_success(),
    });
    attempts.sort_unstable();
    assert_eq!(attempts, [(0, 1), (0, 3)]);
}

#[test]
fn outage_bounds_memory_and_every_message_is_sent_once_afterwards() {
    let mut simulation = Simulation::new();
    let throttle =
        |_: &_| AttemptResult::Transient { reason: String::new(), retry_after: Some(Duration::from_secs(30)) };
    simulation.enqueue([create_message(0, 1, 0)]);
    simulation.run_for(1, throttle);
    simulation.enqueue((1..2000).map(|seq| create_message(seq, 1, seq)));
    assert_eq!(simulation.run_for(29, throttle), []);
    assert_eq!(simulation.state.queues[&1].backlog.count_loaded(), backlog::MAX_LENGTH_WHILE_FAILING);
    let mut sent: Vec<_> = simulation.run_for(100, |_| create_success()).into_iter().map(|(_, seq)| seq).collect();
    sent.sort_unstable();
    assert_eq!(sent, Vec::from_iter(0..2000));
}

#[test]
fn message_that_alone_is_refused_fails_without_blocking_the_queue() {
    let mut simulation = Simulation::new();
    simulation.enqueue((1..=3).map(|seq| QueuedMessage { is_machine_readable: false, ..create_message(seq, 1, seq) }));
    simulation.run_for(60, |request| if request.message.seq == 1 { create_refusal() } else { create_success() });
    assert!(simulation.stored.is_empty());
    assert_eq!(simulation.state.failed_count, 1);
}

#[test]
fn backlog_is_coalesced_without_its_warnings() {
    let mut simulation = Simulation::new();
    let create =
        |seq| QueuedMessage { is_machine_readable: false, is_warning: seq == 5, ..create_message(seq, 1, seq) };
    simulation.enqueue((1..=20).map(create));
    assert_eq!(simulation.run_for(1, |_| create_success()), [(0, 1), (0, 2), (0, 5)]);
}

#[test]
fn no_send_starts_until_a_redirect_has_finished() {
    let mut simulation = Simulation::new();
    simulation.run_for(1, |_| create_success());
    simulation.state.handle_input(Input::RoutesChanged, simulation.now);
    simulation.enqueue([create_message(1, 1, 1)]);
    let actions = simulation.state.take_actions(true, simulation.now);
    assert!(matches!(&actions[..], [Action::Sync(SyncRequest { redirect_except: Some(_), .. })]));
    assert!(simulation.state.take_actions(true, simulation.now).is_empty());
}
