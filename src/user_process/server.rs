//! The child process: takes on a user's rights, then serves the queries on its standard input.

use super::protocol::{ChildQuery, Credentials};
use super::wildcard::DirectoryCache;
use super::{FileContents, ProbeQuery, ReadError, ReadKind, ReadRequest};
use crate::config::MAX_SUBSCRIPTION;
use crate::host;
use crate::model::Timestamp;
use crate::model::paths::LogCheckpoint;
use crate::user_process::excerpt::{read_excerpt, search_excerpt};
use crate::util::text;
use nix::fcntl::OFlag;
use nix::sys::statfs::{PROC_SUPER_MAGIC, SYSFS_MAGIC, fstatfs};
use std::fs::{File, Metadata};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

/// The hidden first argument that starts the child.
pub const COMMAND: &str = "--read-as-user";

pub fn serve_queries(serve_probe: fn(&ProbeQuery) -> Option<serde_json::Value>) -> anyhow::Result<()> {
    let mut lines = io::stdin().lines();
    let user: Credentials = serde_json::from_str(&lines.next().transpose()?.unwrap_or_default())?;
    let mut server =
        Server { user_uid: user.uid, watcher_uid: host::get_uid(), directories: DirectoryCache::default() };
    user.switch_user()?;
    for line in lines {
        let response = match serde_json::from_str(&line?)? {
            ChildQuery::Read(request) => serde_json::to_string(&server.read_file(&request))?,
            ChildQuery::IsAbsent(query) => serde_json::to_string(&query.is_absent())?,
            ChildQuery::Probe(query) => serde_json::to_string(&serve_probe(&query))?,
        };
        io::stdout().write_all((response + "\n").as_bytes())?;
    }
    Ok(())
}

struct Server {
    user_uid: u32,
    watcher_uid: u32,
    directories: DirectoryCache,
}

impl Server {
    fn read_file(&mut self, request: &ReadRequest) -> Result<FileContents, ReadError> {
        let path = self.directories.resolve_path(&request.path).ok_or(ReadError::NotFound)?;
        let (file, metadata) = self.open_checked(&path, request.kind)?;
        let mut checkpoint = None;
        let text = match request.kind {
            ReadKind::Metadata => String::new(),
            ReadKind::Log | ReadKind::LogSearch => {
                checkpoint = create_checkpoint(&file, &metadata, metadata.len()).ok();
                let start = request.after.as_ref().map_or(0, |after| find_appended_part(&file, &metadata, after));
                let mut suffix = FileSuffix::new(file, start)?;
                if request.kind == ReadKind::Log { read_excerpt(&mut suffix)? } else { search_excerpt(&mut suffix)? }
            }
            ReadKind::Subscription => {
                let mut bytes = Vec::new();
                file.take(MAX_SUBSCRIPTION as u64).read_to_end(&mut bytes)?;
                String::from_utf8_lossy(&bytes).into()
            }
        };
        let modified = metadata.modified()?;
        let exists_since = metadata.created().map_or(modified, |created| created.min(modified));
        Ok(FileContents {
            path: path.to_string_lossy().into(),
            text,
            modified: Timestamp::from_unix(metadata.mtime()),
            exists_since: exists_since.try_into().unwrap_or_default(),
            may_lag: host::is_on_network_filesystem(&path),
            checkpoint,
        })
    }

    /// Checks the open file and not its path, which the user can swap at any time.
    fn open_checked(&self, path: &Path, kind: ReadKind) -> Result<(File, Metadata), ReadError> {
        // O_NONBLOCK keeps a FIFO from blocking the open.
        let opened = File::options().read(true).custom_flags((OFlag::O_NONBLOCK | OFlag::O_NOCTTY).bits()).open(path);
        let file = opened.map_err(|error| match error.kind() {
            ErrorKind::PermissionDenied if path.exists() => ReadError::Invalid("you may not read it".into()),
            _ => error.into(),
        })?;
        let metadata = file.metadata()?;
        let is_subscription = kind == ReadKind::Subscription;
        let is_pseudo_file = fstatfs(&file)
            .is_ok_and(|filesystem| [PROC_SUPER_MAGIC, SYSFS_MAGIC].contains(&filesystem.filesystem_type()));
        let is_written_by_site = is_subscription && [0, self.watcher_uid].contains(&metadata.uid());
        let violation = if !metadata.is_file() || is_pseudo_file {
            "it is not a regular file"
        } else if metadata.uid() != self.user_uid && !is_written_by_site {
            "it belongs to another user"
        } else if is_subscription && metadata.mode() & 0o022 != 0 {
            "others may write to it (run `chmod 600` on it)"
        } else if is_subscription && metadata.len() > MAX_SUBSCRIPTION as u64 {
            "it is larger than 256 KiB"
        } else {
            return Ok((file, metadata));
        };
        Err(ReadError::Invalid(violation.into()))
    }
}

fn create_checkpoint(file: &File, metadata: &Metadata, length: u64) -> io::Result<LogCheckpoint> {
    let mut last_bytes = vec![0; length.min(4096) as usize];
    let offset = length - last_bytes.len() as u64;
    file.read_exact_at(&mut last_bytes, offset)?;
    Ok(LogCheckpoint {
        length,
        fingerprint: text::compute_fingerprint(&[&last_bytes]),
        modified: (Timestamp::from_unix(metadata.mtime()), metadata.mtime_nsec()),
    })
}

/// The offset of what was appended since `checkpoint`, or 0 if the file was truncated and written again.
fn find_appended_part(file: &File, metadata: &Metadata, checkpoint: &LogCheckpoint) -> u64 {
    let Ok(current) = create_checkpoint(file, metadata, checkpoint.length) else { return 0 };
    let is_identical_rewrite = metadata.len() == checkpoint.length && current.modified != checkpoint.modified;
    if current.fingerprint == checkpoint.fingerprint && !is_identical_rewrite { checkpoint.length } else { 0 }
}

/// The part of a file from `start` on, as a file of its own.
struct FileSuffix {
    file: File,
    start: u64,
}

impl FileSuffix {
    fn new(mut file: File, start: u64) -> io::Result<Self> {
        file.seek(SeekFrom::Start(start))?;
        Ok(Self { file, start })
    }
}

impl Read for FileSuffix {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.read(buffer)
    }
}

impl Seek for FileSuffix {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        let position = match position {
            SeekFrom::Start(offset) => SeekFrom::Start(self.start + offset),
            relative => relative,
        };
        Ok(self.file.seek(position)?.saturating_sub(self.start))
    }
}
