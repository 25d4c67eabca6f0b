"""Whole jobs under a real guard, stopped by real signals."""

import json
import re

import pytest

from tests.support.docs import python_blocks

SCRIPT = """
import json, os, random, signal, subprocess, sys
import numpy as np, psutil, torch, torch.distributed as dist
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
    workers = dict(num_workers=1, persistent_workers=True, multiprocessing_context=method)
    sampler = DistributedSampler(Augmented())
    loader = DataLoader(Augmented(), 4, sampler=sampler, **{} if method == "none" else workers)
    seen, draw = [], None
    try:
        with preempt.Guard(dir=folder) as guard:
            guard.resume(model=net, optimizer=optimizer)
            for epoch in guard.epochs(3):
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
"""


@pytest.fixture
def job(sandbox):
    script = sandbox.folder / "job.py"
    script.write_text(SCRIPT)

    def run(folder, method, size, stop_at=0):
        ranks = sandbox.ranks(script, folder, method, stop_at, size=size)
        assert ranks.wait() == [75 if stop_at else 0] * size, ranks.output
        return [json.loads((sandbox.folder / f"{folder}-{rank}.json").read_text()) for rank in range(size)]

    return run


@pytest.mark.parametrize(("method", "size", "stop_at"), [("fork", 3, 6), ("spawn", 1, 15)])
def test_a_warning_to_every_process_costs_no_sample_and_no_bit(job, method, size, stop_at):
    whole = job("whole", "fork", size)
    first, second = job("run", method, size, stop_at), job("run", method, size)
    for rank in range(size):
        assert first[rank]["seen"] + second[rank]["seen"] == whole[rank]["seen"]
        assert second[rank]["weights"] == whole[rank]["weights"]


def test_with_more_ranks_the_epoch_goes_on_and_each_has_its_own_draws(job):
    first, second = job("run", "none", 1, stop_at=4), job("run", "none", 2)
    done = len(first[0]["seen"]) // 8 * 8
    rest = [index for rank in second for index in rank["seen"][: (48 - done) // 2]]
    assert sorted(first[0]["seen"][:done] + rest) == list(range(48))
    assert second[0]["draw"] != second[1]["draw"]


LEFTOVERS = """
import contextlib, sys, torch, torch.distributed as dist, preempt
from torch.distributed.fsdp import fully_shard

folder, kind, stop_in = sys.argv[1], sys.argv[2], int(sys.argv[3])
dist.init_process_group("gloo")
torch.manual_seed(0)
net = torch.nn.Linear(6, 6)
model = fully_shard(net) if kind == "FSDP2" else torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
torch.manual_seed(dist.get_rank())
loader = torch.utils.data.DataLoader(torch.randn(10, 6), 2, shuffle=True)
with preempt.Guard(dir=folder) as guard:
    guard.resume(model=model, optimizer=optimizer)
    for epoch in guard.epochs(3):
        for index, x in guard.batches(loader).enumerate():  # The fifth waits for the next epoch's step.
            with model.no_sync() if kind == "DDP" and index % 2 == 0 else contextlib.nullcontext():
                model(x).square().mean().backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
                guard.step()
        if epoch == stop_in:
            guard.request_stop()
print("weights", [getattr(p, "_local_tensor", p).tolist() for p in model.parameters()])
dist.destroy_process_group()
"""


@pytest.mark.parametrize("kind", ["DDP", "FSDP2"])
def test_each_rank_keeps_the_gradients_that_wait_between_epochs(sandbox, kind):
    script = sandbox.folder / "job.py"
    script.write_text(LEFTOVERS)

    def run(folder, stop_in=-1):
        ranks = sandbox.ranks(script, folder, kind, stop_in)
        assert ranks.wait() == [0 if stop_in < 0 else 75] * 2, ranks.output
        return ranks.output

    assert "saved step 2 " in run("run", stop_in=0)
    assert re.findall("weights .*", run("run")) == re.findall("weights .*", run("whole")) != []


MANUAL = """
import sys, torch, preempt
from torch.utils.data import DataLoader

for number, block in enumerate(sys.argv[2:]):
    torch.manual_seed(0)
    seen = []

    def train_on(*batch):
        seen.append(repr(batch))
        if guard.steps == 2 and sys.argv[1] == "stop":
            guard.request_stop()

    loader, labelled, unlabelled = (DataLoader(range(size), 2, shuffle=True) for size in (16, 8, 12))
    optimizer = torch.optim.SGD([torch.zeros(1)])
    validate = lambda: seen.append(torch.rand(()).item())
    try:
        with preempt.Guard(dir=f"{sys.argv[1] == 'whole'}-{number}") as guard:
            guard.resume()
            exec(block)
    except preempt.Preempted:
        pass
    print("seen", number, *seen, sep=";")
"""


def test_the_loops_in_the_manual_resume_exactly(sandbox):
    script, blocks = sandbox.folder / "manual.py", python_blocks("docs/data.md")
    script.write_text(MANUAL)

    def run(how):
        process = sandbox.python(script, how, *blocks)
        assert process.wait() == 0, process.output
        return [line.split(";")[2:] for line in process.output.splitlines() if line.startswith("seen;")]

    whole, first, second = run("whole"), run("stop"), run("resume")
    assert len(whole) == len(blocks)
    assert all(first) and all(second)
    assert [before + after for before, after in zip(first, second, strict=True)] == whole
