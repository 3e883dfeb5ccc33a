//! `list` and `report`.

mod accounting;
mod columns;
mod csv;
mod html;
pub mod list;
mod source;
mod table;
mod text;

use crate::context::AppContext;
use crate::report::{ErrorCount, Report, ReportRow};
use crate::service::ServiceRequest;
use crate::util::text::to_safe_json;
use clap::ValueEnum;
use columns::COLUMNS;
use serde_json::Value;
use source::{DataSource, SelectionArgs};
use std::io::Write;

/// Show failures, usage and waste by user, account, partition, node and cause
#[derive(clap::Args)]
#[command(after_help = "Examples:
  jobherald report
  jobherald report --by user --account lab --since 30d
  jobherald report --format html >week.html")]
pub struct ReportArgs {
    /// Show only this section
    #[arg(long, value_name = "KEY")]
    by: Option<ReportSection>,
    /// The output format
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    format: OutputFormat,
    #[command(flatten)]
    selection: SelectionArgs,
}

#[derive(Clone, Copy, ValueEnum)]
enum OutputFormat {
    Text,
    Json,
    Csv,
    Html,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
enum ReportSection {
    Cause,
    User,
    Account,
    Partition,
    Node,
}

impl ReportSection {
    fn as_str(self) -> &'static str {
        self.into()
    }

    fn get_rows(self, report: &Report) -> &[ReportRow] {
        match self {
            Self::Cause => &report.causes,
            Self::User => &report.users,
            Self::Account => &report.accounts,
            Self::Partition => &report.partitions,
            Self::Node => &report.nodes,
        }
    }

    fn get_title(self) -> String {
        if self == Self::Cause { "Failures by cause".into() } else { format!("By {}", self.as_str()) }
    }
}

/// A report, and the choices for its output.
struct ReportView {
    report: Report,
    only_section: Option<ReportSection>,
    /// The period, the filters and the data source.
    subtitle: String,
}

/// The keys and values of one line of JSON or CSV, in order.
type Fields = Vec<(&'static str, Value)>;

impl ReportView {
    fn list_sections(&self) -> Vec<ReportSection> {
        self.only_section.map_or_else(|| ReportSection::value_variants().to_vec(), |section| vec![section])
    }

    /// The name, title and rows of each ranking of errors that is shown.
    fn list_error_sections(&self) -> Vec<(&'static str, &'static str, &[ErrorCount])> {
        let sections = [
            ("error", "Most frequent errors", &self.report.errors[..]),
            ("undiagnosed_line", "Most frequent undiagnosed lines", &self.report.undiagnosed_lines[..]),
        ];
        sections.into_iter().filter(|(.., rows)| self.only_section.is_none() && !rows.is_empty()).collect()
    }

    fn list_records(&self) -> Vec<Fields> {
        let list_totals = |totals| COLUMNS.iter().map(move |column| (column.key, column.get_json(totals)));
        let mut records = Vec::new();
        if self.only_section.is_none() {
            records.push([("section", "total".into())].into_iter().chain(list_totals(&self.report.totals)).collect());
        }
        for section in self.list_sections() {
            for row in section.get_rows(&self.report) {
                let mut fields =
                    vec![("section", section.as_str().into()), (section.as_str(), row.name.as_deref().into())];
                fields.extend(list_totals(&row.totals));
                records.push(fields);
            }
        }
        for (section, _, errors) in self.list_error_sections() {
            records.extend(errors.iter().map(|error| {
                vec![
                    ("section", section.into()),
                    ("cause", error.cause.as_str().into()),
                    ("text", error.text.as_str().into()),
                    ("failed_count", error.failed_count.into()),
                    ("user_count", error.user_count.into()),
                    ("latest_job", error.latest_job.as_str().into()),
                ]
            }));
        }
        records
    }

    fn format_json(&self) -> serde_json::Result<String> {
        let format_record = |fields: Fields| {
            let object: serde_json::Map<_, _> = fields.into_iter().map(|(key, value)| (key.into(), value)).collect();
            Ok(to_safe_json(&object)? + "\n")
        };
        self.list_records().into_iter().map(format_record).collect()
    }

    fn format_csv(&self) -> String {
        let mut keys = if self.only_section.is_none() { vec!["section"] } else { Vec::new() };
        keys.extend(self.list_sections().into_iter().map(ReportSection::as_str));
        keys.extend(COLUMNS.iter().map(|column| column.key));
        if self.only_section.is_none() {
            keys.extend(["text", "user_count", "latest_job"]);
        }
        csv::format_csv(&keys, &self.list_records())
    }
}

pub async fn run_report(args: ReportArgs, context: AppContext) -> anyhow::Result<()> {
    let selection = args.selection.to_selection(&context);
    let mut source = DataSource::select_source(&args.selection, &context)?;
    let report: Report = match source.execute_query(ServiceRequest::Report(selection.clone()), &context)? {
        Some(report) => report,
        None => accounting::build_report(&selection, &context).await?,
    };
    let format_time = |time| table::format_time(time, &context.config.zone);
    let mut subtitle = format!("Jobs that ended from {} to {}", format_time(report.from), format_time(report.to));
    subtitle.extend(selection.user.iter().map(|user| format!(", user {user}")));
    subtitle.extend(selection.account.iter().map(|account| format!(", account {account}")));
    subtitle.push_str(&format!(". Source: {}.", source.get_name()));
    let view = ReportView { report, only_section: args.by, subtitle };
    let output = match args.format {
        OutputFormat::Text => text::format_report(&view),
        OutputFormat::Json => view.format_json()?,
        OutputFormat::Csv => view.format_csv(),
        OutputFormat::Html => html::render_page(&view, context.config.settings.cluster.as_deref())?,
    };
    Ok(std::io::stdout().write_all(output.as_bytes())?)
}
