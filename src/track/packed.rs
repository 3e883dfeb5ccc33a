//! A compact encoding of jobs, for memory only. A [`Job`] takes about 1,100 bytes with its texts, and a tenth of that packed.

use crate::model::{Allocation, Job, JobFiles, JobOutcome, JobTimes, ResourceUsage, Submission};
use serde::{Serialize, de::DeserializeOwned};

/// The size of the encoded jobs that are compressed together.
const CHUNK_BYTES: usize = 128 << 10;

/// A positional encoding. The model's own serde form omits missing fields, so postcard cannot read it.
pub(super) trait Pack {
    fn write_fields(&self, output: &mut Vec<u8>);
    fn read_fields(input: &mut &[u8]) -> Self;
}

/// Implements [`Pack`]. A `plain` field's type must serialize all its own fields; `json` takes any type, more slowly.
/// A new field does not compile until it is listed.
macro_rules! impl_pack {
    ($type:ident, plain: [$($plain:ident),*] $(, json: [$($json:ident),*])? $(, nested: [$($nested:ident),*])?) => {
        impl $crate::track::packed::Pack for $type {
            fn write_fields(&self, output: &mut Vec<u8>) {
                $($crate::track::packed::write_plain(&self.$plain, output);)*
                $($($crate::track::packed::write_json(&self.$json, output);)*)?
                $($($crate::track::packed::Pack::write_fields(&self.$nested, output);)*)?
            }

            fn read_fields(input: &mut &[u8]) -> Self {
                Self {
                    $($plain: $crate::track::packed::read_plain(input),)*
                    $($($json: $crate::track::packed::read_json(input),)*)?
                    $($($nested: $crate::track::packed::Pack::read_fields(input),)*)?
                }
            }
        }
    };
}
pub(super) use impl_pack;

impl_pack!(Job,
    plain: [
        cluster, id, array_job_id, array_task_id, is_single_task_query, het_job_id, name, user, uid, state, reason,
        restarts, mail, trust, request, extra
    ],
    json: [components, queue_facts],
    nested: [submission, files, outcome, times, allocation, usage]);
impl_pack!(Submission,
    plain: [name_at_start, account, partition, qos, comment, command, dependency, kill_on_invalid_dependency, batch, cron]);
impl_pack!(JobFiles, plain: [work_dir, stdout, stderr, silent_for, crash_cause, log_status]);
impl_pack!(JobOutcome,
    plain: [exit, exit_may_be_cut, derived_exit, previous_exit, cancelled_by, superseded, requeued_as, failed_node]);
impl_pack!(JobTimes, plain: [submit, eligible, start, end, run_time, time_limit, utc_offset]);
impl_pack!(Allocation, plain: [nodes, batch_host, node_count, task_count, cpus, gpus, gpu_type, memory]);
impl_pack!(ResourceUsage,
    plain: [peak_memory, peak_memory_is_upper_bound, node_peak_memory, measured_node_count, sampled_memory, cpu_time],
    json: [gpu]);

pub(super) fn write_plain(value: &impl Serialize, output: &mut Vec<u8>) {
    postcard::to_extend(value, output).expect("a plain field has a known length");
}

pub(super) fn read_plain<T: DeserializeOwned>(input: &mut &[u8]) -> T {
    let (value, rest) = postcard::take_from_bytes(input).expect("`write_plain` wrote the input");
    *input = rest;
    value
}

pub(super) fn write_json(value: &Option<impl Serialize>, output: &mut Vec<u8>) {
    let json = value.as_ref().map(|value| serde_json::to_string(value).expect("the store holds this type as JSON too"));
    write_plain(&json, output);
}

pub(super) fn read_json<T: DeserializeOwned>(input: &mut &[u8]) -> Option<T> {
    read_plain::<Option<String>>(input).map(|json| serde_json::from_str(&json).expect("`write_json` wrote the input"))
}

/// A list of jobs that can only be appended to, and then read once.
#[derive(Default)]
pub struct PackedJobs {
    compressed_chunks: Vec<Box<[u8]>>,
    last_chunk: Vec<u8>,
}

impl PackedJobs {
    pub fn push(&mut self, job: &Job) {
        job.write_fields(&mut self.last_chunk);
        if self.last_chunk.len() >= CHUNK_BYTES {
            self.compressed_chunks.push(lz4_flex::block::compress_prepend_size(&self.last_chunk).as_slice().into());
            self.last_chunk.clear();
        }
    }

    /// Returns the jobs in order, a few hundred at a time. Each chunk is freed as it is read.
    pub fn into_chunks(self) -> impl Iterator<Item = Vec<Job>> {
        let decompress =
            |chunk: Box<[u8]>| lz4_flex::block::decompress_size_prepended(&chunk).expect("`push` wrote the chunk");
        let chunks = self.compressed_chunks.into_iter().map(decompress).chain([self.last_chunk]);
        chunks.filter(|chunk| !chunk.is_empty()).map(|chunk| {
            let mut input = chunk.as_slice();
            std::iter::from_fn(|| (!input.is_empty()).then(|| Job::read_fields(&mut input))).collect()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Cause, Exit, LogStatus, Mail, PendingRequest, QueueFacts, QueuePosition, State};

    #[test]
    fn jobs_are_read_back_unchanged_and_in_order() {
        let position = Some(QueuePosition { partition: "main".into(), ahead_count: 3 });
        let mut job = Job {
            state: State::Other("NEW_STATE".into()),
            mail: Some(Mail::default()),
            request: Some(Box::new(PendingRequest { tres: vec![("cpu".into(), 4)], ..PendingRequest::default() })),
            extra: Some(vec![("Key".into(), "välue\n".into())]),
            components: Some(vec![Job::default()]),
            queue_facts: Some(Box::new(QueueFacts { position, ..QueueFacts::default() })),
            ..Job::default()
        };
        job.files.crash_cause = Some(Cause::Unknown);
        job.files.log_status = Some(LogStatus::NotFound);
        job.outcome.exit = Some(Exit::default());
        job.usage.gpu = Some(Box::default());
        let jobs: Vec<_> = (0..5000).map(|id| Job { id: id.to_string().into(), ..job.clone() }).collect();
        let mut packed = PackedJobs::default();
        for job in &jobs {
            packed.push(job);
        }
        let chunks: Vec<_> = packed.into_chunks().collect();
        assert!(chunks.len() > 1);
        assert_eq!(chunks.concat(), jobs);
    }
}
