"""A summary, an array's report and a digest keep each distinct error, with its jobs and its fix."""

import re

import pytest

from support.host import CURRENT_USER, write_user_file
from support.installation import run_watch_once
from support.records import build_capture
from support.services import Mattermost, Slack

COMMANDS = ["bwa", "samtools", "blastn", "gmx", "lmp", "vasp", "orca", "julia"]
COMMANDS += ["octave", "cmake", "nvcc", "rclone", "gatk", "bowtie", "salmon", "kallisto"]


def build_failure(installation, job_id, log_text, **fields):
    log = write_user_file(installation.directory / f"logs/{job_id}.out", log_text + "\n")
    return build_capture(job_id, user=CURRENT_USER, log=log, **{"exit": "1:0", "name": f"step-{job_id}"} | fields)


def build_missing_command_failures(installation, commands):
    """Job 100 + N lacks `commands[N]`. The highest id comes first."""
    logs = [f"run.sh: line 3: {command}: command not found" for command in commands]
    return [build_failure(installation, 100 + index, log, exit="127:0") for index, log in enumerate(logs)][::-1]


def render_digest(installation, captures, *options, **tables):
    installation.configure(logs={"min_uid": 0}, **tables).append(*captures)
    return installation.run("replay", "--digest", installation.capture, *options).stdout


def test_each_of_17_errors_has_its_job_name_and_fix_in_mail(installation):
    commands = [*COMMANDS, "star"]
    text = render_digest(installation, build_missing_command_failures(installation, commands))
    for index, command in enumerate(commands):
        section = text.split(f"step-{100 + index}")[1].split("step-")[0]
        assert f"{command}: command not found" in section and section.count(command) >= 2, text
    assert re.findall(r"step-(\d+)", text) == [str(job_id) for job_id in range(100, 117)]


@pytest.mark.parametrize("service_type", [Slack, Mattermost])
def test_each_of_17_errors_has_its_job_name_and_fix_in_chat(installation, start_mock, service_type):
    chat = start_mock(service_type)
    commands = [*COMMANDS, "star"]
    installation.configure(logs={"min_uid": 0}, notifier={"chat": chat.settings}, rule=[{"notify": "chat"}])
    run_watch_once(installation, *build_missing_command_failures(installation, commands))
    text = "\n".join(message.text for message in chat.messages)
    assert len(chat.messages) < len(commands)
    for index, command in enumerate(commands):
        assert f"step-{100 + index}" in text and f"{command}: command not found" in text, text


def test_volatile_numbers_do_not_split_a_group_and_ids_are_sorted(installation):
    line = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {}. GPU {} has a total capacity of 79.15 GiB"
    sizes = {1000: "20.00 MiB", 99: "1.50 GiB", 101: "512.00 MiB"}
    captures = [build_failure(installation, job_id, line.format(size, job_id % 4)) for job_id, size in sizes.items()]
    text = render_digest(installation, captures).replace("`", "")
    assert "3 failed: out of GPU memory" in text and text.count("What to do") == 1
    assert "Jobs 99 step-99, 101 step-101 and 1000 step-1000" in text


def test_digits_in_a_command_name_distinguish_errors(installation):
    text = render_digest(installation, build_missing_command_failures(installation, ["tool2", "tool3"]))
    assert text.count("1 failed: command not found") == 2


def test_errors_that_do_not_fit_are_counted_and_point_to_why(installation, start_mock):
    commands = [f"{command}{number}" for command in COMMANDS for number in range(8)]
    captures = build_missing_command_failures(installation, commands)
    text = render_digest(installation, captures, "--as", "chat", notifier={"chat": start_mock(Slack).settings})
    omitted_count = int(re.search(r"(\d+) more jobs, such as", text)[1])
    assert len(set(re.findall(r"step-\d+", text))) + omitted_count == len(commands)
    assert "jobherald why JOB" in text


def test_each_warning_is_stated(installation):
    captures = [
        build_capture(job_id, "RUNNING", name=f"step-{job_id}", run_time=percent * 36, limit=3600)
        for job_id, percent in [(7, 92), (8, 95)]
    ]
    text = render_digest(installation, captures, rule=[{"time_used": "> 90%", "notify": "owner"}]).replace("`", "")
    assert "2 near the time limit" in text
    assert "Job 7 step-7: it has used 92% of its time limit" in text
    assert "Job 8 step-8: it has used 95% of its time limit" in text
