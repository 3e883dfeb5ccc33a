"""A reload has the effect of a restart."""

import pytest

from support.host import CURRENT_USER, write_subscription, write_user_file
from support.installation import run_watch_once, wait_until
from support.records import build_capture, build_record
from support.scripted_slurm import ScriptedSlurm
from support.sink import list_event_kinds

MEMORY_RULE = {"memory_used": "> 90%", "notify": "sink"}


@pytest.fixture
def slurm(installation):
    """Job 1 uses all of its memory."""
    slurm = ScriptedSlurm(installation.directory)
    write_user_file(slurm.directory / "sstat", "#!/bin/sh\necho '1.batch|4G|1|mem=4G'\n", mode=0o755)
    return slurm


def test_memory_rule_added_by_a_reload_fires(installation, sink, slurm):
    settings = {"source": [slurm.source], "notifier": {"sink": sink.settings}}
    watcher = installation.configure(**settings, rule=[{"on": "started", "notify": "sink"}]).start_watcher()
    slurm.set_records(build_record(1, "RUNNING"))
    wait_until(lambda: sink.jobs == [1])
    installation.configure(**settings, rule=[MEMORY_RULE])
    watcher.reload()
    wait_until(lambda: list_event_kinds(sink) == ["started", "running"])


def test_memory_rule_of_a_subscription_fires_under_cron(installation, sink, slurm):
    installation.configure(source=[slurm.source])
    write_subscription(installation, CURRENT_USER, notifier={"sink": sink.settings}, rule=[MEMORY_RULE])
    slurm.set_records(build_record(1, "RUNNING", user=CURRENT_USER))
    run_watch_once(installation)
    run_watch_once(installation)
    assert list_event_kinds(sink) == ["running"]


def test_socket_uses_the_reloaded_configuration(installation, sink):
    settings = {"notifier": {"sink": sink.settings}, "rule": [{"notify": "sink"}]}
    watcher = installation.configure(**settings).start_watcher()
    installation.append(build_capture(1))
    wait_until(lambda: sink.jobs)
    installation.configure(**settings, timezone="Asia/Tokyo")
    watcher.reload()
    watcher.wait_for_log("reloaded")
    # Without the store, the command queries the watcher's socket.
    installation.configure(**settings, state_dir=None)
    assert "2026-07-09 21:01:00" in installation.run("history", 1).stdout
