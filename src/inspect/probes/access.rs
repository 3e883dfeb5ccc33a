//! Finds the owner and the mode that decide the access to a path.

use super::files::{find_existing_ancestor, is_program};
use super::{Probe, Viewpoint};
use crate::diagnose::fixes::facts::AccessFacts;
use crate::host::{self, Account};
use crate::inspect::mounts::MountTable;
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::{AccessFlags, Gid, Group, access};
use serde::{Deserialize, Serialize};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

#[derive(Serialize, Deserialize)]
pub struct AccessProbe {
    pub path: PathBuf,
    pub viewpoint: Viewpoint,
}

impl Probe for AccessProbe {
    type Facts = Option<AccessFacts>;

    fn gather_facts(&self) -> Self::Facts {
        let path = find_existing_ancestor(&self.path);
        // A link whose target is unreachable is no evidence about the directory that holds the link.
        let is_behind_link =
            self.path.ancestors().take_while(|ancestor| *ancestor != path).any(|ancestor| ancestor.is_symlink());
        if is_behind_link || !self.viewpoint.can_judge(path) {
            return None;
        }
        let metadata = path.metadata().ok()?;
        let mount_flags = statvfs(path).ok()?.flags();
        let group = Group::from_gid(Gid::from_raw(metadata.gid())).ok().flatten();
        Some(AccessFacts {
            path: path.into(),
            is_ancestor: path != self.path,
            is_directory: metadata.is_dir(),
            is_program: is_program(path),
            owner: Account::lookup_uid(metadata.uid())
                .map_or_else(|| metadata.uid().to_string(), |account| account.name.into()),
            group: group.map_or_else(|| metadata.gid().to_string(), |group| group.name),
            is_own: metadata.uid() == host::get_uid(),
            mode: metadata.mode() & 0o7777,
            can_read: access(path, AccessFlags::R_OK).is_ok(),
            can_write: access(path, AccessFlags::W_OK).is_ok(),
            can_execute: access(path, AccessFlags::X_OK).is_ok(),
            mount_point: MountTable::default().find_mount_point(path.canonicalize().ok()?.to_str()?),
            is_read_only_mount: mount_flags.contains(FsFlags::ST_RDONLY),
            is_noexec_mount: mount_flags.contains(FsFlags::ST_NOEXEC),
        })
    }
}
