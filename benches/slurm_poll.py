"""One poll of 10,000 known jobs of a real Slurm, against `scontrol show job -d` alone."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import harness
from commands import measure_seconds
from harness import ENV, ROOT, Metrics, create_temp_directory, run_interleaved, time_command, write_config


def measure() -> Metrics:
    with create_temp_directory() as directory:
        rig_script, cluster = str(ROOT / "tests/slurm/rig"), str(directory / "rig")
        time_command([rig_script, "up", cluster, "--accounting", "--conf", "MaxJobCount=20000"])
        try:
            env = {"SLURM_CONF": f"{cluster}/slurm.conf"}
            submit = "for job in $(seq 2500); do sbatch --quiet --hold --wrap true; done"
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(time_command, [[rig_script, "as", cluster, "alice", "sh", "-c", submit]] * 4))
            jobs = subprocess.check_output(["squeue", "--noheader"], env=ENV | env).count(b"\n")
            # As under cron: start, read the store, poll once, commit, exit.
            watch_once = [*write_config(directory, source='type = "slurm"\nusers = "all"'), "watch", "--once"]
            for _ in range(2):
                time_command(watch_once, env)
            scontrol = partial(measure_seconds, ["scontrol", "show", "job", "-d"], env)
            metrics = run_interleaved(9, jobherald=partial(measure_seconds, watch_once, env), scontrol=scontrol)
            ratio = metrics["jobherald_s"] / metrics["scontrol_s"]
            return metrics | {"ratio": ratio, "jobs": jobs, "mib": harness.measure_peak_mib(watch_once, env)}
        finally:
            time_command([rig_script, "down", cluster])
