//! Reads a site's catalog files.

use crate::diagnose::log::{Catalog, CatalogFile};
use anyhow::Context;
use std::fs;
use std::path::{Path, PathBuf};

/// Returns the built-in catalog, with the `*.toml` files in `site_directory` applied in name order.
pub fn load_catalog(site_directory: Option<&Path>) -> anyhow::Result<Catalog> {
    let Some(directory) = site_directory else { return Ok(Catalog::default()) };
    let listing = fs::read_dir(directory).and_then(|files| files.map(|file| Ok(file?.path())).collect());
    let mut paths: Vec<PathBuf> =
        listing.with_context(|| format!("cannot read the causes in {}", directory.display()))?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml")));
    // Editors create hidden lock files.
    paths.retain(|path| path.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b".")));
    paths.sort();
    let mut files = Vec::new();
    for path in paths {
        let text = fs::read_to_string(&path).with_context(|| path.display().to_string())?;
        files.push(CatalogFile { path: path.display().to_string(), text });
    }
    Ok(Catalog::with_site_files(&files)?)
}
