//! Builds a [`Source`] from its settings.

use super::capture::{self, Pattern, Position};
use super::slurm::{CaptureVerifier, Poller, SampledResources, spool};
use super::{Cursor, Source, SourceContext, SourceState};
use crate::config::{CaptureSettings, Config, RestSettings, Scope, Site, SlurmSettings, SourceSettings, Users};
use crate::host::Clock;
use crate::model::Text;
use crate::slurm::{Cluster, Commands, Details, Rest};
use crate::track::Tracker;
use crate::util::interner::Interner;
use foldhash::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use tokio::task::JoinSet;

const DEFAULT_POLL_INTERVAL: Duration = Duration::from_secs(30);

/// The stored state that a source resumes from.
pub struct ResumeState<'a> {
    /// The states of all sources, including removed ones.
    pub states: Vec<&'a SourceState>,
    pub tracker: &'a Tracker,
    pub file_positions: Vec<(Text, Position)>,
    /// Whether any rule needs the memory usage of running jobs.
    pub sampled_resources: SampledResources,
    /// A dry run leaves MailProg's spool for the real watcher.
    pub is_dry_run: bool,
}

/// The client of a polled source.
pub struct ClusterConnection {
    pub cluster: Box<dyn Cluster>,
    /// The users and accounts whose jobs it queries.
    pub scope: Scope,
    pub interval: Duration,
}

impl ClusterConnection {
    fn from_commands(settings: &SlurmSettings, config: &Config) -> Self {
        Self {
            cluster: Box::new(Commands::new(settings.clone(), config.zone.clone())),
            scope: Scope::new(settings.users.as_ref(), settings.accounts.as_ref()),
            interval: settings.interval.map_or(DEFAULT_POLL_INTERVAL, |span| span.0.to_duration()),
        }
    }

    fn from_rest(settings: &RestSettings, config: &Config, clock: &Clock) -> anyhow::Result<Self> {
        Ok(Self {
            cluster: Box::new(Rest::new(
                settings.clone(),
                &config.get_network_settings(),
                config.zone.clone(),
                clock.clone(),
            )?),
            scope: Scope::new(settings.users.as_ref(), settings.accounts.as_ref()),
            interval: settings.interval.map_or(DEFAULT_POLL_INTERVAL, |span| span.0.to_duration()),
        })
    }
}

pub fn build_source(
    settings: &SourceSettings,
    config: &Config,
    clock: &Clock,
    resume: ResumeState,
) -> anyhow::Result<Box<dyn Source>> {
    let ClusterConnection { cluster, scope, interval } = match settings {
        SourceSettings::Capture(capture) => {
            let verifier =
                (capture.verify != Some(false)).then(|| CaptureVerifier::new(capture, config, clock.clone()));
            return Ok(Box::new(CaptureSource {
                settings: capture.clone(),
                verifier,
                positions: resume.file_positions,
            }));
        }
        SourceSettings::Slurm(slurm) => ClusterConnection::from_commands(slurm, config),
        SourceSettings::Rest(rest) => ClusterConnection::from_rest(rest, config, clock)?,
    };
    let mut interner = Interner::default();
    let mut details = HashMap::default();
    let mut live_ids = HashSet::default();
    for run in resume.tracker.iter_runs().filter(|run| run.job.cluster.as_ref() == settings.get_cluster()) {
        let job = &run.job;
        if job.mail.as_ref().is_some_and(|mail| mail.confirmed) {
            details.insert(job.get_parent_id().clone(), interner.intern_value(Details::from_job(job)));
        }
        if run.is_live() && scope.contains_job(job) {
            live_ids.insert(job.id.clone());
        }
    }
    Ok(Box::new(SlurmSource {
        spool_directory: if resume.is_dry_run { None } else { find_mail_spool(settings, &scope, config) },
        previous_sources: list_previous_sources(settings, &resume.states),
        details,
        live_ids,
        sampled_resources: resume.sampled_resources,
        cluster,
        scope,
        interval,
    }))
}

/// Returns `None` for a capture source.
pub fn connect_cluster(
    settings: &SourceSettings,
    config: &Config,
    clock: &Clock,
) -> anyhow::Result<Option<ClusterConnection>> {
    match settings {
        SourceSettings::Capture(_) => Ok(None),
        SourceSettings::Slurm(slurm) => Ok(Some(ClusterConnection::from_commands(slurm, config))),
        SourceSettings::Rest(rest) => ClusterConnection::from_rest(rest, config, clock).map(Some),
    }
}

/// The site's default spool belongs to a source that watches all of the local cluster.
fn find_mail_spool(settings: &SourceSettings, scope: &Scope, config: &Config) -> Option<PathBuf> {
    let SourceSettings::Slurm(slurm) = settings else { return None };
    let is_whole_site = scope.users == Users::All && scope.accounts.is_empty() && slurm.slurm_conf.is_none();
    let default = Site::get_mail_spool(config.site.as_ref());
    let directory =
        slurm.mail_spool.clone().or_else(|| (is_whole_site && default.read_dir().is_ok()).then_some(default))?;
    if let Some(error) = spool::find_permission_error(&directory) {
        tracing::warn!("{error}");
    }
    Some(directory)
}

/// How far other sources have read this one's cluster, so that editing its users or accounts skips no job.
fn list_previous_sources(settings: &SourceSettings, states: &[&SourceState]) -> Vec<(Scope, Cursor)> {
    let get_progress = |state: &&SourceState| {
        let (scope, cluster) = state.scope.as_ref()?;
        if cluster.as_ref() == settings.get_cluster() { Some((scope.clone(), state.cursor.clone()?)) } else { None }
    };
    states.iter().filter_map(get_progress).collect()
}

struct CaptureSource {
    settings: CaptureSettings,
    verifier: Option<CaptureVerifier>,
    positions: Vec<(Text, Position)>,
}

impl Source for CaptureSource {
    fn spawn_tasks(self: Box<Self>, mut context: SourceContext, tasks: &mut JoinSet<()>) -> std::io::Result<()> {
        let Self { settings, verifier, positions } = *self;
        if let Some(verifier) = verifier {
            let (sender, forward) = verifier.intercept_batches(context.batches);
            context.batches = sender;
            tasks.spawn(forward);
        }
        if settings.path == *"-" {
            tasks.spawn(capture::follow_stdin(context));
            return Ok(());
        }
        let pattern = Pattern::new(&settings.path);
        let follow = move || capture::follow_files(pattern, positions, context);
        std::thread::Builder::new().name("capture".into()).spawn(follow).map(drop)
    }
}

struct SlurmSource {
    cluster: Box<dyn Cluster>,
    scope: Scope,
    interval: Duration,
    previous_sources: Vec<(Scope, Cursor)>,
    spool_directory: Option<PathBuf>,
    details: HashMap<Text, Arc<Details>>,
    live_ids: HashSet<Text>,
    sampled_resources: SampledResources,
}

impl Source for SlurmSource {
    fn spawn_tasks(self: Box<Self>, context: SourceContext, tasks: &mut JoinSet<()>) -> std::io::Result<()> {
        let Self { cluster, scope, interval, previous_sources, spool_directory, details, live_ids, sampled_resources } =
            *self;
        let poller = Poller {
            cluster,
            scope,
            previous_sources,
            interval,
            spool_directory,
            details,
            live_ids,
            sampled_resources,
            context,
        };
        tasks.spawn(poller.run_poll_loop());
        Ok(())
    }
}
