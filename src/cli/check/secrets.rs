//! Finds secrets in world-readable files.

use super::CheckReport;
use crate::cli::keep_alive::quote_for_shell;
use crate::config::resolve_files;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use toml::de::{DeTable, DeValue};
use url::Url;

/// Checks the permissions of the file at `path` and of the secret files that it references.
pub fn check_secrets(report: &mut CheckReport, path: &Path) {
    let get_mode = |path: &Path| path.metadata().ok().filter(|file| file.is_file()).map(|file| file.mode());
    let Some(bytes) = get_mode(path).and_then(|_| std::fs::read(path).ok()) else { return };
    let text = String::from_utf8_lossy(&bytes);
    let Ok(mut table) = DeTable::parse(&text) else { return };
    resolve_files(table.get_mut(), path.parent().unwrap_or(path));
    let mut secrets = Vec::new();
    collect_secrets(table.get_ref(), "", path, &mut secrets);
    secrets.sort();
    for same_file in secrets.chunk_by(|a, b| a.0 == b.0) {
        let file = &same_file[0].0;
        let keys: Vec<_> = same_file.iter().map(|(_, key)| key.as_str()).collect();
        if get_mode(file).is_some_and(|mode| mode & 0o004 != 0) {
            report.add_warning(
                format!("{} is world-readable, and holds a secret ({})", file.display(), keys.join(", ")),
                format!(
                    "Run `chmod 600 {}`, and replace the secret if others may have seen it.",
                    quote_for_shell(file)
                ),
            );
        }
    }
    if get_mode(path).is_some_and(|mode| mode & 0o002 != 0) {
        report.add_warning(
            format!("every user may write to {}", path.display()),
            format!("Run `chmod 600 {}`.", quote_for_shell(path)),
        );
    }
}

/// Adds the file and the dotted key of each secret in `table`, which is at `prefix` in the file `path`.
fn collect_secrets(table: &DeTable, prefix: &str, path: &Path, secrets: &mut Vec<(PathBuf, String)>) {
    let is_webhook = table
        .get("type")
        .and_then(|kind| kind.get_ref().as_str())
        .is_some_and(|kind| kind.eq_ignore_ascii_case("webhook"));
    for (key, value) in table {
        let key = &**key.get_ref();
        let name = format!("{prefix}{key}");
        let is_secret = |text: &str| {
            let has_credentials = |url: Url| url.password().is_some() || (is_webhook && url.query().is_some());
            ["webhook_url", "token", "password", "secret", "topic"].contains(&key)
                || text.parse().is_ok_and(has_credentials)
        };
        let values = value.get_ref().as_array().map_or(std::slice::from_ref(value), |items| items);
        for value in values {
            match value.get_ref() {
                DeValue::String(file) if key == "file" => {
                    secrets.push((file.to_string().into(), prefix.trim_end_matches('.').into()))
                }
                DeValue::String(text) if is_secret(text) => secrets.push((path.into(), name.clone())),
                DeValue::Table(table) => collect_secrets(table, &format!("{name}."), path, secrets),
                _ => {}
            }
        }
    }
}
