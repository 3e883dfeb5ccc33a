//! Captures and `scontrol` output, in one chunk and in several.
#![no_main]

use jobherald::testing::Visibility;
use jobherald_fuzz::{parse_stream, render_events, run_pipeline};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let items = parse_stream([bytes]);
    assert_eq!(parse_stream(bytes.chunks(bytes.len() / 5 + 1)), items);
    render_events(run_pipeline(items, None), Visibility::Private);
});
