//! What probes report.

use serde::{Deserialize, Serialize};
use std::path::PathBuf;

/// Software that a job did not find.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Software {
    Command(String),
    Library(String),
    /// The dotted name of the import.
    PythonPackage(String),
    RPackage(String),
    /// Its relative path: `Bio/SeqIO.pm`.
    PerlModule(String),
    /// Its relative path: `gsl/gsl_rng.h`.
    Header(String),
    /// Its file name without the extension: `libgsl`.
    LinkedLibrary(String),
}

impl Software {
    pub fn get_name(&self) -> &str {
        let (Self::Command(name)
        | Self::Library(name)
        | Self::PythonPackage(name)
        | Self::RPackage(name)
        | Self::PerlModule(name)
        | Self::Header(name)
        | Self::LinkedLibrary(name)) = self;
        name
    }

    /// The environment variable that lists the directories in which it is looked up.
    pub fn get_search_variable(&self) -> &'static str {
        match self {
            Self::Command(_) => "PATH",
            Self::Library(_) => "LD_LIBRARY_PATH",
            Self::PythonPackage(_) => "PYTHONPATH",
            Self::RPackage(_) => "R_LIBS",
            Self::PerlModule(_) => "PERL5LIB",
            Self::Header(_) => "CPATH",
            Self::LinkedLibrary(_) => "LIBRARY_PATH",
        }
    }
}

/// An environment module.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Module {
    /// With its version: `GROMACS/2023.3`.
    pub name: String,
    /// The modules that put it on `MODULEPATH`, in the order of loading.
    pub prerequisites: Vec<String>,
}

/// A conda environment or a venv.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PackageEnvironment {
    pub prefix: PathBuf,
    pub is_conda: bool,
    /// The prefix in a venv's `activate` script, if that is another directory.
    pub original_prefix: Option<PathBuf>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct EnvironmentFacts {
    pub environments: Vec<PackageEnvironment>,
    /// The `conda.sh` of the owner's own installation.
    pub conda_script: Option<PathBuf>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct DirectoryFacts {
    /// The directories that hold the software.
    pub directories: Vec<PathBuf>,
    /// A file with the command's name that the owner may not execute.
    pub non_executable: Option<PathBuf>,
    /// Commands or packages with a similar name.
    pub similar_paths: Vec<PathBuf>,
}

/// Every location of the missing software.
#[derive(Debug, Default)]
pub struct SoftwareFacts {
    /// In the known directories of the search variable, and in the usual ones.
    pub installed: DirectoryFacts,
    /// In the job's own directories.
    pub local: DirectoryFacts,
    /// In the interpreter's own libraries. Only its similar names are of use.
    pub interpreter: DirectoryFacts,
    pub environments: EnvironmentFacts,
    /// The highest version first.
    pub modules: Vec<Module>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum PathFacts {
    Exists,
    DanglingLink {
        link: PathBuf,
        target: PathBuf,
    },
    /// `file` is an ancestor of the path.
    NotADirectory {
        file: PathBuf,
    },
    /// `first_missing` is the path itself, or its highest missing ancestor.
    Missing {
        first_missing: PathBuf,
        alternative: Option<Alternative>,
    },
}

/// An existing path that the job may have meant.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Alternative {
    pub path: PathBuf,
    pub kind: AlternativeKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum AlternativeKind {
    Case,
    Spelling,
    Compressed,
    Uncompressed,
    OtherDirectory,
}

/// The file or directory that decides the access to a path: the path itself, or the deepest ancestor that is reachable.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct AccessFacts {
    pub path: PathBuf,
    pub is_ancestor: bool,
    pub is_directory: bool,
    /// It starts with `#!` or an ELF header, or is named like a script.
    pub is_program: bool,
    pub owner: String,
    pub group: String,
    pub is_own: bool,
    pub mode: u32,
    pub can_read: bool,
    pub can_write: bool,
    pub can_execute: bool,
    pub mount_point: PathBuf,
    pub is_read_only_mount: bool,
    pub is_noexec_mount: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Capacity {
    pub used: u64,
    /// 0 if there is none.
    pub limit: u64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct SpaceFacts {
    pub mount_point: PathBuf,
    pub bytes: Capacity,
    pub inodes: Capacity,
    pub quota_bytes: Capacity,
    pub quota_inodes: Capacity,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ShadowFacts {
    pub local_file: PathBuf,
    /// The directory of the installed module. `None` if none was found, but the local file imports its own name.
    pub installed: Option<PathBuf>,
}

/// The directory of a pattern that has no match.
#[derive(Debug, Serialize, Deserialize)]
pub struct PatternFacts {
    pub file_count: usize,
    pub examples: Vec<String>,
    /// The pattern with another spelling of its extension, and the number of its matches.
    pub similar_pattern: Option<(String, usize)>,
}

/// What a program lacked or refused.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum InputQuery {
    /// A column of a table, or a key of a mapping.
    Key(String),
    Identifier(String),
    Option(String),
    /// Text that should have been a number.
    Value(String),
    /// The content of some file.
    Format,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct InputFacts {
    pub source_path: Option<PathBuf>,
    /// The text at the error's location.
    pub source_line: Option<String>,
    /// An identifier or option in the source file that resembles the missing one.
    pub similar_name: Option<String>,
    /// The source file may choose the separator of a table.
    pub has_separator_option: bool,
    pub inputs: Vec<InputFile>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct InputFile {
    pub path: PathBuf,
    pub format: InputFormat,
    /// The first line that has the value of [`InputQuery::Value`].
    pub value_line: Option<usize>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum InputFormat {
    Empty,
    Gzip,
    /// Its name ends in `gz`, and its content is not gzip.
    NotGzip,
    Html,
    LfsPointer,
    Table {
        separator: char,
        columns: Vec<String>,
    },
    Mapping {
        keys: Vec<String>,
    },
    InvalidJson {
        line: usize,
        defect: JsonDefect,
    },
    Other,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum JsonDefect {
    TrailingComma,
    MissingComma,
    SingleQuotes,
    Comment,
    PythonLiteral,
    Truncated,
    Other,
}
