//! Finds the deepest stack frame of an error that is in the user's own code.

use super::block::{iter_following, iter_preceding, list_traceback_lines};
use super::line::LogLine;
use super::pattern::{compile_built_in, get_group, lazy_regex};
use regex::bytes::Regex;
use std::sync::LazyLock;

/// The number of lines without a frame after which a stack trace has ended, or is taken not to follow.
const MAX_FRAME_GAP: usize = 12;
/// The number of chained Python tracebacks that are searched.
const MAX_CHAINED_TRACEBACKS: usize = 4;

pub struct StackFrame {
    pub file: String,
    pub line_number: u32,
    /// The index of the log line that shows the frame.
    pub line_index: usize,
    /// The index of the log line that shows the frame's source code.
    pub source_index: Option<usize>,
}

/// Every pattern captures `file` and `line`.
type FrameFormats = LazyLock<Vec<Regex>>;

/// Frames that precede the exception, innermost last.
static PYTHON_FORMATS: FrameFormats = LazyLock::new(|| {
    compile_formats(&[
        r#"File "(?<file>[^"]+)", line (?<line>\d+)"#,
        r"^│ (?<file>\S+\.py):(?<line>\d+) in ", // rich
    ])
});

/// Locations in the error's own line.
static INLINE_FORMATS: FrameFormats = LazyLock::new(|| {
    compile_formats(&[
        r"^(?<file>[^\s:]+): (line|ligne|Zeile|línea) (?<line>\d+): ", // bash
        r"^(?<file>[^\s:]+(\.sh|slurm_script)): (?<line>\d+): ",       // dash
        r"(?<file>[^\s:]+\.\w+)[:(](?<line>\d+)(:\d+)?\)?: (fatal )?error\b", // compilers
        r"(?<file>[^\s:]+\.(q?lua|[Rr]|rb)):(?<line>\d+):",            // Lua, R's parser, Ruby
        r"(?<file>[^\s:]+\.\w+):(?<line>\d+): .*Assertion ",           // assert()
        r"panicked at (.*, )?(?<file>\S+\.rs):(?<line>\d+)",           // Rust
        r" at (?<file>\S+) line (?<line>\d+)[.,]",                     // Perl
        r#"in file "?(?<file>[^\s,"]+)"?, line (?<line>\d+)"#,         // Snakemake
        r"in line (?<line>\d+) of (?<file>[^\s:]+)",                   // Snakemake 7
        r"File: (?<file>\S+) Line: (?<line>\d+)",                      // MATLAB's parser
        r"\((from )?(?<file>[^\s()]+\.[Rr])#(?<line>\d+)\)",           // R with keep.source
    ])
});

/// Locations printed just before the error.
static PRECEDING_FORMATS: FrameFormats = LazyLock::new(|| {
    compile_formats(&[
        r"^At line (?<line>\d+) of file (?<file>\S+)", // gfortran's run time
        r"^(?<file>\S+\.[fF]\d*):(?<line>\d+):\d+:$",  // gfortran
        r"^Quitting from lines (?<line>\d+)-\d+ .*\((?<file>[^()]+)\)", // knitr
    ])
});

/// Frames that follow the error, innermost first.
static FOLLOWING_FORMATS: FrameFormats = LazyLock::new(|| {
    compile_formats(&[
        r"^(\[\d+\] .* at|@( [A-Za-z][\w.]*)?|in expression starting at) (?<file>[^:]+\.jl):(?<line>\d+)", // Julia
        r"^at (?<class>[\w.$/<>]+)\((?<file>\w+\.(java|scala|kt|groovy)):(?<line>\d+)\)",                  // Java
        r"^Error in (?<file>[\w./>]+) \(line (?<line>\d+)\)",                                              // MATLAB
        r"^(#\d+ .* )?at (?<file>\S+\.([fF]\d*|c|cc|cpp|cu)):(?<line>\d+)$", // gfortran, gdb
        r"^\S+ +[0-9A-F]{16} +\S+ +(?<line>\d+) +(?<file>\S+)$",             // Intel Fortran
        r#"^File "(?<file>[^"]+)", line (?<line>\d+) in "#,                  // faulthandler
        r"called at (?<file>\S+) line (?<line>\d+)",                         // Perl's Carp
        r"Check script '(?<file>[^']+)' at line: (?<line>\d+)",              // Nextflow
        r"^\d+\. .* at (?<file>\S+\.[Rr]):(?<line>\d+):\d+$",                // rlang
    ])
});

lazy_regex!(
    /// Files of installed packages, standard libraries and system software.
    LIBRARY_FILE = concat!(
        r"(site|dist)-packages/|/lib(64)?/(python|perl|R/)|^<|\.p(yx|xi|xd)$|/(envs/[^/]+|\.?venv|\.local)/bin/|",
        r"(conda|forge)\d?/(bin|pkgs)/|/\.julia/packages/|julia/(stdlib|base)|/stdlib/v\d|^(\./[a-z_/]+|[a-z]+)\.jl$|",
        r"^/(usr|etc|sw|apps?/.*/bin|apps|software|cvmfs|opt/(conda|apps|software|intel))/|/spack/|/easybuild/|",
        r"sysdeps/|libgfortran/|/csu/|^/rustc/|/\.cargo/|^(/bin/)?(ba)?sh$|/(pytorch|aten)/|^environment$|\.command\.(sh|run)$"
    )
);
lazy_regex!(
    LIBRARY_CLASS = r"^(javax?|jdk|sun|scala|groovy|nextflow|htsjdk|picard|py4j|uk\.ac|net\.sf|org\.(apache|usadellab|codehaus|broadinstitute)|com\.(sun|google))\."
);

fn compile_formats(patterns: &[&str]) -> Vec<Regex> {
    patterns.iter().map(|pattern| compile_built_in(pattern)).collect()
}

/// Returns the deepest frame in the user's code of the error whose block starts at `lines[index]`.
pub fn find_user_frame(lines: &[LogLine], index: usize) -> Option<StackFrame> {
    let has_traceback = list_traceback_lines(lines, index)
        .iter()
        .any(|&index| PYTHON_FORMATS.iter().any(|format| format.is_match(lines[index].get_content().as_bytes())));
    let content = lines[index].get_content();
    let is_python_exception = lines[index].is_exception() && !content.starts_with("ERROR")
        || content.contains("Error: ") && !content.contains("LoadError");
    if has_traceback && is_python_exception {
        return find_python_frame(lines, index);
    }
    parse_user_frame(&INLINE_FORMATS, lines, index)
        .or_else(|| {
            let mut preceding = iter_preceding(lines, index).take(3);
            preceding.find_map(|earlier| parse_user_frame(&PRECEDING_FORMATS, lines, earlier))
        })
        .or_else(|| find_following_frame(lines, index))
}

/// Whether the innermost frame of the Python exception at `lines[index]` is in the user's code.
pub fn is_raised_in_user_code(lines: &[LogLine], index: usize) -> bool {
    let innermost = list_traceback_lines(lines, index).into_iter().find(|&index| lines[index].text.contains("File \""));
    innermost.is_some_and(|index| parse_user_frame(&PYTHON_FORMATS, lines, index).is_some())
}

/// An inner exception often has only library frames, so the tracebacks chained to it are searched too.
fn find_python_frame(lines: &[LogLine], mut exception_index: usize) -> Option<StackFrame> {
    for _ in 0..MAX_CHAINED_TRACEBACKS {
        let traceback = list_traceback_lines(lines, exception_index);
        let mut frames = traceback.iter().filter_map(|&index| parse_user_frame(&PYTHON_FORMATS, lines, index));
        if let Some(frame) = frames.next() {
            let source_index = iter_following(lines, frame.line_index).next().filter(|&next| {
                lines[next].get_indent() > lines[frame.line_index].get_indent() && !lines[next].text.contains("File \"")
            });
            return Some(StackFrame { source_index, ..frame });
        }
        let mut following = iter_following(lines, exception_index).take(MAX_FRAME_GAP);
        let chain_index = following.find(|&index| lines[index].chains_tracebacks())?;
        exception_index = iter_following(lines, chain_index)
            .find(|&index| lines[index].get_indent() == 0 && lines[index].is_exception())?;
    }
    None
}

fn find_following_frame(lines: &[LogLine], index: usize) -> Option<StackFrame> {
    let mut gap = 0;
    for later in iter_following(lines, index) {
        if let Some(frame) = parse_user_frame(&FOLLOWING_FORMATS, lines, later) {
            return Some(frame);
        }
        let content = lines[later].get_content().as_bytes();
        let is_frame = content.starts_with(b"#") || FOLLOWING_FORMATS.iter().any(|format| format.is_match(content));
        gap = if is_frame { 0 } else { gap + 1 };
        if gap > MAX_FRAME_GAP {
            break;
        }
    }
    None
}

fn parse_user_frame(formats: &[Regex], lines: &[LogLine], line_index: usize) -> Option<StackFrame> {
    let text = lines[line_index].searched_text();
    let captures = formats.iter().find_map(|format| format.captures(text.as_bytes()))?;
    let file = get_group(&captures, "file")?;
    let is_library = LIBRARY_FILE.is_match(file.as_bytes()) && !file.ends_with("/slurm_script")
        || captures.name("class").is_some_and(|class| LIBRARY_CLASS.is_match(class.as_bytes()));
    let line_number = get_group(&captures, "line")?.parse().ok().filter(|&number| number > 0)?;
    (!is_library).then_some(StackFrame { file, line_number, line_index, source_index: None })
}
