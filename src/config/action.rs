//! The keys of a rule that define its action.

use super::document::{ConfigError, Table, TomlDocument};
use super::{Config, Site};
use crate::host;
use crate::rule::{ActionKind, RerunPolicy};
use crate::util::sbatch::MemorySize;
use crate::util::values::PositiveDuration;

const MAX_RERUNS: usize = 10;

/// Removes `action` and its bounds from a rule's `table`.
pub fn take_rerun_policy(
    document: &TomlDocument,
    table: &mut Table,
    is_subscription: bool,
) -> Result<Option<RerunPolicy>, ConfigError> {
    let action = document.take_optional::<ActionKind>(table, "action")?;
    let max_reruns = document.take_optional::<usize>(table, "max_reruns")?;
    let max_memory = document.take_optional::<MemorySize>(table, "max_memory")?;
    let max_time = document.take_optional::<PositiveDuration>(table, "max_time")?;
    let Some(action) = action else {
        let bound =
            max_reruns.map(|key| key.span()).or(max_memory.map(|key| key.span())).or(max_time.map(|key| key.span()));
        return bound.map_or(Ok(None), |span| Err(document.create_error(span, "this key needs action = \"rerun\"")));
    };
    if !is_subscription && is_site_user()? {
        let message = "`action` belongs in a user's own subscription or configuration, not in the site's";
        return Err(document.create_error(action.span(), message));
    }
    if let Some(count) = max_reruns.as_ref().filter(|count| !(1..=MAX_RERUNS).contains(count.get_ref())) {
        return Err(document.create_error(count.span(), &format!("`max_reruns` must be between 1 and {MAX_RERUNS}")));
    }
    Ok(Some(RerunPolicy {
        max_reruns: max_reruns.map_or(RerunPolicy::DEFAULT_MAX_RERUNS, |count| count.into_inner()),
        max_memory: max_memory.map(|size| size.into_inner().0),
        max_time: max_time.map(|time| time.into_inner().0),
    }))
}

fn is_site_user() -> Result<bool, ConfigError> {
    Ok(host::get_uid() == 0 || Site::load()?.is_some_and(|site| site.user == host::get_user_name()))
}

impl Config {
    /// Either this configuration or the site's file can forbid actions.
    pub fn allows_actions(&self) -> bool {
        let other_site = self.site.as_ref().filter(|site| site.user != self.user);
        self.settings.subscriptions.allow_actions != Some(false)
            && other_site.and_then(|site| site.allow_actions) != Some(false)
    }
}
