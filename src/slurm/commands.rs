//! Queries Slurm through its own commands, in ways that a job's name or comment cannot imitate.

use super::details::LookupBudget;
use super::federation::{Federation, is_federated_id};
use super::output::{QueueReader, mark_trusted, verify_empty_result};
use super::process::{Process, build_command, query_directory};
use super::{Cluster, Coverage, DetailsRequest, DetailsResponse, Listing, ReportedError, SlurmError};
use crate::config::{Scope, SlurmSettings, Users};
use crate::host::Account;
use crate::model::{Job, State, Text, Timestamp};
use crate::parse::usage::{SSTAT_COLUMNS, UsageSample, parse_sstat};
use crate::parse::{json, sacct, squeue};
use foldhash::HashMap;
use jiff::tz::TimeZone;
use ring::rand::{SecureRandom, SystemRandom};
use std::sync::Once;
use std::time::{Duration, Instant};
use tokio::process::Command;
use tokio::sync::{Mutex, OnceCell, mpsc};

pub(super) const CONTROLLER_TIMEOUT: Duration = Duration::from_secs(30);
pub(super) const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);
const ACCOUNTING_TIMEOUT: Duration = Duration::from_secs(60);
const FEDERATION_CACHE_TTL: Duration = Duration::from_secs(300);
/// Jobs in one call of `sacct --json`. Each takes about 10 kB.
const MAX_EXACT_ROWS: usize = 1000;

pub struct Commands {
    settings: SlurmSettings,
    scope: Scope,
    zone: TimeZone,
    sacct_columns: OnceCell<Vec<(&'static str, sacct::Column)>>,
    /// The stderr of `squeue --version`: slurm.conf warnings, which every command repeats.
    baseline_stderr: OnceCell<String>,
    /// The `ClusterName` in slurm.conf.
    local_cluster: OnceCell<String>,
    federation: Mutex<Option<(Instant, Option<Federation>)>>,
    pub(super) lookup_budget: Mutex<LookupBudget>,
    unknown_users_warning: Once,
    environment_warning: Once,
}

/// Which jobs to query.
#[derive(Clone, Copy)]
pub enum Selection<'a> {
    /// Those of the source. From accounting, the ones that ended between two times.
    Scope(Timestamp, Timestamp),
    /// Jobs, tasks or arrays of any user, as a comma-separated list of ids.
    Job(&'a str),
    /// The jobs of one user.
    User(&'a str),
}

/// New for each call, so that no job's text can contain it.
pub(super) fn generate_nonce() -> Result<String, SlurmError> {
    let mut random = [0; 8];
    SystemRandom::new().fill(&mut random).map_err(|_| SlurmError::NoRandomness)?;
    Ok(format!("z{:016x}", u64::from_ne_bytes(random)))
}

fn is_federated(job: &Job) -> bool {
    is_federated_id(&job.id)
}

/// squeue prints a uid or `nobody` if it cannot look up the owner.
fn has_unresolved_owner(job: &Job) -> bool {
    job.user.as_ref().is_none_or(|user| user == "nobody" || user.parse::<u32>().is_ok())
}

/// The options that select users and accounts.
#[derive(Default)]
struct Filters {
    users: Option<Vec<String>>,
    other_options: Vec<String>,
    /// A listed user has no entry in the directory, so is not in `users`.
    omits_user: bool,
}

impl Commands {
    pub fn new(settings: SlurmSettings, zone: TimeZone) -> Self {
        Self {
            scope: Scope::new(settings.users.as_ref(), settings.accounts.as_ref()),
            settings,
            zone,
            sacct_columns: OnceCell::new(),
            baseline_stderr: OnceCell::new(),
            local_cluster: OnceCell::new(),
            federation: Mutex::default(),
            lookup_budget: Mutex::new(LookupBudget::new()),
            unknown_users_warning: Once::new(),
            environment_warning: Once::new(),
        }
    }

    pub fn get_settings(&self) -> &SlurmSettings {
        &self.settings
    }

    pub(super) fn is_single_user(&self) -> bool {
        matches!(&self.scope.users, Users::Only(users) if users.len() == 1)
    }

    pub(super) fn build_program(&self, program: &str) -> Command {
        build_command(&self.settings, program)
    }

    pub(super) fn get_cluster_option(&self) -> String {
        self.settings.target_cluster.as_ref().map_or_else(|| "--local".into(), |name| format!("--clusters={name}"))
    }

    pub(super) fn build_scontrol(&self, arguments: &[&str]) -> Command {
        let mut scontrol = build_command(&self.settings, "scontrol");
        scontrol.arg(self.get_cluster_option()).arg("--all").args(arguments);
        scontrol
    }

    pub(super) async fn start_command(&self, command: &mut Command, timeout: Duration) -> Result<Process, SlurmError> {
        let baseline_stderr = self.baseline_stderr.get_or_try_init(|| async {
            let mut squeue = build_command(&self.settings, "squeue");
            Process::spawn_command(squeue.arg("--version"), CONTROLLER_TIMEOUT, "")?.collect_warnings().await
        });
        Process::spawn_command(command, timeout, baseline_stderr.await?)
    }

    pub(super) async fn run_command(&self, command: &mut Command, timeout: Duration) -> Result<String, SlurmError> {
        self.start_command(command, timeout).await?.collect_output().await
    }

    async fn build_filters(&self, selection: Selection<'_>) -> Result<Filters, SlurmError> {
        let mut filters = Filters::default();
        if let Selection::Job(ids) = selection {
            filters.other_options.push(format!("--jobs={ids}"));
            return Ok(filters);
        }
        if let Selection::User(user) = selection {
            filters.users = Some(vec![user.into()]);
            return Ok(filters);
        }
        if !self.scope.accounts.is_empty() {
            filters.other_options.push(format!("--account={}", self.scope.accounts.join(",")));
        }
        if let Users::Only(users) = &self.scope.users {
            filters.users = if self.is_single_user() { Some(users.clone()) } else { self.find_users(users).await? };
            filters.omits_user = filters.users.as_ref() != Some(users);
        }
        Ok(filters)
    }

    /// Slurm rejects a whole list for one unknown name, so this drops those. `None` if the directory is unavailable.
    async fn find_users(&self, users: &[String]) -> Result<Option<Vec<String>>, SlurmError> {
        let names = users.to_vec();
        let find_unknown = move || {
            let mut unknown = Vec::new();
            for name in names {
                if Account::find_by_name(&name).ok()?.is_none() {
                    unknown.push(name);
                }
            }
            Some(unknown)
        };
        let Some(unknown) = query_directory(find_unknown).await.flatten() else { return Ok(None) };
        let known: Vec<_> = users.iter().filter(|user| !unknown.contains(user)).cloned().collect();
        if known.is_empty() {
            return Err(SlurmError::UnknownUsers(unknown));
        } else if !unknown.is_empty() {
            self.unknown_users_warning
                .call_once(|| tracing::warn!("{}; the others are watched", SlurmError::UnknownUsers(unknown)));
        }
        Ok(Some(known))
    }

    /// Call it only where a federation is likely: it costs a request.
    async fn load_federation(&self) -> Result<Option<Federation>, SlurmError> {
        let mut cache = self.federation.lock().await;
        if let Some((_, federation)) =
            cache.as_ref().filter(|(loaded_at, _)| loaded_at.elapsed() < FEDERATION_CACHE_TTL)
        {
            return Ok(federation.clone());
        }
        let federation =
            match self.run_command(&mut self.build_scontrol(&["show", "federation"]), CONTROLLER_TIMEOUT).await {
                Ok(output) => Federation::parse(&output),
                Err(error) if error.is_kind(ReportedError::Unreachable) => return Err(error),
                Err(SlurmError::Reported { .. }) => None,
                Err(error) => return Err(error),
            };
        *cache = Some((Instant::now(), federation.clone()));
        Ok(federation)
    }

    fn retain_reported(&self, jobs: &mut Vec<Job>, federation: &Federation, selection: Selection<'_>) {
        if let Selection::Scope(..) = selection {
            let watched_clusters = self.settings.clusters.as_deref().unwrap_or_default();
            jobs.retain(|job| federation.is_reported_here(job, watched_clusters));
        }
    }

    /// Sends the selected jobs of this cluster. One that runs on a sibling in a federation has the sibling's record.
    pub async fn query_squeue(
        &self,
        selection: Selection<'_>,
        jobs: mpsc::Sender<Vec<Job>>,
    ) -> Result<Coverage, SlurmError> {
        let mut filters = self.build_filters(selection).await?;
        // A directory that is offline may report a user as unknown. For several users squeue fetches all jobs anyway.
        if filters.omits_user {
            filters.users = None;
        }
        let checks_owners = matches!((selection, &self.scope.users), (Selection::Scope(..), Users::Only(_)));
        let mut unresolved_job = None;
        let mut revoked = Vec::new();
        let mut reader = self.start_squeue(&self.get_cluster_option(), &filters).await?;
        while let Some(mut chunk) = reader.read_jobs(&self.zone).await? {
            if checks_owners
                && let Some(job) = chunk.iter().find(|job| has_unresolved_owner(job) && !self.scope.contains_job(job))
            {
                unresolved_job = Some(job.get_label());
            }
            if chunk.iter().any(is_federated)
                && let Some(federation) = self.load_federation().await?
            {
                self.retain_reported(&mut chunk, &federation, selection);
                revoked.extend(chunk.extract_if(.., |job| job.state == State::Revoked));
            }
            jobs.send(chunk).await.map_err(|_| SlurmError::Shutdown)?;
        }
        let mut error = reader.error.or(unresolved_job.map(|id| SlurmError::UnresolvedOwner(id.into())));
        if !revoked.is_empty() {
            error = self.replace_revoked(&mut revoked, &filters).await.err().or(error);
            jobs.send(revoked).await.map_err(|_| SlurmError::Shutdown)?;
        }
        Ok(error.map_or(Coverage::Complete, Coverage::Partial))
    }

    /// Replaces each of `revoked` with the record of the sibling that runs it.
    async fn replace_revoked(&self, revoked: &mut [Job], filters: &Filters) -> Result<(), SlurmError> {
        let indices: HashMap<_, _> = revoked.iter().enumerate().map(|(index, job)| (job.id.clone(), index)).collect();
        let mut result = Ok(());
        // One call each, so that a sibling that is down hides no other's jobs.
        for sibling in self.load_federation().await?.map(|federation| federation.siblings).unwrap_or_default() {
            let query = async {
                let mut reader = self.start_squeue(&format!("--clusters={}", sibling.name), filters).await?;
                while let Some(chunk) = reader.read_jobs(&self.zone).await? {
                    for job in chunk.into_iter().filter(|job| job.state != State::Revoked) {
                        if let Some(&index) = indices.get(&job.id) {
                            revoked[index] = job;
                        }
                    }
                }
                Ok::<_, SlurmError>(())
            };
            match query.await {
                Err(error) if !error.is_kind(ReportedError::UnknownJob) => result = Err(error),
                _ => {}
            }
        }
        result
    }

    async fn start_squeue(&self, cluster_option: &str, filters: &Filters) -> Result<QueueReader, SlurmError> {
        let delimiter = generate_nonce()?;
        let mut squeue = build_command(&self.settings, "squeue");
        // The format goes in the environment: arguments are public.
        squeue
            .env("SQUEUE_FORMAT2", squeue::build_format(&delimiter))
            .args([cluster_option, "--all", "--noheader", "--states=all"])
            .args(filters.users.iter().map(|users| format!("--user={}", users.join(","))))
            .args(&filters.other_options);
        let process = self.start_command(&mut squeue, CONTROLLER_TIMEOUT).await?;
        Ok(QueueReader::new(squeue, process, delimiter))
    }

    /// `None` if the site has no accounting.
    pub async fn query_sacct(&self, selection: Selection<'_>) -> Result<Option<Vec<Job>>, SlurmError> {
        let mut rows = match self.run_sacct(selection).await {
            Err(SlurmError::CommandNotFound { program }) if program.ends_with("sacct") => return Ok(None),
            Err(error) if error.is_kind(ReportedError::AccountingDisabled) => return Ok(None),
            rows => rows?,
        };
        rows.retain(|row| row.state != State::Revoked);
        if matches!(selection, Selection::Scope(..))
            && rows.iter().any(is_federated)
            && let Some(federation) = self.load_federation().await?
        {
            self.retain_reported(&mut rows, &federation, selection);
        }
        // The source names the cluster.
        for row in &mut rows {
            row.cluster = None;
        }
        Ok(Some(rows))
    }

    /// Selects this cluster and its siblings in a federation.
    pub(super) async fn build_sacct(&self) -> Result<Command, SlurmError> {
        let mut sacct = build_command(&self.settings, "sacct");
        let Some(name) = &self.settings.target_cluster else {
            sacct.arg("--federation");
            return Ok(sacct);
        };
        let names = match self.load_federation().await? {
            Some(federation) => federation.list_names().join(","),
            None => name.to_string(),
        };
        sacct.arg(format!("--clusters={names}"));
        Ok(sacct)
    }

    async fn load_sacct_columns(&self) -> Result<&[(&'static str, sacct::Column)], SlurmError> {
        let columns = self.sacct_columns.get_or_try_init(|| async {
            let names = self
                .run_command(build_command(&self.settings, "sacct").arg("--helpformat"), CONTROLLER_TIMEOUT)
                .await?;
            let is_supported = |name: &str| names.split_whitespace().any(|known| known.eq_ignore_ascii_case(name));
            Ok::<_, SlurmError>(sacct::COLUMNS.into_iter().filter(|(name, _)| is_supported(name)).collect())
        });
        Ok(columns.await?)
    }

    async fn run_sacct(&self, selection: Selection<'_>) -> Result<Vec<Job>, SlurmError> {
        let columns = self.load_sacct_columns().await?;
        let delimiter = generate_nonce()?;
        // Slurm 22.05 has room for 19 characters in a time, and the seconds take ten.
        let time_nonce = &generate_nonce()?[..9];
        let filters = self.build_filters(selection).await?;
        let mut sacct = self.build_sacct().await?;
        sacct
            .env("SLURM_TIME_FORMAT", format!("{time_nonce}%s"))
            .args(["--duplicates", "--noheader", "--parsable", "--noconvert"])
            .arg(format!("--delimiter={delimiter}"))
            .arg(format!("--format={}", columns.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(",")))
            .arg(filters.users.map_or_else(|| "--allusers".into(), |users| format!("--user={}", users.join(","))))
            .args(filters.other_options);
        if let Selection::Scope(from, to) = selection {
            let [from, to] = [from, to].map(|time| time.to_jiff().strftime("%Y-%m-%dT%H:%M:%S").to_string());
            sacct.args(["--state=BF,CA,CD,DL,F,NF,OOM,PR,RQ,TO", "--starttime", &from, "--endtime", &to]);
        }
        let mut process = self.start_command(&mut sacct, ACCOUNTING_TIMEOUT).await?;
        let output = process.read_to_end().await?;
        let has_rows = output.contains(&delimiter);
        if let Some(error) = process.check_exit(has_rows).await? {
            return Err(error);
        } else if !has_rows {
            verify_empty_result("sacct", &sacct, &output, &delimiter).await?;
        }
        sacct::parse_delimited(&output, &delimiter, time_nonce, columns, &self.zone)
            .map(mark_trusted)
            .map_err(|cause| SlurmError::InvalidOutput { program: "sacct", cause })
    }

    /// The value of each key in `scontrol show config`.
    pub async fn query_configuration(&self) -> Result<HashMap<String, String>, SlurmError> {
        let output = self.run_command(&mut self.build_scontrol(&["show", "config"]), CONTROLLER_TIMEOUT).await?;
        Ok(output
            .lines()
            .filter_map(|line| line.split_once('='))
            .map(|(key, value)| (key.trim().into(), value.trim().into()))
            .collect())
    }

    /// The names of all clusters in accounting.
    pub async fn list_clusters(&self) -> Result<Vec<String>, SlurmError> {
        let mut sacctmgr = build_command(&self.settings, "sacctmgr");
        sacctmgr.args(["--noheader", "--parsable", "show", "clusters", "format=cluster"]);
        let output = self.run_command(&mut sacctmgr, ACCOUNTING_TIMEOUT).await?;
        Ok(output.lines().filter_map(|line| line.strip_suffix('|')).map(String::from).collect())
    }

    /// The accounts of which `user` is a coordinator, with their subaccounts.
    pub async fn list_coordinated_accounts(&self, user: &str) -> Result<Vec<Text>, SlurmError> {
        let mut sacctmgr = build_command(&self.settings, "sacctmgr");
        sacctmgr.args(["--noheader", "--parsable2", "show", "user", "withcoord", "format=user,coordinators"]);
        let output = self.run_command(sacctmgr.arg(format!("names={user}")), LOOKUP_TIMEOUT).await?;
        let lists = output.lines().filter_map(|line| line.strip_prefix(user)?.strip_prefix('|'));
        Ok(lists.flat_map(|list| list.split(',')).filter(|name| !name.is_empty()).map(Text::from).collect())
    }

    async fn is_local_cluster(&self) -> bool {
        let Some(target) = &self.settings.target_cluster else { return true };
        let local_cluster = self.local_cluster.get_or_try_init(|| async {
            let local = Self::new(SlurmSettings { target_cluster: None, ..self.settings.clone() }, self.zone.clone());
            local.query_configuration().await.map(|mut keys| keys.remove("ClusterName").unwrap_or_default())
        });
        local_cluster.await.is_ok_and(|name| name.eq_ignore_ascii_case(target))
    }
}

#[async_trait::async_trait]
impl Cluster for Commands {
    async fn list_queue(&self, jobs: mpsc::Sender<Vec<Job>>) -> Result<Coverage, SlurmError> {
        self.environment_warning.call_once(|| {
            if !self.settings.get_environment_clusters().is_empty() {
                tracing::warn!("SLURM_CLUSTERS is ignored, and only the local cluster is watched: name each cluster in it, or in the source's `clusters`");
            }
        });
        self.query_squeue(Selection::Scope(Timestamp::EPOCH, Timestamp::EPOCH), jobs).await
    }

    async fn query_ended(&self, from: Timestamp, to: Timestamp) -> Result<Option<Vec<Job>>, SlurmError> {
        self.query_sacct(Selection::Scope(from, to)).await
    }

    async fn query_rows(&self, ids: &[Text]) -> Result<Vec<Job>, SlurmError> {
        Ok(self.query_sacct(Selection::Job(&ids.join(","))).await?.unwrap_or_default())
    }

    async fn query_exact_rows(&self, ids: &[Text]) -> Vec<Job> {
        // An older sacct takes no filter with `--json`, and has no exit codes there.
        if self.sacct_columns.get().is_none_or(|columns| sacct::is_before_23_02(columns)) {
            return Vec::new();
        }
        let Ok(mut sacct) = self.build_sacct().await else { return Vec::new() };
        let ids = ids[..ids.len().min(MAX_EXACT_ROWS)].join(",");
        sacct.args(["--allusers", "--allocations", "--duplicates", "--json", "--jobs", &ids]);
        let Ok(output) = self.run_command(&mut sacct, ACCOUNTING_TIMEOUT).await else { return Vec::new() };
        let zone = self.zone.clone();
        let parse = move || json::parse_live(json::find_json(&output)?, &zone).ok();
        tokio::task::spawn_blocking(parse).await.ok().flatten().unwrap_or_default()
    }

    async fn query_details(&self, requests: &[DetailsRequest]) -> DetailsResponse {
        self.fetch_details(requests).await
    }

    async fn query_usage(&self, ids: &[Text]) -> HashMap<Text, UsageSample> {
        // sstat has no `--clusters`, and would sample the local jobs with these ids.
        if !self.is_local_cluster().await {
            return HashMap::default();
        }
        let mut sstat = build_command(&self.settings, "sstat");
        sstat.args(["--allsteps", "--noheader", "--parsable2", "--noconvert", "--format", SSTAT_COLUMNS]);
        sstat.args(["--jobs", &ids.join(",")]);
        let mut samples = parse_sstat(&self.run_command(&mut sstat, 2 * LOOKUP_TIMEOUT).await.unwrap_or_default());
        let counts_only_last_gpu = self.load_sacct_columns().await.is_ok_and(sacct::counts_only_last_gpu);
        for sample in samples.values_mut() {
            sample.counts_only_last_gpu = counts_only_last_gpu;
        }
        samples
    }

    async fn query_listing(&self, listing: Listing) -> Option<String> {
        self.run_listing(listing).await
    }

    fn get_target_cluster(&self) -> Option<&Text> {
        self.settings.target_cluster.as_ref()
    }
}
