//! In a federation a job is submitted to its origin cluster and may run on a sibling. The origin then shows it as REVOKED.

use crate::model::{Job, State};

/// A federated job's id holds its origin's cluster id above these bits.
const LOCAL_ID_BITS: u32 = 26;

pub fn is_federated_id(job_id: &str) -> bool {
    get_origin_id(job_id).is_some()
}

fn get_origin_id(job_id: &str) -> Option<u32> {
    let id: u32 = crate::model::get_parent_id(job_id).parse().ok()?;
    Some(id >> LOCAL_ID_BITS).filter(|&origin| origin > 0)
}

#[derive(Clone, Debug, PartialEq)]
pub struct FederationMember {
    pub name: String,
    id: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Federation {
    pub local: FederationMember,
    pub siblings: Vec<FederationMember>,
}

impl Federation {
    /// From `scontrol show federation`. `None` if the cluster is in none.
    pub fn parse(output: &str) -> Option<Self> {
        let parse_member = |line: &str, key: &str| {
            let mut words = line.strip_prefix(key)?.split_whitespace();
            let name = words.next()?.split(':').next()?.into();
            Some(FederationMember { name, id: words.find_map(|word| word.strip_prefix("ID:"))?.parse().ok()? })
        };
        Some(Self {
            local: output.lines().find_map(|line| parse_member(line, "Self:"))?,
            siblings: output.lines().filter_map(|line| parse_member(line, "Sibling:")).collect(),
        })
    }

    pub fn list_names(&self) -> Vec<&str> {
        self.siblings.iter().chain([&self.local]).map(|member| member.name.as_str()).collect()
    }

    /// Whether this cluster's source reports `job`: it does if the job was submitted here, or if it runs here and
    /// its origin is not one of `watched_clusters`. A sibling's pending copy is ignored, since it may be revoked.
    pub fn is_reported_here(&self, job: &Job, watched_clusters: &[String]) -> bool {
        let is_here = job.cluster.as_ref().is_none_or(|cluster| cluster.eq_ignore_ascii_case(&self.local.name));
        let Some(origin_id) = get_origin_id(&job.id) else { return is_here };
        let Some(origin) = self.siblings.iter().find(|sibling| sibling.id == origin_id) else {
            return is_here || origin_id == self.local.id;
        };
        let is_origin_watched = watched_clusters.iter().any(|name| name.eq_ignore_ascii_case(&origin.name));
        is_here && job.has_run() && job.state != State::Revoked && !is_origin_watched
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Allocation;

    #[test]
    fn a_job_is_reported_by_its_origin_and_by_the_sibling_that_runs_it() {
        let output =
            "Federation: f\nSelf:       a:10.0.0.1:6817 ID:1 FedState:ACTIVE\nSibling:    b:10.0.0.2:6817 ID:2\n";
        let federation = Federation::parse(output).unwrap();
        let build_job = |origin: u32, cluster: &str, nodes: Option<&str>| Job {
            id: ((origin << LOCAL_ID_BITS) + 7).to_string().into(),
            cluster: Some(cluster.into()),
            allocation: Allocation { nodes: nodes.map(Into::into), ..Allocation::default() },
            ..Job::default()
        };
        assert!(federation.is_reported_here(&build_job(1, "b", Some("n1")), &[]));
        assert!(federation.is_reported_here(&build_job(2, "a", Some("n1")), &[]));
        assert!(!federation.is_reported_here(&build_job(2, "a", Some("n1")), &["a".into(), "b".into()]));
        assert!(!federation.is_reported_here(&build_job(2, "a", None), &[]));
        assert!(!federation.is_reported_here(&build_job(2, "b", Some("n1")), &[]));
        assert!(!federation.is_reported_here(&build_job(0, "b", Some("n1")), &[]));
    }
}
