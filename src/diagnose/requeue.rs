//! Classifies why a job was requeued.

use crate::model::{Cause, Exit, Job, State};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequeueReason {
    Preempted,
    NodeFailure,
    /// A failed scrontab run, or an exit code that is listed in `RequeueExit`.
    Exited(Exit),
}

impl RequeueReason {
    pub fn to_cause(self) -> Cause {
        match self {
            Self::Preempted => Cause::Preempted,
            Self::NodeFailure => Cause::NodeFailure,
            Self::Exited(_) => Cause::Unknown,
        }
    }
}

/// Returns `None` if the record shows no reason other than a user's request.
pub fn classify_requeue(job: &Job) -> Option<RequeueReason> {
    match job.outcome.requeued_as.as_ref()? {
        State::Preempted => Some(RequeueReason::Preempted),
        State::NodeFail => Some(RequeueReason::NodeFailure),
        State::Requeued => job.outcome.exit.filter(|exit| exit.code != 0).map(RequeueReason::Exited),
        _ => None,
    }
}
