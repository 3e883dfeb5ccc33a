"""Fake `squeue` and `scontrol` for a queue of any size. `argv[0]` selects the command.

QUEUE_SIZE, QUEUE_KIND and QUEUE_TIME in the environment set the number of jobs, their kind and their submit time.
"""

import os
import sys

FIRST_ID = 7_000_000
#: The columns of every job. Like a workflow manager's jobs, each has its own name, script, directory and log.
COLUMNS = {
    "JobID": "{id}",
    "ArrayJobID": "{id}",
    "UserName": "user{user}",
    "Account": "lab{user}",
    "Partition": "compute",
    "QOS": "normal",
    "exit_code": "0:0",
    "DerivedEC": "0:0",
    "RestartCnt": "0",
    "SubmitTime": "{time}",
    "EligibleTime": "{time}",
    "TimeLimit": "2-00:00:00",
    "BatchFlag": "1",
    "tres-alloc": "cpu=8,mem=32G,node=1,billing=8",
    "Name": "nf-ALIGN_READS_(sample_{id})",
    "Command": "/scratch/user{user}/rnaseq/work/{hash:016x}/.command.run",
    "WorkDir": "/scratch/user{user}/rnaseq/work/{hash:016x}",
    "StdOut": "/scratch/user{user}/rnaseq/work/{hash:016x}/.command.log",
    "StdErr": "/scratch/user{user}/rnaseq/work/{hash:016x}/.command.log",
}
KINDS = {
    "running": {"State": "RUNNING", "StartTime": "{time}", "TimeUsed": "10:00", "NodeList": "node{node}"},
    "pending": {"State": "PENDING", "Reason": "Priority", "TimeUsed": "0:00"},
    "dependent": {"State": "PENDING", "Reason": "Dependency", "Dependency": "afterok:{previous}(unfulfilled)"},
}
RECORD = """JobId={id} JobName=nf-ALIGN_READS_(sample_{id})
   RunTime=00:00:00 TimeLimit=2-00:00:00 TimeMin=N/A
   StdIn=/dev/null
   MailUser=user{user}@example.org MailType=FAIL

"""


def print_jobs(template: str) -> None:
    submit_time = os.environ["QUEUE_TIME"]
    with open(sys.stdout.fileno(), "w", buffering=1 << 16) as output:
        for job in range(FIRST_ID, FIRST_ID + int(os.environ["QUEUE_SIZE"])):
            digest = job * 0x9E3779B97F4A7C15 % 2**64
            values = {"id": job, "previous": job - 1, "user": job % 200, "node": job % 5000, "hash": digest}
            output.write(template.format(time=submit_time, **values))


if __name__ == "__main__":
    if "--version" in sys.argv:
        print("slurm 24.11.5")
    elif "SQUEUE_FORMAT2" in os.environ:
        row = COLUMNS | KINDS[os.environ["QUEUE_KIND"]]
        columns = [column.split(":") for column in os.environ["SQUEUE_FORMAT2"].split(",")]
        print_jobs("".join(row.get(name, "N/A") + delimiter for name, delimiter in columns) + "\n")
    elif sys.argv[-2:] == ["show", "job"]:
        print_jobs(RECORD)
    elif sys.argv[-2:] == ["show", "config"]:
        print("PrivateData = none")
    elif "--priority" in sys.argv:
        print_jobs("" if os.environ["QUEUE_KIND"] == "running" else "{id}|N/A|1000|compute|Priority\n")
