"""`why` by name and user, and from a watcher's store."""

import pytest

from support.host import CURRENT_USER, write_user_file
from support.installation import run_watch_once, wait_until
from support.records import build_capture, build_record
from support.scripted_slurm import use_slurm

#: Must appear only for those who may read the log.
PRIVATE_MARKER = "confidential_tool"
ERROR = f"job.sh: line 1: {PRIVATE_MARKER}: command not found\n"


def get_job_ids(installation, *arguments):
    return [report["job"]["id"] for report in installation.run_json("why", *arguments)]


def test_name_selects_latest_job(installation):
    names = {1: "train", 2: "train", 3: "simulation2024"}
    slurm = use_slurm(installation.configure(), *(build_record(job, name=name) for job, name in names.items()))
    assert get_job_ids(installation, "train", "simulation2024") == ["2", "3"]
    assert "no job named `tran`" in installation.run("why", "tran", status=1).stderr
    slurm.take_calls()
    assert get_job_ids(installation, "--user", "nobody-here") == ["3"]
    assert "--user=nobody-here" in " ".join(slurm.take_calls())
    assert "one user" in installation.run("why", "--user", "a,b", status=2).stderr


def test_stored_diagnosis_outlives_log_and_record(installation):
    log = write_user_file(installation.directory / "train.log", ERROR)
    fields = {"user": CURRENT_USER, "log": log}
    run_watch_once(installation.configure(logs={"min_uid": 0}), build_capture(1, **fields))
    slurm = use_slurm(installation, build_record(1, **fields))
    write_user_file(log, "job.sh: line 1: other_tool: command not found\n")
    assert PRIVATE_MARKER in installation.run("why", 1).stdout
    log.unlink()
    assert PRIVATE_MARKER in installation.run("why", 1).stdout
    # Another job with the same id.
    slurm.set_records(build_record(1, **fields).replace("2026-07-09", "2026-08-09"))
    assert PRIVATE_MARKER not in installation.run("why", 1).stdout
    slurm.set_records()
    for arguments in [[1], ["train"], []]:
        text = installation.run("why", *arguments).stdout
        assert PRIVATE_MARKER in text and "A watcher recorded this on 9 Jul" in text
    assert "knows no job 2" in installation.run("why", 2, status=1).stderr
    installation.run("why", "-M", "other", 1, status=1)


def test_stored_array_has_the_latest_event_of_each_task(installation):
    captures = [build_capture(10 + task, state, array=(5, task)) for state in ("RUNNING", "FAILED") for task in (1, 2)]
    run_watch_once(installation.configure(), *captures)
    use_slurm(installation)
    assert [report["job"]["state"] for report in installation.run_json("why", 5)] == ["FAILED", "FAILED"]
    assert get_job_ids(installation, "5_2") == ["12"]


@pytest.mark.root
def test_socket_gives_each_caller_only_what_they_may_see(installation, create_installation, users):
    log = write_user_file(installation.directory / "1.out", ERROR, "alice")
    installation.configure(helpdesk={"groups": ["carol"]}).start_watcher()
    installation.append(build_capture(1, user="alice", log=log))
    wait_until(lambda: installation.run("history", 1, status=None).returncode == 0)
    clients = {user: create_installation(user, user) for user in ("alice", "bob", "carol")}
    for client in clients.values():
        write_user_file(client.site_file, f'socket = "{installation.directory}/control.sock"\n', mode=0o644)
    for arguments in [[1], ["--user", "alice"], ["--user", "alice", "train"]]:
        assert PRIVATE_MARKER in clients["alice"].run("why", *arguments).stdout
        assert clients["bob"].run("why", *arguments, status=1).stdout == ""
        (report,) = clients["carol"].run_json("why", *arguments)
        assert report["diagnosis"]["cause"] == "command-not-found" and PRIVATE_MARKER not in str(report)
