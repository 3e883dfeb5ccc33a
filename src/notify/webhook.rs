//! Posts events as JSON, signed according to the Standard Webhooks specification.

use super::http::send_request;
use super::secret::{Endpoint, resolve_secret};
use super::{AddressBook, DeliveryMode, Envelope, Notifier, Receipt, SendError, Transport};
use crate::model::{Audience, Job, Recipient};
use crate::render::{Detail, Message, Renderer};
use crate::util::secret::{Secret, SecretError};
use crate::util::text::compute_fingerprint;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine};
use reqwest::header::{CONTENT_TYPE, HeaderValue};
use ring::hmac;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use url::Url;

/// POSTs `{"id", "title", "text", "events"}` to an HTTP endpoint, with one request for each event.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct WebhookSettings {
    /// The URL of the endpoint.
    url: Endpoint,
    /// The Standard Webhooks signing key: `whsec_` followed by the key in base64.
    secret: Option<SigningKey>,
}

#[derive(Debug, thiserror::Error)]
#[error("expected whsec_ followed by base64, as from: echo whsec_$(openssl rand -base64 32)")]
struct InvalidSigningKey;

/// `whsec_` followed by a key in base64.
#[derive(Deserialize, JsonSchema)]
#[serde(try_from = "Secret")]
#[schemars(with = "Secret")]
struct SigningKey(Result<hmac::Key, SecretError>);

impl TryFrom<Secret> for SigningKey {
    type Error = InvalidSigningKey;

    fn try_from(secret: Secret) -> Result<Self, Self::Error> {
        let decode =
            |text: &str| BASE64_STANDARD_NO_PAD.decode(text.trim_start_matches("whsec_").trim_end_matches('='));
        match resolve_secret(&secret).map(decode) {
            Ok(Ok(key)) if !key.is_empty() => Ok(Self(Ok(hmac::Key::new(hmac::HMAC_SHA256, &key)))),
            Ok(_) => Err(InvalidSigningKey),
            Err(error) => Ok(Self(Err(error))),
        }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(from = "WebhookSettings")]
#[schemars(inline)]
pub struct Webhook {
    settings: WebhookSettings,
    address: String,
    credential_id: String,
}

impl From<WebhookSettings> for Webhook {
    fn from(settings: WebhookSettings) -> Self {
        let url = settings.url.get_url().map_or_else(|error| error.to_string(), String::from);
        let credential_id = match &settings.secret {
            Some(SigningKey(Ok(key))) => compute_fingerprint(&[hmac::sign(key, b"credential id").as_ref()]),
            Some(SigningKey(Err(_))) | None => String::new(),
        };
        Self { address: format!("webhook:{}", compute_fingerprint(&[url.as_bytes()])), credential_id, settings }
    }
}

#[derive(Serialize)]
struct Payload<'a, Event> {
    id: &'a str,
    title: String,
    text: String,
    events: Vec<Event>,
    /// The number of events of a large digest that `text` counts and `events` omits.
    #[serde(skip_serializing_if = "Option::is_none")]
    omitted: Option<usize>,
}

fn build_payload(message: &Message, renderer: &Renderer) -> impl Serialize {
    // For a single event, `events` already contains the details.
    let detail = if message.events.len() == 1 { Detail::Short } else { Detail::Full };
    let document = renderer.render_document(message, detail.into());
    Payload {
        id: &message.id,
        text: document.to_plain_text(),
        title: document.title,
        events: message.events.iter().map(|event| event.to_json()).collect(),
        omitted: (message.omitted_count > 0).then_some(message.omitted_count),
    }
}

fn compute_signature(key: &hmac::Key, id: &str, timestamp: i64, body: &[u8]) -> String {
    let mut signer = hmac::Context::with_key(key);
    signer.update(format!("{id}.{timestamp}.").as_bytes());
    signer.update(body);
    format!("v1,{}", BASE64_STANDARD.encode(signer.sign()))
}

#[async_trait::async_trait]
impl Notifier for Webhook {
    fn resolve_recipients(&self, _: &Job, _: &AddressBook) -> Vec<Recipient> {
        vec![Recipient { address: self.address.clone(), target: String::new(), audience: Audience::Others }]
    }

    fn get_delivery_mode(&self) -> DeliveryMode {
        DeliveryMode::Machine
    }

    fn get_credential_id(&self) -> &str {
        &self.credential_id
    }

    fn list_urls(&self) -> Vec<Url> {
        self.settings.url.get_url().into_iter().collect()
    }

    fn list_secret_errors(&self) -> Vec<SecretError> {
        let key_error = self.settings.secret.as_ref().and_then(|key| key.0.clone().err());
        self.settings.url.get_url().err().into_iter().chain(key_error).collect()
    }

    fn render_preview(&self, message: &Message, renderer: &Renderer) -> String {
        serde_json::to_string_pretty(&build_payload(message, renderer)).unwrap_or_default() + "\n"
    }

    /// There is no plain-text fallback, because the receiver needs `events`.
    async fn send_message(
        &self,
        Envelope { message, .. }: Envelope<'_>,
        transport: &Transport,
    ) -> Result<Receipt, SendError> {
        let mut json = Vec::with_capacity(2048);
        serde_json::to_writer(&mut json, &build_payload(message, &transport.renderer))
            .map_err(|error| SendError::MessageRejected(error.to_string()))?;
        let mut request = transport
            .http
            .post(self.settings.url.get_url()?)
            .header(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        if let Some(SigningKey(key)) = &self.settings.secret {
            let now = jiff::Timestamp::now().as_second();
            request = request
                .header("webhook-id", &message.id)
                .header("webhook-timestamp", now)
                .header("webhook-signature", compute_signature(&key.clone()?, &message.id, now, &json));
        }
        send_request(request.body(json)).await?.check_status()?;
        Ok(Receipt::default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signature_matches_the_published_test_vector() {
        let key: SigningKey = serde_json::from_str(r#""whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw""#).unwrap();
        let signature =
            compute_signature(&key.0.unwrap(), "msg_p5jXN8AQM9LWM0D4loKWxJek", 1614265330, br#"{"test": 2432232314}"#);
        assert_eq!(signature, "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE=");
    }
}
