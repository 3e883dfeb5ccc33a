//! Reads a site's template directory.

use crate::render::SiteTemplates;
use anyhow::Context;
use std::fs;
use std::path::Path;

/// Returns `None` if no `directory` is configured.
pub fn read_site_templates(directory: Option<&Path>) -> anyhow::Result<Option<SiteTemplates>> {
    let Some(directory) = directory else { return Ok(None) };
    let entries =
        fs::read_dir(directory).with_context(|| format!("cannot read the templates in {}", directory.display()))?;
    let mut templates = SiteTemplates { directory: directory.into(), sources: Default::default() };
    for entry in entries {
        let path = entry?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let is_hidden_or_backup = name.starts_with(['.', '#']) || name.ends_with('~');
        if is_hidden_or_backup || !path.is_file() {
            continue;
        }
        let source = fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
        templates.sources.insert(name, source.trim_start_matches('\u{feff}').replace("\r\n", "\n"));
    }
    Ok(Some(templates))
}
