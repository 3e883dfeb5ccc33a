//! Slurm's reason for a job's state, for display.

use super::Job;

impl Job {
    /// Returns the reason as `squeue` prints it, with spaces where `scontrol` has underscores.
    pub fn format_reason(&self) -> Option<String> {
        let reason = self.reason.as_deref()?;
        // Node names may contain underscores.
        let (words, node_list) = reason.split_at(reason.find("UnavailableNodes:").unwrap_or(reason.len()));
        Some(words.replace('_', " ") + node_list)
    }
}

#[cfg(test)]
mod tests {
    use super::Job;

    #[test]
    fn underscores_become_spaces_except_in_node_names() {
        for (reason, expected) in [
            ("launch_failed_requeued_held", "launch failed requeued held"),
            ("ReqNodeNotAvail,_UnavailableNodes:gpu_[1-2]", "ReqNodeNotAvail, UnavailableNodes:gpu_[1-2]"),
        ] {
            assert_eq!(Job { reason: Some(reason.into()), ..Job::default() }.format_reason().unwrap(), expected);
        }
    }
}
