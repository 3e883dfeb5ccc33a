//! The caller's subscription file, as `subscribe`, `unsubscribe` and `mute` change it.

use super::keep_alive::quote_for_shell;
use crate::config::{Config, ConfigEditor, ConfigError, MAX_SUBSCRIPTION, Subscription, write_file};
use crate::context::AppContext;
use crate::host;
use crate::service::ServiceRequest;
use crate::store::Lease;
use anyhow::Context;
use std::fs::{self, DirBuilder, File};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

const HEADER: &str =
    "# Notification rules and destinations for your Slurm jobs. The watcher reloads this file automatically.
# `jobherald subscribe` edits this file, and so may you; `jobherald check` validates it.";

pub struct SubscriptionFile {
    pub path: PathBuf,
    pub editor: ConfigEditor,
    pub context: AppContext,
    /// Prevents lost updates between concurrent commands.
    _lock: Option<File>,
}

/// A watcher that responds on the site's socket serves the caller, even if the site has not declared it.
pub fn detect_site_watcher(config: &mut Config) {
    let is_responding = || ServiceRequest::Status { json: true }.send_to_socket(config).is_some();
    if config.site.is_none()
        && config.path.is_none()
        && Lease::find_holder(&config.state_dir).is_none()
        && is_responding()
    {
        config.assume_site_watcher();
    }
}

fn read_text(path: &Path) -> anyhow::Result<String> {
    let is_unsupported = |file: &fs::Metadata| !file.is_file() || file.len() > MAX_SUBSCRIPTION as u64;
    if fs::metadata(path).as_ref().is_ok_and(is_unsupported) {
        return Err(ConfigError::new(format!("{} is not a regular file of at most 256 KiB", path.display())).into());
    }
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(HEADER.into()),
        read => read
            .map(|bytes| String::from_utf8_lossy(&bytes).into())
            .with_context(|| format!("cannot read {}", path.display())),
    }
}

impl SubscriptionFile {
    /// Rejects an invalid file, because the effect of editing it is undefined.
    pub fn open(mut context: AppContext, will_modify: bool) -> anyhow::Result<Self> {
        detect_site_watcher(&mut context.config);
        let config = &context.config;
        let path = config.get_subscription_path(&config.user, &host::get_home_directory());
        let lock = if will_modify { path.parent().and_then(lock_directory) } else { None };
        let text = read_text(&path)?;
        Subscription::parse(&text, &path.display().to_string(), &config.user, config).map_err(|error| ConfigError {
            report: format!("{}\nThe file was left as it is. Fix or remove it, then try again.", error.report),
            ..error
        })?;
        Ok(Self { editor: ConfigEditor::new(&text)?, path, context, _lock: lock })
    }

    /// Parses the edited text as the watcher would.
    pub fn parse_subscription(&self) -> Result<Subscription, ConfigError> {
        let reject = |reason: &str| ConfigError::new(format!("nothing was changed: {reason}"));
        let text = self.editor.to_string();
        if text.len() > MAX_SUBSCRIPTION {
            return Err(reject("the file would be larger than 256 KiB"));
        }
        Subscription::parse(&text, &self.path.display().to_string(), &self.context.config.user, &self.context.config)
            .map_err(|error| reject(&error.message))
    }

    /// Returns notes about the file's permissions and about other rules that apply.
    pub fn list_notes(&self) -> Vec<String> {
        let config = &self.context.config;
        let mut notes = Vec::new();
        if self.path.metadata().is_ok_and(|file| file.mode() & 0o022 != 0) {
            let path = quote_for_shell(&self.path);
            notes.push(format!("It is ignored while others may write to it: run `chmod 600 {path}`."));
        }
        if let Some(path) = &config.path
            && !config.rule_set.rules.is_empty()
        {
            notes.push(format!("The rules in {} apply as well.", path.display()));
        }
        notes
    }

    pub fn save_file(&self) -> anyhow::Result<()> {
        self.parse_subscription()?;
        let text = self.editor.to_string();
        if text.contains(char::REPLACEMENT_CHARACTER) {
            let message = format!("nothing was changed: save {} as UTF-8 first", self.path.display());
            return Err(ConfigError::new(message).into());
        }
        write_file(&self.path, &text, 0o600)
    }
}

/// Locks the directory, because saving replaces the file. Continues unlocked after 10 s, or if locks are unsupported.
fn lock_directory(directory: &Path) -> Option<File> {
    DirBuilder::new().recursive(true).mode(0o755).create(directory).ok()?;
    let directory = File::open(directory).ok()?;
    for _ in 0..500 {
        match directory.try_lock() {
            Err(fs::TryLockError::WouldBlock) => std::thread::sleep(std::time::Duration::from_millis(20)),
            _ => break,
        }
    }
    Some(directory)
}
