//! Groups events into messages, sends those that are due, retries failures, and records every outcome.

mod content;
mod dispatcher;
mod dry_run;
mod enqueue;
mod resolve;
mod sender;
mod state;
mod sync;

pub use content::load_message;
pub use dispatcher::Dispatcher;
pub use sender::{Sender, format_destination};
pub use state::ShutdownMode;
