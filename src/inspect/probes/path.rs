//! Finds where a path breaks off, and the existing path that was probably meant.

use super::files::{deduplicate_paths, iter_names, list_tree};
use super::{Probe, Viewpoint};
use crate::diagnose::fixes::Operation;
use crate::diagnose::fixes::facts::{Alternative, AlternativeKind, PathFacts};
use crate::diagnose::fixes::spelling::is_misspelling;
use serde::{Deserialize, Serialize};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

pub const COMPRESSION_SUFFIXES: [&str; 6] = [".gz", ".bz2", ".xz", ".zst", ".bgz", ".zip"];

#[derive(Serialize, Deserialize)]
pub struct PathProbe {
    /// Absolute.
    pub path: PathBuf,
    pub operation: Operation,
    /// The path as the job wrote it, if it may have been meant relative to another directory.
    pub relative_path: Option<PathBuf>,
    /// Those other directories. The tree under the first is searched too.
    pub base_directories: Vec<PathBuf>,
    pub viewpoint: Viewpoint,
}

impl Probe for PathProbe {
    /// `None` if the path cannot be judged from this host, or with the owner's rights.
    type Facts = Option<PathFacts>;

    fn gather_facts(&self) -> Self::Facts {
        let mut first_missing = None;
        let mut nearest = Path::new("/");
        for ancestor in self.path.ancestors() {
            match ancestor.symlink_metadata().map_err(|error| error.kind()) {
                Err(ErrorKind::NotFound | ErrorKind::NotADirectory) => first_missing = Some(ancestor),
                Err(_) => return None,
                Ok(_) => {
                    nearest = ancestor;
                    break;
                }
            }
        }
        if !self.viewpoint.can_judge(nearest) {
            return None;
        }
        Some(match (nearest.metadata(), first_missing) {
            (Err(error), _) if error.kind() != ErrorKind::NotFound => return None,
            (Err(_), _) => PathFacts::DanglingLink { link: nearest.into(), target: nearest.read_link().ok()? },
            (Ok(_), None) => PathFacts::Exists,
            (Ok(metadata), Some(_)) if !metadata.is_dir() => PathFacts::NotADirectory { file: nearest.into() },
            (Ok(_), Some(first_missing)) => {
                PathFacts::Missing { first_missing: first_missing.into(), alternative: self.find_alternative(nearest) }
            }
        })
    }
}

impl PathProbe {
    fn is_input(&self) -> bool {
        matches!(self.operation, Operation::Read | Operation::Unknown)
    }

    fn find_alternative(&self, nearest: &Path) -> Option<Alternative> {
        if !self.is_input() {
            // An output need not exist, so only its directory is corrected.
            let directory = correct_spelling(nearest, self.path.parent()?).filter(|found| found.path.is_dir())?;
            return Some(Alternative { path: directory.path.join(self.path.file_name()?), ..directory });
        }
        let to_alternative = |path| Alternative { path, kind: AlternativeKind::OtherDirectory };
        find_compression_variant(&self.path)
            .or_else(|| self.find_under_base_directories().map(to_alternative))
            .or_else(|| correct_spelling(nearest, &self.path))
            .or_else(|| self.search_tree().map(to_alternative))
    }

    fn find_under_base_directories(&self) -> Option<PathBuf> {
        let relative_path = self.relative_path.as_ref()?;
        self.base_directories.iter().map(|directory| directory.join(relative_path)).find(|path| path.exists())
    }

    /// Only a unique match counts: a name that many directories have identifies nothing.
    fn search_tree(&self) -> Option<PathBuf> {
        let tree = list_tree(self.base_directories.first()?);
        let find_unique = |suffix: &Path| {
            let matches = deduplicate_paths(tree.iter().map(|directory| directory.join(suffix)));
            <[PathBuf; 1]>::try_from(matches).ok().map(|[path]| path)
        };
        let relative_path = self.relative_path.as_deref();
        if let Some(path) = relative_path.and_then(find_unique) {
            return Some(path);
        }
        // `run6/model.pt` is not the missing `run7/model.pt`, and an output is not an earlier run's file.
        let directory_name = self.path.parent()?.file_name()?.to_str()?;
        if self.operation != Operation::Read || directory_name.contains(|c: char| c.is_ascii_digit()) {
            return None;
        }
        find_unique(self.path.file_name()?.as_ref())
    }
}

fn find_compression_variant(path: &Path) -> Option<Alternative> {
    let path = path.to_str()?;
    let variants = COMPRESSION_SUFFIXES.iter().map(|suffix| match path.strip_suffix(suffix) {
        Some(stem) => Alternative { path: stem.into(), kind: AlternativeKind::Uncompressed },
        None => Alternative { path: format!("{path}{suffix}").into(), kind: AlternativeKind::Compressed },
    });
    variants.into_iter().find(|variant| variant.path.is_file())
}

/// Replaces each missing component of `path` below `existing` by the only similar name in its directory.
fn correct_spelling(existing: &Path, path: &Path) -> Option<Alternative> {
    let mut corrected = existing.to_owned();
    let mut kind = None;
    for component in path.strip_prefix(existing).ok()? {
        if corrected.join(component).exists() {
            corrected.push(component);
            continue;
        }
        let typed = component.to_str()?;
        let similar: Vec<_> = iter_names(&corrected).filter(|name| is_misspelling(typed, name)).collect();
        let name = match (similar.iter().find(|name| name.eq_ignore_ascii_case(typed)), &similar[..]) {
            (Some(name), _) => {
                kind.get_or_insert(AlternativeKind::Case);
                name
            }
            (None, [name]) => {
                kind = Some(AlternativeKind::Spelling);
                name
            }
            _ => return None,
        };
        corrected.push(name);
    }
    corrected.exists().then_some(Alternative { path: corrected, kind: kind? })
}
