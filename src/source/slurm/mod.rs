//! Polls a live Slurm: the controller for the jobs that it holds, accounting for those that it has purged.

mod accounting;
mod confirm;
mod listing;
mod mail_calls;
mod poll;
mod sampler;
pub mod spool;

pub use confirm::CaptureVerifier;
pub use poll::Poller;
pub use sampler::SampledResources;
