//! Posts through a Mattermost incoming webhook.

use crate::notify::chat::Post;
use crate::notify::http::{Response, send_request};
use crate::notify::secret::Endpoint;
use crate::notify::{SendError, Transport};
use crate::util::text::quote_code;
use reqwest::StatusCode;
use serde_json::json;

/// Channel names cannot contain spaces, so a post to this one is never stored.
const PROBE_CHANNEL: &str = "jobherald webhook probe";

// Older servers return these error ids. Recent ones use a single id for all errors.
const UNKNOWN_WEBHOOK: &str = "web.incoming_webhook.invalid.app_error";
const UNKNOWN_USER: &str = "web.incoming_webhook.user.app_error";
const CHANNEL_LOCKED: &str = "web.incoming_webhook.channel_locked.app_error";

pub async fn post_to_channel(
    url: &Endpoint,
    channel: Option<&str>,
    text: &str,
    post: &Post<'_>,
) -> Result<(), SendError> {
    check_response(&send_post(url, channel, text, post.transport).await?)
}

/// Returns [`SendError::UserNotFound`] for an error that concerns only this user, and [`SendError::DestinationRejected`] for an invalid webhook.
pub async fn post_direct_message(url: &Endpoint, text: &str, post: &Post<'_>) -> Result<(), SendError> {
    let channel = format!("@{}", post.user.to_lowercase());
    let response = send_post(url, Some(&channel), text, post.transport).await?;
    // A proxy's error is not about the user.
    if response.is_html() {
        return check_response(&response);
    }
    let json = response.parse_json();
    match (response.status, json["id"].as_str()) {
        (StatusCode::BAD_REQUEST, Some(UNKNOWN_WEBHOOK)) => Err(build_unknown_webhook_error()),
        (StatusCode::BAD_REQUEST, Some(UNKNOWN_USER)) => Err(SendError::UserNotFound),
        (StatusCode::BAD_REQUEST, _) if post.is_plain => {
            check_webhook_exists(url, post.transport).await?;
            Err(SendError::UserNotFound)
        }
        (StatusCode::FORBIDDEN, Some(CHANNEL_LOCKED)) => Err(SendError::DestinationRejected(
            "HTTP 403: the webhook is locked to its channel, so it cannot send direct messages".into(),
        )),
        // With 403, the unknown user is the webhook's owner.
        (StatusCode::FORBIDDEN, id) if json.is_object() && id != Some(UNKNOWN_USER) => {
            tracing::warn!(
                "Mattermost refused a direct message to {} with HTTP 403: the user shares no team with the webhook's \
                 owner, or the webhook is locked to its channel",
                quote_code(post.user)
            );
            Err(SendError::UserNotFound)
        }
        _ => check_response(&response),
    }
}

/// An unknown webhook and an unknown user both produce HTTP 400. A valid webhook returns 404 for an unknown channel.
async fn check_webhook_exists(url: &Endpoint, transport: &Transport) -> Result<(), SendError> {
    let response = send_post(url, Some(PROBE_CHANNEL), PROBE_CHANNEL, transport).await?;
    match response.status {
        StatusCode::NOT_FOUND if !response.is_html() => Ok(()),
        StatusCode::BAD_REQUEST if !response.is_html() => Err(build_unknown_webhook_error()),
        _ => check_response(&response),
    }
}

fn build_unknown_webhook_error() -> SendError {
    SendError::DestinationRejected(
        "HTTP 400: the webhook does not exist: it was deleted, or `webhook_url` is wrong".into(),
    )
}

async fn send_post(
    url: &Endpoint,
    channel: Option<&str>,
    text: &str,
    transport: &Transport,
) -> Result<Response, SendError> {
    let mut body = json!({ "text": escape_slack_markup(text) });
    if let Some(channel) = channel {
        body["channel"] = channel.into();
    }
    send_request(transport.http.post(url.get_url()?).json(&body)).await
}

fn check_response(response: &Response) -> Result<(), SendError> {
    if response.status == StatusCode::NOT_IMPLEMENTED {
        return Err(SendError::DestinationRejected("HTTP 501: incoming webhooks are disabled on this server".into()));
    }
    response.check_acknowledgement().map(drop)
}

/// A webhook converts Slack's `<!channel>`, `<@id>` and `<url|label>` to mentions and links, even inside code.
fn escape_slack_markup(text: &str) -> String {
    let last_pipe_index = text.rfind('>').and_then(|end| text[..end].rfind('|')).unwrap_or(0);
    let starts_markup = |index: usize| index < last_pipe_index || text[index + 1..].starts_with(['!', '@']);
    text.char_indices()
        .map(|(index, character)| if character == '<' && starts_markup(index) { '‹' } else { character })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_markup_that_a_webhook_converts_is_escaped() {
        assert_eq!(escape_slack_markup("`<!all>` `<a` `|b>` in <module>"), "`‹!all>` `‹a` `|b>` in <module>");
        assert_eq!(escape_slack_markup("x < y, <@me>"), "x < y, ‹@me>");
    }
}
