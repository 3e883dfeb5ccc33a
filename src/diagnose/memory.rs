//! Refines the diagnosis of a failed allocation with the size that its log shows.

use super::advice::Recommendation;
use super::log::LogReport;
use super::text;
use crate::model::{AdviceKind, Cause, DiagnosisText, Event};
use crate::util::text::compile_regex;
use regex::Regex;
use std::sync::LazyLock;

/// Few nodes have more, so a larger allocation comes from a wrong size or an unsuitable algorithm.
const MAX_PLAUSIBLE_BYTES: u64 = 2 << 40;

static ALLOCATION_SIZE: LazyLock<Regex> = LazyLock::new(|| {
    compile_regex(r"(?i)alloca\w+ (?:of |(?:vector|memory block) of size )?([\d.]+) ?(?:([MGTPE])i?b|bytes)\b")
});

pub fn apply_log_report(event: &mut Event, report: &LogReport, recommendations: &mut Vec<Recommendation>) {
    let Some(diagnosis) = event.diagnosis.as_mut().filter(|diagnosis| diagnosis.cause == Cause::OutOfMemory) else {
        return;
    };
    let Some(requested) = report.subject.as_ref().and_then(|subject| parse_allocation_size(&subject.message)) else {
        return;
    };
    // The usual advice, to double the limit, covers a smaller allocation.
    let Some(limit) = event.job.get_memory_per_node().filter(|&limit| requested > limit) else { return };
    recommendations.retain(|item| item.to_kind() != AdviceKind::Memory);
    let hint = if requested > MAX_PLAUSIBLE_BYTES {
        text::write_implausible_allocation_hint(requested)
    } else {
        let suggested = limit + requested + requested / 10;
        diagnosis.estimated_memory = Some(suggested);
        recommendations.push(Recommendation::EstimatedMemory { requested, suggested });
        text::write_memory_hint(suggested)
    };
    let generic_hint = std::mem::replace(&mut diagnosis.hint, hint);
    diagnosis.public.get_or_insert(DiagnosisText { summary: diagnosis.summary.as_str().into(), hint: generic_hint });
}

fn parse_allocation_size(message: &str) -> Option<u64> {
    let captures = ALLOCATION_SIZE.captures(message)?;
    let power = captures.get(2).map_or(Some(0), |unit| "BKMGTPE".find(&unit.as_str().to_uppercase()))?;
    Some((captures[1].parse::<f64>().ok()? * 1024_f64.powi(power as i32)) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::diagnose::log::{Catalog, LogExcerpt};
    use crate::diagnose::{diagnose_event, suggest_resources};
    use crate::model::{EventKind, Job, State, Timestamp};

    #[test]
    fn suggested_memory_covers_the_failed_allocation() {
        let catalog = Catalog::with_site_files(&[]).unwrap();
        for (text, expected_gib, expected_hint) in [
            ("MemoryError: Unable to allocate 74.5 GiB for an array", Some(84), "`--mem=84G`"),
            ("Error: cannot allocate vector of size 12.4 Gb", Some(16), "`--mem=16G`"),
            ("memory allocation of 10737418240 bytes failed", Some(13), "`--mem=13G`"),
            ("MemoryError: Unable to allocate 800 MiB for an array", Some(4), "Ask for more"),
            ("MemoryError: Unable to allocate 5.89 TiB for an array", None, "More `--mem` is unlikely to help"),
        ] {
            let mut job = Job { state: State::Failed, ..Job::default() };
            job.allocation.memory = Some(2 << 30);
            job.allocation.node_count = Some(1);
            let report = catalog.analyze_logs(&job, &[LogExcerpt { path: "log".into(), text: text.into() }]);
            let mut event = Event::new(EventKind::Failed, Timestamp::from_unix(0), job);
            diagnose_event(&mut event, report, None);
            assert_eq!(suggest_resources(&event).memory.map(|bytes| bytes >> 30), expected_gib, "{text}");
            assert!(event.diagnosis.unwrap().hint.contains(expected_hint), "{text}");
        }
    }
}
