//! Imports go in one direction, and the pure core does no I/O.

use regex::Regex;
use std::path::{Path, PathBuf};

/// A module may import only the ones before it.
const MODULE_ORDER: &str = "util host net model parse track diagnose rule group report render notify config slurm \
    user_process subscription source inspect store context metrics pipeline deliver action service chat daemon cli";
const PURE_MODULES: [&str; 8] = ["model", "parse", "track", "diagnose", "rule", "group", "report", "render"];

fn list_source_files(path: &Path) -> Vec<PathBuf> {
    match path.read_dir() {
        Ok(entries) => entries.flat_map(|entry| list_source_files(&entry.unwrap().path())).collect(),
        Err(_) if path.extension().is_some_and(|extension| extension == "rs") => vec![path.into()],
        Err(_) => Vec::new(),
    }
}

/// Each source file's top-level module, its path, and its text without comments.
fn read_sources() -> Vec<(String, PathBuf, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let comment = Regex::new(r"(?m)^\s*//.*$").unwrap();
    let mut sources = Vec::new();
    for path in list_source_files(&root) {
        let top_level = Path::new(path.strip_prefix(&root).unwrap().iter().next().unwrap());
        let module = top_level.file_stem().unwrap().to_string_lossy().into_owned();
        if module != "lib" && module != "main" {
            let text = comment.replace_all(&std::fs::read_to_string(&path).unwrap(), "").into_owned();
            sources.push((module, path, text));
        }
    }
    sources
}

/// The top-level modules that `text` names through `crate::`.
fn list_imports(text: &str) -> Vec<String> {
    let path = Regex::new(r"crate::(?:(\w+)|\{([^;]*)\};)").unwrap();
    let nested_path = Regex::new(r"::(\{[^{}]*\}|\w+)").unwrap();
    let mut modules = Vec::new();
    for captures in path.captures_iter(text) {
        let list = nested_path.replace_all(captures.get(1).or(captures.get(2)).unwrap().as_str(), "");
        modules.extend(list.split(',').map(str::trim).filter(|name| !name.is_empty()).map(String::from));
    }
    modules
}

fn get_layer_index(module: &str) -> usize {
    let index = MODULE_ORDER.split_whitespace().position(|known| known == module);
    index.unwrap_or_else(|| panic!("`{module}` is not in MODULE_ORDER"))
}

#[test]
fn imports_are_found_in_every_form() {
    let text = "use crate::store::Store;\nuse crate::{host, util::text::{a, b}};\nfn f() { crate::cli::run() }";
    assert_eq!(list_imports(text), ["store", "host", "util", "cli"]);
}

#[test]
fn no_module_imports_a_later_one() {
    let mut violations = Vec::new();
    for (module, path, text) in read_sources() {
        let upward =
            list_imports(&text).into_iter().filter(|import| get_layer_index(import) > get_layer_index(&module));
        violations.extend(upward.map(|import| format!("{} imports {import}", path.display())));
    }
    assert!(violations.is_empty(), "{violations:#?}");
}

#[test]
fn pure_modules_use_no_file_clock_or_thread() {
    let side_effect =
        Regex::new(r"\b(fs|thread|tokio|env|process)::|\b(Instant|SystemTime|Timestamp|Zoned)::now").unwrap();
    let mut violations = Vec::new();
    for (_, path, text) in read_sources().into_iter().filter(|(module, ..)| PURE_MODULES.contains(&module.as_str())) {
        violations.extend(side_effect.find(&text).map(|found| format!("{} uses {}", path.display(), found.as_str())));
        let adapters = list_imports(&text).into_iter().filter(|import| import == "host" || import == "net");
        violations.extend(adapters.map(|import| format!("{} imports {import}", path.display())));
    }
    assert!(violations.is_empty(), "{violations:#?}");
}
