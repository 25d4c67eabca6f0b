"""Runs the text of a training script in this process: undisturbed, and with a stop at each of its steps.

The script finds a model, an optimizer, a loader and `learn()` above its text. It leaves what it has worked
out in the variable `result`. That, its weights and the files that it writes must not depend on the stops.
"""

import contextlib
import itertools
import linecache
import os
import runpy
import textwrap
from collections import deque
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from preempt import Preempted
from preempt._script.introspection import frames
from tests.support import internals

HEAD = """\
import collections, copy, itertools, os, random, time
import numpy as np
import torch
import preempt
from tests.script.stopping import stop_if_due

torch.manual_seed(0), np.random.seed(0), random.seed(0)
X = torch.randn(12, 4)
model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Dropout(0.2), torch.nn.Linear(3, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)
loader = torch.utils.data.DataLoader(X, 4, shuffle=True)
result = None


def learn(x, guard, weight=1.0):
    optimizer.zero_grad()
    loss = weight * (model(x) - 1).square().mean()
    loss.backward()
    optimizer.step()
    stop_if_due(guard)
    return loss.item()


"""
GUARD = "with preempt.Guard() as guard:\n    guard.resume(model=model, optimizer=optimizer)\n"
_numbers = itertools.count()


def stop_if_due(guard):
    """Has the job stop at the step that is under way, if that is the planned one."""
    if guard.steps + 1 == int(os.environ["STOP_AT"]):
        guard.request_stop()


def guarded(loops, above="", below=""):
    """A script whose guard tracks the model and the optimizer, and nothing else."""
    body = textwrap.indent(textwrap.dedent(loops).strip("\n"), "    ")
    return f"{textwrap.dedent(above)}\n{GUARD}{body}\n{textwrap.dedent(below)}\n"


def plain(value):
    """A copy that can be compared with `==`."""
    if isinstance(value, torch.nn.Module):
        return plain(value.state_dict())
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, dict):
        return [(key, plain(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | deque):
        return [plain(item) for item in value]
    return value


class Job:
    """A folder in which a script is started again and again."""

    def __init__(self, parent, text):
        self.folder = Path(parent, f"job-{next(_numbers)}")
        (self.folder / "out").mkdir(parents=True)
        self.edit(text)

    def edit(self, text):
        self.script = self.folder / f"train_{next(_numbers)}.py"
        self.script.write_text(HEAD + textwrap.dedent(text))
        linecache.checkcache()

    def run(self, stop_at=0, **env):
        """Returns the results, or None if the job has stopped."""
        env = {"STOP_AT": stop_at, "PREEMPT_DIR": self.folder / "run", **env}
        before, cwd = dict(os.environ), os.getcwd()
        os.environ.update({name: str(value) for name, value in env.items()})
        os.chdir(self.folder / "out")
        internals.pretend_new_process()
        try:
            with contextlib.suppress(Preempted), mock.patch.object(frames, "user_frames", _scripts_frames):
                found = runpy.run_path(str(self.script), run_name="training")
                files = {path.name: _read(path) for path in Path().iterdir()}
                return {"result": plain(found["result"]), "weights": plain(found["model"]), "files": files}
        finally:
            os.chdir(cwd)
            os.environ.clear()
            os.environ.update(before)

    def steps(self):
        return max(int(path.name.split("-")[1].split(".")[0]) for path in self.folder.glob("run/step-*"))


def _scripts_frames(user_frames=frames.user_frames):
    """As in a process of its own. The test's lines and arguments would make each start another training."""
    return list(itertools.takewhile(lambda frame: frame.f_code is not Job.run.__code__, user_frames()[1:]))


def _read(path):
    return plain(torch.load(path)) if path.suffix == ".pt" else path.read_text()


def assert_exact(folder, text, stops=None):
    """Stops a job once at each step, and another at every step in a row. Returns the script's `result`."""
    calm = Job(folder, text)
    expected = calm.run()
    stops = stops or range(1, calm.steps() + 1)
    stopped = 0
    for step in stops:
        job = Job(folder, text)
        found = job.run(step)
        stopped += found is None
        assert (found or job.run()) == expected, f"after a stop at step {step}"
    assert stopped >= len(stops) - 1 > 0, "only the last step may finish in place of stopping"
    job = Job(folder, text)
    found = next(filter(None, map(job.run, [*stops, 0])))
    assert found == expected, "after a stop at every step"
    return expected["result"]
