//! Expands a script's words as far as its own assignments and the job's record determine them.

use super::{ScriptFailure, join_path};
use crate::parse::script::{ShellCommand, WordPart};
use foldhash::HashMap;

/// The most parts of one expansion, and the most bytes of its text. They bound assignments that refer to each other.
const MAX_PARTS: usize = 64;
const MAX_LENGTH: usize = 4096;

pub struct Assignment {
    pub line: usize,
    /// Already expanded.
    pub value: Vec<WordPart>,
    /// This or an earlier assignment is in a block, so the variable's value depends on the control flow.
    is_conditional: bool,
}

pub struct Environment<'a> {
    failure: ScriptFailure<'a>,
    /// Each variable's assignments, in the script's order.
    pub assignments: HashMap<&'a str, Vec<Assignment>>,
    /// The line of each `cd`, and the directory after it if that is known.
    directories: Vec<(usize, Option<String>)>,
}

impl<'a> Environment<'a> {
    pub fn new(failure: ScriptFailure<'a>) -> Self {
        Self::from_commands(failure, &failure.source.script.commands)
    }

    pub fn from_commands(failure: ScriptFailure<'a>, commands: &'a [ShellCommand]) -> Self {
        let mut environment = Self { failure, assignments: HashMap::default(), directories: Vec::new() };
        for command in commands {
            environment.record_command(command);
        }
        environment
    }

    fn record_command(&mut self, command: &'a ShellCommand) {
        let line = command.first_line;
        let arguments = command.get_invocation().get(1..).unwrap_or_default();
        match command.get_program() {
            None | Some("export" | "local" | "declare" | "readonly") => {
                for (name, value) in command.words.iter().filter_map(|word| word.split_assignment()) {
                    let value = self.expand_parts(&value, line);
                    self.record_assignment(command, name, value);
                }
            }
            Some(program @ ("for" | "read")) => {
                for word in arguments.iter().take(if program == "for" { 1 } else { usize::MAX }) {
                    self.record_assignment(command, &word.source, vec![WordPart::Variable(word.source.clone())]);
                }
            }
            Some("cd" | "pushd" | "popd") => {
                let directory = match arguments.first() {
                    Some(word) if command.is_nested || word.source.starts_with('-') => None,
                    Some(word) if word.source == "~" => self.failure.home.map(String::from),
                    word => word.and_then(|word| self.resolve_path(&word.parts, line)),
                };
                self.directories.push((line, directory));
            }
            Some(_) => {}
        }
    }

    fn record_assignment(&mut self, command: &ShellCommand, name: &'a str, value: Vec<WordPart>) {
        let assignments = self.assignments.entry(name).or_default();
        let is_conditional = command.is_nested || assignments.last().is_some_and(|last| last.is_conditional);
        assignments.push(Assignment { line: command.first_line, value, is_conditional });
    }

    /// Replaces the variables whose value on `line` is known.
    pub fn expand_parts(&self, parts: &[WordPart], line: usize) -> Vec<WordPart> {
        let mut expanded = Vec::new();
        for part in parts {
            match part {
                WordPart::Variable(name) => expanded.extend(self.get_value(name, line).unwrap_or(vec![part.clone()])),
                _ => expanded.push(part.clone()),
            }
            let get_length = |part: &WordPart| if let WordPart::Literal(text) = part { text.len() } else { 0 };
            if expanded.len() > MAX_PARTS || expanded.iter().map(get_length).sum::<usize>() > MAX_LENGTH {
                return vec![WordPart::Computed];
            }
        }
        expanded
    }

    /// `None` if `parts` has a value that is unknown on `line`.
    pub fn expand_text(&self, parts: &[WordPart], line: usize) -> Option<String> {
        let get_text = |part| if let WordPart::Literal(text) = part { Some(text) } else { None };
        self.expand_parts(parts, line).into_iter().map(get_text).collect()
    }

    /// The absolute path that `parts` names on `line`.
    pub fn resolve_path(&self, parts: &[WordPart], line: usize) -> Option<String> {
        join_path(self.get_directory(line), &self.expand_text(parts, line)?).filter(|path| path.len() <= MAX_LENGTH)
    }

    /// The working directory on `line`.
    pub fn get_directory(&self, line: usize) -> Option<&str> {
        match self.directories[..self.directories.partition_point(|(cd_line, _)| *cd_line <= line)].last() {
            Some((_, directory)) => directory.as_deref(),
            None => self.failure.job.files.work_dir.as_deref(),
        }
    }

    fn get_value(&self, name: &str, line: usize) -> Option<Vec<WordPart>> {
        let Some(assignments) = self.assignments.get(name) else {
            let value = if name == "PWD" { self.get_directory(line) } else { self.get_job_value(name) };
            return Some(vec![WordPart::Literal(value?.into())]);
        };
        let last = assignments[..assignments.partition_point(|assignment| assignment.line <= line)].last()?;
        let is_known = assignments.len() == 1 || !assignments.last()?.is_conditional;
        (is_known && !last.value.contains(&WordPart::Computed)).then(|| last.value.clone())
    }

    fn get_job_value(&self, name: &str) -> Option<&str> {
        let job = self.failure.job;
        match name {
            "SLURM_JOB_ID" | "SLURM_JOBID" => Some(&job.id),
            "SLURM_ARRAY_JOB_ID" => job.array_job_id.as_deref(),
            "SLURM_ARRAY_TASK_ID" => job.array_task_id.as_deref(),
            "SLURM_JOB_NAME" => job.name.as_deref(),
            "SLURM_SUBMIT_DIR" if self.failure.source.find_option("chdir").is_none() => job.files.work_dir.as_deref(),
            "USER" | "LOGNAME" => job.user.as_deref(),
            "HOME" => self.failure.home,
            _ => None,
        }
    }
}
