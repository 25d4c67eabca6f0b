"""Epochs that end inside an accumulation. Arguments: the folder, the kind of model, the epoch to stop in."""

import contextlib
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import preempt

folder, kind, stop_in = sys.argv[1], sys.argv[2], int(sys.argv[3])
dist.init_process_group("gloo")
torch.manual_seed(0)
net = torch.nn.Linear(6, 6)
if kind.startswith("FSDP2"):
    model = fully_shard(net)
else:
    model = torch.nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=kind == "DDP view")
optimizer = torch.optim.Adam(model.parameters(), 0.01)
torch.manual_seed(dist.get_rank())
loader = torch.utils.data.DataLoader(torch.randn(10, 6), 2, shuffle=True)
with preempt.Guard(dir=folder) as guard:
    guard.resume(model=model, optimizer=optimizer)
    for epoch in guard.epochs(3):
        for index, x in guard.batches(loader).enumerate():  # The fifth waits for the next epoch's step.
            if kind == "FSDP2 unsynced":
                model.set_requires_gradient_sync(index % 2 == 1)
            with model.no_sync() if kind == "DDP" and index % 2 == 0 else contextlib.nullcontext():
                model(x).square().mean().backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
                guard.step()
        if epoch == stop_in:
            guard.request_stop()
print("weights", [getattr(p, "_local_tensor", p).tolist() for p in model.parameters()])
dist.destroy_process_group()
