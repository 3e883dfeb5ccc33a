//! Discord, through a channel's webhook.

use super::{ChatService, ChatSettingsError, ChatTarget, Post, count_utf16_units, require_id};
use crate::notify::SendError;
use crate::notify::http::send_request;
use crate::notify::secret::Endpoint;
use crate::render::{Document, Markup, Tone};
use reqwest::header::USER_AGENT;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use std::time::Duration;

const MAX_CONTENT_LENGTH: usize = 2_000;
const MAX_DESCRIPTION_LENGTH: usize = 4_096;
/// Discord requires the format `DiscordBot (URL, VERSION)`.
const DISCORD_USER_AGENT: &str =
    concat!("DiscordBot (https://crates.io/crates/jobherald, ", env!("CARGO_PKG_VERSION"), ")");

/// Discord, through a channel's webhook.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Discord {
    /// The webhook URL. Add `?thread_id=…` to post in a thread.
    webhook_url: Endpoint,
}

impl ChatService for Discord {
    const TEMPLATE: &str = "discord.md";
    const SEND_INTERVAL: Duration = Duration::from_secs(2);

    fn get_target(&self) -> Result<ChatTarget<'_>, ChatSettingsError> {
        Ok(ChatTarget::from_url(&self.webhook_url))
    }

    fn build_body(&self, rendered: &str, document: &Document) -> Option<Value> {
        let color = match document.tone {
            Tone::Bad => 0xc9362c,
            Tone::Warning => 0xc77c02,
            Tone::Good => 0x1f8a4c,
            Tone::Neutral => 0x4a6fa5,
        };
        let mut body = self.build_plain_body(&document.title);
        if !rendered.trim().is_empty() {
            body["embeds"] = json!([{ "description": rendered.trim(), "color": color }]);
        }
        let is_within_limits = count_utf16_units(body["content"].as_str()?) <= MAX_CONTENT_LENGTH
            && count_utf16_units(rendered) <= MAX_DESCRIPTION_LENGTH;
        is_within_limits.then_some(body)
    }

    fn build_plain_body(&self, line: &str) -> Value {
        json!({ "content": Markup::Markdown.format_sentence(line), "allowed_mentions": { "parse": [] } })
    }

    async fn post_message(&self, post: Post<'_>) -> Result<Option<String>, SendError> {
        // Without `wait`, Discord reports success before it has stored the message.
        let request = post.transport.http.post(self.webhook_url.get_url()?).query(&[("wait", "true")]);
        let response = send_request(request.header(USER_AGENT, DISCORD_USER_AGENT).json(&post.body)).await?;
        let retry_after = response.parse_json()["retry_after"].as_f64();
        let message = response.with_retry_after(retry_after).check_acknowledgement()?;
        // Compatible servers may return an empty body. Discord's error objects have a `code` and no `id`.
        if message.is_object() {
            require_id(&message["id"])?;
        }
        Ok(None)
    }
}
