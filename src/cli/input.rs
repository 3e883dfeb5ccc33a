//! Reads saved records, for `replay` and `why --record`.

use crate::parse::{self, CaptureReader, Item, ReaderCheckpoint};
use crate::source::capture::find_decompressor;
use crate::source::log_skipped_records;
use anyhow::{Context, anyhow, bail};
use jiff::tz::TimeZone;
use std::fs::File;
use std::io::Read;
use std::os::fd::AsFd;
use std::path::Path;

const CHUNK_BYTES: u64 = 1 << 20;
/// A table or a JSON document is read into memory entirely.
const MAX_DOCUMENT_BYTES: u64 = 1 << 30;

/// `-` is standard input.
pub fn open_file(path: &Path) -> anyhow::Result<File> {
    if let Some(program) = find_decompressor(path) {
        bail!("{0} is compressed: give `-`, and pipe `{program} -dc {0}` into this command", path.display());
    }
    let file = if path == Path::new("-") {
        std::io::stdin().as_fd().try_clone_to_owned().map(File::from)
    } else {
        File::open(path)
    };
    file.with_context(|| format!("cannot read {}", path.display()))
}

/// Parses a file in any of Slurm's formats, and calls `on_items` with each chunk's items and byte count.
/// Damaged records are logged and skipped. A file with no record at all is an error.
pub fn read_records(
    path: &Path,
    zone: &TimeZone,
    mut on_items: impl FnMut(Vec<Item>, usize) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let file = open_file(path)?;
    let mut bytes = Vec::with_capacity(CHUNK_BYTES as usize);
    let read_more = |bytes: &mut Vec<u8>, max_bytes| {
        (&file).take(max_bytes).read_to_end(bytes).with_context(|| format!("cannot read {}", path.display()))
    };
    let mut record_count = 0;
    let mut damaged_count = 0;
    let mut emit_items = |items: Vec<Item>, length| {
        let skipped_count = log_skipped_records(path, &items);
        record_count += items.len() - skipped_count;
        damaged_count += skipped_count;
        on_items(items, length)
    };
    read_more(&mut bytes, CHUNK_BYTES)?;
    let head = String::from_utf8_lossy(&bytes).into_owned();
    if parse::is_document(&head) {
        if read_more(&mut bytes, MAX_DOCUMENT_BYTES)? as u64 == MAX_DOCUMENT_BYTES {
            bail!("{}: a table or JSON file may be at most 1 GiB", path.display());
        }
        let items = parse::parse_document(&String::from_utf8_lossy(&bytes), zone)
            .transpose()
            .map_err(|error| anyhow!("{}: {error}", path.display()))?;
        emit_items(items.unwrap_or_default(), bytes.len())?;
    } else {
        let mut reader = CaptureReader::new(ReaderCheckpoint::default(), zone.clone());
        let mut items = Vec::new();
        while !bytes.is_empty() {
            reader.push_bytes(&bytes, &mut items);
            let length = bytes.len();
            bytes.clear();
            if read_more(&mut bytes, CHUNK_BYTES)? == 0 {
                reader.finish_stream(&mut items);
            }
            emit_items(std::mem::take(&mut items), length)?;
        }
    }
    match (record_count, damaged_count) {
        (0, _) if let Some(problem) = detect_encoding_problem(&head) => bail!("{} {problem}", path.display()),
        (0, 0) if head.contains("Invalid job id") => {
            bail!("{} holds no record: Slurm no longer knew the job. Try `sacct -P -j JOB`", path.display())
        }
        (0, 0) => bail!("{} holds no record: {}, `sacct -P` or Slurm's JSON", path.display(), parse::EXPECTED_FORMATS),
        (0, _) => bail!("{} contains no complete record", path.display()),
        _ => Ok(()),
    }
}

/// Returns the encoding problem in `head` that may have prevented parsing.
fn detect_encoding_problem(head: &str) -> Option<&'static str> {
    match head {
        _ if head.starts_with("\u{fffd}\u{fffd}") && head.contains('\0') => {
            Some("is saved as UTF-16: save it as UTF-8")
        }
        _ if !head.contains("JobState") => None,
        _ if head.contains("\x1b[") => Some("holds a terminal's colour codes: save it without them"),
        _ if head.contains('\u{a0}') => Some("holds non-breaking spaces: replace them with plain ones"),
        _ if head.contains('\r') && !head.contains('\n') => Some("ends its lines with CR alone: save it with LF"),
        _ => None,
    }
}
