//! Microsoft Teams, through a Workflows webhook.

use super::{ChatService, ChatSettingsError, ChatTarget, Post};
use crate::notify::SendError;
use crate::notify::http::send_request;
use crate::notify::secret::Endpoint;
use crate::render::{Document, parse_json_values};
use reqwest::StatusCode;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use std::time::Duration;

/// The limit is 28 KB, including the envelope that Teams adds.
const MAX_CARD_BYTES: usize = 19_000;

/// Microsoft Teams, through a Workflows webhook.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Teams {
    /// The URL, including its query string, of a workflow that posts webhook alerts to a channel or chat.
    webhook_url: Endpoint,
}

impl ChatService for Teams {
    const TEMPLATE: &str = "teams.json";
    const SEND_INTERVAL: Duration = Duration::from_millis(500);

    fn get_target(&self) -> Result<ChatTarget<'_>, ChatSettingsError> {
        Ok(ChatTarget::from_url(&self.webhook_url))
    }

    fn build_body(&self, rendered: &str, _: &Document) -> Option<Value> {
        if rendered.len() > MAX_CARD_BYTES {
            return None;
        }
        parse_json_values(rendered).ok().map(build_card)
    }

    fn build_plain_body(&self, line: &str) -> Value {
        build_card(vec![json!({ "type": "RichTextBlock", "inlines": [{ "type": "TextRun", "text": line }] })])
    }

    async fn post_message(&self, post: Post<'_>) -> Result<Option<String>, SendError> {
        let mut response = send_request(post.transport.http.post(self.webhook_url.get_url()?).json(&post.body)).await?;
        if let Some(status) = parse_upstream_status(&response.decode_text()) {
            response.status = status;
        }
        response.check_acknowledgement()?;
        Ok(None)
    }
}

/// A connector URL returns HTTP 200 on failure, with the upstream status in the body.
fn parse_upstream_status(body: &str) -> Option<StatusCode> {
    let (_, rest) = body.split_once("returned HTTP error ")?;
    rest.get(..3)?.parse().ok()
}

fn build_card(elements: Vec<Value>) -> Value {
    let card = json!({ "type": "AdaptiveCard", "version": "1.4", "msteams": { "width": "Full" }, "body": elements });
    let attachment = json!({ "contentType": "application/vnd.microsoft.card.adaptive", "content": card });
    json!({ "type": "message", "attachments": [attachment] })
}
