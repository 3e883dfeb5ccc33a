//! Builds a job from its values. Each of Slurm's commands has its own names for the same fields.

use super::values::{self, MIB};
use crate::model::{Exit, Job, Mail, MailTypes, Seconds, State, Text, Timestamp, indices};
use jiff::tz::TimeZone;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    Id,
    ArrayJob,
    ArrayTask,
    HetJob,
    Name,
    User,
    Account,
    Partition,
    Qos,
    State,
    Reason,
    Dependency,
    KillOnInvalidDependency,
    Restarts,
    Batch,
    Cron,
    Exit,
    DerivedExit,
    RunTime,
    RunSeconds,
    TimeLimit,
    LimitMinutes,
    CpuTime,
    Submit,
    Eligible,
    Start,
    End,
    LastSchedEval,
    Nodes,
    BatchHost,
    FailedNode,
    NodeCount,
    Cpus,
    Tasks,
    RequestedTres,
    AllocatedTres,
    NodeMemory,
    CpuMemory,
    /// sacct's `ReqMem`: the whole job's, or with `n` or `c` after it, each node's or CPU's.
    RequestedMemory,
    NodeGres,
    JobGres,
    Command,
    WorkDir,
    Comment,
    AdminComment,
    StdErr,
    StdOut,
    MailUser,
    MailType,
}

pub struct JobBuilder<'a> {
    pub job: Job,
    pub last_sched_eval: Option<Timestamp>,
    zone: &'a TimeZone,
    has_allocated_tres: bool,
    node_memory: Option<u64>,
    cpu_memory: Option<u64>,
    node_gpus: u32,
    mail_user: Option<Text>,
    mail_types: Option<MailTypes>,
}

impl<'a> JobBuilder<'a> {
    pub fn new(zone: &'a TimeZone) -> Self {
        let job = Job { state: State::UNKNOWN, ..Job::default() };
        Self {
            job,
            last_sched_eval: None,
            zone,
            has_allocated_tres: false,
            node_memory: None,
            cpu_memory: None,
            node_gpus: 0,
            mail_user: None,
            mail_types: None,
        }
    }

    pub fn set_field(&mut self, field: Field, value: &str) {
        if matches!(value, "" | "(null)" | "N/A") {
            return;
        }
        let job = &mut self.job;
        let to_text = || Some(Text::from(value));
        let parse_time = || values::parse_time(value, self.zone);
        let parse_flag = || Some(!matches!(value, "0" | "No" | "false"));
        let parse_first_number = || value.split('-').next()?.parse().ok();
        // Slurm 22.05 and older JSON give a wait status.
        let parse_exit = || values::parse_exit(value).or_else(|| value.parse().ok().map(Exit::from_wait_status));
        match field {
            Field::Id => job.id = value.into(),
            Field::ArrayJob => job.array_job_id = to_text(),
            Field::ArrayTask => job.array_task_id = indices::decode_bitmap(value).map(Text::from).or_else(to_text),
            Field::HetJob => job.het_job_id = to_text().filter(|id| id != "0"),
            Field::Name => job.name = to_text(),
            Field::User => {
                // A redacted name, such as `****`, identifies nobody.
                let is_name = |name: &&str| name.chars().any(|c| c != '*');
                job.user = value.split('(').next().filter(is_name).map(Text::from);
            }
            Field::Account => job.submission.account = to_text(),
            Field::Partition => job.submission.partition = to_text(),
            Field::Qos => job.submission.qos = to_text(),
            Field::State => {
                let (state, by) =
                    value.split_once(" by ").map_or((value, None), |(state, by)| (state, Some(by.into())));
                job.state = State::parse(state);
                job.outcome.cancelled_by = by;
            }
            Field::Reason => {
                job.reason = (value != "None").then(|| value.chars().map(|c| if c == ' ' { '_' } else { c }).collect())
            }
            Field::Dependency => job.submission.dependency = to_text(),
            Field::KillOnInvalidDependency => job.submission.kill_on_invalid_dependency = parse_flag(),
            Field::Restarts => job.restarts = value.parse().ok(),
            Field::Batch => job.submission.batch = parse_flag(),
            Field::Cron => job.submission.cron = parse_flag(),
            Field::Exit => job.outcome.exit = parse_exit(),
            Field::DerivedExit => job.outcome.derived_exit = parse_exit(),
            Field::RunTime => job.times.run_time = values::parse_slurm_duration(value),
            Field::RunSeconds => job.times.run_time = value.parse::<u32>().ok().map(|seconds| Seconds(seconds.into())),
            Field::TimeLimit => job.times.time_limit = values::parse_slurm_duration(value),
            // The two largest values stand for "not set" and "unlimited".
            Field::LimitMinutes => {
                job.times.time_limit = value
                    .parse()
                    .ok()
                    .filter(|minutes: &u32| (1..u32::MAX - 1).contains(minutes))
                    .map(|minutes| Seconds::minutes(minutes.into()))
            }
            Field::CpuTime => {
                // Zero means "not measured", so a fraction of a second counts as one.
                let is_measured = value.bytes().any(|digit| matches!(digit, b'1'..=b'9'));
                job.usage.cpu_time =
                    values::parse_slurm_duration(value).map(|seconds| seconds.max(Seconds(is_measured.into())));
            }
            Field::Submit => job.times.submit = parse_time(),
            Field::Eligible => job.times.eligible = parse_time(),
            Field::Start => job.times.start = parse_time(),
            Field::End => job.times.end = parse_time(),
            Field::LastSchedEval => self.last_sched_eval = parse_time(),
            Field::Nodes => job.allocation.nodes = to_text().filter(|nodes| nodes != "None assigned"),
            Field::BatchHost => job.allocation.batch_host = to_text().filter(|host| host != "n/a"),
            Field::FailedNode => job.outcome.failed_node = to_text(),
            Field::NodeCount => job.allocation.node_count = parse_first_number(),
            Field::Cpus => job.allocation.cpus = parse_first_number(),
            Field::Tasks => job.allocation.task_count = parse_first_number(),
            Field::RequestedTres if self.has_allocated_tres => {}
            Field::RequestedTres | Field::AllocatedTres => {
                let tres = values::parse_tres(value);
                self.has_allocated_tres = field == Field::AllocatedTres;
                job.allocation.cpus = tres.cpus.or(job.allocation.cpus);
                job.allocation.node_count = tres.nodes.or(job.allocation.node_count);
                job.allocation.memory = tres.memory.or(job.allocation.memory);
                job.allocation.gpus = job.allocation.gpus.max(Some(tres.gpus));
                job.allocation.gpu_type = values::parse_gpu_type(value).map(Text::from);
            }
            Field::NodeMemory => self.node_memory = values::parse_size(value, MIB),
            Field::CpuMemory => self.cpu_memory = values::parse_size(value, MIB),
            Field::RequestedMemory => match (value.strip_suffix('n'), value.strip_suffix('c')) {
                (Some(each), _) => self.set_field(Field::NodeMemory, each),
                (_, Some(each)) => self.set_field(Field::CpuMemory, each),
                _ => job.allocation.memory = job.allocation.memory.or(values::parse_size(value, MIB)),
            },
            Field::NodeGres => self.node_gpus = values::parse_gpu_count(value),
            Field::JobGres => job.allocation.gpus = job.allocation.gpus.max(Some(values::parse_gpu_count(value))),
            Field::Command => job.submission.command = to_text(),
            Field::WorkDir => job.files.work_dir = to_text(),
            Field::Comment => job.submission.comment = to_text(),
            Field::AdminComment => job.usage.gpu = super::jobstats::parse_gpu_usage(value).map(Box::new),
            Field::StdErr => job.files.stderr = to_text(),
            Field::StdOut => job.files.stdout = to_text(),
            Field::MailUser => self.mail_user = to_text(),
            Field::MailType => self.mail_types = Some(MailTypes::parse(value.split(','))),
        }
    }

    pub fn into_job(self) -> Job {
        let mut job = self.job;
        // squeue and JSON give every job an array id.
        if job.array_task_id.is_none() || job.array_job_id.as_deref().is_none_or(|id| id == "0") {
            job.array_job_id = None;
            job.array_task_id = None;
        }
        let nodes = job.allocation.node_count.unwrap_or(1).max(1);
        let scale_by_nodes = || self.node_memory?.checked_mul(nodes.into());
        let scale_by_cpus = || self.cpu_memory?.checked_mul(job.allocation.cpus?.max(1).into());
        job.allocation.memory = job.allocation.memory.or_else(scale_by_nodes).or_else(scale_by_cpus);
        // Some sites leave GPUs out of their TRES lists.
        if self.node_gpus > 0 && job.allocation.gpus.unwrap_or(0) == 0 {
            job.allocation.gpus = Some(self.node_gpus.saturating_mul(nodes));
        }
        // An address with no types after it may be truncated.
        job.mail = self.mail_types.map(|types| Mail { user: self.mail_user, types, confirmed: false });
        let reference_time =
            job.times.start.or(job.times.submit).and_then(|time| jiff::Timestamp::from_second(time.as_unix()).ok());
        job.times.utc_offset = reference_time.map_or(0, |time| self.zone.to_offset(time).seconds());
        job
    }
}
