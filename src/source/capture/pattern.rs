//! Resolves a source's `path`: one file, a directory or a glob.

use super::glob::PathGlob;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

pub struct Pattern {
    path: PathBuf,
    glob: Option<PathGlob>,
}

/// Excludes hidden, temporary and compressed files.
pub fn is_capture(path: &Path) -> bool {
    let is_hidden = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
    let is_temporary = path.extension().is_some_and(|extension| extension == "tmp" || extension == "swp");
    !is_hidden && !is_temporary && find_decompressor(path).is_none()
}

/// Returns the decompression program for the extension of `path`.
pub fn find_decompressor(path: &Path) -> Option<&'static str> {
    match path.extension()?.to_str()? {
        "gz" => Some("gzip"),
        "xz" => Some("xz"),
        "zst" => Some("zstd"),
        "bz2" => Some("bzip2"),
        _ => None,
    }
}

impl Pattern {
    pub fn new(path: &Path) -> Self {
        let path: PathBuf = std::path::absolute(path).unwrap_or_else(|_| path.into()).components().collect();
        let glob =
            path.to_str().filter(|text| text.contains(['*', '?', '[']) && !path.exists()).and_then(PathGlob::parse);
        Self { path, glob }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The directory to watch for new files.
    pub(super) fn get_directory(&self) -> Option<PathBuf> {
        if self.path.is_dir() { Some(self.path.clone()) } else { self.path.parent().map(Path::to_owned) }
    }

    pub fn matches_path(&self, path: &Path) -> bool {
        let is_inside =
            || path.parent() == Some(&self.path) || self.glob.as_ref().is_some_and(|glob| glob.is_match(path));
        path == self.path || (is_inside() && is_capture(path))
    }

    /// Lists the matching regular files for which `is_known` is false, sorted by path.
    pub fn list_files(&self, is_known: impl Fn(&Path) -> bool) -> io::Result<Vec<PathBuf>> {
        let mut paths: Vec<_> = match (&self.glob, self.path.read_dir()) {
            (Some(glob), _) => glob.list_paths().into_iter().filter(|path| is_capture(path)).collect(),
            (None, Ok(entries)) => {
                entries.flatten().map(|entry| entry.path()).filter(|path| is_capture(path)).collect()
            }
            (None, Err(error)) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
                vec![self.path.clone()]
            }
            (None, Err(error)) => return Err(error),
        };
        paths.retain(|path| !is_known(path) && path.is_file());
        paths.sort();
        Ok(paths)
    }
}
