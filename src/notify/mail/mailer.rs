//! Selects the mail backend (the SMTP relay or the local sendmail) and the sender address.

use super::SmtpSettings;
use super::addresses::LOCAL_DOMAIN;
use super::builder::Email;
use super::connection::SmtpConnector;
use super::relay::Relay;
use super::sendmail::Sendmail;
use crate::host;
use crate::net::NetworkSettings;
use crate::notify::SendError;
use crate::util::secret::SecretError;
use lettre::Address;
use lettre::message::Mailbox;
use std::sync::OnceLock;

pub struct Mailer {
    backend: MailBackend,
    sender: OnceLock<Option<Mailbox>>,
    domain: Option<String>,
}

enum MailBackend {
    Relay(Box<Relay>),
    Sendmail(Sendmail),
    /// The relay's URL or password cannot be read.
    Unavailable(SecretError),
}

impl Mailer {
    pub fn new(smtp: &SmtpSettings, network: &NetworkSettings) -> anyhow::Result<Self> {
        let backend = match smtp.resolve_relay() {
            Ok(Some(settings)) => {
                let hello_name = smtp.hello_name.as_ref().map(|name| name.0.clone());
                let connector = SmtpConnector::new(settings, hello_name, network.load_root_certificates()?);
                MailBackend::Relay(Box::new(Relay::new(connector)))
            }
            Ok(None) => MailBackend::Sendmail(Sendmail::new(smtp.sendmail.clone())),
            Err(error) => MailBackend::Unavailable(error),
        };
        let sender = match &smtp.from {
            Some(sender) => OnceLock::from(Some(sender.0.clone())),
            None => OnceLock::new(),
        };
        Ok(Self { backend, sender, domain: smtp.domain.as_ref().map(|domain| domain.0.clone()) })
    }

    pub fn has_backend(&self) -> bool {
        match &self.backend {
            MailBackend::Sendmail(sendmail) => sendmail.find_program().is_ok(),
            MailBackend::Relay(_) | MailBackend::Unavailable(_) => true,
        }
    }

    /// The default is computed on first use, because it may query a directory service.
    pub fn get_sender(&self) -> Result<&Mailbox, SendError> {
        let sender = self.sender.get_or_init(|| self.build_default_sender());
        sender.as_ref().ok_or_else(|| SendError::from_transient("cannot derive a sender address: set `from` in [smtp]"))
    }

    /// The address of the user who runs this process.
    fn build_default_sender(&self) -> Option<Mailbox> {
        let user = host::get_user_name();
        let domains = [self.domain.clone(), Some(host::get_hostname()), Some(LOCAL_DOMAIN.into())];
        let address = domains.into_iter().flatten().find_map(|domain| Address::new(user.as_str(), domain).ok());
        Some(Mailbox::new(Some("jobherald".into()), address.or_else(|| user.parse().ok())?))
    }

    pub async fn check_backend(&self) -> Result<(), SendError> {
        match &self.backend {
            MailBackend::Relay(relay) => relay.check_connection().await,
            MailBackend::Sendmail(sendmail) => Ok(sendmail.find_program().map(drop)?),
            MailBackend::Unavailable(error) => Err(error.clone().into()),
        }
    }

    pub async fn send_email(&self, email: &Email) -> Result<(), SendError> {
        match &self.backend {
            MailBackend::Relay(relay) => relay.send_email(email).await,
            MailBackend::Sendmail(sendmail) => Ok(sendmail.send_email(email).await?),
            MailBackend::Unavailable(error) => Err(error.clone().into()),
        }
    }
}
