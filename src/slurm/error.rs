//! The errors of a Slurm query. None contains a secret.

use crate::parse::squeue::OutputError;
use crate::util::text;

#[derive(Clone, Debug, thiserror::Error)]
pub enum SlurmError {
    #[error("{program} was not found: run this where Slurm's commands are on PATH, or set `bin_dir` on the source")]
    CommandNotFound { program: String },
    #[error("cannot run {program}: {cause}")]
    Io { program: String, cause: String },
    #[error("{program} did not answer in time")]
    Timeout { program: String },
    #[error("{program} printed more than 2 GiB")]
    OutputTooLarge { program: String },
    #[error("{program} failed: {cause}")]
    InvalidOutput { program: &'static str, cause: OutputError },
    #[error("{program} failed: {message}")]
    Reported { program: String, kind: ReportedError, message: String },
    #[error("slurmrestd answered {0}: check the source's token")]
    Unauthorized(reqwest::StatusCode),
    #[error("slurmrestd answered {0}")]
    HttpStatus(reqwest::StatusCode),
    #[error(
        "slurmrestd serves no version of /slurm/VERSION/jobs that was tried: check the source's url and api_version"
    )]
    NoApiVersion,
    #[error("this machine knows no user named {}", .0.join(" or "))]
    UnknownUsers(Vec<String>),
    #[error("the owner of job {0} cannot be looked up; check the user directory (NSS)")]
    UnresolvedOwner(String),
    #[error("the system's random number generator failed")]
    NoRandomness,
    #[error("the watcher is shutting down")]
    Shutdown,
}

/// The errors in Slurm's own messages that change what the caller does next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReportedError {
    AccountingDisabled,
    UnknownJob,
    UnknownUser,
    /// The query exceeds slurmdbd's `MaxQueryTimeRange`.
    TimeRangeTooWide,
    /// slurmrestd's name for an empty result.
    NoRows,
    Unreachable,
    Other,
}

impl ReportedError {
    const PATTERNS: [(&str, Self); 11] = [
        ("accounting storage is disabled", Self::AccountingDisabled),
        ("invalid job id", Self::UnknownJob),
        ("invalid user", Self::UnknownUser),
        ("too wide of a date range", Self::TimeRangeTooWide),
        ("nothing found", Self::NoRows),
        ("found nothing", Self::NoRows),
        ("slurm_load_", Self::Unreachable),
        ("unable to contact", Self::Unreachable),
        ("socket timed out", Self::Unreachable),
        ("problem talking to the database", Self::Unreachable),
        ("can't be reached now", Self::Unreachable),
    ];

    pub fn from_message(message: &str) -> Self {
        let message = message.to_ascii_lowercase();
        Self::PATTERNS.iter().find(|(pattern, _)| message.contains(pattern)).map_or(Self::Other, |&(_, kind)| kind)
    }
}

impl SlurmError {
    pub(crate) fn from_message(program: &str, message: &str) -> Self {
        Self::Reported {
            program: program.into(),
            kind: ReportedError::from_message(message),
            message: text::truncate_text(&text::sanitize_text(message), 300).to_string(),
        }
    }

    pub fn is_kind(&self, expected: ReportedError) -> bool {
        matches!(self, Self::Reported { kind, .. } if *kind == expected)
    }
}
