//! A capture stream yields the same events however it is chunked, paused or repeated.

use jiff::tz::TimeZone;
use jobherald::testing::{
    AppContext, CaptureReader, Clock, Config, EventKind, Exit, FailureHistory, Item, Job, LogResult, ReaderCheckpoint,
    Seconds, SnapshotBatch, State, Timestamp, Tracker, diagnose_events, route_event, track_batch,
};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use std::sync::LazyLock;

const HEADER: &str = "JOB DETAILS FOR JOB";
const NOW: Timestamp = Timestamp::EPOCH;

static CONTEXT: LazyLock<AppContext> =
    LazyLock::new(|| AppContext::new(Config::parse("", None).unwrap(), Clock::default()).unwrap());

/// The real captures and the recorded scenarios.
static STREAMS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let directories = ["captures", "tests/fixtures/scenarios"].map(|path| std::fs::read_dir(path).unwrap());
    let mut paths: Vec<_> = directories.into_iter().flatten().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths.iter().map(|path| std::fs::read_to_string(path).unwrap()).collect()
});

fn select_stream() -> impl Strategy<Value = &'static str> {
    (0..STREAMS.len()).prop_map(|index| STREAMS[index].as_str())
}

/// Generates a stream in which some byte ranges are deleted, or replaced by text that resembles a record boundary.
fn generate_corrupt_stream() -> impl Strategy<Value = Vec<u8>> {
    let noise =
        select(&["", "\n", "\n\n", "\0\0", "\r\n", "JobId=", "x JobId=5 JobName=", "JOB DETAILS FOR JOB 5\n"][..]);
    let edits = prop::collection::vec((any::<Index>(), 0..200usize, noise), 0..8);
    (select_stream(), edits).prop_map(|(stream, edits)| {
        let mut bytes = stream.as_bytes().to_vec();
        for (start, deleted_length, noise) in edits {
            let start = start.index(bytes.len());
            bytes.splice(start..(start + deleted_length).min(bytes.len()), noise.bytes());
        }
        bytes
    })
}

fn generate_pauses() -> impl Strategy<Value = Vec<Index>> {
    prop::collection::vec(any::<Index>(), 1..40)
}

/// Resumes from the serialized checkpoint at each pause. With `emits_tails`, each pause exceeds the idle timeout.
fn read_with_pauses(bytes: &[u8], pauses: &[Index], emits_tails: bool) -> Vec<Item> {
    let mut ends: Vec<_> = pauses.iter().map(|pause| pause.index(bytes.len())).chain([bytes.len()]).collect();
    ends.sort_unstable();
    let mut reader = CaptureReader::new(ReaderCheckpoint::default(), TimeZone::UTC);
    let mut items = Vec::new();
    for end in ends {
        let checkpoint: ReaderCheckpoint =
            serde_json::from_str(&serde_json::to_string(reader.checkpoint()).unwrap()).unwrap();
        reader = CaptureReader::new(checkpoint.clone(), TimeZone::UTC);
        reader.push_bytes(&bytes[checkpoint.offset as usize..end], &mut items);
        // Only snapshots: a header with no record after the timeout correctly marks its job as lost.
        if emits_tails && let Some((_, item @ Item::Snapshot(_))) = reader.peek_tail() {
            items.push(item);
        }
    }
    reader.finish_stream(&mut items);
    items
}

fn read_stream(stream: &str) -> Vec<Item> {
    read_with_pauses(stream.as_bytes(), &[], false)
}

#[derive(Debug, PartialEq)]
struct EventSummary {
    id: String,
    kind: EventKind,
    previous_state: Option<State>,
    state: State,
    exit: Option<Exit>,
}

/// Tracks, diagnoses and routes `items` as one batch, and returns the events that are not repeats.
fn run_pipeline(items: Vec<Item>) -> Vec<EventSummary> {
    assert_eq!(items.iter().find(|item| matches!(item, Item::Damaged { .. })), None);
    let config = &CONTEXT.config;
    let batch = SnapshotBatch { items, ..SnapshotBatch::default() };
    let tracked = track_batch(&mut Tracker::default(), batch, config, |_: &Job| None, NOW);
    let inspected = tracked.into_iter().map(|pending| (pending, LogResult::default())).collect();
    diagnose_events(&mut FailureHistory::default(), inspected, &CONTEXT, NOW)
        .into_iter()
        .map(|pending| route_event(pending, config, None, NOW).transition)
        .filter(|transition| !transition.is_repeat)
        .map(|transition| transition.event)
        .map(|event| EventSummary {
            id: event.id,
            kind: event.kind,
            previous_state: event.previous_state,
            state: event.job.state,
            exit: event.job.outcome.exit,
        })
        .collect()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn chunking_does_not_change_the_records(bytes in generate_corrupt_stream(), pauses in generate_pauses()) {
        prop_assert_eq!(read_with_pauses(&bytes, &pauses, false), read_with_pauses(&bytes, &[], false));
    }

    #[test]
    fn emitting_tails_does_not_change_the_events(stream in select_stream(), pauses in generate_pauses()) {
        let items = read_with_pauses(stream.as_bytes(), &pauses, true);
        prop_assert_eq!(run_pipeline(items), run_pipeline(read_stream(stream)));
    }

    #[test]
    fn repeated_snapshots_emit_no_duplicate_event(
        stream in select_stream(),
        last_index in any::<Index>(),
        repeats in prop::collection::vec(any::<(Index, Index)>(), 1..20),
    ) {
        // The stream stops at `last_index`, and then Slurm purges that record's job.
        let mut items = read_stream(stream);
        items.truncate(last_index.index(items.len()) + 1);
        if stream.contains(HEADER) && let Some(Item::Snapshot(last)) = items.last() {
            items.push(Item::UnknownJob { id: last.job.get_parent_id().clone(), at: last.at + Seconds(30) });
        }
        let expected = run_pipeline(items.clone());
        for (insert_index, source_index) in repeats {
            let insert_index = insert_index.index(items.len()) + 1;
            items.insert(insert_index, items[source_index.index(insert_index)].clone());
        }
        prop_assert_eq!(run_pipeline(items), expected);
    }
}
