//! Sanitizes user-controlled text, and formats numbers.
//!
//! In generated sentences, user-controlled text is enclosed in backticks, and everything else is trusted. Renderers
//! escape the two differently.

use regex::Regex;
use std::borrow::Cow;
use std::fmt::Write;

use super::time::{DAY, HOUR, MINUTE, Seconds};

/// A 16-byte string. Most of Slurm's values fit inline, and a longer one is shared between its clones.
pub type Text = lean_string::LeanString;

/// Returns `text` as one line without escape sequences, control characters or bidirectional overrides.
pub fn sanitize_text(text: &str) -> Cow<'_, str> {
    // Without an early exit, the first scan is vectorized.
    let is_printable_ascii = text.bytes().fold(true, |is_printable, byte| is_printable & matches!(byte, b' '..=b'~'));
    if is_printable_ascii || !text.contains(is_unsafe) {
        return text.into();
    }
    let spaced = text.replace(['\t', '\r', '\n', '\u{85}', '\u{2028}', '\u{2029}'], " ");
    strip_ansi_escapes::strip_str(spaced).replace(is_unsafe, "").into()
}

fn is_unsafe(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{feff}')
}

/// Returns what follows the last `/` of `path`, or all of it.
pub fn get_file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Compiles a pattern that is part of the source code.
pub fn compile_regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("built-in patterns are tested")
}

/// Serializes `value` as one line of JSON that is safe to print on a terminal. JSON itself escapes only the first 32 control characters.
pub fn to_safe_json(value: &impl serde::Serialize) -> serde_json::Result<String> {
    let json = serde_json::to_string(value)?;
    if json.bytes().all(|byte| byte < 0x7f) {
        return Ok(json);
    }
    let escape_char = |c: char| if is_unsafe(c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
    Ok(json.chars().map(escape_char).collect())
}

/// Truncates `text` to `max` characters, including a final ellipsis.
pub fn truncate_text(text: &str, max: usize) -> Cow<'_, str> {
    if text.len() <= max || text.chars().nth(max).is_none() {
        return text.into();
    }
    text.chars().take(max.saturating_sub(1)).chain(['…']).collect()
}

/// Sanitizes and truncates a user-controlled `value`, and encloses it in backticks.
pub fn quote_code(value: &str) -> String {
    let sanitized = sanitize_text(value);
    let text = truncate_text(&sanitized, 300);
    let text = if text.contains('`') { text.replace('`', "'").into() } else { text };
    ["`", &text, "`"].concat()
}

/// Quotes `word` as one argument of a shell command.
pub fn quote_word(word: &str) -> String {
    let is_plain = !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "_-+./@:,=".contains(c));
    if is_plain { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

/// Splits a summary into its headline, without the period, and the sentences after it.
pub fn split_headline(summary: &str) -> (&str, &str) {
    let mut in_code = false;
    for (at, c) in summary.char_indices() {
        in_code ^= c == '`';
        let rest = &summary[at + c.len_utf8()..];
        if c == '.' && !in_code && (rest.is_empty() || rest.starts_with(' ')) {
            return (&summary[..at], rest.trim_start());
        }
    }
    (summary, "")
}

/// Formats the two largest units: `24 s`, `5 h 1 min`, `1 d 21 h`.
pub fn format_duration(duration: Seconds) -> String {
    let format_units =
        |large: Seconds, large_name: &str, small: Seconds, small_name: &str| match duration % large / small {
            0 => format!("{} {large_name}", duration / large),
            rest => format!("{} {large_name} {rest} {small_name}", duration / large),
        };
    if duration < MINUTE {
        format!("{} s", duration.0.max(0))
    } else if duration < HOUR {
        format_units(MINUTE, "min", Seconds(1), "s")
    } else if duration < DAY {
        format_units(HOUR, "h", MINUTE, "min")
    } else {
        format_units(DAY, "d", HOUR, "h")
    }
}

/// Formats `bytes` in powers of 1024, as Slurm does: `500M`, `8.3G`, `78G`.
pub fn format_size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog(1024) as usize).clamp(1, 5);
    let value = bytes as f64 / 1024f64.powi(power as i32);
    let number = format!("{value:.*}", usize::from(value < 10.0));
    format!("{}{}", number.trim_end_matches(".0"), ["K", "M", "G", "T", "P"][power - 1])
}

/// Formats `number` with a singular or plural `noun`: `1 job`, `3 jobs`.
pub fn format_count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Returns 32 hex digits that depend only on `parts`, on every host and in every version.
pub fn compute_fingerprint(parts: &[&[u8]]) -> String {
    let mut hex = String::with_capacity(32);
    let _ = write!(hex, "{:032x}", compute_digest(parts));
    hex
}

/// Like [`compute_fingerprint`], but fits an SQL integer.
pub fn compute_hash(parts: &[&[u8]]) -> i64 {
    compute_digest(parts) as i64
}

fn compute_digest(parts: &[&[u8]]) -> u128 {
    let mut digest = ring::digest::Context::new(&ring::digest::SHA256);
    for part in parts {
        digest.update(&(part.len() as u64).to_le_bytes());
        digest.update(part);
    }
    digest.finish().as_ref()[..16].iter().fold(0, |number, &byte| number << 8 | u128::from(byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quoting_removes_backticks_and_control_characters() {
        assert_eq!(quote_code("a`b\x1b[31m\r\nc\u{202e}d"), "`a'b  cd`");
    }

    #[test]
    fn headline_does_not_end_inside_code_or_a_number() {
        assert_eq!(split_headline("`a. b` used 8.3G. More."), ("`a. b` used 8.3G", "More."));
    }

    #[test]
    fn durations_and_sizes_are_formatted() {
        assert_eq!(
            [24, 60, 18_113, 162_290].map(Seconds).map(format_duration),
            ["24 s", "1 min", "5 h 1 min", "1 d 21 h"]
        );
        assert_eq!([500 << 20, 8_912_057_139, 80_000 << 20, 2 << 30].map(format_size), ["500M", "8.3G", "78G", "2G"]);
    }
}
