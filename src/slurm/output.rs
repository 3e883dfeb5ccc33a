//! Reads the delimited output of `squeue` and `sacct`, which a site's wrapper script may add to or replace.

use super::SlurmError;
use super::commands::CONTROLLER_TIMEOUT;
use super::process::{Process, copy_command};
use crate::model::{Job, Trust};
use crate::parse::squeue::{self, OutputError};
use jiff::tz::TimeZone;
use std::ffi::OsStr;
use tokio::process::Command;

const CHUNK_BYTES: usize = 256 << 10;

pub fn mark_trusted(mut jobs: Vec<Job>) -> Vec<Job> {
    for job in &mut jobs {
        job.trust = Trust::Slurm;
    }
    jobs
}

/// Call it when `command` printed `output` and no row. Text is either a banner above an empty result, or a notice
/// from a wrapper that did not run Slurm's command at all. The second must not be read as "no jobs".
pub async fn verify_empty_result(
    program: &'static str,
    command: &Command,
    output: &str,
    delimiter: &str,
) -> Result<(), SlurmError> {
    let lines: Vec<_> =
        output.lines().filter(|line| !line.trim().is_empty() && !line.starts_with("CLUSTER: ")).collect();
    if lines.is_empty() {
        return Ok(());
    }
    let run_probe =
        async |mut probe: Command| Process::spawn_command(&mut probe, CONTROLLER_TIMEOUT, "")?.collect_output().await;
    // A constant banner precedes the version too, and that costs no request.
    let version = run_probe(copy_command(command, [OsStr::new("--version")])).await.unwrap_or_default();
    let has_version = version.lines().any(|line| line.starts_with("slurm") && !lines.contains(&line));
    if has_version && lines.iter().all(|line| version.contains(line)) {
        return Ok(());
    }
    // Only Slurm's command prints the delimiter in its header.
    let arguments = command.as_std().get_args().filter(|&argument| argument != "--noheader");
    let with_header = copy_command(command, arguments);
    if run_probe(with_header).await?.contains(delimiter) {
        Ok(())
    } else {
        Err(SlurmError::InvalidOutput { program, cause: OutputError::Truncated })
    }
}

/// Parses the output of a running `squeue` in chunks, so that a large queue is never held in memory at once.
pub struct QueueReader {
    command: Command,
    process: Option<Process>,
    delimiter: String,
    buffer: Vec<u8>,
    has_rows: bool,
    /// An error that squeue reported beside its rows.
    pub error: Option<SlurmError>,
}

impl QueueReader {
    pub fn new(command: Command, process: Process, delimiter: String) -> Self {
        Self { command, process: Some(process), delimiter, buffer: Vec::new(), has_rows: false, error: None }
    }

    /// The next chunk, or `None` after the last.
    pub async fn read_jobs(&mut self, zone: &TimeZone) -> Result<Option<Vec<Job>>, SlurmError> {
        let Some(mut process) = self.process.take() else { return Ok(None) };
        let mut has_more = process.read_chunk(&mut self.buffer).await?;
        while has_more && self.buffer.len() < CHUNK_BYTES {
            has_more = process.read_chunk(&mut self.buffer).await?;
        }
        let length =
            if has_more { squeue::measure_complete_rows(&self.buffer, &self.delimiter) } else { self.buffer.len() };
        let text = String::from_utf8_lossy(&self.buffer[..length]);
        let jobs = squeue::parse_output(&text, &self.delimiter, zone);
        self.has_rows |= jobs.as_ref().is_ok_and(|jobs| !jobs.is_empty());
        if has_more {
            self.process = Some(process);
        } else {
            self.error = process.check_exit(self.has_rows).await?;
            if !self.has_rows && jobs.is_ok() {
                verify_empty_result("squeue", &self.command, &text, &self.delimiter).await?;
            }
        }
        self.buffer.drain(..length);
        let jobs = jobs.map_err(|cause| SlurmError::InvalidOutput { program: "squeue", cause })?;
        Ok(Some(mark_trusted(jobs)))
    }
}
