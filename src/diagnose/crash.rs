//! Adapts the diagnosis of a log to a job that is still running.

use super::{fixes, text};
use crate::model::{Diagnosis, Job, WarningKind};

/// Adds that the job has not exited, and how to cancel it, to the private and the public text.
pub fn add_crash_text(diagnosis: &mut Diagnosis, job: &Job) {
    let addition = text::describe_warning(WarningKind::Crash(diagnosis.cause), job);
    diagnosis.summary.append_sentence(&addition.summary);
    diagnosis.hint = format!("{} {}", addition.hint, diagnosis.hint);
    if let Some(public) = &mut diagnosis.public {
        public.summary.extend([" ", &addition.summary]);
        public.hint = format!("{} {}", addition.hint, public.hint);
    }
    diagnosis.commands.splice(..0, fixes::format_command(&["scancel", &job.get_label()]));
}
