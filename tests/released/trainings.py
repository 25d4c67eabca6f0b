"""The trainings whose stopped runs are in `fixtures/`, as a script: `trainings.py NAME [--stop]`.

Each trains in the folder `run`, and notes what it sees: samples, random draws, counters. All are whole
numbers, which are the same on every processor. Each is built so that what it sees after its stop depends
on the stored keys that its docstring names.

A training that has a fixture never changes, and uses only public names: every release must run it.
"""

import contextlib
import dataclasses
import json
import logging.handlers
import os
import random
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Sampler

import preempt

RANK, WORLD_SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
LIGHTNING = ("lightning",)
TRANSFORMERS = ("transformers.trainer",)


@dataclasses.dataclass(frozen=True)
class Training:
    train: Callable
    stop_after: int
    """The number of notes after which it is stopped."""
    ranks: int
    imports: tuple


TRAININGS = {}


def training(*, stop_after, ranks=1, imports=()):
    def register(train):
        TRAININGS[train.__name__] = Training(train, stop_after, ranks, imports)
        return train

    return register


class Notes(list):
    def __init__(self, stop_after=None):
        self.stop_after = stop_after

    def take(self, guard, *values):
        """Note `values` and a draw from torch's and Python's generators. NumPy's is left to the data."""
        plain = [value.tolist() if torch.is_tensor(value) else value for value in values]
        self.append([*plain, torch.randint(1000, ()).item(), random.randrange(1000)])
        if len(self) == self.stop_after:
            guard.request_stop()


def draws():
    return [random.randrange(1000), int(np.random.randint(1000))]


class Augmented(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.tensor([index, *draws(), torch.randint(1000, ()).item()])


class Stream(IterableDataset):
    """Has no state to save, so a resumed run replays it."""

    def __init__(self, first=0):
        self.first, self.epoch = first, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        for index in range(self.first, self.first + 12):
            yield torch.tensor([self.epoch, index, *draws()])


class CountingStream(IterableDataset):
    """Counts on from epoch to epoch, so that a replay could not find its position."""

    def __init__(self):
        self.count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]

    def __iter__(self):
        for _ in range(self.count % 12, 12):
            self.count += 1
            yield torch.tensor([self.count, *draws()])


class Curriculum(Sampler):
    """Changes an attribute in each epoch, has a generator of its own, and draws from the global ones too."""

    def __init__(self):
        self.level, self.generator = 0, random.Random(0)

    def __iter__(self):
        self.level += 1
        for _ in range(12):
            yield 100 * self.level + (self.generator.randrange(100) + sum(draws())) % 100


def over_epochs(notes, loader, *, epochs=3):
    with preempt.Guard(dir="run") as guard:
        guard.resume()
        for epoch in guard.epochs(epochs):
            for index, batch in guard.batches(loader).enumerate():
                notes.take(guard, guard.steps, epoch, index, batch)
                guard.step()


@training(stop_after=8)
def workers(notes):
    """`opened`: the shuffle, and the workers' seeds."""
    over_epochs(notes, DataLoader(Augmented(), 2, shuffle=True, num_workers=2))


@training(stop_after=8)
def persistent_workers(notes):
    """`birth`: the seed that the workers took in the first epoch."""
    over_epochs(notes, DataLoader(Augmented(), 2, shuffle=True, num_workers=2, persistent_workers=True))


@training(stop_after=9)
def stream_in_persistent_workers(notes):
    """The `epoch` in `birth`: the workers keep the dataset as it was then."""
    over_epochs(notes, DataLoader(Stream(), 2, num_workers=1, persistent_workers=True))


@training(stop_after=9)
def replayed_stream(notes):
    """`twins`: Python's generator was reseeded before the stop, and NumPy's is handed back after it."""
    over_epochs(notes, DataLoader(Stream(), 2))


@training(stop_after=9)
def changed_stream(notes):
    """`witness`: the stream has other samples after the stop, which draws a warning."""
    over_epochs(notes, DataLoader(Stream(first=100 * Path("run").exists()), 2))


@training(stop_after=9)
def stateful_stream(notes):
    """`own`, and `aside`: the generators that the stream draws from."""
    over_epochs(notes, DataLoader(CountingStream(), 2))


@training(stop_after=15)
def torchdata_workers(notes):
    """`own`: torchdata's state, with each worker's generators in it."""
    from torchdata.stateful_dataloader import StatefulDataLoader

    over_epochs(notes, StatefulDataLoader(CountingStream(), 2, num_workers=2, persistent_workers=True))


@training(stop_after=9)
def custom_sampler(notes):
    """`owned`: the sampler's attributes and its generator."""
    over_epochs(notes, DataLoader(range(1000), 2, sampler=Curriculum()))


@training(stop_after=9)
def until_step(notes):
    """`until_step` in `place`: the look at one batch before training is not taken for the training loop."""
    loader = DataLoader(Augmented(), 2, shuffle=True)
    with preempt.Guard(dir="run") as guard:
        guard.resume()
        next(iter(guard.batches(loader)))
        for index, batch in guard.batches(loader, until_step=16).enumerate():
            notes.take(guard, guard.steps, index, batch)
            guard.step()


@training(stop_after=3)
def held_iterator(notes):
    """`first`: the script draws between `iter()` and the first `next()`, where the sampler shuffles."""
    loader = DataLoader(Augmented(), 2, shuffle=True)
    with preempt.Guard(dir="run") as guard:
        guard.resume()
        batches = iter(guard.batches(loader, until_step=16))
        while guard.steps < 16:
            notes.take(guard, guard.steps, torch.randint(1000, ()), next(batches))
            guard.step()


@training(stop_after=13)
def between_epochs(notes):
    """`carry`, `now`, and `gradients`: each epoch ends in the middle of an accumulation."""
    weight = torch.nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.SGD([weight], lr=1)
    stream = DataLoader(CountingStream(), 2)
    sampled = DataLoader(range(1000), 2, sampler=Curriculum())
    with preempt.Guard(dir="run") as guard:
        guard.resume(model=torch.nn.ParameterList([weight]), optimizer=optimizer)
        for epoch in guard.epochs(3):
            for name, loader in (("stream", stream), ("sampled", sampled)):
                for index, batch in guard.batches(loader, name=name).enumerate():
                    notes.take(guard, guard.steps, epoch, batch, int(weight))
                    (weight * batch.sum()).backward()
                    if index == 3:
                        optimizer.step()
                        optimizer.zero_grad()
                        guard.step()
            notes.take(guard, "validation")


@training(stop_after=17)
def several_loops(notes):
    """`route`, `first_rng`, `epoch_rng`: the script passes loops that are over, and draws on its way."""
    loaders = {name: DataLoader(Augmented(), 4, shuffle=True) for name in ("warm-up", "images", "texts")}
    with preempt.Guard(dir="run") as guard:
        guard.resume()
        split = random.randrange(1000)

        def loop(name, *values):
            for batch in guard.batches(loaders[name], name=name):
                notes.take(guard, guard.steps, name, batch, split, *values)
                guard.step()

        loop("warm-up")
        for _ in guard.epochs(1):
            loop("images")
        for epoch in guard.epochs(3):
            crop = random.randrange(1000)
            loop("images", epoch, crop)
            loop("texts", epoch, crop)


@training(stop_after=6)
def saved_after_a_loop(notes):
    """`after` in `place`: the run fails in a validation, straight after a save."""
    loader = DataLoader(Augmented(), 4, shuffle=True)
    with contextlib.suppress(TimeoutError), preempt.Guard(dir="run") as guard:
        guard.resume()
        fail_after, notes.stop_after = notes.stop_after, None
        for epoch in guard.epochs(3):
            for batch in guard.batches(loader):
                notes.take(guard, guard.steps, epoch, batch)
                guard.step()
            guard.save()
            if fail_after and len(notes) >= fail_after:
                raise TimeoutError
            notes.take(guard, "validation")


@training(stop_after=6)
def steps_outside_batches(notes):
    """`astray`: the epoch starts again, with a warning."""
    with preempt.Guard(dir="run") as guard:
        guard.resume()
        for epoch in guard.epochs(3):
            for index in range(4):
                notes.take(guard, epoch, index)
                guard.step()


@training(stop_after=4, ranks=2)
def two_ranks(notes):
    """Each rank's own generators and `per_rank` object, beside a model that is stored once."""
    dist.init_process_group("gloo")
    layer = torch.nn.Linear(4, 1, bias=False)
    torch.nn.init.zeros_(layer.weight)
    model = torch.nn.parallel.DistributedDataParallel(layer)
    optimizer = torch.optim.SGD(model.parameters(), lr=2, momentum=1)
    loader = DataLoader(Augmented(), 2, sampler=DistributedSampler(Augmented()))
    own = {"total": 0}
    with preempt.Guard(dir="run", sync="broadcast") as guard:
        guard.resume(model=model, optimizer=optimizer, own=preempt.per_rank(own))
        for epoch in guard.epochs(3):
            for batch in guard.batches(loader):
                optimizer.zero_grad()
                model(batch.float()).sum().backward()
                optimizer.step()
                own["total"] += int(batch.sum())
                notes.take(guard, guard.steps, epoch, batch, own["total"], layer.weight.long())
                guard.step()
    dist.destroy_process_group()


def with_lightning(notes, loader, **options):
    """Lightning's private paths: the metrics so far, `should_stop`, and the validation loop's counters."""
    import lightning
    import torchmetrics

    from preempt.integrations.lightning import PreemptCallback

    def whole(metrics):
        return {name: int(value) for name, value in sorted(metrics.items())}

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))
            self.total = torchmetrics.SumMetric()

        def note(self, *values):
            trainer = self.trainer
            metrics = trainer.callback_metrics, trainer.logged_metrics, trainer.progress_bar_metrics
            counters = self.global_step, self.current_epoch, int(self.weight), trainer.should_stop
            notes.take(callback.guard, *values, *counters, *map(whole, metrics))

        def training_step(self, batch, index):
            batch = torch.cat(batch) if isinstance(batch, list) else batch
            self.note("training", index, batch, self.trainer.is_last_batch)
            self.total.update(batch.sum())
            self.log("total", self.total, on_step=False, on_epoch=True)
            self.log("sum", batch.sum().float(), on_epoch=True, reduce_fx="sum", prog_bar=True, batch_size=1)
            if self.global_step == 1:
                self.trainer.should_stop = True  # It takes effect once `min_epochs` are done.
            return self.weight * batch.sum()

        def validation_step(self, batch, index):
            self.note("validation", index, batch)
            self.log("score", float(self.global_step), batch_size=1, reduce_fx="max")

        def val_dataloader(self):
            random.random()  # Shifts all later draws, and so shows when the loader is made anew.
            return DataLoader(range(1))

        def on_train_epoch_start(self):
            if self.current_epoch == 0:
                self.trainer.optimizers[0].param_groups[0]["lr"] = 2.0

        def on_train_epoch_end(self):
            self.note("epoch", patience.wait_count)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1, momentum=1)

    callback = PreemptCallback(dir="run", sync="broadcast")
    patience = lightning.pytorch.callbacks.EarlyStopping("score", patience=100)
    lightning.Trainer(
        accelerator="cpu",
        devices=WORLD_SIZE,
        min_epochs=4,
        max_epochs=6,
        num_sanity_val_steps=0,
        reload_dataloaders_every_n_epochs=2,
        callbacks=[callback, patience],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    ).fit(Module(), loader)


@training(stop_after=8, imports=LIGHTNING)
def lightning_before_validation(notes):
    with_lightning(notes, DataLoader(Augmented(), 4, shuffle=True))


@training(stop_after=15, imports=LIGHTNING)
def lightning_between_epochs(notes):
    with_lightning(notes, DataLoader(Augmented(), 4, shuffle=True))


@training(stop_after=7, imports=LIGHTNING)
def lightning_stream(notes):
    """Lightning has fetched one batch ahead of the step at which it stops."""
    with_lightning(notes, DataLoader(CountingStream(), 3))


@training(stop_after=13, imports=LIGHTNING)
def lightning_two_streams(notes):
    """`iterator`: the shorter stream has run out once, so the epoch ends with the longer one."""
    with_lightning(notes, [DataLoader(Stream(), size) for size in (2, 3)])


@training(stop_after=6, imports=LIGHTNING)
def lightning_in_an_epoch(notes):
    """`fetcher`: its count tells which batch is the last."""
    with_lightning(notes, DataLoader(Augmented(), 4, shuffle=True))


@training(stop_after=6, ranks=2, imports=LIGHTNING)
def lightning_two_ranks(notes):
    with_lightning(notes, DataLoader(Augmented(), 2, shuffle=True), strategy="ddp")


def with_transformers(notes, **options):
    """`place`, `control`, `sums`, `callbacks`: the logged loss, and what is due at the safe point."""
    import transformers

    from preempt.integrations.transformers import PreemptCallback

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def forward(self, labels):
            notes.take(callback.guard, self.training, labels, int(self.weight))
            # The gradient and the loss are both the batch's sum. Times 12, their means are whole too.
            return {"loss": (self.weight - self.weight.detach() + 1) * 12 * labels.sum()}

    class Watch(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            figures = {
                name: int(logs[name]) for name in ("loss", "eval_loss", "learning_rate") if name in logs
            }
            notes.take(callback.guard, state.global_step, figures, patience.early_stopping_patience_counter)

        def on_epoch_end(self, args, state, control, **_):
            notes.take(callback.guard, "epoch", state.global_step)

    model, callback = Model(), PreemptCallback(dir="run")
    patience = transformers.EarlyStoppingCallback(100, early_stopping_threshold=1e9)
    arguments = transformers.TrainingArguments(
        "output",
        use_cpu=True,
        num_train_epochs=3,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=12,
        optim="sgd",
        learning_rate=1,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=2,
        save_strategy="best",
        metric_for_best_model="loss",
        report_to="none",
        disable_tqdm=True,
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        **options,
    )
    transformers.Trainer(
        model,
        arguments,
        lambda samples: {"labels": torch.stack(samples)},
        Augmented(),
        Augmented(),
        callbacks=[callback, patience, Watch()],
    ).train()


@training(stop_after=18, imports=TRANSFORMERS)
def transformers_before_evaluation(notes):
    with_transformers(notes, eval_strategy="steps", eval_steps=3)


@training(stop_after=18, imports=TRANSFORMERS)
def transformers_between_epochs(notes):
    with_transformers(notes, eval_strategy="epoch", gradient_accumulation_steps=2)


def seed():
    for each in (random.seed, np.random.seed, torch.manual_seed):
        each(RANK)


def main(name, stop=None):
    """Leaves `notes-RANK.json`, also after a stop."""
    notes = Notes(TRAININGS[name].stop_after if stop else None)
    warnings = logging.handlers.BufferingHandler(100)
    warnings.setLevel(logging.WARNING)
    for handler in (warnings, logging.StreamHandler()):
        logging.getLogger("preempt").addHandler(handler)
    seed()
    try:
        TRAININGS[name].train(notes)
    finally:
        found = {"notes": notes, "warnings": len(warnings.buffer), "source": preempt.__path__[0]}
        Path(f"notes-{RANK}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
