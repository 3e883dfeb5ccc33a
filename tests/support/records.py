"""Builds captures in the format of a site's capture script and Slurm 24.11."""

from datetime import UTC, datetime, timedelta

SUBMIT_TIME = datetime(2026, 7, 9, 12, 0, tzinfo=UTC)
TERMINAL_STATES = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "NODE_FAIL", "PREEMPTED"}
DEFAULT_REASON_AND_EXIT = {
    "FAILED": ("NonZeroExitCode", "127:0"),
    "CANCELLED": ("None", "0:15"),
    "TIMEOUT": ("TimeLimit", "0:15"),
    "OUT_OF_MEMORY": ("OutOfMemory", "0:125"),
    "NODE_FAIL": ("NodeDown", "0:1"),
    "PENDING": ("Priority", "0:0"),
}


def format_timestamp(time):
    return time.strftime("%Y-%m-%dT%H:%M:%S")


def format_duration(seconds):
    days, remainder = divmod(seconds, 86400)
    return f"{f'{days}-' if days else ''}{remainder // 3600:02}:{remainder % 3600 // 60:02}:{remainder % 60:02}"


def build_record(
    job,
    state="FAILED",
    *,
    user="nobody-here",
    name="train",
    reason=None,
    exit=None,
    derived="0:0",
    array=None,
    restarts=0,
    submitted=SUBMIT_TIME,
    run_time=60,
    limit=3600,
    node="n1",
    account="lab",
    partition="main",
    tres="cpu=1,mem=4G,node=1",
    script=None,
    log=None,
    batch=True,
    dependency="(null)",
    comment=None,
    mail=None,
    more="",
):
    """Builds one record of `scontrol show job -d`. `array` is (array id, task); `mail` is (MailUser, MailType)."""
    default_reason, default_exit = DEFAULT_REASON_AND_EXIT.get(state, ("None", "0:0"))
    is_pending = state == "PENDING"
    run_time, log = 0 if is_pending else run_time, log or f"/scratch/lab/slurm-{job}.out"
    end = submitted + timedelta(seconds=run_time if state in TERMINAL_STATES else limit)
    lines = [
        f"JobId={job} {f'ArrayJobId={array[0]} ArrayTaskId={array[1]} ' if array else ''}JobName={name}",
        f"UserId={user}(4242) GroupId=lab(4242) MCS_label=N/A",
        f"Priority=1 Nice=0 Account={account} QOS=normal",
        f"JobState={state} Reason={reason or default_reason} Dependency={dependency}",
        f"Requeue=1 Restarts={restarts} BatchFlag={int(batch)} Reboot=0 ExitCode={exit or default_exit}",
        f"DerivedExitCode={derived}",
        f"RunTime={format_duration(run_time)} TimeLimit={format_duration(limit)} TimeMin=N/A",
        f"SubmitTime={format_timestamp(submitted)} EligibleTime={format_timestamp(submitted)}",
        "StartTime=Unknown EndTime=Unknown"
        if is_pending
        else f"StartTime={format_timestamp(submitted)} EndTime={format_timestamp(end)}",
        f"Partition={partition} AllocNode:Sid=login1:1",
        f"NodeList={'' if is_pending else node}",
        f"ReqTRES={tres}",
        f"AllocTRES={'(null)' if is_pending else tres}",
        f"Command={script or f'/scratch/lab/{job}.sh'}",
        "WorkDir=/scratch/lab",
        comment and f"Comment={comment} ",
        batch and f"StdErr={log}\n   StdIn=/dev/null\n   StdOut={log}",
        more,
        mail and f"MailUser={mail[0]} MailType={mail[1]}",
    ]
    return "\n   ".join(filter(None, lines)) + "\n\n"


def build_header(job, after=120, submitted=SUBMIT_TIME, memory=None):
    """Builds the header of a capture taken `after` seconds after `submitted`."""
    capture_time = (submitted + timedelta(seconds=after)).strftime("%a %b %e %H:%M:%S UTC %Y")
    usage = f"MaxRAM={memory}\nMaxVMSize=0G\n\n" if memory else ""
    return f"Test cluster\n\nJOB DETAILS FOR JOB {job}\n\ncaptured {capture_time}\n\n{usage}"


def build_capture(job, state="FAILED", *, after=None, memory=None, **fields):
    """Builds a complete capture. Defaults: state FAILED, exit code 127 and a nonexistent user."""
    after = fields.get("run_time", 60) if after is None else after
    return build_header(job, after, fields.get("submitted", SUBMIT_TIME), memory) + build_record(job, state, **fields)
