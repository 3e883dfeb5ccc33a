//! The literals that a pattern requires, which reject most lines at far less cost than compiling it.

use memchr::memmem;
use regex_syntax::ParserBuilder;
use regex_syntax::hir::{Hir, HirKind};

/// Returns `text` in lower case, with each run of digits replaced by `0`. Most lines of a log differ only in their
/// numbers. If a line contains a literal, its normalized form contains the literal's.
pub fn normalize_text(text: &[u8]) -> Vec<u8> {
    let normalize_byte = |byte: &u8| if byte.is_ascii_digit() { b'0' } else { byte.to_ascii_lowercase() };
    let mut normalized: Vec<_> = text.iter().map(normalize_byte).collect();
    normalized.dedup_by(|byte, previous| *byte == b'0' && *previous == b'0');
    normalized
}

/// The literals that every match of a pattern contains, normalized.
pub enum LiteralPrefilter {
    Literal(Vec<u8>),
    All(Vec<LiteralPrefilter>),
    Any(Vec<LiteralPrefilter>),
}

impl LiteralPrefilter {
    pub fn new(pattern: &str) -> Self {
        // Letter case is ignored here anyway, and these flags would turn each letter into a class.
        let pattern = pattern.replace("(?i)", "").replace("(?i:", "(?:");
        let hir = ParserBuilder::new().unicode(false).utf8(false).build().parse(&pattern);
        hir.map_or(Self::All(Vec::new()), |hir| Self::from_hir(&hir))
    }

    fn from_hir(hir: &Hir) -> Self {
        match hir.kind() {
            HirKind::Literal(literal) => Self::Literal(normalize_text(&literal.0)),
            HirKind::Capture(capture) => Self::from_hir(&capture.sub),
            HirKind::Repetition(repetition) if repetition.min > 0 => Self::from_hir(&repetition.sub),
            HirKind::Concat(parts) => Self::All(parts.iter().map(Self::from_hir).collect()),
            HirKind::Alternation(branches) => Self::Any(branches.iter().map(Self::from_hir).collect()),
            _ => Self::All(Vec::new()),
        }
    }

    /// Returns the longest set of literals of which every match contains at least one.
    pub fn select_literals(&self) -> Option<Vec<&[u8]>> {
        match self {
            Self::Literal(literal) => Some(vec![literal]),
            Self::Any(branches) => {
                Some(branches.iter().map(Self::select_literals).collect::<Option<Vec<_>>>()?.concat())
            }
            Self::All(parts) => parts
                .iter()
                .filter_map(Self::select_literals)
                .max_by_key(|literals| literals.iter().map(|literal| literal.len()).min()),
        }
    }

    pub fn accepts_line(&self, normalized_line: &[u8]) -> bool {
        match self {
            Self::Literal(literal) => memmem::find(normalized_line, literal).is_some(),
            Self::All(parts) => parts.iter().all(|part| part.accepts_line(normalized_line)),
            Self::Any(branches) => branches.iter().any(|branch| branch.accepts_line(normalized_line)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selects_only_literals_that_every_match_contains() {
        let select = |pattern| {
            LiteralPrefilter::new(pattern)
                .select_literals()
                .map(|literals| String::from_utf8(literals.join(&b'|')).unwrap())
        };
        assert_eq!(select(r"(?i)^a\d+(optional words)? Then (?<x>.+)").as_deref(), Some(" then "));
        assert_eq!(select(r"x (?i:first|other one)").as_deref(), Some("first|other one"));
        assert_eq!(select(r"word|\d+"), None);
    }

    #[test]
    fn literal_that_ends_inside_a_number_is_accepted() {
        let prefilter = LiteralPrefilter::new(r"Signal 1\d\d on GPU");
        assert!(prefilter.accepts_line(&normalize_text(b"signal 139 on gpu7")));
        assert!(!prefilter.accepts_line(&normalize_text(b"signal x on gpu7")));
    }

    #[test]
    fn accepts_only_lines_with_a_literal_of_each_part() {
        let prefilter = LiteralPrefilter::new(r"(cannot|unable to) \w+ File");
        assert!(prefilter.accepts_line(b"unable to open file"));
        assert!(!prefilter.accepts_line(b"unable to open it"));
    }
}
