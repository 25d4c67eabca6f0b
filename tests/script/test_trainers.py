"""Plain attributes of modules, callbacks and trainers come back, and so do the weights of a loss."""

from pathlib import Path

import pytest

from tests.integrations.lightning.conftest import PRELOAD
from tests.support.processes import HUGGING_FACE

JOB = Path(__file__).with_name("trainers_job.py")


@pytest.mark.parametrize(("framework", "preload"), [("lightning", PRELOAD), ("transformers", HUGGING_FACE)])
def test_plain_state_comes_back(sandbox, framework, preload):
    pytest.importorskip(framework)

    def run(folder, stop_at, code):
        process = sandbox.python(JOB, framework, stop_at, env={"RUN": folder}, preload=preload)
        assert process.wait() == code, process.output
        return process.output.rpartition("result")[2]

    for step in (2, 4, 7):  # In an epoch, at its end, and in the next.
        run("run", step, 75)
    assert run("run", 0, 0) == run("calm", 0, 0)
