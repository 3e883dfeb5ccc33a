//! One record of `scontrol show job`, in any version's layout.
//!
//! Slurm quotes nothing. A value ends at white space or at the next key, except for free text, which ends with its line or,
//! when the record is on one line or was rewrapped, at the next key that Slurm is known to print.

use super::fields::{Field, JobBuilder};
use super::{RecordError, values};
use crate::model::{Phase, Snapshot, State, Text, Trust};
use jiff::tz::TimeZone;
use memchr::{memchr, memmem, memrchr};
use std::borrow::Cow;

/// Bounds the search for the key that follows a value with spaces.
const MAX_WORDS_IN_VALUE: usize = 100;

#[derive(Clone, Copy, PartialEq)]
enum RecordKey {
    Word(Field),
    FreeText(Field),
    Unused,
    UnusedFreeText,
}

macro_rules! keys {
    ($($($name:literal)|+ => $key:expr,)*) => {
        fn classify_key(name: &[u8]) -> Option<RecordKey> {
            match name {
                $($($name)|+ => Some($key),)*
                _ => [$($((&$name[..], $key),)+)*].iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|&(_, key)| key),
            }
        }
    };
}

keys! {
    b"JobId" => RecordKey::Word(Field::Id),
    b"ArrayJobId" => RecordKey::Word(Field::ArrayJob),
    b"ArrayTaskId" => RecordKey::Word(Field::ArrayTask),
    b"HetJobId" | b"PackJobId" => RecordKey::Word(Field::HetJob),
    b"JobName" | b"Name" => RecordKey::FreeText(Field::Name),
    b"UserId" => RecordKey::Word(Field::User),
    b"Account" => RecordKey::Word(Field::Account),
    b"QOS" => RecordKey::Word(Field::Qos),
    b"JobState" => RecordKey::Word(Field::State),
    b"Reason" => RecordKey::Word(Field::Reason),
    b"FailedNode" => RecordKey::Word(Field::FailedNode),
    b"Dependency" => RecordKey::Word(Field::Dependency),
    b"Restarts" => RecordKey::Word(Field::Restarts),
    b"BatchFlag" => RecordKey::Word(Field::Batch),
    b"ExitCode" => RecordKey::Word(Field::Exit),
    b"DerivedExitCode" => RecordKey::Word(Field::DerivedExit),
    b"RunTime" => RecordKey::Word(Field::RunTime),
    b"TimeLimit" => RecordKey::Word(Field::TimeLimit),
    b"SubmitTime" => RecordKey::Word(Field::Submit),
    b"EligibleTime" => RecordKey::Word(Field::Eligible),
    b"StartTime" => RecordKey::Word(Field::Start),
    b"EndTime" => RecordKey::Word(Field::End),
    b"CronJob" => RecordKey::Word(Field::Cron),
    b"LastSchedEval" => RecordKey::Word(Field::LastSchedEval),
    b"Partition" => RecordKey::Word(Field::Partition),
    b"NodeList" => RecordKey::Word(Field::Nodes),
    b"BatchHost" => RecordKey::Word(Field::BatchHost),
    b"NumNodes" => RecordKey::Word(Field::NodeCount),
    b"NumCPUs" => RecordKey::Word(Field::Cpus),
    b"NumTasks" => RecordKey::Word(Field::Tasks),
    b"ReqTRES" => RecordKey::Word(Field::RequestedTres),
    b"AllocTRES" | b"TRES" => RecordKey::Word(Field::AllocatedTres),
    b"MinMemoryNode" => RecordKey::Word(Field::NodeMemory),
    b"MinMemoryCPU" => RecordKey::Word(Field::CpuMemory),
    b"TresPerNode" | b"Gres" => RecordKey::Word(Field::NodeGres),
    b"TresPerJob" => RecordKey::Word(Field::JobGres),
    b"Command" => RecordKey::FreeText(Field::Command),
    b"WorkDir" => RecordKey::FreeText(Field::WorkDir),
    b"Comment" => RecordKey::FreeText(Field::Comment),
    b"StdErr" => RecordKey::FreeText(Field::StdErr),
    b"StdOut" => RecordKey::FreeText(Field::StdOut),
    b"KillOnInvalidDependent" | b"KillOInInvalidDependent" => RecordKey::Word(Field::KillOnInvalidDependency),
    b"MailUser" => RecordKey::Word(Field::MailUser),
    b"MailType" => RecordKey::Word(Field::MailType),
    b"StdIn" | b"SubmitLine" | b"AdminComment" | b"SystemComment" | b"Extra" | b"BurstBuffer" | b"BurstBufferState"
        | b"CrontabSpec" => RecordKey::UnusedFreeText,
    b"ArrayTaskThrottle" | b"HetJobOffset" | b"HetJobIdSet" | b"PackJobOffset" | b"PackJobIdSet" | b"SLUID" | b"GroupId"
        | b"MCS_label" | b"Priority" | b"Nice" | b"WCKey" | b"Requeue" | b"Reboot" | b"TimeMin" | b"AccrueTime"
        | b"ResizeTime" | b"Deadline" | b"PreemptEligibleTime" | b"PreemptTime" | b"SuspendTime" | b"SecsPreSuspend"
        | b"Scheduler" | b"AllocNode:Sid" | b"ReqNodeList" | b"ExcNodeList" | b"SchedNodeList" | b"BatchFeatures"
        | b"StepMgrEnabled" | b"CPUs/Task" | b"ReqB:S:C:T" | b"ReqS:C:T" | b"Socks/Node" | b"NtasksPerN:B:S:C"
        | b"CoreSpec" | b"ThreadSpec" | b"JOB_GRES" | b"Nodes" | b"CPU_IDs" | b"Mem" | b"GRES" | b"GRES_IDX"
        | b"MinCPUsNode" | b"MinMemoryTRES" | b"MinTmpDiskNode" | b"Features" | b"DelayBoot" | b"ClusterFeatures"
        | b"Prefer" | b"Reservation" | b"OverSubscribe" | b"Shared" | b"Exclusive" | b"Contiguous" | b"Licenses"
        | b"LicensesAlloc" | b"Network" | b"SegmentSize" | b"Switches" | b"Power" | b"SICP" | b"GresEnforceBind"
        | b"GresAllowTaskSharing" | b"GresOneTaskPerSharing" | b"SpreadJob" | b"OOMKillStep" | b"CpusPerTres"
        | b"MemPerTres" | b"TresBind" | b"TresFreq" | b"TresPerSocket" | b"TresPerTask" | b"NtasksPerTRES"
        | b"Container" | b"ContainerID" | b"SELinuxContext" | b"ResvPorts" => RecordKey::Unused,
}

/// Whether more input may follow, in which case a record's last word may be truncated.
#[derive(Clone, Copy, PartialEq)]
pub enum InputState {
    Final,
    MayGrow,
}

/// Strips what may precede a line's text: indentation, the marks of a quote or a comment, a byte-order mark, non-breaking spaces.
pub fn strip_margin(line: &[u8]) -> &[u8] {
    let mut rest = line;
    while let [b' ' | b'\t' | b'\r' | b'>' | b'#' | 0, after @ ..]
    | [0xef, 0xbb, 0xbf, after @ ..]
    | [0xc2, 0xa0, after @ ..] = rest
    {
        rest = after;
    }
    rest
}

/// A table, since every key of every record goes through it.
static IS_IN_KEY: [bool; 256] = {
    let (mut table, mut byte) = ([false; 256], 0u8);
    while byte < 128 {
        table[byte as usize] = byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b':' | b'/');
        byte += 1;
    }
    table
};

/// Splits `input` before the first byte that `is_end` accepts.
fn split_before(input: &[u8], is_end: impl Fn(u8) -> bool) -> (&[u8], &[u8]) {
    input.split_at(input.iter().position(|&b| is_end(b)).unwrap_or(input.len()))
}

/// Splits off a leading `Key=`, and returns the key's name and the rest.
fn split_key(input: &[u8]) -> Option<(&[u8], &[u8])> {
    match split_before(input, |b| !IS_IN_KEY[usize::from(b)]) {
        (name @ [_, ..], [b'=', rest @ ..]) => Some((name, rest)),
        _ => None,
    }
}

fn split_word(input: &[u8]) -> (&[u8], &[u8]) {
    split_before(input, |b| b <= b' ')
}

fn split_separator(input: &[u8]) -> (&[u8], &[u8]) {
    split_before(input, |b| b > b' ' && b.is_ascii() && !matches!(b, b'>' | b'#' | b'*'))
}

fn measure_line(input: &[u8]) -> usize {
    memchr(b'\n', input).unwrap_or(input.len())
}

/// Where the user is named: at `UserId=`, or where a site has removed that key, at the start of `GroupId=`'s line.
fn find_user(input: &[u8]) -> Option<usize> {
    let second_line = (measure_line(input) + 1).min(input.len());
    let after = strip_margin(&input[second_line..]);
    if after.starts_with(b"UserId=") {
        return Some(input.len() - after.len());
    }
    let find_keyed = || memmem::find_iter(input, b"UserId=").find(|&at| at > 0 && input[at - 1] <= b' ');
    let find_bare = || {
        let group = second_line + memmem::find(&input[second_line..], b" GroupId=")?;
        Some(input.len() - strip_margin(&input[memrchr(b'\n', &input[..group])? + 1..]).len())
    };
    find_keyed().or_else(find_bare)
}

/// A name may hold anything, line breaks too, so it runs up to the user.
fn split_name(input: &[u8]) -> (&[u8], &[u8]) {
    let Some(user) = find_user(input) else { return input.split_at(measure_line(input)) };
    let last_break = memrchr(b'\n', &input[..user]).filter(|&at| strip_margin(&input[at + 1..user]).is_empty());
    let name = &input[..last_break.unwrap_or(user)];
    // Newer versions put a line of their own between the two.
    let extra_line =
        [&b"SLUID="[..], b"HetJobIdSet=", b"PackJobIdSet="].into_iter().filter_map(|key| memmem::find(name, key)).min();
    let end = extra_line.map_or(name.len(), |at| memrchr(b'\n', &name[..at]).unwrap_or(at));
    (&name[..end], &input[user..])
}

fn split_free_text(input: &[u8], is_one_line: bool) -> (&[u8], &[u8]) {
    let line = &input[..measure_line(input)];
    let is_known_key = |&at: &usize| {
        split_key(&line[at + 1..]).is_some_and(|(name, _)| name[0].is_ascii_uppercase() && classify_key(name).is_some())
    };
    let next_key = || memchr::memchr_iter(b' ', line).find(is_known_key);
    input.split_at(is_one_line.then(next_key).flatten().unwrap_or(line.len()))
}

/// Splits off a value that may contain spaces: it ends at the next key on its line, or with the line.
fn split_at_next_key(input: &[u8]) -> (&[u8], &[u8]) {
    let (first_word, rest) = split_word(input);
    let starts_key = |text| {
        split_key(split_separator(text).1)
            .is_some_and(|(name, _)| name[0].is_ascii_uppercase() || classify_key(name).is_some())
    };
    if first_word.is_empty() || !rest.starts_with(b" ") || starts_key(rest) {
        return (first_word, rest);
    }
    let line = &input[..measure_line(input)];
    // A run of spaces is scanned once, from its last space.
    let is_last_space = |&index: &usize| line.get(index + 1) != Some(&b' ');
    let next_key = memchr::memchr_iter(b' ', line)
        .filter(is_last_space)
        .take(MAX_WORDS_IN_VALUE)
        .find(|&index| starts_key(&line[index..]));
    input.split_at(next_key.unwrap_or(line.len()))
}

/// Names from a directory service, address lists, pasted reasons and `SLURM_TIME_FORMAT` can all contain spaces.
fn may_contain_spaces(field: Field) -> bool {
    use Field::*;
    matches!(
        field,
        User | Account
            | Qos
            | Partition
            | Reason
            | Dependency
            | MailUser
            | Submit
            | Eligible
            | Start
            | End
            | LastSchedEval
    )
}

/// In Slurm's layout of several lines, each of these starts one.
fn starts_line(field: Field) -> bool {
    use Field::*;
    matches!(field, State | RunTime | Submit | Partition | NodeCount | Command | WorkDir)
}

/// Reads `record`, which starts at `JobId=` or, without that line, at the user. The job's id may be left empty.
pub fn parse_record(record: &[u8], input_state: InputState, zone: &TimeZone) -> Result<Snapshot, RecordError> {
    let mut builder = JobBuilder::new(zone);
    // One validation of the record is much faster than one of each value.
    let text = str::from_utf8(record).ok();
    let mut rest = record;
    let mut is_one_line = false;
    let mut state_was_last = false;
    let mut seen = 0u64;
    let mut is_exit_truncated = false;
    let has_field = |seen: u64, field: Field| seen >> field as u8 & 1 == 1;

    while let (skipped, start @ [_, ..]) = split_separator(rest) {
        let Some((key_text, after_key)) = split_key(start) else {
            let (bare_word, after) = split_word(start);
            // A site may print the user with no key, right after the name or in its place.
            if !has_field(seen, Field::User) && (has_field(seen, Field::Name) || rest.len() == record.len()) {
                builder.set_field(Field::User, &String::from_utf8_lossy(bare_word));
                seen |= 1 << Field::User as u8;
            }
            rest = after;
            continue;
        };
        let key = classify_key(key_text);
        if let Some(RecordKey::Word(field) | RecordKey::FreeText(field)) = key {
            is_one_line |= starts_line(field) && !has_field(seen, field) && !skipped.contains(&b'\n');
        }
        let value;
        (value, rest) = match key {
            Some(RecordKey::FreeText(Field::Name)) if !has_field(seen, Field::User) => split_name(after_key),
            Some(RecordKey::FreeText(_) | RecordKey::UnusedFreeText) => split_free_text(after_key, is_one_line),
            Some(RecordKey::Word(field)) if may_contain_spaces(field) => split_at_next_key(after_key),
            None if key_text != b"BatchScript" => split_at_next_key(after_key),
            _ => split_word(after_key),
        };
        state_was_last = key == Some(RecordKey::Word(Field::State));
        let field = match key {
            Some(RecordKey::Word(field) | RecordKey::FreeText(field)) => field,
            Some(_) => continue,
            // Up to Slurm 17.02, `-dd` ends with the script itself.
            None if key_text == b"BatchScript" && has_field(seen, Field::StdOut) => break,
            None => {
                builder
                    .job
                    .extra
                    .get_or_insert_default()
                    .push((Text::from_utf8_lossy(key_text), Text::from_utf8_lossy(value.trim_ascii_end())));
                continue;
            }
        };
        // Only free text can have put these here. Slurm's own come before it, except those of the logs and the mail.
        if has_field(seen, field)
            || (has_field(seen, Field::State)
                && matches!(field, Field::Id | Field::ArrayJob | Field::ArrayTask | Field::HetJob))
        {
            builder.job.trust = Trust::Suspect;
            if !matches!(field, Field::StdErr | Field::StdOut | Field::MailUser | Field::MailType) {
                continue;
            }
        }
        // A pasted record may have Markdown bold markers around a key and its value.
        let value = value.trim_ascii_end();
        let value =
            if matches!(key, Some(RecordKey::Word(_))) { value.strip_suffix(b"**").unwrap_or(value) } else { value };
        let range =
            value.first().and_then(|first| record.element_offset(first)).map(|start| start..start + value.len());
        let value = text
            .zip(range)
            .and_then(|(text, range)| text.get(range))
            .map_or_else(|| String::from_utf8_lossy(value), Cow::from);
        let value = match field {
            _ if !rest.is_empty() => &value,
            Field::State | Field::Exit | Field::DerivedExit => {
                is_exit_truncated |= field == Field::Exit;
                continue;
            }
            _ if input_state == InputState::Final => &value,
            // Real captures end in one of these two with no line break.
            Field::MailType => value
                .trim_end_matches('_')
                .trim_end_matches(['5', '8', '9'])
                .trim_end_matches('_')
                .trim_end_matches("TIME_LIMIT"),
            Field::StdOut => &value,
            _ => continue,
        };
        if field == Field::Exit && values::parse_exit(value).is_none() {
            return Err(RecordError::InvalidExitCode(value.into()));
        }
        seen |= 1 << field as u8;
        builder.set_field(field, value);
    }

    let last_sched_eval = builder.last_sched_eval;
    let job = builder.into_job();
    if job.state == State::UNKNOWN || (state_was_last && matches!(job.state, State::Other(_))) {
        return Err(RecordError::MissingState);
    }
    if job.outcome.exit.is_none()
        && (input_state == InputState::MayGrow || (is_exit_truncated && job.state.get_phase() == Phase::Ended))
    {
        return Err(RecordError::MissingExitCode);
    }
    Ok(Snapshot::from_undated(job, last_sched_eval))
}
