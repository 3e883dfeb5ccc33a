//! Grammatical forms of a headline for the `clause` and `predicate` variables. They affect only presentation.

/// First words that are not proper nouns, and so are lower-cased in mid-sentence.
const COMMON_WORDS: &str = "A Access All An Another Each Every Higher Input It Its Job Jobs Loading Memory More No Node \
    Nodes None Not Nothing One Other Permission Processes Several Signal Some Someone Something Starting Storage Task \
    Tasks That The There They This Too Two What You Your";

/// Returns `headline` as it is written after a colon.
pub fn to_clause(headline: &str) -> String {
    match headline.split_once(' ') {
        Some((first, rest)) if COMMON_WORDS.split(' ').any(|word| word == first) => {
            [&first.to_ascii_lowercase(), " ", rest].concat()
        }
        _ => headline.into(),
    }
}

/// Returns `headline` without its subject, if that is "It". Only site templates use this.
pub fn extract_predicate(headline: &str) -> Option<&str> {
    headline.strip_prefix("It ")
}
