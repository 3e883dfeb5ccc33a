//! Holds a failure whose log this watcher may not read until the site's watcher has given its diagnosis.

use crate::inspect::LogResult;
use crate::model::{Event, EventKind, Job, LogStatus, State};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};

/// The channels to a task that answers every request once. Both carry the id of the pending event.
pub struct SiteDiagnoses {
    requests: UnboundedSender<(u64, Job)>,
    responses: UnboundedReceiver<(u64, LogResult)>,
    pending_count: usize,
}

impl SiteDiagnoses {
    pub fn new(requests: UnboundedSender<(u64, Job)>, responses: UnboundedReceiver<(u64, LogResult)>) -> Self {
        Self { requests, responses, pending_count: 0 }
    }

    /// Slurm's record explains the other failed states.
    pub(super) fn is_needed(event: &Event, result: &LogResult) -> bool {
        event.kind == EventKind::Failed
            && event.job.state == State::Failed
            && result.status == Some(LogStatus::OtherUser)
    }

    /// Returns whether a response will follow.
    pub(super) fn submit_request(&mut self, id: u64, job: Job) -> bool {
        let is_submitted = self.requests.send((id, job)).is_ok();
        self.pending_count += usize::from(is_submitted);
        is_submitted
    }

    pub(super) fn is_idle(&self) -> bool {
        self.pending_count == 0
    }

    /// `None` at once if no request is pending. It is cancel safe.
    pub(super) async fn wait_for_responses(&mut self) -> Option<Vec<(u64, LogResult)>> {
        let mut responses = Vec::new();
        if self.is_idle() {
            return None;
        }
        self.pending_count -= self.responses.recv_many(&mut responses, self.pending_count).await;
        Some(responses)
    }
}
