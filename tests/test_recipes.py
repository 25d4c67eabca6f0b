"""Stops each script of docs/recipes.md with a real signal, and compares it with an undisturbed run.

tests/tools/doctor/test_scripts.py gives the page's sbatch file to the doctor.
"""

import pytest
import torch

from tests.support.docs import blocks, python_blocks
from tests.support.processes import Sandbox
from tests.test_tutorial import STOPPED, assert_same_weights, block_with, interruptible

PAGE = "docs/recipes.md"
STEP_LOOP, REINFORCEMENT, CROSS_VALIDATION, OUTPUT_FOLDER = python_blocks(PAGE)


def train(sandbox, code, exit_code=0, **env):
    """Run one attempt, and return the lines that the script itself has printed."""
    script = sandbox.folder / "train.py"
    script.write_text(code)
    process = sandbox.python(script, env={"PREEMPT_DIR": "run", **env})
    assert process.wait() == exit_code, process.output
    if exit_code == STOPPED:
        assert f"saved step {env['STOP_IN_STEP']} " in process.output
    return [line for line in process.output.splitlines() if not line.startswith("preempt: ")]


@pytest.mark.parametrize(
    ("code", "stop", "files"),
    [
        pytest.param(STEP_LOOP, {"STOP_IN_STEP": 37}, ["model.pt"], id="step-loop"),
        pytest.param(STEP_LOOP, {"STOP_IN_STEP": 80}, ["model.pt"], id="step-loop-as-it-prints"),
        pytest.param(REINFORCEMENT, {"STOP_IN_STEP": 10}, ["model.pt"], id="rl-before-it-learns"),
        pytest.param(REINFORCEMENT, {"STOP_IN_STEP": 163}, ["model.pt"], id="rl-with-a-full-buffer"),
        pytest.param(
            CROSS_VALIDATION,
            {"STOP_IN_STEP": 13, "STOP_IN_RUN": "fold-1"},
            ["fold-0.pt", "fold-1.pt", "fold-2.pt"],
            id="cross-validation",
        ),
        pytest.param(
            OUTPUT_FOLDER,
            {"STOP_IN_STEP": 19},
            ["run/output/model.pt", "run/output/history.json"],
            id="output-folder",
        ),
    ],
)
def test_a_stopped_recipe_ends_like_an_undisturbed_one(sandbox, code, stop, files):
    # The sandbox also looks for leaked processes in its subfolders.
    undisturbed, stopped = Sandbox(sandbox.folder / "undisturbed"), Sandbox(sandbox.folder / "stopped")
    expected_lines = train(undisturbed, code)

    lines = train(stopped, interruptible(code), STOPPED, **stop)
    lines += train(stopped, interruptible(code))

    assert lines == expected_lines
    for name in files:
        found, expected = stopped.folder / name, undisturbed.folder / name
        if name.endswith(".pt"):
            assert_same_weights(torch.load(found), torch.load(expected))
        else:
            assert found.read_text() == expected.read_text()


def test_the_containers_sbatch_file_differs_from_the_tutorials_only_in_its_last_line():
    (script,) = blocks(PAGE, "bash")
    assert script.splitlines()[:-1] == block_with("#SBATCH").splitlines()[:-1]
