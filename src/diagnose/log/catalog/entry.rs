//! One known failure, as the catalog's files describe it.

use crate::diagnose::log::pattern::compile_pattern;
use crate::model::Cause;
use regex::bytes::Regex;
use serde::Deserialize;
use std::collections::BTreeMap;
use std::sync::OnceLock;

/// How strongly a line indicates why a job ended, from weakest to strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Rank {
    /// A warning or other noise, whatever it quotes.
    Ignore,
    /// Introduces a traceback that the program handled.
    Handled,
    /// Only repeats that something failed.
    #[serde(rename = "echo")]
    Secondary,
    /// An error that jobs often continue after.
    Minor,
    /// An error of no known kind.
    Vague,
    /// Usually follows from another error, and is the cause if there is none.
    Symptom,
    /// A known error that may not have ended the program.
    Error,
    /// An error that ended a program.
    Fatal,
    /// Causes other errors, even those printed earlier.
    Decisive,
}

/// docs/causes.md describes each key.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CatalogEntry {
    #[serde(skip)]
    pub name: String,
    /// Whether a site added the entry, as opposed to changing a built-in one.
    #[serde(skip)]
    pub is_from_site: bool,
    /// Whether a site wrote `summary`, which is then used verbatim.
    #[serde(skip)]
    pub has_site_summary: bool,
    #[serde(default = "get_default_cause")]
    pub cause: Cause,
    pub rank: Rank,
    /// The patterns match text that many programs share, so any other matching entry takes precedence.
    #[serde(default)]
    pub general: bool,
    /// The patterns apply only to a line that is already known to be an error.
    #[serde(default)]
    pub refines: bool,
    /// The line follows an error's message, which is classified and quoted in its place.
    #[serde(default)]
    pub follows_message: bool,
    /// The program has exited, although programs can usually handle an error of this cause.
    #[serde(default)]
    pub terminal: bool,
    /// The shell's exit code when this error ends a script. With any other code, the script continued.
    pub exit_code: Option<u8>,
    pub patterns: Vec<String>,
    #[serde(default, rename = "unless")]
    pub exclusions: Vec<String>,
    /// The causes of later errors that follow from this one.
    #[serde(default)]
    pub explains: Vec<Cause>,
    #[serde(default)]
    pub summary: String,
    #[serde(default)]
    pub hint: String,
    #[serde(default)]
    pub commands: Vec<String>,
    #[serde(default)]
    pub variants: Vec<EntryVariant>,
    pub link: Option<String>,
    #[serde(default)]
    pub samples: Vec<String>,
    #[serde(default)]
    pub near_misses: Vec<String>,
}

/// Replaces parts of an entry when the captured values match. The first matching variant applies.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EntryVariant {
    /// A pattern for each value that must match, by the value's name.
    pub when: BTreeMap<String, String>,
    pub cause: Option<Cause>,
    pub summary: Option<String>,
    pub hint: String,
    #[serde(default)]
    pub commands: Vec<String>,
    /// A log that must select this variant.
    pub sample: String,
    #[serde(skip)]
    compiled_conditions: OnceLock<Vec<Option<Regex>>>,
}

impl EntryVariant {
    /// Each name in `when` with its pattern, which is compiled on first use. `None` for an invalid pattern.
    pub fn iter_conditions(&self) -> impl Iterator<Item = (&String, Option<&Regex>)> {
        let compile_all = || self.when.values().map(|pattern| compile_pattern(pattern).ok()).collect();
        self.when.keys().zip(self.compiled_conditions.get_or_init(compile_all).iter().map(Option::as_ref))
    }
}

fn get_default_cause() -> Cause {
    Cause::Unknown
}

impl CatalogEntry {
    pub fn is_noise(&self) -> bool {
        self.rank <= Rank::Handled
    }

    /// Slurm's own messages are often appended to an unfinished line, so noise on that line must not hide them.
    pub fn overrides_noise(&self) -> bool {
        self.rank == Rank::Decisive && self.cause != Cause::DiskFull
    }

    /// Whether the entry identifies more than that the program failed.
    pub fn has_specific_cause(&self) -> bool {
        !matches!(self.cause, Cause::ProgramError | Cause::Unknown)
    }

    /// Whether the patterns match one program's own message.
    pub fn is_program_specific(&self) -> bool {
        !self.general && !self.refines
    }

    /// Every regular expression in the entry.
    pub fn iter_patterns(&self) -> impl Iterator<Item = &String> {
        let conditions = self.variants.iter().flat_map(|variant| variant.when.values());
        self.patterns.iter().chain(&self.exclusions).chain(conditions)
    }
}
