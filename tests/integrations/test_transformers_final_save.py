"""The Trainer's script survives a final save that fails."""

import errno

import pytest

from tests.integrations.test_transformers import jobs, pytestmark  # noqa: F401
from tests.support import internals


def fill_the_disk():
    import transformers

    def fail(*_args, **_kwargs):
        raise OSError(errno.ENOSPC, "full")

    transformers.PreTrainedModel.save_pretrained = fail


@pytest.mark.soak
def test_both_ranks_go_on_and_the_next_start_trains_again(jobs):  # noqa: F811
    how = {"name": "run", "args": {"max_steps": 2}}
    output = jobs.run(how | {"before": fill_the_disk}, codes=(0, 0), env=internals.restart_env("job"))
    assert "has no final checkpoint" in output
    trained = jobs.result("run")["weights"]
    jobs.run(how, codes=(0, 0), env=internals.restart_env("job", 1))
    assert (jobs.resumed_at("run"), jobs.result("run")["weights"]) == (0, trained)
