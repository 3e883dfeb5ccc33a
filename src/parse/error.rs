//! The errors of parsing a record or a JSON document.

use crate::util::text::quote_code;

/// Completes the sentence "skipped a record: …".
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum RecordError {
    #[error("it is longer than 1 MiB")]
    TooLong,
    #[error("a line is longer than 1 MiB")]
    LineTooLong,
    #[error("a line of zero bytes is longer than 1 MiB")]
    ZeroRunTooLong,
    #[error("its first lines are missing")]
    MissingFirstLines,
    #[error("it has no job id, in a JobId= key or a header of its own")]
    MissingJobId,
    #[error("its JobState is missing or truncated")]
    MissingState,
    #[error("its ExitCode is missing or truncated")]
    MissingExitCode,
    #[error("its ExitCode is {}, not CODE:SIGNAL", quote_code(.0))]
    InvalidExitCode(String),
    #[error("its id is truncated: save the table with `sacct -P`")]
    TruncatedId,
    #[error("it is not a job with the header's {0} columns")]
    ColumnCount(usize),
}

#[derive(Debug, thiserror::Error)]
pub enum JsonError {
    #[error("it is not Slurm's JSON: {0}")]
    Syntax(serde_json::Error),
    #[error("Slurm answered with an error: {}", quote_code(.0))]
    Reported(String),
    #[error("it is JSON, but not a list of jobs with a `job_id`")]
    MissingJobId,
}
