//! Finds the logs of failed steps that Snakemake and Nextflow name in their own.

use super::LogExcerpt;
use super::line::{LogLine, split_lines};
use crate::model::Job;
use std::path::Path;

const MAX_STEP_LOGS: usize = 3;
const FAILURE_MARKERS: [&str; 3] = ["Error in rule ", "Error in group ", "Work dir:"];

/// Returns the paths of failed steps' logs that `logs` name and do not yet include.
pub fn find_unread_step_logs(job: &Job, logs: &[LogExcerpt]) -> Vec<String> {
    let mut paths = list_step_logs(job, logs);
    paths.retain(|path| logs.iter().all(|log| log.path != *path));
    paths
}

pub(super) fn list_step_logs(job: &Job, logs: &[LogExcerpt]) -> Vec<String> {
    let work_dir = Path::new(job.files.work_dir.as_deref().unwrap_or_default());
    let mut paths = Vec::new();
    for log in logs.iter().filter(|log| FAILURE_MARKERS.iter().any(|marker| log.text.contains(marker))) {
        let lines = split_lines(&log.text);
        for step_log in parse_snakemake_logs(&lines).into_iter().chain(parse_nextflow_logs(&lines)) {
            let path = work_dir.join(step_log).to_string_lossy().into_owned();
            if path.starts_with('/') && path != log.path && paths.len() < MAX_STEP_LOGS && !paths.contains(&path) {
                paths.push(path);
            }
        }
    }
    paths
}

/// `log: a, b (check log file(s) for error details)`, indented under `Error in rule`. Successful steps have a `log:` too.
fn parse_snakemake_logs(lines: &[LogLine]) -> Vec<String> {
    let mut paths = Vec::new();
    let mut is_in_error = false;
    for line in lines {
        let content = line.get_content();
        is_in_error = content.starts_with("Error in rule ")
            || content.starts_with("Error in group ")
            || is_in_error && line.get_indent() > 0;
        if is_in_error && let Some(list) = content.strip_prefix("log: ") {
            let list = list.split_once(" (check log").map_or(list, |(list, _)| list);
            paths.extend(list.split(", ").map(String::from));
        }
    }
    paths
}

/// The directory under `Work dir:` holds the task's stderr in `.command.err`, and Slurm's messages in `.command.log`.
fn parse_nextflow_logs(lines: &[LogLine]) -> Vec<String> {
    let directories =
        lines.windows(2).filter(|pair| pair[0].get_content() == "Work dir:").map(|pair| pair[1].get_content());
    let on_disk = directories.filter(|directory| !directory.contains("://"));
    on_disk.flat_map(|directory| [".command.err", ".command.log"].map(|file| format!("{directory}/{file}"))).collect()
}
