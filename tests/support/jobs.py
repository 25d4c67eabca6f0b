"""Runs tests/support/train.py, and reads what it leaves."""

import json
import re
import tempfile
from pathlib import Path

from preempt._run import record
from tests.support.processes import Sandbox

TRAIN = Path(__file__).with_name("train.py")
_undisturbed = {}


def at(step, do, *, rank=None, attempt=0, training=0):
    return {"step": step, "do": do, "rank": rank, "attempt": attempt, "training": training}


def send(name, step, **where):
    return at(step, f"send({name!r})", **where)


def stops(output):
    """The (step, cause) of each `Preempted` that the ranks caught."""
    return [(int(step), cause) for step, cause in re.findall(r"stopped at step (\d+), cause=(\w+)", output)]


def results(folder, prefix="result"):
    found = [json.loads(path.read_text()) for path in sorted(Path(folder).glob(f"{prefix}-*.json"))]
    assert found, "no rank finished"
    return found


def undisturbed(size, **spec):
    """The results of a run that nothing happens to."""
    key = json.dumps([size, spec])
    if key not in _undisturbed:
        with tempfile.TemporaryDirectory() as folder:
            ranks = Sandbox(folder).ranks(TRAIN, json.dumps(spec), size=size)
            assert ranks.wait() == [0] * size, ranks.output
            _undisturbed[key] = results(folder)
    return _undisturbed[key]


class Job:
    """A training job with no scheduler, in the folder `run` of a sandbox."""

    def __init__(self, sandbox):
        self.sandbox = sandbox
        self.dir = sandbox.folder / "run"

    def spec(self, *events, options=None, **spec):
        return json.dumps({"events": events, "options": {"dir": str(self.dir), **(options or {})}, **spec})

    def start(self, *events, size=2, env=None, **spec):
        return self.sandbox.ranks(TRAIN, self.spec(*events, **spec), size=size, env=env)

    def run(self, *events, codes, **spec):
        """Run one attempt, with a rank for each of the expected exit `codes`, and return its output."""
        ranks = self.start(*events, size=len(codes), **spec)
        assert ranks.wait() == codes, ranks.output
        return ranks.output

    def finishes_exactly(self, size=2, options=None, **spec):
        output = self.run(codes=[0] * size, options=options, **spec)
        assert results(self.sandbox.folder) == undisturbed(size, **spec)
        return output

    def checkpoints(self):
        return sorted(path.name for path in self.dir.glob("step-*"))

    def events(self, kind):
        return [event for event in record.read(self.dir) if event["event"] == kind]
