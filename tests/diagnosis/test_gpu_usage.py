"""GPU usage, on the formats that Slurm and Jobstats document. No real GPU is involved."""

import base64
import gzip
import json

import pytest

from support.installation import wait_until
from support.records import build_record
from support.scripted_slurm import ScriptedSlurm

HEADER = "JobID|State|ExitCode|Elapsed|NodeList|AllocTRES|NTasks|TRESUsageInTot|AdminComment\n"


def build_rows(job, utilization, *, node="g1", gpus="gres/gpu=1", memory=0, elapsed="01:00:00", comment=""):
    common = f"COMPLETED|0:0|{elapsed}|{node}|cpu=1,{gpus},node=1"
    return (
        f"{job}|{common}|||{comment}\n"
        f"{job}.batch|{common}|1|cpu=00:50:00,gres/gpumem={memory},gres/gpuutil={utilization},mem=1G|\n"
        f"{job}.extern|{common}|1|gres/gpumem=0,gres/gpuutil=0|\n"
    )


def get_gpu_advice(installation, *rows):
    """Returns the GPU advice for the last job, or an empty string."""
    table = installation.directory / "sacct.txt"
    table.write_text(HEADER + "".join(rows))
    event = installation.run_json("replay", table)[-1]
    return "".join(advice["text"] for advice in event["advice"] if advice["kind"] == "gpu")


@pytest.mark.parametrize(
    ("earlier_job", "is_reported"),
    [
        ({"utilization": 90}, True),
        ({"utilization": 90, "node": "g2", "gpus": "gres/gpu:a100=1"}, True),
        ({"utilization": 90, "node": "g2", "gpus": "gres/gpu:v100=1"}, False),
        ({"utilization": 0}, False),
    ],
)
def test_zero_counts_only_where_the_node_or_type_has_reported_usage(installation, earlier_job, is_reported):
    advice = get_gpu_advice(installation, build_rows(1, **earlier_job), build_rows(2, 0, gpus="gres/gpu:a100=1"))
    assert ("never used its GPU" in advice) == is_reported


def test_short_job_is_not_judged(installation):
    assert get_gpu_advice(installation, build_rows(1, 90), build_rows(2, 0, elapsed="00:00:40")) == ""


def test_peak_shows_unused_gpus(installation):
    assert "used 1 of 4" in get_gpu_advice(installation, build_rows(1, 98, gpus="gres/gpu=4", memory="25278M"))
    assert get_gpu_advice(installation, build_rows(1, 375, gpus="gres/gpu=4", memory="25278M")) == ""


def test_jobstats_takes_precedence_over_the_peak(installation):
    summary = {"gpus": 4, "nodes": {"g1": {"gpu_utilization": {"0": 20.5, "1": 0, "2": 31, "3": 12}}}}
    comment = "JS1:" + base64.b64encode(gzip.compress(json.dumps(summary).encode())).decode()
    assert "used 3 of 4" in get_gpu_advice(installation, build_rows(1, 98, gpus="gres/gpu=4", comment=comment))


class SampledSlurm(ScriptedSlurm):
    def set_gpu_jobs(self, jobs):
        """`jobs` maps each id to its node and its utilization. One job without a GPU also runs."""
        rows = "".join(
            f"{job}.extern|||energy=0\n{job}.batch|1M|1|gres/gpumem=2128M,gres/gpuutil={utilization}\n"
            for job, (_, utilization) in jobs.items()
        )
        sstat = self.directory / "sstat"
        sstat.write_text(f"#!/bin/sh\necho sstat \"$@\" >> {self.directory}/calls\nprintf '{rows}'\n")
        sstat.chmod(0o755)
        records = [build_record(job, "RUNNING", node=node, tres="cpu=1,gres/gpu=1") for job, (node, _) in jobs.items()]
        self.set_records(*records, build_record(999, "RUNNING"))

    def wait_for_samples(self, call_count):
        """Returns the job ids of each of the next calls of `sstat`."""
        calls = []

        def has_enough_calls():
            calls.extend(call.split()[-1].split(",") for call in self.take_calls() if call.startswith("sstat"))
            return len(calls) >= call_count

        wait_until(has_enough_calls, "calls of sstat", timeout_s=90, interval_s=0.3)
        return calls


@pytest.fixture
def slurm(installation, sink):
    slurm = SampledSlurm(installation.directory)
    rule = {"gpu_idle_for": "2s", "notify": "sink"}
    installation.configure(source=[slurm.source], notifier={"sink": sink.settings}, rule=[rule])
    return slurm


def test_idle_gpu_warns_once_on_a_node_that_reported_usage_before_a_restart(installation, slurm, sink):
    slurm.set_gpu_jobs({1: ("g1", 80)})
    installation.run("watch", "--once")
    slurm.set_gpu_jobs({2: ("g1", 0), 3: ("g2", 0), 4: ("g3", 55)})
    installation.start_watcher()
    wait_until(lambda: sink.jobs, "the warning", timeout_s=90)
    slurm.take_calls()
    slurm.wait_for_samples(3)
    assert sink.jobs == [2]
    assert "left its GPU idle for" in sink.get_event(2)["diagnosis"]["summary"]


def test_each_poll_samples_at_most_ten_gpu_jobs(installation, slurm):
    slurm.set_gpu_jobs({job: ("g1", 50) for job in range(1, 16)})
    installation.start_watcher()
    calls = slurm.wait_for_samples(4)
    assert max(map(len, calls)) <= 10
    assert {int(job) for call in calls for job in call} == set(range(1, 16))


def test_end_mail_has_the_figures_of_seff(installation):
    table = installation.directory / "sacct.txt"
    table.write_text(
        "JobID|State|ExitCode|Start|End|Elapsed|NodeList|AllocTRES|TotalCPU|MaxRSS|WorkDir\n"
        "5|COMPLETED|0:0|2026-07-09T12:00:00|2026-07-09T13:00:00|01:00:00|n1|cpu=4,mem=4G,node=1|03:00:00||/scratch/a\n"
        "5.batch|COMPLETED|0:0|2026-07-09T12:00:00|2026-07-09T13:00:00|01:00:00|n1||03:00:00|1G|\n"
    )
    output = installation.run("why", "--record", table).stdout
    for text in ["4, 75% efficiency", "1G of 4G (25%)", "9 Jul 12:00", "9 Jul 13:00", "/scratch/a"]:
        assert text in output
