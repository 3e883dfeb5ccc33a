//! What a batch script's text shows of the job's environment at the failing command. Nothing is executed.

use crate::diagnose::script::{Environment, ScriptFailure, is_setup_command};
use crate::parse::script::{ShellCommand, Word, WordPart};
use crate::util::text::compile_regex;
use regex::Regex;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

/// The line on which every recorded command has had its effect.
const LAST_LINE: usize = usize::MAX;

static VARIABLE: LazyLock<Regex> = LazyLock::new(|| compile_regex(r"^~(?:/|$)|\$(\w+)|\$\{(\w+)\}"));

pub struct JobEnvironment<'a> {
    pub home: PathBuf,
    /// `None` after a `cd` whose effect the text does not determine.
    pub directory: Option<PathBuf>,
    /// The directory of the batch script.
    pub script_directory: Option<PathBuf>,
    pub failing_command: Option<&'a ShellCommand>,
    /// The script's commands, up to and including the failing one if that is known.
    pub commands: &'a [ShellCommand],
    pub loaded_modules: Vec<String>,
    /// From `module use`.
    pub module_directories: Vec<PathBuf>,
    /// The name or the prefix of the conda environment or venv that was activated last.
    pub activated_environment: Option<String>,
    variables: Environment<'a>,
}

impl<'a> JobEnvironment<'a> {
    pub fn new(failure: ScriptFailure<'a>) -> Self {
        let commands = &failure.source.script.commands[..];
        let failing_command = failure.find_likely_command();
        let is_after_failure = |command: &ShellCommand| match failing_command {
            Some(failing_command) => std::ptr::eq(command, failing_command),
            None => failure.get_reported_line().is_some_and(|line| command.first_line > line),
        };
        let failing_index = commands.iter().position(is_after_failure);
        let executed = &commands[..failing_index.unwrap_or(commands.len())];
        let variables = Environment::from_commands(failure, executed);
        // Without the position of the failure, a `cd` that follows a program may not have run.
        let mut after_setup = executed.iter().skip_while(|command| is_setup_command(command));
        let is_directory_known = failing_index.is_some()
            || failure.get_reported_line().is_some()
            || !after_setup.any(|command| matches!(command.get_program(), Some("cd" | "pushd" | "popd")));
        let script_path = failure.source.path.as_deref().map(Path::new).filter(|path| path.is_absolute());
        let mut environment = Self {
            home: failure.home.unwrap_or_default().into(),
            directory: if is_directory_known { variables.get_directory(LAST_LINE).map(PathBuf::from) } else { None },
            script_directory: script_path.and_then(Path::parent).map(PathBuf::from),
            failing_command,
            commands: &commands[..executed.len() + usize::from(failing_command.is_some())],
            loaded_modules: Vec::new(),
            module_directories: Vec::new(),
            activated_environment: None,
            variables,
        };
        for command in executed {
            environment.record_software_setup(command);
        }
        environment
    }

    /// The absolute form of `path`, as the job resolved it.
    pub fn resolve_path(&self, path: &str) -> Option<PathBuf> {
        let path = if path.starts_with('/') { path.into() } else { self.directory.as_ref()?.join(path) };
        Some(path.components().collect())
    }

    /// `None` if `word` has a part that the text does not determine.
    pub fn expand_word(&self, word: &Word) -> Option<String> {
        self.variables.expand_text(&word.parts, word.line)
    }

    /// Expands a leading `~` and the variables in `text`, which no shell has expanded.
    pub fn expand_literal(&self, text: &str) -> Option<String> {
        let mut parts = Vec::new();
        let mut offset = 0;
        for captures in VARIABLE.captures_iter(text) {
            let matched = captures.get_match();
            let name = captures.get(1).or(captures.get(2));
            parts.push(WordPart::Literal(text[offset..matched.start()].into()));
            parts.push(WordPart::Variable(name.map_or("HOME", |name| name.as_str()).into()));
            offset = if name.is_some() { matched.end() } else { "~".len() };
        }
        parts.push(WordPart::Literal(text[offset..].into()));
        self.variables.expand_text(&parts, LAST_LINE)
    }

    /// The directories that the script puts in a variable such as `PATH`.
    pub fn list_search_directories(&self, variable: &str) -> Vec<PathBuf> {
        const MAX_ASSIGNMENTS: usize = 32;
        let assignments = self.variables.assignments.get(variable).into_iter().flatten().rev().take(MAX_ASSIGNMENTS);
        let entries = assignments.flat_map(|assignment| split_search_path(&assignment.value)).flatten();
        entries.filter(|entry| !entry.is_empty()).filter_map(|entry| self.resolve_path(&entry)).collect()
    }

    /// Whether the script assigns `PATH` a value without the previous one or the system's directories.
    pub fn is_path_replaced(&self) -> bool {
        let assignment = self.variables.assignments.get("PATH").and_then(|assignments| assignments.last());
        assignment.is_some_and(|assignment| {
            let entries = split_search_path(&assignment.value);
            entries.iter().all(|entry| !matches!(entry.as_deref(), None | Some("/usr/bin" | "/bin")))
        })
    }

    /// Where the job may have written: the targets of redirections, the last first, then its usual directories.
    pub fn list_written_paths(&self) -> Vec<PathBuf> {
        const MAX_TARGETS: usize = 3;
        let outputs = self.commands.iter().rev().flat_map(|command| &command.outputs);
        let targets = outputs.filter_map(|output| self.resolve_word(&output.target));
        let targets = targets.filter(|path| !path.starts_with("/dev")).take(MAX_TARGETS);
        targets.chain(self.directory.clone()).chain([self.home.clone()]).collect()
    }

    /// The paths that the words of the failing command would name, or else those of every program.
    pub fn list_argument_paths(&self) -> Vec<PathBuf> {
        const MAX_WORDS: usize = 64;
        let is_candidate = |command: &&ShellCommand| match self.failing_command {
            Some(failing_command) => std::ptr::eq(*command, failing_command),
            None => !is_setup_command(command),
        };
        let words =
            self.commands.iter().filter(is_candidate).flat_map(|command| command.words.iter().chain(&command.inputs));
        let values = words.take(MAX_WORDS).filter_map(|word| self.expand_word(word));
        values.filter_map(|value| self.resolve_path(value.rsplit('=').next()?)).collect()
    }

    fn resolve_word(&self, word: &Word) -> Option<PathBuf> {
        self.variables.resolve_path(&word.parts, word.line).map(PathBuf::from)
    }

    fn record_software_setup(&mut self, command: &ShellCommand) {
        let words = command.get_invocation();
        let sources: Vec<_> = words.iter().map(|word| word.source.as_str()).collect();
        match sources[..] {
            ["module" | "ml", "purge" | "reset", ..] => self.loaded_modules.clear(),
            ["module" | "ml", "use", ..] => {
                let directories = words[2..].iter().filter(|word| !word.source.starts_with('-'));
                let directories: Vec<_> = directories.filter_map(|word| self.resolve_word(word)).collect();
                self.module_directories.extend(directories);
            }
            ["module", "load" | "add", ..] | ["ml", ..] => {
                let names = words[1..].iter().filter(|word| !matches!(word.source.as_str(), "load" | "add"));
                let names: Vec<_> = names.filter_map(|word| self.expand_word(word)).collect();
                self.loaded_modules.extend(names);
            }
            ["conda" | "mamba" | "micromamba" | "source", "activate", _, ..] => {
                self.activated_environment = self.expand_word(&words[2]);
            }
            ["source" | ".", _, ..] => {
                let file = self.resolve_word(&words[1]);
                if let Some(prefix) = file.as_deref().and_then(|file| file.to_str()?.strip_suffix("/bin/activate")) {
                    self.activated_environment = Some(prefix.into());
                }
            }
            _ => {}
        }
    }
}

/// Splits `value` at its colons. An entry is `None` if the text does not determine it.
fn split_search_path(value: &[WordPart]) -> Vec<Option<String>> {
    let mut entries = Vec::new();
    let mut entry = Some(String::new());
    for part in value {
        let WordPart::Literal(text) = part else {
            entry = None;
            continue;
        };
        for (index, segment) in text.split(':').enumerate() {
            if index > 0 {
                entries.push(entry.replace(String::new()));
            }
            entry = entry.map(|start| start + segment);
        }
    }
    entries.push(entry);
    entries
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::diagnose::script::JobScript;
    use crate::model::{Cause, Diagnosis, Evidence, Job, JobFiles, Location};

    /// `failing_line` counts the lines of `body`. The error names the program `run`.
    fn inspect_script<T>(body: &str, failing_line: Option<u32>, inspect: impl FnOnce(JobEnvironment) -> T) -> T {
        let job = Job { files: JobFiles { work_dir: Some("/w".into()), ..JobFiles::default() }, ..Job::default() };
        let location = failing_line.map(|line| Location { file: "/spool/slurm_script".into(), line: line + 1 });
        let text = "line 1: run: failed".into();
        let evidence = Some(Evidence { path: String::new(), text, before: Vec::new(), after: Vec::new() });
        let diagnosis = Diagnosis { location, evidence, ..Diagnosis::new(Cause::FileNotFound, "", "") };
        let source = JobScript::new(&job, Some(&format!("#!/bin/sh\n{body}")), None);
        let failure = ScriptFailure {
            job: &job,
            source: &source,
            diagnosis: Some(&diagnosis),
            subject: None,
            last_output: None,
            home: Some("/h"),
        };
        inspect(JobEnvironment::new(failure))
    }

    #[test]
    fn directory_is_known_only_if_the_text_determines_it() {
        let cases = [
            ("D=~/a\ncd \"$D/b\" || exit\nrun", None, Some("/h/a/b")),
            ("D=a\nD=b\ncd $D\nrun", None, Some("/w/b")),
            ("run\ncd a\nrun\ncd b", Some(3), Some("/w/a")),
            ("cd a && run", Some(1), Some("/w/a")),
            ("cd a", Some(1), Some("/w")),
            ("cd ~\nrun", Some(2), Some("/h")),
            ("cd a\ncd -\nrun", Some(3), None),
            ("cat <<END\ncd a\nEND\nrun", Some(4), Some("/w")),
            ("run\ncd a\nrun", None, None),
            ("cd $SCRATCH\nrun", Some(2), None),
            ("cd $(dirname $0)\nrun", Some(2), None),
            ("if test -d a; then\ncd a\nfi\nrun", Some(4), None),
            ("(cd a; make)\nrun", Some(2), None),
        ];
        for (body, failing_line, expected) in cases {
            let directory = inspect_script(body, failing_line, |environment| environment.directory);
            assert_eq!(directory.as_deref(), expected.map(Path::new), "{body}");
        }
    }

    #[test]
    fn setup_before_the_failing_line_is_recorded() {
        let body = "export PATH=$HOME/x:$PATH\nmodule load a b/1 # c\n. venv/bin/activate\nrun\nmodule load d";
        inspect_script(body, Some(4), |environment| {
            assert_eq!(environment.list_search_directories("PATH"), [Path::new("/h/x")]);
            assert_eq!(environment.loaded_modules, ["a", "b/1"]);
            assert_eq!(environment.activated_environment.as_deref(), Some("/w/venv"));
            assert!(!environment.is_path_replaced());
        });
        assert!(inspect_script("PATH=/data\nls", Some(2), |environment| environment.is_path_replaced()));
    }
}
