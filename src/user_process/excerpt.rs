//! Selects the parts of a log that are analysed.

use crate::diagnose::log::{OMISSION_MARKER, mask_secrets};
use memchr::{memchr2, memrchr2};
use regex::bytes::{Regex, RegexBuilder};
use std::collections::HashSet;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::LazyLock;

/// Set-up errors are at the start of a log, and most others at its end.
const HEAD_BYTES: u64 = 64 << 10;
const TAIL_BYTES: u64 = 256 << 10;
const MAX_SEARCH_BYTES: u64 = 64 << 20;
const MAX_EXCERPT_BYTES: usize = 1000 << 10;
const CHUNK_BYTES: u64 = 256 << 10;
/// Chunks overlap by this much, and this much on each side of a keyword identifies its line.
const KEYWORD_CONTEXT_BYTES: usize = 160;
/// The text kept around an error line, which must hold its stack trace.
const BYTES_BEFORE_ERROR: u64 = 8 << 10;
const BYTES_AFTER_ERROR: u64 = 3 << 10;
/// This many distinct error lines are kept from each end of the searched range.
const MAX_ERRORS_PER_END: usize = 20;
const MAX_DISTINCT_LINES: usize = 100_000;
/// A cut line is dropped if it ends within this many bytes. Of a longer one, only this many bytes are dropped.
const MAX_DROPPED_BYTES: usize = 2 << 10;
/// Stack traces of other ranks may fill this many bytes without a keyword.
const MAX_TRACE_BYTES: u64 = 16 << 10;
const TYPICAL_LINE_BYTES: u64 = 80;

/// Matched against lower-case text, so that the search can use SIMD.
static KEYWORD: LazyLock<Regex> = LazyLock::new(|| {
    compile_pattern(
        "error|fail|fatal|exception|abort|killed|segmentation|not found|no such|denied|cannot|unable to|could not|\
         exceeded|out of memory|no space|severe|illegal|panic",
    )
});
static ERROR_LINE: LazyLock<Regex> = LazyLock::new(|| {
    compile_pattern(
        r"(Error|Exception|error)(:| in | using )|ERROR|FATAL|[Ff]atal|Segmentation|Killed|Aborted|severe \(|panicked|(?i:out of memory)|quota exceeded|No space left|command not found|Assertion",
    )
});

fn compile_pattern(pattern: &str) -> Regex {
    RegexBuilder::new(pattern).unicode(false).build().expect("built-in patterns are tested")
}

/// Returns the start and the end of a log of any size. A pipe is read to its end, and a file is not.
pub fn read_excerpt(file: &mut (impl Read + Seek)) -> io::Result<String> {
    let Ok(length) = file.seek(SeekFrom::End(0)) else { return read_pipe_excerpt(file) };
    read_ranges(file, length, Vec::new(), &[])
}

/// Returns the start and the end of a file, and the distinct errors in its last 64 MiB with their context.
pub fn search_excerpt(file: &mut (impl Read + Seek)) -> io::Result<String> {
    let length = file.seek(SeekFrom::End(0))?;
    let searched = length.saturating_sub(MAX_SEARCH_BYTES).max(HEAD_BYTES)..length.saturating_sub(TAIL_BYTES);
    let hits = search_keywords(file, searched)?;
    let to_range = |offset: u64| offset.saturating_sub(BYTES_BEFORE_ERROR)..offset + BYTES_AFTER_ERROR;
    read_ranges(file, length, hits.select_offsets().map(to_range).collect(), &hits.dense_ranges)
}

#[derive(Default)]
struct KeywordHits {
    /// The offset of the first occurrence of each distinct line that matches `ERROR_LINE`.
    error_offsets: Vec<u64>,
    /// The same for the lines that only contain a keyword.
    other_offsets: Vec<u64>,
    /// The ranges in which keywords are so frequent that the text is errors and not ordinary output.
    dense_ranges: Vec<Range<u64>>,
    line_hashes: HashSet<u64, foldhash::fast::RandomState>,
}

impl KeywordHits {
    fn add_line(&mut self, offset: u64, line: &[u8]) {
        match self.dense_ranges.last_mut() {
            Some(range) if offset <= range.end + MAX_TRACE_BYTES => range.end = offset.max(range.end),
            _ => self.dense_ranges.push(offset..offset),
        }
        if self.line_hashes.len() == MAX_DISTINCT_LINES {
            self.line_hashes.clear();
        }
        // Ranks and iterations repeat a line with other numbers, so only its letters count.
        let letters = line.iter().filter(|byte| byte.is_ascii_alphabetic());
        let hash = letters.fold(0u64, |hash, &byte| hash.rotate_left(7).wrapping_add(u64::from(byte)));
        if self.line_hashes.insert(hash) {
            let offsets = if ERROR_LINE.is_match(line) { &mut self.error_offsets } else { &mut self.other_offsets };
            if offsets.len() == 4 * MAX_ERRORS_PER_END {
                offsets.drain(MAX_ERRORS_PER_END..3 * MAX_ERRORS_PER_END);
            }
            offsets.push(offset);
        }
    }

    /// Iterates over the first errors, the last errors, and then the last other lines.
    fn select_offsets(&self) -> impl Iterator<Item = u64> {
        let (first, rest) = self.error_offsets.split_at(self.error_offsets.len().min(MAX_ERRORS_PER_END));
        let offsets = first.iter().chain(rest.iter().rev()).chain(self.other_offsets.iter().rev());
        offsets.take(2 * MAX_ERRORS_PER_END).copied()
    }
}

fn search_keywords(file: &mut (impl Read + Seek), range: Range<u64>) -> io::Result<KeywordHits> {
    let mut hits = KeywordHits::default();
    let mut chunk = Vec::new();
    let mut lowercase = Vec::new();
    for start in range.step_by(CHUNK_BYTES as usize) {
        read_range(file, start..start + CHUNK_BYTES + KEYWORD_CONTEXT_BYTES as u64, &mut chunk)?;
        lowercase.clear();
        lowercase.extend(chunk.iter().map(u8::to_ascii_lowercase));
        let mut position = 0;
        while let Some(keyword) = KEYWORD.find_at(&lowercase, position) {
            let before = keyword.start().saturating_sub(KEYWORD_CONTEXT_BYTES)..keyword.start();
            let after = keyword.end()..chunk.len().min(keyword.end() + KEYWORD_CONTEXT_BYTES);
            let line_start = before.start + memrchr2(b'\n', b'\r', &chunk[before]).map_or(0, |index| index + 1);
            position = memchr2(b'\n', b'\r', &chunk[after.clone()]).map_or(after.end, |index| after.start + index);
            hits.add_line(start + keyword.start() as u64, &chunk[line_start..position]);
        }
    }
    Ok(hits)
}

fn read_range(file: &mut (impl Read + Seek), range: Range<u64>, buffer: &mut Vec<u8>) -> io::Result<()> {
    buffer.clear();
    file.seek(SeekFrom::Start(range.start))?;
    file.take(range.end - range.start).read_to_end(buffer).map(drop)
}

/// Joins the head, `ranges` and the tail, with an omission marker for each gap.
fn read_ranges(
    file: &mut (impl Read + Seek),
    length: u64,
    mut ranges: Vec<Range<u64>>,
    dense_ranges: &[Range<u64>],
) -> io::Result<String> {
    let tail_start = length.saturating_sub(TAIL_BYTES);
    ranges.extend([0..HEAD_BYTES, tail_start..tail_start + TAIL_BYTES]);
    let mut parts = Vec::new();
    let mut buffer = Vec::new();
    let mut previous_end = 0;
    for range in merge_ranges(ranges) {
        read_range(file, range.clone(), &mut buffer)?;
        let text = String::from_utf8_lossy(&buffer);
        let text = if range.end < length { trim_cut_end(&text) } else { &text };
        parts.push(match range.start {
            0 => text.to_owned(),
            _ => format_after_gap(count_output_bytes(previous_end..range.start, dense_ranges), text),
        });
        previous_end = range.end;
    }
    let mut excerpt = parts.concat();
    // Each invalid byte was decoded as three.
    if excerpt.len() > MAX_EXCERPT_BYTES {
        excerpt = excerpt.replace(char::REPLACEMENT_CHARACTER, "?");
    }
    Ok(excerpt)
}

fn merge_ranges(mut ranges: Vec<Range<u64>>) -> Vec<Range<u64>> {
    ranges.sort_by_key(|range| range.start);
    let mut merged: Vec<Range<u64>> = Vec::new();
    for range in ranges {
        match merged.last_mut() {
            Some(last) if range.start <= last.end => last.end = last.end.max(range.end),
            _ => merged.push(range),
        }
    }
    merged
}

/// Returns the number of bytes of `gap` outside `dense_ranges`.
fn count_output_bytes(gap: Range<u64>, dense_ranges: &[Range<u64>]) -> u64 {
    let overlaps = dense_ranges.iter().map(|dense| dense.end.min(gap.end).saturating_sub(dense.start.max(gap.start)));
    gap.end - gap.start - overlaps.sum::<u64>()
}

fn read_pipe_excerpt(pipe: &mut impl Read) -> io::Result<String> {
    let mut head = Vec::new();
    pipe.take(HEAD_BYTES).read_to_end(&mut head)?;
    let mut tail = Vec::new();
    let mut omitted_bytes = 0;
    while pipe.take(4 * TAIL_BYTES).read_to_end(&mut tail)? > 0 {
        omitted_bytes += tail.drain(..tail.len().saturating_sub(TAIL_BYTES as usize)).len() as u64;
    }
    if omitted_bytes == 0 {
        head.append(&mut tail);
        return Ok(String::from_utf8_lossy(&head).into());
    }
    let head = String::from_utf8_lossy(&head);
    Ok(trim_cut_end(&head).to_owned() + &format_after_gap(omitted_bytes, &String::from_utf8_lossy(&tail)))
}

/// Drops the cut last line, or its last word if it is long. Masking would not recognise part of a secret.
fn trim_cut_end(text: &str) -> &str {
    let last_line_start = text.rfind(['\n', '\r']).unwrap_or(0);
    if text.len() - last_line_start <= MAX_DROPPED_BYTES {
        return &text[..last_line_start];
    }
    &text[..text.rfind(char::is_whitespace).unwrap_or(0)]
}

/// Returns an omission marker, and `text` without the cut start of its first line.
fn format_after_gap(output_bytes: u64, text: &str) -> String {
    let line_count = (output_bytes / TYPICAL_LINE_BYTES).min(u32::MAX.into());
    let (first_line, rest) = text.split_at(text.find(['\n', '\r']).unwrap_or(text.len()));
    // Masking comes first, since the cut may separate a secret from its name.
    let first_line = mask_secrets(first_line);
    let remainder = &first_line[first_line.ceil_char_boundary(MAX_DROPPED_BYTES)..];
    format!("\n{OMISSION_MARKER}{line_count}\n{remainder}{rest}")
}
