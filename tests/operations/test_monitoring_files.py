"""The shipped alert rules and dashboard, and the failure counter that they use."""

import json
import re
import socket
import subprocess
import urllib.request

import pytest

from support.installation import ROOT, wait_until
from support.records import build_capture

MONITORING = ROOT / "config/monitoring"
PROMTOOL = ROOT / "target/services/prometheus/usr/bin/promtool"


def test_shipped_files_use_only_exported_metrics(installation):
    with socket.socket() as reservation:
        # SO_REUSEADDR lets the watcher bind the reserved port too.
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reservation.getsockname()[1]}"
        installation.configure(metrics={"listen": address}).start_watcher()
    installation.append(build_capture(1, "COMPLETED"), build_capture(2), build_capture(3, "TIMEOUT", partition='a"b'))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    fetch_metrics = lambda: opener.open(f"http://{address}/metrics").read().decode()  # noqa: E731
    expected = {
        '{cause="command-not-found",partition="main"} 1',
        '{cause="time-limit",partition="a_b"} 1',
    }
    wait_until(lambda: set(re.findall(r"jobherald_job_failures_total(.*)", fetch_metrics())) == expected, fetch_metrics)
    used = {name for path in MONITORING.iterdir() for name in re.findall(r"jobherald_\w+", path.read_text())}
    exported = set(re.findall(r"jobherald_\w+", fetch_metrics()))
    # A counter without a series is absent until the first send.
    assert used - exported <= {"jobherald_deliveries_total"}


@pytest.mark.services
def test_promtool_accepts_alert_rules_and_dashboard_queries(directory):
    panels = json.loads((MONITORING / "grafana.json").read_text())["panels"]
    queries = [target["expr"].replace("$__range", "1d") for panel in panels for target in panel["targets"]]
    rules = [{"record": f"query_{index}", "expr": query} for index, query in enumerate(queries)]
    (directory / "queries.yml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    for arguments in [
        ["check", "rules", MONITORING / "alerts.yml", directory / "queries.yml"],
        ["test", "rules", ROOT / "tests/fixtures/alert-tests.yml"],
    ]:
        result = subprocess.run([PROMTOOL, *arguments], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
