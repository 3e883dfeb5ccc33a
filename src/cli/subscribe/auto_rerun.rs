//! The rules that `subscribe --auto-rerun` writes.

use super::RuleOptions;
use crate::config::{Config, ConfigError};

const RULES: [&str; 3] = [
    r#"name = "rerun with more memory"
on = ["failed", "completed"]
cause = "out-of-memory"
max_reruns = 2"#,
    r#"name = "rerun with more time"
on = "failed"
cause = "time-limit"
max_reruns = 1"#,
    r#"name = "rerun after a node failure"
on = "failed"
cause = "node-failure"
max_reruns = 2"#,
];

/// Returns the TOML lines of each rule, without `notify`. `options` select the jobs.
pub fn build_rules(options: &RuleOptions, config: &Config) -> Result<Vec<String>, ConfigError> {
    if !config.allows_actions() {
        return Err(ConfigError::new(
            "--auto-rerun: the site forbids automatic reruns (`allow_actions = false`)".into(),
        ));
    } else if !options.format_event_conditions()?.is_empty() {
        return Err(ConfigError::new(
            "--auto-rerun chooses its own events: combine it only with options that select jobs".into(),
        ));
    }
    let jobs = options.format_job_conditions()?;
    Ok(RULES.iter().map(|rule| format!("{rule}\naction = \"rerun\"\n{jobs}interactive = false")).collect())
}
