"""Fake `squeue`, `scontrol` and optionally `sacct` commands that print the records set by a test.

This file is also their executable: `argv[0]` selects the command.
"""

import json
import os
import re
import sys
import time
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

#: Maps squeue's columns to scontrol's keys, where they differ.
SQUEUE_KEYS = {
    "UserName": "UserId",
    "State": "JobState",
    "exit_code": "ExitCode",
    "DerivedEC": "DerivedExitCode",
    "RestartCnt": "Restarts",
    "TimeUsed": "RunTime",
    "tres-alloc": "AllocTRES",
    "Name": "JobName",
}
#: Maps sacct's columns to scontrol's keys.
SACCT_KEYS = {
    "JobID": "JobId",
    "User": "UserId",
    "State": "JobState",
    "ExitCode": "ExitCode",
    "Submit": "SubmitTime",
    "Start": "StartTime",
    "End": "EndTime",
    "Elapsed": "RunTime",
    "Timelimit": "TimeLimit",
    "NodeList": "NodeList",
    "JobName": "JobName",
}


class ScriptedSlurm:
    def __init__(self, directory):
        self.directory = directory / "slurm"
        self.directory.mkdir()
        for name in ["squeue", "scontrol"]:
            self.install_command(name)
        self.set_options()
        (self.directory / "calls").touch()
        (self.directory / "calls").chmod(0o666)
        self.source = {"type": "slurm", "users": "all", "interval": "1s", "bin_dir": str(self.directory)}
        self.set_records()

    def install_command(self, name):
        (self.directory / name).write_text(f"#!{sys.executable} -S\n{Path(__file__).read_text()}")
        (self.directory / name).chmod(0o755)

    def set_options(self, **options):
        """`stdout`, `stderr` and `delay` (seconds) precede squeue's output; `max_range` is MaxQueryTimeRange."""
        (self.directory / "options").write_text(json.dumps(options))

    def set_accounting(self, *records):
        """A record with `CancelledBy=UID` gets the state `CANCELLED by UID`."""
        self.install_command("sacct")
        (self.directory / "rows").write_text("".join(records))

    def take_calls(self):
        """Returns the command lines since the last call, without those that send no request."""
        calls = (self.directory / "calls").read_text().splitlines()
        (self.directory / "calls").write_text("")
        return [call for call in calls if not call.endswith(("--version", "--helpformat"))]

    def set_records(self, *records):
        (self.directory / "records.tmp").write_text("".join(records))
        (self.directory / "records.tmp").replace(self.directory / "records")

    @contextmanager
    def block_commands(self):
        """Commands do not respond inside the block. Yields a predicate: whether one has been started."""
        self.take_calls()
        (self.directory / "blocked").touch()
        try:
            yield lambda: (self.directory / "calls").read_text()
        finally:
            (self.directory / "blocked").unlink()

    def go_down(self):
        (self.directory / "records").unlink()


def use_slurm(installation, *records):
    """Puts Slurm commands that list `records` on the installation's PATH."""
    slurm = ScriptedSlurm(installation.directory)
    slurm.set_records(*records)
    slurm.set_accounting()
    installation.env["PATH"] = f"{slurm.directory}:{installation.env['PATH']}"
    return slurm


def parse_fields(record):
    fields = {key.lower(): value for key, value in re.findall(r"(\w+)=(\S*)", record)}
    return fields | {"userid": fields["userid"].split("(")[0]}


def parse_time(text):
    return int(datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp())


def get_option(name):
    match = re.search(rf"{name}[= ](\S+)", " ".join(sys.argv))
    return match and match[1]


def run_sacct(directory, options):
    if "--helpformat" in sys.argv:
        return print(*SACCT_KEYS)
    rows = [parse_fields(record) for record in (directory / "rows").read_text().split("\n\n") if record]
    if ids := get_option("--jobs"):
        rows = [row for row in rows if row["jobid"] in ids.split(",")]
    else:
        start, end = parse_time(get_option("--starttime")), parse_time(get_option("--endtime"))
        if end - start > options.get("max_range", end):
            sys.exit("sacct: error: slurmdbd: Too wide of a date range in query")
        rows = [row for row in rows if row["jobstate"] != "RUNNING" and start <= parse_time(row["endtime"]) <= end]
    for row in rows:
        for key in ("submittime", "starttime", "endtime"):
            row[key] = os.environ["SLURM_TIME_FORMAT"].replace("%s", str(parse_time(row[key])))
        if row["jobstate"] == "RUNNING":
            row["endtime"] = "Unknown"
        if "cancelledby" in row:
            row["jobstate"] += f" by {row['cancelledby']}"
        values = [row[SACCT_KEYS[name].lower()] for name in get_option("--format").split(",")]
        print("".join(value + get_option("--delimiter") for value in values))


def main(command):
    options_file = command.parent / "options"
    options = json.loads(options_file.read_text()) if options_file.exists() else {}
    with (command.parent / "calls").open("a") as calls:
        print(command.name, *sys.argv[1:], file=calls)
    while (command.parent / "blocked").exists():
        time.sleep(0.02)
    if command.name == "sacct":
        return run_sacct(command.parent, options)
    if command.name == "squeue":
        time.sleep(options.get("delay", 0))
        sys.stdout.write(options.get("stdout", ""))
        sys.stderr.write(options.get("stderr", ""))
    if "--version" in sys.argv:
        return print("slurm 24.11.5")
    if not (command.parent / "records").exists():
        sys.exit("slurm_load_jobs error: Unable to contact slurm controller (connect failure)")
    for record in filter(None, (command.parent / "records").read_text().split("\n\n")):
        fields = parse_fields(record)
        if command.name == "squeue":
            if fields["jobid"] not in (get_option("--jobs") or fields["jobid"]).split(","):
                continue
            columns = [column.split(":") for column in os.environ["SQUEUE_FORMAT2"].split(",")]
            print("".join(fields.get(SQUEUE_KEYS.get(name, name).lower(), "N/A") + end for name, end in columns))
        elif sys.argv[-1] in ("job", fields["jobid"]):
            print(record + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[0]))
