//! Calls that may hang forever and cannot be cancelled, as on a dead mount or directory service.

use super::ACCESS_TIMEOUT;
use crate::model::Text;
use foldhash::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use tokio::sync::Semaphore;
use tokio::time::timeout;

/// Threads for one kind of call. The store needs the rest of the runtime's 512.
const MAX_THREADS: usize = 200;

pub struct BlockingCalls {
    threads: Arc<Semaphore>,
    /// One permit for each user, so that a user's hung calls occupy one thread.
    users: Mutex<HashMap<Text, Weak<Semaphore>>>,
}

impl Default for BlockingCalls {
    fn default() -> Self {
        Self { threads: Arc::new(Semaphore::new(MAX_THREADS)), users: Mutex::default() }
    }
}

impl BlockingCalls {
    /// Runs `call` on a blocking thread. `None` after [`ACCESS_TIMEOUT`].
    pub async fn run_blocking<T: Send + 'static>(
        &self,
        user: &Text,
        call: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        let run = async {
            let user_permit = self.get_user_semaphore(user).acquire_owned().await.ok()?;
            let thread_permit = self.threads.clone().acquire_owned().await.ok()?;
            let task = tokio::task::spawn_blocking(move || {
                let _permits = (user_permit, thread_permit);
                call()
            });
            task.await.ok()
        };
        timeout(ACCESS_TIMEOUT, run).await.ok()?
    }

    fn get_user_semaphore(&self, user: &Text) -> Arc<Semaphore> {
        let mut users = self.users.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(semaphore) = users.get(user).and_then(Weak::upgrade) {
            return semaphore;
        }
        if users.len() == users.capacity() {
            users.retain(|_, semaphore| semaphore.strong_count() > 0);
        }
        let semaphore = Arc::new(Semaphore::new(1));
        users.insert(user.clone(), Arc::downgrade(&semaphore));
        semaphore
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

    #[tokio::test]
    async fn hung_calls_leave_threads_for_other_work() {
        let calls = BlockingCalls::default();
        let mount = Arc::new(tokio::sync::RwLock::new(()));
        let outage = mount.write().await;
        for user in 0..1000 {
            let user = user.to_string().into();
            let mount = mount.clone();
            let call = calls.run_blocking(&user, move || drop(mount.blocking_read()));
            assert!(!matches!(timeout(Duration::ZERO, call).await, Ok(Some(()))));
        }
        assert!(timeout(Duration::from_secs(30), tokio::task::spawn_blocking(|| ())).await.is_ok());
        drop(outage);
        assert_eq!(calls.run_blocking(&"0".into(), || 7).await, Some(7));
    }
}
