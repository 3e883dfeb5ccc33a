//! Push notifications through ntfy.

use super::{ChatService, ChatSettingsError, ChatTarget, Post};
use crate::notify::SendError;
use crate::notify::http::send_request;
use crate::notify::secret::{Endpoint, resolve_secret};
use crate::render::{Document, Tone};
use crate::util::secret::Secret;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use std::time::Duration;

/// The server converts a longer message to an attachment.
const MAX_MESSAGE_BYTES: usize = 4_000;
/// The server reads at most 8,192 bytes of JSON.
const MAX_JSON_BYTES: usize = 8_000;

/// Push notifications through ntfy.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Ntfy {
    /// The topic. On a public server anyone who knows it can read it, so make it hard to guess.
    topic: Secret,
    /// The server. Default: `https://ntfy.sh`.
    #[serde(default = "get_default_url")]
    url: Endpoint,
    /// An access token, for a protected topic.
    token: Option<Secret>,
}

fn get_default_url() -> Endpoint {
    Endpoint::from_static("https://ntfy.sh")
}

fn is_valid_topic(topic: &str) -> bool {
    (1..=64).contains(&topic.len()) && topic.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

impl ChatService for Ntfy {
    const TEMPLATE: &str = "ntfy.plain";
    const SEND_INTERVAL: Duration = Duration::from_secs(5);

    fn get_target(&self) -> Result<ChatTarget<'_>, ChatSettingsError> {
        if resolve_secret(&self.topic).is_ok_and(|topic| !is_valid_topic(topic)) {
            return Err(ChatSettingsError::InvalidTopic);
        }
        let secrets = [&self.topic].into_iter().chain(&self.token).collect();
        Ok(ChatTarget { secrets, ..ChatTarget::from_url(&self.url) })
    }

    fn build_body(&self, rendered: &str, document: &Document) -> Option<Value> {
        let (tag, priority) = match document.tone {
            Tone::Bad => ("red_circle", 4),
            Tone::Warning => ("orange_circle", 3),
            Tone::Good => ("green_circle", 3),
            Tone::Neutral => ("large_blue_circle", 3),
        };
        let title = document.title.replace('`', "");
        let body = json!({ "title": title, "message": rendered, "tags": [tag], "priority": priority });
        (rendered.len() <= MAX_MESSAGE_BYTES && body.to_string().len() <= MAX_JSON_BYTES).then_some(body)
    }

    fn build_plain_body(&self, line: &str) -> Value {
        json!({ "message": line })
    }

    async fn post_message(&self, Post { mut body, transport, .. }: Post<'_>) -> Result<Option<String>, SendError> {
        body["topic"] = resolve_secret(&self.topic)?.into();
        let mut request = transport.http.post(self.url.get_url()?).json(&body);
        if let Some(token) = &self.token {
            request = request.bearer_auth(resolve_secret(token)?);
        }
        send_request(request).await?.check_acknowledgement()?;
        Ok(None)
    }
}
