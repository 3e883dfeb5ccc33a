//! Computes a [`RuleIdentity`] from a rule's TOML table.

use super::document::{Table, TomlDocument};
use crate::rule::{NotifierIds, RuleIdentity};
use crate::util::text;
use toml::de::{DeTable, DeValue};

/// Bounds the work for a long `notify` list.
const MAX_LEGACY_NOTIFIERS: usize = 8;

/// Each id depends on `owner` and the conditions, and not on the rule's name, position, formatting or other notifiers.
/// `table` is the rule without its `name`. `owner` is empty for the site's rules.
pub fn compute_identity(document: &TomlDocument, table: &Table, owner: &str) -> RuleIdentity {
    let mut conditions = table.get_ref().clone();
    let delivery_mode = if conditions.remove("digest").is_some() { "digest" } else { "immediate" };
    let Some(notify) = conditions.remove("notify") else { return RuleIdentity::default() };
    let conditions = normalize_table(&conditions);
    let names: Vec<_> = match notify.get_ref() {
        DeValue::Array(items) => items.iter().filter_map(|item| item.get_ref().as_str()).collect(),
        value => value.as_str().into_iter().collect(),
    };
    // Format 1 hashed the rule's source text, `notify` included. Shorter lists cover an edit made with the upgrade.
    let hash_with_notify = |notify: &str| {
        let mut parts = vec![owner];
        for (key, value) in table.get_ref() {
            parts.push(document.get_source_text(key.span()));
            parts.push(if key.get_ref() == "notify" { notify } else { document.get_source_text(value.span()) });
        }
        hash_parts(&parts)
    };
    let unedited_id = hash_with_notify(document.get_source_text(notify.span()));
    let prefix_ids: Vec<_> = (1..=names.len().min(MAX_LEGACY_NOTIFIERS))
        .map(|length| hash_with_notify(&toml::Value::from(names[..length].to_vec()).to_string()))
        .collect();
    let notifiers = names.iter().enumerate().map(|(index, &name)| {
        let mut legacy_ids = vec![unedited_id];
        if index < MAX_LEGACY_NOTIFIERS {
            legacy_ids.push(hash_with_notify(&toml::Value::from(name).to_string()));
            legacy_ids.extend(&prefix_ids[index..]);
        }
        NotifierIds { name: name.into(), id: hash_parts(&[owner, &conditions, delivery_mode, name]), legacy_ids }
    });
    RuleIdentity(notifiers.collect())
}

/// Never 0, which is reserved for events without a rule.
fn hash_parts(parts: &[&str]) -> u64 {
    let parts: Vec<_> = parts.iter().map(|part| part.as_bytes()).collect();
    u64::from_str_radix(&text::compute_fingerprint(&parts)[..12], 16).unwrap_or_default().max(1)
}

fn normalize_table(table: &DeTable) -> String {
    let entries = table.iter().map(|(key, value)| format!("{}={}", key.get_ref(), normalize_value(value.get_ref())));
    format!("{{{}}}", join_sorted(entries))
}

/// Letter case, spaces, the order of a list and brackets around a single value do not change a condition.
fn normalize_value(value: &DeValue) -> String {
    match value {
        DeValue::String(text) => text.to_lowercase().replace(' ', ""),
        DeValue::Integer(number) => number.to_string(),
        DeValue::Float(number) => number.to_string(),
        DeValue::Boolean(flag) => flag.to_string(),
        DeValue::Datetime(time) => time.to_string(),
        DeValue::Array(items) => join_sorted(items.iter().map(|item| normalize_value(item.get_ref()))),
        DeValue::Table(table) => normalize_table(table),
    }
}

fn join_sorted(items: impl Iterator<Item = String>) -> String {
    let mut items: Vec<_> = items.collect();
    items.sort();
    items.join("\0")
}
