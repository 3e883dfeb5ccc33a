//! Finds a local Python file that has the name of an installed module.

use super::Probe;
use super::directories::{has_software, list_python_directories};
use super::files::read_prefix;
use crate::diagnose::fixes::facts::{ShadowFacts, Software};
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

const MAX_SOURCE_BYTES: u64 = 16 << 10;

#[derive(Serialize, Deserialize)]
pub struct ShadowProbe {
    pub name: String,
    /// The first entry of the job's `sys.path`.
    pub directory: PathBuf,
    /// The prefixes of Python installations.
    pub prefixes: Vec<PathBuf>,
}

impl Probe for ShadowProbe {
    type Facts = Option<ShadowFacts>;

    fn gather_facts(&self) -> Self::Facts {
        let package = self.directory.join(&self.name);
        let local_file = match package.with_extension("py") {
            _ if package.join("__init__.py").is_file() => package,
            module if module.is_file() => module,
            _ => return None,
        };
        let software = Software::PythonPackage(self.name.clone());
        let libraries = self.prefixes.iter().flat_map(|prefix| list_python_directories(prefix));
        let mut directories =
            libraries.flat_map(|library| [library.join("site-packages"), library.join("dist-packages"), library]);
        let installed = directories.find(|directory| has_software(directory, &software));
        let is_shadowing = match &installed {
            // An error inside an installed package is not about a local file.
            Some(directory) => !self.directory.starts_with(directory),
            None => read_prefix(&local_file, MAX_SOURCE_BYTES)?.lines().any(|line| {
                matches!(line.split_whitespace().collect::<Vec<_>>()[..], ["import" | "from", name, ..] if name.split('.').next() == Some(&self.name))
            }),
        };
        is_shadowing.then_some(ShadowFacts { local_file, installed })
    }
}
