//! Looks up Unix groups.

use super::{IS_STATIC, run_with_timeout};
use nix::unistd::Group;

/// May block on a directory service. A directory error counts as an unknown group.
pub fn find_group_id(name: &str) -> Option<u32> {
    match Group::from_name(name) {
        Ok(Some(group)) => Some(group.gid.as_raw()),
        _ if IS_STATIC => {
            let output = run_with_timeout("getent", &["group", "--", name]).ok()?;
            String::from_utf8_lossy(&output.stdout).split(':').nth(2)?.parse().ok()
        }
        _ => None,
    }
}
