//! Judges the facts that probes gathered, and writes the fix that they support.
//!
//! A finding states only what a probe saw. Where the facts support no fix, the generic hint stays.

mod access;
mod environment;
pub mod facts;
mod fix;
mod inputs;
mod missing_path;
mod problem;
mod shadowing;
mod software;
mod space;
pub mod spelling;
mod wrong_name;

pub use access::judge_access;
pub use environment::JobEnvironment;
pub use fix::{Fix, format_command, quote_masked};
pub use inputs::{PATH_LITERAL, find_path_literal, identify_input_query, judge_inputs};
pub use missing_path::{judge_missing_path, judge_pattern, judge_unexpanded_path};
pub use problem::{Operation, PathUse, Problem, identify_problem};
pub use shadowing::judge_shadowing;
pub use software::{judge_conda_setup, judge_software};
pub use space::judge_space;
pub use wrong_name::{judge_environment_name, judge_module_name};

use std::path::Path;

fn quote_path(path: &Path) -> String {
    quote_masked(&path.to_string_lossy())
}

fn write_replacement_hint(existing: &str, typed: &str) -> String {
    format!("If that is the one you meant, write {} in place of {}.", quote_masked(existing), quote_masked(typed))
}

/// Returns `` `a`, `b` and 3 more ``.
fn format_list(values: &[impl AsRef<str>]) -> String {
    const MAX_LISTED: usize = 5;
    let mut items: Vec<_> = values.iter().take(MAX_LISTED).map(|value| quote_masked(value.as_ref())).collect();
    if values.len() > MAX_LISTED {
        items.push(format!("{} more", values.len() - MAX_LISTED));
    }
    match items.split_last() {
        Some((last, others)) if !others.is_empty() => format!("{} and {last}", others.join(", ")),
        _ => items.concat(),
    }
}
