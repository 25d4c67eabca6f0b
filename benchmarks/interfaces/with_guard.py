"""A plain loop: with `torch.save` and `torch.load`, and with a guard."""

import itertools

import torch

import preempt
from benchmarks.interfaces.workload import STEPS, is_last_step, make_loader, make_optimizer


def train_on(batch, model, optimizer):
    optimizer.zero_grad()
    model(**batch).loss.backward()
    optimizer.step()


def own(model, folder):
    optimizer, file = make_optimizer(model), folder / "state.pt"
    if file.exists():
        state = torch.load(file)
        model.load_state_dict(state.pop("model"))
        optimizer.load_state_dict(state.pop("optimizer"))
    for batch in itertools.islice(make_loader(), STEPS):
        train_on(batch, model, optimizer)
    folder.mkdir(exist_ok=True)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "new.pt")
    (folder / "new.pt").replace(file)


def guarded(model, folder):
    optimizer, loader = make_optimizer(model), make_loader()
    with preempt.Guard(dir=folder) as guard:
        guard.resume(model=model, optimizer=optimizer)
        for batch in guard.batches(loader):
            train_on(batch, model, optimizer)
            if is_last_step(guard.steps + 1):
                guard.request_stop(requeue=False)
            guard.step()
