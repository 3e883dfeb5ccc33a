//! Detects the caller's watcher, and generates systemd, cron and scrontab instructions for running one.

use crate::config::{Config, Handover, Site, SlurmSettings, SourceSettings};
use crate::context::AppContext;
use crate::host;
use crate::model::Seconds;
use crate::service::{Principal, ServiceRequest, load_status};
use crate::slurm::Commands;
use crate::store::{Lease, LeaseHolder, Store};
use crate::util::text::{format_duration, quote_word};
use std::fmt;
use std::path::{Path, PathBuf};

/// A poll this recent suggests that cron repeats it, at least hourly.
const MAX_POLL_AGE: Seconds = Seconds::minutes(65);

pub enum WatcherStatus {
    Site {
        is_responding: bool,
    },
    /// The site's watcher started on this machine, and its socket does not respond.
    StoppedSite,
    Own(LeaseHolder),
    /// No watcher is running, but one polled `poll_age` ago, as with `watch --once` under cron.
    Periodic {
        host: String,
        poll_age: Seconds,
    },
    None,
}

impl WatcherStatus {
    pub fn from_context(context: &AppContext) -> Self {
        let config = &context.config;
        let find_last_poll = || {
            let store = Store::open(&config.state_dir).ok()??;
            let sources = load_status(&store, &Principal::Operator, context.clock.now()).ok()?.sources;
            let (at, host) = sources.into_iter().filter_map(|source| source.last_round.zip(source.host)).max()?;
            let poll_age = context.clock.now() - at;
            (poll_age < MAX_POLL_AGE).then_some(Self::Periodic { host, poll_age })
        };
        match config.get_other_site_watcher() {
            Some(_) if (ServiceRequest::Status { json: true }).send_to_socket(config).is_some() => {
                Self::Site { is_responding: true }
            }
            Some(_) if Handover::load().is_some_and(|handover| handover.host == host::get_hostname()) => {
                Self::StoppedSite
            }
            Some(_) => Self::Site { is_responding: false },
            None => Lease::find_holder(&config.state_dir).map(Self::Own).or_else(find_last_poll).unwrap_or(Self::None),
        }
    }
}

impl fmt::Display for WatcherStatus {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Site { is_responding: true } => write!(out, "The site's watcher serves you, and is running."),
            Self::Site { is_responding: false } => {
                write!(
                    out,
                    "The site's watcher serves you. It does not respond on this machine, and may run on another."
                )
            }
            Self::StoppedSite => {
                write!(out, "The site's watcher serves you, but is not running. Your messages wait for it.")
            }
            Self::Own(LeaseHolder { host, pid }) => write!(out, "Your watcher is running on {host} (pid {pid})."),
            Self::Periodic { host, poll_age } => write!(
                out,
                "No watcher is running now. Your last poll ran on {host} {} ago, which is sufficient if cron or scrontab repeats it.",
                format_duration(*poll_age)
            ),
            Self::None => write!(out, "No watcher is running, so nothing will be sent yet."),
        }
    }
}

/// Quotes `path` as a single shell argument.
pub fn quote_for_shell(path: &Path) -> String {
    quote_word(&path.to_string_lossy())
}

pub fn get_executable_path() -> PathBuf {
    std::env::current_exe().unwrap_or_else(|_| "jobherald".into())
}

/// ` --config FILE`, unless that is the default.
pub fn format_config_option(path: Option<&Path>) -> String {
    let explicit_path = path.filter(|path| *path != Config::get_default_path() && *path != Path::new("-"));
    explicit_path
        .and_then(|path| std::path::absolute(path).ok())
        .map_or_else(String::new, |path| format!(" --config {}", quote_for_shell(&path)))
}

fn find_program_directory(program: &str) -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH")?)
        .find(|directory| directory.is_absolute() && directory.join(program).is_file())
}

/// Returns the environment variables that locate Slurm and the state, which systemd and cron do not set.
fn collect_slurm_environment() -> Vec<(&'static str, PathBuf)> {
    let slurm = find_program_directory("squeue")
        .filter(|directory| !["/usr/bin", "/bin"].map(Path::new).contains(&&**directory));
    let path = slurm.map(|directory| ("PATH", format!("{}:/usr/bin:/bin", directory.display()).into()));
    let inherited = ["SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "XDG_STATE_HOME"]
        .map(|name| std::env::var_os(name).map(|value| (name, value.into())));
    path.into_iter().chain(inherited.into_iter().flatten()).collect()
}

/// The systemd unit, with the executable's path and the required environment variables.
pub fn render_unit(is_site: bool, config: Option<&Path>) -> String {
    let site_config = Site::get_config_path();
    let (unit, config) = match is_site {
        true => (include_str!("../../config/systemd/jobherald.service"), config.or(Some(&site_config))),
        false => (include_str!("../../config/systemd/user/jobherald.service"), config),
    };
    let mut start = String::new();
    for (name, value) in collect_slurm_environment() {
        start += &format!("Environment={name}={}\n", quote_for_shell(&value));
    }
    start += &format!("ExecStart={} watch{}", quote_for_shell(&get_executable_path()), format_config_option(config));
    let start = start.replace('%', "%%");
    unit.lines()
        .map(|line| if line.starts_with("ExecStart=") { &start } else { line })
        .flat_map(|line| [line, "\n"])
        .collect()
}

/// Lists the schedulers available on this host, or all of them if none is detected.
pub async fn format_instructions(context: &AppContext) -> String {
    let config = &context.config;
    let option = format_config_option(config.path.as_deref());
    let variables: String =
        collect_slurm_environment().iter().map(|(name, value)| format!("{name}={} ", quote_for_shell(value))).collect();
    let cron_line = format!("*/2 * * * * {variables}{} watch --once{option}", quote_for_shell(&get_executable_path()));
    let methods = [
        (
            std::env::var_os("XDG_RUNTIME_DIR").is_some_and(|directory| Path::new(&directory).join("systemd").exists()),
            format!(
                "With a systemd user unit, which notifies you within a minute:
    mkdir -p ~/.config/systemd/user
    jobherald init --unit{option} > ~/.config/systemd/user/jobherald.service
    systemctl --user enable --now jobherald
    loginctl enable-linger"
            ),
        ),
        (
            find_program_directory("crontab").is_some(),
            format!("With cron: run `crontab -e`, and add\n    {} >/dev/null 2>&1", cron_line.replace('%', r"\%")),
        ),
        (
            find_program_directory("scrontab").is_some() && has_scrontab(config).await,
            format!(
                "With Slurm's own cron, which needs nothing on a login node: run `scrontab -e`, and add
    #SCRON --job-name=jobherald --time=5 --mem=200M --output=/dev/null
    {cron_line}"
            ),
        ),
    ];
    let is_any_available = methods.iter().any(|(is_available, _)| *is_available);
    let methods =
        methods.into_iter().filter(|(is_available, _)| *is_available || !is_any_available).map(|(_, method)| method);
    let heading = if is_any_available {
        "To keep one alive here:"
    } else {
        "To keep one alive, on a machine that offers one of these:"
    };
    format!(
        "`jobherald watch{option}` runs one until you stop it. {heading}\n\n{}",
        methods.collect::<Vec<_>>().join("\n\n")
    )
}

async fn has_scrontab(config: &Config) -> bool {
    let to_local_settings = |source| {
        if let SourceSettings::Slurm(slurm @ SlurmSettings { slurm_conf: None, .. }) = source {
            Some(slurm)
        } else {
            None
        }
    };
    let Some(slurm) = config.list_effective_sources().into_iter().find_map(to_local_settings) else { return false };
    query_slurm_conf(slurm).await.get("ScronParameters").is_some_and(|value| value.contains("enable"))
}

/// Returns the controller's settings, or none if it does not respond within 3 s.
pub async fn query_slurm_conf(settings: SlurmSettings) -> foldhash::HashMap<String, String> {
    let slurm = Commands::new(settings, jiff::tz::TimeZone::UTC);
    let response = tokio::time::timeout(std::time::Duration::from_secs(3), slurm.query_configuration()).await;
    response.ok().and_then(Result::ok).unwrap_or_default()
}
