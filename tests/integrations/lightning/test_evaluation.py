"""`validate`, `test` and `predict` have no guard, so a job that is preempted in them does them again."""

from pathlib import Path

import pytest
import torch

from preempt.integrations.lightning import PreemptCallback
from tests.integrations.lightning.conftest import PRELOAD
from tests.integrations.lightning.train import pl
from tests.job.slurm.batch import HEAD, PLAIN, stays_in_the_first_start
from tests.support import internals
from tests.support.events import send
from tests.support.processes import calling, warm_tasks


def evaluate(event):
    class Model(pl.LightningModule):
        def test_step(self, _batch, index):
            Path(f"batch-{internals.restarts()}-{index}").touch()
            if index == 2:
                send("USR2") if event == "warning" else stays_in_the_first_start(None)

    trainer = pl.Trainer(callbacks=[PreemptCallback()], logger=False, accelerator="cpu")
    trainer.test(Model(), torch.utils.data.DataLoader(range(6)))


@pytest.mark.parametrize(("event", "batches"), [("preemption", [3, 6]), ("warning", [6, 0])])
def test_it_goes_on_after_a_warning_and_is_done_again_after_a_preemption(slurm, event, batches):
    options, env = ["--partition=cancel"], warm_tasks(PRELOAD)
    job = slurm.sbatch(f"{HEAD}{PLAIN}\n", *calling(evaluate, event), options=options, env=env)
    if event == "preemption":
        job.wait_for_output("working")
        job.preempt()
    assert (job.wait(), job.restarts) == ("COMPLETED", event == "preemption"), job.output
    assert [len(list(slurm.folder.glob(f"batch-{start}-*"))) for start in (0, 1)] == batches
