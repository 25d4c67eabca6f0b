"""A loop under Accelerate: with `save_state` and `load_state`, and with a guard."""

import itertools

from accelerate import Accelerator

import preempt
from benchmarks.interfaces.workload import STEPS, is_last_step, make_loader, make_optimizer


def _train_on(batch, accelerator, model, optimizer):
    optimizer.zero_grad()
    accelerator.backward(model(**batch).loss)
    optimizer.step()


def own(model, folder):
    accelerator = Accelerator(cpu=True)
    model, optimizer, loader = accelerator.prepare(model, make_optimizer(model), make_loader())
    is_resumed = folder.exists()
    if is_resumed:
        accelerator.load_state(folder / "first")
        loader = accelerator.skip_first_batches(loader, STEPS)
    for batch in itertools.islice(loader, STEPS):
        _train_on(batch, accelerator, model, optimizer)
    accelerator.save_state(folder / ("second" if is_resumed else "first"))


def guarded(model, folder):
    accelerator = Accelerator(cpu=True)
    model, optimizer, loader = accelerator.prepare(model, make_optimizer(model), make_loader())
    with preempt.Guard(dir=folder) as guard:
        guard.resume(accelerator=accelerator)
        for batch in guard.batches(loader):
            _train_on(batch, accelerator, model, optimizer)
            if is_last_step(guard.steps + 1):
                guard.request_stop(requeue=False)
            guard.step()
