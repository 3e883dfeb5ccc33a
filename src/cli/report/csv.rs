//! CSV (RFC 4180) in which no text is a formula.

use super::Fields;
use crate::util::text::sanitize_text;
use serde_json::Value;

pub fn format_csv(keys: &[&str], records: &[Fields]) -> String {
    let mut lines = vec![keys.join(",")];
    for fields in records {
        let format_cell = |key: &&str| match fields.iter().find(|(name, _)| name == key) {
            None | Some((_, Value::Null)) => String::new(),
            Some((_, Value::String(text))) => quote_text(text),
            Some((_, number)) => number.to_string(),
        };
        lines.push(keys.iter().map(format_cell).collect::<Vec<_>>().join(","));
    }
    lines.join("\r\n") + "\r\n"
}

/// An apostrophe precedes a formula character at the start of the cell. It also does after a semicolon, where a
/// spreadsheet with that separator starts a new cell.
fn quote_text(text: &str) -> String {
    let is_formula = |part: &str| {
        let part = part.trim_start_matches(|c: char| c.is_whitespace() || c == '"');
        part.starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠'])
    };
    let escape_part = |part: &str| if is_formula(part) { format!("'{part}") } else { part.into() };
    let text = sanitize_text(text).split(';').map(escape_part).collect::<Vec<_>>().join(";");
    if text.contains([',', ';', '"']) { format!("\"{}\"", text.replace('"', "\"\"")) } else { text }
}

#[cfg(test)]
mod tests {
    use super::quote_text;

    #[test]
    fn formulas_and_separators_are_escaped() {
        assert_eq!(
            ["lab", "=1+1", "\t@x", "a,\"b\"\n", "a;-2"].map(quote_text),
            ["lab", "'=1+1", "' @x", "\"a,\"\"b\"\" \"", "\"a;'-2\""]
        );
    }
}
