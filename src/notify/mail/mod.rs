//! The email notifier, for fixed addresses and for job owners.

mod addresses;
mod builder;
mod connection;
mod error;
mod mailer;
mod permit;
mod pool;
mod rate_limiter;
mod relay;
mod sendmail;
mod settings;

pub use addresses::{AddressBook, is_in_domains};
pub use mailer::Mailer;
pub use settings::SmtpSettings;

use super::{DeliveryMode, Envelope, Notifier, Receipt, SendError, Transport};
use crate::model::{Audience, Job, Recipient};
use crate::render::{Message, Renderer};
use crate::util::secret::SecretError;
use crate::util::values::List;
use addresses::AddressOrUser;
use builder::EmailBuilder;
use schemars::JsonSchema;
use serde::Deserialize;
use std::time::Duration;
use url::Url;

/// The maximum number of `--mail-user` addresses used for one job, which prevents mass mailing.
const MAX_MAIL_USERS: usize = 20;

/// Sends mail to fixed addresses, through the `[smtp]` relay or the local sendmail.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Email")]
pub struct EmailNotifier {
    /// Addresses, or user names to resolve with the `[smtp]` settings. Each receives a separate message.
    to: List<AddressOrUser>,
}

impl EmailNotifier {
    /// An empty `to`, which a configuration cannot specify, selects each job's owner.
    pub fn for_job_owners() -> Self {
        Self { to: List(Vec::new()) }
    }

    fn is_for_job_owners(&self) -> bool {
        self.to.is_empty()
    }

    fn build_recipient(&self, address: String, owner_address: Option<&str>) -> Recipient {
        let audience = if owner_address.is_some_and(|owner| owner.eq_ignore_ascii_case(&address)) {
            Audience::Owner
        } else if self.is_for_job_owners() {
            Audience::MailUser
        } else {
            Audience::Others
        };
        Recipient { address: addresses::build_destination_key(&address), target: address, audience }
    }
}

#[async_trait::async_trait]
impl Notifier for EmailNotifier {
    fn resolve_recipients(&self, job: &Job, addresses: &AddressBook) -> Vec<Recipient> {
        let owner_address = job.user.as_deref().and_then(|user| addresses.get_user_address(user));
        let build_recipient = |address| self.build_recipient(address, owner_address.as_deref());
        let mut recipients: Vec<_> = if self.is_for_job_owners() {
            let mail_user = job.mail.as_ref().and_then(|mail| mail.user.as_deref()).unwrap_or_default();
            mail_user
                .split(',')
                .filter_map(|entry| entry.parse().ok())
                .map(|entry| build_recipient(addresses.resolve_address(&entry)))
                .filter(|recipient| addresses.is_recipient_allowed(recipient))
                .take(MAX_MAIL_USERS)
                .collect()
        } else {
            self.to.iter().map(|entry| build_recipient(addresses.resolve_address(entry))).collect()
        };
        if recipients.is_empty() && self.is_for_job_owners() {
            recipients.extend(owner_address.clone().map(build_recipient));
        }
        recipients.sort_by(|left, right| left.address.cmp(&right.address));
        recipients.dedup_by(|left, right| left.address == right.address);
        recipients
    }

    fn get_delivery_mode(&self) -> DeliveryMode {
        DeliveryMode::Human { send_interval: Duration::from_secs(1) }
    }

    fn is_mail(&self) -> bool {
        true
    }

    fn list_urls(&self) -> Vec<Url> {
        Vec::new()
    }

    fn list_secret_errors(&self) -> Vec<SecretError> {
        Vec::new()
    }

    fn render_preview(&self, message: &Message, renderer: &Renderer) -> String {
        let (document, _) = renderer.render_mail(message, self.is_for_job_owners());
        format!("Subject: {}\n\n{}", builder::format_subject(&document.title), document.to_plain_text())
    }

    async fn send_message(&self, envelope: Envelope<'_>, transport: &Transport) -> Result<Receipt, SendError> {
        let Transport { mailer, renderer, addresses, .. } = transport;
        let owner_address = envelope.message.get_common_user().and_then(|user| addresses.get_user_address(user));
        let is_owner =
            self.is_for_job_owners() || owner_address.is_some_and(|owner| owner.eq_ignore_ascii_case(envelope.target));
        let builder = EmailBuilder::new(envelope, mailer.get_sender()?)?;
        let (document, html) = renderer.render_mail(envelope.message, is_owner);
        match mailer.send_email(&builder.build_full(&document, html)?).await {
            Err(SendError::MessageRejected(reason)) => {
                tracing::warn!("{reason}; retrying as plain text");
                mailer
                    .send_email(&builder.build_plain(&document.title, renderer.render_one_line(envelope.message))?)
                    .await?;
            }
            result => result?,
        }
        Ok(Receipt { thread_id: Some(builder.get_thread_id().into()), fallback: None })
    }
}

/// Whether `thread_id` is an email `Message-ID`. A chat destination stores one after a fallback to mail.
pub fn is_message_id(thread_id: &str) -> bool {
    thread_id.starts_with('<')
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Mail;

    fn resolve_mail_user(mail_user: &str) -> Vec<(String, Audience)> {
        let smtp = toml::from_str("domain = 'example.org'\nallow_domains = ['example.org']").unwrap();
        let mail = Some(Mail { user: Some(mail_user.into()), ..Mail::default() });
        let job = Job { user: Some("alice".into()), mail, ..Job::default() };
        let recipients =
            EmailNotifier::for_job_owners().resolve_recipients(&job, &AddressBook::from_settings(&smtp).unwrap());
        recipients.into_iter().map(|recipient| (recipient.target, recipient.audience)).collect()
    }

    #[test]
    fn mail_user_accepts_common_formats_and_skips_invalid_entries() {
        let alice = ("alice@example.org".to_owned(), Audience::Owner);
        let bob = ("bob@example.org".to_owned(), Audience::MailUser);
        for mail_user in [
            "alice,bob",
            "bob@example.org, alice,ALICE@Example.org",
            "mailto:alice@example.org,slack:U01,<bob@example.org>",
        ] {
            assert_eq!(resolve_mail_user(mail_user), [alice.clone(), bob.clone()], "{mail_user}");
        }
        assert_eq!(resolve_mail_user("bob"), [bob]);
        for invalid in
            ["", "@example.org", "x@example.net", "x@notexample.org", "-oQ@example.org", "|cmd@example.org", "a b"]
        {
            assert_eq!(resolve_mail_user(invalid), std::slice::from_ref(&alice), "{invalid}");
        }
    }
}
