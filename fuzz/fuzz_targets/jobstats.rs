//! Jobstats' summary, to a job's message. The input is also encoded, since mutation cannot produce valid gzip.
#![no_main]

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::{Compression, write::GzEncoder};
use jobherald::testing::{Event, EventKind, Job, Seconds, State, Visibility, diagnose_event, jobstats};
use jobherald_fuzz::{NOW, render_events};
use std::io::Write;

libfuzzer_sys::fuzz_target!(|json: &[u8]| {
    jobstats::parse_gpu_usage(&format!("JS1:{}", BASE64_STANDARD.encode(json)));
    let mut encoder = GzEncoder::new(Vec::new(), Compression::none());
    encoder.write_all(json).unwrap();
    let comment = format!("JS1:{}", BASE64_STANDARD.encode(encoder.finish().unwrap()));
    let Some(usage) = jobstats::parse_gpu_usage(&comment) else { return };

    let mut job = Job { id: "7".into(), state: State::Completed, ..Job::default() };
    job.allocation.gpus = Some(json.len() as u32 % 5);
    job.allocation.nodes = Some("a".into());
    job.times.run_time = Some(Seconds::hours(1));
    job.times.start = Some(NOW - Seconds::hours(1));
    job.usage.gpu = Some(usage.into());
    let mut event = Event::new(EventKind::Completed, NOW, job);
    diagnose_event(&mut event, None, None);
    render_events(vec![event], Visibility::Private);
});
