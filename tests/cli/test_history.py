"""`history`, `status` and `retry`: delivery results and access control."""

import contextlib
import socket
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.host import CURRENT_USER, Clock, build_subscription_settings, write_subscription, write_user_file
from support.installation import run_watch_once, wait_until
from support.records import build_capture
from support.services import Slack, SlackBot
from support.services_http import Response
from support.sink import Sink, list_mail_to, list_titles


def test_history_shows_rule_matches_and_delivery_results(installation, start_mock):
    names = ["sent", "down", "gone", "later"]
    sent, down, gone, later = sinks = [start_mock(Sink) for _ in names]
    down.scripted_responses.extend([down.transient_error] * 100)
    gone.scripted_responses.extend([gone.permanent_error] * 100)
    installation.configure(
        notifier={name: sink.settings for name, sink in zip(names, sinks, strict=True)},
        rule=[
            {"name": "all", "notify": ["sent", "down", "gone"]},
            {"partition": "gpu", "notify": "sent"},
            {"unless": {"account": "lab"}, "notify": "sent"},
            {"notify": "later", "digest": "weekly"},
        ],
    )
    run_watch_once(installation, build_capture(7, "RUNNING", run_time=5), build_capture(7), status=1)
    started, failed = installation.run("history", 7).stdout.split(
        "2026-07-09 12:01:00  7 failed (FAILED) [command-not-found]"
    )
    assert started.startswith("2026-07-09 12:00:05  7 started (RUNNING)\n") and started.count("(`on`)") == 4
    expected = [
        "  to sent: sent at 20",
        "  to down: waiting after ",
        "  to gone: failed at 20",
        "  to later: held, to be sent in a digest by 20",
        '  rule "all": matched',
        "  rule 4: matched",
        "  not matched: rule 2 (`partition`), rule 3 (`unless`)",
    ]
    assert [line[: len(prefix)] for line, prefix in zip(failed.splitlines()[1:], expected, strict=True)] == expected
    assert "HTTP 503" in failed and "HTTP 410" in failed and sent.jobs == [7] and later.jobs == []

    status = installation.get_status()
    groups = {kind: [group["notifier"] for group in status[kind]] for kind in ["waiting", "held", "given_up"]}
    assert groups == {"waiting": ["down"], "held": ["later"], "given_up": ["gone"]} and status["watcher"] is None
    status_output = installation.run("status").stdout
    assert (
        "Waiting: 1 message" in status_output
        and "`jobherald retry`" in status_output
        and sent.secret not in status_output + failed
    )


def test_history_accepts_array_or_task_and_reports_unknown_job(installation):
    assert "no watcher has run" in installation.configure().run("history", 5, status=1).stderr
    run_watch_once(installation, *(build_capture(10 + index, array=(5, index)) for index in range(3)))
    assert installation.run("history", 5).stdout.count("failed (FAILED)") == 3
    assert [line.split()[2] for line in installation.run("history", "5_1").stdout.splitlines()[:-1]] == ["5_1"]
    assert "no events are stored for job 6" in installation.run("history", 6, status=1).stderr


def test_status_shows_the_watcher_and_its_sources(installation):
    watcher = installation.configure().start_watcher()
    installation.append("JobId=nonsense JobName=x\n   UserId=\n\n", build_capture(1))
    wait_until(lambda: "Job 1 " in watcher.output)
    status = installation.get_status()
    (source,) = status["sources"]
    assert status["watcher"]["pid"] == watcher.process.pid and source["name"] == f"capture {installation.capture}"
    assert (source["error"], source["is_silent"], source["bytes_behind"]) == (None, False, 0)
    assert "already running" in run_watch_once(installation, status=1).stderr


@pytest.mark.root
def test_socket_client_sees_only_own_jobs_and_destinations(installation, create_installation, relay, start_mock, users):
    ops, alice_sink, bob_sink = start_mock(Sink), start_mock(Sink), start_mock(Sink)
    installation.configure(
        smtp=relay.smtp,
        subscriptions=build_subscription_settings(installation, alice_sink, bob_sink),
        notifier={"secret-ops": ops.settings, "auditor": {"type": "email", "to": "auditor"}},
        rule=[
            {"name": "snoop", "notify": "secret-ops"},
            {"name": "audit", "notify": "auditor", "digest": "weekly"},
            {"name": "weekly", "notify": "owner", "digest": "weekly"},
        ],
    )
    for user, sink in [("alice", alice_sink), ("bob", bob_sink)]:
        sink.scripted_responses.extend([sink.permanent_error] * 100)
        write_subscription(
            installation, user, notifier={f"{user}-hook": sink.settings}, rule=[{"notify": f"{user}-hook"}]
        )
    ops.scripted_responses.extend([ops.permanent_error] * 100)
    installation.start_watcher()
    log = write_user_file(installation.directory / "bob.out", "job.sh: line 1: bobs_tool: command not found\n", "bob")
    installation.append(build_capture(1, user="alice"), build_capture(2, user="bob", name="bobs-job", log=log))
    wait_until(
        lambda: sum(group["messages"] for group in installation.get_status()["given_up"]) == 4, installation.get_status
    )

    alice = create_installation("alice", "alice")
    write_user_file(alice.site_file, f'socket = "{installation.directory}/control.sock"\n', mode=0o644)
    # The socket's peer credentials identify the caller, not these variables.
    alice.env |= {"USER": "bob", "LOGNAME": "bob"}
    history, status, digest = (alice.run(*words).stdout for words in [["history", 1], ["status"], ["digest"]])
    assert 'rule "weekly": matched' in history and "your rule 1: matched" in history
    assert "to alice-hook: failed" in history and "alice-hook" in status and "alice@example.org" in digest
    for hidden in ["secret-ops", "snoop", "audit", "bob"]:
        assert hidden not in history + status + digest
    errors = [alice.run("history", job, status=1).stderr for job in (2, 3)]
    assert errors[0] == errors[1].replace("job 3", "job 2")

    alice_sink.scripted_responses.clear()
    assert alice.run("retry").stdout == "1 message to send again.\n"
    assert alice.run("digest", "--send").stdout == "1 digest to send.\n"
    wait_until(
        lambda: alice_sink.jobs == [1] and any("Digest" in message.text for message in list_mail_to(relay, "alice"))
    )
    assert bob_sink.jobs == ops.jobs == [] and len(installation.get_status()["held"]) == 2
    assert "secret-ops" in installation.run("history", 2).stdout


@pytest.mark.root
def test_queries_reach_both_personal_and_site_watchers(
    installation, create_installation, relay, sink, start_mock, users
):
    personal_sink, alice = start_mock(Sink), create_installation("alice", "alice")
    installation.configure(
        smtp=relay.smtp,
        subscriptions=build_subscription_settings(installation, sink),
        rule=[{"notify": "owner", "digest": "weekly"}],
    )
    write_subscription(installation, "alice", notifier={"served": sink.settings}, rule=[{"notify": "served"}])
    write_user_file(alice.site_file, f'socket = "{installation.directory}/control.sock"\n', mode=0o644)
    rules = [{"notify": "own"}, {"notify": "own", "digest": "weekly"}]
    alice.configure(state_dir=None, socket=None, notifier={"own": personal_sink.settings}, rule=rules)
    for service in (personal_sink, sink):
        service.scripted_responses.extend([service.permanent_error] * 100)
    run_watch_once(alice, build_capture(1, user="alice"), status=1)
    installation.start_watcher()
    installation.append(build_capture(2, user="alice"))
    wait_until(lambda: installation.get_status()["given_up"])

    assert [status["given_up"][0]["notifier"] for status in alice.run_json("status")] == ["own", "served"]
    for command, personal_text, site_text in [("status", "own", "served"), ("digest", "For own", "For owner")]:
        first, second = alice.run(command).stdout.removeprefix("From your own watcher:").split("From the site's")
        assert personal_text in first and site_text not in first and site_text in second
    personal_sink.scripted_responses.clear()
    sink.scripted_responses.clear()
    assert alice.run("retry").stdout.count("1 message to send again.") == 2
    wait_until(lambda: (personal_sink.jobs, sink.jobs) == ([1], [2]))


def test_socket_survives_malformed_requests_and_watcher_kill(installation):
    installation.configure().start_watcher().kill()
    installation.start_watcher()
    request = b"POST /query HTTP/1.0\r\nContent-Length: 9\r\n\r\n"
    for data, expected in [
        (b"\xff\xfe\n", b"400"),
        (request + b"nonsense!", b"cannot parse"),
        (request + b'"Digests"', b"No digest"),
    ]:
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(str(installation.directory / "control.sock"))
            client.sendall(data)
            assert expected in client.makefile("rb").read()


def test_concurrent_queries_of_one_user_succeed(installation, create_installation):
    installation.configure().start_watcher()
    installation.append(*(build_capture(1000 + index, array=(5, index)) for index in range(1000)))
    client = create_installation("client")
    write_user_file(client.site_file, f'socket = "{installation.directory}/control.sock"\n', mode=0o644)
    wait_until(lambda: installation.run("history", "5_999", status=None).returncode == 0)
    with socket.socket(socket.AF_UNIX) as idle_client, ThreadPoolExecutor(8) as pool:
        idle_client.connect(str(installation.directory / "control.sock"))
        outputs = list(pool.map(lambda task: client.run("history", f"5_{task}").stdout, range(8)))
    assert [output.split()[2] for output in outputs] == [f"5_{task}" for task in range(8)]


def test_socket_queries_bypass_write_lock_and_use_reloaded_config(installation, create_installation):
    watcher = installation.configure().start_watcher()
    installation.append(build_capture(1))
    client = create_installation("client")
    write_user_file(client.site_file, f'socket = "{installation.directory}/control.sock"\n', mode=0o644)
    wait_until(lambda: client.run("history", 1, status=None).stdout.startswith("2026-07-09 12:01"))
    installation.configure(timezone="Asia/Tokyo")
    watcher.reload()
    watcher.wait_for_log("reloaded")
    with contextlib.closing(sqlite3.connect(installation.state / "jobherald.db", isolation_level=None)) as db:
        db.execute("BEGIN IMMEDIATE")
        installation.append(build_capture(2))
        # The watcher's commit of job 2 now blocks for its busy timeout of 20 s.
        time.sleep(2)
        started_at = time.monotonic()
        output = client.run("history", 1).stdout
        assert time.monotonic() - started_at < 10
    assert output.startswith("2026-07-09 21:01")


def test_rejecting_destination_is_paused_reported_once_and_drained_by_retry(installation, sink, start_mock):
    ops = start_mock(Slack)
    rules = [{"notify": "tickets"}, {"on": "incident", "notify": ["tickets", "ops"]}]
    installation.configure(notifier={"tickets": sink.settings, "ops": ops.settings}, rule=rules)
    sink.scripted_responses.extend([sink.permanent_error] * 100)
    watcher = installation.start_watcher()
    installation.append(build_capture(1))
    wait_until(lambda: ops.messages)
    installation.append(build_capture(2), build_capture(3))
    wait_until(lambda: sum(group["messages"] for group in installation.get_status()["given_up"]) == 3)
    assert len(sink.requests) >= 4 and "`tickets` are paused" in ops.messages[0].text

    sink.scripted_responses.clear()
    assert installation.run("retry").stdout.startswith("3 messages to send again.")
    wait_until(lambda: sink.jobs == [1, 2, 3])
    watcher.stop()
    assert installation.get_status()["given_up"] == [] and len(ops.messages) == 1 and sink.incidents == []
    assert sink.requests[0].json["id"] in [message.id for message in sink.messages]


def test_retry_sends_to_corrected_address_without_watcher(installation, sink, start_mock):
    corrected_sink = start_mock(Sink)
    sink.scripted_responses.extend([sink.permanent_error] * 100)
    run_watch_once(
        installation.configure(notifier={"hook": sink.settings}, rule=[{"notify": "hook"}]), build_capture(1), status=1
    )
    installation.configure(notifier={"hook": corrected_sink.settings}, rule=[{"notify": "hook"}]).run("retry")
    assert (sink.jobs, corrected_sink.jobs, installation.get_status()["given_up"]) == ([], [1], [])


@pytest.mark.parametrize(
    ("addresses", "new_recipient"),
    [(["new"], "new"), (["kept", "new"], "new"), (["kept"], None)],
    ids=["replaced", "one of a list", "removed"],
)
def test_changed_address_receives_queued_messages_without_duplicates(installation, relay, addresses, new_recipient):
    def configure_recipients(to):
        return installation.configure(
            smtp=relay.smtp, notifier={"team": {"type": "email", "to": to}}, rule=[{"notify": "team"}]
        )

    relay.on_recipient = {"old@example.org": relay.transient_error}.get
    run_watch_once(configure_recipients(["kept", "old"]), build_capture(1), status=1)
    run_watch_once(configure_recipients(addresses), status=0 if new_recipient else 1)
    expected_addresses = [f"{name}@example.org" for name in ["kept", new_recipient] if name]
    assert [message.channel for message in relay.messages] == expected_addresses
    history = installation.run("history", 1).stdout
    assert all(f"to team ({address}): sent at" in history for address in expected_addresses)
    assert ("old@example.org): failed" in history) == (not new_recipient)


def test_redirected_site_notifier_drops_log_text(installation, sink, start_mock):
    def configure_quoting_notifier(service):
        notifier = {"hook": service.settings | {"quote_logs": True}}
        return installation.configure(logs={"min_uid": 0}, notifier=notifier, rule=[{"notify": "hook"}])

    new_sink = start_mock(Sink)
    log = write_user_file(installation.directory / "job.out", "job.sh: line 1: my_tool: command not found\n")
    for service in (sink, new_sink):
        service.scripted_responses.extend([service.transient_error] * 100)
    run_watch_once(configure_quoting_notifier(sink), build_capture(1, user=CURRENT_USER, log=log), status=1)
    run_watch_once(configure_quoting_notifier(new_sink), status=1)
    new_sink.scripted_responses.clear()
    run_watch_once(installation)
    assert b"my_tool" in sink.requests[0].body and new_sink.jobs == [1]
    assert not any(b"my_tool" in request.body for request in new_sink.requests)


def test_paused_destination_is_probed_silently_and_drained_on_recovery(installation, sink, relay):
    clock = Clock(installation, "2027-01-04T12:00Z")
    installation.configure(smtp=relay.smtp, notifier={"hook": sink.settings}, rule=[{"notify": "hook"}])
    sink.scripted_responses.extend([sink.permanent_error] * 5)
    for job in (1, 2, 3):
        run_watch_once(installation, build_capture(job), status=None)
        run_watch_once(installation)
        clock.advance(25 * 3600)
    assert sink.jobs == [1, 2, 3] and len(relay.messages) == len(list_mail_to(relay, CURRENT_USER)) == 1
    assert installation.get_status()["given_up"] == []


@pytest.mark.root
@pytest.mark.parametrize("failing_route", ["chat", "mail", "shared"])
def test_pause_is_reported_to_the_destination_owner_by_another_route(
    installation, relay, start_mock, users, failing_route
):
    chat = start_mock(Slack)
    shared = {"list": {"type": "email", "to": "list", "shared": True}}
    installation.configure(
        smtp=relay.smtp, subscriptions=build_subscription_settings(installation, chat), notifier=shared
    )
    notifier_name = {"chat": "mine", "mail": "owner", "shared": "list"}[failing_route]
    write_subscription(installation, "alice", notifier={"mine": chat.settings}, rule=[{"notify": notifier_name}])
    service = chat if failing_route == "chat" else relay
    service.scripted_responses.extend([service.permanent_error] * (100 if failing_route == "chat" else 1))
    run_watch_once(installation, build_capture(1, user="alice"), status=1)
    run_watch_once(installation)
    (notice,) = chat.messages + relay.messages
    assert notice.channel == {"chat": "alice@example.org", "mail": None, "shared": "root@example.org"}[failing_route]
    assert "are paused" in (list_titles(chat) + list_titles(relay))[0] and chat.secret not in notice.text
    assert ("jobherald subscribe --name mine" in notice.text) == (failing_route == "chat")


def test_revoked_bot_token_causes_one_incident_per_day(installation, relay, sink, start_mock):
    bot, clock = start_mock(SlackBot), Clock(installation, "2027-01-04T12:00Z")
    bot.scripted_responses.extend([Response(200, {"ok": False, "error": "token_revoked"})] * 100)
    direct = {key: value for key, value in bot.settings.items() if key != "channel"} | {"direct": True}
    rules = [{"notify": "bot"}, {"on": "incident", "notify": "ops"}]
    installation.configure(smtp=relay.smtp, notifier={"bot": direct, "ops": sink.settings}, rule=rules)
    for jobs, hours, incidents in [([1, 2, 3], 2, 1), ([4], 24, 1), ([5, 6], 0, 2)]:
        run_watch_once(installation, *(build_capture(job, user=f"user{job}") for job in jobs), status=1)
        run_watch_once(installation, status=None)
        assert len(sink.incidents) == incidents
        clock.advance(hours * 3600)
    assert all("`bot` are paused" in summary and "token_revoked" in summary for summary in sink.incidents)
    assert relay.messages == []


def test_rejected_fallback_mail_is_not_attributed_to_the_bot(installation, relay, sink, start_mock):
    notifiers = {"bot": start_mock(SlackBot).settings | {"direct": True}, "ops": sink.settings}
    del notifiers["bot"]["channel"]
    rules = [{"notify": "bot"}, {"on": "incident", "notify": "ops"}]
    installation.configure(smtp=relay.smtp, notifier=notifiers, rule=rules)
    relay.on_recipient = lambda _: relay.permanent_error
    run_watch_once(installation, build_capture(1, user="bob"), status=1)
    run_watch_once(installation)
    (incident,) = sink.incidents
    assert "bob" in incident


def test_unreachable_user_causes_an_incident(installation, relay, sink):
    rules = [{"notify": "owner"}, {"on": "incident", "notify": "ops"}]
    installation.configure(smtp=relay.smtp, notifier={"ops": sink.settings}, rule=rules)
    relay.on_recipient = lambda _: relay.permanent_error
    run_watch_once(installation, build_capture(1, user="ann"), status=1)
    run_watch_once(installation)
    (incident,) = sink.incidents
    assert "ann@example.org" in incident and "550 5.1.1" in incident
