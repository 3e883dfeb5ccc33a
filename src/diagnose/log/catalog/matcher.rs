//! Finds the entry that a line matches.
//!
//! Compiling every pattern would take longer than a whole diagnosis may. One pass therefore searches for the
//! literals that the patterns require, and a pattern is compiled when its prefilter first accepts a line.

use super::entry::{CatalogEntry, Rank};
use super::prefilter::{LiteralPrefilter, normalize_text};
use crate::diagnose::log::pattern::compile_pattern;
use crate::model::Cause;
use aho_corasick::AhoCorasick;
use foldhash::HashMap;
use regex::bytes::Regex;
use std::cmp::Reverse;
use std::sync::OnceLock;

/// A shorter literal occurs in so many lines that searching for it saves nothing.
const MIN_LITERAL_BYTES: usize = 2;

pub struct CatalogMatcher {
    pub entries: Vec<CatalogEntry>,
    patterns: Vec<LazyPattern>,
    /// The compiled exclusions of each entry.
    exclusions: Vec<OnceLock<Vec<Regex>>>,
    literals: AhoCorasick,
    /// For each literal, the index of the pattern that requires it.
    literal_patterns: Vec<usize>,
    /// The indices of the patterns that require no literal.
    unfiltered_patterns: Vec<usize>,
}

struct LazyPattern {
    entry_index: usize,
    index_in_entry: usize,
    prefilter: LiteralPrefilter,
    regex: OnceLock<Option<Regex>>,
}

/// For each normalized line of one log, the indices of the patterns that it may match.
pub type CandidateCache = HashMap<Vec<u8>, Vec<usize>>;

/// What is known about a line before it is matched.
#[derive(Clone, Copy, PartialEq)]
pub enum LineContext {
    Output,
    /// The line is part of an error's message, so `refines` entries apply.
    ErrorMessage,
}

#[derive(Clone)]
pub struct LineMatch<'a> {
    pub entry: &'a CatalogEntry,
    pub regex: &'a Regex,
    pub rank: Rank,
    /// The group `message` is empty, so the following lines hold the message.
    pub is_heading: bool,
    pub has_captures: bool,
    /// This or another entry that matches the line says that the program has exited.
    pub is_terminal: bool,
    /// The length of the match, without its named groups.
    literal_len: usize,
}

impl CatalogMatcher {
    pub fn new(entries: Vec<CatalogEntry>) -> Self {
        let mut patterns = Vec::new();
        let mut literals = Vec::new();
        let mut literal_patterns = Vec::new();
        let mut unfiltered_patterns = Vec::new();
        for (entry_index, entry) in entries.iter().enumerate() {
            for (index_in_entry, source) in entry.patterns.iter().enumerate() {
                let prefilter = LiteralPrefilter::new(source);
                match prefilter.select_literals() {
                    Some(required) if required.iter().all(|literal| literal.len() >= MIN_LITERAL_BYTES) => {
                        literals.extend(required.into_iter().map(<[u8]>::to_vec));
                    }
                    _ => unfiltered_patterns.push(patterns.len()),
                }
                literal_patterns.resize(literals.len(), patterns.len());
                patterns.push(LazyPattern { entry_index, index_in_entry, prefilter, regex: OnceLock::new() });
            }
        }
        let literals = AhoCorasick::new(literals).expect("far fewer than 2^31 literals");
        let exclusions = entries.iter().map(|_| OnceLock::new()).collect();
        Self { entries, patterns, exclusions, literals, literal_patterns, unfiltered_patterns }
    }

    /// Returns the most specific entry that matches `line`.
    pub fn match_line(&self, line: &str, context: LineContext) -> Option<LineMatch<'_>> {
        self.match_candidates(line, context, &self.list_candidates(&normalize_text(line.as_bytes())))
    }

    /// Like [`Self::match_line`] for a line of output.
    pub fn match_with_cache(&self, line: &str, cache: &mut CandidateCache) -> Option<LineMatch<'_>> {
        let entry = cache.entry(normalize_text(line.as_bytes()));
        let candidates = entry.or_insert_with_key(|normalized_line| self.list_candidates(normalized_line));
        self.match_candidates(line, LineContext::Output, candidates)
    }

    fn list_candidates(&self, normalized_line: &[u8]) -> Vec<usize> {
        let mut candidates = self.unfiltered_patterns.clone();
        let hits = self.literals.find_overlapping_iter(normalized_line);
        candidates.extend(hits.map(|hit| self.literal_patterns[hit.pattern()]));
        candidates.sort_unstable();
        candidates.dedup();
        candidates.retain(|&index| self.patterns[index].prefilter.accepts_line(normalized_line));
        candidates
    }

    fn match_candidates(&self, line: &str, context: LineContext, candidates: &[usize]) -> Option<LineMatch<'_>> {
        let match_entries = |predicate: fn(&CatalogEntry) -> bool| -> Vec<LineMatch> {
            let patterns = candidates.iter().map(|&index| &self.patterns[index]);
            let patterns = patterns.filter(|pattern| predicate(&self.entries[pattern.entry_index]));
            patterns.filter_map(|pattern| self.match_pattern(pattern, line)).collect()
        };
        let noise = match_entries(CatalogEntry::is_noise);
        let mut matches = match_entries(|entry| !entry.is_noise() && !entry.refines);
        matches.retain(|matched| noise.iter().all(|noise| matched.overrides_match(noise)));
        let general_rank = matches.iter().filter(|matched| matched.entry.general).map(|matched| matched.rank).max();
        if general_rank.is_some() || context == LineContext::ErrorMessage && noise.is_empty() {
            matches.extend(match_entries(|entry| entry.refines));
        }
        let is_terminal = matches.iter().any(|matched| matched.is_terminal);
        let Some(mut best) = select_best(matches, line) else {
            return noise.into_iter().max_by_key(|noise| noise.rank);
        };
        best.is_terminal = is_terminal;
        match general_rank {
            // In `OSError: Permission denied` one entry identifies the cause, and another that it was fatal.
            Some(Rank::Fatal) if matches!(best.rank, Rank::Vague | Rank::Error) => best.rank = Rank::Fatal,
            Some(rank) if best.entry.refines && context == LineContext::Output => {
                best.rank = best.rank.min(rank.max(Rank::Minor));
            }
            _ => {}
        }
        Some(best)
    }

    fn match_pattern<'a>(&'a self, pattern: &'a LazyPattern, line: &str) -> Option<LineMatch<'a>> {
        let entry = &self.entries[pattern.entry_index];
        let line = line.as_bytes();
        let regex =
            pattern.regex.get_or_init(|| compile_pattern(&entry.patterns[pattern.index_in_entry]).ok()).as_ref()?;
        if !regex.is_match(line) {
            return None;
        }
        let exclusions = self.exclusions[pattern.entry_index]
            .get_or_init(|| entry.exclusions.iter().flat_map(|exclusion| compile_pattern(exclusion)).collect());
        if exclusions.iter().any(|exclusion| exclusion.is_match(line)) {
            return None;
        }
        Some(LineMatch {
            entry,
            regex,
            rank: entry.rank,
            is_heading: false,
            has_captures: false,
            is_terminal: entry.terminal,
            literal_len: 0,
        })
    }
}

/// Selects by precedence, then by the length of the match. Capturing is slow, so only the highest precedence does it.
fn select_best<'a>(mut matches: Vec<LineMatch<'a>>, line: &str) -> Option<LineMatch<'a>> {
    let precedence = matches.iter().map(LineMatch::get_precedence).max()?;
    matches.retain(|matched| matched.get_precedence() == precedence);
    for matched in &mut matches {
        matched.measure_captures(line);
    }
    let entry = matches.iter().max_by_key(|matched| (matched.literal_len, Reverse(matched.rank)))?.entry;
    // Among that entry's patterns, one with captures gives the more specific summary.
    matches.retain(|matched| std::ptr::eq(matched.entry, entry));
    matches.into_iter().max_by_key(|matched| (matched.is_heading || matched.has_captures, matched.literal_len))
}

impl LineMatch<'_> {
    /// Whether the line only contains a word such as "failed", as ordinary output also does.
    pub fn is_weak(&self) -> bool {
        self.entry.general && self.rank == Rank::Secondary
    }

    fn get_precedence(&self) -> impl Ord + use<> {
        let entry = self.entry;
        let has_specific_cause = entry.has_specific_cause() && entry.cause != Cause::Crash;
        let among_general = (!entry.is_program_specific()).then_some((has_specific_cause, entry.general, entry.rank));
        (entry.is_from_site, entry.rank == Rank::Decisive, entry.is_program_specific(), among_general)
    }

    fn measure_captures(&mut self, line: &str) {
        let Some(captures) = self.regex.captures(line.as_bytes()) else { return };
        let groups = self.regex.capture_names().flatten().filter_map(|name| captures.name(name));
        let captured_len: usize = groups.map(|group| group.len()).sum();
        self.is_heading = captures.name("message").is_some_and(|message| message.is_empty());
        self.has_captures = captured_len > 0;
        self.literal_len = captures.get_match().len().saturating_sub(captured_len);
    }

    /// Built-in noise does not hide a site's entries.
    fn overrides_match(&self, noise: &Self) -> bool {
        !noise.entry.is_from_site && (self.entry.is_from_site || self.entry.overrides_noise())
    }
}
