"""Example files, JSON schemas and configuration errors."""

import json
import shutil
import tomllib

import pytest
from jsonschema import Draft7Validator

from support.host import CURRENT_USER, write_user_file
from support.installation import CAPTURES, ROOT, run_watch_once
from support.records import build_capture
from support.services import Slack

EXAMPLES = ROOT / "config"
SECRET = "s3cr3t"
RULE = '[[rule]]\nnotify = "owner"\n'


def get_config_error(installation, text):
    installation.config.write_bytes(text if isinstance(text, bytes) else text.encode())
    result = installation.run("check", "--config", installation.config, status=2)
    return result.stdout + result.stderr


def list_routes(installation, config):
    events = installation.run_json("replay", "--config", config, *sorted(CAPTURES.glob("*.txt")))
    return sorted((event["job"]["id"], event["event"], event["notify"]) for event in events if event["notify"])


def load_validator(installation, *options):
    schema = json.loads(installation.run("schema", *options).stdout)
    Draft7Validator.check_schema(schema)
    return Draft7Validator(schema)


def test_site_example_routes_real_captures(installation):
    assert list_routes(installation, EXAMPLES / "jobherald.toml") == [
        ("1010684", "failed", ["owner", "lab", "support"]),
        ("1010684", "pending", ["owner"]),
        ("172092", "cancelled", ["ops", "support"]),
        ("94114", "cancelled", ["support"]),
        ("958053", "completed", ["support"]),
        ("963667", "failed", ["owner", "support"]),
    ]


def test_personal_example_routes_real_captures(installation):
    assert ("963667", "failed", ["group", "me"]) in list_routes(installation, EXAMPLES / "personal.toml")


def test_subscription_example_is_valid_under_site_example(installation):
    installation.site_file.write_text(
        (EXAMPLES / "site.toml").read_text().replace('"root"', '"the-site"').replace("/run/", "")
    )
    directory = installation.directory / ".config/jobherald"
    directory.mkdir(parents=True)
    shutil.copy(EXAMPLES / "subscriptions.toml", directory)
    output = installation.run("subscribe").stdout
    assert "To slack (hooks.slack.com)" in output and "sweep-*" in output and "for --to: lab" in output


def test_site_file_example_matches_init_declare(installation):
    installation.run("init", "--declare", "--config", EXAMPLES / "jobherald.toml")
    generated, example = (tomllib.loads(path.read_text()) for path in [installation.site_file, EXAMPLES / "site.toml"])
    assert generated | {"user": "root", "serves_subscriptions": True} == example


@pytest.mark.parametrize(
    ("example", "options"), [("jobherald", []), ("personal", []), ("subscriptions", ["--subscription"])]
)
def test_schema_accepts_example(installation, example, options):
    load_validator(installation, *options).validate(tomllib.loads((EXAMPLES / f"{example}.toml").read_text()))


def test_schema_and_binary_reject_the_same_files(installation):
    schema = load_validator(installation)
    for text in [
        'clustre = "a"',
        'site_mail = "off"',
        '[[rule]]\non = "failed"',
        RULE + 'on = "faild"',
        RULE + 'unless = { partiton = "a" }',
        '[[source]]\ntype = "slurm"\npath = "a"',
        '[[source]]\ntype = "capture"',
        '[notifier.a]\ntype = "slak"',
        '[notifier.a]\ntype = "email"\nto = "a"\nwebhook_url = "a"',
        '[notifier.owner]\ntype = "email"\nto = "a"',
        '[smtp]\nhost = "a"',
    ]:
        assert not schema.is_valid(tomllib.loads(text)), text
        get_config_error(installation, text)


@pytest.mark.parametrize(
    ("text", "line", "hint"),
    [
        (RULE + "exitcode = 1", 3, "did you mean `exit_code`?"),
        (RULE + 'State = "FAILED"', 3, "did you mean `state`?"),
        (RULE + 'state = "FAILD"', 3, "did you mean `FAILED`?"),
        (RULE + "run_time = 90", 3, "with its unit"),
        (RULE + 'state_dir = "state"', 3, "belongs at the top of the file"),
        ('\n[[rule]]\nnotify = "ownr"', 3, "did you mean `owner`?"),
        ('[[rules]]\nnotify = "owner"', 1, "did you mean `rule`?"),
        ('[rule]\nnotify = "owner"', 1, "two pairs of brackets"),
        ('[notifier.a]\ntype = "slak"', 2, "did you mean `slack`?"),
        ('timezone = "SAST"', 1, "Europe/Berlin"),
        ("cluster = “hpc”", 1, "straight quotes"),
        ('cluster\u00a0= "hpc"', 1, "no-break"),
        ("```toml\n" + RULE + "```", 1, "Markdown fences"),
        ("$ cat config.toml\n" + RULE, 1, "prompt"),
        ("# mine\r" + RULE.replace("\n", "\r"), 1, "carriage return"),
        ('job_url = "hpc.example.org/jobs/{id}"', 1, "starts with https://"),
        ('job_url = "ftp://hpc.example.org/{id}"', 1, "starts with https://"),
        ('[subscriptions]\nallow_hosts = ["https://chat.example.org"]', 2, "no scheme or path"),
    ],
)
def test_config_error_has_line_number_and_hint(installation, text, line, hint):
    output = get_config_error(installation, text)
    assert f"config.toml:{line}:" in output and hint in output, output


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_utf_16_file_is_reported(installation, encoding):
    assert "config.toml: the file is not UTF-8 text" in get_config_error(installation, RULE.encode(encoding))


@pytest.mark.parametrize(
    "text",
    [
        f'[notifier.a]\ntype = "slack"\nwebhook_url = https://chat.example.org/{SECRET}',
        f'[notifier.a]\ntype = "slack"\nwebhook_url = "chat.example.org/{SECRET}"',
        f'[notifier.a]\ntype = "slack"\nwebhook_url = {{ env = "https://chat.example.org/{SECRET}" }}',
        f'[notifier.a]\ntype = "slack"\nwebhook_url = {{ file = "https://chat.example.org/{SECRET}" }}',
        f'[notifier.a]\ntype = "https://chat.example.org/{SECRET}"',
        f'[notifier.a]\ntype = "email"\nto = "https://chat.example.org/{SECRET}"',
        f'notifier = {{ a = {{ type = "slak", token = "{SECRET}" }} }}',
        f'notifier = {{ a = "https://chat.example.org/{SECRET}" }}',
        f'[[rule]]\nnotify = "https://chat.example.org/{SECRET}"',
        f'[smtp]\npwd = "{SECRET}"',
        f"[smtp]\npassword {SECRET}",
        f'[smtp]\npassword = """\n{SECRET}\\q\n"""',
        f'[smtp]\nurl = "smtpx://me:{SECRET}@example.org"',
        f'smtp = "smtp://me:{SECRET}@example.org"',
        f"https://chat.example.org/{SECRET}?a=b",
    ],
)
def test_config_error_does_not_leak_secrets(installation, text):
    assert SECRET not in get_config_error(
        installation.configure(), 'source = [{ type = "capture", path = "none" }]\n' + text
    )


@pytest.mark.parametrize(
    "transform",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", " \n\t  ").rstrip(),
        lambda text: text.replace('"FAILED"', '"failed"').replace('"slack"', '"Slack"').replace("Priority", "PRIORITY"),
    ],
    ids=["bom", "crlf", "indented", "letter-case"],
)
def test_bom_line_endings_indentation_and_case_are_ignored(installation, transform):
    installation.config.write_bytes(transform((EXAMPLES / "jobherald.toml").read_text()).encode())
    assert list_routes(installation, installation.config) == list_routes(installation, EXAMPLES / "jobherald.toml")


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("a = " + "[" * 100_000, "at most 32 deep"),
        (RULE + "unless." * 50_000 + 'on = "failed"', "at most 32 deep"),
        (RULE + "unless = " + ("{" + "unless." * 70 + "unless = ") * 70 + "{}" + "}" * 70, "at most 32 deep"),
        (RULE * 10_001, "at most 10000 rules"),
        (RULE + f'job_name = "{"a" * 300}"', "at most 256 bytes"),
        ("#" * (17 << 20), "larger than 16 MiB"),
        ('source = [{ type = "slurmrestd", url = "unix:none", token = { file = "/dev/zero" } }]', "larger than 64 KiB"),
    ],
    ids=["brackets", "dots", "both", "rules", "pattern", "file", "secret"],
)
def test_input_over_limit_is_rejected(installation, text, limit):
    assert limit in get_config_error(installation, text)


def test_secret_and_address_paths_are_relative_to_config(installation, start_mock, relay):
    slack, directory = start_mock(Slack), installation.directory / "etc"
    directory.mkdir()
    (directory / "hook").write_text("\ufeff" + slack.settings["webhook_url"] + "\r\n")
    (directory / "people").write_text("staff help@example.org\n")
    installation.config = directory / "config.toml"
    installation.configure(
        smtp=relay.smtp | {"addresses": "people"},
        notifier={"a": {"type": "slack", "webhook_url": {"file": "hook"}}, "b": {"type": "email", "to": "staff"}},
    )
    assert "b (help@example.org)" in installation.run("check", "--send").stdout
    assert len(slack.messages) == 1


def test_sendmail_and_subscription_paths_are_relative_to_config(installation):
    directory = installation.directory / "etc"
    write_user_file(directory / "send", '#!/bin/sh\ncat > "$0.mail"\n', mode=0o755)
    write_user_file(directory / f"users/{CURRENT_USER}.toml", RULE)
    installation.config = directory / "config.toml"
    run_watch_once(
        installation.configure(smtp={"sendmail": "send"}, subscriptions={"path": "users/{user}.toml"}),
        build_capture(7, user=CURRENT_USER),
    )
    assert "Job 7" in (directory / "send.mail").read_text()
