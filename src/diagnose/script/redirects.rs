//! Finds the files to which a script redirects its output, which Slurm's log then lacks.

use super::expansion::Environment;
use super::{Fix, ScriptFailure, quote_masked};
use crate::model::Cause;
use crate::util::text::get_file_name;

const MAX_REDIRECTED_LOGS: usize = 4;

#[derive(Debug, PartialEq)]
pub struct RedirectedLog {
    pub path: String,
    pub is_append: bool,
    pub has_stderr: bool,
    /// Its path depends on the index of an array task.
    pub is_task_specific: bool,
    line: usize,
}

/// The last logs in the script, last first. Empty if Slurm's own log already shows the root cause.
pub fn list_redirected_logs(failure: ScriptFailure) -> Vec<RedirectedLog> {
    let is_inconclusive = failure.diagnosis.is_none_or(|diagnosis| match diagnosis.cause {
        Cause::Unknown | Cause::Crash | Cause::CommunicationError => true,
        Cause::ProgramError => diagnosis.location.is_none(),
        _ => false,
    });
    if !is_inconclusive {
        return Vec::new();
    }
    let environment = Environment::new(failure);
    let mut logs: Vec<RedirectedLog> = Vec::new();
    for command in failure.source.script.commands.iter().rev() {
        // Their output is data, in which the word "error" means nothing.
        let is_text_tool = ["echo", "printf", "cat", "grep", "awk", "sed", "head", "tail", "sort"]
            .contains(&command.get_program().unwrap_or_default());
        for output in &command.outputs {
            let Some(path) = environment.resolve_path(&output.target.parts, command.first_line) else { continue };
            let name = get_file_name(&path).to_lowercase();
            let has_log_name =
                name.split(['.', '_', '-']).any(|word| ["log", "out", "err", "output", "stdout"].contains(&word));
            if (output.has_stderr || has_log_name && !is_text_tool)
                && !path.starts_with("/dev/")
                && logs.len() < MAX_REDIRECTED_LOGS
                && logs.iter().all(|log| log.path != path)
            {
                let line = command.first_line;
                let is_task_specific = output.target.source.contains("SLURM_ARRAY_TASK_ID");
                logs.push(RedirectedLog {
                    path,
                    is_append: output.is_append,
                    has_stderr: output.has_stderr,
                    is_task_specific,
                    line,
                });
            }
        }
    }
    logs
}

pub fn describe_redirect(failure: ScriptFailure, log: &RedirectedLog) -> Fix {
    Fix::from_finding(format!(
        "{} redirects {} to {}.",
        failure.source.format_position(log.line),
        if log.has_stderr { "error messages" } else { "output" },
        quote_masked(&log.path)
    ))
}
