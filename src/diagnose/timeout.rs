//! Refines the diagnosis of a timeout with the progress and the idle time that its log shows.

use super::advice::Recommendation;
use super::log::{LogReport, LoopProgress};
use super::termination::{MIN_IDLE_TIME, detect_hang};
use super::text;
use crate::model::{AdviceKind, Cause, Event, Job, Seconds, State};

/// The factor by which the suggested limit exceeds the estimated run time.
const SAFETY_FACTOR: f64 = 1.15;
/// A longer estimate comes from a nominal total, such as that of a loop with early stopping.
const MAX_ESTIMATE: Seconds = Seconds::days(365);

pub fn apply_log_report(event: &mut Event, report: &LogReport, recommendations: &mut Vec<Recommendation>) {
    let job = &event.job;
    let Some(diagnosis) = &mut event.diagnosis else { return };
    if job.state != State::Timeout || diagnosis.cause != Cause::TimeLimit {
        return;
    }
    let run_time = job.times.run_time.or(job.times.time_limit);
    let progress = report.progress.as_ref();
    diagnosis.findings.extend(progress.map(text::describe_progress));
    // Something other than the job's own limit ended it, or the record already shows a hang.
    if detect_hang(job).is_some() || !has_used_time_limit(job) {
        return;
    }
    let stall_time = progress.and_then(|progress| measure_stall(progress, run_time?));
    if let Some(idle_time) = report.idle_time.or(stall_time) {
        let private = text::describe_stall(Some(idle_time));
        diagnosis.summary = private.summary.into();
        diagnosis.hint = private.hint;
        diagnosis.public = Some(text::describe_stall(None));
        recommendations.retain(|item| item.to_kind() != AdviceKind::Time);
    } else if let Some(estimate) = progress.and_then(|progress| estimate_time_limit(progress, run_time)) {
        if let Recommendation::EstimatedTime { suggested, .. } = estimate {
            diagnosis.estimated_time_limit = Some(suggested);
            diagnosis.hint = text::write_time_limit_hint(suggested);
        }
        recommendations.retain(|item| item.to_kind() != AdviceKind::Time);
        recommendations.push(estimate);
    }
}

fn has_used_time_limit(job: &Job) -> bool {
    job.get_reason_code() != Some("InactiveLimit") && job.get_time_fraction().is_none_or(|fraction| fraction >= 0.9)
}

/// Returns the run time that a progress bar does not account for, if the bar should have finished long before the limit.
fn measure_stall(progress: &LoopProgress, run_time: Seconds) -> Option<Seconds> {
    let elapsed = progress.elapsed_time?;
    let is_stalled = progress.is_only_loop && elapsed + progress.remaining_time? < run_time / 2;
    (is_stalled && run_time - elapsed >= MIN_IDLE_TIME).then_some(run_time - elapsed)
}

fn estimate_time_limit(progress: &LoopProgress, run_time: Option<Seconds>) -> Option<Recommendation> {
    let remaining_ratio = (progress.total - progress.done) as f64 / (progress.done - progress.start) as f64;
    let Some(run_time) = run_time.max(progress.elapsed_time) else {
        return Some(Recommendation::TimeFactor((1.0 + remaining_ratio) * SAFETY_FACTOR));
    };
    let remaining = progress.remaining_time.map_or(run_time.as_f64() * remaining_ratio, Seconds::as_f64);
    let needed = run_time.as_f64() + remaining;
    if needed > MAX_ESTIMATE.as_f64() {
        return None;
    }
    Some(Recommendation::EstimatedTime {
        needed: Seconds(needed as i64),
        suggested: Seconds((needed * SAFETY_FACTOR) as i64),
    })
}
