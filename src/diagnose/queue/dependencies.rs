//! Follows chains of dependencies to their roots, in time linear in the number of dependencies.

use crate::diagnose::pending::get_pending_cause;
use crate::model::{BlockedJobs, Cause, DependencyRoot, Job, Phase, State, Text};
use crate::util::interner::Interner;
use foldhash::{HashMap, HashSet};
use std::sync::Arc;

const MAX_BLOCKED_IDS: usize = 10;

/// One item of a job's `Dependency`, such as `afterok:12_*(failed)`.
struct Edge<'a> {
    kind: &'a str,
    target: &'a str,
    is_failed: bool,
}

fn iter_edges(dependency: &str) -> impl Iterator<Item = Edge<'_>> {
    dependency.split([',', '?']).filter_map(|item| {
        let (kind, rest) = item.split_once(':')?;
        let target = rest.split(['(', '+']).next()?.trim_end_matches("_*");
        let is_id = target.split('_').all(|part| part.parse::<u32>().is_ok());
        is_id.then_some(Edge { kind, target, is_failed: item.ends_with("(failed)") })
    })
}

struct Vertex {
    label: Text,
    /// Set only for a pending job, or one that never ran.
    dependency: Option<Text>,
    status: Arc<Status>,
}

/// The part of a vertex that many jobs share.
#[derive(PartialEq, Eq, Hash)]
struct Status {
    user: Option<Text>,
    state: State,
    /// These two are set only for a pending job.
    reason: Option<Text>,
    cause: Option<Cause>,
}

impl Status {
    fn has_failed(&self) -> bool {
        self.state.get_phase() == Phase::Ended && self.state != State::Completed
    }

    /// An array is represented by its task with the highest rank.
    fn get_rank(&self) -> u8 {
        match self.state.get_phase() {
            Phase::Ended if self.has_failed() => 3,
            Phase::Ended => 0,
            Phase::Pending => 1,
            _ => 2,
        }
    }
}

#[derive(Clone, Copy)]
struct Chain<'a> {
    parent: &'a str,
    root: &'a str,
    root_status: Option<&'a Status>,
    kind: &'a str,
    is_broken: bool,
    /// Slurm has seen the break and kept the job. Otherwise it may cancel it, which satisfies an `afterany` on it.
    is_stable: bool,
}

impl Chain<'_> {
    /// Whether it is broken, and its root is a job of `user`.
    fn is_broken_by(&self, user: &Option<Text>) -> bool {
        self.is_broken && self.root_status.is_some_and(|root| root.user == *user)
    }
}

/// The state and dependencies of the jobs in a listing.
#[derive(Default)]
pub struct DependencyGraph {
    /// By label, and by array id.
    vertices: HashMap<Text, Vertex>,
    statuses: Interner<Status>,
    /// The keys of the pending jobs that have a dependency, and their statuses.
    pending_dependents: Vec<(Text, Arc<Status>)>,
}

impl DependencyGraph {
    pub fn reserve_jobs(&mut self, job_count: usize) {
        self.vertices.reserve(job_count);
    }

    pub fn insert_job(&mut self, job: &Job) {
        let is_pending = job.state.get_phase() == Phase::Pending;
        let status = self.statuses.intern_value(Status {
            user: job.user.clone(),
            state: job.state.clone(),
            reason: if is_pending { job.get_reason_code().map(Text::from) } else { None },
            cause: is_pending.then(|| get_pending_cause(job)),
        });
        if is_pending && job.submission.dependency.is_some() {
            self.pending_dependents.push((get_key(job), status.clone()));
        }
        let create_vertex = || Vertex {
            label: get_key(job),
            dependency: if is_pending || !job.has_run() { job.submission.dependency.clone() } else { None },
            status: status.clone(),
        };
        if let Some(array) = &job.array_job_id {
            let vertex = create_vertex();
            if self.vertices.get(array).is_none_or(|known| known.status.get_rank() < status.get_rank()) {
                self.vertices.insert(array.clone(), vertex);
            }
        }
        if !job.is_task_range() {
            self.vertices.insert(job.get_label(), create_vertex());
        }
    }

    pub fn has_pending_dependents(&self) -> bool {
        !self.pending_dependents.is_empty()
    }

    /// Returns the targets of failed dependencies that are not in the graph.
    pub fn list_missing_targets(&self) -> HashSet<Text> {
        let edges = self.vertices.values().filter_map(|vertex| vertex.dependency.as_deref()).flat_map(iter_edges);
        edges
            .filter(|edge| edge.is_failed && !self.vertices.contains_key(edge.target))
            .map(|edge| edge.target.into())
            .collect()
    }

    /// `jobs` are in the graph, and include all that have ended. Unless `shows_other_users`, a chain ends at another user's job.
    pub fn resolve_chains<'a>(
        &self,
        jobs: impl Iterator<Item = &'a Job>,
        shows_other_users: bool,
    ) -> DependencyFacts<'_> {
        let resolver = Resolver::new(self, shows_other_users);
        let mut blocked_ids: HashMap<&str, Vec<Text>> = HashMap::default();
        for (key, status) in &self.pending_dependents {
            if let Some(chain) = resolver.find_chain(key)
                && chain.is_broken_by(&status.user)
            {
                blocked_ids.entry(chain.root).or_default().push(key.clone());
            }
        }
        let blocked: HashMap<_, _> = blocked_ids.into_iter().map(|(root, ids)| (root, summarize_ids(ids))).collect();
        let records = jobs
            .filter(|job| job.state.get_phase() == Phase::Ended && blocked.contains_key(&*get_key(job)))
            .map(|job| (get_key(job), Arc::new(job.clone())))
            .collect();
        DependencyFacts { resolver, blocked, records }
    }
}

/// The chains of a complete graph.
pub struct DependencyFacts<'a> {
    resolver: Resolver<'a>,
    /// By the key of a root.
    blocked: HashMap<&'a str, Arc<BlockedJobs>>,
    records: HashMap<Text, Arc<Job>>,
}

impl DependencyFacts<'_> {
    /// Sets the root of each pending job in `jobs`, and the jobs that each root blocks.
    pub fn add_to(&self, jobs: &mut [Job]) {
        for job in jobs {
            match job.state.get_phase() {
                Phase::Pending if job.submission.dependency.is_some() => self.add_root(job),
                Phase::Ended => {
                    if let Some(blocked_jobs) = self.blocked.get(&*get_key(job)) {
                        job.queue_facts.get_or_insert_default().blocked_jobs = Some(blocked_jobs.clone());
                    }
                }
                _ => {}
            }
        }
    }

    fn add_root(&self, job: &mut Job) {
        let Some(chain) = self.resolver.find_chain(&get_key(job)) else { return };
        let is_broken_by_owner = chain.is_broken_by(&job.user);
        let facts = job.queue_facts.get_or_insert_default();
        facts.root = Some(Box::new(DependencyRoot {
            id: chain.root.into(),
            kind: chain.kind.into(),
            parent: (chain.parent != chain.root).then(|| chain.parent.into()),
            is_broken: chain.is_broken,
            state: chain.root_status.map(|root| root.state.clone()),
            reason: chain.root_status.and_then(|root| root.reason.clone()),
            cause: chain.root_status.and_then(|root| root.cause),
            record: if is_broken_by_owner { self.records.get(chain.root).cloned() } else { None },
        }));
        if is_broken_by_owner {
            facts.blocked_jobs = self.blocked.get(chain.root).cloned();
        }
    }
}

/// Returns the id by which commands and dependencies name the job.
fn get_key(job: &Job) -> Text {
    if job.is_task_range() { job.get_parent_id().clone() } else { job.get_label() }
}

fn summarize_ids(mut ids: Vec<Text>) -> Arc<BlockedJobs> {
    let count = ids.len();
    ids.sort_unstable_by(|left, right| (left.len(), left).cmp(&(right.len(), right)));
    ids.truncate(MAX_BLOCKED_IDS);
    Arc::new(BlockedJobs { count, ids })
}

struct Resolver<'a> {
    graph: &'a DependencyGraph,
    shows_other_users: bool,
    /// `None` while a vertex is being visited, which ends a cycle.
    chains: HashMap<&'a str, Option<Chain<'a>>>,
}

impl<'a> Resolver<'a> {
    /// Visits parents first. The stack is explicit, because a chain can be as long as the queue.
    fn new(graph: &'a DependencyGraph, shows_other_users: bool) -> Self {
        let mut resolver = Self { graph, shows_other_users, chains: HashMap::default() };
        resolver.chains.reserve(graph.pending_dependents.len());
        let dependents = graph.vertices.iter().filter(|(_, vertex)| vertex.dependency.is_some());
        let mut unvisited = dependents.map(|(key, vertex)| (&**key, vertex, false));
        let mut stack = Vec::new();
        while let Some((key, vertex, has_visited_parents)) = stack.pop().or_else(|| unvisited.next()) {
            if has_visited_parents {
                let chain = resolver.select_chain(vertex);
                resolver.chains.insert(key, chain);
            } else if let Some(dependency) = &vertex.dependency
                && !resolver.chains.contains_key(key)
            {
                resolver.chains.insert(key, None);
                stack.push((key, vertex, true));
                let parents = iter_edges(dependency).filter_map(|edge| graph.vertices.get_key_value(edge.target));
                stack.extend(parents.map(|(key, parent)| (&**key, parent, false)));
            }
        }
        resolver
    }

    fn find_chain(&self, key: &str) -> Option<Chain<'a>> {
        *self.chains.get(key)?
    }

    /// With `?` any one dependency suffices, so an intact one is preferred. Otherwise a broken one is.
    fn select_chain(&self, vertex: &'a Vertex) -> Option<Chain<'a>> {
        let dependency = vertex.dependency.as_deref()?;
        let is_alternative = dependency.contains('?');
        let chains = iter_edges(dependency).map(|edge| self.follow_edge(vertex, &edge));
        let mut chain = chains.min_by_key(|chain| chain.is_broken == is_alternative)?;
        chain.is_stable |= vertex.status.reason.as_deref() == Some("DependencyNeverSatisfied");
        Some(chain)
    }

    fn follow_edge(&self, child: &Vertex, edge: &Edge<'a>) -> Chain<'a> {
        let parent = self.graph.vertices.get(edge.target);
        let parent = parent.filter(|parent| self.shows_other_users || parent.status.user == child.status.user);
        let direct = Chain {
            parent: parent.map_or(edge.target, |parent| &parent.label),
            root: parent.map_or(edge.target, |parent| &parent.label),
            root_status: parent.map(|parent| &*parent.status),
            kind: edge.kind,
            is_broken: edge.is_failed,
            is_stable: false,
        };
        let Some(parent) = direct.root_status else { return direct };
        let needs_success = edge.kind == "afterok";
        // Slurm marks the dependency only at its next scheduling pass.
        let is_broken = edge.is_failed || needs_success && parent.has_failed();
        let is_pending = parent.state.get_phase() == Phase::Pending;
        match self.chains.get(edge.target).copied().flatten() {
            Some(chain) if is_pending && chain.is_broken => {
                Chain { parent: direct.parent, is_broken: is_broken || needs_success || chain.is_stable, ..chain }
            }
            // Slurm cancelled the parent for its own broken dependency.
            Some(chain) if is_broken && chain.is_broken => Chain { parent: direct.parent, ..chain },
            Some(chain) if !is_broken && parent.cause == Some(Cause::Dependency) => {
                Chain { parent: direct.parent, ..chain }
            }
            _ if parent.cause == Some(Cause::NeverStarts) => Chain { is_broken: true, is_stable: true, ..direct },
            _ => Chain { is_broken, ..direct },
        }
    }
}
