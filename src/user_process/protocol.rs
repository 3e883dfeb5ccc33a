//! The messages between the watcher and a user's child process: one JSON value a line.

use super::{AbsenceQuery, Identity};
use crate::host;
use crate::model::Timestamp;
use crate::model::paths::LogCheckpoint;
use nix::unistd::{Gid, Uid, setgroups, setresgid, setresuid};
use serde::{Deserialize, Serialize};
use std::io::{self, ErrorKind};

/// The first line of the child's input.
#[derive(Serialize, Deserialize)]
pub struct Credentials {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

impl Credentials {
    pub fn from_identity(identity: &Identity) -> Self {
        Self { uid: identity.account.uid, gid: identity.account.gid, groups: identity.groups.clone() }
    }

    /// Gives this process the user's rights irrevocably, unless it already has their uid.
    pub fn switch_user(&self) -> nix::Result<()> {
        if self.uid == host::get_uid() {
            return Ok(());
        }
        let uid = Uid::from_raw(self.uid);
        let gid = Gid::from_raw(self.gid);
        setgroups(&self.groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
        setresgid(gid, gid, gid)?;
        setresuid(uid, uid, uid)
    }
}

#[derive(Serialize, Deserialize)]
pub enum ChildQuery {
    /// The response is a `Result<FileContents, ReadError>`.
    Read(ReadRequest),
    /// The response is a `bool`.
    IsAbsent(AbsenceQuery),
    /// The response is the probe's facts, or `null`.
    Probe(ProbeQuery),
}

/// A query that only the handler given to [`super::serve_queries`] interprets.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ProbeQuery {
    pub name: String,
    /// JSON.
    pub arguments: String,
}

#[derive(Serialize, Deserialize)]
pub struct ReadRequest {
    /// May hold [`crate::model::paths::WILDCARD`].
    pub path: String,
    pub kind: ReadKind,
    /// If the file was appended to since this checkpoint, only the new part is read.
    pub after: Option<LogCheckpoint>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum ReadKind {
    /// No text is read.
    Metadata,
    /// The head and the tail.
    Log,
    /// Also the error lines between them.
    LogSearch,
    Subscription,
}

#[derive(Serialize, Deserialize)]
pub struct FileContents {
    pub path: String,
    pub text: String,
    pub modified: Timestamp,
    /// The earlier of its creation and modification times.
    pub exists_since: jiff::Timestamp,
    /// Another machine's writes may not have arrived yet.
    pub may_lag: bool,
    /// The end of a log, as it was read.
    pub checkpoint: Option<LogCheckpoint>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum ReadError {
    #[error("it does not exist")]
    NotFound,
    /// The file fails a security check.
    #[error("{0}")]
    Invalid(String),
    /// The error may be transient.
    #[error("{0}")]
    Io(String),
}

impl From<io::Error> for ReadError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::NotFound | ErrorKind::NotADirectory => Self::NotFound,
            _ => Self::Io(error.to_string()),
        }
    }
}
