//! The fix for a full file system or an exhausted quota.

use super::facts::{Capacity, SpaceFacts};
use super::{Fix, quote_path};
use crate::util::text::format_size;

/// `is_named` is true if the error names a path on this file system. Otherwise it is only one that the job may have used.
pub fn judge_space(facts: &SpaceFacts, is_named: bool, is_quota: bool) -> Fix {
    const BYTES_HINT: &str =
        "Delete or move data there, or write to another file system. Files written at the time may be truncated.";
    const INODES_HINT: &str = "The number of files is the limit, not their size. Delete or archive small files there, or write to another file system.";
    let mount_point = quote_path(&facts.mount_point);
    let format_bytes = |bytes: Capacity| format!("{} of {} used", format_size(bytes.used), format_size(bytes.limit));
    let format_inodes = |inodes: Capacity| format!("{} of {} inodes used", inodes.used, inodes.limit);
    let (finding, hint) = if is_full(facts.quota_bytes) {
        (format!("Your quota on {mount_point} is full: {}.", format_bytes(facts.quota_bytes)), BYTES_HINT)
    } else if is_full(facts.quota_inodes) {
        (format!("Your file quota on {mount_point} is full: {}.", format_inodes(facts.quota_inodes)), INODES_HINT)
    } else if is_full(facts.bytes) {
        (format!("The file system {mount_point} is full: {}.", format_bytes(facts.bytes)), BYTES_HINT)
    } else if is_full(facts.inodes) {
        (format!("The file system {mount_point} is out of inodes: {}.", format_inodes(facts.inodes)), INODES_HINT)
    } else if is_named && is_quota && facts.quota_bytes.limit > 0 {
        return Fix::from_finding(format!("Your quota on {mount_point} now has {}.", format_bytes(facts.quota_bytes)));
    } else if is_named && !is_quota && facts.bytes.limit > 0 {
        return Fix::from_finding(format!(
            "It wrote to the file system {mount_point}, which now has {}.",
            format_bytes(facts.bytes)
        ));
    } else {
        return Fix::default();
    };
    if is_named { Fix::from_finding(finding).with_hint(hint) } else { Fix::from_finding(finding) }
}

fn is_full(Capacity { used, limit }: Capacity) -> bool {
    limit > 0 && used >= limit - limit / 200
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quota_is_reported_only_with_its_numbers() {
        let mut facts = SpaceFacts { mount_point: "/home".into(), ..SpaceFacts::default() };
        assert_eq!(judge_space(&facts, true, true), Fix::default());
        facts.quota_inodes = Capacity { used: 1000, limit: 1000 };
        let fix = judge_space(&facts, true, true);
        assert_eq!(fix.findings[0].text, "Your file quota on `/home` is full: 1000 of 1000 inodes used.");
        facts.quota_bytes = Capacity { used: 51 << 30, limit: 50 << 30 };
        assert_eq!(judge_space(&facts, true, true).findings[0].text, "Your quota on `/home` is full: 51G of 50G used.");
    }
}
