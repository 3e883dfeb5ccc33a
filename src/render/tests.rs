//! Snapshot tests of the rendered text, and tests of the event statistics.

use super::sample::{create_failure, create_success};
use super::*;
use crate::model::{
    Advice, AdviceKind, Allocation, Cause, Diagnosis, Event, EventKind, Job, JobOutcome, JobTimes, Seconds, State,
    Timestamp, Visibility, indices,
};
use crate::util::text::quote_code;
use crate::util::time::DAY;
use insta::assert_snapshot;

const NOW: Timestamp = Timestamp::from_unix(1_750_000_000);

fn create_style() -> Style {
    Style { job_url: None, footer: None, cluster: Some("hpc".into()), zone: TimeZone::UTC }
}

fn create_renderer() -> Renderer {
    let job_url = Some("https://hpc.example.org/jobs/{id}?user={user}&on={cluster}".into());
    Renderer::new(
        Style { job_url, footer: Some("Questions? Write to hpc@example.org.".into()), ..create_style() },
        None,
    )
    .unwrap()
}

fn create_message(form: MessageKind, events: impl IntoIterator<Item = Event>) -> Message {
    Message::new("id".into(), form, events.into_iter().map(|event| event.with_visibility(Visibility::Private)))
}

fn render_plain(message: &Message, detail: Detail) -> String {
    create_renderer().render_document(message, detail.into()).to_plain_text()
}

fn create_event(kind: EventKind, id: usize, user: &str, diagnosis: Option<(Cause, &str)>) -> Event {
    let mut event = if kind == EventKind::Completed { create_success(user, NOW) } else { create_failure(user, NOW) };
    event.kind = kind;
    event.job.id = id.to_string().into();
    event.diagnosis = diagnosis.map(|(cause, summary)| Diagnosis::new(cause, summary, "Ask for more, or do less."));
    if kind == EventKind::Pending {
        event.job = Job {
            state: State::Pending,
            allocation: Allocation { nodes: None, ..event.job.allocation },
            times: JobTimes { run_time: None, ..event.job.times },
            outcome: JobOutcome { exit: None, ..event.job.outcome },
            ..event.job
        };
    }
    event
}

fn create_task(index: impl ToString, mut event: Event) -> Event {
    event.job.array_job_id = Some("200".into());
    event.job.array_task_id = Some(index.to_string().into());
    event
}

const TIME_LIMIT: Option<(Cause, &str)> =
    Some((Cause::TimeLimit, "It reached its time limit of 4 h. Slurm stopped it."));

/// Returns a mix of events like that of a busy cluster.
fn generate_events(jobs: usize) -> impl Iterator<Item = Event> {
    (0..jobs).map(|number| {
        let (id, user) = (1000 + number, ["alice", "bob", "carol", "dinesh", "eun-ji", "farai", "gita"][number % 7]);
        let mut event = match number % 20 {
            0 | 1 => Event {
                diagnosis: create_failure(user, NOW).diagnosis,
                ..create_event(EventKind::Failed, id, user, None)
            },
            2 => create_event(EventKind::Failed, id, user, TIME_LIMIT),
            3 => create_event(EventKind::Cancelled, id, user, Some((Cause::Cancelled, "A cancel request stopped it."))),
            4 if number < 40 => {
                create_event(EventKind::Pending, id, user, Some((Cause::NeverStarts, "The job it depends on failed.")))
            }
            _ => create_event(EventKind::Completed, id, user, None),
        };
        let step = (number % 13) as i64;
        event.job.times.submit = Some(NOW - Seconds::minutes(2) - Seconds(step.pow(4)));
        event.job.times.run_time = event.job.times.run_time.map(|_| Seconds::minutes(15) * (step + 1));
        event.job.usage.peak_memory = Some((1 + number as u64 % 7) << 31);
        event
    })
}

#[test]
fn single_event_renders_in_every_layout() {
    let mut event = create_failure("alice", NOW);
    event.advice.push(Advice { kind: AdviceKind::History, text: "The last 3 runs of `train.sh` failed too.".into() });
    let message = create_message(MessageKind::Single, [event]);
    let renderer = create_renderer();
    let (document, _) = renderer.render_mail(&message, true);
    assert_snapshot!("single.mail", document.to_plain_text());
    let document = renderer.render_document(&message, Detail::Chat.into());
    for layout in templates::list_layouts().filter(|&name| name != "blocks.md") {
        assert_snapshot!(format!("single.{layout}"), renderer.render_layout(layout, &document));
    }
}

#[test]
fn titles_do_not_repeat_the_outcome() {
    let titles = [
        (EventKind::Failed, TIME_LIMIT),
        (EventKind::Failed, Some((Cause::MissingPackage, "Python cannot import `torch`."))),
        (EventKind::Completed, None),
        (EventKind::Completed, Some((Cause::Crash, "A program crashed."))),
        (EventKind::Cancelled, Some((Cause::Cancelled, "It was cancelled."))),
        (EventKind::Cancelled, Some((Cause::Cancelled, "A cancel request stopped it with signal 15 (SIGTERM)."))),
        (EventKind::Pending, Some((Cause::QueueWait, "Jobs with higher priority are ahead of it."))),
        (EventKind::Running, Some((Cause::TimeLimit, "It has used 90% of its time."))),
        (EventKind::Started, None),
        (EventKind::Suspended, None),
        (EventKind::Resumed, None),
        (EventKind::Requeued, Some((Cause::NodeFailure, "Its node `gpu07` failed."))),
        (EventKind::Lost, Some((Cause::Unknown, "No source knows how it ended."))),
        (EventKind::Incident, Some((Cause::NodeFailure, "Jobs of 3 users died on `gpu07`."))),
    ]
    .map(|(kind, diagnosis)| {
        create_renderer()
            .render_document(
                &create_message(MessageKind::Single, [create_event(kind, 7, "alice", diagnosis)]),
                Detail::Full.into(),
            )
            .title
    });
    assert_snapshot!(titles.join("\n"));
}

#[test]
fn private_details_are_rendered_only_under_private_visibility() {
    use crate::model::{Finding, FindingKind, Location};
    let mut failed = create_failure("alice", NOW);
    let mut recovered = create_success("alice", NOW);
    recovered.job.id = "12346".into();
    let diagnosis = failed.diagnosis.as_mut().unwrap();
    diagnosis.location = Some(Location { file: "/src/model.py".into(), line: 6 });
    diagnosis.findings.push(Finding { kind: FindingKind::Source, text: "Line 6 is `fit()`.".into() });
    diagnosis.commands.push("module spider torch".into());
    recovered.log_error = diagnosis.evidence.clone();
    let details = ["/src/model.py:6", "Line 6 is", "module spider torch"];
    for (events, expected) in [
        (vec![failed.clone()], &details[..]),
        (vec![failed, recovered.clone()], &details[1..]),
        (vec![recovered], &["torchrun: command not found"][..]),
    ] {
        for visibility in [Visibility::Private, Visibility::Public] {
            let visible = events.iter().map(|event| event.clone().with_visibility(visibility));
            let message = Message::new("id".into(), MessageKind::Summary, visible);
            for text in [render_plain(&message, Detail::Chat), create_renderer().render_html(&message)] {
                for detail in expected {
                    assert_eq!(text.contains(detail), visibility == Visibility::Private, "{detail} in {text}");
                }
            }
        }
    }
}

#[test]
fn shortened_title_retains_the_location() {
    let title = shorten_title(&format!("Job 7 failed: {} at model.py:6", "é".repeat(300)), 150);
    assert!(title.starts_with("Job 7 failed: ") && title.ends_with(" at model.py:6"), "{title}");
    assert_eq!(title.chars().count(), 150);
}

#[test]
fn a_summary_groups_by_error() {
    let incident = create_event(
        EventKind::Incident,
        0,
        "",
        Some((Cause::NodeFailure, "Jobs of 3 users died on `gpu07`. All within 5 min.")),
    );
    let message = create_message(MessageKind::Summary, generate_events(200).chain([incident]));
    assert_snapshot!(render_plain(&message, Detail::Full));
    assert_snapshot!(render_plain(&message, Detail::Minimal));
}

#[test]
fn summary_has_the_advice_and_rerun_command_of_errors_beyond_its_sections() {
    let create_timeout = |id: usize| {
        let summary = format!("It reached its time limit in step {}.", char::from(b'a' + id as u8));
        let mut event = create_event(EventKind::Failed, id, "alice", Some((Cause::TimeLimit, &summary)));
        event.job.state = State::Timeout;
        event.job.times.run_time = event.job.times.time_limit;
        event.advice.push(Advice { kind: AdviceKind::Time, text: format!("Try `--time={id}:00:00`.") });
        event
    };
    let text = render_plain(&create_message(MessageKind::Summary, (1..=20).map(create_timeout)), Detail::Full);
    for id in [1, 20] {
        let expected =
            format!("- Try `--time={id}:00:00`.\n\nTo run it again with its fix:\n    jobherald rerun {id}\n");
        assert!(text.contains(&expected), "{text}");
    }
}

#[test]
fn each_job_is_counted_once_and_no_failure_is_hidden() {
    let render_title = |events: Vec<Event>| {
        create_renderer().render_document(&create_message(MessageKind::Summary, events), Detail::Full.into()).title
    };
    let create_job_event = |kind, id| create_event(kind, id, "alice", None);
    let create_rerun_event = |kind, id| Event {
        job: Job { restarts: Some(1), ..create_job_event(kind, id).job },
        ..create_job_event(kind, id)
    };
    let abbreviate_title = |title: String| title.replace("named `train.sh` of `alice` on hpc", "…");
    let events = vec![
        create_job_event(EventKind::Pending, 1),
        create_job_event(EventKind::Started, 1),
        create_job_event(EventKind::Lost, 2),
        create_job_event(EventKind::Failed, 1),
        create_job_event(EventKind::Failed, 2),
    ];
    assert_eq!(abbreviate_title(render_title(events)), "2 jobs … failed");
    assert_eq!(
        abbreviate_title(render_title(vec![
            create_job_event(EventKind::Failed, 1),
            create_rerun_event(EventKind::Started, 1),
            create_rerun_event(EventKind::Completed, 1)
        ])),
        "2 jobs …: 1 failed, 1 completed"
    );
    let array = vec![
        create_task("0-9", create_job_event(EventKind::Pending, 200)),
        create_task(3, create_job_event(EventKind::Failed, 201)),
        create_task("5-9", create_job_event(EventKind::Cancelled, 200)),
    ];
    assert_eq!(abbreviate_title(render_title(array)), "10 jobs …: 1 failed, 4 waiting, 5 cancelled");
}

#[test]
fn array_summary_lists_failed_indices_within_size_limit() {
    let create_array = |is_failed: fn(usize) -> bool, size| {
        let tasks = (0..size).map(|index| match is_failed(index) {
            true => create_task(index, create_failure("alice", NOW)),
            false => create_task(index, create_success("alice", NOW)),
        });
        create_message(MessageKind::Array { finished: true }, tasks)
    };
    assert_snapshot!(render_plain(
        &create_array(|index| index % 10 == 3 || (50..57).contains(&index), 100),
        Detail::Full
    ));

    let is_selected = |index: usize| index.pow(2) % 7 == 1;
    let large = create_array(is_selected, 10_000);
    let full = create_renderer().render_mail(&large, false).0.to_plain_text();
    let listed = full.split("--array=").nth(1).unwrap().split_whitespace().next().unwrap();
    assert!(indices::expand_indices(listed).eq((0..10_000).filter(|&index| is_selected(index as usize))));
    let chat = render_plain(&large, Detail::Chat);
    assert!(!chat.contains("--array=") && chat.contains("2857 failed tasks is too long"), "{chat}");
}

#[test]
fn a_digest_puts_action_first() {
    let message = create_message(MessageKind::Digest { from: NOW - DAY, to: NOW }, generate_events(400));
    assert_snapshot!(render_plain(&message, Detail::Full));
    assert_snapshot!(render_plain(&message, Detail::Chat));
}

#[test]
fn a_digest_counts_each_wait_and_hour_once() {
    let mut started = create_event(EventKind::Started, 1, "alice", None);
    started.job.times.run_time = Some(Seconds::ZERO);
    let mut failed = create_event(EventKind::Failed, 1, "alice", TIME_LIMIT);
    failed.job.times.run_time = Some(Seconds::hours(2));
    let text = render_plain(
        &create_message(MessageKind::Digest { from: NOW - DAY, to: NOW }, [started, failed.clone(), failed]),
        Detail::Full,
    );
    assert!(text.contains("The one job that started waited 18 min.") && text.contains("16 of 16"), "{text}");
}

#[test]
fn a_digest_of_100_000_jobs_stays_small() {
    use strum::IntoEnumIterator;
    let causes: Vec<_> = Cause::iter().collect();
    let events = generate_events(100_000).enumerate().map(|(number, mut event)| {
        event.job.user = Some(format!("user{}", number % 5_000).into());
        if let Some(diagnosis) = &mut event.diagnosis {
            diagnosis.cause = causes[number / 20 % causes.len()];
            if let Some(evidence) = &mut diagnosis.evidence {
                evidence.before = vec!["<é>".repeat(100); 5];
            }
        }
        event
    });
    let message = create_message(MessageKind::Digest { from: NOW - DAY, to: NOW }, events);
    let (document, html) = create_renderer().render_mail(&message, true);
    assert!(document.title.contains("100000 jobs, 15000 failed"), "{}", document.title);
    assert!(document.to_plain_text().contains("Hours lost to failures"));
    assert!(html.len() + document.to_plain_text().len() < 64_000);
    assert_eq!(message.events.len() + message.omitted_count, 100_000);
}

#[test]
fn user_input_is_confined_to_code_spans() {
    const HOSTILE: &str = "EVIL`\n## EVIL\r=> EVIL: https://x.example ```<b>EVIL\x1b[31m\u{202e} | EVIL | 5 | bad";
    let create_hostile_event = |id: usize, kind| {
        let text = Some(HOSTILE.into());
        let mut event = Event { kind, ..create_failure(&format!("{id}{HOSTILE}"), NOW) };
        let job = &mut event.job;
        job.id = format!("{id}{HOSTILE}").into();
        job.state = State::parse(HOSTILE);
        for field in [
            &mut job.name,
            &mut job.submission.account,
            &mut job.submission.partition,
            &mut job.allocation.nodes,
            &mut job.cluster,
            &mut job.files.stdout,
            &mut job.submission.command,
        ] {
            field.clone_from(&text);
        }
        job.components = Some(vec![job.clone()]);
        if kind == EventKind::Completed {
            event.diagnosis = None;
        } else if let Some(diagnosis) = &mut event.diagnosis {
            diagnosis.summary = "An open ` tick. More.".into();
            diagnosis.hint = quote_code(HOSTILE);
            diagnosis.evidence.as_mut().unwrap().path = HOSTILE.into();
        }
        event
    };
    let create_events = || [create_hostile_event(1, EventKind::Failed), create_hostile_event(2, EventKind::Completed)];
    let renderer = Renderer::new(create_style(), None).unwrap();
    let forms = [
        MessageKind::Summary,
        MessageKind::Array { finished: false },
        MessageKind::Digest { from: Timestamp::EPOCH, to: NOW },
    ];
    for message in forms
        .map(|form| create_message(form, create_events()))
        .into_iter()
        .chain([create_message(MessageKind::Single, [create_hostile_event(1, EventKind::Failed)])])
    {
        let text = renderer.render_document(&message, Detail::Full.into()).to_plain_text();
        assert!(text.contains("EVIL") && !text.contains(['\x1b', '\r', '\u{202e}']), "{text}");
        for line in text.lines() {
            assert!(markup::split_spans(line).all(|(is_code, span)| is_code || !span.contains("EVIL")), "{line}");
        }
        assert!(!renderer.render_html(&message).contains("<b>EVIL"));
    }
}

fn create_site_renderer(files: &[(&str, &str)]) -> Result<Renderer, TemplateSyntaxError> {
    let sources = files.iter().map(|&(name, source)| (name.into(), source.into())).collect();
    Renderer::new(create_style(), Some(SiteTemplates { directory: "/templates".into(), sources }))
}

#[test]
fn the_built_in_templates_render_every_sample() {
    assert_eq!(create_site_renderer(&[]).unwrap().find_template_errors(), Vec::<String>::new());
}

#[test]
fn failing_site_template_is_reported_and_falls_back_to_built_in() {
    let sample = create_message(MessageKind::Single, [create_failure("alice", NOW)]);
    let built_in = Renderer::new(create_style(), None).unwrap().render_terminal_text(&sample);
    for (source, expected) in [
        ("{{ job.nmae }}", "undefined"),
        ("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}", "fuel"),
        ("{% for a in range(20) %}{{ ('x' * 99999) | safe }}{% endfor %}", "1 MiB"),
        ("{# nothing #}", "writes nothing"),
    ] {
        let renderer = create_site_renderer(&[("single.txt", source)]).unwrap();
        assert_eq!(renderer.render_terminal_text(&sample), built_in);
        assert!(
            renderer.find_template_errors().iter().any(|error| error.contains(expected)),
            "{:?}",
            renderer.find_template_errors()
        );
    }
    assert!(create_site_renderer(&[("single.txt", "{% if %}")]).is_err());
    assert!(
        create_site_renderer(&[("teams.json", "{")]).unwrap().find_template_errors()[0].contains("does not write JSON")
    );
    assert!(
        create_site_renderer(&[("slack.json", "{}")]).unwrap().find_template_errors()[0]
            .ends_with("did you mean slack.mrkdwn.json?")
    );
}
