"""End to end: from the five real captures to an SMTP server, Slack and Mattermost."""

from support.installation import CAPTURES, wait_until
from support.services import Mattermost, Slack

JOBS = {
    "pending-then-127": "1010684",
    "cancelled-after-a-minute": "94114",
    "cancelled-after-two-days": "172092",
    "failed-exit-1": "963667",
    "completed": "958053",
}


def test_each_event_is_delivered_once_across_sigkill(installation, relay, start_mock):
    slack, mattermost = start_mock(Slack), start_mock(Mattermost)
    notifiers = ["mail", "slack", "mattermost"]
    installation.configure(
        smtp=relay.smtp,
        notifier={"mail": relay.settings, "slack": slack.settings, "mattermost": mattermost.settings},
        rule=[
            {"on": ["failed", "cancelled", "completed"], "notify": notifiers},
            {"state": "FAILED", "reason": "NonZeroExitCode", "exit_code": 127, "notify": notifiers},
            {"on": "pending", "reason": "Priority", "waited": "> 4h", "notify": notifiers},
        ],
    )
    services, texts = [relay, slack, mattermost], [(CAPTURES / f"{name}.txt").read_text() for name in JOBS]

    def wait_for_delivery(count):
        wait_until(lambda: all(len(service.messages) >= count for service in services), f"{count} messages")
        wait_until(lambda: not installation.get_status()["waiting"])

    watcher = installation.start_watcher()
    installation.append(*texts[:2])
    wait_for_delivery(3)
    watcher.kill()
    installation.append(*texts[2:4])
    watcher = installation.start_watcher()
    installation.append(texts[4], *texts)
    wait_for_delivery(6)
    watcher.stop()
    installation.run("watch", "--once")

    for service in services:
        headlines = [message.text.splitlines()[0] for message in service.messages]
        assert len(headlines) == 6, headlines
        for headline, job in zip(headlines, ["1010684", *JOBS.values()], strict=True):
            assert job in headline
        assert "higher priority" in headlines[0] and "command was not found" in headlines[1]
