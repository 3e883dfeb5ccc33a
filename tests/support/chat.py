"""One interface to Slack and Mattermost, for tests of chat commands."""

import re

from .host import write_user_file
from .installation import wait_until
from .services_mattermost_events import MattermostServer
from .services_slack_app import SlackApp

#: The Mattermost reaction for each `action_id` of Slack's buttons.
REACTIONS = {
    "rerun": "repeat",
    "cancel": "octagonal_sign",
    "mute": "mute",
    "confirm": "white_check_mark",
    "dismiss": "x",
}
#: A loaded host can stall the mock itself past Slack's 3 s. One test checks instead that an acknowledgement precedes
#: Slurm's response, and the benchmark `chat` measures it.
TIMEOUT_S = 90
SERVICE_OPTIONS = {SlackApp: {"ack_timeout_s": TIMEOUT_S}, MattermostServer: {}}


def configure_bot(installation, service, settings=None, **tables):
    """Posts failures in the service's channel. `settings` override the notifier's, and None removes a key."""
    notifier = {key: value for key, value in (service.settings | (settings or {})).items() if value is not None}
    defaults = {"notifier": {"bot": notifier}, "rule": [{"on": "failed", "notify": "bot"}], "logs": {"min_uid": 0}}
    return installation.configure(**defaults | tables)


def start_connected_watcher(installation, service, **options):
    expected_count = service.connection_count + 1
    watcher = installation.start_watcher(**options)
    service.wait_for_connection(expected_count)
    return watcher


def use_site_socket(client, site):
    """Makes the commands of the installation `client` query the watcher of `site`."""
    write_user_file(client.site_file, f'socket = "{site.directory}/control.sock"\n', mode=0o644)
    return client


def create_link_code(installation, user=None):
    return re.search(r"\blink ([A-Z0-9-]{12,})", installation.run("link", user=user).stdout)[1]


def list_actions(message):
    """Returns the `action_id` of each button, or of each reaction that the text offers."""
    reactions = [action for action, emoji in REACTIONS.items() if f":{emoji}:" in message.active_text]
    return [button["action_id"] for button in message.buttons] + reactions


def wait_for_message(list_messages, expected):
    """Returns the first of `list_messages()` whose text contains `expected`."""
    return wait_until(
        lambda: next((message for message in list_messages() if expected in message.text), None),
        lambda: f"{expected!r} in {[message.text for message in list_messages()]}",
        TIMEOUT_S,
    )


def get_latest_version(service, original):
    return [message for message in list(service.messages) if message.id == original.id][-1]


class ChatUser:
    """A person with a chat account. `name` is the account's, and says nothing about the cluster."""

    def __init__(self, service, name):
        self.service, self.name = service, name
        self.read_count = 0

    def list_messages(self):
        """Returns the direct and ephemeral messages to this person."""
        return self.service.list_private_messages(self.name)

    def count_messages(self, text):
        return sum(text in message.text for message in self.list_messages() if not message.is_update)

    def wait_for_reply(self, expected):
        """Returns the first unread message that contains `expected`, and marks those up to it as read."""
        reply = wait_for_message(lambda: self.list_messages()[self.read_count :], expected)
        self.read_count = next(index for index, message in enumerate(self.list_messages(), 1) if message is reply)
        return reply

    def send_command(self, text, expected, **fields):
        self.service.send_direct_message(self.name, text, **fields)
        return self.wait_for_reply(expected)

    def trigger_action(self, message, action, age_s=0):
        """Clicks a button in Slack, or adds the reaction in Mattermost."""
        assert action in list_actions(message), message.text
        if isinstance(self.service, SlackApp):
            return self.service.click_button(self.name, message, action, age_s)
        return self.service.send_reaction(self.name, message, REACTIONS[action], age_s)

    def link_account(self, installation, user=None):
        self.send_command(f"link {create_link_code(installation, user)}", "Linked to")
        return self

    def wait_until_idle(self):
        """Returns the messages that precede the reply to `help`. One account's requests are handled in order."""
        first_index = self.read_count
        self.send_command("help", "rerun JOB")
        return self.list_messages()[first_index : self.read_count - 1]
