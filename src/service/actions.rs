//! A rerun or cancellation that a watcher runs on its owner's request.

use super::action_log::{ActionKind, ActionRecord};
use super::own_jobs::{JobError, JobTarget, OwnJobs};
use crate::action::{self, Cancellation, OwnerClient, Refusal, RerunOptions, RerunPlan, RunMarker};
use crate::model::{Event, Phase, Text, Trust};
use crate::pipeline::lookup::LookupError;
use crate::store::Durability;
use crate::util::text::{format_count, format_duration, quote_code};

#[derive(Debug, thiserror::Error)]
pub enum ActionError {
    #[error("This site does not let the watcher act on jobs (`allow_actions = false`).")]
    Forbidden,
    #[error("Job {} has changed since that message, so nothing was done. `why {}` shows its state.", quote_code(.0), .0)]
    Stale(String),
    #[error("You have a job {} on several clusters: name one with `-M`.", quote_code(.0))]
    Ambiguous(String),
    #[error("Cannot {kind} job {}: {refusal}.", quote_code(.job))]
    Refused { kind: ActionKind, job: String, refusal: Refusal },
    #[error(transparent)]
    Job(#[from] JobError),
}

enum Steps {
    Rerun(Box<RerunPlan>),
    Cancel { cancellation: Cancellation, description: String },
}

/// Slurm's state is confirmed again when it is executed.
pub struct PlannedAction {
    job: String,
    user: Text,
    client: OwnerClient,
    steps: Steps,
}

pub struct ActionResult {
    /// Public.
    pub summary: String,
    /// Private.
    pub notes: Vec<String>,
}

impl PlannedAction {
    fn get_kind(&self) -> ActionKind {
        match self.steps {
            Steps::Rerun(_) => ActionKind::Rerun,
            Steps::Cancel { .. } => ActionKind::Cancel,
        }
    }

    /// Whether it may differ too much from what a button's label says to run without a question.
    pub fn needs_review(&self) -> bool {
        matches!(&self.steps, Steps::Rerun(plan) if plan.has_unknown_arguments())
    }

    /// The text is private.
    pub fn describe_steps(&self) -> Vec<String> {
        match &self.steps {
            Steps::Rerun(plan) => action::describe_plan(plan),
            Steps::Cancel { description, .. } => vec![description.clone()],
        }
    }

    async fn run_steps(self) -> Result<ActionResult, Refusal> {
        match self.steps {
            Steps::Rerun(plan) => {
                let mut notes = action::list_differences(&plan);
                let report = self.client.execute_plan(*plan).await;
                match &report.error {
                    Some(error) if report.records.is_empty() => return Err(error.clone().into()),
                    Some(error) => notes.insert(0, format!("The rerun did not complete: {error}.")),
                    None => {}
                }
                Ok(ActionResult { summary: action::summarize_report(&report), notes })
            }
            Steps::Cancel { cancellation, .. } => {
                self.client.cancel_job(cancellation).await?;
                Ok(ActionResult { summary: format!("Cancelled job {}.", quote_code(&self.job)), notes: Vec::new() })
            }
        }
    }
}

impl OwnJobs {
    /// Changes nothing.
    pub async fn plan_action(
        &self,
        kind: ActionKind,
        target: &JobTarget,
        options: &RerunOptions,
    ) -> Result<PlannedAction, ActionError> {
        let config = &self.context.config;
        let events = self.load_current_events(target).await?;
        if !config.allows_actions() {
            return Err(ActionError::Forbidden);
        }
        let is_expected = |event: &Event| {
            target.run.as_ref().is_none_or(|run| run.matches_job(&event.job))
                && (!target.is_pending || event.job.state.get_phase() == Phase::Pending)
        };
        if !events.iter().any(is_expected) {
            return Err(ActionError::Stale(target.id.clone()));
        }
        let refuse = |refusal| ActionError::Refused { kind, job: target.id.clone(), refusal };
        let cluster = events[0].job.cluster.as_ref();
        let client = OwnerClient::for_watcher(&self.accounts, &self.user, cluster, config).await.map_err(refuse)?;
        let steps = match kind {
            ActionKind::Rerun => Steps::Rerun(
                client.plan_rerun(&events, options, self.context.clock.now()).await.map_err(refuse)?.into(),
            ),
            ActionKind::Cancel => Steps::Cancel {
                cancellation: Cancellation::new(&target.id, &events, target.is_pending).map_err(refuse)?,
                description: describe_cancellation(&target.id, &events),
            },
        };
        Ok(PlannedAction { job: target.id.clone(), user: self.user.clone(), client, steps })
    }

    /// The request is recorded first, so that `history` shows it even after a crash.
    pub async fn execute_action(&self, action: PlannedAction, origin: &str) -> Result<ActionResult, ActionError> {
        let kind = action.get_kind();
        let job = action.job.clone();
        if action.user != self.user {
            return Err(JobError::NotOwn(job).into());
        } else if !self.context.config.allows_actions() {
            return Err(ActionError::Forbidden);
        }
        let at = self.context.clock.now();
        let mut record =
            ActionRecord { kind, at, job: job.clone(), user: self.user.clone(), origin: origin.into(), result: None };
        let started = record.clone();
        let seq = self.store.run_exclusive(move |store| started.insert_record(store)).await.map_err(JobError::from)?;
        let result = action.run_steps().await.map_err(|refusal| ActionError::Refused { kind, job, refusal });
        let summary = result.as_ref().map_or_else(ToString::to_string, |result| result.summary.clone());
        tracing::info!("{kind} requested by {} from {origin}: {summary}", self.user);
        record.result = Some(summary);
        let save_result = move |writer: &crate::store::StoreWriter| writer.update_action(seq, &record);
        if let Err(error) =
            self.store.run_exclusive(|store| store.write_transaction(Durability::Full, save_result)).await
        {
            tracing::warn!("cannot record the result of an action: {error}");
        }
        result
    }

    /// Returns the states of the user's job or its tasks, as Slurm has them now. The result is never empty.
    async fn load_current_events(&self, target: &JobTarget) -> Result<Vec<Event>, ActionError> {
        // A capture can be forged, so it shapes no action.
        let mut stored = self.load_stored_events(target).await?;
        stored.retain(|event| event.job.trust == Trust::Slurm);
        let mut matches = Vec::new();
        for cluster in self.select_clusters(target.cluster.as_ref()).await? {
            let events = match cluster.explain_job(&target.id, &self.context).await {
                Ok(events) => restore_diagnoses(events, &stored),
                Err(LookupError::UnknownJob { .. }) => continue,
                Err(LookupError::UnknownWithoutAccounting { .. }) => {
                    let has_ended = |event: &&Event| event.kind.is_terminal() && event.job.cluster == cluster.cluster;
                    stored.iter().filter(has_ended).cloned().collect()
                }
                Err(error) => return Err(JobError::Slurm(error.to_string()).into()),
            };
            if self.owns_events(&events, target.cluster.as_ref()) {
                matches.push(events);
            }
        }
        if matches.len() > 1 {
            return Err(ActionError::Ambiguous(target.id.clone()));
        }
        Ok(matches.pop().ok_or_else(|| JobError::NotOwn(target.id.clone()))?)
    }
}

/// Takes each run's diagnosis from its stored event, so that the fix is the one that the message named.
fn restore_diagnoses(mut events: Vec<Event>, stored: &[Event]) -> Vec<Event> {
    let stored: foldhash::HashMap<_, _> = stored.iter().map(|event| (&event.job.id, event)).collect();
    for event in &mut events {
        if let Some(stored) = stored.get(&event.job.id)
            && (&stored.job.state, &stored.job.cluster) == (&event.job.state, &event.job.cluster)
            && RunMarker::from_job(&stored.job).matches_job(&event.job)
            && stored.is_failure()
        {
            event.diagnosis.clone_from(&stored.diagnosis);
            event.advice.clone_from(&stored.advice);
            event.job.usage = stored.job.usage.clone();
            event.job.outcome.failed_node.clone_from(&stored.job.outcome.failed_node);
        }
    }
    events
}

fn describe_cancellation(id: &str, events: &[Event]) -> String {
    let name = quote_code(events[0].job.get_display_name().unwrap_or_default());
    let active = events.iter().filter(|event| !event.kind.is_terminal());
    match (events, active.map(|event| event.job.count_tasks()).sum()) {
        ([Event { job, .. }], 1) if job.has_run() => {
            let run_time = format_duration(job.times.run_time.unwrap_or_default());
            format!("Job {} {name} has run for {run_time}. Its unsaved work will be lost.", quote_code(id))
        }
        ([event], 1) => format!("Job {} {name} is {}.", quote_code(id), quote_code(event.job.state.as_str())),
        (_, count) => format!("Array {} {name} has {}.", quote_code(id), format_count(count, "unfinished task")),
    }
}
