//! Decides whether a path is the same file here as on the job's node.

use super::files::find_existing_ancestor;
use crate::host;
use crate::model::{Job, nodes};
use serde::{Deserialize, Serialize};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Directories that no site exports to its nodes.
const NODE_LOCAL_DIRECTORIES: [&str; 4] = ["/tmp", "/var/tmp", "/dev/shm", "/run"];

#[derive(Clone, Serialize, Deserialize)]
pub struct Viewpoint {
    is_job_host: bool,
    /// A directory that the job and this host share: that of its log, or else its working directory.
    shared_directory: Option<PathBuf>,
}

impl Viewpoint {
    /// `log_path` is a log of the job that was read on this host.
    pub fn new(job: &Job, log_path: Option<&Path>) -> Self {
        let hostname = host::get_hostname();
        let short_name = hostname.split('.').next().unwrap_or_default();
        let is_allocated = job.allocation.nodes.as_ref().is_some_and(|list| nodes::contains_node(list, short_name));
        let is_log_local =
            log_path.is_some_and(|path| NODE_LOCAL_DIRECTORIES.iter().any(|local| path.starts_with(local)));
        Self {
            is_job_host: (is_allocated || is_log_local) && !job.is_multi_node(),
            shared_directory: log_path
                .and_then(Path::parent)
                .or(job.files.work_dir.as_deref().map(Path::new))
                .map(PathBuf::from),
        }
    }

    pub fn can_judge(&self, path: &Path) -> bool {
        let existing = find_existing_ancestor(path);
        self.is_job_host
            || host::is_on_network_filesystem(existing)
            || self.is_beside_shared_directory(existing) == Some(true)
    }

    /// This host may export a part of its own disk, such as `/home`, so the top-level directory must match too.
    fn is_beside_shared_directory(&self, path: &Path) -> Option<bool> {
        let locate = |path: &Path| {
            let real_path = path.canonicalize().ok()?;
            Some((real_path.metadata().ok()?.dev(), real_path.iter().nth(1)?.to_owned()))
        };
        Some(locate(path)? == locate(self.shared_directory.as_ref()?)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn local_disk_is_judged_only_for_a_job_that_ran_here() {
        let remote = Viewpoint::new(&Job::default(), Some(Path::new("/usr/lib/slurm-1.out")));
        assert!(remote.can_judge(Path::new("/usr/lib/missing/file")));
        assert!(!remote.can_judge(Path::new("/tmp/file")));
        assert!(!remote.can_judge(Path::new("/missing-mount/file")));
        assert!(Viewpoint::new(&Job::default(), Some(Path::new("/tmp/slurm-1.out"))).can_judge(Path::new("/var/file")));
    }
}
