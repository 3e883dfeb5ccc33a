//! Compares the heap that a script gives Java with the job's memory.

use super::{Fix, ScriptFailure, quote_masked};
use crate::parse::values;
use crate::util::text::format_size;

/// The part of a job's memory that the heap may take. The JVM needs the rest.
const MAX_HEAP_FRACTION: f64 = 0.8;

pub fn judge_java_heap(failure: ScriptFailure) -> Fix {
    find_heap_fix(failure).unwrap_or_default()
}

fn find_heap_fix(failure: ScriptFailure) -> Option<Fix> {
    let message = &failure.subject?.message;
    if !message.contains("Java heap space") && !message.contains("GC overhead limit") {
        return None;
    }
    let memory = failure.job.get_memory_per_node()?;
    let words = failure.source.script.commands.iter().flat_map(|command| &command.words);
    let mut options = words.filter_map(|word| {
        let size = word.source.split_once("-Xmx")?.1.split([' ', '"', '\'']).next()?;
        Some((word.line, size))
    });
    let (line, size) = options.next()?;
    if options.any(|(_, other)| other != size) {
        return None;
    }
    let heap = values::parse_size(&size.to_uppercase(), 1)?;
    let finding = format!(
        "{} limits the heap with {}, in a job with {}.",
        failure.source.format_position(line),
        quote_masked(&format!("-Xmx{size}")),
        format_size(memory)
    );
    let max_heap_mib = (memory as f64 * MAX_HEAP_FRACTION) as u64 / values::MIB;
    let hint = if heap / values::MIB <= max_heap_mib * 2 / 3 {
        format!("Write `-Xmx{max_heap_mib}m` there. More `--mem` alone does not enlarge the heap.")
    } else {
        let heap_mib = heap / values::MIB * 2;
        let memory_mib = (heap_mib as f64 / MAX_HEAP_FRACTION) as u64;
        format!("Raise both, for example to `-Xmx{heap_mib}m` and `--mem={memory_mib}M`.")
    };
    Some(Fix { replaces_memory_advice: true, ..Fix::from_finding(finding).with_hint(hint) })
}
