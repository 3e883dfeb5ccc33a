"""Tests against the real ntfy and Synapse, on loopback. `tests/install-services` installs them."""

import json
import subprocess
import urllib.request
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from support.installation import ROOT, run_watch_once, wait_until
from support.records import build_capture, build_header, build_record
from support.services_postfix import find_free_port, is_listening
from support.services_setup import build_capture_with_log, configure_notifier

pytestmark = pytest.mark.services

SERVICES_DIRECTORY = ROOT / "target/services"
INJECTION = "@room<b>@reader:test</b>"


def fetch_json(url, body=None, token=None):
    request = urllib.request.Request(url, body if body is None else json.dumps(body).encode())
    if token:
        request.add_header("Authorization", f"Bearer {token}")
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30) as reply:
        return [json.loads(line) for line in reply]


@contextmanager
def run_server(command, port, directory):
    assert command[0].exists(), "run tests/install-services first"
    log = directory / "server.log"
    with log.open("w") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output, cwd=directory)

    def is_ready():
        assert server.poll() is None, log.read_text()
        return is_listening(port)

    try:
        wait_until(is_ready, log.read_text, timeout_s=120)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.kill()
        server.wait()


@pytest.fixture
def ntfy(tmp_path):
    """A server that accepts only one token."""
    port = find_free_port()
    token = "tk_" + "a" * 29
    settings = {
        "listen-http": f"127.0.0.1:{port}",
        "auth-file": str(tmp_path / "users.db"),
        "auth-default-access": "deny-all",
        # The password hash is unused.
        "auth-users": [f"herald:$2a$10${'a' * 53}:admin"],
        "auth-tokens": [f"herald:{token}"],
    }
    (tmp_path / "server.yml").write_text(json.dumps(settings))
    with run_server(
        [SERVICES_DIRECTORY / "ntfy/bin/ntfy", "serve", "--config", tmp_path / "server.yml"], port, tmp_path
    ) as url:
        settings = {"type": "ntfy", "url": url, "topic": "jobs", "token": token}
        yield SimpleNamespace(
            settings=settings, read_messages=lambda: fetch_json(f"{url}/jobs/json?poll=1", token=token)
        )


def test_ntfy_accepts_small_and_large_messages_as_text(installation, ntfy):
    configure_notifier(installation, ntfy)
    run_watch_once(
        installation, build_capture_with_log(installation, 7, "bash: line 1: nvcc: command not found\n", name="größe")
    )
    for job, character in [(8, "𝔁"), (9, '"')]:
        long_text = character * 3000
        run_watch_once(
            installation,
            build_capture_with_log(
                installation,
                job,
                f"{long_text}\n" * 9 + f"bash: line 1: x: command not found {long_text}\n",
                name=long_text,
            ),
        )
    small, *large = ntfy.read_messages()
    assert small["title"].startswith("Job 7 größe failed") and small["priority"] == 4
    assert "nvcc: command not found" in small["message"] and "content_type" not in small
    assert ["What to do" in message["message"] and "attachment" not in message for message in large] == [True, True]


def test_ntfy_rejects_an_invalid_token_permanently(installation, ntfy):
    configure_notifier(installation, ntfy, {"token": "tk_" + "b" * 29})
    assert "401" in run_watch_once(installation, build_capture(7), status=1).stderr
    assert not installation.get_status()["waiting"] and ntfy.read_messages() == []


@pytest.fixture
def synapse(tmp_path):
    """A homeserver without federation, with one room that the bot and a reader have joined."""
    port = find_free_port()
    config = tmp_path / "homeserver.yaml"
    program = SERVICES_DIRECTORY / "synapse/bin/synapse_homeserver"
    listener = {"port": port, "bind_addresses": ["127.0.0.1"], "type": "http", "resources": [{"names": ["client"]}]}
    settings = {
        "server_name": "test",
        "listeners": [listener],
        "database": {"name": "sqlite3", "args": {"database": ":memory:"}},
        "signing_key": f"ed25519 a_test {'A' * 43}",
        "macaroon_secret_key": "test",
        "report_stats": False,
        "trusted_key_servers": [],
        "federation_domain_whitelist": [],
        "enable_registration": True,
        "enable_registration_without_verification": True,
        "bcrypt_rounds": 4,
    }
    config.write_text(json.dumps(settings))
    with run_server([program, "--config-path", config], port, tmp_path) as url:
        api = f"{url}/_matrix/client/v3"

        def register_user(name):
            account = {"username": name, "password": "test", "auth": {"type": "m.login.dummy"}}
            return fetch_json(f"{api}/register", account)[0]["access_token"]

        bot_token, reader_token = register_user("herald"), register_user("reader")
        room = fetch_json(f"{api}/createRoom", {"preset": "public_chat"}, bot_token)[0]["room_id"]
        fetch_json(f"{api}/rooms/{room}/join", {}, reader_token)

        def read_messages():
            events = fetch_json(f"{api}/rooms/{room}/messages?dir=f&limit=100", token=reader_token)[0]["chunk"]
            return [event for event in events if event["type"] == "m.room.message"]

        def list_notifications(query=""):
            return fetch_json(f"{api}/notifications{query}", token=reader_token)[0]["notifications"]

        settings = {"type": "matrix", "url": url, "token": bot_token, "room": room}
        yield SimpleNamespace(
            settings=settings,
            read_messages=read_messages,
            list_notifications=list_notifications,
            api=api,
            reader_token=reader_token,
        )


def test_synapse_threads_a_job_and_notifies_without_a_mention(installation, synapse):
    configure_notifier(installation, synapse, on=["started", "suspended", "failed"])
    for after, state in enumerate(["RUNNING", "SUSPENDED", "FAILED"]):
        run_watch_once(installation, build_capture(7, state, after=60 + after, name=INJECTION))
    first, suspended, failed = synapse.read_messages()
    assert first["unsigned"]["m.relations"]["m.thread"]["latest_event"]["event_id"] == suspended["event_id"]
    assert failed["content"]["m.relates_to"] == {"m.in_reply_to": {"event_id": first["event_id"]}}
    assert "<code>@room&lt;b&gt;" in failed["content"]["formatted_body"]
    assert len(synapse.list_notifications()) == 3 and synapse.list_notifications("?only=highlight") == []


def test_synapse_accepts_a_large_summary_and_rejects_an_unjoined_room(installation, synapse):
    configure_notifier(installation, synapse)
    run_watch_once(
        installation,
        build_header(9),
        *(build_record(10_000 + task, array=(9, task * task % 9973), name="&" * 3000) for task in range(400)),
    )
    assert "--array=" in synapse.read_messages()[-1]["content"]["body"]

    private_room = fetch_json(f"{synapse.api}/createRoom", {}, synapse.reader_token)[0]["room_id"]
    configure_notifier(installation, synapse, {"room": private_room})
    assert (
        "403" in run_watch_once(installation, build_capture(7), status=1).stderr
        and not installation.get_status()["waiting"]
    )
