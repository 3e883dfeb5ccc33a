//! One attempt to read a user's subscription file.

use super::Subscriptions;
use crate::config::{Config, Subscription};
use crate::model::Text;
use crate::user_process::{ACCESS_TIMEOUT, AbsenceQuery, Identity, ReadError, ReadKind, ReadRequest, UserProcess};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How often a file is read that is invalid, or that the watcher cannot stat, as under root squash.
const REREAD_INTERVAL: Duration = Duration::from_secs(20);

pub enum LoadResult {
    Unchanged,
    Valid {
        text: String,
        subscription: Arc<Subscription>,
        exists_since: jiff::Timestamp,
        version: FileVersion,
    },
    Invalid {
        error: String,
        version: FileVersion,
    },
    Absent,
    /// Nothing is known of the file, so the last valid version stays in force.
    Unavailable,
    TimedOut,
}

/// Empty where the watcher cannot stat the file.
#[derive(Default)]
pub struct FileVersion {
    pub stamp: Option<String>,
    pub directory_inode: Option<u64>,
    owner_uid: Option<u32>,
}

impl Subscriptions {
    pub(super) async fn load_file(&self, identity: &Identity, user: &Text, config: &Config) -> LoadResult {
        let home = identity.get_home();
        let path = config.get_subscription_path(user, &home);
        let directory_inode = self.lock_state().users.get(user).and_then(|entry| entry.stored.directory_inode);
        let query = AbsenceQuery { root: find_root(&path, &home, config), path, directory_inode };
        let stat_query = query.clone();
        let version = match self.stat_calls.run_blocking(user, move || stat_file(&stat_query)).await {
            Some(Ok(version)) => version,
            Some(Err(result)) => {
                self.lock_state().users.entry(user.clone()).or_default().read_at = None;
                return result;
            }
            None => return LoadResult::TimedOut,
        };
        if self.is_current(user, &version) {
            return LoadResult::Unchanged;
        }
        let _permit = self.child_permits.acquire().await;
        let read = read_file(identity, user, query, version, config);
        let result = tokio::time::timeout(ACCESS_TIMEOUT, read).await.unwrap_or(LoadResult::TimedOut);
        self.lock_state().users.entry(user.clone()).or_default().read_at = Some(Instant::now());
        result
    }

    fn is_current(&self, user: &str, version: &FileVersion) -> bool {
        self.lock_state().users.get(user).is_some_and(|entry| {
            let is_recent = entry.read_at.is_some_and(|read_at| read_at.elapsed() < REREAD_INTERVAL);
            let is_valid = entry.read_at.is_some() && entry.is_available == Some(true) && entry.stored.error.is_none();
            match &version.stamp {
                Some(_) => version.stamp == entry.stored.stamp && (is_valid || is_recent),
                None => is_recent,
            }
        })
    }
}

/// The home directory, or else the part of `path` that all users' paths share.
fn find_root(path: &Path, home: &Path, config: &Config) -> PathBuf {
    if path.starts_with(home) && !config.get_subscription_path("", Path::new("")).starts_with(home) {
        return home.into();
    }
    let other_path = config.get_subscription_path("\0", Path::new("\0"));
    path.ancestors().skip(1).find(|ancestor| other_path.starts_with(ancestor)).unwrap_or(path).into()
}

/// Runs with the watcher's rights, so that a user with no file costs no child process.
fn stat_file(query: &AbsenceQuery) -> Result<FileVersion, LoadResult> {
    match query.path.metadata() {
        Ok(file) => Ok(FileVersion {
            stamp: Some(format!("{} {} {}.{}", file.ino(), file.len(), file.ctime(), file.ctime_nsec())),
            directory_inode: query.path.parent().and_then(|directory| Some(directory.metadata().ok()?.ino())),
            owner_uid: Some(file.uid()),
        }),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Err(if query.is_absent() { LoadResult::Absent } else { LoadResult::Unavailable })
        }
        Err(_) => Ok(FileVersion::default()),
    }
}

async fn read_file(
    identity: &Identity,
    user: &str,
    query: AbsenceQuery,
    version: FileVersion,
    config: &Config,
) -> LoadResult {
    let Some(mut reader) = UserProcess::start(identity).await else { return LoadResult::Unavailable };
    let origin = query.path.display().to_string();
    let error = match reader
        .read_file(ReadRequest { path: origin.clone(), kind: ReadKind::Subscription, after: None })
        .await
    {
        Ok(file) => match Subscription::parse(&file.text, &origin, user, config) {
            Ok(subscription) => {
                let subscription = Arc::new(subscription);
                return LoadResult::Valid { text: file.text, subscription, exists_since: file.exists_since, version };
            }
            Err(error) => error.summary,
        },
        Err(ReadError::NotFound) if reader.is_absent(query).await => return LoadResult::Absent,
        Err(error @ ReadError::Invalid(_)) => format!("{origin}: {error}"),
        // Only for the user's own file: a link must not reveal what a closed directory holds.
        Err(error @ ReadError::Io(_)) if version.owner_uid == Some(identity.account.uid) => {
            format!("{origin}: {error}")
        }
        Err(_) => return LoadResult::Unavailable,
    };
    LoadResult::Invalid { error, version }
}
