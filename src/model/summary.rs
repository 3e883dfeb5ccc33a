//! The text of a diagnosis: a headline and an explanation.

use crate::util::text::split_headline;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::ops::Deref;

/// Sentences of which the first is the headline. Catalog files, stored events and JSON output hold them as one string,
/// so the end of the headline is located once, at construction.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct Summary {
    text: String,
    headline_length: usize,
}

impl Summary {
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// The first sentence, without its full stop. It is short enough for a subject line.
    pub fn headline(&self) -> &str {
        &self.text[..self.headline_length]
    }

    /// The sentences after the headline.
    pub fn explanation(&self) -> &str {
        self.text.get(self.headline_length + 1..).unwrap_or_default().trim_start()
    }

    /// Appends `sentence` to the explanation.
    pub fn append_sentence(&mut self, sentence: &str) {
        if self.text.len() == self.headline_length {
            self.text.push('.');
        }
        self.text.extend([" ", sentence]);
    }

    /// Returns the values between backticks, such as the name of a command.
    pub fn list_quoted_values(&self) -> impl Iterator<Item = &str> {
        self.text.split('`').skip(1).step_by(2)
    }
}

impl From<String> for Summary {
    fn from(text: String) -> Self {
        Self { headline_length: split_headline(&text).0.len(), text }
    }
}

impl From<&str> for Summary {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl From<Summary> for String {
    fn from(summary: Summary) -> Self {
        summary.text
    }
}

impl Deref for Summary {
    type Target = str;

    fn deref(&self) -> &str {
        &self.text
    }
}

impl PartialEq<&str> for Summary {
    fn eq(&self, other: &&str) -> bool {
        self.text == *other
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.text.fmt(out)
    }
}

#[cfg(test)]
mod tests {
    use super::Summary;

    #[test]
    fn appending_preserves_the_headline() {
        for text in ["`a. b` failed", "`a. b` failed."] {
            let mut summary = Summary::from(text);
            assert_eq!(summary.explanation(), "");
            summary.append_sentence("It never ran.");
            assert_eq!((summary.headline(), summary.explanation()), ("`a. b` failed", "It never ran."));
        }
    }

    #[test]
    fn summary_is_serialized_as_one_string() {
        let json = r#""It crashed. It never ran.""#;
        let summary: Summary = serde_json::from_str(json).unwrap();
        assert_eq!(summary.headline(), "It crashed");
        assert_eq!(serde_json::to_string(&summary).unwrap(), json);
    }
}
