//! Text for an exit code or a signal.

use super::{create_text, format_time_phrase, write_log_hint};
use crate::diagnose::exit::{ExitClass, ExitScope};
use crate::model::{DiagnosisText, Exit, Job, LogStatus, Seconds};
use nix::sys::signal::Signal;

/// Returns `signal 15 (SIGTERM)`.
pub fn format_signal(number: u8) -> String {
    Signal::try_from(i32::from(number))
        .map_or_else(|_| format!("signal {number}"), |signal| format!("signal {number} ({signal})"))
}

/// Returns `exit code 3` or `signal 11 (SIGSEGV)`.
pub fn format_exit(exit: Exit) -> String {
    match exit {
        Exit::OUT_OF_MEMORY => "an out-of-memory kill".into(),
        Exit::NO_OUTPUT_FILE => "an output file that could not be opened".into(),
        Exit { code: 0, signal } => format_signal(signal),
        Exit { code, .. } => format!("exit code {code}"),
    }
}

pub fn format_subject(scope: ExitScope) -> &'static str {
    match scope {
        ExitScope::Job => "It",
        ExitScope::Step => "An srun step",
    }
}

/// With an unread log, the cause may be in the log, so a summary must not call it unknown.
pub fn is_log_unread(job: &Job) -> bool {
    job.files.log_status.is_some_and(|status| status != LogStatus::Read)
}

pub fn describe_exit(class: ExitClass, scope: ExitScope, job: &Job) -> DiagnosisText {
    let subject = format_subject(scope);
    let when = match (scope, job.times.run_time) {
        (ExitScope::Step, _) => String::new(),
        (ExitScope::Job, Some(Seconds(0..=1))) => " at once".into(),
        (ExitScope::Job, run_time) => format_time_phrase("after", run_time),
    };
    match class {
        ExitClass::CommandNotFound => {
            let (probably, caveat) = match job.outcome.exit_may_be_cut {
                Some(true) => ("probably ", " But `sacct` prints 255 as 127 too."),
                _ => ("", ""),
            };
            create_text(
                format!(
                    "A command was {probably}not found. {subject} failed{when} with exit code 127, which is how a shell reports that.{caveat}"
                ),
                format!(
                    "Usually a module or environment was not loaded in the script (`module load`, `conda activate`), or the command has a typo. {}",
                    write_log_hint(job, "the command's name")
                ),
            )
        }
        ExitClass::NotExecutable => create_text(
            format!(
                "A command could not be run. {subject} failed{when} with exit code 126: the file was found, but could not be executed."
            ),
            format!(
                "Run `chmod +x` on it, and check that it is a program and not a directory. {}",
                write_log_hint(job, "its name")
            ),
        ),
        ExitClass::ChildSignal { code, signal } => {
            let parent = if scope == ExitScope::Job { "The job" } else { subject };
            let prefix = format!("{parent} failed{when} with exit code {code}, which is how a shell reports");
            describe_signal(signal, "A program", &prefix, job)
        }
        ExitClass::Signal(signal) => describe_signal(signal, subject, &format!("It ended{when} with"), job),
        ExitClass::Zero => create_text(
            if is_log_unread(job) {
                "The record has no exit code or signal."
            } else {
                "The record has no exit code or signal, and cannot tell why."
            },
            write_log_hint(job, "the error"),
        ),
        ExitClass::Code(code) => {
            let convention = match code {
                2 => {
                    " Programs often use that code for a wrong option or a missing file, and Slurm uses it when it cannot start the script's interpreter or an srun command."
                }
                124 => " The `timeout` command uses that code when its own limit is reached.",
                255 => " MPI launchers and ssh often use that code.",
                _ => "",
            };
            let no_cause = if is_log_unread(job) { "" } else { ", and the record cannot tell why" };
            create_text(
                format!("{subject} exited with code {code}{when}{no_cause}.{convention}"),
                write_log_hint(job, "the error")
                    + " It is usually near the end; if there are several, start with the first.",
            )
        }
    }
}

/// The signal's name completes the sentence that `prefix` starts.
fn describe_signal(number: u8, subject: &str, prefix: &str, job: &Job) -> DiagnosisText {
    use Signal::*;
    let log_hint = write_log_hint(job, "the last thing that it did");
    let debug_hint = format!("{log_hint} Then run it on a small input, or under `gdb` or `valgrind`.");
    let (predicate, explanation, hint) = match Signal::try_from(i32::from(number)) {
        Ok(SIGSEGV) => (
            "crashed with a segmentation fault",
            "",
            format!("{debug_hint} If it needs a large stack, try `ulimit -s unlimited`."),
        ),
        Ok(SIGABRT) => ("aborted", " The usual cause is a failed assertion or an uncaught C++ exception.", debug_hint),
        Ok(SIGBUS) => (
            "crashed with a bus error",
            " The usual cause is a mapped file that changed, or a full `/dev/shm`.",
            debug_hint,
        ),
        Ok(SIGFPE) => ("crashed on an arithmetic error", " The usual cause is a division by zero.", debug_hint),
        Ok(SIGILL) => (
            "crashed on an illegal instruction",
            " It was probably built for a newer processor than this node's.",
            format!("Rebuild it on this kind of node, or without `-march=native`. {log_hint}"),
        ),
        Ok(SIGTRAP | SIGSYS) => ("crashed", "", debug_hint),
        Ok(SIGKILL) => (
            "was killed",
            " A memory limit and a `kill -9` look the same in the record.",
            format!(
                "{} If it ran out of memory, ask for more with `--mem`.",
                write_log_hint(job, "a line about memory")
            ),
        ),
        Ok(SIGTERM | SIGINT | SIGHUP | SIGQUIT) => {
            ("was stopped by a signal", " The record does not say what sent the signal.", log_hint)
        }
        Ok(SIGUSR1 | SIGUSR2) => (
            "was stopped by a signal that it did not handle",
            "",
            format!("If the job uses `--signal`, it needs a `trap` or a handler for it. {log_hint}"),
        ),
        Ok(SIGPIPE) => (
            "wrote to a closed pipe",
            "",
            format!(
                "Look for a pipeline whose reader, such as `head`, stops early under `set -o pipefail`. {log_hint}"
            ),
        ),
        Ok(SIGXCPU) => (
            "reached a limit on CPU time",
            "",
            "Check `ulimit -t` inside the job: that limit is not the job's `--time`.".into(),
        ),
        Ok(SIGXFSZ) => (
            "reached a limit on the size of a file",
            "",
            "Check `ulimit -f` inside the job, or write smaller files.".into(),
        ),
        _ => ("was stopped by a signal", "", log_hint),
    };
    create_text(format!("{subject} {predicate}. {prefix} {}.{explanation}", format_signal(number)), hint)
}
