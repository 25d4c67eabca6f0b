"""Times one attempt from outside its framework, so that all of them are timed alike.

Hooks on the model and on the optimizer add lines to a file. A list would not do: the attempt runs in another
process, and a guard would save the list and restore it.
"""

import contextlib
import dataclasses
import functools
import itertools
import logging
import os
import statistics
import time
import warnings
from collections import defaultdict

from torch.optim.optimizer import register_optimizer_step_post_hook

import preempt.guard  # Now, and not in each attempt: the frameworks are imported beforehand too.


@dataclasses.dataclass(frozen=True)
class Times:
    """In seconds."""

    start: float
    """Until the second step begins, since a guard makes some of its checks after the first."""
    step: float
    save: float
    """From the end of the last step until the files are on the disk."""
    last_step: int
    """As the optimizer has counted, over all attempts."""


def quiet():
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")


def note(folder, event, value=None):
    with (folder / "timeline").open("a") as file:
        print(event, time.monotonic() if value is None else value, file=file)


def _note_forward(folder, *_):
    note(folder, "forward")


def _note_step(folder, optimizer, *_):
    note(folder, "stepped")
    note(folder, "count", int(next(iter(optimizer.state.values()))["step"]))


def _flush_to_disk(folder):
    """A guard has done this already. The frameworks leave their files in the page cache."""
    for path in folder.rglob("*"):
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def run_attempt(train, workload, folder):
    """Call this in a process of its own. `train` gets the model, and a folder for its checkpoints."""
    quiet()
    model = workload.build_model()
    model.get_input_embeddings().register_forward_pre_hook(functools.partial(_note_forward, folder))
    register_optimizer_step_post_hook(functools.partial(_note_step, folder))
    note(folder, "began")
    with contextlib.suppress(preempt.Preempted):
        train(model, folder / "run")
        _flush_to_disk(folder / "run")
    note(folder, "ended")


def take_times(folder):
    """Those of the attempt that has just ended."""
    events = defaultdict(list)
    for line in (folder / "timeline").read_text().splitlines():
        event, value = line.split()
        events[event].append(float(value))
    (folder / "timeline").unlink()
    forwards = events["forward"][1:]
    return Times(
        start=forwards[0] - events["began"][0],
        step=statistics.median(later - earlier for earlier, later in itertools.pairwise(forwards)),
        save=events["ended"][0] - events["stepped"][-1],
        last_step=int(events["count"][-1]),
    )
