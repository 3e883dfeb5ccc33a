//! The fix for a module or a conda environment that does not exist under the name that the script uses.

use super::facts::{EnvironmentFacts, Module};
use super::software::add_load_command;
use super::spelling::is_misspelling;
use super::{Fix, format_list, quote_masked};
use crate::util::text::get_file_name;

/// `modules` have the same or a similar name, the highest version first.
pub fn judge_module_name(requested: &str, modules: &[Module]) -> Fix {
    let is_requested = |module: &&Module| module.name == requested || module.name.starts_with(&format!("{requested}/"));
    if let Some(module) = modules.iter().find(is_requested) {
        if module.prerequisites.is_empty() {
            return Fix::default();
        }
        let finding =
            format!("{} is available only after {}.", quote_masked(&module.name), format_list(&module.prerequisites));
        return add_load_command(Fix::from_finding(finding).with_hint("Load them in this order."), module);
    }
    let version = requested.split_once('/').map_or("", |(_, version)| version);
    let has_version =
        |module: &&Module| module.name.split_once('/').is_some_and(|(_, other)| other.starts_with(version));
    let Some(closest) = modules.iter().find(has_version).or(modules.first()) else { return Fix::default() };
    let names: Vec<_> = modules.iter().map(|module| &module.name).collect();
    let fix = Fix::from_finding(format!("Modules with that or a similar name: {}.", format_list(&names)));
    add_load_command(
        fix.with_hint(format!("In place of {}, load a module that exists.", quote_masked(requested))),
        closest,
    )
}

pub fn judge_environment_name(requested: &str, facts: &EnvironmentFacts) -> Fix {
    let requested_name = get_file_name(requested);
    let conda_environments = facts.environments.iter().filter(|environment| environment.is_conda);
    let prefixes: Vec<_> = conda_environments.filter_map(|environment| environment.prefix.to_str()).collect();
    let find_prefix =
        |predicate: &dyn Fn(&str) -> bool| prefixes.iter().find(|prefix| predicate(get_file_name(prefix)));
    let closest = find_prefix(&|name| name == requested_name)
        .or_else(|| find_prefix(&|name| is_misspelling(requested_name, name)));
    match closest {
        Some(prefix) if *prefix == requested => Fix::default(),
        Some(prefix) => Fix::from_finding(format!("You have the conda environment {}.", quote_masked(prefix)))
            .with_hint("If that is the one you meant, activate it with this line.")
            .with_command(&["conda", "activate", prefix]),
        None if prefixes.is_empty() => Fix::default(),
        None => Fix::from_finding(format!("Your conda environments include {}.", format_list(&prefixes))),
    }
}
