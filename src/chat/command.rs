//! The syntax of chat commands. It is pure.

use super::words::split_command;
use crate::action::RerunOptions;
use crate::pipeline::lookup::parse_job_id;
use crate::service::MuteOptions;
use crate::util::text::quote_code;
use crate::util::values::PositiveDuration;
use clap::Parser;

const MAX_COMMAND_BYTES: usize = 4000;

/// In a job's thread, `job` may be omitted.
#[derive(Debug, Parser)]
#[command(no_binary_name = true, disable_help_subcommand = true, disable_help_flag = true)]
pub enum Command {
    Why(JobQuery),
    #[command(aliases = ["logs", "tail"])]
    Log(JobQuery),
    List {
        #[arg(long)]
        failed: bool,
        #[arg(long, default_value = "7d")]
        since: PositiveDuration,
    },
    Rerun {
        #[command(flatten)]
        request: ActionRequest,
        #[command(flatten)]
        options: RerunOptions,
    },
    #[command(alias = "scancel")]
    Cancel(ActionRequest),
    Mute(MuteOptions),
    Link {
        code: Vec<String>,
    },
    Unlink,
    #[command(aliases = ["y", "confirm"])]
    Yes,
    #[command(aliases = ["n", "dismiss"])]
    No,
    Help {
        #[arg(allow_hyphen_values = true)]
        topic: Option<String>,
    },
}

#[derive(Debug, clap::Args)]
pub struct JobQuery {
    /// An id or a name.
    pub job: Option<String>,
    #[arg(short = 'M', long, alias = "clusters")]
    pub cluster: Option<String>,
}

#[derive(Debug, clap::Args)]
pub struct ActionRequest {
    #[arg(value_parser = parse_job_id)]
    pub job: Option<String>,
    #[arg(short = 'M', long, alias = "clusters")]
    pub cluster: Option<String>,
    #[arg(long)]
    pub dry_run: bool,
    #[arg(short, long, short_alias = 'Y')]
    pub yes: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum SyntaxError {
    #[error("Cannot parse a command of more than {MAX_COMMAND_BYTES} bytes.")]
    TooLong,
    /// Through a wrapper script they would let a chat account run any command.
    #[error("Script arguments can be changed only on the cluster, with `jobherald rerun`.")]
    ScriptArguments,
    #[error("Cannot parse the command: {}. `help` lists the commands.", quote_code(&summarize_error(.0)))]
    Invalid(#[from] clap::Error),
}

fn summarize_error(error: &clap::Error) -> String {
    error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: ").into()
}

pub fn parse_command(text: &str) -> Result<Command, SyntaxError> {
    if text.len() > MAX_COMMAND_BYTES {
        return Err(SyntaxError::TooLong);
    }
    let mut words = split_command(text);
    match words.first().map(String::as_str) {
        None => return Ok(Command::Help { topic: None }),
        Some(_) if words.iter().take(2).any(|word| word == "--help") => return Ok(Command::Help { topic: None }),
        Some("unmute") => drop(words.splice(..1, ["mute".into(), "--off".into()])),
        Some("mute") => words = insert_mute_options(words),
        Some(_) => {}
    }
    match Command::try_parse_from(words)? {
        Command::Rerun { options, .. } if !options.arguments.is_empty() => Err(SyntaxError::ScriptArguments),
        command => Ok(command),
    }
}

/// Whether `text` was probably meant as a rerun or cancellation, even if it does not parse.
pub fn starts_with_action(text: &str) -> bool {
    split_command(text).first().is_some_and(|name| name == "rerun" || name == "cancel")
}

/// Accepts `mute off`, `mute 7 for 8h` and `mute 8h`, which would otherwise mute jobs with those names.
fn insert_mute_options(words: Vec<String>) -> Vec<String> {
    let mut result: Vec<String> = Vec::new();
    for word in words {
        let is_option_value =
            result.last().is_some_and(|last| ["--for", "--name", "--job-name"].contains(&last.as_str()));
        match word.to_lowercase().as_str() {
            _ if is_option_value => result.push(word),
            option @ ("for" | "off") => result.push(format!("--{option}")),
            _ if word.parse::<PositiveDuration>().is_ok() => result.push(format!("--for={word}")),
            _ => result.push(word),
        }
    }
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rerun_takes_the_options_of_the_command_line() {
        let Ok(Command::Rerun { request, options }) = parse_command("RERUN 203_3 --mem 2G —yes") else { panic!() };
        assert_eq!((request.job.as_deref(), request.yes), (Some("203_3"), true));
        assert_eq!(options.memory, Some(2 << 30));
        assert!(matches!(parse_command("rerun 7 -- a"), Err(SyntaxError::ScriptArguments)));
    }

    #[test]
    fn mute_accepts_options_without_dashes() {
        for (text, job_count, has_span, is_off) in [
            ("mute 7 for 8h", 1, true, false),
            ("mute 8h", 0, true, false),
            ("mute 7 sweep-* --for 2d", 2, true, false),
            ("Mute off", 0, false, true),
            ("unmute 7", 1, false, true),
        ] {
            let Ok(Command::Mute(options)) = parse_command(text) else { panic!("{text}") };
            assert_eq!(
                (options.jobs.len(), options.span.is_some(), options.off),
                (job_count, has_span, is_off),
                "{text}"
            );
        }
    }

    #[test]
    fn syntax_error_quotes_the_input_as_code() {
        for text in ["cancel --me", "cancel 1,2", "cancel 1 2", "<!channel>", "why did this fail"] {
            let message = parse_command(text).unwrap_err().to_string();
            let prose: String = message.split('`').step_by(2).collect();
            assert_eq!(prose, "Cannot parse the command: .  lists the commands.", "{text}");
        }
    }
}
