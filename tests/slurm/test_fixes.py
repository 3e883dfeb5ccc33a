"""Fixes for missing software and paths on a real Slurm."""

import pytest

from support.host import write_user_file
from support.slurm_cluster import list_version_params, run_cluster

pytestmark = pytest.mark.slurm


@pytest.fixture(scope="module", params=list_version_params("fixes"))
def slurm_cluster(request):
    with run_cluster(request.param, "--nodes", "1") as slurm_cluster:
        yield slurm_cluster


@pytest.fixture
def explain_job(slurm_cluster, binary):
    """Submits a job as alice, and returns the diagnosis that `why` shows to `user`."""

    def explain(script, *options, user="alice", env=None):
        job = slurm_cluster.submit(script, *options)
        slurm_cluster.wait_for_state("FAILED", job)
        [event] = slurm_cluster.create_installation(binary, "why", user).run_json("why", job, env=env)
        return event["diagnosis"]

    return explain


def test_command_is_found_on_modulepath(slurm_cluster, explain_job):
    site = slurm_cluster.directory / "site"
    write_user_file(site / "bin/seqtool", "#!/bin/sh\n", mode=0o755)
    write_user_file(site / "modules/SeqKit/2.1", f"#%Module\nprepend-path PATH {site}/bin\n", mode=0o644)
    diagnosis = explain_job("seqtool", env={"MODULEPATH": str(site / "modules")})
    assert diagnosis["commands"] == ["module load SeqKit/2.1"]


def test_similar_name_is_shown_only_to_the_owner(slurm_cluster, explain_job):
    write_user_file(slurm_cluster.work / "labels.csv", "", "alice")
    assert "write `labels.csv`" in explain_job("cat lables.csv")["hint"]
    assert "labels.csv" not in str(explain_job("cat lables.csv", user="bob"))


def test_relative_path_follows_the_scripts_cd(slurm_cluster, explain_job):
    write_user_file(slurm_cluster.work / "run/reads.fq.gz", "", "alice")
    assert explain_job("cd run; cat reads.fq")["commands"] == [f"gunzip -k {slurm_cluster.work}/run/reads.fq.gz"]


def test_log_that_slurm_cannot_open_is_explained(slurm_cluster, explain_job):
    directory = slurm_cluster.directory / "site-logs"
    directory.mkdir(0o755)
    assert "ask `root` for write access" in explain_job("true", f"--output={directory}/%j.out")["hint"]
    # Later versions create the directory.
    if slurm_cluster.version == "22.05":
        assert explain_job("true", "--error=logs/%j.err")["commands"] == [f"mkdir -p {slurm_cluster.work}/logs"]
