"""A short slice of the chaos benchmark, and proof that its oracle can fail."""

import pytest

from benchmarks.chaos.faults import FAULTS
from benchmarks.chaos.plan import make_trial, trial_of
from benchmarks.chaos.trial import Trial
from tests.support import faulty_disk

SMALL = {"cold": False, "flavour": "plain", "size": 1, "workers": 0, "helpers": None}


def test_a_run_of_the_default_length_has_every_fault_several_times():
    planned = [strikes[0].get("fault") for seed in range(100) for strikes in make_trial(seed)["attempts"]]
    assert min(map(planned.count, FAULTS)) >= 5


@pytest.mark.parametrize("seed", [17, 26])
def test_bursts_of_signals_cost_nothing(sandbox, seed):
    trial = Trial(make_trial(seed, attempts=3) | {"workers": 0}, sandbox.folder)
    trial.run()
    assert trial.attempts[0].hits


def test_single_faults_cost_nothing(sandbox):
    if reason := faulty_disk.unavailable():
        pytest.skip(reason)
    faults = ["warning", "hardware error", "ESTALE", "warning, short stall", "warning, full disk"]
    trial = Trial(trial_of("ranks", faults, **SMALL), sandbox.folder)
    trial.run()
    assert [each.ended for each in trial.attempts] == ["again"] * 5 + ["completed"]


@pytest.mark.parametrize(
    ("flaw", "breach"),
    [
        ({"options": {"exact": False}, "workers": 1}, "differ from an undisturbed run's"),
        ({"options": {"mode": "hands_off"}}, "it ended as 'exit"),
    ],
    ids=["inexact", "killed"],
)
def test_a_job_that_is_not_protected_is_a_breach(sandbox, flaw, breach):
    with pytest.raises(AssertionError, match=breach):
        Trial(trial_of("ranks", ["warning"], **SMALL | flaw), sandbox.folder).run()
