//! The commands that change or submit a job, and the queries that prepare them. They run with the caller's uid.

use super::SlurmError;
use super::commands::{CONTROLLER_TIMEOUT, Commands};
use crate::model::Text;
use crate::parse::values::{MIB, parse_size};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use std::io::{Seek, Write};

/// The settings of a job that its listing lacks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobSettings {
    pub is_requeueable: bool,
    /// Bytes per node or per CPU, whichever was requested.
    pub min_memory: Option<u64>,
    pub excluded_nodes: Option<Text>,
}

impl Commands {
    /// The settings of `user`'s jobs by raw id. No column is free text, so a constant delimiter is safe.
    pub async fn query_job_settings(&self, user: &str) -> Result<HashMap<Text, JobSettings>, SlurmError> {
        let query = async |format: &str| {
            let mut squeue = self.build_client("squeue");
            squeue.args(["--all", "--noheader", "--states=all", &format!("--user={user}"), format]);
            self.run_command(&mut squeue, CONTROLLER_TIMEOUT).await
        };
        let mut settings: HashMap<Text, JobSettings> = HashMap::default();
        // Slurm 22.05 has the requeue flag only in `--Format`, and the excluded nodes only in `--format`.
        for line in query("--Format=JobID:|,Requeue:|").await?.lines() {
            if let [id, flag, _] = line.split('|').collect::<Vec<_>>()[..] {
                settings.entry(id.into()).or_default().is_requeueable = flag == "1";
            }
        }
        for line in query("--format=%A|%m|%x").await?.lines() {
            if let [id, memory, nodes] = line.split('|').collect::<Vec<_>>()[..] {
                let entry = settings.entry(id.into()).or_default();
                entry.min_memory = parse_size(memory, MIB);
                entry.excluded_nodes = (!matches!(nodes, "" | "(null)")).then(|| nodes.into());
            }
        }
        Ok(settings)
    }

    pub async fn list_partition_nodes(&self, partition: &str) -> Result<Vec<String>, SlurmError> {
        let mut sinfo = self.build_client("sinfo");
        sinfo.args(["--noheader", "--format=%N|", &format!("--partition={partition}")]);
        let output = self.run_command(&mut sinfo, CONTROLLER_TIMEOUT).await?;
        let lists = output.lines().filter_map(|line| line.strip_suffix('|'));
        Ok(lists.flat_map(crate::model::nodes::expand_node_list).collect())
    }

    pub async fn run_scontrol(&self, arguments: &[&str]) -> Result<(), SlurmError> {
        self.run_command(&mut self.build_scontrol(arguments), CONTROLLER_TIMEOUT).await.map(drop)
    }

    /// It passes no filter: with `--user` or `--state`, Slurm 22.05 cancels all pending tasks in place of one.
    pub async fn cancel_jobs(&self, selectors: &[Text]) -> Result<(), SlurmError> {
        let mut scancel = self.build_program("scancel");
        scancel.args(self.get_settings().target_cluster.iter().map(|name| format!("--clusters={name}")));
        scancel.args(selectors.iter().map(Text::as_str));
        self.run_command(&mut scancel, CONTROLLER_TIMEOUT).await.map(drop)
    }

    /// Runs `sbatch` with `script` on its standard input, and returns the new job's id.
    pub async fn submit_script(&self, arguments: &[String], script: &str) -> Result<Text, SlurmError> {
        let create_input = || {
            let mut file = tempfile::tempfile()?;
            file.write_all(script.as_bytes())?;
            file.rewind().map(|()| file)
        };
        let input =
            create_input().map_err(|error| SlurmError::Io { program: "sbatch".into(), cause: error.to_string() })?;
        let output = self.run_command(self.build_sbatch().args(arguments).stdin(input), CONTROLLER_TIMEOUT).await?;
        let id = output.lines().filter_map(|line| line.split(';').next()).rfind(|id| id.parse::<u32>().is_ok());
        id.map(Text::from).ok_or_else(|| SlurmError::from_message("sbatch", "it printed no job id"))
    }

    /// The job inherits sbatch's environment, so the variables that only format a query's output are restored.
    fn build_sbatch(&self) -> tokio::process::Command {
        let mut sbatch = self.build_program("sbatch");
        for name in ["SLURM_TIME_FORMAT", "SLURM_BITSTR_LEN", "LC_ALL", "TZ"] {
            match std::env::var_os(name) {
                Some(value) => sbatch.env(name, value),
                None => sbatch.env_remove(name),
            };
        }
        sbatch
    }

    fn build_client(&self, program: &str) -> tokio::process::Command {
        let mut command = self.build_program(program);
        command.arg(self.get_cluster_option());
        command
    }
}
