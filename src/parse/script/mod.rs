//! Parses a batch script and its `sbatch` command line. Nothing is executed.

mod directive;
mod options;
mod shell;

pub use directive::{Directive, DirectiveDefect};
pub use options::{SbatchOption, SubmitLine, parse_options};
pub use shell::{ShellCommand, Word, WordPart};

/// The second line of the script that `sbatch --wrap` generates.
const WRAP_COMMENT: &str = "# This script was created by sbatch --wrap.";

/// Line numbers start at 1.
#[derive(Clone, Debug, Default)]
pub struct Script {
    pub lines: Vec<String>,
    pub directives: Vec<Directive>,
    /// Empty unless the interpreter is a shell.
    pub commands: Vec<ShellCommand>,
    /// The lines on which white space follows the final backslash.
    pub broken_continuations: Vec<usize>,
}

impl Script {
    pub fn parse(text: &str) -> Self {
        let lines: Vec<String> = text.lines().map(String::from).collect();
        let syntax = shell::parse_shell(text);
        let mut script =
            Self { directives: directive::parse_directives(&lines, &syntax.comment_lines), lines, ..Self::default() };
        if script.get_line(1).is_some_and(is_shell_shebang) {
            script.commands = syntax.commands;
            script.broken_continuations = syntax.broken_continuations;
        }
        script
    }

    pub fn get_line(&self, number: usize) -> Option<&str> {
        Some(self.lines.get(number.checked_sub(1)?)?.trim())
    }

    pub fn is_wrap(&self) -> bool {
        self.get_line(2) == Some(WRAP_COMMENT)
    }
}

fn is_shell_shebang(line: &str) -> bool {
    line.split([' ', '/']).any(|word| ["sh", "bash", "dash", "zsh", "ksh"].contains(&word))
}
