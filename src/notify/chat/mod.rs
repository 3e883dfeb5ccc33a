//! The logic that all chat services share: size limits, the plain-text fallback, threads and direct messages.

pub mod discord;
pub mod matrix;
pub mod mattermost;
pub mod ntfy;
pub mod slack;
pub mod teams;
pub mod telegram;

mod bot;
mod channel_cache;
mod controls;

pub use bot::Bot;
pub use controls::{BotDirectory, Button, ButtonAction, Controls, PostRecord};

use super::secret::{Endpoint, resolve_secret};
use super::{AddressBook, DeliveryMode, Envelope, Notifier, Receipt, SendError, Transport, mail};
use crate::model::{Audience, Job, Recipient};
use crate::render::{Detail, Document, Message, Renderer, Tone};
use crate::util::secret::{Secret, SecretError};
use crate::util::text::compute_fingerprint;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer, de};
use serde_json::Value;
use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;
use url::Url;

/// One chat service. The implementing type is also the schema of its `[notifier.*]` table.
pub trait ChatService: Send + Sync {
    /// The name of the layout template.
    const TEMPLATE: &str;
    /// The minimum interval between messages to one channel.
    const SEND_INTERVAL: Duration;

    /// Validates the settings and returns their destination.
    fn get_target(&self) -> Result<ChatTarget<'_>, ChatSettingsError>;

    /// Builds the request body from the template's output. Returns `None` if it exceeds the service's size limit.
    fn build_body(&self, rendered: &str, document: &Document) -> Option<Value>;

    /// Builds a minimal request body from one line, in which untrusted values are enclosed in backticks.
    fn build_plain_body(&self, line: &str) -> Value;

    /// Returns the id of the thread that later messages can join.
    fn post_message(&self, post: Post<'_>) -> impl Future<Output = Result<Option<String>, SendError>> + Send;

    /// `None` unless the settings turn on commands.
    fn into_bot(self: Arc<Self>) -> Option<Bot> {
        None
    }

    /// A secret that only commands use, and that is therefore not part of the destination's address.
    fn get_command_secret(&self) -> Option<&Secret> {
        None
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ChatSettingsError {
    #[error("give {0} or {1}, not both")]
    Conflict(&'static str, &'static str),
    #[error("give {0}")]
    Missing(&'static str),
    #[error("`token` needs a `channel` to post in, or `direct = true` to message each job's owner")]
    MissingChannel,
    #[error("a Slack webhook posts only to its own channel: `channel` and `direct` need a bot's `token`")]
    FixedChannel,
    #[error("{0} needs a bot's `token` instead of `webhook_url`")]
    CommandsWithoutBot(&'static str),
    #[error("`room` must be the room's id, which starts with `!`: see the room's advanced settings")]
    InvalidRoom,
    #[error("`topic` must be at most 64 letters, digits, `-` and `_`; the server goes in `url`")]
    InvalidTopic,
}

pub struct ChatTarget<'a> {
    /// Every request goes to this URL or to a path under it.
    pub url: &'a Endpoint,
    pub secrets: Vec<&'a Secret>,
    /// Distinguishes destinations that share `url` and `secrets`.
    pub channel: &'a str,
    /// Whether messages go to each job's owner.
    pub is_direct: bool,
}

impl<'a> ChatTarget<'a> {
    pub fn from_url(url: &'a Endpoint) -> Self {
        Self { url, secrets: Vec::new(), channel: "", is_direct: false }
    }
}

pub struct Post<'a> {
    pub body: Value,
    /// Whether `body` is the plain-text fallback, which is the last format to be tried.
    pub is_plain: bool,
    /// Stable across attempts with the same body.
    pub idempotency_key: &'a str,
    /// The recipient of a direct message.
    pub user: &'a str,
    /// The id of the chat account that `user` has linked.
    pub linked_account: Option<&'a str>,
    pub controls: Option<&'a Controls>,
    pub thread_id: Option<&'a str>,
    /// Whether the message must appear in the channel even if it belongs to a thread.
    pub is_urgent: bool,
    pub transport: &'a Transport,
}

pub struct ChatNotifier<S> {
    service: Arc<S>,
    address: String,
    bot_key: String,
    is_direct: bool,
    url: Option<Url>,
    secret_errors: Vec<SecretError>,
}

impl<'de, S: ChatService + Deserialize<'de>> Deserialize<'de> for ChatNotifier<S> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let service = S::deserialize(deserializer)?;
        let target = service.get_target().map_err(de::Error::custom)?;
        let bot_key = target.compute_bot_key();
        let ChatTarget { url, secrets, channel, is_direct } = target;
        // The address is stored, so these parts and their order must not change.
        let mut parts = vec![url.get_url().map(String::from), Ok(channel.into())];
        parts.extend(secrets.iter().map(|secret| resolve_secret(secret).map(String::from)));
        let mut secret_errors: Vec<_> = parts.iter().filter_map(|part| part.as_ref().err()).cloned().collect();
        secret_errors.extend(service.get_command_secret().and_then(|secret| resolve_secret(secret).err()));
        let parts: Vec<_> = parts.into_iter().map(|part| part.unwrap_or_else(|error| error.to_string())).collect();
        let address = format!("chat:{}", compute_fingerprint(&parts.iter().map(String::as_bytes).collect::<Vec<_>>()));
        Ok(Self { url: url.get_url().ok(), service: Arc::new(service), address, bot_key, is_direct, secret_errors })
    }
}

impl<S: JsonSchema> JsonSchema for ChatNotifier<S> {
    fn schema_name() -> Cow<'static, str> {
        S::schema_name()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        S::json_schema(generator)
    }
}

impl<S: ChatService> ChatNotifier<S> {
    /// Returns the template output and request body of the most detailed version that is within the size limit.
    fn render_within_limit(&self, message: &Message, renderer: &Renderer) -> Option<(String, Value)> {
        renderer.render_by_decreasing_detail(message, Detail::Chat.into()).find_map(|document| {
            let rendered = renderer.render_layout(S::TEMPLATE, &document);
            self.service.build_body(&rendered, &document).map(|body| (rendered, body))
        })
    }

    /// Tries the full message in its thread, then outside the thread, then as one line of plain text.
    async fn post_with_fallbacks(
        &self,
        Envelope { message, target: user, thread_id: thread }: Envelope<'_>,
        transport: &Transport,
    ) -> Result<Option<String>, SendError> {
        let is_urgent = message.get_tone() == Tone::Bad;
        let directory = transport.bot_directory.as_deref();
        let controls = directory.and_then(|directory| directory.build_controls(&self.bot_key, message));
        let linked_account = match directory {
            Some(directory) if self.is_direct => directory.find_linked_account(&self.bot_key, user).await?,
            _ => None,
        };
        let linked_account = linked_account.as_deref();
        if let Some((_, body)) = self.render_within_limit(message, &transport.renderer) {
            // The root message of the thread may have been deleted.
            let thread_ids = match thread {
                Some(thread_id) if !mail::is_message_id(thread_id) => vec![Some(thread_id), None],
                _ => vec![None],
            };
            for thread_id in thread_ids {
                let idempotency_key = &message.id;
                let post = Post {
                    body: body.clone(),
                    is_plain: false,
                    idempotency_key,
                    user,
                    linked_account,
                    controls: controls.as_ref(),
                    thread_id,
                    is_urgent,
                    transport,
                };
                match self.service.post_message(post).await {
                    Err(SendError::MessageRejected(reason)) => {
                        tracing::warn!("a message was rejected ({reason}); retrying in a simpler format");
                    }
                    result => return result,
                }
            }
        }
        let body = self.service.build_plain_body(&transport.renderer.render_one_line(message));
        let idempotency_key = &format!("{}-plain", message.id);
        let post = Post {
            body,
            is_plain: true,
            idempotency_key,
            user,
            linked_account,
            controls: None,
            thread_id: None,
            is_urgent,
            transport,
        };
        self.service.post_message(post).await
    }
}

#[async_trait::async_trait]
impl<S: ChatService> Notifier for ChatNotifier<S> {
    fn resolve_recipients(&self, job: &Job, _: &AddressBook) -> Vec<Recipient> {
        if !self.is_direct {
            let address = self.address.clone();
            return vec![Recipient { address, target: String::new(), audience: Audience::Others }];
        }
        let Some(user) = job.user.as_deref() else { return Vec::new() };
        vec![Recipient { address: format!("{}:{user}", self.address), target: user.into(), audience: Audience::Owner }]
    }

    fn get_delivery_mode(&self) -> DeliveryMode {
        DeliveryMode::Human { send_interval: S::SEND_INTERVAL }
    }

    fn get_bot(&self) -> Option<Bot> {
        self.service.clone().into_bot()
    }

    fn list_urls(&self) -> Vec<Url> {
        self.url.iter().cloned().collect()
    }

    fn list_secret_errors(&self) -> Vec<SecretError> {
        self.secret_errors.clone()
    }

    fn render_preview(&self, message: &Message, renderer: &Renderer) -> String {
        match self.render_within_limit(message, renderer) {
            Some((rendered, _)) => rendered + "\n",
            None => renderer.render_one_line(message) + "\n",
        }
    }

    async fn send_message(&self, envelope: Envelope<'_>, transport: &Transport) -> Result<Receipt, SendError> {
        Ok(Receipt { thread_id: self.post_with_fallbacks(envelope, transport).await?, fallback: None })
    }
}

/// Accepts only short printable strings, because ids are stored and sent in later requests.
fn parse_id(value: &Value) -> Option<String> {
    let id = value.as_str()?;
    let is_valid = (1..=255).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_graphic());
    is_valid.then(|| id.into())
}

/// For APIs that return the id of the object that they created.
fn require_id(value: &Value) -> Result<String, SendError> {
    parse_id(value).ok_or_else(|| SendError::from_transient("the response has no id: check the URL and the proxy"))
}

/// An upper bound for the length at services that count code points too.
fn count_utf16_units(text: &str) -> usize {
    text.encode_utf16().count()
}
