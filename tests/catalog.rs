//! The catalog of causes: every entry against its own samples, and whole logs against all of them together.

use jobherald::testing::{
    Catalog, CatalogFile, Cause, Diagnosis, Event, EventKind, Exit, Job, JobFiles, JobOutcome, LogExcerpt, State,
    Timestamp, Visibility, find_unread_step_logs, mask_secrets,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use std::fs;
use std::sync::LazyLock;
use strum::IntoEnumIterator;

static CATALOG: LazyLock<Catalog> = LazyLock::new(Catalog::default);

fn make_job(state: State, code: u8) -> Job {
    let exit = Some(Exit { code, signal: 0 });
    Job {
        id: "7".into(),
        state,
        files: JobFiles { work_dir: Some("/run".into()), ..JobFiles::default() },
        outcome: JobOutcome { exit, ..JobOutcome::default() },
        ..Job::default()
    }
}

fn make_log(path: &str, text: &str) -> LogExcerpt {
    LogExcerpt { path: path.into(), text: text.into() }
}

fn diagnose_failure(text: &str) -> Diagnosis {
    diagnose_logs(&CATALOG, &make_job(State::Failed, 1), &[make_log("out", text)]).expect("a diagnosis")
}

fn diagnose_logs(catalog: &Catalog, job: &Job, logs: &[LogExcerpt]) -> Option<Diagnosis> {
    catalog.analyze_logs(job, logs).diagnosis
}

fn load_site_file(text: &str) -> anyhow::Result<Catalog> {
    Ok(Catalog::with_site_files(&[CatalogFile { path: "site.toml".into(), text: text.into() }])?)
}

#[test]
fn every_entry_matches_its_samples() {
    assert_eq!(CATALOG.validate_entries(), [""; 0]);
}

#[test]
fn every_entry_has_a_near_miss() {
    for file in fs::read_dir("config/causes").unwrap() {
        let entries: toml::Table = fs::read_to_string(file.unwrap().path()).unwrap().parse().unwrap();
        for (name, entry) in entries {
            assert!(entry.get("near_misses").is_some(), "{name}");
        }
    }
}

#[test]
fn the_manual_lists_every_cause() {
    let manual = fs::read_to_string("docs/causes.md").unwrap();
    for cause in Cause::iter() {
        assert!(manual.contains(&format!("| `{}` |", cause.as_str())), "{cause:?}");
    }
}

/// The file explains its own format.
#[test]
fn whole_logs_get_the_right_cause_and_line() {
    let mut mismatches = Vec::new();
    for case in include_str!("catalog-logs.txt").split("\n=== ").skip(1) {
        let (title, text) = case.split_once('\n').unwrap();
        let [state, code, cause] = title.split(' ').take(3).collect::<Vec<_>>()[..] else { panic!("{title}") };
        let quoted = text.lines().find_map(|line| line.strip_prefix('»')).map(str::trim);
        let text = text.replace('»', "").replace('…', &"step done\n".repeat(100));
        let found =
            diagnose_logs(&CATALOG, &make_job(State::parse(state), code.parse().unwrap()), &[make_log("out", &text)]);
        let found = found.map(|found| (found.cause.as_str(), found.evidence.unwrap().text));
        if found != quoted.map(|quoted| (cause.trim_end_matches(':'), quoted.to_owned())) {
            mismatches.push(format!("{title}\n  {found:?}"));
        }
    }
    assert!(mismatches.is_empty(), "{}", mismatches.join("\n"));
}

#[test]
fn root_cause_names_its_consequence_and_has_public_text() {
    let found = diagnose_failure(
        "a\nb\nc\nd\nERROR: Unable to locate a modulefile for 'bwa/9'\nx.sh: line 2: bwa: command not found\ne\nf\n",
    );
    assert_eq!(
        found.summary,
        "The module `bwa/9` could not be found. That probably led to the later error: `bwa` was not found (at `x.sh:2`)."
    );
    let evidence = found.evidence.clone().unwrap();
    assert_eq!((evidence.before.concat().as_str(), evidence.after.len()), ("bcd", 2));
    let event = Event { diagnosis: Some(found), ..Event::new(EventKind::Failed, Timestamp::EPOCH, Job::default()) };
    let public = format!("{:?}", *event.with_visibility(Visibility::Public));
    assert!(!public.contains("bwa"), "{public}");
}

#[test]
fn a_value_may_be_on_the_next_line() {
    let found =
        diagnose_failure("Lmod has detected the following error: The following module(s) are unknown:\n\"bwa/9\"");
    assert_eq!(found.summary, "The module `bwa/9` could not be found.");
    assert_eq!(diagnose_failure("Fatal error:\n-----\nno token=abc").summary, "It stopped with `no token=***`.");
}

#[test]
fn colours_and_progress_bars_do_not_hide_a_line() {
    let found = diagnose_failure(
        " 10%|#  | 1/10 [00:01<00:09,  1.00it/s]\r 20%|## | 2/10 [00:02<00:08,  1.00it/s]\x1b[31mKey\x1b[0mError: 3\r\n",
    );
    assert_eq!(found.summary, "It stopped with `KeyError: 3`.");
    assert_eq!(found.evidence.unwrap().text, "20%|## | 2/10 [00:02<00:08,  1.00it/s]KeyError: 3");
}

#[test]
fn summary_includes_the_captured_value() {
    assert_eq!(
        diagnose_failure("ModuleNotFoundError: No module named 'torch'").summary,
        "The Python module `torch` was not found."
    );
    assert_eq!(diagnose_failure("Error: 'a' is not in 'b'").summary, "It reported `'a' is not in 'b'`.");
    assert_eq!(diagnose_failure("ERROR in mesh.F90").summary, "It reported `ERROR in mesh.F90`.");
}

#[test]
fn advice_after_the_message_is_quoted_and_masked() {
    let diagnosis = diagnose_failure("Error: the grid is too coarse\nHint: run it with --refine --token abc123xyz");
    assert_eq!(diagnosis.findings[0].text, "The program suggests `Hint: run it with --refine --token ***`.");
    assert_eq!(diagnose_failure("Error: the grid is too coarse\nPlease report this to the authors.").findings, []);
}

#[test]
fn headline_omits_long_argument_lists_and_ends_with_a_whole_sentence() {
    let arguments = "::Float64, ".repeat(20);
    assert_eq!(
        diagnose_failure(&format!("ERROR: MethodError: no method matching fit({arguments})")).summary,
        "Julia stopped with `MethodError: no method matching fit(…)`."
    );
    let sentence = "the cell is too thin for one of the cutoffs, e.g. the first";
    assert_eq!(
        diagnose_failure(&format!("Error: {sentence}. {}", "More text follows. ".repeat(9))).summary,
        format!("It reported `{sentence}`.").as_str()
    );
}

#[test]
fn message_continues_past_r_line_wrapping_and_repeated_lines() {
    assert_eq!(
        diagnose_failure("Error in fit(x) : Sample\n  \"b7\"\n  has one level\nExecution halted").summary,
        "R stopped with `Sample \"b7\" has one level`."
    );
    assert_eq!(
        diagnose_failure("Fatal error:\nThe grid is odd\nThe grid is odd\n  along x").summary,
        "It stopped with `The grid is odd along x`."
    );
}

#[test]
fn headline_names_the_location_once() {
    assert_eq!(diagnose_failure("lua: fit.lua:4: no cells").summary, "It reported `fit.lua:4: no cells`.");
}

#[test]
fn a_long_line_is_cut_around_its_error() {
    let text = diagnose_failure(&format!("{}write: Disk quota exceeded", "é ".repeat(50_000))).evidence.unwrap().text;
    assert!(text.starts_with('…') && text.ends_with("Disk quota exceeded") && text.chars().count() == 300, "{text}");
}

#[test]
fn the_strongest_line_wins_whichever_log_holds_it() {
    let logs = [
        make_log("err", "MPI_ABORT was invoked on rank 0"),
        make_log("out", "ERROR: Lost atoms: original 9 current 8"),
    ];
    assert_eq!(diagnose_logs(&CATALOG, &make_job(State::Failed, 1), &logs).unwrap().evidence.unwrap().path, "out");
}

#[test]
fn failed_step_makes_an_error_in_a_completed_job_conclusive() {
    let logs = [make_log("out", "Error: the mesh has holes\nstep 1 done\nstep 2 done")];
    let mut job = make_job(State::Completed, 0);
    assert_eq!(diagnose_logs(&CATALOG, &job, &logs), None);
    job.outcome.derived_exit = Some(Exit { code: 1, signal: 0 });
    assert_eq!(diagnose_logs(&CATALOG, &job, &logs).unwrap().cause, Cause::ProgramError);
}

#[test]
fn log_without_a_record_shows_how_its_last_job_ended() {
    let text = "slurmstepd: error: *** JOB 5 ON n1 CANCELLED AT 2025-01-01T10:00:00 ***\nstarting\n\
                slurmstepd: error: *** JOB 6 ON n1 CANCELLED AT 2025-01-01T11:00:00 DUE TO TIME LIMIT ***\nRuntimeError: stopped";
    let job = Job { state: State::Failed, ..Job::default() };
    assert_eq!(diagnose_logs(&CATALOG, &job, &[make_log("out", text)]).unwrap().cause, Cause::TimeLimit);
}

#[test]
fn secrets_are_masked() {
    let token = "a1B2".repeat(9);
    for line in [
        "export HF_TOKEN=$",
        "PGPASSWORD='my $' psql",
        r#"{"api_key": "$", "n": 1}"#,
        "train.py --wandb-api-key $ --lr 1",
        "Command '['tool', '--password', '$']' failed",
        "wandb login --relogin $",
        "wandb.login(key='$')",
        "Authorization: Basic $",
        "curl -H 'X: Bearer $'",
        "curl -s -u ada:$ https://example.org",
        "postgres://ada:p@$@db/x",
        "https://$@example.org/x.git",
        "GET /a?X-Amz-Signature=$&b=1",
        "https://chat.example.org/hooks/$",
        "bad key hf_$",
        "sk-proj-$",
        "eyJ$.$.$",
        "-----BEGIN PRIVATE KEY-----\\n$",
        "0: $==",
    ] {
        let masked = mask_secrets(&line.replace('$', &token));
        assert!(masked.contains("***") && !masked.contains("a1B2"), "{masked}");
    }
    for line in [
        "password=hunter",
        "DB_KEY=swordfish",
        "signing_key: swordfish",
        "my_key=x7Kq2Zp9",
        "max_token=a1B2a1B2a1B2a1B2a1B2",
    ] {
        assert!(mask_secrets(line).ends_with("***"), "{line}");
    }
}

#[test]
fn ordinary_parameters_are_not_masked() {
    for line in [
        "unexpected token `fi'",
        "max_tokens=512",
        "KeyError: 'password'",
        "https://example.org:8080/a@b",
        "load(name, token=True)",
        "Namespace(use_auth_token=False, password=None, api_key='')",
        r#"{"token": null}"#,
        "usage: fit.py [--max_token MAX_TOKEN] [--api-key API_KEY]",
        "fit.py --max_token 512 --use_token --verbose",
        "    full_key: TUNE",
        "full_key: model.depth",
        "integrate(batch_key='sample_id')",
        "eos_token='</s>', pad_token=[PAD]",
        "export HF_TOKEN=${HF_TOKEN}",
    ] {
        assert_eq!(mask_secrets(line), line);
    }
}

#[test]
fn no_part_of_a_secret_is_quoted_captured_or_left_by_a_cut() {
    let secret = "Zq9".repeat(200);
    let found = diagnose_failure(&format!(
        "password={secret}\nrun: error: unrecognized arguments: --token {secret} -x\nsecret: {secret}"
    ));
    assert_eq!(found.evidence.as_ref().unwrap().text, "run: error: unrecognized arguments: --token *** -x");
    assert!(!format!("{found:?}").contains("Zq9"), "{found:?}");
}

const SNAKEMAKE: &str = "rule trim:\n    log: logs/trim.log\nError in rule align:\n    jobid: 2\n    \
                         log: logs/a.log, /logs/99.log (check log file(s) for error details)\nrule sort:\n    log: logs/sort.log\n";

#[test]
fn only_failed_steps_logs_are_named() {
    let job = make_job(State::Failed, 1);
    assert_eq!(find_unread_step_logs(&job, &[make_log("out", SNAKEMAKE)]), ["/run/logs/a.log", "/logs/99.log"]);
    assert_eq!(find_unread_step_logs(&Job::default(), &[make_log("out", SNAKEMAKE)]), ["/logs/99.log"]);
    let nextflow = "Work dir:\n  s3://bucket/ab\n\nWork dir:\n  /w/ab\n\nWork dir:\n  /w/cd\n";
    assert_eq!(
        find_unread_step_logs(&job, &[make_log("out", nextflow)]),
        ["/w/ab/.command.err", "/w/ab/.command.log", "/w/cd/.command.err"]
    );
}

#[test]
fn a_steps_log_counts_though_another_job_wrote_it() {
    let step = "slurmstepd: error: Detected 1 oom_kill event in StepId=99.batch.";
    let found = diagnose_logs(
        &CATALOG,
        &make_job(State::Failed, 1),
        &[make_log("out", SNAKEMAKE), make_log("/logs/99.log", step)],
    )
    .unwrap();
    assert_eq!(found.summary, "It ran out of memory. This happened in a step of the workflow.");
}

#[test]
fn the_manuals_site_file_works() {
    let manual = fs::read_to_string("docs/causes.md").unwrap();
    let file = manual.split("```toml\n").nth(2).unwrap().split("```").next().unwrap();
    let catalog = load_site_file(&format!("\u{feff}{}", file.replace('\n', "\r\n"))).unwrap();
    assert_eq!(catalog.validate_entries(), [""; 0]);
    let diagnose = |text| diagnose_logs(&catalog, &make_job(State::Failed, 1), &[make_log("out", text)]);

    let added = diagnose("cat: /scratch-old/a: No such file or directory").unwrap();
    assert_eq!(added.summary, "`/scratch-old/a` is on the retired scratch system.");
    let changed = diagnose("write: Disk quota exceeded").unwrap();
    assert!(changed.summary.contains("quota is used up") && changed.hint.contains("myquota"), "{changed:?}");
    assert_eq!(diagnose("MemoryError").unwrap().link.as_deref(), Some("https://docs.example.org/memory"));
    assert_eq!(diagnose("ERROR: could not reach the accounting proxy"), None);
}

#[test]
fn site_errors_name_the_file_and_the_entry() {
    for (file, named) in [
        ("[quota]\nhnit = 'x'", "hnit"),
        ("[quota]\npatterns = ['(']", "unclosed group"),
        ("[quota]\ncause = 'disk'", "disk-full"),
        ("[qouta]\nhint = 'x'", "no built-in entry"),
        ("[new]\nrank = 'fatal'\npatterns = ['x']", "summary"),
        ("[links]\nmemory = 'x'", "out-of-memory"),
    ] {
        let error = format!("{:#}", load_site_file(file).err().unwrap());
        assert!(error.contains("site.toml: [") && error.contains(named), "{error}");
    }
}

#[test]
fn check_finds_a_sites_wrong_samples() {
    let file = "[x]\nrank = 'fatal'\npatterns = ['boom']\nsummary = '{a|It} broke.'\nhint = 'Fix it.'\n\
                samples = ['bang']\nnear_misses = ['boomerang']";
    assert_eq!(
        load_site_file(file).unwrap().validate_entries(),
        [
            "[x]: no sample matches the pattern `boom`",
            "[x]: the sample `bang` matches nothing",
            "[x]: the near miss `boomerang` matches",
            "[x]: no pattern captures `a`",
        ]
    );
}

#[test]
fn site_text_replaces_built_in_variants_and_is_used_verbatim() {
    let catalog = load_site_file("[command-not-found]\nsummary = 'A tool is missing.'\nhint = 'Ask us.'").unwrap();
    let logs = [make_log("out", "job.sh: line 2: python: command not found")];
    let diagnosis = diagnose_logs(&catalog, &make_job(State::Failed, 127), &logs).unwrap();
    assert_eq!((&*diagnosis.summary, diagnosis.hint.as_str()), ("A tool is missing.", "Ask us."));
}

#[test]
fn report_gives_the_whole_values_of_the_root_cause_and_its_consequence() {
    let path = "/data".repeat(60);
    let logs = [make_log(
        "out",
        &format!("job.sh: line 2: cd: {path}: No such file or directory\nOSError: No such file or directory: 'a.csv'"),
    )];
    let report = CATALOG.analyze_logs(&make_job(State::Failed, 1), &logs);
    let subject = report.subject.unwrap();
    assert_eq!((subject.entry.as_str(), &subject.values["path"]), ("cd-failed", &path));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_text_gives_clean_sentences_and_one_short_line(
        text in r"(\n|\r|\x1b\[1m|\x07|`|é{1,400}|\u{202e}|  |0: |Error: |Error:\n|token=|KeyError|x: command not found|Segmentation fault|  File \x22|\*\*\* JOB 1 CANCELLED AT 2 \*\*\*){0,30}",
        state in prop::sample::select(vec![State::Failed, State::Completed, State::Timeout]),
    ) {
        if let Some(found) = diagnose_logs(&CATALOG, &make_job(state, 1), &[make_log("out", &text)]) {
            let line = found.evidence.unwrap().text;
            prop_assert!(line.chars().count() <= 300 && !line.is_empty());
            prop_assert!(!(line + &found.summary).contains(|c: char| c.is_control() || c == '\u{202e}'), "unclean");
            prop_assert_eq!(found.summary.matches('`').count() % 2, 0);
        }
    }
}
