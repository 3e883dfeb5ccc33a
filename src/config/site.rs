//! The public file in which a site declares its watcher.

use super::document::{ConfigError, parse_toml};
use super::{Config, OWNER, SourceSettings};
use crate::model::Text;
use serde::{Deserialize, Serialize};
use std::io::ErrorKind;
use std::path::PathBuf;

/// The settings that users' commands need from the site's configuration, which users cannot read.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields, default)]
pub struct Site {
    /// The user of the watcher process.
    pub user: Text,
    /// Only root can read users' files. `init` writes `false`, and root's watcher sets it when it starts.
    serves_subscriptions: Option<bool>,
    pub socket: Option<PathBuf>,
    /// As `subscriptions.path`.
    pub subscriptions: Option<String>,
    pub mail_spool: Option<PathBuf>,
    // The remaining keys let `subscribe` validate against the watcher's restrictions. An absent key restricts nothing.
    /// The notifiers that users may name.
    pub shared: Option<Vec<String>>,
    /// As `subscriptions.allow_hosts`.
    pub allow_hosts: Option<Vec<String>>,
    /// As `subscriptions.allow_actions`. It also binds users' own watchers.
    pub allow_actions: Option<bool>,
    /// `smtp.domain` and `smtp.allow_domains`, if the latter is set.
    pub allow_domains: Option<Vec<String>>,
}

impl Default for Site {
    fn default() -> Self {
        Self {
            user: "root".into(),
            serves_subscriptions: None,
            socket: None,
            subscriptions: None,
            mail_spool: None,
            shared: None,
            allow_hosts: None,
            allow_actions: None,
            allow_domains: None,
        }
    }
}

impl Site {
    pub fn get_path() -> PathBuf {
        std::env::var_os("JOBHERALD_SITE").map_or_else(|| "/etc/jobherald/site.toml".into(), PathBuf::from)
    }

    /// Returns the path of the site watcher's configuration.
    pub fn get_config_path() -> PathBuf {
        Self::get_path().with_file_name("config.toml")
    }

    pub fn load() -> Result<Option<Self>, ConfigError> {
        let path = Self::get_path();
        let origin = path.display().to_string();
        match std::fs::read(&path) {
            Ok(bytes) => parse_toml(&String::from_utf8_lossy(&bytes), &origin).map(Some),
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => Ok(None),
            Err(error) => Err(ConfigError::new(format!("cannot read {origin}: {error}"))),
        }
    }

    /// Returns the site file for a watcher that the caller runs with `config`.
    pub fn from_config(config: &Config, is_watcher_running: bool) -> Self {
        let settings = &config.settings;
        let declared = config.site.clone().unwrap_or_default();
        let shared = config.rule_set.notifiers.iter().filter(|(name, entry)| entry.shared && *name != OWNER);
        let get_spool = |source: &SourceSettings| match source {
            SourceSettings::Slurm(slurm) if slurm.slurm_conf.is_none() => slurm.mail_spool.clone(),
            _ => None,
        };
        let has_started = config.site.as_ref().is_some_and(Self::serves_subscriptions) || is_watcher_running;
        Self {
            user: config.user.clone(),
            serves_subscriptions: Some(crate::host::get_uid() == 0 && has_started),
            socket: Some(config.get_socket_path()),
            subscriptions: settings.subscriptions.path.clone().or(declared.subscriptions),
            mail_spool: config.sources.iter().find_map(get_spool).or(declared.mail_spool),
            shared: Some(shared.map(|(name, _)| name.to_string()).collect()),
            allow_hosts: Some(settings.subscriptions.allow_hosts.clone()),
            allow_actions: settings.subscriptions.allow_actions.or(declared.allow_actions),
            allow_domains: settings.smtp.get_allowed_domains(),
        }
    }

    pub fn serves_subscriptions(&self) -> bool {
        self.serves_subscriptions.unwrap_or(self.user == "root")
    }

    pub fn get_socket_path(site: Option<&Self>) -> PathBuf {
        site.and_then(|site| site.socket.clone()).unwrap_or_else(|| "/run/jobherald/control.sock".into())
    }

    pub fn get_subscription_pattern(site: Option<&Self>) -> &str {
        site.and_then(|site| site.subscriptions.as_deref()).unwrap_or("{home}/.config/jobherald/subscriptions.toml")
    }

    /// Returns the directory in which `jobherald-mail` spools MailProg invocations.
    pub fn get_mail_spool(site: Option<&Self>) -> PathBuf {
        site.and_then(|site| site.mail_spool.clone()).unwrap_or_else(|| "/var/spool/jobherald".into())
    }
}
