"""A batch job that trains twice, with two learning rates, and gives neither guard a `dir` or a `name`.

In the job's first start, the second training holds the job and warns itself, so the requeued job waits.
The fixtures hold this file's name and the numbers of its lines, so it never changes.
"""

import json
import os
import signal
import subprocess
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import preempt

WARN_AFTER = 6


def warn_in_the_first_start():
    is_first_start = "SLURM_JOB_ID" in os.environ and "SLURM_RESTART_COUNT" not in os.environ
    if is_first_start:
        subprocess.run(["scontrol", "hold", os.environ["SLURM_JOB_ID"]], check=True, timeout=60)
        os.kill(os.getpid(), signal.SIGUSR2)


def train(lr):
    """Returns the weights and the samples' order. They are whole numbers, the same on every processor."""
    torch.manual_seed(lr)
    model = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=1)
    loader = DataLoader(range(8), batch_size=2, shuffle=True)
    seen = {"samples": []}
    with preempt.Guard() as guard:
        guard.resume(model=model, optimizer=optimizer, seen=seen)
        start = {
            "step": guard.steps,
            "finished": guard.finished,
            "run_id": guard.run_id,
            "dir": os.path.relpath(guard.dir),
            "source": preempt.__path__[0],
        }
        with open("starts.jsonl", "a") as log:
            print(json.dumps(start), file=log)
        for _ in guard.epochs(3):
            for batch in guard.batches(loader):
                optimizer.zero_grad()
                model((batch + torch.randint(10, (2,))).float()).backward()
                optimizer.step()
                seen["samples"].append(batch.tolist())
                if lr == 2 and guard.steps + 1 == WARN_AFTER:
                    warn_in_the_first_start()
                guard.step()
    return {"weights": model.weight.long().tolist(), "samples": seen["samples"]}


if __name__ == "__main__":
    results = []
    for lr in (1, 2):
        results.append(train(lr))
    Path("results.json").write_text(json.dumps(results))
