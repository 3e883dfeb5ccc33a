//! The configuration together with the services that are built from it.

mod catalog_files;
mod template_files;

use crate::config::{Config, ConfigError};
use crate::diagnose::log::Catalog;
use crate::host::Clock;
use crate::inspect::ReadSettings;
use crate::notify::Transport;
use crate::render::{Renderer, Style};
use std::sync::Arc;

/// A reload replaces it.
pub struct AppContext {
    pub config: Config,
    pub catalog: Arc<Catalog>,
    pub renderer: Arc<Renderer>,
    pub clock: Clock,
}

impl AppContext {
    /// Reads the site's catalog files and templates.
    pub fn new(config: Config, clock: Clock) -> Result<Self, ConfigError> {
        let settings = &config.settings;
        let style = Style {
            job_url: settings.job_url.clone(),
            footer: settings.footer.clone(),
            cluster: settings.cluster.clone(),
            zone: config.zone.clone(),
        };
        let catalog = Arc::new(catalog_files::load_catalog(settings.causes.as_deref()).map_err(to_config_error)?);
        let templates = template_files::read_site_templates(settings.templates.as_deref()).map_err(to_config_error)?;
        let renderer = Arc::new(Renderer::new(style, templates).map_err(to_config_error)?);
        Ok(Self { config, catalog, renderer, clock })
    }

    pub fn get_read_settings(&self) -> ReadSettings {
        ReadSettings {
            catalog: self.catalog.clone(),
            min_uid: self.config.settings.logs.min_uid,
            module_paths: self.config.settings.module_paths.as_slice().into(),
        }
    }

    /// Call it inside the runtime.
    pub fn create_transport(&self) -> Result<Transport, ConfigError> {
        let config = &self.config;
        Transport::new(
            &config.settings.smtp,
            &config.get_network_settings(),
            config.addresses.clone(),
            self.renderer.clone(),
        )
        .map_err(to_config_error)
    }
}

fn to_config_error(error: impl std::fmt::Display) -> ConfigError {
    ConfigError::new(format!("{error:#}"))
}
