//! Classifies how a job ended, from its record alone.

use super::exit::{ExitClass, ExitScope};
use super::pending;
use crate::model::{Cause, Exit, Job, Seconds, State};
use crate::util::time::MINUTE;

/// A log that is idle for less than this does not suggest a hang.
pub const MIN_IDLE_TIME: Seconds = Seconds::minutes(15);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Termination {
    Timeout(TimeoutKind),
    MissedDeadline,
    Cancelled(Cancellation),
    /// Removed because of `--kill-on-invalid-dep`.
    InvalidDependency,
    OutOfMemory(ExitScope),
    /// SIGKILL near the memory limit, without an out-of-memory record.
    ProbablyOutOfMemory {
        used_fraction: f64,
    },
    NodeFailure,
    BootFailure,
    Preempted,
    OutputFileError,
    LaunchFailure,
    /// Slurm failed it before it started, with a reason that rules out a start.
    Rejected,
    RejectedWithoutReason,
    Exited(ExitClass),
    /// A step failed, and the script exited with 0.
    StepFailure(ExitClass),
    /// The reason is `NonZeroExitCode`, and the record has no exit code.
    UnrecordedExitCode,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimeoutKind {
    TimeLimit,
    Hang {
        idle_time: Seconds,
    },
    /// Slurm also gives TIMEOUT when a reservation ends or a group's TRES minutes run out.
    BeforeTimeLimit,
    InactiveLimit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cancellation {
    AfterFailedDependency,
    WhilePending,
    AfterRequeue,
    WhileRunning { signal: Option<u8> },
}

impl Termination {
    pub fn to_cause(self) -> Cause {
        match self {
            Self::Timeout(_) | Self::MissedDeadline => Cause::TimeLimit,
            Self::Cancelled(_) => Cause::Cancelled,
            Self::InvalidDependency => Cause::Dependency,
            Self::OutOfMemory(_) | Self::ProbablyOutOfMemory { .. } => Cause::OutOfMemory,
            Self::NodeFailure | Self::BootFailure => Cause::NodeFailure,
            Self::Preempted => Cause::Preempted,
            Self::OutputFileError | Self::LaunchFailure => Cause::LaunchError,
            Self::Rejected => Cause::NeverStarts,
            Self::Exited(class) | Self::StepFailure(class) => class.to_cause(),
            Self::RejectedWithoutReason | Self::UnrecordedExitCode | Self::Unknown => Cause::Unknown,
        }
    }
}

/// Returns `None` for a job that succeeded.
pub fn classify_termination(job: &Job) -> Option<Termination> {
    Some(match job.state {
        State::Timeout => Termination::Timeout(classify_timeout(job)),
        State::Cancelled => classify_cancellation(job),
        State::OutOfMemory => Termination::OutOfMemory(ExitScope::Job),
        State::NodeFail => Termination::NodeFailure,
        State::BootFail => Termination::BootFailure,
        State::Preempted => Termination::Preempted,
        State::Deadline => Termination::MissedDeadline,
        _ if job.outcome.exit == Some(Exit::OUT_OF_MEMORY) => Termination::OutOfMemory(ExitScope::Job),
        _ if list_exits(job).any(|exit| exit == Exit::OUT_OF_MEMORY) => Termination::OutOfMemory(ExitScope::Step),
        State::Completed => Termination::StepFailure(find_failed_step(job)?.into()),
        _ => classify_failure(job),
    })
}

pub fn classify_timeout(job: &Job) -> TimeoutKind {
    let unused_time = job.times.time_limit.zip(job.times.run_time).map(|(limit, run_time)| limit - run_time);
    if job.get_reason_code() == Some("InactiveLimit") {
        TimeoutKind::InactiveLimit
    } else if unused_time > Some(MINUTE) {
        TimeoutKind::BeforeTimeLimit
    } else {
        detect_hang(job).map_or(TimeoutKind::TimeLimit, |idle_time| TimeoutKind::Hang { idle_time })
    }
}

/// Returns the idle time of the job's logs, if it is long enough to suggest a hang.
pub fn detect_hang(job: &Job) -> Option<Seconds> {
    let idle_time = job.files.silent_for?;
    (idle_time >= MIN_IDLE_TIME && idle_time >= job.times.run_time? / 3).then_some(idle_time)
}

/// Whether the job's only node was measured, and used under 1% of one CPU.
pub fn has_idle_cpus(job: &Job) -> bool {
    // A site that gathers no usage records 0 CPU seconds, and no memory either.
    let is_measured = job.usage.peak_memory.is_some() && !job.is_multi_node() && job.allocation.gpus.unwrap_or(0) == 0;
    is_measured && job.usage.cpu_time.zip(job.times.run_time).is_some_and(|(used, run_time)| used * 100 < run_time)
}

fn classify_cancellation(job: &Job) -> Termination {
    if job.get_reason_code() == Some("DependencyNeverSatisfied") {
        let is_automatic =
            job.submission.kill_on_invalid_dependency == Some(true) && job.is_cancelled_by_owner() != Some(true);
        return if is_automatic {
            Termination::InvalidDependency
        } else {
            Termination::Cancelled(Cancellation::AfterFailedDependency)
        };
    }
    // A requeued or scrontab job retains the exit status of its previous run.
    let has_no_own_exit = job.outcome.exit.is_none_or(Exit::is_success) || job.submission.cron == Some(true);
    Termination::Cancelled(if job.has_never_run() && job.restarts > Some(0) {
        Cancellation::AfterRequeue
    } else if job.has_never_run() && has_no_own_exit {
        Cancellation::WhilePending
    } else {
        let is_real_signal = |signal: &u8| (1..Exit::NO_OUTPUT_FILE.signal).contains(signal);
        Cancellation::WhileRunning { signal: job.outcome.exit.map(|exit| exit.signal).filter(is_real_signal) }
    })
}

/// Returns the exit statuses of the script and the steps of every component.
fn list_exits(job: &Job) -> impl Iterator<Item = Exit> {
    let components = std::iter::once(job).chain(job.components.iter().flatten());
    components.flat_map(|component| [component.outcome.exit, component.outcome.derived_exit]).flatten()
}

/// A script's exit code is its last command's, so 0 can hide a failed step.
fn find_failed_step(job: &Job) -> Option<Exit> {
    // Failed steps are normal in an interactive session.
    if job.submission.batch == Some(false) {
        return None;
    }
    // Steps that outlive the script receive SIGKILL or SIGTERM.
    list_exits(job).find(|exit| !exit.is_success() && !matches!(exit.signal, 9 | 15))
}

fn classify_failure(job: &Job) -> Termination {
    let was_killed = job.outcome.exit.is_some_and(|exit| exit.signal == 9 || exit.code == 137);
    if was_killed
        && job.usage.peak_memory_is_upper_bound.is_none()
        && let Some(used_fraction @ 0.98..) = job.get_memory_fraction()
    {
        return Termination::ProbablyOutOfMemory { used_fraction };
    }
    match (job.outcome.exit, job.get_reason_code()) {
        (Some(Exit::NO_OUTPUT_FILE), _) => Termination::OutputFileError,
        // Older Slurm versions also give these reasons to any script that a signal killed.
        (
            None | Some(Exit { code: 0, signal: 0 | 1 }),
            Some("JobLaunchFailure" | "SystemFailure" | "Prolog" | "BurstBufferOperation"),
        ) => Termination::LaunchFailure,
        (None | Some(Exit { code: 0, signal: 0 | 1 }), Some(_))
            if job.has_never_run() && pending::get_pending_cause(job) == Cause::NeverStarts =>
        {
            Termination::Rejected
        }
        // The controller records its own failures as signal 1.
        (Some(Exit { code: 0, signal: 0 | 1 }), _) if job.has_never_run() => Termination::RejectedWithoutReason,
        (Some(exit), _) => Termination::Exited(exit.into()),
        (None, Some("NonZeroExitCode")) => Termination::UnrecordedExitCode,
        (None, _) => Termination::Unknown,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpus_are_idle_only_if_their_usage_was_measured() {
        let mut job = Job::default();
        job.times.run_time = Some(Seconds(600));
        job.usage.cpu_time = Some(Seconds(1));
        assert!(!has_idle_cpus(&job));
        job.usage.peak_memory = Some(1 << 20);
        assert!(has_idle_cpus(&job));
        job.usage.cpu_time = Some(Seconds(60));
        assert!(!has_idle_cpus(&job));
    }

    #[test]
    fn state_and_exit_status_determine_the_termination() {
        for (state, code, signal, expected) in [
            (State::Completed, 0, 0, None),
            (State::Failed, 127, 0, Some(Termination::Exited(ExitClass::CommandNotFound))),
            (State::Failed, 139, 0, Some(Termination::Exited(ExitClass::ChildSignal { code: 139, signal: 11 }))),
            (State::Failed, 0, 53, Some(Termination::OutputFileError)),
            (State::Cancelled, 0, 15, Some(Termination::Cancelled(Cancellation::WhileRunning { signal: Some(15) }))),
        ] {
            let mut job = Job { state, ..Job::default() };
            job.outcome.exit = Some(Exit { code, signal });
            assert_eq!(classify_termination(&job), expected);
        }
    }
}
