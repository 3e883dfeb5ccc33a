//! Slurm's values, index and node lists and path patterns, and the values of rules.
#![no_main]

use jobherald::testing::{
    Causes, Comparison, CountUnit, DurationUnit, Glob, Job, Pattern, Percentage, PositiveDuration, QuietHours,
    Schedule, SignalUnit, compress_indices, count_indices, expand_indices, expand_node_list, format_duration,
    format_size, values,
};
use jobherald_fuzz::{CONTEXT, NOW};

libfuzzer_sys::fuzz_target!(|input: &str| {
    let zone = &CONTEXT.config.zone;
    let _ = values::parse_slurm_duration(input).map(format_duration);
    let _ = values::parse_size(input, values::MIB).map(format_size);
    let _ = values::parse_time(input, zone);
    let _ = values::parse_exit(input);
    let _ = values::parse_tres(input);
    let _ = values::parse_gpu_count(input);
    expand_node_list(input);

    let mut tasks: Vec<_> = expand_indices(input).take(1000).collect();
    assert_eq!(tasks.len(), count_indices(input).min(1000));
    let compressed = compress_indices(tasks.clone());
    tasks.sort_unstable();
    tasks.dedup();
    assert_eq!(expand_indices(&compressed).collect::<Vec<_>>(), tasks);

    Job { name: Some(input.into()), array_task_id: Some(input.into()), ..Job::default() }.list_path_candidates(input);
    Pattern::new(input.as_ref()).matches_path("/spool/capture.txt".as_ref());

    assert!(input.parse::<Glob>().ok().is_none_or(|glob| glob.matches("other") | glob.matches(input)));
    let _ = input.parse::<Causes>();
    let _ = input.parse::<PositiveDuration>();
    let _ = input.parse::<Comparison<CountUnit>>();
    let _ = input.parse::<Comparison<SignalUnit>>();
    let _ = input.parse::<Comparison<DurationUnit>>();
    let _ = input.parse::<Comparison<Percentage>>();
    if let Ok(schedule) = input.parse::<Schedule>() {
        assert!(schedule.get_next_due(NOW, zone) > NOW);
        assert_eq!(schedule.to_string().parse().ok(), Some(schedule));
    }
    let end = input.parse::<QuietHours>().ok().and_then(|hours| hours.get_end_time(NOW, zone));
    assert!(end.is_none_or(|end| end > NOW));
});
