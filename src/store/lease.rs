//! Mutual exclusion of watchers on a state directory, which several hosts may share.
//!
//! File locks are unreliable across hosts, so a lease is a numbered file that is created by an atomic link. The
//! highest number is the current lease. The next may be created only when its holder has exited, which is detected
//! by the file's lock on the same host, and by an expired heartbeat on another.

use crate::host;
use anyhow::{Context, bail};
use nix::errno::Errno;
use nix::sys::signal::kill;
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant, SystemTime};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(10);
/// A holder stops sending when it has not renewed for this long, well before another may take over.
const LEASE_TTL: Duration = Duration::from_secs(45);
const TAKEOVER_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_ACQUIRE_ATTEMPTS: usize = 10;
/// A child that was being spawned when its watcher was killed shares the lock until it calls `exec`.
const INHERITED_LOCK_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug, Serialize, Deserialize)]
pub struct LeaseHolder {
    pub host: String,
    pub pid: u32,
}

pub struct Lease {
    directory: PathBuf,
    number: u64,
    file: File,
    renewed_at: Mutex<Instant>,
}

fn get_lease_path(directory: &Path, number: u64) -> PathBuf {
    directory.join(format!("lease.{number}"))
}

fn list_lease_numbers(directory: &Path) -> io::Result<Vec<u64>> {
    Ok(fs::read_dir(directory)?
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.strip_prefix("lease.")?.parse().ok())
        .collect())
}

fn get_latest_number(directory: &Path) -> io::Result<u64> {
    Ok(list_lease_numbers(directory)?.into_iter().max().unwrap_or(0))
}

fn find_live_holder(directory: &Path, number: u64) -> Option<LeaseHolder> {
    let file = File::open(get_lease_path(directory, number)).ok()?;
    // A released lease is empty.
    let holder: LeaseHolder = serde_json::from_reader(io::BufReader::new(&file)).ok()?;
    let is_live = match (holder.host == host::get_hostname()).then(|| file.try_lock_shared()) {
        Some(Ok(())) => false,
        Some(Err(TryLockError::WouldBlock)) => !wait_for_inherited_lock(&file, holder.pid),
        _ => file
            .metadata()
            .and_then(|file| file.modified())
            .map_or(true, |renewed_at| renewed_at.elapsed().unwrap_or_default() < TAKEOVER_TIMEOUT),
    };
    is_live.then_some(holder)
}

/// Returns whether the lock was released. An absent `pid` alone proves nothing: it may be in another PID namespace.
fn wait_for_inherited_lock(file: &File, pid: u32) -> bool {
    let deadline = Instant::now() + INHERITED_LOCK_TIMEOUT;
    while kill(Pid::from_raw(pid.cast_signed()), None) == Err(Errno::ESRCH) && Instant::now() < deadline {
        if file.try_lock_shared().is_ok() {
            return true;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    false
}

impl Lease {
    /// The holder of the current lease, if it is still running.
    pub fn find_holder(directory: &Path) -> Option<LeaseHolder> {
        find_live_holder(directory, get_latest_number(directory).ok()?)
    }

    /// Returns the lease, or its current holder.
    pub fn acquire(directory: &Path) -> anyhow::Result<Result<Arc<Self>, LeaseHolder>> {
        super::Store::create_directory(directory)?;
        for _ in 0..MAX_ACQUIRE_ATTEMPTS {
            let last = get_latest_number(directory).with_context(|| format!("cannot read {}", directory.display()))?;
            if let Some(holder) = find_live_holder(directory, last) {
                return Ok(Err(holder));
            }
            if let Some(lease) = Self::claim_number(directory, last + 1)
                .with_context(|| format!("cannot write to {}", directory.display()))?
            {
                let lease = Arc::new(lease);
                let weak_lease = Arc::downgrade(&lease);
                std::thread::Builder::new().name("lease".into()).spawn(move || run_heartbeat(&weak_lease))?;
                return Ok(Ok(lease));
            }
        }
        bail!(
            "cannot acquire the lease on {} in {MAX_ACQUIRE_ATTEMPTS} attempts: other watchers are competing for it",
            directory.display()
        )
    }

    /// `None` if another process claimed `number` first.
    fn claim_number(directory: &Path, number: u64) -> io::Result<Option<Self>> {
        let holder = LeaseHolder { host: host::get_hostname(), pid: std::process::id() };
        let temp_path = directory.join(format!("claim.{}.{}", holder.host, holder.pid));
        let mut file = File::create(&temp_path)?;
        // Without lock support, the heartbeat is used on this host too.
        let _ = file.try_lock();
        let linked = file
            .write_all(&serde_json::to_vec(&holder)?)
            .and_then(|()| file.sync_data())
            .and_then(|()| fs::hard_link(&temp_path, get_lease_path(directory, number)));
        fs::remove_file(&temp_path)?;
        match linked {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(None),
            linked => linked?,
        }
        // A slow process may have recreated a number that was already used and removed.
        let numbers = list_lease_numbers(directory)?;
        if numbers.iter().any(|&other| other > number) {
            return Ok(None);
        }
        for old_number in numbers.into_iter().filter(|&other| other < number) {
            let _ = fs::remove_file(get_lease_path(directory, old_number));
        }
        Ok(Some(Self { directory: directory.into(), number, file, renewed_at: Mutex::new(Instant::now()) }))
    }

    /// Whether no other watcher can have taken over.
    pub fn is_held(&self) -> bool {
        self.renewed_at.lock().unwrap_or_else(PoisonError::into_inner).elapsed() < LEASE_TTL
    }

    /// Truncates the file, so that a watcher on another host need not wait for `TAKEOVER_TIMEOUT`.
    pub fn release(&self) {
        let _ = self.file.set_len(0);
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.release();
    }
}

fn run_heartbeat(lease: &Weak<Lease>) {
    loop {
        std::thread::sleep(HEARTBEAT_INTERVAL);
        let Some(lease) = lease.upgrade() else { return };
        let started_at = Instant::now();
        match lease.file.set_modified(SystemTime::now()).and_then(|()| get_latest_number(&lease.directory)) {
            Ok(number) if number == lease.number => {
                *lease.renewed_at.lock().unwrap_or_else(PoisonError::into_inner) = started_at
            }
            Ok(_) => {
                tracing::error!(
                    "this watcher no longer holds {}: another watcher acquired the lease, or its file was deleted",
                    lease.directory.display()
                );
                std::process::exit(1);
            }
            Err(error) => tracing::warn!("cannot renew the lease on {}: {error}", lease.directory.display()),
        }
    }
}
