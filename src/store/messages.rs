//! Rows of `messages`.

use super::queues::{STATE_COLUMNS, read_state};
use super::{MessageForm, MessageState, QueueState, Result, Store, StoreWriter, get_optional_text, get_text};
use crate::model::{Event, Text, Timestamp, Visibility};
use rusqlite::{OptionalExtension, Row, ToSql, params};

/// The routing result that is needed to resolve a message's notifier without the job.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StoredRoute {
    pub address: String,
    pub target: String,
    pub scope: String,
    pub notifier: Text,
    /// The user whose file defines the notifier.
    pub defined_by: Option<Text>,
    /// The user whose own address the destination is.
    pub recipient_user: Option<Text>,
    pub is_mail_fallback: bool,
}

const ROUTE_COLUMNS: &str =
    "d.address, d.target, q.scope, m.notifier, m.defined_by, m.recipient_user, m.is_mail_fallback";
const ROUTE_TABLES: &str =
    "messages m CROSS JOIN queues q ON q.seq = m.queue CROSS JOIN destinations d ON d.seq = q.destination";

fn read_route(row: &Row) -> Result<StoredRoute> {
    Ok(StoredRoute {
        address: row.get(0)?,
        target: row.get(1)?,
        scope: row.get(2)?,
        notifier: get_text(row, 3)?,
        defined_by: get_optional_text(row, 4)?,
        recipient_user: get_optional_text(row, 5)?,
        is_mail_fallback: row.get(6)?,
    })
}

#[derive(Clone, Debug)]
pub struct QueuedMessage {
    pub seq: i64,
    pub id: String,
    /// As of the transaction that wrote or read this message.
    pub queue: QueueState,
    pub route: StoredRoute,
    /// Identifies the job, if all its events are of one.
    pub thread: Option<Text>,
    pub is_machine_readable: bool,
    pub is_warning: bool,
    pub form: MessageForm,
    /// Set if all its events are this user's, and go to a destination of their choice.
    pub owner: Option<Text>,
    pub attempts: u32,
    pub failing_since: Option<Timestamp>,
    /// Its only event and its visibility, cached to avoid a read from the store.
    pub cached_event: Option<Box<(Event, Visibility)>>,
}

/// The first messages of a queue.
pub struct QueuePage {
    pub queue: QueueState,
    pub messages: Vec<QueuedMessage>,
    pub has_more: bool,
}

pub struct MessageHeader {
    pub id: String,
    pub form: MessageForm,
    pub created: Timestamp,
    pub due: Timestamp,
}

/// A message that events may still join.
pub struct OpenMessage {
    pub seq: i64,
    pub destination: i64,
    pub created: Timestamp,
    pub deadline: Timestamp,
}

/// Selects the open messages to close.
pub struct DueBounds {
    pub digests_due_by: Timestamp,
    pub summaries_due_by: Timestamp,
    /// Such summaries are closed regardless of their due time.
    pub summaries_created_after: Timestamp,
}

impl DueBounds {
    /// `state <> 'sent'` lets SQLite use the partial index `messages_unsent`.
    const CONDITION: &str =
        "state <> 'sent' AND state = 'open' AND (due <= ?1 OR form <> 'digest' AND (due <= ?2 OR created > ?3))";

    fn to_params(&self) -> [Timestamp; 3] {
        [self.digests_due_by, self.summaries_due_by, self.summaries_created_after]
    }
}

impl Store {
    pub fn load_page(&self, queue: i64, max_length: usize, now: Timestamp) -> Result<QueuePage> {
        let mut select_queue =
            self.db.prepare_cached(&format!("SELECT {STATE_COLUMNS} FROM queues q WHERE seq = ?2"))?;
        let state = select_queue.query_row(params![now, queue], read_state).optional()?;
        let state = state.unwrap_or(QueueState { seq: queue, ..QueueState::default() });
        let mut select_messages = self.db.prepare_cached(&format!(
            "SELECT {ROUTE_COLUMNS}, m.seq, m.id, m.thread, m.is_machine_readable, m.is_warning, m.form, m.owner, m.attempts, m.failing_since
             FROM {ROUTE_TABLES} WHERE m.state = 'queued' AND m.queue = ? ORDER BY m.last_event_seq, m.seq LIMIT ?"
        ))?;
        let rows = select_messages.query_map([queue, max_length as i64], |row| {
            Ok(QueuedMessage {
                queue: state,
                route: read_route(row)?,
                seq: row.get(7)?,
                id: row.get(8)?,
                thread: get_optional_text(row, 9)?,
                is_machine_readable: row.get(10)?,
                is_warning: row.get(11)?,
                form: row.get(12)?,
                owner: get_optional_text(row, 13)?,
                attempts: row.get(14)?,
                failing_since: row.get(15)?,
                cached_event: None,
            })
        })?;
        let messages: Vec<_> = rows.collect::<Result<_>>()?;
        Ok(QueuePage { queue: state, has_more: messages.len() == max_length, messages })
    }

    /// The distinct routes of queued messages, each with its queue.
    pub fn list_queued_routes(&self) -> Result<Vec<(i64, StoredRoute)>> {
        let sql = format!("SELECT DISTINCT {ROUTE_COLUMNS}, m.queue FROM {ROUTE_TABLES} WHERE m.state = 'queued'");
        self.db.prepare_cached(&sql)?.query_map([], |row| Ok((row.get(7)?, read_route(row)?)))?.collect()
    }

    pub fn get_message_header(&self, message: i64) -> Result<MessageHeader> {
        self.db
            .prepare_cached("SELECT id, form, created, due FROM messages WHERE seq = ?")?
            .query_row([message], |row| {
                Ok(MessageHeader { id: row.get(0)?, form: row.get(1)?, created: row.get(2)?, due: row.get(3)? })
            })
    }

    pub fn has_due_messages(&self, bounds: &DueBounds) -> Result<bool> {
        let sql = format!("SELECT 1 FROM messages WHERE {}", DueBounds::CONDITION);
        self.db.prepare_cached(&sql)?.exists(bounds.to_params())
    }
}

impl StoreWriter<'_> {
    /// With a `group_key` the message is open, and otherwise queued. Returns its `seq`; `message.seq` is ignored.
    pub fn insert_message(
        &self,
        message: &QueuedMessage,
        event: i64,
        group_key: Option<&str>,
        due: Timestamp,
        now: Timestamp,
    ) -> Result<i64> {
        let mut insert = self.db.prepare_cached(
            "INSERT INTO messages (id, destination, queue, notifier, defined_by, recipient_user, owner, is_machine_readable,
                                   is_warning, form, thread, group_key, state, last_event_seq, created, due, deadline)
             VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, iif(?12 IS NULL, 'queued', 'open'),
                     iif(?12 IS NULL, ?13, NULL), ?14, ?15, ?15)",
        )?;
        insert.insert(params![
            message.id,
            message.queue.destination,
            message.queue.seq,
            message.route.notifier.as_str(),
            message.route.defined_by.as_deref(),
            message.route.recipient_user.as_deref(),
            message.owner.as_deref(),
            message.is_machine_readable,
            message.is_warning,
            message.form,
            message.thread.as_deref(),
            group_key,
            event,
            now,
            due
        ])
    }

    /// Updates the open message of `group_key` to cover `message` too. Returns its `seq` and `due`, if there is one.
    pub fn join_open_message(
        &self,
        message: &QueuedMessage,
        group_key: &str,
        due: Timestamp,
    ) -> Result<Option<(i64, Timestamp)>> {
        let mut update = self.db.prepare_cached(
            "UPDATE messages SET due = min(due, ?1), deadline = min(deadline, ?1), owner = iif(owner = ?2, owner, NULL),
                    thread = iif(thread = ?3, thread, NULL), recipient_user = iif(recipient_user = ?4, recipient_user, NULL)
             WHERE group_key = ?5 AND destination = ?6 AND queue = ?7 AND defined_by IS ?8 RETURNING seq, due",
        )?;
        let values = params![
            due,
            message.owner.as_deref(),
            message.thread.as_deref(),
            message.route.recipient_user.as_deref(),
            group_key,
            message.queue.destination,
            message.queue.seq,
            message.route.defined_by.as_deref()
        ];
        update.query_row(values, |row| row.try_into()).optional()
    }

    pub fn list_open_messages(&self, group_key: &str) -> Result<Vec<OpenMessage>> {
        self.select_open_messages("group_key = ?", [group_key])
    }

    pub fn list_due_array_summaries(&self, bounds: &DueBounds) -> Result<Vec<OpenMessage>> {
        let condition = format!("{} AND form LIKE 'array%' AND group_key IS NOT NULL", DueBounds::CONDITION);
        self.select_open_messages(&condition, bounds.to_params())
    }

    fn select_open_messages(&self, condition: &str, values: impl rusqlite::Params) -> Result<Vec<OpenMessage>> {
        let sql = format!("SELECT seq, destination, created, deadline FROM messages WHERE {condition} ORDER BY +seq");
        let read_message = |row: &Row| {
            Ok(OpenMessage { seq: row.get(0)?, destination: row.get(1)?, created: row.get(2)?, deadline: row.get(3)? })
        };
        self.db.prepare_cached(&sql)?.query_map(values, read_message)?.collect()
    }

    pub fn reschedule_message(&self, message: i64, form: MessageForm, due: Timestamp) -> Result<()> {
        let mut update = self.db.prepare_cached("UPDATE messages SET form = ?, due = ? WHERE seq = ?")?;
        update.execute(params![form, due, message]).map(drop)
    }

    /// Merges an open message into its queue's summary with `group_key`, or turns it into that summary.
    pub fn regroup_message(&self, message: i64, group_key: &str, due: Timestamp) -> Result<()> {
        let mut update = self.db.prepare_cached(
            "UPDATE messages SET due = min(due, ?1) WHERE group_key = ?2 AND seq IN (
                 SELECT s.seq FROM messages m JOIN messages s ON s.group_key = ?2 AND s.destination = m.destination
                 WHERE m.seq = ?3 AND s.queue = m.queue AND s.defined_by IS m.defined_by) RETURNING seq",
        )?;
        match update.query_row(params![due, group_key, message], |row| row.get(0)).optional()? {
            Some(summary) => self.merge_messages(summary, &[message]),
            None => {
                let sql = "UPDATE messages SET form = 'summary', group_key = ?, due = ? WHERE seq = ?";
                self.db.execute(sql, params![group_key, due, message]).map(drop)
            }
        }
    }

    /// Queues the open messages within `bounds`, and returns the queue of each.
    pub fn close_due_messages(&self, bounds: &DueBounds) -> Result<Vec<i64>> {
        let mut update = self.db.prepare_cached(&format!(
            "UPDATE messages SET state = 'queued', group_key = NULL,
                    last_event_seq = coalesce(last_event_seq, (SELECT max(seq) FROM events)) WHERE {} RETURNING queue",
            DueBounds::CONDITION
        ))?;
        update.query_map(bounds.to_params(), |row| row.get(0))?.collect()
    }

    /// Turns `summary` into a summary that also has the events of `others`, and deletes those.
    pub fn merge_messages(&self, summary: i64, others: &[i64]) -> Result<()> {
        let mut move_events = self.db.prepare_cached("UPDATE outbox SET message = ? WHERE message = ?")?;
        let mut update = self.db.prepare_cached(
            "UPDATE messages SET form = 'summary', thread = NULL, owner = iif(messages.owner = o.owner, o.owner, NULL),
                    recipient_user = iif(messages.recipient_user = o.recipient_user, o.recipient_user, NULL)
             FROM messages o WHERE messages.seq = ?1 AND o.seq = ?2",
        )?;
        let mut delete = self.db.prepare_cached("DELETE FROM messages WHERE seq = ?")?;
        for &other in others {
            move_events.execute([summary, other])?;
            update.execute([summary, other])?;
            delete.execute([other])?;
        }
        Ok(())
    }

    pub fn list_queued_messages(&self, queue: i64, route: &StoredRoute) -> Result<Vec<i64>> {
        let mut query = self.db.prepare_cached(
            "SELECT seq FROM messages WHERE state = 'queued' AND queue = ? AND notifier = ? AND defined_by IS ?
             AND recipient_user IS ? AND is_mail_fallback = ?",
        )?;
        let StoredRoute { notifier, defined_by, recipient_user, is_mail_fallback, .. } = route;
        let values =
            params![queue, notifier.as_str(), defined_by.as_deref(), recipient_user.as_deref(), is_mail_fallback];
        query.query_map(values, |row| row.get(0))?.collect()
    }

    /// Returns `false`, and changes nothing, if the destination of `queue` has all its events in other messages.
    pub fn move_message(&self, message: i64, queue: &QueueState, max_visibility: Visibility) -> Result<bool> {
        let mut move_events =
            self.db.prepare_cached("UPDATE OR IGNORE outbox SET destination = ? WHERE message = ?")?;
        if move_events.execute([queue.destination, message])? == 0 {
            return Ok(false);
        }
        if max_visibility == Visibility::Public {
            self.db.prepare_cached("UPDATE outbox SET is_private = 0 WHERE message = ?")?.execute([message])?;
        }
        self.db
            .prepare_cached(
                "UPDATE messages SET destination = ?, queue = ?, attempts = 0, failing_since = NULL, error = NULL WHERE seq = ?",
            )?
            .execute([queue.destination, queue.seq, message])?;
        Ok(true)
    }

    pub fn mark_mail_fallback(&self, message: i64) -> Result<()> {
        let sql = "UPDATE messages SET is_mail_fallback = 1, is_machine_readable = 0 WHERE seq = ?";
        self.db.execute(sql, [message]).map(drop)
    }

    /// For a sent message, `note` describes what was done instead of sending it; for any other it is the error.
    pub fn record_attempt(&self, message: i64, state: MessageState, note: Option<&str>, now: Timestamp) -> Result<()> {
        let mut update = self.db.prepare_cached(
            "UPDATE messages SET state = ?1, error = ?2, attempts = attempts + 1, finished = iif(?1 = 'queued', NULL, ?3),
                    failing_since = iif(?1 = 'queued', coalesce(failing_since, ?3), NULL) WHERE seq = ?4",
        )?;
        update.execute(params![state, note, now, message]).map(drop)
    }

    /// Reopens the messages that failed or are in a paused queue, resumes their queues, and returns their count.
    /// `owner` restricts this to one user's messages.
    pub fn retry_messages(&self, owner: Option<&str>, now: Timestamp) -> Result<usize> {
        const CONDITION: &str = "(?1 IS NULL OR owner = ?1) AND (state = 'failed'
            OR state = 'queued' AND queue IN (SELECT seq FROM queues WHERE paused_at IS NOT NULL))";
        let select_queues = format!("SELECT DISTINCT queue FROM messages WHERE state <> 'sent' AND {CONDITION}");
        let queues: Vec<i64> =
            self.db.prepare(&select_queues)?.query_map([owner], |row| row.get(0))?.collect::<Result<_>>()?;
        let message_count = self.reopen_messages(CONDITION, &owner, now)?;
        for queue in queues {
            self.db.execute("UPDATE queues SET paused_at = NULL, not_before = NULL WHERE seq = ?", [queue])?;
        }
        Ok(message_count)
    }

    /// The dispatcher, which may be in another process, finds them when it next closes due messages.
    pub(super) fn reopen_messages(&self, condition: &str, value: &dyn ToSql, now: Timestamp) -> Result<usize> {
        let sql = format!(
            "UPDATE messages SET state = 'open', due = min(due, ?2), attempts = 0, failing_since = NULL, finished = NULL
             WHERE state <> 'sent' AND {condition}"
        );
        self.db.execute(&sql, params![value, now])
    }

    /// Makes the open digests due, and returns their count.
    pub fn release_digests(&self, owner: Option<&str>, now: Timestamp) -> Result<usize> {
        self.db.execute(
            "UPDATE messages SET due = ?2
             WHERE state <> 'sent' AND state = 'open' AND form = 'digest' AND (?1 IS NULL OR owner = ?1)",
            params![owner, now],
        )
    }
}
