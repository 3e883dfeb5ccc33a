//! Reads Lmod's `spiderT.lua`, in which Lmod writes one key or value on each line.

use super::modulefile::SearchPaths;
use foldhash::HashMap;
use std::path::PathBuf;

pub struct ModuleEntry {
    pub name: String,
    pub file: PathBuf,
    /// `None` if `file` must be read for them.
    pub paths: Option<SearchPaths>,
}

#[derive(Default)]
pub struct SpiderCache {
    /// By the directory on `MODULEPATH`.
    pub modules: HashMap<PathBuf, Vec<ModuleEntry>>,
    /// The directories that no module adds to `MODULEPATH`.
    pub top_directories: Vec<PathBuf>,
}

pub fn parse_spider_cache(text: &str) -> SpiderCache {
    let mut keys = Vec::new();
    let mut modules: HashMap<(&str, &str), (&str, SearchPaths)> = HashMap::default();
    let mut nested_directories = Vec::new();
    for line in text.lines().map(str::trim) {
        let Some((key, value)) = line.split_once(" = ") else {
            match line {
                "{" => keys.push(""),
                "}" | "}," => keys.truncate(keys.len().saturating_sub(1)),
                _ => {}
            }
            continue;
        };
        let key = key.trim_matches(['[', ']', '"']);
        let value = value.trim_end_matches(',').trim_matches('"');
        let (directory, name, variable, path) = match keys[..] {
            _ if value == "{" => {
                keys.push(key);
                continue;
            }
            ["spiderT", directory, .., "fileT", name] if key == "fn" => {
                modules.entry((directory, name)).or_default().0 = value;
                continue;
            }
            ["spiderT", directory, .., "fileT", name, "pathA"] => (directory, name, "PATH", key),
            ["spiderT", directory, .., "fileT", name, "lpathA"] => (directory, name, "LD_LIBRARY_PATH", key),
            ["mpathMapT", nested_directory] => {
                nested_directories.push(nested_directory);
                (value, key, "MODULEPATH", nested_directory)
            }
            _ => continue,
        };
        modules.entry((directory, name)).or_default().1.push((variable.into(), path.into()));
    }
    let mut cache = SpiderCache::default();
    for ((directory, name), (file, paths)) in modules {
        if name.starts_with(['.', '-']) || name.contains("/.") {
            continue;
        }
        let entries = cache.modules.entry(directory.into()).or_default();
        if entries.is_empty() && !nested_directories.contains(&directory) {
            cache.top_directories.push(directory.into());
        }
        entries.push(ModuleEntry { name: name.into(), file: file.into(), paths: Some(paths) });
    }
    cache
}
