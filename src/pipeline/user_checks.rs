//! Background checks of each user's files that rules need: the subscription, and when running jobs last wrote to their logs.

use super::core::list_rules;
use crate::config::{Config, Subscription};
use crate::context::AppContext;
use crate::inspect::LogAccess;
use crate::model::{Job, Seconds, Text, Timestamp};
use crate::subscription::Subscriptions;
use crate::track::{self, RunKey};
use crate::util::time::HOUR;
use foldhash::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

/// How long a batch waits for its users' checks. A user who takes longer is not waited for the next time.
pub const WAIT_TIMEOUT: Duration = Duration::from_millis(500);
const MAX_CHILD_PROCESSES: usize = 32;

struct CheckResult {
    user: Text,
    is_slow: bool,
    write_times: Vec<(RunKey, WriteTime)>,
}

#[derive(Clone, Copy)]
pub struct WriteTime {
    pub written_at: Timestamp,
    pub checked_at: Timestamp,
}

pub struct UserChecks {
    logs: LogAccess,
    subscriptions: Arc<Subscriptions>,
    tasks: JoinSet<CheckResult>,
    permits: Arc<Semaphore>,
    /// Each user whose check is running, with the running jobs that have been listed since it started.
    running_users: HashMap<Text, HashMap<RunKey, Job>>,
    slow_users: HashSet<Text>,
    /// Measured, and not yet added to a snapshot.
    write_times: HashMap<RunKey, WriteTime>,
}

impl UserChecks {
    pub fn new(logs: LogAccess, subscriptions: Arc<Subscriptions>) -> Self {
        Self {
            logs,
            subscriptions,
            tasks: JoinSet::new(),
            permits: Arc::new(Semaphore::new(MAX_CHILD_PROCESSES)),
            running_users: HashMap::default(),
            slow_users: HashSet::default(),
            write_times: HashMap::default(),
        }
    }

    pub fn is_running(&self, user: &str) -> bool {
        self.running_users.contains_key(user)
    }

    pub fn is_slow(&self, user: &str) -> bool {
        self.slow_users.contains(user)
    }

    pub fn mark_slow(&mut self, user: Text) {
        self.slow_users.insert(user);
    }

    pub fn is_idle(&self) -> bool {
        self.tasks.is_empty()
    }

    /// Starts a check of `user`. If one is running, their `running_jobs` are checked after it.
    pub fn start_check(&mut self, user: Text, mut running_jobs: Vec<Job>, context: &Arc<AppContext>) {
        if let Some(next_jobs) = self.running_users.get_mut(&user) {
            next_jobs.extend(running_jobs.into_iter().map(|job| (track::get_run_key(&job), job)));
            return;
        }
        self.running_users.insert(user.clone(), HashMap::default());
        let now = context.clock.now();
        let logs = self.logs.clone();
        let subscriptions = self.subscriptions.clone();
        let permits = self.permits.clone();
        let context = context.clone();
        self.tasks.spawn(async move {
            let config = &context.config;
            let started_at = Instant::now();
            subscriptions.refresh_users([user.clone()], config).await;
            let subscription = subscriptions.get(&user, config);
            running_jobs.retain(|job| {
                needs_write_time(job, config, subscription.as_deref())
                    && logs.get_immediate_result(job, config).is_none()
            });
            let mut write_times = Vec::new();
            if !running_jobs.is_empty()
                && let Ok(_permit) = permits.acquire().await
                && let Ok(mut reader) = logs.start_reader(&user, context.get_read_settings()).await
            {
                for job in &running_jobs {
                    let Ok(written_at) = reader.read_write_time(job).await else { break };
                    write_times.extend(
                        written_at
                            .map(|written_at| (track::get_run_key(job), WriteTime { written_at, checked_at: now })),
                    );
                }
            }
            CheckResult { user, is_slow: started_at.elapsed() > WAIT_TIMEOUT, write_times }
        });
    }

    /// Waits for a check to finish, and gives its user. `None` if none is running. It is cancel safe.
    pub async fn wait_for_check(&mut self, context: &Arc<AppContext>) -> Option<Text> {
        let result = self.tasks.join_next().await?;
        let result = result.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()));
        if let Some(next_jobs) = self.running_users.remove(&result.user)
            && !next_jobs.is_empty()
        {
            self.start_check(result.user.clone(), next_jobs.into_values().collect(), context);
        }
        if result.is_slow {
            self.slow_users.insert(result.user.clone());
        } else {
            self.slow_users.remove(&result.user);
        }
        self.write_times.extend(result.write_times);
        Some(result.user)
    }

    pub fn get_write_time(&self, job: &Job) -> Option<WriteTime> {
        if self.write_times.is_empty() { None } else { self.write_times.get(&track::get_run_key(job)).copied() }
    }

    pub fn prune_write_times(&mut self, now: Timestamp) {
        self.write_times.retain(|_, time| (now - time.checked_at).abs() < HOUR);
    }
}

/// True if a `silent_for` rule could match, or near the time limit: Slurm's last line then hides how long the log was idle.
fn needs_write_time(job: &Job, config: &Config, subscription: Option<&Subscription>) -> bool {
    let Some(run_time) = job.times.run_time else { return false };
    let mut bounds =
        list_rules(config, subscription).filter_map(|rule| rule.conditions.silent_for.as_deref()).flatten();
    let is_near_limit = job
        .times
        .time_limit
        .is_some_and(|limit| run_time > Seconds::minutes(15) && limit - run_time < Seconds::minutes(10));
    is_near_limit || bounds.any(|bound| run_time.as_f64() >= bound.bound || !bound.is_lower_bound())
}
