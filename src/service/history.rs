//! One job's events, with the result of each rule and message.

use super::Principal;
use crate::model::{Event, Visibility, get_parent_id};
use crate::store::{HistoryFilter, Store, StoredEvent};
use crate::util::text::sanitize_text;

/// Limits the history of an entire array.
const MAX_EVENTS: usize = 500;

pub struct JobHistory {
    pub parent_id: String,
    /// Oldest first, with only the evaluations and deliveries that the principal may see.
    pub events: Vec<StoredEvent>,
    pub is_truncated: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum HistoryError {
    #[error(
        "no events are stored for job {}{}. It was in no source, predates the watcher's first poll, or is older than `keep`. Specify an array task as ARRAY_INDEX, such as 203_3",
        sanitize_text(.job),
        .user.as_ref().map_or_else(String::new, |user| format!(" of {user}"))
    )]
    NotFound { job: String, user: Option<String> },
    #[error(transparent)]
    Store(#[from] rusqlite::Error),
}

pub fn load_history(store: &Store, principal: &Principal, job: &str) -> Result<JobHistory, HistoryError> {
    let user = principal.get_sole_job_owner();
    let parent_id = get_parent_id(job);
    let task = job.split_once('_').and_then(|(_, task)| task.parse().ok());
    let stored = store.load_history(&HistoryFilter { parent_id, task, user }, MAX_EVENTS + 1)?;
    let is_truncated = stored.len() > MAX_EVENTS;
    let events: Vec<_> =
        stored.into_iter().take(MAX_EVENTS).filter_map(|stored| restrict_event(stored, principal)).collect();
    // Incidents have an empty `parent_id`.
    if events.is_empty() || parent_id.is_empty() {
        return Err(HistoryError::NotFound { job: job.into(), user: user.map(Into::into) });
    }
    Ok(JobHistory { parent_id: parent_id.into(), events, is_truncated })
}

/// Removes what `principal` may not see. The help desk is shown the rules and deliveries that the owner is shown.
fn restrict_event(mut stored: StoredEvent, principal: &Principal) -> Option<StoredEvent> {
    let visibility = principal.get_visibility(&stored.event.job)?;
    let Some(user) = principal.get_user() else { return Some(stored) };
    let is_helpdesk = matches!(principal, Principal::Privileged(_, roles) if roles.helpdesk.is_some());
    let shows_routing = is_helpdesk || stored.event.job.user.as_deref() == Some(user);
    stored.evaluations.retain(|evaluation| shows_routing && evaluation.is_visible_to_owner);
    stored.deliveries.retain(|delivery| shows_routing && delivery.is_visible_to_owner);
    if visibility == Visibility::Public {
        // A service's error response may repeat the message that it rejected.
        for error in stored.deliveries.iter_mut().filter_map(|delivery| delivery.error.as_mut()) {
            *error = "its details are shown to the owner only".into();
        }
    }
    stored.event = Event::clone(&stored.event.with_visibility(visibility));
    Some(stored)
}
