//! Finds Windows line endings in the files that a script runs, sources or reads values from.

use super::expansion::Environment;
use super::{Fix, ScriptFailure, quote_masked};
use crate::model::Cause;
use crate::parse::script::{ShellCommand, WordPart};
use crate::util::text::get_file_name;

const MAX_CALLED_FILES: usize = 8;

#[derive(Debug, PartialEq)]
pub struct CalledFile {
    pub path: String,
    line: usize,
    usage: FileUsage,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum FileUsage {
    /// Only its `#!` line matters.
    Executed,
    Interpreted,
    /// Its lines become the values of variables, as those of a list of samples do.
    List,
}

pub fn list_called_files(failure: ScriptFailure) -> Vec<CalledFile> {
    let environment = Environment::new(failure);
    let mut files: Vec<CalledFile> = Vec::new();
    for command in &failure.source.script.commands {
        let lists = list_value_files(command).into_iter().map(|parts| (parts, FileUsage::List));
        for (parts, usage) in find_called_file(command).into_iter().chain(lists) {
            if files.len() < MAX_CALLED_FILES
                && let Some(path) = environment.resolve_path(&parts, command.first_line)
                && files.iter().all(|file| file.path != path)
            {
                files.push(CalledFile { path, line: command.first_line, usage });
            }
        }
    }
    files
}

fn find_called_file(command: &ShellCommand) -> Option<(Vec<WordPart>, FileUsage)> {
    let mut words = command.get_invocation().iter().filter(|word| {
        !word.source.starts_with('-')
            && word.source.parse::<u32>().is_err()
            && !["srun", "mpirun", "mpiexec", "exec"].contains(&word.source.as_str())
    });
    let program = words.next()?;
    if ["source", ".", "bash", "sh"].contains(&get_file_name(&program.source)) {
        return Some((words.next()?.parts.clone(), FileUsage::Interpreted));
    }
    program.source.contains('/').then(|| (program.parts.clone(), FileUsage::Executed))
}

/// The input of a loop, and the files that command substitutions name.
fn list_value_files(command: &ShellCommand) -> Vec<Vec<WordPart>> {
    if matches!(command.get_program(), Some("done" | "read" | "mapfile" | "readarray")) {
        return command.inputs.iter().map(|word| word.parts.clone()).collect();
    }
    let substitutions = command.words.iter().filter_map(|word| Some(word.source.split_once("$(")?.1));
    let tokens = substitutions.flat_map(|text| text.split([' ', ')', '"', '<']));
    let paths = tokens.filter(|token| [".txt", ".csv", ".tsv", ".list"].iter().any(|end| token.ends_with(end)));
    paths.filter(|path| !path.contains('$')).map(|path| vec![WordPart::Literal(path.into())]).collect()
}

/// Whether the error shows the last field of a line of `head`, and a carriage return after it.
fn has_value_with_carriage_return(failure: ScriptFailure, head: &str) -> bool {
    let Some(evidence) = failure.diagnosis.and_then(|diagnosis| diagnosis.evidence.as_ref()) else { return false };
    let lines = head.split_inclusive('\n').filter_map(|line| line.strip_suffix("\r\n"));
    lines.filter_map(|line| line.rsplit([',', '\t', ' ']).next()).filter(|value| !value.is_empty()).any(|value| {
        // A raw carriage return splits the log's line.
        let is_split = failure.get_cause() == Cause::FileNotFound
            && evidence.before.last().is_some_and(|line| line.contains(": ") && line.ends_with(value));
        is_split || evidence.text.contains(value) && evidence.text.contains(r"\r")
    })
}

/// `head` is the start of `file`.
pub fn judge_line_endings(failure: ScriptFailure, file: &CalledFile, head: &str) -> Option<Fix> {
    let has_broken_shebang = head.starts_with("#!") && head.split('\n').next()?.ends_with('\r');
    let is_affected = match file.usage {
        FileUsage::Executed => has_broken_shebang,
        FileUsage::Interpreted => head.contains("\r\n"),
        FileUsage::List => has_value_with_carriage_return(failure, head),
    };
    if !is_affected {
        return None;
    }
    let path = quote_masked(&file.path);
    let position = failure.source.format_position(file.line);
    let verb = if file.usage == FileUsage::List { "reads" } else { "runs" };
    let fix = Fix::from_finding(format!("{position} {verb} {path}, which has Windows line endings (CRLF)."));
    let error = failure.get_error_text();
    // A raw carriage return splits the error's line, or is shown as a space.
    let assigned_values = head.split("\r\n").filter_map(|line| Some(line.split_once('=')?.1.trim_matches(['"', '\''])));
    let has_assigned_value = || assigned_values.clone().any(|value| value.len() > 3 && error.contains(value));
    let explains_error = file.usage == FileUsage::List
        || failure.get_cause() == Cause::BadInterpreter
        || [r"\r", "^M", get_file_name(&file.path)].iter().any(|sign| error.contains(sign))
        || failure.get_cause() == Cause::FileNotFound && has_assigned_value();
    if !explains_error {
        return Some(fix);
    }
    let hint = format!("Convert {path} to LF line endings, for example with `dos2unix` or this command.");
    Some(fix.with_hint(hint).with_command(&["sed", "-i", r"s/\r$//", &file.path]))
}
