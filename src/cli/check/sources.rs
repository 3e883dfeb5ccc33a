//! Polls each source once.

use super::{CheckReport, slurm};
use crate::cli::keep_alive::WatcherStatus;
use crate::config::{CaptureSettings, Config, SourceSettings};
use crate::context::AppContext;
use crate::model::{Job, Phase, Seconds};
use crate::parse::{CaptureReader, Item, ReaderCheckpoint};
use crate::slurm::{Coverage, SlurmError, collect_queue};
use crate::source::ClusterConnection;
use crate::source::capture::Pattern;
use crate::util::text::format_count;
use crate::util::time::MINUTE;
use std::io::Read;
use std::path::{Path, PathBuf};

/// Returns the jobs that the sources listed.
pub async fn check_sources(report: &mut CheckReport, context: &AppContext, watcher: &WatcherStatus) -> Vec<Job> {
    let config = &context.config;
    let mut jobs = Vec::new();
    for source in config.list_effective_sources() {
        let result = match &source {
            SourceSettings::Capture(capture) => check_captures(report, &source.get_name(), capture, config),
            _ => check_cluster(report, &source, context, watcher).await,
        };
        match result {
            Ok(listed_jobs) => jobs.extend(listed_jobs),
            Err(error) => report.add_failure(format!("{}: {error}", source.get_name()), error.get_remedy(&source)),
        }
    }
    jobs
}

#[derive(Debug, thiserror::Error)]
enum SourceCheckError {
    #[error("{0:#}")]
    Connect(anyhow::Error),
    #[error(transparent)]
    ListQueue(#[from] SlurmError),
    #[error("{0}")]
    ListFiles(anyhow::Error),
    #[error("cannot read {}: {source}", path.display())]
    ReadFile { path: PathBuf, source: std::io::Error },
}

impl SourceCheckError {
    fn get_remedy(&self, source: &SourceSettings) -> &'static str {
        match self {
            Self::Connect(_) => "",
            Self::ListQueue(_) if matches!(source, SourceSettings::Rest(_)) => {
                "Check its `url` and `token`, and that slurmrestd is running."
            }
            Self::ListQueue(SlurmError::CommandNotFound { .. }) => {
                "On many clusters `module load slurm` puts them there."
            }
            Self::ListQueue(_) => {
                "`squeue` must work here for this user: check SLURM_CONF or `slurm_conf`, munge, and `scontrol ping`."
            }
            Self::ListFiles(_) | Self::ReadFile { .. } => "Let the watcher's user read it.",
        }
    }
}

type SourceResult = Result<Vec<Job>, SourceCheckError>;

async fn check_cluster(
    report: &mut CheckReport,
    source: &SourceSettings,
    context: &AppContext,
    watcher: &WatcherStatus,
) -> SourceResult {
    let config = &context.config;
    let connection =
        crate::source::connect_cluster(source, config, &context.clock).map_err(SourceCheckError::Connect)?;
    let Some(ClusterConnection { cluster, interval, .. }) = connection else { return Ok(Vec::new()) };
    let (jobs, coverage) = collect_queue(async |jobs| cluster.list_queue(jobs).await).await?;
    let name = source.get_name();
    let now = context.clock.now();
    // The controller also lists the jobs that ended within MinJobAge.
    let scope = source.get_scope();
    let is_queued = |job: &&Job| {
        job.state.get_phase() != Phase::Ended && scope.as_ref().is_none_or(|scope| scope.contains_job(job))
    };
    report.add_success(format!(
        "{name}: {} in the queue",
        format_count(jobs.iter().filter(is_queued).map(Job::count_tasks).sum(), "job")
    ));
    if let Coverage::Partial(error) = coverage {
        report.add_warning(format!("{name}: {error}"), "Some jobs may be missing from the listing.");
    }
    const CONSEQUENCE: &str =
        "a job that ends while no watcher runs is reported as `lost`, and nobody knows who cancelled one.";
    match cluster.query_ended(now - MINUTE, now).await {
        Ok(Some(_)) => report.add_success(format!("{name}: accounting responds")),
        Ok(None) => report.add_warning(
            format!("{name}: there is no accounting"),
            format!("Without it, {CONSEQUENCE}\nKeep the watcher running, or have the site set up slurmdbd."),
        ),
        Err(error) => report.add_failure(
            format!("{name}: accounting: {error}"),
            format!("Check slurmdbd. Until it responds, {CONSEQUENCE}"),
        ),
    }
    if let SourceSettings::Slurm(settings) = source {
        let last_poll_age =
            if let WatcherStatus::Periodic { poll_age, .. } = watcher { *poll_age } else { Seconds::ZERO };
        slurm::check_slurm_conf(report, source, settings, &jobs, (interval.into(), last_poll_age), config).await;
    }
    Ok(jobs)
}

fn check_captures(report: &mut CheckReport, name: &str, capture: &CaptureSettings, config: &Config) -> SourceResult {
    const SAMPLE_BYTES: u64 = 4 << 20;
    if capture.path == Path::new("-") {
        return Ok(Vec::new());
    }
    let files =
        Pattern::new(&capture.path).list_files(|_| false).map_err(|error| SourceCheckError::ListFiles(error.into()))?;
    let non_empty = files.iter().filter_map(|path| Some((path.metadata().ok().filter(|file| file.len() > 0)?, path)));
    let Some((_, newest)) = non_empty.max_by_key(|(file, _)| file.modified().ok()) else {
        report.add_warning(
            format!("{name}: nothing is there yet"),
            "Check `path`, and what is to write there. The watcher will wait for it.",
        );
        return Ok(Vec::new());
    };
    let mut bytes = Vec::new();
    let mut items = Vec::new();
    std::fs::File::open(newest)
        .and_then(|file| file.take(SAMPLE_BYTES).read_to_end(&mut bytes))
        .map_err(|source| SourceCheckError::ReadFile { path: newest.clone(), source })?;
    let mut reader = CaptureReader::new(ReaderCheckpoint::default(), config.zone.clone());
    reader.push_bytes(&bytes, &mut items);
    reader.finish_stream(&mut items);
    let to_job = |item| if let Item::Snapshot(snapshot) = item { Some(snapshot.job) } else { None };
    let jobs: Vec<_> = items.into_iter().filter_map(to_job).collect();
    if jobs.is_empty() {
        report.add_warning(
            format!("{name}: {} holds no job's record", newest.display()),
            "A capture is the output of `scontrol show job`.",
        );
    } else {
        report.add_success(format!("{name}: {}, and the newest holds records", format_count(files.len(), "file")));
    }
    Ok(jobs)
}
