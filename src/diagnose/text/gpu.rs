//! Text for idle and unused GPUs.

use super::{create_text, format_command, write_log_hint};
use crate::diagnose::gpu::GpuWaste;
use crate::model::{DiagnosisText, FULL_UTILIZATION, Job};
use crate::util::text::{format_duration, format_size};

pub fn describe_idle_gpus(job: &Job) -> DiagnosisText {
    let samples = job.usage.gpu.as_ref().and_then(|usage| usage.samples);
    create_text(
        format!(
            "It has left its {} idle for {}. Slurm's last {} samples all show 0% utilization.",
            format_gpus(job.allocation.gpus.unwrap_or(1)),
            format_duration(job.get_gpu_idle_time().unwrap_or_default()),
            samples.map_or(0, |samples| samples.idle_count)
        ),
        format!(
            "{} If it is stuck or cannot use a GPU, stop it with {}.",
            write_log_hint(job, "what it is doing"),
            format_command("scancel ", job)
        ),
    )
}

pub fn describe_gpu_waste(waste: GpuWaste) -> String {
    match waste {
        GpuWaste::NeverUsed { gpu_count, held_memory: None } => format!(
            "It never used its {}: every sample shows 0% utilization. Check that the program is built and configured for GPUs, or ask for none.",
            format_gpus(gpu_count)
        ),
        GpuWaste::NeverUsed { gpu_count, held_memory: Some(bytes) } => format!(
            "It never used its {} for computation: it held {} of GPU memory, but every sample shows 0% utilization.",
            format_gpus(gpu_count),
            format_size(bytes)
        ),
        GpuWaste::SomeUnused { used_count, gpu_count } => format!(
            "It used {used_count} of {gpu_count} GPUs. Ask for {used_count}, or check that the program is configured to use them all."
        ),
        GpuWaste::LowPeak { peak_utilization, needed_count, gpu_count } => format!(
            "It used {needed_count} of {gpu_count} GPUs, or more of them lightly: their total utilization peaked at {peak_utilization}% of {}%. Ask for {needed_count}, or check that the program is configured to use them all.",
            gpu_count.saturating_mul(FULL_UTILIZATION)
        ),
    }
}

fn format_gpus(gpu_count: u32) -> String {
    if gpu_count == 1 { "GPU".into() } else { format!("{gpu_count} GPUs") }
}
