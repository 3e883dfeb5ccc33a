//! Sends a reply where only the request's sender sees it, and replaces a used button with its public result.

use super::SlackClient;
use super::payload::{Origin, SlackRequest};
use crate::chat::reply::Reply;
use crate::chat::request::{Conversation, Input};
use crate::notify::{SendError, Slack};
use crate::render::Renderer;
use serde_json::{Value, json};

pub struct SlackConversation {
    pub(super) client: SlackClient,
    pub(super) request: SlackRequest,
}

#[async_trait::async_trait]
impl Conversation for SlackConversation {
    async fn read_input(&mut self) -> Option<Input> {
        Some(self.request.input.clone())
    }

    async fn send_reply(&self, reply: &Reply, renderer: &Renderer) -> Result<(), SendError> {
        let mut body = reply.render_body(&self.client.connection.bot, renderer);
        if let Some(controls) = &reply.controls {
            Slack::add_buttons(&mut body, controls);
        }
        let is_complete = match (&self.request.origin, &self.request.input, reply.get_public_result()) {
            (Origin::Button { is_ephemeral: true, .. }, _, Some(_)) => self.replace_original(&body).await.is_ok(),
            (Origin::Button { message, ts, .. }, Input::Click { action, .. }, Some(result)) if !message.is_null() => {
                let updated = self.client.slack.replace_button(message, *action, result);
                self.update_message(&updated, ts.as_deref()).await.is_ok() && !reply.has_private_text()
            }
            _ => false,
        };
        if is_complete { Ok(()) } else { self.send_privately(&body).await }
    }
}

impl SlackConversation {
    async fn update_message(&self, body: &Value, ts: Option<&str>) -> Result<(), SendError> {
        if let Some((channel, ts)) = self.request.channel_id.as_ref().zip(ts)
            && self
                .call_method("chat.update", body, json!({ "channel": channel, "ts": ts, "parse": "none" }))
                .await
                .is_ok()
        {
            return Ok(());
        }
        self.replace_original(body).await
    }

    async fn replace_original(&self, body: &Value) -> Result<(), SendError> {
        self.post_response(body, json!({ "replace_original": true })).await
    }

    async fn send_privately(&self, body: &Value) -> Result<(), SendError> {
        let SlackRequest { user_id, channel_id, origin, .. } = &self.request;
        if let (Origin::DirectMessage { thread_ts }, Some(channel)) = (origin, channel_id) {
            return self.post_message(body, channel, thread_ts.as_deref()).await;
        }
        if self.post_response(body, json!({ "response_type": "ephemeral", "replace_original": false })).await.is_ok() {
            return Ok(());
        }
        // This fails in a channel that the bot has not joined.
        if let Some(channel) = channel_id
            && self
                .call_method(
                    "chat.postEphemeral",
                    body,
                    json!({ "channel": channel, "user": user_id, "parse": "none" }),
                )
                .await
                .is_ok()
        {
            return Ok(());
        }
        let channel = self.client.slack.open_conversation(user_id, &self.client.connection.transport).await?;
        self.post_message(body, &channel, None).await
    }

    async fn post_message(&self, body: &Value, channel: &str, thread_ts: Option<&str>) -> Result<(), SendError> {
        let mut arguments = body.clone();
        arguments["channel"] = channel.into();
        if let Some(thread_ts) = thread_ts {
            arguments["thread_ts"] = thread_ts.into();
        }
        self.call_method("chat.postMessage", body, arguments).await
    }

    async fn post_response(&self, body: &Value, arguments: Value) -> Result<(), SendError> {
        let SlackClient { slack, connection } = &self.client;
        let url = self.request.response_url.as_deref().and_then(|url| slack.parse_response_url(url));
        let url = url
            .ok_or_else(|| SendError::DestinationRejected("`response_url` is absent or not on Slack's hosts".into()))?;
        slack.post_response(&url, &add_content(arguments, body), &connection.transport).await
    }

    async fn call_method(&self, method: &str, body: &Value, arguments: Value) -> Result<(), SendError> {
        let SlackClient { slack, connection } = &self.client;
        slack.call_method(method, &add_content(arguments, body), &connection.transport).await.map(drop)
    }
}

/// The other fields of `body` are valid only for `chat.postMessage`.
fn add_content(mut arguments: Value, body: &Value) -> Value {
    for key in ["text", "blocks"] {
        if let Some(value) = body.get(key) {
            arguments[key] = value.clone();
        }
    }
    arguments
}
