//! The SQLite file that holds the sources' positions, the jobs' states and the outbox.

mod actions;
pub mod chat;
mod columns;
mod compression;
mod daily_totals;
mod diagnoses;
mod events;
mod job_records;
mod lease;
mod messages;
mod migrations;
mod pending;
mod prune;
mod queues;
mod reports;
mod scripts;
mod shared;
mod state;
#[cfg(test)]
mod tests;

pub use columns::{MessageForm, MessageState};
pub use daily_totals::DailyKey;
pub use events::{MessageMember, OutboxEntry};
pub use job_records::{RecordDetails, RecordFilter};
pub use lease::{Lease, LeaseHolder};
pub use messages::{DueBounds, QueuePage, QueuedMessage, StoredRoute};
pub use queues::{QueueChange, QueueState};
pub use reports::{Delivery, HistoryFilter, PausedQueue, StoredEvent, UnsentGroup};
pub use shared::{ReadClass, SharedStore};
pub use state::KeyValueTable;

use crate::host;
use anyhow::{Context, anyhow, bail};
use compression::Codec;
use migrations::CURRENT_FORMAT;
use rusqlite::types::Type;
use rusqlite::{Connection, ErrorCode, OpenFlags, Row, Transaction, TransactionBehavior};
use serde::{Serialize, de::DeserializeOwned};
use std::fs::{DirBuilder, File};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::time::Duration;

const APPLICATION_ID: i32 = i32::from_be_bytes(*b"jhld");
/// A larger store skips the integrity check at startup; corruption is reported by the query that encounters it.
const MAX_CHECKED_PAGES: i64 = 8192;

pub type Result<T> = rusqlite::Result<T>;

pub struct Store {
    db: Connection,
    codec: Codec,
    path: PathBuf,
    is_wal: bool,
    is_scratch: bool,
}

/// Whether a commit must survive a power failure. Losing the record of a send only repeats the send.
#[derive(Clone, Copy, PartialEq)]
pub enum Durability {
    Full,
    Lazy,
}

/// A write transaction.
pub struct StoreWriter<'a> {
    db: Transaction<'a>,
    codec: &'a Codec,
}

impl Store {
    pub fn get_path(directory: &Path) -> PathBuf {
        directory.join("jobherald.db")
    }

    /// Creates `directory` with mode 0700, because the store holds lines of users' logs and their webhook addresses.
    pub fn create_directory(directory: &Path) -> anyhow::Result<()> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(directory)
            .with_context(|| format!("cannot create the state directory {}", directory.display()))
    }

    /// Opens the store for writing, creating or migrating it if necessary. The caller must hold the lease.
    pub fn create(directory: &Path) -> anyhow::Result<Self> {
        let path = Self::get_path(directory);
        match File::options().write(true).create_new(true).mode(0o600).open(&path) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                bail!("cannot create {}: {error}", path.display())
            }
            // Closed before SQLite opens it: closing it later would drop SQLite's locks.
            created => drop(created),
        }
        let mut store = Self::connect(path)?;
        // WAL requires shared memory, which a network file system does not provide.
        let journal_mode = if host::is_on_network_filesystem(directory) { "DELETE" } else { "WAL" };
        store.initialize_database(journal_mode).map_err(|error| store.explain_error(error))?;
        Ok(store)
    }

    /// Opens the store read-only. `None` if no watcher has run.
    pub fn open(directory: &Path) -> anyhow::Result<Option<Self>> {
        let Some(store) = Self::connect_existing(directory)? else { return Ok(None) };
        // A watcher of the older version may still be using the file, so only a copy is migrated.
        let store = if store.is_outdated()? { Self::create_copy(Some(&store), directory)? } else { store };
        store.db.pragma_update(None, "query_only", true)?;
        Ok(Some(store))
    }

    /// Opens the store for a command that changes messages, possibly while a watcher runs. `None` if none has run.
    pub fn open_for_update(directory: &Path) -> anyhow::Result<Option<Self>> {
        let Some(store) = Self::connect_existing(directory)? else { return Ok(None) };
        if !store.is_outdated()? {
            return Ok(Some(store));
        }
        drop(store);
        match Lease::acquire(directory)? {
            Ok(_lease) => Self::create(directory).map(Some),
            Err(LeaseHolder { host, pid }) => {
                bail!("the watcher on {host} (pid {pid}) is an older version of jobherald: restart it first")
            }
        }
    }

    /// A temporary copy for a dry run, without the messages that the real watcher has yet to send.
    pub fn open_scratch_copy(directory: &Path) -> anyhow::Result<Self> {
        let copy = Self::create_copy(Self::connect_existing(directory)?.as_ref(), directory)?;
        copy.db.execute("UPDATE messages SET state = 'sent', group_key = NULL WHERE state <> 'sent'", [])?;
        Ok(copy)
    }

    /// Copies `original` to an unlinked file in `directory`, or to memory if that is not writable, and migrates it.
    fn create_copy(original: Option<&Self>, directory: &Path) -> anyhow::Result<Self> {
        let file = tempfile::NamedTempFile::new_in(directory).map(tempfile::NamedTempFile::into_temp_path);
        let mut copy = Self::connect_unchecked(file.as_deref().unwrap_or(Path::new(":memory:")).into())?;
        copy.db.execute_batch("PRAGMA journal_mode = MEMORY; PRAGMA page_size = 8192")?;
        copy.is_scratch = true;
        copy.path = Self::get_path(directory);
        let mut fill_copy = || {
            if let Some(original) = original {
                let backup = rusqlite::backup::Backup::new(&original.db, &mut copy.db)?;
                backup.run_to_completion(i32::MAX, Duration::from_millis(50), None)?;
            }
            copy.initialize_database("MEMORY")
        };
        fill_copy().map_err(|error| copy.explain_error(error))?;
        // The open connection keeps the unlinked file usable.
        drop(file);
        Ok(copy)
    }

    fn connect_existing(directory: &Path) -> anyhow::Result<Option<Self>> {
        let path = Self::get_path(directory);
        if !path.try_exists().with_context(|| format!("cannot read {}", path.display()))? {
            return Ok(None);
        }
        let store = Self::connect(path)?;
        Ok((store.get_pragma("user_version")? > 0).then_some(store))
    }

    fn is_outdated(&self) -> Result<bool> {
        Ok(self.get_pragma("user_version")? < CURRENT_FORMAT)
    }

    fn connect_unchecked(path: PathBuf) -> Result<Self> {
        static CONFIGURE: Once = Once::new();
        // SQLite's memory statistics take a global lock for each allocation.
        // SAFETY: the option takes one `int`, and no connection opens before `call_once` returns.
        CONFIGURE.call_once(|| unsafe { _ = rusqlite::ffi::sqlite3_config(rusqlite::ffi::SQLITE_CONFIG_MEMSTATUS, 0) });
        let db =
            Connection::open_with_flags(&path, OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
        db.busy_timeout(Duration::from_secs(20))?;
        db.set_prepared_statement_cache_capacity(96);
        // Sorts and statement journals would otherwise spill to /tmp, which a service may not be able to write.
        db.pragma_update(None, "temp_store", "MEMORY")?;
        Ok(Self { db, codec: Codec::default(), path, is_wal: false, is_scratch: false })
    }

    /// `query_only` is used because a connection opened read-only cannot remove the WAL files when it closes last.
    fn connect_read_only(path: PathBuf) -> Result<Self> {
        let store = Self::connect_unchecked(path)?;
        store.db.pragma_update(None, "query_only", true)?;
        Ok(store)
    }

    /// Writes nothing until the file is known to be a store of a supported format.
    fn connect(path: PathBuf) -> anyhow::Result<Self> {
        let mut store =
            Self::connect_unchecked(path.clone()).with_context(|| format!("cannot open {}", path.display()))?;
        let read_pragma = |name| store.get_pragma(name).map_err(|error| store.explain_error(error));
        let version = read_pragma("user_version")?;
        if read_pragma("application_id")? != i64::from(APPLICATION_ID) && read_pragma("schema_version")? != 0 {
            bail!(
                "{} is not a jobherald store. It was left untouched: move it away, or use another state_dir",
                path.display()
            );
        }
        if version > CURRENT_FORMAT {
            bail!(
                "{} is from a newer version of jobherald (format {version}; this version supports up to {CURRENT_FORMAT}). It was left untouched: upgrade jobherald, or use another state_dir",
                path.display()
            );
        }
        let journal_mode = store.db.pragma_query_value(None, "journal_mode", |row| row.get::<_, String>(0));
        store.is_wal = journal_mode.map_err(|error| store.explain_error(error))? == "wal";
        Ok(store)
    }

    fn get_pragma(&self, name: &str) -> Result<i64> {
        self.db.pragma_query_value(None, name, |row| row.get(0))
    }

    fn initialize_database(&mut self, journal_mode: &str) -> Result<()> {
        if self.get_pragma("page_count")? <= MAX_CHECKED_PAGES {
            let check_result: String = self.db.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
            if check_result != "ok" {
                return Err(rusqlite::Error::SqliteFailure(
                    rusqlite::ffi::Error::new(rusqlite::ffi::SQLITE_CORRUPT),
                    Some(check_result.replace('\n', " ")),
                ));
            }
        }
        // `page_size` affects a new store only. Larger pages reduce the number of writes.
        self.db.pragma_update(None, "page_size", 8192)?;
        self.is_wal =
            self.db.pragma_update_and_check(None, "journal_mode", journal_mode, |row| row.get::<_, String>(0))?
                == "wal";
        self.db.execute_batch(
            "PRAGMA cache_size = -4096; PRAGMA journal_size_limit = 4194304; PRAGMA wal_autocheckpoint = 400",
        )?;
        migrations::migrate_store(self)
    }

    /// Runs `work` in a transaction, which is rolled back if it returns an error.
    pub fn write_transaction<T>(
        &mut self,
        durability: Durability,
        work: impl FnOnce(&StoreWriter) -> Result<T>,
    ) -> Result<T> {
        // Without WAL, a `synchronous` level below FULL can corrupt the file.
        let is_lazy = durability == Durability::Lazy && self.is_wal;
        self.db.execute_batch(if is_lazy { "PRAGMA synchronous = NORMAL" } else { "PRAGMA synchronous = FULL" })?;
        let db = self.db.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let writer = StoreWriter { db, codec: &self.codec };
        let result = work(&writer).and_then(move |value| writer.db.commit().map(|()| value));
        if result.is_err() {
            // The rollback may have removed a dictionary.
            self.codec.clear_cache();
        }
        result
    }

    /// Moves the WAL into the main file. Closing the last connection would too, but a task may still hold one at exit.
    fn checkpoint_wal(&self) -> Result<()> {
        self.db.execute_batch("PRAGMA busy_timeout = 1000; PRAGMA wal_checkpoint(TRUNCATE)")
    }

    /// Reads a column of a [`compression::CompressedTable`]. The first column of `row` is its `dictionary`.
    fn decode_value<T: DeserializeOwned>(&self, row: &Row, column: usize) -> Result<T> {
        self.codec.decode_value(&self.db, row, column)
    }

    /// Adds the path and a remedy to `error`.
    pub fn explain_error(&self, error: rusqlite::Error) -> anyhow::Error {
        let path = self.path.display();
        if is_corruption(&error) {
            anyhow!(
                "{path} is damaged ({error}). It was left untouched. Restore it from a backup, recover it as described in docs/delivery.md, or move it away to start with an empty store, which loses its unsent messages"
            )
        } else if let Some(lock_error) = self.path.parent().and_then(find_lock_error) {
            anyhow!(
                "cannot use {path}: its file system does not support file locks ({lock_error}). Set state_dir to a directory on a local disk, or mount the file system with locks (Lustre: `-o flock`; NFS: run the lock daemon)"
            )
        } else {
            anyhow!("cannot use {path}: {error}")
        }
    }
}

/// Tests a POSIX lock in `directory`, since SQLite reports missing lock support as an I/O error or as contention.
fn find_lock_error(directory: &Path) -> Option<nix::errno::Errno> {
    use nix::fcntl::{FcntlArg, fcntl};
    use nix::libc::{F_WRLCK, SEEK_SET, flock};
    let file = tempfile::tempfile_in(directory).ok()?;
    let lock = flock { l_type: F_WRLCK as _, l_whence: SEEK_SET as _, l_start: 0, l_len: 0, l_pid: 0 };
    fcntl(&file, FcntlArg::F_SETLK(&lock)).err()
}

/// Whether `error` indicates corruption, which unlike a full disk is not resolved by retrying.
pub fn is_corruption(error: &rusqlite::Error) -> bool {
    use rusqlite::Error::{FromSqlConversionFailure, InvalidColumnType};
    matches!(error, FromSqlConversionFailure(..) | InvalidColumnType(..))
        || matches!(error.sqlite_error_code(), Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase))
}

fn to_json(value: &impl Serialize) -> Result<String> {
    let mut json = Vec::with_capacity(2048);
    serde_json::to_writer(&mut json, value).map_err(|error| rusqlite::Error::ToSqlConversionFailure(error.into()))?;
    String::from_utf8(json).map_err(|error| rusqlite::Error::ToSqlConversionFailure(error.into()))
}

fn from_json<T: DeserializeOwned>(row: &Row, column: usize) -> Result<T> {
    serde_json::from_str(row.get_ref(column)?.as_str()?)
        .map_err(|error| rusqlite::Error::FromSqlConversionFailure(column, Type::Text, error.into()))
}

fn get_text(row: &Row, column: usize) -> Result<crate::model::Text> {
    Ok(row.get_ref(column)?.as_str()?.into())
}

fn get_optional_text(row: &Row, column: usize) -> Result<Option<crate::model::Text>> {
    Ok(row.get_ref(column)?.as_str_or_null()?.map(Into::into))
}
