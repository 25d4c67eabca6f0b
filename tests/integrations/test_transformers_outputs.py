"""The Trainer's best model and its TensorBoard logs, after lost attempts and in changing folders."""

import os
import signal
from pathlib import Path

import pytest
import torch

from tests.support import internals
from tests.support.events import send
from tests.support.processes import HUGGING_FACE, calling

pytestmark = pytest.mark.soak
SCORES = [5.0, 1.0, 2.0, 3.0, 4.0, 6.0]


def train(cwd, output_dir, scores, stop_at, kill_at):
    """Each step is evaluated and saved by the trainer. Our saves come at stops, and at the first step."""
    from transformers import Trainer, TrainerCallback, TrainingArguments

    from preempt.integrations.transformers import PreemptCallback

    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            if self.training:
                self.bias.data.fill_(trainer.state.global_step + 1)
            return {"loss": (self.weight * x).sum(), "logits": x}

    class Events(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step + 1 == stop_at:
                send("USR2")
            if state.global_step + 1 == kill_at:
                internals.wait_for_saves(ours.guard)
                os.kill(os.getpid(), signal.SIGKILL)

    torch.manual_seed(0)
    ours, data = PreemptCallback(dir=Path("run").absolute()), [{"x": torch.ones(1), "labels": 0}] * 6
    os.environ["TENSORBOARD_LOGGING_DIR"] = os.path.abspath("board")
    os.makedirs(cwd, exist_ok=True)
    os.chdir(cwd)
    args = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "logging_steps": 1, "use_cpu": True}
    args |= {"load_best_model_at_end": True, "metric_for_best_model": "score", "greater_is_better": False}
    args |= {"save_total_limit": 1, "max_steps": 6, "report_to": "tensorboard", "disable_tqdm": True}
    trainer = Trainer(
        Model(1, 1),
        TrainingArguments(output_dir, per_device_train_batch_size=1, **args),
        train_dataset=data,
        eval_dataset=data[:1],
        compute_metrics=lambda _: {"score": scores[trainer.state.global_step - 1]},
        callbacks=[ours, Events()],
    )
    trainer.train()
    print("loaded step", int(trainer.model.bias))


@pytest.fixture
def run(sandbox):
    def run(cwd=".", output_dir="out", scores=SCORES, stop_at=None, kill_at=None):
        arguments = calling(train, cwd, output_dir, scores, stop_at, kill_at)
        process = sandbox.python(*arguments, preload=HUGGING_FACE)
        assert process.wait(300) == (75 if stop_at else -9 if kill_at else 0), process.output
        return process.output

    return run


@pytest.mark.parametrize("changing", ["cwd", "output_dir"])
def test_the_best_model_is_loaded_from_an_earlier_attempts_folder(changing, run):
    run(**{changing: "first"}, stop_at=3)
    run(**{changing: "second"}, stop_at=5)
    assert "loaded step 2" in run(**{changing: "third"})


def test_a_lost_attempt_takes_neither_the_best_model_nor_a_place_in_the_logs(run, sandbox):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run(stop_at=3)
    run(scores=[5.0, 1.0, 2.0, 0.5, 0.2], kill_at=6)
    assert "loaded step 2" in run()
    assert os.listdir(sandbox.folder / "out") == ["checkpoint-2"]
    points = EventAccumulator(str(sandbox.folder / "board")).Reload().Scalars("eval/score")
    assert [(each.step, each.value) for each in points] == list(enumerate(SCORES, 1))
