//! Finds a variable that the script meant to set, and that did not reach the failing program.

use super::expansion::Environment;
use super::{Fix, ScriptFailure, quote_masked};
use crate::model::Cause;
use crate::parse::script::{ShellCommand, WordPart};
use crate::util::text::compile_regex;
use regex::Regex;
use std::sync::LazyLock;

/// Errors that a program gives when an argument is absent or empty.
static MISSING_ARGUMENT: LazyLock<Regex> = LazyLock::new(|| {
    compile_regex(
        r"(?i)missing (\w+ )?(operand|argument)|expected (one|at least one|\d+) argument|requires an argument|arguments? (is|are) required|too few arguments|^usage:|missing value where TRUE/FALSE|argument is of length zero|(value|float|base 10): ''$|file 'NA'|ArrayIndexOutOfBounds.* length [0-3]$",
    )
});

pub fn judge_assignments(failure: ScriptFailure) -> Fix {
    judge_spaced_assignment(failure)
        .or_else(|| judge_unexported_variable(failure))
        .or_else(|| judge_unset_argument(failure))
        .unwrap_or_default()
}

/// `NAME = value` runs `NAME`, and `NAME= value` runs `value`.
fn judge_spaced_assignment(failure: ScriptFailure) -> Option<Fix> {
    let evidence = failure.diagnosis?.evidence.as_ref()?;
    let commands = &failure.source.script.commands;
    let (command, name, replacement) = commands.iter().find_map(|command| {
        let (name, replacement) = repair_assignment(command)?;
        let position = format!("line {}: ", command.first_line);
        let is_reported = failure.get_reported_line() == Some(command.first_line)
            || evidence.before.iter().any(|line| line.contains(&position))
            || failure.diagnosis?.findings.iter().any(|finding| finding.text.contains(&quote_masked(name)));
        is_reported.then_some((command, name, replacement))
    })?;
    let variable = WordPart::Variable(name.into());
    let is_used = commands.iter().flat_map(ShellCommand::iter_words).any(|word| word.parts.contains(&variable));
    // `NAME= program` is also a way to clear a variable for one program.
    if !is_used && command.words[0].source.ends_with('=') {
        return None;
    }
    let finding = format!(
        "{} is {}. With a space beside `=`, it does not set {}.",
        failure.source.format_position(command.first_line),
        failure.source.quote_line(command.first_line),
        quote_masked(name)
    );
    Some(Fix::from_finding(finding).with_hint(format!("Remove the spaces: {}.", quote_masked(&replacement))))
}

/// Returns the variable's name, and the assignment without its spaces.
fn repair_assignment(command: &ShellCommand) -> Option<(&str, String)> {
    let words: Vec<_> = command.words.iter().take(5).map(|word| word.source.as_str()).collect();
    let (keyword, words) = match &words[..] {
        ["export", words @ ..] => ("export ", words),
        words => ("", words),
    };
    let (name, value) = match *words {
        [name, "=", value] => (name, value),
        [name, value] if value.starts_with('=') => (name, &value[1..]),
        [name, value] => (name.strip_suffix('=')?, value),
        _ => return None,
    };
    let is_name = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    is_name.then(|| (name, format!("{keyword}{name}={value}")))
}

/// A program does not inherit a variable that the shell has not exported.
fn judge_unexported_variable(failure: ScriptFailure) -> Option<Fix> {
    let name = failure.subject?.values.get("variable")?;
    if failure.get_reported_line().is_some() {
        return None;
    }
    let script = &failure.source.script;
    let is_named =
        |command: &ShellCommand| command.words.iter().any(|word| word.source.split('=').next() == Some(name));
    let mut commands = script.commands.iter().filter(|command| is_named(command));
    let assignment = commands.clone().find(|command| command.get_program().is_none())?;
    if commands.any(|command| command.get_program().is_some()) {
        return None;
    }
    let line = assignment.first_line;
    let finding = format!(
        "{}, {}, sets {} only in the shell: it is not exported.",
        failure.source.format_position(line),
        failure.source.quote_line(line),
        quote_masked(name)
    );
    Some(Fix::from_finding(finding).with_hint(format!("Put `export` before the assignment on line {line}.")))
}

/// The program lacks an argument, and its command has a word that is a variable without an assignment.
fn judge_unset_argument(failure: ScriptFailure) -> Option<Fix> {
    let subject = failure.subject?;
    let reads_argv = subject.values.get("source").is_some_and(|source| source.contains("argv["));
    let is_argv_too_short = reads_argv && subject.message.starts_with("IndexError");
    if !is_argv_too_short && !MISSING_ARGUMENT.is_match(&subject.message) {
        return None;
    }
    let command = failure.find_likely_command()?;
    let environment = Environment::new(failure);
    let mut names = command.words.iter().filter_map(|word| {
        let mut parts = environment.expand_parts(&word.parts, word.line);
        parts.retain(|part| !matches!(part, WordPart::Literal(text) if text.is_empty() || text.ends_with('=')));
        let [WordPart::Variable(name)] = &parts[..] else { return None };
        is_unset(failure, &environment, command, name).then(|| name.clone())
    });
    let name = names.next()?;
    let quoted = quote_masked(&format!("${name}"));
    let finding = format!(
        "{} is {}, and nothing before it in the script sets {quoted}.",
        failure.source.format_position(command.first_line),
        failure.source.quote_line(command.first_line),
    );
    let fix = Fix::from_finding(finding);
    // Any of several variables may be the empty one.
    if names.next().is_some() && name.parse::<u32>().is_err() || failure.get_cause() == Cause::Unknown {
        return Some(fix);
    }
    Some(fix.with_hint(super::variables::write_hint(failure, &environment, &name, command.first_line)))
}

fn is_unset(failure: ScriptFailure, environment: &Environment, command: &ShellCommand, name: &str) -> bool {
    let submit_line = failure.source.submit_line.as_ref();
    if let Ok(position) = name.parse::<usize>() {
        return !command.is_nested && submit_line.is_some_and(|line| line.arguments.len() < position);
    }
    let has_option = |option| failure.source.find_option(option).is_some();
    let exports = failure.source.find_option("export").and_then(|option| option.value.as_deref()).unwrap_or_default();
    match name {
        _ if environment.assignments.get(name).is_some_and(|all| all[0].line <= command.first_line) => false,
        "SLURM_CPUS_PER_TASK" => submit_line.is_some() && !has_option("cpus-per-task"),
        "SLURM_ARRAY_TASK_ID" => failure.job.array_job_id.is_none(),
        "TMPDIR" | "SCRATCH" => false,
        _ => !name.starts_with("SLURM_") && !exports.split([',', '=']).any(|exported| exported == name),
    }
}
