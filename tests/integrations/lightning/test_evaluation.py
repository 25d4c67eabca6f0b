"""`validate`, `test` and `predict` stop at their next batch, and run again."""

from pathlib import Path

import pytest
import torch

from preempt.integrations.lightning import PreemptCallback
from tests.integrations.lightning.conftest import PRELOAD
from tests.integrations.lightning.train import pl
from tests.support import internals
from tests.support.events import send
from tests.support.processes import calling, wait_for, warm_tasks


def evaluate(method, size):
    class Model(pl.LightningModule):
        def test_step(self, _batch, index):
            Path(f"batch-{internals.restarts()}-{self.global_rank}-{index}").touch()
            if index == 2 and not internals.restarts():
                if self.global_rank == size - 1:
                    send("USR2")
                else:
                    wait_for(Path("left").exists)

        validation_step = predict_step = test_step

    ranks = {"strategy": "ddp", "devices": size} if size > 1 else {}
    trainer = pl.Trainer(callbacks=[PreemptCallback()], logger=False, accelerator="cpu", **ranks)
    try:
        getattr(trainer, method)(Model(), torch.utils.data.DataLoader(range(6 * size)))
    finally:
        Path("left").touch()


@pytest.mark.parametrize("method", ["validate", "test", "predict"])
def test_a_stop_ends_it_at_the_next_batch(sandbox, method):
    process = sandbox.call(evaluate, method, 1, preload=PRELOAD)
    assert process.wait() == 75 and "Traceback" not in process.output, process.output
    assert len(list(sandbox.folder.glob("batch-*"))) == 3


def test_one_ranks_signal_stops_the_other(sandbox):
    ranks = sandbox.ranks(*calling(evaluate, "test", 2), preload=PRELOAD)
    assert ranks.wait() == [75, 75] and "Traceback" not in ranks.output, ranks.output


@pytest.mark.parametrize(("option", "batches"), [("--requeue", [3, 6]), ("--no-requeue", [6, 0])])
def test_the_job_comes_back_to_complete_it_or_else_goes_on(slurm, option, batches):
    job = slurm.sbatch(
        f'#SBATCH {option} --open-mode=append\nsrun python "$@"\n',
        *calling(evaluate, "test", 1),
        env=warm_tasks(PRELOAD),
    )
    assert (job.wait(), job.restarts) == ("COMPLETED", option == "--requeue"), job.output
    assert [len(list(slurm.folder.glob(f"batch-{start}-*"))) for start in (0, 1)] == batches
