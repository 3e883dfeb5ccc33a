//! Builds the `sbatch` command for a job that cannot be requeued. It is pure, and no shell sees any of it.

use super::error::Refusal;
use super::record::Rerun;
use crate::diagnose::script::find_script_path;
use crate::model::indices::compress_indices;
use crate::model::{Job, Text};
use crate::parse::script::{SbatchOption, Script, SubmitLine};
use crate::util::sbatch::{format_memory, format_time_limit};
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

/// The options of a submit line that are reused: Slurm's record lacks them, and they only describe the job.
const REUSED_OPTIONS: &str = "constraint cpus-per-gpu cpus-per-task error exclude exclusive export gpus gpus-per-node \
    gpus-per-task gres hint input licenses mail-type mail-user mem-per-cpu mem-per-gpu no-requeue nodelist ntasks \
    ntasks-per-node open-mode output reservation signal threads-per-core tmp";
const CPU_OPTIONS: [&str; 5] = ["cpus-per-task", "cpus-per-gpu", "ntasks", "ntasks-per-node", "exclusive"];
const GPU_OPTIONS: [&str; 4] = ["gres", "gpus", "gpus-per-node", "gpus-per-task"];

#[derive(Default, Serialize, Deserialize)]
pub struct OriginalSubmission {
    pub script: Option<String>,
    /// Set if `script` was read from this file, because Slurm has not kept it.
    pub script_path: Option<PathBuf>,
    pub submit_line: Option<String>,
}

/// How the new job may differ from the original.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Difference {
    Environment,
    /// A watcher submits it, so it has not even the environment of the owner's shell.
    WatcherEnvironment,
    ScriptFile(PathBuf),
    /// Its options and arguments were split at spaces.
    SubmitLine(String),
    UnknownArguments,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Resubmission {
    pub reruns: Vec<Rerun>,
    /// Of `sbatch`, which reads `script` from its standard input.
    pub arguments: Vec<String>,
    pub script: String,
    pub differences: Vec<Difference>,
}

pub fn find_script_file(job: &Job, submit_line: Option<&str>) -> Option<PathBuf> {
    let submit_line = submit_line.and_then(|line| parse_submit_line(line, job));
    let path = PathBuf::from(find_script_path(job, submit_line.as_ref())?);
    (path.is_absolute() && !path.starts_with("/dev")).then_some(path)
}

/// The record's own values resolve some of the lost quoting, so that a job name with a space is not read as the script.
fn parse_submit_line(line: &str, job: &Job) -> Option<SubmitLine> {
    let mut line = line.to_owned();
    let options = [
        ("-J ", &job.name),
        ("--job-name=", &job.name),
        ("--job-name ", &job.name),
        ("--chdir=", &job.files.work_dir),
        ("-D ", &job.files.work_dir),
    ];
    for (prefix, value) in options {
        if let Some(value) = value {
            line = line.replacen(&format!(" {prefix}{value} "), " ", 1);
        }
    }
    SubmitLine::parse(&line)
}

/// `reruns` are of `job`, or of tasks of its array. `script_arguments` replace the recorded ones unless they are empty.
pub fn plan_submission(
    job: &Job,
    mut reruns: Vec<Rerun>,
    original: OriginalSubmission,
    script_arguments: &[String],
) -> Result<Resubmission, Refusal> {
    let script = original.script.ok_or(Refusal::NoScript)?;
    let submit_line = original.submit_line.as_deref().and_then(|line| parse_submit_line(line, job)).unwrap_or_default();
    let mut options = submit_line.options;
    let directives: Vec<_> = Script::parse(&script)
        .directives
        .into_iter()
        .filter(|directive| directive.defect.is_none())
        .flat_map(|directive| directive.options)
        .collect();
    let throttle = options.iter().rev().chain(&directives).find(|option| option.name == "array");
    let throttle = throttle.and_then(|option| option.value.as_deref()?.split_once('%')?.1.parse::<u32>().ok());
    options.retain(|option| REUSED_OPTIONS.split_whitespace().any(|name| name == option.name));

    let mut arguments = vec!["--parsable".to_owned()];
    arguments.extend(list_resource_arguments(job, &reruns, &mut options, &directives));
    let tasks: Vec<_> = reruns.iter().filter_map(|rerun| rerun.run.task).collect();
    if !tasks.is_empty() {
        let suffix = throttle.map_or_else(String::new, |limit| format!("%{limit}"));
        arguments.push(format!("--array={}{suffix}", compress_indices(tasks)));
    }
    arguments.extend(job.cluster.iter().map(|name| format!("--clusters={name}")));
    arguments.push("/dev/stdin".into());
    arguments.extend_from_slice(if script_arguments.is_empty() { &submit_line.arguments } else { script_arguments });

    let mut differences = vec![Difference::Environment];
    differences.extend(original.script_path.map(Difference::ScriptFile));
    match original.submit_line {
        Some(line) => differences.push(Difference::SubmitLine(line)),
        None if script_arguments.is_empty() => differences.push(Difference::UnknownArguments),
        None => {}
    }
    // The new job has another id, so it overwrites only a log whose path has none.
    let output_options =
        options.iter().chain(&directives).filter(|option| option.name == "output" || option.name == "error");
    let constant_paths = output_options
        .filter_map(|option| option.value.as_deref())
        .filter(|path| !["%j", "%J", "%A"].iter().any(|id| path.contains(id)));
    let constant_paths: Vec<_> = constant_paths.collect();
    for rerun in &mut reruns {
        let task = Job { array_task_id: rerun.run.task.map(|task| Text::from(task.to_string())), ..job.clone() };
        rerun.logs = constant_paths.iter().map(|pattern| task.expand_likely_path(pattern)).collect();
        rerun.logs.retain(|path| !path.starts_with("/dev/"));
        rerun.logs.dedup();
    }
    Ok(Resubmission { reruns, arguments, script, differences })
}

/// The recorded resources with the changes of `reruns`, then the reused `options`.
fn list_resource_arguments(
    job: &Job,
    reruns: &[Rerun],
    options: &mut Vec<SbatchOption>,
    directives: &[SbatchOption],
) -> Vec<String> {
    let has_option =
        |names: &[&str]| options.iter().chain(directives).any(|option| names.contains(&option.name.as_str()));
    let changes = || reruns.iter().map(|rerun| &rerun.changes);
    let allocation = &job.allocation;
    let node_count = allocation.node_count.unwrap_or(1).max(1);
    let memory = changes().filter_map(|changes| changes.memory).max();
    let memory_argument = match (memory, has_option(&["mem-per-cpu"]), allocation.cpus) {
        (Some(memory), true, Some(cpus @ 1..)) => {
            ("mem-per-cpu", Some(memory * u64::from(node_count) / u64::from(cpus)))
        }
        (None, ..) if has_option(&["mem-per-cpu", "mem-per-gpu"]) => ("mem", None),
        _ => ("mem", memory.or(job.get_memory_per_node())),
    };
    let time_limit = changes().filter_map(|changes| changes.time_limit).max().or(job.times.time_limit);
    let added_nodes = changes().find_map(|changes| changes.excluded_nodes.as_deref());
    let old_nodes = options.iter().rev().chain(directives).find(|option| option.name == "exclude");
    let excluded_nodes = match (old_nodes.and_then(|option| option.value.as_deref()), added_nodes) {
        (Some(old), Some(added)) => Some(format!("{old},{added}")),
        (old, added) => old.or(added).map(String::from),
    };
    let to_string = |text: &Option<Text>| text.as_deref().map(String::from);
    let divide_by_nodes = |count: Option<u32>, names: &[&str]| match count {
        Some(count @ 1..) if !has_option(names) => Some(count.div_ceil(node_count).to_string()),
        _ => None,
    };
    let recorded = [
        ("job-name", to_string(&job.name)),
        ("chdir", to_string(&job.files.work_dir)),
        ("partition", to_string(&job.submission.partition)),
        ("account", to_string(&job.submission.account)),
        ("qos", to_string(&job.submission.qos)),
        ("nodes", Some(node_count.to_string())),
        ("cpus-per-task", divide_by_nodes(allocation.cpus, &CPU_OPTIONS)),
        ("gpus-per-node", divide_by_nodes(allocation.gpus, &GPU_OPTIONS)),
        (memory_argument.0, memory_argument.1.map(format_memory)),
        ("time", time_limit.map(format_time_limit)),
        ("exclude", excluded_nodes),
    ];
    options.retain(|option| option.name != "exclude" && !(memory.is_some() && option.name.starts_with("mem-")));
    let recorded = recorded.into_iter().filter_map(|(name, value)| Some(format!("--{name}={}", value?)));
    recorded.chain(options.iter().map(ToString::to_string)).collect()
}
