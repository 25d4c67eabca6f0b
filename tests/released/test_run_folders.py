"""A whole run folder that a release left: its record, identity, lock and markers.

Slurm's job 1 was warned at step 8 and requeued (`stopped`), and then ran on to step 18 (`finished`).
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.released import queued
from tests.support.processes import ROOT

FIXTURES = Path(__file__).with_name("fixtures")
RELEASES = sorted(path.name for path in FIXTURES.glob("format-*"))


@pytest.fixture(params=RELEASES)
def expected(request, sandbox):
    """Copies both folders into the sandbox."""
    shutil.copytree(FIXTURES / request.param / "run_folders", sandbox.folder, dirs_exist_ok=True)
    return json.loads((sandbox.folder / "expected.json").read_text())


def status(sandbox, folder):
    command = sandbox.start("python", "-m", "preempt", "status", "--json", folder)
    assert command.wait() == 0, command.output
    (run,) = json.loads(command.output)["runs"]
    return run


def train(sandbox, folder, epochs, **env):
    """Returns how the attempt began, and the notes of the whole run."""
    attempt = sandbox.python(queued.__file__, "train", epochs, env={"PREEMPT_DIR": folder, **env})
    assert attempt.wait() == 0, attempt.output
    start = json.loads((sandbox.folder / "attempts.jsonl").read_text())
    assert start["source"] == str(ROOT / "preempt")
    return start, json.loads((sandbox.folder / "notes.json").read_text())


def only_keys_of(expected, found):
    """`found`, without the keys that later versions have added."""
    if isinstance(expected, dict):
        return {key: only_keys_of(expected[key], found[key]) for key in expected}
    if isinstance(expected, list):
        return [only_keys_of(*pair) for pair in zip(expected, found, strict=True)]
    return found


@pytest.mark.parametrize("folder", ["stopped", "finished"])
def test_status_reads_it_as_the_release_did(sandbox, expected, folder):
    (then,) = expected[folder]["runs"]
    del then["dir"]
    assert only_keys_of(then, status(sandbox, folder)) == then


@pytest.mark.parametrize(("folder", "step", "attempts"), [("stopped", 8, 2), ("finished", 18, 3)])
def test_a_new_job_trains_on_in_it(sandbox, expected, folder, step, attempts):
    start, notes = train(sandbox, folder, 4)
    assert (start["step"], start["finished"]) == (step, False)
    assert start["run_id"] == expected[folder]["runs"][0]["run_id"]
    assert notes == expected["four epochs undisturbed"]
    assert [each["number"] for each in status(sandbox, folder)["attempts"]] == list(range(attempts))


@pytest.mark.parametrize(
    ("expected", "epochs"),
    # Release 0.1 did not store the number of epochs, so a higher one does not look like another training.
    [("format-1", 4), *((release, 3) for release in RELEASES)],
    indirect=["expected"],
)
def test_the_job_that_finished_it_trains_no_more_if_slurm_starts_it_again(sandbox, expected, epochs):
    start, notes = train(sandbox, "finished", epochs, SLURM_JOB_ID=1, SLURM_RESTART_COUNT=2)
    assert (start["step"], start["finished"]) == (18, True)
    assert notes == expected["four epochs undisturbed"][:18]


@pytest.mark.parametrize("expected", RELEASES[1:], indirect=True)
def test_the_job_that_finished_it_is_refused_if_it_comes_back_with_more_epochs(sandbox, expected):
    env = {"PREEMPT_DIR": "finished", "SLURM_JOB_ID": 1, "SLURM_RESTART_COUNT": 2}
    attempt = sandbox.python(queued.__file__, "train", 4, env=env)
    assert attempt.wait() == 1, attempt.output
    assert "the number of epochs was 3 and is 4 now" in attempt.output
