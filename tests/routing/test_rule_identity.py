"""Editing a `pending` or `running` rule does not notify a destination again."""

import hashlib
import json
import sqlite3

import pytest

from support.installation import run_watch_once
from support.records import build_capture
from support.sink import Sink


@pytest.fixture
def sinks(start_mock):
    return {"first": start_mock(Sink), "second": start_mock(Sink)}


def poll_with_rule(installation, sinks, rule, hours_waited):
    installation.configure(notifier={name: sink.settings for name, sink in sinks.items()})
    installation.append(f"\n[[rule]]\n{rule}\n", to=installation.config)
    run_watch_once(installation, build_capture(7, "PENDING", after=hours_waited * 3600))
    return [sink.jobs for sink in sinks.values()]


def test_only_added_notifier_is_notified(installation, sinks):
    assert poll_with_rule(installation, sinks, 'waited = "1h"\nnotify = "first"', 2) == [[7], []]
    assert poll_with_rule(installation, sinks, 'waited = "1h"\nnotify = ["second", "first"]', 3) == [[7], [7]]
    assert poll_with_rule(installation, sinks, 'waited = "1h"\nnotify = "second"', 4) == [[7], [7]]


def test_reformatted_rule_does_not_fire_again_but_changed_condition_does(installation, sinks):
    assert poll_with_rule(installation, sinks, 'waited = "> 1h"\nnotify = "first"', 2) == [[7], []]
    assert poll_with_rule(installation, sinks, "notify = ['first']\nname = 'x'\nwaited = ['>1H']", 3) == [[7], []]
    assert poll_with_rule(installation, sinks, 'waited = "> 3h"\nnotify = "first"', 4) == [[7, 7], []]


def compute_format_1_id(*parts):
    encoded = b"".join(len(part).to_bytes(8, "little") + part.encode() for part in parts)
    return int(hashlib.sha256(encoded).hexdigest()[:12], 16)


@pytest.mark.parametrize(("notify", "expected"), [('"first"', [[7], []]), ('["first", "second"]', [[7], [7]])])
def test_format_1_rule_id_suppresses_repeat(installation, sinks, notify, expected):
    poll_with_rule(installation, sinks, 'waited = "1h"\nnotify = "first"', 2)
    (database,) = installation.state.glob("*.db")
    with sqlite3.connect(database) as connection:
        run = json.loads(connection.execute("SELECT value FROM runs").fetchone()[0])
        (fired_rule,) = [entry for entry in run["fired_rules"] if entry.get("rule")]
        fired_rule["rule"] = compute_format_1_id("", "notify", '"first"', "waited", '"1h"')
        connection.execute("UPDATE runs SET value = ?", [json.dumps(run)])
    connection.close()
    assert poll_with_rule(installation, sinks, f'waited = "1h"\nnotify = {notify}', 3) == expected
