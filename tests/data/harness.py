"""Stops a training function at every safe point, in this process, and compares with an undisturbed run."""

import contextlib
import io
import random
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset

from preempt import ignore
from preempt._checkpoint.encoding.digests import stable_digest
from preempt._data.loops.progress import Progress
from preempt._script.script import Script

JOBS = Path(__file__).with_name("jobs")


class Stop(BaseException):
    pass


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


def seed(value):
    random.seed(value)
    np.random.seed(value)
    torch.manual_seed(value)


def noise():
    return random.random(), float(np.random.normal()), torch.rand(()).item()


class Noisy(Dataset):
    """Each sample is its index and one draw from each global generator."""

    def __init__(self, size):
        self.size, self.loads = size, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loads += 1
        return torch.tensor([index, *noise()], dtype=torch.float64)


class OnlyLooks(Script):
    """Tells the loaders what the script holds. It saves nothing, so the loops must find their way alone."""

    def locate(self, loops):
        return None


class Attempt:
    """The part of a guard that the loops need. Its trace stands for the tracked objects."""

    finished = False

    def on_batch(self, name, batch):
        pass

    def on_loop_end(self):
        pass

    def __init__(self, saved=None, stop_at=None, *, exact=True):
        """`stop_at` numbers a safe point. With "all" or "first" it saves at those, and goes on."""
        self.script = OnlyLooks(enabled=True)
        self.progress = Progress(self, self.script, exact=exact)
        self.epochs, self.batches = self.progress.epochs, self.progress.batches
        self.saved, self.stop_at, self.points = saved, stop_at, 0
        self.steps, self.trace, self.checkpoints = 0, [], []
        self.objects, self.begun = [], False

    def ready(self):
        if not self.begun:
            self.begun = True
            self.progress.begin(self.objects)
            self.script.track({"run": ignore(self)})
            self.script.begin(None, finished=False)
        if self.saved is not None:
            (self.steps, trace, state), self.saved = self.saved, None
            self.trace = list(trace)
            self.progress.load_state_dict(state, resized=False)

    resume = ready

    def note(self, *values):
        """Record what training saw, and draw from every generator as dropout would."""
        self.trace.append((self.steps, stable_digest(values), noise()))

    def step(self):
        self.steps += 1
        self.save()

    def save(self):
        self.points += 1
        if self.stop_at in ("all", self.points) or (self.stop_at == "first" and self.points == 1):
            self.checkpoints.append(self.checkpoint())
        if self.points == self.stop_at:
            raise Stop

    safe_point = save

    def checkpoint(self, **how):
        return self.steps, list(self.trace), through_a_file(self.progress.state_dict(**how))

    def run(self, script):
        seed(0)
        with contextlib.closing(self.script), contextlib.closing(self.progress), contextlib.suppress(Stop):
            script(self)
            self.final = self.checkpoint(final=True)
        return self


def assert_exact(script, points=None):
    """Resume from each safe point, or those in `points`; then from checkpoints that resumed runs made."""
    whole = Attempt().run(script)
    saving = Attempt(stop_at="all").run(script)
    assert whole.steps
    assert saving.trace == whole.trace, "saving disturbed the run"
    for point in points or range(len(saving.checkpoints)):
        resumed = Attempt(saving.checkpoints[point], stop_at="first").run(script)
        assert resumed.trace == whole.trace, f"resumed from safe point {point}"
        if resumed.checkpoints and (not points or point == points[0]):
            again = Attempt(resumed.checkpoints[0]).run(script)
            assert again.trace == whole.trace, f"resumed from safe point {point}, and from the next"
    return whole
