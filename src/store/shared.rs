//! The store as the watcher's tasks share it: one connection that writes, and pools of read-only ones.

use super::{Result, Store};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use tokio::sync::Semaphore;

/// Each class has its own pool, so that slow reads of one do not delay another.
#[derive(Clone, Copy)]
pub enum ReadClass {
    /// A single event, a thread or the metrics.
    Short,
    /// A summary or digest, which may have millions of events.
    Bulk,
    /// A request on the socket.
    Query,
}

const POOL_SIZE: usize = 2;

struct ReadPool {
    permits: Arc<Semaphore>,
    idle_connections: Mutex<Vec<Store>>,
}

struct ReadPools {
    path: PathBuf,
    pools: [ReadPool; 3],
}

#[derive(Clone)]
pub struct SharedStore {
    writer: Arc<tokio::sync::Mutex<Store>>,
    /// `None` for a scratch copy, which has only one connection.
    readers: Option<Arc<ReadPools>>,
}

impl SharedStore {
    pub fn new(store: Store) -> Self {
        let create_pool =
            |_| ReadPool { permits: Arc::new(Semaphore::new(POOL_SIZE)), idle_connections: Mutex::default() };
        let readers = ReadPools { path: store.path.clone(), pools: std::array::from_fn(create_pool) };
        Self { readers: (!store.is_scratch).then(|| Arc::new(readers)), writer: Arc::new(store.into()) }
    }

    /// For the main thread, which may block.
    pub async fn lock(&self) -> tokio::sync::MutexGuard<'_, Store> {
        self.writer.lock().await
    }

    /// After a failure the data stays in the WAL, where the next connection finds it.
    pub async fn checkpoint_wal(&self) {
        if let Err(error) = self.lock().await.checkpoint_wal() {
            tracing::debug!("cannot checkpoint the WAL: {error}");
        }
    }

    /// Runs `work` on a blocking thread, under the write lock.
    pub async fn run_exclusive<T: Send + 'static>(&self, work: impl FnOnce(&mut Store) -> T + Send + 'static) -> T {
        let mut store = self.writer.clone().lock_owned().await;
        run_blocking(move || work(&mut store)).await
    }

    /// Runs `work` on a blocking thread with a read-only connection, once one is free.
    pub async fn read<T: Send + 'static>(
        &self,
        class: ReadClass,
        work: impl FnOnce(&mut Store) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let Some(readers) = self.readers.clone() else { return self.run_exclusive(work).await };
        let permit = readers.pools[class as usize].permits.clone().acquire_owned().await;
        run_blocking(move || {
            let _permit = permit;
            let lock_pool =
                || readers.pools[class as usize].idle_connections.lock().unwrap_or_else(PoisonError::into_inner);
            let idle_connection = lock_pool().pop();
            let mut store = idle_connection.map_or_else(|| Store::connect_read_only(readers.path.clone()), Ok)?;
            let result = work(&mut store);
            lock_pool().push(store);
            result
        })
        .await
    }
}

async fn run_blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(result) => result,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down.
        Err(_) => std::future::pending().await,
    }
}
