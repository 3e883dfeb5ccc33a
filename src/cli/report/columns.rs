//! The figures of a report's row. Every format takes them from this table.

use crate::model::Seconds;
use crate::report::{ResourceTotals, UsageTotals};
use crate::util::text::format_duration;
use serde_json::Value;

/// Hours for CPUs and GPUs, and GiB-hours for memory.
#[derive(Clone, Copy)]
pub enum Figure {
    Count(i64),
    Hours(f64),
    Duration(Seconds),
    /// Not measured, or no job started.
    Unknown,
}

pub struct ReportColumn {
    /// The key in JSON and CSV.
    pub key: &'static str,
    /// `None` if tables omit the column.
    heading: Option<&'static str>,
    get_figure: fn(&UsageTotals) -> Figure,
}

const fn define_column(
    key: &'static str,
    heading: Option<&'static str>,
    get_figure: fn(&UsageTotals) -> Figure,
) -> ReportColumn {
    ReportColumn { key, heading, get_figure }
}

pub const COLUMNS: [ReportColumn; 18] = [
    define_column("job_count", Some("Jobs"), |totals| Figure::Count(totals.job_count)),
    define_column("failed_count", Some("Failed"), |totals| Figure::Count(totals.failed_count)),
    define_column("cancelled_count", None, |totals| Figure::Count(totals.cancelled_count)),
    define_column("requeue_count", None, |totals| Figure::Count(totals.requeue_count)),
    define_column("mean_wait_s", Some("Mean wait"), |totals| {
        totals.get_mean_wait().map_or(Figure::Unknown, Figure::Duration)
    }),
    define_column("max_wait_s", None, |totals| {
        totals.get_mean_wait().map_or(Figure::Unknown, |_| Figure::Duration(totals.longest_wait))
    }),
    define_column("cpu_hours", Some("CPU h"), |totals| to_hours(totals.cpu.allocated)),
    define_column("cpu_hours_used", None, |totals| if_measured(&totals.cpu, to_hours(totals.cpu.used))),
    define_column("cpu_hours_unused", Some("unused"), |totals| if_measured(&totals.cpu, to_hours(totals.cpu.unused))),
    define_column("cpu_hours_lost", Some("lost"), |totals| to_hours(totals.cpu.lost)),
    define_column("gpu_hours", Some("GPU h"), |totals| to_hours(totals.gpu.allocated)),
    define_column("gpu_hours_used", None, |totals| if_measured(&totals.gpu, to_hours(totals.gpu.used))),
    define_column("gpu_hours_unused", Some("unused"), |totals| if_measured(&totals.gpu, to_hours(totals.gpu.unused))),
    define_column("gpu_hours_lost", Some("lost"), |totals| to_hours(totals.gpu.lost)),
    define_column("memory_gib_hours", Some("Mem GiB h"), |totals| to_gib_hours(totals.memory.allocated)),
    define_column("memory_gib_hours_used", None, |totals| {
        if_measured(&totals.memory, to_gib_hours(totals.memory.used))
    }),
    define_column("memory_gib_hours_unused", Some("unused"), |totals| {
        if_measured(&totals.memory, to_gib_hours(totals.memory.unused))
    }),
    define_column("memory_gib_hours_lost", None, |totals| to_gib_hours(totals.memory.lost)),
];

pub fn to_hours(seconds: i64) -> Figure {
    Figure::Hours(seconds as f64 / 3600.0)
}

pub fn to_gib_hours(mib_seconds: i64) -> Figure {
    Figure::Hours(mib_seconds as f64 / (1024.0 * 3600.0))
}

fn if_measured(resource: &ResourceTotals, figure: Figure) -> Figure {
    if resource.is_measured() { figure } else { Figure::Unknown }
}

impl ReportColumn {
    pub fn get_json(&self, totals: &UsageTotals) -> Value {
        match (self.get_figure)(totals) {
            Figure::Count(count) => count.into(),
            Figure::Hours(hours) => ((hours * 1e6).round() / 1e6).into(),
            Figure::Duration(duration) => duration.0.into(),
            Figure::Unknown => Value::Null,
        }
    }
}

/// The columns of the text and HTML tables, without those that have no value in `overall`.
pub struct TableColumns(Vec<&'static ReportColumn>);

impl TableColumns {
    pub fn select_columns(overall: &UsageTotals) -> Self {
        let has_value = |column: &&ReportColumn| {
            let is_absent_gpu = column.key.starts_with("gpu_") && overall.gpu.allocated == 0;
            column.heading.is_some() && !is_absent_gpu && !matches!((column.get_figure)(overall), Figure::Unknown)
        };
        Self(COLUMNS.iter().filter(has_value).collect())
    }

    pub fn list_headings(&self) -> Vec<String> {
        self.0.iter().filter_map(|column| column.heading).map(String::from).collect()
    }

    pub fn format_cells(&self, totals: &UsageTotals) -> Vec<String> {
        self.0.iter().map(|column| (column.get_figure)(totals).to_string()).collect()
    }
}

impl std::fmt::Display for Figure {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match *self {
            Self::Count(count) => out.write_str(&group_digits(count)),
            Self::Hours(0.0) => out.write_str("0"),
            Self::Hours(..0.05) => out.write_str("<0.1"),
            Self::Hours(hours @ ..9.95) => write!(out, "{hours:.1}"),
            Self::Hours(hours) => out.write_str(&group_digits(hours.round() as i64)),
            Self::Duration(duration) => out.write_str(&format_duration(duration)),
            Self::Unknown => out.write_str("-"),
        }
    }
}

fn group_digits(number: i64) -> String {
    let digits = number.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

pub fn format_percentage(part: i64, total: i64) -> String {
    format!("{:.0}%", 100.0 * part as f64 / total.max(1) as f64)
}
