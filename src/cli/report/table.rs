//! Aligned tables for a terminal.

use crate::model::Timestamp;
use crate::util::text::sanitize_text;
use jiff::tz::TimeZone;
use unicode_width::UnicodeWidthStr;

/// Removes control characters from every cell. `is_numeric` selects the right-aligned columns by index.
pub fn format_table(rows: &[Vec<String>], is_numeric: impl Fn(usize) -> bool) -> String {
    let mut widths = vec![0; rows.first().map_or(0, Vec::len)];
    for row in rows {
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = sanitize_text(cell).width().max(*width);
        }
    }
    let format_row = |row: &Vec<String>| {
        let pad_cell = |(index, cell): (usize, &String)| {
            let cell = sanitize_text(cell);
            let padding = " ".repeat(widths[index] - cell.width());
            if is_numeric(index) { format!("{padding}{cell}") } else { format!("{cell}{padding}") }
        };
        format!("{}\n", row.iter().enumerate().map(pad_cell).collect::<Vec<_>>().join("  ").trim_end())
    };
    rows.iter().map(format_row).collect()
}

pub fn format_time(time: Timestamp, zone: &TimeZone) -> String {
    zone.to_datetime(time.to_jiff()).strftime("%Y-%m-%d %H:%M").to_string()
}
