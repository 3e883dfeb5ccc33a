"""Runs benchmarks by name, and prints one JSON line for each."""

import json
import sys
from collections.abc import Callable

import capacity
import chat
import commands
import delivery
import incidents
import inspection
import log_search
import reports
import slurm_poll
import storage
from harness import Metrics

BENCHMARKS: dict[str, Callable[[], Metrics]] = {
    "race": delivery.measure_race,
    "logs": delivery.measure_log_diagnosis,
    "mail": delivery.measure_mail,
    "subscribers": delivery.measure_subscribers,
    "replay": commands.measure_replay,
    "records": commands.measure_distinct_records,
    "unknown-jobs": commands.measure_unknown_jobs,
    "why-log": commands.measure_why_log,
    "log-search": log_search.measure,
    "inspection": inspection.measure,
    "scaling": commands.measure_scaling,
    "live-jobs": capacity.measure_live_jobs,
    "queue": capacity.measure_queue,
    "files": capacity.measure_idle_files,
    "month": capacity.measure_retention,
    "disk": storage.measure_disk,
    "history": storage.measure_history,
    "outage": storage.measure_outage,
    "report": reports.measure,
    "incidents": incidents.measure,
    "chat": chat.measure,
    "slurm-poll": slurm_poll.measure,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(BENCHMARKS):
        sys.exit(f"unknown benchmark {', '.join(unknown)}; expected one of {', '.join(BENCHMARKS)}")
    for name in sys.argv[1:] or BENCHMARKS:
        print(json.dumps({name: {key: float(f"{value:.3g}") for key, value in BENCHMARKS[name]().items()}}), flush=True)
