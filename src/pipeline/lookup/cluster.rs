//! Queries the controller and accounting.

use super::explain::{build_current_event, explain_with_scripts};
use crate::config::{SlurmSettings, SourceSettings};
use crate::context::AppContext;
use crate::host::Clock;
use crate::inspect::ScriptAccess;
use crate::model::{Advice, AdviceKind, Event, EventKind, Job, Phase, Snapshot, State, Text};
use crate::parse::{self, Item};
use crate::slurm::{self, Cluster, Commands, DetailsRequest, Priority, ReportedError, Selection, SlurmError};
use crate::util::text::quote_code;
use crate::util::values::List;
use crate::{diagnose, track};
use foldhash::HashSet;
use std::sync::Arc;

#[derive(Debug, thiserror::Error)]
pub enum LookupError {
    #[error(
        "Slurm knows no job {id}{on_cluster}: neither the controller nor accounting has it. Check the id, or name another cluster with -M"
    )]
    UnknownJob { id: String, on_cluster: String },
    #[error(
        "Slurm knows no job {id}. Without accounting it forgets a job minutes after its end: try `jobherald why --log` on its output"
    )]
    UnknownWithoutAccounting { id: String },
    #[error("the controller knows no such job, and {0}")]
    Accounting(SlurmError),
    #[error(transparent)]
    Controller(SlurmError),
}

/// Each job's latest run, merged from the controller and accounting.
pub(super) struct MergedRecords {
    pub(super) jobs: Vec<Job>,
    /// The ids that the controller has. `None` if it did not respond.
    queued_ids: Option<HashSet<Text>>,
    pub(super) has_accounting: bool,
}

pub struct ClusterClient {
    pub commands: Arc<Commands>,
    pub cluster: Option<Text>,
    settings: SlurmSettings,
    pub(super) clock: Clock,
}

impl ClusterClient {
    /// The clusters in `names`, else in `SLURM_CLUSTERS`, else those of the first `slurm` source, else the local one.
    pub async fn select_clusters(names: &[String], context: &AppContext) -> anyhow::Result<Vec<Self>> {
        let mut sources: Vec<_> = context
            .config
            .sources
            .iter()
            .filter_map(|source| if let SourceSettings::Slurm(slurm) = source { Some(slurm.clone()) } else { None })
            .collect();
        if sources.is_empty() {
            sources
                .push(SlurmSettings { cluster: context.config.settings.cluster.clone(), ..SlurmSettings::default() });
        }
        let first = sources[0].clone();
        let mut names = match names {
            [] => SlurmSettings { clusters: None, ..first.clone() }.get_environment_clusters(),
            names => names.to_vec(),
        };
        if names.iter().any(|name| name.eq_ignore_ascii_case(SlurmSettings::ALL_CLUSTERS)) {
            names = Self::new(first.clone(), context).commands.list_clusters().await?;
        } else if names.is_empty() {
            names = first.clusters.as_deref().unwrap_or_default().to_vec();
        }
        if names.is_empty() {
            return Ok(vec![Self::new(first, context)]);
        }
        let select = |name: &String| {
            let has_name = |source: &&SlurmSettings| {
                [&source.cluster, &source.target_cluster]
                    .into_iter()
                    .flatten()
                    .any(|known| known.eq_ignore_ascii_case(name))
            };
            let unconfigured =
                || SlurmSettings { cluster: Some(name.into()), target_cluster: Some(name.into()), ..first.clone() };
            Self::new(sources.iter().find(has_name).cloned().unwrap_or_else(unconfigured), context)
        };
        Ok(names.iter().map(select).collect())
    }

    fn new(settings: SlurmSettings, context: &AppContext) -> Self {
        Self {
            cluster: settings.cluster.clone(),
            commands: Arc::new(Commands::new(
                SlurmSettings { users: None, accounts: None, ..settings.clone() },
                context.config.zone.clone(),
            )),
            settings,
            clock: context.clock.clone(),
        }
    }

    /// Makes searches list the jobs of `user`, instead of the caller's.
    pub fn set_user(&mut self, user: &str, context: &AppContext) {
        let settings =
            SlurmSettings { users: Some(List(vec![user.to_owned()])), accounts: None, ..self.settings.clone() };
        self.commands = Arc::new(Commands::new(settings, context.config.zone.clone()));
    }

    /// Adds what only scontrol and sstat print. Their errors are ignored.
    async fn add_details(&self, job: &mut Job) {
        if job.state == State::Running {
            job.usage.sampled_memory = self.commands.query_memory(std::slice::from_ref(&job.id)).await.remove(&job.id);
        } else if matches!(job.state, State::Pending | State::Cancelled) {
            let request = DetailsRequest::new(job, Priority::Urgent, self.clock.now());
            for details in self.commands.query_details(&[request]).await.found.values() {
                details.add_to(job);
            }
        }
    }

    pub(super) async fn query_queue(&self, selection: Selection<'_>) -> Result<Vec<Job>, SlurmError> {
        match slurm::collect_queue(async |jobs| self.commands.query_squeue(selection, jobs).await).await {
            Err(error) if error.is_kind(ReportedError::UnknownJob) => Ok(Vec::new()),
            result => result.map(|(jobs, _)| jobs),
        }
    }

    /// Tolerates the failure of one query if the other returned a job.
    pub(super) async fn merge_records(
        &self,
        queue: Result<Vec<Job>, SlurmError>,
        rows: Result<Option<Vec<Job>>, SlurmError>,
    ) -> Result<MergedRecords, LookupError> {
        match (&queue, &rows) {
            (Err(error), Ok(Some(rows))) if !rows.is_empty() => {
                tracing::warn!("{error}; this is from accounting alone")
            }
            (Err(error), _) => return Err(LookupError::Controller(error.clone())),
            (Ok(queue), Err(error)) if queue.is_empty() => return Err(LookupError::Accounting(error.clone())),
            (Ok(_), Err(error)) => tracing::warn!("{error}; this is from the controller alone"),
            (Ok(_), Ok(_)) => {}
        }
        let has_accounting = matches!(rows, Ok(Some(_)));
        let queued_ids = queue.as_ref().ok().map(|queue| queue.iter().map(|job| job.id.clone()).collect());
        let listed = queued_ids.clone().unwrap_or_default();
        let mut rows = rows.ok().flatten().unwrap_or_default();
        slurm::fetch_exact_exit_codes(&*self.commands, &mut rows, &listed).await;
        let mut jobs = slurm::merge_accounting(queue.unwrap_or_default(), rows, &listed, self.clock.now());
        let mut seen = HashSet::default();
        jobs.reverse();
        jobs.retain(|job| seen.insert(track::get_run_key(job)));
        jobs.sort_by_key(|job| {
            job.array_task_id.as_ref().and_then(|task| task.parse::<u32>().ok()).unwrap_or(u32::MAX)
        });
        Ok(MergedRecords { jobs, queued_ids, has_accounting })
    }

    /// The diagnosed event of a job, or one for each task of an array.
    pub async fn explain_job(&self, id: &str, context: &AppContext) -> Result<Vec<Event>, LookupError> {
        let selection = Selection::Job(id.split('+').next().unwrap_or(id));
        let (queue, rows) = tokio::join!(self.query_queue(selection), self.commands.query_sacct(selection));
        let MergedRecords { mut jobs, queued_ids, has_accounting } = self.merge_records(queue, rows).await?;
        // Queried for a task, or for a task's own id, Slurm may return its siblings too.
        if let Some((_, task)) = id.split_once('_') {
            jobs.retain(|job| {
                job.array_task_id
                    .iter()
                    .flat_map(|tasks| crate::model::indices::expand_indices(tasks))
                    .any(|index| index.to_string() == task)
            });
            jobs.truncate(1);
        }
        if jobs.is_empty() {
            let id = id.into();
            let on_cluster = self.cluster.as_ref().map_or_else(String::new, |name| format!(" on cluster {name}"));
            return Err(match has_accounting {
                true => LookupError::UnknownJob { id, on_cluster },
                false => LookupError::UnknownWithoutAccounting { id },
            });
        }
        if let [job] = &mut jobs[..] {
            self.add_details(job).await;
        }
        slurm::resolve_canceller_names(&mut jobs).await;
        self.commands.add_queue_facts(&mut jobs, self.clock.now()).await;

        let has_leader = jobs.iter().any(|job| !job.is_component());
        let build_item = |job| {
            Item::from(Snapshot {
                at: self.clock.now(),
                is_dated: true,
                job: Job { cluster: self.cluster.clone(), ..job },
            })
        };
        let mut items: Vec<_> = jobs.into_iter().map(build_item).collect();
        track::join_components(&mut items);
        let (stale, current): (Vec<_>, Vec<_>) = parse::iter_snapshots(&mut items)
            .filter(|snapshot| !(has_leader && snapshot.job.is_component()))
            .map(|snapshot| snapshot.clone())
            .partition(|snapshot| queued_ids.as_ref().is_some_and(|ids| is_stale_row(&snapshot.job, ids)));
        let scripts = ScriptAccess::from_commands(self.cluster.clone(), self.commands.clone());
        let mut events = explain_with_scripts(current, scripts, context).await;
        events.extend(stale.into_iter().map(explain_stale_row));
        Ok(events)
    }
}

/// Whether accounting shows a job as unfinished that the controller does not have. Slurm calls it a runaway job.
fn is_stale_row(job: &Job, queued_ids: &HashSet<Text>) -> bool {
    (job.state.get_phase() != Phase::Ended || job.outcome.superseded.is_some()) && !queued_ids.contains(&job.id)
}

fn explain_stale_row(mut snapshot: Snapshot) -> Event {
    // Accounting counts a running job's time up to now.
    if snapshot.job.times.end.is_none() {
        snapshot.job.times.run_time = None;
    }
    let text = format!(
        "Accounting still shows it as {}, but the controller no longer has it. An administrator can close the record with {}.",
        quote_code(snapshot.job.state.as_str()),
        quote_code("sacctmgr show runawayjobs")
    );
    let mut event = Event { kind: EventKind::Lost, ..build_current_event(snapshot) };
    diagnose::diagnose_event(&mut event, None, None);
    event.advice.push(Advice { kind: AdviceKind::History, text });
    event
}
