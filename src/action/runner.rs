//! Runs a watcher's actions in the background: one batch at a time for each user and cluster.

use super::automatic::{create_refusal, rerun_by_rule};
use super::error::Refusal;
use super::policy::check_eligibility;
use super::record::is_held_by_requeue;
use super::worker::OwnerClient;
use crate::context::AppContext;
use crate::model::{Job, Text};
use crate::pipeline::{ActionOutcome, ActionRequest};
use crate::user_process::Accounts;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::task::JoinSet;

const MAX_CONCURRENT_BATCHES: usize = 8;
/// Between one user's batches. Failures that arrive meanwhile share the next batch's requests.
const BATCH_INTERVAL: Duration = Duration::from_secs(10);
/// Between two attempts to release one user's held jobs.
const RECOVERY_INTERVAL: Duration = Duration::from_secs(15);

/// A user and a cluster.
type QueueKey = (Text, Option<Text>);

#[derive(Default)]
struct UserQueue {
    requests: Vec<ActionRequest>,
    needs_recovery: bool,
    is_running: bool,
    finished_at: Option<Instant>,
}

#[derive(Default)]
pub struct ActionRunner {
    is_dry_run: bool,
    accounts: Arc<Accounts>,
    queues: BTreeMap<QueueKey, UserQueue>,
    batches: JoinSet<(QueueKey, Vec<(u64, ActionOutcome)>)>,
}

impl ActionRunner {
    pub fn new(is_dry_run: bool) -> Self {
        Self { is_dry_run, ..Self::default() }
    }

    pub fn is_busy(&self) -> bool {
        self.queues.values().any(|queue| queue.is_running || !queue.requests.is_empty())
    }

    /// Schedules a recovery if `job` may have been left held by a crash.
    pub fn observe_job(&mut self, job: &Job) {
        if is_held_by_requeue(job) && !self.is_dry_run {
            self.get_queue(job).needs_recovery = true;
        }
    }

    /// Queues `requests`, whose events must be committed, and starts the batches that are due.
    pub fn start_batches(&mut self, requests: Vec<ActionRequest>, context: &Arc<AppContext>) {
        for request in requests {
            self.get_queue(&request.event.job).requests.push(request);
        }
        let has_waited = |queue: &UserQueue, interval| queue.finished_at.is_none_or(|at| at.elapsed() >= interval);
        for (key, queue) in &mut self.queues {
            let is_due = !queue.requests.is_empty() && has_waited(queue, BATCH_INTERVAL)
                || queue.needs_recovery && has_waited(queue, RECOVERY_INTERVAL);
            if is_due && !queue.is_running && self.batches.len() < MAX_CONCURRENT_BATCHES {
                let requests = std::mem::take(&mut queue.requests);
                let batch = ActionBatch {
                    key: key.clone(),
                    is_dry_run: self.is_dry_run,
                    accounts: self.accounts.clone(),
                    context: context.clone(),
                };
                self.batches.spawn(batch.run_actions(requests, queue.needs_recovery));
                queue.needs_recovery = false;
                queue.is_running = true;
            }
        }
        self.queues.retain(|_, queue| {
            queue.is_running
                || queue.needs_recovery
                || !queue.requests.is_empty()
                || !has_waited(queue, RECOVERY_INTERVAL)
        });
    }

    /// Returns the outcomes of the next batch that ends, by request id. It is cancel safe.
    pub async fn wait_for_outcomes(&mut self) -> anyhow::Result<Vec<(u64, ActionOutcome)>> {
        let Some(result) = self.batches.join_next().await else { return std::future::pending().await };
        let (key, outcomes) = result?;
        let queue = self.queues.entry(key).or_default();
        queue.is_running = false;
        queue.finished_at = Some(Instant::now());
        Ok(outcomes)
    }

    fn get_queue(&mut self, job: &Job) -> &mut UserQueue {
        self.queues.entry((job.user.clone().unwrap_or_default(), job.cluster.clone())).or_default()
    }
}

struct ActionBatch {
    key: QueueKey,
    is_dry_run: bool,
    accounts: Arc<Accounts>,
    context: Arc<AppContext>,
}

impl ActionBatch {
    async fn run_actions(
        self,
        requests: Vec<ActionRequest>,
        needs_recovery: bool,
    ) -> (QueueKey, Vec<(u64, ActionOutcome)>) {
        let (user, cluster) = &self.key;
        let client = OwnerClient::for_watcher(&self.accounts, user, cluster.as_ref(), &self.context.config).await;
        let mut outcomes = Vec::new();
        let mut accepted = Vec::new();
        for request in requests {
            match self.check_request(&request).and(client.as_ref().map_err(Refusal::clone)) {
                Ok(_) => accepted.push(request),
                Err(refusal) => outcomes.push((request.id, create_refusal(&refusal))),
            }
        }
        match client {
            Ok(client) if !accepted.is_empty() => {
                let ids = accepted.iter().map(|request| request.id);
                outcomes.extend(ids.zip(rerun_by_rule(&client, &accepted, &self.context).await));
            }
            Ok(client) if needs_recovery => match client.recover_reruns().await {
                Ok(report) if report.records.is_empty() => {}
                Ok(_) => tracing::info!("finished an interrupted rerun of {}", self.key.0),
                Err(error) => tracing::debug!("cannot finish the reruns of {}: {error}", self.key.0),
            },
            _ => {}
        }
        (self.key, outcomes)
    }

    fn check_request(&self, request: &ActionRequest) -> Result<(), Refusal> {
        if !self.context.config.allows_actions() {
            return Err(Refusal::Forbidden);
        }
        check_eligibility(&request.event)?;
        if self.is_dry_run { Err(Refusal::DryRun) } else { Ok(()) }
    }
}
