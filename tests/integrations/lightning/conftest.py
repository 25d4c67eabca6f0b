from importlib.metadata import version
from pathlib import Path

import pytest

from tests.support.jobs import Job

TRAIN = Path(__file__).with_name("train.py")
needs_newest = pytest.mark.skipif(
    version("lightning").startswith(("2.4.", "2.5.")), reason="it uses what Lightning 2.6 has added"
)
PRELOAD = ("preempt.integrations.lightning", "torchdata.stateful_dataloader")


class LightningJob(Job):
    """Runs train.py, with no scheduler."""

    script, preload = TRAIN, PRELOAD

    def launch(self, *events, strategy, **spec):
        """Start one process, and let Lightning start two ranks."""
        spec = self.spec(*events, trainer={"strategy": strategy, "devices": 2}, **spec)
        return self.sandbox.python(TRAIN, spec, preload=PRELOAD)


undisturbed = LightningJob.undisturbed


@pytest.fixture
def job(sandbox):
    return LightningJob(sandbox)
