//! `why`.

mod log;
mod records;

use crate::context::AppContext;
use crate::model::{Event, Exit, Phase, State, Visibility};
use crate::parse;
use crate::pipeline::lookup::explain_snapshots;
use crate::render::{Message, MessageKind};
use crate::service::JobLookup;
use crate::util::parallel::map_in_parallel;
use crate::util::values::UnknownName;
use anyhow::bail;
use std::io::{BufWriter, Write};
use std::path::PathBuf;
use std::sync::Arc;
use strum::VariantNames;

/// The events of this many saved records are in memory at once.
const RECORDS_PER_CHUNK: usize = 2000;

/// Explain a pending, running or ended job
///
/// With no JOB, explains your latest failure.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  jobherald why                          Your latest failure
  jobherald why 1010684 203_3            These jobs, from Slurm
  jobherald why train                    Your latest job with this name
  jobherald why --user alice             Another user's latest failure
  jobherald why -M gpu 4711              A job on another cluster
  jobherald why --record job.txt         From saved scontrol, sacct -P or JSON output
  jobherald why --log slurm-42.out       From a job's output alone")]
pub struct WhyArgs {
    /// Jobs, arrays or tasks, by id or SLUID; or a job's name, for its latest run
    #[arg(value_name = "JOB", value_parser = clap::builder::NonEmptyStringValueParser::new(), conflicts_with_all = ["record", "log"])]
    jobs: Vec<String>,
    /// Whose job names and failures to search [default: your own]
    #[arg(short = 'u', long, value_name = "NAME", value_parser = parse_user, conflicts_with_all = ["record", "log"])]
    user: Option<String>,
    /// The clusters to query, or `all` [default: SLURM_CLUSTERS, else the local cluster]
    #[arg(short = 'M', long, alias = "cluster", value_name = "CLUSTERS", value_delimiter = ',', conflicts_with_all = ["record", "log"])]
    clusters: Vec<String>,
    /// Saved records: captures, `scontrol show job`, `sacct -P` or Slurm's JSON
    #[arg(long, value_name = "FILE", conflicts_with = "log")]
    record: Option<PathBuf>,
    /// A job's output; give its stdout and stderr together
    #[arg(long, value_name = "FILE", num_args = 1..)]
    log: Vec<PathBuf>,
    /// With --log: the state in which the job ended [default: FAILED]
    #[arg(long, requires = "log", value_parser = parse_final_state)]
    state: Option<State>,
    /// With --log: the job's ExitCode
    #[arg(long, requires = "log", value_name = "CODE:SIGNAL", value_parser = parse_exit)]
    exit: Option<Exit>,
    /// Print one JSON object per job
    #[arg(long)]
    json: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum ArgumentError {
    #[error("expected one user's name")]
    User,
    #[error(transparent)]
    FinalState(UnknownName),
    #[error("expected CODE:SIGNAL, such as 1:0")]
    Exit,
}

/// Slurm would read a comma as a list, and the source's settings read `all` as every user.
fn parse_user(text: &str) -> Result<String, ArgumentError> {
    let is_one_user = !text.is_empty() && !text.contains(',') && !text.eq_ignore_ascii_case("all");
    if is_one_user { Ok(text.into()) } else { Err(ArgumentError::User) }
}

fn parse_final_state(text: &str) -> Result<State, ArgumentError> {
    let state = State::parse(text.split(' ').next().unwrap_or_default());
    if state.get_phase() == Phase::Ended {
        return Ok(state);
    }
    let final_states = State::VARIANTS.iter().filter(|name| State::parse(name).get_phase() == Phase::Ended);
    Err(ArgumentError::FinalState(UnknownName::new("final state", text, final_states)))
}

fn parse_exit(text: &str) -> Result<Exit, ArgumentError> {
    parse::values::parse_exit(text)
        .or(text.parse().ok().map(|code| Exit { code, signal: 0 }))
        .ok_or(ArgumentError::Exit)
}

pub async fn run_why(args: WhyArgs, context: AppContext) -> anyhow::Result<()> {
    let context = Arc::new(context);
    let print = |events, kind| print_events(events, kind, args.json, &context);
    if !args.log.is_empty() {
        return print(vec![log::explain_files(&args.log, args.state.clone(), args.exit, &context)?], None);
    }
    if let Some(path) = &args.record {
        let mut snapshots = records::read_latest_snapshots(path, args.json, &context.config)?;
        while snapshots.len() > 0 {
            let chunk = snapshots.by_ref().take(RECORDS_PER_CHUNK).collect();
            print(explain_snapshots(chunk, &context).await, None)?;
        }
        return Ok(());
    }
    let lookup = JobLookup::new(&args.clusters, args.user.as_deref(), context.clone()).await?;
    let arguments =
        if args.jobs.is_empty() { vec![None] } else { args.jobs.iter().map(|job| Some(job.as_str())).collect() };
    let mut errors = Vec::new();
    for argument in arguments {
        match lookup.explain_argument(argument).await {
            Ok(explanations) => {
                for events in explanations {
                    let finished = events.iter().all(|event| event.kind.is_terminal());
                    let kind = (events.len() > 1).then_some(MessageKind::Array { finished });
                    print(events, kind)?;
                }
            }
            Err(lookup_errors) => errors.extend(lookup_errors.iter().map(ToString::to_string)),
        }
    }
    errors.dedup();
    if errors.is_empty() { Ok(()) } else { bail!(errors.join("\nerror: ")) }
}

/// Prints one message of `kind` for all events, or one message per event if `kind` is `None`.
fn print_events(
    events: Vec<Event>,
    kind: Option<MessageKind>,
    as_json: bool,
    context: &AppContext,
) -> anyhow::Result<()> {
    if as_json {
        let mut out = BufWriter::new(std::io::stdout());
        events
            .iter()
            .try_for_each(|event| writeln!(out, "{}", crate::util::text::to_safe_json(&event.to_report_json())?))?;
        return Ok(out.flush()?);
    }
    let render_message = |message: Message| {
        [context.renderer.render_text(&message, crate::host::is_stdout_coloured()).trim_end(), "\n\n"].concat()
    };
    let show_event = |event: Event| event.with_visibility(Visibility::Private);
    let render_event =
        |event| render_message(Message::new(String::new(), MessageKind::Single, std::iter::once(show_event(event))));
    let text = match kind {
        Some(kind) => render_message(Message::new(String::new(), kind, events.into_iter().map(show_event))),
        None => map_in_parallel(events, render_event).concat(),
    };
    Ok(anstream::stdout().write_all(text.as_bytes())?)
}
