//! A message as blocks, parsed from the line markup that message templates write.
//!
//! A line's prefix selects its block kind. User input has no newline and never starts a line, so it cannot add a block.

use super::markup::Fragment;
use crate::util::text::truncate_text;
use minijinja::{Value, context};
use strum::IntoStaticStr;

/// The severity of a message, in descending order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Tone {
    Bad,
    Warning,
    Good,
    Neutral,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub(super) enum BlockKind {
    Paragraph,
    Heading,
    Subheading,
    Callout,
    List,
    Facts,
    Figures,
    Bars,
    Listing,
    Link,
    Note,
}

/// One line of markup. Its texts follow the backtick convention of [`crate::util::text`], except in a listing, where they are literal.
#[derive(Clone, Debug, Default)]
pub(super) struct Row {
    pub label: String,
    pub text: String,
    /// A bar's length, from 0 to 100.
    pub percent: u8,
    /// A bar's colour.
    pub tone: Option<Tone>,
}

#[derive(Clone, Debug)]
pub(super) struct Block {
    pub kind: BlockKind,
    pub rows: Vec<Row>,
}

#[derive(Clone, Debug)]
pub struct Document {
    /// One line, in the backtick convention.
    pub title: String,
    pub tone: Tone,
    pub(super) blocks: Vec<Block>,
}

impl Document {
    pub fn parse_markup(markup: &str, tone: Tone) -> Self {
        let mut lines = markup.lines().map(str::trim_end).filter(|line| !line.is_empty());
        let title = lines.next().unwrap_or_default().trim_start().to_owned();
        let mut blocks = Vec::<Block>::new();
        for (kind, row) in lines.map(parse_line) {
            match blocks.last_mut() {
                Some(block) if block.kind == kind && kind.is_multi_row() => block.rows.push(row),
                _ => blocks.push(Block { kind, rows: vec![row] }),
            }
        }
        Self { title, tone, blocks }
    }

    /// Returns the variables of a layout template.
    pub(super) fn to_variables(&self) -> Value {
        let blocks: Value = self.blocks.iter().map(Block::to_variables).collect();
        let title = Fragment::Sentence(self.title.clone()).into_value();
        let plain = Fragment::Listing(self.format_plain_body()).into_value();
        context! { title, tone => <&str>::from(self.tone), blocks, plain }
    }
}

/// Shortens `title` to `max_length` characters by eliding its middle, because its end has the error's `file:line`.
/// The caller removes backticks first.
pub fn shorten_title(title: &str, max_length: usize) -> String {
    const MAX_SUFFIX_LENGTH: usize = 60;
    let length = title.chars().count();
    if length <= max_length {
        return title.into();
    }
    let suffix_length = MAX_SUFFIX_LENGTH.min(max_length / 2);
    let suffix: String = title.chars().skip(length - suffix_length).collect();
    format!("{}{suffix}", truncate_text(title, max_length - suffix_length))
}

impl BlockKind {
    fn is_multi_row(self) -> bool {
        matches!(self, Self::List | Self::Facts | Self::Figures | Self::Bars | Self::Listing)
    }
}

impl Block {
    fn to_variables(&self) -> Value {
        let wrap_sentence = |text: &String| Fragment::Sentence(text.clone()).into_value();
        let rows = self.rows.iter().map(|row| match self.kind {
            BlockKind::Listing => context! { text => &row.text, marked => row.label == ERROR_LINE_MARKER },
            _ => context! {
                label => wrap_sentence(&row.label),
                text => wrap_sentence(&row.text),
                percent => row.percent,
                tone => <&str>::from(row.tone.unwrap_or(Tone::Neutral)),
            },
        });
        let first = self.rows.first().cloned().unwrap_or_default();
        let text = match self.kind {
            BlockKind::Listing => Fragment::Listing(self.list_lines().collect::<Vec<_>>().join("\n")),
            BlockKind::Link => Fragment::Url(first.text),
            _ => Fragment::Sentence(first.text),
        };
        context! {
            kind => <&str>::from(self.kind),
            label => wrap_sentence(&first.label),
            text => text.into_value(),
            rows => rows.collect::<Value>(),
        }
    }

    /// Returns a listing's lines. A single line has no marker.
    fn list_lines(&self) -> impl Iterator<Item = String> {
        self.rows
            .iter()
            .map(|row| if self.rows.len() > 1 { [&*row.label, &row.text].concat() } else { row.text.clone() })
    }
}

/// The prefix of the error line in a listing.
pub(super) const ERROR_LINE_MARKER: &str = "> ";

fn parse_line(line: &str) -> (BlockKind, Row) {
    let create_row = |label: &str, text: &str| Row { label: label.into(), text: text.into(), ..Row::default() };
    let parse_labelled = |rest: &str| {
        rest.split_once(": ").filter(|(label, _)| !label.contains('`')).map(|(label, text)| create_row(label, text))
    };
    if let Some(listed) = line.strip_prefix("    ") {
        let (marker, text) = [ERROR_LINE_MARKER, "  "]
            .iter()
            .find_map(|&marker| Some((marker, listed.strip_prefix(marker)?)))
            .unwrap_or(("", listed));
        return (BlockKind::Listing, create_row(marker, text));
    }
    let line = line.trim_start();
    let parsed = match line.split_once(' ') {
        Some(("##", rest)) => Some((BlockKind::Heading, create_row("", rest))),
        Some(("###", rest)) => Some((BlockKind::Subheading, create_row("", rest))),
        Some(("-", rest)) => Some((BlockKind::List, create_row("", rest))),
        Some(("--", rest)) => Some((BlockKind::Note, create_row("", rest))),
        Some((">", rest)) => parse_labelled(rest).map(|row| (BlockKind::Callout, row)),
        Some(("*", rest)) => parse_labelled(rest).map(|row| (BlockKind::Facts, row)),
        Some(("=", rest)) => parse_labelled(rest).map(|row| (BlockKind::Figures, row)),
        Some(("=>", rest)) => parse_labelled(rest).filter(|row| is_link(&row.text)).map(|row| (BlockKind::Link, row)),
        Some(("|", rest)) => parse_bar(rest).map(|row| (BlockKind::Bars, row)),
        _ => None,
    };
    parsed.unwrap_or_else(|| (BlockKind::Paragraph, create_row("", line)))
}

fn is_link(url: &str) -> bool {
    (url.starts_with("https://") || url.starts_with("http://")) && !url.contains(['`', ' '])
}

/// `label | text | percent | tone`. Only the label may hold users' text, so the cells are taken from the right.
fn parse_bar(cells: &str) -> Option<Row> {
    let mut cells = cells.rsplitn(4, " | ");
    let tone = cells.next()?;
    let tone = [Tone::Bad, Tone::Warning, Tone::Good].into_iter().find(|known| <&str>::from(known) == tone);
    let percent = cells.next()?.parse::<u8>().ok()?.min(100);
    let text = cells.next().filter(|text| !text.contains('`'))?.into();
    Some(Row { label: cells.next()?.into(), text, percent, tone })
}
