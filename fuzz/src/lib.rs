//! What the targets share: the pipeline's synchronous core and the renderer, after a parser.

use jobherald::testing::{
    AppContext, CaptureReader, Clock, Config, Event, FailureHistory, Item, Job, LogResult, Message, MessageKind,
    ReaderCheckpoint, SnapshotBatch, Subscription, Timestamp, Tracker, Visibility, diagnose_events, join_components,
    route_event, to_safe_json, track_batch,
};
use std::sync::{Arc, LazyLock};

pub const NOW: Timestamp = Timestamp::from_unix(1_800_000_000);

pub static CONTEXT: LazyLock<AppContext> = LazyLock::new(|| {
    let config = Config::parse(include_str!("config.toml"), None).unwrap();
    AppContext::new(config, Clock::default()).unwrap()
});

/// The items of a stream that arrives in these chunks.
pub fn parse_stream<'a>(chunks: impl IntoIterator<Item = &'a [u8]>) -> Vec<Item> {
    let mut reader = CaptureReader::new(ReaderCheckpoint::default(), CONTEXT.config.zone.clone());
    let mut items = Vec::new();
    for chunk in chunks {
        reader.push_bytes(chunk, &mut items);
        reader.peek_tail();
    }
    reader.finish_stream(&mut items);
    items
}

/// Tracks, diagnoses and routes `items`.
pub fn run_pipeline(mut items: Vec<Item>, subscription: Option<Subscription>) -> Vec<Event> {
    let config = &CONTEXT.config;
    let subscription = subscription.map(Arc::new);
    join_components(&mut items);
    let batch = SnapshotBatch { items, ..SnapshotBatch::default() };
    let events = track_batch(&mut Tracker::default(), batch, config, |_: &Job| subscription.clone(), NOW);
    let inspected = events.into_iter().map(|event| (event, LogResult::default())).collect();
    let events = diagnose_events(&mut FailureHistory::default(), inspected, &CONTEXT, NOW);
    events.into_iter().map(|event| route_event(event, config, subscription.as_deref(), NOW).transition.event).collect()
}

/// Renders the last event alone and all events together, and asserts that no output can control a terminal.
pub fn render_events(events: Vec<Event>, visibility: Visibility) {
    let Some(last) = events.last().cloned() else { return };
    let mut output = to_safe_json(&last.to_json()).unwrap();
    let group_form = match last.job.array_job_id {
        Some(_) => MessageKind::Array { finished: true },
        None if events.len() > 2 => MessageKind::Digest { from: last.at, to: NOW },
        None => MessageKind::Summary,
    };
    for (form, events) in [(MessageKind::Single, vec![last]), (group_form, events)] {
        let message =
            Message::new("id".into(), form, events.into_iter().map(|event| event.with_visibility(visibility)));
        output += &CONTEXT.renderer.render_html(&message);
        output += &CONTEXT.config.rule_set.notifiers["chat"].notifier.render_preview(&message, &CONTEXT.renderer);
    }
    assert!(!output.contains(|c: char| c.is_control() && c != '\n' || c == '\u{202e}'), "{output:?}");
}
