//! Finds a file whose path is only partly known.

use crate::model::paths::WILDCARD;
use foldhash::HashMap;
use std::ffi::OsString;
use std::path::PathBuf;

const MAX_DIRECTORY_ENTRIES: usize = 200_000;

/// Directory listings, shared by the queries of one child process.
#[derive(Default)]
pub struct DirectoryCache(HashMap<PathBuf, Vec<OsString>>);

impl DirectoryCache {
    /// The one path that matches `pattern`. Of several, none is known to be the job's.
    ///
    /// Slurm's output is decoded lossily, so U+FFFD stands for bytes that are not UTF-8.
    pub fn resolve_path(&mut self, pattern: &str) -> Option<PathBuf> {
        let is_inexact = |text: &str| text.contains(WILDCARD) || text.contains(char::REPLACEMENT_CHARACTER);
        if !is_inexact(pattern) {
            return Some(pattern.into());
        }
        let mut path = PathBuf::from("/");
        for component in pattern.split('/') {
            if !is_inexact(component) {
                path.push(component);
                continue;
            }
            let names = self.0.entry(path.clone()).or_insert_with_key(|directory| {
                let entries = directory.read_dir().into_iter().flatten().take(MAX_DIRECTORY_ENTRIES);
                entries.flatten().map(|entry| entry.file_name()).collect()
            });
            let mut matches = names.iter().filter(|name| matches_pattern(component, &name.to_string_lossy()));
            match (matches.next(), matches.next()) {
                (Some(name), None) => path.push(name),
                _ => return None,
            }
        }
        Some(path)
    }
}

/// A wildcard never extends a number next to it: `*-12.out` and `*12.out` do not match job 112's file.
fn matches_pattern(pattern: &str, name: &str) -> bool {
    let Some((prefix, rest_of_pattern)) = pattern.split_once(WILDCARD) else { return pattern == name };
    let Some(rest) = name.strip_prefix(prefix) else { return false };
    let joins_digits = |left: &str, right: &str| {
        left.ends_with(|c: char| c.is_ascii_digit()) && right.starts_with(|c: char| c.is_ascii_digit())
    };
    let mut splits = (1..=rest.len()).filter_map(|index| rest.split_at_checked(index));
    !joins_digits(prefix, rest)
        && splits.any(|(skipped, rest)| !joins_digits(skipped, rest) && matches_pattern(rest_of_pattern, rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcard_matches_any_text_but_not_a_longer_number() {
        let matches = |pattern: &str, name| matches_pattern(&pattern.replace('*', WILDCARD), name);
        assert!(matches("*-12-*.out", "old name-12-n1.cluster.out"));
        assert!(matches("*12.out", "train12.out"));
        assert!(!matches("*12.out", "train112.out"));
        assert!(!matches("12*.out", "123train.out"));
    }
}
