"""Following captures: files that appear, grow, rotate and are rewritten, and record boundaries.

With no rule the watcher prints each event, in order. To assert that an event was not emitted, a test
appends a later job and waits for its event.
"""

import gzip
import os
import random
import re
import shutil
import subprocess
import time
from itertools import count

import pytest

from support.installation import CAPTURES, wait_until
from support.records import build_capture, build_header, build_record

TITLE_PATTERN = re.compile(r"^Job (\S+) `[^`]*` (?:was |is )?(\w+)", re.MULTILINE)
#: Longer than the 3 s idle timeout after which a record without its last keys is processed.
IDLE_WAIT_S = 3.6


def parse_events(*outputs):
    return [f"{job} {verb}" for output in outputs for job, verb in TITLE_PATTERN.findall(output)]


def assert_events(watcher, *events):
    wait_until(
        lambda: len(parse_events(watcher.output)) >= len(events), lambda: f"{events}\n{watcher.output}{watcher.log}"
    )
    assert parse_events(watcher.output) == list(events), watcher.log


def poll_once(installation, *arguments):
    return parse_events(installation.run("watch", "--once", *arguments).stdout)


def format_failures(*jobs):
    return [f"{job} failed" for job in jobs]


def build_captures(first_job, job_count=10):
    """Returns `job_count` captures; the default fills the prefix that fingerprints a file."""
    return "".join(build_capture(job) for job in range(first_job, first_job + job_count))


def shift_rotated_files(path):
    """Moves `path.1` to `path.2` and so on, as logrotate does, and returns `path.1`."""
    for old in sorted(path.parent.glob(f"{path.name}.[0-9]*"), key=lambda old: -int(old.name.split(".")[2])):
        generation, *compressed = old.name.split(".")[2:]
        old.rename(path.with_name(".".join([path.name, str(int(generation) + 1), *compressed])))
    return path.with_name(f"{path.name}.1")


def rotate_by_rename_and_create(path):
    path.rename(shift_rotated_files(path))
    path.touch()


def rotate_by_rename(path):
    path.rename(shift_rotated_files(path))


def rotate_by_copytruncate(path):
    shutil.copyfile(path, shift_rotated_files(path))
    os.truncate(path, 0)


def rotate_and_compress(path):
    rotate_by_rename(path)
    old, compressed_path = path.with_name(f"{path.name}.1"), path.with_name(f"{path.name}.1.gz")
    compressed_path.write_bytes(gzip.compress(old.read_bytes()))
    shutil.copystat(old, compressed_path)
    old.unlink()


ROTATIONS = [rotate_by_rename_and_create, rotate_by_rename, rotate_by_copytruncate, rotate_and_compress]


@pytest.fixture(params=["file", "directory", "glob"])
def source_installation(request, installation):
    """An installation whose source is a file, a directory, or a glob that does not match rotated names."""
    directory = installation.directory / "spool"
    directory.mkdir()
    installation.capture = directory / "capture.txt"
    path = {"file": installation.capture, "directory": directory, "glob": directory / "*.txt"}[request.param]
    return installation.configure(source=[{"type": "capture", "path": str(path)}])


def test_new_file_is_read_from_start_and_followed(source_installation):
    watcher = source_installation.start_watcher()
    source_installation.append(build_capture(1, "RUNNING", run_time=5))
    assert_events(watcher, "1 started")
    source_installation.append(build_capture(1), build_capture(1, after=90), build_capture(2))
    assert_events(watcher, "1 started", "1 failed", "2 failed")


def test_new_directory_is_followed(installation):
    watcher = installation.configure().start_watcher(
        installation.directory / "late", installation.directory / "deep/*/*.txt"
    )
    assert "there is no file at" in watcher.log
    for job, path in enumerate([installation.directory / "late/a", installation.directory / "deep/n1/a.txt"], 1):
        path.parent.mkdir(parents=True)
        path.write_text(build_capture(job))
        assert_events(watcher, *format_failures(*range(1, job + 1)))


def test_hidden_temporary_and_unmatched_files_are_skipped(installation):
    spool = installation.directory / "spool"
    (spool / "inner").mkdir(parents=True)
    for job, name in enumerate([".a.txt", "a.txt.tmp", "inner/a.txt", "a.log", "a.txt"], 1):
        (spool / name).write_text(build_capture(job))
    assert poll_once(installation.configure(), "--from-start", "--dry-run", spool / "*.txt") == format_failures(5)
    assert sorted(poll_once(installation, "--from-start", "--dry-run", spool)) == format_failures(4, 5)


def test_baseline_emits_nothing_and_pending_job_fires_at_next_snapshot(source_installation):
    source_installation.append(
        build_capture(1),
        build_capture(2, "PENDING", after=600),
        build_capture(3, "RUNNING", run_time=5),
        build_capture(4).rstrip(),
    )
    watcher = source_installation.start_watcher()
    source_installation.append(
        "\n",
        build_capture(1, after=90),
        build_capture(4, after=90),
        build_capture(2, "PENDING", after=630),
        build_capture(3),
    )
    assert_events(watcher, "2 waiting", "3 failed")


def test_job_lost_before_baseline_is_not_reported(installation):
    installation.configure().append(build_capture(1, "RUNNING"), build_header(1, after=500))
    os.utime(installation.capture, (time.time() - 60,) * 2)
    assert poll_once(installation) == []
    installation.append(build_capture(2))
    assert poll_once(installation) == format_failures(2)


def test_from_start_applies_only_to_first_read(source_installation):
    source_installation.append(build_capture(1))
    assert poll_once(source_installation, "--from-start") == format_failures(1)
    source_installation.append(build_capture(2))
    assert poll_once(source_installation, "--from-start") == format_failures(2)


def test_edited_source_path_resumes_at_saved_offset(source_installation):
    source_installation.append(build_capture(1))
    assert poll_once(source_installation) == []
    source_installation.append(build_capture(2))
    source_installation.configure(
        source=[{"type": "capture", "path": str(source_installation.capture.parent / "cap*.txt")}]
    )
    assert poll_once(source_installation) == format_failures(2)
    source_installation.append(build_capture(3))
    assert poll_once(source_installation) == format_failures(3)


def test_short_file_without_records_warns(installation):
    installation.configure().append("JobID|State\n")
    os.utime(installation.capture, (time.time() - 60,) * 2)
    assert "contains no record" in installation.run("watch", "--once", "--from-start").stderr


def test_files_rotated_before_baseline_are_not_reported(source_installation):
    source_installation.append(build_captures(100))
    rotate_by_rename_and_create(source_installation.capture)
    assert poll_once(source_installation) == []
    source_installation.append(build_capture(1))
    rotate_by_rename_and_create(source_installation.capture)
    source_installation.append(build_capture(2))
    assert poll_once(source_installation) == format_failures(1, 2)


def test_records_written_during_downtime_are_reported_once(source_installation):
    watcher = source_installation.start_watcher()
    source_installation.append(build_capture(1), build_capture(2, "RUNNING", run_time=5))
    assert_events(watcher, "1 failed", "2 started")
    watcher.kill()
    source_installation.append(build_capture(1, after=90), build_capture(2), build_capture(3))
    assert_events(source_installation.start_watcher(), "2 failed", "3 failed")


@pytest.mark.parametrize("rotate", ROTATIONS)
def test_live_rotation_loses_and_duplicates_nothing(source_installation, rotate):
    source_installation.append(build_captures(100), build_capture(7, "PENDING", after=600), build_capture(99))
    watcher = source_installation.start_watcher()
    for job in [1, 3, 5]:
        source_installation.append(build_capture(job))
        rotate(source_installation.capture)
        source_installation.append(build_capture(job + 1))
        wait_until(lambda job=job: len(parse_events(watcher.output)) > job, lambda: watcher.output + watcher.log)
    source_installation.append(build_capture(8))
    wait_until(lambda: "8 failed" in parse_events(watcher.output))
    assert sorted(parse_events(watcher.output)) == format_failures(1, 2, 3, 4, 5, 6, 8)


@pytest.mark.parametrize("rotate", ROTATIONS)
@pytest.mark.parametrize("initial_file", ["full", "empty", "absent"])
def test_rotations_during_downtime_are_read_in_order(source_installation, rotate, initial_file):
    if initial_file != "absent":
        source_installation.append(build_captures(100) if initial_file == "full" else "")
    assert poll_once(source_installation) == []
    for job in [1, 2, 3]:
        source_installation.append(build_capture(job - 1) if job > 1 else "", build_capture(job, "RUNNING", run_time=5))
        rotate(source_installation.capture)
        time.sleep(0.02)  # File mtimes have the granularity of a kernel tick.
    source_installation.append(build_capture(3))
    assert poll_once(source_installation) == [f"{job} {verb}" for job in [1, 2, 3] for verb in ["started", "failed"]]
    assert poll_once(source_installation) == []


def test_compressed_file_is_decompressed_once(source_installation):
    """Job 7 is in the baseline, and would be reported if its snapshot were read again."""
    source_installation.append(build_capture(7, "PENDING", after=600), build_captures(100))
    assert poll_once(source_installation) == []
    for job in [1, 2]:
        source_installation.append(build_capture(job))
        rotate_and_compress(source_installation.capture)
        assert poll_once(source_installation) + poll_once(source_installation) == format_failures(job)


@pytest.mark.parametrize("seed", range(3))
def test_random_writes_rotations_and_polls_report_each_job_once(source_installation, seed):
    rng, jobs, written, outputs = random.Random(seed), count(1), [], []
    source_installation.append("")
    poll_once(source_installation)
    for _ in range(40):
        action = rng.choice(["write", "write", "rotate", "poll"])
        if action == "write":
            batch = [next(jobs) for _ in range(rng.choice([1, 8]))]
            source_installation.append(*map(build_capture, batch))
            written += batch
        elif action == "rotate":
            source_installation.append("")
            rng.choice(ROTATIONS)(source_installation.capture)
        else:
            outputs += poll_once(source_installation)
        time.sleep(0.01)
    source_installation.append("")
    assert sorted(outputs + poll_once(source_installation)) == sorted(format_failures(*written))


def test_writes_to_renamed_file_are_followed(source_installation):
    watcher = source_installation.start_watcher()
    with source_installation.capture.open("a", buffering=1) as writer:
        writer.write(build_capture(1))
        assert_events(watcher, "1 failed")
        source_installation.capture.rename(source_installation.capture.with_name("yesterday"))
        source_installation.append(build_capture(2))
        assert_events(watcher, *format_failures(1, 2))
        writer.write(build_capture(3))
        assert_events(watcher, *format_failures(1, 2, 3))


def test_tail_of_deleted_file_is_read(installation):
    link_target = installation.directory / "elsewhere/capture.txt"
    link_target.parent.mkdir()
    installation.configure().capture.symlink_to(link_target)
    watcher = installation.start_watcher()
    installation.append(build_capture(1))
    assert_events(watcher, "1 failed")
    installation.append(build_capture(2))
    link_target.unlink()
    assert_events(watcher, *format_failures(1, 2))


def test_partial_copy_is_not_treated_as_new_file(installation):
    spool = installation.directory / "spool"
    spool.mkdir()
    text = build_capture(7, "PENDING", after=600) + build_captures(100, 20)
    (spool / "capture.txt").write_text(text)
    assert poll_once(installation.configure(), spool) == []
    watcher = installation.start_watcher(spool)
    installation.append(text[:8192], to=spool / "capture.txt.1")
    installation.append(build_capture(1), to=spool / "other.txt")
    assert_events(watcher, "1 failed")


@pytest.mark.parametrize("is_running", [True, False])
@pytest.mark.parametrize("job_count", [1, 10, 30], ids=["shorter", "as long", "longer"])
def test_truncated_file_is_reread_from_start(installation, is_running, job_count):
    installation.configure().append(build_captures(100))
    watcher = installation.start_watcher()
    if not is_running:
        watcher.stop()
    installation.capture.write_text(build_captures(200, job_count))
    assert_events(
        watcher if is_running else installation.start_watcher(), *format_failures(*range(200, 200 + job_count))
    )


def test_write_at_old_offset_after_truncation_is_read(installation):
    watcher = installation.configure().start_watcher()
    with installation.capture.open("w", buffering=1) as writer:
        writer.write(build_capture(1))
        assert_events(watcher, "1 failed")
        os.truncate(installation.capture, 0)
        writer.write(build_record(2))
        assert_events(watcher, *format_failures(1, 2))


@pytest.mark.parametrize("write_method", ["in place", "renamed into place"])
def test_overwritten_file_reports_each_state_change(source_installation, write_method):
    watcher, events = source_installation.start_watcher(), []
    steps = [("PENDING", "waiting"), ("RUNNING", "started"), ("RUNNING", None), ("FAILED", "failed"), ("FAILED", None)]
    for minute, (state, verb) in enumerate(steps, 2):
        target = (
            source_installation.capture
            if write_method == "in place"
            else source_installation.capture.with_suffix(".tmp")
        )
        target.write_text(build_capture(1, state, after=60 * minute).rstrip())
        target.rename(source_installation.capture)
        events += [f"1 {verb}"] if verb else []
        assert_events(watcher, *events)
    source_installation.capture.write_text(build_capture(2))
    assert_events(watcher, *events, "2 failed")


def test_rewrite_with_same_size_and_mtime_is_detected(installation):
    """Lustre's mtime has a resolution of one second."""
    watcher, file_times = installation.configure().start_watcher(), (time.time() + 60,) * 2
    installation.append(build_capture(1))
    os.utime(installation.capture, file_times)
    assert_events(watcher, "1 failed")
    watcher.stop()
    with installation.capture.open("r+") as file:
        file.write(build_capture(2))
    os.utime(installation.capture, file_times)
    assert poll_once(installation) == format_failures(2)


@pytest.mark.parametrize("rotate", [rotate_by_rename_and_create, rotate_by_copytruncate])
def test_polling_works_without_inotify_events(installation, rotate):
    """A symlink target in another directory raises no inotify event, like a write from another NFS client."""
    link_target = installation.directory / "elsewhere/capture.txt"
    link_target.parent.mkdir()
    installation.configure().capture.symlink_to(link_target)
    watcher = installation.start_watcher()
    installation.append(build_capture(1), to=link_target)
    assert_events(watcher, "1 failed")
    installation.append(build_capture(2), to=link_target)
    rotate(link_target)
    installation.append(build_capture(3), to=link_target)
    assert_events(watcher, *format_failures(1, 2, 3))


def test_job_in_two_files_is_reported_once(installation):
    first_path, second_path = installation.directory / "a.txt", installation.directory / "b.txt"
    watcher = installation.configure().start_watcher(first_path, second_path)
    installation.append(build_capture(1), to=first_path)
    assert_events(watcher, "1 failed")
    installation.append(
        build_capture(1, "RUNNING", run_time=5), build_capture(1, after=70), build_capture(2), to=second_path
    )
    assert_events(watcher, *format_failures(1, 2))


def test_unterminated_last_record_is_reported_after_idle_timeout(installation):
    watcher = installation.configure().start_watcher()
    text = (CAPTURES / "failed-exit-1.txt").read_text()
    installation.append(text[: text.index("FAIL\n", text.index("JobState=FAILED")) + 4])
    assert_events(watcher, "963667 started", "963667 failed")


def test_truncated_state_or_exit_code_emits_nothing(installation):
    truncations = [
        (build_capture(1, "COMPLETED"), "JobState=COMPLET"),
        (build_capture(2, "FAILED"), "JobState=FAILED"),
        (build_capture(3, exit="127:0"), "ExitCode=12"),
        (build_capture(4, exit="0:11"), "ExitCode=0:1"),
        (build_capture(5, "COMPLETED", derived="0:125"), "DerivedExitCode=0:12"),
    ]
    paths = [installation.directory / f"{index}.cut" for index in range(len(truncations))]
    watcher = installation.configure().start_watcher(installation.directory / "*.cut")
    for path, (text, last_text) in zip(paths, truncations, strict=True):
        path.write_text(text[: text.index(last_text) + len(last_text)])
    time.sleep(IDLE_WAIT_S)
    assert watcher.output == ""
    for path, (text, _) in zip(paths, truncations, strict=True):
        installation.append(text[path.stat().st_size :], to=path)
    wait_until(lambda: len(parse_events(watcher.output)) == len(truncations), lambda: watcher.output)
    assert sorted(parse_events(watcher.output)) == ["1 completed", *format_failures(2, 3, 4), "5 probably"]
    for cause in ["command was not found", "segmentation fault", "out of memory"]:
        assert cause in watcher.output
    assert "skipped" not in watcher.log


def test_growing_record_reports_only_new_information(installation, hook, relay):
    installation.configure(
        smtp=relay.smtp,
        notifier={"hook": hook.settings},
        rule=[{"notify": "hook"}, {"requested": True, "notify": "owner"}],
    )
    watcher = installation.start_watcher()
    installation.append(build_capture(1).rstrip() + "\n")
    wait_until(lambda: hook.messages)
    installation.append("   MailUser=late@example.org MailType=END,FAIL")
    wait_until(lambda: relay.messages)
    installation.append("\n\n", build_capture(1, after=90, mail=("late@example.org", "END,FAIL")), build_capture(2))
    wait_until(lambda: len(hook.messages) == 2 and not installation.get_status()["waiting"])
    watcher.stop()
    assert [message.raw["events"][0]["job"]["id"] for message in hook.messages] == ["1", "2"]
    assert [message.raw["To"] for message in relay.messages] == ["late@example.org"]


def test_chunked_writes_give_same_events_as_replay(installation):
    text = "".join(path.read_text() for path in sorted(CAPTURES.glob("*.txt")))
    replay_output = installation.configure().run("replay", "-", input=text).stdout
    watcher, rng, offset = installation.start_watcher(), random.Random(1), 0
    while offset < len(text):
        installation.append(text[offset : (offset := offset + rng.randint(1, 400))])
        time.sleep(0.002)
    assert_events(watcher, *parse_events(replay_output))
    assert len(parse_events(replay_output)) == 10 and "skipped" not in watcher.log


def test_stdin_is_streamed_and_eof_stops_watcher(installation):
    watcher = installation.configure().start_watcher("-", stdin=subprocess.PIPE, bufsize=0)
    watcher.process.stdin.write(build_capture(1).rstrip().encode())
    assert_events(watcher, "1 failed")
    watcher.process.stdin.write(("\n" + build_capture(2).rstrip()).encode())
    watcher.process.stdin.close()
    assert watcher.process.wait(30) == 0
    assert parse_events(watcher.output) == format_failures(1, 2)


def test_stdin_without_records_is_an_error(installation):
    assert "JOB DETAILS FOR JOB" in installation.configure().run("watch", "-", input="hello\n", status=1).stderr


def test_named_pipe_is_rejected_with_remedy(installation):
    os.mkfifo(installation.configure().capture)
    assert "give `-`" in installation.run("watch", "--once", status=1).stderr


def test_malformed_record_is_reported_with_line_and_skipped(installation):
    installation.configure().append(build_capture(1))
    poll_once(installation)
    before = build_capture(1) + build_header(2)
    installation.append(build_header(2), build_record(2, exit="x"), build_capture(3))
    result = installation.run("watch", "--once")
    assert parse_events(result.stdout) == format_failures(3)
    assert f"{installation.capture}:{before.count(chr(10)) + 1}: skipped a record" in result.stderr


def test_once_waits_for_last_record_and_dry_run_keeps_state(installation, hook):
    installation.configure(notifier={"hook": hook.settings}, rule=[{"notify": "hook"}]).run("watch", "--once")
    installation.append(build_capture(1).rstrip())
    for _ in range(2):
        assert "command was not found" in installation.run("watch", "--once", "--dry-run").stdout
    assert hook.requests == []
    for _ in range(2):
        installation.run("watch", "--once")
        assert len(hook.messages) == 1


@pytest.mark.parametrize("seed", range(2))
def test_concurrent_rotations_lose_nothing(source_installation, seed):
    rng, watcher = random.Random(seed), source_installation.start_watcher()
    for job in range(1, 101):
        source_installation.append(build_capture(job, node=f"n{job}"))
        if rng.random() < 0.2:
            rng.choice(ROTATIONS)(source_installation.capture)
            time.sleep(0.02)  # File mtimes have the granularity of a kernel tick.
        time.sleep(rng.choice([0, 0, 0.003, 0.03]))
    source_installation.append(build_capture(101))
    wait_until(lambda: len(parse_events(watcher.output)) > 100, lambda: parse_events(watcher.output))
    assert sorted(parse_events(watcher.output)) == sorted(format_failures(*range(1, 102)))
