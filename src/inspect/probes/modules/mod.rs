//! Searches the environment modules, in modulefiles and in Lmod's spider cache.

mod index;
mod modulefile;
mod spider_cache;

pub use index::ModuleSources;
pub use modulefile::parse_modulefile;
pub use spider_cache::parse_spider_cache;

use super::Probe;
use super::directories::{has_software, list_prefix_directories};
use crate::diagnose::fixes::facts::{Module, Software};
use crate::diagnose::fixes::spelling::{compare_versions, is_misspelling};
use crate::util::text::get_file_name;
use index::visit_modules;
use modulefile::SearchPaths;
use serde::{Deserialize, Serialize};

/// Finds the modules that provide `software`.
#[derive(Serialize, Deserialize)]
pub struct ModuleContentProbe {
    pub software: Software,
    pub sources: ModuleSources,
}

impl Probe for ModuleContentProbe {
    type Facts = Vec<Module>;

    fn gather_facts(&self) -> Vec<Module> {
        let name = self.software.get_name();
        let is_package = !matches!(self.software, Software::Command(_) | Software::Library(_));
        let mut modules = visit_modules(&self.sources, name, is_package, |_, paths| self.is_provided_by(paths));
        sort_modules(&mut modules, name);
        modules
    }
}

impl ModuleContentProbe {
    fn is_provided_by(&self, paths: &SearchPaths) -> bool {
        let software = &self.software;
        let interpreter = match software {
            Software::PythonPackage(_) => Some("python3"),
            Software::RPackage(_) => Some("R"),
            Software::PerlModule(_) => Some("perl"),
            _ => None,
        };
        paths.iter().any(|(variable, directory)| {
            let is_include_path = matches!(software, Software::Header(_)) && variable.ends_with("_INCLUDE_PATH");
            // An MPI module's compiler wrappers add its headers.
            if variable == "PATH" && *software == Software::Header("mpi.h".into()) {
                return directory.join("mpicc").exists();
            }
            if is_include_path || variable.starts_with(software.get_search_variable()) {
                // A module that adds a system directory does not provide what is in it.
                return !["/usr/bin", "/bin"].iter().any(|system| directory.as_os_str() == *system)
                    && has_software(directory, software);
            }
            // An interpreter finds the packages under its own prefix.
            let has_interpreter = variable == "PATH" && interpreter.is_some_and(|name| directory.join(name).exists());
            has_interpreter
                && list_prefix_directories(directory.parent().unwrap_or(directory), software)
                    .iter()
                    .any(|directory| has_software(directory, software))
        })
    }
}

/// Finds the modules whose name is that of `requested`, or similar to it, in any version.
#[derive(Serialize, Deserialize)]
pub struct ModuleNameProbe {
    pub requested: String,
    pub sources: ModuleSources,
}

impl Probe for ModuleNameProbe {
    type Facts = Vec<Module>;

    fn gather_facts(&self) -> Vec<Module> {
        let requested = strip_version(&self.requested);
        let is_same = |name: &str| name.eq_ignore_ascii_case(requested);
        let mut modules = visit_modules(&self.sources, requested, false, |module, _| {
            let name = strip_version(&module.name);
            // `bio/SAMtools` has a category, `Anaconda3` a major version, and `gcc-12` is `gcc/12`.
            is_same(name)
                || is_misspelling(requested, name)
                || is_same(get_file_name(name))
                || is_same(name.trim_end_matches(['2', '3']))
                || is_same(&module.name.replace('/', "-"))
        });
        if modules.iter().any(|module| is_same(strip_version(&module.name))) {
            modules.retain(|module| is_same(strip_version(&module.name)));
        }
        sort_modules(&mut modules, requested);
        modules
    }
}

fn strip_version(name: &str) -> &str {
    name.rsplit_once('/').map_or(name, |(name, _)| name)
}

/// Puts first the modules that are named `name`, then those without prerequisites, then the highest versions.
fn sort_modules(modules: &mut Vec<Module>, name: &str) {
    let get_rank =
        |module: &Module| (!strip_version(&module.name).eq_ignore_ascii_case(name), module.prerequisites.len());
    modules.sort_by(|a, b| get_rank(a).cmp(&get_rank(b)).then_with(|| compare_versions(&b.name, &a.name)));
    modules.dedup_by(|a, b| a.name == b.name);
}
