"""The conformance suite for all notifiers, followed by tests of service-specific features."""

import json
import re
import time
from email.utils import formatdate

import pytest

from support import services
from support.host import CURRENT_USER
from support.installation import run_watch_once, wait_until
from support.records import build_capture, build_header, build_record
from support.services import Matrix, Mattermost, MattermostBot, Slack, SlackBot, Telegram, Webhook
from support.services_http import NO_RESPONSE, Proxy, Response
from support.services_mail import Relay
from support.services_markup import MARKUP
from support.services_setup import (
    build_capture_with_log,
    build_env_without_certificates,
    configure_notifier,
    create_site_certificate,
)

CHAT_TYPES = [
    Slack,
    SlackBot,
    Mattermost,
    MattermostBot,
    services.Teams,
    services.Discord,
    Telegram,
    Matrix,
    services.Ntfy,
]
SERVICES = [Relay, *CHAT_TYPES, Webhook]
LIFECYCLE_EVENTS = ["started", "suspended", "failed"]


def parametrize_services(service_types):
    return pytest.mark.parametrize("service_type", service_types, ids=lambda service_type: service_type.__name__)


def wait_for_messages(service, count=1):
    wait_until(lambda: len(service.messages) >= count or service.violations, f"{count} messages", timeout_s=60)
    assert service.violations == []
    return service.messages


def assert_nothing_leaked(installation, service, *results):
    outputs = [watcher.log + watcher.output for watcher in installation.watchers] + [
        result.stdout + result.stderr for result in results
    ]
    outputs += [installation.run("status", status=None).stdout, installation.run("history", "7", status=None).stdout]
    stored = b"".join(file.read_bytes() for file in installation.state.rglob("*") if file.is_file())
    for secret in [*service.secrets, "reply-body-marker"]:
        assert secret not in "".join(outputs) and secret.encode() not in stored


@parametrize_services(SERVICES)
def test_failure_message_has_headline_excerpt_and_fix(installation, start_mock, service_type):
    service = start_mock(service_type)
    configure_notifier(
        installation, service, cluster="hpc", job_url="https://hpc.example.org/j/{id}?a&b", footer="Ask the help desk."
    )
    run_watch_once(
        installation,
        build_capture_with_log(
            installation, 7, "starting\n/var/spool/slurmd/job7/slurm_script: line 3: nvcc: command not found\n"
        ),
    )
    (message,) = service.messages
    assert re.search("Job 7 .?train.? on hpc failed: .*not found", message.text.splitlines()[0])
    for part in ["line 3: nvcc: command not found", "What to do", "Ask the help desk."]:
        assert part in message.text
    assert "https://hpc.example.org/j/7?a&b" in message.text + message.active_text


@parametrize_services(SERVICES)
def test_check_sends_a_labelled_sample(installation, start_mock, service_type):
    service = start_mock(service_type)
    configure_notifier(installation, service).append(build_capture(7))
    installation.run("check")
    assert service.messages == []
    installation.run("check", "--send")
    installation.run("check", "--send")
    assert ["This is a test" in message.text for message in service.messages] == [True, True]


@parametrize_services(SERVICES)
def test_retry_delay_is_honored(installation, start_mock, service_type):
    service = start_mock(service_type)
    # SMTP has no Retry-After, so the delay is the fixed 1 s.
    seconds = 1 if service_type is Relay else 2
    service.scripted_responses.append(service.build_rate_limit_response(seconds))
    configure_notifier(installation, service).start_watcher()
    installation.append(build_capture(7))
    assert len(wait_for_messages(service)) == 1
    first, second = service.attempt_times
    assert second - first >= seconds


def test_retry_after_accepts_a_date(installation, hook):
    configure_notifier(installation, hook).start_watcher()
    retry_at = int(time.time()) + 4
    hook.scripted_responses.append(Response(503, "", {"Retry-After": formatdate(retry_at, usegmt=True)}))
    installation.append(build_capture(7))
    wait_for_messages(hook)
    assert time.time() >= retry_at
    assert len({request.headers["webhook-id"] for request in hook.requests}) == 1


@parametrize_services(SERVICES)
def test_message_is_delivered_after_an_outage(installation, start_mock, service_type):
    service = start_mock(service_type)
    service.scripted_responses.extend([service.transient_error] * 2)
    watcher = configure_notifier(installation, service).start_watcher(env={"JOBHERALD_LOG": "trace"})
    installation.append(build_capture(7))
    (message,) = wait_for_messages(service)
    assert len(service.attempt_times) == 3 and "What to do" in message.text
    assert re.search("503|451", watcher.log)
    assert_nothing_leaked(installation, service)


@parametrize_services(SERVICES)
def test_connection_error_is_reported_without_secrets(installation, start_mock, service_type):
    service = service_type()
    service.close()
    configure_notifier(installation, service)
    result = run_watch_once(installation, build_capture(7), status=1)
    assert "refused" in result.stderr and installation.get_status()["waiting"]
    assert_nothing_leaked(installation, service, result, installation.run("check", "--send", status=1))


@parametrize_services(SERVICES)
def test_permanent_rejection_pauses_the_destination_and_sends_a_notice(installation, start_mock, relay, service_type):
    service = relay if service_type is Relay else start_mock(service_type)
    service.scripted_responses.extend([service.permanent_error] * (1 if service_type is Relay else 100))
    configure_notifier(installation, service, smtp=relay.smtp)
    result = run_watch_once(installation, build_capture(7), status=1)
    run_watch_once(installation, status=None)
    notice = relay.messages.pop()
    assert (
        notice.channel == f"{CURRENT_USER}@example.org"
        and "are paused" in notice.text
        and "jobherald retry" in notice.text
    )
    assert service.messages == []
    assert len(service.attempt_times) == 2 if service_type is Relay else len(service.attempt_times) >= 4
    assert not installation.get_status()["waiting"]
    assert_nothing_leaked(installation, service, result)

    service.scripted_responses.clear()
    installation.run("retry")
    run_watch_once(installation)
    assert "Job 7" in wait_for_messages(service)[0].text


@parametrize_services([Relay, *CHAT_TYPES])
def test_rejected_message_is_resent_once_as_plain_text(installation, start_mock, service_type):
    service = start_mock(service_type)
    service.scripted_responses.append(service.payload_error)
    configure_notifier(installation, service)
    run_watch_once(installation, build_capture(7, name="<!channel> @all"))
    (message,) = service.messages
    assert "Job 7" in message.text and "module" in message.text and "Partition" not in message.text
    assert "channel" not in message.active_text and "@all" not in message.active_text


# Mattermost uses the same status for an invalid webhook, so there a second rejection counts against the destination.
@parametrize_services([Relay, *(chat for chat in CHAT_TYPES if not issubclass(chat, Mattermost))])
def test_message_fails_if_plain_text_is_rejected_too(installation, start_mock, service_type):
    service = start_mock(service_type)
    configure_notifier(installation, service)
    service.scripted_responses.extend([service.payload_error] * 2)
    run_watch_once(installation, build_capture(8), status=1)
    run_watch_once(installation, status=None)
    assert (len(service.attempt_times), len(service.messages)) == (2, 0)


def test_webhook_has_no_fallback_format_and_continues_after_a_rejection(installation, hook):
    hook.scripted_responses.append(Response(400))
    configure_notifier(installation, hook)
    run_watch_once(installation, build_capture(7), status=1)
    run_watch_once(installation, build_capture(8), status=None)
    assert [request.json["events"][0]["job"]["id"] for request in hook.requests] == ["7", "8"]


def test_http_timeout_is_retried(installation, start_mock):
    """The services run concurrently, because each waits for the full timeout."""
    services_by_name = {service_type.__name__: start_mock(service_type) for service_type in [*CHAT_TYPES, Webhook]}
    for service in services_by_name.values():
        service.scripted_responses.append(NO_RESPONSE)
    notifiers = {name: service.settings for name, service in services_by_name.items()}
    installation.configure(notifier=notifiers, rule=[{"on": "failed", "notify": list(notifiers)}])
    watcher = installation.start_watcher()
    installation.append(build_capture(7))
    for service in services_by_name.values():
        assert (len(wait_for_messages(service)), len(service.attempt_times)) == (1, 2)
    assert watcher.log.count("no response within") == len(services_by_name)


@parametrize_services(CHAT_TYPES)
def test_html_page_and_redirect_are_not_deliveries(installation, start_mock, service_type):
    service, redirect_target = start_mock(service_type), start_mock(service_type)
    service.scripted_responses.extend(
        [Response(200, "<!DOCTYPE html><title>Log in</title>"), Response(307, "", {"Location": redirect_target.url})]
    )
    watcher = configure_notifier(installation, service).start_watcher()
    installation.append(build_capture(7))
    watcher.wait_for_log("a web page answered").wait_for_log("redirects are not followed")
    assert redirect_target.requests == []


@parametrize_services(SERVICES)
def test_untrusted_text_cannot_inject_markup(installation, start_mock, service_type):
    service = start_mock(service_type)
    configure_notifier(installation, service)
    name = f"=?utf-8?q?=0A?=\x1b[31m\u202e{MARKUP}"
    log = f"```\n{MARKUP}\n``` @here\r\n</pre>\x1b[2J\u202e{MARKUP}\nbash: line 1: {MARKUP}: command not found\n```\n"
    run_watch_once(
        installation,
        build_capture_with_log(installation, 7, log, name=name, account=MARKUP, partition=f"a\rBcc:{MARKUP}"),
    )
    (message,) = service.messages
    assert message.text.count("EVIL") >= 3 and "command not found" in message.text
    assert not re.search("[\x1b\r\u202e]", message.text)
    assert not re.search("EVIL|evil|channel|@", message.active_text), message.active_text


@parametrize_services(SERVICES)
@pytest.mark.parametrize("character", ["&", "𝔁"])
def test_oversized_text_is_shortened_to_the_size_limit(installation, start_mock, service_type, character):
    """The mocks enforce the size limits. These characters expand most when escaped or encoded."""
    service = start_mock(service_type)
    configure_notifier(installation, service, footer=character * 1500)
    long_text = character * 3000
    log = f"{long_text}\n" * 20 + f"bash: line 1: nvcc: command not found {long_text}\n" + f"{long_text}\n" * 3
    run_watch_once(
        installation,
        build_capture_with_log(
            installation, 7, log, name=long_text, account=long_text, partition=long_text, node=long_text
        ),
    )
    (message,) = service.messages
    (event,) = installation.run_json("why", "--record", installation.capture)
    shown = re.sub(r"[`\\]", "", message.text)
    assert "Job 7" in shown and "not found" in shown and event["diagnosis"]["hint"].replace("`", "")[:40] in shown


@parametrize_services([Relay, *CHAT_TYPES])
@pytest.mark.parametrize("tasks", [300, 2800])
def test_array_indices_are_complete_or_explicitly_omitted(installation, start_mock, service_type, tasks):
    service = start_mock(service_type)
    configure_notifier(installation, service)
    failed = [task for task in range(tasks) if task * task % 7 == 1]
    records = [build_record(10_000 + task, array=(9, task), script="/scratch/lab/a.sh") for task in failed]
    run_watch_once(installation, build_header(9), *records)
    text = service.messages[-1].text
    assert f"{len(failed)} failed" in text
    if listed := re.search(r"--array=([\d,-]+)", text):
        assert [int(index) for index in listed[1].split(",")] == failed
    else:
        assert tasks > 300 and service_type is not Relay and "too long" in text


@parametrize_services(SERVICES)
def test_digest_is_within_the_size_limit(installation, start_mock, service_type):
    service = start_mock(service_type)
    configure_notifier(installation, service)
    installation.config.write_text(
        installation.config.read_text().replace('notify = "out"', 'notify = "out", digest = "daily 08:00"')
    )
    states = ["FAILED", "TIMEOUT", "OUT_OF_MEMORY", "NODE_FAIL"]
    run_watch_once(
        installation,
        *(build_capture(job, states[job % 4], user=f"user{job % 90}", name=f"run{job}") for job in range(1, 1201)),
    )
    installation.run("digest", "--send")
    (message,) = service.messages
    assert "1200 jobs, 1200 failed" in message.text and "300 failed: out of memory" in message.text
    if service_type is Webhook:
        assert (len(message.raw["events"]), message.raw["omitted"]) == (1000, 200)


def run_job_lifecycle(installation, job=7, **fields):
    """Runs one process for each event, so that thread ids must be persisted."""
    for after, state in enumerate(["RUNNING", "SUSPENDED", "FAILED"]):
        run_watch_once(installation, build_capture(job, state, after=60 + after, **fields))


@parametrize_services([Relay, SlackBot, MattermostBot, Telegram, Matrix])
def test_later_messages_join_the_thread_and_failures_appear_in_the_channel(installation, start_mock, service_type):
    service = start_mock(service_type)
    configure_notifier(installation, service, on=LIFECYCLE_EVENTS)
    run_job_lifecycle(installation)
    run_watch_once(installation, build_capture(8, user="someone-else"))
    first, suspended, *failed, other_job = service.messages
    assert (first.thread, suspended.thread, other_job.thread) == (None, first.id, None)
    assert suspended.in_channel == (service_type in (Relay, Telegram))
    assert all("failed" in message.text for message in failed)
    assert any(message.thread == first.id for message in failed)
    assert [message for message in failed if message.in_channel and "What to do" in message.text] != []


def test_deleted_thread_does_not_block_the_next_message(installation, start_mock):
    bot = start_mock(MattermostBot)
    configure_notifier(installation, bot, on=LIFECYCLE_EVENTS)
    run_watch_once(installation, build_capture(7, "RUNNING"))
    bot.messages.clear()
    run_watch_once(installation, build_capture(7, "SUSPENDED", after=90))
    (message,) = bot.messages
    assert message.thread is None and "Partition" in message.text


@pytest.mark.parametrize(
    ("service_type", "channel"), [(SlackBot, "D0ALICE"), (MattermostBot, "d" * 26), (Mattermost, "@alice")]
)
def test_direct_message_reaches_the_owner_or_falls_back_to_mail(installation, start_mock, relay, service_type, channel):
    chat = start_mock(service_type)
    configure_notifier(installation, chat, {"channel": None, "direct": True}, smtp=relay.smtp)
    run_watch_once(
        installation, *(build_capture(job, user=user) for job, user in enumerate(["alice", "bob", "alice", "bob"], 1))
    )
    assert [message.channel for message in chat.messages] == [channel] * 2
    assert [mail.channel for mail in relay.messages] == ["bob@example.org"] * 2
    lookups = [request.target for request in chat.requests if request.method == "GET"]
    assert len(lookups) == len(set(lookups))


@pytest.mark.parametrize(
    ("notify", "expected_result"),
    [
        (["out"], "sent by mail"),
        (["out", "owner"], "covered by their mail"),
        (["owner", "out"], "covered by their mail"),
    ],
)
def test_mail_fallback_is_sent_once_and_recorded_in_history(installation, start_mock, relay, notify, expected_result):
    bot = start_mock(Mattermost)
    installation.configure(
        smtp=relay.smtp, notifier={"out": bot.settings | {"direct": True}}, rule=[{"notify": notify}]
    )
    run_watch_once(installation, build_capture(7, user="bob"))
    assert [mail.channel for mail in relay.messages] == ["bob@example.org"]
    assert re.search(
        f"to out .*bob.*: at .*, {expected_result} because the chat user was not found",
        installation.run("history", 7).stdout,
    )


def test_mail_fallback_is_retried_after_an_outage(installation, start_mock, relay):
    configure_notifier(installation, start_mock(SlackBot), {"channel": None, "direct": True}, smtp=relay.smtp)
    relay.scripted_responses.extend([relay.transient_error] * 100)
    run_watch_once(installation, build_capture(7, user="bob"), status=1)
    relay.scripted_responses.clear()
    run_watch_once(installation)
    assert [mail.channel for mail in relay.messages] == ["bob@example.org"]


@parametrize_services([SlackBot, MattermostBot, Mattermost])
def test_check_warns_about_an_unknown_chat_user(installation, start_mock, relay, service_type):
    configure_notifier(installation, start_mock(service_type), {"channel": None, "direct": True}, smtp=relay.smtp)
    assert re.search("^warning +out.*chat user was not found", installation.run("check", "--send").stdout, re.MULTILINE)
    assert relay.messages == []


@pytest.mark.root
def test_check_sends_a_direct_message_to_another_user(installation, start_mock, relay, users):
    bot = start_mock(SlackBot)
    configure_notifier(installation, bot, {"channel": None, "direct": True}, smtp=relay.smtp)
    installation.run("check", "--send", "--user", "alice")
    assert [message.channel for message in bot.messages] == ["D0ALICE"]


def test_retry_finds_a_newly_created_mattermost_channel(installation, start_mock):
    bot = start_mock(MattermostBot)
    bot.scripted_responses.extend([Response(404, {"status_code": 404})] * 4)
    configure_notifier(installation, bot, {"channel": "lab/gpu-alerts"}).start_watcher()
    installation.append(build_capture(7))
    assert "no such channel" in wait_until(lambda: installation.get_status()["given_up"])[0]["error"]
    installation.run("retry")
    assert wait_for_messages(bot)[0].channel == bot.CHANNEL


def test_mattermost_finds_a_user_by_name_if_addresses_are_hidden(installation, start_mock, relay):
    bot = start_mock(MattermostBot)
    bot.hides_addresses = True
    configure_notifier(installation, bot, {"channel": None, "direct": True}, smtp=relay.smtp)
    run_watch_once(installation, build_capture(7, user="alice"))
    assert ([message.channel for message in bot.messages], relay.messages) == (["d" * 26], [])


def test_revoked_token_is_reported_without_mail_fallback(installation, start_mock, relay):
    bot = start_mock(SlackBot)
    bot.scripted_responses.extend([Response(200, {"ok": False, "error": "token_revoked"})] * 100)
    configure_notifier(installation, bot, {"channel": None, "direct": True}, smtp=relay.smtp)
    assert "token_revoked" in run_watch_once(installation, build_capture(7, user="alice"), status=1).stderr
    assert not any("Job 7" in mail.raw["Subject"] for mail in relay.messages)


@pytest.mark.parametrize(
    ("service_type", "configured", "expected"),
    [
        (Mattermost, "gpu-alerts", "gpu-alerts"),
        (Mattermost, "@alice", "@alice"),
        (MattermostBot, "gpu-alerts", MattermostBot.CHANNEL),
        (MattermostBot, "lab/gpu-alerts", MattermostBot.CHANNEL),
        (MattermostBot, "@alice", "d" * 26),
    ],
)
def test_mattermost_channel_names_are_resolved(installation, start_mock, service_type, configured, expected):
    chat = start_mock(service_type)
    run_watch_once(configure_notifier(installation, chat, {"channel": configured}), build_capture(7))
    assert [message.channel for message in chat.messages] == [expected]


@parametrize_services([*CHAT_TYPES, Webhook])
def test_site_ca_and_proxy_apply_to_every_service(installation, start_mock, service_type):
    """The host name does not resolve, so the mock is reachable only through the proxy."""
    context, ca_file = create_site_certificate(installation.directory, "chat.invalid")
    service = start_mock(service_type, tls=context, host="chat.invalid")
    proxy = start_mock(Proxy, ports=[service.port])
    configure_notifier(installation, service, proxy=proxy.url)
    assert "certificate" in run_watch_once(installation, build_capture(7), status=1).stderr
    configure_notifier(installation, service, proxy=proxy.url, ca_file=ca_file).start_watcher(
        env=build_env_without_certificates(installation.directory)
    )
    assert len(wait_for_messages(service)) == 1 and set(proxy.tunnels) == {f"chat.invalid:{service.port}"}


@pytest.mark.parametrize("variable", ["HTTPS_PROXY", "https_proxy", "ALL_PROXY"])
def test_proxy_variables_apply_except_to_loopback(installation, start_mock, hook, variable):
    context, ca_file = create_site_certificate(installation.directory, "chat.invalid")
    remote = start_mock(Slack, tls=context, host="chat.invalid")
    proxy = start_mock(Proxy, ports=[remote.port])
    notifiers = {"remote": remote.settings, "local": hook.settings}
    installation.configure(ca_file=ca_file, notifier=notifiers, rule=[{"on": "failed", "notify": list(notifiers)}])
    run_watch_once(installation, build_capture(7), env={variable: proxy.url, "HTTP_PROXY": proxy.url})
    assert (len(remote.messages), len(hook.messages), proxy.tunnels) == (1, 1, [f"chat.invalid:{remote.port}"])


@parametrize_services([Relay, Webhook])
def test_plain_connections_work_without_a_certificate_store(installation, start_mock, service_type):
    service = start_mock(service_type)
    run_watch_once(
        configure_notifier(installation, service),
        build_capture(7),
        env=build_env_without_certificates(installation.directory),
    )
    assert len(service.messages) == 1


def test_unset_secret_variable_is_reported(installation, hook):
    configure_notifier(installation, hook, {"url": {"env": "HOOK_URL"}}).append(build_capture(7))
    result = installation.run("check", status=None)
    assert result.returncode != 0 and "HOOK_URL is not set" in result.stdout + result.stderr
    run_watch_once(installation, env={"HOOK_URL": hook.settings["url"]})
    assert len(hook.messages) == 1


def test_webhook_events_equal_replay_output(installation, hook):
    run_watch_once(configure_notifier(installation, hook), build_capture(7))
    assert hook.messages[0].raw["events"] == installation.run_json("replay", installation.capture)


def write_templates(installation, **files):
    directory = installation.directory / "templates"
    directory.mkdir(exist_ok=True)
    for name, source in files.items():
        (directory / name.replace("_", ".")).write_text(source)
    return str(directory)


def test_site_templates_override_the_built_in_ones(installation, start_mock):
    chat = start_mock(Mattermost)
    wording = "\ufeffOh no: {{ job.name }}\r\n{% if job.partition == 'main' %}> Try: {{ hint }}{% endif %}\r\n"
    layout = "# {{ title }}\n{% include 'blocks.md' %}"
    configure_notifier(
        installation, chat, templates=write_templates(installation, single_txt=wording, mattermost_md=layout)
    )
    run_watch_once(installation, build_capture(7, name="@all"))
    (message,) = chat.messages
    assert message.text.startswith("# Oh no: `@all`\n**Try:** ")
    assert message.text in installation.run("replay", "--as", "out", installation.capture).stdout
    installation.run("check")


def test_invalid_template_is_reported_by_check_and_does_not_block_delivery(installation, start_mock):
    chat = start_mock(Slack)
    configure_notifier(
        installation,
        chat,
        templates=write_templates(installation, single_txt="{{ job.nmae }}", slack_mrkdwn_json='{"type": '),
    )
    result = run_watch_once(installation, build_capture(7))
    assert "single.txt" in result.stderr and "slack.mrkdwn.json" in result.stderr
    assert "Job 7 `train` failed" in json.dumps(chat.messages[0].raw["blocks"])
    result = installation.run("check", status=None)
    assert result.returncode != 0 and "single.txt" in result.stdout + result.stderr

    write_templates(installation, single_txt="fine\n{% if %}")
    assert "single.txt:2" in installation.run("check", status=2).stderr
