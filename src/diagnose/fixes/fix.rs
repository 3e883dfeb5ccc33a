//! What an inspection adds to a diagnosis. All of it is private.

use crate::diagnose::log::mask_secrets;
use crate::model::{AdviceKind, DiagnosisText, Event, Finding, FindingKind};
use crate::util::text::{quote_code, quote_word, sanitize_text};

const MAX_COMMAND_LENGTH: usize = 1000;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Fix {
    pub findings: Vec<Finding>,
    /// Replaces the generic hint and its commands.
    pub hint: Option<String>,
    pub commands: Vec<String>,
    /// A rerun with more memory would fail again.
    pub replaces_memory_advice: bool,
}

impl Fix {
    pub fn from_finding(text: impl Into<String>) -> Self {
        Self::default().with_finding(text)
    }

    pub fn with_finding(mut self, text: impl Into<String>) -> Self {
        self.findings.push(Finding { kind: FindingKind::Inspection, text: text.into() });
        self
    }

    pub fn with_hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    /// Adds the command unless [`format_command`] refuses it.
    pub fn with_command(mut self, words: &[&str]) -> Self {
        self.commands.extend(format_command(words));
        self
    }

    /// Appends the findings of `other`. Its hint and commands are used only if `self` has no hint.
    pub fn merge_fix(mut self, other: Self) -> Self {
        self.findings.extend(other.findings);
        if self.hint.is_none() {
            self.hint = other.hint;
            self.commands.extend(other.commands);
            self.replaces_memory_advice = other.replaces_memory_advice;
        }
        self
    }

    pub fn apply_to(self, event: &mut Event) {
        let Some(diagnosis) = &mut event.diagnosis else { return };
        if self.replaces_memory_advice {
            event.advice.retain(|advice| advice.kind != AdviceKind::Memory);
        }
        if let Some(hint) = self.hint {
            let generic_hint = std::mem::replace(&mut diagnosis.hint, hint);
            let summary = diagnosis.summary.as_str().into();
            diagnosis.public.get_or_insert(DiagnosisText { summary, hint: generic_hint });
            diagnosis.commands.clear();
        }
        diagnosis.findings.extend(self.findings);
        diagnosis.commands.extend(self.commands);
    }
}

/// Masks secrets in a `value` from the user's files, and encloses it in backticks.
pub fn quote_masked(value: &str) -> String {
    quote_code(&mask_secrets(value))
}

/// Joins `words` with shell quoting. `None` if a message cannot show the command unchanged.
pub fn format_command(words: &[&str]) -> Option<String> {
    let command = words.iter().map(|word| quote_word(word)).collect::<Vec<_>>().join(" ");
    let is_displayable = command.len() <= MAX_COMMAND_LENGTH
        && !command.contains(['`', '…', char::REPLACEMENT_CHARACTER])
        && !command.contains("***")
        && sanitize_text(&command) == command
        && mask_secrets(&command) == command;
    is_displayable.then_some(command)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Cause, Diagnosis, EventKind, Job, Timestamp};

    #[test]
    fn command_is_quoted_or_refused() {
        assert_eq!(format_command(&["mkdir", "-p", "a b/$(x)'"]).unwrap(), r"mkdir -p 'a b/$(x)'\'''");
        for word in ["a\nb", "a`b", "password=hunter2hunter2"] {
            assert_eq!(format_command(&["mkdir", word]), None, "{word}");
        }
    }

    #[test]
    fn generic_hint_stays_the_public_one() {
        let mut event = Event::new(EventKind::Failed, Timestamp::from_unix(0), Job::default());
        event.diagnosis = Some(Diagnosis::new(Cause::LaunchError, "It failed.", "Generic."));
        Fix::from_finding("Seen.").with_hint("Private.").apply_to(&mut event);
        let diagnosis = event.diagnosis.unwrap();
        assert_eq!(diagnosis.hint, "Private.");
        assert_eq!(diagnosis.public.unwrap().hint, "Generic.");
    }
}
