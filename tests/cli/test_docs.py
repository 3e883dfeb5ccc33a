"""The docs' commands run, their configurations load, and their links resolve."""

import json
import os
import re
import shlex
import subprocess
import tomllib
from datetime import UTC, datetime, timedelta

import pytest

from support.host import CURRENT_USER
from support.installation import CAPTURES, ROOT
from support.records import build_capture
from support.services import Slack

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def find_commands(page):
    lines = [line for block in find_code_blocks(page, "sh") for line in block.splitlines()]
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("jobherald ")]


def test_first_readme_command_explains_the_captures(installation):
    first_command = shlex.split(find_code_blocks(PAGES[0], "sh")[0].splitlines()[0])
    assert first_command == ["cargo", "run", "--", "replay", "captures/"]
    assert "a command was not found" in installation.run("replay", CAPTURES).stdout


def test_readme_message_matches_the_output(installation):
    home = installation.directory
    directory, program, modulefile = (
        home / "variants",
        home.parent / "sw/bin/bcftools",
        home / "modules/bcftools/1.17.lua",
    )
    script, log = directory / "stats.sh", directory / "slurm-50.out"
    for path, text in [
        (script, "#!/bin/bash\n#SBATCH --time=10\n\nbcftools stats calls.vcf > calls.stats\n"),
        (program, "#!/bin/sh\n"),
        (modulefile, f'prepend_path("PATH", "{program.parent}")\n'),
    ]:
        path.parent.mkdir(parents=True)
        path.write_text(text)
        path.chmod(0o755)
    command = ["/bin/bash", "-c", script.read_text(), "/var/spool/slurmd/job00050/slurm_script"]
    log.write_bytes(subprocess.run(command, cwd=directory, env={"PATH": str(directory)}, capture_output=True).stderr)
    installation.configure(logs={"min_uid": 0}, module_paths=[str(home / "modules")])
    # A capture's script is quoted only if it is a day older than the job.
    submitted = datetime.now(UTC) + timedelta(days=2)
    os.utime(log, (0, submitted.timestamp()))
    capture = build_capture(50, user=CURRENT_USER, name="stats.sh", script=script, log=log, submitted=submitted)
    installation.append(capture.replace("/scratch/lab", str(directory)))

    message = installation.run("why", "--record", installation.capture).stdout
    assert message.replace(str(home), "/home/alice").startswith(find_code_blocks(PAGES[0], "text")[0]), message


def test_user_guide_commands_succeed(installation, relay, start_mock):
    slack, bin_dir = start_mock(Slack), installation.directory / "bin"
    bin_dir.mkdir()
    (bin_dir / "squeue").symlink_to("/bin/true")
    installation.configure(smtp=relay.smtp, source=[{"type": "slurm", "bin_dir": str(bin_dir)}])
    for arguments in find_commands(ROOT / "docs/users.md"):
        # `init` writes a configuration, so it needs a --config path that does not exist.
        installation.run(
            *arguments,
            *(["--config", installation.directory / "new.toml"] if "--accounts" in arguments else []),
            input=slack.settings["webhook_url"],
        )
    assert slack.messages and relay.messages


@parametrize_pages
def test_documented_options_exist(page, installation):
    code = "\n".join(
        [
            *find_code_blocks(page, "sh"),
            *find_code_blocks(page, "console"),
            *re.findall(r"`jobherald [^`]*", page.read_text()),
        ]
    )
    invocations = re.findall(r"(?:^|`|^# |sudo )jobherald ([a-z]+)\b([^#\n|]*)", code, re.M)
    for command, argument_text in invocations:
        options = set(re.findall(r"--[a-z-]+", installation.run(command, "--help").stdout))
        assert set(re.findall(r"--[a-z-]+", argument_text)) <= options, f"jobherald {command}{argument_text}"


@parametrize_pages
def test_toml_examples_load(page, installation):
    (installation.directory / "empty").mkdir()
    for block in find_code_blocks(page, "toml"):
        keys = tomllib.loads(block)
        if any("patterns" in table for table in keys.values() if isinstance(table, dict)):
            (installation.directory / "causes").mkdir(exist_ok=True)
            (installation.directory / "causes/site.toml").write_text(block)
            block = 'causes = "causes"'
        if any("action" in rule for rule in keys.get("rule", ())):
            # Root's configuration cannot have an action, so the example is loaded as a subscription.
            subscription = installation.directory / "subscription.toml"
            subscription.write_text(block)
            subscription.chmod(0o600)
            assert "rerun" in installation.configure(subscriptions={"path": str(subscription)}).run("subscribe").stdout
            continue
        # Replace the site's absolute directories with one that exists.
        block = re.sub(r'^(templates|causes) = "/.*?"', r'\1 = "empty"', block, flags=re.M)
        installation.config.write_text(block)
        assert len(installation.run_json("replay", CAPTURES, "--config", installation.config)) >= 10


@parametrize_pages
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_key_is_documented(installation):
    docs, keys = "".join(page.read_text() for page in PAGES), set()
    json.loads(
        installation.run("schema").stdout, object_hook=lambda table: keys.update(table.get("properties", ())) or table
    )
    assert len(keys) > 50
    assert [key for key in sorted(keys) if not re.search(rf"[`\[]{key}\b|\b{key} = ", docs)] == []
