//! Bounded reads of files and directories.

use foldhash::HashMap;
use nix::fcntl::OFlag;
use nix::unistd::{AccessFlags, access};
use std::cell::RefCell;
use std::collections::VecDeque;
use std::ffi::OsString;
use std::fs::{DirEntry, File};
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

const MAX_DIRECTORY_ENTRIES: usize = 200_000;
/// The bounds of a search of a directory tree.
const MAX_TREE_DEPTH: usize = 3;
const MAX_TREE_DIRECTORIES: usize = 300;
const MAX_TREE_ENTRIES_PER_DIRECTORY: usize = 1000;

/// The first `max_bytes` of a regular file.
pub fn read_prefix(path: &Path, max_bytes: u64) -> Option<String> {
    // Opening a device can have effects, and O_NONBLOCK covers a FIFO that replaces the file after this check.
    let length = path.metadata().ok().filter(|metadata| metadata.is_file())?.len();
    let file = File::options().read(true).custom_flags((OFlag::O_NONBLOCK | OFlag::O_NOCTTY).bits()).open(path).ok()?;
    let mut bytes = Vec::with_capacity(length.min(max_bytes) as usize);
    file.take(length.min(max_bytes)).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into())
}

pub fn iter_entries(directory: &Path) -> impl Iterator<Item = DirEntry> + use<> {
    directory.read_dir().into_iter().flatten().take(MAX_DIRECTORY_ENTRIES).flatten()
}

pub fn iter_names(directory: &Path) -> impl Iterator<Item = String> + use<> {
    iter_entries(directory).filter_map(|entry| entry.file_name().into_string().ok())
}

/// The sorted directories, and links, among the first entries of `directory`.
pub fn list_subdirectories(directory: &Path) -> Vec<PathBuf> {
    thread_local! {
        /// A child process serves one chunk of jobs that had ended when it started.
        static LISTINGS: RefCell<HashMap<OsString, Vec<PathBuf>>> = RefCell::default();
    }
    LISTINGS.with_borrow_mut(|listings| {
        listings.entry(directory.into()).or_insert_with(|| read_subdirectories(directory)).clone()
    })
}

fn read_subdirectories(directory: &Path) -> Vec<PathBuf> {
    let entries = iter_entries(directory).take(MAX_TREE_ENTRIES_PER_DIRECTORY);
    let entries = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir() || kind.is_symlink()));
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).filter(|path| path.to_str().is_some()).collect();
    paths.sort();
    paths
}

/// `root` and the directories under it, breadth first, without hidden ones and installed environments.
pub fn list_tree(root: &Path) -> Vec<PathBuf> {
    let mut directories = Vec::new();
    let mut queue = VecDeque::from([(root.to_owned(), 0)]);
    while let Some((directory, depth)) = queue.pop_front()
        && directories.len() < MAX_TREE_DIRECTORIES
    {
        if depth > 0 && (directory.join("pyvenv.cfg").exists() || directory.join("conda-meta").exists()) {
            continue;
        }
        if depth < MAX_TREE_DEPTH && directories.len() + queue.len() < MAX_TREE_DIRECTORIES {
            let is_visible =
                |path: &PathBuf| path.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b"."));
            queue.extend(list_subdirectories(&directory).into_iter().filter(is_visible).map(|path| (path, depth + 1)));
        }
        directories.push(directory);
    }
    directories
}

pub fn is_executable_file(path: &Path) -> bool {
    path.is_file() && access(path, AccessFlags::X_OK).is_ok()
}

/// Whether the file is meant to be run, whatever its mode.
pub fn is_program(path: &Path) -> bool {
    read_prefix(path, 4).is_some_and(|start| {
        start.starts_with("#!") || start == "\x7fELF" || path.extension().is_some_and(|extension| extension == "sh")
    })
}

/// `path`, or its deepest ancestor that can be reached.
pub fn find_existing_ancestor(path: &Path) -> &Path {
    path.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(Path::new("/"))
}

/// Keeps the first of the paths that name the same file, and drops those that do not exist.
pub fn deduplicate_paths(paths: impl IntoIterator<Item = PathBuf>) -> Vec<PathBuf> {
    let mut seen = foldhash::HashSet::default();
    paths.into_iter().filter(|path| path.canonicalize().is_ok_and(|real_path| seen.insert(real_path))).collect()
}
