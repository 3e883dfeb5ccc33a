//! Rewrites the JSON columns of an older format.

use crate::store::Result;
use rusqlite::Connection;
use rusqlite::types::Value as SqlValue;
use serde_json::{Map, Value};

/// An edit of a JSON object. On an array it applies to each element, and an absent key is ignored.
enum Edit {
    /// Pairs of old and new key.
    Rename(&'static [(&'static str, &'static str)]),
    /// Moves the listed keys into a nested object.
    Nest(&'static str, &'static [&'static str]),
    /// Replaces the string under a key, by pairs of old and new value.
    Replace(&'static str, &'static [(&'static str, &'static str)]),
    /// Applies edits to the value under a key.
    Within(&'static str, &'static [Edit]),
}

use Edit::{Nest, Rename, Replace, Within};

pub struct ColumnRewrite {
    table: &'static str,
    column: &'static str,
    primary_key: &'static str,
    edits: &'static [Edit],
    /// If not empty, an array of objects becomes one array for each of these keys.
    transposed_keys: &'static [&'static str],
}

const JOB_GROUPS: &[Edit] = &[
    Nest(
        "submission",
        &[
            "account",
            "partition",
            "qos",
            "comment",
            "command",
            "dependency",
            "kill_on_invalid_dependency",
            "batch",
            "cron",
        ],
    ),
    Nest("files", &["work_dir", "stdout", "stderr", "silent_for"]),
    Nest(
        "outcome",
        &["exit", "exit_may_be_cut", "derived_exit", "cancelled_by", "superseded", "requeued_as", "failed_node"],
    ),
    Nest("times", &["submit", "eligible", "start", "end", "run_time", "time_limit", "utc_offset"]),
    Nest("allocation", &["nodes", "batch_host", "node_count", "task_count", "cpus", "gpus", "memory"]),
    Nest("usage", &["peak_memory", "sampled_memory", "cpu_time"]),
];

const JOB: Edit = Within("job", JOB_GROUPS);
const JOB_COMPONENTS: Edit = Within("job", &[Within("components", JOB_GROUPS)]);

const RUN: &[Edit] = &[
    JOB,
    JOB_COMPONENTS,
    Rename(&[
        ("told", "fired_rules"),
        ("seen", "last_snapshot_at"),
        ("touched", "updated_at"),
        ("lister", "listing_source"),
        ("pauses", "suspension_count"),
        ("born", "first_submit_time"),
        ("latest", "last_transition"),
    ]),
];

const EVENT: &[Edit] = &[JOB, JOB_COMPONENTS];

const RULE_EVALUATIONS: &[Edit] = &[
    Rename(&[("is_owners", "is_visible_to_owner"), ("miss", "mismatch")]),
    Replace(
        "mismatch",
        &[
            ("it had fired before", "already_fired"),
            ("its notifier is gone", "notifier_removed"),
            ("it has no address to send to", "no_recipient"),
            ("the site does not allow its address", "address_not_allowed"),
            ("the job is muted", "muted"),
            ("the owner has opted out", "opted_out"),
        ],
    ),
];

const POSITION: &[Edit] = &[
    Rename(&[("place", "checkpoint"), ("is_settled", "is_fully_read")]),
    Within("checkpoint", &[Within("header", &[Rename(&[("answered", "has_response")])])]),
];

const SOURCE_STATE: &[Edit] = &[Rename(&[
    ("bookmark", "cursor"),
    ("looked_at", "polled_at"),
    ("heard_at", "last_record_at"),
    ("is_silent", "is_stale"),
])];

const SUBSCRIPTION: &[Edit] = &[Rename(&[("mistake", "error")])];

const FAILURE_RECORD: &[Edit] =
    &[Rename(&[("touched", "updated_at"), ("deaths", "failures"), ("blamed", "incident_at")])];

pub const FORMAT_2: &[ColumnRewrite] = &[
    ColumnRewrite::new("runs", "value", "rowid", RUN),
    ColumnRewrite::new("events", "body", "seq", EVENT),
    ColumnRewrite {
        transposed_keys: &["rule", "is_visible_to_owner", "mismatch"],
        ..ColumnRewrite::new("events", "evaluations", "seq", RULE_EVALUATIONS)
    },
    ColumnRewrite::new("files", "value", "source, path", POSITION),
    ColumnRewrite::new("sources", "value", "name", SOURCE_STATE),
    ColumnRewrite::new("subscriptions", "value", "name", SUBSCRIPTION),
    ColumnRewrite::new("failure_records", "value", "name", FAILURE_RECORD),
];

impl ColumnRewrite {
    const fn new(table: &'static str, column: &'static str, primary_key: &'static str, edits: &'static [Edit]) -> Self {
        Self { table, column, primary_key, edits, transposed_keys: &[] }
    }

    /// Holds one row in memory at a time. A row with invalid JSON is left unchanged.
    pub fn rewrite_rows(&self, db: &Connection) -> Result<()> {
        let Self { table, column, primary_key, edits, transposed_keys } = self;
        let mut select = db.prepare(&format!("SELECT {column}, {primary_key} FROM {table}"))?;
        let column_count = select.column_count();
        let placeholders = vec!["?"; column_count - 1].join(", ");
        let mut update =
            db.prepare(&format!("UPDATE {table} SET {column} = ? WHERE ({primary_key}) = ({placeholders})"))?;
        let mut invalid_count = 0;
        // SQLite may return an updated row again, which is harmless because the edits are idempotent.
        let mut rows = select.query([])?;
        while let Some(row) = rows.next()? {
            let Ok(mut json) = serde_json::from_slice(row.get_ref(0)?.as_bytes().unwrap_or_default()) else {
                invalid_count += 1;
                continue;
            };
            apply_edits(&mut json, edits);
            transpose_objects(&mut json, transposed_keys);
            let mut parameters = vec![SqlValue::Text(json.to_string())];
            for index in 1..column_count {
                parameters.push(row.get(index)?);
            }
            update.execute(rusqlite::params_from_iter(parameters))?;
        }
        if invalid_count > 0 {
            tracing::warn!("{table}.{column} has invalid JSON in {invalid_count} row(s), which were not migrated");
        }
        Ok(())
    }
}

fn transpose_objects(json: &mut Value, keys: &[&str]) {
    if let Some(objects) = json.as_array()
        && !keys.is_empty()
        && objects.iter().all(Value::is_object)
    {
        *json = keys.iter().map(|key| objects.iter().map(|object| object[key].clone()).collect::<Value>()).collect();
    }
}

fn apply_edits(json: &mut Value, edits: &[Edit]) {
    match json {
        Value::Array(elements) => {
            for element in elements {
                apply_edits(element, edits);
            }
        }
        Value::Object(object) => {
            for edit in edits {
                apply_edit(object, edit);
            }
        }
        _ => {}
    }
}

fn apply_edit(object: &mut Map<String, Value>, edit: &Edit) {
    match *edit {
        Rename(keys) => {
            for &(old_key, new_key) in keys {
                if let Some(value) = object.remove(old_key) {
                    object.insert(new_key.into(), value);
                }
            }
        }
        Nest(group_key, keys) => {
            let group: Map<_, _> = keys.iter().filter_map(|&key| object.remove_entry(key)).collect();
            if !group.is_empty() {
                object.insert(group_key.into(), group.into());
            }
        }
        Replace(key, replacements) => {
            if let Some(value) = object.get_mut(key)
                && let Some(&(_, new_value)) = replacements.iter().find(|(old_value, _)| value == old_value)
            {
                *value = new_value.into();
            }
        }
        Within(key, edits) => {
            if let Some(value) = object.get_mut(key) {
                apply_edits(value, edits);
            }
        }
    }
}
