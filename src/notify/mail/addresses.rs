//! Resolves user names and `--mail-user` values to mail addresses.

use super::SmtpSettings;
use crate::model::Recipient;
use crate::util::text::quote_code;
use anyhow::Context;
use foldhash::{HashMap, HashSet};
use schemars::JsonSchema;
use serde::Deserialize;
use std::str::FromStr;

/// The domain of users' addresses if `smtp.domain` is not set.
pub const LOCAL_DOMAIN: &str = "localhost";
const KEY_PREFIX: &str = "mail:";

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum AddressError {
    #[error("{} is not a mail address or a user name", quote_code(.0))]
    Invalid(String),
    #[error("line {line_number} should be a user name and then one address, as in: alice a.smith@example.org")]
    MalformedLine { line_number: usize },
    #[error("line {line_number} assigns {user} a second address")]
    DuplicateUser { line_number: usize, user: String },
}

/// A mail address or a user name.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(inline)]
pub struct AddressOrUser(String);

impl FromStr for AddressOrUser {
    type Err = AddressError;

    /// Stricter than RFC 5321, which allows `|command@…`, `/file@…` and `-option@…`.
    fn from_str(input: &str) -> Result<Self, AddressError> {
        let text = input.trim().trim_start_matches("mailto:");
        let text = text.strip_prefix('<').and_then(|text| text.strip_suffix('>')).unwrap_or(text);
        let (local_part, domain) = text.split_once('@').unwrap_or((text, LOCAL_DOMAIN));
        let is_safe = !local_part.starts_with('-')
            && local_part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._+'-".contains(&byte));
        if is_safe && is_domain(domain) && lettre::Address::new(local_part, domain).is_ok() {
            Ok(Self(text.into()))
        } else {
            Err(AddressError::Invalid(input.into()))
        }
    }
}

impl TryFrom<String> for AddressOrUser {
    type Error = AddressError;

    fn try_from(input: String) -> Result<Self, AddressError> {
        input.parse()
    }
}

pub fn is_domain(domain: &str) -> bool {
    let is_label =
        |label: &str| !label.is_empty() && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    domain.split('.').all(is_label)
}

/// Whether `address` is local, or in one of `domains` or their subdomains. `None` allows every domain.
pub fn is_in_domains(address: &str, domains: Option<&[String]>) -> bool {
    let domain = address.rsplit('@').next().unwrap_or_default().to_ascii_lowercase();
    let is_within = |allowed: &String| {
        let prefix = domain.strip_suffix(&allowed.to_ascii_lowercase());
        prefix.is_some_and(|prefix| prefix.is_empty() || prefix.ends_with('.'))
    };
    domain == LOCAL_DOMAIN || domains.is_none_or(|domains| domains.iter().any(is_within))
}

/// Returns the [`Recipient::address`] of a mail address.
pub fn build_destination_key(address: &str) -> String {
    [KEY_PREFIX, &address.to_ascii_lowercase()].concat()
}

/// Resolves user names and `--mail-user` values to mail addresses.
pub struct AddressBook {
    domain: String,
    allow_domains: Option<Vec<String>>,
    /// The content of the `smtp.addresses` file.
    addresses_by_user: HashMap<String, String>,
    /// The destination key of each address in that file. These are exempt from `allow_domains`.
    allow_listed_keys: HashSet<String>,
}

impl AddressBook {
    /// Reads the `smtp.addresses` file, if one is configured.
    pub fn from_settings(smtp: &SmtpSettings) -> anyhow::Result<Self> {
        let mut addresses_by_user = HashMap::default();
        if let Some(path) = &smtp.addresses {
            let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
            addresses_by_user = parse_address_file(&text).with_context(|| path.display().to_string())?;
        }
        Ok(Self {
            domain: smtp.domain.as_ref().map_or(LOCAL_DOMAIN, |domain| &domain.0).into(),
            allow_domains: smtp.get_allowed_domains(),
            allow_listed_keys: addresses_by_user.values().map(|address| build_destination_key(address)).collect(),
            addresses_by_user,
        })
    }

    /// Whether users may have mail sent to `recipient`. Always true for a destination that is not a mail address.
    pub fn is_recipient_allowed(&self, recipient: &Recipient) -> bool {
        let is_mail = recipient.address.starts_with(KEY_PREFIX);
        !is_mail
            || self.allow_listed_keys.contains(&recipient.address)
            || is_in_domains(&recipient.target, self.allow_domains.as_deref())
    }

    /// Returns the address of `user`. With some directory services, a user name is already an address.
    pub fn get_user_address(&self, user: &str) -> Option<String> {
        if let Some(address) = self.addresses_by_user.get(user) {
            return Some(address.clone());
        }
        let address = self.resolve_address(&user.parse().ok()?);
        is_in_domains(&address, self.allow_domains.as_deref()).then_some(address)
    }

    pub(super) fn resolve_address(&self, AddressOrUser(name): &AddressOrUser) -> String {
        match self.addresses_by_user.get(name) {
            Some(address) => address.clone(),
            None if name.contains('@') => name.clone(),
            None => format!("{name}@{}", self.domain),
        }
    }
}

/// Parses lines of a user name and an address, in aliases or CSV format.
fn parse_address_file(text: &str) -> Result<HashMap<String, String>, AddressError> {
    let mut addresses_by_user = HashMap::default();
    for (line_number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
        let line = line.split('#').next().unwrap_or_default();
        let fields: Vec<_> =
            line.split([' ', '\t', ':', ',', ';', '=', '"']).filter(|field| !field.is_empty()).collect();
        let (user, address) = match fields[..] {
            [] => continue,
            [user, address] if address.contains('@') => (user, address),
            _ => return Err(AddressError::MalformedLine { line_number }),
        };
        let AddressOrUser(address) = address.parse().map_err(|_| AddressError::MalformedLine { line_number })?;
        let previous = addresses_by_user.insert(user.to_owned(), address.clone());
        if previous.is_some_and(|previous| previous != address) {
            return Err(AddressError::DuplicateUser { line_number, user: user.into() });
        }
    }
    Ok(addresses_by_user)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn address_file_accepts_bom_crlf_comments_and_separators() {
        let text = "\u{feff}# staff\r\nal a@x.org\r\n\r\n  bo:\tb@x.org # left\n\"cy\",\"c@x.org\"";
        let addresses = parse_address_file(text).unwrap();
        assert_eq!(["al", "bo", "cy"].map(|user| addresses[user].as_str()), ["a@x.org", "b@x.org", "c@x.org"]);
    }

    #[test]
    fn address_file_errors_have_line_numbers() {
        assert_eq!(parse_address_file("al a@x.org\nbo\n"), Err(AddressError::MalformedLine { line_number: 2 }));
        assert_eq!(
            parse_address_file("al a@x.org\nal b@x.org"),
            Err(AddressError::DuplicateUser { line_number: 2, user: "al".into() })
        );
    }
}
