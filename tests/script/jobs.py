"""Writes a job with several trainings for a seed. `python -m tests.script.jobs SEED` prints its script.

The trainings differ in one thing, and the job comes to them in one of several ways. It may skip those that it
has done. It is interrupted inside trainings, between them and after the last. Then it is requeued, or, if its
runs are in a `dir`, it may be submitted anew.
"""

import dataclasses
import datetime
import itertools
import random
import sys
import textwrap
import uuid

from tests.script.runs import STOPPED
from tests.support import internals
from tests.support.processes import Sandbox

SCRIPT, TRAININGS = "train.py", 3
SETTINGS = {"seed": "0", "lr": "0.05", "dropout": "0.1", "fold": "0", "epochs": "2"}
DIFFERENCES = {
    "seed": "number",
    "lr": "0.05 / (number + 1)",
    "dropout": "0.1 * (number + 1)",
    "fold": "number",
    "epochs": "2 + number",
    "stage": None,  # Each begins with the weights of the one before.
}
IN_ONE_PROCESS = {
    "loop": "for number in range(3):\n    run(number)",
    "lines": "run(0)\nrun(1)\nrun(2)",
    "queue": "queue = [0, 1, 2]\nwhile queue:\n    run(queue.pop(0))",
}
IN_COMMANDS = {"option": "run(args.number)", "variable": 'run(int(os.environ["NUMBER"]))'}
FOLDERS = {
    "default": "",
    "names": 'name=f"run-{number}"',
    "one dir": 'dir="runs"',
    "dirs": 'dir=f"runs/{number}"',
}
NOISES = ("", "date", "port", "uuid")

TEXT = """
import argparse
import os
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import preempt

parser = argparse.ArgumentParser()
parser.add_argument("--number", type=int)
parser.add_argument("--tag")
parser.add_argument("--port", type=int)
args = parser.parse_args()
X = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(X, X.sum(dim=1, keepdim=True))


def is_interrupted(place):
    marker = Path(f"stop {{place}}")
    return marker.exists() and marker.unlink() is None


def run(number):
    result = Path(f"result-{{number}}.pt")
    if {skips} and result.exists():
        return
    if is_interrupted(f"before {{number}}"):
        sys.exit(75)
    torch.manual_seed({seed})
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout({dropout}), nn.Linear(8, 1))
    if {is_staged} and number > 0:
        model.load_state_dict(torch.load(f"result-{{number - 1}}.pt"))
    optimizer = torch.optim.SGD(model.parameters(), {lr}, momentum=0.9)
    loader = DataLoader(Subset(DATA, [i for i in range(24) if i % 3 != {fold}]), 8, shuffle=True)
    with preempt.Guard({options}) as guard:
        guard.resume(model=model, optimizer=optimizer)
        for epoch in guard.epochs({epochs}):
            for x, y in guard.batches(loader):
                optimizer.zero_grad()
                (model(x) - y).square().mean().backward()
                optimizer.step()
                with open("steps.txt", "a") as steps:
                    print(number, guard.steps, file=steps)
                if guard.steps == 2 and is_interrupted(f"in {{number}}"):
                    guard.request_stop()
                guard.step()
    torch.save(model.state_dict(), result)


{driver}
"""


@dataclasses.dataclass(frozen=True)
class JobPlan:
    difference: str
    driver: str
    folder: str
    skips: bool
    noise: str
    """What is new in the command line on each start."""
    interruptions: tuple[str, ...]
    resubmits: bool

    @property
    def script(self):
        settings = SETTINGS | {self.difference: DIFFERENCES[self.difference]}
        driver = (IN_ONE_PROCESS | IN_COMMANDS)[self.driver]
        is_staged = self.difference == "stage"
        text = TEXT.format(
            **settings, is_staged=is_staged, skips=self.skips, options=FOLDERS[self.folder], driver=driver
        )
        return textwrap.dedent(text).lstrip()


def choose(seed):
    chance = random.Random(f"job {seed}")
    drivers = [*IN_ONE_PROCESS, *IN_COMMANDS]
    driver = drivers[seed % len(drivers)]
    # Several commands in one dir continue one run, so they are no separate trainings.
    folders = [name for name in FOLDERS if name != "one dir" or driver in IN_ONE_PROCESS]
    folder = chance.choice(["default", *folders, *folders[2:3]])
    skips, noise = chance.random() < 0.6, chance.choice(NOISES)
    resubmits = "dir" in folder and chance.random() < 0.5
    # A new job that begins with a training that has no run yet is refused in a dir that holds another's.
    wheres = ("in",) if skips and resubmits and folder == "one dir" else ("before", "in")
    places = [f"{where} {number}" for where in wheres for number in range(TRAININGS)]
    difference = list(DIFFERENCES)[seed % len(DIFFERENCES)]
    return JobPlan(difference, driver, folder, skips, noise, tuple(chance.sample(places, 2)), resubmits)


def _noise(kind, start):
    moment = datetime.datetime.now() + datetime.timedelta(seconds=start)
    return {
        "": [],
        "date": ["--tag", f"out/{moment:%Y%m%d_%H%M%S}"],
        "port": ["--port", 20000 + start],
        "uuid": [f"--tag={uuid.uuid4()}"],
    }[kind]


def run(plan, folder, interruptions):
    """Start the job until it ends, and then once more, as Slurm may. Returns the steps that it has taken."""
    sandbox = Sandbox(folder)
    (folder / SCRIPT).write_text(plan.script)
    for place in interruptions:
        (folder / f"stop {place}").touch()
    starts = itertools.count()
    while not _start(plan, sandbox, next(starts)):
        pass
    if interruptions:
        assert _start(plan, sandbox, next(starts))
    return (folder / "steps.txt").read_text().splitlines()


def _start(plan, sandbox, start):
    """Returns whether the job has come to its end."""
    assert start < 5, "the job does not end"
    job, restarts = (f"job-{start}", 0) if plan.resubmits else ("job", start)
    for number in range(TRAININGS if plan.driver in IN_COMMANDS else 1):
        words = [*_noise(plan.noise, start), *(["--number", number] if plan.driver == "option" else [])]
        env = {**internals.restart_env(sandbox.folder / job, restarts), "NUMBER": number}
        process = sandbox.python(SCRIPT, *words, env=env)
        assert process.wait() in (0, STOPPED), process.output
        if process.wait() == STOPPED:
            return False
    return True


if __name__ == "__main__":
    chosen = choose(int(sys.argv[1]))
    print(f"# {chosen}\n{chosen.script}")
