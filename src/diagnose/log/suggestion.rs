//! Finds the advice that a program prints after its error message.

use super::block::{iter_following, list_message_lines};
use super::line::LogLine;
use super::pattern::lazy_regex;

/// The number of lines after a message that may start its advice.
const MAX_SUGGESTION_DISTANCE: usize = 4;

lazy_regex!(
    SUGGESTION = concat!(
        r"^\W{0,4}((?i:hint|tip|help|solution|suggestion|try): +\S|",
        r"(Did you (mean|forget)|Perhaps|Maybe|Please|Try|Consider|Make sure|Ensure|You (can|may|might|must|need|should)|",
        r"To (fix|avoid|solve|resolve)|Possible (solution|fix)) \S)"
    )
);
lazy_regex!(
    /// Standard text that follows any error of a program, or comes from its launcher.
    BOILERPLATE = concat!(
        r"(?i)\b(report|contact|e-?mail|cite|wait|bug|issue|website|documentation|manual|more (information|details)|",
        r"may not see|see above|(see|check|refer to) (the )?(\S+ )?(log|output|error)s?)\b|--help|https?:"
    )
);

/// Returns the indices of the lines of advice that follow the message ending at `lines[message_end]`.
pub fn list_suggestion_lines(lines: &[LogLine], message_end: usize) -> Vec<usize> {
    let mut following = iter_following(lines, message_end).take(MAX_SUGGESTION_DISTANCE);
    let first = following.find(|&index| SUGGESTION.is_match(lines[index].get_content().as_bytes()));
    let indices = first.map(|index| list_message_lines(lines, index)).unwrap_or_default();
    let is_boilerplate = indices.iter().any(|&index| BOILERPLATE.is_match(lines[index].get_content().as_bytes()));
    if is_boilerplate { Vec::new() } else { indices }
}
