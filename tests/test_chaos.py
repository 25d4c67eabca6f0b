"""A short slice of the chaos benchmark, and proof that its oracle can fail."""

import collections
import itertools
from pathlib import Path

import pytest

from benchmarks.chaos.combined import oracle
from benchmarks.chaos.combined.injector import Run, Start
from benchmarks.chaos.combined.plan import FEATURES
from benchmarks.chaos.combined.trial import CombinedTrial
from benchmarks.chaos.faults import FAULTS
from benchmarks.chaos.injector import Hit
from benchmarks.chaos.plan import combined_trial_of, make_trial, trial_of
from benchmarks.chaos.trial import Trial
from tests.support import faulty_disk, slurm

SMALL = {"cold": False, "flavour": "plain", "size": 1, "workers": 0, "helpers": None}


def test_a_run_of_the_default_length_has_every_fault_several_times():
    planned = [strikes[0].get("fault") for seed in range(100) for strikes in make_trial(seed)["attempts"]]
    assert min(map(planned.count, FAULTS)) >= 5


def test_a_run_of_the_default_length_has_every_pair_of_features():
    combined = [plan for plan in map(make_trial, range(100)) if plan["features"]]
    pairs = collections.Counter(
        pair for plan in combined for pair in itertools.combinations(plan["features"], 2)
    )
    assert min(pairs[pair] for pair in itertools.combinations(FEATURES, 2)) >= 3
    assert {plan["chain"] for plan in combined} == {None, "array", "singleton"}
    assert sum(len(plan["attempts"]) for plan in combined) >= 140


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


@pytest.mark.soak
@pytest.mark.skipif(bool(slurm.unavailable()), reason=str(slurm.unavailable()))
def test_all_features_together_cost_nothing(sandbox):
    faults = [(0, "all ranks die of KILL"), (1, "all ranks die of ABRT"), (1, "warning")]
    trial = CombinedTrial(combined_trial_of(FEATURES, faults, retries=1, **SMALL), sandbox.folder)
    trial.run()
    assert [(each.fold, each.ended) for each in trial.attempts] == [
        *((0, "retried"), (0, "completed"), (1, "retried"), (1, "again")),
        *((0, "completed"), (1, "completed")),
    ]


def run_of(fold, fault=None, folder=None):
    """A run that trains from step 0, and is hit in step 9 if there is a `fault`."""
    hits = [Hit(name, "forward", [0], "task", 9) for name in FAULTS[fault].hits] if fault else []
    steps = {"saved_after": 9} if fault else {"saved_after": 24, "trained": 24}
    return Run(0, [{"fault": fault}], hits, fold=fold, dir=Path(folder or str(fold)), resumed_at=0, **steps)


DONE, CRASH = {0: 0, 1: 0}, "all ranks die of KILL"


@pytest.mark.parametrize(
    ("chain", "starts", "breach"),
    [
        (None, [([run_of(0), run_of(1, folder="0")], DONE)], "fold 1 has taken the run of fold 0"),
        (None, [([run_of(0, CRASH), run_of(0), run_of(1, CRASH)], {0: 0}), ([], {})], "not retried"),
        (None, [([run_of(0, CRASH), run_of(0, CRASH), run_of(0)], {0: 0})], "'retried', not again"),
        (None, [([run_of(0), run_of(1, "warning")], {0: 0}), ([run_of(1)], DONE)], "passed over a command"),
        ("array", [([run_of(0, "warning")], {0: 1}), ([], {})], "it ended as 'exit 1'"),
        ("array", [([run_of(0), run_of(1)], DONE), ([run_of(0)], DONE)], "after its chain had finished"),
    ],
    ids=["shared run", "shared retry", "extra retry", "skipped command", "failed link", "busy link"],
)
def test_the_oracle_finds_what_goes_wrong_between_features(chain, starts, breach):
    plan = {"retries": 1, "chain": chain, "folds": 2, "options": {"save_every_steps": 2}}
    starts = [Start("1", number, runs, codes) for number, (runs, codes) in enumerate(starts)]
    oracle.name_the_endings(plan, starts, "COMPLETED")
    with pytest.raises(AssertionError, match=breach):
        oracle.check_run_folders([run for start in starts for run in start.runs])
        oracle.check_runs(plan, starts)
        oracle.check_starts(plan, starts, requeues=[], extra_starts=[])
