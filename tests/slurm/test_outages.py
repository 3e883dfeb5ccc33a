"""No event is lost or duplicated on a real Slurm with MinJobAge=2 whose daemons are restarted."""

import socket
import subprocess
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from support.installation import wait_until
from support.slurm_cluster import SLURM_TIMEOUT_S, EventRecorder, format_job_id, list_version_params, run_cluster

pytestmark = pytest.mark.slurm

# `ControlMachine` makes every command print an error and still succeed.
CONF = ["MinJobAge=2", "ControlMachine=ignored", "MessageTimeout=2"]
RULES = [
    {"name": "127", "state": "FAILED", "reason": "NonZeroExitCode", "exit_code": 127, "cause": "command-not-found"},
    {"on": "cancelled", "signal": 15, "cancelled_by": "other"},
    {"on": "cancelled", "cancelled_by": "owner", "run_time": "< 1s"},
    {"state": "FAILED", "reason": ["RaisedSignal", "JobLaunchFailure"], "signal": 11},
    {"exit_code": 139},
    {"interactive": True},
    {"job_name": "sweep", "on": "failed"},
    {"on": ["requeued", "lost"]},
    {"job_name": "again", "on": "completed"},
]


@pytest.fixture(scope="module", params=list_version_params("faults"))
def slurm_clusters(request):
    with ExitStack() as stack:
        yield SimpleNamespace(
            with_accounting=stack.enter_context(run_cluster(request.param, "--accounting", "--rest", conf=CONF)),
            without_accounting=stack.enter_context(run_cluster(request.param, "--rest", "--nodes", "1", conf=CONF)),
        )


def build_rest_source(slurm_cluster):
    return {"type": "slurmrestd", "url": f"unix:{slurm_cluster.rest}"}


def get_source_error(recorder):
    return recorder.installation.get_status()["sources"][0]["error"]


def test_jobs_ended_during_downtime_match_same_rules_once(slurm_clusters, binary):
    slurm_cluster = slurm_clusters.with_accounting
    # Slurm 22.05's accounting gives no exit code through slurmrestd, and none above 127 through sacct.
    is_exact = slurm_cluster.version != "22.05"
    sources = [{}, {}, build_rest_source(slurm_cluster)] if is_exact else [{}, {}]
    with ExitStack() as stack:
        continuous, *periodic = [
            stack.enter_context(EventRecorder(slurm_cluster, binary, "alice", source, RULES)) for source in sources
        ]
        continuous.installation.start_watcher()
        for recorder in periodic:
            recorder.run_once()
        seen_job = slurm_cluster.submit_blocked("nosuchtool", "-o", "elsewhere-%j.log")
        slurm_cluster.wait_for_state("RUNNING", seen_job)
        for recorder in periodic:
            recorder.run_once()

        admin_cancelled_job, requeued_job, held_job = (
            slurm_cluster.submit_blocked("true"),
            slurm_cluster.submit_blocked("true", "-J", "again"),
            slurm_cluster.submit("true", "--hold"),
        )
        slurm_cluster.wait_for_state("RUNNING", admin_cancelled_job, requeued_job)
        slurm_cluster.run("scancel", admin_cancelled_job)
        slurm_cluster.run("scancel", held_job, user="alice")
        slurm_cluster.run("scontrol", "requeue", requeued_job)
        continuous.wait_for_event(requeued_job, "requeued")
        slurm_cluster.wait_for_state("PENDING", requeued_job)
        slurm_cluster.remove_requeue_delay(requeued_job)
        slurm_cluster.release_jobs(seen_job, requeued_job)
        unseen_job, crashed_job = slurm_cluster.submit("nosuchtool"), slurm_cluster.submit("kill -SEGV $$")
        high_exit_job = slurm_cluster.submit("exit 139" if is_exact else "nosuchtool")
        array = slurm_cluster.submit("exit $((SLURM_ARRAY_TASK_ID % 2))", "--array=1-3", "-J", "sweep")
        srun = slurm_cluster.run(
            "srun", "--mem=100", "sh", "-c", "echo $SLURM_JOB_ID; exit 4", user="alice", check=False
        ).strip()
        slurm_cluster.wait_for_state(
            None,
            seen_job,
            admin_cancelled_job,
            requeued_job,
            held_job,
            unseen_job,
            crashed_job,
            high_exit_job,
            array,
            srun,
        )

        continuous.wait_until_idle()
        expected = [
            (job, "failed")
            for job in (seen_job, unseen_job, crashed_job, high_exit_job, srun, f"{array}_1", f"{array}_3")
        ]
        expected += [
            (admin_cancelled_job, "cancelled"),
            (held_job, "cancelled"),
            (requeued_job, "requeued"),
            (requeued_job, "completed"),
        ]
        for recorder in periodic:
            recorder.run_once()
            recorder.run_once()
        for recorder in (continuous, *periodic):
            assert sorted((format_job_id(event["job"]), event["event"]) for event in recorder.list_events()) == sorted(
                expected
            )
            assert recorder.list_event_kinds(requeued_job) == ["requeued", "completed"]
            assert {event["id"] for event in recorder.list_events()} == {
                event["id"] for event in continuous.list_events()
            }

        (purged,) = periodic[0].installation.run_json("why", unseen_job)
        assert purged["diagnosis"]["evidence"]["path"] == f"{slurm_cluster.work}/slurm-{unseen_job}.out"
        assert "2 failed, 1 completed" in periodic[0].installation.run("why", array).stdout
        assert periodic[0].installation.run_json("why", requeued_job)[0]["job"]["state"] == "COMPLETED"


def test_vanished_job_is_lost_without_accounting(slurm_clusters, binary):
    slurm_cluster = slurm_clusters.without_accounting
    with (
        EventRecorder(slurm_cluster, binary, "alice") as commands,
        EventRecorder(slurm_cluster, binary, "alice", build_rest_source(slurm_cluster)) as rest,
    ):
        commands.run_once()
        rest.run_once()
        job = slurm_cluster.submit_blocked("exit 1")
        slurm_cluster.wait_for_state("RUNNING", job)
        commands.run_once()
        rest.run_once()
        slurm_cluster.release_jobs(job)
        slurm_cluster.wait_for_state(None, job)
        for recorder in (commands, rest):
            recorder.run_once()
            recorder.run_once()
            assert recorder.list_event_kinds(job) == ["started", "lost"]
        assert "A watcher recorded this" in commands.installation.run("why", job).stdout
        client = slurm_cluster.create_installation(binary, "no-store", "alice").configure(source=None)
        assert "Without accounting" in client.run("why", job, status=1).stderr
        assert "forgets a job minutes after" in client.run("why", status=1).stderr


@pytest.mark.parametrize("kind", ["with_accounting", "without_accounting"])
def test_controller_outage_marks_no_job_lost(slurm_clusters, binary, kind):
    slurm_cluster = getattr(slurm_clusters, kind)
    with (
        EventRecorder(slurm_cluster, binary, "alice") as commands,
        EventRecorder(slurm_cluster, binary, "alice", build_rest_source(slurm_cluster)) as rest,
    ):
        recorders = (commands, rest)
        watchers = [recorder.installation.start_watcher() for recorder in recorders]
        job, held_job = slurm_cluster.submit_blocked("exit 3"), slurm_cluster.submit("true", "--hold")
        for recorder in recorders:
            recorder.wait_for_event(job, "started")
        with slurm_cluster.stop_daemon("slurmctld"):
            wait_until(lambda: all(map(get_source_error, recorders)), "the errors", SLURM_TIMEOUT_S, 0.3)
            assert "squeue failed" in commands.installation.run("status").stdout
        for watcher in watchers:
            wait_until(lambda: "can be read again" in watcher.log, "the controller", SLURM_TIMEOUT_S)  # noqa: B023
        slurm_cluster.release_jobs(job)
        slurm_cluster.run("scancel", held_job)
        for recorder in recorders:
            recorder.wait_for_event(job, "failed")
            recorder.wait_for_event(held_job, "cancelled")
            assert (recorder.list_event_kinds(job), recorder.list_event_kinds(held_job)) == (
                ["started", "failed"],
                ["cancelled"],
            )


def test_job_ended_during_accounting_outage_is_reported(slurm_clusters, binary):
    slurm_cluster = slurm_clusters.with_accounting
    with (
        EventRecorder(slurm_cluster, binary, "alice") as continuous,
        EventRecorder(slurm_cluster, binary, "alice") as periodic,
    ):
        continuous.installation.start_watcher()
        periodic.run_once()
        job = slurm_cluster.submit_blocked("exit 5")
        continuous.wait_for_event(job, "started")
        periodic.run_once()
        with slurm_cluster.stop_daemon("slurmdbd"):
            slurm_cluster.release_jobs(job)
            assert continuous.wait_for_event(job, "failed")["job"]["exit_code"] == 5
            slurm_cluster.wait_for_state(None, job)
            assert "sacct failed" in periodic.run_once(status=1).stderr
            assert "sacct failed" in periodic.installation.run("why", job, status=1).stderr
            held_job = slurm_cluster.submit("true", "--hold")
            assert "from the controller alone" in periodic.installation.run("why", held_job).stderr
            slurm_cluster.run("scancel", held_job)
        wait_until(
            lambda: periodic.run_once() and len(periodic.list_event_kinds(job)) > 1,
            "accounting to catch up",
            SLURM_TIMEOUT_S,
            1,
        )
        continuous.wait_until_idle()
        assert continuous.list_event_kinds(job) == periodic.list_event_kinds(job) == ["started", "failed"]


def test_two_clusters_may_share_a_job_id(slurm_clusters, binary):
    clusters = {"east": slurm_clusters.with_accounting, "west": slurm_clusters.without_accounting}
    sources = [{"cluster": name, "slurm_conf": str(slurm_cluster.conf)} for name, slurm_cluster in clusters.items()]
    with EventRecorder(slurm_clusters.without_accounting, binary, "alice", sources, [{"on": "failed"}]) as recorder:
        recorder.installation.start_watcher()
        shared_job_id = slurm_clusters.with_accounting.submit("exit 1")
        while (job := slurm_clusters.without_accounting.submit("true", "--hold")) != str(int(shared_job_id) - 1):
            assert int(job) < int(shared_job_id)
        slurm_clusters.without_accounting.run("scancel", "--user=alice")
        assert slurm_clusters.without_accounting.submit("exit 2") == shared_job_id
        recorder.wait_for_event(shared_job_id, "failed", 2)
        exit_codes = {
            event["job"]["cluster"]: event["job"]["exit_code"] for event in recorder.list_events(shared_job_id)
        }
        assert exit_codes == {"east": 1, "west": 2}


def test_two_sources_for_one_cluster_report_each_event_once(slurm_clusters, binary):
    slurm_cluster = slurm_clusters.with_accounting
    with EventRecorder(slurm_cluster, binary, "alice", [{}, build_rest_source(slurm_cluster)]) as recorder:
        recorder.installation.start_watcher()
        job = slurm_cluster.submit_blocked("exit 1")
        recorder.wait_for_event(job, "started")
        slurm_cluster.release_jobs(job)
        recorder.wait_for_event(job, "failed")
        recorder.wait_until_idle()
        assert recorder.list_event_kinds(job) == ["started", "failed"]


def test_lease_excludes_watcher_on_another_host(slurm_clusters, binary):
    slurm_cluster = slurm_clusters.without_accounting
    with EventRecorder(slurm_cluster, binary, source={"users": "alice"}) as recorder:
        installation = recorder.installation

        def run_on_login2(*arguments):
            command = ["unshare", "--uts", "sh", "-c", 'hostname login2 && exec "$@"', "sh", binary, *arguments]
            return subprocess.run(
                command, env=installation.env, capture_output=True, text=True, timeout=SLURM_TIMEOUT_S
            )

        watcher, hostname = installation.start_watcher(), socket.gethostname()
        assert "already running" in installation.run("watch", "--once", status=1).stderr
        rejected = run_on_login2("watch", "--once")
        assert rejected.returncode == 1 and f"already running on {hostname}" in rejected.stderr
        assert f"last poll on {hostname}" in run_on_login2("status").stdout
        job = slurm_cluster.submit_blocked("true")
        recorder.wait_for_event(job, "started")
        watcher.stop()

        assert run_on_login2("watch", "--once").returncode == 0
        assert "last poll on login2" in installation.run("status").stdout
        assert recorder.list_event_kinds(job) == ["started"]

        # For another host, a killed watcher's lease stays valid until its heartbeat expires.
        installation.start_watcher().kill()
        assert run_on_login2("watch", "--once").returncode == 1
        subprocess.run(["touch", "--date=-3 minutes", *installation.state.glob("lease.*")], check=True)
        assert run_on_login2("watch", "--once").returncode == 0
        slurm_cluster.release_jobs(job)


def test_request_count_is_independent_of_job_count(slurm_clusters, binary):
    slurm_cluster = slurm_clusters.without_accounting

    def count_poll_requests(recorder):
        before = slurm_cluster.count_requests()
        recorder.run_once()
        return slurm_cluster.count_requests() - before

    with (
        EventRecorder(slurm_cluster, binary, "alice") as single_user,
        EventRecorder(slurm_cluster, binary, source={"users": "all"}) as all_users,
    ):
        slurm_cluster.run("scancel", "--user=alice")
        wait_until(lambda: not slurm_cluster.run("squeue", "-ht", "all"), "an empty queue", SLURM_TIMEOUT_S, 0.5)
        assert count_poll_requests(single_user) == {"REQUEST_JOB_USER_INFO": 1, "REQUEST_PARTITION_INFO": 1}
        assert count_poll_requests(all_users) == {"REQUEST_JOB_INFO": 1, "REQUEST_PARTITION_INFO": 1}

        slurm_cluster.run("sh", "-c", "for i in $(seq 50); do sbatch --hold --wrap true; done", user="alice")
        assert count_poll_requests(all_users) == {"REQUEST_JOB_INFO": 2, "REQUEST_PARTITION_INFO": 1}
        assert count_poll_requests(all_users) == {"REQUEST_JOB_INFO": 1, "REQUEST_PARTITION_INFO": 1}
        requests_per_poll = [count_poll_requests(single_user) for _ in range(6)]
        assert [requests.pop("REQUEST_JOB_INFO_SINGLE", 0) for requests in requests_per_poll] == [10] * 5 + [0]
        assert requests_per_poll == [{"REQUEST_JOB_USER_INFO": 1, "REQUEST_PARTITION_INFO": 1}] * 6
        slurm_cluster.run("scancel", "--user=alice")


def test_sstat_samples_round_robin_only_for_memory_rules(slurm_clusters, binary):
    slurm_cluster = slurm_clusters.with_accounting
    with (
        EventRecorder(slurm_cluster, binary, "alice", rules=[{"memory_used": "> 1%"}]) as with_memory_rule,
        EventRecorder(slurm_cluster, binary, "alice") as without_memory_rule,
    ):
        jobs = [slurm_cluster.submit("sleep 600") for _ in range(14)]
        slurm_cluster.wait_for_state("RUNNING", *jobs)
        request_counts = []
        for recorder in (without_memory_rule, with_memory_rule):
            before = slurm_cluster.count_requests()
            recorder.run_once()
            request_counts.append((slurm_cluster.count_requests() - before)["REQUEST_JOB_STEP_INFO"])
        assert request_counts == [0, 5]
        with_memory_rule.installation.start_watcher()
        for job in jobs:
            with_memory_rule.wait_for_event(job, "running")
        slurm_cluster.run("scancel", *jobs)
