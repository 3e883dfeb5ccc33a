//! The requests that the CLI executes on a store, or sends to the site watcher's socket.

use super::action_log::{ActionKind, ActionRecord, list_actions};
use super::history::{HistoryError, load_history};
use super::jobs::{JobSelection, ListQuery, list_jobs, load_report};
use super::outbox::{list_digests, release_digests, retry_messages};
use super::{ChatStatus, MuteSelector, Principal, format, links, load_status, remove_stored_mutes};
use crate::context::AppContext;
use crate::notify::Bot;
use crate::store::{Lease, Store};
use crate::util::text::truncate_text;
use serde::{Deserialize, Serialize};

pub const REQUEST_PATH: &str = "/query";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ServiceRequest {
    Status {
        json: bool,
    },
    History {
        job: String,
    },
    Diagnosis(super::DiagnosisQuery),
    List(ListQuery),
    Report(JobSelection),
    /// The caller's own roles.
    Roles,
    Digests,
    SendDigests,
    Retry,
    /// Creates a code that links a chat account to the caller.
    Link,
    Unlink,
    /// Ends mutes that the caller has set in chat.
    Unmute(Vec<MuteSelector>),
    /// Records for `history` what the caller's `jobherald rerun` did.
    RecordRerun {
        job: String,
        result: String,
    },
}

impl ServiceRequest {
    pub fn from_manual_rerun(job: &str, result: &str) -> Self {
        // The socket limits a request's size.
        Self::RecordRerun { job: job.into(), result: truncate_text(result, 600).into() }
    }

    /// Whether it writes to the store.
    pub fn is_update(&self) -> bool {
        !self.is_job_query() && !matches!(self, Self::Status { .. } | Self::Digests)
    }

    /// Whether its result depends on the caller's help desk and coordinator roles.
    pub fn is_job_query(&self) -> bool {
        matches!(self, Self::History { .. } | Self::Diagnosis(_) | Self::List(_) | Self::Report(_) | Self::Roles)
    }

    /// Returns the result as JSON for `Diagnosis`, `List`, `Report`, `Roles`, `Unlink` and `Unmute`, and otherwise as text for a terminal.
    pub fn execute_request(
        &self,
        store: &mut Store,
        context: &AppContext,
        principal: &Principal,
    ) -> anyhow::Result<String> {
        let now = context.clock.now();
        let user = principal.get_user().unwrap_or(&context.config.user);
        let response = match self {
            Self::History { job } => match load_history(store, principal, job) {
                Ok(history) => list_actions(store, job, &history)
                    .map(|actions| format::format_history(&history, &actions, &context.config.zone)),
                Err(HistoryError::Store(error)) => Err(error),
                Err(error) => return Err(error.into()),
            },
            Self::Diagnosis(query) => return query.execute_query(store, principal),
            Self::List(query) => return encode_result(list_jobs(store, principal, query, now), store),
            Self::Report(selection) => return encode_result(load_report(store, principal, selection, now), store),
            Self::Roles => return encode_result(Ok(principal.get_roles()), store),
            Self::Status { json } => load_status(store, principal, now).map(|mut status| {
                status.set_watcher(Lease::find_holder(&context.config.state_dir));
                format::format_status(&status, *json, context)
            }),
            Self::Digests => {
                list_digests(store, principal, now).map(|digests| format::format_digests(&digests, context))
            }
            Self::SendDigests => release_digests(store, principal, now).map(format::format_released_count),
            Self::Retry => retry_messages(store, principal, now).map(format::format_retried_count),
            Self::Link => return create_link_instructions(store, user, context),
            Self::Unlink => return encode_result(links::remove_links(store, user, None), store),
            Self::Unmute(selectors) => return encode_result(remove_stored_mutes(store, user, selectors, now), store),
            Self::RecordRerun { job, result } => {
                let record = ActionRecord {
                    kind: ActionKind::Rerun,
                    at: now,
                    job: job.clone(),
                    user: user.into(),
                    origin: "the command line".into(),
                    result: Some(result.clone()),
                };
                record.insert_record(store).map(|_| String::new())
            }
        };
        response.map_err(|error| store.explain_error(error))
    }
}

fn create_link_instructions(store: &mut Store, user: &str, context: &AppContext) -> anyhow::Result<String> {
    // The caller's configuration may not be the watcher's.
    let connections: Vec<ChatStatus> = store.list_chat_connections()?;
    let mut services: Vec<_> = connections.iter().map(|connection| connection.service.as_str()).collect();
    services.extend(context.config.list_bots().iter().map(|(_, bot)| bot.get_service_name()));
    if services.is_empty() {
        anyhow::bail!(
            "the watcher has no chat commands: they need `app_token` in a Slack notifier, or `commands = true` in a Mattermost notifier"
        );
    }
    let code = links::create_link_code(store, &links::look_up_user(user.into())?, context.clock.now())?;
    Ok(format::format_link_instructions(&code, user, services.contains(&Bot::MATTERMOST_NAME)))
}

fn encode_result(result: crate::store::Result<impl Serialize>, store: &Store) -> anyhow::Result<String> {
    Ok(serde_json::to_string(&result.map_err(|error| store.explain_error(error))?)?)
}
