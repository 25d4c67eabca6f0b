"""The chaos job with a plain guard. Its result depends on every generator, sample and optimizer step."""

import hashlib
import os
import random

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import preempt

EPOCHS = 6
FOLD = int(os.environ.get("CHAOS_FOLD", 0))
"""It changes only the samples. Folds have the same seeds, the same first weights and the same arguments."""


class Noisy(Dataset):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        wave = torch.sin(torch.arange(4.0) * index + FOLD)
        return wave + random.random() / 10 + np.random.rand() / 10, index


def seed(number):
    for each in (random.seed, np.random.seed, torch.manual_seed):
        each(number)


def digest(module):
    return hashlib.sha256(
        b"".join(each.numpy().tobytes() for each in module.state_dict().values())
    ).hexdigest()


def train(rank, size, workers, options, reach):
    """Calls `reach` with the phases that only the training knows. Returns what this rank ends with."""
    dist.init_process_group("gloo", rank=rank, world_size=size)
    guard = preempt.Guard(**options)
    reach("preparation")
    with guard:
        seed(rank)
        layers = [torch.nn.Linear(4, 16), torch.nn.Dropout(0.2), torch.nn.Tanh(), torch.nn.Linear(16, 1)]
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
        data = Noisy(16 * size)
        loader = DataLoader(data, batch_size=4, sampler=DistributedSampler(data), num_workers=workers)
        seen = {"samples": [], "validations": []}
        guard.on_checkpoint(lambda _folder: reach("save"))
        guard.resume(model=model, optimizer=optimizer, scheduler=scheduler, seen=preempt.per_rank(seen))
        reach("resumed", dir=str(guard.dir), step=guard.steps)
        for _ in guard.epochs(EPOCHS):
            for x, indices in guard.batches(loader):
                optimizer.zero_grad()
                (model(x.float()) - indices[:, None] / 50).square().mean().backward()
                optimizer.step()
                seen["samples"] += indices.tolist()
                guard.step()
            reach("validation")
            seen["validations"].append(torch.rand(()).item())
            scheduler.step()
    dist.destroy_process_group()
    return {"weights": digest(model), "steps": guard.steps, **seen}
