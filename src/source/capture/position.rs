//! A file's read offset, and the fingerprint that identifies the file after a rename.

use crate::model::Timestamp;
use crate::parse::ReaderCheckpoint;
use crate::util::text;
use nix::fcntl::OFlag;
use serde::{Deserialize, Serialize};
use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

/// A fingerprint covers this many bytes at the start of the file and at the end of the content read.
/// An inode is not enough: it can be reused, or be rewritten in place.
const SAMPLE_BYTES: u64 = 16 << 10;
pub const HEAD_BYTES: u64 = 4 << 10;
pub const NANOS_PER_SECOND: i64 = 1_000_000_000;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Position {
    pub(super) checkpoint: ReaderCheckpoint,
    /// The length of the prefix that `fingerprint` identifies.
    pub(super) size: u64,
    pub(super) fingerprint: String,
    pub(super) head: u64,
    pub(super) inode: u64,
    /// The mtime in nanoseconds.
    pub(super) modified: i64,
    /// The size of the file at the source's first read. Records before this offset emit no events.
    pub(super) silent_until: u64,
    /// All of `size` has been read, and the tail has been emitted.
    pub(super) is_fully_read: bool,
}

impl Position {
    /// Offset 0 of `file`, with all its current content marked as baseline.
    pub(super) fn from_baseline(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        Self { silent_until: metadata.len(), ..Self::default() }.extend_fingerprint(file, &metadata, metadata.len())
    }

    /// Offset 0 of `file`, with a fingerprint of its head to detect a replacement before the first read.
    pub(super) fn from_file_head(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        Self::default().extend_fingerprint(file, &metadata, metadata.len().min(HEAD_BYTES))
    }

    /// Returns the same checkpoint with a fingerprint of at least `size` bytes of `file`.
    pub(super) fn extend_fingerprint(&self, file: &File, metadata: &Metadata, size: u64) -> io::Result<Self> {
        let size = size.max(self.size);
        Ok(Self {
            size,
            fingerprint: compute_fingerprint(file, size)?,
            head: if self.size < HEAD_BYTES { hash_head(file)? } else { self.head },
            inode: metadata.ino(),
            modified: get_mtime_nanos(metadata),
            ..self.clone()
        })
    }

    pub(super) fn get_modified_time(&self) -> Timestamp {
        Timestamp::from_unix(self.modified / NANOS_PER_SECOND)
    }

    /// No byte has been fingerprinted, so the position matches any file.
    pub(super) fn is_empty(&self) -> bool {
        self.size == 0
    }

    /// Whether `file` starts with the fingerprinted content.
    pub(super) fn is_prefix_of(&self, file: &File) -> io::Result<bool> {
        Ok(self.is_empty()
            || (file.metadata()?.len() >= self.size && compute_fingerprint(file, self.size)? == self.fingerprint))
    }
}

/// Uses `O_NONBLOCK`, because opening a FIFO would block.
pub fn open_regular_file(path: &Path) -> io::Result<File> {
    let file = File::options().read(true).custom_flags(OFlag::O_NONBLOCK.bits()).open(path)?;
    if file.metadata()?.is_file() {
        Ok(file)
    } else {
        Err(io::Error::other("it is not a regular file; to follow a pipe, give `-` and send it to standard input"))
    }
}

pub fn get_mtime_nanos(metadata: &Metadata) -> i64 {
    metadata.mtime().saturating_mul(NANOS_PER_SECOND).saturating_add(metadata.mtime_nsec())
}

pub fn read_range(file: &File, start: u64, end: u64) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; end.saturating_sub(start) as usize];
    file.read_exact_at(&mut bytes, start).map(|()| bytes)
}

/// Hashes the first [`HEAD_BYTES`] bytes, as a cheap inequality test for two files.
pub fn hash_head(file: &File) -> io::Result<u64> {
    let start = read_range(file, 0, file.metadata()?.len().min(HEAD_BYTES))?;
    Ok(u64::from_str_radix(&text::compute_fingerprint(&[&start])[..12], 16).unwrap_or_default())
}

fn compute_fingerprint(file: &File, size: u64) -> io::Result<String> {
    Ok(text::compute_fingerprint(&[
        &read_range(file, 0, size.min(SAMPLE_BYTES))?,
        &read_range(file, size.saturating_sub(SAMPLE_BYTES).max(SAMPLE_BYTES), size)?,
    ]))
}
