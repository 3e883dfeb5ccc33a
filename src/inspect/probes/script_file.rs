//! Reads the start of a script, and the times that show whether a file has changed.

use super::Probe;
use crate::model::Timestamp;
use nix::fcntl::OFlag;
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};

#[derive(Serialize, Deserialize)]
pub struct ScriptFileProbe {
    pub path: String,
    pub max_bytes: u64,
}

#[derive(Serialize, Deserialize)]
pub struct ScriptFile {
    pub head: String,
    pub length: u64,
    /// The ctime, which `cp -p` and `mv` cannot preserve. For a symbolic link, the later of its own and its target's.
    pub changed_at: Timestamp,
    pub created_at: Option<Timestamp>,
}

impl Probe for ScriptFileProbe {
    type Facts = Option<ScriptFile>;

    fn gather_facts(&self) -> Self::Facts {
        // Opening a device can have effects. O_NONBLOCK covers a FIFO that replaces the file after this check.
        std::fs::metadata(&self.path).ok().filter(|metadata| metadata.is_file())?;
        let flags = (OFlag::O_NONBLOCK | OFlag::O_NOCTTY).bits();
        let file = File::options().read(true).custom_flags(flags).open(&self.path).ok()?;
        let metadata = file.metadata().ok().filter(|metadata| metadata.is_file())?;
        let mut head = Vec::new();
        // The files of /proc have length 0, so nothing is read from them.
        file.take(self.max_bytes.min(metadata.len())).read_to_end(&mut head).ok()?;
        let created_at = metadata.created().ok().and_then(|time| jiff::Timestamp::try_from(time).ok());
        Some(ScriptFile {
            head: String::from_utf8_lossy(&head).into(),
            length: metadata.len(),
            changed_at: Timestamp::from_unix(metadata.ctime().max(std::fs::symlink_metadata(&self.path).ok()?.ctime())),
            created_at: created_at.map(|time| Timestamp::from_unix(time.as_second())),
        })
    }
}
