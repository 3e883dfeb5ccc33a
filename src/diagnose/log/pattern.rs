//! Regular expressions with ASCII classes, which compile many times faster than Unicode ones.

use regex::bytes::{Captures, Regex, RegexBuilder};

pub fn compile_pattern(pattern: &str) -> Result<Regex, regex::Error> {
    RegexBuilder::new(pattern).unicode(false).build()
}

/// Compiles a pattern that is part of the source code.
pub fn compile_built_in(pattern: &str) -> Regex {
    compile_pattern(pattern).expect("built-in patterns are tested")
}

/// Returns the text of the group `name`, if it took part in the match.
pub fn get_group(captures: &Captures, name: &str) -> Option<String> {
    captures.name(name).map(|group| String::from_utf8_lossy(group.as_bytes()).into_owned())
}

/// Declares a built-in pattern that is compiled on first use.
macro_rules! lazy_regex {
    ($(#[$attribute:meta])* $name:ident = $pattern:expr) => {
        $(#[$attribute])*
        static $name: std::sync::LazyLock<regex::bytes::Regex> =
            std::sync::LazyLock::new(|| $crate::diagnose::log::pattern::compile_built_in($pattern));
    };
}
pub(super) use lazy_regex;
