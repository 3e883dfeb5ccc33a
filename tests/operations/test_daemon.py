"""Signals, metrics, health checks, systemd notification, logging and stale source detection."""

import json
import socket
import threading
import time

import pytest

from support.host import Clock, build_hung_mount_command, use_mount_namespace
from support.installation import run_watch_once, wait_until
from support.monitoring import fetch_metrics, fetch_url
from support.records import build_capture, build_record
from support.scripted_slurm import ScriptedSlurm
from support.sink import Sink


def configure_webhook(installation, sink, **tables):
    defaults = {"notifier": {"hook": sink.settings}, "rule": [{"on": ["failed", "incident"], "notify": "hook"}]}
    return installation.configure(**defaults | tables)


def build_capture_sources(installation, silent_after):
    return [{"type": "capture", "path": str(installation.capture), "silent_after": silent_after}]


# Signals


def test_sigterm_completes_in_flight_send(installation, start_mock):
    may_respond = threading.Event()

    class BlockingSink(Sink):
        def handle_request(self, request):
            may_respond.wait(30)
            return super().handle_request(request)

    sink = start_mock(BlockingSink)
    watcher = configure_webhook(installation, sink).start_watcher()
    installation.append(build_capture(1))
    wait_until(lambda: sink.requests)
    threading.Timer(1, may_respond.set).start()
    watcher.stop()
    run_watch_once(installation)
    assert sink.jobs == [1] and len(sink.requests) == 1 and "stopped" in watcher.log


def test_sighup_applies_valid_config_and_ignores_invalid_config(installation, sink, start_mock):
    other, second_capture = start_mock(Sink), installation.directory / "second.txt"
    watcher = configure_webhook(installation, sink).start_watcher()
    invalid_changes = [
        (lambda: installation.config.write_text("[[rule]]\nstaet = 1\nnotify = 'owner'\n"), "line 2"),
        (
            lambda: configure_webhook(installation, other, state_dir=str(installation.directory / "other")),
            "needs a restart",
        ),
        (
            lambda: configure_webhook(
                installation, other, notifier={"hook": {"type": "webhook", "url": {"env": "UNSET"}}}
            ),
            "UNSET",
        ),
        (installation.config.unlink, "cannot read"),
    ]
    for job, (apply_change, expected_error) in enumerate(invalid_changes, 1):
        apply_change()
        watcher.reload()
        assert expected_error in watcher.wait_for_log("stays in force", job).log
        installation.append(build_capture(job))
        wait_until(lambda job=job: job in sink.jobs)

    configure_webhook(
        installation,
        other,
        source=[{"type": "capture", "path": str(path)} for path in [installation.capture, second_capture]],
    )
    watcher.reload()
    watcher.wait_for_log("reloaded")
    installation.append(build_capture(5))
    watcher.wait_for_log("watching", 2)
    installation.append(build_capture(6), to=second_capture)
    wait_until(lambda: other.jobs == [5, 6])
    assert sink.jobs == [1, 2, 3, 4]


def test_reload_redirects_queued_messages(installation, sink, start_mock):
    replacement = start_mock(Sink)
    sink.scripted_responses.extend([sink.transient_error] * 100)
    watcher = configure_webhook(installation, sink).start_watcher()
    installation.append(build_capture(1))
    wait_until(lambda: sink.requests)
    configure_webhook(installation, replacement)
    watcher.reload()
    wait_until(lambda: replacement.jobs == [1])


# Metrics, health and logs


def test_metrics_count_events_and_deliveries_without_user_names(installation, sink, start_mock, address):
    throttled, rejecting = start_mock(Sink), start_mock(Sink)
    throttled.scripted_responses.append(throttled.build_rate_limit_response(3600))
    rejecting.scripted_responses.extend([rejecting.permanent_error] * 100)
    installation.configure(
        metrics={"listen": address},
        notifier={"hook": sink.settings, "down": throttled.settings, "dead": rejecting.settings},
        rule=[
            {"notify": "hook"},
            {"job": "1", "notify": ["down", "dead"]},
            {"notify": "hook", "digest": "weekly"},
            {"on": "incident", "notify": "hook"},
        ],
    ).start_watcher()
    installation.append(build_capture(1, user="somebody"), build_capture(2, exit="1:0"), build_capture(3, "COMPLETED"))
    expected = {
        'events_total{event="failed"}': 2,
        'events_total{event="completed"}': 1,
        'events_total{event="incident"}': 1,
        "undiagnosed_failures_total": 1,
        'deliveries_total{result="sent"}': 3,
        'deliveries_total{result="retry"}': 4,
        'deliveries_total{result="given_up"}': 1,
        "outbox_messages": 1,
        "held_messages": 1,
        "given_up_messages": 1,
    }
    wait_until(lambda: expected.items() <= fetch_metrics(address).items(), lambda: fetch_metrics(address))
    wait_until(lambda: fetch_metrics(address)["outbox_age_seconds"] >= 1)
    assert fetch_metrics(address)[f'source_lag_seconds{{source="capture {installation.capture}"}}'] < 60
    text = fetch_url(address, "/metrics")[1]
    assert text.endswith("# EOF\n") and "somebody" not in text and sink.secret not in text
    assert fetch_url(address, "/healthz") == (200, "ok\n") and fetch_url(address, "/other")[0] == 404


def test_metrics_bind_error_names_the_address(installation, sink):
    installation.configure(metrics={"listen": f"127.0.0.1:{sink.port}"})
    assert f"cannot serve metrics on 127.0.0.1:{sink.port}" in installation.run("watch", status=1).stderr


def test_systemd_receives_ready_watchdog_and_stopping(installation):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(installation.directory / "notify"))
        systemd.settimeout(30)
        watcher = installation.configure().start_watcher(env={"NOTIFY_SOCKET": systemd.getsockname()})
        assert [systemd.recv(100) for _ in range(4)] == [b"READY=1\n", *[b"WATCHDOG=1\n"] * 3]
        watcher.process.terminate()
        wait_until(lambda: systemd.recv(100) == b"STOPPING=1\n")
        assert watcher.process.wait(30) == 0


def test_json_log_has_one_object_per_line_and_no_secret(installation, sink):
    sink.scripted_responses.append(sink.transient_error)
    watcher = configure_webhook(installation, sink).start_watcher(
        "--log-format", "json", env={"JOBHERALD_LOG": "trace"}
    )
    installation.append(build_capture(1))
    wait_until(lambda: sink.jobs)
    watcher.stop()
    lines = [json.loads(line) for line in watcher.log.splitlines()]
    assert all({"timestamp", "level", "message"} <= set(line) for line in lines) and sink.secret not in watcher.log
    assert ["HTTP 503" in line["message"] for line in lines if line["level"] == "WARN"] == [True]


# Stale sources


def test_stale_source_raises_one_incident_and_fails_health_check(installation, sink, address):
    watcher = configure_webhook(
        installation, sink, source=build_capture_sources(installation, "3s"), metrics={"listen": address}
    ).start_watcher()
    wait_until(lambda: sink.incidents)
    assert str(installation.capture) in sink.incidents[0] and fetch_url(address, "/healthz") == (
        503,
        "a source is stale\n",
    )
    watcher.stop()
    run_watch_once(installation)
    installation.start_watcher()
    assert len(sink.incidents) == 1 and installation.get_status()["sources"][0]["is_silent"]
    installation.append(build_capture(1))
    wait_until(lambda: fetch_url(address, "/healthz")[0] == 200)
    wait_until(lambda: len(sink.incidents) == 2)


def test_source_is_not_stale_if_captures_arrived_during_downtime(installation, sink):
    clock = Clock(configure_webhook(installation, sink), "2027-01-04T12:00Z")
    run_watch_once(installation, build_capture(1))
    clock.advance(3 * 86400)
    run_watch_once(installation, build_capture(2))
    assert sink.incidents == []
    clock.advance(7 * 3600)
    run_watch_once(installation)
    assert len(sink.incidents) == 1


def test_controller_is_stale_only_after_prolonged_failure(installation, sink):
    slurm = ScriptedSlurm(installation.directory)
    clock = Clock(configure_webhook(installation, sink, source=[slurm.source]), "2027-01-04T12:00Z")
    slurm.set_records(build_record(1, "RUNNING"))
    run_watch_once(installation)
    slurm.go_down()
    for elapsed_s, incident_count in [(86400, 0), (300, 0), (400, 1), (3600, 1)]:
        clock.advance(elapsed_s)
        run_watch_once(installation, status=1)
        assert len(sink.incidents) == incident_count
    assert "Unable to contact" in sink.incidents[0]


def test_forward_clock_step_does_not_make_source_stale(installation, sink):
    clock = Clock(configure_webhook(installation, sink), "2027-01-04T12:00Z")
    watcher = installation.start_watcher()
    clock.advance(86400)
    # The staleness check runs once per second.
    time.sleep(3)
    watcher.stop()
    run_watch_once(installation)
    assert sink.incidents == []


@pytest.mark.root
def test_source_on_hung_mount_is_stale(installation, sink):
    source = {"type": "capture", "path": str(installation.directory / "hung/capture.txt"), "silent_after": "2s"}
    use_mount_namespace(
        configure_webhook(installation, sink, source=[source]),
        build_hung_mount_command(installation.directory / "hung"),
    )
    watcher = installation.start_watcher(wait=False)
    wait_until(lambda: sink.incidents, lambda: watcher.log)
    watcher.stop()
