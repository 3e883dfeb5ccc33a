//! The fix for a local file that Python imported in place of an installed module.

use super::facts::ShadowFacts;
use super::{Fix, quote_masked, quote_path};

pub fn judge_shadowing(name: &str, facts: &ShadowFacts) -> Fix {
    let local_file = quote_path(&facts.local_file);
    let origin =
        facts.installed.as_ref().map_or_else(|| "that it imports".into(), |path| format!("in {}", quote_path(path)));
    Fix::from_finding(format!(
        "Your {local_file} shadows the module {} {origin}: Python imports from the script's directory first.",
        quote_masked(name)
    ))
    .with_hint(format!("Rename {local_file}, and the imports that refer to it."))
}
