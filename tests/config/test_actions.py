"""The keys of `action = "rerun"`, and `subscribe --auto-rerun`."""

import tomllib

import pytest

from support.host import CURRENT_USER


@pytest.fixture
def subscription(installation):
    installation.configure()
    path = installation.directory / f"subscriptions/{CURRENT_USER}.toml"
    path.parent.mkdir()
    return path


def test_auto_rerun_writes_rules_for_the_selected_jobs(installation, subscription):
    for _ in range(2):
        installation.run("subscribe", "--auto-rerun", "--job-name", "train*", "--no-test")
    rules = tomllib.loads(subscription.read_text())["rule"]
    assert [rule["cause"] for rule in rules] == ["out-of-memory", "time-limit", "node-failure"]
    assert {(rule["action"], rule["job_name"], rule["notify"]) for rule in rules} == {("rerun", "train*", "owner")}


def test_site_file_forbids_auto_rerun(installation, subscription):
    installation.site_file.write_text('user = "nobody"\nallow_actions = false\n')
    assert "the site forbids" in installation.run("subscribe", "--auto-rerun", "--no-test", status=2).stderr
    assert not subscription.exists()


def test_action_in_the_site_configuration_is_an_error(installation):
    installation.site_file.write_text(f'user = "{CURRENT_USER}"\n')
    installation.configure(rule=[{"action": "rerun", "notify": "owner"}])
    assert "not in the site's" in installation.run("watch", "--once", status=2).stderr


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ('action = "cancel"', "rerun"),
        ("max_reruns = 2", 'needs action = "rerun"'),
        ('action = "rerun"\nmax_reruns = 11', "between 1 and 10"),
        ('action = "rerun"\nmax_memory = "lots"', "expected a size"),
    ],
)
def test_invalid_action_is_reported(installation, subscription, keys, expected):
    subscription.write_text(f'[[rule]]\nnotify = "owner"\n{keys}\n')
    subscription.chmod(0o600)
    assert expected in installation.run("subscribe", status=2).stderr
