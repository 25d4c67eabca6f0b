"""A small, real Lightning job whose mishaps are placed by rank and step. Its argument is a scenario.

An event's place is the optimizer step in flight, counted from 1, or "entered", "validation", "saving", "end"
or "teardown". Its `training` is the number of the fit.

Each rank of each fit that finishes leaves `result-FIT-RANK.json`, which is the same as in an undisturbed
run. `options` go to the callback, `trainer` to the Trainer and `loader` to the DataLoaders. `callbacks()`
makes further callbacks, and `objects()` further options of the Trainer. The actions `before` and `after`
run around all fits. The other settings are read where they are used.
"""

import hashlib
import importlib
import json
import logging
import os
import random
import warnings
from pathlib import Path

import numpy as np
import torch
import torchmetrics
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset
from torchdata.stateful_dataloader import StatefulDataLoader

import preempt
from preempt._base.waits import waits
from preempt.integrations.lightning import PreemptCallback
from tests.support.events import Rank, decode, say

pl = importlib.import_module(os.environ.get("JOB_PACKAGE", "lightning.pytorch"))
waits.cheap_s = 100  # Else a busy disk would decide which validations get a save first.


def sample(index):
    return torch.sin(torch.arange(4.0) * index) + random.random() / 10 + np.random.rand() / 10, index


class Noisy(Dataset):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return sample(index)


class Stream(IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return map(sample, range(self.length))


class Data(pl.LightningDataModule):
    def __init__(self, spec):
        super().__init__()
        self.spec = spec

    def setup(self, stage):
        random.seed(1)  # A fork seeds it anew.
        size = self.spec.get("samples") or 16 * self.trainer.world_size
        self.train, self.held_out = torch.utils.data.random_split(Noisy(size + 8), [size, 8])

    def loader(self, dataset, **options):
        kind = StatefulDataLoader if self.spec.get("stateful") else DataLoader
        return kind(dataset, batch_size=4, **options, **self.spec.get("loader", {}))

    def train_dataloader(self):
        train = self.train
        if self.trainer.reload_dataloaders_every_n_epochs:
            train = Subset(train, torch.randperm(len(train))[: 8 + 4 * self.trainer.current_epoch].tolist())
        first = self.loader(Stream(16)) if self.spec.get("stream") else self.loader(train, shuffle=True)
        if mode := self.spec.get("combine"):
            second = self.loader(Noisy(len(train) // 2 - 1), shuffle=True)
            return pl.utilities.CombinedLoader({"first": first, "second": second}, mode)
        return first

    def val_dataloader(self):
        held_out = self.held_out
        if self.trainer.reload_dataloaders_every_n_epochs:
            held_out = Subset(held_out, torch.randperm(8)[: 4 + self.trainer.current_epoch].tolist())
        return self.loader(held_out)


class Model(pl.LightningModule):
    def __init__(self, spec=None, training=0):
        super().__init__()
        self.spec, self.number = spec or {}, training
        self.automatic_optimization = not self.spec.get("manual")
        self.body = torch.nn.Sequential(
            torch.nn.Linear(4, 16), torch.nn.BatchNorm1d(16), torch.nn.Dropout(0.2), torch.nn.Tanh()
        )
        self.head = torch.nn.Linear(16, 1)
        self.error = torchmetrics.MeanSquaredError()
        self.both = torchmetrics.MetricCollection(
            {"mse": torchmetrics.MeanSquaredError(), "rmse": torchmetrics.MeanSquaredError(squared=False)}
        )
        self.best = torchmetrics.MinMetric()
        self.trace = []

    def at(self, place):
        trainer = self.trainer
        if self.spec.get("events"):
            guard = next(
                (each.guard for each in trainer.callbacks if isinstance(each, PreemptCallback)), None
            )
            Rank(self.spec, self.global_rank, trainer.world_size, guard, self.number, trainer).reach(place)

    def note(self, what, *values):
        rates = [group["lr"] for optimizer in self.trainer.optimizers for group in optimizer.param_groups]
        metrics = {name: value.item() for name, value in sorted(self.trainer.callback_metrics.items())}
        self.trace.append([what, self.current_epoch, self.global_step, rates, metrics, *values])

    def forward(self, x):
        return self.head(self.body(x.float()))[:, 0]

    def configure_optimizers(self):
        schedulers = torch.optim.lr_scheduler
        if self.spec.get("estimates"):
            assert self.trainer.estimated_stepping_batches
        if self.spec.get("manual"):
            return [torch.optim.Adam(part.parameters(), lr=0.01) for part in (self.body, self.head)]
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        if self.spec.get("one_scheduler"):
            return [optimizer], [schedulers.StepLR(optimizer, 1, 0.7)]
        never_better = schedulers.ReduceLROnPlateau(optimizer, patience=0, factor=0.8, threshold=0.9)
        return [optimizer], [
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.99), "interval": "step"},
            {"scheduler": schedulers.StepLR(optimizer, 1, 0.7)},
            {"scheduler": never_better, "monitor": "loss_epoch"},
        ]

    def on_train_start(self):
        say(f"rank {self.global_rank} starts at step {self.global_step}")
        self.best.reset()
        self.at("entered")

    def on_train_epoch_start(self):
        self.note("epoch starts", torch.rand(()).item())
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] *= 0.9

    def training_step(self, batch, batch_idx):
        self.at(self.global_step + 1)
        parts = [part for part in batch.values() if part] if isinstance(batch, dict) else [batch]
        x, indices = (torch.cat(column) for column in zip(*parts, strict=True))
        guess, target = self(x), indices / 50
        loss = (guess - target).square().mean()
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=len(x))
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx=max, sync_dist=True)
        self.error(guess, target)
        self.log("error", self.error, on_step=True, on_epoch=True)
        self.both.update(guess, target)
        self.note("batch", batch_idx, indices.tolist(), self.trainer.is_last_batch)
        if self.automatic_optimization:
            return loss
        self.manual_backward(loss)
        for optimizer in self.optimizers()[: 1 + batch_idx % 2]:  # The second one accumulates.
            optimizer.step()
            optimizer.zero_grad()

    def validation_step(self, batch, batch_idx):
        if batch_idx == 0 and not self.trainer.sanity_checking:
            self.at("validation")
        self.log("val", (self(batch[0]) - batch[1] / 50).square().mean())

    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking:
            self.best.update(self.trainer.callback_metrics["val"])
            self.note("validation", self.best.compute().item(), torch.rand(()).item())

    def on_train_epoch_end(self):
        self.note("epoch ends", {name: value.item() for name, value in self.both.compute().items()})
        self.both.reset()

    def on_save_checkpoint(self, checkpoint):
        self.at("saving")

    def on_train_end(self):
        self.at("end")

    def on_fit_end(self):
        trainer = self.trainer
        state = [getattr(t, "_local_tensor", t) for t in self.state_dict().values()]
        kept, early = trainer.checkpoint_callback, trainer.early_stopping_callback
        result = {
            "weights": hashlib.sha256(b"".join(t.numpy().tobytes() for t in state)).hexdigest(),
            "steps": trainer.global_step,
            "epochs": trainer.current_epoch,
            "metrics": {name: value.item() for name, value in trainer.callback_metrics.items()},
            "kept": kept and {Path(path).name: score.item() for path, score in kept.best_k_models.items()},
            "early": early and [early.wait_count, early.stopped_epoch, early.best_score.item()],
            "next": torch.rand(()).item(),
            "trace": self.trace,
        }
        name = f"{self.spec.get('result', 'result')}-{self.number}-{self.global_rank}.json"
        Path(name).write_text(json.dumps(result))

    def teardown(self, stage):
        say(f"rank {self.global_rank} tears down")
        self.at("teardown")


class Traces(pl.Callback):
    """Keeps each rank's trace in Lightning's checkpoints, which hold only rank 0's state."""

    def on_save_checkpoint(self, trainer, module, checkpoint):
        trace = json.dumps(module.trace)  # Torch's safe unpickler is slow with many small objects.
        checkpoint["traces"] = [trace] * trainer.world_size
        if trainer.world_size > 1:
            torch.distributed.all_gather_object(checkpoint["traces"], trace)

    def on_load_checkpoint(self, trainer, module, checkpoint):
        if trainer.state.fn == "fit":
            module.trace = json.loads(checkpoint["traces"][trainer.global_rank % len(checkpoint["traces"])])


def build(spec, training=0):
    callbacks = [Traces(), *spec.get("callbacks", list)()]
    if not spec.get("stock"):
        callbacks.append(PreemptCallback(**spec.get("options", {})))
    if monitor := spec.get("monitor", "val"):
        early = {"patience": 100, **spec.get("early", {})}
        callbacks.append(pl.callbacks.EarlyStopping(monitor, **early))
        callbacks.append(pl.callbacks.ModelCheckpoint(monitor=monitor, save_top_k=2, save_last=True))
    size = int(os.environ.get("WORLD_SIZE", os.environ.get("SLURM_NTASKS", 1)))
    options = {
        "accelerator": "cpu",
        "devices": size,
        "strategy": "ddp" if size > 1 else "auto",
        "max_epochs": spec.get("epochs", 3),
        "logger": pl.loggers.CSVLogger(".", name=f"csv-{training}"),
        "log_every_n_steps": 1,
        "enable_checkpointing": bool(monitor),
        "enable_progress_bar": False,
        "enable_model_summary": False,
        **spec.get("trainer", {}),
        **spec.get("objects", dict)(),
    }
    return pl.Trainer(callbacks=callbacks, **options)


def train(spec, training=0):
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(training)
    trainer = build(spec, training)
    try:
        trainer.fit(spec.get("model", Model)(spec, training), Data(spec), ckpt_path=spec.get("ckpt_path"))
    except preempt.Preempted as stop:
        say(f"rank {trainer.global_rank} stopped at step {stop.step}, cause={stop.cause}")
        say(f"interrupted={trainer.interrupted}, checkpoint={stop.checkpoint}")
        raise
    return trainer


def main():
    me = Rank(spec := decode(), int(os.environ.get("RANK", os.environ.get("LOCAL_RANK", 0))))
    me.run("before")
    for training in range(spec.get("trainings", 1)):
        me.trainer = train(spec, training)
    me.run("after")


if __name__ in ("__main__", "__mp_main__"):
    warnings.simplefilter("ignore")
    for name in ("lightning", "lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.WARNING)
if __name__ == "__main__":
    main()
