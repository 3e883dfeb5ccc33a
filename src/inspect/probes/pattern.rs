//! Finds the files that a shell pattern without a match was meant to match.

use super::files::iter_names;
use super::{Probe, Viewpoint};
use crate::diagnose::fixes::facts::PatternFacts;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::PathBuf;

const MAX_EXAMPLES: usize = 3;
const MAX_NAMES: usize = 10_000;

#[derive(Serialize, Deserialize)]
pub struct PatternProbe {
    pub directory: PathBuf,
    /// A pattern of file names.
    pub pattern: String,
    pub viewpoint: Viewpoint,
}

impl Probe for PatternProbe {
    /// `None` if the directory cannot be read, or has a match by now.
    type Facts = Option<PatternFacts>;

    fn gather_facts(&self) -> Self::Facts {
        if !self.viewpoint.can_judge(&self.directory) || self.directory.read_dir().is_err() {
            return None;
        }
        let mut names: Vec<_> =
            iter_names(&self.directory).filter(|name| !name.starts_with('.')).take(MAX_NAMES).collect();
        names.sort();
        let matcher = globset::Glob::new(&self.pattern).ok()?.compile_matcher();
        if names.iter().any(|name| matcher.is_match(name)) {
            return None;
        }
        let similar_pattern = find_similar_pattern(&self.pattern, &names);
        let file_count = names.len();
        names.truncate(MAX_EXAMPLES);
        Some(PatternFacts { file_count, examples: names, similar_pattern })
    }
}

/// `pattern` with another spelling of its extension, and the number of `names` that it matches.
fn find_similar_pattern(pattern: &str, names: &[String]) -> Option<(String, usize)> {
    let (stem, extension) = pattern.split_at(pattern.rfind('*')? + pattern[pattern.rfind('*')?..].find('.')?);
    let matcher = globset::Glob::new(stem).ok()?.compile_matcher();
    let mut counts = BTreeMap::new();
    for name in names {
        let mut splits = name.match_indices('.').map(|(index, _)| name.split_at(index));
        if let Some((_, other)) =
            splits.find(|(start, other)| is_same_format(extension, other) && matcher.is_match(start))
        {
            *counts.entry(other).or_default() += 1;
        }
    }
    counts.into_iter().max_by_key(|&(_, count)| count).map(|(other, count)| (format!("{stem}{other}"), count))
}

/// Whether two extensions differ only by case, compression or abbreviation, as `.fq` and `.fastq.gz` do.
fn is_same_format(first: &str, second: &str) -> bool {
    let normalize = |extension: &str| {
        let extension = extension.to_lowercase();
        let uncompressed = super::path::COMPRESSION_SUFFIXES.iter().find_map(|suffix| extension.strip_suffix(suffix));
        match uncompressed.unwrap_or(&extension) {
            ".fq" => ".fastq",
            ".fa" | ".fna" | ".faa" => ".fasta",
            ".yml" => ".yaml",
            ".jpg" => ".jpeg",
            ".tif" => ".tiff",
            ".h5" => ".hdf5",
            other => other,
        }
        .to_owned()
    };
    normalize(first) == normalize(second)
}
