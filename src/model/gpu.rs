//! What a job did with its GPUs. Utilization is a percentage summed over the GPUs, so four GPUs reach 400.

use super::{Job, Seconds, Timestamp};
use serde::{Deserialize, Serialize};

/// The utilization of one fully loaded GPU.
pub const FULL_UTILIZATION: u32 = 100;
/// Fewer samples can all fall between a job's bursts of work.
const MIN_SAMPLE_COUNT: u32 = 3;

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GpuUsage {
    /// From accounting, the sum of the steps' peaks. It is an upper bound, because the steps may not have overlapped.
    pub peak_utilization: Option<u32>,
    /// The most bytes that were seen in use, over all GPUs.
    pub peak_memory: Option<u64>,
    pub samples: Option<GpuSamples>,
    pub jobstats: Option<JobstatsSummary>,
    /// Its nodes or its GPU type have reported a utilization above zero, so Slurm's zero is a measurement.
    pub is_measured: bool,
}

/// The `sstat` samples of one run.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuSamples {
    pub count: u32,
    pub max_utilization: u32,
    /// The number of consecutive samples, up to the last, with zero utilization.
    pub idle_count: u32,
    idle_since: Timestamp,
    first_at: Timestamp,
    last_at: Timestamp,
    /// Utilization integrated from `first_at` to `last_at`.
    utilization_seconds: f64,
}

/// Jobstats' means over the entire run.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobstatsSummary {
    pub gpu_count: u32,
    /// The number of GPUs with a mean utilization above zero.
    pub used_count: u32,
    pub mean_utilization: f64,
}

impl GpuSamples {
    pub fn new(utilization: u32, at: Timestamp) -> Self {
        Self {
            count: 1,
            max_utilization: utilization,
            idle_count: u32::from(utilization == 0),
            idle_since: at,
            first_at: at,
            last_at: at,
            utilization_seconds: 0.0,
        }
    }

    /// Appends `self` to `earlier` if it is a single later sample. Otherwise one of them already contains the other.
    fn merge_with(self, earlier: Self) -> Self {
        if self.count > 1 || self.last_at <= earlier.last_at {
            return if self.count > earlier.count { self } else { earlier };
        }
        let is_still_idle = self.idle_count > 0 && earlier.idle_count > 0;
        let interval = (self.last_at - earlier.last_at).as_f64();
        Self {
            count: earlier.count + 1,
            max_utilization: earlier.max_utilization.max(self.max_utilization),
            idle_count: if is_still_idle { earlier.idle_count + 1 } else { self.idle_count },
            idle_since: if is_still_idle { earlier.idle_since } else { self.last_at },
            first_at: earlier.first_at,
            last_at: self.last_at,
            utilization_seconds: earlier.utilization_seconds + f64::from(self.max_utilization) * interval,
        }
    }
}

impl GpuUsage {
    /// Adds what `earlier`, another record of the same run, shows.
    pub fn merge_from(&mut self, earlier: &Self) {
        self.peak_utilization = self.peak_utilization.max(earlier.peak_utilization);
        self.peak_memory = self.peak_memory.max(earlier.peak_memory);
        self.samples = match (self.samples, earlier.samples) {
            (Some(samples), Some(earlier)) => Some(samples.merge_with(earlier)),
            (samples, earlier) => samples.or(earlier),
        };
        self.jobstats = self.jobstats.or(earlier.jobstats);
        self.is_measured |= earlier.is_measured;
    }

    /// Whether Slurm has reported a utilization above zero.
    pub fn has_utilization(&self) -> bool {
        self.peak_utilization > Some(0) || self.samples.is_some_and(|samples| samples.max_utilization > 0)
    }

    fn is_reliable(&self) -> bool {
        self.is_measured || self.has_utilization()
    }

    fn get_reliable_samples(&self) -> Option<GpuSamples> {
        self.samples.filter(|samples| self.is_reliable() && samples.count >= MIN_SAMPLE_COUNT)
    }
}

impl Job {
    pub fn has_gpus(&self) -> bool {
        self.allocation.gpus > Some(0)
    }

    /// Returns the time between the first and the last of the latest idle samples: zero if the GPUs are in use.
    pub fn get_gpu_idle_time(&self) -> Option<Seconds> {
        let samples = self.usage.gpu.as_ref()?.get_reliable_samples()?;
        match samples.idle_count {
            0 => Some(Seconds::ZERO),
            1..MIN_SAMPLE_COUNT => None,
            _ => Some(samples.last_at - samples.idle_since),
        }
    }

    /// Returns the peak utilization from accounting, if it is a measurement that covers all the job's nodes.
    pub fn get_gpu_peak_utilization(&self) -> Option<u32> {
        let usage = self.usage.gpu.as_ref()?;
        let covers_all_nodes = !self.is_multi_node() || self.usage.measured_node_count >= self.allocation.node_count;
        let sampled = usage.samples.map_or(0, |samples| samples.max_utilization);
        (self.has_gpus() && usage.is_reliable() && covers_all_nodes).then_some(usage.peak_utilization?.max(sampled))
    }

    /// Returns the mean used fraction of its GPUs, from 0 to 1. Accounting's peaks give one only if they are zero.
    pub fn get_gpu_efficiency(&self) -> Option<f64> {
        let usage = self.usage.gpu.as_ref()?;
        let (mean_utilization, gpu_count) = if let Some(jobstats) = usage.jobstats {
            (jobstats.mean_utilization, jobstats.gpu_count)
        } else if self.get_gpu_peak_utilization() == Some(0) {
            return Some(0.0);
        } else {
            let samples = usage.get_reliable_samples()?;
            let sampled_time = samples.last_at - samples.first_at;
            // The samples of a small part of the run are not representative.
            if sampled_time * 2 < self.times.run_time? {
                return None;
            }
            (samples.utilization_seconds / sampled_time.as_f64(), self.allocation.gpus?)
        };
        (gpu_count > 0).then(|| (mean_utilization / f64::from(gpu_count) / f64::from(FULL_UTILIZATION)).min(1.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns a job with two GPUs and one sample a minute.
    fn create_sampled_job(utilizations: &[u32], is_measured: bool) -> Job {
        let mut usage = GpuUsage { is_measured, ..GpuUsage::default() };
        for (minute, &utilization) in (0..).zip(utilizations) {
            let sample = GpuSamples::new(utilization, Timestamp::from_unix(minute * 60));
            // A repeated snapshot must change nothing.
            for _ in 0..2 {
                let earlier = std::mem::replace(&mut usage, GpuUsage { samples: Some(sample), ..GpuUsage::default() });
                usage.merge_from(&earlier);
            }
        }
        let mut job = Job::default();
        job.allocation.gpus = Some(2);
        job.times.run_time = Some(Seconds::minutes(5));
        job.usage.gpu = Some(Box::new(usage));
        job
    }

    #[test]
    fn idle_time_needs_three_consecutive_measured_zeros() {
        let get_idle_time = |samples: &[u32], is_measured| create_sampled_job(samples, is_measured).get_gpu_idle_time();
        assert_eq!(get_idle_time(&[0, 0, 0], true), Some(Seconds(120)));
        assert_eq!(get_idle_time(&[0, 0, 0], false), None);
        assert_eq!(get_idle_time(&[0, 90, 0, 0, 0, 0], false), Some(Seconds(180)));
        assert_eq!(get_idle_time(&[0, 0, 90, 0, 0], true), None);
        assert_eq!(get_idle_time(&[0, 0, 0, 90], true), Some(Seconds::ZERO));
    }

    #[test]
    fn efficiency_needs_samples_of_half_the_run() {
        assert_eq!(create_sampled_job(&[0, 200, 100, 100, 0], false).get_gpu_efficiency(), Some(0.5));
        assert_eq!(create_sampled_job(&[200, 200, 200], false).get_gpu_efficiency(), None);
    }
}
