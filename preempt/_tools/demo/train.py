"""An ordinary DDP training script: it predicts each character of a text from the ones before it."""

from __future__ import annotations

import gc
import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import preempt
from preempt._tools.demo import corpus
from preempt._training.spawn import run_ranks

CONTEXT = 8
CHARACTERS = 128


def train(steps: int, device: torch.device, **options: Any) -> None:
    """On each rank of a process group. The `options` are the guard's."""
    torch.manual_seed(dist.get_rank())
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
    model = nn.parallel.DistributedDataParallel(layers.to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    log = {"loss": 0.0}

    with preempt.Guard(**options) as guard:
        guard.resume(model=model, optimizer=optimizer, scheduler=scheduler, log=preempt.per_rank(log))
        for context, following in guard.batches(loader, until_step=steps):
            loss = nn.functional.cross_entropy(model(context.to(device)), following.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            log["loss"] = loss.item()
            guard.step()


def start_ranks(fn: Callable[..., None], args: tuple[Any, ...], size: int, method: str = "fork") -> None:
    """`preempt.spawn`, but it can fork: the imports, an optimizer's too, take longer than the training."""
    importlib.import_module("torch._dynamo")
    gc.freeze()
    run_ranks(fn, args, size, method)


def _on_cpu(rank: int, meeting: str, steps: int) -> None:
    # A TCP store would listen on every interface, and can stall for seconds on a name look-up.
    dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=2)
    train(steps, torch.device("cpu"))
    dist.destroy_process_group()


if __name__ == "__main__":
    meeting = Path(sys.argv[1]) / f"meeting-{os.urandom(4).hex()}"
    start_ranks(_on_cpu, (f"file://{meeting}", int(sys.argv[2])), 2)
