//! Finds a script's `#SBATCH` lines, including those that `sbatch` does not read.

use super::{SbatchOption, parse_options};

const PREFIX: &str = "#SBATCH";
/// The hyphens, dashes and minus sign that word processors substitute.
const UNICODE_DASHES: [char; 7] = ['\u{2010}', '\u{2011}', '\u{2012}', '\u{2013}', '\u{2014}', '\u{2015}', '\u{2212}'];

/// Why `sbatch` does not apply a directive.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DirectiveDefect {
    AfterCommand {
        command_line: usize,
    },
    Indented,
    /// For example `# SBATCH` or `#sbatch`. It may have been disabled on purpose.
    WrongPrefix,
    UnicodeDash,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Directive {
    pub line: usize,
    pub options: Vec<SbatchOption>,
    pub defect: Option<DirectiveDefect>,
}

/// `comment_lines` excludes the text of another script that this one writes.
pub fn parse_directives(lines: &[String], comment_lines: &[usize]) -> Vec<Directive> {
    let mut directives = Vec::new();
    let mut first_command_line = None;
    for (number, line) in (1..).zip(lines) {
        let text = line.trim_start();
        let Some(comment) = text.strip_prefix('#') else {
            if !text.is_empty() {
                first_command_line.get_or_insert(number);
            }
            continue;
        };
        let comment = comment.trim_start_matches([' ', '\t', '!']);
        let (keyword, arguments) = comment.split_at(comment.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(0));
        let is_keyword = keyword.len() <= 7 && strsim::damerau_levenshtein(&keyword.to_uppercase(), &PREFIX[1..]) <= 1;
        if !is_keyword || comment_lines.binary_search(&number).is_err() {
            continue;
        }
        let arguments = arguments.split(" #").next().unwrap_or_default();
        let words: Vec<_> = arguments.split_whitespace().map(replace_unicode_dashes).collect();
        let words: Vec<_> = words.iter().map(String::as_str).collect();
        let (options, rest) = parse_options(&words);
        let defect = match first_command_line {
            _ if !text.starts_with(PREFIX) => Some(DirectiveDefect::WrongPrefix),
            _ if arguments.trim_start().starts_with(UNICODE_DASHES) => Some(DirectiveDefect::UnicodeDash),
            Some(command_line) => Some(DirectiveDefect::AfterCommand { command_line }),
            None if text.len() < line.len() => Some(DirectiveDefect::Indented),
            None => None,
        };
        // `# sbatch --mem=3G job.sh` documents the script's usage.
        let is_prose = defect == Some(DirectiveDefect::WrongPrefix) && !rest.is_empty();
        if !options.is_empty() && !is_prose {
            directives.push(Directive { line: number, options, defect });
        }
    }
    directives
}

/// One Unicode dash usually stands for the two hyphens of a long option.
fn replace_unicode_dashes(word: &str) -> String {
    let replaced = word.replace(UNICODE_DASHES, "-");
    let is_long_name = replaced.chars().skip(1).take(3).filter(char::is_ascii_lowercase).count() == 3;
    if word.starts_with(UNICODE_DASHES) && is_long_name { format!("-{replaced}") } else { replaced }
}

#[cfg(test)]
mod tests {
    use super::DirectiveDefect::*;
    use crate::parse::script::Script;

    #[test]
    fn each_defect_is_classified() {
        let script = Script::parse(
            "#!/bin/sh\n#SBATCH -t 5 # minutes\n #SBATCH -t 5\n# SBATCH -t 5\n#SBTACH -t 5\n#SBATCH \u{2013}time=5\n\
             ##SBATCH -t 5\n# sbatch -t 5 job.sh\ncat <<END\n#SBATCH -t 5\nEND\n#SBATCH -t5\n",
        );
        let defects: Vec<_> = script.directives.iter().map(|directive| (directive.line, directive.defect)).collect();
        let expected = [
            (2, None),
            (3, Some(Indented)),
            (4, Some(WrongPrefix)),
            (5, Some(WrongPrefix)),
            (6, Some(UnicodeDash)),
            (12, Some(AfterCommand { command_line: 9 })),
        ];
        assert_eq!(defects, expected);
        assert!(script.directives.iter().all(|directive| directive.options[0].to_string() == "--time=5"));
    }
}
