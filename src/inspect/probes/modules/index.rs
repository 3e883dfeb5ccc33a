//! Enumerates the modules that can be loaded, also those deeper in a hierarchy.

use super::modulefile::{SearchPaths, parse_modulefile};
use super::spider_cache::{ModuleEntry, parse_spider_cache};
use crate::diagnose::fixes::facts::Module;
use crate::inspect::probes::files::{deduplicate_paths, iter_entries, iter_names, read_prefix};
use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};
use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

const MAX_MODULEFILE_BYTES: u64 = 64 << 10;
const MAX_CACHE_BYTES: u64 = 64 << 20;
const MAX_ENTRIES: usize = 50_000;
const MAX_NAME_DEPTH: usize = 4;
/// Shorter than a probe's timeout, so that a slow file system still yields the modules that were read.
const SEARCH_TIMEOUT: Duration = Duration::from_millis(1500);
/// Files that list the default `MODULEPATH`.
const MODULEPATH_FILES: [&str; 3] =
    ["/etc/lmod/modulespath", "/etc/lmod/.modulespath", "/etc/environment-modules/modulespath"];
const DEFAULT_DIRECTORIES: [&str; 2] = ["/etc/modulefiles", "/usr/share/modulefiles"];
const LMOD_CONFIG_FILES: [&str; 3] =
    ["/etc/lmodrc.lua", "/etc/lmod/lmodrc.lua", "/usr/share/lmod/lmod/init/lmodrc.lua"];

#[derive(Serialize, Deserialize)]
pub struct ModuleSources {
    /// Directories of modulefiles, and spider cache files.
    paths: Vec<PathBuf>,
    /// This process has no `MODULEPATH`, as in a service.
    uses_defaults: bool,
    lmod_config_files: Vec<PathBuf>,
    home: PathBuf,
}

impl ModuleSources {
    /// Adds what this process's environment names to `paths`.
    pub fn new(mut paths: Vec<PathBuf>, home: PathBuf) -> Self {
        let list_variable = |name| {
            std::env::split_paths(&std::env::var(name).unwrap_or_default())
                .filter(|path| path.is_absolute())
                .collect::<Vec<_>>()
        };
        let module_path = list_variable("MODULEPATH");
        let mut lmod_config_files = list_variable("LMOD_RC");
        lmod_config_files.extend(list_variable("LMOD_PKG").iter().map(|directory| directory.join("init/lmodrc.lua")));
        lmod_config_files.extend(LMOD_CONFIG_FILES.map(PathBuf::from));
        let uses_defaults = module_path.is_empty();
        paths.extend(module_path);
        Self { paths, uses_defaults, lmod_config_files, home }
    }

    fn list_directories(&self) -> Vec<PathBuf> {
        let mut directories: Vec<_> = self.paths.iter().filter(|path| path.is_dir()).cloned().collect();
        if self.uses_defaults {
            for text in MODULEPATH_FILES.iter().filter_map(|file| read_prefix(file.as_ref(), MAX_MODULEFILE_BYTES)) {
                directories.extend(text.lines().map(str::trim).filter(|line| line.starts_with('/')).map(PathBuf::from));
            }
            directories.extend(DEFAULT_DIRECTORIES.map(PathBuf::from));
        }
        directories
    }

    /// The caches that Lmod maintains for the site and for the owner.
    fn list_lmod_caches(&self) -> Vec<PathBuf> {
        let mut directories = vec![self.home.join(".cache/lmod"), self.home.join(".lmod.d/.cache")];
        for text in self.lmod_config_files.iter().filter_map(|file| read_prefix(file, MAX_MODULEFILE_BYTES)) {
            directories.extend(text.split('"').filter(|value| value.starts_with('/')).map(PathBuf::from));
        }
        let is_cache = |name: &String| name.starts_with("spiderT") && name.ends_with(".lua") && !name.contains(".old");
        directories
            .iter()
            .flat_map(|directory| iter_names(directory).filter(is_cache).map(|name| directory.join(name)))
            .collect()
    }
}

/// Returns the modules that `predicate` accepts. Those whose name contains `keyword` are read first.
/// A cache has only the paths of commands and shared libraries, so `needs_package_paths` makes it read every modulefile.
pub fn visit_modules(
    sources: &ModuleSources,
    keyword: &str,
    needs_package_paths: bool,
    predicate: impl Fn(&Module, &SearchPaths) -> bool,
) -> Vec<Module> {
    let deadline = Instant::now() + SEARCH_TIMEOUT;
    let mut directories = sources.list_directories();
    let configured_caches = deduplicate_paths(sources.paths.iter().filter(|path| path.is_file()).cloned());
    let mut cache: HashMap<PathBuf, Vec<ModuleEntry>> = HashMap::default();
    for path in deduplicate_paths(configured_caches.iter().cloned().chain(sources.list_lmod_caches())) {
        let parsed = parse_spider_cache(&read_prefix(&path, MAX_CACHE_BYTES).unwrap_or_default());
        if configured_caches.contains(&path) {
            directories.extend(parsed.top_directories);
        }
        cache.extend(parsed.modules);
    }

    let keyword = keyword.to_lowercase();
    let mut queue: VecDeque<_> = directories.into_iter().map(|directory| (directory, Vec::new())).collect();
    let mut visited = HashSet::default();
    let mut remaining_entries = MAX_ENTRIES;
    let mut matches = Vec::new();
    while let Some((directory, prerequisites)) = queue.pop_front() {
        if !visited.insert(directory.clone()) {
            continue;
        }
        let mut modules = cache.remove(&directory).unwrap_or_default();
        if modules.is_empty() {
            list_modulefiles(&directory, "", &mut remaining_entries, deadline, &mut modules);
        }
        modules.sort_by_cached_key(|module| !module.name.to_lowercase().contains(&keyword));
        for ModuleEntry { name, file, paths } in modules {
            if Instant::now() > deadline {
                return matches;
            }
            let parse_file = || parse_modulefile(&name, &file, &read_prefix(&file, MAX_MODULEFILE_BYTES)?);
            let Some(paths) = (if needs_package_paths { parse_file() } else { paths.or_else(parse_file) }) else {
                continue;
            };
            for (_, directory) in paths.iter().filter(|(variable, _)| variable == "MODULEPATH") {
                queue.push_back((directory.clone(), [&prerequisites[..], std::slice::from_ref(&name)].concat()));
            }
            let module = Module { name, prerequisites: prerequisites.clone() };
            // A cache may list a module that has been removed.
            if predicate(&module, &paths) && file.exists() {
                matches.push(module);
            }
        }
    }
    matches
}

fn list_modulefiles(
    directory: &Path,
    prefix: &str,
    remaining_entries: &mut usize,
    deadline: Instant,
    files: &mut Vec<ModuleEntry>,
) {
    for entry in iter_entries(directory) {
        if *remaining_entries == 0 || Instant::now() > deadline {
            return;
        }
        *remaining_entries -= 1;
        let Ok(name) = entry.file_name().into_string() else { continue };
        if name.starts_with(['.', '-']) || name.ends_with('~') || name == "default" {
            continue;
        }
        let file = entry.path();
        if !entry.file_type().is_ok_and(|kind| kind.is_dir() || kind.is_symlink() && file.is_dir()) {
            files.push(ModuleEntry { name: format!("{prefix}{}", name.trim_end_matches(".lua")), file, paths: None });
        } else if prefix.matches('/').count() < MAX_NAME_DEPTH {
            list_modulefiles(&file, &format!("{prefix}{name}/"), remaining_entries, deadline, files);
        }
    }
}
