//! The catalog of known failures: the built-in files, and a site's on top of them.

mod entry;
mod matcher;
mod prefilter;
pub(super) mod template;
mod validate;

pub(super) use entry::{CatalogEntry, EntryVariant, Rank};
pub(super) use matcher::{CandidateCache, CatalogMatcher, LineContext, LineMatch};

use super::pattern::compile_pattern;
use crate::model::Cause;
use std::collections::BTreeMap;
use std::sync::OnceLock;
use toml::Table;

const BUILT_IN_FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/causes.rs"));

/// The built-in entries are parsed when the first log is analysed.
#[derive(Default)]
pub struct Catalog {
    matcher: OnceLock<CatalogMatcher>,
    links: BTreeMap<Cause, String>,
}

/// One of a site's catalog files.
pub struct CatalogFile {
    pub path: String,
    pub text: String,
}

#[derive(Debug, thiserror::Error)]
pub enum CatalogError {
    #[error("{path}")]
    Syntax { path: String, source: Box<toml::de::Error> },
    #[error("{path}: [{name}]")]
    Entry { path: String, name: String, source: EntryError },
}

#[derive(Debug, thiserror::Error)]
pub enum EntryError {
    #[error("no built-in entry has this name, and a new one needs `patterns`")]
    UnknownName,
    #[error("it needs a `summary` and a `hint`")]
    MissingText,
    #[error(transparent)]
    InvalidKey(#[from] Box<toml::de::Error>),
    #[error(transparent)]
    InvalidPattern(#[from] regex::Error),
}

impl Catalog {
    /// Applies `files` in order. A table with an existing entry's name replaces only the keys that it sets.
    pub fn with_site_files(files: &[CatalogFile]) -> Result<Self, CatalogError> {
        let mut builder = CatalogBuilder {
            entries: parse_built_in_entries(),
            tables: parse_built_in_files().collect(),
            links: BTreeMap::new(),
        };
        for CatalogFile { path, text } in files {
            let tables: BTreeMap<String, Table> = toml::from_str(text)
                .map_err(|error| CatalogError::Syntax { path: path.clone(), source: error.into() })?;
            for (name, keys) in tables {
                builder.add_table(&name, keys).map_err(|source| CatalogError::Entry {
                    path: path.clone(),
                    name,
                    source,
                })?;
            }
        }
        Ok(Self { matcher: CatalogMatcher::new(builder.entries).into(), links: builder.links })
    }

    /// The URL of the site's own page about `cause`.
    pub fn get_link(&self, cause: Cause) -> Option<&str> {
        self.links.get(&cause).map(String::as_str)
    }

    /// Tests the entries against their own samples, and returns a sentence for each error.
    pub fn validate_entries(&self) -> Vec<String> {
        validate::validate_entries(self.get_matcher())
    }

    pub(super) fn get_matcher(&self) -> &CatalogMatcher {
        self.matcher.get_or_init(|| CatalogMatcher::new(parse_built_in_entries()))
    }
}

fn parse_built_in_files<T: serde::de::DeserializeOwned>() -> impl Iterator<Item = (String, T)> {
    BUILT_IN_FILES
        .iter()
        .flat_map(|(_, text)| toml::from_str::<BTreeMap<String, T>>(text).expect("the built-in catalog is tested"))
}

fn parse_built_in_entries() -> Vec<CatalogEntry> {
    parse_built_in_files().map(|(name, entry)| CatalogEntry { name, ..entry }).collect()
}

struct CatalogBuilder {
    entries: Vec<CatalogEntry>,
    /// The keys of each entry, into which a site's keys are merged.
    tables: BTreeMap<String, Table>,
    links: BTreeMap<Cause, String>,
}

impl CatalogBuilder {
    fn add_table(&mut self, name: &str, keys: Table) -> Result<(), EntryError> {
        if name == "links" {
            self.links.extend(keys.try_into::<BTreeMap<Cause, String>>().map_err(Box::new)?);
            return Ok(());
        }
        let previous = self.entries.extract_if(.., |entry| entry.name == name).next();
        if previous.is_none() && !keys.contains_key("patterns") {
            return Err(EntryError::UnknownName);
        }
        let table = self.tables.entry(name.into()).or_default();
        if keys.contains_key("patterns") {
            table.remove("samples");
        }
        // Built-in variants and commands would override or contradict the site's text.
        if ["patterns", "cause", "summary", "hint"].iter().any(|key| keys.contains_key(*key)) {
            table.remove("variants");
            table.remove("commands");
        }
        let has_site_summary =
            keys.contains_key("summary") || previous.as_ref().is_some_and(|entry| entry.has_site_summary);
        table.extend(keys);
        let entry = CatalogEntry {
            name: name.into(),
            // Changing a built-in entry's link or text must not change which entry matches a line.
            is_from_site: previous.is_none_or(|entry| entry.is_from_site),
            has_site_summary,
            ..table.clone().try_into().map_err(Box::new)?
        };
        if !entry.is_noise() && (entry.summary.is_empty() || entry.hint.is_empty()) {
            return Err(EntryError::MissingText);
        }
        for pattern in entry.iter_patterns() {
            compile_pattern(pattern)?;
        }
        self.entries.push(entry);
        Ok(())
    }
}
