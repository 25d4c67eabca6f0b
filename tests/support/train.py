"""A small, real training job whose mishaps are placed by rank and step. Its argument is a scenario.

An event's place is a step, or "opened" (the guard is entered, and with `enter_first` there is no process
group yet), "entered", "validation", "saving", "end" or "teardown". Ranks that have events in the same step
wait for each other there, so none is still in the step before.

`options` go to the guard and `loader` to the DataLoader. `before` and `after` are actions that run ahead of
all else, and once the results are written. The other settings are read where they are used.
"""

import contextlib
import datetime
import hashlib
import json
import os
import random
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import preempt
from tests.support.events import Rank, decode, say

spec = decode()
rank = int(os.environ.get("RANK", os.environ.get("SLURM_PROCID", 0)))
size = int(os.environ.get("WORLD_SIZE", os.environ.get("SLURM_NTASKS", 1)))
me = Rank(spec, rank, size)


class Noisy(Dataset):
    def __len__(self):
        return 16 * size

    def __getitem__(self, index):
        return torch.sin(torch.arange(4.0) * index) + random.random() / 10 + np.random.rand() / 10, index


def train(guard):
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(rank + 10 * me.training)
    layers = [torch.nn.Linear(4, 16), torch.nn.Dropout(0.2), torch.nn.Tanh(), torch.nn.Linear(16, 1)]
    model = torch.nn.Sequential(*layers)
    if size > 1:
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
    sampler = DistributedSampler(Noisy(), size, rank)
    loader = DataLoader(Noisy(), batch_size=4, sampler=sampler, **spec.get("loader", {}))
    seen = {"samples": [], "validations": []}
    guard.on_checkpoint(lambda folder: me.reach("saving"))
    guard.resume(model=model, optimizer=optimizer, scheduler=scheduler, seen=preempt.per_rank(seen))
    say(f"rank {rank} starts at step {guard.steps}, finished={guard.finished}")
    for epoch in guard.epochs(spec.get("epochs", 3)):
        for x, indices in guard.batches(loader):
            me.reach(guard.steps + 1, together=True)
            optimizer.zero_grad()
            (model(x.float()) - indices[:, None] / 50).square().mean().backward()
            optimizer.step()
            seen["samples"] += indices.tolist()
            guard.step()
        me.reach("validation")
        seen["validations"].append(torch.rand(()).item())
        scheduler.step()
        if epoch == spec.get("stop_early"):
            break
    me.reach("end")
    weights = hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in model.parameters())).hexdigest()
    return {"weights": weights, "steps": guard.steps, **seen}


def join():
    timeout = datetime.timedelta(seconds=spec.get("timeout_s", 1800))
    if size > 1 and not dist.is_initialized():
        dist.init_process_group(
            "gloo", init_method=spec.get("init"), rank=rank, world_size=size, timeout=timeout
        )


def main():
    me.run("before")
    for training in range(spec.get("trainings", 1)):
        if not spec.get("enter_first"):
            join()
        try:
            with preempt.Guard(**spec.get("options", {})) as guard:
                me.guard, me.training = guard, training
                me.reach("opened")
                join()
                try:
                    me.reach("entered")
                    result = train(guard)
                finally:
                    say(f"rank {rank} tears down")
                    me.reach("teardown")
        except preempt.Preempted as stop:
            say(f"rank {rank} stopped at step {stop.step}, cause={stop.cause}, checkpoint={stop.checkpoint}")
            raise
        Path(f"{spec.get('result', 'result')}-{training}-{rank}.json").write_text(json.dumps(result))
    me.run("after")
    with contextlib.suppress(AssertionError, ValueError):
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
