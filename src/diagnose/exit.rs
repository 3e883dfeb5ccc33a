//! Classifies an exit code or a signal.

use crate::model::{Cause, Exit};
use nix::sys::signal::Signal;

/// The process that an exit status belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExitScope {
    Job,
    Step,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExitClass {
    CommandNotFound,
    NotExecutable,
    /// A signal terminated the script or step itself.
    Signal(u8),
    /// A signal terminated a child process, and the shell exited with `code`, which is 128 + `signal`.
    ChildSignal {
        code: u8,
        signal: u8,
    },
    /// A code that the program chose.
    Code(u8),
    /// The job failed with code 0 and no signal.
    Zero,
}

impl From<Exit> for ExitClass {
    fn from(exit: Exit) -> Self {
        match exit {
            Exit { code: 127, .. } => Self::CommandNotFound,
            Exit { code: 126, .. } => Self::NotExecutable,
            Exit { code: code @ 129..=159, .. } => Self::ChildSignal { code, signal: code - 128 },
            Exit { code: 0, signal: 0 } => Self::Zero,
            Exit { code: 0, signal } => Self::Signal(signal),
            Exit { code, .. } => Self::Code(code),
        }
    }
}

impl ExitClass {
    pub fn to_cause(self) -> Cause {
        use Signal::*;
        match self {
            Self::CommandNotFound => Cause::CommandNotFound,
            Self::NotExecutable => Cause::PermissionDenied,
            Self::Code(_) | Self::Zero => Cause::Unknown,
            Self::Signal(signal) | Self::ChildSignal { signal, .. } => match Signal::try_from(i32::from(signal)) {
                Ok(SIGSEGV | SIGABRT | SIGBUS | SIGFPE | SIGILL | SIGTRAP | SIGSYS) => Cause::Crash,
                Ok(SIGXCPU) => Cause::TimeLimit,
                Ok(SIGXFSZ) => Cause::DiskFull,
                _ => Cause::Unknown,
            },
        }
    }
}
