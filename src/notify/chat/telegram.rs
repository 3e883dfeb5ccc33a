//! Telegram, as a bot.

use super::{ChatService, ChatSettingsError, ChatTarget, Post, count_utf16_units};
use crate::notify::SendError;
use crate::notify::http::send_request;
use crate::notify::secret::{Endpoint, resolve_secret};
use crate::render::{Document, Markup};
use crate::util::secret::Secret;
use reqwest::StatusCode;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use std::time::Duration;

const MAX_TEXT_LENGTH: usize = 4_096;

/// Telegram, as a bot.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Telegram {
    /// The bot token from BotFather.
    token: Secret,
    /// The chat's numeric id, or a public channel's `@name`.
    chat_id: ChatId,
    /// The Bot API. Default: `https://api.telegram.org`.
    #[serde(default = "get_default_api_url")]
    api_url: Endpoint,
}

#[derive(Deserialize, JsonSchema)]
#[serde(from = "NumberOrName")]
#[schemars(inline)]
struct ChatId(String);

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a chat's number, or a channel's \"@name\"")]
#[schemars(inline)]
enum NumberOrName {
    Number(i64),
    Name(String),
}

impl From<NumberOrName> for ChatId {
    fn from(value: NumberOrName) -> Self {
        match value {
            NumberOrName::Number(number) => Self(number.to_string()),
            NumberOrName::Name(name) => Self(name),
        }
    }
}

fn get_default_api_url() -> Endpoint {
    Endpoint::from_static("https://api.telegram.org")
}

impl ChatService for Telegram {
    const TEMPLATE: &str = "telegram.html";
    const SEND_INTERVAL: Duration = Duration::from_secs(3);

    fn get_target(&self) -> Result<ChatTarget<'_>, ChatSettingsError> {
        Ok(ChatTarget { secrets: vec![&self.token], channel: &self.chat_id.0, ..ChatTarget::from_url(&self.api_url) })
    }

    fn build_body(&self, rendered: &str, _: &Document) -> Option<Value> {
        (count_utf16_units(rendered) <= MAX_TEXT_LENGTH).then(|| self.build_html_body(rendered))
    }

    /// Also uses HTML, because Telegram detects links and mentions everywhere outside code elements.
    fn build_plain_body(&self, line: &str) -> Value {
        self.build_html_body(&Markup::Html.format_sentence(line))
    }

    async fn post_message(&self, post: Post<'_>) -> Result<Option<String>, SendError> {
        let Post { mut body, thread_id, transport, .. } = post;
        let root_id = thread_id.and_then(|id| id.parse::<i64>().ok());
        if let Some(root_id) = root_id {
            body["reply_parameters"] = json!({ "message_id": root_id, "allow_sending_without_reply": true });
        }
        let url = self.api_url.join_path(&[&format!("bot{}", resolve_secret(&self.token)?), "sendMessage"])?;
        let response = send_request(transport.http.post(url).json(&body)).await?;
        let json = response.parse_json();
        if let Some(chat_id) = json["parameters"]["migrate_to_chat_id"].as_i64() {
            return Err(SendError::DestinationRejected(format!("the group was migrated: set chat_id = {chat_id}")));
        }
        if json["description"].as_str().is_some_and(|description| description.contains("chat not found")) {
            return Err(SendError::DestinationRejected(
                "no such chat: check chat_id, and send the bot a message first".into(),
            ));
        }
        let mut response = response.with_retry_after(json["parameters"]["retry_after"].as_f64());
        if let Some(status) = parse_error_code(&json) {
            response.status = status;
        }
        if response.check_acknowledgement()?["ok"] != true {
            return Err(SendError::from_transient("the response is not from the Telegram Bot API: check `api_url`"));
        }
        Ok(root_id.or(json["result"]["message_id"].as_i64()).map(|id| id.to_string()))
    }
}

impl Telegram {
    fn build_html_body(&self, html: &str) -> Value {
        let ChatId(chat_id) = &self.chat_id;
        let chat_id = chat_id.parse::<i64>().map_or_else(|_| json!(chat_id), Value::from);
        json!({ "chat_id": chat_id, "text": html, "parse_mode": "HTML", "link_preview_options": { "is_disabled": true } })
    }
}

fn parse_error_code(json: &Value) -> Option<StatusCode> {
    StatusCode::from_u16(json["error_code"].as_u64()?.try_into().ok()?).ok()
}
