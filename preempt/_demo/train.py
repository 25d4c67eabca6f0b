"""An ordinary two-rank training script: it predicts each character of a text from the ones before it."""

from __future__ import annotations

import gc
import importlib
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import preempt
from preempt._demo import corpus
from preempt.launch.spawn import run_ranks

CONTEXT = 8
CHARACTERS = 128


def train(rank: int, meeting: str, steps: int) -> None:
    # A TCP store would listen on every interface, and can stall for seconds on a name look-up.
    dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=2)
    torch.manual_seed(rank)
    windows = torch.frombuffer(bytearray(corpus.read()), dtype=torch.uint8).long().unfold(0, CONTEXT + 1, 3)
    data = TensorDataset(windows[:, :-1], windows[:, -1])
    loader = DataLoader(data, batch_size=256, sampler=DistributedSampler(data))
    layers = nn.Sequential(
        nn.Embedding(CHARACTERS, 16),
        nn.Flatten(),
        nn.Linear(16 * CONTEXT, 256),
        nn.GELU(),
        nn.Dropout(0.1),
        nn.Linear(256, CHARACTERS),
    )
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    log = {"loss": 0.0}

    with preempt.Guard() as guard:
        guard.resume(model=model, optimizer=optimizer, scheduler=scheduler, log=preempt.per_rank(log))
        for context, following in guard.batches(loader, until_step=steps):
            loss = nn.functional.cross_entropy(model(context), following)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            log["loss"] = loss.item()
            guard.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    # `preempt.spawn`, except that it forks: importing torch once, with what its optimizers import on first
    # use, takes longer than the training does.
    importlib.import_module("torch._dynamo")
    gc.freeze()
    meeting = Path(sys.argv[1]) / f"meeting-{os.urandom(4).hex()}"
    run_ranks(train, (f"file://{meeting}", int(sys.argv[2])), 2, "fork")
