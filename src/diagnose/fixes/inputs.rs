//! The fix for a name or a value that the program's source file or its data files explain.

use super::facts::{InputFacts, InputFile, InputFormat, InputQuery, JsonDefect};
use super::spelling::is_misspelling;
use super::{Fix, format_list, quote_masked, quote_path, write_replacement_hint};
use crate::diagnose::log::ErrorSubject;
use crate::model::Cause;
use crate::util::text::compile_regex;
use regex::Regex;
use std::sync::LazyLock;

static MISSING_KEY: LazyLock<Regex> = LazyLock::new(|| {
    compile_regex(
        r#"^KeyError: (?:'Column not found: ([^']+)'|'([^']+)'$|"(?:None of \[Index\()?\['([^']+)')|'DataFrame' object has no attribute '(\w+)'|expected but not found: \['([^']+)'|Column `([^`]+)` (?:doesn't exist|is not found)"#,
    )
});
static MISSING_IDENTIFIER: LazyLock<Regex> = LazyLock::new(|| {
    compile_regex(
        r#"^NameError: name '(\w+)'|object ['‘]([\w.]+)['’] not found|could not find function "([\w.]+)"|Global symbol "[$@%](\w+)"|UndefVarError: `?(\w+)"#,
    )
});
static UNKNOWN_OPTION: LazyLock<Regex> =
    LazyLock::new(|| compile_regex(r"(?i)(?:unrecognized arguments|no such option): (--[\w-]+)"));
static INVALID_VALUE: LazyLock<Regex> = LazyLock::new(|| {
    compile_regex(
        r#"(?:string to float|with base 10): '([^']+?)(?:\\n)?'|could not convert string '([^']+)'|expected '[^']+', got '([^']+)'|Unable to parse string "([^"]+)""#,
    )
});

/// A string that is a file's name or path.
pub static PATH_LITERAL: LazyLock<Regex> = LazyLock::new(|| compile_regex(r#"["']([^"'\s{}$]+\.[A-Za-z]{2,7})["']"#));

/// What to look for in the files, if they may explain the error.
pub fn identify_input_query(subject: &ErrorSubject) -> Option<InputQuery> {
    let find_value = |regex: &Regex| super::problem::find_capture(regex, &subject.message);
    if subject.values.contains_key("variable") {
        return None;
    }
    (find_value(&MISSING_KEY).map(InputQuery::Key))
        .or_else(|| find_value(&MISSING_IDENTIFIER).map(InputQuery::Identifier))
        .or_else(|| find_value(&UNKNOWN_OPTION).map(InputQuery::Option))
        .or_else(|| find_value(&INVALID_VALUE).map(InputQuery::Value))
        .or((subject.cause == Cause::BadData).then_some(InputQuery::Format))
}

pub fn judge_inputs(subject: &ErrorSubject, query: &InputQuery, facts: &InputFacts) -> Option<Fix> {
    let mut inputs = facts.inputs.iter();
    match query {
        InputQuery::Key(name) => judge_key(name, facts).or_else(|| describe_keys(name, facts)),
        // R looks up columns as it does variables.
        InputQuery::Identifier(name) if subject.entry.starts_with("r-") => {
            judge_key(name, facts).or_else(|| judge_source_name(name, facts))
        }
        InputQuery::Identifier(name) | InputQuery::Option(name) => judge_source_name(name, facts),
        InputQuery::Value(value) => {
            judge_value(value, facts).or_else(|| inputs.find_map(|input| judge_format(subject, input)))
        }
        InputQuery::Format => inputs.find_map(|input| judge_format(subject, input)),
    }
}

/// The only path that a line of source code has as a string.
pub fn find_path_literal(source_line: &str) -> Option<&str> {
    let mut paths = PATH_LITERAL.captures_iter(source_line).filter_map(|captures| captures.get(1));
    let path = paths.next()?;
    paths.next().is_none().then_some(path.as_str())
}

fn judge_source_name(name: &str, facts: &InputFacts) -> Option<Fix> {
    let similar = facts.similar_name.as_ref()?;
    let finding =
        format!("{} has the similar name {}.", quote_path(facts.source_path.as_ref()?), quote_masked(similar));
    Some(Fix::from_finding(finding).with_hint(write_replacement_hint(similar, name)))
}

fn list_names(input: &InputFile) -> Option<(&'static str, &[String])> {
    match &input.format {
        InputFormat::Table { columns, .. } => Some(("column", columns)),
        InputFormat::Mapping { keys } => Some(("key", keys)),
        _ => None,
    }
}

fn find_input_with_name<'a>(name: &str, facts: &'a InputFacts) -> Option<&'a InputFile> {
    facts.inputs.iter().find(|input| list_names(input).is_some_and(|(_, names)| names.iter().any(|it| it == name)))
}

fn judge_key(name: &str, facts: &InputFacts) -> Option<Fix> {
    if let Some(input) = find_input_with_name(name, facts) {
        return judge_separator(input, facts);
    }
    facts.inputs.iter().find_map(|input| {
        let (noun, names) = list_names(input)?;
        let similar = names.iter().find(|existing| is_misspelling(name, existing))?;
        let path = quote_path(&input.path);
        Some(if similar.trim() == name {
            Fix::from_finding(format!("In {path}, the {noun} {} has a space beside its name.", quote_masked(name)))
                .with_hint("Remove the spaces from the file's header, or strip the names after reading it.")
        } else {
            Fix::from_finding(format!("{path} has the {noun} {}.", quote_masked(similar)))
                .with_hint(write_replacement_hint(similar, name))
        })
    })
}

/// The file has the column, and a reader that splits at commas does not see it.
fn judge_separator(input: &InputFile, facts: &InputFacts) -> Option<Fix> {
    let InputFormat::Table { separator, columns } = &input.format else { return None };
    let (noun, literal) = match separator {
        _ if facts.has_separator_option || facts.source_path.is_none() || columns.len() < 2 => return None,
        '\t' => ("tabs", r"\t"),
        ';' => ("semicolons", ";"),
        _ => return None,
    };
    let finding = format!("The columns of {} are separated by {noun}, not commas.", quote_path(&input.path));
    Some(Fix::from_finding(finding).with_hint(format!("Pass `sep=\"{literal}\"` where the file is read.")))
}

fn describe_keys(name: &str, facts: &InputFacts) -> Option<Fix> {
    let inputs: Vec<_> = facts.inputs.iter().filter_map(|input| Some((input, list_names(input)?))).collect();
    let ([(input, (noun, names))], None) = (&inputs[..], find_input_with_name(name, facts)) else { return None };
    // Without a header, the first line is data.
    if names.len() < 2 || names.iter().any(|name| name.trim().parse::<f64>().is_ok()) {
        return None;
    }
    let finding =
        format!("{} has no {noun} {}. It has {}.", quote_path(&input.path), quote_masked(name), format_list(names));
    Some(Fix::from_finding(finding))
}

fn judge_value(value: &str, facts: &InputFacts) -> Option<Fix> {
    let (input, line) = facts.inputs.iter().find_map(|input| Some((input, input.value_line?)))?;
    let fix = Fix::from_finding(format!("Line {line} of {} has {}.", quote_path(&input.path), quote_masked(value)));
    let is_missing_value = ["na", "n/a", "nan", "null", "none", "-", ".", "?"].contains(&value.to_lowercase().as_str());
    Some(match &input.format {
        InputFormat::Table { separator, columns } if columns.len() > 1 && value.contains(*separator) => {
            let literal = separator.escape_default();
            fix.with_hint(format!("The line was not split into fields. Read the file with the delimiter `\"{literal}\"`, and skip its header if it has one."))
        }
        _ if is_missing_value => fix.with_hint(
            "That marks a missing value. Skip such rows, or declare the marker to the reader (`na_values=` in pandas).",
        ),
        _ if value.parse::<f64>().is_ok() => fix,
        _ if line == 1 => fix.with_hint(
            "That line is probably a header. Skip it: `skiprows=1` in NumPy, `next(file)` in a loop, `skip = 1` in R.",
        ),
        _ => fix.with_hint("Correct or remove that line, or leave its column out if it holds text."),
    })
}

fn judge_format(subject: &ErrorSubject, input: &InputFile) -> Option<Fix> {
    let path = quote_path(&input.path);
    // An error that names another file does not concern this one.
    let file_name = input.path.file_name()?.to_str()?;
    if subject.values.get("path").is_some_and(|named| !named.ends_with(file_name)) {
        return None;
    }
    let (finding, hint) = match input.format {
        InputFormat::Empty if subject.values.contains_key("path") || is_end_of_input(&subject.message) => (
            format!("{path} is empty."),
            "If that is its input, create it again: the step that wrote it failed.".into(),
        ),
        InputFormat::Gzip if !file_name.ends_with("gz") && !file_name.to_lowercase().ends_with(".rds") => {
            let is_compressed_format = [".bam", ".bcf", ".rda", ".RData"].iter().any(|end| file_name.ends_with(end));
            if is_compressed_format {
                return None;
            }
            (
                format!("{path} is compressed with gzip, although its name does not show that."),
                "Add `.gz` to its name, and decompress it with `gunzip`.".into(),
            )
        }
        InputFormat::NotGzip if subject.message.to_lowercase().contains("gzip") => (
            format!("{path} is not compressed with gzip, despite its name."),
            "Read it without decompression (`tar xf`, not `tar xzf`), or remove the `.gz` from its name.".into(),
        ),
        InputFormat::LfsPointer => {
            (format!("{path} is a Git LFS pointer, not the data."), "Run `git lfs pull` in its repository.".into())
        }
        InputFormat::Html => (
            format!("{path} is an HTML page, not the data."),
            "Its download returned an error or login page. Download it again from the file's direct URL.".into(),
        ),
        InputFormat::InvalidJson { line, defect } if subject.message.contains("JSON") => {
            (format!("{path} is not valid JSON at line {line}."), write_json_hint(defect, line)?)
        }
        _ => return None,
    };
    Some(Fix::from_finding(finding).with_hint(hint))
}

fn is_end_of_input(message: &str) -> bool {
    let message = message.to_lowercase();
    ["empty", "no lines", "end of file", "eoferror", "(char 0)"].iter().any(|phrase| message.contains(phrase))
}

fn write_json_hint(defect: JsonDefect, line: usize) -> Option<String> {
    Some(match defect {
        JsonDefect::TrailingComma => format!("Remove the comma before the closing bracket on line {line}."),
        JsonDefect::MissingComma => format!("Add the missing comma before the string on line {line}."),
        JsonDefect::SingleQuotes => format!("Use double quotes on line {line}: JSON has no single ones."),
        JsonDefect::Comment => format!("Remove the comment on line {line}: JSON has none."),
        JsonDefect::PythonLiteral => format!("Write `true`, `false` or `null` on line {line}, or quote the text."),
        JsonDefect::Truncated => "The file ends early. Close its brackets, or create it again.".into(),
        JsonDefect::Other => return None,
    })
}
