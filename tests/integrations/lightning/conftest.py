import json
import tempfile
from pathlib import Path

import pytest

from tests.support.jobs import Job, results
from tests.support.processes import Sandbox

TRAIN = Path(__file__).with_name("train.py")
PRELOAD = ("preempt.integrations.lightning",)
_undisturbed = {}


def undisturbed(size, **spec):
    key = json.dumps([size, spec])
    if key not in _undisturbed:
        with tempfile.TemporaryDirectory() as folder:
            ranks = Sandbox(folder).ranks(TRAIN, json.dumps(spec), size=size, preload=PRELOAD)
            assert ranks.wait() == [0] * size, ranks.output
            _undisturbed[key] = results(folder)
    return _undisturbed[key]


class LightningJob(Job):
    """Runs train.py, with no scheduler."""

    def start(self, *events, size=2, env=None, **spec):
        return self.sandbox.ranks(TRAIN, self.spec(*events, **spec), size=size, env=env, preload=PRELOAD)

    def launch(self, *events, strategy, **spec):
        """Start one process, and let Lightning start two ranks."""
        spec = self.spec(*events, trainer={"strategy": strategy, "devices": 2}, **spec)
        return self.sandbox.python(TRAIN, spec, preload=PRELOAD)

    def finishes_exactly(self, size=2, options=None, env=None, **spec):
        output = self.run(codes=[0] * size, options=options, env=env, **spec)
        assert results(self.sandbox.folder) == undisturbed(size, **spec)
        return output


@pytest.fixture
def job(sandbox):
    return LightningJob(sandbox)
