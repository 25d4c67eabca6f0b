"""A hook that calls `set_epoch` gets the order that it would get with no callback."""

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from preempt import Preempted
from preempt.integrations.lightning import PreemptCallback
from tests.data.test_set_epoch import Seeded
from tests.integrations.lightning.train import pl

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = dict.fromkeys(
    ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
)


class Model(pl.LightningModule):
    def __init__(self, part, value, on_batch):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.part, self.value, self.on_batch = part, value, on_batch

    def on_train_epoch_start(self):
        self.part.set_epoch(self.value(self))

    def training_step(self, batch):
        self.on_batch(batch.tolist())
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(kind, workers, value, on_batch, callbacks):
    options = {"num_workers": 1, "multiprocessing_context": "fork"} if workers else {}
    if kind == "sampler":
        part = DistributedSampler(range(4), 1, 0)
        loader = DataLoader(range(4), 2, sampler=part, **options)
    else:
        part = Seeded()
        loader = DataLoader(part, 2, **options)
    pl.Trainer(max_epochs=3, callbacks=callbacks, **QUIET).fit(Model(part, value, on_batch), loader)


@pytest.mark.parametrize(
    ("kind", "workers", "value"),
    [
        ("sampler", 0, lambda model: 100 + model.global_step),
        ("sampler", 1, lambda model: 7),
        ("stream", 0, lambda model: 5 + model.current_epoch // 2),
    ],
)
def test_a_hooks_value_is_kept_over_a_stop_at_every_step(kind, workers, value, tmp_path):
    expected, seen, stops = [], [], 0
    fit(kind, workers, value, expected.append, [])

    def note_and_stop(batch):
        seen.append(batch)
        callback.guard.request_stop()

    while stops < 10:
        callback = PreemptCallback(dir=tmp_path / "run")
        try:
            fit(kind, workers, value, note_and_stop, [callback])
            break
        except Preempted:
            stops += 1
    assert seen == expected
    assert stops >= 5
