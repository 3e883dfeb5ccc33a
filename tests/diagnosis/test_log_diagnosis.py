"""`why --log`: error blocks, advice that depends on captured values, timeouts and the search of large logs."""

import pytest

from support.host import CURRENT_USER
from support.installation import run_watch_once
from support.records import build_capture

TIME_LIMIT = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2025-01-01T10:10:00 DUE TO TIME LIMIT ***\n"
PYTHON_TRACEBACK = """\
Traceback (most recent call last):
  File "/home/ada/train.py", line 20, in <module>
    main()
  File "/home/ada/model.py", line 6, in build
    rate = config["dropout"]
  File "/env/lib/python3.12/site-packages/box/box.py", line 90, in __getitem__
    return self.items[key]
KeyError: 'dropout'
"""


@pytest.fixture
def explain_logs(installation, tmp_path):
    """Returns the JSON of `why --log` for one log per argument."""

    def run_why(*texts, state="FAILED", exit_code="1:0"):
        arguments = []
        for index, text in enumerate(texts):
            (tmp_path / f"{index}.log").write_text(text)
            arguments += ["--log", str(tmp_path / f"{index}.log")]
        return installation.run_json("why", *arguments, "--state", state, "--exit", exit_code)[0]

    return run_why


def add_rank_label(text, rank):
    return [f"[rank{rank}]: {line}\n" for line in text.splitlines()]


def test_masking_keeps_ordinary_parameters_and_hides_secrets(explain_logs):
    line = "ValueError: token=True, --max_token MAX_TOKEN, full_key: TUNE, password="
    assert explain_logs(line + "hunter2\n")["diagnosis"]["evidence"]["text"] == line + "***"


def test_headline_has_the_message_and_the_deepest_user_frame(explain_logs):
    diagnosis = explain_logs(PYTHON_TRACEBACK)["diagnosis"]
    assert diagnosis["summary"] == "It stopped with `KeyError: 'dropout'` at `model.py:6`."
    assert diagnosis["location"] == {"file": "/home/ada/model.py", "line": 6}
    assert diagnosis["findings"] == [
        {"kind": "source", "text": 'Line 6 of `/home/ada/model.py` is `rate = config["dropout"]`.'}
    ]


def test_interleaved_ranks_do_not_mix_their_frames(explain_logs):
    other = PYTHON_TRACEBACK.replace("model.py", "peer.py").replace("KeyError: 'dropout'", "EOFError")
    pairs = zip(add_rank_label(PYTHON_TRACEBACK, 1), add_rank_label(other, 0), strict=True)
    assert explain_logs("".join(map("".join, pairs)))["diagnosis"]["location"]["file"] == "/home/ada/model.py"


@pytest.mark.parametrize(
    ("text", "message", "file", "line"),
    [
        (
            "ERROR: LoadError: UndefVarError: x not defined\nStacktrace:\n [1] getindex(a::Int64)\n"
            "   @ Base ./array.jl:9\n [2] fit()\n   @ Main ~/fit.jl:12\n",
            "UndefVarError: x not defined",
            "~/fit.jl",
            12,
        ),
        (
            'Exception in thread "main" java.lang.IllegalStateException: no cells\n'
            "\tat java.base/java.util.List.get(List.java:4)\n\tat lab.Grid.build(Grid.java:31)\n",
            "IllegalStateException: no cells",
            "Grid.java",
            31,
        ),
        ("Error using horzcat\nThe sizes differ.\n\nError in stack (line 8)\n", "The sizes differ", "stack", 8),
        ("No sequences were read at count.pl line 30.\n", "No sequences were read", "count.pl", 30),
        (
            "At line 14 of file grid.f90\nFortran runtime error: Index '11' of array 'a' above upper bound of 10\n",
            "above upper bound of 10",
            "grid.f90",
            14,
        ),
        ("grid.cpp:12:5: error: 'n' was not declared in this scope\n", "'n' was not declared", "grid.cpp", 12),
        ("Error in fit(x) (from fit.R#7) : too few groups\nExecution halted\n", "too few groups", "fit.R", 7),
    ],
)
def test_each_language_gives_its_message_and_location(explain_logs, text, message, file, line):
    diagnosis = explain_logs(text)["diagnosis"]
    assert message in diagnosis["summary"]
    assert diagnosis["location"] == {"file": file, "line": line}


@pytest.mark.parametrize(
    "text",
    [
        "|     ERROR: the cell is too   |\n|     thin for this cutoff     |\n|       |\n",
        "Fatal error:\nWith the settings in this run input file, we see the cell is too\nthin for this cutoff\n\nSee\n",
        " * [ABORT]            *\n *  \\___/   the cell is too   *\n *    |   thin for this cutoff  *\n",
    ],
)
def test_wrapped_message_is_joined(explain_logs, text):
    assert "the cell is too thin for this cutoff`" in explain_logs(text)["diagnosis"]["summary"]


def test_path_is_captured_as_a_whole_token(explain_logs):
    diagnosis = explain_logs("Error: could not open file 'my reads.fq' for reading: No such file or directory\n")[
        "diagnosis"
    ]
    assert diagnosis["summary"] == "`my reads.fq` does not exist."
    assert diagnosis["commands"] == ["ls -ld 'my reads.fq'"]


def test_command_arguments_are_quoted(explain_logs):
    error = "FileNotFoundError: [Errno 2] No such file or directory: '{}'\n"
    assert explain_logs(error.format("a;b.txt"))["diagnosis"]["commands"] == ["ls -ld 'a;b.txt'"]
    assert explain_logs(error.format("-R.txt"))["diagnosis"]["commands"] == []


def test_gpu_advice_depends_on_who_holds_the_memory(explain_logs):
    error = (
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of "
        "40.00 GiB of which 1.00 GiB is free. Of the allocated memory {} GiB is allocated by PyTorch.\n"
    )
    assert "smaller batch" in explain_logs(error.format("38.00"))["diagnosis"]["hint"]
    shared = explain_logs(error.format("3.00"))["diagnosis"]
    assert "other processes" in shared["summary"] and "batch" not in shared["hint"]


def test_stdout_and_stderr_are_weighed_together(explain_logs):
    diagnosis = explain_logs("MPI_ABORT was invoked on rank 0\n", "ERROR: Lost atoms: original 9 current 8\n")[
        "diagnosis"
    ]
    assert diagnosis["cause"] == "numerical-error" and diagnosis["evidence"]["path"].endswith("1.log")


def test_failure_without_a_known_error_quotes_the_last_output(explain_logs):
    diagnosis = explain_logs("reading\nonly 2 samples remain\n")["diagnosis"]
    assert (diagnosis["cause"], diagnosis["evidence"]["text"]) == ("unknown", "only 2 samples remain")


def test_completed_job_with_an_inconclusive_error_has_no_cause(explain_logs):
    result = explain_logs("ERROR: sample 7 is odd\n" + "sample done\n" * 50, state="COMPLETED", exit_code="0:0")
    assert result["diagnosis"] is None
    assert result["log_error"]["text"] == "ERROR: sample 7 is odd"
    assert [advice["kind"] for advice in result["advice"]] == ["log"]


def test_timeout_is_estimated_from_a_progress_bar(explain_logs):
    result = explain_logs(
        " 25%|##  | 250/1000 [1:00:00<3:00:00, 14.4s/it]" + TIME_LIMIT, state="TIMEOUT", exit_code="0:0"
    )
    assert "`--time=05:00:00`" in result["diagnosis"]["hint"]


def test_timeout_is_estimated_from_epochs_and_not_from_their_inner_bars(explain_logs):
    bars = "".join(f" {step}0%|#| {step}/10 [00:0{step}<00:05, 1.0it/s]\r" for step in range(1, 10))
    text = "".join(f"Epoch {epoch}/600\n{bars}\n" for epoch in range(1, 61))
    result = explain_logs(text + TIME_LIMIT, state="TIMEOUT", exit_code="0:0")
    assert result["diagnosis"]["findings"][0]["text"] == "The last progress in its log is epoch 60 of 600."
    assert "11.5 times" in result["advice"][0]["text"]


@pytest.mark.parametrize(
    ("text", "expected_option"),
    [
        # A quarter of the epochs took one hour: 4 h, plus 15%, rounded up.
        ("".join(f"Epoch {epoch}/100\n" for epoch in range(1, 26)), "`--time=05:00:00`"),
        # The hour in the record includes 30 min before the bar started, and the bar needs 4 h more.
        (" 11%|#   | 100/900 [30:00<4:00:00, 18.0s/it]", "`--time=06:00:00`"),
    ],
    ids=["epochs", "progress-bar"],
)
def test_timeout_estimate_uses_the_run_time_of_the_job_record(installation, sink, tmp_path, text, expected_option):
    log = tmp_path / "slurm-7.out"
    log.write_text(text + TIME_LIMIT)
    rules = [{"on": ["failed"], "notify": "sink"}]
    installation.configure(logs={"min_uid": 0}, notifier={"sink": sink.settings}, rule=rules)
    run_watch_once(installation, build_capture(7, "TIMEOUT", user=CURRENT_USER, log=log, run_time=3600, limit=3600))
    diagnosis = sink.get_event(7)["diagnosis"]
    assert diagnosis["cause"] == "time-limit"
    assert expected_option in diagnosis["hint"]
    assert [finding["kind"] for finding in diagnosis["findings"]] == ["progress"]


def test_log_that_stopped_long_before_the_limit_is_a_hang(explain_logs):
    text = "".join(f"2025-01-01 06:0{epoch}:00 Epoch {epoch}/600\n" for epoch in range(1, 4))
    result = explain_logs(text + TIME_LIMIT, state="TIMEOUT", exit_code="0:0")
    assert result["diagnosis"]["summary"].startswith("It probably hung")
    assert "--time" not in str(result)


def test_first_ranks_error_is_found_before_megabytes_of_symptoms(explain_logs):
    steps = "step 1 loss 0.5\n" * 20_000
    symptom = PYTHON_TRACEBACK.replace("KeyError: 'dropout'", "RuntimeError: NCCL error: remote process exited")
    symptoms = "".join("".join(add_rank_label(symptom, rank)) * 50 for rank in range(1, 128))
    diagnosis = explain_logs(steps + "".join(add_rank_label(PYTHON_TRACEBACK, 0)) + symptoms)["diagnosis"]
    assert diagnosis["summary"] == "It stopped with `KeyError: 'dropout'` at `model.py:6`."


def test_error_is_found_at_the_end_of_a_very_long_line(explain_logs):
    diagnosis = explain_logs("[===>    ] 10% " * 1_000_000 + "OSError: [Errno 122] Disk quota exceeded\n")["diagnosis"]
    assert diagnosis["cause"] == "disk-full"


def test_completed_job_is_searched_for_an_uncaught_exception(explain_logs):
    text = "step 1 loss 0.5\n" * 20_000 + PYTHON_TRACEBACK + "copied a file to the archive\n" * 50_000
    assert explain_logs(text, state="COMPLETED", exit_code="0:0")["diagnosis"]["location"]["line"] == 6
