//! The resources that all notifiers share.

use super::mail::Mailer;
use super::{AddressBook, BotDirectory, SendError, SmtpSettings};
use crate::net::NetworkSettings;
use crate::render::Renderer;
use std::sync::Arc;

/// The HTTP client, mail backend, address book and renderer that all notifiers share.
pub struct Transport {
    pub(super) http: reqwest::Client,
    pub(super) mailer: Mailer,
    pub(super) addresses: Arc<AddressBook>,
    pub(super) renderer: Arc<Renderer>,
    pub(super) bot_directory: Option<Arc<dyn BotDirectory>>,
}

impl Transport {
    /// Must be called inside the tokio runtime.
    pub fn new(
        smtp: &SmtpSettings,
        network: &NetworkSettings,
        addresses: Arc<AddressBook>,
        renderer: Arc<Renderer>,
    ) -> anyhow::Result<Self> {
        Ok(Self {
            http: network.create_client_builder()?.build()?,
            mailer: Mailer::new(smtp, network)?,
            addresses,
            renderer,
            bot_directory: None,
        })
    }

    pub fn set_bot_directory(&mut self, directory: Arc<dyn BotDirectory>) {
        self.bot_directory = Some(directory);
    }

    /// Whether a relay is configured or a local sendmail exists.
    pub fn has_mail_backend(&self) -> bool {
        self.mailer.has_backend()
    }

    /// Connects and logs in to the relay, or locates sendmail. Sends no message.
    pub async fn check_mail_backend(&self) -> Result<(), SendError> {
        self.mailer.check_backend().await
    }
}
