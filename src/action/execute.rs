//! The steps of a rerun, in the owner's process. Each can be repeated, so recovery runs the same code.

use super::cancel::Cancellation;
use super::dependents::{RerunParent, has_array_dependent, plan_repairs};
use super::error::WorkerError;
use super::journal::Journal;
use super::plan::{Limits, SlurmState, get_limits_key};
use super::record::{Rerun, RerunRecord, ResourceChanges, RunId, Stage, format_selectors, is_held_by_requeue};
use super::resubmit::{OriginalSubmission, Resubmission, find_script_file};
use crate::config::SlurmSettings;
use crate::model::{Job, Phase, Seconds, State, Text, Timestamp};
use crate::parse::values::MIB;
use crate::slurm::{Commands, Coverage, ReportedError, Selection, SlurmError, collect_queue};
use crate::util::time::MINUTE;
use foldhash::HashSet;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// After this many changes, they are sent at half the rate that Slurm's `rl_enable` allows by default.
const BURST_COMMAND_COUNT: usize = 8;
const COMMAND_INTERVAL: Duration = Duration::from_secs(1);
/// Slurm's default `max_script_size`.
const MAX_SCRIPT_BYTES: u64 = 4 << 20;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct RerunReport {
    /// The reruns that took place.
    pub records: Vec<RerunRecord>,
    /// Why the others did not.
    pub error: Option<WorkerError>,
    /// The dependent jobs, by the id of the job that they depend on.
    pub repaired: Vec<(Text, Text)>,
    pub unrepaired: Vec<(Text, Text)>,
}

impl RerunReport {
    pub(super) fn add_result(&mut self, result: Result<Self, WorkerError>) {
        let other = result.unwrap_or_else(|error| Self { error: Some(error), ..Self::default() });
        self.records.extend(other.records);
        self.unrepaired.retain(|dependent| !other.repaired.contains(dependent));
        self.repaired.extend(other.repaired);
        self.unrepaired.extend(other.unrepaired);
        self.error = self.error.take().or(other.error);
    }
}

pub struct Executor {
    commands: Commands,
    user: Text,
    home: PathBuf,
    command_count: usize,
    report: RerunReport,
}

impl Executor {
    pub fn new(settings: SlurmSettings, user: Text, home: PathBuf) -> Self {
        let commands = Commands::new(settings, jiff::tz::TimeZone::UTC);
        Self { commands, user, home, command_count: 0, report: RerunReport::default() }
    }

    pub async fn query_state(&self, jobs: &[Job], needs_nodes: bool) -> Result<SlurmState, WorkerError> {
        let mut state = SlurmState { jobs: self.list_jobs().await?, ..SlurmState::default() };
        let ids: HashSet<_> = jobs.iter().map(|job| &job.id).collect();
        state.jobs.retain(|id, job| ids.contains(id) || job.submission.dependency.is_some());
        state.settings = self.commands.query_job_settings(&self.user).await?.into_iter().collect();
        for job in jobs.iter().map(|job| state.jobs.get(&job.id).unwrap_or(job)) {
            let key = get_limits_key(job);
            if state.limits.contains_key(&key) {
                continue;
            }
            let limits = self.commands.query_job_limits(job).await;
            let nodes = match &job.submission.partition {
                Some(partition) if needs_nodes => self.commands.list_partition_nodes(partition).await?,
                _ => Vec::new(),
            };
            state
                .limits
                .insert(key, Limits { max_memory: limits.max_memory_per_node, max_time: limits.max_time, nodes });
        }
        for record in Journal::read_records(&self.home)? {
            if ids.contains(&record.rerun.run.id) {
                state.records.entry(record.rerun.run.id.clone()).or_default().push(record);
            }
        }
        Ok(state)
    }

    pub async fn fetch_submission(&self, job: &Job) -> Result<OriginalSubmission, WorkerError> {
        let stored = self.commands.fetch_script(job).await;
        let mut original =
            OriginalSubmission { script: stored.text, submit_line: stored.submit_line, script_path: None };
        if original.script.is_none()
            && let Some(path) = find_script_file(job, original.submit_line.as_deref())
            && path.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.len() <= MAX_SCRIPT_BYTES)
        {
            original.script = std::fs::read_to_string(&path).ok();
            original.script_path = Some(path);
        }
        Ok(original)
    }

    pub async fn requeue_jobs(&mut self, mut reruns: Vec<Rerun>) -> Result<RerunReport, WorkerError> {
        let mut journal = Journal::open(&self.home)?;
        // Confirmed again under the lock, because `requeuehold` would kill a run that has started since the plan.
        let jobs = self.list_jobs().await?;
        let is_unchanged =
            |job: &Job, run: &RunId| job.state.get_phase() == Phase::Ended && RunId::from_job(job) == *run;
        let planned_runs: HashSet<_> = reruns.iter().map(|rerun| rerun.run.clone()).collect();
        reruns.retain(|rerun| jobs.get(&rerun.run.id).is_some_and(|job| is_unchanged(job, &rerun.run)));
        journal.add_records(&reruns, &Stage::Requeueing, jiff::Timestamp::now().into())?;
        let mut may_requeue_later = false;
        for selector in format_selectors(reruns.iter().map(|rerun| &rerun.run)) {
            if let Err(error) = self.run_scontrol(&["requeuehold", &selector]).await {
                may_requeue_later |= may_have_taken_effect(&error);
                self.report.error = Some(error.into());
            }
        }
        self.release_held_jobs(&mut journal).await?;
        if matches!(self.report.error, Some(WorkerError::Slurm(_))) && !may_requeue_later {
            // An open record would make a recovery release the owner's own later `requeuehold`.
            let is_refused =
                |record: &RerunRecord| record.stage == Stage::Requeueing && planned_runs.contains(&record.rerun.run);
            journal.records.retain(|record| !is_refused(record));
            let _ = journal.save_records();
        }
        // It includes what another watcher has just done.
        let is_done = |record: &RerunRecord| {
            matches!(record.stage, Stage::Released { .. }) && planned_runs.contains(&record.rerun.run)
        };
        self.report.records = journal.records.into_iter().filter(is_done).collect();
        if self.report.records.len() < planned_runs.len() {
            self.report.error.get_or_insert(WorkerError::JobChanged);
        }
        Ok(std::mem::take(&mut self.report))
    }

    pub async fn recover_reruns(&mut self) -> Result<RerunReport, WorkerError> {
        if Journal::read_records(&self.home)?.iter().any(|record| record.stage == Stage::Requeueing) {
            self.release_held_jobs(&mut Journal::open(&self.home)?).await?;
        }
        Ok(std::mem::take(&mut self.report))
    }

    pub async fn cancel_job(&self, cancellation: &Cancellation) -> Result<(), WorkerError> {
        // The listing has only this user's jobs, so an operator's rights in Slurm reach no other job.
        let jobs: Vec<_> = self.list_jobs().await?.into_values().collect();
        let selectors = cancellation.list_selectors(&jobs).ok_or(WorkerError::JobChanged)?;
        Ok(self.commands.cancel_jobs(&selectors).await?)
    }

    pub async fn submit_job(&mut self, submission: Resubmission) -> Result<RerunReport, WorkerError> {
        let Resubmission { mut reruns, arguments, script, .. } = submission;
        let mut journal = Journal::open(&self.home)?;
        let now = jiff::Timestamp::now().into();
        let runs: HashSet<_> = reruns.iter().map(|rerun| rerun.run.clone()).collect();
        if journal
            .records
            .iter()
            .any(|record| runs.contains(&record.rerun.run) && record.check_submission(now).is_err())
        {
            return Err(WorkerError::JobChanged);
        }
        journal.add_records(&reruns, &Stage::Submitting, now)?;
        for rerun in &mut reruns {
            preserve_logs(rerun);
        }
        let job_id = match self.commands.submit_script(&arguments, &script).await {
            Ok(job_id) => job_id,
            Err(error) if may_have_taken_effect(&error) => return Err(error.into()),
            Err(error) => {
                for rerun in &reruns {
                    for path in &rerun.logs {
                        let _ = std::fs::rename(rerun.get_preserved_path(path), path);
                    }
                }
                journal.remove_records(&reruns);
                journal.save_records()?;
                return Err(error.into());
            }
        };
        // The job exists now, so no later error may be reported as a failure to submit.
        let _ = journal.add_records(&reruns, &Stage::Submitted { job_id: job_id.clone() }, now);
        if let Ok(jobs) = self.list_jobs().await {
            self.repair_dependents(&reruns.iter().collect::<Vec<_>>(), Some(&job_id), &jobs).await;
        }
        self.report.records = journal.records.into_iter().filter(|record| runs.contains(&record.rerun.run)).collect();
        Ok(std::mem::take(&mut self.report))
    }

    /// Finishes every recorded requeue. After an error its record stays open, for a later recovery.
    async fn release_held_jobs(&mut self, journal: &mut Journal) -> Result<(), WorkerError> {
        let jobs = self.list_jobs().await?;
        let mut groups: BTreeMap<(Text, ResourceChanges), Vec<&mut RerunRecord>> = BTreeMap::new();
        for record in journal.records.iter_mut().filter(|record| record.stage == Stage::Requeueing) {
            let Some(job) = jobs.get(&record.rerun.run.id).filter(|job| record.is_next_run(job)) else { continue };
            if is_held_by_requeue(job) {
                preserve_logs(&mut record.rerun);
                groups
                    .entry((record.rerun.run.parent_id.clone(), record.rerun.changes.clone()))
                    .or_default()
                    .push(record);
            } else {
                record.stage = Stage::Released { update_error: None };
                self.report.records.push(record.clone());
            }
        }
        let held: Vec<_> = groups.values().flatten().map(|record| &record.rerun).collect();
        for reruns in held.chunk_by(|a, b| a.run.parent_id == b.run.parent_id) {
            self.repair_dependents(reruns, None, &jobs).await;
        }
        for ((_, changes), records) in groups {
            let reruns: Vec<_> = records.iter().map(|record| &record.rerun).collect();
            match self.update_and_release(&reruns, &changes).await {
                Ok(update_error) => {
                    for record in records {
                        record.stage = Stage::Released { update_error: update_error.clone() };
                        self.report.records.push(record.clone());
                    }
                }
                Err(error) => self.report.error = Some(WorkerError::StillHeld(error.to_string())),
            }
        }
        // If this fails, the next recovery finds the jobs released.
        let _ = journal.save_records();
        Ok(())
    }

    /// Returns Slurm's reason if it refuses `changes`. The jobs are released even then.
    async fn update_and_release(
        &mut self,
        reruns: &[&Rerun],
        changes: &ResourceChanges,
    ) -> Result<Option<String>, SlurmError> {
        let assignments = format_assignments(changes);
        let mut update_error = None;
        for selector in format_selectors(reruns.iter().map(|rerun| &rerun.run)) {
            let job_id = format!("JobId={selector}");
            let arguments: Vec<_> =
                ["update", &job_id].into_iter().chain(assignments.iter().map(String::as_str)).collect();
            match self.run_scontrol(&arguments).await {
                Err(error) if may_have_taken_effect(&error) => return Err(error),
                Err(error) => update_error = Some(error.to_string()),
                Ok(()) => {}
            }
            self.run_scontrol(&["release", &selector]).await?;
        }
        Ok(update_error)
    }

    /// `reruns` are of one job or array.
    async fn repair_dependents(&mut self, reruns: &[&Rerun], new_id: Option<&str>, jobs: &BTreeMap<Text, Job>) {
        let Some(first) = reruns.first() else { return };
        let id = &first.run.parent_id;
        let tasks = reruns.iter().filter_map(|rerun| rerun.run.task).collect();
        let may_have_purged_failures = has_array_dependent(id, jobs)
            && self.detect_purged_failures(&first.run, &tasks, jobs).await.unwrap_or(true);
        for (dependency, runs) in plan_repairs(&RerunParent { id, tasks, new_id, may_have_purged_failures }, jobs) {
            for selector in format_selectors(&runs) {
                let is_repaired = match &dependency {
                    Some(dependency) => self
                        .run_scontrol(&["update", &format!("JobId={selector}"), &format!("Dependency={dependency}")])
                        .await
                        .is_ok(),
                    None => false,
                };
                let list = if is_repaired { &mut self.report.repaired } else { &mut self.report.unrepaired };
                list.push((id.clone(), selector));
            }
        }
    }

    /// Whether the array of `run` may have a failed task that is neither in `rerun_tasks` nor in `jobs`.
    async fn detect_purged_failures(
        &self,
        run: &RunId,
        rerun_tasks: &BTreeSet<u32>,
        jobs: &BTreeMap<Text, Job>,
    ) -> Option<bool> {
        let Some(rows) = self.commands.query_sacct(Selection::Job(&run.parent_id)).await.ok()? else {
            let configuration = self.commands.query_configuration().await.ok()?;
            let min_job_age = Seconds(configuration.get("MinJobAge")?.split(' ').next()?.parse().ok()?);
            return Some(Timestamp::from(jiff::Timestamp::now()) - run.submit? >= min_job_age);
        };
        let is_rerun = |row: &Job| RunId::from_job(row).task.is_some_and(|task| rerun_tasks.contains(&task));
        let has_failed = |row: &&Job| row.state != State::Completed && row.outcome.superseded.is_none();
        Some(rows.iter().filter(has_failed).any(|row| !jobs.contains_key(&row.id) && !is_rerun(row)))
    }

    async fn list_jobs(&self) -> Result<BTreeMap<Text, Job>, SlurmError> {
        let selection = Selection::User(&self.user);
        match collect_queue(async |jobs| self.commands.query_squeue(selection, jobs).await).await? {
            (_, Coverage::Partial(error)) => Err(error),
            (jobs, Coverage::Complete) => {
                let own_jobs = jobs.into_iter().filter(|job| job.user.as_ref() == Some(&self.user));
                Ok(own_jobs.map(|job| (job.id.clone(), job)).collect())
            }
        }
    }

    async fn run_scontrol(&mut self, arguments: &[&str]) -> Result<(), SlurmError> {
        self.command_count += 1;
        if self.command_count > BURST_COMMAND_COUNT {
            tokio::time::sleep(COMMAND_INTERVAL).await;
        }
        self.commands.run_scontrol(arguments).await
    }
}

/// False if Slurm has definitely refused the request.
fn may_have_taken_effect(error: &SlurmError) -> bool {
    matches!(error, SlurmError::Timeout { .. }) || error.is_kind(ReportedError::Unreachable)
}

/// The arguments of `scontrol update`. `StartTime` shortens the requeue delay. Slurm kills a run that starts in the
/// second in which the previous run's credential was revoked.
fn format_assignments(changes: &ResourceChanges) -> Vec<String> {
    let mut assignments = vec!["StartTime=now+2".to_owned()];
    let per_cpu = changes.memory_per_cpu.map(|bytes| format!("MinMemoryCPU={}", (bytes / MIB).max(1)));
    assignments.extend(per_cpu.or(changes.memory.map(|bytes| format!("MinMemoryNode={}", bytes / MIB))));
    assignments.extend(changes.time_limit.map(|time| format!("TimeLimit={}", time / MINUTE)));
    assignments.extend(changes.excluded_nodes.iter().map(|nodes| format!("ExcNodeList={nodes}")));
    assignments
}

/// Renames the logs, so that the next run keeps their paths. Only the preserved ones remain in `rerun.logs`.
fn preserve_logs(rerun: &mut Rerun) {
    let mut logs = std::mem::take(&mut rerun.logs);
    logs.retain(|path| {
        let target = rerun.get_preserved_path(path);
        let is_file = Path::new(path).symlink_metadata().is_ok_and(|metadata| metadata.is_file());
        Path::new(&target).exists() || is_file && std::fs::rename(path, target).is_ok()
    });
    rerun.logs = logs;
}
