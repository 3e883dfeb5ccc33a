"""Recipients on a real Slurm: `--mail-type`, MailProg, subscriptions, and a group's lead."""

import shutil
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from support.installation import wait_until
from support.services import Slack
from support.services_mail import Relay
from support.slurm_cluster import SLURM_TIMEOUT_S, EventRecorder, chown_to_user, list_version_params, run_cluster

pytestmark = pytest.mark.slurm


def install_mail_prog(slurm_cluster, binary):
    """slurmctld passes no environment, so a wrapper names the site file."""
    slurm_cluster.spool = slurm_cluster.directory / "spool"
    slurm_cluster.site_file = slurm_cluster.directory / "site.toml"
    wrapper = slurm_cluster.directory / "mailprog"
    slurm_cluster.spool.mkdir(0o700)
    chown_to_user(slurm_cluster.spool, "slurm")
    slurm_cluster.site_file.write_text(f'mail_spool = "{slurm_cluster.spool}"\n')
    (slurm_cluster.directory / "jobherald-mail").symlink_to(binary)
    wrapper.write_text(
        f'#!/bin/sh\nJOBHERALD_SITE={slurm_cluster.site_file} exec {slurm_cluster.directory}/jobherald-mail "$@"\n'
    )
    wrapper.chmod(0o755)
    return [f"MailProg={wrapper}"]


class MailWatcher:
    """A site's watcher that replaces Slurm's mail."""

    def __init__(self, slurm_cluster, binary, interval, has_spool):
        self.installation, self.relay = slurm_cluster.create_installation(binary, "mail"), Relay()
        if has_spool:
            shutil.copy(slurm_cluster.site_file, self.installation.site_file)
        source = {"type": "slurm", "users": "all", "interval": interval}
        self.installation.configure(
            source=[source], smtp=self.relay.smtp, rule=[{"requested": True, "notify": "owner"}]
        )
        self.watcher = self.installation.start_watcher()

    def close(self):
        self.installation.close()
        self.relay.close()
        assert self.relay.violations == []

    def list_mails(self, name):
        return [mail for mail in list(self.relay.messages) if mail.channel == f"{name}@example.org"]

    def list_subjects(self, name):
        return [mail.raw["Subject"] for mail in self.list_mails(name)]

    def assert_subjects(self, name, *phrases):
        """Waits for one mail to `name` per phrase, and asserts that the subjects contain `phrases` in order."""
        has_all_mails = lambda: len(self.list_mails(name)) >= len(phrases)  # noqa: E731
        wait_until(
            has_all_mails,
            lambda: f"{phrases} to {name}, after {self.list_subjects(name)}\n{self.watcher.log}",
            SLURM_TIMEOUT_S,
            0.1,
        )
        subjects = self.list_subjects(name)
        assert len(subjects) == len(phrases) and all(map(str.__contains__, subjects, phrases)), (name, subjects)


def build_mail_options(types, name):
    return f"--mail-type={types}", f"--mail-user={name}@example.org"


@pytest.fixture(scope="module", params=list_version_params("recipients"))
def site(request, binary, users):
    """Two watchers: one that polls, and one that only MailProg triggers."""
    with ExitStack() as stack:
        prepare = lambda slurm_cluster: install_mail_prog(slurm_cluster, binary)  # noqa: E731
        slurm_cluster = stack.enter_context(
            run_cluster(request.param, "--accounting", conf=["MinJobAge=10"], prepare=prepare)
        )
        mail_watchers = [
            MailWatcher(slurm_cluster, binary, "1s", has_spool=False),
            MailWatcher(slurm_cluster, binary, "1h", has_spool=True),
        ]
        for mail_watcher in mail_watchers:
            stack.callback(mail_watcher.close)
        for types in ("TIME_LIMIT", "TIME_LIMIT_50", "TIME_LIMIT_80,TIME_LIMIT_90"):
            slurm_cluster.submit("sleep 600", "--time=1", *build_mail_options(types, types.lower().replace(",", "-")))
        yield SimpleNamespace(
            slurm_cluster=slurm_cluster,
            mail_watchers=mail_watchers,
            polling=mail_watchers[0],
            triggered=mail_watchers[1],
        )


@pytest.fixture
def slurm_cluster(site):
    return site.slurm_cluster


def assert_mails(site, mails):
    """Asserts `mails` again after a later sentinel job's mail, by when any unexpected mail would have arrived."""
    for mail_watcher in site.mail_watchers:
        for name, phrases in mails.items():
            mail_watcher.assert_subjects(name, *phrases)
    sentinel = f"last-{len(site.polling.relay.messages)}"
    site.slurm_cluster.submit("true", *build_mail_options("END", sentinel))
    for mail_watcher in site.mail_watchers:
        for name, phrases in ({sentinel: ["completed"]} | mails).items():
            mail_watcher.assert_subjects(name, *phrases)


def test_each_mail_type_matches_slurm_mail(site, slurm_cluster):
    script_by_outcome = {"completed": "true", "failed": "exit 1", "cancelled": "scancel $SLURM_JOB_ID; sleep 60"}
    expected_kinds = {
        "NONE": [],
        "BEGIN": ["started"],
        "END": [*script_by_outcome],
        "FAIL": ["failed"],
        "ALL": ["started", *script_by_outcome],
    }
    cases = {
        f"{types}-{outcome}".lower(): (types, outcome) for types in expected_kinds for outcome in script_by_outcome
    }
    for names in (list(cases)[:9], list(cases)[9:]):
        jobs = [
            slurm_cluster.submit_blocked(script_by_outcome[cases[name][1]], *build_mail_options(cases[name][0], name))
            for name in names
        ]
        for mail_watcher in site.mail_watchers:
            for name in names:
                if "started" in expected_kinds[cases[name][0]]:
                    mail_watcher.assert_subjects(name, "started")
        slurm_cluster.release_jobs(*jobs)
    mails = {
        name: [kind for kind in ("started", outcome) if kind in expected_kinds[types]]
        for name, (types, outcome) in cases.items()
    }
    assert_mails(site, mails)


def test_requeue_and_invalid_depend_mail_only_when_requested(site, slurm_cluster):
    requeued, fail_only_job = (
        slurm_cluster.submit_blocked("exit 1", *build_mail_options("REQUEUE", "requeue")),
        slurm_cluster.submit_blocked("true", *build_mail_options("FAIL", "quiet")),
    )
    parent = slurm_cluster.submit_blocked("exit 1")
    after = f"--dependency=afterok:{parent}"
    blocked_jobs = [
        slurm_cluster.submit("true", after, *build_mail_options(types, name))
        for types, name in [("INVALID_DEPEND", "stuck"), ("END", "end-only")]
    ]
    slurm_cluster.submit("true", after, "--kill-on-invalid-dep=yes", *build_mail_options("INVALID_DEPEND", "removed"))
    slurm_cluster.wait_for_state("RUNNING", requeued, fail_only_job)
    slurm_cluster.run("scontrol", "requeue", f"{requeued},{fail_only_job}")
    slurm_cluster.release_jobs(parent)
    mails = {"requeue": ["requeued"], "quiet": [], "end-only": []}
    assert_mails(site, mails | {"stuck": ["did not succeed"], "removed": ["did not succeed"]})
    slurm_cluster.run("scancel", requeued, fail_only_job, *blocked_jobs)


def test_array_gets_one_summary_unless_array_tasks_is_set(site, slurm_cluster):
    script = "exit $((SLURM_ARRAY_TASK_ID == 2))"
    summarized_array = slurm_cluster.submit_blocked(script, "--array=1-4%2", *build_mail_options("BEGIN,END", "whole"))
    per_task_array = slurm_cluster.submit(
        f"sleep $((SLURM_ARRAY_TASK_ID * 2)); {script}", "--array=1-2", *build_mail_options("END,ARRAY_TASKS", "each")
    )
    slurm_cluster.submit(script, "--array=1-3", *build_mail_options("FAIL", "failures"))
    slurm_cluster.submit("true", "--array=1-3", *build_mail_options("FAIL", "no-failed-task"))
    # Slurm's own mail calls this one "Ended", and so sends nothing.
    slurm_cluster.submit(
        '[ "$SLURM_ARRAY_TASK_ID" != 2 ] || kill -9 $$', "--array=1-3", *build_mail_options("FAIL", "killed")
    )
    slurm_cluster.run(
        "scancel",
        slurm_cluster.submit("true", "--array=1-5%2", "--hold", *build_mail_options("END", "dropped")),
        user="alice",
    )
    for mail_watcher in site.mail_watchers:
        mail_watcher.assert_subjects("whole", "started")
    slurm_cluster.release_jobs(summarized_array)
    for mail_watcher in site.mail_watchers:
        mail_watcher.assert_subjects("whole", "started", "has ended: 1 failed, 3 completed")
        assert "--array=2" in mail_watcher.list_mails("whole")[1].text.split()
    mails = {
        "each": [f"{per_task_array}_1 wrap completed", f"{per_task_array}_2 wrap failed"],
        "failures": ["failed"],
        "no-failed-task": [],
    }
    assert_mails(site, mails | {"dropped": ["cancelled"]})
    site.polling.assert_subjects("killed", "failed")


def test_mail_user_may_be_list_bare_name_or_updated(site, slurm_cluster):
    slurm_cluster.submit("exit 1", "--mail-type=FAIL", "--mail-user=first@example.org,second")
    slurm_cluster.submit("exit 1", "--mail-type=FAIL", user="bob")
    changed = slurm_cluster.submit_blocked("exit 1", *build_mail_options("BEGIN", "before"))
    for mail_watcher in site.mail_watchers:
        mail_watcher.assert_subjects("before", "started")
    slurm_cluster.run("scontrol", "update", f"JobId={changed}", "MailUser=after", "MailType=FAIL", user="alice")
    slurm_cluster.release_jobs(changed)
    assert_mails(site, {name: ["failed"] for name in ("first", "second", "bob", "after")} | {"before": ["started"]})


def test_job_name_and_comment_cannot_inject_mail_settings(site, slurm_cluster):
    slurm_cluster.submit("true", "-J", "rerun_Failed_samples", *build_mail_options("END", "rerun"))
    slurm_cluster.submit("true", "-J", "x Failed, ExitCode 1", *build_mail_options("FAIL", "no-failure"))
    forged = "x\n   MailUser=attacker@example.org MailType=END,FAIL\n\nJobId=1 JobName=x"
    slurm_cluster.submit("exit 1", "--comment", forged, *build_mail_options("FAIL", "author"))
    slurm_cluster.run("srun", "--mem=100", "--comment", forged, "false", user="alice", check=False)

    # 25 new jobs are fetched in one `scontrol show job` listing, where bob's comment forges records for the next ids.
    first = int(slurm_cluster.submit("true", "--hold"))
    forged_records = "".join(
        f"\n\nJobId={first + n} JobName=x\n   MailUser=attacker@example.org MailType=FAIL" for n in range(2, 8)
    )
    site.polling.watcher.stop()
    forging_job = slurm_cluster.submit("true", "--hold", "--comment", forged_records, user="bob")
    loop = "for i in $(seq 25); do sbatch --parsable --hold --mem=100 --wrap 'exit 1'; done"
    victims = slurm_cluster.run("sh", "-c", loop, user="alice").split()
    site.polling.watcher = site.polling.installation.start_watcher()
    slurm_cluster.run("scontrol", "release", ",".join(victims[:6]))
    slurm_cluster.wait_for_state("FAILED", *victims[:6])
    slurm_cluster.run("scancel", first, forging_job, *victims[6:])
    assert_mails(
        site, {"rerun": ["rerun_Failed_samples completed"], "no-failure": [], "author": ["failed"], "attacker": []}
    )


def test_time_limit_warnings_are_sent_once_each(site):
    site.polling.assert_subjects("time_limit_80-time_limit_90", "of its time limit", "of its time limit")
    for mail_watcher in site.mail_watchers:
        mail_watcher.assert_subjects("time_limit", "reached its time limit")
        mail_watcher.assert_subjects("time_limit_50", "of its time limit")


def test_spool_entry_has_log_path_and_persists_until_processed(site, slurm_cluster):
    mail_watcher = site.triggered
    slurm_cluster.submit("true", *build_mail_options("BEGIN", "brief"))
    mail_watcher.assert_subjects("brief", "started")
    mail_watcher.watcher.stop()
    job = slurm_cluster.submit("nosuchtool", *build_mail_options("FAIL", "late"))
    slurm_cluster.wait_for_state(None, job)
    assert [entry.stat().st_mode & 0o777 for entry in slurm_cluster.spool.iterdir()] == [0o600]
    # With the job purged and slurmdbd down, the spool entry is its only record.
    with slurm_cluster.stop_daemon("slurmdbd"):
        mail_watcher.watcher = mail_watcher.installation.start_watcher()
        mail_watcher.assert_subjects("late", "nosuchtool was not found")
    mail_watcher.watcher.stop()
    mail_watcher.installation.run("watch", "--once")
    mail_watcher.watcher = mail_watcher.installation.start_watcher()
    assert len(mail_watcher.list_mails("late")) == 1 and not any(slurm_cluster.spool.iterdir())


def test_source_is_scoped_by_users_or_accounts(slurm_cluster, binary):
    slurm_cluster.run("sacctmgr", "-i", "add", "account", "guests")
    slurm_cluster.run("sacctmgr", "-i", "add", "user", "bob", "account=guests")
    wait_until(
        lambda: "guests" in slurm_cluster.run("scontrol", "show", "assoc_mgr"), "the account", SLURM_TIMEOUT_S, 0.5
    )
    scopes = [{"users": "bob"}, {"users": ["alice", "has-left"]}, {"accounts": "guests"}, {"users": "all"}]
    with ExitStack() as stack:
        recorders = [
            stack.enter_context(EventRecorder(slurm_cluster, binary, "carol", scope, [{"job_name": "scope"}]))
            for scope in scopes
        ]
        for recorder in recorders:
            recorder.run_once()
        owners = [("alice", "lab"), ("bob", "lab"), ("bob", "guests")]
        jobs = [slurm_cluster.submit("exit 1", "-J", "scope", "-A", account, user=user) for user, account in owners]
        slurm_cluster.wait_for_state(None, *jobs)
        logs = [recorder.run_once().stderr for recorder in recorders]
        reported_indices = [
            sorted(jobs.index(event["job"]["id"]) for event in recorder.list_events()) for recorder in recorders
        ]
    assert reported_indices == [[1, 2], [0], [2], [0, 1, 2]]
    assert "knows no user named has-left" in logs[1]


def test_site_watcher_applies_each_users_subscription(slurm_cluster, binary, start_mock):
    installation = slurm_cluster.create_installation(binary, "site")
    chats = {"alice": start_mock(Slack), "bob": start_mock(Slack)}
    directory = installation.directory / "subscriptions"
    directory.mkdir()
    for (user, chat), event in zip(chats.items(), ["failed", "completed"], strict=True):
        path = directory / f"{user}.toml"
        notifier = f'[notifier.chat]\ntype = "slack"\nwebhook_url = "{chat.settings["webhook_url"]}"\n'
        path.write_text(f'{notifier}[[rule]]\non = "{event}"\njob_name = "mine"\nnotify = "chat"\n')
        path.chmod(0o600)
        chown_to_user(path, user)
    subscriptions = {"path": f"{directory}/{{user}}.toml", "allow_hosts": ["127.0.0.1"]}
    installation.configure(source=[{"type": "slurm", "users": "all"}], subscriptions=subscriptions)
    installation.run("watch", "--once")
    private = "chmod 600 slurm-$SLURM_JOB_ID.out; tool-of-$USER"
    jobs = {
        (user, script): slurm_cluster.submit(script, "-J", "mine", user=user)
        for user in chats
        for script in (private, "true")
    }
    slurm_cluster.wait_for_state("FAILED", jobs["alice", private], jobs["bob", private])
    slurm_cluster.wait_for_state("COMPLETED", jobs["alice", "true"], jobs["bob", "true"])
    installation.run("watch", "--once")

    (to_alice,), (to_bob,) = (chat.messages for chat in chats.values())
    assert f"Job {jobs['alice', private]} " in to_alice.text and "tool-of-alice: not found" in to_alice.text
    assert f"Job {jobs['bob', 'true']} " in to_bob.text and "completed" in to_bob.text


def test_non_root_lead_receives_group_failures_and_digest(slurm_cluster, binary, start_mock, relay):
    installation, channel = slurm_cluster.create_installation(binary, "lead", "carol"), start_mock(Slack)
    weekly = {"on": ["completed", "failed"], "job_name": "group", "notify": "mail", "digest": "weekly mon 08:00"}
    installation.configure(
        source=[{"type": "slurm", "accounts": "lab"}],
        smtp=relay.smtp,
        notifier={"channel": channel.settings, "mail": relay.settings},
        rule=[{"job_name": "group", "notify": "channel"}, weekly],
    )
    installation.run("watch", "--once")
    failed = [slurm_cluster.submit("secrettool", "-J", "group", user=user) for user in ("alice", "bob")]
    completed = slurm_cluster.submit("true", "-J", "group")
    slurm_cluster.wait_for_state("FAILED", *failed)
    slurm_cluster.wait_for_state("COMPLETED", completed)
    installation.run("watch", "--once")
    assert len(channel.messages) == 2 and relay.messages == []
    installation.run("digest", "--send")

    (digest,) = relay.messages
    for job in failed:
        assert any(
            f"Job {job} " in message.text and "a command was not found" in message.text for message in channel.messages
        )
    assert "3 jobs, 2 failed" in digest.text and "alice" in digest.text and "bob" in digest.text
    assert not any("secrettool" in message.text for message in [digest, *channel.messages])
