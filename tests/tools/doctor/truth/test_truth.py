"""The doctor's verdict on a script, before and after its edits, against what the real Slurm does to it."""

import re

import pytest

from tests.support.processes import fork_server
from tests.tools.doctor.truth import grid
from tests.tools.doctor.truth.shapes import SHAPES

SAMPLE = ("no srun", "wrapper that stays", "trap requeues on TERM", "no srun, two nodes")


def contradictions(diagnosis, event, fate, shape):
    """What the doctor has said of this event, or left unsaid, that is not so."""
    for key in ("saves", "comes_back"):
        if (said := diagnosis.outcomes[event][key]) not in (None, getattr(fate, key)):
            yield f"it said {key}={said}"
    if is_called_safe(diagnosis) and not is_sound(event, fate):
        yield "it called a loss safe"
    if event == "scancel" and fate.comes_back and diagnosis.report["followed"]:
        yield "it did not name what undoes scancel"
    if fate.ranks != {shape.ranks}:
        yield f"the job has not {shape.ranks} ranks"


def is_called_safe(diagnosis):
    return diagnosis.report["ok"] and diagnosis.report["followed"]


def is_sound(event, fate):
    return fate.saves and (event == "scancel" or (fate.comes_back and fate.resumes))


def check_against_slurm(slurm, doctor, monkeypatch, names, event, partition):
    for name, value in {"SLURM_CONF": slurm.env["SLURM_CONF"], **grid.OPTIONS}.items():
        monkeypatch.setenv(name, value)
    grid.furnish(slurm.folder)
    fork_server()  # It imports torch while the doctor reads.
    said = {}
    for name in names:
        said[name, "before"] = before = doctor(grid.script_of(SHAPES[name], event, partition))
        said[name, "after"] = doctor(before.mended())
    trials = {}  # By the script's text, since edits make many shapes the same.
    for (name, when), diagnosis in said.items():
        folder = slurm.folder / re.sub(r"\W+", "-", f"{name} {when}")
        if diagnosis.text not in trials:
            trials[diagnosis.text] = grid.Trial(slurm, folder, diagnosis.text, SHAPES[name].ranks)
    grid.undergo(slurm, trials.values(), event, partition)
    fates = {text: trial.fate for text, trial in trials.items()}
    (slurm.folder / "over").touch()  # Ends a training that Slurm has lost track of.

    wrong = {}
    for (name, when), diagnosis in said.items():
        fate, outcome = fates[diagnosis.text], diagnosis.outcomes[event]
        print(f"{name}, {when}: said {outcome['saves']}, {outcome['comes_back']}; {fate}")
        found = list(contradictions(diagnosis, event, fate, SHAPES[name]))
        if when == "after" and is_called_safe(diagnosis) != SHAPES[name].can_be_mended:
            found.append(f"its verdict after the edits is {diagnosis.found}")
        if when == "after" and not SHAPES[name].can_be_mended and diagnosis.text != said[name, "before"].text:
            found.append("it edited a script that it cannot mend")
        if found:
            wrong[name, when] = f"{', '.join(found)}: {fate}\n{diagnosis.text}{outcome['text']}"
    assert not wrong, "\n\n".join(f"{key}: {text}" for key, text in wrong.items())
    unsure = [
        name for (name, when), one in said.items() if when == "after" and not one.outcomes[event]["saves"]
    ]
    assert unsure == [name for name in names if not SHAPES[name].can_be_mended]


@pytest.mark.slurm(proctrack="pgid", kill_wait_s=30, extra_conf=grid.PARTITIONS)
def test_a_sample_of_verdicts_is_what_happens(slurm, doctor, monkeypatch):
    check_against_slurm(slurm, doctor, monkeypatch, SAMPLE, "scancel", "gentle")


@pytest.mark.soak
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("half", [0, 1])  # All at once would keep two cores from saving in time.
@pytest.mark.slurm(kill_wait_s=40, extra_conf=grid.PARTITIONS)
@pytest.mark.parametrize(
    ("slurm", "event", "partition"),
    [
        pytest.param({"proctrack": tracker}, event, partition, id=f"{event}-{partition}-{tracker}")
        for event, partition, tracker in [
            ("time_limit", "gentle", "pgid"),
            ("scancel", "gentle", "pgid"),
            ("preemption", "gentle", "pgid"),
            ("preemption", "abrupt", "linuxproc"),
        ]
    ],
    indirect=["slurm"],
)
def test_every_verdict_is_what_happens(slurm, doctor, monkeypatch, event, partition, half):
    check_against_slurm(slurm, doctor, monkeypatch, list(SHAPES)[half::2], event, partition)
