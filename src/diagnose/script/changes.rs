//! Compares a failed run with the last run of its script that succeeded.

use super::{Fix, ScriptFailure, find_script_path, quote_masked};
use crate::diagnose::log::mask_secrets;
use crate::model::nodes::{contains_node, expand_node_list};
use crate::model::{Cause, Job, Submission, Text};
use crate::parse::script::SubmitLine;
use crate::util::text::{compute_fingerprint, format_count, format_duration, format_size, get_file_name, quote_code};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

/// A longer script is neither stored nor compared.
const MAX_SCRIPT_BYTES: usize = 64 << 10;
/// Of each kind.
const MAX_LISTED_CHANGES: usize = 3;
/// The equal start of two longer lines is omitted.
const MAX_LINE_CHARS: usize = 100;
/// Options that differ between runs without effect on the result, and those that the resources cover.
const UNLISTED_OPTIONS: &str = "job-name output error comment dependency begin mail-type mail-user parsable wait hold \
    quiet Q W H nice mem mem-per-cpu time partition nodes cpus-per-task gpus";

/// One run of a script. Its text is masked, so it can be stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ScriptRun {
    /// Only the fields that identify and compare runs.
    pub job: Job,
    text: Option<String>,
    submit_line: Option<String>,
}

impl ScriptRun {
    pub fn new(job: &Job, text: Option<&str>, submit_line: Option<&str>) -> Self {
        let mask_lines = |text: &str| text.lines().map(mask_secrets).collect::<Vec<_>>().join("\n");
        let job = Job {
            submission: Submission { partition: job.submission.partition.clone(), ..Submission::default() },
            files: Default::default(),
            mail: None,
            extra: None,
            components: None,
            ..job.clone()
        };
        Self {
            job,
            text: text.filter(|text| text.len() <= MAX_SCRIPT_BYTES).map(mask_lines),
            submit_line: submit_line.filter(|line| line.len() <= MAX_SCRIPT_BYTES).map(mask_lines),
        }
    }

    /// The key that a user's runs of one script share: its path, else a name that the user chose for the job.
    pub fn compute_key(job: &Job, submit_line: Option<&str>) -> Option<Text> {
        let path = find_script_path(job, submit_line.and_then(SubmitLine::parse).as_ref());
        let work_dir = job.files.work_dir.as_deref().unwrap_or_default();
        let parts = match path.as_deref() {
            Some(path) if path.starts_with('/') => [path, "", ""],
            Some(path) => [path, work_dir, ""],
            None => ["", work_dir, job.name.as_deref().filter(|name| !["wrap", "sbatch"].contains(name))?],
        };
        Some(compute_fingerprint(&parts.map(str::as_bytes)).into())
    }

    pub fn has_submit_line(&self) -> bool {
        self.submit_line.is_some()
    }

    pub fn with_submit_line(self, submit_line: Option<&str>) -> Self {
        Self::new(&self.job, self.text.as_deref(), submit_line)
    }
}

/// Has no finding unless something that is known of both runs differs.
pub fn describe_changes(failure: ScriptFailure, current: &ScriptRun, previous: &ScriptRun) -> Fix {
    let mut changes = Vec::new();
    if let (Some(old), Some(new)) = (&previous.text, &current.text) {
        changes.extend(limit_changes(compare_lines(old, new), "line"));
    }
    let parse = |run: &ScriptRun| SubmitLine::parse(run.submit_line.as_deref()?);
    if let (Some(old), Some(new)) = (parse(previous), parse(current)) {
        changes.extend(limit_changes(compare_submit_lines(failure, &old, &new), "option"));
    }
    changes.extend(compare_resources(&previous.job, failure.job));
    changes.extend(compare_nodes(failure, &previous.job));
    if changes.is_empty() {
        return Fix::default();
    }
    let script = failure.source.path.as_deref().map_or("this job".into(), |path| quote_masked(get_file_name(path)));
    let time = previous.job.times.end.map(|end| format!(", {}", failure.job.format_local_time(end)));
    Fix::from_finding(format!(
        "Changed since {script} last completed (job {}{}): {}.",
        quote_code(&previous.job.get_label()),
        time.unwrap_or_default(),
        changes.join("; ")
    ))
}

fn limit_changes(mut changes: Vec<String>, noun: &str) -> Vec<String> {
    if changes.len() > MAX_LISTED_CHANGES {
        let count = changes.drain(MAX_LISTED_CHANGES..).count();
        changes.push(format_count(count, &format!("more {noun}")));
    }
    changes
}

/// The numbered lines of `text` that `other` lacks, without blank lines and comments.
fn subtract_lines<'a>(text: &'a str, other: &str) -> Vec<(usize, &'a str)> {
    let mut counts: HashMap<&str, usize> = HashMap::default();
    for line in other.lines() {
        *counts.entry(line.trim()).or_default() += 1;
    }
    let mut lines = Vec::new();
    for (number, line) in (1..).zip(text.lines().map(str::trim)) {
        let is_comment = line.starts_with('#') && !line.starts_with("#SBATCH") && number > 1;
        match counts.get_mut(line) {
            Some(count) if *count > 0 => *count -= 1,
            _ if line.is_empty() || is_comment => {}
            _ => lines.push((number, line)),
        }
    }
    lines
}

fn compare_lines(old: &str, new: &str) -> Vec<String> {
    let mut removed = subtract_lines(old, new);
    let mut changes = Vec::new();
    for (number, line) in subtract_lines(new, old) {
        // Only the listed changes are paired, which keeps the time linear.
        let index = if changes.len() < MAX_LISTED_CHANGES {
            find_similar_line(&removed, line)
        } else {
            removed.len().checked_sub(1)
        };
        changes.push(match index {
            Some(index) => {
                let [before, after] = omit_equal_start([removed.remove(index).1, line]);
                format!("line {number} was {before} and is now {after}")
            }
            None => format!("line {number}, {}, is new", quote_code(line)),
        });
    }
    changes.extend(removed.iter().map(|(_, line)| format!("{} was removed", quote_code(line))));
    changes
}

fn find_similar_line(lines: &[(usize, &str)], line: &str) -> Option<usize> {
    let scores = lines.iter().map(|(_, other)| strsim::sorensen_dice(other, line)).enumerate();
    scores.filter(|(_, score)| *score >= 0.5).max_by(|a, b| a.1.total_cmp(&b.1)).map(|(index, _)| index)
}

fn omit_equal_start(lines: [&str; 2]) -> [String; 2] {
    let equal_count = lines[0].split(' ').zip(lines[1].split(' ')).take_while(|(old, new)| old == new).count();
    // The last equal word is usually the option whose value changed.
    let omitted_count = equal_count.saturating_sub(1);
    if omitted_count == 0 || lines.iter().all(|line| line.len() <= MAX_LINE_CHARS) {
        return lines.map(quote_code);
    }
    lines.map(|line| quote_code(&format!("… {}", line.splitn(omitted_count + 1, ' ').last().unwrap_or_default())))
}

fn compare_submit_lines(failure: ScriptFailure, old: &SubmitLine, new: &SubmitLine) -> Vec<String> {
    // Otherwise a value with a space has hidden the later options.
    let script_name = failure.source.path.as_deref().map(get_file_name);
    if script_name.is_none() || [old, new].iter().any(|line| line.script.as_deref().map(get_file_name) != script_name) {
        return Vec::new();
    }
    let mut options = std::collections::BTreeMap::<&str, [Option<String>; 2]>::new();
    for (index, line) in [old, new].into_iter().enumerate() {
        for option in line.options.iter().filter(|option| !UNLISTED_OPTIONS.split(' ').any(|name| name == option.name))
        {
            options.entry(&option.name).or_default()[index] = Some(quote_code(&option.to_string()));
        }
    }
    let mut changes = Vec::new();
    if old.arguments != new.arguments {
        let [before, after] = [old, new]
            .map(|line| if line.arguments.is_empty() { "none".into() } else { quote_code(&line.arguments.join(" ")) });
        changes.push(format!("the arguments were {before} and are now {after}"));
    }
    changes.extend(options.into_values().filter_map(|values| match values {
        [Some(before), Some(after)] if before != after => Some(format!("{before} is now {after}")),
        [Some(before), None] => Some(format!("`sbatch` no longer has {before}")),
        [None, Some(after)] => Some(format!("`sbatch` now has {after}")),
        _ => None,
    }));
    changes
}

fn compare_resources(old: &Job, new: &Job) -> Vec<String> {
    let list_resources = |job: &Job| {
        let allocation = &job.allocation;
        [
            ("memory", allocation.memory.map(format_size)),
            ("the time limit", job.times.time_limit.map(format_duration)),
            ("the CPU count", allocation.cpus.map(|count| count.to_string())),
            ("the GPU count", allocation.cpus.map(|_| allocation.gpus.unwrap_or(0).to_string())),
            ("the node count", allocation.node_count.map(|count| count.to_string())),
            ("the partition", job.submission.partition.as_deref().map(quote_code)),
        ]
    };
    let mut changes = Vec::new();
    for ((name, before), (_, after)) in list_resources(old).into_iter().zip(list_resources(new)) {
        if let (Some(before), Some(after)) = (before, after)
            && before != after
        {
            changes.push(format!("{name} went from {before} to {after}"));
        }
    }
    changes
}

/// Most runs get other nodes, so they are shown only for a cause that can depend on the node.
fn compare_nodes(failure: ScriptFailure, old: &Job) -> Option<String> {
    use Cause::*;
    let causes =
        [Crash, GpuError, GpuUnavailable, MissingLibrary, CommunicationError, NetworkError, StorageError, DiskFull];
    if !causes.contains(&failure.get_cause()) {
        return None;
    }
    let before = old.allocation.nodes.as_deref()?;
    let after = failure.job.allocation.nodes.as_deref()?;
    let has_new_node = expand_node_list(after).iter().take(64).any(|node| !contains_node(before, node));
    has_new_node.then(|| format!("it ran on {} then, and on {} now", quote_code(before), quote_code(after)))
}
