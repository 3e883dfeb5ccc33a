//! Rows of the `chat_*` tables.

use super::{Result, Store, StoreWriter, from_json, get_text, to_json};
use crate::model::{Text, Timestamp};
use rusqlite::{OptionalExtension, Row, params};
use serde::{Serialize, de::DeserializeOwned};

/// A person at a chat service.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ChatAccount {
    /// `Bot::get_server_key`.
    pub server: String,
    pub id: String,
    /// The Slack workspace, if the payload names one.
    pub team: Option<String>,
}

/// A user of the cluster. The uid distinguishes a later user with the same name.
#[derive(Clone, Debug, PartialEq)]
pub struct LinkedUser {
    pub name: Text,
    pub uid: Option<u32>,
}

/// An empty `job` or `job_name` matches every job.
#[derive(Clone, Debug, PartialEq)]
pub struct StoredMute {
    pub user: Text,
    pub job: String,
    pub job_name: String,
    pub until: Option<Timestamp>,
}

/// The kinds of rows in `chat_records`, which expire.
#[derive(Clone, Copy, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum RecordKind {
    Request,
    UsedButton,
    Post,
    LinkFailures,
}

fn read_user(row: &Row) -> Result<LinkedUser> {
    Ok(LinkedUser { name: get_text(row, 0)?, uid: row.get(1)? })
}

impl Store {
    /// An unknown team matches any.
    pub fn find_linked_user(&self, account: &ChatAccount) -> Result<Option<LinkedUser>> {
        self.db
            .prepare_cached(
                "SELECT user, uid FROM chat_links WHERE server = ? AND account = ? AND coalesce(team = ?, 1)",
            )?
            .query_row(params![account.server, account.id, account.team], read_user)
            .optional()
    }

    /// Returns the account's id, and the uid that `user` had when they linked it.
    pub fn find_linked_account(&self, server: &str, user: &str) -> Result<Option<(String, Option<u32>)>> {
        let mut query = self.db.prepare_cached("SELECT account, uid FROM chat_links WHERE user = ? AND server = ?")?;
        query.query_row([user, server], |row| row.try_into()).optional()
    }

    pub fn list_chat_mutes(&self) -> Result<Vec<StoredMute>> {
        let read_mute = |row: &Row| {
            Ok(StoredMute { user: get_text(row, 0)?, job: row.get(1)?, job_name: row.get(2)?, until: row.get(3)? })
        };
        self.db.prepare_cached("SELECT user, job, job_name, until FROM chat_mutes")?.query_map([], read_mute)?.collect()
    }

    pub fn list_chat_connections<T: DeserializeOwned>(&self) -> Result<Vec<T>> {
        let mut query = self.db.prepare_cached("SELECT value FROM chat_connections ORDER BY name")?;
        query.query_map([], |row| from_json(row, 0))?.collect()
    }

    pub fn find_chat_record<T: DeserializeOwned>(
        &self,
        kind: RecordKind,
        key: &str,
        now: Timestamp,
    ) -> Result<Option<T>> {
        self.db
            .prepare_cached("SELECT value FROM chat_records WHERE kind = ? AND key = ? AND expires_at > ?")?
            .query_row(params![<&str>::from(kind), key, now], |row| from_json(row, 0))
            .optional()
    }
}

impl StoreWriter<'_> {
    /// Replaces the user's earlier code.
    pub fn save_link_code(&self, user: &LinkedUser, hash: &str, expires_at: Timestamp) -> Result<()> {
        let row = params![user.name.as_str(), user.uid, hash, expires_at];
        self.db.execute("REPLACE INTO chat_link_codes VALUES (?, ?, ?, ?)", row).map(drop)
    }

    /// Deletes the code, and returns its user unless it has expired.
    pub fn take_link_code(&self, hash: &str, now: Timestamp) -> Result<Option<LinkedUser>> {
        self.db.execute("DELETE FROM chat_link_codes WHERE expires_at <= ?", [now])?;
        self.db
            .query_row("DELETE FROM chat_link_codes WHERE hash = ? RETURNING user, uid", [hash], read_user)
            .optional()
    }

    /// Replaces both the account's and the user's link at this server.
    pub fn save_link(&self, account: &ChatAccount, user: &LinkedUser) -> Result<()> {
        let row = params![account.server, account.id, account.team, user.name.as_str(), user.uid];
        self.db.execute("REPLACE INTO chat_links VALUES (?, ?, ?, ?, ?)", row).map(drop)
    }

    /// With `None`, at every server. It also deletes the user's code, and returns the number of links.
    pub fn delete_links(&self, user: &str, server: Option<&str>) -> Result<usize> {
        self.db.execute("DELETE FROM chat_link_codes WHERE user = ?", [user])?;
        self.db.execute("DELETE FROM chat_links WHERE user = ? AND server = coalesce(?, server)", params![user, server])
    }

    pub fn save_chat_mute(&self, mute: &StoredMute) -> Result<()> {
        let row = params![mute.user.as_str(), mute.job, mute.job_name, mute.until];
        self.db.execute("REPLACE INTO chat_mutes VALUES (?, ?, ?, ?)", row).map(drop)
    }

    /// Empty selectors delete all of the user's mutes. Returns the number deleted.
    pub fn delete_chat_mutes(&self, user: &str, job: &str, job_name: &str) -> Result<usize> {
        let sql = "DELETE FROM chat_mutes WHERE user = ?1 AND (?2 || ?3 = '' OR (job = ?2 AND job_name = ?3))";
        self.db.execute(sql, [user, job, job_name])
    }

    /// Deletes the expired mutes, and all but `max_count` of `user`'s mutes of job ids, oldest first.
    pub fn prune_chat_mutes(&self, user: &str, max_count: usize, now: Timestamp) -> Result<()> {
        self.db.execute("DELETE FROM chat_mutes WHERE until <= ?", [now])?;
        let sql = "DELETE FROM chat_mutes WHERE rowid IN (
                       SELECT rowid FROM chat_mutes WHERE user = ? AND job <> '' ORDER BY rowid DESC LIMIT -1 OFFSET ?)";
        self.db.execute(sql, params![user, max_count as i64]).map(drop)
    }

    pub fn replace_chat_connections<'a, T: Serialize + 'a>(
        &self,
        connections: impl IntoIterator<Item = (&'a str, &'a T)>,
    ) -> Result<()> {
        self.db.execute("DELETE FROM chat_connections", [])?;
        for (name, connection) in connections {
            self.db.execute("INSERT INTO chat_connections VALUES (?, ?)", [name, &to_json(connection)?])?;
        }
        Ok(())
    }

    /// It also deletes the records that have expired by `now`.
    pub fn save_chat_record(
        &self,
        kind: RecordKind,
        key: &str,
        value: &impl Serialize,
        expires_at: Timestamp,
        now: Timestamp,
    ) -> Result<()> {
        self.db.prepare_cached("DELETE FROM chat_records WHERE expires_at <= ?")?.execute([now])?;
        let mut replace = self.db.prepare_cached("REPLACE INTO chat_records VALUES (?, ?, ?, ?)")?;
        replace.execute(params![<&str>::from(kind), key, expires_at, to_json(value)?]).map(drop)
    }
}
