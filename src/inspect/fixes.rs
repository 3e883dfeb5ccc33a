//! Selects and runs the probes for a job's error.

use super::LogResult;
use super::logs::LogReader;
use super::probes::{
    AccessProbe, DirectoryProbe, EnvironmentProbe, InputProbe, InterpreterLibraryProbe, ModuleContentProbe,
    ModuleNameProbe, ModuleSources, PathProbe, PatternProbe, Probe, ShadowProbe, SpaceProbe, UserLibraryProbe,
    Viewpoint,
};
use crate::diagnose::fixes::facts::{DirectoryFacts, EnvironmentFacts, PathFacts, Software, SoftwareFacts};
use crate::diagnose::fixes::{self, Fix, JobEnvironment, Operation, PathUse, Problem};
use crate::diagnose::log::ErrorSubject;
use crate::diagnose::script::ScriptFailure;
use crate::host;
use crate::model::{Cause, Diagnosis, Exit, Finding, FindingKind, Job};
use std::path::{Path, PathBuf};

const SYSTEM_COMMAND_DIRECTORIES: [&str; 3] = ["/usr/local/bin", "/usr/bin", "/bin"];
const SYSTEM_PREFIXES: [&str; 2] = ["/usr", "/usr/local"];

pub async fn find_fix(reader: &mut LogReader, failure: ScriptFailure<'_>, result: &LogResult) -> Fix {
    let job = failure.job;
    if failure.subject.is_none() && job.outcome.exit != Some(Exit::NO_OUTPUT_FILE) {
        return Fix::default();
    }
    let environment = JobEnvironment::new(failure);
    let location = failure.diagnosis.and_then(|diagnosis| diagnosis.location.as_ref());
    let location = location.filter(|location| !location.is_batch_script_copy() && !location.file.starts_with('<'));
    let source_location =
        location.and_then(|location| Some((environment.resolve_path(&location.file)?, location.line as usize)));
    let mut inspection = Inspection {
        viewpoint: Viewpoint::new(job, result.files.first().map(|file| Path::new(&file.path))),
        source_directory: source_location.as_ref().and_then(|(path, _)| Some(path.parent()?.into())),
        reader,
        job,
        environment,
    };
    let (Some(subject), Some(diagnosis)) = (failure.subject, failure.diagnosis) else {
        return inspection.inspect_log_paths().await.unwrap_or_default();
    };
    let fix = match fixes::identify_problem(subject, &inspection.environment) {
        Some(problem) => inspection.inspect_problem(problem).await,
        // The batch script's own lines are quoted from the submitted text.
        None if failure.get_reported_line().is_some() => None,
        None => inspection.inspect_inputs(subject, diagnosis, source_location).await,
    };
    fix.unwrap_or_default()
}

struct Inspection<'a> {
    reader: &'a mut LogReader,
    job: &'a Job,
    environment: JobEnvironment<'a>,
    viewpoint: Viewpoint,
    /// The directory of the source file in which the error occurred.
    source_directory: Option<PathBuf>,
}

impl Inspection<'_> {
    async fn run_probe<P: Probe>(&mut self, probe: P) -> Option<P::Facts> {
        self.reader.prober.run_probe(self.job, &probe).await
    }

    async fn inspect_problem(&mut self, problem: Problem) -> Option<Fix> {
        match problem {
            Problem::MissingSoftware(software) => Some(self.inspect_software(software).await),
            Problem::UnknownModule(requested) => {
                let probe = ModuleNameProbe { requested: requested.clone(), sources: self.get_module_sources() };
                Some(fixes::judge_module_name(&requested, &self.run_probe(probe).await?))
            }
            Problem::UnknownEnvironment(name) => {
                Some(fixes::judge_environment_name(&name, &self.find_environments(None).await))
            }
            Problem::CondaUnavailable => Some(fixes::judge_conda_setup(&self.find_environments(None).await)),
            Problem::UnexpectedModule(name) => self.inspect_shadowing(name).await,
            Problem::MissingPath(usage) => self.inspect_missing_path(&usage).await,
            Problem::DeniedPath(usage) => self.inspect_access(&usage).await,
            Problem::NoSpace { path, is_quota } => self.inspect_space(path, is_quota).await,
        }
    }

    async fn inspect_inputs(
        &mut self,
        subject: &ErrorSubject,
        diagnosis: &Diagnosis,
        location: Option<(PathBuf, usize)>,
    ) -> Option<Fix> {
        let query = fixes::identify_input_query(subject);
        let needs_source_line = location.is_some() && !subject.values.contains_key("source");
        if query.is_none() && !needs_source_line {
            return None;
        }
        let mut arguments =
            Vec::from_iter(subject.values.get("path").and_then(|path| self.environment.resolve_path(path)));
        arguments.extend(self.environment.list_argument_paths());
        let directory = self.environment.directory.clone();
        let probe =
            InputProbe { query: query.clone(), location, arguments, directory, viewpoint: self.viewpoint.clone() };
        let facts = self.run_probe(probe).await?;
        let mut fix = query.and_then(|query| fixes::judge_inputs(subject, &query, &facts)).unwrap_or_default();
        // Perl's `die` need not name the file that it could not open.
        if subject.cause == Cause::FileNotFound
            && let Some(path) = facts.source_line.as_deref().and_then(fixes::find_path_literal)
        {
            let usage = PathUse { path: path.into(), operation: Operation::Unknown };
            fix = self.inspect_missing_path(&usage).await.unwrap_or_default();
        }
        let mut context = diagnosis.evidence.iter().flat_map(|evidence| evidence.before.iter().chain(&evidence.after));
        if let (true, Some(line), Some(location)) = (needs_source_line, &facts.source_line, &diagnosis.location)
            && !line.is_empty()
            && !context.any(|quoted| quoted.contains(line))
        {
            let text = format!(
                "Line {} of {} is now {}.",
                location.line,
                fixes::quote_masked(&location.file),
                fixes::quote_masked(line)
            );
            fix.findings.insert(0, Finding { kind: FindingKind::Source, text });
        }
        Some(fix)
    }

    /// The working directory first, then the other directories that belong to the job.
    fn list_project_directories(&self) -> Vec<PathBuf> {
        let work_dir = self.job.files.work_dir.as_deref().map(PathBuf::from);
        let environment = &self.environment;
        let mut directories = Vec::new();
        for directory in [&environment.directory, &environment.script_directory, &self.source_directory, &work_dir]
            .into_iter()
            .flatten()
        {
            if !directories.contains(directory) {
                directories.push(directory.clone());
            }
        }
        directories
    }

    /// Adds the parent of the working directory, unless other users share it.
    fn list_nearby_directories(&self) -> Vec<PathBuf> {
        let mut directories = self.list_project_directories();
        let parent = directories
            .first()
            .filter(|directory| **directory != self.environment.home)
            .and_then(|directory| directory.parent());
        directories.extend(parent.filter(|parent| parent.components().count() > 2).map(PathBuf::from));
        directories
    }

    fn get_module_sources(&self) -> ModuleSources {
        let paths = [&self.environment.module_directories[..], &self.reader.settings.module_paths].concat();
        ModuleSources::new(paths, self.environment.home.clone())
    }

    async fn find_environments(&mut self, software: Option<Software>) -> EnvironmentFacts {
        let probe = EnvironmentProbe {
            software,
            home: self.environment.home.clone(),
            project_directories: self.list_nearby_directories(),
        };
        self.run_probe(probe).await.unwrap_or_default()
    }

    async fn inspect_software(&mut self, software: Software) -> Fix {
        let directories = self.list_installation_directories(&software).await;
        let installed = DirectoryProbe { software: software.clone(), directories, tree_roots: Vec::new() };
        let directories = match software {
            Software::Command(_) => self.list_project_directories(),
            _ => self.list_nearby_directories(),
        };
        let mut tree_roots = Vec::from_iter(directories.first().cloned());
        if !matches!(software, Software::PythonPackage(_) | Software::RPackage(_)) {
            tree_roots.push(self.environment.home.clone());
        }
        let local = DirectoryProbe { software: software.clone(), tree_roots, directories };
        let modules = ModuleContentProbe { software: software.clone(), sources: self.get_module_sources() };
        let facts = SoftwareFacts {
            interpreter: self.search_interpreter_libraries(&software).await.unwrap_or_default(),
            installed: self.run_probe(installed).await.unwrap_or_default(),
            local: self.run_probe(local).await.unwrap_or_default(),
            environments: self.find_environments(Some(software.clone())).await,
            modules: self.run_probe(modules).await.unwrap_or_default(),
        };
        fixes::judge_software(&software, &facts, &self.environment)
    }

    async fn search_interpreter_libraries(&mut self, software: &Software) -> Option<DirectoryFacts> {
        if !matches!(software, Software::PythonPackage(_) | Software::RPackage(_)) {
            return None;
        }
        let prefixes = match self.environment.activated_environment.clone() {
            Some(name) => {
                let environments = self.find_environments(None).await.environments.into_iter();
                environments.map(|environment| environment.prefix).filter(|prefix| prefix.ends_with(&name)).collect()
            }
            None => SYSTEM_PREFIXES.map(PathBuf::from).to_vec(),
        };
        let directories = self.run_probe(InterpreterLibraryProbe { software: software.clone(), prefixes }).await?;
        self.run_probe(DirectoryProbe { software: software.clone(), directories, tree_roots: Vec::new() }).await
    }

    async fn list_installation_directories(&mut self, software: &Software) -> Vec<PathBuf> {
        let home = self.environment.home.clone();
        let mut directories = self.environment.list_search_directories(software.get_search_variable());
        match software {
            Software::Command(_) => {
                directories.extend([".local/bin", "bin", ".cargo/bin", "go/bin"].map(|name| home.join(name)));
                directories.extend(SYSTEM_COMMAND_DIRECTORIES.map(PathBuf::from));
                // The owner's own shell probably has the `PATH` that the job inherited.
                if self.reader.prober.get_identity().account.uid == host::get_uid() {
                    let path = std::env::var("PATH").unwrap_or_default();
                    directories.extend(std::env::split_paths(&path).filter(|directory| directory.is_absolute()));
                }
            }
            Software::Header(_) => directories.extend([".local/include", "include"].map(|name| home.join(name))),
            Software::PerlModule(_) => directories.push(home.join("perl5/lib/perl5")),
            Software::Library(_) | Software::LinkedLibrary(_) => {
                directories.extend([".local/lib", ".local/lib64", "lib"].map(|name| home.join(name)))
            }
            Software::RPackage(_) | Software::PythonPackage(_) => {
                let probe = UserLibraryProbe { software: software.clone(), home };
                directories.extend(self.run_probe(probe).await.unwrap_or_default());
            }
        }
        directories
    }

    async fn inspect_shadowing(&mut self, name: String) -> Option<Fix> {
        let directory = self.source_directory.clone().or(self.environment.directory.clone())?;
        let mut prefixes = SYSTEM_PREFIXES.map(PathBuf::from).to_vec();
        prefixes.push(self.environment.home.join(".local"));
        prefixes
            .extend(self.find_environments(None).await.environments.into_iter().map(|environment| environment.prefix));
        let facts = self.run_probe(ShadowProbe { name: name.clone(), directory, prefixes }).await??;
        Some(fixes::judge_shadowing(&name, &facts))
    }

    async fn probe_path(
        &mut self,
        path: &Path,
        operation: Operation,
        relative_path: Option<&str>,
    ) -> Option<PathFacts> {
        let mut base_directories = self.list_nearby_directories();
        base_directories.push(self.environment.home.clone());
        let viewpoint = self.viewpoint.clone();
        let relative_path = relative_path.map(|path| path.trim_start_matches("./").into());
        self.run_probe(PathProbe { path: path.into(), operation, relative_path, base_directories, viewpoint }).await?
    }

    async fn inspect_missing_path(&mut self, usage: &PathUse) -> Option<Fix> {
        if usage.path.contains(['~', '$'])
            && let Some(fix) = self.inspect_unexpanded_path(usage).await
        {
            return Some(fix);
        }
        // A template, a URL or a Windows path names no file.
        if usage.path.contains(['$', '%']) || usage.path.contains(":/") {
            return None;
        }
        if usage.path.contains(['*', '?']) {
            return self.inspect_pattern(&usage.path).await;
        }
        self.inspect_literal_path(usage).await
    }

    async fn inspect_pattern(&mut self, path: &str) -> Option<Fix> {
        let (parent, pattern) = path.rsplit_once('/').unwrap_or((".", path));
        if parent.contains(['*', '?']) {
            return None;
        }
        let directory = self.environment.resolve_path(parent)?;
        let probe =
            PatternProbe { directory: directory.clone(), pattern: pattern.into(), viewpoint: self.viewpoint.clone() };
        match self.run_probe(probe).await? {
            Some(facts) => Some(fixes::judge_pattern(&directory, pattern, &facts)),
            None => self.inspect_literal_path(&PathUse { path: parent.into(), operation: Operation::Read }).await,
        }
    }

    async fn inspect_literal_path(&mut self, usage: &PathUse) -> Option<Fix> {
        let path = self.environment.resolve_path(&usage.path)?;
        let relative_path =
            if usage.path.starts_with('/') { strip_spool_directory(&usage.path) } else { Some(usage.path.as_str()) };
        let facts = self.probe_path(&path, usage.operation, relative_path).await?;
        Some(fixes::judge_missing_path(usage, &path, &self.environment, &facts))
    }

    async fn inspect_unexpanded_path(&mut self, usage: &PathUse) -> Option<Fix> {
        // The working directory may have been prepended to the literal.
        let start = ["/~/", "/$HOME/", "/${HOME}/"]
            .iter()
            .find_map(|literal| usage.path.find(literal))
            .map_or(0, |index| index + 1);
        let literal = &usage.path[start..];
        let expanded = self.environment.expand_literal(literal).filter(|expanded| expanded != literal)?;
        let expanded = self.environment.resolve_path(&expanded)?;
        let fix = fixes::judge_unexpanded_path(usage, &expanded);
        Some(match self.probe_path(&expanded, usage.operation, None).await {
            Some(facts) => {
                let usage = PathUse { path: expanded.to_str()?.into(), operation: usage.operation };
                fix.merge_fix(fixes::judge_missing_path(&usage, &expanded, &self.environment, &facts))
            }
            None => fix,
        })
    }

    async fn inspect_access(&mut self, usage: &PathUse) -> Option<Fix> {
        let probe =
            AccessProbe { path: self.environment.resolve_path(&usage.path)?, viewpoint: self.viewpoint.clone() };
        Some(fixes::judge_access(usage.operation, &self.run_probe(probe).await??))
    }

    /// Slurm could not open one of the job's logs.
    async fn inspect_log_paths(&mut self) -> Option<Fix> {
        let mut fix = Fix::default();
        for pattern in self.job.list_log_patterns() {
            let usage = PathUse { path: self.job.expand_likely_path(&pattern), operation: Operation::OpenLog };
            let mut found = self.inspect_missing_path(&usage).await.unwrap_or_default();
            if found.hint.is_none() {
                found = found.merge_fix(self.inspect_access(&usage).await.unwrap_or_default());
            }
            if !found.findings.iter().all(|finding| fix.findings.contains(finding)) {
                fix.findings.extend(found.findings);
                fix.commands.extend(found.commands);
                fix.hint = fix.hint.or(found.hint);
            }
        }
        Some(fix)
    }

    async fn inspect_space(&mut self, path: Option<String>, is_quota: bool) -> Option<Fix> {
        let named_path = path.and_then(|path| self.environment.resolve_path(&path));
        let is_named = named_path.is_some();
        let paths = match named_path {
            Some(path) => vec![path],
            None => self.environment.list_written_paths(),
        };
        for path in paths {
            let Some(Some(facts)) = self.run_probe(SpaceProbe { path, viewpoint: self.viewpoint.clone() }).await else {
                continue;
            };
            let fix = fixes::judge_space(&facts, is_named, is_quota);
            if !fix.findings.is_empty() {
                return Some(fix);
            }
        }
        None
    }
}

/// Returns `lib.sh` for `/var/spool/slurmd/job00012/lib.sh`, which is beside Slurm's copy of the script.
fn strip_spool_directory(path: &str) -> Option<&str> {
    let (job_id, rest) = path.split_once("/job")?.1.split_once('/')?;
    (job_id.len() >= 5 && job_id.bytes().all(|byte| byte.is_ascii_digit())).then_some(rest)
}
