"""Help, man pages and completions."""

import os
import re
import shlex
import subprocess

import pytest


def list_commands(installation):
    command_section = installation.run("--help").stdout.split("Commands:\n")[1].split("\n\n")[0]
    return [name for name in re.findall(r"^  (\S+)", command_section, re.MULTILINE) if name != "help"]


def test_help_examples_use_existing_options(installation):
    assert {"check", "init", "subscribe", "watch", "why"} <= set(list_commands(installation))
    for command in list_commands(installation):
        option_help, examples = installation.run(command, "--help").stdout.split("Examples:\n")
        lines = re.findall(rf"jobherald {command}\b((?: \S+)*)", examples)
        assert lines, command
        for option in re.findall(r" (--[a-z-]+)", "".join(lines)):
            assert re.search(rf"^ +(-\w, )?{option}\b", option_help, re.MULTILINE), f"{command} {option}"


def test_man_pages_contain_examples(installation):
    installation.run("man-pages", "man1", env={"JOBHERALD_CONFIG": "/the/packagers/own.toml"})
    for command in list_commands(installation):
        page = (installation.directory / f"man1/jobherald-{command}.1").read_text()
        assert "Examples" in page and "packagers" not in page


def test_bash_completes_commands_and_options(installation):
    def get_completions(*words):
        script = f"""{installation.run("completions", "bash").stdout}
            COMP_WORDS=({shlex.join(words)}) COMP_CWORD={len(words) - 1}
            _jobherald jobherald {words[-1]} {words[-2]}; echo "${{COMPREPLY[@]}}" """
        return subprocess.run(["bash"], input=script, capture_output=True, text=True, check=True).stdout.split()

    assert get_completions("jobherald", "sub") == ["subscribe"]
    assert get_completions("jobherald", "subscribe", "--qu") == ["--quiet-hours"]


@pytest.mark.parametrize("arguments", [["schema"], ["completions", "zsh"], ["init", "--unit"], ["check"], ["mute"]])
def test_closed_stdout_exits_with_0_and_no_error(installation, arguments):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    command, options = installation.configure().build_command(arguments, None, None)
    result = subprocess.run(command, stdout=write_fd, stderr=subprocess.PIPE, **options)
    os.close(write_fd)
    assert (result.returncode, result.stderr) == (0, b"")


def test_help_works_with_invalid_config(installation):
    installation.configure().config.write_text("broken")
    for arguments in [["--version"], ["check", "--help"], ["schema"], ["completions", "fish"]]:
        assert installation.run(*arguments).stdout
