//! Tests every entry against its own samples and near misses.

use super::entry::CatalogEntry;
use super::matcher::{CatalogMatcher, LineContext};
use super::template::{TemplateValues, fill_sentence, list_placeholders};
use crate::diagnose::log::LogExcerpt;
use crate::diagnose::log::extract::{BUILT_IN_VALUES, extract_error};
use crate::diagnose::log::line::LogLine;
use crate::diagnose::log::pattern::compile_pattern;
use crate::diagnose::log::scan::LogScan;
use crate::model::{Job, State};
use crate::util::text::{quote_code, split_headline};

/// A headline is a message's subject line.
const MAX_HEADLINE_BYTES: usize = 80;

pub fn validate_entries(matcher: &CatalogMatcher) -> Vec<String> {
    let mut all_errors = Vec::new();
    for (index, entry) in matcher.entries.iter().enumerate() {
        let mut errors = validate_patterns(entry);
        errors.extend(validate_samples(entry, matcher));
        errors.extend(validate_variants(entry, matcher));
        if !entry.is_noise() && !entry.patterns.is_empty() {
            errors.extend(validate_text(entry, &entry.summary, &entry.hint));
        }
        if matcher.entries[..index].iter().any(|other| other.name == entry.name) {
            errors.push("another entry has this name".into());
        }
        all_errors.extend(errors.into_iter().map(|error| format!("[{}]: {error}", entry.name)));
    }
    all_errors
}

fn validate_patterns(entry: &CatalogEntry) -> Vec<String> {
    let mut errors = Vec::new();
    for (index, pattern) in entry.iter_patterns().enumerate() {
        match compile_pattern(pattern) {
            Ok(regex) => {
                let matches_sample = |sample: &String| regex.is_match(LogLine::new(sample).get_content().as_bytes());
                if index < entry.patterns.len() && !entry.samples.iter().any(matches_sample) {
                    errors.push(format!("no sample matches the pattern {}", quote_code(pattern)));
                }
            }
            Err(error) => errors.push(error.to_string()),
        }
    }
    errors
}

fn validate_samples(entry: &CatalogEntry, matcher: &CatalogMatcher) -> Vec<String> {
    let match_entry = |line: &str| {
        matcher.match_line(&LogLine::new(line).searched_text(), LineContext::Output).map(|matched| matched.entry)
    };
    let mut errors = Vec::new();
    for sample in &entry.samples {
        match match_entry(sample) {
            // A site's entries are meant to take precedence over built-in ones.
            Some(other) if other.name == entry.name || other.is_from_site && !entry.is_from_site => {}
            Some(other) => errors.push(format!("the sample {} goes to [{}]", quote_code(sample), other.name)),
            None => errors.push(format!("the sample {} matches nothing", quote_code(sample))),
        }
    }
    for line in &entry.near_misses {
        if match_entry(line).is_some_and(|other| other.name == entry.name) {
            errors.push(format!("the near miss {} matches", quote_code(line)));
        }
    }
    errors
}

fn validate_variants(entry: &CatalogEntry, matcher: &CatalogMatcher) -> Vec<String> {
    let job = Job { state: State::Failed, ..Job::default() };
    let mut errors = Vec::new();
    for variant in &entry.variants {
        errors.extend(validate_text(entry, variant.summary.as_ref().unwrap_or(&entry.summary), &variant.hint));
        let log = LogExcerpt { path: String::new(), text: variant.sample.clone() };
        let scans = [LogScan::new(matcher, &job, &log, false)];
        let is_selected =
            scans[0].iter_candidates().map(|candidate| extract_error(&job, candidate, &scans)).any(|error| {
                error.entry.is_from_site && !entry.is_from_site
                    || error.variant.is_some_and(|selected| std::ptr::eq(selected, variant))
            });
        if !is_selected {
            errors.push(format!("the sample {} does not select its variant", quote_code(&variant.sample)));
        }
    }
    errors
}

fn validate_text(entry: &CatalogEntry, summary: &str, hint: &str) -> Vec<String> {
    let mut errors = Vec::new();
    for (key, template) in [("summary", summary), ("hint", hint)] {
        if !template.ends_with(['.', '?']) || template.matches('`').count() % 2 == 1 {
            errors.push(format!("the {key} must end in a full stop and close its backticks"));
        }
        for name in list_placeholders(template).filter(|name| !BUILT_IN_VALUES.contains(name)) {
            if !entry.iter_patterns().any(|pattern| pattern.contains(&format!("<{name}>"))) {
                errors.push(format!("no pattern captures {}", quote_code(name)));
            }
        }
    }
    if split_headline(&fill_sentence(summary, &TemplateValues::new())).0.len() > MAX_HEADLINE_BYTES {
        errors.push(format!("the summary's first sentence is longer than {MAX_HEADLINE_BYTES} characters"));
    }
    errors
}
