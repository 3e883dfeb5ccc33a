//! Looks up whether a user belongs to the help desk, and which Slurm accounts they coordinate.

use super::principal::{HelpdeskRole, Principal, Roles, SlurmAccount};
use crate::config::{Config, SourceSettings};
use crate::host::{self, Account};
use crate::model::Text;
use crate::slurm::Commands;
use foldhash::HashMap;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

/// Limits the requests to slurmdbd to one per user in this time. A change of coordinators takes as long to apply.
const COORDINATOR_CACHE_TTL: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct RoleResolver {
    coordinated_accounts: Mutex<HashMap<Text, (Instant, Vec<SlurmAccount>)>>,
}

impl RoleResolver {
    /// A lookup that fails grants no role.
    pub async fn resolve_principal(&self, account: Account, config: &Config) -> Principal {
        let name = account.name.clone();
        let roles = match find_helpdesk_role(account, config).await {
            Some(role) => Roles { helpdesk: Some(role), ..Roles::default() },
            None if config.settings.helpdesk.coordinators => {
                Roles { coordinated_accounts: self.load_coordinated_accounts(&name, config).await, ..Roles::default() }
            }
            None => Roles::default(),
        };
        Principal::from_roles(name, roles)
    }

    async fn load_coordinated_accounts(&self, user: &Text, config: &Config) -> Vec<SlurmAccount> {
        let lock_cache = || self.coordinated_accounts.lock().unwrap_or_else(PoisonError::into_inner);
        lock_cache().retain(|_, (loaded_at, _)| loaded_at.elapsed() < COORDINATOR_CACHE_TTL);
        if let Some((_, accounts)) = lock_cache().get(user) {
            return accounts.clone();
        }
        let accounts = query_coordinated_accounts(user, config).await;
        lock_cache().insert(user.clone(), (Instant::now(), accounts.clone()));
        accounts
    }
}

async fn find_helpdesk_role(account: Account, config: &Config) -> Option<HelpdeskRole> {
    let settings = &config.settings.helpdesk;
    if settings.groups.is_empty() {
        return None;
    }
    let groups = settings.groups.clone();
    let check_membership = move || {
        let group_ids = account.query_group_ids();
        groups.iter().filter_map(|name| host::find_group_id(name)).any(|gid| group_ids.contains(&gid))
    };
    let is_member = tokio::task::spawn_blocking(check_membership).await.ok()?;
    is_member.then_some(HelpdeskRole { quotes_logs: settings.quote_logs })
}

async fn query_coordinated_accounts(user: &str, config: &Config) -> Vec<SlurmAccount> {
    let mut accounts = Vec::new();
    for source in config.list_effective_sources() {
        let SourceSettings::Slurm(settings) = source else { continue };
        let cluster = settings.cluster.clone();
        match Commands::new(settings, config.zone.clone()).list_coordinated_accounts(user).await {
            Ok(names) => accounts.extend(names.into_iter().map(|name| SlurmAccount { cluster: cluster.clone(), name })),
            Err(error) => tracing::debug!("cannot list the accounts that {user} coordinates: {error}"),
        }
    }
    accounts
}
