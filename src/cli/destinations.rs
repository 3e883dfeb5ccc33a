//! The destination options of `subscribe` and `init`.

use crate::config::{ConfigError, quote_toml};
use clap::ValueHint;
use std::io::{self, IsTerminal, Write};

#[derive(clap::Args)]
#[command(next_help_heading = "Where to send")]
pub struct Destinations {
    /// A Slack incoming webhook. Any URL that is left out, or given as -, is read from standard input, which keeps it out of `ps` and the shell's history
    #[arg(long, value_name = "URL", value_hint = ValueHint::Url, num_args = 0..=1, default_missing_value = "-")]
    pub slack: Option<String>,
    /// A Mattermost incoming webhook
    #[arg(long, value_name = "URL", value_hint = ValueHint::Url, num_args = 0..=1, default_missing_value = "-")]
    pub mattermost: Option<String>,
    /// A Teams workflow's webhook
    #[arg(long, value_name = "URL", value_hint = ValueHint::Url, num_args = 0..=1, default_missing_value = "-")]
    pub teams: Option<String>,
    /// A Discord webhook
    #[arg(long, value_name = "URL", value_hint = ValueHint::Url, num_args = 0..=1, default_missing_value = "-")]
    pub discord: Option<String>,
    /// A program that takes each event as JSON
    #[arg(long, value_name = "URL", value_hint = ValueHint::Url, num_args = 0..=1, default_missing_value = "-")]
    pub webhook: Option<String>,
    /// A mail address
    #[arg(long, value_name = "ADDRESS", value_hint = ValueHint::EmailAddress)]
    pub email: Option<String>,
}

/// A validated notifier that is not yet in a file.
pub struct Destination {
    pub kind: &'static str,
    /// The TOML lines of its table.
    pub keys: String,
}

/// Omits the TOML source line, which may contain a secret.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.message())]
pub struct InvalidDestination(#[from] toml::de::Error);

impl Destinations {
    /// Returns each option's name (also the notifier type), its TOML key and its value.
    pub fn list_options(&mut self) -> [(&'static str, &'static str, &mut Option<String>); 6] {
        [
            ("email", "to", &mut self.email),
            ("slack", "webhook_url", &mut self.slack),
            ("mattermost", "webhook_url", &mut self.mattermost),
            ("teams", "webhook_url", &mut self.teams),
            ("discord", "webhook_url", &mut self.discord),
            ("webhook", "url", &mut self.webhook),
        ]
    }

    pub fn read_values(&mut self) -> anyhow::Result<Vec<Destination>> {
        let mut destinations = Vec::new();
        for (kind, key, value) in self.list_options() {
            let Some(mut value) = value.take() else { continue };
            if value == "-" {
                value = prompt_for_value(kind)?;
            }
            destinations.push(
                Destination::new(kind, key, &value).map_err(|error| ConfigError::new(format!("--{kind}: {error}")))?,
            );
        }
        Ok(destinations)
    }
}

fn prompt_for_value(option: &str) -> anyhow::Result<String> {
    if io::stdin().is_terminal() {
        write!(io::stderr(), "Paste the value for --{option}: ")?;
    }
    let line = io::stdin().lines().next().transpose()?;
    Ok(line.ok_or_else(|| ConfigError::new(format!("--{option}: no value was given, and standard input is empty")))?)
}

impl Destination {
    pub fn new(kind: &'static str, key: &str, value: &str) -> Result<Self, InvalidDestination> {
        let line = format!("{key} = {}", quote_toml(value.trim_start_matches('\u{feff}').trim()));
        let table = format!("{{ {line} }}");
        let settings = toml::de::ValueDeserializer::parse(&table)?;
        crate::notify::build_notifier(kind, settings).transpose()?;
        Ok(Self { kind, keys: format!("type = \"{kind}\"\n{line}") })
    }
}
