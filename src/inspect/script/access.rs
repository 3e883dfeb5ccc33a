//! Obtains scripts and earlier runs from Slurm, with a cache and, in a watcher, a request budget.

use super::history::{SuccessKey, SuccessStore, find_success_in_slurm, is_earlier_run};
use crate::config::{Config, SlurmSettings, SourceSettings};
use crate::diagnose::script::{JobScript, ScriptRun};
use crate::model::{Job, Text, Timestamp};
use crate::slurm::{Commands, SubmittedScript, is_rate_limited};
use foldhash::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};
use tokio::sync::OnceCell;

const MAX_CACHED_JOBS: usize = 256;
const CACHE_TTL: Duration = Duration::from_secs(600);
const BUDGET_PERIOD: Duration = Duration::from_secs(15);
/// A message waits this long for one lookup. After a timeout, a watcher starts none for `TIMEOUT_BACKOFF`.
const WATCHER_TIMEOUT: Duration = Duration::from_secs(5);
const TIMEOUT_BACKOFF: Duration = Duration::from_secs(60);

/// A cluster, a user, a parent job id and a submit time.
type SubmissionKey = (Option<Text>, Option<Text>, Text, Option<Timestamp>);

pub struct LoadedScript {
    pub submitted: SubmittedScript,
    pub source: JobScript,
}

/// What the tasks of an array share.
#[derive(Default)]
pub struct CachedScript {
    pub script: OnceCell<LoadedScript>,
    /// This run and the last successful one.
    pub comparison: OnceCell<Option<(ScriptRun, ScriptRun)>>,
    pub success_recorded: OnceCell<()>,
}

/// The budget is spent, or Slurm is slow. The result must not be cached.
pub struct LookupSkipped;

#[derive(Clone, Copy)]
pub enum LookupPriority {
    Failure,
    /// It may use only a part of the budget.
    Success,
}

#[derive(Default)]
struct AccessState {
    clusters: HashMap<Option<Text>, Arc<Commands>>,
    entries: HashMap<SubmissionKey, (Instant, Arc<CachedScript>)>,
    /// The start of each lookup within the last `BUDGET_PERIOD`.
    lookup_times: Vec<Instant>,
    timed_out_at: Option<Instant>,
    unstored_successes: HashMap<SuccessKey, ScriptRun>,
}

/// By default it knows no cluster, so it sends Slurm no request.
#[derive(Default)]
pub struct ScriptAccess {
    state: Mutex<AccessState>,
    /// Only a watcher has one.
    store: OnceLock<Box<dyn SuccessStore>>,
}

impl ScriptAccess {
    pub fn from_commands(cluster: Option<Text>, commands: Arc<Commands>) -> Self {
        let access = Self::default();
        access.lock().clusters.insert(cluster, commands);
        access
    }

    /// Uses the commands of each `slurm` source, and those on `PATH` for captures that are verified with them.
    pub fn set_sources(&self, config: &Config) {
        let mut settings = HashMap::default();
        for source in &config.sources {
            match source {
                SourceSettings::Slurm(slurm) => {
                    settings
                        .insert(slurm.cluster.clone(), SlurmSettings { users: None, accounts: None, ..slurm.clone() });
                }
                SourceSettings::Capture(capture) if capture.verify != Some(false) => {
                    settings.entry(capture.cluster.clone()).or_default();
                }
                _ => {}
            }
        }
        let create_commands = |settings| Arc::new(Commands::new(settings, config.zone.clone()));
        self.lock().clusters = settings.into_iter().map(|(name, settings)| (name, create_commands(settings))).collect();
    }

    pub fn attach_store(&self, store: impl SuccessStore + 'static) {
        self.store.get_or_init(|| Box::new(store));
    }

    pub(super) fn is_watcher(&self) -> bool {
        self.store.get().is_some()
    }

    /// The successful runs since the last call.
    pub fn take_successes(&self) -> Vec<(SuccessKey, ScriptRun)> {
        self.lock().unstored_successes.drain().collect()
    }

    pub(super) fn record_success(&self, key: SuccessKey, run: ScriptRun) {
        self.lock().unstored_successes.insert(key, run);
    }

    fn lock(&self) -> MutexGuard<'_, AccessState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn get_entry(&self, job: &Job) -> Arc<CachedScript> {
        let key = (job.cluster.clone(), job.user.clone(), job.get_parent_id().clone(), job.times.submit);
        let entries = &mut self.lock().entries;
        if entries.len() >= MAX_CACHED_JOBS && !entries.contains_key(&key) {
            // Half are evicted at once, so that a burst does not scan the cache for each job.
            let mut use_times: Vec<_> = entries.values().map(|(used_at, _)| *used_at).collect();
            let median = *use_times.select_nth_unstable(MAX_CACHED_JOBS / 2).1;
            entries.retain(|_, (used_at, _)| *used_at > median);
        }
        let (used_at, entry) = entries.entry(key).or_insert_with(|| (Instant::now(), Arc::default()));
        if used_at.elapsed() >= CACHE_TTL {
            *entry = Arc::default();
        }
        *used_at = Instant::now();
        entry.clone()
    }

    pub(super) async fn fetch_script(
        &self,
        job: &Job,
        priority: LookupPriority,
    ) -> Result<SubmittedScript, LookupSkipped> {
        let Some(commands) = self.get_commands(job) else { return Ok(SubmittedScript::default()) };
        self.run_lookup(priority, commands.fetch_script(job)).await
    }

    /// The last successful run of `job`'s script: from the watcher's store, else from Slurm.
    pub(super) async fn find_success(
        &self,
        job: &Job,
        submit_line: Option<&str>,
    ) -> Result<Option<ScriptRun>, LookupSkipped> {
        let Some(key) = SuccessKey::new(job, submit_line) else { return Ok(None) };
        let mut stored = self.lock().unstored_successes.get(&key).cloned();
        if let (None, Some(store)) = (&stored, self.store.get()) {
            stored = store.load_success(key).await;
        }
        match (stored, self.get_commands(job)) {
            (Some(run), _) if !is_earlier_run(&run.job, job) => Ok(None),
            (Some(run), Some(commands)) if submit_line.is_some() && !run.has_submit_line() => {
                let line = self.run_lookup(LookupPriority::Failure, commands.fetch_submit_line(&run.job)).await;
                Ok(Some(run.with_submit_line(line.ok().flatten().as_deref())))
            }
            // Without a submit line, accounting is unavailable, and a watcher has already seen the controller's jobs.
            (None, Some(commands)) if submit_line.is_some() || !self.is_watcher() => {
                let search = find_success_in_slurm(&commands, job, submit_line, self.is_watcher());
                self.run_lookup(LookupPriority::Failure, search).await
            }
            (stored, _) => Ok(stored),
        }
    }

    fn get_commands(&self, job: &Job) -> Option<Arc<Commands>> {
        self.lock().clusters.get(&job.cluster).cloned()
    }

    async fn run_lookup<T>(
        &self,
        priority: LookupPriority,
        lookup: impl Future<Output = T>,
    ) -> Result<T, LookupSkipped> {
        if !self.is_watcher() {
            return Ok(lookup.await);
        }
        self.lock().acquire_lookup(priority)?;
        tokio::time::timeout(WATCHER_TIMEOUT, lookup).await.map_err(|_| {
            self.lock().timed_out_at = Some(Instant::now());
            LookupSkipped
        })
    }
}

impl AccessState {
    fn acquire_lookup(&mut self, priority: LookupPriority) -> Result<(), LookupSkipped> {
        // A lookup makes two requests to the controller. With those for details, that stays below `rl_enable`'s defaults.
        let capacity = if is_rate_limited() { 6 } else { 30 };
        let limit = match priority {
            LookupPriority::Failure => capacity,
            LookupPriority::Success => capacity / 3,
        };
        self.lookup_times.retain(|time| time.elapsed() < BUDGET_PERIOD);
        if self.lookup_times.len() >= limit || self.timed_out_at.is_some_and(|time| time.elapsed() < TIMEOUT_BACKOFF) {
            return Err(LookupSkipped);
        }
        self.lookup_times.push(Instant::now());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn successes_leave_most_of_the_budget_to_failures() {
        let mut state = AccessState::default();
        let mut count_granted = |priority| (0..1000).filter(|_| state.acquire_lookup(priority).is_ok()).count();
        let success_count = count_granted(LookupPriority::Success);
        assert!((2..=10).contains(&success_count));
        assert_eq!(count_granted(LookupPriority::Failure), 2 * success_count);
    }

    #[test]
    fn cache_entry_is_shared_by_an_array_but_not_between_users() {
        let access = ScriptAccess::default();
        let get_entry = |id: &str, user: &str| {
            access.get_entry(&Job {
                id: id.into(),
                array_job_id: Some("7".into()),
                user: Some(user.into()),
                ..Job::default()
            })
        };
        assert!(Arc::ptr_eq(&get_entry("8", "ann"), &get_entry("9", "ann")));
        assert!(!Arc::ptr_eq(&get_entry("8", "ann"), &get_entry("8", "bob")));
    }
}
