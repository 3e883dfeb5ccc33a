"""The expected events of each scenario that was recorded on a real Slurm."""

import tomllib

import pytest

from support.snapshots import FIXTURES, assert_snapshot

SCENARIOS = tomllib.loads((FIXTURES / "scenarios.toml").read_text())


@pytest.fixture(autouse=True)
def configure_installation(installation):
    # Otherwise the text would depend on which of the recorded users this machine has.
    installation.configure(logs={"read": False})


def get_recording_path(name):
    return FIXTURES / "scenarios" / f"{name}.txt"


def format_events(events):
    def format_event(event):
        task, diagnosis = event["job"]["array_task_id"], event["diagnosis"]
        return f"{f'{task}:' if task else ''}{event['event']}{'/' + diagnosis['cause'] if diagnosis else ''}"

    return " ".join(map(format_event, events))


def test_every_recording_has_expected_events():
    assert {path.stem for path in (FIXTURES / "scenarios").iterdir()} == set(SCENARIOS)


@pytest.mark.parametrize("name", SCENARIOS)
def test_repeated_replay_emits_each_event_once(installation, name):
    description, expected = SCENARIOS[name]
    result = installation.run("replay", get_recording_path(name))
    events = installation.run_json("replay", get_recording_path(name), get_recording_path(name))
    assert format_events(events) == expected, description
    assert len({event["id"] for event in events}) == len(events)
    assert result.stderr == ""


def test_diagnosis_texts_match_snapshot(installation):
    """The snapshot has the summary, hint and advice of each distinct diagnosis."""
    seen, messages = set(), []
    for name in SCENARIOS:
        for event in installation.run_json("replay", get_recording_path(name)):
            diagnosis = event["diagnosis"]
            if diagnosis and (summary_key := "".join(filter(str.isalpha, diagnosis["summary"]))) not in seen:
                seen.add(summary_key)
                advice = [item["text"] for item in event["advice"]]
                messages.append("\n".join([f"# {name}", diagnosis["summary"], diagnosis["hint"], *advice, ""]))
    assert_snapshot("scenarios", "\n".join(messages))


@pytest.mark.parametrize(
    ("name", "job_name"),
    [
        ("name-fake-state", "x JobState=FAILED Reason=OutOfMemory ExitCode=1:0"),
        ("name-markup", '<!channel> @all <b>&"a|b"</b> `x`'),
        ("name-newline", "first\nsecond"),
        ("name-spaces-equals", "my run lr=0.1  bs=32"),
        ("name-unicode", "données-模型-🚀"),
    ],
)
def test_job_name_is_preserved(installation, name, job_name):
    assert {event["job"]["name"] for event in installation.run_json("replay", get_recording_path(name))} == {job_name}


def test_forged_capture_in_comment_emits_no_other_job(installation):
    assert {event["job"]["id"] for event in installation.run_json("replay", get_recording_path("comment-newline"))} == {
        "85"
    }


def test_scrontab_run_takes_exit_code_from_next_record(installation):
    job = installation.run_json("replay", get_recording_path("scrontab"))[-1]["job"]
    assert (job["state"], job["exit_code"], job["run_time_s"]) == ("FAILED", 3, 3)
