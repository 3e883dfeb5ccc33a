//! Caches channel ids by user or channel name, because services rate-limit lookups.

use crate::notify::SendError;
use foldhash::HashMap;
use std::time::{Duration, Instant};
use tokio::sync::Mutex;

/// The maximum delay until a new or deactivated account is detected.
const CACHE_TTL: Duration = Duration::from_secs(3600);

struct CachedChannel {
    fetched_at: Instant,
    /// `None` if the user was not found.
    channel_id: Option<String>,
}

#[derive(Default)]
pub struct ChannelCache(Mutex<HashMap<String, CachedChannel>>);

impl ChannelCache {
    /// Runs `lookup` on a cache miss. A channel id or [`SendError::UserNotFound`] is cached; other failures are not.
    pub async fn get_or_fetch(
        &self,
        name: &str,
        lookup: impl Future<Output = Result<String, SendError>>,
    ) -> Result<String, SendError> {
        if let Some(entry) = self.0.lock().await.get(name)
            && entry.fetched_at.elapsed() < CACHE_TTL
        {
            return entry.channel_id.clone().ok_or(SendError::UserNotFound);
        }
        let result = lookup.await;
        if matches!(result, Ok(_) | Err(SendError::UserNotFound)) {
            let entry = CachedChannel { fetched_at: Instant::now(), channel_id: result.as_ref().ok().cloned() };
            self.0.lock().await.insert(name.into(), entry);
        }
        result
    }
}
