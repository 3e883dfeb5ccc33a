//! The usage of steps: `TRESUsageInTot`, and the output of `sstat`.

use super::values;
use crate::model::{FULL_UTILIZATION, GpuSamples, GpuUsage, Job, Text, Timestamp};
use foldhash::HashMap;

/// The columns requested from `sstat`.
pub const SSTAT_COLUMNS: &str = "JobID,MaxRSS,NTasks,TRESUsageInTot";
/// Unsupported GPUs report huge values.
const MAX_UTILIZATION: u32 = 100_000 * FULL_UTILIZATION;

/// One step's `gres/gpuutil` and `gres/gpumem`: the latest sample in `sstat`, and the peak in `sacct`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GpuReading {
    utilization: u32,
    memory: Option<u64>,
}

impl GpuReading {
    pub(super) fn new(utilization: u64, memory: Option<u64>) -> Option<Self> {
        Some(Self { utilization: utilization.try_into().ok().filter(|&value| value <= MAX_UTILIZATION)?, memory })
    }

    pub(super) fn parse(total_usage: &str) -> Option<Self> {
        let memory = find_value(total_usage, "gres/gpumem").and_then(|size| values::parse_size(size, 1));
        Self::new(find_value(total_usage, "gres/gpuutil")?.parse().ok()?, memory)
    }

    /// Adds a step of an accounting row to its `job`.
    pub(super) fn add_peak_to(self, job: &mut Job) {
        if job.allocation.gpus == Some(0) {
            return;
        }
        let usage = job.usage.gpu.get_or_insert_default();
        usage.peak_utilization = Some(usage.peak_utilization.unwrap_or(0).saturating_add(self.utilization));
        usage.peak_memory = usage.peak_memory.max(self.memory);
    }
}

/// What `sstat` shows of one job.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct UsageSample {
    /// Of its largest step.
    pub memory: Option<u64>,
    /// The sum over its steps.
    gpu: Option<GpuReading>,
    /// See [`super::sacct::counts_only_last_gpu`].
    pub counts_only_last_gpu: bool,
}

impl UsageSample {
    pub fn apply_to(self, job: &mut Job, at: Timestamp) {
        job.usage.sampled_memory = self.memory;
        let is_partial = self.counts_only_last_gpu && job.allocation.gpus > Some(1);
        if let Some(reading) = self.gpu
            && job.has_gpus()
            && !is_partial
        {
            let samples = Some(GpuSamples::new(reading.utilization, at));
            job.usage.gpu = Some(Box::new(GpuUsage { samples, peak_memory: reading.memory, ..GpuUsage::default() }));
        }
    }
}

/// Parses `sstat --parsable2`. The keys are Slurm's raw job ids.
pub fn parse_sstat(text: &str) -> HashMap<Text, UsageSample> {
    let mut samples = HashMap::<Text, UsageSample>::default();
    for line in text.lines() {
        let [step, largest_task, task_count, total_usage] = line.split('|').collect::<Vec<_>>()[..] else { continue };
        let Some((id, _)) = step.split_once('.') else { continue };
        let sample = samples.entry(id.into()).or_default();
        sample.memory = sample.memory.max(compute_step_memory(largest_task, task_count.parse().ok(), total_usage));
        if let Some(reading) = GpuReading::parse(total_usage) {
            let total = sample.gpu.get_or_insert(GpuReading { utilization: 0, memory: None });
            total.utilization = total.utilization.saturating_add(reading.utilization);
            total.memory = total.memory.into_iter().chain(reading.memory).reduce(u64::saturating_add);
        }
    }
    samples
}

fn find_value<'a>(tres_list: &'a str, name: &str) -> Option<&'a str> {
    tres_list.split(',').find_map(|item| item.strip_prefix(name)?.strip_prefix('='))
}

pub(super) fn parse_total_memory(total_usage: &str) -> Option<u64> {
    values::parse_size(find_value(total_usage, "mem")?, 1)
}

fn compute_step_memory(largest_task: &str, task_count: Option<u32>, total_usage: &str) -> Option<u64> {
    parse_total_memory(total_usage)
        .or_else(|| values::parse_size(largest_task, 1)?.checked_mul(task_count.unwrap_or(1).max(1).into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gpu_readings_are_summed_over_steps() {
        let samples = parse_sstat(
            "7.extern|||energy=0\n7.batch|5|1|gres/gpumem=1M,gres/gpuutil=1,mem=9\n\
             7.0|5|2|gres/gpumem=1024,gres/gpuutil=200\n8.0|5|1|gres/gpuutil=18446744073709551614\n",
        );
        assert_eq!(samples["7"].gpu, Some(GpuReading { utilization: 201, memory: Some((1 << 20) + 1024) }));
        assert_eq!(samples["7"].memory, Some(10));
        assert_eq!(samples["8"].gpu, None);
    }
}
