//! The `[notifier.*]` and `[[rule]]` tables, which a configuration and a subscription file share.

use super::document::{ConfigError, Table, TomlDocument};
use super::rule_identity::compute_identity;
use crate::model::{Text, format_text};
use crate::notify::{self, Notifier};
use crate::rule::{OWNER, Rule};
use crate::util::text;
use crate::util::values::{List, UnknownName};
use std::collections::BTreeMap;
use std::sync::Arc;
use toml::Spanned;
use toml::de::DeValue;

#[derive(Clone)]
pub struct NotifierEntry {
    pub notifier: Arc<dyn Notifier>,
    /// Messages may quote other users' logs.
    pub quote_logs: bool,
    /// Users' rules may name it.
    pub shared: bool,
}

/// Messages to one address share a backoff and a pause only within a scope: the notifier's owner and credentials.
/// All mail has one scope, since it goes through one relay.
pub fn get_queue_scope(notifier: &dyn Notifier, defined_by: Option<&str>) -> String {
    if notifier.is_mail() {
        String::new()
    } else {
        [defined_by.unwrap_or_default(), "/", notifier.get_credential_id()].concat()
    }
}

#[derive(Clone, Default)]
pub struct RuleSet {
    pub notifiers: BTreeMap<Text, NotifierEntry>,
    pub rules: Vec<Rule>,
}

/// The restrictions on a subscription file.
pub(super) struct SubscriptionLimits<'a> {
    pub user: &'a str,
    /// The file's owner is not the watcher's user, so it must not use the watcher's privileges.
    pub is_confined: bool,
    /// The site's notifiers that it may name. `None` if they are not known here.
    pub shared: Option<Vec<&'a str>>,
    /// The allowed hosts in addition to the public chat services. `None` if unrestricted or unknown.
    pub allow_hosts: Option<&'a [String]>,
}

impl RuleSet {
    const MAX_RULES: usize = 10_000;
    const MAX_USER_RULES: usize = 200;

    /// Removes the notifier and rule tables from `table`.
    pub(super) fn take_from_table(
        document: &TomlDocument,
        table: &mut Table,
        limits: Option<&SubscriptionLimits>,
    ) -> Result<Self, ConfigError> {
        let mut rule_set = Self::default();
        if limits.is_none() {
            rule_set.notifiers.insert(
                OWNER.into(),
                NotifierEntry { notifier: notify::build_owner_notifier(), quote_logs: false, shared: true },
            );
        }
        const SYNTAX_HINT: &str = "write each notifier as [notifier.NAME], with its keys below it";
        if let Some(notifiers) = table.get_mut().remove("notifier") {
            for (name, settings) in document.expect_table(notifiers, SYNTAX_HINT)?.into_inner() {
                if name.get_ref() == OWNER {
                    return Err(
                        document.create_error(name.span(), "`owner` is built in: give this notifier another name")
                    );
                }
                rule_set.notifiers.insert(
                    text::sanitize_text(name.get_ref()).into(),
                    parse_notifier(document, document.expect_table(settings, SYNTAX_HINT)?, limits)?,
                );
            }
        }
        let max_rules = if limits.is_some() { Self::MAX_USER_RULES } else { Self::MAX_RULES };
        let rules = document.take_tables(table, "rule")?;
        if let Some(excess_rule) = rules.get(max_rules) {
            return Err(
                document.create_error(excess_rule.span(), &format!("a file may contain at most {max_rules} rules"))
            );
        }
        for (index, table) in rules.into_iter().enumerate() {
            rule_set.rules.push(rule_set.parse_rule(document, table, index + 1, limits)?);
        }
        Ok(rule_set)
    }

    fn parse_rule(
        &self,
        document: &TomlDocument,
        mut table: Table,
        number: usize,
        limits: Option<&SubscriptionLimits>,
    ) -> Result<Rule, ConfigError> {
        let name = document.take_optional::<String>(&mut table, "name")?;
        let identity = compute_identity(document, &table, limits.map_or("", |limits| limits.user));

        let notify = document.take_required::<List<String>>(
            &mut table,
            "notify",
            "name a notifier, such as notify = \"owner\"",
        )?;
        let shared_names = limits.and_then(|limits| limits.shared.as_deref());
        let list_valid_names =
            || self.notifiers.keys().map(Text::as_str).chain(shared_names.into_iter().flatten().copied());
        let is_unknown = |name: &&String| {
            !self.notifiers.contains_key(name.as_str()) && !shared_names.unwrap_or_default().contains(&name.as_str())
        };
        let are_all_names_known = limits.is_none() || shared_names.is_some();
        if are_all_names_known && let Some(name) = notify.get_ref().iter().find(is_unknown) {
            let error = UnknownName::new("notifier", name, list_valid_names());
            return Err(document.create_unknown_name_error(notify.span(), error));
        }
        let label_prefix = if limits.is_some() { "your rule" } else { "rule" };
        Ok(Rule {
            label: name.map_or_else(
                || format_text!("{label_prefix} {number}"),
                |name| {
                    format_text!("{label_prefix} \"{}\"", text::truncate_text(&text::sanitize_text(name.get_ref()), 80))
                },
            ),
            identity,
            notify: notify.get_ref().iter().map(Text::from).collect(),
            digest: document.take_optional(&mut table, "digest")?.map(Spanned::into_inner),
            rerun: super::action::take_rerun_policy(document, &mut table, limits.is_some())?,
            conditions: document
                .read_table(table, &["name", "notify", "digest", "action", "max_reruns", "max_memory", "max_time"])?,
        })
    }

    pub fn list_errors(&self) -> Vec<String> {
        let list_errors = |(name, entry): (&Text, &NotifierEntry)| {
            entry
                .notifier
                .list_secret_errors()
                .into_iter()
                .map(|error| format!("notifier {name}: {error}"))
                .collect::<Vec<_>>()
        };
        self.notifiers.iter().flat_map(list_errors).collect()
    }
}

fn parse_notifier(
    document: &TomlDocument,
    mut table: Table,
    limits: Option<&SubscriptionLimits>,
) -> Result<NotifierEntry, ConfigError> {
    let span = table.span();
    let is_confined = limits.is_some_and(|limits| limits.is_confined);
    let allow_hosts = limits.and_then(|limits| limits.allow_hosts);
    // Checked before deserialization resolves secrets: `{ env }` and `{ file }` are the only tables in a notifier.
    let contains_table = |value: &DeValue| {
        value.is_table() || value.as_array().is_some_and(|items| items.iter().any(|item| !item.get_ref().is_str()))
    };
    if let Some(value) = table.get_ref().values().find(|value| is_confined && contains_table(value.get_ref())) {
        return Err(document
            .create_error(value.span(), "a subscription cannot use { env } or { file }: write the value itself"));
    }
    let kind = document.take_required::<String>(
        &mut table,
        "type",
        &format!("use one of {}", notify::list_types().join(", ")),
    )?;
    let mut take_flag =
        |key| Ok::<_, ConfigError>(document.take_optional(&mut table, key)?.is_some_and(Spanned::into_inner));
    let quote_logs = take_flag("quote_logs")?;
    let shared = take_flag("shared")?;
    let settings = Spanned::new(span.clone(), DeValue::Table(table.into_inner()));
    let notifier = notify::build_notifier(&kind.get_ref().to_ascii_lowercase(), settings.into())
        .ok_or_else(|| {
            document.create_unknown_name_error(
                kind.span(),
                UnknownName::new("notifier type", kind.get_ref(), notify::list_types()),
            )
        })?
        .map_err(|error| document.convert_error(&error, span.clone(), &["type", "quote_logs", "shared"]))?;
    if limits.is_some() && notifier.get_bot().is_some() {
        let message = "`app_token` and `commands` belong in a watcher's configuration, not in a subscription";
        return Err(document.create_error(span, message));
    }
    if let Some(disallowed_url) =
        allow_hosts.and_then(|hosts| notifier.list_urls().into_iter().find(|url| !notify::is_url_allowed(url, hosts)))
    {
        let host = disallowed_url.host_str().unwrap_or_default();
        let message = format!(
            "this site lets subscriptions post only to the public chat services over HTTPS and to its allow_hosts, not to `{host}`"
        );
        return Err(document.create_error(span, &message));
    }
    Ok(NotifierEntry { notifier, quote_logs, shared })
}
