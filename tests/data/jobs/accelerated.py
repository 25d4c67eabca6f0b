"""A loop of the user's own on Accelerate. Arguments: the folder, the workers, the step to stop at."""

import json
import os
import random
import signal
import sys

import accelerate
import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset

import preempt


class Augmented(Dataset):
    def __len__(self):
        return 22

    def __getitem__(self, index):
        return index, torch.randn(5) + random.random() + np.random.normal()


folder, workers, stop_at = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
accelerator = accelerate.Accelerator(cpu=True)
accelerate.utils.set_seed(0, device_specific=True)
model = nn.Sequential(nn.Linear(5, 9), nn.Dropout(), nn.Linear(9, 1))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
how = (
    {"num_workers": workers, "persistent_workers": True, "multiprocessing_context": "fork"} if workers else {}
)
loader = DataLoader(Augmented(), 3, shuffle=True, **how)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
seen = []
try:
    with preempt.Guard(dir=folder) as guard:
        guard.resume(model=model, optimizer=optimizer, seen=preempt.ignore(seen))
        for _epoch in guard.epochs(3):
            for indices, x in guard.batches(loader):
                seen += indices.tolist()
                optimizer.zero_grad()
                accelerator.backward(model(x).square().mean())
                optimizer.step()
                if guard.steps + 1 == stop_at:
                    os.kill(os.getpid(), signal.SIGUSR2)
                guard.step()
finally:
    weights = torch.cat([p.flatten() for p in model.parameters()]).tolist()
    with open(f"{folder}-{accelerator.process_index}.json", "w") as file:
        json.dump({"seen": seen, "weights": weights}, file)
dist.destroy_process_group()
