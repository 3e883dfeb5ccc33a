//! Normalizes accounting rows to the controller's format, so that rules match records from both equally.

use crate::model::{Exit, Job, Phase, State};
use foldhash::HashMap;

/// The fields of a step that are merged into its job.
pub struct Step {
    pub is_batch: bool,
    pub state: State,
    pub exit: Option<Exit>,
    /// The sum of its tasks' peaks.
    pub total_memory: Option<u64>,
    /// The peak of its largest task.
    pub task_memory: Option<u64>,
    pub task_count: Option<u32>,
    pub node_count: Option<u32>,
}

fn add_step_usage(job: &mut Job, step: &Step) {
    let task_count = step.task_count.unwrap_or(1).max(1);
    let default_node_count = if step.is_batch { 1 } else { job.allocation.node_count.unwrap_or(1) };
    let max_node_count = step.task_count.unwrap_or(u32::MAX).max(1);
    let node_count = step.node_count.unwrap_or(default_node_count).clamp(1, max_node_count);
    job.usage.measured_node_count = job.usage.measured_node_count.max(Some(node_count));

    let scale_task_memory = |count: u32| step.task_memory?.checked_mul(count.into());
    let peak = step.total_memory.or(scale_task_memory(task_count));
    if peak > job.usage.peak_memory {
        job.usage.peak_memory = peak;
        job.usage.peak_memory_is_upper_bound = (step.total_memory.is_none() && task_count > 1).then_some(true);
    }
    // Both are upper bounds of one node's peak.
    let bounds = [peak, step.task_count.and_then(|count| scale_task_memory(count.div_ceil(node_count)))];
    let node_peak = if node_count == 1 { peak } else { bounds.into_iter().flatten().min() };
    job.usage.node_peak_memory = job.usage.node_peak_memory.max(node_peak);
}

/// An upper bound above the limit only shows that the tasks differed in size.
fn discard_loose_memory_bounds(job: &mut Job) {
    let Some(limit) = job.allocation.memory else { return };
    if job.usage.peak_memory_is_upper_bound == Some(true) && job.usage.peak_memory > Some(limit) {
        job.usage.peak_memory = None;
        job.usage.peak_memory_is_upper_bound = None;
        job.usage.node_peak_memory = None;
    }
    if job.usage.measured_node_count > Some(1) && job.usage.node_peak_memory > job.get_memory_per_node() {
        job.usage.node_peak_memory = None;
    }
}

pub fn add_step(job: &mut Job, step: Step) {
    add_step_usage(job, &step);
    if step.is_batch {
        job.submission.batch = Some(true);
        // A job that Slurm stopped is recorded as 0:0, and only its script's step has the signal.
        let was_stopped = matches!(job.state, State::Cancelled | State::Timeout | State::Preempted);
        if was_stopped
            && job.outcome.exit.is_some_and(|exit| exit.is_success())
            && step.exit.is_some_and(|exit| exit.signal != 0)
        {
            job.outcome.exit = step.exit;
        }
    } else {
        job.submission.batch.get_or_insert(false);
        // As the controller derives it: the highest status of any step. A table may lack that column.
        let step_exit = if step.state == State::OutOfMemory { Some(Exit::OUT_OF_MEMORY) } else { step.exit };
        let get_severity =
            |exit: &Exit| (*exit == Exit::OUT_OF_MEMORY, exit.code, !matches!(exit.signal, 0 | 9 | 15), exit.signal);
        job.outcome.derived_exit = [step_exit, job.outcome.derived_exit].into_iter().flatten().max_by_key(get_severity);
    }
}

/// Call it with all rows, in accounting's order, once their steps are added.
pub fn finalize_rows(jobs: &mut [Job]) {
    // Rows come by submit time, so other jobs may lie between two runs of one.
    let last: HashMap<_, _> =
        jobs.iter().enumerate().map(|(index, job)| ((job.cluster.clone(), job.id.clone()), index)).collect();
    let mut requeued_exits = HashMap::default();
    for (index, job) in jobs.iter_mut().enumerate() {
        discard_loose_memory_bounds(job);
        job.outcome.previous_exit = requeued_exits.remove(&job.id).flatten();
        if job.state == State::Requeued {
            requeued_exits.insert(job.id.clone(), job.outcome.exit);
        }
        let ran_again = last.get(&(job.cluster.clone(), job.id.clone())) != Some(&index);
        if job.state == State::Requeued || (ran_again && matches!(job.state, State::Preempted | State::NodeFail)) {
            job.outcome.superseded = Some(true);
        }
        if !was_rejected_by_scheduler(job)
            && let Some(reason) = derive_controller_reason(job)
        {
            job.reason = Some(reason.into());
        }
    }
}

/// The job failed without running, so its pending reason is the failure reason.
fn was_rejected_by_scheduler(job: &Job) -> bool {
    job.state == State::Failed && job.reason.is_some() && job.has_never_run()
}

/// Corrects the small differences between a complete row and the controller's record of the same run.
pub fn match_controller(job: &mut Job) {
    if job.submission.batch == Some(false) {
        job.files.stdout = None;
        job.files.stderr = None;
    }
    let is_set_by_slurm =
        matches!(job.state, State::Deadline | State::NodeFail | State::BootFail) || job.has_never_run();
    if is_set_by_slurm && job.outcome.exit == Some(Exit { code: 1, signal: 0 }) {
        job.outcome.exit = Some(Exit { code: 0, signal: 1 });
    } else if job.state == State::Failed && job.outcome.exit.is_some_and(Exit::is_success) {
        // Slurm 22.05's JSON gives every code as 0.
        job.outcome.exit = None;
        job.reason = Some("NonZeroExitCode".into());
    } else if job.has_run() && derive_controller_reason(job).is_none() {
        job.reason = None;
    }
}

/// Accounting keeps the last reason for which a job waited. The controller replaces that when the job ends.
pub fn derive_controller_reason(job: &Job) -> Option<&'static str> {
    match job.state {
        _ if job.state.get_phase() != Phase::Ended => None,
        State::Failed => job
            .outcome
            .exit
            .filter(|exit| !exit.is_success())
            .map(|exit| if exit.code != 0 { "NonZeroExitCode" } else { "RaisedSignal" }),
        State::Timeout => Some("TimeLimit"),
        State::OutOfMemory => Some("OutOfMemory"),
        State::NodeFail => Some("NodeDown"),
        State::Deadline => Some("DeadLine"),
        _ => None,
    }
}
