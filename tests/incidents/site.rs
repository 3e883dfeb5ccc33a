//! Generates the seeded job history of a site.

use fastrand::Rng;
use jobherald::testing::{Cause, Diagnosis, ErrorSubject, Event, EventKind, Job, State, Timestamp};

pub const DAY: i64 = 86_400;
/// Faults begin after this many days, and the history ends 28 days later.
pub const ONSET_DAY: i64 = 7;
pub const DAY_COUNT: i64 = ONSET_DAY + 28;
const JOBS_PER_NODE_AND_DAY: usize = 10;
/// Each partition's percentage of the nodes, its failure rate, and the fraction of its failures that have a node's cause.
const PARTITIONS: [(usize, f64, f64); 4] = [(60, 0.06, 0.03), (20, 0.15, 0.12), (15, 0.04, 0.03), (5, 0.3, 0.02)];
/// The error of the planted outage.
pub const OUTAGE_CAUSE: Cause = Cause::MissingLibrary;

/// A node that kills `killed_fraction` of its jobs with `cause`.
#[derive(Clone, Copy)]
pub struct BadNode {
    pub index: usize,
    pub killed_fraction: f64,
    pub cause: Cause,
}

struct User {
    partition_index: usize,
    failure_factor: f64,
    last_node: usize,
    /// The error of the last job, which the next one often repeats.
    last_error: Option<(Cause, usize)>,
}

pub struct SimulatedJob {
    at: i64,
    user_index: usize,
    partition_index: usize,
    nodes: std::ops::Range<usize>,
    /// The cause, and the index of the package or library that it concerns.
    error: Option<(Cause, usize)>,
}

pub struct Site {
    rng: Rng,
    node_count: usize,
    users: Vec<User>,
    pub bad_nodes: Vec<BadNode>,
    /// A day on which a library is missing for 2% of all jobs.
    pub outage_day: Option<i64>,
}

impl Site {
    pub fn new(seed: u64, node_count: usize) -> Self {
        let mut rng = Rng::with_seed(seed);
        let create_user = |_| User {
            partition_index: rng.usize(..PARTITIONS.len()),
            failure_factor: (rng.f64() * 3.0 - 1.8).exp(),
            last_node: 0,
            last_error: None,
        };
        let users = (0..node_count / 2).map(create_user).collect();
        Self { rng, node_count, users, bad_nodes: Vec::new(), outage_day: None }
    }

    pub fn plant_bad_node(&mut self, killed_fraction: f64, cause: Cause) {
        let mut indices = std::iter::repeat_with(|| self.rng.usize(..self.node_count));
        let index = indices.find(|&index| self.bad_nodes.iter().all(|node| node.index != index)).unwrap();
        self.bad_nodes.push(BadNode { index, killed_fraction, cause });
    }

    /// Returns the jobs that end on `day`, in order.
    pub fn generate_day(&mut self, day: i64) -> Vec<SimulatedJob> {
        let mut times: Vec<_> = (0..self.node_count * JOBS_PER_NODE_AND_DAY).map(|_| self.draw_time(day)).collect();
        times.sort_unstable();
        let mut jobs: Vec<_> = times.into_iter().map(|at| self.generate_job(at)).collect();
        for _ in 0..self.node_count.div_ceil(100) {
            jobs.extend(self.generate_array(day));
        }
        for job in &mut jobs {
            for node in self.bad_nodes.iter().filter(|node| day >= ONSET_DAY && job.nodes.contains(&node.index)) {
                if self.rng.f64() < node.killed_fraction {
                    job.error = Some((node.cause, 0));
                }
            }
            if self.outage_day == Some(day) && self.rng.f64() < 0.02 {
                job.error = Some((OUTAGE_CAUSE, 0));
            }
        }
        jobs.sort_by_key(|job| job.at);
        jobs
    }

    /// Half of all jobs end in the eight working hours, and the rest at any time.
    fn draw_time(&mut self, day: i64) -> i64 {
        day * DAY + if self.rng.bool() { self.rng.i64(9 * 3600..17 * 3600) } else { self.rng.i64(0..DAY) }
    }

    /// Draws an index below `count` from a Zipf-like distribution.
    fn draw_heavy_tailed(&mut self, count: usize) -> usize {
        (count as f64 + 1.0).powf(self.rng.f64()) as usize - 1
    }

    fn get_partition_nodes(&self, partition_index: usize) -> std::ops::Range<usize> {
        let get_start =
            |index| PARTITIONS[..index].iter().map(|partition| partition.0).sum::<usize>() * self.node_count / 100;
        get_start(partition_index)..get_start(partition_index + 1)
    }

    fn draw_error(&mut self, node_cause_fraction: f64) -> (Cause, usize) {
        if self.rng.f64() < node_cause_fraction {
            (Cause::GpuError, self.draw_heavy_tailed(10))
        } else if self.rng.f64() < 0.25 {
            (Cause::MissingPackage, self.draw_heavy_tailed(500))
        } else {
            (Cause::Unknown, 0)
        }
    }

    fn generate_job(&mut self, at: i64) -> SimulatedJob {
        let user_index = self.draw_heavy_tailed(self.users.len());
        let any_node = self.rng.usize(..self.node_count);
        let partition_index = if self.rng.f64() < 0.2 {
            self.users[user_index].partition_index
        } else {
            (0..PARTITIONS.len()).find(|&index| self.get_partition_nodes(index).contains(&any_node)).unwrap()
        };
        let partition_nodes = self.get_partition_nodes(partition_index);
        // The scheduler often reuses the node that the user's last job freed.
        let last_node = self.users[user_index].last_node;
        let reuses_node = partition_nodes.contains(&last_node) && self.rng.f64() < 0.4;
        let first_node = if reuses_node { last_node } else { self.rng.usize(partition_nodes.clone()) };
        let width = if self.rng.f64() < 0.12 { 2 + self.draw_heavy_tailed(31) } else { 1 };
        let (_, failure_rate, node_cause_fraction) = PARTITIONS[partition_index];
        let new_error = self.draw_error(node_cause_fraction);
        let user = &mut self.users[user_index];
        user.last_node = first_node;
        if user.last_error.is_none() || self.rng.f64() > 0.35 {
            user.last_error = (self.rng.f64() < failure_rate * user.failure_factor).then_some(new_error);
        }
        let nodes = first_node..partition_nodes.end.min(first_node + width);
        SimulatedJob { at, user_index, partition_index, nodes, error: user.last_error }
    }

    /// Up to 500 tasks on up to 30 nodes. In half of all arrays, most or all tasks fail with one error.
    fn generate_array(&mut self, day: i64) -> Vec<SimulatedJob> {
        let user_index = self.rng.usize(..self.users.len());
        let partition_index = self.users[user_index].partition_index;
        let node_count = 1 + self.draw_heavy_tailed(30);
        let nodes: Vec<_> =
            (0..node_count).map(|_| self.rng.usize(self.get_partition_nodes(partition_index))).collect();
        let failure_rate = [0.0, 0.02, 0.6, 1.0][self.rng.usize(..4)];
        let error = self.draw_error(0.2);
        let start = self.draw_time(day);
        let duration = 600 * (1 + self.draw_heavy_tailed(30) as i64);
        let task_count = 10 * (1 + self.draw_heavy_tailed(50));
        let create_task = |_| {
            let node = nodes[self.rng.usize(..node_count)];
            let error = (self.rng.f64() < failure_rate).then_some(error);
            SimulatedJob {
                at: start + self.rng.i64(0..duration),
                user_index,
                partition_index,
                nodes: node..node + 1,
                error,
            }
        };
        (0..task_count).map(create_task).collect()
    }
}

impl SimulatedJob {
    pub fn to_event(&self, id: usize) -> (Event, Option<ErrorSubject>) {
        let mut job = Job { id: id.to_string().into(), state: State::Completed, ..Job::default() };
        job.user = Some(format!("user{}", self.user_index).into());
        job.submission.partition = Some(format!("partition{}", self.partition_index).into());
        let std::ops::Range { start, end } = self.nodes;
        job.allocation.nodes =
            Some(if end - start == 1 { format!("n{start}") } else { format!("n[{start}-{}]", end - 1) }.into());
        let mut event = Event::new(EventKind::Completed, Timestamp::from_unix(self.at), job);
        let Some((cause, subject_index)) = self.error else { return (event, None) };
        event.kind = EventKind::Failed;
        event.job.state = State::Failed;
        event.diagnosis = Some(Diagnosis::new(cause, cause.as_str(), ""));
        let values = [("package".into(), subject_index.to_string())].into();
        (event, Some(ErrorSubject { entry: String::new(), cause, message: String::new(), values }))
    }
}
