//! Sends probes to a user's child process, each with its own timeout.

use super::Probe;
use crate::model::{Job, Text};
use crate::user_process::{FileContents, Identity, ProbeQuery, ReadError, ReadRequest, UserProcess};
use foldhash::HashMap;
use serde::Deserialize;
use serde_json::Value;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use tokio::time::timeout;

const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
/// After this many timeouts, the remaining probes of a job and of its array are skipped.
const MAX_TIMEOUTS: usize = 3;
const CACHE_TTL: Duration = Duration::from_secs(60);
const MAX_CACHED_JOBS: usize = 256;
const MAX_CACHED_RESPONSES: usize = 64;

/// A uid, a cluster and a parent job id. A resubmitted job sees the files as they are then.
type CacheKey = (u32, Option<Text>, Text);

struct JobResponses {
    created_at: Instant,
    responses: HashMap<ProbeQuery, Option<Arc<Value>>>,
    timeout_count: usize,
}

/// Recent responses, which the tasks of an array share.
#[derive(Clone, Default)]
pub struct ProbeCache(Arc<Mutex<HashMap<CacheKey, JobResponses>>>);

impl ProbeCache {
    fn lock(&self) -> MutexGuard<'_, HashMap<CacheKey, JobResponses>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `Some(None)` for a query that failed, or that is skipped.
    fn get_response(&self, key: &CacheKey, query: &ProbeQuery) -> Option<Option<Arc<Value>>> {
        let jobs = self.lock();
        let job = jobs.get(key).filter(|job| job.created_at.elapsed() < CACHE_TTL)?;
        job.responses.get(query).cloned().or((job.timeout_count >= MAX_TIMEOUTS).then_some(None))
    }

    fn insert_response(&self, key: CacheKey, query: ProbeQuery, response: Option<Arc<Value>>, has_timed_out: bool) {
        let mut jobs = self.lock();
        if jobs.get(&key).is_some_and(|job| job.created_at.elapsed() >= CACHE_TTL) {
            jobs.remove(&key);
        }
        if jobs.len() >= MAX_CACHED_JOBS && !jobs.contains_key(&key) {
            jobs.clear();
        }
        let job = jobs.entry(key).or_insert_with(|| JobResponses {
            created_at: Instant::now(),
            responses: HashMap::default(),
            timeout_count: 0,
        });
        job.timeout_count += usize::from(has_timed_out);
        if job.responses.len() < MAX_CACHED_RESPONSES {
            job.responses.insert(query, response);
        }
    }
}

/// Owns the user's child process, and replaces it when a probe hangs.
pub struct Prober {
    identity: Arc<Identity>,
    cache: ProbeCache,
    process: Option<UserProcess>,
    /// The responses of `process`. Every job that it serves had ended when it started.
    responses: HashMap<ProbeQuery, Arc<Value>>,
}

impl Prober {
    pub fn new(identity: Arc<Identity>, process: UserProcess) -> Self {
        Self { identity, cache: ProbeCache::default(), process: Some(process), responses: HashMap::default() }
    }

    pub async fn read_file(&mut self, request: ReadRequest) -> Result<FileContents, ReadError> {
        let mut process = self.take_process().await.ok_or(ReadError::Io("no process could be started".into()))?;
        let response = process.read_file(request).await;
        self.process = Some(process);
        response
    }

    pub fn set_cache(&mut self, cache: ProbeCache) {
        self.cache = cache;
    }

    pub fn get_identity(&self) -> &Identity {
        &self.identity
    }

    /// `None` if the probe failed or timed out.
    pub async fn run_probe<P: Probe>(&mut self, job: &Job, probe: &P) -> Option<P::Facts> {
        let query =
            ProbeQuery { name: std::any::type_name::<P>().into(), arguments: serde_json::to_string(probe).ok()? };
        let key = (self.identity.account.uid, job.cluster.clone(), job.get_parent_id().clone());
        let response = match self.cache.get_response(&key, &query) {
            Some(response) => response,
            None => {
                let result = timeout(PROBE_TIMEOUT, self.send_query(query.clone())).await;
                let has_timed_out = result.is_err();
                let response = result.ok().flatten();
                tracing::debug!("probe {} of job {}: timed out: {has_timed_out}", query.name, job.get_label());
                self.cache.insert_response(key, query, response.clone(), has_timed_out);
                response
            }
        };
        P::Facts::deserialize(&*response?).ok()
    }

    /// The child is killed if this future is dropped or the query fails.
    async fn send_query(&mut self, query: ProbeQuery) -> Option<Arc<Value>> {
        if let Some(response) = self.responses.get(&query) {
            return Some(response.clone());
        }
        let mut process = self.take_process().await?;
        let response = Arc::new(process.run_probe(query.clone()).await?);
        self.process = Some(process);
        if self.responses.len() < MAX_CACHED_RESPONSES {
            self.responses.insert(query, response.clone());
        }
        Some(response)
    }

    async fn take_process(&mut self) -> Option<UserProcess> {
        match self.process.take() {
            Some(process) => Some(process),
            None => UserProcess::start(&self.identity).await,
        }
    }
}
