//! Chooses between the caller's store, the site's watcher and `sacct`.

use crate::context::AppContext;
use crate::service::{JobSelection, Principal, ServiceRequest, load_status};
use crate::store::{Lease, Store};
use crate::util::time::DAY;
use crate::util::values::PositiveDuration;
use anyhow::{Context, anyhow};
use serde::de::DeserializeOwned;
use std::io::ErrorKind;
use std::os::unix::net::UnixStream;

#[derive(clap::Args)]
pub struct SelectionArgs {
    /// Only this user's jobs
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Only this account's jobs
    #[arg(long, value_name = "NAME")]
    account: Option<String>,
    /// Include the jobs that ended within this time
    #[arg(long, value_name = "TIME", default_value = "7d")]
    since: PositiveDuration,
    /// Where to get the jobs [default: your own watcher's store, else the site's watcher, else sacct]
    #[arg(long, value_name = "SOURCE")]
    source: Option<SourceName>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum SourceName {
    Store,
    Site,
    Sacct,
}

impl SelectionArgs {
    pub fn to_selection(&self, context: &AppContext) -> JobSelection {
        let since = context.clock.now() - self.since.0;
        JobSelection { since, user: self.user.clone(), account: self.account.clone() }
    }
}

pub enum DataSource {
    Store(Box<Store>),
    Site,
    Sacct,
}

impl DataSource {
    pub fn select_source(args: &SelectionArgs, context: &AppContext) -> anyhow::Result<Self> {
        let config = &context.config;
        let directory = &config.state_dir;
        match args.source {
            Some(SourceName::Site) => return Ok(Self::Site),
            Some(SourceName::Sacct) => return Ok(Self::Sacct),
            Some(SourceName::Store) => {
                let store = Store::open(directory)?.map(|store| Self::Store(store.into()));
                return store.with_context(|| format!("no watcher has run with the state in {}", directory.display()));
            }
            None => {}
        }
        let is_unreadable =
            std::fs::read_dir(directory).is_err_and(|error| error.kind() == ErrorKind::PermissionDenied);
        let store = if is_unreadable { None } else { Store::open(directory)? };
        // A personal watcher does not have other users' jobs.
        let is_for_other_user = args.user.as_ref().is_some_and(|user| *user != config.user);
        let has_site = UnixStream::connect(config.get_socket_path()).is_ok();
        let is_configured = config.settings.state_dir.is_some();
        Ok(match store {
            Some(store) if is_configured => Self::Store(store.into()),
            _ if has_site && is_for_other_user => Self::Site,
            Some(store) if is_in_use(&store, context)? => Self::Store(store.into()),
            _ if has_site => Self::Site,
            _ => Self::Sacct,
        })
    }

    pub fn get_name(&self) -> &'static str {
        match self {
            Self::Store(_) => "the watcher's store",
            Self::Site => "the site's watcher",
            Self::Sacct => "sacct",
        }
    }

    /// `None` for `sacct`, which the caller queries itself.
    pub fn execute_query<T: DeserializeOwned>(
        &mut self,
        request: ServiceRequest,
        context: &AppContext,
    ) -> anyhow::Result<Option<T>> {
        let config = &context.config;
        let response = match self {
            Self::Store(store) => request.execute_request(store, context, &Principal::Operator)?,
            Self::Site => request
                .send_to_socket(config)
                .ok_or_else(|| anyhow!("no site's watcher responds at {}", config.get_socket_path().display()))??,
            Self::Sacct => return Ok(None),
        };
        serde_json::from_str(&response).context("cannot parse the response; the client and watcher versions may differ")
    }
}

/// Whether a watcher runs, or is run by cron. An abandoned store lacks the recent jobs.
fn is_in_use(store: &Store, context: &AppContext) -> anyhow::Result<bool> {
    let now = context.clock.now();
    let status = load_status(store, &Principal::Operator, now).map_err(|error| store.explain_error(error))?;
    let has_recent_poll = status.sources.iter().any(|source| source.last_round > Some(now - DAY));
    Ok(has_recent_poll || Lease::find_holder(&context.config.state_dir).is_some())
}
