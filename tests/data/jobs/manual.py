"""Runs the manual's loops. Arguments: whole, stop or resume, then the code blocks."""

import contextlib
import sys

import torch
from torch.utils.data import DataLoader

import preempt


def run(block, folder, stop):
    torch.manual_seed(0)
    seen = []

    def train_on(*batch):
        seen.append(repr(batch))
        if guard.steps == 2 and stop:
            guard.request_stop()

    sizes = {"loader": 16, "labelled": 8, "unlabelled": 12}
    names = {name: DataLoader(range(size), 2, shuffle=True) for name, size in sizes.items()}
    names |= {"optimizer": torch.optim.SGD([torch.zeros(1)]), "train_on": train_on}
    names |= {"validate": lambda: seen.append(torch.rand(()).item())}
    with contextlib.suppress(preempt.Preempted), preempt.Guard(dir=folder) as guard:
        guard.resume(seen=preempt.ignore(seen))
        exec(block, names | {"guard": guard})
    return seen


how, *blocks = sys.argv[1:]
for number, block in enumerate(blocks):
    print("seen", number, *run(block, f"{how == 'whole'}-{number}", how == "stop"), sep=";")
