//! Distinguishes a file that does not exist from one whose file system is not mounted.

use serde::{Deserialize, Serialize};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

/// A file whose lookup failed with `ENOENT`.
#[derive(Clone, Serialize, Deserialize)]
pub struct AbsenceQuery {
    pub path: PathBuf,
    /// The ancestor of `path` that exists whether or not the file does, such as a home directory.
    pub root: PathBuf,
    /// The inode of the file's directory when the file was last read.
    pub directory_inode: Option<u64>,
}

impl AbsenceQuery {
    /// False if `root` is missing or an empty mount point, or if a link on the way is dangling.
    pub fn is_absent(&self) -> bool {
        let mut ancestors = self.path.ancestors().take_while(|ancestor| ancestor.starts_with(&self.root));
        let Some(nearest) = ancestors.find(|ancestor| ancestor.symlink_metadata().is_ok()) else { return false };
        let Ok(metadata) = nearest.metadata() else { return false };
        let is_empty = nearest.read_dir().is_ok_and(|mut entries| entries.next().is_none());
        let is_same_directory = Some(nearest) == self.path.parent() && Some(metadata.ino()) == self.directory_inode;
        nearest != self.root || !is_empty || is_same_directory
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs;

    #[test]
    fn file_is_absent_only_under_a_mounted_root() {
        let directory = tempfile::tempdir().unwrap();
        let home = directory.path().join("home");
        let query = AbsenceQuery { path: home.join(".config/file"), root: home.clone(), directory_inode: None };
        assert!(!query.is_absent(), "missing home");
        fs::create_dir(&home).unwrap();
        assert!(!query.is_absent(), "empty mount point");
        fs::write(home.join(".bashrc"), "").unwrap();
        assert!(query.is_absent());
        std::os::unix::fs::symlink(directory.path().join("unmounted"), home.join(".config")).unwrap();
        assert!(!query.is_absent(), "dangling link");
    }

    #[test]
    fn last_file_of_a_known_directory_can_be_deleted() {
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path().to_owned();
        let inode = root.metadata().unwrap().ino();
        let is_absent = |inode| {
            AbsenceQuery { path: root.join("alice.toml"), root: root.clone(), directory_inode: Some(inode) }.is_absent()
        };
        assert!(is_absent(inode));
        assert!(!is_absent(inode + 1));
    }
}
