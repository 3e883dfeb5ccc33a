//! The source line of a configuration error: redacts secrets and detects common typing errors.

use super::{Settings, UserPreferences};
use schemars::schema_for;
use std::ops::Range;

pub struct SourceLine<'a> {
    preceding_text: &'a str,
    text: &'a str,
    /// The error's span in `text`.
    span_in_line: Range<usize>,
}

/// Detects a URL, a Slack token, or a long run of letters and digits.
fn is_likely_secret(text: &str) -> bool {
    let is_token = |word: &str| word.len() >= 20 && word.contains(|c: char| c.is_ascii_digit());
    text.contains("://") || text.contains("xox") || text.split(|c: char| !c.is_ascii_alphanumeric()).any(is_token)
}

impl<'a> SourceLine<'a> {
    pub fn new(file: &'a str, span: Range<usize>) -> Self {
        let start = file.floor_char_boundary(span.start);
        let (preceding_text, rest) = file.split_at(file[..start].rfind('\n').map_or(0, |at| at + 1));
        let span_in_line = start - preceding_text.len()..span.end.max(start) - preceding_text.len();
        Self { preceding_text, text: rest.lines().next().unwrap_or_default(), span_in_line }
    }

    pub fn get_line_number(&self) -> usize {
        self.preceding_text.matches('\n').count() + 1
    }

    /// Returns the header of the enclosing table.
    fn find_table_header(&self) -> Option<&str> {
        self.preceding_text
            .lines()
            .rev()
            .map(|line| line.trim_start_matches(['\u{feff}', ' ', '\t']))
            .find(|line| line.starts_with('['))
    }

    fn may_contain_secret(&self) -> bool {
        let lower = self.text.to_ascii_lowercase();
        if lower.trim_start().starts_with('[') && !lower.contains('=') {
            return is_likely_secret(self.text);
        }
        let keys = lower.rsplit_once('=').map_or(&*lower, |(keys, _)| keys);
        // In a table with credentials, a misspelled key may be the key of a secret.
        let is_key_unclear = self.span_in_line.start < self.text.find('=').unwrap_or(usize::MAX)
            && self.find_table_header().is_some_and(|header| header.contains("smtp") || header.contains("notifier"));
        is_key_unclear
            || is_likely_secret(self.text)
            || ["tok", "pass", "secret", "hook", "topic"].iter().any(|word| keys.contains(word))
    }

    /// Returns the redacted line and the range to highlight in it.
    pub fn get_excerpt(&self) -> (String, Range<usize>) {
        let mut excerpt = self.text[..self.text.floor_char_boundary(300)].replace(|c: char| c.is_ascii_control(), " ");
        let mut span_in_line = self.span_in_line.clone();
        if self.may_contain_secret() {
            let visible_length =
                excerpt.find('=').filter(|&at| !is_likely_secret(&excerpt[..at]) && at < 40).map_or(0, |at| at + 1);
            excerpt.replace_range(visible_length.., " (hidden)");
            if span_in_line.end > visible_length {
                span_in_line = visible_length + 1..excerpt.len();
            }
        }
        let span_in_line =
            excerpt.floor_char_boundary(span_in_line.start)..excerpt.floor_char_boundary(span_in_line.end);
        (excerpt, span_in_line)
    }

    /// Redacts secrets that `message` quotes in double quotes or backticks.
    pub fn redact_message(&self, message: &str) -> String {
        let quotes_value = message.starts_with("invalid ") && self.may_contain_secret();
        let redact_quoted = |message: &str, quote| {
            let parts = (0..).zip(message.split(quote));
            let is_secret = |part: &str| quotes_value || (is_likely_secret(part) && self.text.contains(part));
            parts
                .map(|(index, part)| if index % 2 == 1 && is_secret(part) { "…" } else { part })
                .collect::<Vec<_>>()
                .join(quote)
        };
        redact_quoted(&redact_quoted(message, "\""), "`")
    }

    /// Whether the span is a top-level key below a table header.
    pub fn is_misplaced_top_level_key(&self) -> bool {
        let Some(key) = self.text.get(self.span_in_line.clone()) else { return false };
        self.find_table_header().is_some()
            && [schema_for!(Settings), schema_for!(UserPreferences)]
                .iter()
                .any(|schema| schema.as_value()["properties"].get(key).is_some())
    }

    /// Returns a fix for errors whose cause the parser's `message` does not name.
    pub fn suggest_fix(&self, message: &str) -> Option<&'static str> {
        let line = self.text.trim_start();
        let from_error = self.text.get(self.span_in_line.start..).unwrap_or_default();
        let advice = match from_error.chars().next() {
            _ if message.contains("map") && line.starts_with("until") => "put the time in quotes",
            _ if self.text.contains('\r') => {
                "the file has carriage return line endings: save it with Unix or Windows line endings"
            }
            _ if line.starts_with("```") => "remove the Markdown fences around the text",
            _ if line.starts_with(['$', '>']) => "remove the prompt that was pasted with the text",
            Some('“' | '”' | '‘' | '’' | '„') => "use straight quotes, not curly ones",
            _ if self.text.contains(|c: char| (c.is_whitespace() && !c.is_ascii()) || c == '\u{200b}') => {
                "the line contains a no-break or invisible space: type it again"
            }
            _ => return None,
        };
        Some(advice)
    }
}
