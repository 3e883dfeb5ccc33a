"""Input over a documented limit is rejected or skipped in bounded memory, and later records are still processed."""

import resource
import subprocess

import pytest

from support.installation import wait_until
from support.records import build_capture, build_header, build_record

MIB = 1 << 20
MEMORY_RLIMITS = {"address space": resource.RLIMIT_AS, "data": resource.RLIMIT_DATA}


def build_memory_limiter(rlimit):
    return lambda: resource.setrlimit(MEMORY_RLIMITS[rlimit], (256 * MIB, 256 * MIB))


def list_failed_jobs(installation, *paths):
    return [event["job"]["id"] for event in installation.run_json("replay", *paths) if event["event"] == "failed"]


@pytest.fixture(autouse=True)
def configure_installation(installation):
    installation.configure()


@pytest.mark.parametrize("rlimit", MEMORY_RLIMITS)
@pytest.mark.parametrize("name", ["replay", "watch"])
def test_2_gb_line_in_pipe_is_skipped_within_256_mib(installation, hook, name, rlimit):
    installation.configure(notifier={"hook": hook.settings}, rule=[{"notify": "hook"}])
    command, options = installation.build_command([name, "-"], None, None)
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, preexec_fn=build_memory_limiter(rlimit), **pipes, **options) as process:
        process.stdin.write(build_capture(1).encode())
        for _ in range(2048):
            process.stdin.write(b"x" * MIB)
        output, log = (text.decode() for text in process.communicate(("\n" + build_capture(2)).encode()))
    assert process.returncode == 0, log
    assert f":{build_capture(1).count(chr(10)) + 1}: skipped a record: a line is longer than 1 MiB" in log
    reported_text = output + "".join(message.text for message in hook.messages)
    assert "Job 1 `train` failed" in reported_text and "Job 2 `train` failed" in reported_text


@pytest.mark.parametrize("rlimit", MEMORY_RLIMITS)
def test_watched_file_is_followed_past_line_larger_than_memory(installation, hook, rlimit):
    """The file is sparse, so the line uses no disk space."""
    installation.configure(notifier={"hook": hook.settings}, rule=[{"notify": "hook"}])
    watcher = installation.start_watcher(preexec_fn=build_memory_limiter(rlimit))
    with installation.capture.open("wb") as file:
        file.write(b"x")
        file.seek(300 * MIB)
        file.write(build_capture(1).encode())
    wait_until(lambda: hook.messages, lambda: watcher.log, timeout_s=120)
    assert watcher.log.count("a line is longer than 1 MiB") == 1
    watcher.stop()


def test_many_sources_and_users_fit_in_256_mib_address_space(installation):
    """Each source has a thread, and by default each thread reserves its own malloc arena."""
    paths = [installation.directory / f"{index}.txt" for index in range(8)]
    watcher = installation.start_watcher(*paths, preexec_fn=build_memory_limiter("address space"))
    for index, path in enumerate(paths):
        path.write_text(
            "".join(build_capture(job, user=f"user{job}", node=f"n{job}") for job in range(1 + index, 401, 8))
        )
    wait_until(lambda: watcher.output.count("command was not found") == 400, lambda: watcher.log)
    watcher.stop()


@pytest.mark.parametrize(
    "oversized_text",
    [
        "x" * (MIB + 1),
        "\0" * (MIB + 1),
        "{" * (3 * MIB),
        build_record(9, comment="x" * MIB),
        build_record(9, comment="x\n" * MIB),
        build_record(9, name="x" * MIB),
    ],
    ids=["line", "zeros", "braces", "comment", "many lines", "name"],
)
def test_line_or_record_over_1_mib_is_skipped(installation, oversized_text):
    installation.append(build_capture(1), oversized_text, build_capture(2))
    assert "longer than 1 MiB" in installation.run("replay", installation.capture).stderr
    assert list_failed_jobs(installation, installation.capture) == ["1", "2"]


def test_record_under_limit_gives_short_message(installation):
    installation.append(build_capture(1, name="n" * 400_000, comment="c" * 400_000))
    result = installation.run("replay", installation.capture)
    assert result.stderr == "" and "failed" in result.stdout and len(result.stdout) < 2000


def test_malformed_record_warnings_are_capped(installation):
    installation.append(build_header(9), "JobId=9\n" * 5000, build_capture(1))
    log = installation.run("replay", installation.capture).stderr
    assert len(log.splitlines()) == 21 and "skipped 4980 more" in log
    assert list_failed_jobs(installation, installation.capture) == ["1"]


@pytest.mark.parametrize(
    "fields",
    [
        {"array": (1, "0-4000000"), "state": "CANCELLED"},
        {"array": (1, "1-99999999999999999999:0"), "state": "CANCELLED"},
        {"array": (1, ",".join(["0-4000000"] * 10_000)), "state": "CANCELLED"},
        {"node": "n[1-99999999999][1-99999999999]"},
        {"node": "[1-99999][1-99999][x]," * 10_000},
        {"tres": "cpu=4294967295,mem=1023P,node=4294967295,gres/gpu=4294967295", "state": "OUT_OF_MEMORY"},
        {"limit": 4294967295 * 86400, "state": "TIMEOUT"},
    ],
    ids=["largest array", "no array", "repeated indices", "nodes", "broken nodes", "resources", "time"],
)
def test_huge_field_values_use_bounded_memory(installation, fields):
    installation.configure(rule=[{"node": "none", "notify": "owner"}]).append(build_capture(1, **fields))
    for format_options in [[], ["--digest"]]:
        command, options = installation.build_command(["replay", installation.capture, *format_options], None, None)
        result = subprocess.run(
            command, preexec_fn=build_memory_limiter("data"), capture_output=True, timeout=120, **options
        )
        assert (result.returncode, result.stderr) == (0, b"") and result.stdout


def test_deeply_nested_json_is_rejected(installation):
    assert "JSON" in installation.run("replay", "-", input='{"jobs":' + "[" * 100_000, status=1).stderr


@pytest.mark.parametrize(
    ("rules", "limit"),
    [
        ([{"job_name": "a*" * 200}], "at most 256 bytes"),
        ([{"job_name": "{a,b}" * 17}], "16 pairs of braces"),
        ([{"waited": "> 99999999d"}], "a time with its unit"),
        ([{}] * 10_001, "at most 10000 rules"),
    ],
)
def test_rules_over_a_limit_are_rejected(installation, rules, limit):
    installation.configure(rule=[rule | {"notify": "owner"} for rule in rules])
    assert limit in installation.run("replay", "-", input=build_capture(1), status=2).stderr
