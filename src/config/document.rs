//! Deserializes a TOML file table by table, so that every error has a line number.

use super::error_line::SourceLine;
use super::limits::{MAX_DEPTH, find_excess_nesting};
use crate::util::text;
use crate::util::values::{UnknownName, find_similar_name};
use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use serde::de::{DeserializeOwned, IntoDeserializer};
use std::fmt;
use std::ops::Range;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

/// Large enough for a message that lists every cause.
const MAX_MESSAGE_LENGTH: usize = 800;

pub type Table<'a> = Spanned<DeTable<'a>>;

/// A configuration error, formatted at three levels of detail.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub struct ConfigError {
    /// The message and the suggestion, without the location.
    pub message: String,
    /// One line, with the location and the suggestion.
    pub summary: String,
    /// A report that quotes the source line, with secrets redacted.
    pub report: String,
}

impl ConfigError {
    pub fn new(message: String) -> Self {
        Self { report: format!("error: {message}"), message: message.clone(), summary: message }
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.report)
    }
}

/// Deserializes `text`, the contents of the file `origin`.
pub fn parse_toml<T: DeserializeOwned>(text: &str, origin: &str) -> Result<T, ConfigError> {
    TomlDocument::parse(text, origin).and_then(|(document, table)| document.read_table(table, &[]))
}

pub struct TomlDocument<'a> {
    text: &'a str,
    origin: &'a str,
}

impl<'a> TomlDocument<'a> {
    pub fn parse(text: &'a str, origin: &'a str) -> Result<(Self, Table<'a>), ConfigError> {
        let document = Self { text, origin };
        if text.contains('\0') {
            return Err(ConfigError::new(format!("{origin}: the file is not UTF-8 text: save it with UTF-8 encoding")));
        }
        if let Some(span) = find_excess_nesting(text) {
            return Err(
                document.create_error(span, &format!("tables and lists may be nested at most {MAX_DEPTH} deep"))
            );
        }
        let table = DeTable::parse(text).map_err(|error| document.convert_error(&error, 0..0, &[]))?;
        Ok((document, table))
    }

    /// Deserializes the rest of `table`. `removed_keys` are additional candidates for a misspelled key.
    pub fn read_table<T: DeserializeOwned>(&self, table: Table, removed_keys: &[&str]) -> Result<T, ConfigError> {
        let span = table.span();
        let own_keys: Vec<_> = table.get_ref().keys().map(Spanned::span).collect();
        T::deserialize(table.into_deserializer()).map_err(|error| {
            let is_own_key = error.span().is_some_and(|span| own_keys.contains(&span));
            self.convert_error(&error, span, if is_own_key { removed_keys } else { &[] })
        })
    }

    /// Removes `key` from `table` and reads its value.
    pub fn take_optional<T: DeserializeOwned>(
        &self,
        table: &mut Table,
        key: &str,
    ) -> Result<Option<Spanned<T>>, ConfigError> {
        let Some(value) = table.get_mut().remove(key) else { return Ok(None) };
        let span = value.span();
        let value =
            T::deserialize(value.into_deserializer()).map_err(|error| self.convert_error(&error, span.clone(), &[]))?;
        Ok(Some(Spanned::new(span, value)))
    }

    /// Removes `key` from `table` and reads its value. `advice` is appended to the error for a missing key.
    pub fn take_required<T: DeserializeOwned>(
        &self,
        table: &mut Table,
        key: &str,
        advice: &str,
    ) -> Result<Spanned<T>, ConfigError> {
        if let Some(value) = self.take_optional(table, key)? {
            return Ok(value);
        }
        let typo = table.get_ref().keys().find(|other| {
            find_similar_name(other.get_ref(), &[key]).is_some()
                && strsim::damerau_levenshtein(&other.get_ref().to_lowercase(), key) <= 2
        });
        Err(match typo {
            Some(typo) => self.create_unknown_key_error(typo.span(), typo.get_ref(), &[key]),
            None => self.create_error(table.span(), &format!("`{key}` is missing: {advice}")),
        })
    }

    /// Removes the `[[key]]` tables.
    pub fn take_tables<'t>(&self, table: &mut Table<'t>, key: &str) -> Result<Vec<Table<'t>>, ConfigError> {
        let Some(value) = table.get_mut().remove(key) else { return Ok(Vec::new()) };
        let span = value.span();
        let expected = format!("write each as [[{key}]], with two pairs of brackets");
        match value.into_inner() {
            DeValue::Array(items) => items.into_iter().map(|item| self.expect_table(item, &expected)).collect(),
            _ => Err(self.create_error(span, &expected)),
        }
    }

    pub fn expect_table<'t>(&self, value: Spanned<DeValue<'t>>, expected: &str) -> Result<Table<'t>, ConfigError> {
        let span = value.span();
        match value.into_inner() {
            DeValue::Table(table) => Ok(Spanned::new(span, table)),
            _ => Err(self.create_error(span, expected)),
        }
    }

    pub fn get_source_text(&self, span: Range<usize>) -> &str {
        self.text.get(span).unwrap_or_default()
    }

    /// Replaces serde's list of valid names by a suggestion. `toml` exposes serde's errors only as text.
    pub fn convert_error(&self, error: &toml::de::Error, fallback: Range<usize>, removed_keys: &[&str]) -> ConfigError {
        let span = error.span().unwrap_or(fallback);
        let message = error.message();
        if let Some((key, valid_keys)) = parse_serde_error(message, "unknown field `") {
            self.create_unknown_key_error(span, key, &[&valid_keys, removed_keys].concat())
        } else if let Some((value, valid_values)) = parse_serde_error(message, "unknown variant `") {
            self.create_unknown_name_error(span, UnknownName::new("value", value, valid_values))
        } else {
            self.create_error(span, message)
        }
    }

    pub fn create_error(&self, span: Range<usize>, message: &str) -> ConfigError {
        self.render_error(&SourceLine::new(self.text, span), message, None)
    }

    pub fn create_unknown_name_error(&self, span: Range<usize>, error: UnknownName) -> ConfigError {
        self.render_error(&SourceLine::new(self.text, span), &error.title, Some(&error.suggestion))
    }

    fn create_unknown_key_error(&self, span: Range<usize>, key: &str, valid_keys: &[&str]) -> ConfigError {
        let line = SourceLine::new(self.text, span);
        let error = UnknownName::new("key", key, valid_keys);
        let help = if line.is_misplaced_top_level_key() {
            "this key belongs at the top of the file, above the first [table]"
        } else {
            &error.suggestion
        };
        self.render_error(&line, &error.title, Some(help))
    }

    fn render_error(&self, line: &SourceLine, message: &str, help: Option<&str>) -> ConfigError {
        let message = text::sanitize_text(message);
        let help = line.suggest_fix(&message).or(help).map(text::sanitize_text);
        let title = line.redact_message(&message);
        let title = text::truncate_text(&title, MAX_MESSAGE_LENGTH);
        let line_number = line.get_line_number();
        let (excerpt, highlight) = line.get_excerpt();
        let snippet = Snippet::source(&excerpt)
            .line_start(line_number)
            .path(self.origin)
            .annotation(AnnotationKind::Primary.span(highlight));
        let report = Level::ERROR
            .primary_title(title.as_ref())
            .element(snippet)
            .elements(help.as_deref().map(|help| Level::HELP.message(help)));
        let message = help.as_ref().map_or_else(|| title.to_string(), |help| format!("{title}; {help}"));
        let summary = format!("{}, line {line_number}: {message}", self.origin);
        ConfigError { report: Renderer::plain().render(&[report]), summary, message }
    }
}

/// Returns the invalid name and the valid names in serde's "unknown field `x`, expected one of `a`, `b`".
fn parse_serde_error<'a>(message: &'a str, prefix: &str) -> Option<(&'a str, Vec<&'a str>)> {
    let (name, valid_names) = message.strip_prefix(prefix)?.rsplit_once("`, expected ")?;
    Some((name, valid_names.split('`').skip(1).step_by(2).collect()))
}
