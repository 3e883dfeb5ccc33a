//! Runs one command or click as the user to whom its account is linked at that moment.

use super::answers;
use super::buttons::{build_controls, decode_target};
use super::command::{ActionRequest, Command, JobQuery, SyntaxError};
use super::confirmations::Answer;
use super::handler::{Handler, MAX_SLURM_COMMANDS_PER_MINUTE};
use super::reply::Reply;
use super::request::Request;
use super::server::load_stored_mutes;
use crate::action::RerunOptions;
use crate::context::AppContext;
use crate::model::{Event, Text};
use crate::notify::ButtonAction;
use crate::service::{
    self, ActionError, ActionKind, JobError, JobTarget, LinkError, MuteError, MuteOptions, MuteSelector, OwnJobs,
    PlannedAction,
};
use crate::store::chat::RecordKind;
use crate::store::{ReadClass, Store};
use crate::util::text::{compute_fingerprint, format_count, quote_code};
use std::sync::Arc;
use tokio::sync::SemaphorePermit;

/// Of ended jobs, and of live ones.
const MAX_LISTED_JOBS: usize = 10;

/// Each message is a reply, in the backtick convention.
#[derive(Debug, thiserror::Error)]
pub enum CommandError {
    #[error("This chat account is not linked. Run `jobherald link` on the cluster, and send me `link` with the code.")]
    NotLinked,
    #[error("The cluster's user directory does not respond. Try again later.")]
    DirectoryUnavailable,
    #[error("Name the job, as in `{0} 4711`.")]
    MissingJob(ActionKind),
    #[error(
        "That request is too old, so nothing was done: it was sent more than 2 minutes ago. Repeat it if you still want it."
    )]
    TooOld,
    #[error("There is nothing to confirm: the question has expired, or its answer was already used.")]
    NoQuestion,
    #[error("That button was already used, so nothing more was done.")]
    UsedButton,
    #[error("That button is not valid.")]
    InvalidButton,
    #[error("Too many commands: the limit is {MAX_SLURM_COMMANDS_PER_MINUTE} a minute.")]
    RateLimited,
    #[error("Cannot mute: {}", quote_code(&.0.to_string()))]
    Mute(#[from] MuteError),
    #[error(transparent)]
    Syntax(#[from] SyntaxError),
    #[error(transparent)]
    Link(#[from] LinkError),
    #[error(transparent)]
    Job(#[from] JobError),
    #[error(transparent)]
    Action(#[from] ActionError),
}

impl From<rusqlite::Error> for CommandError {
    fn from(error: rusqlite::Error) -> Self {
        Self::Job(error.into())
    }
}

type Result<T> = std::result::Result<T, CommandError>;

pub struct Session<'a> {
    pub handler: &'a Handler,
    pub request: &'a Request,
    pub context: Arc<AppContext>,
}

impl Session<'_> {
    pub async fn execute_command(&self, command: Command, thread_job: Option<JobTarget>) -> Result<Reply> {
        // A typed command is about the job as it is now, whichever run the thread began with.
        let thread_job = thread_job.map(|job| JobTarget { run: None, is_pending: false, ..job });
        let word = Answer::Word { thread_job: thread_job.as_ref().map(|job| job.id.as_str()) };
        match command {
            Command::Help { .. } => Ok(answers::write_help()),
            Command::Link { code } => self.link_account(code.concat()).await,
            Command::Unlink => {
                let user = self.authenticate_user().await?.user;
                let server = self.request.account.server.clone();
                self.handler
                    .store
                    .run_exclusive(move |store| service::remove_links(store, &user, Some(&server)))
                    .await?;
                Ok(Reply::from_text("Removed the link.", Vec::new()))
            }
            Command::Why(query) => {
                let events = self.explain_job(&self.authenticate_user().await?, query, thread_job).await?;
                let message = answers::create_message(events);
                let controls = build_controls(&message, self.context.config.allows_actions());
                Ok(Reply::from_message(message, controls))
            }
            Command::Log(query) => {
                let jobs = self.authenticate_user().await?;
                let events = self.explain_job(&jobs, query, thread_job).await?;
                let job = &events.iter().find(|event| event.is_failure()).unwrap_or(&events[0]).job;
                Ok(answers::write_log(job, jobs.read_log_tails(job).await))
            }
            Command::List { failed, since } => {
                let list = self.authenticate_user().await?.list_jobs(since.0, failed, MAX_LISTED_JOBS).await?;
                Ok(answers::write_job_list(&list, since.0, self.handler.now()))
            }
            Command::Rerun { request, options } => {
                self.request_action(ActionKind::Rerun, request, options, thread_job).await
            }
            Command::Cancel(request) => {
                self.request_action(ActionKind::Cancel, request, RerunOptions::default(), thread_job).await
            }
            Command::Mute(options) => self.change_mutes(options, thread_job).await,
            Command::Yes => self.answer_question(word, true).await,
            Command::No => self.answer_question(word, false).await,
        }
    }

    pub async fn execute_click(&self, action: ButtonAction, value: &str) -> Result<Reply> {
        let get_target = || decode_target(value).ok_or(CommandError::InvalidButton);
        let kind = match action {
            ButtonAction::Confirm => return self.answer_question(Answer::Button { key: value }, true).await,
            ButtonAction::Dismiss => return self.answer_question(Answer::Button { key: value }, false).await,
            ButtonAction::Mute => return self.change_mutes(MuteOptions::default(), Some(get_target()?)).await,
            ButtonAction::Rerun => ActionKind::Rerun,
            ButtonAction::Cancel => ActionKind::Cancel,
        };
        let jobs = self.authenticate_user().await?;
        let key = compute_fingerprint(&[jobs.user.as_bytes(), <&str>::from(action).as_bytes(), value.as_bytes()]);
        if self.handler.has_key(RecordKind::UsedButton, key.clone()).await? {
            return Err(CommandError::UsedButton);
        }
        let _permit = self.acquire_permit(&jobs).await?;
        let target = get_target()?;
        let planned = jobs.plan_action(kind, &target, &RerunOptions::default()).await?;
        if planned.needs_review() {
            return Ok(self.request_confirmation(kind, &target, planned));
        }
        let reply = self.execute_action(&jobs, planned).await?;
        // Without this record, the run's marker and the rerun journal still prevent a repeat.
        let _ = self.handler.save_key(RecordKind::UsedButton, key).await;
        Ok(reply)
    }

    pub async fn authenticate_user(&self) -> Result<OwnJobs> {
        let account = self.request.account.clone();
        let Handler { store, accounts, .. } = self.handler;
        let linked = store.read(ReadClass::Short, move |store| store.find_linked_user(&account)).await?;
        let linked = linked.ok_or(CommandError::NotLinked)?;
        let name = linked.name.clone();
        match tokio::task::spawn_blocking(|| service::look_up_user(name)).await {
            Ok(Ok(user)) if user == linked => Ok(OwnJobs {
                user: user.name,
                context: self.context.clone(),
                store: store.clone(),
                accounts: accounts.clone(),
            }),
            // The user was deleted, and their name may be someone else's now.
            Ok(Ok(_)) => Err(CommandError::NotLinked),
            _ => Err(CommandError::DirectoryUnavailable),
        }
    }

    async fn acquire_permit(&self, jobs: &OwnJobs) -> Result<SemaphorePermit<'_>> {
        self.handler.acquire_slurm_permit(&jobs.user).await.ok_or(CommandError::RateLimited)
    }

    async fn link_account(&self, code: String) -> Result<Reply> {
        if code.is_empty() {
            return Ok(Reply::from_text(
                "Run `jobherald link` on the cluster, and send me `link` with the code.",
                Vec::new(),
            ));
        }
        let account = self.request.account.clone();
        let now = self.handler.now();
        let user = self
            .handler
            .store
            .run_exclusive(move |store| service::redeem_link_code(store, &account, &code, now))
            .await?;
        tracing::info!(
            "linked {user} to the account {} in {}",
            quote_code(&self.request.account.id),
            self.request.service_name
        );
        Ok(Reply::from_text(format!("Linked to {}. `help` lists the commands.", quote_code(&user)), Vec::new()))
    }

    async fn explain_job(&self, jobs: &OwnJobs, query: JobQuery, thread_job: Option<JobTarget>) -> Result<Vec<Event>> {
        let target = select_target(query.job, query.cluster.as_deref(), thread_job);
        let cluster = target.as_ref().map_or(query.cluster.map(Text::from), |target| target.cluster.clone());
        let _permit = self.acquire_permit(jobs).await?;
        Ok(jobs.explain_job(target.as_ref().map(|target| target.id.as_str()), cluster.as_ref()).await?)
    }

    async fn request_action(
        &self,
        kind: ActionKind,
        request: ActionRequest,
        options: RerunOptions,
        thread_job: Option<JobTarget>,
    ) -> Result<Reply> {
        let jobs = self.authenticate_user().await?;
        let target =
            select_target(request.job, request.cluster.as_deref(), thread_job).ok_or(CommandError::MissingJob(kind))?;
        self.check_age()?;
        let _permit = self.acquire_permit(&jobs).await?;
        let planned = jobs.plan_action(kind, &target, &options).await?;
        if request.dry_run {
            Ok(Reply::from_text("This is a dry run: nothing was changed.", planned.describe_steps()))
        } else if request.yes {
            self.execute_action(&jobs, planned).await
        } else {
            Ok(self.request_confirmation(kind, &target, planned))
        }
    }

    fn request_confirmation(&self, kind: ActionKind, target: &JobTarget, planned: PlannedAction) -> Reply {
        let steps = planned.describe_steps();
        let now = self.handler.now();
        let confirmations = &mut self.handler.lock_state().confirmations;
        let key = confirmations.add_question(&self.request.account, target.id.clone(), planned, now);
        answers::write_question(kind, &target.id, steps, key)
    }

    async fn answer_question(&self, answer: Answer<'_>, is_confirmed: bool) -> Result<Reply> {
        let jobs = self.authenticate_user().await?;
        self.check_age()?;
        let _permit = self.acquire_permit(&jobs).await?;
        let now = self.handler.now();
        let planned = self.handler.lock_state().confirmations.take_action(&self.request.account, answer, now);
        let planned = planned.ok_or(CommandError::NoQuestion)?;
        if is_confirmed {
            self.execute_action(&jobs, planned).await
        } else {
            Ok(Reply::from_result("Nothing was changed.", Vec::new()))
        }
    }

    async fn execute_action(&self, jobs: &OwnJobs, planned: PlannedAction) -> Result<Reply> {
        self.check_age()?;
        let result = jobs.execute_action(planned, self.request.service_name).await?;
        Ok(Reply::from_result(result.summary, result.notes.iter().map(|note| format!("- {note}")).collect()))
    }

    fn check_age(&self) -> Result<()> {
        if self.request.sent_at.is_too_old_for_action() { Err(CommandError::TooOld) } else { Ok(()) }
    }

    async fn change_mutes(&self, mut options: MuteOptions, thread_job: Option<JobTarget>) -> Result<Reply> {
        let jobs = self.authenticate_user().await?;
        if let Some(job) = thread_job.filter(|_| options.jobs.is_empty() && options.job_name.is_empty()) {
            if job.owner.as_ref() != Some(&jobs.user) {
                return Err(JobError::NotOwn(job.id).into());
            }
            options.jobs.push(job.id.parse().map_err(MuteError::from)?);
        }
        let now = self.handler.now();
        let mutes = options.build_mutes(now)?;
        for id in mutes.iter().filter_map(|mute| mute.job.as_ref()) {
            jobs.check_stored_owner(id.as_str()).await?;
        }
        let config = &self.context.config;
        let subscription = self.handler.subscriptions.get(&jobs.user, config);
        let zone = subscription.as_ref().and_then(|subscription| subscription.zone.as_ref()).unwrap_or(&config.zone);
        let descriptions: Vec<_> = mutes.iter().map(|mute| service::describe_mute(mute, zone, "unmute")).collect();
        let subscriptions = self.handler.subscriptions.clone();
        let update_store = move |store: &mut Store| {
            let summary = if options.off {
                let selectors: Vec<_> = mutes.iter().map(MuteSelector::from).collect();
                match service::remove_stored_mutes(store, &jobs.user, &selectors, now)? {
                    0 => {
                        "There was no such mute. `jobherald mute --off` ends those that you set on the cluster.".into()
                    }
                    count => format!("Ended {}.", format_count(count, "mute")),
                }
            } else {
                service::add_stored_mutes(store, &jobs.user, &mutes, now)?;
                format!("Muted {}.", descriptions.join("; "))
            };
            load_stored_mutes(store, &subscriptions)?;
            Ok(Reply::from_result(summary, Vec::new()))
        };
        self.handler.store.run_exclusive(update_store).await
    }
}

fn select_target(job: Option<String>, cluster: Option<&str>, thread_job: Option<JobTarget>) -> Option<JobTarget> {
    let cluster = cluster.map(Text::from);
    match (job, thread_job) {
        (Some(id), Some(thread_job)) if id == thread_job.id && cluster.is_none() => Some(thread_job),
        (Some(id), _) => Some(JobTarget { id, cluster, ..JobTarget::default() }),
        (None, thread_job) => thread_job,
    }
}
