//! The fix for a path that does not exist.

use super::facts::{Alternative, AlternativeKind, PathFacts, PatternFacts};
use super::{
    Fix, JobEnvironment, Operation, PathUse, format_command, format_list, quote_masked, quote_path,
    write_replacement_hint,
};
use crate::util::text::format_count;
use std::path::Path;

/// `path` is the absolute form of `usage.path`.
pub fn judge_missing_path(usage: &PathUse, path: &Path, environment: &JobEnvironment, facts: &PathFacts) -> Fix {
    let directory = environment.directory.as_deref();
    let fix = match facts {
        PathFacts::Exists => return Fix::default(),
        PathFacts::DanglingLink { link, target } => Fix::from_finding(format!(
            "{} is a symbolic link to {}, which does not exist here.",
            quote_path(link),
            quote_path(target)
        ))
        .with_hint("Restore the link's target, or point the link to where the data is now."),
        PathFacts::NotADirectory { file } => {
            Fix::from_finding(format!("{} is a file, not a directory.", quote_path(file)))
                .with_hint("Rename that file, or use another path.")
        }
        PathFacts::Missing { alternative: Some(alternative), .. } => {
            describe_alternative(usage, alternative, directory)
        }
        PathFacts::Missing { first_missing, alternative: None } => {
            describe_absence(usage.operation, path, first_missing)
        }
    };
    match directory {
        Some(directory) if !usage.path.starts_with('/') => {
            let caveat = if environment.commands.is_empty() { ", unless the script changes it" } else { "" };
            fix.with_finding(format!(
                "Relative paths start from the working directory, {}{caveat}.",
                quote_path(directory)
            ))
        }
        _ => fix,
    }
}

/// For a path that the job used with a literal `~` or variable, and that exists as `expanded`.
pub fn judge_unexpanded_path(usage: &PathUse, expanded: &Path) -> Fix {
    let literal = if usage.path.contains('~') { "`~`" } else { "variable" };
    let reason = match usage.operation {
        Operation::OpenLog => "Slurm does not expand it in `#SBATCH` lines",
        _ => "only a shell expands it, and quotes can prevent that",
    };
    Fix::from_finding(format!("The {literal} in {} was taken literally: {reason}.", quote_masked(&usage.path)))
        .with_hint(format!("Write the path in full: {}.", quote_path(expanded)))
}

/// For a `pattern` of file names that matches nothing in `directory`.
pub fn judge_pattern(directory: &Path, pattern: &str, facts: &PatternFacts) -> Fix {
    let directory = quote_path(directory);
    match &facts.similar_pattern {
        Some((similar, count)) => Fix::from_finding(format!(
            "{directory} has {} named {}.",
            format_count(*count, "file"),
            quote_masked(similar)
        ))
        .with_hint(write_replacement_hint(similar, pattern)),
        None if facts.file_count == 0 => Fix::from_finding(format!("{directory} is empty.")),
        None => Fix::from_finding(format!(
            "{directory} has {}, such as {}.",
            format_count(facts.file_count, "other file"),
            format_list(&facts.examples)
        )),
    }
}

fn describe_alternative(usage: &PathUse, Alternative { path, kind }: &Alternative, directory: Option<&Path>) -> Fix {
    let existing = quote_path(path);
    let replacement = match directory.and_then(|directory| path.strip_prefix(directory).ok()) {
        Some(relative_path) if usage.path.starts_with("./") => Path::new(".").join(relative_path),
        Some(relative_path) if !usage.path.starts_with('/') => relative_path.into(),
        _ => path.clone(),
    };
    let replace_hint = write_replacement_hint(&replacement.to_string_lossy(), &usage.path);
    match kind {
        AlternativeKind::Case => {
            Fix::from_finding(format!("{existing} exists, and differs only in upper and lower case."))
                .with_hint(replace_hint)
        }
        AlternativeKind::Spelling => {
            Fix::from_finding(format!("{existing} exists, with a similar name.")).with_hint(replace_hint)
        }
        AlternativeKind::OtherDirectory => {
            Fix::from_finding(format!("It is in another directory: {existing}.")).with_hint(replace_hint)
        }
        AlternativeKind::Uncompressed => {
            Fix::from_finding(format!("The uncompressed {existing} exists.")).with_hint(replace_hint)
        }
        AlternativeKind::Compressed => {
            let fix = Fix::from_finding(format!("The compressed {existing} exists."))
                .with_hint("Use that file if the program reads compressed input, or decompress it.");
            let program = match path.extension().and_then(|extension| extension.to_str()) {
                Some("gz") => "gunzip",
                Some("bz2") => "bunzip2",
                Some("xz") => "unxz",
                Some("zst") => "unzstd",
                _ => return fix,
            };
            fix.with_command(&[program, "-k", &path.to_string_lossy()])
        }
    }
}

fn describe_absence(operation: Operation, path: &Path, first_missing: &Path) -> Fix {
    if first_missing == path && operation != Operation::WriteDirectory {
        return match (operation, path.parent(), path.file_name()) {
            (Operation::Read | Operation::Unknown, Some(parent), Some(name)) => Fix::from_finding(format!(
                "The directory {} exists, but has no {}.",
                quote_path(parent),
                quote_path(name.as_ref())
            )),
            _ => Fix::default(),
        };
    }
    let directory = if operation == Operation::WriteDirectory { path } else { path.parent().unwrap_or(path) };
    let command = ["mkdir", "-p", &directory.to_string_lossy()];
    let fix = Fix::from_finding(format!("The directory {} does not exist.", quote_path(first_missing)));
    // A top-level directory is a missing mount or an empty variable, and no user can create it.
    if first_missing.parent() == Some(Path::new("/")) {
        return fix;
    }
    match (operation, format_command(&command)) {
        (Operation::OpenLog, _) => {
            fix.with_hint("Create the directory of the log, then submit the job again.").with_command(&command)
        }
        (Operation::Write | Operation::WriteDirectory, _) => {
            fix.with_hint("Create the directory before the job writes to it.").with_command(&command)
        }
        (Operation::Unknown, Some(command)) => fix.with_hint(format!(
            "If the path is an input, correct it. If it is an output, create its directory first: {}.",
            quote_masked(&command)
        )),
        _ => fix,
    }
}
