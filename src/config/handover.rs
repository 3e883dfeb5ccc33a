//! Which watcher serves subscriptions: each user's own, or the site's.
//!
//! The site file decides. The site's watcher sets `serves_subscriptions` there once it has started, and personal
//! watchers read the file again while they run. The key stays set across a restart or an outage, because the site's
//! watcher then resumes from its store, and a personal watcher that took over would send each event a second time.

use super::{Config, Site, write_file};
use crate::host;
use crate::model::{Job, Phase, Timestamp, Trust};
use anyhow::Context;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

const CACHE_TTL: Duration = Duration::from_millis(50);

/// The current contents of the site file.
pub(super) struct SiteMonitor {
    cache: Mutex<Cache>,
    /// Applies while there is no site file.
    fallback: Option<Arc<Site>>,
}

struct Cache {
    site: Option<Arc<Site>>,
    read_at: Instant,
}

impl SiteMonitor {
    pub(super) fn new(site: Option<Site>) -> Self {
        Self { cache: Mutex::new(Cache { site: site.map(Arc::new), read_at: Instant::now() }), fallback: None }
    }

    fn get_site(&self) -> Option<Arc<Site>> {
        let mut cache = self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        if cache.read_at.elapsed() >= CACHE_TTL {
            // After a read or syntax error, the last good version stays in force.
            if let Ok(site) = Site::load() {
                cache.site = site.map(Arc::new);
            }
            cache.read_at = Instant::now();
        }
        cache.site.clone().or_else(|| self.fallback.clone())
    }
}

/// When and where the site's watcher took over subscriptions. It has a file of its own, because earlier versions
/// reject a site file with unknown keys.
#[derive(serde::Deserialize, serde::Serialize)]
pub struct Handover {
    pub host: String,
    at: Timestamp,
}

impl Handover {
    fn get_path() -> PathBuf {
        Site::get_path().with_extension("started")
    }

    pub fn load() -> Option<Self> {
        toml::from_str(&std::fs::read_to_string(Self::get_path()).ok()?).ok()
    }
}

impl Config {
    /// The site's watcher, if it serves subscriptions now and this process is not it.
    pub fn get_other_site_watcher(&self) -> Option<Arc<Site>> {
        self.site_monitor.get_site().filter(|site| site.user != self.user && site.serves_subscriptions())
    }

    /// Whether the subscription of `job`'s owner is another watcher's to apply. The site's watcher does not report
    /// jobs that ended before its first poll, so those stay with a personal watcher that sees them only afterwards.
    pub fn is_served_by_other_watcher(&self, job: &Job) -> bool {
        let ended_before_handover = || {
            let has_ended = job.trust == Trust::Slurm && job.state.get_phase() == Phase::Ended;
            has_ended && job.times.end.is_some_and(|end| Handover::load().is_some_and(|handover| end < handover.at))
        };
        self.get_other_site_watcher().is_some() && !ended_before_handover()
    }

    /// For a site watcher that responds on its socket and has no site file.
    pub fn assume_site_watcher(&mut self) {
        self.site = Some(Site::default());
        self.site_monitor.fallback = Some(Arc::default());
    }

    /// Whether this is the configuration of the watcher that serves every user.
    pub fn is_site_configuration(&self) -> bool {
        let watches_everyone =
            self.sources.iter().any(|source| source.get_scope().is_none_or(|scope| scope.is_unrestricted()));
        watches_everyone && self.site.as_ref().map_or(host::get_uid() == 0, |site| site.user == self.user)
    }

    /// Takes subscriptions over from personal watchers, if this is the site's watcher. Call it once the sources have
    /// been read, and never in a dry run.
    pub fn claim_subscriptions(&self, now: Timestamp) {
        let is_unclaimed = self.site_monitor.get_site().is_some_and(|site| !site.serves_subscriptions());
        if !is_unclaimed || host::get_uid() != 0 || !self.is_site_configuration() {
            return;
        }
        let path = Site::get_path();
        match write_claim(now) {
            Ok(()) => tracing::info!("serving users' subscriptions; copy {} to the other login nodes", path.display()),
            Err(error) => tracing::error!(
                "{error:#}. Users who run their own watcher are notified twice until you set serves_subscriptions = true in {}",
                path.display()
            ),
        }
    }
}

fn write_claim(now: Timestamp) -> anyhow::Result<()> {
    let path = Site::get_path();
    let text = std::fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
    let mut document: toml_edit::DocumentMut = text.parse()?;
    document["serves_subscriptions"] = toml_edit::value(true);
    write_file(&Handover::get_path(), &toml::to_string(&Handover { host: host::get_hostname(), at: now })?, 0o644)?;
    write_file(&path, &document.to_string(), 0o644)
}
