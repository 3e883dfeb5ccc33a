//! Removes webhook URLs from the command line, which every user of the machine can read with `ps`.
//!
//! The process executes itself again with its arguments in the environment, which only its owner can read.

use super::{Cli, Command};
use clap::Parser;
use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;

const VARIABLE: &str = "JOBHERALD_HIDDEN_ARGUMENTS";
/// What `ps` shows in place of the arguments.
const PLACEHOLDER: &str = "(arguments hidden)";

pub fn parse_arguments() -> Cli {
    let arguments: Vec<_> = env::args_os().collect();
    if let Some(original_arguments) = restore_arguments(&arguments) {
        return Cli::parse_from(original_arguments);
    }
    let cli = Cli::parse_from(&arguments);
    let has_url = arguments.iter().any(|argument| argument.to_string_lossy().contains("://"));
    if has_url && matches!(cli.command, Command::Subscribe(_) | Command::Init(_)) {
        let Err(error) = execute_with_hidden_arguments(&arguments);
        eprintln!("warning: other users can see the URL in this command's arguments while it runs: {error}");
    }
    cli
}

fn restore_arguments(arguments: &[OsString]) -> Option<Vec<OsString>> {
    match arguments {
        [_, only] if only == PLACEHOLDER => serde_json::from_str(&env::var(VARIABLE).ok()?).ok(),
        _ => None,
    }
}

fn execute_with_hidden_arguments(arguments: &[OsString]) -> std::io::Result<std::convert::Infallible> {
    let encoded = serde_json::to_string(arguments)?;
    Err(std::process::Command::new(env::current_exe()?).arg(PLACEHOLDER).env(VARIABLE, encoded).exec())
}
