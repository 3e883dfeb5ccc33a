//! Formats a subscription for its owner, without secrets.

use crate::cli::subscription_file::SubscriptionFile;
use crate::cli::{mute, sample};
use crate::config::{ConfigEditor, ConfigError};

pub fn format_subscription(file: &SubscriptionFile) -> Result<String, ConfigError> {
    let subscription = file.parse_subscription()?;
    let rules = file.editor.get_tables("rule");
    let config = &file.context.config;
    let mut lines = Vec::new();
    for name in list_destinations(&file.editor) {
        let address = subscription.rule_set.notifiers.get(name.as_str()).map(|entry| {
            let hosts = entry.notifier.list_urls().into_iter().filter_map(|url| url.host_str().map(String::from));
            let targets =
                sample::list_recipients(&*entry.notifier, &config.user, config).into_iter().map(|to| to.target);
            hosts.chain(targets.filter(|target| !target.is_empty())).collect::<Vec<_>>().join(", ")
        });
        let fallback_label = if name == crate::config::OWNER { "your own mail address" } else { "shared" };
        lines.push(format!("To {name} ({}):", address.as_deref().unwrap_or(fallback_label)));
        let matching_rules: Vec<_> =
            rules.iter().filter(|rule| ConfigEditor::list_notifier_names(rule).contains(&name.as_str())).collect();
        if matching_rules.is_empty() {
            lines.push("  nothing: no rule names it".into());
        }
        lines.extend(matching_rules.into_iter().map(|rule| format!("  {}", describe_rule(rule))));
    }
    for (key, label) in
        [("site_mail", "The site's mail to you"), ("quiet_hours", "Quiet hours"), ("timezone", "Time zone")]
    {
        lines.extend(file.editor.get_value(key).and_then(|value| Some(format!("{label}: {}", value.as_str()?))));
    }
    let mutes = subscription.mutes.iter().filter(|mute| !mute.has_expired(file.context.clock.now()));
    let zone = subscription.zone.as_ref().unwrap_or(&config.zone);
    lines.extend(mutes.map(|mute| format!("Muted: {}", mute::describe_mute(mute, zone))));
    Ok(lines.join("\n"))
}

/// Returns the names of the notifiers that the file defines or references.
pub fn list_destinations(editor: &ConfigEditor) -> Vec<String> {
    let mut names: Vec<_> = editor.get_notifiers().keys().cloned().collect();
    names.extend(editor.get_tables("rule").iter().flat_map(ConfigEditor::list_notifier_names).map(String::from));
    names.sort();
    names.dedup();
    names
}

/// A rule's name replaces its event conditions, but not its job filters or digest schedule.
fn describe_rule(rule: &toml::Table) -> String {
    let name = rule.get("name").and_then(toml::Value::as_str);
    let is_shown = |key: &str| match name {
        Some(_) => ["job", "job_name", "account", "partition", "digest"].contains(&key),
        None => key != "notify",
    };
    let mut keys: Vec<_> = rule.iter().filter(|(key, _)| is_shown(key)).collect();
    keys.sort_by_key(|(key, _)| (*key != "on", *key == "interactive"));
    let keys = keys.into_iter().map(|(key, value)| match value.as_str() {
        Some(schedule) if key == "digest" => format!("digest {schedule}"),
        _ => format!("{key} = {value}"),
    });
    let parts: Vec<_> = name.map(String::from).into_iter().chain(keys).collect();
    if parts.is_empty() { "failed".into() } else { parts.join(", ") }
}
