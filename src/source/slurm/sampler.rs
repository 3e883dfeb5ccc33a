//! Selects the running jobs that one poll samples with `sstat`.

use crate::model::{Job, State, Text, Timestamp};
use crate::parse::usage::UsageSample;
use crate::rule::Rule;
use crate::slurm::{Cluster, is_rate_limited};
use foldhash::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// The resources that rules refer to. Clones share their state.
#[derive(Clone, Default)]
pub struct SampledResources {
    memory: Arc<AtomicBool>,
    gpus: Arc<AtomicBool>,
}

impl SampledResources {
    pub fn enable_for_rules(&self, rules: &[Rule]) {
        for rule in rules {
            self.memory.fetch_or(rule.conditions.memory_used.is_some(), Ordering::Relaxed);
            self.gpus.fetch_or(rule.conditions.gpu_idle_for.is_some(), Ordering::Relaxed);
        }
    }

    pub fn disable_all(&self) {
        self.memory.store(false, Ordering::Relaxed);
        self.gpus.store(false, Ordering::Relaxed);
    }

    /// Whether a rule needs samples of `job`.
    pub fn applies_to(&self, job: &Job) -> bool {
        job.state == State::Running
            && (self.memory.load(Ordering::Relaxed) || (job.has_gpus() && self.gpus.load(Ordering::Relaxed)))
    }
}

/// The jobs of one listing to which [`SampledResources::applies_to`].
#[derive(Default)]
pub struct SampleCandidates {
    ids: Vec<Text>,
    /// By the id of an array or a heterogeneous job.
    task_counts: HashMap<Text, usize>,
}

impl SampleCandidates {
    pub fn push(&mut self, job: &Job) {
        self.ids.push(job.id.clone());
        if job.array_job_id.is_some() || job.het_job_id.is_some() {
            *self.task_counts.entry(job.get_parent_id().clone()).or_default() += 1;
        }
    }
}

/// Samples jobs round-robin. Up to half of each poll's samples go to the jobs whose GPUs were idle at their last sample.
pub struct UsageSampler {
    resources: SampledResources,
    /// For a watcher that polls once, and so has no position in the rotation.
    is_random: bool,
    poll_count: u64,
    /// The `poll_count` at each running job's last sample.
    sampled_in: HashMap<Text, u64>,
    idle_ids: HashSet<Text>,
}

impl UsageSampler {
    pub fn new(resources: SampledResources, is_random: bool) -> Self {
        Self { resources, is_random, poll_count: 0, sampled_in: HashMap::default(), idle_ids: HashSet::default() }
    }

    pub async fn query_samples(
        &mut self,
        cluster: &dyn Cluster,
        candidates: SampleCandidates,
    ) -> HashMap<Text, UsageSample> {
        // Each job costs the controller two or three requests.
        let ids = self.select_ids(candidates, if is_rate_limited() { 5 } else { 10 });
        if ids.is_empty() { HashMap::default() } else { cluster.query_usage(&ids).await }
    }

    pub fn apply_samples(&mut self, samples: &HashMap<Text, UsageSample>, jobs: &mut [Job], at: Timestamp) {
        for job in jobs {
            let Some(sample) = samples.get(&job.id) else { continue };
            sample.apply_to(job, at);
            let gpu_samples = job.usage.gpu.as_ref().and_then(|usage| usage.samples);
            if gpu_samples.is_some_and(|samples| samples.idle_count > 0) && self.resources.gpus.load(Ordering::Relaxed)
            {
                self.idle_ids.insert(job.id.clone());
            }
        }
    }

    fn select_ids(&mut self, SampleCandidates { ids, task_counts }: SampleCandidates, max_count: usize) -> Vec<Text> {
        // An array's last task has the array's id, for which sstat queries every task.
        let is_cheap = |id: &&Text| task_counts.get(*id).is_none_or(|&count| count <= max_count);
        let mut candidates: Vec<_> = ids.iter().filter(is_cheap).collect();
        if self.is_random {
            fastrand::shuffle(&mut candidates);
        }
        // A new job joins the end of the rotation, so that a stream of short jobs cannot starve the long ones.
        let get_entry = |&id: &&Text| (id.clone(), self.sampled_in.get(id).copied().unwrap_or(self.poll_count));
        self.sampled_in = candidates.iter().map(get_entry).collect();
        self.idle_ids.retain(|id| self.sampled_in.contains_key(id));
        candidates.sort_by_cached_key(|&id| self.sampled_in[id]);

        let idle = candidates.iter().filter(|&&id| self.idle_ids.contains(id));
        let mut ids: Vec<Text> = idle.take(max_count / 2).map(|&id| id.clone()).collect();
        let others = candidates.into_iter().filter(|&id| !ids.contains(id));
        let others: Vec<_> = others.take(max_count - ids.len()).cloned().collect();
        ids.extend(others);
        self.poll_count += 1;
        for id in &ids {
            self.sampled_in.insert(id.clone(), self.poll_count);
            self.idle_ids.remove(id);
        }
        ids
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_jobs_are_sampled_again_without_starving_the_others() {
        let mut jobs = vec![Job { state: State::Running, ..Job::default() }; 20];
        for (index, job) in jobs.iter_mut().enumerate() {
            job.id = index.to_string().into();
            job.allocation.gpus = Some(u32::from(index < 12));
        }
        let mut sampler = UsageSampler::new(SampledResources::default(), false);
        let select_ids = |sampler: &mut UsageSampler| {
            let mut candidates = SampleCandidates::default();
            for job in jobs.iter().filter(|job| sampler.resources.applies_to(job)) {
                candidates.push(job);
            }
            sampler.select_ids(candidates, 4)
        };
        assert!(select_ids(&mut sampler).is_empty());
        sampler.resources.gpus.store(true, Ordering::Relaxed);
        let mut sampled_ids = HashSet::default();
        for _ in 0..4 {
            sampler.idle_ids.insert("7".into());
            let ids = select_ids(&mut sampler);
            assert_eq!((ids.len(), ids[0].as_str()), (4, "7"));
            sampled_ids.extend(ids);
        }
        assert_eq!(sampled_ids, jobs[..12].iter().map(|job| job.id.clone()).collect());
    }
}
