"""Reports on a real Slurm: totals equal `sacct`'s own sums, and coordinators see their accounts' jobs."""

import json
from collections import defaultdict
from types import SimpleNamespace

import pytest

from support.host import write_user_file
from support.installation import wait_until
from support.services import Webhook
from support.slurm_cluster import SLURM_TIMEOUT_S, list_version_params, run_cluster

pytestmark = pytest.mark.slurm


def create_client(site, binary, user):
    client = site.cluster.create_installation(binary, user, user)
    write_user_file(client.site_file, f'socket = "{site.installation.directory}/control.sock"\n', mode=0o644)
    return client


def list_accounting_rows(cluster):
    columns = "JobID,User,Account,State,CPUTimeRAW"
    output = cluster.run("sacct", "-anXP", "--duplicates", "--starttime=now-1hours", f"--format={columns}")
    return [dict(zip(columns.lower().split(","), line.split("|"), strict=True)) for line in output.splitlines()]


@pytest.fixture(scope="module", params=list_version_params("reports"))
def site(request, binary, users):
    """carol coordinates `lab` and so its subaccount `team`, but not `other`. She runs a watcher for all accounts."""
    with run_cluster(request.param, "--accounting") as cluster:
        for command in [
            "add account team parent=lab",
            "add account other",
            "add user bob account=team,other",
            "add user carol account=lab",
            "add coordinator account=lab names=carol",
        ]:
            cluster.run("sacctmgr", "-iQ", *command.split())
        source = {"type": "slurm", "users": "all", "interval": "3s"}
        installation = cluster.create_installation(binary, "site")
        installation.configure(source=[source], helpdesk={"groups": ["alice"], "quote_logs": True})
        site = SimpleNamespace(cluster=cluster, installation=installation, channel=Webhook())
        lead = create_client(site, binary, "carol")
        rules = {"notifier": {"channel": site.channel.settings}, "rule": [{"notify": "channel"}]}
        lead.configure(socket=None, source=[source | {"interval": "1s"}], **rules)
        try:
            installation.start_watcher()
            lead.start_watcher()
            failing_script = "sleep 1; python3 -c 'import bobs_module'"
            site.team_job = cluster.submit(failing_script, "--account=team", "--cpus-per-task=2", user="bob")
            site.other_job = cluster.submit(failing_script, "--account=other", user="bob")
            cluster.submit("sleep 2; exit $SLURM_ARRAY_TASK_ID", "--array=0-1")
            requeued = cluster.submit("sleep 600")
            cluster.wait_for_state("RUNNING", requeued)
            has_started = lambda job: (job["id"], job["state"]) == (requeued, "RUNNING") and job["run_time_s"] > 1  # noqa: E731
            wait_until(lambda: any(map(has_started, installation.run_json("list"))), timeout_s=SLURM_TIMEOUT_S)
            cluster.run("scontrol", "requeue", requeued)
            cluster.wait_for_state("PENDING", requeued)
            # A requeued job is ineligible for two minutes, during which `sacct` does not show it.
            cluster.remove_requeue_delay(requeued)
            cluster.wait_for_state("RUNNING", requeued)
            cluster.run("scancel", requeued)
            yield site
        finally:
            lead.close()
            installation.close()
            site.channel.close()


def wait_for_endings(site):
    count_endings = lambda: sum(job["ended_at"] is not None for job in site.installation.run_json("list"))  # noqa: E731
    wait_until(lambda: count_endings() == 6, lambda: site.installation.run("list").stdout, SLURM_TIMEOUT_S, 0.5)


@pytest.mark.parametrize("source", ["store", "sacct"])
@pytest.mark.parametrize("key", ["user", "account"])
def test_totals_equal_sums_of_sacct(site, source, key):
    def sum_accounting():
        sums = defaultdict(lambda: [0, 0, 0])
        for row in list_accounting_rows(site.cluster):
            sums[row[key]][0] += row["state"] != "REQUEUED"
            sums[row[key]][1] += row["state"] == "FAILED"
            sums[row[key]][2] += int(row["cputimeraw"])
        return dict(sums)

    def read_totals():
        output = site.installation.run("report", "--by", key, "--source", source, "--format", "json").stdout
        rows = map(json.loads, output.splitlines())
        return {row[key]: [row["job_count"], row["failed_count"], round(row["cpu_hours"] * 3600)] for row in rows}

    wait_for_endings(site)
    wait_until(lambda: read_totals() == sum_accounting(), lambda: f"{read_totals()} == {sum_accounting()}", 60, 0.5)
    assert all(cpu_seconds > 0 for *_, cpu_seconds in read_totals().values())


def test_list_uses_sacct_without_a_watcher(site, binary):
    wait_for_endings(site)
    bob = site.cluster.create_installation(binary, "bob", "bob")
    write_user_file(bob.site_file, f'socket = "{bob.directory}/absent.sock"\n', mode=0o644)
    list_jobs = lambda: {(job["id"], job["state"]) for job in bob.run_json("list")}  # noqa: E731
    wait_until(lambda: list_jobs() == {(site.team_job, "FAILED"), (site.other_job, "FAILED")}, list_jobs, 60, 0.5)
    assert "Source: sacct." in bob.run("report").stdout


def test_coordinator_and_help_desk_visibility(site, binary):
    wait_for_endings(site)
    coordinator, helpdesk = create_client(site, binary, "carol"), create_client(site, binary, "alice")
    jobs = coordinator.run_json("list", "--user", "bob")
    assert [(job["id"], job["cause"]) for job in jobs] == [(site.team_job, "missing-package")]
    outputs = [coordinator.run(*command).stdout for command in [["list"], ["report"], ["history", site.team_job]]]
    assert all("missing-package" in output and "bobs_module" not in output for output in outputs)
    coordinator.run("history", site.other_job, status=1)
    for command in [["list", "--user", "bob"], ["report"], ["history", site.other_job]]:
        assert "bobs_module" in helpdesk.run(*command).stdout


def test_coordinators_channel_gets_the_public_diagnosis(site):
    def find_diagnoses():
        events = [event for message in list(site.channel.messages) for event in message.raw["events"]]
        diagnoses = {event["job"]["id"]: event["diagnosis"] for event in events}
        return diagnoses if {site.team_job, site.other_job} <= diagnoses.keys() else None

    diagnoses = wait_until(find_diagnoses, timeout_s=SLURM_TIMEOUT_S)
    assert (diagnoses[site.team_job]["cause"], diagnoses[site.other_job]["cause"]) == ("missing-package", "unknown")
    assert "bobs_module" not in json.dumps(diagnoses)
