//! Judges a job's batch script against its error, and against the last run of that script that succeeded.

mod arrays;
mod assignments;
mod called_files;
mod changes;
mod directives;
mod expansion;
mod failing_command;
mod java_heap;
mod redirects;
mod syntax;
#[cfg(test)]
mod tests;
mod variables;

pub use called_files::{judge_line_endings, list_called_files};
pub use changes::{ScriptRun, describe_changes};
pub use expansion::Environment;
pub use failing_command::is_setup_command;
pub use redirects::{RedirectedLog, describe_redirect, list_redirected_logs};

use super::fixes::{Fix, quote_masked};
use super::log::{ErrorSubject, LogReport};
use crate::model::{Cause, Diagnosis, Evidence, Finding, FindingKind, Job, State};
use crate::parse::script::{SbatchOption, Script, SubmitLine};
use crate::util::text::get_file_name;

/// What is known of how a job was submitted. Its text is not masked.
#[derive(Clone, Debug, Default)]
pub struct JobScript {
    /// It has no lines if the text is unavailable.
    pub script: Script,
    pub submit_line: Option<SubmitLine>,
    pub path: Option<String>,
}

impl JobScript {
    pub fn new(job: &Job, text: Option<&str>, submit_line: Option<&str>) -> Self {
        let submit_line = submit_line.and_then(SubmitLine::parse);
        let script = text.map(Script::parse).unwrap_or_default();
        let mut source = Self { path: find_script_path(job, submit_line.as_ref()), script, submit_line };
        if job.submission.command.is_none() && source.path.is_some() && source.find_option("chdir").is_some() {
            source.path = source.submit_line.as_ref().and_then(|line| line.script.clone());
        }
        source
    }

    fn is_wrap(&self) -> bool {
        self.script.is_wrap() || self.submit_line.as_ref().is_some_and(|line| line.wrap.is_some())
    }

    /// The option that `sbatch` applied: from its command line, else from a directive.
    fn find_option(&self, name: &str) -> Option<&SbatchOption> {
        let directives = self.script.directives.iter().filter(|directive| directive.defect.is_none());
        let command_line = self.submit_line.iter().flat_map(|line| &line.options);
        directives.flat_map(|directive| &directive.options).chain(command_line).rfind(|option| option.name == name)
    }

    /// Returns "Line 3 of `job.sh`", to start a sentence.
    fn format_position(&self, line: usize) -> String {
        match &self.path {
            _ if self.is_wrap() => "The `--wrap` command".into(),
            Some(path) => format!("Line {line} of {}", quote_masked(get_file_name(path))),
            None => format!("Line {line} of the job script"),
        }
    }

    fn quote_line(&self, line: usize) -> String {
        quote_masked(self.script.get_line(line).unwrap_or_default())
    }
}

/// The controller's `Command`, else the script in `submit_line`. Neither delimits a path that contains a space.
pub fn find_script_path(job: &Job, submit_line: Option<&SubmitLine>) -> Option<String> {
    let is_script_name =
        |path: &str| get_file_name(path).contains('.') || job.name.as_deref() == Some(get_file_name(path));
    if let Some(command) = job.submission.command.as_deref().filter(|command| command.starts_with('/')) {
        let mut prefixes = command.match_indices(' ').map(|(index, _)| &command[..index]).chain([command]);
        let path = prefixes.find(|path| is_script_name(path)).or(command.split(' ').next());
        return path.map(normalize_path);
    }
    let submit_line = submit_line?;
    let path = submit_line.script.as_deref().filter(|path| is_script_name(path))?;
    // `--chdir` hides the directory against which sbatch resolved the path.
    if !path.starts_with('/') && submit_line.options.iter().any(|option| option.name == "chdir") {
        return Some(path.into());
    }
    join_path(job.files.work_dir.as_deref(), path)
}

fn normalize_path(path: &str) -> String {
    path.split('/').filter(|name| !["", "."].contains(name)).flat_map(|name| ["/", name]).collect()
}

fn join_path(directory: Option<&str>, path: &str) -> Option<String> {
    Some(if path.starts_with('/') { normalize_path(path) } else { normalize_path(&format!("{}/{path}", directory?)) })
}

/// A failed job with its script and the diagnosis of its logs.
#[derive(Clone, Copy)]
pub struct ScriptFailure<'a> {
    pub job: &'a Job,
    pub source: &'a JobScript,
    pub diagnosis: Option<&'a Diagnosis>,
    pub subject: Option<&'a ErrorSubject>,
    /// The end of a log that shows no cause.
    pub last_output: Option<&'a Evidence>,
    /// The owner's home directory.
    pub home: Option<&'a str>,
}

impl<'a> ScriptFailure<'a> {
    pub fn new(job: &'a Job, source: &'a JobScript, report: &'a LogReport, home: Option<&'a str>) -> Self {
        Self {
            job,
            source,
            diagnosis: report.diagnosis.as_ref(),
            subject: report.subject.as_ref(),
            last_output: report.last_output.as_ref(),
            home,
        }
    }

    /// The findings on the script's own text. It has a hint only if a defect in the script explains the error.
    /// `line_endings` comes from [`judge_line_endings`].
    pub fn find_fix(self, line_endings: Fix) -> Fix {
        let mut script_fix = line_endings;
        for judge in [syntax::judge_interpreter, syntax::judge_continuations, directives::judge_directives] {
            script_fix = script_fix.merge_fix(judge(self));
        }
        let judges = [
            arrays::judge_array_range,
            assignments::judge_assignments,
            syntax::judge_word_splitting,
            syntax::judge_existing_directory,
            variables::judge_variables,
            java_heap::judge_java_heap,
        ];
        for judge in judges {
            if script_fix.hint.is_none() {
                script_fix = script_fix.merge_fix(judge(self));
            }
        }
        Fix { findings: self.quote_failing_line(&script_fix).into_iter().collect(), ..Fix::default() }
            .merge_fix(script_fix)
    }

    fn get_cause(self) -> Cause {
        match (self.diagnosis.map_or(Cause::Unknown, |diagnosis| diagnosis.cause), &self.job.state) {
            (Cause::Unknown, State::OutOfMemory) => Cause::OutOfMemory,
            (Cause::Unknown, State::Timeout) => Cause::TimeLimit,
            (cause, _) => cause,
        }
    }

    /// The log's line that shows the cause. It is masked.
    fn get_error_text(self) -> &'a str {
        self.diagnosis.and_then(|diagnosis| diagnosis.evidence.as_ref()).map_or("", |evidence| &evidence.text)
    }

    /// The line of the batch script that the error itself names.
    pub fn get_reported_line(self) -> Option<usize> {
        let diagnosis = self.diagnosis?;
        let location = diagnosis.location.as_ref()?;
        let is_real_name =
            self.source.path.as_ref() == Some(&normalize_path(&location.file)) && location.file.starts_with('/');
        (location.is_batch_script_copy() || is_real_name).then_some(location.line as usize)
    }

    fn quote_failing_line(self, script_fix: &Fix) -> Option<Finding> {
        if self.diagnosis?.findings.iter().any(|finding| finding.kind == FindingKind::Source) {
            return None;
        }
        let line = match self.diagnosis?.location {
            Some(_) => self.get_reported_line()?,
            None => self.find_failing_command()?.first_line,
        };
        // The shell reports an unclosed quote or block at the end of the file.
        if self.source.script.get_line(line)?.is_empty() || self.get_error_text().contains("end of file") {
            return None;
        }
        let quoted = self.source.quote_line(line);
        if script_fix.findings.iter().any(|finding| finding.text.contains(&quoted)) {
            return None;
        }
        let text = format!("{} is {quoted}.", self.source.format_position(line));
        Some(Finding { kind: FindingKind::Source, text })
    }
}
