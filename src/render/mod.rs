//! Renders events as text.
//!
//! ```text
//! Message -> message template -> Document -> layout template -> one service's text
//! ```
//!
//! The text is written once, in the line markup that [`Document`] parses. A layout only arranges its blocks.

mod document;
mod markup;
mod message;
mod plain;
mod sample;
mod stats;
mod templates;
mod usage;
mod variables;

pub use document::{Document, Tone, shorten_title};
pub use markup::{Markup, parse_json_values};
pub use message::{Message, MessageKind};
pub use sample::create_test_message;
pub use templates::{SiteTemplates, TemplateSyntaxError};

use crate::model::Text;
use jiff::tz::TimeZone;
use std::sync::Arc;
use templates::Templates;

/// A site's settings for its messages.
#[derive(Clone, Debug)]
pub struct Style {
    /// The site's page for a job, with `{id}`, `{user}` and `{cluster}` in it.
    pub job_url: Option<String>,
    pub footer: Option<String>,
    pub cluster: Option<Text>,
    pub zone: TimeZone,
}

/// The level of detail. Templates see it as a number from 0 to 3.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Detail {
    Minimal,
    Short,
    Chat,
    Full,
}

impl Detail {
    const DESCENDING: [Self; 4] = [Self::Full, Self::Chat, Self::Short, Self::Minimal];
}

#[derive(Clone, Copy, Debug)]
pub struct RenderOptions {
    pub detail: Detail,
    /// The recipient is the job's owner, so the footer explains how to unsubscribe.
    pub is_owner: bool,
}

impl From<Detail> for RenderOptions {
    fn from(detail: Detail) -> Self {
        Self { detail, is_owner: false }
    }
}

pub struct Renderer {
    style: Arc<Style>,
    templates: Templates,
}

impl Renderer {
    pub fn new(style: Style, site_templates: Option<SiteTemplates>) -> Result<Self, TemplateSyntaxError> {
        Ok(Self { templates: Templates::new(site_templates)?, style: Arc::new(style) })
    }

    /// Renders sample messages with the site's templates, and returns the errors.
    pub fn find_template_errors(&self) -> Vec<String> {
        if !self.templates.has_overrides() {
            return Vec::new();
        }
        let mut errors = self.templates.find_misspelled_names();
        for message in sample::create_all_forms() {
            for detail in Detail::DESCENDING {
                let options = RenderOptions { detail, is_owner: detail == Detail::Full };
                let variables = variables::build_variables(&message, options, &self.style);
                errors.extend(self.templates.find_render_error(message.get_template_name(), variables));
                let variables = self.render_document(&message, options).to_variables();
                for layout in templates::list_layouts() {
                    errors.extend(self.templates.find_render_error(layout, variables.clone()));
                }
            }
        }
        errors.sort();
        errors.dedup();
        errors
    }

    /// Returns text with ANSI colour codes, which `anstream` strips unless the output is a terminal.
    pub fn render_terminal_text(&self, message: &Message) -> String {
        self.render_text(message, true)
    }

    /// Like [`Self::render_terminal_text`], but writes no codes unless `is_coloured`, since stripping them is slow.
    pub fn render_text(&self, message: &Message, is_coloured: bool) -> String {
        let document = self.render_document(message, Detail::Full.into());
        if is_coloured { document.to_ansi_text() } else { document.to_plain_text() }
    }

    /// Returns the HTML part of a mail, as a complete page.
    pub fn render_html(&self, message: &Message) -> String {
        self.render_mail(message, false).1
    }

    /// Returns a mail's document and HTML part. Encoded, the two parts stay below Gmail's clipping size.
    pub fn render_mail(&self, message: &Message, is_owner: bool) -> (Document, String) {
        const MAX_BYTES: usize = 64_000;
        // Quoted-printable encodes `=` and non-ASCII bytes as three bytes.
        let measure_encoded =
            |text: &str| text.len() + 2 * text.bytes().filter(|&b| b == b'=' || !b.is_ascii()).count();
        let add_html = |document: Document| {
            let html = self.render_layout("mail.html", &document);
            (document, html)
        };
        self.render_by_decreasing_detail(message, RenderOptions { detail: Detail::Full, is_owner })
            .map(add_html)
            .find(|(document, html)| measure_encoded(html) + measure_encoded(&document.to_plain_text()) <= MAX_BYTES)
            .unwrap_or_else(|| add_html(Document::parse_markup(&self.render_one_line(message), message.get_tone())))
    }

    pub fn render_document(&self, message: &Message, options: RenderOptions) -> Document {
        let variables = variables::build_variables(message, options, &self.style);
        let markup = self.templates.render_template(message.get_template_name(), variables);
        Document::parse_markup(&markup, message.get_tone())
    }

    /// Renders `message` at decreasing levels of detail. The caller takes the first that fits, so that markup is never truncated.
    pub fn render_by_decreasing_detail(
        &self,
        message: &Message,
        options: RenderOptions,
    ) -> impl Iterator<Item = Document> {
        Detail::DESCENDING
            .into_iter()
            .filter(move |&detail| detail <= options.detail)
            .map(move |detail| self.render_document(message, RenderOptions { detail, ..options }))
    }

    /// Renders `document` in a service's format. The extension of `template` selects the [`Markup`].
    pub fn render_layout(&self, template: &str, document: &Document) -> String {
        self.templates.render_template(template, document.to_variables())
    }

    /// Returns the title and the hint as one line that is within every service's size limit.
    pub fn render_one_line(&self, message: &Message) -> String {
        let title = self.render_document(message, Detail::Minimal.into()).title;
        let line = match message.get_single_event().and_then(|event| event.diagnosis.as_ref()) {
            Some(diagnosis) => format!("{title}. {}", diagnosis.hint),
            None => title,
        };
        markup::truncate_sentence(&line, 700)
    }
}

#[cfg(test)]
mod tests;
