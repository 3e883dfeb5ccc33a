//! The answer to a request, and its rendering through the notifiers' layouts, which escape users' text.

use crate::notify::{Bot, Controls};
use crate::render::{Detail, Document, Message, Renderer, Tone};
use crate::util::text::sanitize_text;
use serde_json::Value;

enum Content {
    Message(Message),
    /// `lines` are in the line markup of message templates.
    Text {
        title: String,
        lines: Vec<String>,
        tone: Tone,
    },
}

pub struct Reply {
    content: Content,
    pub controls: Option<Controls>,
    /// Set after the service has rejected the formatted body.
    pub is_plain: bool,
}

impl Reply {
    pub fn from_message(message: Message, controls: Option<Controls>) -> Self {
        Self { content: Content::Message(message), controls, is_plain: false }
    }

    pub fn from_text(title: impl Into<String>, lines: Vec<String>) -> Self {
        Self::new(title.into(), lines, Tone::Neutral)
    }

    /// `summary` must be public: it replaces a button, which everyone in the channel sees.
    pub fn from_result(summary: impl Into<String>, private_lines: Vec<String>) -> Self {
        Self::new(summary.into(), private_lines, Tone::Good)
    }

    pub fn from_refusal(reason: &impl ToString) -> Self {
        Self::new(reason.to_string(), Vec::new(), Tone::Warning)
    }

    /// Each line is sanitized, so that a newline in a user's text cannot start a block.
    fn new(title: String, lines: Vec<String>, tone: Tone) -> Self {
        let lines = lines.iter().map(|line| sanitize_text(line.trim_matches('\n')).into()).collect();
        Self {
            content: Content::Text { title: sanitize_text(&title).into(), lines, tone },
            controls: None,
            is_plain: false,
        }
    }

    pub fn get_public_result(&self) -> Option<&str> {
        if let Content::Text { title, tone: Tone::Good, .. } = &self.content { Some(title) } else { None }
    }

    /// Whether it holds more than its public result.
    pub fn has_private_text(&self) -> bool {
        !matches!(&self.content, Content::Text { lines, tone: Tone::Good, .. } if lines.is_empty())
    }

    /// Returns the most complete body that is within the service's size limit. A text loses its first lines.
    pub fn render_body(&self, bot: &Bot, renderer: &Renderer) -> Value {
        let render_document =
            |document: Document| if self.is_plain { None } else { bot.render_body(&document, renderer) };
        match &self.content {
            Content::Message(message) => {
                let body = renderer.render_by_decreasing_detail(message, Detail::Chat.into()).find_map(render_document);
                body.unwrap_or_else(|| bot.render_plain_body(&renderer.render_one_line(message)))
            }
            Content::Text { title, lines, tone } => {
                let create_document = |start| {
                    let note = if start > 0 { "-- Earlier lines were left out, to fit the size limit." } else { "" };
                    Document::parse_markup(&format!("{title}\n{note}\n{}", lines[start..].join("\n")), *tone)
                };
                let body = (0..=lines.len()).map(create_document).find_map(render_document);
                body.unwrap_or_else(|| bot.render_plain_body(title))
            }
        }
    }
}
