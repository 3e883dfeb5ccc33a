//! Executes the dispatcher's requests to the store.

use super::Sender;
use super::enqueue::close_due_messages;
use super::state::{AttemptOutcome, DeliveryResult, SyncRequest, SyncResult};
use crate::model::Timestamp;
use crate::store::{Durability, MessageState, Result, Store, StoreWriter};

const PAGE_LENGTH: usize = 1024;

/// After an error, `request` is safe to repeat.
pub(super) fn execute_request(
    store: &mut Store,
    sender: &Sender,
    request: &mut SyncRequest,
    now: Timestamp,
) -> Result<SyncResult> {
    let mut result = SyncResult::default();
    if !request.outcomes.is_empty() {
        store.write_transaction(Durability::Lazy, |writer| {
            request.outcomes.iter().try_for_each(|outcome| record_outcome(writer, outcome, now))
        })?;
        for outcome in &mut request.outcomes {
            outcome.result = None;
        }
    }
    if let Some(lookahead) = request.close_lookahead {
        match close_due_messages(store, now, lookahead) {
            Ok(queues) => request.queues_to_load.extend(queues),
            // The next poll repeats it, and queued messages need not wait for that.
            Err(error) => tracing::warn!("{}; retrying", store.explain_error(error)),
        }
    }
    if let Some(in_flight) = &request.redirect_except {
        // A redirect that fails partway may have changed any queue.
        let loads_all_queues = std::mem::replace(&mut request.loads_all_queues, true);
        let redirected = sender.redirect_messages(store, in_flight, now)?;
        request.loads_all_queues = loads_all_queues;
        request.queues_to_load.extend(redirected.changed_queues);
        result.failed_count = redirected.failed_count;
    }
    if request.loads_all_queues {
        request.queues_to_load.extend(store.count_queued_messages()?.into_iter().map(|(queue, _)| queue));
    }
    for &queue in &request.queues_to_load {
        result.pages.push(store.load_page(queue, PAGE_LENGTH, now)?);
    }
    result.recorded = std::mem::take(&mut request.outcomes);
    Ok(result)
}

fn record_outcome(writer: &StoreWriter, outcome: &AttemptOutcome, now: Timestamp) -> Result<()> {
    let (state, note) = match &outcome.result {
        None => return Ok(()),
        Some(DeliveryResult::Sent(receipt)) => (MessageState::Sent, receipt.note),
        Some(DeliveryResult::Retry(reason)) => (MessageState::Queued, Some(reason.as_str())),
        Some(DeliveryResult::Failed(reason)) => (MessageState::Failed, Some(reason.as_str())),
    };
    writer.record_attempt(outcome.message, state, note, now)?;
    if let Some(DeliveryResult::Sent(receipt)) = &outcome.result
        && let (Some(root), Some(thread)) = (&receipt.thread_root, &outcome.thread)
    {
        writer.save_thread_root(outcome.queue.destination, thread, root, now)?;
    }
    match &outcome.queue_change {
        Some(change) => writer.update_queue(outcome.queue.seq, change, outcome.message, now),
        None => Ok(()),
    }
}
