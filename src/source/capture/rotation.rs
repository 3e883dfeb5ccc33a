//! Resumes from the saved offset after rename, copytruncate or compression.

use super::CaptureFollower;
use super::file::FollowedFile;
use super::pattern::{find_decompressor, is_capture};
use super::position::{self, HEAD_BYTES, Position};
use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::fs::{DirEntry, File, Metadata};
use std::io;
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

/// In a source with more files than this, a rotated one is found only if its new name also matches the pattern.
const MAX_FILES_FOR_SEARCH: usize = 1000;

/// Files with their mtimes, oldest first. With equal mtimes, `capture.txt.2` comes before `capture.txt.1`.
type Siblings = BTreeSet<(i64, Reverse<PathBuf>)>;

/// A search for the rotated files of one path.
pub struct RotationSearch {
    pub from: Position,
    has_unread: bool,
    found: Siblings,
}

impl RotationSearch {
    pub fn new(followed: &FollowedFile) -> Self {
        let has_unread = !followed.position.is_empty() && !followed.is_at_end;
        Self { from: followed.position.clone(), has_unread, found: Siblings::new() }
    }

    /// The mtime of the newest file found, in nanoseconds.
    pub fn get_newest_mtime(&self) -> Option<i64> {
        self.found.last().map(|&(modified, _)| modified)
    }
}

impl CaptureFollower {
    fn iter_positions(&self) -> impl Iterator<Item = (&PathBuf, &Position)> {
        let followed = self.files.iter().map(|(path, followed)| (path, &followed.position));
        followed.chain(self.rotated_positions.iter().map(|(path, (_, position))| (path, position)))
    }

    /// Resumes from the furthest known position whose fingerprint matches `file`. `candidate` is always compared.
    pub(super) fn resume_by_content(&self, file: &File, candidate: &Position) -> io::Result<FollowedFile> {
        let head = position::hash_head(file)?;
        let inode = file.metadata()?.ino();
        let known =
            self.iter_positions().map(|(_, known)| known).filter(|known| known.head == head || known.inode == inode);
        // Many files may have the same head, and rereading one is cheaper than comparing it with all of them.
        let same = known
            .take(16)
            .chain([candidate])
            .filter(|known| !known.is_empty() && known.is_prefix_of(file).unwrap_or(false));
        Ok(same
            .max_by_key(|known| known.size)
            .cloned()
            .map_or_else(FollowedFile::default, FollowedFile::resume_reading))
    }

    /// A copy in progress that is shorter than its original's fingerprinted size would be treated as a new file.
    pub(super) fn is_unfinished_copy(&self, path: &Path, file: &File) -> io::Result<bool> {
        let metadata = file.metadata()?;
        if metadata.len() < HEAD_BYTES || !metadata.modified()?.elapsed().is_ok_and(|age| age < Duration::from_secs(2))
        {
            return Ok(false);
        }
        let head = position::hash_head(file)?;
        Ok(self
            .iter_positions()
            .any(|(other, known)| known.head == head && known.size > metadata.len() && other != path))
    }

    /// Reads, oldest first, the files that have been at `path` since the search's position was taken.
    /// Returns whether the set of rotated files changed since the last call.
    pub(super) fn read_rotated_files(&mut self, path: &Path, search: &mut RotationSearch) -> bool {
        let known = &search.from;
        // Each search lists the directory, which is too costly for a source with one file per job.
        if self.files.len() >= if known.modified == 0 { MAX_FILES_FOR_SEARCH / 10 } else { MAX_FILES_FOR_SEARCH } {
            return false;
        }
        let path = &path.read_link().map_or_else(|_| path.into(), |target| path.with_file_name("").join(target));
        let siblings = list_siblings(path, known);
        let since = known.modified.max(self.started_at_ns);
        for &(modified, Reverse(ref sibling)) in siblings.difference(&search.found) {
            if let Some(program) = find_decompressor(sibling) {
                // Compression preserves the mtime, so older files are skipped without decompressing them.
                let has_new_content = modified > since || (modified == known.modified && search.has_unread);
                if has_new_content && let Err(error) = self.read_compressed_file(sibling, program, known) {
                    super::warn_unreadable(sibling, &error);
                }
            } else if is_capture(sibling) && (modified >= since || has_known_content(sibling, known)) {
                self.files.entry(sibling.clone()).or_default();
                self.poll_file(sibling, Some(known));
            }
        }
        std::mem::replace(&mut search.found, siblings) != search.found
    }

    fn read_compressed_file(&mut self, path: &Path, program: &str, candidate: &Position) -> io::Result<()> {
        // It is still being compressed, and its original is read instead.
        if path.with_extension("").exists() {
            return Ok(());
        }
        let file = tempfile::tempfile()?;
        let mut command = Command::new(program);
        let status = command
            .arg("-dc")
            .stdin(position::open_regular_file(path)?)
            .stdout(file.try_clone()?)
            .stderr(Stdio::null())
            .status();
        if !status.as_ref().is_ok_and(|status| status.success()) {
            let reason = status.map_or_else(|error| error.to_string(), |status| status.to_string());
            return Err(io::Error::other(format!("`{program} -dc` failed ({reason})")));
        }
        let mut followed = self.resume_by_content(&file, candidate)?;
        let result = followed.read_records(path, file, &self.context);
        followed.flush_remaining(path, &self.context);
        self.drop_file(path);
        result
    }
}

fn has_known_content(path: &Path, known: &Position) -> bool {
    !known.is_empty() && position::open_regular_file(path).and_then(|file| known.is_prefix_of(&file)).unwrap_or(false)
}

/// The files beside `path` that are named after it (`capture.txt.1`, `capture.txt-20270104.gz`),
/// or that have the inode and content of `known`.
fn list_siblings(path: &Path, known: &Position) -> Siblings {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    let is_sibling = |entry: &DirEntry| match entry.file_name().as_encoded_bytes().strip_prefix(name) {
        Some([]) => false,
        Some([b'.' | b'-' | b'_', b'0'..=b'9', ..] | [b'.', b'o', b'l', b'd', ..]) => true,
        // Inodes are reused, so the content is compared too.
        _ => entry.ino() == known.inode && has_known_content(&entry.path(), known),
    };
    let add_mtime = |entry: DirEntry| {
        Some((position::get_mtime_nanos(&entry.metadata().ok().filter(Metadata::is_file)?), Reverse(entry.path())))
    };
    let entries = path.parent().and_then(|directory| directory.read_dir().ok()).into_iter().flatten().flatten();
    entries.filter(is_sibling).filter_map(add_mtime).collect()
}
