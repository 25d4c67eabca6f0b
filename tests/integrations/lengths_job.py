"""A tiny training under either trainer, whose size and length change from one job to the next.

As a script, its argument is the packed options of `train`.
"""

import json
import os
import sys
from pathlib import Path

import torch
from torch.optim import lr_scheduler

import preempt
from tests.support import internals
from tests.support.processes import unpack

SAMPLES = 24
SCHEDULERS = {
    "cosine": lambda optimizer, steps: lr_scheduler.CosineAnnealingLR(optimizer, steps),
    "one cycle": lambda optimizer, steps: lr_scheduler.OneCycleLR(optimizer, 0.1, steps),
    "closure": lambda optimizer, steps: lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps),
    "fixed": lambda optimizer, _steps: lr_scheduler.CosineAnnealingLR(optimizer, 18),
    "endless": lambda optimizer, _steps: lr_scheduler.ExponentialLR(optimizer, 0.9),
}


class Trace:
    """What one job has done. The lists are behind a function, so that no checkpoint holds them."""

    def __init__(self, stop_at, end_at):
        found = {"rates": [], "samples": []}
        self.results, self.stop_at, self.end_at = lambda: found, stop_at, end_at

    def on_batch(self, x):
        self.results()["samples"] += x.flatten().int().tolist()

    def on_step(self, optimizer, step, guard):
        """Before the optimizer's step. Returns whether training is to end after it."""
        self.results()["rates"].append(optimizer.param_groups[0]["lr"])
        if step + 1 == self.stop_at:
            guard.request_stop()
        return step + 1 == self.end_at


def with_transformers(trace, options, *, size, every, epochs, steps, patience, schedule="linear", **more):
    import transformers

    from preempt.integrations.transformers import PreemptCallback

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def forward(self, x, labels=None):
            if self.training:
                trace.on_batch(x)
            return {"loss": self.weight.square(), "logits": x}

    class Watch(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, optimizer, **kwargs):
            control.should_training_stop |= trace.on_step(optimizer, state.global_step, callback.guard)

    model, callback = Model(), PreemptCallback(options)
    data = [{"x": torch.tensor([float(index)]), "labels": 0} for index in range(SAMPLES)]
    arguments = {"per_device_train_batch_size": size, "gradient_accumulation_steps": every}
    arguments |= {"num_train_epochs": epochs, "max_steps": steps, "lr_scheduler_type": schedule}
    arguments |= {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "learning_rate": 0.1}
    if patience:
        arguments |= {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
        arguments |= {"metric_for_best_model": "score", "greater_is_better": True, "save_total_limit": 1}
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(f"{options['dir']}-output", **arguments | more),
        train_dataset=data,
        eval_dataset=data[:1],
        callbacks=[Watch(), callback, *([transformers.EarlyStoppingCallback(patience)] if patience else [])],
        compute_metrics=lambda _: {"score": -trainer.state.epoch},
    )
    trainer.train()
    best = trainer.state.best_model_checkpoint
    return {"step": trainer.state.global_step, "weight": model.weight.item(), "best": best}


def with_lightning(trace, options, *, size, every, epochs, steps, patience, schedule="cosine", **more):
    import lightning.pytorch as pl

    from preempt.integrations.lightning import PreemptCallback

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, x):
            trace.on_batch(x)
            return self.weight.square()

        def validation_step(self, x):
            self.log("loss", float(self.current_epoch))

        def on_before_optimizer_step(self, optimizer):
            if schedule == "by hand":
                done = self.global_step / self.trainer.estimated_stepping_batches
                optimizer.param_groups[0]["lr"] = 0.1 * (1 - done)
            self.trainer.should_stop |= trace.on_step(optimizer, self.global_step, callback.guard)

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            if schedule == "by hand":
                return optimizer
            scheduler = SCHEDULERS[schedule](optimizer, self.trainer.estimated_stepping_batches)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    model, callback = Model(), PreemptCallback(options)
    monitors = [pl.callbacks.EarlyStopping("loss", patience=patience)] if patience else []
    monitors += [pl.callbacks.ModelCheckpoint(f"{options['dir']}-output", monitor="loss")] if patience else []
    trainer = pl.Trainer(
        **{"max_epochs": epochs, "max_steps": steps, "accumulate_grad_batches": every, **more},
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        accelerator="cpu",
        devices=int(os.environ.get("WORLD_SIZE", 1)),
        enable_checkpointing=bool(patience),
        callbacks=[callback, *monitors],
    )
    data = torch.arange(float(SAMPLES))
    trainer.fit(model, torch.utils.data.DataLoader(data, size), torch.utils.data.DataLoader(data[:2]))
    best = monitors[-1].best_model_path if patience else None
    return {"step": trainer.global_step, "weight": model.weight.item(), "best": best}


def train(framework, name="run", *, stop_at=None, end_at=None, on_change="refuse", **how):
    """One job. Its results have no "step" if it was stopped."""
    internals.pretend_new_process()
    trace, run = Trace(stop_at, end_at), with_lightning if framework == "lightning" else with_transformers
    how = {"size": 4, "every": 1, "epochs": 3, "steps": -1, "patience": 0, **how}
    try:
        return run(trace, {"dir": name, "on_change": on_change}, **how) | trace.results()
    except preempt.Preempted:
        return trace.results()


if __name__ == "__main__":
    results = train(**unpack(sys.argv[1]))
    Path(f"results-{os.environ['RANK']}.json").write_text(json.dumps(results))
