//! A report as text for a terminal.

use super::ReportView;
use super::columns::{Figure, TableColumns, format_percentage};
use super::table::format_table;
use crate::report::ErrorCount;
use crate::util::text::{sanitize_text, truncate_text};

/// The rows of each section, unless `--by` selects one.
const MAX_ROWS: usize = 10;

pub fn format_report(view: &ReportView) -> String {
    let report = &view.report;
    let totals = &report.totals;
    let mut output = format!("{}\n", sanitize_text(&view.subtitle));
    if report.days.is_empty() {
        return output + "No job ended in that time.\n";
    }
    output += &format!(
        "Jobs: {}. Failed: {} ({}). Cancelled: {}.\n",
        Figure::Count(totals.job_count),
        Figure::Count(totals.failed_count),
        format_percentage(totals.failed_count, totals.job_count),
        Figure::Count(totals.cancelled_count),
    );
    let columns = TableColumns::select_columns(totals);
    let max_rows = if view.only_section.is_some() { usize::MAX } else { MAX_ROWS };
    for section in view.list_sections() {
        let rows = section.get_rows(report);
        if rows.is_empty() {
            continue;
        }
        let mut table = vec![[vec![section.get_title()], columns.list_headings()].concat()];
        for row in rows.iter().take(max_rows) {
            let name = truncate_text(row.name.as_deref().unwrap_or("-"), 40).into_owned();
            table.push([vec![name], columns.format_cells(&row.totals)].concat());
        }
        output += &format!("\n{}", format_table(&table, |index| index > 0));
        if rows.len() > max_rows {
            output += &format!("{} more: --by {}\n", rows.len() - max_rows, section.as_str());
        }
    }
    for (_, title, errors) in view.list_error_sections() {
        output += &format!("\n{}", format_errors(title, errors));
    }
    output + "\nHours are allocated hours. unused: measured and not used. lost: allocated to jobs that failed.\n"
}

fn format_errors(title: &str, errors: &[ErrorCount]) -> String {
    let mut table = vec![["Failed", "Users", "Latest job", title].map(String::from).to_vec()];
    table.extend(errors.iter().take(MAX_ROWS).map(|error| {
        vec![
            Figure::Count(error.failed_count).to_string(),
            error.user_count.to_string(),
            truncate_text(&error.latest_job, 24).into_owned(),
            error.text.to_string(),
        ]
    }));
    format_table(&table, |index| index < 2)
}
