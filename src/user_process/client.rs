//! Starts a user's child process and sends it queries.

use super::protocol::{ChildQuery, Credentials};
use super::{AbsenceQuery, COMMAND, FileContents, Identity, ProbeQuery, ReadError, ReadRequest};
use serde::{Serialize, de::DeserializeOwned};
use std::process::Stdio;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

/// Fits the largest response even if JSON escapes every byte of it.
const MAX_RESPONSE_BYTES: u64 = 8 << 20;

pub struct UserProcess {
    _killed_on_drop: Child,
    queries: ChildStdin,
    responses: BufReader<ChildStdout>,
}

impl UserProcess {
    pub async fn start(identity: &Identity) -> Option<Self> {
        let mut command = Command::new("/proc/self/exe");
        command.arg0("jobherald").arg(COMMAND).env_clear().current_dir("/").kill_on_drop(true);
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn();
        let mut child =
            spawned.inspect_err(|error| tracing::warn!("cannot start a process to read users' files: {error}")).ok()?;
        let mut process = Self {
            queries: child.stdin.take()?,
            responses: BufReader::new(child.stdout.take()?),
            _killed_on_drop: child,
        };
        process.write_line(&Credentials::from_identity(identity)).await?;
        Some(process)
    }

    pub async fn read_file(&mut self, request: ReadRequest) -> Result<FileContents, ReadError> {
        let response = self.send_query(&ChildQuery::Read(request)).await;
        response.unwrap_or_else(|| Err(ReadError::Io("it could not be opened with its owner's rights".into())))
    }

    /// Runs [`AbsenceQuery::is_absent`] with the user's rights.
    pub async fn is_absent(&mut self, query: AbsenceQuery) -> bool {
        self.send_query(&ChildQuery::IsAbsent(query)).await.unwrap_or(false)
    }

    pub async fn run_probe(&mut self, query: ProbeQuery) -> Option<serde_json::Value> {
        self.send_query(&ChildQuery::Probe(query)).await
    }

    async fn send_query<T: DeserializeOwned>(&mut self, query: &ChildQuery) -> Option<T> {
        self.write_line(query).await?;
        let mut line = Vec::new();
        (&mut self.responses).take(MAX_RESPONSE_BYTES).read_until(b'\n', &mut line).await.ok()?;
        serde_json::from_slice(&line).ok()
    }

    async fn write_line(&mut self, value: &impl Serialize) -> Option<()> {
        let line = serde_json::to_string(value).ok()? + "\n";
        self.queries.write_all(line.as_bytes()).await.ok()
    }
}
