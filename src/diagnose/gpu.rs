//! Determines whether a job that has ended left GPUs unused.

use crate::model::{FULL_UTILIZATION, Job};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GpuWaste {
    /// `held_memory` is the GPU memory that Slurm attributed to its processes.
    NeverUsed { gpu_count: u32, held_memory: Option<u64> },
    /// Jobstats measured each GPU.
    SomeUnused { used_count: u32, gpu_count: u32 },
    /// Accounting has only the sum over the GPUs, which fits on `needed_count` of them.
    LowPeak { peak_utilization: u32, needed_count: u32, gpu_count: u32 },
}

pub fn find_gpu_waste(job: &Job) -> Option<GpuWaste> {
    let usage = job.usage.gpu.as_ref()?;
    if let Some(jobstats) = usage.jobstats {
        let gpu_count = jobstats.gpu_count;
        return match jobstats.used_count {
            _ if job.allocation.gpus > Some(gpu_count) => None,
            // Jobstats' memory includes the driver's own.
            0 => Some(GpuWaste::NeverUsed { gpu_count, held_memory: None }),
            used_count => (used_count < gpu_count).then_some(GpuWaste::SomeUnused { used_count, gpu_count }),
        };
    }
    let gpu_count = job.allocation.gpus?;
    let peak_utilization = job.get_gpu_peak_utilization()?;
    match peak_utilization.div_ceil(FULL_UTILIZATION) {
        0 => Some(GpuWaste::NeverUsed { gpu_count, held_memory: usage.peak_memory }),
        needed_count => {
            (needed_count <= gpu_count / 2).then_some(GpuWaste::LowPeak { peak_utilization, needed_count, gpu_count })
        }
    }
}
