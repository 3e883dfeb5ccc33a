//! Converts an error to the question that probes can answer.

use super::JobEnvironment;
use super::facts::Software;
use crate::diagnose::log::ErrorSubject;
use crate::model::Cause;
use crate::parse::script::{ShellCommand, Word};
use crate::util::text::compile_regex;
use regex::Regex;
use serde::{Deserialize, Serialize};
use std::sync::LazyLock;

#[derive(Debug, PartialEq)]
pub enum Problem {
    MissingSoftware(Software),
    UnknownModule(String),
    UnknownEnvironment(String),
    CondaUnavailable,
    /// A Python module lacks what was expected of it.
    UnexpectedModule(String),
    MissingPath(PathUse),
    DeniedPath(PathUse),
    NoSpace {
        path: Option<String>,
        is_quota: bool,
    },
}

#[derive(Debug, PartialEq)]
pub struct PathUse {
    /// As the job wrote it.
    pub path: String,
    pub operation: Operation,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Operation {
    Read,
    Write,
    /// The path is a directory that the job creates, or writes in.
    WriteDirectory,
    /// Slurm opens it for the job's output.
    OpenLog,
    Unknown,
}

static UNEXPECTED_MODULE: LazyLock<Regex> = LazyLock::new(|| {
    compile_regex(
        r"module '([^'.]+)'(?: from '[^']*')? has no attribute|cannot import name '[^']+' from (?:partially initialized module )?'([^'.]+)'|'([^'.]+)' is not a package",
    )
});
static UNLOADABLE_MODULE: LazyLock<Regex> = LazyLock::new(|| compile_regex(r#"as requested: "([^"]+)""#));
static LINKER_OPTION: LazyLock<Regex> = LazyLock::new(|| compile_regex(r"find (?:library )?-l([\w.+-]+)"));
/// The operand in the message of a core utility, which may have neither a slash nor an extension.
static OPERAND: LazyLock<Regex> = LazyLock::new(|| {
    compile_regex(r"(?:['‘]([^'‘’]+)['’]|^[a-z]+: ([^ :]+)): (?:No such file|Permission denied|Not a directory)")
});
static DIRECTORY_WRITE: LazyLock<Regex> =
    LazyLock::new(|| compile_regex(r"non-existent directory|Parent directory|^mkdir: |[ .]mkdir\("));
static WRITE: LazyLock<Regex> = LazyLock::new(|| {
    compile_regex(
        r#"for writing|(to|not|can't) (create|write|save|touch)|FileOutputStream|^tee: |\.(to_[a-z]+|save[a-z_]*|write[a-z_]*)\(|(open|File)\(.*[, =]\\?['"][wax][bt]?\+?\\?['"]"#,
    )
});
static READ: LazyLock<Regex> = LazyLock::new(|| {
    compile_regex(
        r"for reading|cannot (stat|access)|can't open file|^(cat|cd|head|tail|wc|grep|sort|ls|source|gzip): |open\([^,]*\)|[ .](read|load)[a-z_.]*\(|listdir\(",
    )
});

pub fn identify_problem(subject: &ErrorSubject, environment: &JobEnvironment) -> Option<Problem> {
    // A masked value is not the name that the job used.
    let get_value = |name: &str| subject.values.get(name).filter(|value| !value.contains("***")).cloned();
    let get_path = || get_value("path").or_else(|| find_capture(&OPERAND, &subject.message));
    let to_path_use = |path: String| PathUse { operation: infer_operation(&path, subject, environment), path };
    if let Some(name) = find_capture(&UNEXPECTED_MODULE, &subject.message) {
        return Some(Problem::UnexpectedModule(name));
    }
    let software = match (subject.entry.as_str(), subject.cause) {
        ("module-unknown", _) => {
            return Some(Problem::UnknownModule(
                get_value("module")?.split(['"', ' ']).find(|name| !name.is_empty())?.into(),
            ));
        }
        ("module-not-loaded", _) => {
            return find_capture(&UNLOADABLE_MODULE, &subject.message).map(Problem::UnknownModule);
        }
        ("conda-environment-missing", _) => return get_value("environment").map(Problem::UnknownEnvironment),
        ("conda-not-initialised", _) => return Some(Problem::CondaUnavailable),
        ("setup-command-not-found", _) => {
            return (get_value("command")? == "conda").then_some(Problem::CondaUnavailable);
        }
        ("beside-the-script", _) => {
            let path = get_path().or_else(|| get_value("name"))?;
            return Some(Problem::MissingPath(PathUse { path, operation: Operation::Read }));
        }
        ("setup-file-missing", _) => {
            return Some(Problem::MissingPath(PathUse { path: get_path()?, operation: Operation::Read }));
        }
        (_, Cause::FileNotFound) => return Some(Problem::MissingPath(to_path_use(get_path()?))),
        (_, Cause::PermissionDenied) => return Some(Problem::DeniedPath(to_path_use(get_path()?))),
        (entry, Cause::DiskFull) => return Some(Problem::NoSpace { path: get_path(), is_quota: entry == "quota" }),
        ("nvcc-not-found", _) => Software::Command("nvcc".into()),
        (_, Cause::CommandNotFound) => match get_value("command")? {
            path if path.contains('/') => {
                return Some(Problem::MissingPath(PathUse { path, operation: Operation::Read }));
            }
            name => Software::Command(name),
        },
        ("python-module-missing", _) => Software::PythonPackage(get_value("package")?),
        ("r-package", _) if subject.message.contains("no package called") => Software::RPackage(get_value("package")?),
        ("perl-module", _) => Software::PerlModule(get_value("package")?),
        ("missing-header", _) => Software::Header(get_value("header")?),
        ("link-error", _) => Software::LinkedLibrary(format!("lib{}", find_capture(&LINKER_OPTION, &subject.message)?)),
        ("missing-shared-library" | "library-not-loaded", _) => Software::Library(get_value("library")?),
        _ => return None,
    };
    let name = software.get_name();
    let is_name = name.starts_with(|c: char| c.is_alphanumeric() || c == '_')
        && !name.contains("..")
        && (!name.contains('/') || matches!(software, Software::PerlModule(_) | Software::Header(_)));
    is_name.then_some(Problem::MissingSoftware(software))
}

pub(super) fn find_capture(regex: &Regex, text: &str) -> Option<String> {
    Some(regex.captures(text)?.iter().skip(1).flatten().next()?.as_str().into())
}

fn infer_operation(path: &str, subject: &ErrorSubject, environment: &JobEnvironment) -> Operation {
    let may_name_path = |word: &Word| environment.expand_word(word).is_none_or(|text| text == path);
    let names_path = |word: &Word| environment.expand_word(word).is_some_and(|text| text.contains(path));
    let command = environment.commands.iter().rfind(|command| command.iter_words().any(names_path));
    let is_shell_error = matches!(subject.entry.as_str(), "shell-no-such-file" | "not-executable");
    if is_shell_error && let Some(command) = environment.failing_command.or(command) {
        return if command.words.iter().chain(&command.inputs).any(names_path) {
            Operation::Read
        } else if command.outputs.iter().any(|output| may_name_path(&output.target)) {
            Operation::Write
        } else {
            Operation::Unknown
        };
    }
    let join_words = |command: &ShellCommand| command.words.iter().map(|word| word.source.clone() + " ").collect();
    let command_text: Option<String> = command.map(join_words);
    let patterns =
        [(&DIRECTORY_WRITE, Operation::WriteDirectory), (&WRITE, Operation::Write), (&READ, Operation::Read)];
    let texts = [Some(&subject.message), subject.values.get("source"), command_text.as_ref()];
    let find_operation =
        |text: &String| patterns.iter().find(|(regex, _)| regex.is_match(text)).map(|(_, operation)| *operation);
    texts.into_iter().flatten().find_map(find_operation).unwrap_or(Operation::Unknown)
}
