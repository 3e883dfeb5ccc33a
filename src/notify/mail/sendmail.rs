//! Sends mail through the local sendmail. lettre's transport discards the exit code, which classifies the error.

use super::addresses::LOCAL_DOMAIN;
use super::builder::Email;
use super::connection::DATA_END_TIMEOUT;
use super::error::is_sender_error;
use super::permit::run_with_permit;
use crate::notify::SendError;
use crate::util::text::quote_code;
use nix::unistd::{AccessFlags, access};
use std::io;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;
use tokio::sync::Semaphore;
use tokio::time::timeout;

const MAX_ACTIVE_PROCESSES: usize = 4;
/// Includes processes that are stalled.
const MAX_PROCESSES: usize = 32;
const MAX_STDERR_BYTES: u64 = 4096;
/// A background process that sendmail forks may keep stderr open.
const STDERR_TIMEOUT: Duration = Duration::from_millis(500);

// From sysexits.h.
const EX_DATAERR: i32 = 65;
const EX_NOUSER: i32 = 67;

#[derive(Debug, thiserror::Error)]
pub enum SendmailError {
    #[error("cannot run {}: not an executable file", .0.display())]
    NotExecutable(PathBuf),
    #[error("this machine has no sendmail: set `url` in [smtp] to a relay")]
    NotFound,
    #[error("cannot run sendmail: {0}")]
    Io(#[from] io::Error),
    #[error("sendmail did not finish within {} s", DATA_END_TIMEOUT.as_secs())]
    Timeout,
    #[error("sendmail failed ({status}){}", format_stderr(stderr))]
    Exit { status: ExitStatus, stderr: String },
}

fn format_stderr(stderr: &str) -> String {
    if stderr.is_empty() { String::new() } else { format!(": {}", quote_code(stderr)) }
}

impl From<SendmailError> for SendError {
    fn from(error: SendmailError) -> Self {
        let reason = error.to_string();
        match error {
            // Forwarders such as msmtp use these exit codes for a refused sender too.
            SendmailError::Exit { status, stderr } if !is_sender_error(&stderr) => match status.code() {
                Some(EX_NOUSER) => Self::DestinationRejected(reason),
                Some(EX_DATAERR) => Self::MessageRejected(reason),
                _ => Self::from_transient(reason),
            },
            _ => Self::from_transient(reason),
        }
    }
}

pub struct Sendmail {
    configured_path: Option<PathBuf>,
    active_permits: Semaphore,
    process_permits: Semaphore,
}

impl Sendmail {
    pub fn new(configured_path: Option<PathBuf>) -> Self {
        Self {
            configured_path,
            active_permits: Semaphore::new(MAX_ACTIVE_PROCESSES),
            process_permits: Semaphore::new(MAX_PROCESSES),
        }
    }

    /// Searches on every call, so that installing sendmail needs no restart.
    pub fn find_program(&self) -> Result<PathBuf, SendmailError> {
        if let Some(path) = self.configured_path.clone() {
            return if is_executable(&path) { Ok(path) } else { Err(SendmailError::NotExecutable(path)) };
        }
        let search_path = std::env::var_os("PATH").unwrap_or_default();
        std::env::split_paths(&search_path)
            .filter(|directory| directory.is_absolute())
            .chain(["/usr/sbin", "/usr/lib"].map(PathBuf::from))
            .map(|directory| directory.join("sendmail"))
            .find(|path| is_executable(path))
            .ok_or(SendmailError::NotFound)
    }

    pub async fn send_email(&self, email: &Email) -> Result<(), SendmailError> {
        let program = self.find_program()?;
        let _process_permit = self.process_permits.acquire().await.map_err(io::Error::other)?;
        let permit = self.active_permits.acquire().await.map_err(io::Error::other)?;
        let process = timeout(DATA_END_TIMEOUT, run_program(&program, email));
        run_with_permit(permit, process).await.map_err(|_| SendmailError::Timeout)?
    }
}

fn is_executable(path: &Path) -> bool {
    path.is_file() && access(path, AccessFlags::X_OK).is_ok()
}

async fn run_program(program: &Path, email: &Email) -> Result<(), SendmailError> {
    let mut command = Command::new(program);
    command.arg("-i");
    if let Some(sender) = email.get_sender() {
        command.args(["-f", sender.as_ref()]);
    }
    // With a bare user name the MTA appends its own domain, as it does for Slurm's mail.
    let recipient = &email.recipient;
    command.args(["--", if recipient.domain() == LOCAL_DOMAIN { recipient.user() } else { recipient.as_ref() }]);
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).kill_on_drop(true).spawn()?;
    let stderr_reader = child.stderr.take().map(|mut pipe| {
        tokio::spawn(async move {
            let mut bytes = Vec::new();
            let _ = (&mut pipe).take(MAX_STDERR_BYTES).read_to_end(&mut bytes).await;
            // Drain the rest, so that the process neither blocks nor receives SIGPIPE.
            let _ = tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await;
            String::from_utf8_lossy(&bytes).trim().to_owned()
        })
    });
    if let Some(mut stdin) = child.stdin.take() {
        let text = String::from_utf8_lossy(&email.message.formatted()).replace("\r\n", "\n");
        // sendmail may exit before it reads its input. Its exit code is then more informative than EPIPE.
        let _ = stdin.write_all(text.as_bytes()).await;
    }
    let status = child.wait().await?;
    if status.success() {
        return Ok(());
    }
    let stderr = match stderr_reader {
        Some(reader) => timeout(STDERR_TIMEOUT, reader).await.ok().and_then(Result::ok).unwrap_or_default(),
        None => String::new(),
    };
    Err(SendmailError::Exit { status, stderr })
}
