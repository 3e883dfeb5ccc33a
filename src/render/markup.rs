//! Escapes text for each markup language.

use crate::util::text::{quote_code, sanitize_text, truncate_text};
use minijinja::value::{Object, ObjectRepr};
use minijinja::{Value, context};
use std::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Markup {
    /// The line markup that message templates write.
    Lines,
    Plain,
    Html,
    Markdown,
    /// Slack's markup, inside JSON strings.
    Mrkdwn,
    /// Plain text inside JSON strings.
    Json,
}

impl Markup {
    /// Selects the markup by the extension of `template`.
    pub(super) fn from_template_name(template: &str) -> Self {
        match template.split_once('.').map(|(_, extension)| extension) {
            Some("plain") => Self::Plain,
            Some("html") => Self::Html,
            Some("md") => Self::Markdown,
            Some("mrkdwn.json") => Self::Mrkdwn,
            Some("json") => Self::Json,
            _ => Self::Lines,
        }
    }

    /// Converts `text` from the backtick convention to this markup.
    pub fn format_sentence(self, text: &str) -> String {
        split_spans(text)
            .map(|(is_code, span)| if is_code { self.format_code(span) } else { self.escape_prose(span) })
            .collect()
    }

    fn escape_prose(self, text: &str) -> String {
        match self {
            Self::Lines | Self::Plain | Self::Json => text.into(),
            Self::Html => escape_entities(text).replace('"', "&quot;"),
            Self::Mrkdwn => escape_entities(text),
            Self::Markdown => escape_markdown(text),
        }
    }

    /// Code suppresses mentions and links, where an escape character would not.
    fn format_code(self, text: &str) -> String {
        match self {
            Self::Html => format!("<code>{}</code>", self.escape_prose(text)),
            Self::Mrkdwn => format!("`{}`", escape_entities(text)),
            _ => format!("`{text}`"),
        }
    }

    fn format_listing(self, lines: &str) -> String {
        match self {
            Self::Html => format!("<pre>{}</pre>", self.escape_prose(lines)),
            // Discord and Slack have no longer fence to put around a run of backticks.
            Self::Markdown => format!("```\n{}\n```", lines.replace("``", "''")),
            Self::Mrkdwn => format!("```\n{}\n```", escape_entities(lines).replace("``", "''")),
            _ => lines.into(),
        }
    }

    fn encode_url(self, url: &str) -> String {
        let mut encoded = String::new();
        for c in url.chars() {
            match c {
                '(' | ')' | '<' | '>' | '|' | '"' | '\\' => encoded += &format!("%{:02X}", c as u8),
                '&' if matches!(self, Self::Html | Self::Mrkdwn) => encoded += "&amp;",
                _ => encoded.push(c),
            }
        }
        encoded
    }

    /// Returns the output of `{{ value }}`. A string that is not marked as safe is treated as user input.
    pub(super) fn format_value(self, value: &Value) -> String {
        let output = match value.downcast_object_ref() {
            Some(Fragment::Sentence(text)) => self.format_sentence(text),
            Some(Fragment::Listing(lines)) => self.format_listing(lines),
            Some(Fragment::Url(url)) => self.encode_url(url),
            // The text is already in this markup.
            None if self == Self::Lines => match value.as_str() {
                Some(text) => quote_unless_empty(text),
                None => quote_unless_empty(&value.to_string()),
            },
            None if matches!(self, Self::Markdown | Self::Mrkdwn) => {
                self.format_sentence(&quote_code(&value.to_string()))
            }
            None => self.escape_prose(&value.to_string()),
        };
        if !self.is_json() {
            return output;
        }
        let quoted = serde_json::Value::from(output).to_string();
        quoted[1..quoted.len() - 1].into()
    }

    pub(super) fn is_json(self) -> bool {
        matches!(self, Self::Mrkdwn | Self::Json)
    }
}

fn quote_unless_empty(text: &str) -> String {
    Some(quote_code(text)).filter(|quoted| quoted != "``").unwrap_or_default()
}

/// An underscore inside a word, as in a task's id, is not markup.
fn escape_markdown(text: &str) -> String {
    let is_inside_word = |index: usize| {
        text[..index].ends_with(char::is_alphanumeric) && text[index + 1..].starts_with(char::is_alphanumeric)
    };
    let is_markup = |index, c| "\\*~[]|".contains(c) || (c == '_' && !is_inside_word(index));
    text.char_indices().flat_map(|(index, c)| is_markup(index, c).then_some('\\').into_iter().chain([c])).collect()
}

fn escape_entities(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

/// Splits `text` at backticks, and returns each span with whether it is code.
pub(super) fn split_spans(text: &str) -> impl Iterator<Item = (bool, &str)> {
    text.split('`').enumerate().map(|(index, span)| (index % 2 == 1, span)).filter(|(_, span)| !span.is_empty())
}

/// Sanitizes `text` to one line of about `max_length` characters. An unbalanced backtick is closed,
/// so that the next user value stays inside a code span.
pub(super) fn truncate_sentence(text: &str, max_length: usize) -> String {
    let mut line = truncate_text(&sanitize_text(text), max_length).into_owned();
    if line.bytes().filter(|&b| b == b'`').count() % 2 == 1 {
        line.push('`');
    }
    line
}

/// Parses a JSON layout's output, which is a stream of values without separators.
pub fn parse_json_values(text: &str) -> serde_json::Result<Vec<serde_json::Value>> {
    serde_json::Deserializer::from_str(text).into_iter().collect()
}

/// Part of a document, whose format depends on the markup.
#[derive(Debug)]
pub(super) enum Fragment {
    Sentence(String),
    Listing(String),
    Url(String),
}

impl Fragment {
    pub fn into_value(self) -> Value {
        Value::from_object(self)
    }

    fn as_str(&self) -> &str {
        let (Self::Sentence(text) | Self::Listing(text) | Self::Url(text)) = self;
        text
    }
}

impl Object for Fragment {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        match key.as_str()? {
            "spans" => Some(split_spans(self.as_str()).map(|(code, text)| context! { code, text }).collect()),
            "bare" => Some(self.as_str().replace('`', "").into()),
            _ => None,
        }
    }

    fn is_true(self: &Arc<Self>) -> bool {
        !self.as_str().is_empty()
    }

    fn render(self: &Arc<Self>, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(self.as_str())
    }
}
