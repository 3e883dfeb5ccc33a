//! Matrix, in an unencrypted room.

use super::{ChatService, ChatSettingsError, ChatTarget, Post, require_id};
use crate::notify::SendError;
use crate::notify::http::send_request;
use crate::notify::secret::{Endpoint, resolve_secret};
use crate::render::Document;
use crate::util::secret::Secret;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use std::time::Duration;

/// An event is limited to 65,536 bytes, including the fields that the server adds.
const MAX_BODY_BYTES: usize = 60_000;

/// Matrix, in an unencrypted room.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Matrix {
    /// The URL of the homeserver.
    url: Endpoint,
    /// The access token of an account that has joined the room.
    token: Secret,
    /// The room's id, which starts with `!`.
    room: String,
}

impl ChatService for Matrix {
    const TEMPLATE: &str = "matrix.html";
    const SEND_INTERVAL: Duration = Duration::from_secs(5);

    fn get_target(&self) -> Result<ChatTarget<'_>, ChatSettingsError> {
        if !self.room.starts_with('!') {
            return Err(ChatSettingsError::InvalidRoom);
        }
        Ok(ChatTarget { secrets: vec![&self.token], channel: &self.room, ..ChatTarget::from_url(&self.url) })
    }

    fn build_body(&self, rendered: &str, document: &Document) -> Option<Value> {
        let mut body = self.build_plain_body(document.to_plain_text().trim_end());
        body["format"] = "org.matrix.custom.html".into();
        body["formatted_body"] = rendered.into();
        (body.to_string().len() <= MAX_BODY_BYTES).then_some(body)
    }

    /// `m.notice` would trigger no notification. An empty `m.mentions` disables mention detection in the text.
    fn build_plain_body(&self, line: &str) -> Value {
        json!({ "msgtype": "m.text", "body": line, "m.mentions": {} })
    }

    async fn post_message(&self, post: Post<'_>) -> Result<Option<String>, SendError> {
        let Post { mut body, idempotency_key, thread_id, is_urgent, transport, .. } = post;
        if let Some(root_id) = thread_id {
            let parent = json!({ "event_id": root_id });
            // A reply outside the thread appears in the room's timeline and still links to the root message.
            body["m.relates_to"] = if is_urgent {
                json!({ "m.in_reply_to": parent })
            } else {
                json!({ "rel_type": "m.thread", "event_id": root_id, "is_falling_back": true, "m.in_reply_to": parent })
            };
        }
        let path = ["_matrix", "client", "v3", "rooms", &self.room, "send", "m.room.message", idempotency_key];
        let request = transport.http.put(self.url.join_path(&path)?).bearer_auth(resolve_secret(&self.token)?);
        let response = send_request(request.json(&body)).await?;
        let retry_after = response.parse_json()["retry_after_ms"].as_f64().map(|milliseconds| milliseconds / 1000.0);
        let event_id = require_id(&response.with_retry_after(retry_after).check_acknowledgement()?["event_id"])?;
        Ok(Some(thread_id.map_or(event_id, String::from)))
    }
}
