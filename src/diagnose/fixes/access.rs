//! The fix for a path that the job was not allowed to use.

use super::facts::AccessFacts;
use super::{Fix, Operation, quote_masked, quote_path};

pub fn judge_access(operation: Operation, facts: &AccessFacts) -> Fix {
    let is_write = matches!(operation, Operation::Write | Operation::WriteDirectory | Operation::OpenLog);
    let may_be_write = operation != Operation::Read;
    let may_be_execution = facts.is_program && !is_write;
    let mount_point = quote_path(&facts.mount_point);
    if facts.is_directory && !facts.can_execute {
        describe_denial(facts, "enter", "u+x")
    } else if !facts.is_ancestor && !facts.can_read && !is_write {
        describe_denial(facts, "read", "u+r")
    } else if may_be_execution && facts.is_noexec_mount {
        Fix::from_finding(format!("{mount_point} is mounted with `noexec` here, so no program on it can be run."))
            .with_hint("Copy the program to another file system, or pass a script to its interpreter.")
    } else if may_be_execution && !facts.can_execute {
        describe_denial(facts, "execute", "+x")
    } else if may_be_write && facts.is_read_only_mount {
        Fix::from_finding(format!("{mount_point} is mounted read-only here."))
            .with_hint("Write to another file system.")
    } else if may_be_write && !facts.can_write {
        describe_denial(facts, if facts.is_directory { "create files in" } else { "write to" }, "u+w")
    } else {
        Fix::default()
    }
}

/// `mode_change` is the argument of `chmod` that allows the action.
fn describe_denial(facts: &AccessFacts, action: &str, mode_change: &str) -> Fix {
    let owner = quote_masked(&facts.owner);
    let fix = Fix::from_finding(format!(
        "You may not {action} {}: its owner is {owner}, its group {} and its mode `{:03o}`.",
        quote_path(&facts.path),
        quote_masked(&facts.group),
        facts.mode
    ));
    match (facts.is_own, mode_change) {
        (true, "+x") => {
            fix.with_hint("Make it executable.").with_command(&["chmod", "+x", &facts.path.to_string_lossy()])
        }
        (true, _) => fix.with_hint("It is yours. Unless it is protected on purpose, change its mode.").with_command(&[
            "chmod",
            mode_change,
            &facts.path.to_string_lossy(),
        ]),
        (false, "u+w") => fix.with_hint(format!("Write to a directory of your own, or ask {owner} for write access.")),
        (false, _) => fix.with_hint(format!("Ask {owner} for permission to {action} it.")),
    }
}
