//! Resolves the relative paths of a configuration file.

use crate::host;
use std::path::{Path, PathBuf};
use toml::de::{DeTable, DeValue};

pub(super) fn resolve_path(path: &mut PathBuf, directory: &Path) {
    *path = match path.strip_prefix("~") {
        _ if path == Path::new("-") => return,
        Ok(in_home) => host::get_home_directory().join(in_home),
        Err(_) => directory.join(&path),
    };
}

/// Resolves the path in every `{ file = … }` against `directory`.
pub fn resolve_files(table: &mut DeTable, directory: &Path) {
    for (key, value) in table.iter_mut() {
        match value.get_mut() {
            DeValue::String(text) if key.get_ref() == "file" => {
                let mut path = PathBuf::from(&**text);
                resolve_path(&mut path, directory);
                *text = path.to_string_lossy().into_owned().into();
            }
            DeValue::Table(table) => resolve_files(table, directory),
            DeValue::Array(items) => {
                for item in items.iter_mut() {
                    if let DeValue::Table(table) = item.get_mut() {
                        resolve_files(table, directory);
                    }
                }
            }
            _ => {}
        }
    }
}
