//! A user's subscription file, and its rules on a real capture of that user's job.
#![no_main]

use jobherald::testing::Subscription;
use jobherald_fuzz::{CONTEXT, parse_stream, run_pipeline};

const CAPTURE: &[u8] = include_bytes!("../../captures/pending-then-127.txt");

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(subscription) = Subscription::parse(text, "subscriptions.toml", "usrfiv005", &CONTEXT.config) {
        run_pipeline(parse_stream([CAPTURE]), Some(subscription));
    }
});
