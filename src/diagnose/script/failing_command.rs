//! Finds the command of a batch script that an error came from.

use super::ScriptFailure;
use crate::parse::script::{ShellCommand, Word};
use crate::util::text::get_file_name;

/// Commands that do not fail with the errors of a job's programs.
const SETUP_COMMANDS: &str = "set echo printf date hostname pwd mkdir ulimit umask eval unset export declare local \
    readonly cd pushd popd module ml conda mamba micromamba source . exit wait sleep [ [[ test for case fi done esac }";

pub fn is_setup_command(command: &ShellCommand) -> bool {
    command.get_program().is_none_or(|program| SETUP_COMMANDS.split(' ').any(|name| name == program))
}

fn get_word_file_name(word: &Word) -> &str {
    get_file_name(word.source.trim_matches(['"', '\'']))
}

impl<'a> ScriptFailure<'a> {
    /// The command that the error identifies by its line, by its program, or by the source file that it runs.
    pub fn find_failing_command(self) -> Option<&'a ShellCommand> {
        let error = self.get_error_text();
        if let Some(line) = self.get_reported_line() {
            let is_on_line = |command: &ShellCommand| (command.first_line..=command.last_line).contains(&line);
            let is_named = |command: &ShellCommand| {
                command.get_program().is_some_and(|program| error.contains(&format!(" {program}: ")))
            };
            return self
                .find_only_command(is_on_line)
                .or_else(|| self.find_only_command(|command| is_on_line(command) && is_named(command)));
        }
        let prefix = error.split_once(": ").map(|(program, _)| get_file_name(program));
        let source_file = self.diagnosis?.location.as_ref().map(|location| get_file_name(&location.file));
        let file_name = source_file.or(prefix.filter(|prefix| prefix.contains('.')));
        self.find_only_command(|command| prefix.is_some() && command.get_program().map(get_file_name) == prefix)
            .or_else(|| {
                self.find_only_command(|command| {
                    !is_setup_command(command)
                        && command.words.iter().any(|word| Some(get_word_file_name(word)) == file_name)
                })
            })
    }

    /// The failing command, else the only one that runs the error's language, else the only one that does any work.
    pub fn find_likely_command(self) -> Option<&'a ShellCommand> {
        if self.get_reported_line().is_some() {
            return self.find_failing_command();
        }
        let is_python = self.diagnosis?.location.as_ref().is_some_and(|location| location.file.ends_with(".py"));
        let is_r = self.subject.is_some_and(|subject| subject.entry.starts_with("r-"));
        let is_interpreter = |name: &str| is_python && name.starts_with("python") || is_r && name == "Rscript";
        let runs_interpreter = |command: &ShellCommand| {
            !is_setup_command(command) && command.words.iter().map(get_word_file_name).any(is_interpreter)
        };
        // A usage message names the program and its subcommand.
        let is_named = |command: &ShellCommand| match command.get_invocation() {
            [program, subcommand, ..] => {
                self.get_error_text().contains(&format!("{} {}", get_word_file_name(program), subcommand.source))
            }
            _ => false,
        };
        self.find_failing_command()
            .or_else(|| self.find_only_command(|command| !is_setup_command(command) && is_named(command)))
            .or_else(|| self.find_only_command(runs_interpreter))
            .or_else(|| self.find_only_command(|command| !is_setup_command(command)))
    }

    fn find_only_command(self, predicate: impl Fn(&ShellCommand) -> bool) -> Option<&'a ShellCommand> {
        let mut commands = self.source.script.commands.iter().filter(|command| predicate(command));
        let command = commands.next()?;
        commands.next().is_none().then_some(command)
    }
}
