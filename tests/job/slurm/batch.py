"""The tests' training job as a batch job on the real Slurm."""

import math

from tests.support import internals
from tests.support.events import encode, hang, hold, say
from tests.support.jobs import TRAIN, at, recorded, results, undisturbed
from tests.support.processes import free_port, warm_tasks

PLAIN, SUPERVISED = 'srun python "$@"', 'srun preempt run -- python "$@"'
WARM_SUPERVISED = """srun preempt run -- sh -c 'SLURM_TASK_PID=$$ exec python "$@"' sh "$@" """
"""With `warm_tasks()`. The supervisor's child is then a stand-in, so this is unfit for tests of signals."""
HEAD = "#SBATCH --open-mode=append\nexport MASTER_ADDR=127.0.0.1\n"
HOLD = at(3, hold)


def submit(slurm, *events, line=PLAIN, nodes=2, sbatch=(), env=None, cold=False, **spec):
    warm = {} if cold or ("preempt run" in line and line != WARM_SUPERVISED) else warm_tasks()
    return slurm.sbatch(
        HEAD + line + "\n",
        TRAIN,
        encode(*events, **spec),
        options=[*([f"--nodes={nodes}"] if nodes else []), *sbatch],
        env={"MASTER_PORT": free_port(), **warm, **(env or {})},
    )


def holding(slurm, *events, nodes=2, **how):
    job = submit(slurm, HOLD, *events, nodes=nodes, **how)
    job.wait_for_output("holding", count=nodes)
    return job


def resumes(slurm):
    """The step that each attempt started from."""
    return _before_an_extra_start(slurm, "resume", "step")


def endings(slurm, *fields):
    return _before_an_extra_start(slurm, "end", *fields)


def _before_an_extra_start(slurm, kind, *fields):
    until = min(slurm.extra_starts(), default=math.inf)
    count = sum(moment < until for moment in recorded(slurm.folder, kind, "at"))
    return recorded(slurm.folder, kind, *fields)[:count]


def finishes_exactly(slurm, job, *, restarts=1, size=2, **spec):
    assert job.wait() == "COMPLETED", job.output
    assert job.restarts == restarts, job.output
    assert results(slurm.folder) == undisturbed(size, **spec)
    assert "Traceback" not in job.output


def stays_in_the_first_start(me):
    """Long work outside the guard."""
    if not internals.restarts():
        say("working")
        hang(me)
