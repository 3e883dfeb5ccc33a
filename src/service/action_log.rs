//! The record of the reruns and cancellations that users requested, for `history`.

use super::history::JobHistory;
use crate::model::{Text, Timestamp, get_parent_id};
use crate::store::{Durability, Result, Store};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum ActionKind {
    Rerun,
    Cancel,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ActionRecord {
    pub kind: ActionKind,
    pub at: Timestamp,
    /// A job, an array or a task.
    pub job: String,
    pub user: Text,
    /// Where the request came from, such as `Slack`.
    pub origin: String,
    /// Public. `None` while the action runs, or if the watcher was killed meanwhile.
    pub result: Option<String>,
}

impl ActionRecord {
    /// Returns the row's `seq`.
    pub(super) fn insert_record(&self, store: &mut Store) -> Result<i64> {
        store.write_transaction(Durability::Full, |writer| {
            writer.insert_action(get_parent_id(&self.job), &self.user, self, self.at)
        })
    }
}

/// Returns the actions on `job` by the owners of the events in `history`, so that they are as visible as those.
pub(super) fn list_actions(store: &Store, job: &str, history: &JobHistory) -> Result<Vec<ActionRecord>> {
    let mut actions: Vec<ActionRecord> = store.list_actions(&history.parent_id)?;
    actions.retain(|action| {
        (job == action.job || job == history.parent_id || action.job == history.parent_id)
            && history.events.iter().any(|stored| stored.event.job.user.as_ref() == Some(&action.user))
    });
    Ok(actions)
}
