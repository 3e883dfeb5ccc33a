//! The parts of Slack's API that commands and buttons use.

use super::{MAX_BLOCKS, Slack};
use crate::notify::chat::{Button, ButtonAction, ChatService, Controls};
use crate::notify::http::send_request;
use crate::notify::secret::resolve_secret;
use crate::notify::{JsonSocket, SendError, Transport};
use crate::render::Markup;
use crate::util::text::truncate_text;
use serde_json::{Value, json};
use url::Url;

const BUTTONS_BLOCK_ID: &str = "jobherald";
const MAX_LABEL_LENGTH: usize = 75;
const RESPONSE_DOMAINS: [&str; 2] = [".slack.com", ".slack-gov.com"];

impl Slack {
    pub async fn open_socket(&self, transport: &Transport) -> Result<JsonSocket, SendError> {
        JsonSocket::connect(transport.http.get(self.fetch_socket_url(transport).await?)).await
    }

    /// The URL is a secret, and is valid for one connection.
    pub(in crate::notify) async fn fetch_socket_url(&self, transport: &Transport) -> Result<Url, SendError> {
        let token = self.app_token.as_ref().map(resolve_secret).transpose()?.unwrap_or_default();
        let endpoint = self.api_url.join_path(&["apps.connections.open"])?;
        let allows_plain_text = endpoint.scheme() == "http";
        let request = transport.http.post(endpoint).bearer_auth(token).header(reqwest::header::CONTENT_LENGTH, 0);
        let request = request.header(reqwest::header::CONTENT_TYPE, "application/x-www-form-urlencoded");
        let response = send_request(request).await?;
        let json =
            self.check_response(&response).map_err(|error| match (error, super::parse_error_code(&response)) {
                (SendError::DestinationRejected(_), Some(code)) => SendError::DestinationRejected(format!(
                    "Slack returned {code}: `app_token` must be an app-level token with the scope connections:write"
                )),
                (error, _) => error,
            })?;
        let url = json["url"].as_str().and_then(|url| Url::parse(url).ok());
        url.filter(|url| url.scheme() == "wss" || (url.scheme() == "ws" && allows_plain_text))
            .ok_or_else(|| SendError::from_transient("apps.connections.open returned no wss:// URL: check `api_url`"))
    }

    /// Returns a payload's `response_url` if it is on Slack's own hosts or has the origin of `api_url`.
    pub fn parse_response_url(&self, text: &str) -> Option<Url> {
        let url = Url::parse(text).ok().filter(|url| url.username().is_empty() && url.password().is_none())?;
        let is_slack = url.scheme() == "https"
            && url.port().is_none()
            && url.domain().is_some_and(|host| RESPONSE_DOMAINS.iter().any(|domain| host.ends_with(domain)));
        (is_slack || self.api_url.get_url().is_ok_and(|api_url| api_url.origin() == url.origin())).then_some(url)
    }

    pub async fn post_response(&self, url: &Url, body: &Value, transport: &Transport) -> Result<(), SendError> {
        self.check_response(&send_request(transport.http.post(url.clone()).json(body)).await?).map(drop)
    }

    /// Leaves a body without blocks, or with no room for another, as it is.
    pub fn add_buttons(body: &mut Value, controls: &Controls) {
        let elements: Vec<_> = controls.buttons.iter().map(|button| build_button(button, &controls.value)).collect();
        if let Some(blocks) = body.get_mut("blocks").and_then(Value::as_array_mut)
            && blocks.len() < MAX_BLOCKS
            && !elements.is_empty()
        {
            blocks.push(json!({ "type": "actions", "block_id": BUTTONS_BLOCK_ID, "elements": elements }));
        }
    }

    /// Returns the body of `message`, as a click's payload has it, with `result` in place of the button `action`.
    pub fn replace_button(&self, message: &Value, action: ButtonAction, result: &str) -> Value {
        let create_section =
            |text: &str| json!({ "type": "section", "text": { "type": "mrkdwn", "verbatim": true, "text": text } });
        let mut blocks: Vec<Value> = match message["blocks"].as_array() {
            Some(blocks) => blocks.clone(),
            None => message["text"].as_str().filter(|text| !text.is_empty()).map(create_section).into_iter().collect(),
        };
        let is_retained = |button: &Value| {
            let other = button["action_id"].as_str().and_then(|id| id.parse().ok());
            other.is_some_and(|other| !action.removes_button(other))
        };
        let mut button_blocks: Vec<_> = blocks.extract_if(.., |block| block["block_id"] == BUTTONS_BLOCK_ID).collect();
        button_blocks.retain_mut(|block| {
            block["elements"].as_array_mut().is_some_and(|buttons| {
                buttons.retain(is_retained);
                !buttons.is_empty()
            })
        });
        blocks.push(create_section(&Markup::Mrkdwn.format_sentence(result)));
        blocks.extend(button_blocks);
        blocks.truncate(MAX_BLOCKS);
        json!({ "text": self.build_plain_body(result)["text"], "parse": "none", "blocks": blocks })
    }
}

fn build_button(button: &Button, value: &str) -> Value {
    let create_text = |text: &str| json!({ "type": "plain_text", "text": text, "emoji": false });
    let label = create_text(&truncate_text(&button.label.replace('`', ""), MAX_LABEL_LENGTH));
    let mut element =
        json!({ "type": "button", "action_id": <&str>::from(button.action), "text": label, "value": value });
    match button.action {
        ButtonAction::Rerun | ButtonAction::Confirm => element["style"] = "primary".into(),
        ButtonAction::Cancel => {
            element["style"] = "danger".into();
            element["confirm"] = json!({
                "title": create_text("Cancel the job?"),
                "text": create_text("Its unsaved work is lost."),
                "confirm": create_text("Cancel job"),
                "deny": create_text("Keep job"),
            });
        }
        ButtonAction::Mute | ButtonAction::Dismiss => {}
    }
    element
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_slack() -> Slack {
        toml::from_str("token = 't'\napp_token = 'a'\napi_url = 'http://127.0.0.1:8000/api'").unwrap()
    }

    #[test]
    fn response_url_must_be_on_slack_or_the_api_origin() {
        let slack = create_slack();
        for url in ["https://hooks.slack.com/commands/1", "http://127.0.0.1:8000/response/1"] {
            assert!(slack.parse_response_url(url).is_some(), "{url}");
        }
        for url in [
            "http://hooks.slack.com/1",
            "https://hooks.slack.com:8443/1",
            "https://hooks.slack.com.example.org/1",
            "https://notslack.com/1",
            "https://hooks.slack.com@example.org/1",
            "http://127.0.0.1:8001/1",
            "",
        ] {
            assert_eq!(slack.parse_response_url(url), None, "{url}");
        }
    }

    #[test]
    fn result_replaces_the_used_button() {
        let buttons = [ButtonAction::Rerun, ButtonAction::Mute].map(|action| Button { action, label: "x".into() });
        let mut message = json!({ "blocks": [{ "type": "divider" }] });
        Slack::add_buttons(&mut message, &Controls { value: "v".into(), buttons: buttons.into() });
        let muted = create_slack().replace_button(&message, ButtonAction::Mute, "Muted `<a>`");
        assert_eq!(muted["blocks"][1]["text"]["text"], "Muted `&lt;a&gt;`");
        assert_eq!(muted["blocks"][2]["elements"], json!([message["blocks"][1]["elements"][0]]));
        let requeued = create_slack().replace_button(&message, ButtonAction::Rerun, "Requeued");
        assert_eq!(requeued["blocks"].as_array().unwrap().len(), 2);
    }
}
