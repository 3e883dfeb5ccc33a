//! Finds the empty variable behind a path in an error.

use super::expansion::Environment;
use super::{Fix, ScriptFailure, quote_masked};
use crate::model::Cause;
use crate::parse::script::{Word, WordPart};

/// The quotes and punctuation around a path in an error message.
const PUNCTUATION: &str = "'\"`‘’“”:,;)]<>";

struct EmptyVariable {
    name: String,
    line: usize,
    /// The word that contains it, and the text that the error shows for that word.
    expansion: Option<(String, String)>,
}

pub fn judge_variables(failure: ScriptFailure) -> Fix {
    let environment = Environment::new(failure);
    let variable = find_unbound_variable(failure)
        .or_else(|| find_in_path(failure, &environment))
        .or_else(|| find_empty_argument(failure, &environment));
    let Some(variable) = variable else { return Fix::default() };
    let mut fix = Fix::default();
    if let Some((word, text)) = &variable.expansion {
        fix = fix.with_finding(format!(
            "{} is {}. {} was empty, so {} became {}.",
            failure.source.format_position(variable.line),
            failure.source.quote_line(variable.line),
            quote_variable(&variable.name),
            quote_masked(word),
            if text.is_empty() { "an empty string".into() } else { quote_masked(text) },
        ));
    }
    match write_specific_hint(failure, &environment, &variable.name, variable.line) {
        None if variable.expansion.is_none() => fix,
        hint => fix.with_hint(hint.unwrap_or_else(|| write_general_hint(&variable.name))),
    }
}

/// For the variable `name`, which was empty on `line`.
pub fn write_hint(failure: ScriptFailure, environment: &Environment, name: &str, line: usize) -> String {
    write_specific_hint(failure, environment, name, line).unwrap_or_else(|| write_general_hint(name))
}

fn write_general_hint(name: &str) -> String {
    format!(
        "Set {} in the script before it is used, or export it before `sbatch`. `set -u` stops a script at an unset variable.",
        quote_masked(name)
    )
}

fn quote_variable(name: &str) -> String {
    quote_masked(&format!("${name}"))
}

fn write_specific_hint(
    failure: ScriptFailure,
    environment: &Environment,
    name: &str,
    used_line: usize,
) -> Option<String> {
    let quoted = quote_variable(name);
    if let Some(assignments) = environment.assignments.get(name) {
        return Some(match assignments.iter().rfind(|assignment| assignment.line <= used_line) {
            Some(earlier) if failure.source.script.get_line(earlier.line)?.contains("SLURM_ARRAY_TASK_ID") => {
                match &failure.job.array_task_id {
                    Some(task) => format!(
                        "Line {} selects no item for task {task}. Make `--array` match the list: lines are numbered from 1, and a shell array's items from 0.",
                        earlier.line
                    ),
                    None => "Submit the script with `--array`. Slurm sets `$SLURM_ARRAY_TASK_ID` only in a job array."
                        .into(),
                }
            }
            Some(earlier) => {
                format!("Line {} gave {quoted} no value, or did not run. Correct that line.", earlier.line)
            }
            None => format!("{quoted} is set only on line {}. Set it before it is used.", assignments.first()?.line),
        });
    }
    if name.parse::<u32>().is_ok() {
        return Some(format!(
            "{quoted} is an argument. Pass it to the function, or after the script's name to `sbatch`."
        ));
    }
    if name.starts_with("SLURM_ARRAY_") && failure.job.array_job_id.is_none() {
        return Some(format!("Submit the script with `--array`. Slurm sets {quoted} only in a job array."));
    }
    if name == "SLURM_CPUS_PER_TASK" {
        return Some(format!(
            "Add `#SBATCH --cpus-per-task=N` to the script. Slurm sets {quoted} only with that option."
        ));
    }
    // `READS1` and `READS2` are two variables.
    let normalize = |name: &str| name.to_uppercase().replace('_', "");
    let list_digits = |name: &str| name.matches(char::is_numeric).collect::<String>();
    let is_near = |other: &str| {
        let max_distance = usize::from(name.len() >= 5 && list_digits(name) == list_digits(other));
        name.len().max(other.len()) <= 64
            && strsim::damerau_levenshtein(&normalize(name), &normalize(other)) <= max_distance
    };
    let assigned = environment.assignments.iter().filter_map(|(name, all)| Some((all.first()?.line, *name)));
    let (line, near_name) = assigned.filter(|(line, other)| *line <= used_line && is_near(other)).min()?;
    Some(format!(
        "The script never sets {quoted}, but line {line} sets {}. Use one name in both places.",
        quote_masked(near_name)
    ))
}

/// `set -u` names the variable, and so does a program that requires one of Slurm's.
fn find_unbound_variable(failure: ScriptFailure) -> Option<EmptyVariable> {
    let name = failure.subject?.values.get("variable")?.trim_start_matches('$');
    let last_line = failure.source.script.commands.last()?.last_line;
    let line = failure.get_reported_line().or(name.starts_with("SLURM_").then_some(last_line))?;
    Some(EmptyVariable { name: name.into(), line, expansion: None })
}

/// Finds a word that equals a path in the error if one of its variables is empty.
fn find_in_path(failure: ScriptFailure, environment: &Environment) -> Option<EmptyVariable> {
    let is_path = |token: &&str| token.len() >= 3 && token.contains(['/', '.']);
    let tokens = failure.get_error_text().split([' ', '=', '(', '[']);
    let paths: Vec<_> = tokens.map(|token| token.trim_matches(|c| PUNCTUATION.contains(c))).filter(is_path).collect();
    let reported_line = failure.get_reported_line();
    let mut found: Vec<EmptyVariable> = Vec::new();
    let mut literal_paths = Vec::new();
    for command in &failure.source.script.commands {
        let is_elsewhere = reported_line.is_some_and(|line| !(command.first_line..=command.last_line).contains(&line));
        if is_elsewhere || command.get_program().is_none_or(|program| program == "echo") && command.outputs.is_empty() {
            continue;
        }
        for word in command.iter_words() {
            let parts = strip_option_name(environment.expand_parts(&word.parts, command.first_line));
            for path in &paths {
                if has_literal_text(&parts) && matches_path(&parts, path, &|_| false) {
                    literal_paths.push(*path);
                } else if let Some(name) = find_empty_name(&parts, path) {
                    let expansion = Some((word.source.clone(), (*path).into()));
                    found.push(EmptyVariable { name: name.into(), line: word.line, expansion });
                }
            }
        }
    }
    // Another word explains the path without an empty variable.
    literal_paths.sort_unstable();
    found.retain(|it| {
        it.expansion.as_ref().is_some_and(|(_, path)| literal_paths.binary_search(&path.as_str()).is_err())
    });
    if found.iter().any(|variable| variable.name != found[0].name) {
        return None;
    }
    found.into_iter().next()
}

/// `--input=PATH` becomes `PATH`.
fn strip_option_name(mut parts: Vec<WordPart>) -> Vec<WordPart> {
    if let Some(WordPart::Literal(text)) = parts.first_mut()
        && let Some((_, value)) = text.split_once('=')
    {
        *text = value.into();
    }
    parts.retain(|part| !matches!(part, WordPart::Literal(text) if text.is_empty()));
    parts
}

/// A word of variables and punctuation alone would match any path.
fn has_literal_text(parts: &[WordPart]) -> bool {
    parts.iter().any(|part| matches!(part, WordPart::Literal(text) if text.contains(char::is_alphanumeric)))
}

fn find_empty_name<'a>(parts: &'a [WordPart], path: &str) -> Option<&'a str> {
    let get_literal =
        |index: usize| if let Some(WordPart::Literal(text)) = parts.get(index) { text.as_str() } else { "" };
    if !has_literal_text(parts) {
        return None;
    }
    let mut names = parts.iter().enumerate().filter_map(|(index, part)| {
        let WordPart::Variable(name) = part else { return None };
        // `${PREFIX}a.txt` and `a.txt$SUFFIX` leave an ordinary path, which is no evidence.
        let leaves_trace = match index.checked_sub(1) {
            None => get_literal(1).starts_with(['/', '_', '.']),
            Some(previous) => get_literal(previous).ends_with(['/', '_', '-', '.']),
        };
        leaves_trace.then_some(name.as_str())
    });
    if matches_path(parts, path, &|_| true) {
        return names.next();
    }
    names.find(|name| matches_path(parts, path, &|other| other == *name))
}

/// Whether `parts` can expand to `path`, if each variable that is not empty holds a part of one file name.
fn matches_path(parts: &[WordPart], path: &str, is_empty: &dyn Fn(&str) -> bool) -> bool {
    // The offsets in `path` at which the parts so far can end.
    let mut offsets = vec![0];
    for part in parts {
        let mut next = Vec::new();
        for offset in offsets {
            let rest = &path[offset..];
            match part {
                WordPart::Literal(text) if rest.starts_with(text.as_str()) => next.push(offset + text.len()),
                WordPart::Literal(_) => {}
                WordPart::Variable(name) if is_empty(name) => next.push(offset),
                WordPart::Variable(_) | WordPart::Computed => {
                    let name = rest.char_indices().take_while(|(_, c)| *c != '/');
                    next.extend(name.map(|(index, c)| offset + index + c.len_utf8()));
                }
            }
        }
        next.sort_unstable();
        next.dedup();
        offsets = next;
    }
    offsets.contains(&path.len())
}

/// The error names an empty path, and the failing command has one word that can be empty.
fn find_empty_argument(failure: ScriptFailure, environment: &Environment) -> Option<EmptyVariable> {
    let error = failure.get_error_text();
    if failure.get_cause() != Cause::FileNotFound || !["'': ", "‘’: ", ": : "].iter().any(|empty| error.contains(empty))
    {
        return None;
    }
    let command = failure.find_failing_command()?;
    let expand = |word: &Word| environment.expand_parts(&word.parts, command.first_line);
    let has_text = |part: &WordPart| matches!(part, WordPart::Literal(text) if !text.is_empty());
    let mut words = command.iter_words().filter(|word| !expand(word).iter().any(has_text));
    let word = words.next()?;
    let parts = strip_option_name(expand(word));
    let ([WordPart::Variable(name)], None) = (&parts[..], words.next()) else { return None };
    Some(EmptyVariable { name: name.clone(), line: word.line, expansion: Some((word.source.clone(), String::new())) })
}
