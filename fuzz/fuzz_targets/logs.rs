//! A job's logs, from masking, error blocks and diagnosis to its messages. A form feed separates two files.
#![no_main]

use jobherald::testing::{Event, EventKind, LogExcerpt, State, Visibility, diagnose_event};
use jobherald_fuzz::{CONTEXT, parse_stream, render_events, run_pipeline};
use std::sync::LazyLock;

const CAPTURE: &[u8] = include_bytes!("../../captures/failed-exit-1.txt");
static FAILURE: LazyLock<Event> = LazyLock::new(|| run_pipeline(parse_stream([CAPTURE]), None).pop().unwrap());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut event = FAILURE.clone();
    event.job.state =
        [State::Failed, State::Completed, State::Timeout, State::Cancelled, State::Running][bytes.len() % 5].clone();
    event.kind = match &event.job.state {
        State::Running => EventKind::Running,
        state => EventKind::from_terminal_state(state),
    };
    let input = String::from_utf8_lossy(bytes);
    let files = ["job.err", "job.out"].into_iter().zip(input.splitn(2, '\x0c'));
    let logs: Vec<_> = files.map(|(path, text)| LogExcerpt { path: path.into(), text: text.into() }).collect();
    let report = CONTEXT.catalog.analyze_logs(&event.job, &logs);
    diagnose_event(&mut event, report, None);
    render_events(vec![event.clone()], Visibility::Public);
    render_events(vec![event.clone(), event], Visibility::Private);
});
