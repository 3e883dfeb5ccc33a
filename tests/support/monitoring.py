"""Reads a watcher's metrics and health endpoints."""

import urllib.error
import urllib.request


def fetch_url(address, path):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{address}{path}") as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def fetch_metrics(address):
    lines = [line.rsplit(" ", 1) for line in fetch_url(address, "/metrics")[1].splitlines() if not line.startswith("#")]
    return {name.removeprefix("jobherald_"): float(value) for name, value in lines}
