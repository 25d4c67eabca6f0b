"""Both callbacks tell their trainings apart, and name the settings that a checkpoint overrides."""

import itertools

import lightning
import pytest
import torch

from preempt import PreemptError
from preempt.integrations import _trainers
from preempt.integrations.lightning import PreemptCallback
from tests.run.starts import stop_once

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def fit(seed, lr=0.1, stop_at=None, **options):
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
    trainer.fit(model, torch.utils.data.DataLoader(torch.ones(2, 2)))
    return model.layer.weight.tolist()


def train(seed, lr=0.1, stop_at=None, **options):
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
    data = [{"x": torch.ones(2)}] * 16
    transformers.Trainer(model, arguments, train_dataset=data, callbacks=[callback]).train()
    return model.weight.tolist()


@pytest.fixture(params=[fit, train])
def run(request, starts, monkeypatch):
    """Runs a training, and forgets at each start which ones this process has run."""
    forget = starts.new_process
    monkeypatch.setattr(starts, "new_process", lambda: (forget(), _trainers._finished.clear()))
    return request.param


def test_a_loop_that_skips_the_seeds_that_it_has_done(starts, run):
    expected, done = [run(seed) for seed in (1, 2, 3)], []
    for _ in range(2):
        with starts():
            for seed in itertools.islice((1, 2, 3), len(done), None):
                done.append(run(seed, stop_at=2 if seed == 2 else None))
    assert done == expected


def test_in_one_dir_the_same_loop_is_refused_and_one_that_skips_nothing_goes_on(starts, run):
    with starts():
        run(1, dir="run")
        run(2, stop_at=2, dir="run")
    with starts(), pytest.raises(PreemptError, match=r"looks like the one in .*run/(fit|train)-2"):
        run(2, stop_at=2, dir="run")
    with starts():
        assert [run(1, dir="run"), run(2, stop_at=2, dir="run")] == [run(1), run(2)]


@pytest.mark.parametrize("lr", [0.1, 0.3])
def test_a_changed_learning_rate_is_named(starts, run, warnings, lr):
    for each in (0.1, lr):
        with starts():
            run(1, each, stop_at=2)
    assert warnings().count("was 0.1 and is 0.3 now") == warnings().count("overrides") == (lr == 0.3)
