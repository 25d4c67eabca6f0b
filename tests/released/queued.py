"""`queued.py train [EPOCHS]` is the training of the fixture `run_folders`: a batch job that is requeued once.

The first attempt holds its own job and then warns itself, so the requeued job waits until it is released.
A release runs this too, so it imports nothing from `tests.support`, which uses today's private names.
"""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

WARN_AFTER = 8


def train(epochs=3):
    from torch.utils.data import DataLoader

    import preempt
    from tests.released import trainings

    trainings.seed()
    notes, state = trainings.Notes(), {"notes": []}
    loader = DataLoader(trainings.Augmented(), 2, shuffle=True)
    with preempt.Guard() as guard:
        guard.resume(state=state)
        start = {
            "step": guard.steps,
            "finished": guard.finished,
            "run_id": guard.run_id,
            "source": preempt.__path__[0],
        }
        with open("attempts.jsonl", "a") as log:
            print(json.dumps({**start, "dir": str(guard.dir)}), file=log)
        for epoch in guard.epochs(epochs):
            for batch in guard.batches(loader):
                notes.take(guard, guard.steps, epoch, batch)
                state["notes"].append(notes[-1])
                if "SLURM_JOB_ID" in os.environ and guard.steps + 1 == WARN_AFTER:
                    subprocess.run(["scontrol", "hold", os.environ["SLURM_JOB_ID"]], check=True, timeout=60)
                    os.kill(os.getpid(), signal.SIGUSR2)
                guard.step()
    Path("notes.json").write_text(json.dumps(state["notes"]))


if __name__ == "__main__":
    train(*map(int, sys.argv[2:]))
