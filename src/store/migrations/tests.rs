//! The fixtures were dumped from stores that the released version wrote, and must never be regenerated.

use super::json::FORMAT_2;
use crate::diagnose::FailureRecord;
use crate::model::{Event, Mismatch};
use crate::source::{Position, SourceState};
use crate::store::events::{EvaluationColumns, from_columns};
use crate::store::{HistoryFilter, Store};
use crate::subscription::StoredSubscription;
use crate::track::Run;
use rusqlite::Connection;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use std::collections::BTreeMap;
use tempfile::TempDir;

const BASIC_DUMP: &str = include_str!("../../../tests/fixtures/store-1.sql");
const EXTENDED_DUMP: &str = include_str!("../../../tests/fixtures/store-1-extended.sql");

/// Returns the state directory and a connection to its format-1 store.
fn restore_dump(dump: &str) -> (TempDir, Connection) {
    let directory = tempfile::tempdir().unwrap();
    let db = Connection::open(Store::get_path(directory.path())).unwrap();
    db.execute_batch(dump).unwrap();
    (directory, db)
}

fn select_strings(db: &Connection, sql: &str) -> Vec<String> {
    db.prepare(sql).unwrap().query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
}

/// Returns the scalars other than `null`, by JSON pointer.
fn collect_leaves(json: &Value, pointer: &str) -> BTreeMap<String, Value> {
    let collect_child = |key: &str, child: &Value| collect_leaves(child, &format!("{pointer}/{key}"));
    match json {
        Value::Null => BTreeMap::new(),
        Value::Object(object) => object.iter().flat_map(|(key, child)| collect_child(key, child)).collect(),
        Value::Array(array) => {
            array.iter().enumerate().flat_map(|(index, child)| collect_child(&index.to_string(), child)).collect()
        }
        scalar => BTreeMap::from([(pointer.into(), scalar.clone())]),
    }
}

/// Omits mismatches, whose values are meant to change.
fn list_sorted_values(json: &str) -> Vec<String> {
    let mut leaves = collect_leaves(&serde_json::from_str(json).unwrap(), "");
    let is_transposed = json.starts_with("[[");
    leaves.retain(|pointer, _| !(pointer.ends_with("/miss") || is_transposed && pointer.starts_with("/2/")));
    let mut values: Vec<_> = leaves.values().map(Value::to_string).collect();
    values.sort();
    values
}

fn round_trip<T: Serialize + DeserializeOwned>(json: &str) -> Value {
    serde_json::to_value(serde_json::from_str::<T>(json).unwrap_or_else(|error| panic!("{error}: {json}"))).unwrap()
}

/// Asserts that the migration keeps every value in a column, and that `round_trip` keeps each under its new key.
fn assert_column_survives(dump: &str, old_source: &str, new_source: &str, round_trip: fn(&str) -> Value) {
    let (directory, db) = restore_dump(dump);
    let old_rows = select_strings(&db, &format!("SELECT {old_source}"));
    drop(db);
    let new_rows = select_strings(&Store::create(directory.path()).unwrap().db, &format!("SELECT {new_source}"));
    assert!(!old_rows.is_empty(), "{old_source}");
    assert_eq!(old_rows.len(), new_rows.len(), "{new_source}");
    for (old_row, new_row) in old_rows.iter().zip(&new_rows) {
        assert_eq!(list_sorted_values(old_row), list_sorted_values(new_row));
        let reserialized = round_trip(new_row);
        for (pointer, expected) in collect_leaves(&serde_json::from_str(new_row).unwrap(), "") {
            // `Job::times` is omitted if this is its only value.
            let is_omitted_default = pointer.ends_with("/times/utc_offset") && expected == 0;
            let actual = reserialized.pointer(&pointer);
            assert!(
                actual == Some(&expected) || (actual.is_none() && is_omitted_default),
                "{new_source}: {pointer} is {actual:?}, expected {expected}"
            );
        }
    }
}

#[test]
fn every_json_value_survives_the_migration() {
    type RoundTrip = fn(&str) -> Value;
    let columns: [(&str, &str, RoundTrip); FORMAT_2.len()] = [
        ("value FROM runs", "value FROM runs", round_trip::<Run>),
        ("body FROM events", "body FROM events", round_trip::<Event>),
        ("verdicts FROM events", "evaluations FROM events", round_trip::<EvaluationColumns>),
        ("value FROM files", "value FROM files", round_trip::<Position>),
        ("value FROM sources", "value FROM sources", round_trip::<SourceState>),
        ("value FROM subscriptions", "value FROM subscriptions", round_trip::<StoredSubscription>),
        ("value FROM memories", "value FROM failure_records", round_trip::<FailureRecord>),
    ];
    for dump in [BASIC_DUMP, EXTENDED_DUMP] {
        for (old_source, new_source, round_trip) in columns {
            assert_column_survives(dump, old_source, new_source, round_trip);
        }
    }
}

#[test]
fn messages_survive_the_migration_and_unsent_ones_get_a_queue() {
    const SELECT_MESSAGES: &str = "SELECT json_array(id, destination, notifier, defined_by, owner, form, thread, state,
        created, due, deadline, attempts, failing_since, error, finished) FROM messages ORDER BY seq";
    let (directory, db) = restore_dump(EXTENDED_DUMP);
    let expected = select_strings(&db, SELECT_MESSAGES);
    drop(db);
    let store = Store::create(directory.path()).unwrap();
    assert_eq!(select_strings(&store.db, SELECT_MESSAGES), expected);
    let sql = "SELECT DISTINCT state || ' ' || (queue IS NOT NULL) FROM messages WHERE state <> 'sent' ORDER BY 1";
    assert_eq!(select_strings(&store.db, sql), ["failed 1", "open 1", "queued 1"]);
}

#[test]
fn mismatch_text_becomes_a_variant() {
    let (directory, _) = restore_dump(EXTENDED_DUMP);
    let store = Store::create(directory.path()).unwrap();
    let mismatches: Vec<_> = select_strings(&store.db, "SELECT evaluations FROM events")
        .iter()
        .flat_map(|json| from_columns(serde_json::from_str(json).unwrap()))
        .filter_map(|evaluation| evaluation.mismatch)
        .collect();
    assert!(mismatches.contains(&Mismatch::Muted));
    assert!(!mismatches.iter().any(|mismatch| matches!(mismatch, Mismatch::Condition(key) if key.contains(' '))));
}

#[test]
fn invalid_json_does_not_stop_the_migration() {
    let (directory, db) = restore_dump(BASIC_DUMP);
    db.execute_batch(
        "UPDATE events SET body = '{\"job\":', verdicts = x'ff' WHERE seq = 1;
         UPDATE runs SET value = '{\"job\":7}' WHERE name = '/1'",
    )
    .unwrap();
    drop(db);
    let store = Store::create(directory.path()).unwrap();
    assert_eq!(select_strings(&store.db, "SELECT body FROM events WHERE seq = 1"), ["{\"job\":"]);
    let sql = "SELECT body ->> '$.job.submission.account' FROM events WHERE seq = 2";
    assert_eq!(select_strings(&store.db, sql), ["lab"]);
}

#[test]
fn read_only_open_leaves_a_format_1_store_unchanged() {
    let (directory, db) = restore_dump(BASIC_DUMP);
    let store = Store::open(directory.path()).unwrap().unwrap();
    let history = store.load_history(&HistoryFilter { parent_id: "1", task: None, user: None }, 10).unwrap();
    assert_eq!(history[0].event.job.submission.account.as_deref(), Some("lab"));
    assert_eq!(db.pragma_query_value(None, "user_version", |row| row.get::<_, i64>(0)).unwrap(), 1);
}
