"""DDP over augmented data. Arguments: the folder, the workers' start method, the step to stop at."""

import json
import os
import random
import subprocess
import sys

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import preempt


class Augmented(Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        return index, torch.randn(33) + random.random() + np.random.normal()


if __name__ == "__main__":
    folder, method, stop_at = sys.argv[1], sys.argv[2], int(sys.argv[3])
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank), random.seed(rank), np.random.seed(rank)
    net = nn.Sequential(nn.Linear(33, 33), nn.BatchNorm1d(33), nn.Dropout(), nn.Linear(33, 33))
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    workers = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": method}
    sampler = DistributedSampler(Augmented())
    loader = DataLoader(Augmented(), 4, sampler=sampler, **{} if method == "none" else workers)
    seen, draw = [], None
    try:
        with preempt.Guard(dir=folder, ignore="seen,draw") as guard:
            guard.resume(model=net, optimizer=optimizer)
            for _epoch in guard.epochs(3):
                for indices, x in guard.batches(loader):
                    seen += indices.tolist()
                    draw = draw or torch.get_rng_state()[:64].tolist()
                    optimizer.zero_grad()
                    model(x).square().mean().backward()
                    optimizer.step()
                    if guard.steps + 1 == stop_at:
                        # As Slurm does: from outside, to every process.
                        pids = [os.getpid(), *(child.pid for child in psutil.Process().children())]
                        subprocess.run(["sh", "-c", f"kill -USR2 {' '.join(map(str, pids))}"], check=True)
                    guard.step()
    finally:
        weights = torch.cat([p.flatten() for p in net.parameters()]).tolist()
        with open(f"{folder}-{rank}.json", "w") as file:
            json.dump({"seen": seen, "draw": draw, "weights": weights}, file)
    dist.destroy_process_group()
