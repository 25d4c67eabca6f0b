"""A job of several ranks that lists only its model and optimizer: `ranks_job.py KIND STOP_AT`.

It prints one line with all that must be the same after a stop.
"""

import contextlib
import copy
import os
import sys

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import preempt

kind, stop_at = sys.argv[1], int(sys.argv[2])
dist.init_process_group("gloo")
rank = dist.get_rank()


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 300), torch.nn.Linear(300, 300), torch.nn.Linear(300, 2))


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).sum().item()


model, average = network(), network()
if kind == "sharded":
    model, average = fully_shard(model), fully_shard(average)
else:
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
noise, losses, best = np.random.default_rng(rank), [], None
batches = list(torch.randn(3 + (rank if kind.startswith("uneven") else 0), 2, 4))


class Stream:
    def __iter__(self):
        return iter(batches)


with preempt.Guard(dir=os.environ["RUN"]) as guard:
    guard.resume(model=model, **({} if kind == "sharded" else {"optimizer": optimizer}))
    for epoch in guard.epochs(2):
        with contextlib.nullcontext() if kind in ("sharded", "replicated") else model.join():
            for i, x in enumerate(guard.batches(Stream() if kind == "uneven streams" else batches)):
                optimizer.zero_grad()
                loss = (model(x) - noise.random() * i).square().mean()
                loss.backward()
                optimizer.step()
                if rank == 1 and guard.steps + 1 == stop_at:
                    guard.request_stop()
                guard.step()
                losses.append(loss.item())
                with torch.no_grad():
                    for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
                        mean.lerp_(weight, 0.5)
        if epoch == 0:
            best = copy.deepcopy(model.state_dict())
        print("finished epoch", epoch)
    sums = [whole(each) for each in (*model.parameters(), *average.parameters(), *best.values())]
print("result", sums, losses)
dist.destroy_process_group()
