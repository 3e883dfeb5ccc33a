//! A subscription file: one user's notifiers, rules and delivery preferences.

use super::document::{ConfigError, TomlDocument};
use super::limits::{MAX_PATTERNS, find_excess_pattern};
use super::rule_set::{RuleSet, SubscriptionLimits};
use super::{Config, OWNER, Site, Zone};
use crate::host;
use crate::model::{Job, QuietHours};
use crate::rule::{Mute, OwnerMail};
use jiff::tz::TimeZone;
use schemars::JsonSchema;
use serde::Deserialize;

/// The largest subscription file, in bytes.
pub const MAX_SUBSCRIPTION: usize = 256 << 10;
/// Limits the addresses in one file and the names in one rule, to prevent mass mailing and excessive load.
const MAX_DESTINATIONS: usize = 20;

#[derive(Clone)]
pub struct Subscription {
    pub rule_set: RuleSet,
    pub site_mail: OwnerMail,
    pub quiet_hours: Option<QuietHours>,
    pub zone: Option<TimeZone>,
    pub mutes: Vec<Mute>,
}

/// The keys that only a subscription file has.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct UserPreferences {
    /// The delivery of messages that the site's rules send to you: `"on"`, `"off"`, or a digest's schedule.
    site_mail: Option<OwnerMail>,
    /// Messages are delayed during these hours and sent as one summary afterwards.
    quiet_hours: Option<QuietHours>,
    /// For your digests and quiet hours. Default: the site's.
    timezone: Option<Zone>,
    mute: Vec<Mute>,
}

impl<'a> SubscriptionLimits<'a> {
    fn new(user: &'a str, config: &'a Config, site_watcher: Option<&'a Site>) -> Self {
        if let Some(site) = site_watcher {
            let shared = site.shared.as_ref().map(|names| names.iter().map(String::as_str).chain([OWNER]).collect());
            return Self { user, is_confined: true, shared, allow_hosts: site.allow_hosts.as_deref() };
        }
        let is_confined = user != config.user;
        let shared = config.rule_set.notifiers.iter().filter(|(_, entry)| entry.shared || !is_confined);
        Self {
            user,
            is_confined,
            shared: Some(shared.map(|(name, _)| name.as_str()).collect()),
            allow_hosts: is_confined.then_some(&config.settings.subscriptions.allow_hosts),
        }
    }
}

impl Subscription {
    /// Parses `user`'s file, whose path is `origin`, as the watcher that serves it would.
    pub fn parse(text: &str, origin: &str, user: &str, config: &Config) -> Result<Self, ConfigError> {
        let site_watcher = config.get_other_site_watcher();
        let limits = SubscriptionLimits::new(user, config, site_watcher.as_deref());
        let (document, mut table) = TomlDocument::parse(text, origin)?;
        if let Some(span) = find_excess_pattern(text) {
            return Err(
                document.create_error(span, &format!("a subscription may contain at most {MAX_PATTERNS} patterns"))
            );
        }
        if !limits.is_confined {
            let path = config.get_subscription_path(user, &host::get_home_directory());
            super::paths::resolve_files(table.get_mut(), path.parent().unwrap_or(&path));
        }
        let rule_set = RuleSet::take_from_table(&document, &mut table, Some(&limits))?;
        let preferences: UserPreferences = document.read_table(table, &["notifier", "rule"])?;
        if let Some(error) = rule_set.list_errors().first() {
            return Err(ConfigError::new(format!("{origin}: {error}")));
        }
        let job = Job { user: Some(user.into()), ..Job::default() };
        let addresses = rule_set
            .notifiers
            .values()
            .map(|entry| entry.notifier.resolve_recipients(&job, &config.addresses).len())
            .sum();
        let destination_count = rule_set.rules.iter().map(|rule| rule.notify.len()).fold(addresses, usize::max);
        if destination_count > MAX_DESTINATIONS && limits.is_confined {
            let limit =
                format!("it names {destination_count} destinations, and a subscription may have {MAX_DESTINATIONS}");
            return Err(ConfigError::new(format!("{origin}: {limit}")));
        }
        Ok(Self {
            rule_set,
            site_mail: preferences.site_mail.unwrap_or(OwnerMail::On),
            quiet_hours: preferences.quiet_hours,
            zone: preferences.timezone.map(|zone| zone.0),
            mutes: preferences.mute,
        })
    }
}
