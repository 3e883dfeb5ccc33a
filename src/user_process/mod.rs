//! The one module that acts as a user: a child process takes on the user's rights and reads their files.
//!
//! A child can be killed when a mount hangs, which a thread cannot.

mod absence;
mod accounts;
mod blocking;
mod client;
pub mod excerpt;
mod protocol;
mod server;
mod wildcard;

pub use absence::AbsenceQuery;
pub use accounts::{AccountError, Accounts, Identity};
pub use blocking::BlockingCalls;
pub use client::UserProcess;
pub use protocol::{Credentials, FileContents, ProbeQuery, ReadError, ReadKind, ReadRequest};
pub use server::{COMMAND, serve_queries};

/// The timeout of one account lookup or one file access.
pub const ACCESS_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(4);
