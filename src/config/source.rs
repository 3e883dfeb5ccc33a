//! The `[[source]]` tables, and the scope of each.

use super::document::{ConfigError, Table, TomlDocument};
use super::paths::resolve_path;
use crate::host;
use crate::model::{Seconds, Text};
use crate::util::secret::Secret;
use crate::util::values::{List, PositiveDuration, UnknownName};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};
use url::Url;

#[derive(Clone, Debug, PartialEq)]
pub enum SourceSettings {
    Capture(CaptureSettings),
    Slurm(SlurmSettings),
    Rest(RestSettings),
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CaptureSettings {
    /// A file, a directory or a glob.
    pub path: PathBuf,
    #[schemars(with = "Option<String>")]
    pub cluster: Option<Text>,
    /// The time without a change after which an `incident` is raised. Default: 6 hours.
    pub silent_after: Option<PositiveDuration>,
    /// Whether to check captured terminal states against `squeue`, if it serves the same cluster. Default: true.
    pub verify: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SlurmSettings {
    #[schemars(with = "Option<String>")]
    pub cluster: Option<Text>,
    /// The poll interval. Default: 30 seconds.
    pub interval: Option<PositiveDuration>,
    /// `"all"`, or the users whose jobs to watch. Default: the caller's, or everyone's if `accounts` is given.
    pub users: Option<List<String>>,
    pub accounts: Option<List<String>>,
    /// The time without a successful poll after which an `incident` is raised. Default: 10 minutes.
    pub silent_after: Option<PositiveDuration>,
    /// Another cluster's `slurm.conf`.
    pub slurm_conf: Option<PathBuf>,
    /// The directory of `squeue` and the other Slurm commands, if they are not on `PATH`.
    pub bin_dir: Option<PathBuf>,
    /// The directory in which `jobherald-mail` spools MailProg invocations.
    pub mail_spool: Option<PathBuf>,
    /// The clusters to query, as for `squeue --clusters`. Default: those in `SLURM_CLUSTERS`, else the local one.
    pub clusters: Option<List<String>>,
    /// The one of `clusters` that this source queries. `None` for the local cluster.
    #[serde(skip)]
    pub target_cluster: Option<Text>,
}

impl SlurmSettings {
    /// The value of `--clusters` that selects every cluster in accounting.
    pub const ALL_CLUSTERS: &str = "all";

    /// The names in `SLURM_CLUSTERS`, unless this source selects its clusters itself.
    pub fn get_environment_clusters(&self) -> Vec<String> {
        if self.clusters.is_some() || self.slurm_conf.is_some() {
            return Vec::new();
        }
        let names = std::env::var("SLURM_CLUSTERS").unwrap_or_default();
        names.split(',').map(str::trim).filter(|name| !name.is_empty()).map(String::from).collect()
    }

    /// One source for each selected cluster, so that each has its own cursor, backoff and job ids.
    pub fn split_by_cluster(self) -> Vec<Self> {
        let mut names = self.clusters.as_ref().map_or_else(|| self.get_environment_clusters(), |names| names.to_vec());
        let mut seen = foldhash::HashSet::default();
        names.retain(|name| seen.insert(name.to_lowercase()));
        if names.is_empty() || seen.contains(Self::ALL_CLUSTERS) {
            return vec![self];
        }
        let alias = if self.clusters.is_some() && names.len() == 1 { self.cluster.clone() } else { None };
        let create_source = |name: &String| Self {
            cluster: Some(alias.clone().unwrap_or_else(|| name.into())),
            target_cluster: Some(name.into()),
            clusters: Some(List(names.clone())),
            ..self.clone()
        };
        names.iter().map(create_source).collect()
    }

    fn validate_clusters(&self) -> Result<(), ClustersError> {
        let Some(names) = &self.clusters else { return Ok(()) };
        let is_invalid =
            |name: &String| name.is_empty() || name.contains(',') || name.eq_ignore_ascii_case(Self::ALL_CLUSTERS);
        if names.iter().any(is_invalid) {
            Err(ClustersError::InvalidName)
        } else if names.len() > 1 && self.cluster.is_some() {
            Err(ClustersError::AmbiguousAlias)
        } else {
            Ok(())
        }
    }
}

#[derive(Debug, thiserror::Error)]
enum ClustersError {
    #[error(r#"`clusters` must list each cluster by name, such as ["cpu", "gpu"]; see `sacctmgr show clusters`"#)]
    InvalidName,
    #[error("`cluster` names one cluster, but `clusters` lists several; remove `cluster`")]
    AmbiguousAlias,
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RestSettings {
    /// `https://host:port`, or `unix:/path/to/socket`.
    #[schemars(with = "String")]
    pub url: Url,
    /// A JSON web token. A token file is read again at each poll.
    pub token: Option<Secret>,
    /// The token's user name, if the token does not contain it.
    pub token_user: Option<String>,
    /// Such as `v0.0.42`. Default: the newest that the server supports.
    pub api_version: Option<String>,
    #[schemars(with = "Option<String>")]
    pub cluster: Option<Text>,
    /// The poll interval. Default: 30 seconds.
    pub interval: Option<PositiveDuration>,
    /// `"all"`, or the users whose jobs to watch. Default: the caller's, or everyone's if `accounts` is given.
    pub users: Option<List<String>>,
    pub accounts: Option<List<String>>,
    /// The time without a successful poll after which an `incident` is raised. Default: 10 minutes.
    pub silent_after: Option<PositiveDuration>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Users {
    All,
    Only(Vec<String>),
}

/// The users and accounts whose jobs a source watches.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scope {
    pub users: Users,
    /// Empty for all.
    pub accounts: Vec<String>,
}

impl Scope {
    pub fn new(users: Option<&List<String>>, accounts: Option<&List<String>>) -> Self {
        let users = match (users, accounts) {
            (Some(users), _) if !users.iter().any(|user| user.eq_ignore_ascii_case("all")) => {
                Users::Only(users.to_vec())
            }
            (None, None) => Users::Only(vec![host::get_user_name().into()]),
            _ => Users::All,
        };
        Self { users, accounts: accounts.map(|accounts| accounts.to_vec()).unwrap_or_default() }
    }

    pub fn is_unrestricted(&self) -> bool {
        self.users == Users::All && self.accounts.is_empty()
    }

    pub fn contains_job(&self, job: &crate::model::Job) -> bool {
        let contains_name = |names: &[String], name: &Option<Text>| {
            name.as_ref().is_some_and(|name| names.iter().any(|expected| expected.eq_ignore_ascii_case(name)))
        };
        !matches!(&self.users, Users::Only(users) if !contains_name(users, &job.user))
            && (self.accounts.is_empty() || contains_name(&self.accounts, &job.submission.account))
    }
}

impl std::fmt::Display for Scope {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match &self.users {
            Users::All => write!(out, "all users")?,
            Users::Only(users) => write!(out, "{}", users.join(", "))?,
        }
        if self.accounts.is_empty() { Ok(()) } else { write!(out, " in {}", self.accounts.join(", ")) }
    }
}

impl SourceSettings {
    const TYPES: [&str; 3] = ["capture", "slurm", "slurmrestd"];

    /// The sources of a configuration that has none: the caller's own jobs.
    pub fn list_defaults(cluster: Option<&Text>) -> Vec<Self> {
        let settings = SlurmSettings { cluster: cluster.cloned(), ..SlurmSettings::default() };
        settings.split_by_cluster().into_iter().map(Self::Slurm).collect()
    }

    pub(super) fn take_from_table(document: &TomlDocument, table: &mut Table) -> Result<Vec<Self>, ConfigError> {
        let mut sources: Vec<Self> = Vec::new();
        for mut table in document.take_tables(table, "source")? {
            let span = table.span();
            let kind = document.take_required::<String>(
                &mut table,
                "type",
                &format!("use one of {}", Self::TYPES.join(", ")),
            )?;
            let table_sources = match kind.get_ref().to_ascii_lowercase().as_str() {
                "capture" => vec![Self::Capture(document.read_table(table, &[])?)],
                "slurm" => {
                    let settings: SlurmSettings = document.read_table(table, &[])?;
                    settings
                        .validate_clusters()
                        .map_err(|error| document.create_error(span.clone(), &error.to_string()))?;
                    settings.split_by_cluster().into_iter().map(Self::Slurm).collect()
                }
                "slurmrestd" => vec![Self::Rest(document.read_table(table, &[])?)],
                other => {
                    return Err(document
                        .create_unknown_name_error(kind.span(), UnknownName::new("source type", other, Self::TYPES)));
                }
            };
            if table_sources.iter().any(|source| sources.iter().any(|other| other.get_name() == source.get_name())) {
                return Err(document.create_error(
                    span,
                    "this source is given twice; if the two are different clusters, give each its own `cluster`",
                ));
            }
            sources.extend(table_sources);
        }
        Ok(sources)
    }

    pub(super) fn resolve_paths_and_cluster(&mut self, directory: &Path, default_cluster: Option<&Text>) {
        let (cluster, paths) = match self {
            Self::Capture(capture) => (&mut capture.cluster, vec![&mut capture.path]),
            Self::Slurm(slurm) => (
                &mut slurm.cluster,
                [&mut slurm.slurm_conf, &mut slurm.bin_dir, &mut slurm.mail_spool].into_iter().flatten().collect(),
            ),
            Self::Rest(rest) => (&mut rest.cluster, Vec::new()),
        };
        *cluster = cluster.take().or(default_cluster.cloned());
        for path in paths {
            resolve_path(path, directory);
        }
    }

    /// Returns `None` for a capture source, which is not filtered.
    pub fn get_scope(&self) -> Option<Scope> {
        match self {
            Self::Capture(_) => None,
            Self::Slurm(SlurmSettings { users, accounts, .. }) | Self::Rest(RestSettings { users, accounts, .. }) => {
                Some(Scope::new(users.as_ref(), accounts.as_ref()))
            }
        }
    }

    pub fn get_cluster(&self) -> Option<&Text> {
        match self {
            Self::Capture(CaptureSettings { cluster, .. })
            | Self::Slurm(SlurmSettings { cluster, .. })
            | Self::Rest(RestSettings { cluster, .. }) => cluster.as_ref(),
        }
    }

    /// Returns the name in `status`, which is also the key of its stored cursor.
    pub fn get_name(&self) -> Text {
        let cluster_suffix = self.get_cluster().map_or_else(String::new, |cluster| format!(" {cluster}"));
        match self {
            Self::Capture(capture) => format!("capture {}", capture.path.display()),
            Self::Slurm(slurm) => {
                format!("slurm{cluster_suffix} ({})", Scope::new(slurm.users.as_ref(), slurm.accounts.as_ref()))
            }
            Self::Rest(rest) => {
                format!("slurmrestd{cluster_suffix} ({})", Scope::new(rest.users.as_ref(), rest.accounts.as_ref()))
            }
        }
        .into()
    }

    /// Returns the time without records after which the source is stale.
    pub fn get_stale_timeout(&self) -> Seconds {
        match self {
            Self::Capture(capture) => capture.silent_after.map_or(Seconds::hours(6), |span| span.0),
            Self::Slurm(SlurmSettings { silent_after, .. }) | Self::Rest(RestSettings { silent_after, .. }) => {
                silent_after.map_or(Seconds::minutes(10), |span| span.0)
            }
        }
    }
}
