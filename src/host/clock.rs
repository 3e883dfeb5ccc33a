//! The wall clock. Every module that needs the time is given a [`Clock`] or a [`Timestamp`].

use crate::util::time::Timestamp;
use jiff::SignedDuration;
use std::path::Path;
use std::sync::Arc;

/// The default is the system's clock.
#[derive(Clone, Debug, Default)]
pub struct Clock {
    /// Holds signed seconds that are added to each reading.
    offset_file: Option<Arc<Path>>,
}

impl Clock {
    /// Tests and benchmarks shift the clock of a running process through the file in `JOBHERALD_CLOCK_FILE`.
    pub fn from_environment() -> Self {
        Self { offset_file: std::env::var_os("JOBHERALD_CLOCK_FILE").map(|path| Path::new(&path).into()) }
    }

    pub fn now(&self) -> Timestamp {
        let system_time = jiff::Timestamp::now();
        self.read_offset().and_then(|offset| system_time.checked_add(offset).ok()).unwrap_or(system_time).into()
    }

    fn read_offset(&self) -> Option<SignedDuration> {
        let text = std::fs::read_to_string(self.offset_file.as_ref()?).ok()?;
        SignedDuration::try_from_secs_f64(text.trim().parse().ok()?).ok()
    }
}
