//! Lua and Tcl modulefiles, and Lmod's spider cache.
#![no_main]

use jobherald::testing::{parse_modulefile, parse_spider_cache};

libfuzzer_sys::fuzz_target!(|text: &str| {
    for file in ["1.0.lua", "1.0"] {
        let paths = parse_modulefile("tool/1.0", file.as_ref(), text).unwrap_or_default();
        assert!(paths.iter().all(|(_, directory)| directory.is_absolute()));
    }
    let cache = parse_spider_cache(text);
    assert!(cache.top_directories.iter().all(|directory| cache.modules.contains_key(directory)));
});
