use super::*;
use crate::diagnose::log::{Catalog, LogExcerpt};
use crate::model::{Exit, Seconds, Trust};
use std::sync::LazyLock;

static CATALOG: LazyLock<Catalog> = LazyLock::new(|| Catalog::with_site_files(&[]).unwrap());
const SCRIPT_COPY: &str = "/var/spool/slurmd/job00007/slurm_script";

struct Case {
    job: Job,
    text: String,
    submit_line: &'static str,
    log: String,
}

/// `body` starts on line 2. In `log`, `@` stands for Slurm's copy of the script.
fn create_case(body: &str, log: &str) -> Case {
    let mut job =
        Job { id: "7".into(), user: Some("ann".into()), state: State::Failed, trust: Trust::Slurm, ..Job::default() };
    job.submission.command = Some("/w/job.sh".into());
    job.files.work_dir = Some("/w".into());
    job.outcome.exit = Some(Exit { code: 1, signal: 0 });
    job.allocation.memory = Some(60 << 20);
    job.times.time_limit = Some(Seconds::minutes(10));
    Case {
        job,
        text: format!("#!/bin/bash\n{body}\n"),
        submit_line: "sbatch job.sh",
        log: log.replace('@', SCRIPT_COPY) + "\n",
    }
}

impl Case {
    fn with_state(mut self, state: State) -> Self {
        self.job.state = state;
        self
    }

    fn inspect<T>(&self, inspect: impl FnOnce(ScriptFailure) -> T) -> T {
        let report =
            CATALOG.analyze_logs(&self.job, &[LogExcerpt { path: "/w/slurm-7.out".into(), text: self.log.clone() }]);
        let source = JobScript::new(&self.job, Some(&self.text), Some(self.submit_line));
        inspect(ScriptFailure::new(&self.job, &source, &report, Some("/home/ann")))
    }

    fn describe(&self) -> String {
        format_fix(self.inspect(|failure| failure.find_fix(Fix::default())))
    }

    fn compare_with(&self, previous: &Case, old_text: Option<&str>) -> String {
        let current = ScriptRun::new(&self.job, Some(&self.text), Some(self.submit_line));
        let previous = ScriptRun::new(&previous.job, old_text, Some(previous.submit_line));
        format_fix(self.inspect(|failure| describe_changes(failure, &current, &previous)))
    }
}

fn format_fix(fix: Fix) -> String {
    let findings = fix.findings.into_iter().map(|finding| finding.text);
    findings.chain(fix.hint.map(|hint| format!("Hint: {hint}"))).chain(fix.commands).collect::<Vec<_>>().join("\n")
}

#[track_caller]
fn assert_contains(text: &str, expected: &[&str]) {
    assert!(expected.iter().all(|part| text.contains(part)), "{text}");
}

#[test]
fn failing_line_is_quoted_and_masked() {
    let text = create_case("tool --password=hunter2hunter2", "@: line 2: tool: command not found").describe();
    assert_eq!(text, "Line 2 of `job.sh` is `tool --password=***`.");
}

#[test]
fn line_of_another_file_is_not_looked_up_in_the_script() {
    assert_eq!(create_case("bash sub/job.sh", "sub/job.sh: line 2: tool: command not found").describe(), "");
}

#[test]
fn script_path_comes_from_the_command_or_the_submit_line() {
    let find_path = |command: Option<&str>, line| {
        let mut job = create_case("", "").job;
        job.submission.command = command.map(Into::into);
        JobScript::new(&job, None, Some(line)).path
    };
    assert_eq!(find_path(Some("/a b/./job.sh x.txt"), "").as_deref(), Some("/a b/job.sh"));
    assert_eq!(find_path(None, "sbatch -t 5 sub/job.sh x").as_deref(), Some("/w/sub/job.sh"));
    assert_eq!(find_path(None, "sbatch -J my job j.sh"), None);
}

#[test]
fn empty_variable_is_found_behind_a_path() {
    for (body, path, expected) in [
        ("cp \"$ROOT/genome.fa\" .", "/genome.fa", "Hint: Set `ROOT`"),
        ("OUT=$SCRATCH/$USER\ncp $OUT/x .", "/ann/x", "`$SCRATCH` was empty"),
        ("DATA_DIR=/d\ncp ${DATADIR}/x.fa .", "/x.fa", "line 2 sets `DATA_DIR`"),
        ("cp $D/x.fa .\nD=/d", "/x.fa", "set only on line 3"),
        ("cp in/s_$SLURM_ARRAY_TASK_ID.fq .", "in/s_.fq", "`--array`"),
        ("cp $1/x.fa .", "/x.fa", "`$1` is an argument"),
        ("for s in a b; do cp $ROOT/$s.fa .; done", "/a.fa", "`$ROOT` was empty"),
        ("cp \"$INPUT\" .", "", "`$INPUT` was empty"),
    ] {
        let log = format!("cp: cannot stat '{path}': No such file or directory");
        assert_contains(&create_case(body, &log).describe(), &[expected]);
    }
}

#[test]
fn variable_with_a_value_is_not_reported() {
    for (body, path) in [
        ("cp $ROOT/genome.fa .", "/data/genome.fa"),
        ("cp $ROOT/genome.fa /genome.fa", "/genome.fa"),
        ("cp $ROOT/genome.fa .", r"/data'$'\r''/genome.fa"),
        ("cp ${PREFIX}genome.fa .", "genome.fa"),
        ("cp '$ROOT/genome.fa' .", "/genome.fa"),
        ("cp ${ROOT:-}/genome.fa $A/$B", "/genome.fa"),
    ] {
        let text = create_case(body, &format!("cp: cannot stat '{path}': No such file or directory")).describe();
        assert!(!text.contains("empty") && !text.contains("Hint"), "{text}");
    }
}

#[test]
fn ignored_directive_explains_a_limit() {
    for (body, state, expected) in [
        ("cd /w\n#SBATCH --mem=3G", State::OutOfMemory, "Hint: Move every `#SBATCH` line above line 2"),
        ("# SBATCH --mem 3000", State::OutOfMemory, "Hint: Start line 2 with `#SBATCH`"),
        ("  #SBATCH -t 1-0", State::Timeout, "Hint: Remove the indentation"),
        ("#SBATCH \u{2013}time=30", State::Timeout, "Hint: Retype the dashes"),
    ] {
        assert_contains(&create_case(body, "").with_state(state).describe(), &["was ignored", expected]);
    }
}

#[test]
fn directive_that_would_not_help_has_no_hint() {
    let describe = |body| create_case(body, "").with_state(State::OutOfMemory).describe();
    assert_eq!(describe("#SBATCH --mem=60M\n# SBATCH --mem=3G\n##SBATCH --mem=4G\n# SBATCH -t 5"), "");
    let text = describe("cd /w\n#SBATCH --mem=10M");
    assert!(text.contains("was ignored") && !text.contains("Hint"), "{text}");
}

#[test]
fn command_line_options_are_considered() {
    let case = create_case("cd /w\n#SBATCH --mem=3G", "").with_state(State::OutOfMemory);
    assert_contains(&Case { submit_line: "sbatch --mem=60M job.sh", ..case }.describe(), &["remove `--mem=60M`"]);
    let case = create_case("train", "").with_state(State::OutOfMemory);
    assert_contains(
        &Case { submit_line: "sbatch job.sh --mem=3G", ..case }.describe(),
        &["Put `--mem=3G` before `job.sh`"],
    );
}

#[test]
fn variable_in_a_directive_explains_a_missing_log() {
    let mut case = create_case("#SBATCH -o $HOME/logs/%j.out", "");
    case.job.outcome.exit = Some(Exit::NO_OUTPUT_FILE);
    assert_contains(&case.describe(), &["does not expand variables", "Hint: Write the path in full"]);
    assert_eq!(Case { submit_line: "sbatch -o logs/x job.sh", ..case }.describe(), "");
}

#[test]
fn space_after_a_backslash_explains_the_next_line() {
    let body = "train \\ \n  --epochs 3\nplot";
    assert_contains(&create_case(body, "@: line 3: --epochs: command not found").describe(), &["backslash on line 2"]);
    assert!(!create_case(body, "@: line 4: plot: command not found").describe().contains("Hint"));
}

#[test]
fn python_run_by_a_shell_is_recognised() {
    let error = "@: line 2: import: command not found";
    assert_contains(&create_case("import json", error).describe(), &["`#!/usr/bin/env python3`"]);
    assert_contains(
        &create_case("bash a.py", "a.py: line 1: import: command not found").describe(),
        &["`python3 a.py`"],
    );
    let text = create_case("pythn <<END\nimport json\nEND", "@: line 2: pythn: command not found").describe();
    assert!(!text.contains("Hint"), "{text}");
}

#[test]
fn source_under_wrap_is_explained() {
    let mut case = create_case("", "@: 4: source: not found");
    case.job.submission.command = None;
    case.submit_line = "sbatch --wrap source env.sh";
    case.text = "#!/bin/sh\n# This script was created by sbatch --wrap.\n\nsource env.sh\n".into();
    assert_contains(&case.describe(), &["The `--wrap` command is `source env.sh`", "Write `.` instead"]);
}

#[test]
fn line_endings_matter_only_where_a_shell_or_the_kernel_reads_them() {
    let case = create_case(
        "cd sub\nsource env.sh\n./a.py\npython3 b.py\ncd $X\n./c.sh",
        r"env.sh: line 2: $'\r': command not found",
    );
    case.inspect(|failure| {
        let files = list_called_files(failure);
        assert_eq!(files.iter().map(|file| file.path.as_str()).collect::<Vec<_>>(), ["/w/sub/env.sh", "/w/sub/a.py"]);
        let fix = judge_line_endings(failure, &files[0], "A=1\r\n\r\n").unwrap();
        assert_eq!(fix.commands, [r"sed -i 's/\r$//' /w/sub/env.sh"]);
        assert_eq!(judge_line_endings(failure, &files[1], "#!/usr/bin/python3\nx = 1\r\n"), None);
    });
}

#[test]
fn redirected_logs_exclude_data_and_unknown_paths() {
    let body =
        "L=~/logs\na >$L/$SLURM_JOB_ID.txt 2>&1\nb >table.csv\ngrep x y >x.log\nc 2>$X/e\nd 2>/dev/null\ne >e.out";
    let list_paths =
        |log| create_case(body, log).inspect(list_redirected_logs).into_iter().map(|log| log.path).collect::<Vec<_>>();
    assert_eq!(list_paths(""), ["/w/e.out", "/home/ann/logs/7.txt"]);
    assert!(list_paths("@: line 4: b: command not found").is_empty());
}

#[test]
fn changes_cover_lines_options_resources_and_nodes() {
    let mut old = create_case("# first\nmodule load gcc\ntrain --batch 384", "");
    old.job.allocation.memory = Some(8 << 30);
    old.job.allocation.nodes = Some("n1".into());
    let mut new =
        create_case("# second\ntrain --batch 6144", "@: line 3: 9 Illegal instruction     (core dumped) train");
    new.job.allocation.nodes = Some("n2".into());
    new.submit_line = "sbatch -J other -C old job.sh b";
    assert_eq!(
        new.compare_with(&old, Some(&old.text)),
        "Changed since `job.sh` last completed (job `7`): line 3 was `train --batch 384` and is now `train --batch 6144`; \
         `module load gcc` was removed; the arguments were none and are now `b`; `sbatch` now has `--constraint=old`; \
         memory went from 8G to 60M; it ran on `n1` then, and on `n2` now."
    );
}

#[test]
fn nothing_is_claimed_without_the_old_text_or_a_difference() {
    let old = create_case("train --batch 384", "");
    assert_eq!(create_case("train --batch 6144", "").compare_with(&old, None), "");
    assert_eq!(old.compare_with(&old, Some(&old.text)), "");
}

#[test]
fn stored_run_is_masked() {
    let case = create_case("export API_KEY=hunter2hunter2", "");
    let run = ScriptRun::new(&case.job, Some(&case.text), Some("sbatch job.sh --token hunter2hunter2"));
    assert!(!serde_json::to_string(&run).unwrap().contains("hunter2"));
}

#[test]
fn spaced_assignment_explains_its_consequences() {
    for (body, log, expected) in [
        ("OUT = a/b\nmkdir $OUT", "@: line 2: OUT: command not found\nmkdir: missing operand", "`OUT=a/b`"),
        ("n =4\nrun $n", "@: line 2: n: command not found", "`n=4`"),
        ("ref= a.fa\nrun $ref", "@: line 2: a.fa: command not found", "`ref=a.fa`"),
        ("export N = 4", "@: line 2: export: `=': not a valid identifier", "`export N=4`"),
    ] {
        assert_contains(&create_case(body, log).describe(), &["Hint: Remove the spaces", expected]);
    }
    assert!(!create_case("DISPLAY= plot", "@: line 2: plot: command not found").describe().contains("Hint"));
}

#[test]
fn variable_without_export_is_found() {
    let describe = |body| create_case(body, "KeyError: 'DATA_ROOT'").describe();
    assert_contains(&describe("DATA_ROOT=/d\npython a.py"), &["Hint: Put `export` before the assignment on line 2"]);
    for body in ["export DATA_ROOT=/d\npython a.py", "DATA_ROOT=/d\nexport DATA_ROOT", "DATA_ROOT=/d python a.py"] {
        assert_eq!(describe(body), "", "{body}");
    }
}

#[test]
fn unset_variable_explains_a_missing_argument() {
    let r_error = "Error in if (n > 1) 2 : missing value where TRUE/FALSE needed";
    let python_error = "a.py: error: argument -n: expected one argument";
    for (body, log, expected) in [
        ("prepare\nRscript a.R $COUNT", r_error, "Hint: Set `COUNT`"),
        ("N_RUNS=3\npython a.py -n $NRUNS", python_error, "line 2 sets `N_RUNS`"),
        ("python a.py -n $1", python_error, "`$1` is an argument"),
        ("python a.py -n $SLURM_CPUS_PER_TASK", python_error, "--cpus-per-task=N"),
    ] {
        assert_contains(&create_case(body, log).describe(), &[expected]);
    }
    for (body, log) in [("N=3\nRscript a.R $N", r_error), ("Rscript a.R $N", "Error in f() : object 'x' not found")] {
        assert!(!create_case(body, log).describe().contains("Hint"), "{body}");
    }
}

#[test]
fn array_range_is_compared_with_the_failed_task() {
    let index_error = "Traceback (most recent call last):\n  File \"a.py\", line 3, in <module>\n    \
        t = values[int(sys.argv[1])]\nIndexError: list index out of range";
    let describe = |range: &str, task: &str, log| {
        let mut case = create_case(&format!("#SBATCH --array={range}\npython a.py $SLURM_ARRAY_TASK_ID"), log);
        case.job.array_job_id = Some("5".into());
        case.job.array_task_id = Some(task.into());
        case.describe()
    };
    assert_contains(&describe("1-4%2", "4", index_error), &["`--array=0-3%2`"]);
    assert_contains(&describe("0-9", "8", index_error), &["more tasks than the list has items"]);
    assert_eq!(describe("1-4", "1", index_error), "");
    let sed_error = "sed: -e expression #1, char 2: invalid usage of line address 0";
    assert_contains(&describe("0-3", "0", sed_error), &["`--array=1-4`"]);
}

#[test]
fn java_heap_is_compared_with_the_jobs_memory() {
    let find_fix = |body| {
        let mut case = create_case(body, "java.lang.OutOfMemoryError: Java heap space");
        case.job.allocation.memory = Some(10_000 << 20);
        case.inspect(|failure| failure.find_fix(Fix::default()))
    };
    let fix = find_fix("java -Xmx1g -jar a.jar");
    assert!(fix.replaces_memory_advice);
    assert_contains(&format_fix(fix), &["`-Xmx1g`", "Hint: Write `-Xmx8000m`"]);
    assert_contains(&format_fix(find_fix("gatk --java-options '-Xmx8G'")), &["`-Xmx16384m` and `--mem=20480M`"]);
    assert_eq!(find_fix("java -jar a.jar"), Fix::default());
}

#[test]
fn time_limit_that_looks_like_hours_is_explained() {
    let describe = |value: &str, minutes| {
        let mut case = create_case(&format!("#SBATCH -t {value}\nrun"), "").with_state(State::Timeout);
        case.job.times.time_limit = Some(Seconds::minutes(minutes));
        case.describe()
    };
    assert_contains(&describe("48:00", 48), &["`--time=48:00:00`"]);
    assert_eq!(describe("30:00", 30), "");
    assert_eq!(describe("2:00:00", 120), "");
}

#[test]
fn bash_syntax_under_sh_is_explained() {
    let case = create_case("sh all.sh", "all.sh: 2: Syntax error: \"(\" unexpected");
    assert_contains(&case.describe(), &["Hint: Write `bash` in place of `sh`"]);
    let mut case = create_case("x=(a b)", "@: 2: Syntax error: \"(\" unexpected");
    case.text = case.text.replace("bash", "sh");
    assert_contains(&case.describe(), &["Hint: Change its first line"]);
}

#[test]
fn unquoted_path_with_a_space_is_found() {
    let log = "wc: Data/a.csv: No such file or directory";
    assert_contains(&create_case("F='/w/Field Data/a.csv'\nwc $F", log).describe(), &["`\"$F\"`"]);
    assert!(!create_case("F='-l Data/a.csv'\nwc $F", log).describe().contains("Hint"));
}

#[test]
fn existing_directory_is_the_cause_only_under_errexit() {
    let log = "mkdir: cannot create directory 'out': File exists";
    assert_contains(&create_case("set -eu\nmkdir out", log).describe(), &["Hint: Write `mkdir -p`"]);
    assert_eq!(create_case("mkdir out\nrun", log).describe(), "");
}

#[test]
fn usage_message_identifies_its_command() {
    let body = "tool sort -@ $SLURM_CPUS_PER_TASK a\ntool index a";
    assert_contains(&create_case(body, "Usage: tool sort [options]").describe(), &["Line 2", "--cpus-per-task=N"]);
}
