//! A report as one HTML page, with inline SVG charts and no script or external resource.

use super::columns::{Figure, TableColumns, format_percentage, to_gib_hours, to_hours};
use super::{ReportSection, ReportView};
use crate::model::Timestamp;
use crate::report::{ErrorCount, Report, ReportRow, ResourceTotals, UsageKey, UsageTotals, WAIT_BUCKET_NAMES};
use crate::util::text::{sanitize_text, truncate_text};
use crate::util::time::DAY;
use minijinja::{Environment, Value, context};
use std::cmp::Reverse;

const MAX_BARS: usize = 8;
/// The rows of each table, unless `--by` selects one.
const MAX_ROWS: usize = 15;
/// Longer periods have several days in one column.
const MAX_COLUMNS: i64 = 62;

/// A bar's segments, each with its CSS class and its amount.
type Segments = Vec<(&'static str, i64)>;

struct Bar {
    name: String,
    label: String,
    segments: Segments,
}

struct Resource {
    title: &'static str,
    get_totals: fn(&UsageTotals) -> &ResourceTotals,
    to_figure: fn(i64) -> Figure,
}

const RESOURCES: [Resource; 3] = [
    Resource { title: "GPU hours", get_totals: |totals| &totals.gpu, to_figure: to_hours },
    Resource { title: "CPU hours", get_totals: |totals| &totals.cpu, to_figure: to_hours },
    Resource { title: "Memory GiB hours", get_totals: |totals| &totals.memory, to_figure: to_gib_hours },
];

pub fn render_page(view: &ReportView, cluster: Option<&str>) -> Result<String, minijinja::Error> {
    let report = &view.report;
    let has_jobs = !report.days.is_empty();
    let variables = context! {
        cluster,
        has_jobs,
        subtitle => sanitize_text(&view.subtitle).into_owned(),
        figures => describe_figures(&report.totals),
        timeline => (has_jobs && view.only_section.is_none()).then(|| describe_timeline(report)),
        charts => list_charts(view),
        tables => view.list_sections().into_iter().map(|section| describe_table(view, section)).collect::<Value>(),
        error_tables => view.list_error_sections().into_iter().map(|(_, title, errors)| describe_errors(title, errors)).collect::<Value>(),
    };
    // The name's extension turns on HTML escaping.
    Environment::new().render_named_str("page.html", include_str!("page.html"), variables)
}

fn format_name(row: &ReportRow) -> String {
    truncate_text(&sanitize_text(row.name.as_deref().unwrap_or("-")), 24).into_owned()
}

fn describe_figures(totals: &UsageTotals) -> Value {
    let failed = format!(
        "{} failed ({})",
        Figure::Count(totals.failed_count),
        format_percentage(totals.failed_count, totals.job_count)
    );
    let mut figures =
        vec![context! { title => "Jobs", value => Figure::Count(totals.job_count).to_string(), note => failed }];
    for resource in &RESOURCES[..2] {
        let amounts = (resource.get_totals)(totals);
        if amounts.allocated > 0 {
            let note = format!("{} lost to failures", format_percentage(amounts.lost, amounts.allocated));
            figures.push(context! { title => resource.title, value => (resource.to_figure)(amounts.allocated).to_string(), note });
        }
    }
    if let Some(wait) = totals.get_mean_wait() {
        let note = format!("{} at most", Figure::Duration(totals.longest_wait));
        figures.push(context! { title => "Mean wait", value => Figure::Duration(wait).to_string(), note });
    }
    figures.into_iter().collect()
}

/// Returns each segment's offset and length as percentages of `max`.
fn scale_segments(segments: &Segments, max: i64) -> Value {
    let mut offset = 0.0;
    let scale_segment = |&(class, amount): &(&str, i64)| {
        let length = 100.0 * amount as f64 / max.max(1) as f64;
        offset += length;
        context! { class, start => format!("{:.2}", offset - length), length => format!("{length:.2}") }
    };
    segments.iter().filter(|(_, amount)| *amount > 0).map(scale_segment).collect()
}

fn describe_timeline(report: &Report) -> Value {
    let first_day = report.days[0].0;
    let last_day = UsageKey::truncate_to_day(report.to).max(first_day);
    let days_per_column = (last_day - first_day) / DAY / MAX_COLUMNS + 1;
    let get_column = |day: Timestamp| ((day.min(last_day) - first_day) / DAY / days_per_column) as usize;
    let mut columns = vec![UsageTotals::default(); get_column(last_day) + 1];
    for (day, totals) in &report.days {
        columns[get_column(*day)].add_totals(totals);
    }
    let max = columns.iter().map(|totals| totals.job_count).max().unwrap_or(0);
    let format_day = |day: Timestamp| day.to_jiff().strftime("%-d %b %Y").to_string();
    let describe_column = |(totals, index): (&UsageTotals, i64)| {
        let day = format_day(first_day + DAY * (index * days_per_column));
        let segments = vec![("bad", totals.failed_count), ("main", totals.job_count - totals.failed_count)];
        let title = format!("{day}: {} ended, {} failed", totals.job_count, totals.failed_count);
        context! { title, segments => scale_segments(&segments, max) }
    };
    context! {
        days_per_column,
        max => Figure::Count(max).to_string(),
        first => format_day(first_day),
        last => format_day(last_day),
        columns => columns.iter().zip(0..).map(describe_column).collect::<Value>(),
    }
}

fn list_charts(view: &ReportView) -> Value {
    let report = &view.report;
    let mut charts = Vec::new();
    let section = view.only_section.unwrap_or(ReportSection::User);
    for resource in &RESOURCES {
        charts.extend(describe_resource_chart(resource, section, section.get_rows(report)));
    }
    let failure_sections =
        view.only_section.map_or_else(|| vec![ReportSection::Cause, ReportSection::Node], |section| vec![section]);
    for section in failure_sections {
        let create_bar = |row: &ReportRow| {
            let failed = Figure::Count(row.totals.failed_count);
            let total = Figure::Count(row.totals.job_count);
            let label =
                if section == ReportSection::Cause { failed.to_string() } else { format!("{failed} of {total}") };
            Bar { name: format_name(row), label, segments: vec![("bad", row.totals.failed_count)] }
        };
        let bars = select_longest(section.get_rows(report).iter().map(create_bar));
        charts.extend(describe_chart(&format!("Failures by {}", section.as_str()), &bars, &[]));
    }
    if view.only_section.is_none() {
        let create_bar = |(name, count): (&str, i64)| Bar {
            name: name.into(),
            label: Figure::Count(count).to_string(),
            segments: vec![("main", count)],
        };
        let bars: Vec<_> = WAIT_BUCKET_NAMES.into_iter().zip(report.totals.wait_counts).map(create_bar).collect();
        charts.extend(describe_chart("Jobs by time in the queue", &bars, &[]));
    }
    charts.into_iter().collect()
}

fn describe_resource_chart(resource: &Resource, section: ReportSection, rows: &[ReportRow]) -> Option<Value> {
    let is_measured = rows.iter().any(|row| (resource.get_totals)(&row.totals).is_measured());
    let create_bar = |row: &ReportRow| {
        let &ResourceTotals { allocated, used, unused, lost } = (resource.get_totals)(&row.totals);
        let used = used.min(allocated - unused);
        let figure = (resource.to_figure)(allocated);
        let (label, segments) = if is_measured {
            let unused_note = if used + unused > 0 {
                format!(", {} unused", format_percentage(unused, allocated))
            } else {
                String::new()
            };
            (
                format!("{figure}{unused_note}"),
                vec![("main", used), ("warn", unused), ("none", allocated - used - unused)],
            )
        } else {
            (
                format!("{figure}, {} lost", format_percentage(lost, allocated)),
                vec![("main", allocated - lost), ("bad", lost)],
            )
        };
        Bar { name: format_name(row), label, segments }
    };
    let legend: &[_] = if is_measured {
        &[("main", "used"), ("warn", "unused"), ("none", "not measured")]
    } else {
        &[("main", "other jobs"), ("bad", "lost to failures")]
    };
    let bars = select_longest(rows.iter().map(create_bar));
    describe_chart(&format!("{} by {}", resource.title, section.as_str()), &bars, legend)
}

impl Bar {
    fn get_length(&self) -> i64 {
        self.segments.iter().map(|(_, amount)| amount).sum()
    }
}

fn select_longest(bars: impl Iterator<Item = Bar>) -> Vec<Bar> {
    let mut bars: Vec<_> = bars.filter(|bar| bar.get_length() > 0).collect();
    bars.sort_by_key(|bar| Reverse(bar.get_length()));
    bars.truncate(MAX_BARS);
    bars
}

/// `None` if every bar is empty.
fn describe_chart(title: &str, bars: &[Bar], legend: &[(&str, &str)]) -> Option<Value> {
    let max = bars.iter().map(Bar::get_length).max().filter(|&max| max > 0)?;
    let describe_bar = |bar: &Bar| {
        context! { name => bar.name.as_str(), label => bar.label.as_str(), segments => scale_segments(&bar.segments, max) }
    };
    Some(context! {
        title,
        legend => legend.iter().map(|&(class, name)| context! { class, name }).collect::<Value>(),
        bars => bars.iter().map(describe_bar).collect::<Value>(),
    })
}

fn describe_table(view: &ReportView, section: ReportSection) -> Value {
    let columns = TableColumns::select_columns(&view.report.totals);
    let rows = section.get_rows(&view.report);
    let max_rows = if view.only_section.is_some() { usize::MAX } else { MAX_ROWS };
    let describe_row = |row: &ReportRow| {
        context! { name => format_name(row), cells => columns.format_cells(&row.totals).into_iter().collect::<Value>() }
    };
    context! {
        title => section.get_title(),
        key => section.as_str(),
        headings => columns.list_headings().into_iter().collect::<Value>(),
        rows => rows.iter().take(max_rows).map(describe_row).collect::<Value>(),
        omitted_count => rows.len().saturating_sub(max_rows),
    }
}

fn describe_errors(title: &str, errors: &[ErrorCount]) -> Value {
    let describe_error = |error: &ErrorCount| {
        context! {
            text => sanitize_text(&error.text).into_owned(),
            failed_count => Figure::Count(error.failed_count).to_string(),
            user_count => error.user_count,
            latest_job => truncate_text(&sanitize_text(&error.latest_job), 24).into_owned(),
        }
    };
    context! { title, rows => errors.iter().take(MAX_ROWS).map(describe_error).collect::<Value>() }
}
