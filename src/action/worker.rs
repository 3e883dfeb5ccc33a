//! The child process that has a job owner's uid, and serves one request. It finishes even if its parent is killed.

use super::cancel::Cancellation;
use super::error::{Refusal, WorkerError};
use super::execute::{Executor, RerunReport};
use super::plan::SlurmState;
use super::record::Rerun;
use super::resubmit::{OriginalSubmission, Resubmission};
use crate::config::{Config, SlurmSettings, SourceSettings};
use crate::host;
use crate::model::{Job, Text};
use crate::user_process::{Accounts, Credentials, Identity};
use crate::util::secret::list_secret_variables;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;

/// The hidden first argument that starts the child.
pub const WORKER_COMMAND: &str = "--act-as-user";
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_RESPONSE_BYTES: u64 = 256 << 20;
/// All that another user's child inherits. The watcher's other variables may be secrets, such as `SLURM_JWT`.
const SHARED_VARIABLES: [&str; 5] = ["PATH", "LD_LIBRARY_PATH", "SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_SACK_SOCKET"];

#[derive(Serialize, Deserialize)]
enum Request {
    QueryState { jobs: Vec<Job>, needs_nodes: bool },
    FetchSubmission(Box<Job>),
    Requeue(Vec<Rerun>),
    Submit(Resubmission),
    Recover,
    Cancel(Cancellation),
}

#[derive(Serialize, Deserialize)]
struct WorkerInput {
    credentials: Credentials,
    user: Text,
    home: PathBuf,
    bin_dir: Option<PathBuf>,
    slurm_conf: Option<PathBuf>,
    target_cluster: Option<Text>,
    request: Request,
}

/// Runs Slurm's commands for one cluster with one user's uid.
pub struct OwnerClient {
    identity: Arc<Identity>,
    settings: SlurmSettings,
    /// False if the user runs this process from their own shell.
    pub(super) is_in_watcher: bool,
}

impl OwnerClient {
    pub fn new(identity: Arc<Identity>, settings: SlurmSettings) -> Self {
        Self { identity, settings, is_in_watcher: false }
    }

    /// Uses the commands of the `slurm` source of `cluster` if there is one, else those on `PATH`.
    pub async fn for_watcher(
        accounts: &Accounts,
        user: &Text,
        cluster: Option<&Text>,
        config: &Config,
    ) -> Result<Self, Refusal> {
        let identity = accounts.resolve_identity(user).await?;
        let uid = identity.account.uid;
        // Slurm exempts root and its own user from limits.
        if uid == 0 || uid < config.settings.logs.min_uid && uid != host::get_uid() {
            return Err(Refusal::SystemAccount);
        }
        let settings = config.list_effective_sources().into_iter().find_map(|source| match source {
            SourceSettings::Slurm(settings) if settings.cluster.as_ref() == cluster => Some(settings),
            _ => None,
        });
        Ok(Self { identity, settings: settings.unwrap_or_default(), is_in_watcher: true })
    }

    pub(super) fn get_user(&self) -> &Text {
        &self.identity.account.name
    }

    pub(super) fn get_target_cluster(&self) -> Option<&Text> {
        self.settings.target_cluster.as_ref()
    }

    /// Releases the jobs that an interrupted rerun has left held.
    pub async fn recover_reruns(&self) -> Result<RerunReport, WorkerError> {
        self.send_request(Request::Recover).await
    }

    pub async fn cancel_job(&self, cancellation: Cancellation) -> Result<(), WorkerError> {
        self.send_request(Request::Cancel(cancellation)).await
    }

    pub(super) async fn query_state(&self, jobs: Vec<Job>, needs_nodes: bool) -> Result<SlurmState, WorkerError> {
        self.send_request(Request::QueryState { jobs, needs_nodes }).await
    }

    pub(super) async fn fetch_submission(&self, job: &Job) -> Result<OriginalSubmission, WorkerError> {
        self.send_request(Request::FetchSubmission(Box::new(job.clone()))).await
    }

    pub(super) async fn requeue_jobs(&self, reruns: Vec<Rerun>) -> Result<RerunReport, WorkerError> {
        match self.send_request(Request::Requeue(reruns)).await {
            // The child may have been killed while the jobs were held.
            Err(WorkerError::NoResponse) => {
                let report = self.recover_reruns().await?;
                if report.records.is_empty() { Err(WorkerError::NoResponse) } else { Ok(report) }
            }
            result => result,
        }
    }

    pub(super) async fn submit_job(&self, submission: Resubmission) -> Result<RerunReport, WorkerError> {
        self.send_request(Request::Submit(submission)).await
    }

    async fn send_request<T: DeserializeOwned>(&self, request: Request) -> Result<T, WorkerError> {
        let input = WorkerInput {
            credentials: Credentials::from_identity(&self.identity),
            user: self.get_user().clone(),
            home: self.identity.get_home(),
            bin_dir: self.settings.bin_dir.clone(),
            slurm_conf: self.settings.slurm_conf.clone(),
            target_cluster: self.settings.target_cluster.clone(),
            request,
        };
        let mut command = Command::new("/proc/self/exe");
        // In its own process group, Ctrl-C cannot stop it between two steps.
        command.arg0("jobherald").arg(WORKER_COMMAND).process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        if self.identity.account.uid != host::get_uid() {
            let variables = SHARED_VARIABLES.iter().filter_map(|name| Some((name, std::env::var_os(name)?)));
            command.env_clear().envs(variables).current_dir("/");
            // A job that is submitted again inherits them.
            command.env("HOME", &input.home).envs(["USER", "LOGNAME"].map(|name| (name, input.user.as_str())));
        } else if self.is_in_watcher {
            // A job that is submitted again would inherit them, and accounting may store its environment.
            for name in list_secret_variables().iter().filter(|name| !name.starts_with("SLURM_")) {
                command.env_remove(name);
            }
        }
        let exchange = async {
            let mut child = command.spawn().ok()?;
            child.stdin.take()?.write_all(&serde_json::to_vec(&input).ok()?).await.ok()?;
            let mut output = Vec::new();
            child.stdout.take()?.take(MAX_RESPONSE_BYTES).read_to_end(&mut output).await.ok()?;
            child.wait().await.ok()?;
            serde_json::from_slice(&output).ok()
        };
        tokio::time::timeout(RESPONSE_TIMEOUT, exchange).await.ok().flatten().unwrap_or(Err(WorkerError::NoResponse))
    }
}

/// The child's entry point.
pub fn serve_request() -> anyhow::Result<()> {
    let input: WorkerInput = serde_json::from_reader(std::io::stdin().lock())?;
    input.credentials.switch_user()?;
    let settings = SlurmSettings {
        bin_dir: input.bin_dir,
        slurm_conf: input.slurm_conf,
        target_cluster: input.target_cluster,
        ..SlurmSettings::default()
    };
    let mut executor = Executor::new(settings, input.user, input.home);
    let response = tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        match input.request {
            Request::QueryState { jobs, needs_nodes } => {
                serde_json::to_vec(&executor.query_state(&jobs, needs_nodes).await)
            }
            Request::FetchSubmission(job) => serde_json::to_vec(&executor.fetch_submission(&job).await),
            Request::Requeue(reruns) => serde_json::to_vec(&executor.requeue_jobs(reruns).await),
            Request::Submit(submission) => serde_json::to_vec(&executor.submit_job(submission).await),
            Request::Recover => serde_json::to_vec(&executor.recover_reruns().await),
            Request::Cancel(cancellation) => serde_json::to_vec(&executor.cancel_job(&cancellation).await),
        }
    })?;
    Ok(std::io::Write::write_all(&mut std::io::stdout(), &response)?)
}
