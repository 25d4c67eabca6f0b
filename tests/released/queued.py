"""A job that waits in the queue between two attempts.

    queued.py train [EPOCHS]    trains, as a batch job does
    queued.py submit            submits the training through submitit, and pickles the job object
    queued.py result            prints that job object's result
    queued.py -m OVERRIDES      submits the training as a Hydra sweep

The first attempt holds its own job and then warns itself, so the requeued job waits until it is released.
A release runs this too, so it imports nothing from `tests.support`, which uses today's private names.
"""

import json
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

WARN_AFTER = 8


def sources():
    """The folders from which this process has imported the library and its Hydra plug-in."""
    names = [name for name in sys.modules if f"{name}.".startswith(("preempt.", "hydra_plugins.preempt"))]
    files = {name: Path(sys.modules[name].__file__).resolve() for name in names}
    return sorted(
        {str(path.parents[name.count(".") + (path.stem == "__init__")]) for name, path in files.items()}
    )


def train(epochs=3, *, guard=None, warning=None):
    """Returns the notes of all attempts."""
    from torch.utils.data import DataLoader

    import preempt
    from tests.released import trainings

    trainings.seed()
    notes, state = trainings.Notes(), {"notes": []}
    loader = DataLoader(trainings.Augmented(), 2, shuffle=True)
    with guard or preempt.Guard() as guard:
        guard.resume(state=state)
        start = {
            "step": guard.steps,
            "finished": guard.finished,
            "run_id": guard.run_id,
            "sources": sources(),
        }
        with open("attempts.jsonl", "a") as log:
            print(json.dumps({**start, "dir": str(guard.dir)}), file=log)
        for epoch in guard.epochs(epochs):
            for batch in guard.batches(loader):
                notes.take(guard, guard.steps, epoch, batch)
                state["notes"].append(notes[-1])
                if warning and guard.steps + 1 == WARN_AFTER:
                    subprocess.run(["scontrol", "hold", os.environ["SLURM_JOB_ID"]], check=True, timeout=60)
                    os.kill(os.getpid(), signal.Signals[f"SIG{warning}"])
                guard.step()
    Path("notes.json").write_text(json.dumps(state["notes"]))
    return state["notes"]


def submit():
    import submitit

    import preempt
    from preempt.integrations.submitit import attach
    from tests.released import queued

    executor = attach(submitit.AutoExecutor("submitit"), signal="USR1", lead_s=45)
    executor.update_parameters(timeout_min=30)
    job = executor.submit(queued.train_with, preempt.Config(keep=1))
    Path("job.pickle").write_bytes(pickle.dumps(job))
    print(job.job_id)


def result():
    job = pickle.loads(Path("job.pickle").read_bytes())
    print(json.dumps({"notes": job.result(), "sources": sources()}))


def train_with(config):
    import preempt

    return train(guard=preempt.Guard(config), warning="USR1")


def app(config):
    from tests.released import queued

    return queued.train_with(config.preempt)


if __name__ == "__main__":
    if sys.argv[1] == "train":
        train(*map(int, sys.argv[2:]), warning="USR2" if "SLURM_JOB_ID" in os.environ else None)
    elif sys.argv[1] == "submit":
        submit()
    elif sys.argv[1] == "result":
        result()
    else:
        import hydra

        hydra.main(version_base=None)(app)()
