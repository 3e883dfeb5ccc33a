//! Cached lookups of the users whose files this process can read.

use super::BlockingCalls;
use crate::host::{self, Account};
use crate::model::Text;
use foldhash::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// A user as whom a file may be opened.
#[derive(Debug)]
pub struct Identity {
    pub account: Account,
    pub groups: Vec<u32>,
}

impl Identity {
    /// The caller's own home follows `HOME`, as in their commands.
    pub fn get_home(&self) -> PathBuf {
        if self.account.name == host::get_user_name() { host::get_home_directory() } else { self.account.home.clone() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum AccountError {
    #[error("only root can read another user's files")]
    OtherUser,
    #[error("the user does not exist on this machine")]
    NotFound,
    #[error("the directory service failed or timed out")]
    Unavailable,
}

type Lookup = Result<Arc<Identity>, AccountError>;

#[derive(Default)]
pub struct Accounts {
    /// Each lookup with its expiry.
    cache: Mutex<HashMap<Text, (Instant, Lookup)>>,
    lookups: BlockingCalls,
}

impl Accounts {
    fn lock_cache(&self) -> MutexGuard<'_, HashMap<Text, (Instant, Lookup)>> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The result of [`Self::resolve_identity`], if it is known without I/O.
    pub fn get_cached(&self, user: &str) -> Option<Lookup> {
        if host::get_uid() != 0 && host::get_user_name() != user {
            return Some(Err(AccountError::OtherUser));
        }
        let cache = self.lock_cache();
        let (expires_at, lookup) = cache.get(user)?;
        (Instant::now() < *expires_at).then(|| lookup.clone())
    }

    /// Looks `user` up by name, since a record's uid is not trusted.
    pub async fn resolve_identity(&self, user: &Text) -> Lookup {
        if let Some(lookup) = self.get_cached(user) {
            return lookup;
        }
        let name = user.clone();
        let lookup = self.lookups.run_blocking(user, move || look_up_identity(&name)).await;
        let lookup = lookup.unwrap_or(Err(AccountError::Unavailable));
        let ttl = Duration::from_secs(match lookup {
            Ok(_) => 600,
            Err(AccountError::Unavailable) => 5,
            Err(_) => 60,
        });
        let now = Instant::now();
        let mut cache = self.lock_cache();
        if cache.len() == cache.capacity() {
            cache.retain(|_, (expires_at, _)| now < *expires_at);
        }
        cache.insert(user.clone(), (now + ttl, lookup.clone()));
        lookup
    }
}

fn look_up_identity(name: &str) -> Lookup {
    let account = Account::find_by_name(name).map_err(|_| AccountError::Unavailable)?.ok_or(AccountError::NotFound)?;
    Ok(Arc::new(Identity { groups: account.query_group_ids(), account }))
}
