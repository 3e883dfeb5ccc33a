//! Text that combines a job's record with its log.

use super::create_text;
use crate::diagnose::log::{LoopProgress, ProgressUnit};
use crate::model::{Diagnosis, DiagnosisText, Evidence, Finding, FindingKind, Seconds, State};
use crate::util::text::{format_duration, quote_code};

pub fn describe_earlier_error(error: &Evidence) -> Finding {
    let text = format!("It continued after this earlier error: {}.", quote_code(&error.text));
    Finding { kind: FindingKind::EarlierError, text }
}

pub fn describe_progress(progress: &LoopProgress) -> Finding {
    let LoopProgress { done, total, .. } = progress;
    let position = match progress.unit {
        ProgressUnit::Epoch => format!("epoch {done} of {total}"),
        ProgressUnit::Step => format!("step {done} of {total}"),
        ProgressUnit::Percent => format!("{done}%"),
    };
    Finding { kind: FindingKind::Progress, text: format!("The last progress in its log is {position}.") }
}

/// `idle_time` comes from the log, so it is `None` for the public text.
pub fn describe_stall(idle_time: Option<Seconds>) -> DiagnosisText {
    let explanation = idle_time
        .map_or_else(String::new, |time| format!(" Its log shows no progress for about {}.", format_duration(time)));
    create_text(
        format!("It probably hung, and reached its time limit.{explanation}"),
        "More time is unlikely to help. Find out what it was waiting for after its last output: another rank, a lock, \
         the network or typed input. If its output is only buffered, switch that off (`python -u`, `stdbuf -oL`).",
    )
}

/// For a job that logged an error and then ran until Slurm stopped it, as `from_record` describes.
pub fn describe_stop_after_error(state: &State, from_record: &Diagnosis) -> String {
    match state {
        State::Cancelled => "The job did not exit after that error, and was cancelled.".into(),
        _ => format!("The job did not exit after that error. {}.", from_record.summary.headline()),
    }
}
