"""Runs tests/support/train.py, and reads what it leaves.

    def test_a_stop_outlasts_a_slow_save(job):
        job.run(
            send("USR2", 3, rank=1),
            at(3, hold, rank=0),
            at("saving", sleeps(1), lambda me: say(me.guard.steps)),
            codes=[75, 75],
            options={"keep": 1},
        )
        assert job.steps("save") == [3]
        job.finishes_exactly()

tests/support/events.py has `at` and the usual actions, and train.py lists the places and the settings.
"""

import functools
import json
import os
import re
import tempfile
from pathlib import Path

from preempt._run import record
from tests.support.events import at, encode, signals
from tests.support.processes import Sandbox

TRAIN = Path(__file__).with_name("train.py")


def send(name, place, **where):
    """The event in which a rank sends itself a signal."""
    return at(place, signals(name), **where)


def stops(output):
    """The (step, cause) of each `Preempted` that the ranks caught, as the training scripts report it."""
    return [(int(step), cause) for step, cause in re.findall(r"stopped at step (\d+), cause=(\w+)", output)]


def results(folder, prefix="result"):
    found = [json.loads(path.read_text()) for path in sorted(Path(folder).glob(f"{prefix}-*.json"))]
    assert found, "no rank finished"
    return found


def recorded(folder, kind, *fields):
    """The events of one kind in the records below `folder`, oldest first, or only some `fields` of each."""
    # `rglob` would raise if a running job removes or renames a staging folder meanwhile.
    runs = [Path(place) for place, _, names in os.walk(folder) if record.FILE in names]
    found = [event for run in runs for event in record.read(run)]
    events = sorted((event for event in found if event["event"] == kind), key=lambda event: event["at"])
    if len(fields) == 1:
        return [event[fields[0]] for event in events]
    return [tuple(event[field] for field in fields) for event in events] if fields else events


@functools.cache
def _undisturbed(script, preload, size, scenario):
    with tempfile.TemporaryDirectory() as folder:
        ranks = Sandbox(folder).ranks(script, scenario, size=size, preload=preload)
        assert ranks.wait() == [0] * size, ranks.output
        return results(folder)


class Job:
    """A training job with no scheduler, in the folder `run` of a sandbox."""

    script, preload = TRAIN, ()

    def __init__(self, sandbox):
        self.sandbox = sandbox
        self.dir = sandbox.folder / "run"

    @classmethod
    def undisturbed(cls, size, **spec):
        """The results of a run that nothing happens to."""
        return _undisturbed(cls.script, cls.preload, size, encode(**spec))

    def spec(self, *events, options=None, **spec):
        """The script's argument, for a test that starts it in a way of its own."""
        return encode(*events, options={"dir": str(self.dir), **(options or {})}, **spec)

    def start(self, *events, size=2, env=None, **spec):
        scenario = self.spec(*events, **spec)
        return self.sandbox.ranks(self.script, scenario, size=size, env=env, preload=self.preload)

    def run(self, *events, codes, **spec):
        """Run one attempt, with a rank for each of the expected exit `codes`, and return its output."""
        ranks = self.start(*events, size=len(codes), **spec)
        found = ranks.wait()
        assert found == codes, f"the exit codes are {found}, and not {codes}:\n{ranks.output}"
        return ranks.output

    def finishes_exactly(self, size=2, options=None, env=None, resumes_at=None, **spec):
        """Run to the end, from the step `resumes_at` if it is given, and compare with an undisturbed run."""
        output = self.run(codes=[0] * size, options=options, env=env, **spec)
        assert results(self.sandbox.folder) == self.undisturbed(size, **spec)
        assert resumes_at in (None, self.steps("resume")[-1]), output
        return output

    def checkpoints(self):
        return sorted(path.name for path in self.dir.glob("step-*"))

    def events(self, kind, *fields):
        return recorded(self.dir, kind, *fields)

    def steps(self, kind):
        """The step of each "resume", "stop", "save" or "end" in the record."""
        return self.events(kind, "step")


undisturbed = Job.undisturbed
