//! SIGHUP: applies a new configuration as a restart would.

use super::sources::Sources;
use super::{WatchOptions, Watcher, create_sender, validate_config};
use crate::config::{Config, ConfigError};
use crate::context::AppContext;
use anyhow::bail;
use std::sync::Arc;

impl Watcher {
    /// An invalid configuration leaves the old one in force.
    pub(super) async fn reload_config(&mut self) {
        match self.try_reload_config().await {
            Ok(()) => tracing::info!("reloaded the configuration"),
            Err(error) => {
                let brief = error.downcast_ref::<ConfigError>().map(|error| error.summary.clone());
                let reason = brief.unwrap_or_else(|| format!("{error:#}"));
                tracing::error!("the old configuration stays in force: {reason}");
            }
        }
    }

    async fn try_reload_config(&mut self) -> anyhow::Result<()> {
        let old_context = self.pipeline.context.clone();
        let old_config = &old_context.config;
        if old_config.path.as_deref() == Some("-".as_ref()) {
            bail!("it came from standard input, which cannot be read again");
        }
        let context = Arc::new(AppContext::new(Config::load(old_config.path.as_deref())?, old_context.clock.clone())?);
        let config = &context.config;
        let get_fixed_settings = |config: &Config| {
            (
                config.state_dir.clone(),
                config.get_socket_path(),
                config.settings.metrics.as_ref().map(|metrics| metrics.listen),
            )
        };
        if get_fixed_settings(config) != get_fixed_settings(old_config) {
            bail!("a change of state_dir, socket or metrics needs a restart");
        }
        if !self.options.dry_run {
            validate_config(config)?;
        }
        let sender = create_sender(&context, &self.pipeline, &self.store, &self.options)?;
        self.pipeline.set_context(context.clone());
        if self.sources.can_restart() {
            // The old sources' unprocessed batches are dropped, and read again from the stored positions.
            let is_first_read = self.states.values().any(|state| state.is_configured && state.cursor.is_none());
            let options = WatchOptions { from_start: self.options.from_start && is_first_read, ..self.options.clone() };
            self.sources = Sources::start(&options, &self.pipeline, &*self.store.lock().await, &mut self.states)
                .inspect_err(|_| self.pipeline.set_context(old_context))?;
        }
        self.can_mail = sender.transport.as_ref().is_none_or(|transport| transport.has_mail_backend());
        self.dispatcher.set_sender(sender);
        if let Some(chat) = &self.chat {
            chat.set_context(context.clone());
        }
        if let Some(socket) = &self.socket {
            socket.set_context(context);
        }
        Ok(())
    }
}
