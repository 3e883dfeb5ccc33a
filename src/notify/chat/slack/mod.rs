//! Slack, through an incoming webhook or as a bot.

mod interactive;

use super::channel_cache::ChannelCache;
use super::{Bot, ChatService, ChatSettingsError, ChatTarget, Post, count_utf16_units, parse_id};
use crate::notify::http::{Response, send_request};
use crate::notify::secret::{Endpoint, resolve_secret};
use crate::notify::{SendError, Transport};
use crate::render::{Document, Markup, parse_json_values};
use crate::util::secret::Secret;
use reqwest::header::CONTENT_TYPE;
use reqwest::{RequestBuilder, StatusCode};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use std::sync::Arc;
use std::time::Duration;

const MAX_BLOCKS: usize = 50;
const MAX_TOTAL_LENGTH: usize = 10_000;
const MAX_TEXT_LENGTH: usize = 3_000;

/// Slack, through an incoming webhook or as a bot.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Slack {
    /// An incoming webhook, which always posts to the channel selected at its creation.
    webhook_url: Option<Endpoint>,
    /// A bot token (`xoxb-…`), with `channel` or `direct`. A bot keeps each job's messages in one thread.
    token: Option<Secret>,
    /// An app-level token (`xapp-…`), which turns on commands and buttons. Without `channel`, it implies `direct`.
    app_token: Option<Secret>,
    /// The channel in which the bot posts: an id or `#name`.
    channel: Option<String>,
    /// Sends a direct message to each job's owner, looked up by mail address. Falls back to mail for an unknown user.
    #[serde(default)]
    direct: bool,
    /// The Web API. Default: `https://slack.com/api`.
    #[serde(default = "get_default_api_url")]
    api_url: Endpoint,
    #[serde(skip)]
    direct_channels: ChannelCache,
}

fn get_default_api_url() -> Endpoint {
    Endpoint::from_static("https://slack.com/api")
}

impl ChatService for Slack {
    const TEMPLATE: &str = "slack.mrkdwn.json";
    const SEND_INTERVAL: Duration = Duration::from_secs(1);

    fn get_target(&self) -> Result<ChatTarget<'_>, ChatSettingsError> {
        match (&self.webhook_url, &self.token, self.channel.as_deref(), self.is_direct()) {
            (Some(_), None, ..) if self.app_token.is_some() => {
                Err(ChatSettingsError::CommandsWithoutBot("`app_token`"))
            }
            (Some(url), None, None, false) => Ok(ChatTarget::from_url(url)),
            (Some(_), Some(_), ..) => Err(ChatSettingsError::Conflict("`webhook_url`", "`token`")),
            (Some(_), ..) => Err(ChatSettingsError::FixedChannel),
            (None, None, ..) => Err(ChatSettingsError::Missing("`webhook_url`, or a bot's `token` and a `channel`")),
            (None, Some(_), None, false) => Err(ChatSettingsError::MissingChannel),
            (None, Some(_), Some(_), true) => Err(ChatSettingsError::Conflict("`channel`", "`direct = true`")),
            (None, Some(token), channel, is_direct) => {
                let channel = channel.unwrap_or_default();
                Ok(ChatTarget { url: &self.api_url, secrets: vec![token], channel, is_direct })
            }
        }
    }

    fn build_body(&self, rendered: &str, document: &Document) -> Option<Value> {
        let blocks = parse_json_values(rendered).ok()?;
        let is_within_limits = blocks.len() <= MAX_BLOCKS
            && count_utf16_units(rendered) < MAX_TOTAL_LENGTH
            && blocks.iter().all(|block| find_max_string_length(block) <= MAX_TEXT_LENGTH);
        let mut body = self.build_plain_body(&document.title);
        body["blocks"] = blocks.into();
        is_within_limits.then_some(body)
    }

    fn build_plain_body(&self, line: &str) -> Value {
        json!({ "text": Markup::Mrkdwn.format_sentence(line), "parse": "none", "unfurl_links": false, "unfurl_media": false })
    }

    async fn post_message(&self, post: Post<'_>) -> Result<Option<String>, SendError> {
        let Post { mut body, user, linked_account, controls, thread_id, is_urgent, transport, .. } = post;
        if let Some(url) = &self.webhook_url {
            self.check_response(&send_request(transport.http.post(url.get_url()?).json(&body)).await?)?;
            return Ok(None);
        }
        body["channel"] = match (&self.channel, linked_account) {
            (Some(channel), _) => channel.clone(),
            (None, Some(account)) => self.open_conversation(account, transport).await?,
            (None, None) => self.direct_channels.get_or_fetch(user, self.find_conversation(user, transport)).await?,
        }
        .into();
        if let Some(controls) = controls {
            Self::add_buttons(&mut body, controls);
        }
        if let Some(thread_id) = thread_id {
            body["thread_ts"] = thread_id.into();
            body["reply_broadcast"] = is_urgent.into();
        }
        let message = self.call_method("chat.postMessage", &body, transport).await?;
        Ok(thread_id.map(String::from).or_else(|| parse_id(&message["ts"])))
    }

    fn into_bot(self: Arc<Self>) -> Option<Bot> {
        self.app_token.is_some().then_some(Bot::Slack(self))
    }

    fn get_command_secret(&self) -> Option<&Secret> {
        self.app_token.as_ref()
    }
}

impl Slack {
    fn is_direct(&self) -> bool {
        self.direct || (self.app_token.is_some() && self.channel.is_none())
    }

    /// Returns the direct channel of a Slack user id.
    pub async fn open_conversation(&self, account: &str, transport: &Transport) -> Result<String, SendError> {
        // No user name contains a colon.
        self.direct_channels
            .get_or_fetch(&format!("id:{account}"), self.request_conversation(account.into(), transport))
            .await
    }

    async fn find_conversation(&self, user: &str, transport: &Transport) -> Result<String, SendError> {
        let address = transport.addresses.get_user_address(user).ok_or(SendError::UserNotFound)?;
        let url = self.api_url.join_path(&["users.lookupByEmail"])?;
        let lookup = self.send_api_request(transport.http.get(url).query(&[("email", address)])).await?;
        self.request_conversation(lookup["user"]["id"].clone(), transport).await
    }

    async fn request_conversation(&self, account: Value, transport: &Transport) -> Result<String, SendError> {
        let arguments = json!({ "users": account });
        let conversation = self.call_method("conversations.open", &arguments, transport).await?;
        parse_id(&conversation["channel"]["id"]).ok_or(SendError::UserNotFound)
    }

    pub async fn call_method(
        &self,
        method: &str,
        arguments: &Value,
        transport: &Transport,
    ) -> Result<Value, SendError> {
        let request = transport.http.post(self.api_url.join_path(&[method])?);
        self.send_api_request(request.header(CONTENT_TYPE, "application/json; charset=utf-8").json(arguments)).await
    }

    async fn send_api_request(&self, request: RequestBuilder) -> Result<Value, SendError> {
        let token = self.token.as_ref().map(resolve_secret).transpose()?.unwrap_or_default();
        let json = self.check_response(&send_request(request.bearer_auth(token)).await?)?;
        if json["ok"] != true {
            return Err(SendError::from_transient("the response is not from the Slack API: check `api_url`"));
        }
        Ok(json)
    }

    fn check_response(&self, response: &Response) -> Result<Value, SendError> {
        let Some(code) = parse_error_code(response) else { return response.check_acknowledgement() };
        let reason = format!("Slack returned {code}");
        if response.status == StatusCode::TOO_MANY_REQUESTS || response.status.is_server_error() {
            return Err(response.build_retry(format!("HTTP {}: {reason}", response.status)));
        }
        Err(match code.as_str() {
            "ratelimited"
            | "rate_limited"
            | "service_unavailable"
            | "request_timeout"
            | "team_added_to_org"
            | "internal_error"
            | "fatal_error" => response.build_retry(reason),
            "invalid_payload"
            | "invalid_blocks"
            | "invalid_blocks_format"
            | "msg_blocks_too_long"
            | "msg_too_long"
            | "no_text"
            | "too_many_attachments"
            | "cannot_reply_to_message"
            | "message_not_found"
            | "thread_not_found"
            | "restricted_action_thread_locked"
            | "restricted_action_non_threadable_channel" => SendError::MessageRejected(reason),
            "users_not_found" | "user_not_found" | "user_disabled" | "user_not_visible" if self.is_direct() => {
                SendError::UserNotFound
            }
            "not_in_channel" => SendError::DestinationRejected(format!("{reason}: invite the bot to the channel")),
            "missing_scope" => SendError::DestinationRejected(format!(
                "{reason}: the bot needs chat:write, and for direct messages users:read, users:read.email and im:write"
            )),
            _ => SendError::DestinationRejected(reason),
        })
    }
}

/// The Web API returns the code in JSON, usually with HTTP 200. A webhook returns it as the entire body.
fn parse_error_code(response: &Response) -> Option<String> {
    let json = response.parse_json();
    let body = response.decode_text();
    let code = json["error"].as_str().unwrap_or(&body);
    let is_snake_case =
        code.len() <= 50 && code.contains('_') && code.bytes().all(|byte| byte == b'_' || byte.is_ascii_lowercase());
    if is_snake_case || code == "ratelimited" {
        return Some(code.into());
    }
    (json["ok"] == false).then(|| "an unspecified error".into())
}

fn find_max_string_length(value: &Value) -> usize {
    match value {
        Value::String(text) => count_utf16_units(text),
        Value::Array(values) => values.iter().map(find_max_string_length).max().unwrap_or(0),
        Value::Object(fields) => fields.values().map(find_max_string_length).max().unwrap_or(0),
        _ => 0,
    }
}
