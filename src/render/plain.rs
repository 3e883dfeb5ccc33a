//! A document as plain text, with or without a terminal's colours. Lines are not wrapped, so commands can be pasted.

use super::document::{Block, BlockKind, Document, ERROR_LINE_MARKER, Tone};
use super::markup::split_spans;
use anstyle::{AnsiColor, Style};

const BOLD: Style = Style::new().bold();
const DIM: Style = Style::new().dimmed();
const CODE: Style = AnsiColor::Cyan.on_default();
const BAR_WIDTH: usize = 20;

impl Document {
    pub fn to_plain_text(&self) -> String {
        TextWriter::new(false).write_document(self)
    }

    /// Returns the plain text without the title.
    pub(super) fn format_plain_body(&self) -> String {
        let mut writer = TextWriter::new(false);
        writer.write_blocks(&self.blocks);
        writer.text.trim_matches('\n').to_owned()
    }

    pub(super) fn to_ansi_text(&self) -> String {
        TextWriter::new(true).write_document(self)
    }
}

fn get_tone_style(tone: Tone) -> Style {
    match tone {
        Tone::Bad => AnsiColor::Red.on_default().bold(),
        Tone::Warning => AnsiColor::Yellow.on_default().bold(),
        Tone::Good => AnsiColor::Green.on_default().bold(),
        Tone::Neutral => BOLD,
    }
}

struct TextWriter {
    text: String,
    is_coloured: bool,
}

impl TextWriter {
    fn new(is_coloured: bool) -> Self {
        Self { text: String::with_capacity(1024), is_coloured }
    }

    fn write_document(mut self, document: &Document) -> String {
        self.write_styled(get_tone_style(document.tone), &document.title).text += "\n";
        self.write_blocks(&document.blocks);
        self.text
    }

    fn write_blocks(&mut self, blocks: &[Block]) {
        let mut previous = None;
        for block in blocks {
            let is_continuation = matches!(
                (previous, block.kind),
                (Some(BlockKind::Subheading), _)
                    | (Some(BlockKind::Paragraph), BlockKind::Listing)
                    | (Some(BlockKind::Link), BlockKind::Link)
                    | (Some(BlockKind::Note), BlockKind::Note)
            );
            if !is_continuation {
                self.text += "\n";
            }
            self.write_block(block);
            previous = Some(block.kind);
        }
    }

    fn write_block(&mut self, block: &Block) {
        let width = block.rows.iter().map(|row| row.label.chars().count()).max().unwrap_or(0);
        for row in &block.rows {
            let (label, text) = (row.label.as_str(), row.text.as_str());
            match block.kind {
                BlockKind::Paragraph => self.write_sentence(text),
                BlockKind::Heading => {
                    self.write_styled(BOLD, text).write_raw("\n").write_styled(DIM, &"-".repeat(text.chars().count()))
                }
                BlockKind::Subheading => self.write_styled(BOLD, text),
                BlockKind::Callout => self.write_styled(BOLD, label).write_raw(": ").write_sentence(text),
                BlockKind::List => self.write_raw("- ").write_sentence(text),
                BlockKind::Facts | BlockKind::Figures => {
                    let padding = width - label.chars().count() + 2;
                    self.write_raw("  ").write_padded(DIM, label, padding).write_sentence(text)
                }
                BlockKind::Bars => {
                    let bar = "#".repeat((usize::from(row.percent) * BAR_WIDTH).div_ceil(100));
                    self.write_sentence(&format!("  {label:width$}  "))
                        .write_styled(row.tone.map_or(DIM, get_tone_style), &format!("{bar:BAR_WIDTH$}  "))
                        .write_sentence(text)
                }
                BlockKind::Listing => {
                    let style = if label == ERROR_LINE_MARKER || label.is_empty() { BOLD } else { DIM };
                    self.write_raw("  ")
                        .write_styled(style, if label.is_empty() { "  " } else { label })
                        .write_styled(style, text)
                }
                BlockKind::Link => self.write_raw(label).write_raw(": ").write_raw(text),
                BlockKind::Note => self.write_styled(DIM, text),
            }
            .write_raw("\n");
        }
    }

    fn write_raw(&mut self, text: &str) -> &mut Self {
        self.text += text;
        self
    }

    fn write_styled(&mut self, style: Style, text: &str) -> &mut Self {
        self.write_padded(style, text, 0)
    }

    /// Writes `text` and `padding` spaces in `style`.
    fn write_padded(&mut self, style: Style, text: &str, padding: usize) -> &mut Self {
        if self.is_coloured {
            return self.write_raw(&format!("{style}{text}{:padding$}{style:#}", ""));
        }
        self.write_raw(text).text.extend(std::iter::repeat_n(' ', padding));
        self
    }

    fn write_sentence(&mut self, text: &str) -> &mut Self {
        if !self.is_coloured {
            return self.write_raw(text);
        }
        for (is_code, span) in split_spans(text) {
            if is_code {
                self.write_raw("`").write_styled(CODE, span).write_raw("`");
            } else {
                self.write_raw(span);
            }
        }
        self
    }
}
