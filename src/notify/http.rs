//! Sends one HTTP request and maps its response to a delivery result.

use super::SendError;
use crate::net::REQUEST_TIMEOUT;
use reqwest::header::RETRY_AFTER;
use reqwest::{RequestBuilder, StatusCode};
use serde_json::Value;
use std::borrow::Cow;
use std::time::Duration;

const MAX_BODY_BYTES: usize = 64 << 10;
const MAX_RETRY_AFTER: Duration = Duration::from_secs(24 * 3600);

/// Phrases in the errors that nginx, Apache and Go return for plain HTTP on a TLS port.
const WRONG_SCHEME_PHRASES: [&str; 3] = ["sent to HTTPS port", "SSL-enabled server port", "to an HTTPS server"];
/// The plain-text bodies with which chat webhooks acknowledge a message.
const ACKNOWLEDGEMENTS: [&str; 4] = ["", "ok", "1", "accepted"];

pub struct Response {
    pub status: StatusCode,
    body: Vec<u8>,
    retry_after: Option<Duration>,
}

pub async fn send_request(request: RequestBuilder) -> Result<Response, SendError> {
    let mut response = request.send().await.map_err(convert_error)?;
    let retry_after = response.headers().get(RETRY_AFTER).and_then(|value| parse_retry_after(value.to_str().ok()?));
    let mut body = Vec::new();
    while body.len() < MAX_BODY_BYTES
        && let Some(chunk) = response.chunk().await.map_err(convert_error)?
    {
        body.extend_from_slice(&chunk);
    }
    Ok(Response { status: response.status(), body, retry_after })
}

pub(super) fn convert_error(error: reqwest::Error) -> SendError {
    if error.is_timeout() {
        return SendError::from_transient(format!("no response within {} s", REQUEST_TIMEOUT.as_secs()));
    }
    let summary = if error.is_connect() { "cannot connect" } else { "the request failed" };
    SendError::from_transient(format!("{summary}: {}", anyhow::Error::new(error.without_url()).root_cause()))
}

/// Parses a number of seconds or an HTTP date.
fn parse_retry_after(value: &str) -> Option<Duration> {
    let parse_date = || {
        let date = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(value).ok()?;
        Some(date.duration_since(jiff::Timestamp::now()).as_secs_f64())
    };
    clamp_delay(value.trim().parse().ok().or_else(parse_date)?)
}

fn clamp_delay(seconds: f64) -> Option<Duration> {
    Some(Duration::try_from_secs_f64(seconds).ok()?.min(MAX_RETRY_AFTER))
}

impl Response {
    /// Returns `Null` if the body is not JSON.
    pub fn parse_json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    /// The text may echo a secret URL, so it must not be logged or stored.
    pub fn decode_text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(self.body.trim_ascii())
    }

    pub fn is_html(&self) -> bool {
        self.decode_text().trim_start_matches('\u{feff}').starts_with('<')
    }

    /// For services that put the retry delay in the body. The longer delay applies.
    pub fn with_retry_after(mut self, seconds: Option<f64>) -> Self {
        self.retry_after = self.retry_after.max(seconds.and_then(clamp_delay));
        self
    }

    pub fn build_retry(&self, reason: String) -> SendError {
        SendError::Transient { reason, retry_after: self.retry_after }
    }

    /// Applies the meaning that the status code has at most services.
    pub fn check_status(&self) -> Result<(), SendError> {
        if self.status.is_success() {
            return Ok(());
        }
        let status = format!("HTTP {}", self.status);
        Err(match self.status.as_u16() {
            300..400 => SendError::DestinationRejected(format!(
                "{status}: redirects are not followed, so configure the final URL"
            )),
            400..500 if WRONG_SCHEME_PHRASES.iter().any(|phrase| self.decode_text().contains(phrase)) => {
                SendError::DestinationRejected(format!(
                    "{status}: the port expects TLS, so the URL's scheme must be https://"
                ))
            }
            400 | 413 | 415 | 422 => SendError::MessageRejected(status),
            407..=409 | 423 | 425 | 429 | 500.. => self.build_retry(status),
            401 | 403 => SendError::DestinationRejected(format!(
                "{status}: the token or URL is invalid, or lacks permission to post"
            )),
            404 | 410 => {
                SendError::DestinationRejected(format!("{status}: the URL is wrong, or its target was deleted"))
            }
            _ => SendError::DestinationRejected(status),
        })
    }

    /// Checks a chat service's response and returns its JSON body. A 2xx status alone does not prove delivery: login
    /// portals and some gateways return errors with it.
    pub fn check_acknowledgement(&self) -> Result<Value, SendError> {
        let describe = |detail| format!("HTTP {}: {detail}: check the URL and the proxy", self.status);
        let html_reason = || describe("a web page answered instead of the service");
        match self.check_status() {
            Ok(()) if self.is_html() => return Err(SendError::from_transient(html_reason())),
            // A proxy's 413 is about the message, which a shorter one may avoid.
            Err(SendError::MessageRejected(_)) if self.is_html() && self.status != StatusCode::PAYLOAD_TOO_LARGE => {
                return Err(SendError::DestinationRejected(html_reason()));
            }
            result => result?,
        }
        let json = self.parse_json();
        let is_acknowledged = match &json {
            Value::Object(_) | Value::Array(_) => !is_error_object(&json),
            // A body that was truncated at MAX_BODY_BYTES does not parse.
            _ if self.body.len() >= MAX_BODY_BYTES => self.body.starts_with(b"{"),
            _ => ACKNOWLEDGEMENTS.iter().any(|text| self.decode_text().eq_ignore_ascii_case(text)),
        };
        if is_acknowledged { Ok(json) } else { Err(self.build_retry(describe("the body is not an acknowledgement"))) }
    }
}

fn is_error_object(json: &Value) -> bool {
    let has_error = ["error", "errcode"].iter().any(|key| json[key].is_string() || json[key].is_object());
    let has_error_status = json["status_code"].as_u64().is_some_and(|status| status >= 400);
    has_error || has_error_status || json["ok"] == false || json["success"] == false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        assert_eq!(parse_retry_after(" 1.5"), Some(Duration::from_millis(1500)));
        assert_eq!(parse_retry_after("Tue, 31 Dec 2999 23:59:59 GMT"), Some(MAX_RETRY_AFTER));
        assert_eq!(["-1", "NaN", "soon", "Wed, 21 Oct 2015 07:28:00 GMT"].map(parse_retry_after), [None; 4]);
    }

    #[test]
    fn status_200_needs_an_acknowledgement_in_the_body() {
        let is_acknowledged = |body: &str| {
            Response { status: StatusCode::OK, body: body.into(), retry_after: None }.check_acknowledgement().is_ok()
        };
        for body in ["", "ok\n", "1", r#"{"id": "x"}"#, r#"{"success": true, "error": null}"#] {
            assert!(is_acknowledged(body), "{body}");
        }
        for body in ["Access denied", "\u{feff}<html>", r#"{"error": {"code": 1}}"#, r#"{"success": false}"#] {
            assert!(!is_acknowledged(body), "{body}");
        }
    }
}
