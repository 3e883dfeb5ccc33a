//! Incidents on simulated histories: planted faults are found, and a healthy site has few false alarms.

mod site;

use jobherald::testing::{Cause, Event, FailureHistory};
use site::{BadNode, DAY, DAY_COUNT, ONSET_DAY, OUTAGE_CAUSE, Site};
use std::collections::{BTreeMap, BTreeSet};

/// A cause that points to a node, and one that does not.
const CAUSES: [Cause; 2] = [Cause::GpuError, Cause::Unknown];

fn list_incidents(site: &mut Site) -> Vec<Event> {
    let mut history = FailureHistory::default();
    let mut incidents = Vec::new();
    for (id, job) in (0..DAY_COUNT).flat_map(|day| site.generate_day(day)).enumerate() {
        let (mut event, subject) = job.to_event(id);
        let now = event.at;
        incidents.extend(history.record_event(&mut event, subject.as_ref(), now));
    }
    incidents
}

fn get_day(incident: &Event) -> i64 {
    incident.at.as_unix() / DAY
}

fn is_about_node(incident: &Event, node: &BadNode) -> bool {
    get_day(incident) >= ONSET_DAY && incident.job.allocation.nodes == Some(format!("n{}", node.index).into())
}

fn is_rate_incident(incident: &Event) -> bool {
    incident.diagnosis.as_ref().unwrap().summary.contains("peers")
}

fn count_wrongly_accused(site: &Site, incidents: &[Event]) -> usize {
    let wrong = incidents.iter().filter(|incident| !site.bad_nodes.iter().any(|node| is_about_node(incident, node)));
    wrong.filter_map(|incident| incident.job.allocation.nodes.as_ref()).collect::<BTreeSet<_>>().len()
}

fn count_outage_incidents(incidents: &[Event]) -> usize {
    incidents.iter().filter(|incident| incident.get_cause() == Some(OUTAGE_CAUSE)).count()
}

#[test]
fn planted_faults_are_found_with_few_false_alarms() {
    let mut site = Site::new(1, 200);
    site.outage_day = Some(20);
    for cause in CAUSES {
        site.plant_bad_node(0.5, cause);
        site.plant_bad_node(0.8, cause);
    }
    let incidents = list_incidents(&mut site);
    for node in &site.bad_nodes {
        assert!(incidents.iter().any(|incident| is_about_node(incident, node)), "node {} was missed", node.index);
    }
    assert_eq!(count_outage_incidents(&incidents), 1);
    // The 30-minute rule can fire when one user's repeated failures coincide with another user's.
    let (rate_incidents, other_incidents): (Vec<_>, Vec<_>) = incidents.into_iter().partition(is_rate_incident);
    assert_eq!(count_wrongly_accused(&site, &rate_incidents), 0);
    assert!(count_wrongly_accused(&site, &other_incidents) <= 1);
}

/// Prints one JSON line. The detectors were tuned on seeds below 100.
#[test]
#[ignore = "a benchmark: `benches/run incidents`"]
fn measure_detection_and_false_alarms() {
    let read_setting = |name, default| std::env::var(name).map_or(default, |value| value.parse::<u64>().unwrap());
    let first_seed = read_setting("JOBHERALD_SEED", 1000);
    let site_count = read_setting("JOBHERALD_SITE_COUNT", 10);
    let mut metrics = BTreeMap::<String, f64>::new();
    let mut add_metric = |name: &str, value: f64| *metrics.entry(name.into()).or_default() += value / site_count as f64;
    for seed in first_seed..first_seed + site_count {
        for incident in list_incidents(&mut Site::new(seed, 1000)) {
            let kind = match incident.job.allocation.nodes {
                Some(_) if is_rate_incident(&incident) => "node_rate",
                Some(_) => "node_burst",
                None => "shared_error",
            };
            if get_day(&incident) < ONSET_DAY {
                add_metric(&format!("false_{kind}_in_first_week"), 1.0);
            } else {
                add_metric(&format!("false_{kind}_per_month"), 30.0 / 28.0);
            }
        }

        let mut site = Site::new(seed, 1000);
        site.outage_day = Some(20);
        for killed_fraction in [0.1, 0.2, 0.4, 0.8].repeat(2) {
            for cause in CAUSES {
                site.plant_bad_node(killed_fraction, cause);
            }
        }
        let incidents = list_incidents(&mut site);
        for node in &site.bad_nodes {
            let is_found = incidents.iter().any(|incident| is_about_node(incident, node));
            let name = format!("found_{}_at_{:.0}_percent", node.cause.as_str(), node.killed_fraction * 100.0);
            add_metric(&name, f64::from(is_found) / 2.0);
        }
        add_metric("wrongly_accused_beside_16_bad_nodes", count_wrongly_accused(&site, &incidents) as f64);
        add_metric("incidents_per_outage", count_outage_incidents(&incidents) as f64);
    }
    println!("\n{}", serde_json::to_string(&metrics).unwrap());
}
