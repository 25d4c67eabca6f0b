"""A short slice of the chaos soak."""

import pytest

from benchmarks.chaos.plan import make_trial
from benchmarks.chaos.trial import Trial


@pytest.mark.parametrize("seed", range(3))
def test_random_faults_cost_nothing(sandbox, seed):
    trial = Trial(make_trial(seed, on_slurm=False), sandbox.folder)
    trial.run_locally()
    assert trial.all_hits()
