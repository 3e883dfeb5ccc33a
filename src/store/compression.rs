//! Compresses JSON values with zstd. One value is too short to compress well alone, so each refers to a dictionary
//! of earlier values of its table.

use super::{Result, from_json, to_json};
use crate::model::Timestamp;
use crate::util::time::DAY;
use foldhash::HashMap;
use rusqlite::types::{Type, Value, ValueRef};
use rusqlite::{Connection, OptionalExtension, Row, ffi, params};
use serde::{Serialize, de::DeserializeOwned};
use std::cell::RefCell;
use std::collections::hash_map::Entry;
use std::io;
use zstd::bulk::{Compressor, Decompressor};

const LEVEL: i32 = 1;
const MIN_COMPRESSED_BYTES: usize = 48;
const SAMPLE_COUNT: i64 = 24;
const MAX_DICTIONARY_BYTES: usize = 64 << 10;
/// A dictionary is replaced after this many rows, or after a day. A new store's first ones are replaced sooner.
const MAX_ROWS_PER_DICTIONARY: u32 = 50_000;
const MAX_CACHED_DICTIONARIES: usize = 8;
/// Bounds the allocation for a damaged value.
const MAX_VALUE_BYTES: u64 = 64 << 20;

/// A table with a `dictionary` column. Its values are compressed if they are BLOBs, and plain JSON if they are TEXT.
#[derive(Clone, Copy, PartialEq, Eq, Hash, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub(super) enum CompressedTable {
    Events,
    Runs,
    ScriptRuns,
}

impl CompressedTable {
    /// Selects `dictionary` and the compressed columns of the row that is `?` rows before the latest.
    fn get_sample_query(self) -> &'static str {
        match self {
            Self::Events => "SELECT dictionary, body, evaluations FROM events ORDER BY stored DESC LIMIT 1 OFFSET ?",
            Self::Runs => {
                "SELECT dictionary, value FROM runs WHERE idle_since IS NOT NULL ORDER BY idle_since DESC LIMIT 1 OFFSET ?"
            }
            Self::ScriptRuns => "SELECT dictionary, value FROM script_runs ORDER BY rowid DESC LIMIT 1 OFFSET ?",
        }
    }
}

/// The compressor for a table's new rows.
pub(super) struct Encoder {
    /// The value for the row's `dictionary` column.
    pub dictionary: i64,
    compressor: Compressor<'static>,
    created_at: Timestamp,
    remaining_rows: u32,
}

impl Encoder {
    pub fn encode_value(&mut self, value: &impl Serialize) -> Result<Value> {
        let json = to_json(value)?;
        if json.len() < MIN_COMPRESSED_BYTES {
            return Ok(json.into());
        }
        self.compressor.compress(json.as_bytes()).map(Value::Blob).map_err(to_write_error)
    }

    fn is_usable(&self, now: Timestamp) -> bool {
        self.remaining_rows > 0 && (now - self.created_at).abs() < DAY
    }
}

/// The dictionaries that one connection has loaded.
#[derive(Default)]
pub(super) struct Codec {
    encoders: RefCell<HashMap<CompressedTable, Encoder>>,
    decompressors: RefCell<HashMap<i64, Decompressor<'static>>>,
}

impl Codec {
    /// Calls `encode` for the values of one new row of `table`.
    pub fn encode_row<T>(
        &self,
        db: &Connection,
        table: CompressedTable,
        now: Timestamp,
        encode: impl FnOnce(&mut Encoder) -> Result<T>,
    ) -> Result<T> {
        let mut encoders = self.encoders.borrow_mut();
        let encoder = match encoders.entry(table) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => match load_latest_encoder(db, table)? {
                Some(encoder) => entry.insert(encoder),
                None => entry.insert(self.create_encoder(db, table, now)?),
            },
        };
        if !encoder.is_usable(now) {
            *encoder = self.create_encoder(db, table, now)?;
        }
        encoder.remaining_rows -= 1;
        encode(encoder)
    }

    /// The first column of `row` is its `dictionary`.
    pub fn decode_value<T: DeserializeOwned>(&self, db: &Connection, row: &Row, column: usize) -> Result<T> {
        let ValueRef::Blob(compressed) = row.get_ref(column)? else { return from_json(row, column) };
        serde_json::from_slice(&self.decompress_value(db, row.get(0)?, compressed)?).map_err(to_read_error)
    }

    pub fn clear_cache(&self) {
        self.encoders.take();
        self.decompressors.take();
    }

    /// Deletes the dictionaries that no row uses. They hold lines of users' logs, so they expire like the rows.
    pub fn prune_dictionaries(&self, db: &Connection, before: Timestamp) -> Result<()> {
        // A dictionary is used within a day of its creation, so only the few rows that outlived `before` can need it.
        let mut delete = db.prepare_cached(
            "DELETE FROM dictionaries WHERE created_at < ?1 AND id NOT IN (
                 SELECT dictionary FROM events WHERE stored < ?2 AND dictionary IS NOT NULL
                 UNION ALL SELECT dictionary FROM runs WHERE idle_since < ?2 AND dictionary IS NOT NULL
                 UNION ALL SELECT dictionary FROM script_runs WHERE stored_at < ?2)",
        )?;
        if delete.execute([before - DAY, before])? > 0 {
            self.clear_cache();
        }
        Ok(())
    }

    fn decompress_value(&self, db: &Connection, dictionary: i64, compressed: &[u8]) -> Result<Vec<u8>> {
        let mut decompressors = self.decompressors.borrow_mut();
        if decompressors.len() > MAX_CACHED_DICTIONARIES {
            decompressors.clear();
        }
        let decompressor = match decompressors.entry(dictionary) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert(Decompressor::with_dictionary(&load_dictionary(db, dictionary)?).map_err(to_read_error)?)
            }
        };
        let length = zstd::zstd_safe::get_frame_content_size(compressed).ok().flatten().unwrap_or_default();
        decompressor.decompress(compressed, length.min(MAX_VALUE_BYTES) as usize).map_err(to_read_error)
    }

    fn create_encoder(&self, db: &Connection, table: CompressedTable, now: Timestamp) -> Result<Encoder> {
        let content = zstd::bulk::compress(&self.collect_samples(db, table)?, LEVEL).map_err(to_write_error)?;
        db.execute("INSERT INTO dictionaries VALUES (NULL, ?, ?, ?)", params![<&str>::from(table), now, content])?;
        load_latest_encoder(db, table)?.ok_or(rusqlite::Error::QueryReturnedNoRows)
    }

    /// Concatenates rows at growing distances, so that the latest burst of similar jobs does not fill the dictionary.
    fn collect_samples(&self, db: &Connection, table: CompressedTable) -> Result<Vec<u8>> {
        let mut query = db.prepare(table.get_sample_query())?;
        let column_count = query.column_count();
        let mut samples = Vec::new();
        for index in 0..SAMPLE_COUNT {
            let mut rows = query.query([index * index * index / 4 + index])?;
            let Some(row) = rows.next()? else { break };
            for column in 1..column_count {
                // A damaged row is reported when it is needed, and must not stop new ones from being stored.
                let sample = match row.get_ref(column)? {
                    ValueRef::Blob(compressed) => {
                        row.get(0).and_then(|id| self.decompress_value(db, id, compressed)).unwrap_or_default()
                    }
                    value => value.as_bytes().unwrap_or_default().to_vec(),
                };
                if samples.len() + sample.len() <= MAX_DICTIONARY_BYTES {
                    samples.extend(sample);
                }
            }
        }
        Ok(samples)
    }
}

fn load_latest_encoder(db: &Connection, table: CompressedTable) -> Result<Option<Encoder>> {
    let sql = "SELECT max(id), created_at, count(*) FROM dictionaries WHERE table_name = ? GROUP BY table_name";
    let latest = db.query_row(sql, [<&str>::from(table)], |row| row.try_into()).optional()?;
    let Some((dictionary, created_at, dictionary_count)) = latest else { return Ok(None) };
    Ok(Some(Encoder {
        dictionary,
        compressor: Compressor::with_dictionary(LEVEL, &load_dictionary(db, dictionary)?).map_err(to_write_error)?,
        created_at,
        remaining_rows: 8u32.saturating_pow(dictionary_count).min(MAX_ROWS_PER_DICTIONARY),
    }))
}

fn load_dictionary(db: &Connection, id: i64) -> Result<Vec<u8>> {
    let content: Option<Vec<u8>> =
        db.query_row("SELECT content FROM dictionaries WHERE id = ?", [id], |row| row.get(0)).optional()?;
    let content = content.ok_or_else(|| to_read_error(io::Error::other(format!("dictionary {id} is missing"))))?;
    zstd::bulk::decompress(&content, MAX_DICTIONARY_BYTES).map_err(to_read_error)
}

/// Any error other than a failed allocation means that the store is damaged.
fn to_read_error(error: impl Into<io::Error>) -> rusqlite::Error {
    match error.into() {
        error if error.kind() == io::ErrorKind::OutOfMemory => {
            rusqlite::Error::SqliteFailure(ffi::Error::new(ffi::SQLITE_NOMEM), Some(error.to_string()))
        }
        error => rusqlite::Error::FromSqlConversionFailure(0, Type::Blob, error.into()),
    }
}

fn to_write_error(error: io::Error) -> rusqlite::Error {
    rusqlite::Error::ToSqlConversionFailure(error.into())
}
