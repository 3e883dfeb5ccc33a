//! A saved table of `sacct`, which names its own columns: with `-P`, with `--delimiter`, or padded.
//!
//! Its values are not escaped, so a name may hold the delimiter or a line break.

use super::fields::Field;
use super::sacct::{Column, SacctTable, find_column};
use super::scontrol::strip_margin;
use super::{Item, RecordError, values};
use crate::model::{Snapshot, State};
use jiff::tz::TimeZone;
use strum::VariantNames;

const FREE_TEXT: [&str; 8] =
    ["JobName", "Name", "SubmitLine", "Constraints", "Comment", "AdminComment", "Extra", "WorkDir"];
const SCRIPT_STEPS: [&str; 2] = ["batch", "extern"];
/// Line breaks in one row.
const MAX_LINE_BREAKS: usize = 100;

pub struct TableHeader<'a> {
    names: Vec<&'a str>,
    columns: Vec<Column>,
    id: usize,
    layout: TableLayout<'a>,
}

enum TableLayout<'a> {
    Delimited(&'a str),
    /// The prefix of each line, and the width of each column with the space after it.
    Padded(&'a str, Vec<usize>),
}

fn strip_text_margin(line: &str) -> &str {
    &line[line.len() - strip_margin(line.as_bytes()).len()..]
}

impl<'a> TableHeader<'a> {
    /// The first header in `text`, and the number of lines up to and including it.
    pub fn find_in_text(text: &'a str) -> Option<(Self, usize)> {
        let next_line = text.lines().skip(1).chain([""]);
        text.lines().zip(next_line).zip(1..).find_map(|((line, next_line), count)| {
            Self::parse_padded(line, next_line)
                .map(|header| (header, count + 1))
                .or_else(|| Some((Self::parse_delimited(line)?, count)))
        })
    }

    fn new(names: Vec<&'a str>, layout: TableLayout<'a>) -> Option<Self> {
        let columns: Vec<_> = names.iter().map(|name| find_column(name)).collect();
        let id = columns.iter().position(|column| matches!(column, Column::Label | Column::Plain(Field::Id)))?;
        (names.len() > 1).then_some(Self { names, columns, id, layout })
    }

    fn parse_delimited(line: &'a str) -> Option<Self> {
        let line = strip_text_margin(line).trim_end();
        let rest = line.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '_');
        let delimiter = rest.split(|c: char| c.is_ascii_alphanumeric()).next()?;
        // `JobId=7` starts a record, and a command line may list columns too.
        let is_table = delimiter.contains('|') || !(matches!(delimiter, "" | "=" | ":") || line.contains(' '));
        is_table.then(|| Self::new(line.split(delimiter).collect(), TableLayout::Delimited(delimiter)))?
    }

    fn parse_padded(line: &'a str, dashes: &'a str) -> Option<Self> {
        let margin = &dashes[..dashes.len() - strip_text_margin(dashes).len()];
        let dashes = strip_text_margin(dashes).trim_end();
        let is_rule = dashes.starts_with('-') && dashes.bytes().all(|b| matches!(b, b'-' | b' '));
        let widths = is_rule.then(|| dashes.split(' ').map(|dashes| dashes.len() + 1))?;
        let names: Vec<_> = strip_text_margin(line).split_whitespace().collect();
        (names.len() == widths.clone().count())
            .then(|| Self::new(names, TableLayout::Padded(margin, widths.collect())))?
    }

    fn split_row<'r>(&self, row: &'r str) -> Vec<&'r str> {
        match &self.layout {
            TableLayout::Delimited(delimiter) => {
                strip_text_margin(row).trim_end_matches([' ', '\r']).split(delimiter).collect()
            }
            TableLayout::Padded(margin, widths) => {
                let mut rest = row.strip_prefix(margin).unwrap_or(row);
                let take_cell = |&width| {
                    let cell;
                    (cell, rest) = rest.split_at(rest.ceil_char_boundary(width));
                    // A row that has lost its padding has text at the column boundaries.
                    (cell.len() < width || cell.ends_with(' ')).then(|| cell.trim())
                };
                let cells: Option<Vec<_>> = widths.iter().map(take_cell).collect();
                let cells = cells.filter(|cells| !cells[self.id].contains(' '));
                cells.unwrap_or_else(|| strip_text_margin(row).split_whitespace().collect())
            }
        }
    }

    fn is_row(&self, row: &str) -> bool {
        let values = self.split_row(row);
        values.len() >= self.names.len() && values[self.id].trim().starts_with(|c: char| c.is_ascii_digit())
    }

    /// Joins surplus values into the first free-text column for which all other columns are valid.
    fn align_columns(&self, values: &[&str]) -> Option<Vec<String>> {
        let (surplus, delimiter) = match (values.len().checked_sub(self.names.len())?, &self.layout) {
            (surplus @ 1.., TableLayout::Delimited(delimiter)) => (surplus, delimiter),
            (1.., TableLayout::Padded(..)) => return None,
            _ => {
                return Some(
                    values
                        .iter()
                        .zip(&self.columns)
                        .map(|(value, &column)| restore_truncated_value(value, column))
                        .collect(),
                );
            }
        };
        let free_text_indices =
            FREE_TEXT.iter().filter_map(|free| self.names.iter().position(|name| name.eq_ignore_ascii_case(free)));
        let mut rows = free_text_indices.map(|at| {
            let mut row: Vec<_> = values.iter().map(|&value| value.to_owned()).collect();
            row.splice(at..=at + surplus, [values[at..=at + surplus].join(delimiter)]);
            row
        });
        rows.find(|row| row.iter().zip(&self.columns).all(|(value, &column)| is_valid_value(value, column)))
    }

    /// Restores an id that was truncated before its step name, from the JobName column and `previous_job_id`.
    fn restore_truncated_id(
        &self,
        mut values: Vec<String>,
        previous_job_id: &mut String,
    ) -> Result<Vec<String>, RecordError> {
        let id = values[self.id].trim();
        match id.strip_suffix('+') {
            _ if id.contains('.') => {}
            None => *previous_job_id = id.into(),
            Some(start) => {
                let name = self.columns.iter().position(|&column| column == Column::Plain(Field::Name));
                let step = name.map(|at| values[at].as_str()).filter(|name| SCRIPT_STEPS.contains(name));
                let (Some(step), true) = (step, previous_job_id.starts_with(start)) else {
                    previous_job_id.clear();
                    return Err(RecordError::TruncatedId);
                };
                values[self.id] = format!("{previous_job_id}.{step}");
            }
        }
        Ok(values)
    }
}

fn is_valid_value(value: &str, column: Column) -> bool {
    let value = value.trim();
    match column {
        Column::Label | Column::Plain(Field::Id) => value.starts_with(|c: char| c.is_ascii_digit()),
        Column::Plain(Field::State) => {
            !matches!(State::parse(value.split(' ').next().unwrap_or(value)), State::Other(_))
        }
        Column::Plain(Field::Exit) => values::parse_exit(value).is_some(),
        _ => true,
    }
}

/// A padded table truncates a long value and appends `+`. A state or a step name is restored from its prefix.
fn restore_truncated_value(value: &str, column: Column) -> String {
    let Some(start) = value.strip_suffix('+') else { return value.into() };
    let restored = match column {
        Column::Plain(Field::State) => {
            let word = start.split(' ').next().unwrap_or(start);
            State::VARIANTS.iter().find(|name| name.starts_with(word)).map(|&name| name.into())
        }
        Column::Label => start.split_once('.').and_then(|(job, step)| {
            SCRIPT_STEPS.iter().find(|name| name.starts_with(step)).map(|name| format!("{job}.{name}"))
        }),
        _ => None,
    };
    restored.unwrap_or_else(|| value.into())
}

/// `None` if `text` holds no such table.
pub fn parse_table(text: &str, zone: &TimeZone) -> Option<Vec<Item>> {
    let (header, header_line_count) = TableHeader::find_in_text(text)?;
    let mut lines = text.lines().zip(1..).skip(header_line_count).peekable();
    let mut table = SacctTable::new(zone, true);
    let mut items = Vec::new();
    let mut previous_job_id = String::new();
    while let Some((line, number)) = lines.next() {
        // A prompt, a blank line, or the header once more.
        let values = header.split_row(line);
        let is_padded = matches!(header.layout, TableLayout::Padded(..));
        let has_id = values.get(header.id).is_some_and(|id| is_valid_value(id, Column::Label));
        if values.len() < 2 || values == header.names || (is_padded && !has_id) {
            continue;
        }
        let mut row = line.to_owned();
        for _ in 0..if is_padded { 0 } else { MAX_LINE_BREAKS } {
            let Some((more, _)) = lines.next_if(|(next, _)| !header.is_row(&row) && !header.is_row(next)) else {
                break;
            };
            row = row + "\n" + more;
        }
        let values = header
            .align_columns(&header.split_row(&row))
            .filter(|values| is_valid_value(&values[header.id], Column::Label));
        let values = values.ok_or(RecordError::ColumnCount(header.names.len()));
        match values.and_then(|values| header.restore_truncated_id(values, &mut previous_job_id)) {
            Ok(values) => table.add_row(header.columns.iter().copied().zip(values.iter().map(|value| value.trim()))),
            Err(error) => items.push(Item::Damaged { line: number, error }),
        }
    }
    items.extend(table.into_jobs().into_iter().map(|job| Snapshot::from_undated(job, None).into()));
    Some(items)
}
