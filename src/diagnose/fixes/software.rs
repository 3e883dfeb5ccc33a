//! The fix for a command, library or package that the job did not find.

use super::facts::{EnvironmentFacts, Module, PackageEnvironment, Software, SoftwareFacts};
use super::{Fix, JobEnvironment, format_command, format_list, quote_masked, quote_path, write_replacement_hint};
use std::path::Path;

const ADD_LINE_HINT: &str = "Add this to the job script, before the failing line.";

/// Software of the exact name, wherever it is, takes precedence over a similar name.
pub fn judge_software(software: &Software, facts: &SoftwareFacts, environment: &JobEnvironment) -> Fix {
    let fixes = [
        judge_working_directory(software, facts, environment),
        judge_environments(software, &facts.environments, environment),
        judge_modules(software, &facts.modules, environment),
        judge_directories(software, facts, environment),
    ];
    let fix = fixes.into_iter().flatten().reduce(Fix::merge_fix);
    fix.or_else(|| judge_spelling(software, facts)).unwrap_or_default()
}

pub fn judge_conda_setup(facts: &EnvironmentFacts) -> Fix {
    let Some(script) = &facts.conda_script else { return Fix::default() };
    Fix::from_finding(format!("Your conda installation is set up by {}.", quote_path(script)))
        .with_hint("Add this to the job script, before the first `conda` command.")
        .with_command(&["source", &script.to_string_lossy()])
}

pub(super) fn add_load_command(fix: Fix, module: &Module) -> Fix {
    let names = module.prerequisites.iter().chain([&module.name]).map(String::as_str);
    fix.with_command(&["module", "load"].into_iter().chain(names).collect::<Vec<_>>())
}

fn judge_working_directory(software: &Software, facts: &SoftwareFacts, environment: &JobEnvironment) -> Option<Fix> {
    let Software::Command(name) = software else { return None };
    let directory = environment.directory.as_ref()?;
    let path = directory.join(name);
    let finding = format!(
        "{} is in the working directory, {}, where the shell does not look for commands.",
        quote_masked(name),
        quote_path(directory)
    );
    let relative_path = quote_masked(&format!("./{name}"));
    if facts.local.directories.contains(directory) {
        Some(Fix::from_finding(finding).with_hint(format!("Write {relative_path} in the job script.")))
    } else if facts.local.non_executable.as_ref() == Some(&path) {
        let hint = format!("Make it executable, and write {relative_path} in the job script.");
        Some(Fix::from_finding(finding).with_hint(hint).with_command(&["chmod", "+x", &path.to_string_lossy()]))
    } else {
        None
    }
}

fn judge_environments(software: &Software, facts: &EnvironmentFacts, environment: &JobEnvironment) -> Option<Fix> {
    let first = facts.environments.first()?;
    let name = quote_masked(software.get_name());
    let is_activated = |candidate: &&PackageEnvironment| {
        environment.activated_environment.as_ref().is_some_and(|activated| candidate.prefix.ends_with(activated))
    };
    let activated = facts.environments.iter().find(is_activated);
    let candidate = activated.unwrap_or(first);
    let prefix = quote_path(&candidate.prefix);
    if let Some(original_prefix) = &candidate.original_prefix {
        let finding = format!(
            "{name} is in {prefix}, but that venv was created as {}, which its `activate` script still names.",
            quote_path(original_prefix)
        );
        return Some(Fix::from_finding(finding).with_hint(format!(
            "A venv cannot be moved or copied. Create it again and install its packages, or run {} directly.",
            quote_path(&candidate.prefix.join("bin/python"))
        )));
    }
    if activated.is_some() {
        return Some(Fix::from_finding(format!(
            "{name} is now in {prefix}, an environment that the script activates."
        )));
    }
    let prefixes: Vec<_> = facts.environments.iter().map(|candidate| candidate.prefix.to_string_lossy()).collect();
    let kind = match facts.environments[..] {
        [PackageEnvironment { is_conda: true, .. }] => "conda environment",
        [_] => "virtual environment",
        _ => "environments",
    };
    let mut fix = Fix::from_finding(format!("{name} is in the {kind} {}.", format_list(&prefixes)));
    // Activation does not change the search paths of the loader and the system's compiler.
    match software {
        Software::Library(_) | Software::LinkedLibrary(_) => {
            return Some(add_export_command(fix, software, &first.prefix.join("lib")));
        }
        Software::Header(_) => return Some(add_export_command(fix, software, &first.prefix.join("include"))),
        _ => {}
    }
    fix = match &environment.activated_environment {
        Some(activated) => fix.with_hint(format!(
            "The script activates {}. Install it there, or activate this environment instead.",
            quote_masked(activated)
        )),
        None => fix.with_hint(ADD_LINE_HINT),
    };
    if !first.is_conda {
        return Some(fix.with_command(&["source", &first.prefix.join("bin/activate").to_string_lossy()]));
    }
    if let Some(script) = &facts.conda_script
        && environment.activated_environment.is_none()
    {
        fix = fix.with_command(&["source", &script.to_string_lossy()]);
    }
    Some(fix.with_command(&["conda", "activate", &prefixes[0]]))
}

fn judge_directories(software: &Software, facts: &SoftwareFacts, environment: &JobEnvironment) -> Option<Fix> {
    let name = quote_masked(software.get_name());
    let is_command = matches!(software, Software::Command(_));
    let mut directories = facts.installed.directories.iter().chain(&facts.local.directories);
    let Some(directory) =
        directories.find(|directory| !is_command || environment.directory.as_ref() != Some(directory))
    else {
        let path = facts.installed.non_executable.as_ref()?;
        return Some(Fix::from_finding(format!("{} exists, but you may not execute it.", quote_path(path))));
    };
    let quoted_directory = quote_path(directory);
    let is_system_directory = directory.starts_with("/usr") || directory.starts_with("/bin");
    if is_command && is_system_directory && environment.is_path_replaced() {
        let finding =
            format!("{name} is in {quoted_directory}, but the script assigns `PATH` a value without that directory.");
        return Some(
            Fix::from_finding(finding).with_hint("End that value with `:$PATH`, or give the variable another name."),
        );
    }
    let fix = Fix::from_finding(format!("{name} is in {quoted_directory}."));
    Some(if is_command && is_system_directory {
        Fix::from_finding(format!("{name} is in {quoted_directory} on this host. The job's node may not have it."))
    } else if environment.list_search_directories(software.get_search_variable()).contains(directory) {
        fix
    } else if matches!(software, Software::RPackage(_)) && directory.starts_with(environment.home.join("R")) {
        fix.with_hint("R reads that library only in the version that its path names. Use that version of R, or install the package again with the job's.")
    } else if matches!(software, Software::PythonPackage(_))
        && directory.starts_with(environment.home.join(".local/lib"))
    {
        fix.with_hint("Only the Python version that this path names reads it, and not inside a venv. Use that version, or install the package again with the job's Python.")
    } else if !facts.installed.directories.contains(directory) {
        add_export_command(fix, software, directory)
            .with_hint("If that is the one you meant, add this to the job script, before the failing line.")
    } else {
        add_export_command(fix, software, directory)
    })
}

fn add_export_command(fix: Fix, software: &Software, directory: &Path) -> Fix {
    let variable = software.get_search_variable();
    let Some(value) = format_command(&[&directory.to_string_lossy()]) else { return fix };
    let mut fix = fix.with_hint(ADD_LINE_HINT);
    fix.commands.push(match software {
        Software::Command(_) => format!("export PATH={value}:\"$PATH\""),
        _ => format!("export {variable}={value}\"${{{variable}:+:${variable}}}\""),
    });
    fix
}

fn judge_modules(software: &Software, modules: &[Module], environment: &JobEnvironment) -> Option<Fix> {
    let first = modules.first()?;
    let names: Vec<_> = modules.iter().map(|module| &module.name).collect();
    let noun = if modules.len() == 1 { "module" } else { "modules" };
    let fix =
        Fix::from_finding(format!("{} is in the {noun} {}.", quote_masked(software.get_name()), format_list(&names)));
    let is_loaded = |module: &Module| environment.loaded_modules.contains(&module.name);
    Some(if modules.iter().any(is_loaded) { fix } else { add_load_command(fix.with_hint(ADD_LINE_HINT), first) })
}

fn judge_spelling(software: &Software, facts: &SoftwareFacts) -> Option<Fix> {
    let installed = [&facts.installed.similar_paths[..], &facts.interpreter.similar_paths].concat();
    let is_command = matches!(software, Software::Command(_));
    let (path, replacement) = match (&installed[..], &facts.local.similar_paths[..]) {
        ([], [path]) if is_command => (path, path.to_str()?),
        ([path], []) if is_command => (path, path.file_name()?.to_str()?),
        ([path], []) | ([], [path]) => (path, path.file_name()?.to_str()?.trim_end_matches(".py")),
        _ => return None,
    };
    let noun = if is_command { "command" } else { "package" };
    let finding = format!("A {noun} with a similar name exists: {}.", quote_path(path));
    Some(Fix::from_finding(finding).with_hint(write_replacement_hint(replacement, software.get_name())))
}
