//! The output of `sacct`, `squeue` and `sstat`, a job's details, Slurm's JSON, and `MailProg` invocations.
#![no_main]

use jobherald::testing::{
    Details, DetailsListing, MailCall, Snapshot, Visibility, is_document, parse_document, sacct, squeue, usage,
};
use jobherald_fuzz::{CONTEXT, NOW, render_events, run_pipeline};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = String::from_utf8_lossy(bytes);
    let zone = &CONTEXT.config.zone;
    is_document(&text);
    usage::parse_sstat(&text);
    Details::parse(&text, &[]);
    let mut listing = DetailsListing::new(["7".into()].into_iter().collect());
    for line in text.lines() {
        listing.push_line(line);
    }
    listing.into_details();
    assert!(squeue::measure_complete_rows(bytes, "|") <= bytes.len());
    let mut jobs = Vec::new();
    jobs.extend(serde_json::from_str::<MailCall>(&text).ok().and_then(|call| call.to_job(zone)));
    jobs.extend(squeue::parse_output(&text, "|", zone).into_iter().flatten());
    jobs.extend(sacct::parse_delimited(&text, "|", "", &sacct::COLUMNS, zone).into_iter().flatten());
    let mut items: Vec<_> = jobs.into_iter().map(|job| Snapshot { at: NOW, is_dated: true, job }.into()).collect();
    items.extend(parse_document(&text, zone).into_iter().flatten().flatten());
    render_events(run_pipeline(items, None), Visibility::Private);
});
