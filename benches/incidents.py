"""Detection rates and false alarms on the simulated sites of tests/incidents."""

import json
import subprocess
from pathlib import Path

from harness import Metrics


def measure() -> Metrics:
    command = ["cargo", "test", "--release", "--test", "incidents", "--", "--ignored", "--nocapture"]
    result = subprocess.run(command, cwd=Path(__file__).parent.parent, check=True, stdout=subprocess.PIPE, text=True)
    metrics: Metrics = next(json.loads(line) for line in result.stdout.splitlines() if line.startswith("{"))
    return metrics
