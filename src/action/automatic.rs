//! Reruns by a rule: confirms each failure with Slurm, applies the rule's bounds, and requeues.

use super::error::{Refusal, WorkerError};
use super::execute::RerunReport;
use super::options::RerunOptions;
use super::plan::{Limits, Planner, SlurmState};
use super::policy::{check_eligibility, check_history};
use super::record::{FailurePoint, Rerun, RerunRecord, RunId, Stage};
use super::text;
use super::worker::OwnerClient;
use crate::context::AppContext;
use crate::diagnose::suggest_resources;
use crate::model::nodes::contains_node;
use crate::model::{Event, Snapshot, Text, Trust};
use crate::pipeline::lookup::explain_snapshots;
use crate::pipeline::{ActionOutcome, ActionRequest};
use crate::rule::RerunPolicy;
use foldhash::HashMap;
use std::collections::BTreeMap;

enum Decision {
    Rerun(Rerun),
    /// Before a crash, or by another process.
    AlreadyDone(RerunRecord),
    Refuse(Refusal),
}

/// `requests` are of one user and cluster. Returns an outcome for each, in order.
pub async fn rerun_by_rule(
    client: &OwnerClient,
    requests: &[ActionRequest],
    context: &AppContext,
) -> Vec<ActionOutcome> {
    let mut report = RerunReport::default();
    let jobs = requests.iter().map(|request| request.event.job.clone()).collect();
    let needs_nodes = requests.iter().any(|request| suggest_resources(&request.event).excluded_node.is_some());
    report.add_result(client.recover_reruns().await);
    let decisions = match client.query_state(jobs, needs_nodes).await {
        Ok(state) => decide_reruns(requests, &state, context).await,
        Err(error) => return requests.iter().map(|_| create_refusal(&error.clone().into())).collect(),
    };
    let reruns = decisions
        .iter()
        .filter_map(|decision| if let Decision::Rerun(rerun) = decision { Some(rerun.clone()) } else { None });
    let reruns: Vec<_> = reruns.collect();
    if !reruns.is_empty() {
        report.add_result(client.requeue_jobs(reruns).await);
    }
    create_outcomes(&decisions, &report)
}

pub fn create_refusal(refusal: &Refusal) -> ActionOutcome {
    let description = match refusal {
        Refusal::Worker(error @ WorkerError::StillHeld(_)) => format!("Your rule began to rerun it, and {error}."),
        _ => text::describe_refusal(refusal),
    };
    ActionOutcome { description, stop_hint: None, moved_logs: Vec::new() }
}

async fn decide_reruns(requests: &[ActionRequest], state: &SlurmState, context: &AppContext) -> Vec<Decision> {
    let confirmed = confirm_failures(requests, state, context).await;
    let mut groups: BTreeMap<_, Vec<&Event>> = BTreeMap::new();
    let get_group_key =
        |request: &ActionRequest, event: &Event| (event.job.get_parent_id().clone(), request.rule.label.clone());
    for (request, event) in requests.iter().zip(&confirmed) {
        if let Ok(event) = event {
            groups.entry(get_group_key(request, event)).or_default().push(event);
        }
    }
    let options = RerunOptions::default();
    let mut planners = BTreeMap::new();
    let mut decide = |request: &ActionRequest, event: &Event, policy: &RerunPolicy| {
        check_eligibility(event)?;
        let failure = FailurePoint::from_event(event);
        check_history(&RunId::from_job(&event.job), &failure, state.list_records(&event.job), policy)?;
        let planner = planners.entry(get_group_key(request, event)).or_insert_with_key(|key| {
            let limits = Limits { max_memory: policy.max_memory, max_time: policy.max_time, nodes: Vec::new() };
            Planner::new(&groups[key], state, &options, limits)
        });
        Ok(Rerun { failure: Some(failure), ..planner.plan_rerun(event)? })
    };
    let mut decisions = Vec::new();
    for (request, event) in requests.iter().zip(&confirmed) {
        let record = state.find_record(&request.event.job);
        decisions.push(match (record, event) {
            (Some(record), _) if matches!(record.stage, Stage::Released { .. } | Stage::Submitted { .. }) => {
                Decision::AlreadyDone(record.clone())
            }
            (_, Ok(event)) => decide(request, event, &request.policy).map_or_else(Decision::Refuse, Decision::Rerun),
            (_, Err(refusal)) => Decision::Refuse(refusal.clone()),
        });
    }
    decisions
}

/// Returns each failure as the controller has it. One from a capture is diagnosed and matched again.
async fn confirm_failures(
    requests: &[ActionRequest],
    state: &SlurmState,
    context: &AppContext,
) -> Vec<Result<Event, Refusal>> {
    let is_captured = |request: &ActionRequest| request.event.job.trust != Trust::Slurm;
    let captured = requests.iter().filter(|request| is_captured(request));
    let records = captured.filter_map(|request| state.confirm_run(&request.event.job).ok());
    let snapshots = records.map(|job| Snapshot { at: context.clock.now(), is_dated: true, job: job.clone() }).collect();
    let events = explain_snapshots(snapshots, context).await;
    let rediagnosed: HashMap<Text, Event> = events.into_iter().map(|event| (event.job.id.clone(), event)).collect();
    let confirm = |request: &ActionRequest| {
        let original = &request.event;
        let record = state.confirm_run(&original.job)?;
        let mut event = match rediagnosed.get(&record.id) {
            Some(event) if is_captured(request) => event.clone(),
            _ => original.clone(),
        };
        // A verified capture still supplies the fields that squeue lacks, such as the sampled memory.
        let mut job = record.clone();
        job.cluster.clone_from(&original.job.cluster);
        job.files = event.job.files;
        job.files.work_dir.clone_from(&record.files.work_dir);
        job.submission.cron = event.job.submission.cron;
        let nodes = record.allocation.nodes.as_deref().unwrap_or_default();
        job.outcome.failed_node = event.job.outcome.failed_node.filter(|node| contains_node(nodes, node));
        job.usage = event.job.usage;
        job.usage.sampled_memory = None;
        event.job = job;
        let is_confirmed = event.get_cause() == original.get_cause() && request.rule.acts_on_event(&event);
        if is_confirmed { Ok(event) } else { Err(Refusal::Unconfirmed) }
    };
    requests.iter().map(confirm).collect()
}

fn create_outcomes(decisions: &[Decision], report: &RerunReport) -> Vec<ActionOutcome> {
    let new_records: HashMap<_, _> = report.records.iter().map(|record| (&record.rerun.run, record)).collect();
    let results = decisions.iter().map(|decision| match decision {
        Decision::Rerun(rerun) => new_records
            .get(&rerun.run)
            .copied()
            .ok_or_else(|| report.error.clone().unwrap_or(WorkerError::JobChanged).into()),
        Decision::AlreadyDone(record) => Ok(record),
        Decision::Refuse(refusal) => Err(refusal.clone()),
    });
    let results: Vec<Result<&RerunRecord, Refusal>> = results.collect();
    let mut reruns_by_parent: HashMap<_, Vec<_>> = HashMap::default();
    for record in results.iter().flatten() {
        reruns_by_parent.entry(&record.rerun.run.parent_id).or_default().push(&record.rerun);
    }
    let hints: HashMap<_, _> =
        reruns_by_parent.iter().map(|(id, reruns)| (*id, text::write_stop_hint(reruns))).collect();
    let create_outcome = |record: &RerunRecord| {
        let rerun = &record.rerun;
        let mut sentences = vec![text::describe_automatic_rerun(record)];
        sentences.extend(text::describe_dependents(report, |parent_id| *parent_id == rerun.run.parent_id));
        let is_requeued = matches!(record.stage, Stage::Released { .. });
        ActionOutcome {
            description: sentences.join(" "),
            stop_hint: is_requeued.then(|| hints[&rerun.run.parent_id].clone()),
            moved_logs: rerun.logs.iter().map(|log| (log.clone(), rerun.get_preserved_path(log))).collect(),
        }
    };
    results.iter().map(|result| result.as_ref().map_or_else(create_refusal, |record| create_outcome(record))).collect()
}
