//! Runs one of Slurm's commands with a timeout, in an environment that cannot change its output.

use super::{ReportedError, SlurmError};
use crate::config::SlurmSettings;
use std::ffi::OsStr;
use std::io::ErrorKind;
use std::process::Stdio;
use std::time::{Duration, Instant};
use tokio::io::AsyncReadExt;
use tokio::process::{Child, ChildStdout, Command};
use tokio::task::JoinHandle;
use tokio::time::timeout;

/// Enough for more than a million jobs.
const MAX_OUTPUT_BYTES: usize = 2 << 30;
const DIRECTORY_TIMEOUT: Duration = Duration::from_secs(10);

/// `SLURM_CLUSTERS` is removed too: the configuration has turned it into `settings.target_cluster`.
pub fn build_command(settings: &SlurmSettings, program: &str) -> Command {
    let mut command = Command::new(settings.bin_dir.clone().unwrap_or_default().join(program));
    let is_option = |name: &str| {
        let is_slurm_option = name.starts_with("SLURM_")
            && !["SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_SACK_SOCKET"].contains(&name);
        is_slurm_option
            || ["SQUEUE_", "SACCT_", "SSTAT_", "SINFO_", "SCONTROL_"].iter().any(|prefix| name.starts_with(prefix))
    };
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_option)) {
        command.env_remove(name);
    }
    command.envs([("SLURM_TIME_FORMAT", "%s"), ("SLURM_BITSTR_LEN", "0"), ("LC_ALL", "C"), ("TZ", "UTC0")]);
    command.envs(settings.slurm_conf.iter().map(|path| ("SLURM_CONF", path)));
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    command
}

/// The program and environment of `command`, with other arguments.
pub fn copy_command<'a>(command: &Command, arguments: impl IntoIterator<Item = &'a OsStr>) -> Command {
    let mut copy = Command::new(command.as_std().get_program());
    for (name, value) in command.as_std().get_envs() {
        match value {
            Some(value) => copy.env(name, value),
            None => copy.env_remove(name),
        };
    }
    copy.args(arguments).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    copy
}

pub struct Process {
    program: String,
    child: Child,
    stdout: ChildStdout,
    stderr: JoinHandle<Vec<u8>>,
    /// Time that the caller spends between two reads does not count.
    time_left: Duration,
    bytes_read: usize,
    /// What every command prints to stderr (slurm.conf warnings). It is ignored when detecting errors.
    baseline_stderr: String,
}

impl Process {
    pub fn spawn_command(
        command: &mut Command,
        time_limit: Duration,
        baseline_stderr: &str,
    ) -> Result<Self, SlurmError> {
        let program = command.as_std().get_program().to_string_lossy().into_owned();
        let mut child = command.spawn().map_err(|error| match error.kind() {
            ErrorKind::NotFound => SlurmError::CommandNotFound { program: program.clone() },
            _ => SlurmError::Io { program: program.clone(), cause: error.to_string() },
        })?;
        let Some((stdout, mut stderr)) = child.stdout.take().zip(child.stderr.take()) else {
            return Err(SlurmError::Io { program, cause: "its output is not piped".into() });
        };
        let stderr = tokio::spawn(async move {
            let mut head = Vec::new();
            let _ = (&mut stderr).take(64 << 10).read_to_end(&mut head).await;
            let _ = tokio::io::copy(&mut stderr, &mut tokio::io::sink()).await;
            head
        });
        let baseline_stderr = baseline_stderr.into();
        Ok(Self { program, child, stdout, stderr, time_left: time_limit, bytes_read: 0, baseline_stderr })
    }

    /// Appends the next chunk of stdout to `output`. Returns false at its end.
    pub async fn read_chunk(&mut self, output: &mut Vec<u8>) -> Result<bool, SlurmError> {
        output.reserve(64 << 10);
        let started_at = Instant::now();
        let length = timeout(self.time_left, self.stdout.read_buf(output))
            .await
            .map_err(|_| SlurmError::Timeout { program: self.program.clone() })?
            .map_err(|error| SlurmError::Io { program: self.program.clone(), cause: error.to_string() })?;
        self.time_left = self.time_left.saturating_sub(started_at.elapsed());
        self.bytes_read += length;
        if self.bytes_read > MAX_OUTPUT_BYTES {
            return Err(SlurmError::OutputTooLarge { program: self.program.clone() });
        }
        Ok(length > 0)
    }

    pub async fn read_to_end(&mut self) -> Result<String, SlurmError> {
        let mut output = Vec::new();
        while self.read_chunk(&mut output).await? {}
        Ok(String::from_utf8(output).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into()))
    }

    /// Returns whether the exit status is 0, and stderr.
    async fn wait_for_exit(&mut self) -> Result<(bool, String), SlurmError> {
        let exit = async { (self.child.wait().await, (&mut self.stderr).await) };
        let (status, stderr) = timeout(self.time_left + Duration::from_secs(1), exit)
            .await
            .map_err(|_| SlurmError::Timeout { program: self.program.clone() })?;
        Ok((status.is_ok_and(|status| status.success()), String::from_utf8_lossy(&stderr.unwrap_or_default()).into()))
    }

    /// Slurm's commands report some errors with exit status 0. Without results that is a failure too.
    /// With results, the error is returned in `Ok`, since they may be incomplete.
    pub async fn check_exit(mut self, has_results: bool) -> Result<Option<SlurmError>, SlurmError> {
        let (has_succeeded, stderr) = self.wait_for_exit().await?;
        let lines: Vec<_> = stderr.lines().filter(|line| !line.trim().is_empty()).collect();
        // Each command prefixes a message with its own name.
        let is_new = |line: &str| line.split_once(": ").is_none_or(|(_, text)| !self.baseline_stderr.contains(text));
        let known_error = lines.iter().rfind(|line| ReportedError::from_message(line) != ReportedError::Other);
        let new_error = lines.iter().rfind(|line| is_new(line) && line.contains("error"));
        let to_error = |line: &&str| SlurmError::from_message(&self.program, line);
        if !has_succeeded {
            let line = known_error.or(lines.iter().rfind(|line| is_new(line))).or(lines.last());
            Err(to_error(line.unwrap_or(&"it printed no error message")))
        } else if has_results {
            Ok(known_error.map(to_error))
        } else {
            known_error.or(new_error).map_or(Ok(None), |line| Err(to_error(line)))
        }
    }

    pub async fn collect_output(mut self) -> Result<String, SlurmError> {
        let output = self.read_to_end().await?;
        self.check_exit(!output.is_empty()).await.map(|_| output)
    }

    /// The stderr of a command that succeeds.
    pub async fn collect_warnings(mut self) -> Result<String, SlurmError> {
        let output = self.read_to_end().await?;
        let (has_succeeded, stderr) = self.wait_for_exit().await?;
        Ok(if has_succeeded && !output.is_empty() { stderr } else { String::new() })
    }
}

/// Runs user lookups, which may block on a directory service. `None` on timeout.
pub async fn query_directory<T: Send + 'static>(query: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    timeout(DIRECTORY_TIMEOUT, tokio::task::spawn_blocking(query)).await.ok()?.ok()
}
