//! The selection of jobs to mute, and the mutes that a watcher stores because it cannot write to users' files.

use crate::config::Mute;
use crate::model::{Text, Timestamp, indices};
use crate::pipeline::lookup::is_job_id;
use crate::rule::patterns::{Glob, PatternError};
use crate::store::chat::StoredMute;
use crate::store::{self, Durability, Store};
use crate::util::text::quote_code;
use crate::util::values::PositiveDuration;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

/// Of names, beyond which a mute is refused, and of job ids, beyond which the oldest is dropped.
const MAX_STORED_MUTES: usize = 100;

// The command line and chat share this syntax.
#[derive(Debug, Default, clap::Args)]
pub struct MuteOptions {
    /// Jobs' ids, their names (which may be globs), or `all` [default: all]
    #[arg(value_name = "JOB|NAME")]
    pub jobs: Vec<Glob>,
    /// A job name that would otherwise be parsed as an id or as `all`
    #[arg(long, visible_alias = "name", value_name = "GLOB")]
    pub job_name: Vec<Glob>,
    /// For how long, such as 8h or 2d [default: until --off]
    #[arg(long = "for", value_name = "TIME")]
    pub span: Option<PositiveDuration>,
    /// End these mutes, or with none named, every one
    #[arg(long, conflicts_with = "span")]
    pub off: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum MuteError {
    #[error("{} names no task", quote_code(.0))]
    NoTask(String),
    #[error("a user may mute at most {MAX_STORED_MUTES} names")]
    TooMany,
    #[error(transparent)]
    Pattern(#[from] PatternError),
    #[error(transparent)]
    Time(#[from] jiff::Error),
    #[error(transparent)]
    Store(#[from] rusqlite::Error),
}

/// The patterns of a mute. Both are empty for all jobs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MuteSelector {
    job: String,
    job_name: String,
}

impl From<&Mute> for MuteSelector {
    fn from(mute: &Mute) -> Self {
        let to_text = |glob: &Option<Glob>| glob.as_ref().map(Glob::as_str).unwrap_or_default().into();
        Self { job: to_text(&mute.job), job_name: to_text(&mute.job_name) }
    }
}

impl MuteOptions {
    /// The result is never empty.
    pub fn build_mutes(&self, now: Timestamp) -> Result<Vec<Mute>, MuteError> {
        let until = self.span.map(|span| jiff::Timestamp::from_second((now + span.0).as_unix())).transpose()?;
        let all = Mute { job: None, job_name: None, until };
        let mute_by_name = |glob: &Glob| Mute { job_name: Some(glob.clone()), ..all.clone() };
        let mute_by_pattern = |glob: &Glob| {
            Ok(match parse_id_pattern(glob.as_str())? {
                _ if glob.as_str().eq_ignore_ascii_case("all") => all.clone(),
                Some(id) => Mute { job: Some(id), ..all.clone() },
                None => mute_by_name(glob),
            })
        };
        let mut mutes = self.jobs.iter().map(mute_by_pattern).collect::<Result<Vec<_>, MuteError>>()?;
        mutes.extend(self.job_name.iter().map(mute_by_name));
        if mutes.is_empty() {
            mutes.push(all);
        }
        Ok(mutes)
    }
}

/// Returns the id pattern if `text` is a job id, or a task range in `squeue` format: `203_[1-9:2%4]`.
fn parse_id_pattern(text: &str) -> Result<Option<Glob>, MuteError> {
    let tasks = text.strip_suffix(']').and_then(|text| text.split_once("_["));
    let Some((array, tasks)) = tasks.filter(|(array, _)| array.parse::<u64>().is_ok()) else {
        return Ok(is_job_id(text).then(|| text.parse()).transpose()?);
    };
    let mut ranges: Vec<(u32, u32)> = Vec::new();
    for task in indices::expand_indices(tasks) {
        match ranges.last_mut() {
            Some((_, last)) if *last + 1 == task => *last = task,
            _ => ranges.push((task, task)),
        }
    }
    let format_range =
        |&(first, last): &(u32, u32)| if first == last { first.to_string() } else { format!("{first}-{last}") };
    let tasks = match ranges[..] {
        [] => return Err(MuteError::NoTask(text.into())),
        [(first, last)] if first == last => first.to_string(),
        _ => format!("[{}]", ranges.iter().map(format_range).collect::<Vec<_>>().join(",")),
    };
    Ok(Some(format!("{array}_{tasks}").parse()?))
}

/// `off_command` is named as the end of a mute without an expiry.
pub fn describe_mute(mute: &Mute, zone: &TimeZone, off_command: &str) -> String {
    let jobs = match (&mute.job, &mute.job_name) {
        (Some(job), _) => format!("job {}", job.as_str()),
        (None, Some(name)) => format!("jobs named {}", quote_code(name.as_str())),
        (None, None) => "all your jobs".into(),
    };
    let until = mute.until.map(|until| zone.to_datetime(until).strftime("%a %-d %b %H:%M").to_string());
    format!("{jobs}, until {}", until.unwrap_or_else(|| quote_code(off_command)))
}

pub fn add_stored_mutes(store: &mut Store, user: &Text, mutes: &[Mute], now: Timestamp) -> Result<(), MuteError> {
    store.write_transaction(Durability::Lazy, |writer| writer.prune_chat_mutes(user, MAX_STORED_MUTES, now))?;
    let stored_count =
        store.list_chat_mutes()?.iter().filter(|mute| mute.user == *user && !mute.job_name.is_empty()).count();
    if stored_count + mutes.iter().filter(|mute| mute.job_name.is_some()).count() > MAX_STORED_MUTES {
        return Err(MuteError::TooMany);
    }
    Ok(store.write_transaction(Durability::Full, |writer| {
        for mute in mutes {
            let MuteSelector { job, job_name } = mute.into();
            writer.save_chat_mute(&StoredMute {
                user: user.clone(),
                job,
                job_name,
                until: mute.until.map(Timestamp::from),
            })?;
        }
        Ok(())
    })?)
}

/// Returns the number of mutes that were in force.
pub fn remove_stored_mutes(
    store: &mut Store,
    user: &str,
    selectors: &[MuteSelector],
    now: Timestamp,
) -> store::Result<usize> {
    store.write_transaction(Durability::Full, |writer| {
        writer.prune_chat_mutes(user, MAX_STORED_MUTES, now)?;
        selectors.iter().map(|selector| writer.delete_chat_mutes(user, &selector.job, &selector.job_name)).sum()
    })
}

/// Returns `None` for a pattern that this version cannot parse.
pub fn parse_stored_mute(mute: &StoredMute) -> Option<(Text, Mute)> {
    let parse_glob = |text: &str| (!text.is_empty()).then(|| text.parse()).transpose().ok();
    let until = mute.until.map(Timestamp::to_jiff);
    Some((mute.user.clone(), Mute { job: parse_glob(&mute.job)?, job_name: parse_glob(&mute.job_name)?, until }))
}
