//! The errors of one poll of a source.

use crate::parse;
use crate::slurm::SlurmError;
use crate::util::text::sanitize_text;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

#[derive(Clone, Debug, thiserror::Error)]
pub enum SourceError {
    #[error(transparent)]
    Slurm(SlurmError),
    #[error("cannot read {}: {cause}", sanitize_text(&path.to_string_lossy()))]
    UnreadableFile { path: PathBuf, cause: Arc<io::Error> },
    #[error("standard input contains no record: {}", parse::EXPECTED_FORMATS)]
    NoRecordOnStdin,
}
