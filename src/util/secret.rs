//! A value that must not appear in logs: a string, `{ env = … }` or `{ file = … }`.

use schemars::JsonSchema;
use serde::Deserialize;
use std::collections::BTreeSet;
use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

/// Process-wide, as the environment is.
static SECRET_VARIABLES: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// Returns the names of the environment variables from which this process has read a secret.
pub fn list_secret_variables() -> BTreeSet<String> {
    SECRET_VARIABLES.lock().unwrap_or_else(PoisonError::into_inner).clone()
}

/// Resolved when the configuration is loaded. A read error affects only the commands that use the value.
#[derive(Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(from = "SecretSource")]
pub struct Secret {
    #[schemars(skip)]
    value: Result<String, SecretError>,
    source: SecretSource,
}

#[derive(Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(untagged, deny_unknown_fields, expecting = "expected a string, { env = \"NAME\" } or { file = \"PATH\" }")]
#[schemars(rename = "SecretValue")]
enum SecretSource {
    Plain(String),
    Env { env: String },
    File { file: PathBuf },
}

/// The first two variants omit the invalid argument, because it is probably the secret itself.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum SecretError {
    #[error("{{ env }} takes the name of a variable, not its value")]
    InvalidVariableName,
    #[error("{{ file }} takes a path, not a URL")]
    PathIsUrl,
    #[error("the environment variable {0} is not set")]
    UnsetVariable(String),
    #[error("cannot read {}: {reason}", path.display())]
    UnreadableFile { path: PathBuf, reason: String },
}

impl SecretSource {
    fn read_value(&self) -> Result<String, SecretError> {
        match self {
            Self::Plain(text) => Ok(text.clone()),
            Self::Env { env } if !env.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') => {
                Err(SecretError::InvalidVariableName)
            }
            Self::Env { env } => {
                let value = std::env::var(env).map_err(|_| SecretError::UnsetVariable(env.clone()))?;
                SECRET_VARIABLES.lock().unwrap_or_else(PoisonError::into_inner).insert(env.clone());
                Ok(value)
            }
            Self::File { file } if file.to_string_lossy().contains("://") => Err(SecretError::PathIsUrl),
            Self::File { file } => read_file(file)
                .map_err(|error| SecretError::UnreadableFile { path: file.clone(), reason: error.to_string() }),
        }
    }
}

impl From<SecretSource> for Secret {
    fn from(source: SecretSource) -> Self {
        let value = source.read_value().map(|text| text.trim_start_matches('\u{feff}').trim().to_owned());
        Self { value, source }
    }
}

fn read_file(path: &Path) -> io::Result<String> {
    const MAX_LENGTH: usize = 64 << 10;
    let text = io::read_to_string(File::open(path)?.take(MAX_LENGTH as u64 + 1))?;
    if text.len() > MAX_LENGTH { Err(io::Error::other("it is larger than 64 KiB")) } else { Ok(text) }
}

impl Secret {
    /// Resolves the source again, for a token that is rotated.
    pub fn reload_value(&self) -> Self {
        self.source.clone().into()
    }

    pub fn expose_value(&self) -> Result<&str, &SecretError> {
        self.value.as_deref()
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("[secret]")
    }
}
