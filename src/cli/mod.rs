//! The command line: one module per command.

mod check;
mod destinations;
mod hidden_arguments;
mod init;
mod input;
mod keep_alive;
mod link;
mod mail_prog;
mod manual;
mod mute;
mod query;
mod replay;
mod report;
mod rerun;
mod sample;
mod schema;
mod subscribe;
mod subscription_file;
mod unsubscribe;
mod watch;
mod why;

use crate::config::{Config, ConfigError};
use crate::context::AppContext;
use crate::host::Clock;
use crate::pipeline::lookup::parse_job_id;
use crate::service::ServiceRequest;
use crate::user_process;
use clap::{Parser, Subcommand, ValueEnum};
use std::io::{ErrorKind, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::{Layer, layer::SubscriberExt, util::SubscriberInitExt};

/// Notifies users of why their Slurm job failed and what to do, by email and chat.
#[derive(Parser)]
#[command(
    name = "jobherald",
    version,
    after_help = "Examples:
  jobherald why                    Explain your latest failed job
  jobherald subscribe --slack      Get notified of your failures in Slack
  jobherald watch                  Follow your jobs"
)]
pub struct Cli {
    /// The configuration [default: ~/.config/jobherald/config.toml, which need not exist]
    #[arg(long, global = true, env = "JOBHERALD_CONFIG", hide_env_values = true, value_name = "FILE", help_heading = GLOBAL_HEADING)]
    config: Option<PathBuf>,
    /// The format of logs on standard error; JOBHERALD_LOG=debug increases verbosity
    #[arg(
        long,
        global = true,
        env = "JOBHERALD_LOG_FORMAT",
        hide_env_values = true,
        value_name = "FORMAT",
        default_value = "text",
        help_heading = GLOBAL_HEADING
    )]
    log_format: LogFormat,
    #[command(subcommand)]
    command: Command,
}

const GLOBAL_HEADING: &str = "Global options";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

#[derive(Subcommand)]
enum Command {
    Why(why::WhyArgs),
    Rerun(rerun::RerunArgs),
    List(report::list::ListArgs),
    Report(report::ReportArgs),
    Subscribe(Box<subscribe::SubscribeArgs>),
    Unsubscribe(unsubscribe::UnsubscribeArgs),
    Mute(mute::MuteArgs),
    /// Print a code that links your Slack or Mattermost account, for commands and buttons
    #[command(after_help = "Examples:\n  jobherald link   # then send the line that it prints to the bot")]
    Link,
    /// Remove the link to your Slack or Mattermost account
    #[command(after_help = "Examples:\n  jobherald unlink")]
    Unlink,
    Init(Box<init::InitArgs>),
    Check(check::CheckArgs),
    Watch(watch::WatchArgs),
    Replay(replay::ReplayArgs),
    /// Show the sources and their lag, and the queued and failed messages
    #[command(after_help = "Examples:\n  jobherald status\n  jobherald status --json | jq .given_up")]
    Status {
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Show a job's events, which rules matched, and the delivery result of each message
    #[command(after_help = "Examples:\n  jobherald history 1010684\n  jobherald history 203_3")]
    History {
        /// A job, an array, or one of its tasks
        #[arg(value_parser = parse_job_id)]
        job: String,
    },
    /// Show the pending digests
    #[command(after_help = "Examples:\n  jobherald digest\n  jobherald digest --send")]
    Digest {
        /// Send them now instead
        #[arg(long)]
        send: bool,
    },
    /// Resend failed messages, once their destination is fixed
    #[command(
        after_help = "Examples:\n  jobherald status   # lists failed messages and their errors\n  jobherald retry"
    )]
    Retry,
    Schema(schema::SchemaArgs),
    Completions(manual::Completions),
    #[command(hide = true)]
    ManPages(manual::ManPages),
}

pub fn main() -> ExitCode {
    crate::host::limit_malloc_arenas();
    let mut arguments = std::env::args_os();
    let result = if arguments.next().is_some_and(|program| mail_prog::is_program_name(&program)) {
        mail_prog::run_mail_prog(arguments)
    } else if std::env::args_os().nth(1).is_some_and(|first| first == crate::action::WORKER_COMMAND) {
        crate::action::serve_request()
    } else if arguments.next().is_some_and(|first| first == user_process::COMMAND) {
        user_process::serve_queries(crate::inspect::serve_probe)
    } else {
        run_command(hidden_arguments::parse_arguments())
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    let (status, message) = match error.downcast_ref::<ConfigError>() {
        Some(config_error) => (2, config_error.report.clone()),
        None if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) => {
            return ExitCode::SUCCESS;
        }
        None => (1, format!("error: {error:#}")),
    };
    for line in message.lines() {
        let _ = writeln!(std::io::stderr(), "{}", crate::util::text::sanitize_text(line));
    }
    ExitCode::from(status)
}

fn run_command(cli: Cli) -> anyhow::Result<()> {
    start_logging(cli.log_format, matches!(cli.command, Command::Watch(_)));
    // The default is one worker per core, which is wasteful on a login node.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    let result = runtime.block_on(async {
        let load_context = || load_context(cli.config.as_deref());
        match cli.command {
            Command::Why(args) => why::run_why(args, load_context()?).await,
            Command::List(args) => report::list::run_list(args, load_context()?).await,
            Command::Report(args) => report::run_report(args, load_context()?).await,
            Command::Rerun(args) => rerun::run_rerun(args, load_context()?).await,
            Command::Subscribe(args) => subscribe::run_subscribe(*args, load_context()?).await,
            Command::Unsubscribe(args) => unsubscribe::run_unsubscribe(args, load_context()?),
            Command::Mute(args) => mute::run_mute(args, load_context()?),
            Command::Link => link::run_link(load_context()?),
            Command::Unlink => link::run_unlink(load_context()?),
            Command::Init(args) => init::run_init(*args, cli.config).await,
            Command::Check(args) => check::run_check(args, load_context()?).await,
            Command::Schema(args) => schema::run_schema(args),
            Command::Completions(args) => manual::print_completions(args),
            Command::ManPages(args) => manual::write_man_pages(args),
            Command::Watch(args) => watch::run_watch(args, load_context()?).await,
            Command::Replay(args) => replay::run_replay(args, load_context()?).await,
            Command::Status { json } => query::run_query(ServiceRequest::Status { json }, load_context()?).await,
            Command::History { job } => query::run_query(ServiceRequest::History { job }, load_context()?).await,
            Command::Digest { send } => {
                query::run_query(
                    if send { ServiceRequest::SendDigests } else { ServiceRequest::Digests },
                    load_context()?,
                )
                .await
            }
            Command::Retry => query::run_query(ServiceRequest::Retry, load_context()?).await,
        }
    });
    // A thread that waits on a hung mount must not keep the process alive.
    runtime.shutdown_background();
    result
}

fn load_context(config_path: Option<&Path>) -> Result<AppContext, ConfigError> {
    create_context(Config::load(config_path)?)
}

fn create_context(config: Config) -> Result<AppContext, ConfigError> {
    AppContext::new(config, Clock::from_environment())
}

/// Prints lines with control characters removed. Write errors are ignored, so a closed pipe does not abort the command.
fn print_lines(text: impl AsRef<str>) {
    for line in text.as_ref().split('\n') {
        let _ = writeln!(std::io::stdout(), "{}", crate::util::text::sanitize_text(line));
    }
}

fn start_logging(format: LogFormat, is_daemon: bool) {
    let level = std::env::var("JOBHERALD_LOG").ok().filter(|level| !level.is_empty());
    let level = level.and_then(|level| level.parse().ok()).unwrap_or(LevelFilter::INFO);
    // Dependencies log complete URLs, and webhook URLs are secrets.
    let filter = Targets::new().with_target("jobherald", level);
    let use_color = std::io::stderr().is_terminal()
        && anstream::AutoStream::choice(&std::io::stderr()) != anstream::ColorChoice::Never;
    let layer = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_target(false)
        .with_ansi(use_color)
        .log_internal_errors(false);
    let layer = match format {
        LogFormat::Json => layer.json().flatten_event(true).boxed(),
        LogFormat::Text if is_daemon => layer.boxed(),
        LogFormat::Text => layer.without_time().boxed(),
    };
    tracing_subscriber::registry().with(layer).with(filter).init();
}
