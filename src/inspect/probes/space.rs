//! Measures the file system that holds a path, and the owner's quota on it.

use super::files::find_existing_ancestor;
use super::{Probe, Viewpoint};
use crate::diagnose::fixes::facts::{Capacity, SpaceFacts};
use crate::host;
use crate::inspect::mounts::MountTable;
use nix::libc;
use nix::sys::statvfs::statvfs;
use serde::{Deserialize, Serialize};
use std::ffi::CString;
use std::path::{Path, PathBuf};

/// The unit of the block limits in `dqblk`.
const QUOTA_BLOCK_BYTES: u64 = 1024;
const USER_QUOTA_TYPE: libc::c_int = 0;

#[derive(Serialize, Deserialize)]
pub struct SpaceProbe {
    pub path: PathBuf,
    pub viewpoint: Viewpoint,
}

impl Probe for SpaceProbe {
    type Facts = Option<SpaceFacts>;

    fn gather_facts(&self) -> Self::Facts {
        if !self.viewpoint.can_judge(&self.path) {
            return None;
        }
        let path = find_existing_ancestor(&self.path).canonicalize().ok()?;
        let status = statvfs(&path).ok()?;
        let to_capacity = |total: u64, available: u64, unit: u64| Capacity {
            used: total.saturating_sub(available).saturating_mul(unit),
            limit: total.saturating_mul(unit),
        };
        let mut facts = SpaceFacts {
            mount_point: MountTable::default().find_mount_point(path.to_str()?),
            bytes: to_capacity(status.blocks(), status.blocks_available(), status.fragment_size()),
            inodes: to_capacity(status.files(), status.files_available(), 1),
            ..SpaceFacts::default()
        };
        if let Some(quota) = query_quota(&facts.mount_point) {
            let select_limit = |soft: u64, hard: u64| if soft > 0 { soft } else { hard };
            let limit = select_limit(quota.dqb_bsoftlimit, quota.dqb_bhardlimit).saturating_mul(QUOTA_BLOCK_BYTES);
            facts.quota_bytes = Capacity { used: quota.dqb_curspace, limit };
            facts.quota_inodes =
                Capacity { used: quota.dqb_curinodes, limit: select_limit(quota.dqb_isoftlimit, quota.dqb_ihardlimit) };
        }
        Some(facts)
    }
}

/// The kernel has the quotas of local file systems only.
fn query_quota(mount_point: &Path) -> Option<libc::dqblk> {
    let table = std::fs::read_to_string("/proc/self/mounts").ok()?;
    let line = table.lines().rfind(|line| line.split(' ').nth(1) == mount_point.to_str())?;
    let device = CString::new(line.split(' ').next()?).ok()?;
    let command = libc::QCMD(libc::Q_GETQUOTA, USER_QUOTA_TYPE);
    // SAFETY: `dqblk` holds only integers, `device` is a C string, and Q_GETQUOTA writes one `dqblk`.
    unsafe {
        let mut quota: libc::dqblk = std::mem::zeroed();
        let status = libc::quotactl(command, device.as_ptr(), host::get_uid().cast_signed(), (&raw mut quota).cast());
        (status == 0).then_some(quota)
    }
}
