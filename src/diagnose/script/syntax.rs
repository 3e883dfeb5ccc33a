//! Finds text that was run by the wrong interpreter, and shell syntax that does not do what it seems to.

use super::expansion::Environment;
use super::{Fix, ScriptFailure, quote_masked};
use crate::model::Cause;
use crate::parse::script::{ShellCommand, WordPart};
use crate::util::text::{compile_regex, get_file_name};
use regex::Regex;
use std::sync::LazyLock;

static PYTHON_STATEMENT: LazyLock<Regex> = LazyLock::new(|| {
    compile_regex(
        r"^(import [A-Za-z_][0-9A-Za-z_., ]*$|from [0-9A-Za-z_.]+ import |def [0-9A-Za-z_]+\(.*:$|print\(.*\)$)",
    )
});
/// Only a shell prefixes its errors with a file and a line in this way.
static SHELL_ERROR_IN_PROGRAM: LazyLock<Regex> =
    LazyLock::new(|| compile_regex(r"^(?<file>[^ :]+\.(?<extension>py|R)): (line )?[0-9]+: "));

pub fn judge_interpreter(failure: ScriptFailure) -> Fix {
    judge_python_script(failure)
        .or_else(|| judge_called_program(failure))
        .or_else(|| judge_posix_shell(failure))
        .unwrap_or_default()
}

fn judge_python_script(failure: ScriptFailure) -> Option<Fix> {
    let script = &failure.source.script;
    let reported_line = failure.get_reported_line()?;
    let is_python = |line: usize| script.get_line(line).is_some_and(|text| PYTHON_STATEMENT.is_match(text));
    let lines: Vec<_> = script.commands.iter().map(|command| command.first_line).collect();
    let line = lines.iter().copied().find(|&line| is_python(line))?;
    let is_all_python = lines.first() == Some(&line) && !script.is_wrap();
    if !is_all_python && !is_python(reported_line) {
        return None;
    }
    let finding = format!(
        "{} is Python, {}, but {} makes a shell run it.",
        failure.source.format_position(line),
        failure.source.quote_line(line),
        failure.source.quote_line(1)
    );
    Some(Fix::from_finding(finding).with_hint(if is_all_python {
        "Change the first line to `#!/usr/bin/env python3`, or move the code to a `.py` file that the script runs with `python3`."
    } else {
        "Move the Python code to a `.py` file, and run that with `python3`."
    }))
}

fn judge_called_program(failure: ScriptFailure) -> Option<Fix> {
    let captures = SHELL_ERROR_IN_PROGRAM.captures(failure.get_error_text())?;
    let file = &captures["file"];
    let interpreter = if &captures["extension"] == "py" { "python3" } else { "Rscript" };
    let commands = &failure.source.script.commands;
    let command = commands.iter().find(|command| command.words.iter().any(|word| word.source == file))?;
    let line = command.first_line;
    let finding = format!(
        "{} is {}, and a shell interpreted {}.",
        failure.source.format_position(line),
        failure.source.quote_line(line),
        quote_masked(file)
    );
    Some(Fix::from_finding(finding).with_hint(format!("Run it as {}.", quote_masked(&format!("{interpreter} {file}")))))
}

/// `/bin/sh` was given code that needs bash.
fn judge_posix_shell(failure: ScriptFailure) -> Option<Fix> {
    const MESSAGES: [&str; 5] = [
        ": source: not found",
        ": [[: not found",
        ": Bad substitution",
        "Syntax error: \"(\" unexpected",
        "Illegal option -o pipefail",
    ];
    let source = failure.source;
    let error = failure.get_error_text();
    if !MESSAGES.iter().any(|message| error.contains(message)) {
        return None;
    }
    if failure.get_reported_line().is_none() {
        let command = failure.find_failing_command()?;
        command.words.iter().find(|word| get_file_name(&word.source) == "sh")?;
        let line = command.first_line;
        let finding = format!(
            "{} is {}. `sh` ignores the file's `#!` line, and on that node is not bash.",
            source.format_position(line),
            source.quote_line(line)
        );
        return Some(Fix::from_finding(finding).with_hint("Write `bash` in place of `sh` there."));
    }
    if !source.is_wrap() {
        source.script.get_line(1)?.split([' ', '/']).find(|word| *word == "sh")?;
        let finding = format!("The script starts with {}, which on that node is not bash.", source.quote_line(1));
        return Some(Fix::from_finding(finding).with_hint("Change its first line to `#!/bin/bash`."));
    }
    let hint = if error.ends_with(MESSAGES[0]) {
        "Write `.` instead of `source`, or submit a script that starts with `#!/bin/bash`."
    } else {
        "Submit a script that starts with `#!/bin/bash`, or wrap the command in `bash -c`."
    };
    let finding = "`sbatch --wrap` runs its command with `/bin/sh`, which on that node is not bash.";
    Some(Fix::from_finding(finding).with_hint(hint))
}

/// The shell splits an unquoted variable at its spaces.
pub fn judge_word_splitting(failure: ScriptFailure) -> Fix {
    let Some(command) = failure.find_likely_command() else { return Fix::default() };
    let environment = Environment::new(failure);
    let error = failure.get_error_text();
    let split_word = command.iter_words().find(|word| {
        let has_variable = word.parts.iter().any(|part| matches!(part, WordPart::Variable(_)));
        let value = environment.expand_text(&word.parts, word.line).unwrap_or_default();
        // Options and lists of paths are split on purpose.
        let is_one_path = value.contains('/') && value.contains(' ') && !value.contains(" -") && !value.contains(" /");
        let is_reported = error.ends_with("too many arguments")
            || error.ends_with("ambiguous redirect")
            || !error.contains(&value) && value.split(' ').any(|part| part.contains('/') && error.contains(part));
        has_variable && !word.source.contains('"') && is_one_path && !value.starts_with('-') && is_reported
    });
    let Some(word) = split_word else { return Fix::default() };
    Fix::from_finding(format!("{} holds a space, at which the shell splits it.", quote_masked(&word.source))).with_hint(
        format!(
            "If it is one path, quote it on line {}: {}.",
            word.line,
            quote_masked(&format!("\"{}\"", word.source))
        ),
    )
}

/// `mkdir` complains of an existing directory in many logs, but ends a script only under `set -e`.
pub fn judge_existing_directory(failure: ScriptFailure) -> Fix {
    let last_line = failure.last_output.map(|output| output.after.last().unwrap_or(&output.text));
    let is_last_error = last_line.is_some_and(|line| line.starts_with("mkdir: ") && line.ends_with("File exists"));
    let enables_errexit = |command: &ShellCommand| {
        let is_option = |option: &str| option.starts_with('-') && option.contains('e') || option == "errexit";
        command.get_program() == Some("set") && command.words.iter().any(|word| is_option(&word.source))
    };
    let mut commands = failure.source.script.commands.iter().skip_while(|command| !enables_errexit(command));
    let command = commands.find(|command| {
        command.get_program() == Some("mkdir") && !command.words.iter().any(|word| word.source.starts_with("-p"))
    });
    let (true, Some(command)) = (is_last_error, command) else { return Fix::default() };
    let finding = format!(
        "{}, {}, fails if the directory exists, and `set -e` then ends the script.",
        failure.source.format_position(command.first_line),
        failure.source.quote_line(command.first_line)
    );
    Fix::from_finding(finding).with_hint("Write `mkdir -p` there.")
}

pub fn judge_continuations(failure: ScriptFailure) -> Fix {
    let source = failure.source;
    let lines = &source.script.broken_continuations;
    let error = failure.get_error_text();
    // The program gets a space as an argument and lacks the later ones, and then the next line runs as a command.
    let explains_error = |&&line: &&usize| match failure.get_reported_line() {
        Some(reported_line) => reported_line == line + 1,
        None => {
            let next_word = source.script.get_line(line + 1).and_then(|text| text.split([' ', '=']).next());
            failure.get_cause() == Cause::BadArguments
                && next_word.is_some_and(|word| word.len() > 1 && error.contains(word))
                || error.contains("' '")
                || error.trim_end().ends_with("unrecognized arguments:")
        }
    };
    let explanation = lines.iter().find(explains_error);
    let Some(&line) = explanation.or(lines.first()) else { return Fix::default() };
    let fix = Fix::from_finding(format!(
        "{}, {}, has a space after its backslash, so the command ends there and the next line runs by itself.",
        source.format_position(line),
        source.quote_line(line)
    ));
    if explanation.is_none() {
        return fix;
    }
    let numbers: Vec<_> = lines.iter().take(10).map(ToString::to_string).collect();
    let noun = if numbers.len() == 1 { "line" } else { "lines" };
    fix.with_hint(format!("Delete everything after the backslash on {noun} {}.", numbers.join(", ")))
}
