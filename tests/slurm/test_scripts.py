"""Findings from a job's batch script and its last successful run, on a real Slurm."""

import time

import pytest
import tomli_w

from support.installation import wait_until
from support.slurm_cluster import EventRecorder, chown_to_user, list_version_params, run_cluster

pytestmark = pytest.mark.slurm

SECRET = "hunter2hunter2"


@pytest.fixture(scope="module", params=list_version_params("scripts"))
def slurm_cluster(request):
    with run_cluster(request.param, "--accounting", conf=["AccountingStoreFlags=job_script"]) as slurm_cluster:
        yield slurm_cluster


def write_file(slurm_cluster, name, text, user="alice"):
    (slurm_cluster.work / name).write_text(text)
    chown_to_user(slurm_cluster.work / name, user)


def run_script(slurm_cluster, name, body, *options, state="FAILED", user="alice"):
    """If `body` is None, submits the existing file."""
    if body is not None:
        write_file(slurm_cluster, name, f"#!/bin/bash\n{body}\n", user)
    job = slurm_cluster.run("sbatch", "--parsable", "--mem=100", *options, name, user=user).strip()
    get_states = lambda: set(slurm_cluster.run("sacct", "-nXPj", job, "-o", "State").split())  # noqa: E731
    wait_until(lambda: get_states() == {state}, f"job {job} to be {state} in accounting", 120, 0.3)
    return job


def create_client(slurm_cluster, binary, user="alice"):
    return slurm_cluster.create_installation(binary, "why", user).configure(source=None)


def read_store(installation):
    return b"".join(path.read_bytes() for path in installation.state.iterdir() if path.is_file())


def hide_commands(installation, **conditions):
    """Makes each named Slurm command print nothing if its arguments match a shell pattern."""
    directory = installation.directory / "bin"
    directory.mkdir()
    for name, pattern in conditions.items():
        script = f'#!/bin/sh\ncase "$*" in {pattern}) exit 0;; esac\nPATH={installation.env["PATH"]} exec {name} "$@"\n'
        (directory / name).write_text(script)
        (directory / name).chmod(0o755)
    installation.env["PATH"] = f"{directory}:{installation.env['PATH']}"


def test_why_quotes_the_submitted_script_from_the_controller_and_from_accounting(slurm_cluster, binary):
    job = run_script(slurm_cluster, "quoted.sh", f"echo start\nzzqxv_tool --password={SECRET}")
    write_file(slurm_cluster, "quoted.sh", "#!/bin/bash\necho start\nedited_later\n")
    client = create_client(slurm_cluster, binary)
    for is_purged in (False, True):
        if is_purged:
            hide_commands(client, squeue="*--jobs*")
            # A job is purged minutes after its end, when accounting has long had its batch step.
            wait_until(lambda: client.run_json("why", job)[0]["diagnosis"]["evidence"], "the batch step", 60, 0.5)
        diagnosis = client.run_json("why", job)[0]["diagnosis"]
        assert diagnosis["location"] == {"file": str(slurm_cluster.work / "quoted.sh"), "line": 3}
        assert diagnosis["findings"][0]["text"] == "Line 3 of `quoted.sh` is `zzqxv_tool --password=***`."
    assert "zzqxv_tool" not in create_client(slurm_cluster, binary, "bob").run("why", job).stdout


def test_script_file_is_used_only_while_it_is_unchanged(slurm_cluster, binary):
    write_file(slurm_cluster, "file.sh", "#!/bin/bash\nzzqxv_tool --original\n")
    time.sleep(1.1)  # Submit times have a resolution of one second.
    job = run_script(slurm_cluster, "file.sh", None)
    client = create_client(slurm_cluster, binary)
    hide_commands(client, scontrol="*batch_script*", sacct="*--batch-script*")
    assert "--original" in client.run("why", job).stdout
    write_file(slurm_cluster, "file.sh", "#!/bin/bash\nzzqxv_tool --edited\n")
    slurm_cluster.run("touch", "-d", "2020-01-01", "file.sh")
    assert "zzqxv_tool --" not in client.run("why", job).stdout


def test_why_reads_a_redirected_log_and_a_sourced_file(slurm_cluster, binary):
    client = create_client(slurm_cluster, binary)
    job = run_script(slurm_cluster, "redirect.sh", "python3 -c 'import zzqxv' >redirect.log 2>&1")
    output = client.run("why", job).stdout
    assert "No module named 'zzqxv'" in output and "redirects error messages" in output, output

    write_file(slurm_cluster, "crlf.env", "A=1\r\n\r\n")
    job = run_script(slurm_cluster, "crlf.sh", "set -e\nsource crlf.env")
    assert client.run_json("why", job)[0]["diagnosis"]["commands"] == [
        rf"sed -i 's/\r$//' {slurm_cluster.work}/crlf.env"
    ]


def test_why_compares_with_the_last_completed_run(slurm_cluster, binary):
    success = run_script(slurm_cluster, "compare.sh", "test 384 -lt 1000", "-t", "5", state="COMPLETED")
    job = run_script(slurm_cluster, "compare.sh", "test 6144 -lt 1000", "-t", "7")
    [finding] = create_client(slurm_cluster, binary).run_json("why", job)[0]["diagnosis"]["findings"]
    assert f"(job `{success}`" in finding["text"]
    assert finding["text"].endswith(
        "line 2 was `test 384 -lt 1000` and is now `test 6144 -lt 1000`; the time limit went from 5 min to 7 min."
    )


def test_watcher_keeps_the_masked_script_and_shows_it_only_to_private_destinations(slurm_cluster, binary, hook):
    with EventRecorder(slurm_cluster, binary, source={"users": "all"}) as recorder:
        installation = recorder.installation
        with installation.config.open("a") as config:
            config.write(
                f'[[rule]]\non = "failed"\nnotify = "public"\n[notifier.public]\n{tomli_w.dumps(hook.settings)}'
            )
        hide_commands(installation, sacct="*--batch-script*|*--state=CD\\ *")
        watcher = installation.start_watcher()
        body = f"export API_KEY={SECRET}\ntest {{}} -lt 1000"
        success = run_script(slurm_cluster, "watched.sh", body.format("0384"), state="COMPLETED")
        recorder.wait_for_event(success, "completed")
        watcher.stop()
        installation.start_watcher()
        job = run_script(slurm_cluster, "watched.sh", body.format("6144"))
        assert "test 0384 -lt" in recorder.wait_for_event(job, "failed")["diagnosis"]["findings"][0]["text"]
        wait_until(lambda: hook.messages, "the public message")
        assert all("-lt 1000" not in str(message.raw) for message in hook.messages)
        stored = read_store(installation)
        assert b"test 0384" in stored and SECRET.encode() not in stored


def test_array_shares_one_request_for_its_script(slurm_cluster, binary):
    def count_script_requests():
        lines = [line for line in slurm_cluster.run("sdiag").splitlines() if "REQUEST_BATCH_SCRIPT" in line]
        return sum(int(line.split("count:")[1].split()[0]) for line in lines)

    with EventRecorder(slurm_cluster, binary, source={"users": "all"}) as recorder:
        recorder.installation.start_watcher()
        initial_count = count_script_requests()
        job = run_script(slurm_cluster, "array.sh", "zzqxv_tool --task", "--array=1-4")
        recorder.wait_for_event(job, "failed", 4)
        failures = [event for event in recorder.list_events(job) if event["event"] == "failed"]
        assert all("--task" in event["diagnosis"]["findings"][0]["text"] for event in failures)
        assert count_script_requests() == initial_count + 1


def test_capture_cannot_fetch_another_users_script_and_replay_fetches_none(slurm_cluster, binary):
    jobs = {
        user: run_script(slurm_cluster, f"{user}.sh", f"zzqxv_tool --of-{user}", user=user) for user in ("alice", "bob")
    }
    own_record, record = (slurm_cluster.run("scontrol", "show", "job", job) for job in jobs.values())
    # Bob's job is attributed to Alice, with her log, whose error is on the same line.
    forged_record = record.replace("UserId=bob", "UserId=alice").replace(f"slurm-{jobs['bob']}.out", "forged.out")
    write_file(
        slurm_cluster, "forged.out", f"/spool/job{jobs['bob']}/slurm_script: line 2: zzqxv_tool: command not found\n"
    )
    capture = slurm_cluster.directory / "capture.txt"
    capture.write_text(own_record + forged_record)
    # Verification would reject the record before its script is requested.
    sources = [{"type": "capture", "path": str(capture), "verify": False}, {"type": "slurm", "users": ["root"]}]
    installation = slurm_cluster.create_installation(binary, "capture").configure(source=sources)
    installation.run("watch", "--once", "--from-start")
    stored = read_store(installation)
    assert b"--of-alice" in stored and b"/spool/job" + jobs["bob"].encode() in stored
    assert b"--of-bob" not in stored
    output = installation.run("replay", capture).stdout
    assert "zzqxv_tool" in output and "--of-" not in output
