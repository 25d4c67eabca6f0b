"""The training of every shape. Its first start trains until it is stopped; a later one resumes, and ends.

A cold start of torch for each of hundreds of jobs would take half an hour. So the process that the script
starts is a stand-in for a warm one: it passes its signals on, and each ends when the other does.
"""

import contextlib
import json
import os
import sys
import time
from pathlib import Path

if "torch" not in sys.modules:
    from tests.support.zygote import stand_in

    stand_in(os.environ["TESTS_FORK_SERVER"])

import torch.distributed as dist

import preempt

start = f"{os.environ['SLURM_JOB_ID']}.{os.environ.get('SLURM_RESTART_COUNT', 0)}"
with contextlib.suppress(FileExistsError):
    os.symlink(start, "first")
is_first = os.readlink("first") == start


def report(event, **values):
    with open("events.jsonl", "a") as file:
        file.write(json.dumps({"event": event, "start": start, "first": is_first, **values}) + "\n")


class Model:
    """Slow to save, so that a save cannot slip in ahead of a kill that is on its way."""

    is_trained = False

    def state_dict(self):
        time.sleep(3 * self.is_trained)
        return {}

    def load_state_dict(self, state):
        pass


model = Model()
if "WORLD_SIZE" in os.environ:
    dist.init_process_group("gloo")
report("begun")
with preempt.Guard() as guard:
    guard.resume(model=model)
    report("resumed", step=guard.steps)
    while is_first and guard.steps < 4000 and not Path("../over").exists():
        guard.step()
        if guard.steps == 1:
            model.is_trained = True
            report("training")
        time.sleep(0.5)
Path("done").touch()
if dist.is_initialized():
    dist.destroy_process_group()
