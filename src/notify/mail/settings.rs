//! The `[smtp]` table.

use super::addresses::is_domain;
use crate::notify::resolve_secret;
use crate::util::secret::{Secret, SecretError};
use crate::util::values::List;
use base64::prelude::{BASE64_STANDARD, Engine};
use lettre::message::Mailbox;
use lettre::transport::smtp::authentication::Credentials;
use percent_encoding::percent_decode_str;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de};
use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use url::Url;

#[derive(Debug, thiserror::Error)]
pub enum SmtpSettingsError {
    #[error("give `url` or `sendmail`, not both")]
    UrlAndSendmail,
    #[error("`user` needs a `password`")]
    MissingPassword,
    #[error("`password` needs a `user`")]
    MissingUser,
    #[error("`user` and `password` need the `url` of a relay")]
    MissingUrl,
    #[error("expected smtp://host[:port], smtp://host[:port]?tls=required or smtps://host[:port]")]
    InvalidUrl,
    #[error("expected an address, such as \"HPC <hpc@example.org>\"")]
    InvalidSender,
    #[error("expected a domain, such as \"example.org\"")]
    InvalidDomain,
}

/// How mail is sent and addressed.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, remote = "Self")]
#[schemars(rename = "Smtp")]
pub struct SmtpSettings {
    /// The relay: `smtp://host`, `smtp://host?tls=required` for STARTTLS, or `smtps://host`. Default: the local sendmail.
    url: Option<RelayUrl>,
    /// The sender, such as `HPC <hpc@example.org>`. Default: the user who runs jobherald.
    pub(super) from: Option<SenderMailbox>,
    /// The domain that is appended to a bare user name.
    pub(super) domain: Option<Domain>,
    /// The user name for the relay. Credentials are sent only over TLS or to a loopback address.
    user: Option<String>,
    /// The password of `user`.
    password: Option<Secret>,
    /// The name sent in EHLO. Default: the host's fully qualified name, or its IP address if it has none.
    pub(super) hello_name: Option<Domain>,
    /// The path of sendmail. Default: the first on `PATH`, in `/usr/sbin` or in `/usr/lib`.
    pub sendmail: Option<PathBuf>,
    /// Restricts users' mail to `domain`, these domains and their subdomains. Default: no restriction.
    allow_domains: Option<List<Domain>>,
    /// A file of users whose address is not `user@domain`: a user name and an address on each line.
    pub addresses: Option<PathBuf>,
}

impl<'de> Deserialize<'de> for SmtpSettings {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let smtp = Self::deserialize(deserializer)?;
        let error = match (&smtp.url, &smtp.user, &smtp.password) {
            (Some(_), ..) if smtp.sendmail.is_some() => SmtpSettingsError::UrlAndSendmail,
            (_, Some(_), None) => SmtpSettingsError::MissingPassword,
            (_, None, Some(_)) => SmtpSettingsError::MissingUser,
            (None, Some(_), _) => SmtpSettingsError::MissingUrl,
            _ => return Ok(smtp),
        };
        Err(de::Error::custom(error))
    }
}

impl SmtpSettings {
    /// See [`crate::notify::Notifier::list_secret_errors`].
    pub fn list_secret_errors(&self) -> Vec<SecretError> {
        self.resolve_relay().err().into_iter().collect()
    }

    pub fn has_relay(&self) -> bool {
        self.url.is_some()
    }

    /// Returns the domains to which users may have mail sent, or `None` if there is no restriction.
    pub fn get_allowed_domains(&self) -> Option<Vec<String>> {
        Some(self.domain.iter().chain(self.allow_domains.as_deref()?).map(|domain| domain.0.clone()).collect())
    }

    /// Returns `None` if mail goes to sendmail.
    pub(super) fn resolve_relay(&self) -> Result<Option<RelaySettings>, SecretError> {
        let Some(RelayUrl(relay)) = &self.url else { return Ok(None) };
        let mut relay = relay.clone()?;
        if let (Some(user), Some(password)) = (&self.user, &self.password) {
            relay.login = Some(Login { user: user.clone(), password: resolve_secret(password)?.into() });
        }
        if relay.login.is_some() && matches!(relay.tls, TlsMode::Disabled | TlsMode::Opportunistic) {
            relay.tls = if relay.is_loopback() { TlsMode::Opportunistic } else { TlsMode::Required };
        }
        Ok(Some(relay))
    }
}

#[derive(Clone, Debug)]
pub struct RelaySettings {
    pub host: String,
    pub port: u16,
    pub tls: TlsMode,
    pub login: Option<Login>,
}

impl RelaySettings {
    fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TlsMode {
    Disabled,
    /// STARTTLS if the relay offers it.
    Opportunistic,
    /// STARTTLS.
    Required,
    /// TLS from the first byte.
    Implicit,
}

#[derive(Clone)]
pub struct Login {
    user: String,
    password: String,
}

impl Login {
    pub fn to_credentials(&self) -> Credentials {
        Credentials::new(self.user.clone(), self.password.clone())
    }

    /// Removes the password from `text`, in clear and as encoded by `AUTH PLAIN` and `AUTH LOGIN`.
    pub fn redact_password(&self, mut text: String) -> String {
        if self.password.is_empty() {
            return text;
        }
        let auth_plain = BASE64_STANDARD.encode(format!("\0{}\0{}", self.user, self.password));
        for secret in [&auth_plain, &BASE64_STANDARD.encode(&self.password), &self.password] {
            text = text.replace(secret, "[secret]");
        }
        text
    }
}

impl fmt::Debug for Login {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("Login").finish_non_exhaustive()
    }
}

/// `smtp://host`, `smtp://host?tls=required` or `smtps://host`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "Secret")]
#[schemars(with = "Secret")]
struct RelayUrl(Result<RelaySettings, SecretError>);

impl TryFrom<Secret> for RelayUrl {
    type Error = SmtpSettingsError;

    fn try_from(secret: Secret) -> Result<Self, Self::Error> {
        match resolve_secret(&secret) {
            Ok(text) => Ok(Self(Ok(parse_relay_url(text).ok_or(SmtpSettingsError::InvalidUrl)?))),
            Err(error) => Ok(Self(Err(error))),
        }
    }
}

fn parse_relay_url(text: &str) -> Option<RelaySettings> {
    let url = Url::parse(text).ok().filter(|url| url.path().len() <= 1 && url.fragment().is_none())?;
    let (tls, default_port) = match (url.scheme(), url.query()) {
        ("smtp", None) => (TlsMode::Disabled, 25),
        ("smtp", Some("tls=opportunistic")) => (TlsMode::Opportunistic, 587),
        ("smtp", Some("tls=required")) => (TlsMode::Required, 587),
        ("smtps", None) => (TlsMode::Implicit, 465),
        _ => return None,
    };
    let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    Some(RelaySettings {
        host: url.host_str()?.trim_matches(['[', ']']).to_lowercase(),
        port: url.port().unwrap_or(default_port),
        tls,
        login: url.password().map(|password| Login { user: decode(url.username()), password: decode(password) }),
    })
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub struct SenderMailbox(pub Mailbox);

impl TryFrom<String> for SenderMailbox {
    type Error = SmtpSettingsError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.trim().parse().map(Self).map_err(|_| SmtpSettingsError::InvalidSender)
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(inline)]
pub struct Domain(pub String);

impl TryFrom<String> for Domain {
    type Error = SmtpSettingsError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let domain = text.trim().trim_start_matches('@').to_ascii_lowercase();
        if is_domain(&domain) { Ok(Self(domain)) } else { Err(SmtpSettingsError::InvalidDomain) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_tls_mode(table: &str) -> TlsMode {
        toml::from_str::<SmtpSettings>(table).unwrap().resolve_relay().unwrap().unwrap().tls
    }

    #[test]
    fn credentials_require_tls_except_on_loopback() {
        assert_eq!(parse_tls_mode("url = 'smtp://relay.example.org'"), TlsMode::Disabled);
        assert_eq!(parse_tls_mode("url = 'smtp://relay.example.org'\nuser = 'a'\npassword = 'b'"), TlsMode::Required);
        assert_eq!(parse_tls_mode("url = 'smtp://a:b@relay.example.org?tls=opportunistic'"), TlsMode::Required);
        assert_eq!(parse_tls_mode("url = 'smtps://a:b@relay.example.org'"), TlsMode::Implicit);
        assert_eq!(parse_tls_mode("url = 'smtp://a:b@[::1]:2525'"), TlsMode::Opportunistic);
    }

    #[test]
    fn password_is_redacted_in_clear_and_encoded_form() {
        let login = Login { user: "al".into(), password: "hunter2".into() };
        let redacted = login.redact_password("hunter2 aHVudGVyMg== AGFsAGh1bnRlcjI=".into());
        assert_eq!(redacted, "[secret] [secret] [secret]");
    }
}
