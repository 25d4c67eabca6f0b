"""A small, real training job whose mishaps are placed by rank and step. Its one argument is JSON.

Each of `events` is Python code, run on `rank` (or all) in `attempt` (default 0) at `step`, which is the
step in flight, counted from 1, or one of the places "entered", "validation", "saving", "end", "teardown".
Ranks that have events in the same step wait for each other there, so none is still in the step before.
"""

import contextlib
import hashlib
import json
import multiprocessing  # noqa: F401 (for events)
import os
import random
import signal  # noqa: F401 (for events)
import subprocess  # noqa: F401 (for events)
import sys
import time  # noqa: F401 (for events)
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import preempt
from tests.support.events import meet, say, send, until  # noqa: F401 (for events)

spec = json.loads(os.environ.get("JOB_SPEC") or sys.argv[1])
rank = int(os.environ.get("RANK", os.environ.get("SLURM_PROCID", 0)))
size = int(os.environ.get("WORLD_SIZE", os.environ.get("SLURM_NTASKS", 1)))


def hold(label="holding"):
    """Stay in this step until a stop is asked for, so that a test can place an outside event here."""
    say(label)
    until(lambda: guard._life.attempt.stops)


def at(place):
    events = [
        event
        for event in spec.get("events", [])
        if event["step"] == place
        and event.get("attempt", 0) in (guard.restarts, None)
        and event.get("training", 0) == training
    ]
    ranks = [each for each in range(size) if any(event.get("rank") in (each, None) for event in events)]
    if isinstance(place, int) and rank in ranks and len(ranks) > 1:
        meet(f"{guard.run_id}-{guard.restarts}-{place}", rank, ranks)
    for event in events:
        if event.get("rank") in (rank, None):
            exec(event["do"], globals())


class Noisy(Dataset):
    def __len__(self):
        return 16 * size

    def __getitem__(self, index):
        return torch.sin(torch.arange(4.0) * index) + random.random() / 10 + np.random.rand() / 10, index


def train():
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(rank + 10 * training)
    layers = [torch.nn.Linear(4, 16), torch.nn.Dropout(0.2), torch.nn.Tanh(), torch.nn.Linear(16, 1)]
    model = torch.nn.Sequential(*layers)
    if size > 1:
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
    sampler = DistributedSampler(Noisy(), size, rank)
    loader = DataLoader(Noisy(), batch_size=4, sampler=sampler, **spec.get("loader", {}))
    seen = {"samples": [], "validations": []}
    guard.on_checkpoint(lambda folder: at("saving"))
    guard.resume(model=model, optimizer=optimizer, scheduler=scheduler, seen=preempt.per_rank(seen))
    say(f"rank {rank} starts at step {guard.steps}, finished={guard.finished}")
    for epoch in guard.epochs(spec.get("epochs", 3)):
        for x, indices in guard.batches(loader):
            at(guard.steps + 1)
            optimizer.zero_grad()
            (model(x.float()) - indices[:, None] / 50).square().mean().backward()
            optimizer.step()
            seen["samples"] += indices.tolist()
            guard.step()
        at("validation")
        seen["validations"].append(torch.rand(()).item())
        scheduler.step()
        if epoch == spec.get("stop_early"):
            break
    at("end")
    weights = hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in model.parameters())).hexdigest()
    return {"weights": weights, "steps": guard.steps, **seen}


def join():
    if size > 1 and not dist.is_initialized():
        dist.init_process_group("gloo", init_method=spec.get("init"), rank=rank, world_size=size)


def main():
    global guard, training
    exec(spec.get("before", ""), globals())
    for training in range(spec.get("trainings", 1)):
        if not spec.get("enter_first"):
            join()
        try:
            with preempt.Guard(**spec.get("options", {})) as guard:
                join()
                try:
                    at("entered")
                    result = train()
                finally:
                    say(f"rank {rank} tears down")
                    at("teardown")
        except preempt.Preempted as stop:
            say(f"rank {rank} stopped at step {stop.step}, cause={stop.cause}, checkpoint={stop.checkpoint}")
            raise
        Path(f"{spec.get('result', 'result')}-{training}-{rank}.json").write_text(json.dumps(result))
    with contextlib.suppress(AssertionError, ValueError):
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
