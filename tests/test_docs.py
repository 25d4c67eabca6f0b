"""Runs the code in the README and in the core pages. The other pages are run beside their subjects' tests."""

import pytest

from tests.support.docs import blocks, python_blocks

PAGES = [
    "README.md",
    *(f"docs/{name}.md" for name in ("guard", "options", "launchers", "failures", "signals")),
]


@pytest.mark.parametrize("page", PAGES)
def test_the_code_runs(sandbox, page):
    for number, code in enumerate(python_blocks(page)):
        script = sandbox.folder / f"block{number}.py"
        script.write_text(code)
        process = sandbox.python(script)
        assert process.wait() == 0, process.output


def test_the_readmes_job_is_requeued_and_resumes(slurm):
    (code,) = python_blocks("README.md")
    warn = "guard.steps == 5 and os.system(f\"scancel --signal=USR2 {os.environ['SLURM_JOB_ID']}\")"
    wait = "guard.steps == 5 and [time.sleep(0.01) for _ in range(3000) if not guard._life.attempt.stops]"
    warned = code.replace("guard.step()", f"{warn}; {wait}; guard.step()")
    (slurm.folder / "train.py").write_text(f"import os, time\n{warned}")
    job = slurm.sbatch(next(block for block in blocks("README.md", "bash") if "#SBATCH" in block))
    assert (job.wait(), job.restarts) == ("COMPLETED", 1), job.output
    assert "resumed at step 6" in job.output
