"""`rerun` and `cancel` from chat on a real Slurm. Each scenario is a thread with its own watcher and mock."""

import pwd
import re
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from support.chat import (
    SERVICE_OPTIONS,
    ChatUser,
    configure_bot,
    get_latest_version,
    list_actions,
    start_connected_watcher,
    use_site_socket,
    wait_for_message,
)
from support.host import build_home_override_command, use_mount_namespace
from support.installation import wait_until
from support.services_markup import MARKUP
from support.services_mattermost_events import MattermostServer
from support.slurm_cluster import chown_to_user, list_version_params, run_cluster
from support.slurm_scenarios import (
    FAIL_ONCE_COMMAND,
    MEMORY_ERROR_COMMAND,
    kill_processes,
    pause_scontrol,
    run_scenarios,
)

pytestmark = pytest.mark.slurm

#: Must appear only in messages to the job's owner.
PRIVATE_MARKER = "confidential"
SCENARIOS = {}


def register_scenario(*watcher_kinds):
    """Registers a function for each service and each of `watcher_kinds`: `site` or `personal`."""

    def register(function):
        for service_type in SERVICE_OPTIONS:
            for kind in watcher_kinds:

                def run_scenario(scenario, service_type=service_type, kind=kind):
                    with ExitStack() as stack:
                        scenario.prepare(stack, service_type, kind)
                        function(scenario)
                    assert scenario.service.violations == []
                    # A personal watcher's channel is its user's own destination.
                    for message in scenario.service.list_channel_messages() if scenario.is_site else []:
                        assert PRIVATE_MARKER not in message.text

                SCENARIOS[f"{function.__name__}-{service_type.__name__}-{kind}"] = run_scenario

    return register


class Scenario:
    """The jobs of one scenario have its name, and its watcher posts only those."""

    def __init__(self, slurm_cluster, binary, name):
        self.cluster, self.binary, self.name = slurm_cluster, binary, f"chat{list(SCENARIOS).index(name)}x"

    def prepare(self, stack, service_type, watcher_kind):
        self.service = service_type(**SERVICE_OPTIONS[service_type])
        self.is_site = watcher_kind == "site"
        self.installation = self.cluster.create_installation(self.binary, "chat", None if self.is_site else "alice")
        if self.is_site:
            # Other clusters' tests lock the rerun journal in alice's real home.
            home = self.installation.directory / "home"
            home.mkdir()
            chown_to_user(home, "alice")
            use_mount_namespace(self.installation, build_home_override_command(self.installation, alice=home))
        stack.callback(self.service.close)
        stack.callback(self.installation.close)
        self.configure()

    def configure(self, **tables):
        rules = [{"on": "failed"}, {"cause": "never-starts"}]
        configure_bot(
            self.installation,
            self.service,
            source=[{"type": "slurm", "interval": "2s"} | ({"users": "all"} if self.is_site else {})],
            rule=[rule | {"job_name": f"{self.name}*", "notify": "bot"} for rule in rules],
            logs=None,
            **tables,
        )

    def start_watcher(self):
        return start_connected_watcher(self.installation, self.service)

    def create_client(self, user):
        """Returns the installation in which `user` runs `jobherald link`."""
        if not self.is_site:
            return self.installation
        return use_site_socket(self.cluster.create_installation(self.binary, "client", user), self.installation)

    def link_user(self, user):
        return ChatUser(self.service, user).link_account(self.create_client(user))

    def submit(self, command, *options):
        return self.cluster.submit(command, "-J", self.name, *options)

    def submit_failure(self, *options):
        """Returns the job, which runs out of memory in its first run, and its message in the channel."""
        job = self.submit(f"{FAIL_ONCE_COMMAND} || {{ echo {PRIVATE_MARKER}; {MEMORY_ERROR_COMMAND}; }}", *options)
        return job, self.wait_for_notification(job)

    def wait_for_notification(self, job):
        message = wait_for_message(self.service.list_channel_messages, f"Job {job} ")
        # slurmd refuses a launch in the second in which it revoked the credential of the previous run.
        current_second = int(time.time())
        wait_until(lambda: int(time.time()) > current_second)
        return message

    def wait_for_result(self, message, action, expected):
        """Waits until the button of `action` is replaced."""
        wait_for_message(self.service.list_channel_messages, expected)
        wait_until(lambda: action not in list_actions(get_latest_version(self.service, message)), "the update")

    def query_fields(self, job, *fields):
        return self.cluster.run("squeue", "-h", "-t", "all", "-O", ",".join(fields), "-j", job).split()

    def assert_one_rerun(self, job, memory="200M"):
        self.cluster.wait_for_state("COMPLETED", job)
        assert self.query_fields(job, "RestartCnt", "MinMemory") == ["1", memory]


@register_scenario("site", "personal")
def owner_links_asks_reruns_and_cancels(scenario):
    scenario.start_watcher()
    owner = scenario.link_user("alice")
    job, message = scenario.submit_failure()
    assert "Rerun with 200M" in str(message.raw)
    owner.send_command(f"why {job}", "MemoryError")
    owner.send_command(f"log {job}", PRIVATE_MARKER)
    owner.send_command("list", "`chat")

    # A double click.
    owner.trigger_action(message, "rerun")
    owner.trigger_action(message, "rerun")
    scenario.wait_for_result(message, "rerun", "Requeued job")
    owner.wait_for_reply("already used")
    if isinstance(scenario.service, MattermostServer):
        # Unlike a button, a reaction can be added after the bot has removed it.
        owner.trigger_action(message, "mute")
        owner.wait_until_idle()
        latest = get_latest_version(scenario.service, message)
        assert "Requeued job" in latest.text and list_actions(latest) == []
    scenario.assert_one_rerun(job)
    assert "rerun by alice, from" in scenario.installation.run("history", job).stdout

    running_job = scenario.submit("sleep 600")
    scenario.cluster.wait_for_state("RUNNING", running_job)
    owner.send_command(f"cancel {running_job}", "Confirm")
    owner.send_command("no", "Nothing was changed")
    question = owner.send_command(f"cancel {running_job}", "Confirm")
    assert scenario.cluster.get_states(running_job) == {"RUNNING"}
    owner.trigger_action(question, "confirm")
    owner.wait_for_reply("Cancelled job")
    scenario.cluster.wait_for_state("CANCELLED", running_job)
    owner.send_command("yes", "nothing to confirm")


@register_scenario("site")
def only_the_owner_can_act(scenario):
    scenario.start_watcher()
    owner, other_user = scenario.link_user("alice"), scenario.link_user("bob")
    unlinked_user = ChatUser(scenario.service, "carol")
    job, failure = scenario.submit_failure()
    blocked_job = scenario.submit("true", f"--dependency=afterok:{job}")
    warning = scenario.wait_for_notification(blocked_job)
    for message, action in [(failure, "rerun"), (warning, "cancel")]:
        for user, expected in [(other_user, "is not yours"), (unlinked_user, "is not linked")]:
            user.trigger_action(message, action)
            user.wait_for_reply(expected)
    for command in [f"rerun {job} --yes", f"cancel {blocked_job} --yes", f"why {job}", f"log {job}"]:
        assert PRIVATE_MARKER not in other_user.send_command(command, "is not yours").text
    owner.send_command(f"cancel {blocked_job}", "Confirm")
    other_user.send_command("yes", "nothing to confirm")

    # The owner's own requests, after an outage.
    owner.trigger_action(failure, "rerun", age_s=600)
    owner.wait_for_reply("too old")
    owner.send_command(f"cancel {blocked_job} --yes", "too old", age_s=600)
    assert scenario.query_fields(job, "State", "RestartCnt") == ["FAILED", "0"]
    assert scenario.cluster.get_states(blocked_job) == {"PENDING"}

    owner.trigger_action(warning, "cancel")
    scenario.wait_for_result(warning, "cancel", "Cancelled job")
    scenario.cluster.wait_for_state("CANCELLED", blocked_job)

    # The account is linked to bob between the question and its answer.
    owner.send_command(f"rerun {job}", "Confirm")
    owner.link_account(scenario.create_client("bob"))
    assert "Requeued" not in owner.send_command("yes", "").text
    assert scenario.query_fields(job, "State", "RestartCnt") == ["FAILED", "0"]


@register_scenario("site")
def command_reruns_once_across_a_reconnect_and_outdates_the_button(scenario):
    """The second run fails too, so that only the button's own check can refuse it."""
    with pause_scontrol(scenario.installation, "requeuehold") as wait_for_pause:
        scenario.start_watcher()
        owner = scenario.link_user("alice")
        job = scenario.submit(MEMORY_ERROR_COMMAND, "-J", scenario.name + MARKUP, "-o", "`@all<!here>`-%j.out")
        message = scenario.wait_for_notification(job)
        assert "300M" in owner.send_command(f"rerun {job} --mem 300M", "Confirm").text
        scenario.service.send_direct_message(owner.name, "yes")
        assert Path(f"/proc/{wait_for_pause()[0]}").stat().st_uid == pwd.getpwnam("alice").pw_uid
        scenario.service.abort_connections()
        scenario.service.wait_for_connection(2)
    owner.wait_for_reply("Requeued job")
    scenario.cluster.wait_for_state("FAILED", job)
    owner.trigger_action(message, "rerun")
    owner.wait_for_reply("has changed since that message")
    assert scenario.query_fields(job, "RestartCnt", "MinMemory") == ["1", "300M"]
    assert [each.text for each in scenario.service.messages if re.search("EVIL|@all|<!", each.active_text)] == []


@register_scenario("site")
def kill_during_an_action_reruns_once(scenario):
    with pause_scontrol(scenario.installation, "update") as wait_for_pause:
        watcher = scenario.start_watcher()
        owner = scenario.link_user("alice")
        job, message = scenario.submit_failure()
        owner.trigger_action(message, "rerun")
        kill_processes([watcher.process.pid, *reversed(wait_for_pause())])
        watcher.process.wait()
    scenario.start_watcher()
    scenario.assert_one_rerun(job)
    owner.trigger_action(message, "rerun")
    assert len(owner.wait_until_idle()) == 1
    scenario.assert_one_rerun(job)


@register_scenario("personal")
def array_reruns_its_failed_task_and_cancels_the_other(scenario):
    scenario.start_watcher()
    owner = scenario.link_user("alice")
    command = f"[ $SLURM_ARRAY_TASK_ID = 2 ] && exec sleep 600; {FAIL_ONCE_COMMAND} || {MEMORY_ERROR_COMMAND}"
    job = scenario.submit(command, "--array=1-2")
    scenario.cluster.wait_for_state("RUNNING", f"{job}_2")
    scenario.wait_for_notification(f"{job}_1")
    owner.trigger_action(owner.send_command(f"why {job}", "MemoryError"), "rerun")
    owner.wait_for_reply("Requeued job")
    scenario.assert_one_rerun(f"{job}_1")
    assert scenario.query_fields(f"{job}_2", "State", "RestartCnt") == ["RUNNING", "0"]
    owner.send_command(f"cancel {job} —yes", "Cancelled job")
    scenario.cluster.wait_for_state("CANCELLED", f"{job}_2")


@register_scenario("personal")
def cancelling_one_pending_task_spares_the_others(scenario):
    scenario.start_watcher()
    owner = scenario.link_user("alice")
    job = scenario.submit("true", "--array=1-3", "--hold")
    owner.send_command(f"cancel {job}_2 --yes", "Cancelled job")
    pending = scenario.cluster.run("squeue", "-hr", "-t", "PENDING", "-o", "%K", "-j", job)
    assert sorted(pending.split()) == ["1", "3"]


@register_scenario("personal")
def no_requeue_job_is_submitted_again(scenario):
    scenario.start_watcher()
    owner = scenario.link_user("alice")
    job = scenario.submit(f"[ $SLURM_MEM_PER_NODE = 200 ] || {MEMORY_ERROR_COMMAND}", "--no-requeue")
    scenario.wait_for_notification(job)
    owner.send_command(f"rerun {job}", "sbatch")
    result = owner.send_command("yes", "Submitted job")
    scenario.cluster.wait_for_state("COMPLETED", re.search(r"again as job `?(\d+)", result.text)[1])
    owner.send_command(f"rerun {job} --yes", "already submitted")


@register_scenario("site")
def site_can_forbid_actions(scenario):
    scenario.configure(subscriptions={"allow_actions": False})
    scenario.start_watcher()
    owner = scenario.link_user("alice")
    job, message = scenario.submit_failure()
    assert list_actions(message) == ["mute"]
    for command in ["rerun", "cancel"]:
        owner.send_command(f"{command} {job} --yes", "allow_actions = false")
    assert scenario.query_fields(job, "RestartCnt") == ["0"]


@pytest.fixture(scope="module", params=list_version_params("chat"))
def slurm_cluster(request):
    with run_cluster(request.param) as slurm_cluster:
        yield slurm_cluster


@pytest.fixture(scope="module")
def results(request, slurm_cluster, binary):
    yield from run_scenarios(request, SCENARIOS, lambda name: Scenario(slurm_cluster, binary, name))


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(results, name):
    results[name].result()
