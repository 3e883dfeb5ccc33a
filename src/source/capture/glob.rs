//! Matches and expands a path glob, one component at a time: `*`, `?`, `[a-z]`, `[!a-z]` and a whole-component `**`.

use crate::util::text::compile_regex;
use globset::{GlobBuilder, GlobMatcher};
use regex::{Captures, Regex};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

pub struct PathGlob(Vec<GlobComponent>);

enum GlobComponent {
    Literal(PathBuf),
    Wildcard(GlobMatcher),
    /// `**`: zero or more directories.
    Recursive,
}

impl PathGlob {
    /// `pattern` is an absolute path. Returns `None` if it is not a valid glob.
    pub fn parse(pattern: &str) -> Option<Self> {
        Path::new(pattern).iter().map(|name| parse_component(name.to_str()?)).collect::<Option<_>>().map(Self)
    }

    pub fn is_match(&self, path: &Path) -> bool {
        match_components(&self.0, &Vec::from_iter(path))
    }

    /// Lists the candidate paths, which may not exist. Unreadable directories are skipped.
    pub fn list_paths(&self) -> Vec<PathBuf> {
        let mut paths = Vec::new();
        expand_components(PathBuf::new(), &self.0, &mut paths);
        paths.sort();
        paths.dedup();
        paths
    }
}

fn parse_component(name: &str) -> Option<GlobComponent> {
    if name == "**" {
        Some(GlobComponent::Recursive)
    } else if name.contains("**") {
        None
    } else if name.contains(['*', '?', '[']) {
        let glob = GlobBuilder::new(&escape_extensions(name)).backslash_escape(false).build().ok()?;
        Some(GlobComponent::Wildcard(glob.compile_matcher()))
    } else {
        Some(GlobComponent::Literal(name.into()))
    }
}

/// Makes braces and a leading `^` in a class literal. globset would read them as alternation and negation.
fn escape_extensions(name: &str) -> String {
    static CLASS_OR_BRACE: LazyLock<Regex> = LazyLock::new(|| compile_regex(r"(?s)\[!?.[^\]]*\]|[{}]"));
    let escape_token = |captures: &Captures| match &captures[0] {
        brace @ ("{" | "}") => format!("[{brace}]"),
        // No file name contains `/`, so adding it does not change what the class matches.
        class if class.starts_with("[^") => class.replacen('[', "[/", 1),
        class => class.into(),
    };
    CLASS_OR_BRACE.replace_all(name, escape_token).into()
}

fn match_components(components: &[GlobComponent], names: &[&OsStr]) -> bool {
    match (components, names) {
        ([GlobComponent::Recursive, rest @ ..], _) => {
            (0..=names.len()).any(|skipped_count| match_components(rest, &names[skipped_count..]))
        }
        ([GlobComponent::Literal(literal), rest @ ..], [name, names @ ..]) => {
            literal == name && match_components(rest, names)
        }
        ([GlobComponent::Wildcard(matcher), rest @ ..], [name, names @ ..]) => {
            matcher.is_match(name) && match_components(rest, names)
        }
        _ => components.is_empty() && names.is_empty(),
    }
}

fn expand_components(prefix: PathBuf, components: &[GlobComponent], paths: &mut Vec<PathBuf>) {
    let list_entries = || prefix.read_dir().into_iter().flatten().flatten();
    match components {
        [] => paths.push(prefix),
        [GlobComponent::Literal(name), rest @ ..] => expand_components(prefix.join(name), rest, paths),
        [GlobComponent::Wildcard(matcher), rest @ ..] => {
            for entry in list_entries().filter(|entry| matcher.is_match(entry.file_name())) {
                expand_components(entry.path(), rest, paths);
            }
        }
        [GlobComponent::Recursive, rest @ ..] => {
            for directory in list_entries().map(|entry| entry.path()).filter(|path| path.is_dir()) {
                expand_components(directory, components, paths);
            }
            expand_components(prefix, rest, paths);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn listing_and_matching_select_the_same_files() {
        let root = tempfile::tempdir().unwrap();
        let names = ["^.txt", "a.txt", "b.log", "sub/a.txt", "sub/deep/c.txt", "{a,b}.txt"];
        std::fs::create_dir_all(root.path().join("sub/deep")).unwrap();
        for name in names {
            std::fs::write(root.path().join(name), "").unwrap();
        }
        for (pattern, expected) in [
            ("*.txt", &["^.txt", "a.txt", "{a,b}.txt"][..]),
            ("*/a.txt", &["sub/a.txt"]),
            ("**/[a-c].txt", &["a.txt", "sub/a.txt", "sub/deep/c.txt"]),
            ("[!a].???", &["^.txt", "b.log"]),
            ("[^a].*", &["^.txt", "a.txt"]),
            ("{a,b}.*", &["{a,b}.txt"]),
            ("sub[!x]a.txt", &[]),
        ] {
            let glob = PathGlob::parse(root.path().join(pattern).to_str().unwrap()).unwrap();
            let expected: Vec<_> = expected.iter().map(|name| root.path().join(name)).collect();
            let listed: Vec<_> = glob.list_paths().into_iter().filter(|path| path.is_file()).collect();
            let matched: Vec<_> =
                names.iter().map(|name| root.path().join(name)).filter(|path| glob.is_match(path)).collect();
            assert_eq!(listed, expected, "{pattern}");
            assert_eq!(matched, expected, "{pattern}");
        }
    }

    #[test]
    fn invalid_globs_are_rejected() {
        assert!(PathGlob::parse("/a/[b").is_none());
        assert!(PathGlob::parse("/a/b**").is_none());
    }
}
