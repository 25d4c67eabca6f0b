"""Where a sweeper picks the trials, a trial gets only a run with its own parameters."""

import types

import optuna
import pytest
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf
from optuna.trial import TrialState

from preempt import Guard
from tests.run.starts import forget_fingerprints
from tests.support.docs import python_blocks
from tests.support.jobs import recorded
from tests.support.processes import warm_tasks

pytestmark = pytest.mark.slow


def add_up(rate, stops, late=lambda: 1, **options):
    """Ten steps of `rate`. Nothing that is tracked says what the rate is."""
    state = {"total": 0.0}
    with Guard(**options) as guard:
        guard.resume(state=state)
        rate *= late()
        while guard.steps < 10:
            state["total"] += rate
            if stops and guard.steps == 4 and not guard.restarts:
                guard.request_stop()
            guard.step()
    return state["total"]


def objective(trial, **options):
    return add_up(trial.suggest_float("rate", 0.01, 1), trial.number == 2, **options)


def optimize(study, **options):
    study.optimize(lambda trial: objective(trial, **options), n_trials=4)


def ask_and_tell(study, **options):
    for _ in range(4):
        trial = study.ask()
        study.tell(trial, add_up(trial.suggest_float("rate", 0.01, 1), trial.number == 2, **options))


def suggest_inside_the_guard(study, **options):
    def late(trial):
        return add_up(1, trial.number == 2, lambda: trial.suggest_float("rate", 0.01, 1), **options)

    study.optimize(late, n_trials=4)


def right_scores(study):
    trials = study.get_trials(states=[TrialState.COMPLETE])
    assert [each.value for each in trials] == pytest.approx([10 * each.params["rate"] for each in trials])
    return len(trials)


@pytest.mark.parametrize("search", [optimize, ask_and_tell, suggest_inside_the_guard])
@pytest.mark.parametrize("options", [{}, {"dir": "run"}, {"name": "trial"}])
def test_a_study_goes_on_with_new_trials(starts, search, options):
    study = optuna.create_study()
    for _ in range(2):
        with starts():
            search(study, **options)
    assert right_scores(study) == 6


def test_a_seeded_study_that_is_replayed_keeps_its_work(starts, warnings):
    for _ in range(2):
        with starts():
            optimize(study := optuna.create_study(sampler=optuna.samplers.RandomSampler(0)))
    assert right_scores(study) == 4 and not warnings()
    assert recorded("job", "resume", "step") == [0, 0, 0, 10, 10, 5, 0]


def test_an_interrupted_trial_that_is_queued_again_resumes_and_the_next_is_new(starts):
    study = optuna.create_study()
    with starts():
        optimize(study)
    study.enqueue_trial(study.trials[2].params)
    with starts():
        optimize(study)
        assert add_up(3, False) == 30  # The last training, after the study, is no trial.
    assert right_scores(study) == 6
    assert recorded("job", "resume", "step") == [0, 0, 0, 5, 0, 0, 0, 0]


def test_the_best_trials_final_training_is_not_taken_for_that_trial(starts):
    def final(best):
        return add_up(2 * best.params["rate"], True)

    study = optuna.create_study()
    with starts():
        study.optimize(objective, n_trials=2)
        final(study.best_trial)
    with starts():
        assert final(study.best_trial) == pytest.approx(2 * study.best_value)
    assert recorded("job", "resume", "step") == [0, 0, 0, 5]


def test_a_study_that_an_earlier_version_began_goes_on_with_new_runs(starts):
    study = optuna.create_study()
    with starts():
        optimize(study)
    forget_fingerprints()
    with starts():
        optimize(study)
    assert right_scores(study) == 6


def as_hyperopt(rate, monkeypatch):
    """No other sweeper is installed, so this is a function with its module's name, which calls ours."""
    fmin = types.FunctionType((lambda fn, point: fn(point)).__code__, {"__name__": "hyperopt.fmin"})
    return fmin(lambda point: add_up(point["rate"], rate == 2), {"rate": rate})


def as_hydra_plugin(rate, monkeypatch):
    hydra = {"sweeper": {"_target_": "a.Sweeper"}, "job": {"num": 0}, "overrides": {"task": [f"rate={rate}"]}}
    monkeypatch.setattr(HydraConfig.instance(), "cfg", OmegaConf.create({"hydra": hydra}))
    return add_up(rate, rate == 2)


def as_wandb_command(rate, monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    monkeypatch.setattr("sys.argv", ["train.py", f"--rate={rate}"])
    return add_up(rate, rate == 2)


@pytest.mark.parametrize("run_trial", [as_hyperopt, as_hydra_plugin, as_wandb_command])
def test_other_sweepers(starts, monkeypatch, run_trial):
    with starts():
        [run_trial(rate, monkeypatch) for rate in (1, 2)]
    with starts():
        assert [run_trial(rate, monkeypatch) for rate in (3, 2)] == [30, 20]
    assert sorted(recorded("job", "resume", "step")) == [0, 0, 0, 5]


def test_the_manuals_optuna_recipe_resumes_the_interrupted_trial(slurm):
    (recipe,) = [block for block in python_blocks("docs/guard.md") if "optuna" in block]
    stop = "(trial.number, guard.steps, guard.restarts) == (2, 4, 0) and guard.request_stop()"
    (slurm.folder / "study.py").write_text(recipe.replace("guard.step()", f"{stop}; guard.step()"))
    job = slurm.sbatch("#!/bin/bash\n#SBATCH --requeue\nsrun python study.py\n", env=warm_tasks())
    assert (job.wait(), job.restarts) == ("COMPLETED", 1), job.output
    assert recorded(slurm.folder, "resume", "step") == [0, 0, 0, 5, 0]

    trials = optuna.load_study(study_name="study", storage=f"sqlite:///{slurm.folder}/study.db").trials
    undisturbed = {}
    exec(recipe.partition("study = ")[0].replace("runs/study", str(slurm.folder / "alone")), undisturbed)
    assert [each.value for each in trials] == [undisturbed["objective"](each) for each in trials]
