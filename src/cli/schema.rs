//! `schema`.

use crate::config::schema;
use std::io::Write;

/// Print a JSON Schema of the configuration, for editors
#[derive(clap::Args)]
#[command(after_help = "Examples:
  jobherald schema > config.schema.json    Then start the file with: #:schema ./config.schema.json
  jobherald schema --subscription          The same for a subscription file")]
pub struct SchemaArgs {
    /// Describe a subscription file instead
    #[arg(long)]
    subscription: bool,
}

pub fn run_schema(args: SchemaArgs) -> anyhow::Result<()> {
    let schema = if args.subscription { schema::build_subscription_schema() } else { schema::build_config_schema() };
    Ok(writeln!(std::io::stdout(), "{:#}", schema.as_value())?)
}
