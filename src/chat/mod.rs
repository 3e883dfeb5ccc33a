//! Commands and buttons in Slack and Mattermost, as a thin layer over `service`.
//!
//! ```text
//! slack, mattermost -> Request -> handler -> command -> execute -> Reply
//! ```
//!
//! It shares no task with delivery, so a lost connection delays no notification.

mod answers;
mod buttons;
mod command;
mod confirmations;
mod connection;
mod directory;
mod execute;
mod handler;
mod mattermost;
mod reply;
mod request;
mod server;
mod slack;
mod words;

pub use command::parse_command;
pub use directory::create_transport;
pub use server::{ChatServer, load_stored_mutes};
