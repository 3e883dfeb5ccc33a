//! Queries the scheduler's state for the pending jobs that need it, and caches each section.

use super::commands::Commands;
use super::{Cluster, Selection, collect_queue};
use crate::diagnose::get_pending_cause;
use crate::diagnose::queue::{self, DependencyFacts, DependencyGraph, JobLimits, QueueAnalyzer, QueueRanking, Section};
use crate::model::scheduler::{AccountingLimits, SchedulerState};
use crate::model::{Cause, Job, Phase, QueueFacts, State, Text, Timestamp};
use crate::parse::{limits, scheduler};
use foldhash::{HashMap, HashSet};
use std::hash::BuildHasher;
use std::time::{Duration, Instant};

/// A section is queried again after this long, if a pending job still needs it.
const CACHE_TTL: Duration = Duration::from_secs(300);
/// The listing of all users' pending jobs is the largest reply. No job is reported as waiting any sooner.
const MIN_QUEUE_AGE: Duration = Duration::from_secs(60);
const LISTING_TIMEOUT: Duration = Duration::from_secs(10);
/// The number of purged jobs that one poll requests from accounting.
const MAX_PURGED_LOOKUPS: usize = 100;

/// One command's output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listing {
    Section(Section),
    /// The flags of each QOS, which only slurmdbd has.
    QosOptions,
}

/// Adds [`QueueFacts`] to jobs. Each section is queried at most once in a poll.
pub struct SchedulerCache {
    state: SchedulerState,
    ranking: QueueRanking,
    /// The start of the poll that queried each section.
    queried_at: HashMap<Section, Instant>,
    poll_started_at: Instant,
    /// A job with a new reason refreshes the sections that are older than this.
    min_age: Duration,
    /// Hashes of the pending jobs and their reasons, in this poll and the one before.
    current_waits: HashSet<u64>,
    previous_waits: HashSet<u64>,
    /// Accounting's rows for the targets of failed dependencies that the controller has purged.
    purged_jobs: HashMap<Text, Option<Job>>,
}

impl SchedulerCache {
    pub fn new(min_age: Duration) -> Self {
        Self {
            state: SchedulerState::default(),
            ranking: QueueRanking::default(),
            queried_at: HashMap::default(),
            poll_started_at: Instant::now(),
            min_age,
            current_waits: HashSet::default(),
            previous_waits: HashSet::default(),
            purged_jobs: HashMap::default(),
        }
    }

    pub fn start_poll(&mut self) {
        self.poll_started_at = Instant::now();
        self.previous_waits = std::mem::take(&mut self.current_waits);
    }

    /// Compares each job that has a `request` with the scheduler's state, and removes the request.
    pub async fn add_limit_facts(&mut self, cluster: &dyn Cluster, jobs: &mut [Job], now: Timestamp) {
        for job in jobs.iter().filter(|job| job.request.is_some()) {
            let wait = (&job.id, &job.reason, &job.submission.partition, &job.submission.qos, job.times.time_limit);
            let hash = foldhash::fast::FixedState::default().hash_one(wait);
            self.current_waits.insert(hash);
            let is_new = !self.previous_waits.contains(&hash);
            for section in queue::list_required_sections(job) {
                self.refresh_section(cluster, section, is_new).await;
            }
        }
        let mut analyzer = QueueAnalyzer::new(&self.state, &self.ranking);
        for job in jobs {
            if let Some(request) = job.request.take() {
                let facts = analyzer.find_facts(job, &request, now);
                job.queue_facts = (facts != QueueFacts::default()).then(|| Box::new(facts));
            }
        }
    }

    /// `graph` holds the rest of the listing. `jobs` must include those that have ended.
    /// `None` if no pending job has a dependency.
    pub async fn resolve_dependencies<'a>(
        &mut self,
        cluster: &dyn Cluster,
        graph: &'a mut DependencyGraph,
        jobs: &[Job],
    ) -> Option<DependencyFacts<'a>> {
        for job in jobs {
            graph.insert_job(job);
        }
        if !graph.has_pending_dependents() {
            return None;
        }
        self.refresh_section(cluster, Section::Settings, false).await;
        self.load_purged_jobs(cluster, graph.list_missing_targets()).await;
        let purged_jobs = self.purged_jobs.values().flatten();
        for job in purged_jobs.clone() {
            graph.insert_job(job);
        }
        Some(graph.resolve_chains(jobs.iter().chain(purged_jobs), !self.state.settings.is_private("jobs")))
    }

    async fn load_purged_jobs(&mut self, cluster: &dyn Cluster, targets: HashSet<Text>) {
        self.purged_jobs.retain(|id, _| targets.contains(id));
        let unknown = targets.into_iter().filter(|id| !self.purged_jobs.contains_key(id));
        let ids: Vec<_> = unknown.take(MAX_PURGED_LOOKUPS).collect();
        if ids.is_empty() {
            return;
        }
        // A failed query is not repeated, so an unresponsive slurmdbd delays only one poll.
        let rows = cluster.query_rows(&ids).await.unwrap_or_default();
        for id in ids {
            let is_final_row = |row: &&Job| {
                row.has_matching_id(|known| id == known)
                    && row.state.get_phase() == Phase::Ended
                    && row.outcome.superseded.is_none()
            };
            let row = rows.iter().filter(is_final_row).min_by_key(|row| row.state == State::Completed);
            self.purged_jobs.insert(id, row.cloned());
        }
    }

    async fn refresh_section(&mut self, cluster: &dyn Cluster, section: Section, is_for_new_job: bool) {
        let max_age = match section {
            Section::Settings if self.state.settings.private_data.is_some() => CACHE_TTL,
            _ if !is_for_new_job => CACHE_TTL,
            Section::Queue => MIN_QUEUE_AGE,
            _ => self.min_age,
        };
        let is_fresh = self.queried_at.get(&section).is_some_and(|&time| self.poll_started_at - time <= max_age);
        if is_fresh {
            return;
        }
        let settings = &self.state.settings;
        let is_useful = match section {
            Section::Settings => true,
            _ if settings.private_data.is_none() => false,
            Section::Limits => settings.enforces_limits,
            Section::Queue => !settings.is_private("jobs"),
            Section::Nodes => !settings.is_private("nodes"),
            Section::Reservations => !settings.is_private("reservations"),
            Section::Partitions | Section::Licenses => true,
        };
        let output = if is_useful { cluster.query_listing(Listing::Section(section)).await } else { None };
        self.queried_at.insert(section, self.poll_started_at);
        let text = output.as_deref().unwrap_or_default();
        match section {
            Section::Settings => self.state.settings = scheduler::parse_settings(text),
            Section::Partitions => self.state.partitions = scheduler::parse_partitions(text),
            Section::Limits if !is_useful => self.state.accounting = Some(AccountingLimits::default()),
            Section::Limits => {
                let options = cluster.query_listing(Listing::QosOptions).await;
                self.state.accounting = options.and_then(|options| limits::parse_limits(text, &options));
            }
            Section::Nodes => {
                self.state.nodes = scheduler::parse_nodes(text);
                self.state.node_limits = queue::list_node_limits(&self.state.nodes);
            }
            Section::Reservations => self.state.reservations = scheduler::parse_reservations(text),
            Section::Licenses => self.state.licenses = scheduler::parse_licenses(text),
            Section::Queue => self.ranking = QueueRanking::new(scheduler::parse_queue(text)),
        }
    }
}

pub fn has_pending_dependency(job: &Job) -> bool {
    job.state.get_phase() == Phase::Pending && job.submission.dependency.is_some()
}

impl Commands {
    pub(super) async fn run_listing(&self, listing: Listing) -> Option<String> {
        let show = |arguments: &[&str]| self.build_scontrol(&[&["--oneliner", "show"], arguments].concat());
        let build_table = |program, arguments: &[&str]| {
            let mut command = self.build_program(program);
            command.arg(self.get_cluster_option()).args(["--all", "--noheader"]).args(arguments);
            command
        };
        let mut command = match listing {
            Listing::Section(Section::Settings) => self.build_scontrol(&["show", "config"]),
            Listing::Section(Section::Partitions) => show(&["partition"]),
            Listing::Section(Section::Limits) => show(&["assoc_mgr", "flags=assoc,qos"]),
            Listing::Section(Section::Reservations) => show(&["reservation"]),
            Listing::Section(Section::Licenses) => show(&["licenses"]),
            Listing::Section(Section::Nodes) => build_table("sinfo", &["--Node", "--format", scheduler::NODE_FORMAT]),
            Listing::Section(Section::Queue) => {
                build_table("squeue", &["--states=PD", "--priority", "--format", scheduler::QUEUE_FORMAT])
            }
            Listing::QosOptions => {
                let mut sacctmgr = self.build_program("sacctmgr");
                sacctmgr.args(["--noheader", "--parsable2", "show", "qos", limits::QOS_OPTIONS_FORMAT]);
                sacctmgr
            }
        };
        let output = self.run_command(&mut command, LISTING_TIMEOUT).await;
        output.inspect_err(|error| tracing::debug!("cannot query {listing:?}: {error}")).ok()
    }

    /// Adds what blocks each pending job of `jobs`, and what each failed one blocks. They have one owner.
    /// A query that fails costs only its facts.
    pub async fn add_queue_facts(&self, jobs: &mut Vec<Job>, now: Timestamp) {
        let mut cache = SchedulerCache::new(Duration::ZERO);
        let has_failed = |job: &Job| job.state.get_phase() == Phase::Ended && job.state != State::Completed;
        let explained_count = jobs.len();
        let has_dependency = jobs.iter().any(has_pending_dependency);
        if let Some(owner) = jobs.first().and_then(|job| job.user.clone())
            && (has_dependency || jobs.iter().any(has_failed))
        {
            let listing = collect_queue(async |sender| self.query_squeue(Selection::User(&owner), sender).await).await;
            let explained_ids: HashSet<_> = jobs.iter().map(|job| job.id.clone()).collect();
            for mut job in listing.map(|(others, _)| others).unwrap_or_default() {
                // Another job's limits matter only if they block a job that depends on it.
                if !has_dependency || get_pending_cause(&job) != Cause::QueueLimit {
                    job.request = None;
                }
                if !explained_ids.contains(&job.id) {
                    jobs.push(job);
                }
            }
        }
        cache.add_limit_facts(self, jobs, now).await;
        if let Some(facts) = cache.resolve_dependencies(self, &mut DependencyGraph::default(), jobs).await {
            facts.add_to(jobs);
        }
        jobs.truncate(explained_count);
    }

    /// Returns the most that a job with the same owner, partition, QOS, account and node count may request.
    pub async fn query_job_limits(&self, job: &Job) -> JobLimits {
        let mut cache = SchedulerCache::new(Duration::ZERO);
        for section in [Section::Settings, Section::Partitions, Section::Limits, Section::Nodes] {
            cache.refresh_section(self, section, true).await;
        }
        queue::find_job_limits(job, &cache.state)
    }
}
