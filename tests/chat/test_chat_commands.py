"""Queries and mutes, what their replies show to whom, and untrusted text in them."""

import re
from datetime import UTC, datetime, timedelta
from itertools import product

import pytest

from support.chat import (
    ChatUser,
    configure_bot,
    get_latest_version,
    list_actions,
    start_connected_watcher,
    wait_for_message,
)
from support.host import CURRENT_USER, write_user_file
from support.installation import run_watch_once, wait_until
from support.records import build_capture, build_record
from support.services_markup import MARKUP
from support.services_mattermost_events import USER_IDS, MattermostServer
from support.services_slack_app import SlackApp
from support.sink import Sink

#: Text from a job's log.
PRIVATE_MARKER = "confidential_tool"
ERROR = f"job.sh: line 1: {PRIVATE_MARKER}: command not found\n"
SUBMIT_TIME = datetime.now(UTC) - timedelta(hours=1)


@pytest.fixture
def add_failure(installation, service, slurm):
    """Returns a function that makes a job fail, and returns its message in the channel."""
    records = []

    def add(job, log_text=ERROR, state="FAILED", **fields):
        log = write_user_file(installation.directory / f"{job}.out", log_text)
        fields = {"user": CURRENT_USER, "log": log, "submitted": SUBMIT_TIME} | fields
        records.append(build_record(job, state, **fields))
        slurm.set_records(*records)
        installation.append(build_capture(job, state, **fields))
        return wait_for_message(service.list_channel_messages, f"Job {job}")

    return add


def assert_no_private_reply_in_channel(service):
    """The notification may quote the log, since the job's owner runs this watcher. No reply may."""
    _, *replies = service.list_channel_messages()
    assert [reply.text for reply in replies if PRIVATE_MARKER in str(reply.raw)] == []


def test_why_list_and_log_describe_the_own_job(service, owner, add_failure):
    add_failure(7, f"first line\nAPI_TOKEN=hunter2hunter2\n{ERROR}")
    for command in ["why 7", "Why train", "jobherald why"]:
        assert PRIVATE_MARKER in owner.send_command(command, "Job 7").text
    assert "7" in owner.send_command("list --failed", "train").text
    log = owner.send_command("log 7", "first line").text
    assert PRIVATE_MARKER in log and "hunter2" not in log
    assert_no_private_reply_in_channel(service)


def test_other_users_job_is_refused(owner, add_failure):
    add_failure(7, user="nobody", name="other-project")
    for command in ["why 7", "log 7"]:
        owner.send_command(command, "is not yours")
    owner.send_command("list", "")
    assert owner.count_messages("other-project") == owner.count_messages(PRIVATE_MARKER) == 0


def test_invalid_command_is_explained(owner):
    for command in ["frobnicate", "rerun 7 --mem lots", "cancel --me", "list --since soon"]:
        assert "help" in owner.send_command(command, "Cannot parse").text
    owner.send_command("rerun", "Name the job")
    owner.send_command("yes", "nothing to confirm")


def test_script_arguments_are_refused(owner):
    """A script that executes its arguments would run any command."""
    owner.send_command("rerun 7 --yes -- touch file", "only on the cluster")


def test_untrusted_text_cannot_inject_markup(service, owner, add_failure):
    log = f"```\n{MARKUP}\n``` @here\r\n\x1b[2J\u202e{MARKUP}\nbash: line 1: {MARKUP}: command not found\n```\n"
    message = add_failure(7, log, name=MARKUP, account=MARKUP, partition=MARKUP, node=MARKUP)
    for command in ["why 7", "list", "log 7"]:
        owner.send_command(command, "EVIL")
    owner.trigger_action(message, "mute")
    wait_until(lambda: get_latest_version(service, message).is_update)
    commands = ["{}", "why {}", "log {}", "rerun {}", "cancel {}", "link {}", "mute {}", "unmute {}", "list --{}"]
    commands += ["rerun 7 --exclude {}", "rerun 7 --mem {}", "why 7 -M {}", "mute 7 --for {}"]
    # A backtick separates words, so only the second value is one argument.
    for command, value in product(commands, [MARKUP, MARKUP.replace("`", "")]):
        owner.send_command(command.format(value), "")
    owner.wait_until_idle()
    for message in service.messages:
        assert not re.search("[\x1b\r\u202e]", message.text)
        assert not re.search("EVIL|evil|<!|<@|@all|@here", message.active_text), message.text


@pytest.mark.parametrize("character", ["&", "𝔁"])
def test_long_replies_are_shortened_to_the_size_limit(owner, add_failure, character):
    """The mocks enforce the limits. The end of a log matters most."""
    add_failure(7, f"{character * 3000}\n" * 30 + ERROR, name=character * 1000)
    owner.send_command("log 7", PRIVATE_MARKER)
    owner.send_command("why 7", PRIVATE_MARKER)
    owner.send_command("list", character)
    owner.send_command(character * 3000, "Cannot parse")


def test_long_list_is_marked_as_shortened(installation, owner):
    fields = {"user": CURRENT_USER, "submitted": SUBMIT_TIME}
    installation.append(*(build_capture(job, "CANCELLED", **fields) for job in range(1000, 1050)))
    wait_until(lambda: "Only the latest" in owner.send_command("list", "").text, interval_s=0.2)


def test_list_shows_only_the_latest_run_of_a_job(installation, owner, add_failure):
    add_failure(7)
    submit_time = SUBMIT_TIME + timedelta(minutes=5)
    installation.append(build_capture(7, "RUNNING", user=CURRENT_USER, restarts=1, submitted=submit_time))
    text = wait_until(lambda: "RUNNING" in (text := owner.send_command("list", "").text) and text, interval_s=0.2)
    assert "FAILED" not in text


def test_mute_drops_direct_messages_until_it_is_removed(installation, service, slurm):
    start_connected_watcher(configure_bot(installation, service, {"channel": None}), service)
    owner = ChatUser(service, "alice").link_account(installation)
    owner.send_command("mute 1 “sweep *” --for 8h", "Muted")
    assert not (installation.directory / "subscriptions").exists()
    installation.watchers[-1].kill()
    start_connected_watcher(installation, service)
    installation.append(
        *(build_capture(job, user=CURRENT_USER, name=f"{name} a") for job, name in enumerate(["a", "sweep", "b"], 1))
    )
    owner.wait_for_reply("Job 3")
    for job in [1, 2]:
        wait_until(lambda job=job: "mute" in installation.run("history", job, status=None).stdout, interval_s=0.1)
    owner.send_command("unmute “sweep *”", "Ended 1 mute")
    assert "Ended 1 mute" in installation.run("mute", "--off").stdout
    installation.append(build_capture(4, user=CURRENT_USER, name="sweep b", exit="1:0"))
    owner.wait_for_reply("Job 4")
    assert owner.count_messages("Job 1") == owner.count_messages("Job 2") == 0


def test_mute_button_works_only_for_the_owner(service, owner, unlinked_user, add_failure):
    message = add_failure(7, state="OUT_OF_MEMORY")
    unlinked_user.trigger_action(message, "mute")
    unlinked_user.wait_for_reply("is not linked")
    assert service.list_channel_messages() == [message]
    owner.trigger_action(message, "mute")
    wait_until(lambda: "mute" not in list_actions(get_latest_version(service, message)))
    assert message.text.splitlines()[0] in get_latest_version(service, message).text
    owner.send_command("unmute 7", "Ended 1 mute")


def test_once_posts_no_buttons_and_opens_no_connection(installation, service):
    run_watch_once(configure_bot(installation, service), build_capture(7, "OUT_OF_MEMORY", user=CURRENT_USER))
    (message,) = service.messages
    assert list_actions(message) == [] and service.connection_count == 0


@pytest.mark.parametrize("service_type", [SlackApp])
def test_slash_command_in_a_channel_gets_an_ephemeral_reply(service, owner, add_failure):
    add_failure(7)
    for command in ["why 7", "log 7"]:
        service.send_slash_command(owner.name, command)
        assert owner.wait_for_reply(PRIVATE_MARKER).viewer
    assert_no_private_reply_in_channel(service)


@pytest.mark.parametrize("service_type", [SlackApp])
def test_foreign_response_url_is_not_used(service, owner, add_failure, start_mock):
    foreign_server, message = start_mock(Sink), add_failure(7)
    response_url = f"{foreign_server.url}/actions"
    service.send_slash_command(owner.name, "log 7", response_url=response_url)
    assert owner.wait_for_reply(PRIVATE_MARKER).viewer
    # The bot cannot post in this channel.
    service.send_slash_command(owner.name, "log 7", response_url=response_url, channel_id="C0OTHER")
    assert owner.wait_for_reply(PRIVATE_MARKER).channel == service.get_direct_channel(owner.name)
    service.click_button(owner.name, message, "mute", response_url=response_url)
    wait_until(lambda: get_latest_version(service, message).is_update)
    assert foreign_server.requests == []


@pytest.mark.parametrize("service_type", [SlackApp])
def test_click_with_an_unknown_value_changes_nothing(service, owner, add_failure):
    message = add_failure(7)
    service.click_button(owner.name, message, "mute", value=MARKUP)
    owner.wait_for_reply("")
    assert service.list_channel_messages() == [message]
    assert "Ended 1" not in owner.send_command("unmute", "").text


@pytest.mark.parametrize("service_type", [SlackApp])
def test_click_without_its_message_does_not_erase_it(service, owner, add_failure):
    message = add_failure(7)
    service.click_button(owner.name, message, "mute", has_message=False)
    owner.wait_for_reply("Muted")
    assert "Job 7" in get_latest_version(service, message).text


@pytest.mark.parametrize("service_type", [MattermostServer])
def test_command_in_a_job_thread_is_answered_by_direct_message(service, owner, add_failure):
    message = add_failure(7)
    service.add_post(USER_IDS[owner.name], service.CHANNEL, "log 7")
    service.send_thread_reply(owner.name, message, "why did this fail again, does anyone know?")
    service.send_reaction(owner.name, message, "eyes")
    assert owner.wait_until_idle() == []
    service.send_thread_reply(owner.name, message, "rerun --mem lots")
    owner.wait_for_reply("Cannot parse")
    service.send_thread_reply(owner.name, message, "log")
    owner.wait_for_reply(PRIVATE_MARKER)
    assert wait_for_message(service.list_channel_messages, "direct message").thread == message.id
    assert_no_private_reply_in_channel(service)
