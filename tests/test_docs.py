"""Runs the code in the README and in the core pages. The other pages are run beside their subjects' tests."""

import os
import subprocess

import pytest

from tests.support import internals
from tests.support.docs import blocks, python_blocks
from tests.support.jobs import recorded
from tests.support.processes import wait_for

PAGES = [
    "README.md",
    *(f"docs/{name}.md" for name in ("guard", "options", "state", "slurm", "signals")),
]


@pytest.mark.parametrize("page", PAGES)
def test_the_code_runs(sandbox, page):
    for number, code in enumerate(python_blocks(page)):
        script = sandbox.folder / f"block{number}.py"
        script.write_text(code)
        process = sandbox.python(script)
        assert process.wait() == 0, process.output


def test_the_scenario_in_the_contributors_guide_passes(job):
    (code,), names = python_blocks("docs/contributing.md"), {}
    exec(code, names)
    names["test_a_failure_after_a_stop_costs_no_work"](job)


def warn_in_step_6(guard):
    if guard.steps == 5:
        subprocess.run(["scancel", "--signal=USR2", os.environ["SLURM_JOB_ID"]], check=True, timeout=60)
        wait_for(lambda: internals.stop_was_asked(guard))


def test_the_readmes_job_is_requeued_and_resumes(slurm):
    (code,) = python_blocks("README.md")
    warned = code.replace("guard.step()", "warn_in_step_6(guard); guard.step()")
    (slurm.folder / "train.py").write_text(f"from {__name__} import warn_in_step_6\n{warned}")
    script = next(block for block in blocks("README.md", "bash") if "#SBATCH" in block)
    job = slurm.sbatch(script, env={"TESTS_LAZY_GC": ""})  # Python as users have it.
    assert (job.wait(), job.restarts) == ("COMPLETED", 1), job.output
    assert recorded(slurm.folder, "resume", "step") == [0, 6]
