"""Extracts features from many files, none twice. Each rank has its own share of them, and its own pace.

srun preempt run -- python slurm_examples/extract_features.py INPUTS OUTPUTS
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist

import preempt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("inputs", type=Path, help="a folder of .pt files, each a tensor with 16 columns")
parser.add_argument("outputs", type=Path)
args = parser.parse_args()

rank = int(os.environ.get("RANK", os.environ.get("SLURM_PROCID", 0)))
size = int(os.environ.get("WORLD_SIZE", os.environ.get("SLURM_NTASKS", 1)))
if size > 1:
    dist.init_process_group("gloo", rank=rank, world_size=size)

torch.manual_seed(0)
model = torch.nn.Linear(16, 4).eval()  # It never changes, so the guard need not save it.
files = sorted(args.inputs.glob("*.pt"))[rank::size]
args.outputs.mkdir(exist_ok=True)

with preempt.Guard(sync="independent") as guard, torch.no_grad():
    guard.resume()
    for file in guard.batches(files):
        # After a stop, the loop goes on with the next file. After a kill, it goes back to its last save.
        if not (target := args.outputs / file.name).exists():
            torch.save(model(torch.load(file)), draft := target.with_suffix(".part"))
            draft.rename(target)
            print(f"rank {rank} has done {file.name}\n", end="", flush=True)
        guard.step()

if size > 1:
    dist.destroy_process_group()
