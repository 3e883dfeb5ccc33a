//! Splits a log into lines, and separates each line's content from the prefixes of launchers and loggers.

use super::pattern::lazy_regex;
use crate::util::text;
use std::borrow::Cow;
use std::ops::Range;

/// Starts a line that stands for an omitted part of a log. The estimated number of lines of ordinary output follows.
pub const OMISSION_MARKER: char = '\u{1e}';

/// Of a longer line, this many bytes at each end are searched.
const SEARCHED_END_BYTES: usize = 1000;

/// Prefixes that identify the process which printed a line.
const PROCESS_LABELS: [&str; 5] = [
    r" *\d+:( |$)",                              // srun --label
    r"\[(rank|default)?\d+\]:? ?",               // torchrun, MPICH
    r"\[\d+,\d+\]<std(out|err)>: ?",             // Open MPI
    r"\([^()]*pid=\d+[^()]*\) ",                 // Ray, vLLM
    r"([a-z][a-z-]*(\d\d|-\d)|node\d)[\w.-]*: ", // pdsh
];
const OTHER_PREFIXES: [&str; 5] = [
    r" {2,}\| ",                                                   // the margin of a Python exception group
    r"\d\d:\d\d:\d\d[.,\d]*:? ",                                   // a time of day
    r"\[?\d{4}[-/]\d\d[-/]\d\d[ T]\d\d:\d\d:\d\d[.,\d]*Z?\]?:? ?", // a timestamp
    r".*\[[\d:]+(<[\d:?]+)?, +[\d.?]+ ?[\w ]*/\w+(, [^\]]*)?\]",   // tqdm
    r"ERROR \d\d-\d\d [\d:]{8} \[\w+\.py:\d+\] ",                  // vLLM, on each line of a traceback
];

lazy_regex!(PROCESS_LABEL = &format!("^({})+", PROCESS_LABELS.join("|")));
lazy_regex!(PREFIX = &format!("^({}|{})+", PROCESS_LABELS.join("|"), OTHER_PREFIXES.join("|")));

pub struct LogLine<'a> {
    /// The line as printed, without control characters.
    pub text: Cow<'a, str>,
    /// The range of `text` after the prefix and inside any box.
    content: Range<usize>,
    /// The length of the process label at the start of `text`.
    label_len: usize,
    pub follows_blank_line: bool,
    /// The estimated number of lines of ordinary output omitted just before this line.
    pub omitted_line_count: usize,
}

/// Returns the lines that are not blank. A carriage return ends a line too, since progress bars redraw with it.
pub fn split_lines(log: &str) -> Vec<LogLine<'_>> {
    let mut lines = Vec::new();
    let mut follows_blank_line = false;
    let mut omitted_line_count = 0;
    for raw in log.lines().flat_map(|line| line.split('\r')) {
        if let Some(count) = raw.strip_prefix(OMISSION_MARKER).and_then(|count| count.parse::<u32>().ok()) {
            omitted_line_count += count as usize;
            follows_blank_line = true;
            continue;
        }
        let line = LogLine { follows_blank_line, omitted_line_count, ..LogLine::new(raw) };
        follows_blank_line = line.text.trim_ascii().is_empty();
        if !follows_blank_line {
            omitted_line_count = 0;
            lines.push(line);
        }
    }
    lines
}

impl<'a> LogLine<'a> {
    pub fn new(raw: &'a str) -> Self {
        let text = text::sanitize_text(raw);
        let start = PREFIX.find(text.as_bytes()).map_or(0, |prefix| text.floor_char_boundary(prefix.end()));
        let content = match strip_box(&text[start..]) {
            Some(inner) => start + inner.start..start + inner.end,
            None => start..text.len(),
        };
        let label = if start == 0 { None } else { PROCESS_LABEL.find(text.as_bytes()) };
        let label_len = label.map_or(0, |label| text.floor_char_boundary(label.end()));
        Self { text, content, label_len, follows_blank_line: false, omitted_line_count: 0 }
    }

    /// The text without prefix, box and surrounding spaces.
    pub fn get_content(&self) -> &str {
        self.text[self.content.clone()].trim_ascii()
    }

    /// The offset of `content()` in `text`.
    pub fn content_offset(&self) -> usize {
        self.content.start + self.get_indent()
    }

    pub fn get_indent(&self) -> usize {
        self.text[self.content.clone()].bytes().take_while(|&byte| byte == b' ').count()
    }

    /// The prefix that identifies the process which printed the line, or an empty string.
    pub fn process_label(&self) -> &str {
        self.text[..self.label_len].trim_ascii()
    }

    /// The text that catalog patterns are matched against.
    pub fn searched_text(&self) -> Cow<'_, str> {
        let content = self.get_content();
        if content.len() <= 2 * SEARCHED_END_BYTES {
            return content.into();
        }
        let head_end = content.floor_char_boundary(SEARCHED_END_BYTES);
        let tail_start = content.ceil_char_boundary(content.len() - SEARCHED_END_BYTES);
        format!("{} {}", &content[..head_end], &content[tail_start..]).into()
    }

    /// Whether the line could show the program at work. Indented lines are mostly stack frames, unless they are numeric.
    pub fn is_output(&self) -> bool {
        let content = self.get_content();
        let is_progress_bar = content.is_empty() && self.text.contains('/');
        let is_numeric = || content.bytes().filter(u8::is_ascii_alphabetic).count() * 4 < content.len();
        is_progress_bar || self.has_alphanumeric() && !self.is_boxed() && (self.get_indent() < 2 || is_numeric())
    }

    pub fn is_boxed(&self) -> bool {
        self.content.end < self.text.len()
    }

    /// Whether the line states that the next Python traceback is chained to the previous one.
    pub fn chains_tracebacks(&self) -> bool {
        self.get_content().starts_with("During handling of the above")
            || self.get_content().starts_with("The above exception was")
    }

    pub fn starts_traceback(&self) -> bool {
        self.get_content().contains("Traceback (most recent call last)")
    }

    /// Whether the line looks like the last line of a Python traceback, such as `KeyError: 3`.
    pub fn is_exception(&self) -> bool {
        let name = self.get_content().split(':').next().and_then(|path| path.rsplit('.').next()).unwrap_or_default();
        name.contains(char::is_uppercase) && name.chars().all(char::is_alphanumeric)
    }

    /// Whether the line is more than a ruler or the border of a box.
    pub fn has_alphanumeric(&self) -> bool {
        self.get_content().contains(char::is_alphanumeric)
    }
}

/// Returns the range of the text inside `|  text  |`, as VASP prints it. A table's row has more bars.
fn strip_box(text: &str) -> Option<Range<usize>> {
    let inner = text.trim_ascii().strip_prefix("| ")?.strip_suffix('|')?;
    let end = text.trim_ascii_end().len() - 1;
    (!inner.contains('|')).then(|| end - inner.trim_ascii_start().len()..end)
}
