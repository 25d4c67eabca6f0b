"""Runs that a release stopped in mid-epoch go on, with the same samples and draws, in every later one.

`python -m tests.released.test_resume FOLDER` writes today's. A change to what the loops save gets a new
folder under `fixtures/`. The older ones never change. `test_trainings.py` has the other kinds of loop.
"""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

import lightning
import pytest
import torch

import preempt
from preempt.integrations.lightning import PreemptCallback

pytestmark = pytest.mark.filterwarnings("ignore")
FIXTURES = Path(__file__).with_name("fixtures")
STOP = 6


def loader():
    torch.manual_seed(0)
    return torch.utils.data.DataLoader(range(8), batch_size=2, shuffle=True)


def draws(batch):
    """Whole numbers, which are the same on every processor."""
    return batch.tolist(), torch.randint(1000, ()).item()


def with_the_guard(folder, seen, stop_at=None):
    batches = loader()
    with preempt.Guard(dir=folder) as guard:
        guard.resume()
        for _ in guard.epochs(3):
            for batch in guard.batches(batches):
                seen.append(draws(batch))
                if len(seen) == stop_at:
                    guard.request_stop()
                guard.step()


def with_lightning(folder, seen, stop_at=None):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch, _index):
            seen.append(draws(batch))
            if len(seen) == stop_at:
                callback.guard.request_stop()
            return self.weight * batch.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    callback = PreemptCallback(dir=folder)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(accelerator="cpu", max_epochs=3, callbacks=[callback], **quiet).fit(Module(), loader())


TRAININGS = {"guard": with_the_guard, "lightning": with_lightning}


@pytest.mark.parametrize("kind", TRAININGS)
@pytest.mark.parametrize("release", sorted(path.name for path in FIXTURES.glob("*/") if path.is_dir()))
def test_a_stopped_run_goes_on(release, kind, tmp_path):
    whole, rest = [], []
    TRAININGS[kind](tmp_path / "calm", whole)
    TRAININGS[kind](shutil.copytree(FIXTURES / release / kind, tmp_path / "stopped"), rest)
    assert rest == whole[STOP:] != []


if __name__ == "__main__":
    for kind, train in TRAININGS.items():
        with tempfile.TemporaryDirectory() as scratch:
            with contextlib.suppress(preempt.Preempted):
                train(scratch, [], STOP)
            shutil.copytree(f"{scratch}/step-{STOP}", Path(sys.argv[1], kind, f"step-{STOP}"))
