//! The selection of a large log's parts. The input is repeated, so that the cuts fall anywhere in it.
#![no_main]

use jobherald::testing::{read_excerpt, search_excerpt};
use std::io::Cursor;

const LOG_BYTES: usize = 400 << 10;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut log = Cursor::new(bytes.repeat(LOG_BYTES / bytes.len().max(1)));
    for excerpt in [read_excerpt(&mut log), search_excerpt(&mut log)] {
        assert!(excerpt.unwrap().len() <= 1 << 20);
    }
});
