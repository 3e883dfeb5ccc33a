//! Reads the configuration and users' subscription files.

mod action;
mod bots;
mod document;
mod editor;
mod error_line;
mod handover;
mod limits;
mod paths;
mod routing;
mod rule_identity;
mod rule_set;
pub mod schema;
mod settings;
mod site;
mod source;
mod subscription;

pub use crate::rule::{Mute, OWNER, OwnerMail};
pub use document::{ConfigError, parse_toml};
pub use editor::{ConfigEditor, quote_toml, write_file};
pub use handover::Handover;
pub use paths::resolve_files;
pub use rule_set::{NotifierEntry, RuleSet, get_queue_scope};
pub use settings::{Settings, Zone};
pub use site::Site;
pub use source::{CaptureSettings, RestSettings, Scope, SlurmSettings, SourceSettings, Users};
pub use subscription::{MAX_SUBSCRIPTION, Subscription, UserPreferences};

use crate::host;
use crate::model::Text;
use crate::net::NetworkSettings;
use crate::notify::AddressBook;
use document::TomlDocument;
use handover::SiteMonitor;
use jiff::tz::TimeZone;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

const MAX_CONFIG_BYTES: usize = 16 << 20;

pub struct Config {
    /// The file that was read, if there was one.
    pub path: Option<PathBuf>,
    /// The user of this process.
    pub user: Text,
    pub settings: Settings,
    pub sources: Vec<SourceSettings>,
    pub rule_set: RuleSet,
    pub state_dir: PathBuf,
    pub zone: TimeZone,
    /// The site's own watcher, if the machine declared one when this was loaded.
    pub site: Option<Site>,
    site_monitor: SiteMonitor,
    pub addresses: Arc<AddressBook>,
}

impl Config {
    pub fn get_default_path() -> PathBuf {
        host::get_home_directory().join(".config/jobherald/config.toml")
    }

    /// Reads `explicit_path`, or else the default file, which need not exist.
    pub fn load(explicit_path: Option<&Path>) -> Result<Self, ConfigError> {
        let path = explicit_path.map_or_else(Self::get_default_path, Path::to_owned);
        let mut bytes = Vec::new();
        let read = if path == Path::new("-") {
            std::io::stdin().take(MAX_CONFIG_BYTES as u64 + 1).read_to_end(&mut bytes)
        } else {
            std::fs::File::open(&path).and_then(|file| file.take(MAX_CONFIG_BYTES as u64 + 1).read_to_end(&mut bytes))
        };
        match read {
            Ok(..=MAX_CONFIG_BYTES) => Self::parse(&String::from_utf8_lossy(&bytes), Some(&path)),
            Ok(_) => Err(ConfigError::new(format!("{} is larger than 16 MiB", path.display()))),
            Err(error)
                if explicit_path.is_none()
                    && matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                Self::parse("", None)
            }
            Err(error) => Err(ConfigError::new(format!("cannot read {}: {error}", path.display()))),
        }
    }

    /// Relative paths in `text` are resolved against the directory of `path`.
    pub fn parse(text: &str, path: Option<&Path>) -> Result<Self, ConfigError> {
        let origin = path.map_or_else(String::new, |path| path.display().to_string());
        let (document, mut table) = TomlDocument::parse(text, &origin)?;
        let directory =
            path.and_then(|path| std::path::absolute(path).ok()?.parent().map(Path::to_owned)).unwrap_or_default();
        paths::resolve_files(table.get_mut(), &directory);
        let rule_set = RuleSet::take_from_table(&document, &mut table, None)?;
        let mut sources = SourceSettings::take_from_table(&document, &mut table)?;
        let mut settings: Settings = document.read_table(table, &["source", "notifier", "rule"])?;
        settings.resolve_paths(&directory);
        for source in &mut sources {
            source.resolve_paths_and_cluster(&directory, settings.cluster.as_ref());
        }

        let zone = settings.timezone.clone().map_or_else(TimeZone::system, |zone| zone.0);
        let to_config_error = |error: anyhow::Error| ConfigError::new(format!("{error:#}"));
        let site = Site::load()?;
        Ok(Self {
            path: path.map(Path::to_owned),
            user: host::get_user_name(),
            state_dir: settings.state_dir.clone().unwrap_or_else(host::get_state_directory),
            site_monitor: SiteMonitor::new(site.clone()),
            site,
            addresses: Arc::new(AddressBook::from_settings(&settings.smtp).map_err(to_config_error)?),
            settings,
            sources,
            rule_set,
            zone,
        })
    }

    /// Returns the configured sources, or else the caller's jobs in Slurm.
    pub fn list_effective_sources(&self) -> Vec<SourceSettings> {
        if self.sources.is_empty() {
            SourceSettings::list_defaults(self.settings.cluster.as_ref())
        } else {
            self.sources.clone()
        }
    }

    /// Returns the path of `user`'s subscription file. `home` is their home directory.
    pub fn get_subscription_path(&self, user: &str, home: &Path) -> PathBuf {
        let pattern =
            self.settings.subscriptions.path.as_deref().unwrap_or(Site::get_subscription_pattern(self.site.as_ref()));
        let pattern = pattern.strip_prefix("~/").map_or_else(|| pattern.to_owned(), |rest| format!("{{home}}/{rest}"));
        pattern.replace("{user}", user).replace("{home}", &home.to_string_lossy()).into()
    }

    /// Returns the path of the site watcher's query socket.
    pub fn get_socket_path(&self) -> PathBuf {
        self.settings.socket.clone().unwrap_or_else(|| Site::get_socket_path(self.site.as_ref()))
    }

    /// A personal watcher has no socket unless `socket` is set.
    pub fn serves_socket(&self) -> bool {
        let is_site_watcher = host::get_uid() == 0 || self.site.as_ref().is_some_and(|site| site.user == self.user);
        is_site_watcher || self.settings.socket.is_some()
    }

    /// Returns errors that prevent sending but not loading, such as unreadable secrets.
    pub fn list_errors(&self) -> Vec<String> {
        let tokens = self.sources.iter().filter_map(|source| {
            if let SourceSettings::Rest(rest) = source { rest.token.as_ref()?.expose_value().err() } else { None }
        });
        let mut errors = self.rule_set.list_errors();
        errors.extend(self.settings.smtp.list_secret_errors().into_iter().map(|error| format!("smtp: {error}")));
        errors.extend(tokens.map(|error| format!("source slurmrestd: {error}")));
        errors
    }

    pub fn get_network_settings(&self) -> NetworkSettings {
        NetworkSettings { proxy: self.settings.proxy.clone(), ca_file: self.settings.ca_file.clone() }
    }
}
