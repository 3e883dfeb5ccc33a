//! The top-level keys of the configuration.

use super::paths::resolve_path;
use crate::model::Text;
use crate::notify::SmtpSettings;
use crate::util::values::{PositiveDuration, impl_serde_from_str};
use jiff::tz::TimeZone;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use url::Url;

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Settings {
    /// The cluster name in messages. A source may set its own.
    #[schemars(with = "Option<String>")]
    pub cluster: Option<Text>,
    /// The directory of the database with the outbox and job states.
    pub state_dir: Option<PathBuf>,
    /// The time zone for schedules, and for times that Slurm prints without an offset.
    pub timezone: Option<Zone>,
    /// The retention period for jobs and sent messages. Default: 14 days.
    pub keep: Option<PositiveDuration>,
    /// The socket on which the site's watcher serves users' queries.
    pub socket: Option<PathBuf>,
    /// A directory of templates that replace the built-in ones.
    pub templates: Option<PathBuf>,
    /// A directory of additions to the catalog of causes.
    pub causes: Option<PathBuf>,
    /// Directories of modulefiles, or Lmod spider cache files, that are searched in addition to `MODULEPATH`.
    pub module_paths: Vec<PathBuf>,
    /// The site's page for a job, with `{id}`, `{user}` and `{cluster}` in it.
    #[serde(deserialize_with = "deserialize_web_url")]
    pub job_url: Option<String>,
    /// A last line for every message, such as where to get help.
    pub footer: Option<String>,
    /// The proxy for all HTTP requests. Default: `HTTPS_PROXY`, `HTTP_PROXY` or `ALL_PROXY`.
    #[schemars(with = "Option<String>")]
    pub proxy: Option<Url>,
    /// Certificates to trust in addition to the system's.
    pub ca_file: Option<PathBuf>,
    pub smtp: SmtpSettings,
    pub subscriptions: SubscriptionSettings,
    pub logs: LogSettings,
    pub helpdesk: HelpdeskSettings,
    pub metrics: Option<MetricsSettings>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct SubscriptionSettings {
    /// Each user's file, with `{home}` or `{user}` in it.
    pub path: Option<String>,
    /// Hosts that users' notifiers may post to, in addition to the public chat services.
    #[serde(deserialize_with = "deserialize_hosts")]
    pub allow_hosts: Vec<String>,
    /// Whether users' rules may have an `action`. Default: true.
    pub allow_actions: Option<bool>,
}

fn deserialize_web_url<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    let template = String::deserialize(deserializer)?;
    let is_web = Url::parse(&template).is_ok_and(|url| matches!(url.scheme(), "http" | "https"));
    if is_web { Ok(Some(template)) } else { Err(de::Error::custom("expected an address that starts with https://")) }
}

fn deserialize_hosts<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    let hosts = Vec::<String>::deserialize(deserializer)?;
    match hosts.iter().any(|host| host.contains('/')) {
        true => Err(de::Error::custom("give each as host, host:port or *.domain, with no scheme or path")),
        false => Ok(hosts),
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct LogSettings {
    /// Whether jobs' logs are read at all.
    pub read: bool,
    /// A watcher opens no log of a user with a lower uid.
    pub min_uid: u32,
}

impl Default for LogSettings {
    fn default() -> Self {
        Self { read: true, min_uid: 1000 }
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MetricsSettings {
    /// The address on which `/metrics` and `/healthz` are served.
    pub listen: SocketAddr,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct HelpdeskSettings {
    /// Unix groups whose members may query any user's jobs.
    pub groups: Vec<String>,
    /// Whether those members are shown text from other users' logs.
    pub quote_logs: bool,
    /// Whether an account's Slurm coordinators may query its jobs. They are never shown text from logs.
    pub coordinators: bool,
}

impl Default for HelpdeskSettings {
    fn default() -> Self {
        Self { groups: Vec::new(), quote_logs: false, coordinators: true }
    }
}

/// An IANA time zone.
#[derive(Clone, Debug)]
pub struct Zone(pub TimeZone);

#[derive(Clone, Debug, thiserror::Error)]
#[error("unknown time zone `{0}`: use an IANA name such as \"Europe/Berlin\"")]
pub struct UnknownZone(String);

impl FromStr for Zone {
    type Err = UnknownZone;

    fn from_str(name: &str) -> Result<Self, UnknownZone> {
        TimeZone::get(name).map(Self).map_err(|_| UnknownZone(name.into()))
    }
}

impl_serde_from_str!(Zone, [], { "type": "string", "examples": ["Europe/Berlin"] });

impl Settings {
    pub(super) fn resolve_paths(&mut self, directory: &Path) {
        let paths = [
            &mut self.state_dir,
            &mut self.socket,
            &mut self.templates,
            &mut self.causes,
            &mut self.ca_file,
            &mut self.smtp.addresses,
            &mut self.smtp.sendmail,
        ];
        for path in paths.into_iter().flatten().chain(&mut self.module_paths) {
            resolve_path(path, directory);
        }
        if let Some(path) =
            self.subscriptions.path.as_mut().filter(|path| !path.starts_with(['~', '/']) && !path.starts_with("{home}"))
        {
            *path = directory.join(&path).display().to_string();
        }
    }
}
