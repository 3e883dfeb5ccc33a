//! Queries Slurm through slurmrestd.

use super::{Cluster, Coverage, ReportedError, SlurmError};
use crate::config::{RestSettings, Scope, Users};
use crate::host::{self, Clock};
use crate::model::{Job, Phase, Seconds, Text, Timestamp, Trust, indices};
use crate::net::NetworkSettings;
use crate::parse::json;
use foldhash::{HashMap, HashSet};
use jiff::tz::TimeZone;
use reqwest::{Client, StatusCode};
use serde::Deserialize;
use std::time::Duration;
use tokio::sync::{Mutex, mpsc};

const PROGRAM: &str = "slurmrestd";
/// Requests for single jobs in one poll.
const MAX_LOOKUPS: usize = 10;
const TIMEOUT: Duration = Duration::from_secs(60);
const MAX_REPLY_BYTES: usize = 2 << 30;
/// Each release serves only three or four, so they are tried from the newest down.
const VERSIONS: std::ops::RangeInclusive<u32> = 37..=48;

const ENDINGS: [&str; 10] = [
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "REQUEUED",
    "TIMEOUT",
];

pub struct Rest {
    settings: RestSettings,
    scope: Scope,
    zone: TimeZone,
    clock: Clock,
    client: Client,
    base: String,
    version: Mutex<Option<String>>,
}

impl Rest {
    pub fn new(
        settings: RestSettings,
        network: &NetworkSettings,
        zone: TimeZone,
        clock: Clock,
    ) -> anyhow::Result<Self> {
        let client = network.create_client_builder()?.timeout(TIMEOUT);
        let (client, base) = match settings.url.scheme() {
            "unix" => (client.unix_socket(settings.url.path()).no_proxy(), "http://localhost"),
            "http" | "https" => (client, settings.url.as_str().trim_end_matches('/')),
            other => anyhow::bail!("slurmrestd's url must start with https://, http:// or unix:, not {other}:"),
        };
        let scope = Scope::new(settings.users.as_ref(), settings.accounts.as_ref());
        let version = Mutex::new(settings.api_version.clone());
        Ok(Self { client: client.build()?, base: base.into(), scope, version, settings, zone, clock })
    }

    /// The status and body of a reply. `None` if there is no such path.
    async fn fetch_body(
        &self,
        path: &str,
        query: &[(&str, String)],
    ) -> Result<Option<(StatusCode, Vec<u8>)>, SlurmError> {
        let mut request = self.client.get(format!("{}/{path}", self.base)).query(query);
        if let Some(token) = self.settings.token.as_ref().map(|token| token.reload_value()) {
            let token = token.expose_value().map_err(|error| SlurmError::from_message(PROGRAM, &error.to_string()))?;
            request = request.header("X-SLURM-USER-TOKEN", token.trim_start_matches("SLURM_JWT="));
        }
        if let Some(user) = &self.settings.token_user {
            request = request.header("X-SLURM-USER-NAME", user);
        }
        let convert_error = |error: reqwest::Error| {
            SlurmError::from_message(PROGRAM, &format!("{:#}", anyhow::Error::from(error.without_url())))
        };
        let mut response = request.send().await.map_err(convert_error)?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(convert_error)? {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_REPLY_BYTES {
                return Err(SlurmError::OutputTooLarge { program: PROGRAM.into() });
            }
        }
        match response.status() {
            StatusCode::NOT_FOUND => Ok(None),
            status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => Err(SlurmError::Unauthorized(status)),
            status => Ok(Some((status, body))),
        }
    }

    /// The jobs in this source's scope. `None` if there is no such path.
    async fn fetch_jobs(
        &self,
        path: &str,
        query: &[(&str, String)],
    ) -> Result<Option<(Vec<Job>, Coverage)>, SlurmError> {
        let Some((status, body)) = self.fetch_body(path, query).await? else { return Ok(None) };
        let zone = self.zone.clone();
        let scope = self.scope.clone();
        let now = self.clock.now();
        // Parsing takes seconds on a large cluster and user lookups block, and the async workers also send messages.
        let parse = move || {
            let mut jobs = parse_reply(status, &body, &zone, now)?;
            let coverage = resolve_owners(&mut jobs);
            jobs.retain(|job| scope.contains_job(job));
            Ok(Some((jobs, coverage)))
        };
        tokio::task::spawn_blocking(parse).await.map_err(|_| SlurmError::Shutdown)?
    }

    /// slurmrestd truncates `array_task_string` at 64 bytes. Other endpoints have all of an array's pending indices.
    async fn complete_task_ranges(&self, jobs: &mut [Job], version: &str) {
        let is_truncated = |job: &Job| job.array_task_id.as_ref().is_some_and(|tasks| indices::is_truncated(tasks));
        if !jobs.iter().any(is_truncated) {
            return;
        }
        let mut pending_tasks = self.fetch_pending_tasks(version).await.unwrap_or_default();
        // A pending task may have a record of its own, and is then not in its array's range.
        for job in jobs.iter().filter(|job| job.state.get_phase() == Phase::Pending) {
            let index = job.array_task_id.as_ref().and_then(|task| task.parse::<u32>().ok());
            if let Some((index, tasks)) = index.zip(pending_tasks.get_mut(job.get_parent_id())) {
                tasks.remove(&index);
            }
        }
        let mut lookups_left = MAX_LOOKUPS;
        for job in jobs.iter_mut().filter(|job| is_truncated(job)) {
            let mut tasks = pending_tasks
                .remove(job.get_parent_id())
                .map(|tasks| Text::from(indices::compress_indices(Vec::from_iter(tasks))));
            if tasks.is_none() && lookups_left > 0 {
                lookups_left -= 1;
                let rows = self.query_job_rows(version, &job.id).await.unwrap_or_default();
                let row = rows.into_iter().rfind(|row| row.id == job.id && row.is_task_range() && !is_truncated(row));
                tasks = row.and_then(|row| row.array_task_id);
            }
            job.array_task_id = tasks.or(job.array_task_id.take());
        }
    }

    /// The pending indices of each array. Slurm 23.11 added the endpoint.
    async fn fetch_pending_tasks(&self, version: &str) -> Option<HashMap<Text, HashSet<u32>>> {
        #[derive(Deserialize)]
        struct JobStatesResponse {
            jobs: Vec<TaskState>,
        }
        #[derive(Deserialize)]
        struct TaskState {
            job_id: Text,
            state: Vec<Text>,
        }
        let (_, body) = self.fetch_body(&format!("slurm/{version}/jobs/state/"), &[]).await.ok()??;
        let parse = move || {
            let mut tasks: HashMap<Text, HashSet<u32>> = HashMap::default();
            for task in serde_json::from_slice::<JobStatesResponse>(&body).ok()?.jobs {
                if let Some((array, expression)) = task.job_id.split_once('_')
                    && task.state == ["PENDING"]
                {
                    tasks
                        .entry(array.into())
                        .or_default()
                        .extend(indices::expand_indices(expression.trim_matches(['[', ']'])));
                }
            }
            Some(tasks)
        };
        tokio::task::spawn_blocking(parse).await.ok()?
    }

    async fn query_job_rows(&self, version: &str, id: &str) -> Result<Vec<Job>, SlurmError> {
        Ok(self.query_accounting(&format!("slurmdb/{version}/job/{id}"), &[]).await?.unwrap_or_default())
    }

    async fn query_accounting(&self, path: &str, query: &[(&str, String)]) -> Result<Option<Vec<Job>>, SlurmError> {
        match self.fetch_jobs(path, query).await {
            Err(error) if error.is_kind(ReportedError::NoRows) => Ok(Some(Vec::new())),
            result => Ok(result?.map(|(rows, _)| rows)),
        }
    }
}

fn parse_reply(status: StatusCode, body: &[u8], zone: &TimeZone, now: Timestamp) -> Result<Vec<Job>, SlurmError> {
    let body = String::from_utf8_lossy(body);
    let mut jobs = match json::parse_live(&body, zone) {
        Ok(jobs) if status == StatusCode::OK => jobs,
        // Slurm reports its own errors as JSON, with any status.
        Err(error) if status.is_success() || json::find_json(&body).is_some() => {
            return Err(SlurmError::from_message(PROGRAM, &format!("{error}{}", extract_error_names(&body))));
        }
        _ => return Err(SlurmError::HttpStatus(status)),
    };
    for job in &mut jobs {
        job.trust = Trust::Slurm;
        job.cluster = None;
        if let Some(mail) = &mut job.mail {
            mail.confirmed = true;
        }
        // The controller's JSON has no run time, but a running job's end allows for any suspension.
        if job.state.get_phase() == Phase::Running {
            let elapsed = job.times.end.zip(job.times.time_limit).map(|(end, limit)| limit - (end - now));
            job.times.run_time = job
                .times
                .run_time
                .or(elapsed)
                .or(job.times.start.map(|start| now - start))
                .map(|time| time.max(Seconds::ZERO));
        }
    }
    Ok(jobs)
}

/// An error's `description` may name only the failed call, while its `error` names the cause.
fn extract_error_names(body: &str) -> String {
    #[derive(Deserialize)]
    struct ErrorResponse {
        errors: Vec<serde_json::Value>,
    }
    let errors = serde_json::from_str::<ErrorResponse>(body).map(|reply| reply.errors).unwrap_or_default();
    let described = errors.iter().filter(|error| error["description"].as_str().is_some_and(|text| !text.is_empty()));
    described.filter_map(|error| Some(format!(" ({})", error["error"].as_str()?))).take(1).collect()
}

/// Resolves the user name of each job whose JSON has only a uid.
fn resolve_owners(jobs: &mut [Job]) -> Coverage {
    let mut coverage = Coverage::Complete;
    let mut accounts = HashMap::default();
    for job in jobs.iter_mut().filter(|job| job.user.is_none()) {
        let Some(uid) = job.uid else { continue };
        match accounts.entry(uid).or_insert_with(|| host::Account::find_by_uid(uid)) {
            Ok(account) => job.user = account.as_ref().map(|account| account.name.clone()),
            Err(_) => coverage = Coverage::Partial(SlurmError::UnresolvedOwner(job.get_label().into())),
        }
    }
    coverage
}

#[async_trait::async_trait]
impl Cluster for Rest {
    async fn list_queue(&self, jobs: mpsc::Sender<Vec<Job>>) -> Result<Coverage, SlurmError> {
        let mut known_version = self.version.lock().await;
        let mut versions = Vec::from_iter(known_version.clone());
        // A version that was found may vanish in an upgrade.
        if self.settings.api_version.is_none() {
            versions.extend(VERSIONS.rev().map(|number| format!("v0.0.{number}")));
        }
        for version in versions {
            if let Some((mut queue, coverage)) = self.fetch_jobs(&format!("slurm/{version}/jobs"), &[]).await? {
                self.complete_task_ranges(&mut queue, &version).await;
                *known_version = Some(version);
                jobs.send(queue).await.map_err(|_| SlurmError::Shutdown)?;
                return Ok(coverage);
            }
        }
        Err(SlurmError::NoApiVersion)
    }

    /// One request each, so a long list is sampled.
    async fn query_rows(&self, ids: &[Text]) -> Result<Vec<Job>, SlurmError> {
        let version = self.version.lock().await.clone().unwrap_or_default();
        let mut rows = Vec::new();
        for id in fastrand::choose_multiple(ids, MAX_LOOKUPS) {
            rows.extend(self.query_job_rows(&version, id).await?);
        }
        Ok(rows)
    }

    async fn query_ended(&self, from: Timestamp, to: Timestamp) -> Result<Option<Vec<Job>>, SlurmError> {
        let version = self.version.lock().await.clone().unwrap_or_default();
        // Up to v0.0.40 a time of day is in the server's own zone, and seconds since 1970 are refused.
        let format_time = |time: Timestamp| {
            if version.as_str() <= "v0.0.40" {
                format!("now{:+}", (time - self.clock.now()).0)
            } else {
                time.to_string()
            }
        };
        let mut query = vec![("start_time", format_time(from)), ("end_time", format_time(to))];
        // Without states, accounting leaves out a job that was cancelled before it was eligible.
        if version.as_str() < "v0.0.40" {
            query.push(("state", ENDINGS.join(",")));
        } else {
            query.extend(ENDINGS.map(|state| ("state", state.into())));
            query.extend(["show_duplicates", "disable_truncate_usage_time"].map(|flag| (flag, "true".into())));
            // One unknown name would invalidate a list, and the scope is applied here in any case.
            if let Users::Only(users) = &self.scope.users
                && let [user] = &users[..]
            {
                query.push(("users", user.clone()));
            }
        }
        let mut rows = self.query_accounting(&format!("slurmdb/{version}/jobs"), &query).await?;
        if let Some(rows) = &mut rows {
            rows.retain(|job| {
                (job.state.get_phase() == Phase::Ended || job.outcome.superseded.is_some())
                    && job.times.end >= Some(from)
            });
        }
        Ok(rows)
    }
}
