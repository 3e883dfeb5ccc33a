//! Finds the stored events of one job, for `why`.

use super::events::TASK_RANGE;
use super::{Result, Store};
use crate::model::Event;
use std::ops::ControlFlow;

/// How many of the latest events a search without an id reads. It has no index.
const MAX_SCANNED_EVENTS: i64 = 200_000;

impl Store {
    /// Calls `visit` with the events of the job or array `parent_id`, latest first. `task` restricts them to one task.
    pub fn visit_job_events(
        &self,
        parent_id: &str,
        task: Option<u32>,
        visit: impl FnMut(Event) -> ControlFlow<()>,
    ) -> Result<()> {
        let task_condition =
            if task.is_some() { format!("array_task IN (?2, {TASK_RANGE})") } else { "?2 IS NULL".into() };
        let sql = format!(
            "SELECT dictionary, body FROM events WHERE seq IN (SELECT seq FROM events WHERE parent_id = ?1 AND {task_condition}) ORDER BY seq DESC"
        );
        self.visit_events(&sql, rusqlite::params![parent_id, task], visit)
    }

    /// Calls `visit` with the recent events of `user`'s jobs, latest first.
    pub fn visit_user_events(&self, user: &str, visit: impl FnMut(Event) -> ControlFlow<()>) -> Result<()> {
        let sql =
            "SELECT dictionary, body FROM events WHERE seq > (SELECT max(seq) FROM events) - ?2 AND parent_id <> ''
                   AND user = ?1 ORDER BY seq DESC";
        self.visit_events(sql, rusqlite::params![user, MAX_SCANNED_EVENTS], visit)
    }

    fn visit_events(
        &self,
        sql: &str,
        parameters: impl rusqlite::Params,
        mut visit: impl FnMut(Event) -> ControlFlow<()>,
    ) -> Result<()> {
        let mut query = self.db.prepare_cached(sql)?;
        let mut rows = query.query(parameters)?;
        while let Some(row) = rows.next()?
            && visit(self.decode_value(row, 1)?).is_continue()
        {}
        Ok(())
    }
}
