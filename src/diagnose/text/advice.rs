//! Text for recommendations.

use super::{format_memory_limit, format_percentage};
use crate::diagnose::advice::{MemoryMeasure, Recommendation};
use crate::diagnose::resources::{round_up_memory, round_up_time};
use crate::model::{Advice, Job, Seconds};
use crate::util::sbatch::{format_memory, format_time_limit};
use crate::util::text::{format_duration, format_size, quote_code};

pub fn describe_recommendation(recommendation: &Recommendation, job: &Job) -> Advice {
    let text = match *recommendation {
        Recommendation::MoreMemory { limit, suggested } => format!(
            "Slurm does not know how much more than {} it needs. Try {}.",
            format_memory_limit(limit, job),
            format_memory_option(suggested)
        ),
        Recommendation::EstimatedMemory { requested, suggested } => format!(
            "It tried to allocate {} at once. Try {}, if its partition allows that.",
            format_size(requested),
            format_memory_option(suggested)
        ),
        Recommendation::LessMemory { measure, used, limit, suggested, has_unmeasured_nodes } => format!(
            "{} {} of {}{}. Try {}: smaller jobs start sooner.",
            match measure {
                MemoryMeasure::Peak => "Its memory peaked at",
                MemoryMeasure::PeakUpperBound => "Its memory peaked at no more than",
                MemoryMeasure::LastSample => "The last sample of its memory showed",
            },
            format_size(used),
            format_memory_limit(limit, job),
            if has_unmeasured_nodes { ", on the nodes that Slurm measured" } else { "" },
            format_memory_option(suggested)
        ),
        Recommendation::MoreTime { limit, suggested } => format!(
            "Slurm does not know how much longer than {} it needs. Try {}, if its partition allows that.",
            format_duration(limit),
            format_time_option(suggested)
        ),
        Recommendation::LessTime { run_time, limit, suggested } => format!(
            "It used {} of its time ({} of {}). Try {}: shorter jobs can start sooner.",
            format_percentage(run_time.as_f64() / limit.as_f64()),
            format_duration(run_time),
            format_duration(limit),
            format_time_option(suggested)
        ),
        Recommendation::EstimatedTime { needed, suggested } => format!(
            "At the rate that its log shows, it needs about {} in all. Try {}, if its partition allows that.",
            format_duration(needed),
            format_time_option(suggested)
        ),
        Recommendation::TimeFactor(factor) => {
            format!("At the rate that its log shows, it needs a `--time` about {factor:.1} times as long.")
        }
        Recommendation::FewerNodes { measured_count, node_count } => format!(
            "Slurm recorded usage on at most {measured_count} of its {node_count} nodes at a time. Unless it starts processes on the others without `srun`, ask for fewer nodes."
        ),
        Recommendation::FewerCpus { busy_count, cpu_count, suggested_count } => format!(
            "On average it kept {busy_count:.1} of its {cpu_count} CPUs busy. Ask for {suggested_count}, or check that the program is configured to use them all."
        ),
        Recommendation::FewerGpus(waste) => super::gpu::describe_gpu_waste(waste),
        Recommendation::ExpandPath { ref path, character } => format!(
            "Its log path {} holds a literal `{character}`, which Slurm does not expand in `#SBATCH` lines. Write the full path; `%u` stands for your user name.",
            quote_code(path)
        ),
        Recommendation::CheckResults => {
            "Its log has errors, which it may have recovered from. Check its results.".into()
        }
        Recommendation::ExcludeNode(ref node) => format!(
            "This is probably not your fault: other users' jobs have failed on {} too. Submit it again with {}.",
            quote_code(node),
            quote_code(&format!("--exclude={node}"))
        ),
        Recommendation::SharedError { other_user_count } => format!(
            "Others see this too: jobs of at least {other_user_count} other users have recently failed with the same error, so the cause may be the cluster and not your job."
        ),
        Recommendation::RepeatedFailure { failure_count } => {
            format!("This is the {} failure of this script in a row.", format_ordinal(failure_count))
        }
    };
    Advice { kind: recommendation.to_kind(), text }
}

pub fn write_memory_hint(suggested: u64) -> String {
    format!("Submit it again with {}, or work on the data in chunks.", format_memory_option(suggested))
}

pub fn write_implausible_allocation_hint(requested: u64) -> String {
    format!(
        "More `--mem` is unlikely to help: it tried to allocate {} at once. Correct the size if it is wrong. Otherwise use a sparse structure, or work on the data in chunks.",
        format_size(requested)
    )
}

pub fn write_time_limit_hint(time_limit: Seconds) -> String {
    let option = format_time_option(time_limit);
    format!("Submit it again with {option}, or save checkpoints so that the next job can continue.")
}

fn format_memory_option(bytes_per_node: u64) -> String {
    format!("`--mem={}`", format_memory(round_up_memory(bytes_per_node)))
}

fn format_time_option(time: Seconds) -> String {
    format!("`--time={}`", format_time_limit(round_up_time(time)))
}

fn format_ordinal(number: u32) -> String {
    const WORDS: [&str; 7] = ["third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth"];
    if let 3..=9 = number {
        return WORDS[number as usize - 3].into();
    }
    let suffix = match (number % 10, number % 100) {
        (_, 11..=13) | (0 | 4.., _) => "th",
        (1, _) => "st",
        (2, _) => "nd",
        _ => "rd",
    };
    format!("{number}{suffix}")
}
