//! Finds the extent of an error that spans several lines, even where other processes' lines are interleaved.

use super::line::LogLine;
use super::pattern::lazy_regex;

/// The number of lines that are searched for a block's own lines, in either direction.
const MAX_BLOCK_LINES: usize = 600;
const MAX_MESSAGE_LINES: usize = 6;
/// The number of unindented lines, from other processes without labels, that may interrupt a traceback.
const MAX_INTERLEAVED_LINES: usize = 4;

lazy_regex!(
    /// Lines that follow a message: stack traces, exit reports and references to documentation.
    MESSAGE_END = concat!(
        r#"^(Stacktrace:|Backtrace|Traceback \(|File "|at \S+\(|\[ ?\d+\] |#\d+ |Calls: |In addition: |Execution halted|"#,
        r"Error in \S+ \(line|Closest candidates|For more information|For debugging|Exception raised from|From |",
        r"srun: |slurmstepd|\S*slurm_script: |\[\S+:\d+\] |MPI_ABORT|application called|Image +PC|stopping \.\.\.|",
        r"During handling|The above exception|Work dir:|\S*PETSC ERROR: (See|Petsc|Configure|#)|.*I REFUSE TO CONTINUE)"
    )
);
lazy_regex!(
    /// Lines between a heading and its message.
    MESSAGE_PREAMBLE = r"^(\+\+\+ |(Program|Source file|Function|MPI rank): |\S*PETSC ERROR: See )"
);
lazy_regex!(
    /// The outermost frame of a traceback that reached the interpreter's top level.
    TOP_LEVEL_FRAME = r"in (<module>|_run_module_as_main)$"
);
lazy_regex!(
    LOGGED_ERROR = r"\bERROR\b|\bWARNING\b.*:$|^(?i:caught|ignoring|skipping|failed to|error (processing|while|on))\b"
);

/// Iterates over the indices of the later lines from the same process as `lines[index]`.
pub fn iter_following(lines: &[LogLine], index: usize) -> impl Iterator<Item = usize> {
    let label = lines[index].process_label();
    (index + 1..lines.len()).take(MAX_BLOCK_LINES).filter(move |&other| lines[other].process_label() == label)
}

/// Iterates backwards over the indices of the earlier lines from the same process as `lines[index]`.
pub fn iter_preceding(lines: &[LogLine], index: usize) -> impl Iterator<Item = usize> {
    let label = lines[index].process_label();
    (0..index).rev().take(MAX_BLOCK_LINES).filter(move |&other| lines[other].process_label() == label)
}

/// Returns the indices of the paragraph under a heading such as `Fatal error:`.
pub fn list_lines_under_heading(lines: &[LogLine], heading_index: usize) -> Vec<usize> {
    let is_preamble = |line: &LogLine| {
        !line.has_alphanumeric()
            || line.get_content() == lines[heading_index].get_content()
            || MESSAGE_PREAMBLE.is_match(line.get_content().as_bytes())
    };
    let mut following = iter_following(lines, heading_index).take(2 * MAX_MESSAGE_LINES);
    match following.find(|&index| !is_preamble(&lines[index])) {
        Some(first) if !MESSAGE_END.is_match(lines[first].get_content().as_bytes()) => {
            collect_message(lines, first, |previous, line| {
                is_full_width(previous) || line.get_indent() > lines[first].get_indent()
            })
        }
        _ => Vec::new(),
    }
}

/// Returns `index` and the indices of the lines that continue its message.
pub fn list_message_lines(lines: &[LogLine], index: usize) -> Vec<usize> {
    let is_r_error = lines[index].get_content().starts_with("Error in ") && lines[index].get_content().contains(" : ");
    collect_message(lines, index, |previous, line| {
        // R indents the lines of a wrapped message.
        if is_r_error && line.get_indent() > lines[index].get_indent() {
            return true;
        }
        let is_mid_sentence = previous.get_content().ends_with(char::is_alphanumeric)
            && line.get_content().starts_with(char::is_lowercase);
        is_full_width(previous) && is_mid_sentence && !previous.is_exception() && !previous.get_content().contains(": ")
    })
}

/// GROMACS, Open MPI and similar programs wrap a paragraph at a fixed width.
fn is_full_width(line: &LogLine) -> bool {
    (60..=82).contains(&line.get_content().len())
}

fn collect_message(lines: &[LogLine], first: usize, continues: impl Fn(&LogLine, &LogLine) -> bool) -> Vec<usize> {
    let mut indices = vec![first];
    let mut previous = &lines[first];
    for index in iter_following(lines, first).take(MAX_MESSAGE_LINES - 1) {
        let line = &lines[index];
        // Ranks without labels print the same line one after another.
        if line.has_alphanumeric() && line.get_content() == previous.get_content() {
            continue;
        }
        let is_repeated = indices.iter().any(|&earlier| lines[earlier].get_content() == line.get_content());
        if is_repeated || !line.has_alphanumeric() || MESSAGE_END.is_match(line.get_content().as_bytes()) {
            break;
        }
        let is_in_box = |line: &LogLine| {
            line.is_boxed() || line.get_content().starts_with("* ") && line.get_content().ends_with(" *")
        };
        let is_continuation = is_in_box(line) && is_in_box(previous)
            || previous.get_content().ends_with(',')
            || continues(previous, line);
        if !(previous.get_content().ends_with(':') || is_continuation && !line.follows_blank_line) {
            break;
        }
        indices.push(index);
        previous = line;
    }
    indices
}

/// Returns the indices of the Python traceback that ends at `lines[index]`, innermost line first.
pub fn list_traceback_lines(lines: &[LogLine], index: usize) -> Vec<usize> {
    let mut indices = Vec::new();
    let mut interleaved_count = 0;
    for earlier in iter_preceding(lines, index) {
        let line = &lines[earlier];
        if line.starts_traceback() && !indices.is_empty() {
            break;
        }
        if line.get_indent() > 0 || line.get_content().starts_with(['│', '╰']) || line.get_content().contains("File \"")
        {
            indices.push(earlier);
            interleaved_count = 0;
        } else if interleaved_count == MAX_INTERLEAVED_LINES {
            break;
        } else {
            interleaved_count += 1;
        }
    }
    indices
}

/// Whether the exception at `lines[index]` unwound the whole program. A handler prints only the frames below itself.
pub fn is_uncaught_exception(lines: &[LogLine], index: usize) -> bool {
    let traceback = list_traceback_lines(lines, index);
    let outermost =
        traceback.iter().rev().map(|&index| lines[index].get_content()).find(|line| line.starts_with("File \""));
    // `logging.exception` prints its own message first.
    let mut before_header = traceback.last().into_iter().flat_map(|&first| iter_preceding(lines, first).skip(1));
    let is_logged =
        before_header.next().is_some_and(|index| LOGGED_ERROR.is_match(lines[index].get_content().as_bytes()));
    outermost.is_some_and(|frame| TOP_LEVEL_FRAME.is_match(frame.as_bytes())) && !is_logged
}
