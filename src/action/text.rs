//! The sentences for a planned and for a finished rerun. They follow the backtick convention of [`crate::util::text`].

use super::error::Refusal;
use super::execute::RerunReport;
use super::manual::RerunPlan;
use super::record::{Rerun, RerunRecord, ResourceChanges, Stage, format_selectors};
use super::resubmit::Difference;
use crate::diagnose::log::mask_secrets;
use crate::model::Text;
use crate::util::sbatch::{format_memory, format_time_limit};
use crate::util::text::{format_count, quote_code, quote_word, truncate_text};
use std::collections::BTreeMap;

pub fn describe_plan(plan: &RerunPlan) -> Vec<String> {
    let mut lines = Vec::new();
    if let Some(diagnosis) = &plan.event.diagnosis {
        lines.push(format!("Job {} failed. {}.\n", plan.event.job.get_label(), diagnosis.summary.headline()));
    }
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for rerun in &plan.requeues {
        groups.entry(&rerun.changes).or_default().push(rerun);
    }
    for (changes, reruns) in groups {
        lines.push(format!("Requeue {} {}.", describe_runs(&reruns), describe_changes(changes)));
    }
    if !plan.requeues.is_empty() {
        lines.push("The script, arguments and environment stay the same.".into());
    }
    if let Some((submission, reason)) = &plan.submission {
        let command: Vec<_> = submission.arguments.iter().map(|argument| quote_word(argument)).collect();
        lines.push(format!("Submit {} again, because {reason}:", describe_runs(&Vec::from_iter(&submission.reruns))));
        lines.push(format!("\n    sbatch {}\n", mask_secrets(&command.join(" "))));
        lines.push("sbatch reads the script from its standard input. What may differ:".into());
        lines.extend(list_differences(plan).iter().map(|difference| format!("  - {difference}")));
    }
    let mut reruns = plan.requeues.iter().chain(plan.submission.iter().flat_map(|(submission, _)| &submission.reruns));
    if let Some((rerun, log)) = reruns.find_map(|rerun| Some((rerun, rerun.logs.first()?))) {
        lines.push(format!("Rename each old log, as in {}.", quote_code(&rerun.get_preserved_path(log))));
    }
    if !plan.dependents.is_empty() {
        lines.push(format!("Repair the dependency of {}.", format_job_list(&plan.dependents)));
    }
    lines
}

/// Lists how the job that `plan` submits may differ from the original. The text is private.
pub fn list_differences(plan: &RerunPlan) -> Vec<String> {
    let differences = plan.list_differences();
    let has_command_line = !differences.contains(&Difference::WatcherEnvironment);
    differences.iter().map(|difference| describe_difference(difference, has_command_line)).collect()
}

/// States what was rerun and with which changes, for a reader who has not seen the plan. The text is public.
pub fn summarize_report(report: &RerunReport) -> String {
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for record in &report.records {
        groups.entry((&record.stage, &record.rerun.changes)).or_default().push(&record.rerun);
    }
    let mut sentences = Vec::new();
    for ((stage, changes), reruns) in groups {
        let runs = describe_runs(&reruns);
        let changes = describe_changes(changes);
        sentences.push(match stage {
            Stage::Submitted { job_id } => format!("Submitted {runs} again as job {}, {changes}.", quote_code(job_id)),
            Stage::Released { update_error: Some(error) } => {
                format!("Requeued {runs}, but {}.", describe_update_error(error))
            }
            _ => format!("Requeued {runs} {changes}."),
        });
    }
    sentences.extend(describe_dependents(report, |_| true));
    sentences.join(" ")
}

pub fn describe_report(report: &RerunReport) -> Vec<String> {
    let mut groups: BTreeMap<&Stage, Vec<_>> = BTreeMap::new();
    for record in &report.records {
        groups.entry(&record.stage).or_default().push(&record.rerun);
    }
    let mut lines = Vec::new();
    for (stage, reruns) in groups {
        let runs = describe_runs(&reruns);
        lines.push(match stage {
            Stage::Submitted { job_id } => {
                format!("Submitted {runs} again as job {job_id}. To stop it: `scancel {job_id}`.")
            }
            Stage::Released { update_error: Some(error) } => {
                format!(
                    "Requeued {runs}, but {}. To stop it: {}.",
                    describe_update_error(error),
                    format_scancel(&reruns)
                )
            }
            _ => format!("Requeued {runs}. To stop it: {}.", format_scancel(&reruns)),
        });
    }
    lines.extend(describe_dependents(report, |_| true));
    lines
}

/// For the message about the failure that `record` has rerun.
pub(super) fn describe_automatic_rerun(record: &RerunRecord) -> String {
    let rerun = &record.rerun;
    let agent = if rerun.failure.is_some() { "by your rule" } else { "on your request" };
    let mut text = match &record.stage {
        Stage::Submitted { job_id } => format!("It was submitted again as job {}.", quote_code(job_id)),
        Stage::Released { update_error: Some(error) } => {
            format!("It was rerun {agent}, but {}.", describe_update_error(error))
        }
        _ => format!("It was rerun {agent}, {}.", describe_changes(&rerun.changes)),
    };
    if let Some(log) = rerun.logs.last() {
        text += &format!(" The failed run's log is now {}.", quote_code(&rerun.get_preserved_path(log)));
    }
    text
}

pub(super) fn describe_refusal(refusal: &Refusal) -> String {
    format!("Your rule did not rerun it: {refusal}.")
}

pub(super) fn write_stop_hint(reruns: &[&Rerun]) -> String {
    format!("Nothing, since it runs again. To stop it: {}.", format_scancel(reruns))
}

pub(super) fn describe_dependents(report: &RerunReport, is_selected: impl Fn(&Text) -> bool) -> Vec<String> {
    let format_list = |pairs: &[(Text, Text)]| {
        let ids: Vec<_> = pairs.iter().filter(|(parent, _)| is_selected(parent)).map(|(_, id)| id.clone()).collect();
        (!ids.is_empty()).then(|| format_job_list(&ids))
    };
    let repaired = format_list(&report.repaired).map(|jobs| format!("The dependency of {jobs} was repaired."));
    let unrepaired = format_list(&report.unrepaired)
        .map(|jobs| format!("The dependency of {jobs} could not be repaired: set it with `scontrol update`."));
    repaired.into_iter().chain(unrepaired).collect()
}

fn describe_update_error(error: &str) -> String {
    format!("with its old limits, since Slurm refused the new ones: {}", quote_code(error))
}

fn describe_changes(changes: &ResourceChanges) -> String {
    let per_cpu = changes.memory_per_cpu.map(|bytes| format!("--mem-per-cpu={}", format_memory(bytes)));
    let options = [
        per_cpu.or(changes.memory.map(|bytes| format!("--mem={}", format_memory(bytes)))),
        changes.time_limit.map(|time| format!("--time={}", format_time_limit(time))),
        changes.excluded_nodes.as_ref().map(|nodes| format!("--exclude={nodes}")),
    ];
    match options.into_iter().flatten().collect::<Vec<_>>().join(" ").as_str() {
        "" => "with the same resources".into(),
        options => format!("with {}", quote_code(options)),
    }
}

/// Only the command line can replace a script's arguments.
fn describe_difference(difference: &Difference, has_command_line: bool) -> String {
    match difference {
        Difference::Environment => "The job gets your current environment, not the original one.".into(),
        Difference::WatcherEnvironment => {
            "The job does not get your shell's environment, so its script must load its own modules.".into()
        }
        Difference::ScriptFile(path) => {
            format!("The script is {} as it is now, since Slurm has not kept it.", quote_code(&path.to_string_lossy()))
        }
        Difference::SubmitLine(line) if !has_command_line => {
            format!("Slurm recorded the command without its quoting: {}.", quote_code(&mask_secrets(line)))
        }
        Difference::UnknownArguments if !has_command_line => {
            "Slurm has no record of the original options and arguments, so the script gets no arguments. To give it some, use `jobherald rerun` on the cluster.".into()
        }
        Difference::SubmitLine(line) => format!(
            "Slurm recorded the command without its quoting: {}. Compare the options and arguments; arguments after `--` replace the script's.",
            quote_code(&mask_secrets(line))
        ),
        Difference::UnknownArguments => {
            "Slurm has no record of the original options and arguments. Give the script's arguments after `--`.".into()
        }
    }
}

fn describe_runs(reruns: &[&Rerun]) -> String {
    let jobs = format_job_list(&format_selectors(reruns.iter().map(|rerun| &rerun.run)));
    if reruns.len() > 1 { format!("{jobs} ({})", format_count(reruns.len(), "task")) } else { jobs }
}

fn format_job_list(ids: &[Text]) -> String {
    format!("job{} {}", if ids.len() > 1 { "s" } else { "" }, quote_code(&truncate_text(&ids.join(" "), 200)))
}

/// A long list of tasks is replaced by their array's id.
fn format_scancel(reruns: &[&Rerun]) -> String {
    let selectors = format_selectors(reruns.iter().map(|rerun| &rerun.run));
    let mut words: Vec<_> = selectors.iter().map(|selector| quote_word(selector)).collect();
    if words.iter().any(|word| word.len() > 200) {
        words = reruns.iter().map(|rerun| rerun.run.parent_id.to_string()).collect();
        words.dedup();
    }
    quote_code(&format!("scancel {}", words.join(" ")))
}
