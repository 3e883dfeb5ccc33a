"""Compares output with a snapshot file. `UPDATE_SNAPSHOTS=1` regenerates the file."""

import os

from support.installation import ROOT

FIXTURES = ROOT / "tests/fixtures"


def assert_snapshot(name, text):
    path = FIXTURES / "messages" / f"{name}.txt"
    if os.environ.get("UPDATE_SNAPSHOTS"):
        path.write_text(text)
    assert text == path.read_text()
