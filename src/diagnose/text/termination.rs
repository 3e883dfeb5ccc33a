//! Text for a job that has ended.

use super::exit::{describe_exit, format_signal, format_subject, is_log_unread};
use super::pending::write_failed_dependency;
use super::{
    create_text, format_command, format_memory_limit, format_node, format_percentage, format_time_phrase,
    write_log_hint, write_node_failure,
};
use crate::diagnose::exit::ExitScope;
use crate::diagnose::termination::{Cancellation, Termination, TimeoutKind, has_idle_cpus};
use crate::model::{DiagnosisText, Job, LogStatus, State};
use crate::util::text::{format_duration, quote_code};

const MEMORY_HINT: &str = "Ask for more with `--mem`, or make it hold less at once: smaller batches, fewer workers.";
const RETRY_HINT: &str = "Submit it again. If that fails too, give the administrators the job's id.";
const SCRIPT_CONTINUED: &str = " The script continued and exited 0.";

pub fn describe_termination(termination: &Termination, job: &Job) -> DiagnosisText {
    let memory_limit = job.get_memory_per_node().map(|limit| format_memory_limit(limit, job));
    let describe_unknown_error = |summary| add_log_status(create_text(summary, write_log_hint(job, "the error")), job);
    match *termination {
        Termination::Timeout(kind) => describe_timeout(kind, job),
        Termination::MissedDeadline => create_text(
            match (job.has_run(), job.has_never_run()) {
                (true, _) => "It reached its `--deadline`.",
                (_, true) => "It could not start in time to meet its `--deadline`. Slurm removed it from the queue.",
                _ => "It could not meet its `--deadline`.",
            },
            "Submit it again with a later `--deadline` or a shorter `--time`.",
        ),
        Termination::Cancelled(cancellation) => describe_cancellation(cancellation, job),
        Termination::InvalidDependency => create_text(
            format!("{}. Slurm removed it because of `--kill-on-invalid-dep`.", write_failed_dependency(job)),
            "Fix that job first, then submit both again.",
        ),
        Termination::OutOfMemory(scope) => create_text(
            format!(
                "{} ran out of memory. A process was killed at the job's limit{}.{}",
                format_subject(scope),
                memory_limit.map_or_else(String::new, |limit| format!(" of {limit}")),
                if job.state == State::Completed { SCRIPT_CONTINUED } else { "" }
            ),
            MEMORY_HINT,
        ),
        Termination::ProbablyOutOfMemory { used_fraction } => {
            let summary = format!(
                "It probably ran out of memory. It had used {} of its {} when it was killed.",
                format_percentage(used_fraction),
                memory_limit.unwrap_or_default()
            );
            add_log_status(create_text(summary, MEMORY_HINT), job)
        }
        Termination::NodeFailure => create_text(
            write_node_failure(job),
            "Submit it again. Next time, `--requeue` lets Slurm do that by itself.",
        ),
        Termination::BootFailure => create_text(
            format!("{} did not boot, so the job never ran. That is not the job's fault.", format_node(job)),
            "Submit it again, and tell the administrators if it happens twice.",
        ),
        Termination::Preempted => create_text(
            format!(
                "It was preempted by a job with higher priority{}. That is not the job's fault.",
                format_time_phrase("after", job.times.run_time)
            ),
            "Submit it again. With `--requeue` and checkpoints it can resume by itself; or use a partition or QOS that is not preempted.",
        ),
        Termination::OutputFileError => create_text(
            "Slurm could not open its output file. The script never ran, so there is no log.",
            format!(
                "Check that the directory of {} exists, that you may write there, and that your quota is not full.",
                job.get_stdout_path().map_or_else(|| "`--output`".into(), |path| quote_code(&path))
            ),
        ),
        Termination::LaunchFailure => {
            let summary = "Slurm could not launch it. That is usually a fault of the node, not of the script.";
            add_log_status(create_text(summary, RETRY_HINT), job)
        }
        Termination::Rejected => create_text(
            format!(
                "Slurm rejected it before it started, for the reason {}.",
                quote_code(&job.format_reason().unwrap_or_default())
            ),
            "Check its partition, account, QOS and constraints, and submit it again.",
        ),
        Termination::RejectedWithoutReason => {
            create_text("Slurm rejected it before it started, and the record cannot tell why.", RETRY_HINT)
        }
        Termination::Exited(class) => add_log_status(describe_exit(class, ExitScope::Job, job), job),
        Termination::StepFailure(class) => {
            let mut text = describe_exit(class, ExitScope::Step, job);
            text.summary += SCRIPT_CONTINUED;
            text.hint += " Add `set -e` to make the script stop at the first failure.";
            add_log_status(text, job)
        }
        Termination::UnrecordedExitCode => {
            describe_unknown_error("It exited with a non-zero code, which the record does not give.")
        }
        Termination::Unknown if is_log_unread(job) => describe_unknown_error("The record has no exit code."),
        Termination::Unknown => describe_unknown_error("The record does not show the cause."),
    }
}

pub fn describe_lost_job(job: &Job) -> DiagnosisText {
    create_text(
        format!("No source knows how it ended. Its last known state was {}.", quote_code(job.state.as_str())),
        format!("Try {}. {}", format_command("sacct -j ", job), write_log_hint(job, "its last output")),
    )
}

/// Appends the reason why the log contributed nothing, if a read was attempted.
fn add_log_status(mut text: DiagnosisText, job: &Job) -> DiagnosisText {
    text.summary += match job.files.log_status {
        _ if job.has_never_run() => "",
        None | Some(LogStatus::Read) => "",
        Some(LogStatus::Empty) => " Its log is empty.",
        Some(LogStatus::NotFound) => " Its log was not read: the file was not found.",
        Some(LogStatus::Unreadable) => " Its log was not read: the file could not be opened.",
        Some(LogStatus::OtherUser) => " Its log was not read: it belongs to another user.",
        Some(LogStatus::Disabled) => " Its log was not read: log reading is disabled.",
        Some(LogStatus::TimedOut) => " Its log was not read: the file system did not respond in time.",
        Some(LogStatus::Overwritten) => " Its log was not read: a later job has written to the same file.",
    };
    text
}

fn describe_timeout(kind: TimeoutKind, job: &Job) -> DiagnosisText {
    let limit = format_time_phrase("of", job.times.time_limit);
    match kind {
        TimeoutKind::TimeLimit if has_idle_cpus(job) => create_text(
            format!(
                "It reached its time limit{limit}. It used almost no CPU time, so it was waiting and not computing."
            ),
            "Find what it waited for after its last output: a lock, typed input, the network or another process. Ask for more with `--time` only if that wait is expected.",
        ),
        TimeoutKind::TimeLimit => create_text(
            format!("It reached its time limit{limit}. Slurm stopped it before it had finished."),
            "Ask for more with `--time`, or save checkpoints so that the next job can continue.",
        ),
        TimeoutKind::Hang { idle_time } => create_text(
            format!(
                "It probably hung, and reached its time limit{limit}. Its log had been silent for the last {}.",
                format_duration(idle_time)
            ),
            format!(
                "More time may not help. {} If its output is only buffered, switch that off (`python -u`, `stdbuf -oL`).",
                write_log_hint(job, "where it stopped")
            ),
        ),
        TimeoutKind::BeforeTimeLimit => create_text(
            format!(
                "Slurm stopped it{}, before its own time limit{limit}. That happens when a reservation ends, or when an account or QOS runs out of TRES minutes.",
                format_time_phrase("after", job.times.run_time)
            ),
            "A larger `--time` will not help. Check `scontrol show reservation`, and the limits in `sshare -l` and `sacctmgr show qos`.",
        ),
        TimeoutKind::InactiveLimit => create_text(
            "Slurm ended it because the command that started it stopped answering.",
            "Keep `srun` or `salloc` alive with `tmux`, or submit the work with `sbatch`.",
        ),
    }
}

fn describe_cancellation(cancellation: Cancellation, job: &Job) -> DiagnosisText {
    const DEQUEUED: &str = "A cancel request took it off the queue.";
    let summary = match cancellation {
        Cancellation::AfterFailedDependency => {
            format!("{DEQUEUED} {}, so it could not have started.", write_failed_dependency(job))
        }
        Cancellation::WhilePending => format!("{DEQUEUED} It never ran."),
        Cancellation::AfterRequeue => format!("{DEQUEUED} It had not run since its requeue."),
        Cancellation::WhileRunning { signal } => format!(
            "A cancel request stopped it{}{}. That is neither a crash nor the time limit{}.{}",
            signal.map_or_else(String::new, |signal| format!(" with {}", format_signal(signal))),
            format_time_phrase("after", job.times.run_time),
            job.get_time_fraction().zip(job.times.time_limit).map_or_else(String::new, |(fraction, limit)| {
                format!(" ({} of its {} used)", format_percentage(fraction), format_duration(limit))
            }),
            if signal == Some(9) { " It did not stop at SIGTERM, or was sent SIGKILL outright." } else { "" }
        ),
    };
    let requester = match (&job.outcome.cancelled_by, job.is_cancelled_by_owner()) {
        (Some(user), Some(true)) => format!("Its owner, {}, asked for that.", quote_code(user)),
        (Some(user), _) if user.bytes().all(|b| b.is_ascii_digit()) => {
            format!("The user with uid {user} asked for that.")
        }
        (Some(user), _) => format!("{} asked for that.", quote_code(user)),
        (None, _) => "The record does not say who asked.".into(),
    };
    let hint = match job.is_cancelled_by_owner() {
        Some(true) => "Nothing, if that was intended.".into(),
        Some(false) => "Ask them why before you submit it again.".into(),
        None if job.outcome.cancelled_by.is_some() => {
            "Nothing, if that was intended. `id -u` shows whether that uid is yours.".into()
        }
        None => format!(
            "Nothing, if that was intended. If not, {} shows who cancelled it, if the site has accounting.",
            format_command("sacct -X -o State%30 -j ", job)
        ),
    };
    create_text(format!("{summary} {requester}"), hint)
}
