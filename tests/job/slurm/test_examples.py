"""The sbatch examples, as users submit them: really preempted, and then compared with an undisturbed run."""

import re

import pytest

from tests.job.slurm.batch import resumes
from tests.support.jobs import recorded
from tests.support.processes import PACED, ROOT, free_port

EXAMPLES = ROOT / "slurm_examples"


def weights(output):
    (found,) = set(re.findall(r"^weights (\w+)$", output, re.MULTILINE))
    return found


@pytest.mark.parametrize(
    ("example", "size", "slurm"),
    [("ddp", 2, {}), ("torchrun", 4, {}), ("container", 2, {"proctrack": "pgid"})],
    indirect=["slurm"],
)
@pytest.mark.soak
def test_an_example_survives_preemption(slurm, sandbox, example, size):
    (slurm.folder / "slurm_examples").symlink_to(EXAMPLES)
    env = {**PACED, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    job = slurm.sbatch(EXAMPLES / f"{example}.sbatch", "--epochs=8", env=env)
    job.wait_for_output("epoch 0:")
    job.preempt()
    assert (job.wait(), job.restarts, len(slurm.requeues())) == ("COMPLETED", 1, 1), job.output
    (stopped_at,) = recorded(slurm.folder, "stop", "step")
    assert resumes(slurm) == [0, stopped_at] and "Traceback" not in job.output
    calm = sandbox.ranks(EXAMPLES / "train.py", "--epochs=8", "--pause=0", size=size)
    assert calm.wait() == [0] * size
    assert weights(job.output) == weights(calm.output)
