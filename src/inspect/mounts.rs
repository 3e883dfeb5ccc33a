//! Maps a path to its mount point without accessing the file system, which may hang.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

const CACHE_TTL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct MountTable {
    mount_points: Vec<PathBuf>,
    loaded_at: Option<Instant>,
}

impl MountTable {
    /// Symbolic links are not followed, so a path counts toward the mount that holds its link.
    pub fn find_mount_point(&mut self, path: &str) -> PathBuf {
        if self.loaded_at.is_none_or(|loaded_at| loaded_at.elapsed() > CACHE_TTL) {
            let table = std::fs::read("/proc/self/mounts").unwrap_or_default();
            let table = String::from_utf8_lossy(&table);
            self.mount_points = table.lines().filter_map(|line| Some(line.split(' ').nth(1)?.into())).collect();
            self.mount_points.sort_unstable();
            self.loaded_at = Some(Instant::now());
        }
        let is_mount_point =
            |ancestor: &&Path| self.mount_points.binary_search_by(|it| it.as_path().cmp(ancestor)).is_ok();
        Path::new(path).ancestors().find(is_mount_point).unwrap_or(Path::new("/")).into()
    }
}
