//! `replay`.

use super::input;
use super::subscription_file::SubscriptionFile;
use crate::config::{Config, ConfigError};
use crate::context::AppContext;
use crate::deliver;
use crate::host;
use crate::inspect::ReadPurpose;
use crate::model::{Visibility, VisibleEvent};
use crate::parse::Item;
use crate::pipeline::{Pipeline, RoutedEvent};
use crate::render::{Message, MessageKind};
use crate::source::capture::{Pattern, find_decompressor};
use crate::track::SnapshotBatch;
use crate::util::parallel::map_in_parallel;
use crate::util::text;
use crate::util::values::UnknownName;
use anyhow::{Context, bail};
use indicatif::{ProgressBar, ProgressStyle};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use tokio::sync::mpsc;

/// Show the messages that captures would produce; send nothing and store nothing
#[derive(clap::Args)]
#[command(after_help = "Examples:
  jobherald replay captures/                        Every event, as its message would read
  jobherald replay captures/ --config site.toml     With the destinations that the rules select
  jobherald replay captures/ --as ops               What the notifier `ops` would be sent
  jobherald replay captures/ --digest --html        One digest of it all")]
pub struct ReplayArgs {
    /// Capture files, directories or globs, or - for standard input
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Print one JSON object per event
    #[arg(long, conflicts_with_all = ["notifier", "digest", "html"])]
    json: bool,
    /// Show each message in this notifier's format and wording
    #[arg(long = "as", value_name = "NOTIFIER", conflicts_with = "html")]
    notifier: Option<String>,
    /// Make one digest of all the events
    #[arg(long)]
    digest: bool,
    /// Print the HTML part of the mail
    #[arg(long)]
    html: bool,
}

pub async fn run_replay(args: ReplayArgs, mut context: AppContext) -> anyhow::Result<()> {
    if let Some(name) = args.notifier.as_deref().filter(|name| !context.config.rule_set.notifiers.contains_key(*name)) {
        let file = SubscriptionFile::open(context, false)?;
        let subscribed_notifiers = file.parse_subscription()?.rule_set.notifiers;
        context = file.context;
        let config = &mut context.config;
        let build_unknown_error = || {
            let known = config.rule_set.notifiers.keys().chain(subscribed_notifiers.keys());
            ConfigError::new(UnknownName::new("notifier", name, known).to_string())
        };
        let entry = subscribed_notifiers.get(name).cloned().ok_or_else(build_unknown_error)?;
        config.rule_set.notifiers.insert(name.into(), entry);
    }
    let context = Arc::new(context);
    let config = &context.config;
    let files = expand_paths(&args.paths)?;
    let progress = create_progress_bar(&files);
    // Parsing runs on a separate thread.
    let (sender, mut parsed) = mpsc::channel::<Vec<Item>>(2);
    let zone = config.zone.clone();
    let bar = progress.clone();
    let reader_task = tokio::task::spawn_blocking(move || {
        let send = |items, length| {
            bar.inc(length as u64);
            Ok(sender.blocking_send(items)?)
        };
        files
            .iter()
            .filter_map(|path| input::read_records(path, &zone, send).err())
            .map(|error| format!("{error:#}"))
            .collect::<Vec<_>>()
    });

    let mut pipeline = Pipeline::new(context.clone(), ReadPurpose::Show, []);
    let mut digest_events = Vec::new();
    let mut has_events = false;
    while let Some(items) = parsed.recv().await {
        let snapshots = SnapshotBatch { items, cluster: config.settings.cluster.clone(), ..SnapshotBatch::default() };
        let mut routed = pipeline.process_batch(snapshots, context.clock.now()).await;
        for invalid in pipeline.subscriptions.take_changes().1 {
            let (user, error) = (text::sanitize_text(&invalid.user), text::sanitize_text(&invalid.error));
            tracing::warn!("the subscription of {user} is invalid and was not applied: {error}");
        }
        pipeline.discard_changes();
        routed.retain(|routed| !routed.transition.is_repeat);
        has_events |= !routed.is_empty();
        if args.digest {
            digest_events.extend(routed.into_iter().map(|routed| apply_visibility(routed, &args, config)));
        } else if args.json {
            let format_line = |routed: RoutedEvent| Ok(text::to_safe_json(&routed.transition.event.to_json())? + "\n");
            let lines: serde_json::Result<String> = map_in_parallel(routed, format_line).into_iter().collect();
            print_text(&mut std::io::stdout(), &lines?, &progress)?;
        } else {
            let texts = map_in_parallel(routed, |routed| format_event(routed, &args, &context));
            print_text(&mut anstream::stdout(), &texts.concat(), &progress)?;
        }
    }
    progress.finish_and_clear();
    if let Some((from, to)) =
        digest_events.iter().map(|event| event.at).min().zip(digest_events.iter().map(|event| event.at).max())
    {
        let message = Message::new("digest".into(), MessageKind::Digest { from, to }, digest_events.into_iter());
        print_text(&mut anstream::stdout(), &render_message(&message, &args, &context), &progress)?;
    }
    let read_errors = reader_task.await?;
    if read_errors.is_empty() && !has_events && !args.json {
        tracing::info!("these records produce no event; `jobherald why --record` explains their current state");
    }
    if read_errors.is_empty() { Ok(()) } else { bail!(read_errors.join("\nerror: ")) }
}

fn print_text(out: &mut impl Write, text: &str, progress: &ProgressBar) -> std::io::Result<()> {
    if text.is_empty() {
        return Ok(());
    }
    progress.suspend(|| out.write_all(text.as_bytes()).and_then(|()| out.flush()))
}

/// Sorts the files of each directory or glob by mtime, so that a rotated file precedes its successor.
fn expand_paths(paths: &[PathBuf]) -> anyhow::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in paths {
        let is_single_file = path == Path::new("-") || (path.exists() && !path.is_dir());
        let mut found = if is_single_file {
            Vec::new()
        } else {
            Pattern::new(path).list_files(|_| false).with_context(|| format!("cannot read {}", path.display()))?
        };
        let entries = path.read_dir().into_iter().flatten().flatten();
        let compressed_count = entries.filter(|entry| find_decompressor(&entry.path()).is_some()).count();
        if compressed_count > 0 {
            tracing::warn!("{}: left out {}", path.display(), text::format_count(compressed_count, "compressed file"));
        }
        if found.is_empty() && path.is_dir() {
            bail!("{} holds no file", path.display());
        }
        found.sort_by_cached_key(|path| path.metadata().and_then(|file| file.modified()).ok());
        files.extend(if found.is_empty() { vec![path.clone()] } else { found });
    }
    Ok(files)
}

/// Drawn only on a terminal, and only for input larger than 64 MiB.
fn create_progress_bar(files: &[PathBuf]) -> ProgressBar {
    let total: u64 = files.iter().filter_map(|path| path.metadata().ok()).map(|file| file.len()).sum();
    if total <= 64 << 20 {
        return ProgressBar::hidden();
    }
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {eta} left").ok();
    style.map_or_else(ProgressBar::hidden, |style| ProgressBar::new(total).with_style(style))
}

/// Terminal output is private. With `--as`, the visibility is the route's, or else depends on the job's owner.
fn apply_visibility(
    RoutedEvent { transition, routing, .. }: RoutedEvent,
    args: &ReplayArgs,
    config: &Config,
) -> VisibleEvent {
    let event = transition.event;
    let visibility = args.notifier.as_deref().map_or(Visibility::Private, |name| {
        match routing.routes.iter().find(|route| route.notifier == name && route.defined_by.is_none()) {
            Some(route) => route.visibility,
            None if name == crate::config::OWNER || event.job.user.as_ref() == Some(&config.user) => {
                Visibility::Private
            }
            None => Visibility::Public,
        }
    });
    event.with_visibility(visibility)
}

fn render_message(message: &Message, args: &ReplayArgs, context: &AppContext) -> String {
    match args.notifier.as_deref().and_then(|name| context.config.rule_set.notifiers.get(name)) {
        Some(entry) => entry.notifier.render_preview(message, &context.renderer),
        None if args.html => context.renderer.render_html(message),
        None => context.renderer.render_text(message, host::is_stdout_coloured()),
    }
}

fn format_event(routed: RoutedEvent, args: &ReplayArgs, context: &AppContext) -> String {
    let mut destinations: Vec<String> = Vec::new();
    for route in &routed.routing.routes {
        let digest = if let crate::model::GroupingPolicy::Digest(schedule, _) = route.grouping {
            format!(" in its digest, {schedule}")
        } else {
            String::new()
        };
        let destination = format!("{}{digest}", deliver::format_destination(&route.notifier, &route.recipient.target));
        if !destinations.contains(&destination) {
            destinations.push(destination);
        }
    }
    let lists_destinations = !routed.has_no_rules && !args.html && args.notifier.is_none();
    let event = apply_visibility(routed, args, &context.config);
    let message = Message::new(event.id.clone(), MessageKind::Single, std::iter::once(event));
    let mut output = render_message(&message, args, context);
    output.truncate(output.trim_end().len());
    if lists_destinations && destinations.is_empty() {
        output += "\nTo: nobody (no rule matches)";
    } else if lists_destinations {
        output.extend(["\nTo: ", &text::sanitize_text(&destinations.join(", "))]);
    }
    output + "\n\n"
}
