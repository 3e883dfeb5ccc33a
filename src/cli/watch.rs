//! `watch`.

use crate::config::{CaptureSettings, SourceSettings};
use crate::context::AppContext;
use crate::daemon::{self, WatchOptions};
use crate::source::capture::Pattern;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use std::path::{Path, PathBuf};

/// Follow jobs and send the messages that the rules select
///
/// Follows the PATHs, else the configured sources, else your own jobs in Slurm. With no rule at all it prints to the terminal.
/// SIGHUP reloads the configuration, and SIGTERM stops it cleanly.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  jobherald watch                            Follow your own jobs
  jobherald watch --once                     One poll, for cron or scrontab
  jobherald watch '/var/spool/captures/*'    Follow captures
  jobherald watch --dry-run                  See what would be sent")]
pub struct WatchArgs {
    /// Capture files, directories or globs, or - for standard input
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// On a source's first poll, also notify about its existing records
    #[arg(long)]
    from_start: bool,
    /// Poll once, deliver what is due, and exit: with 1 if something is still undelivered
    #[arg(long)]
    once: bool,
    /// Print what would be sent, without modifying the state directory
    #[arg(long)]
    dry_run: bool,
}

pub async fn run_watch(
    WatchArgs { paths, from_start, once, dry_run }: WatchArgs,
    context: AppContext,
) -> anyhow::Result<()> {
    // Each concurrent delivery needs a file descriptor.
    let _ = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, hard_limit)| setrlimit(Resource::RLIMIT_NOFILE, hard_limit.min(65_536), hard_limit));
    let to_source = |path: PathBuf| {
        let path = if path == Path::new("-") { path } else { Pattern::new(&path).path().into() };
        SourceSettings::Capture(CaptureSettings {
            path,
            cluster: context.config.settings.cluster.clone(),
            ..CaptureSettings::default()
        })
    };
    let sources = (!paths.is_empty()).then(|| paths.into_iter().map(to_source).collect());
    daemon::run_watcher(context, WatchOptions { sources, from_start, once, dry_run }).await
}
