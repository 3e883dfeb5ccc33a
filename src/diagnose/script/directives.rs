//! Finds the options that the user wrote and `sbatch` did not apply.

use super::{Fix, ScriptFailure, quote_masked};
use crate::model::{Cause, Exit, Seconds};
use crate::parse::script::{Directive, DirectiveDefect, SbatchOption, parse_options};
use crate::parse::values;
use crate::util::text::{format_count, get_file_name};

const MEMORY_OPTIONS: [&str; 3] = ["mem", "mem-per-cpu", "mem-per-gpu"];
const GPU_OPTIONS: [&str; 4] = ["gres", "gpus", "gpus-per-node", "gpus-per-task"];
const TASK_OPTIONS: [&str; 3] = ["ntasks", "ntasks-per-node", "nodes"];
const PATH_OPTIONS: [&str; 4] = ["output", "error", "input", "chdir"];

pub fn judge_directives(failure: ScriptFailure) -> Fix {
    let judges = [judge_ignored_directives, judge_directive_variables, judge_script_arguments, judge_time_format];
    judges.into_iter().fold(Fix::default(), |fix, judge| fix.merge_fix(judge(failure).unwrap_or_default()))
}

/// Whether the job failed for lack of what `option` requests.
fn explains_failure(failure: ScriptFailure, option: &SbatchOption) -> bool {
    let job = failure.job;
    let name = option.name.as_str();
    let value = option.value.as_deref().unwrap_or_default();
    let exceeds = |granted: Option<u64>, requested: Option<u64>| granted.is_some() && requested > granted;
    match (failure.get_cause(), name) {
        (Cause::OutOfMemory, "mem") => exceeds(job.get_memory_per_node(), parse_memory(value)),
        (Cause::OutOfMemory, "mem-per-cpu") => {
            let cpu_count = u64::from(job.allocation.cpus.unwrap_or(1));
            exceeds(job.allocation.memory, parse_memory(value).map(|size| size.saturating_mul(cpu_count)))
        }
        (Cause::TimeLimit, "time") => job.times.time_limit.is_some_and(|limit| parse_time_limit(value) > Some(limit)),
        (Cause::GpuUnavailable, _) if GPU_OPTIONS.contains(&name) => {
            (name != "gres" || value.contains("gpu")) && job.allocation.gpus.unwrap_or(0) == 0
        }
        (Cause::LaunchError, "nodes") => exceeds(job.allocation.node_count.map(u64::from), value.parse().ok()),
        (Cause::LaunchError, _) if TASK_OPTIONS.contains(&name) => {
            exceeds(job.allocation.cpus.map(u64::from), value.parse().ok())
        }
        (Cause::FileNotFound | Cause::BadArguments | Cause::EnvironmentSetup, "array") => {
            job.array_job_id.is_none()
                && failure.source.script.lines.iter().any(|line| line.contains("SLURM_ARRAY_TASK_ID"))
        }
        _ => false,
    }
}

/// sbatch's default unit is the MiB.
fn parse_memory(value: &str) -> Option<u64> {
    values::parse_size(value.to_uppercase().trim_end_matches('B'), values::MIB)
}

/// `--time` also accepts `MINUTES`, `DAYS-HOURS` and `DAYS-HOURS:MINUTES`.
fn parse_time_limit(value: &str) -> Option<Seconds> {
    values::parse_slurm_duration(&match (value.contains('-'), value.matches(':').count()) {
        (true, 0) => format!("{value}:0:0"),
        (true, 1) | (false, 0) => format!("{value}:0"),
        _ => value.into(),
    })
}

fn is_same_setting(first: &SbatchOption, second: &SbatchOption) -> bool {
    let is_memory = |option: &SbatchOption| MEMORY_OPTIONS.contains(&option.name.as_str());
    first.name == second.name || is_memory(first) && is_memory(second)
}

fn judge_ignored_directives(failure: ScriptFailure) -> Option<Fix> {
    let source = failure.source;
    let (applied, mut ignored): (Vec<_>, Vec<_>) = source.script.directives.iter().partition(|it| it.defect.is_none());
    let find_applied = |option: &SbatchOption| {
        applied.iter().rfind(|directive| directive.options.iter().any(|other| is_same_setting(option, other)))
    };
    // Beside a working directive for the same option, a comment is an alternative that was disabled on purpose.
    let is_comment = |directive: &Directive| directive.defect == Some(DirectiveDefect::WrongPrefix);
    let find_explanation = |directive: &Directive| {
        let option = directive.options.iter().find(|option| explains_failure(failure, option))?;
        (!is_comment(directive) || find_applied(option).is_none()).then(|| option.clone())
    };
    let explanation = ignored.iter().find_map(|directive| Some((*directive, find_explanation(directive)?)));
    ignored.retain(|directive| !is_comment(directive));
    let directive = explanation.as_ref().map(|(directive, _)| *directive).or(ignored.first().copied())?;

    let line = directive.line;
    let (reason, remedy) = match directive.defect? {
        DirectiveDefect::AfterCommand { command_line } => (
            format!("`sbatch` stops reading directives at the first command, on line {command_line}"),
            format!("Move every `#SBATCH` line above line {command_line}"),
        ),
        DirectiveDefect::Indented => {
            ("a directive must start in the first column".into(), format!("Remove the indentation of line {line}"))
        }
        DirectiveDefect::WrongPrefix => (
            "a directive must start with exactly `#SBATCH`".into(),
            format!("Start line {line} with `#SBATCH`, above the first command"),
        ),
        DirectiveDefect::UnicodeDash => (
            "its dash is not the ASCII `-`".into(),
            format!("Retype the dashes on line {line}, and keep it above the first command"),
        ),
    };
    let mut finding = format!("{}, {}, was ignored: {reason}.", source.format_position(line), source.quote_line(line));
    let other_count = ignored.iter().filter(|other| other.line != line).count();
    if other_count > 0 {
        finding += &format!(" Slurm also ignored {}.", format_count(other_count, "other directive"));
    }
    let fix = Fix::from_finding(finding);
    let Some((_, option)) = explanation else { return Some(fix) };
    let mut hint = format!("{remedy}, so that {} applies.", quote_masked(&option.to_string()));
    if let Some(other) = find_applied(&option) {
        hint += &format!(" Remove the other value, on line {}.", other.line);
    }
    Some(fix.with_hint(hint + &describe_override(failure, &option)))
}

fn describe_override(failure: ScriptFailure, option: &SbatchOption) -> String {
    let mut command_line = failure.source.submit_line.iter().flat_map(|line| &line.options);
    command_line.rfind(|other| is_same_setting(option, other)).map_or_else(String::new, |other| {
        format!(" Also remove {} from the `sbatch` command, which overrides it.", quote_masked(&other.to_string()))
    })
}

fn judge_directive_variables(failure: ScriptFailure) -> Option<Fix> {
    let source = failure.source;
    let files = &failure.job.files;
    // The record shows that the directive was not overridden. Older accounting has no log paths.
    let is_in_record =
        [&files.stdout, &files.stderr, &files.work_dir].into_iter().flatten().any(|path| path.contains('$'));
    let has_variable = |option: &SbatchOption| {
        PATH_OPTIONS.contains(&option.name.as_str())
            && option.value.as_ref().is_some_and(|value| value.contains('$'))
            && (is_in_record || files.stdout.is_none())
            && source.find_option(&option.name) == Some(option)
    };
    let applied = source.script.directives.iter().filter(|directive| directive.defect.is_none());
    // Each test of an option scans all directives.
    let directive = applied.take(200).find(|directive| directive.options.iter().any(has_variable))?;
    let fix = Fix::from_finding(format!(
        "{} is {}. Slurm does not expand variables in `#SBATCH` lines, so the path has a literal `$`.",
        source.format_position(directive.line),
        source.quote_line(directive.line)
    ));
    let has_variable_directory = |option: &SbatchOption| {
        let path = option.value.as_deref().unwrap_or_default();
        option.name == "chdir" || path.rsplit_once('/').is_some_and(|(directory, _)| directory.contains('$'))
    };
    if failure.job.outcome.exit != Some(Exit::NO_OUTPUT_FILE) || !directive.options.iter().any(has_variable_directory) {
        return Some(fix);
    }
    Some(fix.with_hint(
        "Write the path in full, or pass the option on the `sbatch` command line, where the shell expands it. In a log's path, `%u` is your user name and `%j` the job id.",
    ))
}

/// `sbatch job.sh --mem=3G` passes the option to the script.
fn judge_script_arguments(failure: ScriptFailure) -> Option<Fix> {
    let source = failure.source;
    let submit_line = source.submit_line.as_ref()?;
    let reads_arguments =
        |line: &String| ["$1", "${1", "$@", "${@", "$*", "getopts"].iter().any(|it| line.contains(it));
    if source.script.commands.is_empty() || source.script.lines.iter().any(reads_arguments) {
        return None;
    }
    // With a space in a value, a later option only seems to follow the script.
    let script = submit_line.script.as_deref()?;
    if get_file_name(source.path.as_deref()?) != get_file_name(script) {
        return None;
    }
    let arguments: Vec<_> = submit_line.arguments.iter().map(String::as_str).collect();
    let option = parse_options(&arguments).0.into_iter().find(|option| explains_failure(failure, option))?;
    let quoted = quote_masked(&option.to_string());
    let script = quote_masked(script);
    let fix = Fix::from_finding(format!("Slurm ignored {quoted}: after {script}, it is an argument of the script."));
    Some(fix.with_hint(format!(
        "Put {quoted} before {script} in the `sbatch` command.{}",
        describe_override(failure, &option)
    )))
}

/// `--time=12:00` looks like hours and minutes.
fn judge_time_format(failure: ScriptFailure) -> Option<Fix> {
    let option = failure.source.find_option("time")?;
    let value = option.value.as_deref()?;
    let limit = failure.job.times.time_limit?;
    let minutes: u32 = value.split_once(':').filter(|(_, rest)| ["00", "30"].contains(rest))?.0.parse().ok()?;
    // These are usual numbers of minutes.
    let is_intended = minutes == 0 || minutes >= 10 && minutes.is_multiple_of(5);
    if failure.get_cause() != Cause::TimeLimit || is_intended || limit > Seconds::minutes(i64::from(minutes) + 1) {
        return None;
    }
    Some(Fix::from_finding(format!(
        "Slurm reads {} as minutes and seconds. If you meant hours and minutes, write `--time={value}:00`.",
        quote_masked(&option.to_string())
    )))
}
