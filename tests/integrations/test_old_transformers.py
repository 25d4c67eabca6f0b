"""A plain `Trainer` program, which uses nothing that transformers 4.56 lacks. `.ci/matrix` runs it there."""

import pytest
import torch

from tests.support.events import send
from tests.support.jobs import recorded

transformers = pytest.importorskip("transformers")


def train(folder, warn_in=None):
    from preempt.integrations.transformers import PreemptCallback

    class Model(torch.nn.Linear):
        def forward(self, x):
            if trainer.state.global_step + 1 == warn_in:
                send("USR2")
            return {"loss": super().forward(x).square().mean()}

    transformers.set_seed(0)
    data = [{"x": x} for x in torch.randn(32, 4)]
    args = transformers.TrainingArguments("out", use_cpu=True, report_to="none", save_strategy="no")
    callbacks = [PreemptCallback(dir=folder, save_every_steps=2)]
    trainer = transformers.Trainer(Model(4, 1), args, train_dataset=data, callbacks=callbacks)
    trainer.train()
    torch.save(trainer.model.weight, f"{folder}.pt")


@pytest.mark.soak
def test_a_warned_job_saves_and_goes_on_to_the_same_weights(sandbox):
    for args, code in ((("whole",), 0), (("run", 5), 75), (("run",), 0)):
        process = sandbox.call(train, *args, preload=("transformers.trainer",))
        assert process.wait(120) == code, process.output
    assert recorded(sandbox.folder / "run", "resume", "step") == [0, 5]
    assert torch.equal(*(torch.load(sandbox.folder / f"{name}.pt") for name in ("run", "whole")))
