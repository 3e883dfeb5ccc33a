//! Decides whether two events report the same error.

use crate::model::{Cause, Event, Exit};
use crate::util::text::compile_regex;
use regex::Regex;
use std::sync::LazyLock;

/// Addresses, hashes, durations, sizes and other numbers that differ between occurrences of one error.
static VOLATILE_NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    const HEXADECIMAL: &str = r"\b0x[0-9a-f]+|\b[0-9a-f]{8,}(?:-[0-9a-f]{4,})*\b";
    const QUANTITY: &str = r"[0-9]+(?:[.,:][0-9]+)*(?: ?(?:[kmgtp]i?b?|bytes|min|[dhs])\b)?";
    compile_regex(&format!(r"(?i-u) *(?:{HEXADECIMAL}|{QUANTITY}(?: +{QUANTITY})*)"))
});

/// Equal for events that have the same headline and quoted error, volatile numbers aside.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct ErrorSignature {
    headline: String,
    quote: Option<String>,
    /// The commands, packages or modules that the diagnosis names. Their digits count: `python2` is not `python3`.
    software_names: Vec<String>,
    /// Distinguishes failures for which no line is quoted.
    exit: Option<(u8, u8)>,
}

impl ErrorSignature {
    /// `None` for an event without a diagnosis.
    pub fn from_event(event: &Event) -> Option<Self> {
        use Cause::*;
        let diagnosis = event.diagnosis.as_ref()?;
        let quote = diagnosis.evidence.as_ref().map(|evidence| mask_numbers(&evidence.text));
        let mut software_names = Vec::new();
        let mut exit = None;
        match diagnosis.cause {
            CommandNotFound | MissingLibrary | MissingPackage | EnvironmentSetup if quote.is_some() => {
                let values = diagnosis.summary.list_quoted_values();
                // An absolute path may hold a job id or a task index.
                software_names.extend(values.filter(|value| !value.starts_with('/')).map(String::from));
            }
            Unknown | ProgramError | Crash if quote.is_none() && event.is_failure() => {
                exit = event.job.outcome.exit.map(|Exit { code, signal }| (code, signal));
            }
            _ => {}
        }
        Some(Self { headline: mask_numbers(diagnosis.summary.headline()), quote, software_names, exit })
    }

    pub fn compute_hash(&self) -> i64 {
        let exit = self.exit.map_or([0; 3], |(code, signal)| [1, code, signal]);
        let mut parts = vec![self.headline.as_bytes(), self.quote.as_deref().unwrap_or_default().as_bytes(), &exit];
        parts.extend(self.software_names.iter().map(String::as_bytes));
        crate::util::text::compute_hash(&parts)
    }
}

fn mask_numbers(text: &str) -> String {
    VOLATILE_NUMBER.replace_all(text, "#").into_owned()
}

#[cfg(test)]
mod tests {
    use super::mask_numbers;

    #[test]
    fn volatile_numbers_are_masked_with_their_units() {
        for (first, second) in [
            ("its time limit of 4 h", "its time limit of 1 d 12 h"),
            ("Tried to allocate 20.00 MiB (GPU 0)", "Tried to allocate 1.50 GiB (GPU 3)"),
            ("segfault at 0x7ffe12ab in 3fa9c0de11", "segfault at 0xdead in 99bb00aa42"),
            ("[12:00:01] cannot open sample7.bam", "[03:10:59] cannot open sample112.bam"),
        ] {
            assert_eq!(mask_numbers(first), mask_numbers(second));
        }
        assert_ne!(mask_numbers("KeyError: 'loss'"), mask_numbers("KeyError: 'label'"));
    }
}
