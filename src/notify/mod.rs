//! Sends a message by mail, to a chat service or to a webhook.

mod allow_list;
mod chat;
mod http;
mod mail;
mod secret;
mod transport;
mod webhook;
mod websocket;

pub use allow_list::is_url_allowed;
pub use chat::mattermost::{Mattermost, NewPost};
pub use chat::slack::Slack;
pub use chat::{Bot, BotDirectory, Button, ButtonAction, Controls, PostRecord};
pub use mail::{AddressBook, SmtpSettings, is_in_domains};
pub use transport::Transport;
pub use websocket::JsonSocket;

use crate::model::{Job, Recipient};
use crate::render::{Message, Renderer};
use crate::util::secret::SecretError;
use chat::ChatNotifier;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use secret::resolve_secret;
use serde::de::DeserializeOwned;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;
use toml::de::ValueDeserializer;
use url::Url;

const NOTIFIER_TYPES: &[NotifierType] = &[
    NotifierType::new::<mail::EmailNotifier>("email"),
    NotifierType::new::<ChatNotifier<Slack>>("slack"),
    NotifierType::new::<ChatNotifier<Mattermost>>("mattermost"),
    NotifierType::new::<ChatNotifier<chat::teams::Teams>>("teams"),
    NotifierType::new::<ChatNotifier<chat::discord::Discord>>("discord"),
    NotifierType::new::<ChatNotifier<chat::telegram::Telegram>>("telegram"),
    NotifierType::new::<ChatNotifier<chat::matrix::Matrix>>("matrix"),
    NotifierType::new::<ChatNotifier<chat::ntfy::Ntfy>>("ntfy"),
    NotifierType::new::<webhook::Webhook>("webhook"),
];

/// One `[notifier.*]` table.
#[async_trait::async_trait]
pub trait Notifier: Send + Sync {
    /// Returns the destinations of a message about `job`. Called for every event, so it must not do I/O.
    fn resolve_recipients(&self, job: &Job, addresses: &AddressBook) -> Vec<Recipient>;

    fn get_delivery_mode(&self) -> DeliveryMode;

    fn is_mail(&self) -> bool {
        false
    }

    /// A fingerprint of the credentials that [`Recipient::address`] does not cover. Empty if there are none.
    fn get_credential_id(&self) -> &str {
        ""
    }

    /// `None` unless the notifier also receives commands.
    fn get_bot(&self) -> Option<Bot> {
        None
    }

    /// Returns every URL that the notifier posts to, for the allow-list check.
    fn list_urls(&self) -> Vec<Url>;

    /// Returns errors that prevent sending but not loading, such as an unset environment variable for a secret.
    fn list_secret_errors(&self) -> Vec<SecretError>;

    /// Renders the outgoing message as human-readable text.
    fn render_preview(&self, message: &Message, renderer: &Renderer) -> String;

    /// Makes one attempt. Every step has a timeout; the longest is 10 minutes, for an SMTP acknowledgement.
    async fn send_message(&self, envelope: Envelope<'_>, transport: &Transport) -> Result<Receipt, SendError>;
}

/// The delivery mode of a notifier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeliveryMode {
    /// Human-readable: bursts are grouped, and messages after the first few are sent at a minimum interval.
    Human { send_interval: Duration },
    /// Machine-readable: each event is sent separately, and requests run concurrently.
    Machine,
}

#[derive(Clone, Copy)]
pub struct Envelope<'a> {
    pub message: &'a Message,
    /// [`Recipient::target`].
    pub target: &'a str,
    /// [`Receipt::thread_id`] of the first message about the job that was sent to this destination.
    pub thread_id: Option<&'a str>,
}

#[derive(Clone, Debug, Default)]
pub struct Receipt {
    /// The thread id for later messages about the job.
    pub thread_id: Option<String>,
    /// The fallback that was used instead of a normal send, for `history`.
    pub fallback: Option<Fallback>,
}

/// What replaced a direct message whose chat user was not found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fallback {
    SentByMail,
    /// Nothing was sent, because a mail to the user already covers the event.
    CoveredByMail,
}

impl Fallback {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::SentByMail => "sent by mail because the chat user was not found",
            Self::CoveredByMail => "covered by their mail because the chat user was not found",
        }
    }
}

/// A failed send. The text may quote an SMTP reply, but never a secret or an HTTP response body.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum SendError {
    /// A transient, session or sender error: the message stays queued. The server may give a minimum retry delay.
    Transient { reason: String, retry_after: Option<Duration> },
    /// This message was rejected, even as plain text. Other messages are not affected.
    MessageRejected(String),
    /// The destination rejects all messages.
    DestinationRejected(String),
    /// The recipient of a direct message is unknown or unreachable, so mail is sent instead.
    UserNotFound,
}

impl fmt::Display for SendError {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::Transient { reason, .. } | Self::MessageRejected(reason) | Self::DestinationRejected(reason) => {
                reason
            }
            Self::UserNotFound => "the chat user was not found; mail is sent instead",
        })
    }
}

impl SendError {
    pub fn from_transient(reason: impl ToString) -> Self {
        Self::Transient { reason: reason.to_string(), retry_after: None }
    }
}

/// A value of a notifier's `type` key.
struct NotifierType {
    name: &'static str,
    build: fn(ValueDeserializer) -> Result<Arc<dyn Notifier>, toml::de::Error>,
    schema: fn(&mut SchemaGenerator) -> Schema,
}

impl NotifierType {
    const fn new<N: Notifier + DeserializeOwned + JsonSchema + 'static>(name: &'static str) -> Self {
        Self { name, build: |settings| Ok(Arc::new(N::deserialize(settings)?)), schema: N::json_schema }
    }
}

/// Returns the valid values of `type`.
pub fn list_types() -> Vec<&'static str> {
    NOTIFIER_TYPES.iter().map(|entry| entry.name).collect()
}

/// Deserializes a notifier's table without `type`, `quote_logs` and `shared`. Returns `None` for an unknown `type_name`.
pub fn build_notifier(
    type_name: &str,
    settings: ValueDeserializer,
) -> Option<Result<Arc<dyn Notifier>, toml::de::Error>> {
    NOTIFIER_TYPES.iter().find(|entry| entry.name == type_name).map(|entry| (entry.build)(settings))
}

/// Returns the schema of each type's table, without `type`, `quote_logs` and `shared`.
pub fn build_schemas(generator: &mut SchemaGenerator) -> Vec<(&'static str, Schema)> {
    NOTIFIER_TYPES.iter().map(|entry| (entry.name, (entry.schema)(generator))).collect()
}

/// Returns the built-in notifier `owner`, which mails the job's `--mail-user` addresses or, without any, its user.
pub fn build_owner_notifier() -> Arc<dyn Notifier> {
    Arc::new(mail::EmailNotifier::for_job_owners())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_notifier(type_name: &str, table: &str) -> Result<Arc<dyn Notifier>, toml::de::Error> {
        build_notifier(type_name, ValueDeserializer::parse(table).unwrap()).unwrap()
    }

    #[test]
    fn invalid_settings_produce_a_specific_error() {
        for (type_name, table, expected) in [
            ("slack", "{ token = 't' }", "`token` needs a `channel`"),
            ("slack", "{ webhook_url = 'https://x.example', direct = true }", "need a bot's `token`"),
            ("slack", "{ webhook_url = 'hooks.slack.com/x' }", "starts with https://"),
            ("slack", "{ webhook_url = 'https://x.example', app_token = 'a' }", "`app_token` needs a bot's `token`"),
            ("mattermost", "{ webhook_url = 'https://x.example', commands = true }", "`commands` needs a bot's"),
            ("mattermost", "{ token = 't', channel = 'c' }", "the site's `url`"),
            ("matrix", "{ url = 'https://x.example', token = 't', room = '#lab:x.example' }", "starts with `!`"),
            ("ntfy", "{ topic = 'https://ntfy.sh/x' }", "the server goes in `url`"),
            ("email", "{ to = ['a@x.example', '|run@x.example'] }", "`|run@x.example` is not a mail address"),
            ("email", "{ to = [] }", "the list is empty"),
            ("webhook", "{ url = 'https://x.example', secret = 'not base64!' }", "whsec_"),
            ("webhook", "{ url = 'https://x.example', headers = 'x' }", "unknown field `headers`"),
        ] {
            let error = parse_notifier(type_name, table).err().unwrap();
            assert!(error.message().contains(expected), "{table}: {error}");
        }
    }

    #[test]
    fn address_distinguishes_destinations_and_contains_no_secret() {
        let addresses = AddressBook::from_settings(&SmtpSettings::default()).unwrap();
        let get_address = |table| {
            parse_notifier("slack", table).unwrap().resolve_recipients(&Job::default(), &addresses).remove(0).address
        };
        let ops = get_address("{ token = 'xoxb-secret', channel = 'ops' }");
        assert_eq!(ops, get_address("{ channel = 'ops', token = 'xoxb-secret', api_url = 'https://slack.com/api' }"));
        assert_ne!(ops, get_address("{ token = 'xoxb-secret', channel = 'lab' }"));
        assert!(!ops.contains("secret"));
    }

    #[test]
    fn addresses_match_those_in_existing_stores() {
        let addresses = AddressBook::from_settings(&SmtpSettings::default()).unwrap();
        for (type_name, table, expected) in [
            ("slack", "{ token = 't', channel = 'ops' }", "chat:c77d182a6fe08faa9234b41bc5d50f6e"),
            (
                "webhook",
                "{ url = 'https://x.example', secret = 'whsec_YWJj' }",
                "webhook:c72c2a374e9137448010d1bc145daa51",
            ),
            ("email", "{ to = 'Ann@x.example' }", "mail:ann@x.example"),
        ] {
            let recipients = parse_notifier(type_name, table).unwrap().resolve_recipients(&Job::default(), &addresses);
            assert_eq!(recipients[0].address, expected);
        }
    }

    #[test]
    fn every_schema_describes_its_keys_and_rejects_unknown_ones() {
        let mut generator = SchemaGenerator::default();
        let mut table_schemas = build_schemas(&mut generator);
        table_schemas.push(("smtp", SmtpSettings::json_schema(&mut generator)));
        assert_eq!(SmtpSettings::schema_name(), "Smtp");
        for (table_name, schema) in table_schemas {
            let schema = schema.as_value();
            assert_eq!(schema["additionalProperties"], false, "{table_name}: {schema}");
            assert!(
                schema["properties"].as_object().unwrap().values().all(|key| key["description"].is_string()),
                "{table_name}"
            );
        }
    }
}
