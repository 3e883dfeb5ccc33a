//! Helpers that are independent of the job model: text, times, secrets and serde.

pub mod interner;
pub mod parallel;
pub mod sbatch;
pub mod secret;
pub mod text;
pub mod time;
pub mod values;
