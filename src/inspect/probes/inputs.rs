//! Reads the source file of a failed program, and the start of the data files that it or its command names.

use super::files::{deduplicate_paths, read_prefix};
use super::{Probe, Viewpoint};
use crate::diagnose::fixes::PATH_LITERAL;
use crate::diagnose::fixes::facts::{InputFacts, InputFile, InputFormat, InputQuery, JsonDefect};
use crate::diagnose::fixes::spelling::is_misspelling;
use crate::util::text::{compile_regex, truncate_text};
use regex::Regex;
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_INPUTS: usize = 8;
const MAX_LITERALS: usize = 64;
const MAX_NAMES: usize = 200;
const MAX_LINE_CHARS: usize = 300;
const SOURCE_EXTENSIONS: [&str; 6] = ["py", "R", "r", "pl", "jl", "m"];
const TABLE_EXTENSIONS: [&str; 5] = ["csv", "tsv", "tab", "txt", "dat"];

static SEPARATOR_OPTION: LazyLock<Regex> =
    LazyLock::new(|| compile_regex(r"\bsep\b|delim|read[._](table|tsv|csv2)|fread|split\("));
/// A key of JSON, YAML, TOML or INI.
static KEY: LazyLock<Regex> = LazyLock::new(|| compile_regex(r#"(?m)(?:^[ \t-]*|")([A-Za-z_][\w.-]*)"? *[:=]"#));

#[derive(Serialize, Deserialize)]
pub struct InputProbe {
    pub query: Option<InputQuery>,
    /// The file and the line of the error.
    pub location: Option<(PathBuf, usize)>,
    /// The words of the failing command, as paths.
    pub arguments: Vec<PathBuf>,
    /// The directory from which the paths in the source file start.
    pub directory: Option<PathBuf>,
    pub viewpoint: Viewpoint,
}

impl Probe for InputProbe {
    type Facts = InputFacts;

    fn gather_facts(&self) -> InputFacts {
        let source_path = self.location.as_ref().map(|(path, _)| path);
        let source_path = source_path.or_else(|| self.arguments.iter().find(|path| is_source_file(path)));
        let source = source_path.and_then(|path| self.read_file(path)).unwrap_or_default();
        let source_line = self.location.as_ref().and_then(|(_, line)| source.lines().nth(line.checked_sub(1)?));
        let mut facts = InputFacts {
            source_path: source_path.cloned(),
            source_line: source_line
                .map(|line| line.trim().into())
                .filter(|line: &String| line.len() <= MAX_LINE_CHARS),
            has_separator_option: SEPARATOR_OPTION.is_match(&source),
            ..InputFacts::default()
        };
        let Some(query) = &self.query else { return facts };
        facts.similar_name = find_similar_name(&source, query);
        let literals = PATH_LITERAL.captures_iter(&source).take(MAX_LITERALS);
        let literals = literals.filter_map(|captures| Some(self.directory.as_ref()?.join(&captures[1])));
        let paths = deduplicate_paths(self.arguments.iter().cloned().chain(literals));
        let paths = paths.iter().filter(|path| path.extension().is_some() && !is_source_file(path));
        facts.inputs = paths.filter_map(|path| self.describe_input(path, query)).take(MAX_INPUTS).collect();
        facts
    }
}

impl InputProbe {
    fn read_file(&self, path: &Path) -> Option<String> {
        if self.viewpoint.can_judge(path) { read_prefix(path, MAX_FILE_BYTES) } else { None }
    }

    fn describe_input(&self, path: &Path, query: &InputQuery) -> Option<InputFile> {
        let text = self.read_file(path)?;
        let format = detect_format(path, &text);
        let value_line = match (query, &format) {
            (InputQuery::Value(value), InputFormat::Table { .. }) => find_value_line(&text, value),
            _ => None,
        };
        Some(InputFile { path: path.into(), format, value_line })
    }
}

fn is_source_file(path: &Path) -> bool {
    path.extension().is_some_and(|extension| SOURCE_EXTENSIONS.iter().any(|known| extension == *known))
}

/// The only name in the code of `source` that the missing one is a misspelling of.
fn find_similar_name(source: &str, query: &InputQuery) -> Option<String> {
    let (name, punctuation) = match query {
        InputQuery::Identifier(name) if name.contains('.') => (name, "_."),
        InputQuery::Identifier(name) => (name, "_"),
        InputQuery::Option(name) => (name, "_-"),
        _ => return None,
    };
    let code = source.lines().filter_map(|line| line.split('#').next());
    // The odd segments between quotes are strings, which hold the options and no identifiers.
    let segments = code.flat_map(|line| line.split(['"', '\'']).skip(usize::from(name.starts_with('-'))).step_by(2));
    let tokens = segments.flat_map(|segment| segment.split(|c: char| !c.is_alphanumeric() && !punctuation.contains(c)));
    let mut similar = tokens.filter(|token| is_misspelling(name, token));
    let first = similar.next()?;
    similar.all(|token| token == first).then(|| first.into())
}

fn detect_format(path: &Path, text: &str) -> InputFormat {
    let extension = path.extension().and_then(|extension| extension.to_str()).unwrap_or_default();
    let start = text.trim_start().chars().take(64).collect::<String>().to_lowercase();
    match extension {
        _ if text.is_empty() => InputFormat::Empty,
        // The second byte of gzip's magic number is not UTF-8.
        _ if text.starts_with("\x1f\u{fffd}\x08") => InputFormat::Gzip,
        _ if start.starts_with("version https://git-lfs") => InputFormat::LfsPointer,
        "html" | "htm" => InputFormat::Other,
        _ if start.starts_with("<!doctype html") || start.starts_with("<html") => InputFormat::Html,
        "gz" | "tgz" => InputFormat::NotGzip,
        "json" if (text.len() as u64) < MAX_FILE_BYTES => match serde_json::from_str::<serde::de::IgnoredAny>(text) {
            Ok(_) => list_keys(text),
            Err(error) => InputFormat::InvalidJson { line: error.line(), defect: classify_json_defect(text, &error) },
        },
        "yaml" | "yml" | "toml" | "ini" | "cfg" => list_keys(text),
        _ if TABLE_EXTENSIONS.contains(&extension) => {
            let header = text.lines().next().unwrap_or_default().trim_start_matches('\u{feff}');
            let separator = [';', '\t', ','].into_iter().max_by_key(|&separator| header.matches(separator).count());
            let separator = separator.unwrap_or(',');
            let columns = header.split(separator).take(MAX_NAMES);
            let columns = columns.map(|name| truncate_text(name.trim_matches('"'), 64).into()).collect();
            InputFormat::Table { separator, columns }
        }
        _ => InputFormat::Other,
    }
}

fn list_keys(text: &str) -> InputFormat {
    let mut keys: Vec<String> = Vec::new();
    for captures in KEY.captures_iter(text).take(MAX_NAMES * 10) {
        if keys.len() < MAX_NAMES && captures[1].len() <= 64 && !keys.iter().any(|key| *key == captures[1]) {
            keys.push(captures[1].into());
        }
    }
    InputFormat::Mapping { keys }
}

/// Judges by the text at the position of `error`.
fn classify_json_defect(text: &str, error: &serde_json::Error) -> JsonDefect {
    let line_start: usize = text.split_inclusive('\n').take(error.line().saturating_sub(1)).map(str::len).sum();
    let (before, after) = text.split_at(text.floor_char_boundary((line_start + error.column()).saturating_sub(1)));
    match after.chars().next() {
        _ if error.is_eof() => JsonDefect::Truncated,
        Some('}' | ']') if before.trim_end().ends_with(',') => JsonDefect::TrailingComma,
        Some('\'') => JsonDefect::SingleQuotes,
        Some('/' | '#') => JsonDefect::Comment,
        Some('T' | 'F' | 'N') => JsonDefect::PythonLiteral,
        Some('"') if !before.trim_end().ends_with([',', ':', '{', '[']) => JsonDefect::MissingComma,
        _ => JsonDefect::Other,
    }
}

/// The number of the first line that is `value`, or has it as a field.
fn find_value_line(text: &str, value: &str) -> Option<usize> {
    let has_value = |line: &str| {
        line.trim() == value || line.split([',', ';', '\t', ' ']).any(|field| field.trim_matches('"') == value)
    };
    Some(text.lines().position(has_value)? + 1)
}
