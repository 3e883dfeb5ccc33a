"""Exactly one watcher serves a subscription: the personal watcher until the site watcher starts."""

import time
import tomllib
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

from support.host import build_subscription_settings, write_subscription, write_user_file
from support.installation import Installation, wait_until
from support.records import build_capture, build_record
from support.scripted_slurm import ScriptedSlurm
from support.sink import Sink

pytestmark = [pytest.mark.root, pytest.mark.usefixtures("users")]


@dataclass
class Cluster:
    site: Installation
    personal: Installation
    sink: Sink

    def fail_job(self, job_id):
        """Waits until the personal watcher has processed the failure."""
        self.site.append(build_capture(job_id, user="alice"))
        wait_until(lambda: "failed" in self.personal.run("history", job_id, status=None).stdout)


@pytest.fixture
def cluster(create_installation, sink):
    """A declared site watcher that has not started, and alice's own watcher, which follows the same captures."""
    site, personal = create_installation("site"), create_installation("alice", "alice")
    site.configure(subscriptions=build_subscription_settings(site, sink)).append("")
    source = {"type": "capture", "path": str(site.capture)}
    personal.configure(subscriptions=build_subscription_settings(site, sink), source=[source], socket=None)
    personal.env["JOBHERALD_SITE"] = str(site.site_file)
    write_subscription(site, "alice", notifier={"mine": sink.settings}, rule=[{"notify": "mine"}])
    site.run("init", "--declare")
    return Cluster(site, personal, sink)


def assert_notified_jobs(sink, expected):
    wait_until(lambda: len(sink.jobs) >= len(expected), lambda: sink.jobs)
    # Time for a duplicate from the other watcher to arrive.
    time.sleep(1)
    assert sink.jobs == expected


def test_dry_run_does_not_take_over_subscriptions(cluster):
    cluster.site.run("watch", "--dry-run", "--once")
    cluster.personal.start_watcher()
    cluster.fail_job(1)
    assert_notified_jobs(cluster.sink, [1])
    assert "Your watcher is running" in cluster.personal.run("check", status=None).stdout


def test_personal_watcher_hands_over_and_resumes(cluster):
    cluster.personal.start_watcher()
    cluster.fail_job(1)
    assert_notified_jobs(cluster.sink, [1])

    site_watcher = cluster.site.start_watcher()
    assert tomllib.loads(cluster.site.site_file.read_text())["serves_subscriptions"]
    cluster.fail_job(2)
    assert_notified_jobs(cluster.sink, [1, 2])

    # The site's watcher catches up after an outage, so the personal one must not take over during it.
    site_watcher.stop()
    cluster.fail_job(3)
    assert "serves you, but is not running" in cluster.personal.run("check", status=None).stdout
    site_watcher = cluster.site.start_watcher()
    assert_notified_jobs(cluster.sink, [1, 2, 3])

    site_watcher.stop()
    cluster.site.site_file.unlink()
    time.sleep(0.2)
    cluster.fail_job(4)
    assert_notified_jobs(cluster.sink, [1, 2, 3, 4])


def test_invalid_site_file_keeps_last_valid_version(cluster):
    cluster.site.start_watcher()
    cluster.personal.start_watcher()
    write_user_file(cluster.site.site_file, "user = ", mode=0o644)
    time.sleep(0.2)
    cluster.site.append(build_capture(1, user="alice"))
    assert_notified_jobs(cluster.sink, [1])


def test_job_ended_before_handover_is_reported_by_personal_watcher(cluster, monkeypatch):
    """Under cron the personal watcher reads both failures after the handover; the site reports only the second."""
    # alice may have no access to the virtual environment's interpreter.
    monkeypatch.setattr("sys.executable", "/usr/bin/python3")
    slurm = ScriptedSlurm(cluster.site.directory)
    cluster.personal.configure(
        subscriptions=build_subscription_settings(cluster.site, cluster.sink), source=[slurm.source], socket=None
    )
    cluster.site.configure(subscriptions=build_subscription_settings(cluster.site, cluster.sink), source=[slurm.source])
    submitted = datetime.now(UTC) - timedelta(seconds=60)
    first, second = (partial(build_record, job_id, user="alice", submitted=submitted) for job_id in [1, 2])
    slurm.set_records(first("RUNNING", run_time=20), second("RUNNING", run_time=20))
    cluster.personal.run("watch", "--once")

    slurm.set_records(first(run_time=30), second("RUNNING", run_time=60))
    cluster.site.start_watcher()
    slurm.set_records(first(run_time=30), second(run_time=int((datetime.now(UTC) - submitted).total_seconds()) + 1))
    assert_notified_jobs(cluster.sink, [2])
    cluster.personal.run("watch", "--once")
    assert_notified_jobs(cluster.sink, [1, 2])
