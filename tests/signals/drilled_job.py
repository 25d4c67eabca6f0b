"""A right script whose steps need a loader's worker and a pool, and with `program` also a running `cat`."""

import multiprocessing
import subprocess
import sys

import torch

import preempt

torch.manual_seed(0)
loader = torch.utils.data.DataLoader(torch.arange(100.0), num_workers=1)
state = {"sum": 0.0}
guard = preempt.Guard()
with multiprocessing.get_context("fork").Pool(1) as pool, guard:
    guard.resume(state=state)
    program = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    guard.on_checkpoint(lambda _: pool.apply_async(int).get(30))
    if "program" in sys.argv:
        guard.on_checkpoint(lambda _: program.stdin.write(b"x") and program.stdout.read(1)[0])
    for x in guard.batches(loader):
        state["sum"] += pool.apply_async(abs, (x.item(),)).get(30)
        guard.step()
