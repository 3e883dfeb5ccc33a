//! Slurm's JSON, from the controller or from accounting, in every version.
//!
//! Sites run different API versions, so a value is read by its type: a number may be bare or wrapped
//! in `{set, infinite, number}`, and a state may be a word or a list.

use super::accounting::{self, Step};
use super::fields::{Field, JobBuilder};
use super::usage::GpuReading;
use super::{Item, JsonError};
use crate::model::{Exit, Job, Phase, Seconds, Snapshot, State, Timestamp};
use jiff::tz::TimeZone;
use serde::Deserialize;
use serde_json::{Value, value::RawValue};

/// Where each field may be. A later pointer wins if it has a value.
const JSON_POINTERS: [(&str, Field); 51] = [
    ("/job_id", Field::Id),
    ("/array_job_id", Field::ArrayJob),
    ("/array/job_id", Field::ArrayJob),
    ("/array_task_id", Field::ArrayTask),
    ("/array/task_id", Field::ArrayTask),
    ("/array_task_string", Field::ArrayTask),
    ("/array/task", Field::ArrayTask),
    ("/het_job_id", Field::HetJob),
    ("/het/job_id", Field::HetJob),
    ("/name", Field::Name),
    ("/association/user", Field::User),
    ("/user", Field::User),
    ("/user_name", Field::User),
    ("/account", Field::Account),
    ("/partition", Field::Partition),
    ("/qos", Field::Qos),
    ("/state/reason", Field::Reason),
    ("/state_reason", Field::Reason),
    ("/state_description", Field::Reason),
    ("/dependency", Field::Dependency),
    ("/restart_cnt", Field::Restarts),
    ("/batch_flag", Field::Batch),
    ("/cron", Field::Cron),
    ("/time/elapsed", Field::RunSeconds),
    ("/time_limit", Field::LimitMinutes),
    ("/time/limit", Field::LimitMinutes),
    ("/submit_time", Field::Submit),
    ("/time/submission", Field::Submit),
    ("/eligible_time", Field::Eligible),
    ("/time/eligible", Field::Eligible),
    ("/start_time", Field::Start),
    ("/time/start", Field::Start),
    ("/end_time", Field::End),
    ("/time/end", Field::End),
    ("/last_sched_evaluation", Field::LastSchedEval),
    ("/nodes", Field::Nodes),
    ("/batch_host", Field::BatchHost),
    ("/failed_node", Field::FailedNode),
    ("/tasks", Field::Tasks),
    ("/tres_req_str", Field::RequestedTres),
    ("/tres_alloc_str", Field::AllocatedTres),
    ("/tres_per_node", Field::NodeGres),
    ("/command", Field::Command),
    ("/current_working_directory", Field::WorkDir),
    ("/working_directory", Field::WorkDir),
    ("/comment", Field::Comment),
    ("/comment/job", Field::Comment),
    ("/comment/administrator", Field::AdminComment),
    ("/mail_user", Field::MailUser),
    ("/mail_type", Field::MailType),
    ("/required/CPUs", Field::Cpus),
];

const LOG_KEYS: [([&str; 3], Field); 2] = [
    (["standard_output", "stdout", "stdout_expanded"], Field::StdOut),
    (["standard_error", "stderr", "stderr_expanded"], Field::StdErr),
];

#[derive(Deserialize)]
struct JobsResponse<'a> {
    #[serde(borrow)]
    jobs: Option<Vec<&'a RawValue>>,
    errors: Option<Vec<Value>>,
}

/// The JSON in `text`, below any prompt.
pub fn find_json(text: &str) -> Option<&str> {
    let starts = std::iter::once(0).chain(text.match_indices('\n').map(|(at, _)| at + 1)).take(20);
    starts
        .map(|at| text[at..].trim_start_matches('\u{feff}').trim_start())
        .find(|rest| rest.trim_start_matches('[').trim_start().starts_with('{'))
}

/// Saved text: a reply, a bare list of jobs or one bare job.
pub fn parse_saved(json: &str, zone: &TimeZone) -> Result<Vec<Item>, JsonError> {
    Ok(read_snapshots(json, zone, false)?.into_iter().map(Item::from).collect())
}

/// A reply of slurmrestd, with states as `squeue` would give them. One that reports an error may lack jobs, so it is rejected.
pub fn parse_live(json: &str, zone: &TimeZone) -> Result<Vec<Job>, JsonError> {
    Ok(read_snapshots(json, zone, true)?.into_iter().map(|snapshot| snapshot.job).collect())
}

fn read_snapshots(json: &str, zone: &TimeZone, is_live: bool) -> Result<Vec<Snapshot>, JsonError> {
    // A prompt may follow too.
    let document =
        <&RawValue>::deserialize(&mut serde_json::Deserializer::from_str(json)).map_err(JsonError::Syntax)?;
    let reply = if document.get().starts_with('[') {
        JobsResponse { jobs: serde_json::from_str(document.get()).map_err(JsonError::Syntax)?, errors: None }
    } else {
        serde_json::from_str(document.get()).map_err(JsonError::Syntax)?
    };
    let must_be_complete = is_live || reply.jobs.as_ref().is_none_or(Vec::is_empty);
    if must_be_complete && let Some(error) = reply.errors.iter().flatten().next() {
        let message =
            ["description", "error"].iter().find_map(|key| error[key].as_str().filter(|text| !text.is_empty()));
        return Err(JsonError::Reported(message.unwrap_or("no reason given").into()));
    }
    let mut jobs = Vec::new();
    let mut last_schedule_times = Vec::new();
    let mut is_accounting = false;
    for raw in reply.jobs.unwrap_or_else(|| vec![document]) {
        let value: Value = serde_json::from_str(raw.get()).map_err(JsonError::Syntax)?;
        let mut builder = JobBuilder::new(zone);
        read_fields(&value, &mut builder);
        last_schedule_times.push(builder.last_sched_eval);
        let mut job = builder.into_job();
        if job.id.is_empty() {
            return Err(JsonError::MissingJobId);
        }
        is_accounting = value["state"].is_object();
        if is_accounting {
            read_steps(&value, &mut job);
            // Newer versions give a requeued run as PENDING, with a flag.
            job.outcome.superseded = has_flag(&value["state"]["current"], "REQUEUED").then_some(true);
        } else {
            job.assume_default_log();
            job.times.run_time = compute_run_time(&value, &job);
            let masking_flag =
                ["COMPLETING", "CONFIGURING"].into_iter().find(|flag| has_flag(&value["job_state"], flag));
            if is_live && let Some(flag) = masking_flag {
                job.state = State::parse(flag);
            }
        }
        jobs.push(job);
    }
    if is_accounting {
        accounting::finalize_rows(&mut jobs);
    }
    if is_accounting && is_live {
        for job in &mut jobs {
            accounting::match_controller(job);
        }
    }
    Ok(jobs
        .into_iter()
        .zip(last_schedule_times)
        .map(|(job, last_schedule_times)| Snapshot::from_undated(job, last_schedule_times))
        .collect())
}

/// The run time of an ended or suspended job, excluding the time suspended.
fn compute_run_time(value: &Value, job: &Job) -> Option<Seconds> {
    let before_suspension = read_seconds(&value["pre_sus_time"]).unwrap_or_default();
    let resumed_at =
        read_seconds(&value["suspend_time"]).filter(|&time| time > Seconds::ZERO).map(|time| Timestamp::EPOCH + time);
    match job.state.get_phase() {
        Phase::Ended => Some(before_suspension + (job.times.end? - resumed_at.or(job.times.start)?).max(Seconds::ZERO)),
        Phase::Suspended => Some(before_suspension),
        _ => None,
    }
}

fn read_seconds(value: &Value) -> Option<Seconds> {
    Some(Seconds(u32::try_from(read_number(value)?).ok()?.into()))
}

fn has_flag(list: &Value, start: &str) -> bool {
    list.as_array().into_iter().flatten().filter_map(Value::as_str).any(|word| word.starts_with(start))
}

fn read_fields(value: &Value, builder: &mut JobBuilder) {
    for (pointer, field) in JSON_POINTERS {
        if let Some(text) = value.pointer(pointer).and_then(format_value) {
            builder.set_field(field, &text);
        }
    }
    for (keys, field) in LOG_KEYS {
        for path in keys.iter().filter_map(|key| value[key].as_str()) {
            builder.set_field(field, path);
        }
    }
    for (key, field) in [("requested", Field::RequestedTres), ("allocated", Field::AllocatedTres)] {
        let items = value["tres"][key].as_array().into_iter().flatten().filter_map(|item| {
            let name = item["name"]
                .as_str()
                .filter(|name| !name.is_empty())
                .map_or_else(String::new, |name| format!("/{name}"));
            Some(format!("{}{name}={}", item["type"].as_str()?, read_number(&item["count"])?))
        });
        builder.set_field(field, &items.collect::<Vec<_>>().join(","));
    }
    let job = &mut builder.job;
    job.state = read_state(value.get("job_state").or(value["state"].get("current")).unwrap_or(&value["state"]));
    job.submission.kill_on_invalid_dependency = has_flag(&value["flags"], "KILL_INV").then_some(true);
    job.submission.cron = job.submission.cron.or(has_flag(&value["flags"], "CRON_JOB").then_some(true));
    if job.user.is_none() {
        job.uid = read_number(&value["user_id"]).and_then(|uid| uid.try_into().ok());
    }
    job.outcome.exit = read_exit(&value["exit_code"]);
    job.outcome.derived_exit = read_exit(&value["derived_exit_code"]);
    job.outcome.cancelled_by = value["kill_request_user"]
        .as_str()
        .filter(|by| job.state == State::Cancelled && !by.is_empty())
        .map(Into::into);
    job.usage.cpu_time = read_seconds(&value["time"]["total"]["seconds"]);
}

fn read_steps(value: &Value, job: &mut Job) {
    for step in value["steps"].as_array().into_iter().flatten() {
        let id = &step["step"]["id"];
        let is_step = |name: &str| id.as_str().or(id["step_id"].as_str()).is_some_and(|id| id.ends_with(name));
        let read_tres = |statistic: &str, key: &str, name: &str| {
            let items = step["tres"]["requested"][statistic].as_array().into_iter().flatten();
            items.filter(|item| item[key] == name).find_map(|item| read_number(&item["count"]))
        };
        let is_size = |bytes: &u64| (1..1 << 60).contains(bytes);
        let read_memory = |statistic: &str| read_tres(statistic, "type", "mem").filter(is_size);
        if let Some(utilization) = read_tres("total", "name", "gpuutil")
            && let Some(reading) = GpuReading::new(utilization, read_tres("total", "name", "gpumem").filter(is_size))
        {
            reading.add_peak_to(job);
        }
        let read_count = |key: &str| u32::try_from(read_number(&step[key]["count"])?).ok().filter(|&count| count > 0);
        if !is_step("extern") {
            let step = Step {
                is_batch: is_step("batch"),
                state: read_state(&step["state"]),
                exit: read_exit(&step["exit_code"]),
                total_memory: read_memory("total"),
                task_memory: read_memory("max"),
                task_count: read_count("tasks"),
                node_count: read_count("nodes"),
            };
            accounting::add_step(job, step);
        }
    }
}

fn read_number(value: &Value) -> Option<u64> {
    let bare = if value["set"] == true && value["infinite"] != true { &value["number"] } else { value };
    // Some tools that pass JSON on write 60 as 60.0.
    bare.as_u64().or(bare.as_f64().filter(|number| *number >= 0.0).map(|number| number as u64))
}

fn format_value(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Bool(flag) => Some(flag.to_string()),
        Value::Array(words) => Some(words.iter().filter_map(Value::as_str).collect::<Vec<_>>().join(",")),
        _ => read_number(value).map(|number| number.to_string()),
    }
}

/// The base state, which a list gives first.
fn read_state(value: &Value) -> State {
    value.as_str().or(value[0].as_str()).map_or(State::UNKNOWN, State::parse)
}

fn read_exit(value: &Value) -> Option<Exit> {
    if let Some(status) = read_number(value) {
        return u32::try_from(status).ok().filter(|&status| status <= 0xffff).map(Exit::from_wait_status);
    }
    let signal = read_number(&value["signal"]["id"]).or(read_number(&value["signal"]["signal_id"])).unwrap_or(0);
    let return_code = value.get("return_code")?;
    let code = if signal == 0 { read_number(return_code).unwrap_or(0) } else { 0 };
    // Some versions give a wait status here too.
    if code > 0xff {
        return read_exit(&code.into());
    }
    Some(Exit { code: code.try_into().ok()?, signal: signal.try_into().ok()? })
}
