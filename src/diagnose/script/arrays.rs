//! Finds an array whose range does not fit the list that its tasks index.

use super::{Fix, ScriptFailure, quote_masked};
use crate::util::text::compile_regex;
use regex::Regex;
use std::sync::LazyLock;

const TASK_VARIABLE: &str = "SLURM_ARRAY_TASK_ID";

static ARRAY_RANGE: LazyLock<Regex> = LazyLock::new(|| compile_regex(r"^(\d{1,9})-(\d{1,9})(%\d+)?$"));
/// Errors of languages whose indices start at 0.
static INDEX_ERROR: LazyLock<Regex> = LazyLock::new(|| {
    compile_regex(
        r"^IndexError: (\w+ index out of range|single positional indexer|index (?<index>\d+) is out of bounds)",
    )
});
/// An index that is the task's id, or a variable that is named like it.
static TASK_INDEX: LazyLock<Regex> =
    LazyLock::new(|| compile_regex(r"(?i)\[(int\(.*|[\w.]*(task|job|array|idx|index|id\b)\w*\]|i\])"));

pub fn judge_array_range(failure: ScriptFailure) -> Fix {
    find_range_fix(failure).unwrap_or_default()
}

fn find_range_fix(failure: ScriptFailure) -> Option<Fix> {
    let task: u32 = failure.job.array_task_id.as_ref()?.parse().ok()?;
    let option = failure.source.find_option("array")?;
    let range = ARRAY_RANGE.captures(option.value.as_deref()?)?;
    let first: u32 = range[1].parse().ok()?;
    let last: u32 = range[2].parse().ok()?;
    let throttle = range.get(3).map_or("", |throttle| throttle.as_str());
    let quoted = quote_masked(&option.to_string());
    let evidence = failure.diagnosis?.evidence.as_ref()?;
    let mut log_lines = evidence.before.iter().chain([&evidence.text]);
    if task == 0 && log_lines.any(|line| line.contains("invalid usage of line address 0")) {
        let finding = format!("{quoted} starts at 0, but `sed` numbers lines from 1.");
        return Some(Fix::from_finding(finding).with_hint(format!("Use `--array=1-{}{throttle}`.", last + 1)));
    }
    if !is_index_error(failure, task) || task == first {
        return None;
    }
    let fix = Fix::from_finding(format!("This is task {task} of {quoted}, and the error is an index past the end."));
    Some(fix.with_hint(if first == 1 && task == last {
        format!(
            "Python's indices start at 0, so item 0 was probably skipped too. Use `--array=0-{}{throttle}`, or subtract 1 from the task's id.",
            last - 1
        )
    } else {
        "The array probably has more tasks than the list has items. For N items, use `--array=0-M` with M = N - 1.".into()
    }))
}

fn is_index_error(failure: ScriptFailure, task: u32) -> bool {
    let Some(subject) = failure.subject else { return false };
    let Some(captures) = INDEX_ERROR.captures(&subject.message) else { return false };
    if let Some(index) = captures.name("index") {
        return index.as_str().parse() == Ok(task);
    }
    let source = subject.values.get("source").map_or("", String::as_str);
    let is_passed = failure.source.script.lines.iter().any(|line| line.contains(TASK_VARIABLE));
    TASK_INDEX.is_match(source) && (is_passed || source.to_lowercase().contains("task"))
}
