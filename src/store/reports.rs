//! Read-only queries for `status`, `history`, `digest` and incidents.

use super::events::{TASK_RANGE, from_columns};
use super::{MessageForm, MessageState, Result, Store, StoreWriter, get_optional_text, get_text};
use crate::model::{Event, RuleEvaluation, Text, Timestamp, indices};
use rusqlite::Row;
use serde::Serialize;

/// Unsent messages that share a destination and a state.
#[derive(Debug, Serialize)]
pub struct UnsentGroup {
    pub notifier: Text,
    /// The user whose file holds the notifier.
    pub defined_by: Option<Text>,
    pub target: Option<Text>,
    #[serde(skip)]
    pub state: MessageState,
    #[serde(skip)]
    pub is_digest: bool,
    pub messages: i64,
    pub oldest: Timestamp,
    pub due: Timestamp,
    pub error: Option<String>,
}

pub struct OpenDigest {
    pub seq: i64,
    pub notifier: Text,
    pub target: Text,
    pub due: Timestamp,
}

pub struct StoredEvent {
    pub event: Event,
    pub evaluations: Vec<RuleEvaluation>,
    pub deliveries: Vec<Delivery>,
}

pub struct Delivery {
    pub notifier: Text,
    pub target: Text,
    pub is_visible_to_owner: bool,
    pub form: MessageForm,
    pub state: MessageState,
    pub due: Timestamp,
    pub attempts: u32,
    pub error: Option<String>,
    pub finished: Option<Timestamp>,
}

pub struct HistoryFilter<'a> {
    /// The id of a job or of an entire array.
    pub parent_id: &'a str,
    pub task: Option<u32>,
    pub user: Option<&'a str>,
}

impl HistoryFilter<'_> {
    fn includes_task_of(&self, event: &Event) -> bool {
        let tasks = event.job.array_task_id.as_deref().unwrap_or_default();
        self.task.is_none_or(|task| indices::expand_indices(tasks).any(|index| index == task))
    }
}

/// A paused queue for which no incident has been stored yet.
pub struct PausedQueue {
    pub seq: i64,
    pub address: String,
    pub target: String,
    pub reason: String,
    pub paused_at: Timestamp,
    pub notifier: Text,
    /// The user whose file defines the notifier.
    pub defined_by: Option<Text>,
    /// The owner of the refused message, if they chose its destination.
    pub owner: Option<Text>,
    pub is_mail_fallback: bool,
}

/// State and error of `messages m` with `queues q`. A message in a paused queue is reported as failed.
const STATE: &str = "iif(m.state = 'queued' AND q.paused_at IS NOT NULL, 'failed', m.state)";
const ERROR: &str = "iif(m.state = 'queued' AND q.paused_at IS NOT NULL, q.pause_reason, m.error)";

impl Store {
    /// `owner` restricts the result to one user's messages.
    pub fn list_unsent_groups(&self, owner: Option<&str>) -> Result<Vec<UnsentGroup>> {
        let mut query = self.db.prepare_cached(&format!(
            "SELECT m.notifier, m.defined_by, nullif(d.target, ''), {STATE}, m.form = 'digest', count(*), min(m.created), min(m.due), max({ERROR})
             FROM messages m INDEXED BY messages_unsent JOIN destinations d ON d.seq = m.destination LEFT JOIN queues q ON q.seq = m.queue
             WHERE m.state <> 'sent' AND (?1 IS NULL OR m.owner = ?1) GROUP BY m.destination, 1, 2, 4, 5, iif(m.state = 'failed', m.error, '') ORDER BY 7"
        ))?;
        let rows = query.query_map([owner], |row| {
            Ok(UnsentGroup {
                notifier: get_text(row, 0)?,
                defined_by: get_optional_text(row, 1)?,
                target: get_optional_text(row, 2)?,
                state: row.get(3)?,
                is_digest: row.get(4)?,
                messages: row.get(5)?,
                oldest: row.get(6)?,
                due: row.get(7)?,
                error: row.get(8)?,
            })
        });
        rows?.collect()
    }

    pub fn list_open_digests(&self, owner: Option<&str>) -> Result<Vec<OpenDigest>> {
        let mut query = self.db.prepare(
            "SELECT m.seq, m.notifier, d.target, m.due FROM messages m JOIN destinations d ON d.seq = m.destination
             WHERE m.state <> 'sent' AND m.state = 'open' AND m.form = 'digest' AND (?1 IS NULL OR m.owner = ?1) ORDER BY m.due, m.seq",
        )?;
        let read_digest = |row: &Row| {
            Ok(OpenDigest {
                seq: row.get(0)?,
                notifier: get_text(row, 1)?,
                target: get_text(row, 2)?,
                due: row.get(3)?,
            })
        };
        query.query_map([owner], read_digest)?.collect()
    }

    /// Returns at most `max_count` events, oldest first.
    pub fn load_history(&self, filter: &HistoryFilter, max_count: usize) -> Result<Vec<StoredEvent>> {
        let mut deliveries = self.db.prepare_cached(&format!(
            "SELECT m.notifier, d.target, o.is_visible_to_owner, m.form, {STATE}, m.due, m.attempts, {ERROR}, coalesce(m.finished, q.paused_at)
             FROM outbox o JOIN messages m ON m.seq = o.message JOIN destinations d ON d.seq = o.destination
             LEFT JOIN queues q ON q.seq = m.queue WHERE o.event = ? ORDER BY m.seq"
        ))?;
        let task_condition =
            if filter.task.is_some() { format!("array_task IN (?2, {TASK_RANGE})") } else { "?2 IS NULL".into() };
        // The subquery reads only an index, so that no event body is sorted.
        let mut query = self.db.prepare_cached(&format!(
            "SELECT dictionary, body, evaluations, seq FROM events WHERE seq IN (SELECT seq FROM events WHERE parent_id = ?1 AND {task_condition})
             AND (?3 IS NULL OR user = ?3) ORDER BY seq"
        ))?;
        let mut rows = query.query(rusqlite::params![filter.parent_id, filter.task, filter.user])?;
        let mut history = Vec::new();
        while history.len() < max_count
            && let Some(row) = rows.next()?
        {
            let event = self.decode_value(row, 1)?;
            if !filter.includes_task_of(&event) {
                continue;
            }
            let deliveries = deliveries.query_map([row.get::<_, i64>(3)?], |row| {
                Ok(Delivery {
                    notifier: get_text(row, 0)?,
                    target: get_text(row, 1)?,
                    is_visible_to_owner: row.get(2)?,
                    form: row.get(3)?,
                    state: row.get(4)?,
                    due: row.get(5)?,
                    attempts: row.get(6)?,
                    error: row.get(7)?,
                    finished: row.get(8)?,
                })
            });
            history.push(StoredEvent {
                event,
                evaluations: from_columns(self.decode_value(row, 2)?),
                deliveries: deliveries?.collect::<Result<_>>()?,
            });
        }
        Ok(history)
    }

    pub fn list_unreported_pauses(&self) -> Result<Vec<PausedQueue>> {
        let mut query = self.db.prepare_cached(
            "SELECT q.seq, d.address, d.target, q.pause_reason, q.paused_at, m.notifier, m.defined_by, m.owner, m.is_mail_fallback
             FROM queues q JOIN destinations d ON d.seq = q.destination JOIN messages m ON m.seq = q.unreported_message
             WHERE q.unreported_message IS NOT NULL AND q.paused_at IS NOT NULL",
        )?;
        let rows = query.query_map([], |row| {
            Ok(PausedQueue {
                seq: row.get(0)?,
                address: row.get(1)?,
                target: row.get(2)?,
                reason: row.get(3)?,
                paused_at: row.get(4)?,
                notifier: get_text(row, 5)?,
                defined_by: get_optional_text(row, 6)?,
                owner: get_optional_text(row, 7)?,
                is_mail_fallback: row.get(8)?,
            })
        });
        rows?.collect()
    }
}

impl StoreWriter<'_> {
    pub fn mark_reported(&self, queue: &PausedQueue) -> Result<()> {
        self.db.execute("UPDATE queues SET unreported_message = NULL WHERE seq = ?", [queue.seq]).map(drop)
    }
}
