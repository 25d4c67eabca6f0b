"""An ordinary DDP training script, which predicts each character of a text from the ones before it.

    python -m preempt._tools.demo.train FOLDER STEPS

This command starts two ranks on the CPU. They find each other through a file in FOLDER.
"""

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
"""How many characters the model sees before the one that it predicts."""
CHARACTERS = 128
"""The size of the vocabulary, which is ASCII."""
_WINDOW_STRIDE = 3


def train(steps: int, device: torch.device, **options: Any) -> None:
    """Train for this many steps. Every rank of the process group calls this. `options` go to the guard."""
    torch.manual_seed(dist.get_rank())
    characters = torch.frombuffer(bytearray(corpus.read()), dtype=torch.uint8).long()
    windows = characters.unfold(0, CONTEXT + 1, _WINDOW_STRIDE)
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
    log = {"loss": 0.0}  # The drill traces all tracked state, so the demo can read the loss from here.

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
    """Call `fn(rank, *args)` in `size` new processes, as `preempt.spawn` does, but by default with fork.

    The imports take longer than the training, and forked ranks do not repeat them.
    """
    importlib.import_module("torch._dynamo")  # Each rank would otherwise import this to make its optimizer.
    gc.freeze()  # The ranks' garbage collectors then skip the objects that the imports have made.
    run_ranks(fn, args, size, method)


def _train_on_cpu(rank: int, init_method: str, steps: int) -> None:
    dist.init_process_group("gloo", init_method=init_method, rank=rank, world_size=2)
    train(steps, torch.device("cpu"))
    dist.destroy_process_group()


if __name__ == "__main__":
    # The ranks meet through a file. A TCP store would listen on every network interface, and can stall for
    # seconds on a name look-up. Each start needs a new file.
    store_file = Path(sys.argv[1]) / f"meeting-{os.urandom(4).hex()}"
    start_ranks(_train_on_cpu, (f"file://{store_file}", int(sys.argv[2])), 2)
