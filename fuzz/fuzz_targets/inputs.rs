//! A failed program's source and data files, as the input probe reads them. The first line is the name that it lacked.
#![no_main]

use jobherald::testing::{ProbeQuery, serve_probe};
use serde_json::json;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let directory = tempfile::tempdir().unwrap();
    let first_line = bytes.split(|&byte| byte == b'\n').next().unwrap_or_default();
    let paths = ["main.py", "data.json", "data.csv", "data.yaml"].map(|name| directory.path().join(name));
    for path in &paths {
        std::fs::write(path, &bytes[first_line.len()..]).unwrap();
    }
    let kind = ["Key", "Identifier", "Option", "Value"][bytes.len() % 4];
    let probe = json!({
        "query": { kind: String::from_utf8_lossy(first_line) },
        "location": [paths[0], 2],
        "arguments": paths,
        "viewpoint": { "is_job_host": true },
    });
    let name = "jobherald::inspect::probes::inputs::InputProbe".into();
    assert!(serve_probe(&ProbeQuery { name, arguments: probe.to_string() }).is_some());
});
