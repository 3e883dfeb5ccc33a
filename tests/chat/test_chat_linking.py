"""Only a one-time code links a chat account to a cluster user."""

import re

import pytest

from support.chat import (
    ChatUser,
    configure_bot,
    create_link_code,
    start_connected_watcher,
    use_site_socket,
    wait_for_message,
)
from support.host import CURRENT_USER
from support.records import build_capture
from support.services_mattermost_events import MattermostServer
from support.services_slack_app import SlackApp

INVALID_CODE = "invalid, expired or already used"
NOT_LINKED = "is not linked"


def test_unlinked_account_gets_only_help(watcher, slurm, unlinked_user):
    slurm.take_calls()
    for command in ["why 7", "list", "log 7", "rerun 7 --yes", "cancel 7 --yes", "mute 7"]:
        assert "jobherald link" in unlinked_user.send_command(command, NOT_LINKED).text
    unlinked_user.send_command("help", "rerun JOB")
    assert slurm.take_calls() == []


def test_code_links_one_account_once(installation, service, watcher, unlinked_user):
    replaced_code, code = create_link_code(installation), create_link_code(installation)
    user = ChatUser(service, "alice")
    user.send_command(f"link {replaced_code}", INVALID_CODE)
    user.send_command(f"Link {code.lower()}", f"Linked to `{CURRENT_USER}`")
    unlinked_user.send_command(f"link {code}", INVALID_CODE)
    unlinked_user.send_command("list", NOT_LINKED)
    stored_bytes = b"".join(path.read_bytes() for path in installation.state.glob("jobherald.db*"))
    for spelling in (code, code.replace("-", "")):
        assert spelling not in watcher.log and spelling.encode() not in stored_bytes


def test_printed_line_can_be_sent_as_it_is(installation, service, watcher):
    """In Mattermost a leading slash starts a slash command, which would need an inbound port."""
    lines = re.findall(r"^ *((?:/jobherald )?link [A-Z0-9-]{12,})$", installation.run("link").stdout, re.M)
    if isinstance(service, SlackApp):
        command, text = lines[0].split(maxsplit=1)
        assert command == "/jobherald"
        service.send_slash_command("alice", text)
    else:
        assert not lines[-1].startswith("/")
        service.send_direct_message("alice", lines[-1])
    ChatUser(service, "alice").wait_for_reply("Linked to")
    assert service.list_channel_messages() == []


def test_code_expires(installation, clock, watcher, unlinked_user):
    code = create_link_code(installation)
    clock.advance(601)
    unlinked_user.send_command(f"link {code}", INVALID_CODE)


def test_wrong_codes_lock_out_only_that_account(installation, service, clock, watcher, unlinked_user):
    for index in range(5):
        unlinked_user.send_command(f"link AAAA-AAAA-AAA{index + 2}", "code")
    code = create_link_code(installation)
    unlinked_user.send_command(f"link {code}", "Too many wrong codes")
    ChatUser(service, "alice").send_command(f"link {code}", "Linked to")
    clock.advance(901)
    unlinked_user.send_command(f"link {create_link_code(installation)}", "Linked to")


def test_link_survives_a_restart_until_it_is_removed(installation, service, watcher, owner):
    watcher.kill()
    start_connected_watcher(installation, service)
    owner.send_command("mute 7", "Muted")
    assert "Removed 1 link" in installation.run("unlink").stdout
    owner.send_command("mute 7", NOT_LINKED)
    assert "no link" in installation.run("unlink").stdout


def test_new_link_replaces_the_old_account(installation, owner, unlinked_user):
    unlinked_user.link_account(installation)
    owner.send_command("list", NOT_LINKED)
    unlinked_user.send_command("unlink", "Removed the link")
    unlinked_user.send_command("list", NOT_LINKED)


def test_direct_notifications_use_the_link(installation, service, slurm):
    """No lookup by name or address finds the chat account `carol`."""
    start_connected_watcher(configure_bot(installation, service, {"channel": None}), service)
    user = ChatUser(service, "carol").link_account(installation)
    installation.append(build_capture(7, user=CURRENT_USER))
    user.wait_for_reply("Job 7")


def test_link_without_a_bot_is_an_error(installation):
    installation.configure().start_watcher()
    assert "no chat commands" in installation.run("link", status=1).stderr


@pytest.mark.parametrize("service_type", [SlackApp])
def test_slack_bots_are_ignored(installation, service, owner):
    for fields in [{"bot_id": "B0OTHER"}, {"subtype": "bot_message"}, {"subtype": "message_changed"}]:
        service.send_direct_message(owner.name, "mute 7", **fields)
    assert owner.wait_until_idle() == []


@pytest.mark.parametrize("service_type", [SlackApp])
def test_same_user_id_in_another_workspace_is_not_linked(owner):
    owner.send_command("mute 7", NOT_LINKED, team_id="T0OTHER")


@pytest.mark.parametrize("service_type", [MattermostServer])
def test_mattermost_bots_webhooks_and_sender_names_are_ignored(service, owner, unlinked_user):
    """A webhook's post has the `user_id` of the webhook's owner."""
    for prop in ["from_webhook", "from_bot", "from_plugin", "from_oauth_app"]:
        service.send_direct_message(owner.name, "mute 7", props={prop: "true"})
    assert owner.wait_until_idle() == []
    unlinked_user.send_command("mute 7", NOT_LINKED, sender_name=f"@{owner.name}")


@pytest.mark.root
@pytest.mark.usefixtures("users")
def test_site_socket_links_the_caller(installation, create_installation, service, watcher):
    """The chat account `alice` sends the code of the cluster user bob."""
    client = use_site_socket(create_installation("bob", "bob"), installation)
    user = ChatUser(service, "alice")
    user.send_command(f"link {create_link_code(client)}", "Linked to `bob`")
    installation.append(build_capture(7, user="alice"))
    user.trigger_action(wait_for_message(service.list_channel_messages, "Job 7"), "mute")
    user.wait_for_reply("is not yours")
    assert "Removed 1 link" in client.run("unlink").stdout
