//! Prevents slow sends from occupying all concurrency slots.

use std::pin::pin;
use std::time::Duration;
use tokio::sync::SemaphorePermit;
use tokio::time::timeout;

const STALL_THRESHOLD: Duration = Duration::from_secs(1);

/// Runs `operation` to completion, but holds `permit` for at most [`STALL_THRESHOLD`].
pub async fn run_with_permit<T>(permit: SemaphorePermit<'_>, operation: impl Future<Output = T>) -> T {
    let mut operation = pin!(operation);
    if let Ok(output) = timeout(STALL_THRESHOLD, &mut operation).await {
        return output;
    }
    drop(permit);
    operation.await
}
