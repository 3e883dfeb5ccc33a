//! The caller of a query, and which jobs they may see.

use crate::model::{Job, Text, Trust, Visibility};
use serde::{Deserialize, Serialize};

/// The caller of a query or command.
#[derive(Clone, Debug)]
pub enum Principal {
    /// The watcher's own user, or one with read access to its store.
    Operator,
    /// Has access to their own jobs and destinations only.
    User(Text),
    /// A user who may also read other users' jobs. Destinations and commands stay restricted to their own.
    Privileged(Text, Roles),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Roles {
    pub helpdesk: Option<HelpdeskRole>,
    pub coordinated_accounts: Vec<SlurmAccount>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct HelpdeskRole {
    pub quotes_logs: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SlurmAccount {
    pub cluster: Option<Text>,
    pub name: Text,
}

/// The fields of a job that decide who may see it.
#[derive(Clone, Copy)]
pub struct JobOwnership<'a> {
    pub user: Option<&'a str>,
    pub cluster: Option<&'a str>,
    pub account: Option<&'a str>,
    /// Slurm has confirmed the record, so its log paths are not forged.
    pub is_verified: bool,
}

impl<'a> From<&'a Job> for JobOwnership<'a> {
    fn from(job: &'a Job) -> Self {
        Self {
            user: job.user.as_deref(),
            cluster: job.cluster.as_deref(),
            account: job.submission.account.as_deref(),
            is_verified: job.trust == Trust::Slurm,
        }
    }
}

impl Principal {
    pub fn from_roles(name: Text, roles: Roles) -> Self {
        if roles.helpdesk.is_none() && roles.coordinated_accounts.is_empty() {
            Self::User(name)
        } else {
            Self::Privileged(name, roles)
        }
    }

    /// The user to whose destinations and messages results are restricted, or `None` for no restriction.
    pub fn get_user(&self) -> Option<&str> {
        match self {
            Self::Operator => None,
            Self::User(name) | Self::Privileged(name, _) => Some(name),
        }
    }

    pub fn get_roles(&self) -> Roles {
        match self {
            Self::Operator => Roles { helpdesk: Some(HelpdeskRole { quotes_logs: true }), ..Roles::default() },
            Self::User(_) => Roles::default(),
            Self::Privileged(_, roles) => roles.clone(),
        }
    }

    /// The only user whose jobs are visible, if there is one. It lets the store skip other rows.
    pub fn get_sole_job_owner(&self) -> Option<&str> {
        if let Self::User(name) = self { Some(name) } else { None }
    }

    /// Returns `None` if the principal may not see `job` at all.
    pub fn get_visibility<'a>(&self, job: impl Into<JobOwnership<'a>>) -> Option<Visibility> {
        let job = job.into();
        match self {
            Self::Operator => Some(Visibility::Private),
            _ if self.get_user() == job.user => Some(Visibility::Private),
            Self::User(_) => None,
            Self::Privileged(_, roles) => match roles.helpdesk {
                Some(role) if role.quotes_logs && job.is_verified => Some(Visibility::Private),
                Some(_) => Some(Visibility::Public),
                None => roles.is_coordinator_of(job).then_some(Visibility::Public),
            },
        }
    }
}

impl Roles {
    /// Whether the roles include `account` on any cluster.
    pub(super) fn may_cover_account(&self, account: Option<&str>) -> bool {
        self.helpdesk.is_some() || self.find_accounts(account).next().is_some()
    }

    fn is_coordinator_of(&self, job: JobOwnership) -> bool {
        self.find_accounts(job.account).any(|account| account.cluster.as_deref() == job.cluster)
    }

    fn find_accounts(&self, name: Option<&str>) -> impl Iterator<Item = &SlurmAccount> {
        let has_name = move |account: &&SlurmAccount| name.is_some_and(|name| name.eq_ignore_ascii_case(&account.name));
        self.coordinated_accounts.iter().filter(has_name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use Visibility::{Private, Public};

    #[test]
    fn each_role_has_its_visibility() {
        let job = JobOwnership { user: Some("alice"), cluster: Some("cpu"), account: Some("lab"), is_verified: true };
        let create_helpdesk = |quotes_logs| Roles { helpdesk: Some(HelpdeskRole { quotes_logs }), ..Roles::default() };
        let create_coordinator = |cluster: &str, name: &str| Roles {
            coordinated_accounts: vec![SlurmAccount { cluster: Some(cluster.into()), name: name.into() }],
            ..Roles::default()
        };
        for (name, roles, job, expected) in [
            ("alice", Roles::default(), job, Some(Private)),
            ("alice", create_helpdesk(false), job, Some(Private)),
            ("bob", Roles::default(), job, None),
            ("bob", Roles::default(), JobOwnership { user: None, ..job }, None),
            ("bob", create_helpdesk(false), job, Some(Public)),
            ("bob", create_helpdesk(true), job, Some(Private)),
            ("bob", create_helpdesk(true), JobOwnership { is_verified: false, ..job }, Some(Public)),
            ("bob", create_coordinator("cpu", "lab"), job, Some(Public)),
            ("bob", create_coordinator("cpu", "other"), job, None),
            ("bob", create_coordinator("gpu", "lab"), job, None),
        ] {
            let principal = Principal::from_roles(name.into(), roles);
            assert_eq!(principal.get_visibility(job), expected, "{principal:?}");
        }
        assert_eq!(Principal::Operator.get_visibility(job), Some(Private));
    }
}
