"""A DDP job that survives preemption. It runs under srun, under torchrun, or as one plain process."""

import argparse
import hashlib
import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import preempt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--pause", type=float, default=0.05, help="seconds added to each step, as by a big model")
args = parser.parse_args()

rank = int(os.environ.get("RANK", os.environ.get("SLURM_PROCID", 0)))
size = int(os.environ.get("WORLD_SIZE", os.environ.get("SLURM_NTASKS", 1)))
if size > 1:
    dist.init_process_group("gloo", rank=rank, world_size=size)

# Two noisy spirals, the same on every rank.
torch.manual_seed(0)
labels, turn = torch.arange(2048) % 2, torch.rand(2048) * 6 + 1
angle = turn + torch.pi * labels
points = torch.stack([turn * angle.cos(), turn * angle.sin()], dim=1) / 3 + torch.randn(2048, 2) / 20
data = TensorDataset(points, labels)
loader = DataLoader(data, batch_size=128 // size, sampler=DistributedSampler(data, size, rank))

net = nn.Sequential(
    nn.Linear(2, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 2)
)
model = nn.parallel.DistributedDataParallel(net) if size > 1 else net
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
best = 0.0

with preempt.Guard() as guard:
    guard.resume(model=model, optimizer=optimizer)  # The guard finds the scheduler and `best` by itself.
    for epoch in guard.epochs(args.epochs):
        model.train()
        for x, y in guard.batches(loader):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            time.sleep(args.pause)
            guard.step()
        scheduler.step()
        if rank == 0:
            accuracy = (net.eval()(points).argmax(dim=1) == labels).float().mean()
            best = max(best, accuracy.item())
            print(f"epoch {epoch}: accuracy {accuracy:.3f}, best {best:.3f}", flush=True)

if rank == 0:
    weights = b"".join(parameter.detach().numpy().tobytes() for parameter in net.parameters())
    print(f"weights {hashlib.sha256(weights).hexdigest()[:16]}")
if size > 1:
    dist.destroy_process_group()
