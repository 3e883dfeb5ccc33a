//! Edits a file of notifiers and rules, and preserves its comments and formatting.

use anyhow::Context;
use std::fmt;
use std::fs::{self, DirBuilder, Permissions};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;
use toml_edit::{Array, DocumentMut, Item, Key, Table, TomlError};

pub struct ConfigEditor {
    /// The comments at the top, which stay there whatever is added or removed below.
    header: String,
    document: DocumentMut,
}

/// Formats `text` as a TOML string.
pub fn quote_toml(text: &str) -> String {
    toml_edit::Value::from(text).to_string()
}

impl ConfigEditor {
    pub fn new(text: &str) -> Result<Self, TomlError> {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        let is_comment = |line: &&str| line.trim_start().chars().next().is_none_or(|first| first == '#');
        let comments: usize = text.split_inclusive('\n').take_while(is_comment).map(str::len).sum();
        let end = if comments == text.len() { comments } else { text[..comments].rfind("\n\n").map_or(0, |at| at + 1) };
        let mut document: DocumentMut = text[end..].parse()?;
        // Nothing can be appended to tables that are written inline.
        for (mut key, item) in document.iter_mut().filter(|(_, item)| item.is_array() || item.is_inline_table()) {
            let prefix = key.leaf_decor().prefix().cloned().unwrap_or_default();
            key.leaf_decor_mut().clear();
            *item = match std::mem::take(item) {
                Item::Value(toml_edit::Value::InlineTable(table)) => table.into_table().into(),
                array => array.into_array_of_tables().map_or_else(|array| array, Item::from),
            };
            if let Some(table) = list_tables(item).into_iter().next() {
                table.decor_mut().set_prefix(prefix);
            }
        }
        document.retain(|_, item| item.as_array().is_none_or(|array| !array.is_empty()));
        Ok(Self { header: text[..end].trim_end().into(), document })
    }

    /// Returns the tables of `[[key]]`.
    pub fn get_tables(&self, key: &str) -> Vec<toml::Table> {
        let tables = self.get_value(key).and_then(|value| value.try_into().ok());
        tables.unwrap_or_default()
    }

    pub fn get_notifiers(&self) -> toml::Table {
        self.get_value("notifier").and_then(|value| value.try_into().ok()).unwrap_or_default()
    }

    pub fn get_value(&self, key: &str) -> Option<toml::Value> {
        self.document.to_string().parse::<toml::Table>().ok()?.remove(key)
    }

    /// Sets or removes a key at the top of the file.
    pub fn set_value(&mut self, key: &str, text: Option<&str>) {
        match text {
            Some(text) => replace_value(&mut self.document[key], text.into()),
            None => {
                let removed = self.document.remove_entry(key);
                let prefix = removed.as_ref().and_then(|(key, _)| key.leaf_decor().prefix()?.as_str());
                self.preserve_comments(prefix.unwrap_or_default(), None);
            }
        }
    }

    /// Adds tables at the end.
    pub fn append_tables(&mut self, tables: &str) -> Result<(), TomlError> {
        Self::new(&format!("{self}\n{}\n", tables.trim())).map(|extended| *self = extended)
    }

    /// `keys` are the lines of its table. They replace those of a notifier of that name.
    pub fn set_notifier(&mut self, name: &str, keys: &str) -> Result<(), TomlError> {
        let notifiers = self.document.get_mut("notifier").and_then(Item::as_table_mut);
        let Some(old) = notifiers.and_then(|notifiers| notifiers.get_mut(name)?.as_table_like_mut()) else {
            return self.append_tables(&format!("[notifier.{}]\n{keys}", Key::new(name)));
        };
        let new: DocumentMut = keys.parse()?;
        let dropped: Vec<_> = old.iter().map(|(key, _)| key.to_owned()).filter(|key| !new.contains_key(key)).collect();
        for key in &dropped {
            old.remove(key);
        }
        for (key, value) in new.iter().filter_map(|(key, item)| Some((key, item.as_value()?))) {
            replace_value(old.entry(key).or_insert(Item::None), value.clone());
        }
        Ok(())
    }

    /// Adds `notifier` to the rule with the conditions `keys`. Rules with equal conditions are merged, regardless of name.
    pub fn add_rule(&mut self, keys: &str, digest: Option<&str>, notifier: &str) -> anyhow::Result<()> {
        let get_conditions = |mut rule: toml::Table| {
            rule.retain(|key, _| !["name", "notify", "digest"].contains(&key));
            rule
        };
        let get_schedule = |rule: &toml::Table| rule.get("digest").and_then(toml::Value::as_str).map(str::to_owned);
        let expected = get_conditions(keys.parse()?);
        let has_same_conditions = |rule: &toml::Table| get_conditions(rule.clone()) == expected;
        // A digest has one schedule, so a new one replaces the old.
        self.remove_from_rules(notifier, |rule| {
            has_same_conditions(rule) && digest.zip(get_schedule(rule)).is_some_and(|(new, old)| new != old)
        });
        let rules = self.get_tables("rule");
        let mut same =
            (0..).zip(&rules).filter(|(_, rule)| has_same_conditions(rule) && get_schedule(rule).as_deref() == digest);
        if same.clone().any(|(_, rule)| Self::list_notifier_names(rule).contains(&notifier)) {
            return Ok(());
        }
        if let Some((index, rule)) = same.next() {
            self.set_notifier_names(index, [Self::list_notifier_names(rule), vec![notifier]].concat());
            return Ok(());
        }
        let digest = digest.map_or_else(String::new, |digest| format!("digest = {}", quote_toml(digest)));
        Ok(self.append_tables(&format!("[[rule]]\n{}\nnotify = {}\n{digest}", keys.trim(), quote_toml(notifier)))?)
    }

    /// Returns the names in a rule's `notify`.
    pub fn list_notifier_names(rule: &toml::Table) -> Vec<&str> {
        let names = rule.get("notify").map(|names| names.as_array().map_or(std::slice::from_ref(names), |list| list));
        names.into_iter().flatten().filter_map(toml::Value::as_str).collect()
    }

    fn set_notifier_names(&mut self, index: usize, names: Vec<&str>) {
        let names = if let [one] = names[..] { one.into() } else { Array::from_iter(names).into() };
        replace_value(&mut self.document["rule"][index]["notify"], names);
    }

    /// Removes `notifier` from the rules that match `predicate`, and removes rules that are left without a notifier.
    fn remove_from_rules(&mut self, notifier: &str, predicate: impl Fn(&toml::Table) -> bool) {
        self.remove_tables("rule", |rule| {
            predicate(rule) && Self::list_notifier_names(rule).iter().all(|name| *name == notifier)
        });
        for (index, rule) in self.get_tables("rule").iter().enumerate().filter(|(_, rule)| predicate(rule)) {
            let (removed, remaining): (Vec<_>, Vec<_>) =
                Self::list_notifier_names(rule).into_iter().partition(|name| *name == notifier);
            if !removed.is_empty() {
                self.set_notifier_names(index, remaining);
            }
        }
    }

    /// Also removes the notifier from every rule.
    pub fn remove_notifier(&mut self, name: &str) {
        self.remove_from_rules(name, |_| true);
        let notifiers = self.document.get_mut("notifier").and_then(Item::as_table_mut);
        if let Some(Item::Table(table)) = notifiers.and_then(|notifiers| notifiers.remove(name)) {
            self.preserve_comments(get_prefix(&table), table.position());
        }
    }

    /// Removes the `[[key]]` tables that match `predicate`, and returns their count.
    pub fn remove_tables(&mut self, key: &str, predicate: impl Fn(&toml::Table) -> bool) -> usize {
        let matches: Vec<_> = (0..).zip(self.get_tables(key)).filter(|(_, table)| predicate(table)).collect();
        for (index, _) in matches.iter().rev() {
            if let Some(table) = self.document[key].as_array_of_tables_mut().map(|tables| tables.remove(*index)) {
                self.preserve_comments(get_prefix(&table), table.position());
            }
        }
        matches.len()
    }

    /// Moves the comments above a removed item to the next table, because they may apply to it too.
    fn preserve_comments(&mut self, comments: &str, position: Option<isize>) {
        if !comments.contains('#') {
            return;
        }
        let tables = self.document.iter_mut().flat_map(|(_, item)| list_tables(item));
        match tables.filter(|table| table.position() > position).min_by_key(|table| table.position()) {
            Some(next) => {
                let joined = [comments, get_prefix(next)].concat();
                next.decor_mut().set_prefix(joined);
            }
            None => {
                let joined = [comments, self.document.trailing().as_str().unwrap_or_default()].concat();
                self.document.set_trailing(joined);
            }
        }
    }
}

impl fmt::Display for ConfigEditor {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "{}", format!("{}\n\n{}", self.header, self.document.to_string().trim()).trim())
    }
}

/// Returns the tables in `item` that have their own header.
fn list_tables(item: &mut Item) -> Vec<&mut Table> {
    match item {
        Item::ArrayOfTables(tables) => tables.iter_mut().collect(),
        Item::Table(table) => match table.is_implicit() {
            true => table.iter_mut().filter_map(|(_, item)| item.as_table_mut()).collect(),
            false => vec![table],
        },
        _ => Vec::new(),
    }
}

fn get_prefix(table: &Table) -> &str {
    table.decor().prefix().and_then(|prefix| prefix.as_str()).unwrap_or_default()
}

/// Preserves a comment after the old value.
fn replace_value(item: &mut Item, mut value: toml_edit::Value) {
    if let Some(old) = item.as_value() {
        *value.decor_mut() = old.decor().clone();
    }
    *item = value.into();
}

/// Atomically replaces the file at `path`, or the target of a symbolic link.
pub fn write_file(path: &Path, text: &str, mode: u32) -> anyhow::Result<()> {
    let write = || {
        let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        let directory = path.parent().unwrap_or(&path);
        DirBuilder::new().recursive(true).mode(0o755).create(directory)?;
        let mut file = tempfile::NamedTempFile::new_in(directory)?;
        file.write_all(text.as_bytes())?;
        file.as_file().set_permissions(Permissions::from_mode(mode))?;
        file.as_file().sync_all()?;
        file.persist(&path).map_err(|failed| failed.error)
    };
    write().map(drop).with_context(|| format!("cannot write {}", path.display()))
}
