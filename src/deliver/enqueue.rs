//! Applies the grouping policy to the store: turns routed events into messages, and closes those that are due.

use crate::group::{self, GroupKind, GroupingDecision, GroupingTime, RateCounter, RateCounters};
use crate::model::{Audience, GroupingPolicy, Route, Seconds, Timestamp};
use crate::pipeline::RoutedEvent;
use crate::store::{
    DueBounds, Durability, MessageForm, OutboxEntry, QueueState, QueuedMessage, Result, Store, StoreWriter, StoredRoute,
};
use crate::track::ArrayProgress;
use crate::util::text;
use crate::util::time::MINUTE;

impl StoreWriter<'_> {
    /// Stores an event, and returns whether it is new. Messages that are due at once are appended to `queued`.
    pub fn enqueue_event(
        &self,
        routed: &RoutedEvent,
        clock: GroupingTime,
        queued: &mut Vec<QueuedMessage>,
    ) -> Result<bool> {
        let transition = &routed.transition;
        let (event, is_new) =
            self.upsert_event(&transition.event, &transition.thread, &routed.routing.evaluations, clock.now)?;
        self.save_job_record(&transition.event, &transition.thread, clock.now)?;
        if !is_new {
            // The new body may come from a less trusted source, so only its own routes grant visibility.
            self.clear_visibility(event)?;
        }
        let mut owner_summaries = Vec::new();
        let mut others_due = Timestamp::MAX;
        for (index, route) in routed.routing.routes.iter().enumerate() {
            let queue = self.get_or_create_queue(&route.recipient, &route.queue_scope, clock.now)?;
            let entry = OutboxEntry {
                event,
                destination: queue.destination,
                is_digest: matches!(route.grouping, GroupingPolicy::Digest(..)),
                visibility: route.visibility,
                is_visible_to_owner: route.is_visible_to_owner,
            };
            let may_exist = !is_new || index > 0;
            if may_exist && self.update_visibility(&entry)? {
                continue;
            }
            let (mut message, due) = add_to_message(self, routed, route, queue, &entry, clock)?;
            if matches!(route.grouping, GroupingPolicy::AsNeeded | GroupingPolicy::EachTask) {
                let may_be_shared = route.recipient.audience == Audience::Others;
                if may_be_shared {
                    others_due = others_due.min(due);
                }
                if (!may_be_shared || route.defined_by.is_some()) && message.form == MessageForm::Summary {
                    owner_summaries.push((message.seq, due));
                }
            }
            if message.form == MessageForm::Single {
                message.cached_event = Some(Box::new((transition.event.clone(), route.visibility)));
                queued.push(message);
            }
        }
        // The owner is never notified of a failure or warning later than a shared channel.
        if transition.event.diagnosis.is_some() {
            for (summary, _) in owner_summaries.into_iter().filter(|&(_, due)| due > others_due) {
                self.reschedule_message(summary, MessageForm::Summary, others_due)?;
            }
        }
        Ok(is_new)
    }

    /// Updates the open summaries of an array that has a new event.
    pub fn reschedule_array(&self, array: &str, progress: ArrayProgress, now: Timestamp) -> Result<()> {
        let form = if progress == ArrayProgress::Unfinished { MessageForm::Array } else { MessageForm::ArrayEnd };
        for summary in self.list_open_messages(&group::get_array_key(array))? {
            let get_due = |end: &mut _| group::get_array_due(progress, end, summary.created, summary.deadline, now);
            let counters = StoredCounters { writer: self, destination: summary.destination };
            self.reschedule_message(summary.seq, form, counters.update_counter(&format!("end of {array}"), get_due)?)?;
        }
        Ok(())
    }
}

/// Returns the message that the event joined or opened, and its due time.
fn add_to_message(
    writer: &StoreWriter,
    routed: &RoutedEvent,
    route: &Route,
    queue: QueueState,
    entry: &OutboxEntry,
    clock: GroupingTime,
) -> Result<(QueuedMessage, Timestamp)> {
    let event = &routed.transition.event;
    let counters = StoredCounters { writer, destination: queue.destination };
    let (form, group_key, due) = match group::decide_grouping(event, route.grouping, &counters, clock)? {
        GroupingDecision::Immediate => (MessageForm::Single, None, clock.now),
        GroupingDecision::Grouped { kind, key, due } => (get_form(kind), Some(key), due),
    };
    let get_user_if = |condition: bool| if condition { event.job.user.clone() } else { None };
    let mut message = QueuedMessage {
        seq: 0,
        // An event is in one message per destination, so the first event identifies the message.
        id: text::compute_fingerprint(&[
            event.id.as_bytes(),
            route.recipient.address.as_bytes(),
            &[entry.is_digest.into()],
        ]),
        queue,
        route: StoredRoute {
            address: route.recipient.address.clone(),
            target: route.recipient.target.clone(),
            scope: route.queue_scope.clone(),
            notifier: route.notifier.clone(),
            defined_by: route.defined_by.clone(),
            recipient_user: get_user_if(route.recipient.audience == Audience::Owner),
            is_mail_fallback: false,
        },
        thread: Some(routed.transition.thread.clone()),
        is_machine_readable: route.is_machine_readable,
        is_warning: group::is_warning(event),
        form,
        owner: get_user_if(route.is_visible_to_owner),
        attempts: 0,
        failing_since: None,
        cached_event: None,
    };
    let joined = match &group_key {
        Some(key) => writer.join_open_message(&message, key, due)?,
        None => None,
    };
    let (seq, due) = match joined {
        Some(joined) => joined,
        None => (writer.insert_message(&message, entry.event, group_key.as_deref(), due, clock.now)?, due),
    };
    writer.insert_outbox_entry(entry, seq)?;
    message.seq = seq;
    Ok((message, due))
}

fn get_form(kind: GroupKind) -> MessageForm {
    match kind {
        GroupKind::Summary => MessageForm::Summary,
        GroupKind::Array => MessageForm::Array,
        GroupKind::Digest => MessageForm::Digest,
    }
}

/// Queues the open messages that are due, and summaries that will be within `lookahead`. Returns their queues.
pub(super) fn close_due_messages(store: &mut Store, now: Timestamp, lookahead: Seconds) -> Result<Vec<i64>> {
    // A summary created in the future means that the clock was set back.
    let bounds =
        DueBounds { digests_due_by: now, summaries_due_by: now + lookahead, summaries_created_after: now + MINUTE };
    if !store.has_due_messages(&bounds)? {
        return Ok(Vec::new());
    }
    store.write_transaction(Durability::Full, |writer| {
        for summary in writer.list_due_array_summaries(&bounds)? {
            let counters = StoredCounters { writer, destination: summary.destination };
            if let Some(due) = group::count_array_summary(&counters, GroupingTime::new(now, None))? {
                writer.regroup_message(summary.seq, group::BURST_KEY, due)?;
            }
        }
        writer.close_due_messages(&bounds)
    })
}

struct StoredCounters<'a> {
    writer: &'a StoreWriter<'a>,
    destination: i64,
}

impl RateCounters for StoredCounters<'_> {
    type Error = rusqlite::Error;

    fn update_counter<T>(&self, name: &str, change: impl FnOnce(&mut RateCounter) -> T) -> Result<T> {
        let (first, last, count, due) = self.writer.get_rate_counter(self.destination, name)?.unwrap_or_default();
        let mut counter = RateCounter { first, last, count, due };
        let result = change(&mut counter);
        self.writer.save_rate_counter(
            self.destination,
            name,
            (counter.first, counter.last, counter.count, counter.due),
        )?;
        Ok(result)
    }
}
