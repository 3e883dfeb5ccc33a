"""The manifest grants what the product uses. `SlackApp` also checks every request of every test against it."""

import re

import pytest

from support.installation import ROOT
from support.services_slack_app import MANIFEST, METHOD_SCOPES, SlackApp

METHOD_PATTERN = r'"((?:auth|chat|conversations|files|reactions|team|users|views)\.[a-z][A-Za-z.]+)"'


def test_scopes_are_exactly_those_that_the_product_uses():
    paths = [*(ROOT / "src/chat").rglob("*.rs"), *(ROOT / "src/notify").rglob("*.rs")]
    methods = {method for path in paths for method in re.findall(METHOD_PATTERN, path.read_text())}
    # The last two are for the slash command and for the event `message.im`.
    expected_scopes = {scope for method in methods for scope in METHOD_SCOPES[method]} | {"commands", "im:history"}
    assert set(MANIFEST["oauth_config"]["scopes"]["bot"]) == expected_scopes


def test_users_can_write_to_the_bot():
    app_home = MANIFEST["features"]["app_home"]
    assert app_home["messages_tab_enabled"] and not app_home["messages_tab_read_only_enabled"]
    assert MANIFEST["settings"]["event_subscriptions"]["bot_events"] == ["message.im"]


@pytest.mark.parametrize("service_type", [SlackApp])
def test_help_has_every_command_of_the_usage_hint(service, watcher, unlinked_user):
    (command,) = MANIFEST["features"]["slash_commands"]
    service.send_slash_command(unlinked_user.name, "")
    help_text = unlinked_user.wait_for_reply("rerun JOB").text
    names = [usage.split()[0] for usage in command["usage_hint"].split(" | ")]
    assert [name for name in names if name != "help" and f"`{name}" not in help_text] == []
