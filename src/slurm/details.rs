//! Fetches what only `scontrol show job` prints (mail settings), within a budget of requests to the controller.

use super::commands::{CONTROLLER_TIMEOUT, Commands, LOOKUP_TIMEOUT};
use super::{Cluster, Details, ReportedError, SlurmError, is_rate_limited, visit_queue};
use crate::model::{Job, Phase, Text, Timestamp};
use crate::parse::details::{DetailsListing, collect_multiline_text};
use crate::util::interner::Interner;
use crate::util::time::MINUTE;
use foldhash::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

/// With more requests than this, one listing of all jobs replaces the single lookups.
const LISTING_THRESHOLD: usize = 10;

/// How soon a job's details are needed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// It has run before, and only the details distinguish a scrontab run from a requeue.
    Restarted,
    /// A message about it may be sent in this poll.
    Urgent,
    /// They are known, but may have been changed with `scontrol update`.
    Refresh,
    Background,
}

/// A request for the details of a job or array.
pub struct DetailsRequest {
    pub priority: Priority,
    pub id: Text,
    multiline_text: Box<[String]>,
    may_be_purged: bool,
}

impl DetailsRequest {
    pub fn new(job: &Job, priority: Priority, now: Timestamp) -> Self {
        Self {
            priority,
            id: job.get_parent_id().clone(),
            multiline_text: collect_multiline_text(job).into(),
            may_be_purged: job.state.get_phase() == Phase::Ended && job.times.end < Some(now - MINUTE),
        }
    }
}

#[derive(Default)]
pub struct DetailsResponse {
    pub found: HashMap<Text, Arc<Details>>,
    /// The urgent requests that exceeded the budget.
    pub deferred: HashSet<Text>,
}

/// A token bucket for single lookups. It stays well below the defaults of `rl_enable`: 30 requests, and 2 a second.
pub(super) struct LookupBudget {
    capacity: f64,
    tokens: f64,
    refilled_at: Instant,
}

impl LookupBudget {
    const SECONDS_TO_REFILL: f64 = 15.0;

    pub fn new() -> Self {
        let capacity = if is_rate_limited() { LISTING_THRESHOLD as f64 } else { 100.0 };
        Self { capacity, tokens: capacity, refilled_at: Instant::now() }
    }

    /// Grants up to `count` lookups.
    fn acquire_tokens(&mut self, count: usize) -> usize {
        let refill = self.refilled_at.elapsed().as_secs_f64() / Self::SECONDS_TO_REFILL * self.capacity;
        self.tokens = self.capacity.min(self.tokens + refill);
        self.refilled_at = Instant::now();
        let granted = count.min(self.tokens as usize);
        self.tokens -= granted as f64;
        granted
    }

    fn count_available(&mut self) -> usize {
        self.acquire_tokens(0);
        self.tokens as usize
    }
}

impl Commands {
    /// `requests` are sorted by priority.
    pub(super) async fn fetch_details(&self, requests: &[DetailsRequest]) -> DetailsResponse {
        let mut budget = self.lookup_budget.lock().await;
        // The listing holds every user's jobs, so one user's watcher fetches it only when messages depend on it.
        let needed_count = match self.is_single_user() {
            true => requests.iter().filter(|request| request.priority <= Priority::Refresh).count(),
            false => requests.len(),
        };
        let mut response = DetailsResponse::default();
        if needed_count > budget.count_available().min(LISTING_THRESHOLD) {
            response.found = self.list_details(requests).await.unwrap_or_default();
        }

        let remaining: Vec<_> = requests.iter().filter(|request| !response.found.contains_key(&request.id)).collect();
        let urgent_count = remaining.iter().filter(|request| request.priority <= Priority::Urgent).count();
        let granted_count = budget.acquire_tokens(urgent_count.max(LISTING_THRESHOLD).min(remaining.len()));
        let started_at = Instant::now();
        for (index, request) in remaining.into_iter().enumerate() {
            if index >= granted_count || started_at.elapsed() > CONTROLLER_TIMEOUT {
                if request.priority <= Priority::Urgent {
                    response.deferred.insert(request.id.clone());
                }
                continue;
            }
            match self.run_command(self.build_scontrol(&["show", "job"]).arg(&*request.id), LOOKUP_TIMEOUT).await {
                Ok(output) => {
                    let mut details = Details::parse(&output, &request.multiline_text);
                    details.mail.confirmed = true;
                    response.found.insert(request.id.clone(), Arc::new(details));
                }
                Err(error) if error.is_kind(ReportedError::UnknownJob) => {}
                Err(_) => break,
            }
        }
        response
    }

    async fn list_details(&self, requests: &[DetailsRequest]) -> Result<HashMap<Text, Arc<Details>>, SlurmError> {
        let single_line = requests.iter().filter(|request| request.multiline_text.is_empty());
        let mut listing = DetailsListing::new(single_line.map(|request| request.id.clone()).collect());
        let mut process = self.start_command(&mut self.build_scontrol(&["show", "job"]), CONTROLLER_TIMEOUT).await?;
        let mut output = Vec::new();
        while process.read_chunk(&mut output).await? {
            let complete_length = memchr::memrchr(b'\n', &output).map_or(0, |index| index + 1);
            for line in String::from_utf8_lossy(&output[..complete_length]).lines() {
                listing.push_line(line);
            }
            output.drain(..complete_length);
        }
        process.check_exit(true).await?;
        let mut found = listing.into_details();

        // If a job was purged just before the listing, an imitation in a comment would be its only record.
        let mut still_queued = HashSet::default();
        if requests.iter().any(|request| request.may_be_purged && request.priority <= Priority::Refresh) {
            let add_ids = |jobs: Vec<Job>| still_queued.extend(jobs.iter().map(|job| job.get_parent_id().clone()));
            if visit_queue(async |jobs| self.list_queue(jobs).await, add_ids).await.is_err() {
                still_queued.clear();
            }
        }
        let mut interner = Interner::default();
        for request in requests.iter().filter(|request| !request.may_be_purged || still_queued.contains(&request.id)) {
            if let Some(details) = found.get_mut(&request.id) {
                let mut confirmed = Details::clone(details);
                confirmed.mail.confirmed = true;
                *details = interner.intern_value(confirmed);
            }
        }
        Ok(found)
    }
}
