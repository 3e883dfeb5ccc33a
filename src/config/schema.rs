//! JSON Schemas of the two kinds of file, for editors.

use super::{CaptureSettings, OWNER, RestSettings, Settings, SlurmSettings, UserPreferences};
use crate::model::Schedule;
use crate::notify;
use crate::rule::Conditions;
use crate::util::values::List;
use schemars::generate::SchemaSettings;
use schemars::transform::{RecursiveTransform, Transform};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde_json::{Value, json};

pub fn build_config_schema() -> Schema {
    build_file_schema::<Settings>("jobherald configuration", |generator| {
        let sources = [
            ("capture", CaptureSettings::json_schema(generator)),
            ("slurm", SlurmSettings::json_schema(generator)),
            ("slurmrestd", RestSettings::json_schema(generator)),
        ];
        json!({ "source": { "type": "array", "items": build_tagged_schema(sources, json!({})) } })
    })
}

pub fn build_subscription_schema() -> Schema {
    build_file_schema::<UserPreferences>("jobherald subscription", |_| json!({}))
}

/// Builds the schema of a file with the keys of `T`, notifiers, rules and `extra_keys`.
fn build_file_schema<T: JsonSchema>(title: &str, extra_keys: impl FnOnce(&mut SchemaGenerator) -> Value) -> Schema {
    // The newest draft that TOML editors support.
    let mut generator = SchemaSettings::draft07().into_generator();
    let flags = json!({
        "quote_logs": { "type": "boolean", "description": "Messages may quote other users' logs." },
        "shared": { "type": "boolean", "description": "Users' rules may name it." },
    });
    let notifier = build_tagged_schema(notify::build_schemas(&mut generator), flags);
    let rule = add_properties(
        Conditions::json_schema(&mut generator),
        json!({
            "name": { "type": "string", "description": "The rule's name in `history` and `check`." },
            "notify": generator.subschema_for::<List<String>>(),
            "digest": generator.subschema_for::<Schedule>(),
            "action": generator.subschema_for::<crate::rule::ActionKind>(),
            "max_reruns": { "type": "integer", "minimum": 1, "description": "Automatic reruns of one job. Default: 2." },
            "max_memory": generator.subschema_for::<crate::util::sbatch::MemorySize>(),
            "max_time": generator.subschema_for::<crate::util::values::PositiveDuration>(),
        }),
    );
    let tables = json!({
        "notifier": { "type": "object", "propertyNames": { "not": { "const": OWNER } }, "additionalProperties": notifier },
        "rule": { "type": "array", "items": { "allOf": [rule, { "required": ["notify"] }] } },
    });
    let extra_keys = extra_keys(&mut generator);
    let mut schema = add_properties(add_properties(generator.into_root_schema_for::<T>(), tables), extra_keys);
    schema.insert("title".into(), title.into());
    schema.remove("description");
    RecursiveTransform(drop_null_default).transform(&mut schema);
    schema
}

/// TOML has no null for an editor to fill in.
fn drop_null_default(schema: &mut Schema) {
    if schema.get("default").is_some_and(Value::is_null) {
        schema.remove("default");
    }
}

fn add_properties(mut table: Schema, keys: Value) -> Schema {
    if let (Some(Value::Object(properties)), Value::Object(keys)) = (table.get_mut("properties"), keys) {
        properties.extend(keys);
    }
    table
}

/// Builds the schema of a table whose `type` determines its keys.
fn build_tagged_schema(kinds: impl IntoIterator<Item = (&'static str, Schema)>, common: Value) -> Value {
    let (names, cases): (Vec<_>, Vec<_>) = kinds
        .into_iter()
        .map(|(name, table)| {
            let kind = json!({ "type": { "const": name } });
            let table = add_properties(add_properties(table, common.clone()), kind.clone());
            (name, json!({ "if": { "properties": kind, "required": ["type"] }, "then": table }))
        })
        .unzip();
    json!({ "type": "object", "required": ["type"], "properties": { "type": { "enum": names } }, "allOf": cases })
}
