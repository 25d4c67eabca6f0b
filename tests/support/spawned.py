"""tests/support/train.py under `preempt.spawn`. Arguments: its scenario, the number of ranks, and a port."""

import os
import runpy
import sys
from pathlib import Path

import preempt


def work(rank, size, port):
    os.environ.update(RANK=str(rank), WORLD_SIZE=size, MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    runpy.run_path(str(Path(__file__).with_name("train.py")), run_name="__main__")


if __name__ == "__main__":
    try:
        preempt.spawn(work, tuple(sys.argv[2:]), nprocs=int(sys.argv[2]))
    except preempt.Preempted as stop:
        print(f"the parent saw {stop.cause} at step {stop.step} in {stop.checkpoint}")
        raise
