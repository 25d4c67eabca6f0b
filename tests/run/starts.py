"""A job's starts, played in the test's own process, and a small training for them."""

import collections
import contextlib
import itertools
import json
from pathlib import Path

import torch

from preempt import Guard, Preempted
from preempt._run import run_dir, series
from tests.support import internals


class Starts:
    """Each `with starts():` is one start of the same job, which a stop ends."""

    def __init__(self, monkeypatch):
        self._monkeypatch, self._count = monkeypatch, itertools.count()

    def new_process(self):
        self._monkeypatch.setattr(run_dir, "_ordinals", collections.defaultdict(itertools.count))
        self._monkeypatch.setattr(series, "_finished_runs", {})
        run_dir._first_call_at.cache_clear()

    @contextlib.contextmanager
    def __call__(self):
        internals.pretend_restart(self._monkeypatch, "job", next(self._count))
        self.new_process()
        with contextlib.suppress(Preempted):
            yield


def forget_fingerprints():
    """Make the job's runs look as version 0.1 has left them."""
    for path in Path("job").glob("*/run.json"):
        identity = json.loads(path.read_text())
        path.write_text(json.dumps({key: identity[key] for key in ("format", "run_id", "script")}))


def stop_once(guard, step):
    if guard.steps + 1 == step and not guard.restarts:
        guard.request_stop()


def train(seed=0, *, lr=0.1, epochs=3, data=1.0, stop_at=None, model=None, **options):
    """Returns the final weights, and the step at which this attempt began. `seed=None` leaves it unseeded."""
    torch.seed() if seed is None else torch.manual_seed(seed)
    model = model or torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr)
    with Guard(**options) as guard:
        guard.resume(model=model, optimizer=optimizer)
        began_at = guard.steps
        for _ in guard.epochs(epochs):
            for x in guard.batches([torch.full((2,), data)] * 2):
                optimizer.zero_grad()
                model(x).square().sum().backward()
                optimizer.step()
                stop_once(guard, stop_at)
                guard.step()
    return model.weight.tolist(), began_at
