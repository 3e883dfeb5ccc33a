//! Reads the controller's listing, so that a large queue is never held unpacked in memory.

use super::poll::{Poller, runs_jobherald};
use super::sampler::SampleCandidates;
use crate::diagnose::get_pending_cause;
use crate::diagnose::queue::DependencyGraph;
use crate::model::{Cause, Job, Phase, Text, Timestamp};
use crate::slurm::{Coverage, DetailsRequest, Priority, SchedulerCache, SlurmError, has_pending_dependency};
use crate::track::PackedJobs;
use crate::util::time::MINUTE;
use foldhash::HashSet;
use tokio::sync::mpsc;

/// The controller's listing, less the jobs that were sent as they arrived.
#[derive(Default)]
pub struct QueueListing {
    /// The jobs that are merged with accounting, MailProg's calls or each other, and committed with the cursor.
    pub held: Vec<Job>,
    /// The live jobs that wait only for their own details, samples or dependency facts.
    pub packed: PackedJobs,
    pub ids: HashSet<Text>,
    /// Those of `ids` that have no live record. An array's id may have several records.
    pub ended_ids: HashSet<Text>,
    /// The ids of arrays and heterogeneous jobs, which need not be in `ids`.
    pub parent_ids: HashSet<Text>,
    pub requests: Vec<DetailsRequest>,
    pub sample_candidates: SampleCandidates,
    /// The jobs that were sent.
    pub graph: DependencyGraph,
    /// A job has a dependency, and the poll is not just a baseline.
    pub needs_dependency_facts: bool,
}

impl Poller {
    /// Sends the jobs that need no further query as they arrive. `called` holds the ids of MailProg's calls.
    pub(super) async fn list_queue(
        &self,
        called: &HashSet<Text>,
        scheduler: &mut SchedulerCache,
        at: Timestamp,
    ) -> Result<(QueueListing, Coverage), SlurmError> {
        let (sender, mut chunks) = mpsc::channel::<Vec<Job>>(1);
        let split_queue = async move {
            // A table that grows holds its entries twice for a moment.
            let mut queue = QueueListing::default();
            queue.ids.reserve(self.live_ids.len());
            queue.graph.reserve_jobs(self.live_ids.len());
            let mut is_all_baseline = true;
            while let Some(chunk) = chunks.recv().await {
                let mut ready = Vec::with_capacity(chunk.len());
                for job in chunk.into_iter().filter(|job| self.scope.contains_job(job)) {
                    is_all_baseline &= self.is_baseline(&job);
                    let is_called = called.contains(job.get_parent_id());
                    ready.extend(self.add_to_listing(&mut queue, job, is_called, at));
                }
                scheduler.add_limit_facts(&*self.cluster, &mut ready, at).await;
                for job in &ready {
                    queue.graph.insert_job(job);
                }
                self.send_batch(self.build_batch(ready, at, self.context.is_first_read(), None)).await?;
            }
            queue.needs_dependency_facts &= !is_all_baseline;
            Ok::<_, SlurmError>(queue)
        };
        let (coverage, queue) = tokio::join!(self.cluster.list_queue(sender), split_queue);
        Ok((queue?, coverage?))
    }

    /// Returns `job` if it can be sent at once.
    fn add_to_listing(&self, queue: &mut QueueListing, mut job: Job, is_called: bool, at: Timestamp) -> Option<Job> {
        let phase = job.state.get_phase();
        let is_baseline = self.is_baseline(&job);
        if job.request.is_some() && (is_baseline || !needs_scheduler_facts(&job, at)) {
            job.request = None;
        }
        let is_first_record = queue.ids.insert(job.id.clone());
        if *job.get_parent_id() != job.id {
            queue.parent_ids.insert(job.get_parent_id().clone());
        }
        if phase != Phase::Ended {
            queue.ended_ids.remove(&job.id);
        } else if is_first_record {
            queue.ended_ids.insert(job.id.clone());
        }
        let is_restarted = job.restarts > Some(0);
        let is_new = job.mail.is_none() && !self.details.contains_key(job.get_parent_id());
        if is_new {
            let priority = match phase {
                _ if is_baseline && !is_called => Priority::Background,
                _ if is_restarted => Priority::Restarted,
                Phase::Pending if !is_called => Priority::Background,
                _ => Priority::Urgent,
            };
            queue.requests.push(DetailsRequest::new(&job, priority, at));
        }
        let is_sampled = self.sampled_resources.applies_to(&job);
        if is_sampled {
            queue.sample_candidates.push(&job);
        }
        let has_dependency = has_pending_dependency(&job);
        queue.needs_dependency_facts |= has_dependency;

        // A requeue submits the job anew, and the poll waits for the row of a run that has just ended.
        let is_held = is_called
            || matches!(phase, Phase::Ended | Phase::Indeterminate)
            || (is_restarted && job.times.submit >= Some(at - MINUTE))
            || job.het_job_id.is_some()
            || runs_jobherald(&job);
        if is_held {
            queue.held.push(job);
        } else if is_new
            || is_restarted
            || is_sampled
            || has_dependency
            || (self.context.is_first_read() && !is_baseline)
        {
            queue.packed.push(&job);
        } else {
            self.add_details(&mut job);
            return Some(job);
        }
        None
    }
}

/// No rule fires in the first minute of an ordinary wait. A held job is compared with the limits after its release.
fn needs_scheduler_facts(job: &Job, at: Timestamp) -> bool {
    match get_pending_cause(job) {
        Cause::Held => false,
        Cause::QueueWait => job.get_queue_wait(at) >= Some(MINUTE),
        _ => true,
    }
}
