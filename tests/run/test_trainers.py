"""Both callbacks tell their trainings apart, and refuse the run of another."""

import contextlib
import itertools
from pathlib import Path

import lightning
import pytest
import torch

from preempt import Preempted, PreemptError
from preempt.integrations.lightning import PreemptCallback
from tests.run.starts import stop_once

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def fit(seed, lr=0.1, stop_at=None, x=1.0, **options):
    callback = PreemptCallback(**options)

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            stop_once(callback.guard, stop_at)
            return self.layer(batch).square().sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr)

    torch.manual_seed(seed)
    model = Model()
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = lightning.Trainer(max_epochs=2, callbacks=[callback], **quiet)
    trainer.fit(model, torch.utils.data.DataLoader(torch.full((2, 2), x)))
    return model.layer.weight.tolist()


def train(seed, lr=0.1, stop_at=None, x=1.0, **options):
    transformers = pytest.importorskip("transformers", reason="needs transformers, and so Python 3.11")
    from preempt.integrations.transformers import PreemptCallback

    callback = PreemptCallback(**options)

    class Model(torch.nn.Linear):
        def forward(self, x):
            stop_once(callback.guard, stop_at)
            return {"loss": super().forward(x).square().sum()}

    torch.manual_seed(seed)
    model = Model(2, 1)
    arguments = transformers.TrainingArguments(
        "output",
        max_steps=4,
        learning_rate=lr,
        seed=seed,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    data = [{"x": torch.full((2,), x)}] * 16
    transformers.Trainer(model, arguments, train_dataset=data, callbacks=[callback]).train()
    return model.weight.tolist()


@pytest.fixture(params=[fit, train])
def run(request):
    return request.param


@pytest.mark.parametrize("options", [{}, {"dir": "run"}, {"dir": "run", "name": "model"}])
@pytest.mark.soak_cases(keep_one_in=2)
def test_a_loop_that_skips_the_seeds_that_it_has_done(starts, run, options):
    expected, done = [run(seed) for seed in (1, 2, 3)], []
    for _ in range(2):
        with starts():
            for seed in itertools.islice((1, 2, 3), len(done), None):
                done.append(run(seed, stop_at=2 if seed == 2 else None, **options))
    assert done == expected


@pytest.mark.parametrize("stop_at", [None, 2])
@pytest.mark.parametrize(
    ("change", "told"), [({"lr": 0.3}, "was 0.1 and is 0.3 now"), ({"x": 2.0}, "the data in")]
)
def test_a_new_job_with_another_identity_is_refused(starts, run, change, told, stop_at):
    with contextlib.suppress(Preempted):
        run(1, stop_at=stop_at, dir="run")
    starts.new_process()
    with pytest.raises(PreemptError, match=told):
        run(1, dir="run", **change)
    assert not Path("run/step-4").exists() or stop_at is None
