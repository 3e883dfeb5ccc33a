//! Looks for software in plain directories.

use super::Probe;
use super::files::{deduplicate_paths, is_executable_file, is_program, iter_names, list_subdirectories, list_tree};
use crate::diagnose::fixes::facts::{DirectoryFacts, Software};
use crate::diagnose::fixes::spelling::is_misspelling;
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};

#[derive(Serialize, Deserialize)]
pub struct DirectoryProbe {
    pub software: Software,
    pub directories: Vec<PathBuf>,
    /// The directories under these are searched too, for the exact name.
    pub tree_roots: Vec<PathBuf>,
}

impl Probe for DirectoryProbe {
    type Facts = DirectoryFacts;

    fn gather_facts(&self) -> DirectoryFacts {
        let directories = deduplicate_paths(self.directories.iter().cloned());
        let tree: Vec<_> = deduplicate_paths(self.tree_roots.clone()).iter().flat_map(|root| list_tree(root)).collect();
        // The directory of a Python package does not belong on the search path.
        let is_package = |directory: &Path| {
            matches!(self.software, Software::PythonPackage(_)) && directory.join("__init__.py").exists()
        };
        let matches = directories
            .iter()
            .chain(&tree)
            .filter(|directory| has_software(directory, &self.software) && !is_package(directory));
        let mut facts =
            DirectoryFacts { directories: deduplicate_paths(matches.cloned()), ..DirectoryFacts::default() };
        match &self.software {
            _ if !facts.directories.is_empty() => {}
            Software::Command(name) => {
                facts.non_executable =
                    directories.iter().map(|directory| directory.join(name)).find(|path| is_program(path));
                facts.similar_paths = list_similar_commands(&directories, name);
            }
            Software::PythonPackage(_) => {
                facts.similar_paths = self.list_similar_packages(&directories, Software::PythonPackage)
            }
            Software::RPackage(_) => facts.similar_paths = self.list_similar_packages(&directories, Software::RPackage),
            _ => {}
        }
        facts
    }
}

impl DirectoryProbe {
    fn list_similar_packages(&self, directories: &[PathBuf], to_software: fn(String) -> Software) -> Vec<PathBuf> {
        let mut packages: Vec<PathBuf> = Vec::new();
        for directory in directories {
            for name in iter_names(directory) {
                let package = name.trim_end_matches(".py");
                if is_misspelling(self.software.get_name(), package)
                    && has_software(directory, &to_software(package.into()))
                    && !packages.iter().any(|known| known.ends_with(&name))
                {
                    packages.push(directory.join(name));
                }
            }
        }
        packages
    }
}

/// Whether `software` is found if `directory` is in its search variable.
pub fn has_software(directory: &Path, software: &Software) -> bool {
    match software {
        Software::Command(name) => is_executable_file(&directory.join(name)),
        Software::Library(name) | Software::PerlModule(name) | Software::Header(name) => directory.join(name).is_file(),
        Software::LinkedLibrary(name) => {
            ["so", "a"].iter().any(|end| directory.join(format!("{name}.{end}")).is_file())
        }
        Software::RPackage(name) => {
            directory.join(name).join("Meta").is_dir() || directory.join(name).join("DESCRIPTION").is_file()
        }
        Software::PythonPackage(name) => {
            let path = directory.join(name.replace('.', "/"));
            path.with_extension("py").is_file() || iter_names(&path).take(1000).any(|name| name.ends_with(".py"))
        }
    }
}

/// The directories of an installation `prefix` that may hold `software`.
pub fn list_prefix_directories(prefix: &Path, software: &Software) -> Vec<PathBuf> {
    match software {
        Software::Command(_) => vec![prefix.join("bin")],
        Software::Library(_) | Software::LinkedLibrary(_) => vec![prefix.join("lib")],
        Software::Header(_) => vec![prefix.join("include")],
        Software::PerlModule(_) => vec![prefix.join("lib/perl5"), prefix.join("lib/perl5/site_perl")],
        Software::RPackage(_) => vec![prefix.join("lib/R/library"), prefix.join("lib64/R/library")],
        Software::PythonPackage(_) => {
            list_python_directories(prefix).iter().map(|directory| directory.join("site-packages")).collect()
        }
    }
}

/// The `lib/python3.11` directories of `prefix`.
pub fn list_python_directories(prefix: &Path) -> Vec<PathBuf> {
    let mut directories =
        [prefix.join("lib"), prefix.join("lib64")].map(|directory| list_subdirectories(&directory)).concat();
    directories.retain(|path| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"python3")));
    directories
}

fn list_similar_commands(directories: &[PathBuf], typed: &str) -> Vec<PathBuf> {
    let mut commands: Vec<PathBuf> = Vec::new();
    for directory in directories {
        // `python` is installed as `python3`.
        let is_similar = |name: &String| {
            is_misspelling(typed, name) || matches!(name.strip_prefix(typed), Some("3" | ".sh" | ".py"))
        };
        for name in iter_names(directory).filter(is_similar) {
            if is_executable_file(&directory.join(&name)) && !commands.iter().any(|known| known.ends_with(&name)) {
                commands.push(directory.join(name));
            }
        }
    }
    commands
}

/// Lists the libraries of the interpreters under `prefixes`.
#[derive(Serialize, Deserialize)]
pub struct InterpreterLibraryProbe {
    pub software: Software,
    pub prefixes: Vec<PathBuf>,
}

impl Probe for InterpreterLibraryProbe {
    type Facts = Vec<PathBuf>;

    fn gather_facts(&self) -> Vec<PathBuf> {
        let mut directories = Vec::new();
        for prefix in &self.prefixes {
            directories.extend(list_prefix_directories(prefix, &self.software));
            if let Software::RPackage(_) = self.software {
                directories.push(prefix.join("lib/R/site-library"));
                continue;
            }
            for directory in list_python_directories(prefix) {
                directories.extend([directory.join("dist-packages"), directory]);
            }
        }
        directories
    }
}

/// Lists the directories to which R and `pip --user` install, such as `~/R/x86_64-pc-linux-gnu-library/4.3`.
#[derive(Serialize, Deserialize)]
pub struct UserLibraryProbe {
    pub software: Software,
    pub home: PathBuf,
}

impl Probe for UserLibraryProbe {
    type Facts = Vec<PathBuf>;

    fn gather_facts(&self) -> Vec<PathBuf> {
        match self.software {
            Software::RPackage(_) => list_subdirectories(&self.home.join("R"))
                .iter()
                .flat_map(|platform| list_subdirectories(platform))
                .collect(),
            _ => list_prefix_directories(&self.home.join(".local"), &self.software),
        }
    }
}
