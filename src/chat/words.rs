//! Splits a chat message into the words of a command line, and undoes what phones and chat clients do to it.

const DASHES: [char; 5] = ['-', '\u{2010}', '\u{2013}', '\u{2014}', '\u{2212}'];
const DOUBLE_QUOTES: [char; 4] = ['"', '“', '”', '„'];
const SINGLE_QUOTES: [char; 3] = ['\'', '‘', '’'];

/// Drops a leading mention or program name, and lowers the case of the command and its options.
pub fn split_command(text: &str) -> Vec<String> {
    let is_address =
        |word: &String| word.starts_with('@') || word.trim_start_matches('/').eq_ignore_ascii_case("jobherald");
    let mut words: Vec<_> = split_words(&text.replace('`', " ")).into_iter().skip_while(is_address).collect();
    let Some((name, arguments)) = words.split_first_mut() else { return words };
    *name = name.trim_start_matches(DASHES).trim_start_matches('/').trim_end_matches(['.', '!', '?']).to_lowercase();
    for word in arguments {
        *word = normalize_option(word);
    }
    words
}

/// A quotation mark counts only at the start of a word.
fn split_words(text: &str) -> Vec<String> {
    let mut words = Vec::new();
    let mut rest = text.trim_start();
    while !rest.is_empty() {
        let split_quoted = |quotes: &[char]| rest.strip_prefix(quotes)?.split_once(quotes);
        let (word, after) = split_quoted(&DOUBLE_QUOTES)
            .or_else(|| split_quoted(&SINGLE_QUOTES))
            .or_else(|| rest.split_once(char::is_whitespace))
            .unwrap_or((rest, ""));
        words.push(word.into());
        rest = after.trim_start();
    }
    words
}

/// Phones replace `--` with one long dash.
fn normalize_option(word: &str) -> String {
    let option = word.trim_start_matches(DASHES);
    let name_length = option.find('=').unwrap_or(option.len());
    match name_length {
        _ if option == word || word == "-" => word.into(),
        1 => format!("-{option}"),
        _ => format!("--{}{}", option[..name_length].to_lowercase(), &option[name_length..]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn changes_by_phones_and_clients_are_undone() {
        for (text, expected) in [
            ("/jobherald Rerun 7 —Yes", &["rerun", "7", "--yes"][..]),
            ("@bot  `jobherald rerun 7 –mem=4G -y`", &["rerun", "7", "--mem=4G", "-y"]),
            ("Why\u{a0}“My job” -M gpu", &["why", "My job", "-M", "gpu"]),
            ("mute 'a b' it's", &["mute", "a b", "it's"]),
            ("Yes.", &["yes"]),
            ("@bot", &[]),
        ] {
            assert_eq!(split_command(text), expected, "{text}");
        }
    }
}
