//! Column types and their SQL representations.

use crate::model::{Cause, Timestamp, Visibility};
use crate::report::RunOutcome;
use rusqlite::types::{Assign, FromSql, FromSqlError, FromSqlResult, ToSql, ValueRef};
use strum::{EnumString, IntoStaticStr};

#[derive(Clone, Copy, Debug, PartialEq, EnumString, IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum MessageForm {
    Single,
    Summary,
    /// Summary of an unfinished array.
    Array,
    ArrayEnd,
    Digest,
}

#[derive(Clone, Copy, Debug, PartialEq, EnumString, IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum MessageState {
    /// Events may still join it.
    Open,
    Queued,
    Sent,
    /// Not retried until `jobherald retry`.
    Failed,
}

macro_rules! impl_sql_by_name {
    ($($name:ty),*) => {$(
        impl ToSql for $name {
            fn to_sql(&self, assign: Assign) -> rusqlite::Result<()> {
                <&str>::from(self).to_sql(assign)
            }
        }

        impl FromSql for $name {
            fn column_result(value: ValueRef) -> FromSqlResult<Self> {
                value.as_str()?.parse().map_err(FromSqlError::other)
            }
        }
    )*};
}

impl_sql_by_name!(MessageForm, MessageState, Cause, RunOutcome);

impl ToSql for Timestamp {
    fn to_sql(&self, assign: Assign) -> rusqlite::Result<()> {
        self.as_unix().to_sql(assign)
    }
}

impl FromSql for Timestamp {
    fn column_result(value: ValueRef) -> FromSqlResult<Self> {
        value.as_i64().map(Self::from_unix)
    }
}

/// Stored in the boolean column `is_private`.
impl ToSql for Visibility {
    fn to_sql(&self, assign: Assign) -> rusqlite::Result<()> {
        (*self == Self::Private).to_sql(assign)
    }
}

impl FromSql for Visibility {
    fn column_result(value: ValueRef) -> FromSqlResult<Self> {
        Ok(if bool::column_result(value)? { Self::Private } else { Self::Public })
    }
}
