//! Fills the placeholders in an entry's summary, hint and commands.

use crate::diagnose::log::mask::MASK;
use crate::util::text::{self, compile_regex, quote_word};
use regex::{Captures, Regex};
use std::collections::BTreeMap;
use std::sync::LazyLock;

/// Values from a log, by placeholder name.
pub type TemplateValues = BTreeMap<String, String>;

/// `{name|public text}` in a sentence.
static PLACEHOLDER: LazyLock<Regex> = LazyLock::new(|| compile_regex(r"\{([a-z_]+)\|([^{}]*)\}"));

/// Returns the names of the placeholders in a sentence.
pub fn list_placeholders(template: &str) -> impl Iterator<Item = &str> {
    PLACEHOLDER.captures_iter(template).filter_map(|captures| Some(captures.get(1)?.as_str()))
}

/// Replaces each placeholder with its value, or with its public text if `values` has none.
pub fn fill_sentence(template: &str, values: &TemplateValues) -> String {
    let filled = PLACEHOLDER.replace_all(template, |captures: &Captures| {
        let is_in_code_span = template[..captures.get_match().start()].matches('`').count() % 2 == 1;
        match values.get(&captures[1]).map(|value| text::quote_code(value)) {
            Some(code) if is_in_code_span => code.trim_matches('`').to_owned(),
            Some(code) => code,
            None => captures[2].to_owned(),
        }
    });
    filled.into_owned()
}

/// Replaces each word `{name}` with its shell-quoted value. Returns `None` if a value is missing or unusable.
pub fn fill_command(template: &str, values: &TemplateValues) -> Option<String> {
    let fill_word = |word: &str| match word.strip_prefix('{').and_then(|word| word.strip_suffix('}')) {
        Some(name) => quote_argument(values.get(name)?),
        None => Some(word.to_owned()),
    };
    Some(template.split(' ').map(fill_word).collect::<Option<Vec<_>>>()?.join(" "))
}

/// Rejects a value that was truncated or masked, that would be read as an option, or that would end a code span.
fn quote_argument(value: &str) -> Option<String> {
    if value.starts_with('-') || value.contains(['…', '`']) || value.contains(MASK) {
        return None;
    }
    Some(quote_word(value))
}
