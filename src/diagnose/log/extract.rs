//! Extracts an error's values, location and evidence. All text that leaves a log passes through here and is masked.

use super::ErrorSubject;
use super::block::{iter_following, iter_preceding, list_lines_under_heading, list_message_lines};
use super::catalog::template::TemplateValues;
use super::catalog::{CatalogEntry, EntryVariant, Rank};
use super::frame::find_user_frame;
use super::gpu_memory::insert_gpu_memory_values;
use super::line::LogLine;
use super::mask::mask_secrets;
use super::pattern::{get_group, lazy_regex};
use super::scan::{ErrorCandidate, LogScan};
use super::suggestion::list_suggestion_lines;
use crate::diagnose::script::find_script_path;
use crate::model::{Cause, Evidence, Job, Location};
use crate::util::text;
use regex::bytes::Regex;

/// The values that any entry may use without capturing them.
pub const BUILT_IN_VALUES: [&str; 4] = ["message", "path", "location", "source"];

const MAX_LINE_CHARS: usize = 300;
const MAX_VALUE_CHARS: usize = 140;
const LINES_BEFORE: usize = 3;
const MIN_LINES_AFTER: usize = 2;
const QUOTES: [char; 9] = ['\'', '"', '`', '‘', '’', '“', '”', '«', '»'];

lazy_regex!(EXCEPTION = r"(^|[^\w.]|\.\.)([a-z_]\w*\.)*(?<exception>[A-Z]\w*(Error|Exception): .*)");
lazy_regex!(
    /// Severity labels and script positions, which the headline conveys in other ways, and R's S4 dispatch context.
    MESSAGE_PREFIX = concat!(
        r"^(\S+: line \d+: |(slurmstepd|srun): error: |(ERROR|Error|LoadError)[:,!] +|\{|what\(\): +|! |",
        r"error in evaluating the argument \S+ in selecting a method for function \S+: )+"
    )
);
lazy_regex!(
    /// The figure that CP2K draws beside a message, and the markers of other programs' message lines.
    MESSAGE_DECORATION = r"^(\* +(\\___/|\||O/\||/\| \||/ \\)? +|[!*] |PETSC ERROR: )| +\*$"
);
lazy_regex!(
    /// A quoted path, or an unquoted word with a slash or a file extension.
    PATH = concat!(
        r#"(^|[\s=(:])((['"`]|‘|“)(?<quoted>[^'"`]*?[/.][^'"`]*?)(['"`]|’|”)|"#,
        r#"(?<bare>[^\s'"`:=(),\[\]<>]*(/[^\s'"`:(),\[\]<>]*[\w*/]|\w\.[A-Za-z]\w{0,7}\b))(?<suffix>:\d|\(|://| line \d)?)"#
    )
);
lazy_regex!(
    NOT_A_PATH =
        r"^(\w+\.)+\w+(Error|Exception)|^(?i:i/o|input/output|and/or|read/write|e\.g|i\.e)$|^//|^\.+$|\w \w+ \w+ \w"
);

lazy_regex!(LONG_DIRECTORY = r"(/[\w.@+-]+){4,}/");
lazy_regex!(LONG_ARGUMENT_LIST = r"(?<name_end>\w)\([^()]{60,}\)");
lazy_regex!(
    /// A full stop that does not belong to an abbreviation such as `e.g.`.
    SENTENCE_END = r"([^.][^.]\.|[!?]) "
);

/// An error as data. All of its text is masked.
pub struct ExtractedError<'a> {
    pub entry: &'a CatalogEntry,
    pub variant: Option<&'a EntryVariant>,
    pub rank: Rank,
    /// The patterns' captures, and `BUILT_IN_VALUES`.
    pub values: TemplateValues,
    /// The same values before they were shortened for display.
    pub whole_values: TemplateValues,
    /// The program's whole message, of which `values` may hold only the start.
    pub message: String,
    /// The advice that the program printed after its message.
    pub suggestion: Option<String>,
    pub location: Option<Location>,
    pub evidence: Evidence,
    pub is_workflow_step: bool,
}

impl ExtractedError<'_> {
    pub fn get_cause(&self) -> Cause {
        self.variant.and_then(|variant| variant.cause).unwrap_or(self.entry.cause)
    }

    pub fn to_subject(&self) -> ErrorSubject {
        ErrorSubject {
            entry: self.entry.name.clone(),
            cause: self.get_cause(),
            message: self.message.clone(),
            values: self.whole_values.clone(),
        }
    }
}

pub fn extract_error<'a>(job: &Job, candidate: ErrorCandidate<'a>, scans: &[LogScan]) -> ExtractedError<'a> {
    let ErrorCandidate { scan, error } = candidate;
    let message_lines = list_candidate_message_lines(candidate);
    let mut values = extract_captures(candidate);
    let message = join_message(candidate, &message_lines, values.get("message"));
    values.insert("message".into(), message.clone());
    if !values.contains_key("path") {
        values.extend(find_path(&message).map(|path| ("path".into(), path)));
    }
    let frame = find_user_frame(&scan.lines, error.heading_index.unwrap_or(error.line_index));
    // A frame's file name cannot be masked by itself, since a secret is recognised by the text around it.
    let frame = frame.filter(|frame| mask_secrets(&scan.lines[frame.line_index].text).contains(&frame.file));
    let source_index = frame.as_ref().and_then(|frame| frame.source_index);
    values.extend(source_index.map(|index| ("source".into(), mask_content(&scan.lines[index]))));
    let location = frame.map(|frame| Location { file: resolve_script(job, frame.file), line: frame.line_number });
    values.extend(location.as_ref().map(|location| ("location".into(), location.format_short())));

    let entry = error.matched.entry;
    if entry.cause == Cause::GpuOutOfMemory {
        insert_gpu_memory_values(&message, &mut values);
    }
    let variant = entry.variants.iter().find(|variant| apply_variant(variant, &mut values, candidate, scans));
    values.retain(|_, value| !value.is_empty());
    let whole_values = values.clone();
    if let Some(message) = values.get_mut("message") {
        *message = abbreviate_message(message);
    }
    for value in values.values_mut() {
        // A path is best identified by its end, and a message by its start.
        let anchor = if value.contains(' ') { 0 } else { value.len() };
        *value = truncate_around(value, anchor, MAX_VALUE_CHARS);
    }
    ExtractedError {
        entry,
        variant,
        rank: error.get_rank(),
        values,
        whole_values,
        message,
        suggestion: extract_suggestion(candidate, &message_lines),
        location,
        evidence: extract_evidence(candidate),
        is_workflow_step: scan.is_workflow_step,
    }
}

fn list_candidate_message_lines(ErrorCandidate { scan, error }: ErrorCandidate) -> Vec<usize> {
    let heading_index = if error.matched.is_heading { Some(error.line_index) } else { error.heading_index };
    heading_index
        .map(|index| list_lines_under_heading(&scan.lines, index))
        .filter(|indices| !indices.is_empty())
        .unwrap_or_else(|| list_message_lines(&scan.lines, error.line_index))
}

fn extract_suggestion(candidate: ErrorCandidate, message_lines: &[usize]) -> Option<String> {
    let indices = list_suggestion_lines(&candidate.scan.lines, *message_lines.last()?);
    let suggestion = join_message(candidate, &indices, None);
    (!suggestion.is_empty()).then(|| truncate_around(&suggestion, 0, MAX_LINE_CHARS))
}

/// Masks the whole line first, since a secret may be recognisable only by the text beside it.
fn mask_content(line: &LogLine) -> String {
    LogLine::new(&mask_secrets(&line.text)).searched_text().into_owned()
}

/// A group that matched the empty string takes its value from the next line.
fn extract_captures(ErrorCandidate { scan, error }: ErrorCandidate) -> TemplateValues {
    let mut values = TemplateValues::new();
    insert_captures(error.matched.regex, &mask_content(&scan.lines[error.line_index]), &mut values);
    for (name, value) in &mut values {
        if value.is_empty()
            && name != "message"
            && let Some(&next) = list_lines_under_heading(&scan.lines, error.line_index).first()
        {
            *value = strip_quotes(&mask_content(&scan.lines[next])).to_owned();
        }
    }
    values
}

/// Adds the named groups of `regex` to `values`, and returns whether it matches `text`.
fn insert_captures(regex: &Regex, text: &str, values: &mut TemplateValues) -> bool {
    let Some(captures) = regex.captures(text.as_bytes()) else { return false };
    for name in regex.capture_names().flatten() {
        values.extend(get_group(&captures, name).map(|value| (name.into(), strip_quotes(&value).to_owned())));
    }
    true
}

fn strip_quotes(value: &str) -> &str {
    let value = value.trim();
    let inner = value.strip_prefix(QUOTES).and_then(|value| value.strip_suffix(QUOTES));
    inner.filter(|inner| !inner.contains(QUOTES)).unwrap_or(value)
}

/// Joins the lines of a message. `captured` is the part of the error's own line that its pattern calls the message.
fn join_message(
    ErrorCandidate { scan, error }: ErrorCandidate,
    indices: &[usize],
    captured: Option<&String>,
) -> String {
    let mut parts = Vec::new();
    for &index in indices {
        let content = mask_content(&scan.lines[index]);
        let exception = EXCEPTION.captures(content.as_bytes()).and_then(|captures| get_group(&captures, "exception"));
        let part = match captured {
            Some(captured) if index == error.line_index && !captured.is_empty() => captured.clone(),
            _ => exception.filter(|exception| !exception.starts_with("LoadError")).unwrap_or(content),
        };
        let part = MESSAGE_PREFIX.replace(part.as_bytes(), b"");
        let part = MESSAGE_DECORATION.replace_all(&part, b"");
        parts.extend(String::from_utf8_lossy(&part).split_whitespace().map(String::from));
    }
    // A wrapped line may separate a secret from its name.
    mask_secrets(&parts.join(" "))
}

/// Shortens a message for the headline: first its long paths and argument lists, and then to its first sentence.
fn abbreviate_message(message: &str) -> String {
    if message.len() <= MAX_VALUE_CHARS {
        return message.strip_suffix('.').filter(|text| !text.ends_with('.')).unwrap_or(message).to_owned();
    }
    let shortened = LONG_DIRECTORY.replace_all(message.as_bytes(), "…/".as_bytes());
    let shortened = LONG_ARGUMENT_LIST.replace_all(&shortened, "${name_end}(…)".as_bytes());
    let shortened = String::from_utf8_lossy(&shortened);
    let mut sentence_ends = SENTENCE_END.find_iter(shortened.as_bytes()).map(|matched| matched.end() - ". ".len());
    let sentence_end = sentence_ends.find(|&index| index > MAX_VALUE_CHARS / 4);
    match sentence_end {
        Some(end) if shortened.len() > MAX_VALUE_CHARS => shortened[..end].to_owned(),
        _ => shortened.into_owned(),
    }
}

/// Returns the path that a message names, as a whole token.
fn find_path(message: &str) -> Option<String> {
    let paths = PATH.captures_iter(message.as_bytes()).filter(|captures| captures.name("suffix").is_none());
    let paths = paths.filter_map(|captures| {
        let is_program_name = captures.get_match().start() == 0 && message.matches(": ").count() > 1;
        let path = get_group(&captures, "quoted").or_else(|| get_group(&captures, "bare"))?;
        (!is_program_name && !NOT_A_PATH.is_match(path.as_bytes())).then_some(path)
    });
    let paths: Vec<_> = paths.collect();
    // With several different paths, the one that failed is unknown.
    paths.first().filter(|first| paths.iter().all(|path| path == *first)).cloned()
}

/// Slurm runs a copy of the batch script, whose own path is of no use to the reader.
fn resolve_script(job: &Job, file: String) -> String {
    match find_script_path(job, None) {
        Some(script) if file.ends_with("/slurm_script") => text::sanitize_text(&script).into_owned(),
        _ => truncate_around(&file, file.len(), MAX_LINE_CHARS),
    }
}

/// Returns whether every condition of `variant` holds, and if so adds the conditions' captures to `values`.
fn apply_variant(
    variant: &EntryVariant,
    values: &mut TemplateValues,
    candidate: ErrorCandidate,
    scans: &[LogScan],
) -> bool {
    let mut captured = TemplateValues::new();
    for (name, regex) in variant.iter_conditions() {
        let text = match name.as_str() {
            "line" => Some(mask_content(candidate.get_line())),
            "log" => None,
            _ => values.get(name).cloned(),
        };
        if text.is_none() && name != "log" {
            return false;
        }
        let Some(regex) = regex else { return false };
        let text = text.or_else(|| {
            let mut lines = scans.iter().flat_map(|scan| scan.lines.iter().rev());
            lines.find(|line| regex.is_match(line.get_content().as_bytes())).map(mask_content)
        });
        if !text.is_some_and(|text| insert_captures(regex, &text, &mut captured)) {
            return false;
        }
    }
    values.append(&mut captured);
    true
}

/// Quotes the error's line, with neighbouring lines from the same process up to the end of its message.
pub fn extract_evidence(candidate: ErrorCandidate) -> Evidence {
    let ErrorCandidate { scan, error } = candidate;
    let message_lines = list_candidate_message_lines(candidate);
    let index = if error.matched.is_heading { message_lines[0] } else { error.line_index };
    let masked = mask_secrets(&scan.lines[index].text);
    let line = LogLine::new(masked.trim());
    let match_offset = error.matched.regex.find(line.get_content().as_bytes()).map_or(0, |matched| matched.start());
    let quote_context =
        |other: usize| truncate_around(mask_secrets(&scan.lines[other].text).trim_end(), 0, MAX_LINE_CHARS);
    // Ranks without labels repeat each line.
    let is_distinct = |other: &usize| scan.lines[*other].text != scan.lines[index].text;
    let preceding = iter_preceding(&scan.lines, index).filter(is_distinct);
    let mut before: Vec<_> = preceding.take(LINES_BEFORE).map(quote_context).collect();
    before.reverse();
    let after_count = message_lines.iter().filter(|&&other| other > index).count().max(MIN_LINES_AFTER);
    Evidence {
        path: scan.log.path.clone(),
        text: truncate_around(&line.text, line.content_offset() + match_offset, MAX_LINE_CHARS),
        before,
        after: iter_following(&scan.lines, index).filter(is_distinct).take(after_count).map(quote_context).collect(),
    }
}

/// Quotes the last line of ordinary output, else the last line. The last log is preferred: it is stderr if there are two.
pub fn extract_last_output(scans: &[LogScan]) -> Option<Evidence> {
    let last_output = scans.iter().rev().find_map(|scan| Some((scan, *scan.output_indices.last()?)));
    let find_last_line = || scans.iter().rev().find_map(|scan| Some((scan, scan.lines.len().checked_sub(1)?)));
    let (scan, index) = last_output.or_else(find_last_line)?;
    let quote = |line: &LogLine| {
        let masked = mask_secrets(line.text.trim());
        truncate_around(&masked, masked.len(), MAX_LINE_CHARS)
    };
    Some(Evidence {
        path: scan.log.path.clone(),
        text: quote(&scan.lines[index]),
        before: scan.lines[index.saturating_sub(LINES_BEFORE)..index].iter().map(quote).collect(),
        after: scan.lines[index + 1..].iter().take(MIN_LINES_AFTER).map(quote).collect(),
    })
}

/// Returns at most `max_chars` characters of `text`, starting a little before the byte offset `anchor`.
fn truncate_around(text: &str, anchor: usize, max_chars: usize) -> String {
    let start = text[..text.floor_char_boundary(anchor)].chars().count().saturating_sub(max_chars / 3);
    match start.min(text.chars().count().saturating_sub(max_chars)) {
        0 => text::truncate_text(text, max_chars).into_owned(),
        skipped => {
            format!("…{}", text::truncate_text(&text.chars().skip(skipped + 1).collect::<String>(), max_chars - 1))
        }
    }
}
