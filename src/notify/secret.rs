//! Configuration values that may be secrets. One that cannot be read fails a send, not the loading of the configuration.

use super::SendError;
use crate::util::secret::{Secret, SecretError};
use schemars::JsonSchema;
use serde::Deserialize;
use url::Url;

/// Messages stay queued until the configuration is fixed.
impl From<SecretError> for SendError {
    fn from(error: SecretError) -> Self {
        Self::from_transient(error)
    }
}

pub fn resolve_secret(secret: &Secret) -> Result<&str, SecretError> {
    secret.expose_value().map_err(SecretError::clone)
}

#[derive(Debug, thiserror::Error)]
#[error("expected a URL that starts with https:// or http://")]
pub struct InvalidUrl;

/// An http or https URL. As it may be a secret, it can also be given as `{ env = "NAME" }` or `{ file = "PATH" }`.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(try_from = "Secret")]
#[schemars(with = "Secret")]
pub struct Endpoint(Result<Url, SecretError>);

impl TryFrom<Secret> for Endpoint {
    type Error = InvalidUrl;

    fn try_from(secret: Secret) -> Result<Self, InvalidUrl> {
        match resolve_secret(&secret).map(Url::parse) {
            Ok(Ok(url)) if matches!(url.scheme(), "http" | "https") => Ok(Self(Ok(url))),
            Ok(_) => Err(InvalidUrl),
            Err(error) => Ok(Self(Err(error))),
        }
    }
}

impl Endpoint {
    pub fn from_static(url: &'static str) -> Self {
        Self(Ok(Url::parse(url).expect("the built-in URL is valid")))
    }

    pub fn get_url(&self) -> Result<Url, SecretError> {
        self.0.clone()
    }

    /// Appends percent-encoded `segments` to the URL's path.
    pub fn join_path(&self, segments: &[&str]) -> Result<Url, SecretError> {
        let mut url = self.get_url()?;
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(segments);
        }
        Ok(url)
    }
}
