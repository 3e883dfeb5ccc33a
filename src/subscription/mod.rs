//! Users' subscription files: read with their owners' rights when they have jobs, and again only after a change.

mod load;
mod stored_mutes;

use crate::config::{Config, Mute, Subscription};
use crate::host::Clock;
use crate::model::{Text, Timestamp};
use crate::user_process::{ACCESS_TIMEOUT, AccountError, Accounts, BlockingCalls};
use crate::util::time::DAY;
use foldhash::{HashMap, HashSet};
use load::LoadResult;
use serde::{Deserialize, Serialize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;
use tokio::sync::Semaphore;

const MAX_CHILD_PROCESSES: usize = 32;

/// What is stored of a user's file, so that a restart changes nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StoredSubscription {
    /// The last valid version.
    pub text: Option<String>,
    /// The error in the current version. Its owner has been notified.
    pub error: Option<String>,
    /// Changes whenever the file does.
    stamp: Option<String>,
    directory_inode: Option<u64>,
    /// When the file was last found, to within a day.
    seen_at: Timestamp,
}

/// An invalid file whose owner is to be notified.
pub struct SubscriptionError {
    pub user: Text,
    pub error: String,
    pub has_fallback: bool,
}

#[derive(Default)]
struct CacheEntry {
    stored: StoredSubscription,
    /// `stored.text`, once it has been parsed under the current configuration.
    parsed: Option<Option<Arc<Subscription>>>,
    read_at: Option<Instant>,
    /// Whether the last attempt showed the file or its absence. `None` before the first.
    is_available: Option<bool>,
    exists_since: Option<jiff::Timestamp>,
}

#[derive(Default)]
struct CacheState {
    users: HashMap<Text, CacheEntry>,
    changed_users: HashSet<Text>,
    recovered_users: HashSet<Text>,
    errors: Vec<SubscriptionError>,
    stored_mutes: HashMap<Text, Vec<Mute>>,
}

pub struct Subscriptions {
    accounts: Arc<Accounts>,
    clock: Clock,
    stat_calls: BlockingCalls,
    child_permits: Semaphore,
    state: Mutex<CacheState>,
}

impl Subscriptions {
    pub fn new(
        accounts: Arc<Accounts>,
        clock: Clock,
        stored: impl IntoIterator<Item = (Text, StoredSubscription)>,
    ) -> Self {
        let users = stored.into_iter().map(|(user, stored)| (user, CacheEntry { stored, ..CacheEntry::default() }));
        Self {
            accounts,
            clock,
            stat_calls: BlockingCalls::default(),
            child_permits: Semaphore::new(MAX_CHILD_PROCESSES),
            state: Mutex::new(CacheState { users: users.collect(), ..CacheState::default() }),
        }
    }

    fn lock_state(&self) -> MutexGuard<'_, CacheState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The version in force, as of the last [`Self::refresh_users`].
    pub fn get(&self, user: &str, config: &Config) -> Option<Arc<Subscription>> {
        let mut state = self.lock_state();
        let entry = state.users.get_mut(user)?;
        let parse = || Subscription::parse(entry.stored.text.as_ref()?, "subscription", user, config).ok();
        entry.parsed.get_or_insert_with(|| parse().map(Arc::new)).clone()
    }

    /// Whether `user`'s file could not be read and no earlier version is stored.
    pub fn is_unknown(&self, user: &str) -> bool {
        let state = self.lock_state();
        state.users.get(user).is_some_and(|entry| entry.is_available == Some(false) && entry.stored.text.is_none())
    }

    /// Since when `user`'s file has existed, if it has been read.
    pub fn get_creation_time(&self, user: &str) -> Option<jiff::Timestamp> {
        self.lock_state().users.get(user)?.exists_since
    }

    /// Lists the stored subscriptions that may have a rule on a sampled resource.
    pub fn list_with_sample_rules(&self, config: &Config) -> Vec<Arc<Subscription>> {
        // The text search saves parsing every stored file.
        let has_key = |text: &str| text.contains("memory_used") || text.contains("gpu_idle_for");
        let may_use = |entry: &CacheEntry| entry.stored.text.as_deref().is_some_and(has_key);
        let users: Vec<_> =
            self.lock_state().users.iter().filter(|(_, entry)| may_use(entry)).map(|(user, _)| user.clone()).collect();
        users.iter().filter_map(|user| self.get(user, config)).collect()
    }

    /// What a file may hold depends on the configuration, so a new one invalidates every parsed file.
    pub fn invalidate_cache(&self) {
        for entry in self.lock_state().users.values_mut() {
            entry.parsed = None;
            entry.read_at = None;
        }
    }

    /// The rows to store, or with `None` to delete, and the errors to report.
    pub fn take_changes(&self) -> (Vec<(Text, Option<StoredSubscription>)>, Vec<SubscriptionError>) {
        let CacheState { users, changed_users, errors, .. } = &mut *self.lock_state();
        let rows = changed_users.drain().map(|user| {
            let stored = users.get(&user).map(|entry| entry.stored.clone());
            (user, stored.filter(|stored| stored.text.is_some() || stored.error.is_some()))
        });
        (rows.collect(), std::mem::take(errors))
    }

    /// The users whose file has become available since the last call.
    pub fn take_recovered_users(&self) -> HashSet<Text> {
        std::mem::take(&mut self.lock_state().recovered_users)
    }

    /// Removes the stored files, tokens included, of users who no longer exist and had no job since `before`.
    pub async fn prune_departed_users(&self, before: Timestamp) {
        let is_inactive = |entry: &CacheEntry| entry.stored.seen_at < before && entry.stored != Default::default();
        let inactive_users: Vec<_> = (self.lock_state().users.iter())
            .filter(|(_, entry)| is_inactive(entry))
            .map(|(user, _)| user.clone())
            .collect();
        for user in inactive_users {
            if matches!(self.accounts.resolve_identity(&user).await, Err(AccountError::NotFound)) {
                let mut state = self.lock_state();
                state.users.remove(&user);
                state.changed_users.insert(user);
            }
        }
    }

    pub async fn refresh_users(&self, users: impl IntoIterator<Item = Text>, config: &Config) {
        for user in users {
            let result = match self.accounts.resolve_identity(&user).await {
                Ok(identity) => self.load_file(&identity, &user, config).await,
                Err(AccountError::Unavailable) => LoadResult::TimedOut,
                Err(AccountError::NotFound | AccountError::OtherUser) => continue,
            };
            self.apply_result(user, result, config);
        }
    }

    fn apply_result(&self, user: Text, result: LoadResult, config: &Config) {
        let has_fallback = matches!(result, LoadResult::Invalid { .. }) && self.get(&user, config).is_some();
        let CacheState { users, changed_users, recovered_users, errors, .. } = &mut *self.lock_state();
        let entry = users.entry(user.clone()).or_default();
        let previous = entry.stored.clone();
        let is_available = match result {
            LoadResult::TimedOut | LoadResult::Unavailable => false,
            LoadResult::Unchanged => entry.is_available == Some(true),
            _ => true,
        };
        let was_available = entry.is_available.replace(is_available);
        if is_available && was_available != Some(true) {
            recovered_users.insert(user.clone());
        }
        match result {
            LoadResult::TimedOut if was_available != Some(false) => tracing::warn!(
                "access to the subscription file of {} timed out after {} s",
                crate::util::text::quote_code(&user),
                ACCESS_TIMEOUT.as_secs()
            ),
            LoadResult::TimedOut | LoadResult::Unavailable | LoadResult::Unchanged => {}
            LoadResult::Absent => {
                entry.stored = StoredSubscription::default();
                entry.parsed = Some(None);
            }
            LoadResult::Valid { text, subscription, exists_since, version } => {
                entry.stored.text = Some(text);
                entry.stored.error = None;
                entry.stored.stamp = version.stamp;
                entry.stored.directory_inode = version.directory_inode;
                entry.parsed = Some(Some(subscription));
                entry.exists_since = Some(exists_since);
            }
            LoadResult::Invalid { error, version } => {
                entry.stored.stamp = version.stamp;
                entry.stored.directory_inode = version.directory_inode;
                if entry.stored.error.replace(error.clone()).as_ref() != Some(&error)
                    && config.get_other_site_watcher().is_none()
                {
                    errors.push(SubscriptionError { user: user.clone(), error, has_fallback });
                }
            }
        }
        let now = self.clock.now();
        if is_available && entry.stored != Default::default() && (now - entry.stored.seen_at).abs() > DAY {
            entry.stored.seen_at = now;
        }
        if entry.stored != previous {
            changed_users.insert(user);
        }
    }
}
