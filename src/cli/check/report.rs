//! Prints findings immediately, and derives the exit status from their counts.

use crate::config::ConfigError;
use crate::util::text::{format_count, sanitize_text};
use anstyle::AnsiColor;
use anyhow::bail;
use std::io::Write;

#[derive(Default)]
pub struct CheckReport {
    warning_count: usize,
    failure_count: usize,
    config_error_count: usize,
}

fn print_finding(label: &str, color: AnsiColor, finding: &str, remedy: &str) {
    let style = color.on_default().bold();
    let mut out = anstream::stdout();
    let _ = writeln!(out, "{style}{label:<8}{style:#} {}", sanitize_text(finding));
    for line in remedy.lines() {
        let _ = writeln!(out, "{:8} {}", "", sanitize_text(line));
    }
}

impl CheckReport {
    pub fn add_success(&mut self, finding: impl AsRef<str>) {
        print_finding("ok", AnsiColor::Green, finding.as_ref(), "");
    }

    /// The setup is valid, but probably unintended. Exit status 0.
    pub fn add_warning(&mut self, finding: impl AsRef<str>, remedy: impl AsRef<str>) {
        self.warning_count += 1;
        print_finding("warning", AnsiColor::Yellow, finding.as_ref(), remedy.as_ref());
    }

    /// A connection or access test failed. Exit status 1.
    pub fn add_failure(&mut self, finding: impl AsRef<str>, remedy: impl AsRef<str>) {
        self.failure_count += 1;
        print_finding("failed", AnsiColor::Red, finding.as_ref(), remedy.as_ref());
    }

    /// A file is invalid. Exit status 2.
    pub fn add_config_error(&mut self, finding: impl AsRef<str>, remedy: impl AsRef<str>) {
        self.config_error_count += 1;
        print_finding("mistake", AnsiColor::Red, finding.as_ref(), remedy.as_ref());
    }

    pub fn print_totals(self) -> anyhow::Result<()> {
        let counts =
            [(self.config_error_count, "mistake"), (self.failure_count, "failure"), (self.warning_count, "warning")];
        let summary: Vec<_> =
            counts.into_iter().filter(|(n, _)| *n > 0).map(|(n, noun)| format_count(n, noun)).collect();
        let summary = summary.join(", ");
        match (self.config_error_count, self.failure_count, self.warning_count) {
            (0, 0, 0) => crate::cli::print_lines("\nAll is well."),
            (0, 0, _) => crate::cli::print_lines(format!("\nNothing failed; {summary}.")),
            (0, ..) => bail!("the check found {summary}"),
            _ => bail!(ConfigError::new(format!("the check found {summary}"))),
        }
        Ok(())
    }
}
