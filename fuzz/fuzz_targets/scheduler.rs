//! The scheduler's listings and limits, from parsing to a pending job's message. The first line describes the job.
#![no_main]

use jobherald::testing::{
    Event, EventKind, Job, PendingRequest, QueueAnalyzer, QueueRanking, SchedulerState, Seconds, State, Visibility,
    diagnose_event, list_node_limits, parse_limits, scheduler,
};
use jobherald_fuzz::{NOW, render_events};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let input = String::from_utf8_lossy(bytes);
    let Some((first_line, output)) = input.split_once('\n') else { return };
    let [reason, partition, qos, time_limit, count] = first_line.split(' ').collect::<Vec<_>>()[..] else { return };

    // Each parser skips the lines of the other listings.
    let nodes = scheduler::parse_nodes(output);
    let state = SchedulerState {
        settings: scheduler::parse_settings(output),
        partitions: scheduler::parse_partitions(output),
        accounting: parse_limits(output, output),
        node_limits: list_node_limits(&nodes),
        nodes,
        reservations: scheduler::parse_reservations(output),
        licenses: scheduler::parse_licenses(output),
    };
    let ranking = QueueRanking::new(scheduler::parse_queue(output));

    let mut job = Job { id: "9".into(), user: Some("alice".into()), state: State::Pending, ..Job::default() };
    job.reason = Some(reason.into());
    job.submission.account = Some("lab".into());
    job.submission.partition = Some(partition.into());
    job.submission.qos = Some(qos.into());
    job.times.time_limit = time_limit.parse().ok().map(Seconds);
    let count = count.parse().unwrap_or(1);
    let request = PendingRequest {
        tres: ["cpu", "mem", "node", "gres/gpu", "license/matlab"].map(|name| (name.into(), count)).into(),
        has_time_min: Some(false),
        ..PendingRequest::default()
    };
    job.queue_facts = Some(QueueAnalyzer::new(&state, &ranking).find_facts(&job, &request, NOW).into());
    let mut event = Event::new(EventKind::Pending, NOW, job);
    diagnose_event(&mut event, None, None);
    render_events(vec![event], Visibility::Private);
});
