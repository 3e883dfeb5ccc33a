//! Masks tokens, keys and passwords in a line of a log.

use super::pattern::compile_built_in;
use regex::bytes::{Captures, Regex};
use std::sync::LazyLock;

pub(super) const MASK: &str = "***";

/// Suffixes of parameter names whose values are secrets.
const SECRET_NAME: &str = r"(password|passwd|passphrase|[_-]pass|[_-]pwd|secret|token|credentials?|apikey|[_-]auth|[_-]jwt|cookie|(api|access|secret|private|license|licence|account|auth|wandb|openai|encryption)[ _-]?key|_key)";

/// In each pattern the group `secret` is masked. The group `name` is the parameter that it is assigned to.
static SECRET_PATTERNS: LazyLock<Vec<Regex>> = LazyLock::new(|| {
    let value = r#"(?<secret>"[^"]*"?|'[^']*'?|[^\s"']+)"#;
    let patterns = [
        // Recognised by the preceding text.
        format!(r#"(?i)(?<name>[\w-]*{SECRET_NAME})\\?["']?\]? ?(=>|[=:]) *{value}"#),
        format!(
            r#"(?i)(--(?<name>[\w-]*{SECRET_NAME}|key|pass)|sshpass +-p|wandb login( --\w+)*|setenv +\w*{SECRET_NAME})["']?,? +{value}"#
        ),
        r#"(?i)(authorization["']?[=:] *["']?(\w+ +)?|\bbearer +)(?<secret>[^\s"']{8,})"#.into(),
        r#"(?i)\b(key|pass|pwd|auth)["']? ?[=:] *["']?(?<secret>[\w+/=-]{20,})"#.into(),
        r"://[^\s/:@]*:(?<secret>[^\s/]+)@".into(),
        r"https?://(?<secret>[\w-]{20,})@".into(),
        r#"(curl|wget)\b.*? (-u|--user)[ =]?["']?[^\s:]+:(?<secret>[^\s"']+)"#.into(),
        r"(mysql|mariadb)\w* (.*? )??-p(?<secret>\S+)".into(),
        r#"(?i)[?&](key|sig|auth|code|[\w-]*signature)=(?<secret>[^\s&"']+)"#.into(),
        r#"(hooks\.slack\.com/\w+|/api/webhooks|/webhookb2|/hooks)/(?<secret>[\w/@-]{20,})"#.into(),
        // Recognised by their format.
        r"\b(?<secret>(hf_|gh[pousr]_|npm_|[sr]k_live_|gsk_)[A-Za-z0-9]{20,}|(github_pat_|glpat-|sk-|xox[a-z]-|xapp-|pypi-|AIza|ya29\.|wandb_v1_|nvapi-)[\w-]{20,}|(AKIA|ASIA)[A-Z0-9]{16}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)".into(),
        // A private key on one line, and each line of a wrapped one.
        r"PRIVATE KEY-----(?<secret>.+)".into(),
        r"(^|: )\s*(?<secret>[A-Za-z0-9+/]{64}|[A-Za-z0-9+/]{70}|[A-Za-z0-9+/]{8,}==?)\s*$".into(),
    ];
    patterns.iter().map(|pattern| compile_built_in(pattern)).collect()
});

/// Booleans, nulls, empty strings, unexpanded variables, placeholders and the next option.
static NON_SECRET_VALUE: LazyLock<Regex> = LazyLock::new(|| {
    compile_built_in(
        r"^((?i:true|false|none|null|nil|yes|no|on|off|auto|required|missing|unset)|\$\{\w+\}|\$[A-Z]+(_[A-Z]+)+|</?[A-Za-z_|]+>|--[a-z]+([_-][a-z]+)*|)$",
    )
});

/// Parameters of language models and parsers, whose tokens are units of text.
static TEXT_TOKEN_NAME: LazyLock<Regex> = LazyLock::new(|| {
    compile_built_in(
        r"(?i)(^|[_-])(max|min|num|n|per|new|eos|bos|pad|unk|sep|cls|mask|start|end|stop|first|last|special)[_-]?token$",
    )
});

/// Lower-case `*_key` parameters usually name a dictionary key or a column, unless they match `CREDENTIAL_KEY_NAME`.
static LOOKUP_KEY_NAME: LazyLock<Regex> = LazyLock::new(|| compile_built_in(r"^[a-z\d_-]+_key$"));
static CREDENTIAL_KEY_NAME: LazyLock<Regex> = LazyLock::new(|| {
    compile_built_in(
        "api|access|secret|priv|licen|account|auth|wandb|openai|crypt|sign|master|ssh|app|client|admin|service|subscription|shared|session|deploy|aws|user|pass",
    )
});

/// An identifier or a dotted path of words, as opposed to random characters.
static IDENTIFIER: LazyLock<Regex> = LazyLock::new(|| {
    let word = r"([A-Z]?[a-z]{1,14}|[A-Z]{1,14})\d?";
    compile_built_in(&format!(r"^{word}([_./-]{word})*$"))
});

/// Returns `line` with `***` in place of everything that looks like a secret.
pub fn mask_secrets(line: &str) -> String {
    let mut secrets: Vec<_> = SECRET_PATTERNS
        .iter()
        .flat_map(|regex| regex.captures_iter(line.as_bytes()))
        .filter(|captures| !is_ordinary_parameter(captures))
        .filter_map(|captures| Some(captures.name("secret")?.range()))
        .collect();
    secrets.sort_by_key(|secret| secret.start);
    let mut masked = String::new();
    let mut copied_len = 0;
    for secret in secrets {
        if secret.start >= copied_len {
            masked += &line[copied_len..line.floor_char_boundary(secret.start)];
            masked += MASK;
        }
        copied_len = copied_len.max(line.ceil_char_boundary(secret.end));
    }
    masked + &line[copied_len..]
}

/// Whether a parameter whose name suggests a secret has a value that is not one.
fn is_ordinary_parameter(captures: &Captures) -> bool {
    let (Some(name), Some(value)) = (captures.name("name"), captures.name("secret")) else { return false };
    let name = String::from_utf8_lossy(name.as_bytes());
    let value = String::from_utf8_lossy(value.as_bytes());
    let value = value.trim_end_matches([',', ';', ')', ']', '.']).trim_matches(['"', '\'']);
    let value = if value.starts_with('$') { value } else { value.trim_end_matches('}') };
    // A usage message shows `--api-key API_KEY`.
    let is_metavariable = name.contains(char::is_lowercase) && value == name.replace('-', "_").to_uppercase();
    let is_text_token = TEXT_TOKEN_NAME.is_match(name.as_bytes()) && value.len() <= 16;
    let is_lookup_key = LOOKUP_KEY_NAME.is_match(name.as_bytes())
        && !CREDENTIAL_KEY_NAME.is_match(name.as_bytes())
        && IDENTIFIER.is_match(value.as_bytes());
    NON_SECRET_VALUE.is_match(value.as_bytes()) || is_metavariable || is_text_token || is_lookup_key
}
