//! What the owner requests instead of the diagnosed fix. The command line and chat share the syntax.

use crate::model::Seconds;
use crate::util::sbatch::{InvalidSize, MemorySize, parse_time_limit};

#[derive(Clone, Debug, Default, clap::Args)]
pub struct RerunOptions {
    /// Memory per node, such as 64G [default: the diagnosed amount]
    #[arg(long = "mem", value_name = "SIZE", value_parser = parse_bytes)]
    pub memory: Option<u64>,
    /// The time limit, as for sbatch or such as 8h [default: the diagnosed limit]
    #[arg(long = "time", value_name = "TIME", value_parser = parse_time_limit)]
    pub time_limit: Option<Seconds>,
    /// More nodes to exclude [default: the failed node]
    #[arg(long = "exclude", value_name = "NODES", value_parser = parse_node_list)]
    pub excluded_nodes: Option<String>,
    /// The script's arguments, for a job that must be submitted again
    #[arg(last = true, value_name = "ARGUMENT")]
    pub arguments: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
#[error("expected a node list, such as n3 or 'gpu[01-04]'")]
struct InvalidNodeList;

fn parse_bytes(text: &str) -> Result<u64, InvalidSize> {
    text.parse().map(|MemorySize(bytes)| bytes)
}

fn parse_node_list(text: &str) -> Result<String, InvalidNodeList> {
    let is_valid = !text.is_empty() && text.bytes().all(|b| b.is_ascii_alphanumeric() || b"._-,[]".contains(&b));
    if is_valid { Ok(text.into()) } else { Err(InvalidNodeList) }
}
