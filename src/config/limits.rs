//! Enforces resource limits on a TOML file before it is parsed.

use std::ops::Range;
use toml_parser::lexer::{Token, TokenKind};

pub const MAX_DEPTH: usize = 32;
/// The maximum number of patterns in one subscription. Each is compiled to an automaton that the site's watcher keeps.
pub const MAX_PATTERNS: usize = 500;

fn lex_tokens(text: &str) -> impl Iterator<Item = Token> {
    toml_parser::Source::new(text).lex()
}

fn get_span(token: Token) -> Range<usize> {
    token.span().start()..token.span().end()
}

/// The parser limits brackets and dotted keys separately. Together they can overflow the stack.
pub fn find_excess_nesting(text: &str) -> Option<Range<usize>> {
    let mut depth = 0;
    let mut bracket_depths = Vec::new();
    let is_too_deep = |token: &Token| {
        match token.kind() {
            TokenKind::Dot => depth += 1,
            TokenKind::LeftCurlyBracket | TokenKind::LeftSquareBracket => {
                depth += 1;
                bracket_depths.push(depth);
            }
            TokenKind::RightCurlyBracket | TokenKind::RightSquareBracket => {
                depth = bracket_depths.pop().unwrap_or(1) - 1
            }
            TokenKind::Comma | TokenKind::Newline => depth = bracket_depths.last().copied().unwrap_or(0),
            _ => {}
        }
        depth > MAX_DEPTH
    };
    lex_tokens(text).find(is_too_deep).map(get_span)
}

pub fn find_excess_pattern(text: &str) -> Option<Range<usize>> {
    // An escape sequence can encode a wildcard.
    let is_pattern =
        |span: &Range<usize>| text.get(span.clone()).is_some_and(|text| text.contains(['*', '?', '[', '{', '\\']));
    lex_tokens(text)
        .filter(|token| token.kind().encoding().is_some())
        .map(get_span)
        .filter(is_pattern)
        .nth(MAX_PATTERNS)
}
