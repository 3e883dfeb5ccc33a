//! Finds the owner's conda environments and venvs.

use super::Probe;
use super::directories::{has_software, list_prefix_directories};
use super::files::{deduplicate_paths, list_subdirectories, read_prefix};
use crate::diagnose::fixes::facts::{EnvironmentFacts, PackageEnvironment, Software};
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};

const MAX_LIST_BYTES: u64 = 64 << 10;
const MAX_ENVIRONMENTS: usize = 200;
/// Directories that hold environments, relative to the home or a project.
const COLLECTIONS: [&str; 8] =
    [".conda/envs", ".virtualenvs", ".venvs", "venvs", "envs", "virtualenvs", "micromamba/envs", ".pixi/envs"];

#[derive(Serialize, Deserialize)]
pub struct EnvironmentProbe {
    /// If it is set, only the environments that have it are reported.
    pub software: Option<Software>,
    pub home: PathBuf,
    /// The job's own directories, whose environments come first.
    pub project_directories: Vec<PathBuf>,
}

impl Probe for EnvironmentProbe {
    type Facts = EnvironmentFacts;

    fn gather_facts(&self) -> EnvironmentFacts {
        let environments = self.list_environments();
        let mut scripts = environments.iter().map(|environment| environment.prefix.join("etc/profile.d/conda.sh"));
        let conda_script = scripts.find(|script| script.is_file());
        let is_requested = |environment: &PackageEnvironment| {
            self.software.as_ref().is_none_or(|software| {
                list_prefix_directories(&environment.prefix, software)
                    .iter()
                    .any(|directory| has_software(directory, software))
            })
        };
        EnvironmentFacts { environments: environments.into_iter().filter(is_requested).collect(), conda_script }
    }
}

impl EnvironmentProbe {
    fn list_environments(&self) -> Vec<PackageEnvironment> {
        let mut candidates = Vec::new();
        for directory in self.project_directories.iter().chain([&self.home]) {
            // These names are tried directly, since a large directory is listed only in part.
            candidates.extend([".venv", "venv", "env"].map(|name| directory.join(name)));
            candidates.extend(list_subdirectories(directory));
            candidates
                .extend(COLLECTIONS.iter().flat_map(|collection| list_subdirectories(&directory.join(collection))));
        }
        let registry = read_prefix(&self.home.join(".conda/environments.txt"), MAX_LIST_BYTES).unwrap_or_default();
        candidates.extend(registry.lines().filter(|line| line.starts_with('/')).map(PathBuf::from));

        let mut prefixes = Vec::new();
        for candidate in candidates {
            let children = list_subdirectories(&candidate.join("envs"));
            let is_environment =
                |prefix: &PathBuf| prefix.join("conda-meta").is_dir() || prefix.join("pyvenv.cfg").is_file();
            prefixes.extend([candidate].into_iter().chain(children).filter(is_environment));
        }
        let prefixes = deduplicate_paths(prefixes).into_iter().take(MAX_ENVIRONMENTS);
        prefixes
            .map(|prefix| PackageEnvironment {
                is_conda: prefix.join("conda-meta").is_dir(),
                original_prefix: find_original_prefix(&prefix),
                prefix,
            })
            .collect()
    }
}

/// A venv's `activate` script holds the absolute path at which it was created.
fn find_original_prefix(prefix: &Path) -> Option<PathBuf> {
    let script = read_prefix(&prefix.join("bin/activate"), MAX_LIST_BYTES)?;
    let assignments =
        script.lines().filter_map(|line| line.trim().trim_start_matches("export ").strip_prefix("VIRTUAL_ENV="));
    let recorded =
        Path::new(assignments.map(|value| value.trim_matches(['"', '\''])).find(|value| value.starts_with('/'))?);
    (recorded.canonicalize().ok() != prefix.canonicalize().ok()).then(|| recorded.into())
}
