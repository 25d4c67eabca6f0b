"""After a restart, each of a job's trainings gets its own checkpoint, or is refused."""

import argparse
import contextlib
import datetime
import json
import os
import re
import runpy
import sys
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from preempt import Config, Guard, PreemptError
from preempt._run.earlier_run import EarlierRun
from preempt._run.fingerprint import Fingerprint
from preempt._script.identity import settings
from preempt._training import fingerprinting
from tests.run.starts import forget_fingerprints, stop_once, train
from tests.support import internals
from tests.support.jobs import recorded
from tests.support.processes import calling

TRAININGS = {
    "seed": [{"seed": seed} for seed in (1, 2, 3, 4)],
    "learning rate": [{"lr": lr} for lr in (0.1, 0.05, 0.02, 0.01)],
    "length": [{"epochs": n} for n in (2, 3, 4, 5)],
    "data": [{"data": data} for data in (1.0, 0.5, 0.25, 0.125)],
}
DRAWS_ITS_SEED = """
import random

def stage(stop_at):
    seed = random.SystemRandom().randrange(10**8)
    return train(seed=seed, stop_at=stop_at)
"""
NO_ERROR = contextlib.nullcontext()


def undisturbed(trainings):
    return [train(**each, dir=f"alone/{len(list(Path().glob('alone/*')))}")[0] for each in trainings]


@pytest.mark.parametrize("processes", ["one", "one each"])
@pytest.mark.parametrize("skips", [True, False])
@pytest.mark.parametrize("what", TRAININGS)
@pytest.mark.soak_cases(keep_one_in=3)
def test_a_loop_of_trainings_that_is_stopped_twice(starts, warnings, what, skips, processes):
    expected, done, began = undisturbed(TRAININGS[what]), {}, {}

    def script():
        for index, each in enumerate(TRAININGS[what]):
            if processes == "one each":
                starts.new_process()
            if not (skips and index in done):
                done[index], at = train(**each, stop_at=3 if index in (1, 3) else None)
                began.setdefault(index, at)

    for _ in range(3):
        with starts():
            script()
    assert list(done.values()) == expected
    assert list(began.values()) == [0, 3, 0, 3]
    assert not warnings()


def hide_variables(monkeypatch):
    """So that the test's own variables do not tell its trainings apart."""
    monkeypatch.setattr(settings, "_variables", lambda _frame: {})


def test_trainings_that_differ_only_in_the_environment(starts, monkeypatch):
    hide_variables(monkeypatch)
    expected, done = undisturbed(TRAININGS["data"]), {}
    for _ in range(2):
        with starts():
            for fold in range(len(done), 4):
                starts.new_process()
                monkeypatch.setenv("FOLD", str(fold))
                done[fold] = train(**TRAININGS["data"][fold], stop_at=3 if fold == 1 else None)[0]
    assert list(done.values()) == expected


@pytest.mark.parametrize("names", [[None, None], ["a", "b"]])
def test_trainings_that_nothing_tells_apart_are_refused_in_the_first_attempt(starts, names):
    def replicate():
        with Guard(name=names[len(recorded("job", "end", "outcome"))]) as guard:
            guard.resume(state={})
            while guard.steps < 3:
                guard.step()

    with starts(), contextlib.suppress(PreemptError):
        while len(recorded("job", "end", "outcome")) < 2:
            replicate()
    assert recorded("job", "end", "outcome") == ["finished", "finished" if names[0] else "failed"]


@pytest.mark.parametrize("what", TRAININGS)
def test_a_restart_between_two_trainings_starts_the_second_afresh(starts, what):
    first, second = TRAININGS[what][:2]
    with starts():
        train(**first)
    with starts():
        found = train(**second)
    assert found == (undisturbed([second])[0], 0)


@pytest.mark.parametrize("options", [{}, {"dir": "run"}])
def test_a_finished_run_is_not_passed_off_as_a_longer_one(starts, options, monkeypatch):
    hide_variables(monkeypatch)
    for epochs in (2, 5):
        with (
            starts(),
            pytest.raises(PreemptError, match="epochs was 2 and is 5 now") if epochs == 5 else NO_ERROR,
        ):
            train(epochs=epochs, **options)


@pytest.mark.parametrize("named", [False, True])
def test_a_script_that_is_edited_to_more_epochs_in_the_queue_goes_on(starts, named):
    began = []
    for epochs in (2, 4):
        with starts():
            for seed, stop_at in ((1, None), (2, 3)):
                weights, at = train(seed, epochs=epochs, stop_at=stop_at, dir=str(seed) if named else None)
                began.append(at)
    assert began == [0, 4, 3] and [weights] == undisturbed([{"seed": 2, "epochs": 4}])


def test_a_new_job_extends_a_finished_run(starts, warnings):
    train(epochs=2, dir="run")
    with starts():
        assert train(epochs=5, dir="run") == (undisturbed([{"epochs": 5}])[0], 4) and not warnings()


@pytest.mark.parametrize("options", [{}, {"dir": "run"}])
def test_an_unseeded_script_that_reloads_its_own_optimizer_stays_finished(starts, warnings, options):
    for restart in range(2):
        lr = 0.001 if restart else 0.1
        with starts(), Guard(**options) as guard:
            torch.seed()
            model = torch.nn.Linear(2, 1)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            optimizer.param_groups[0]["lr"] = lr
            guard.resume(model=model, optimizer=optimizer)
            assert guard.finished == (lr != 0.1)


def test_a_finished_run_is_not_handed_to_a_command_with_another_variable(starts, monkeypatch):
    began = []
    for value in ("a", "b", "b"):
        monkeypatch.setenv("FOLD", value)
        with starts():
            began.append(train()[1])
    assert began == [0, 0, 6]


def test_a_loop_over_the_configs_that_are_left(starts, warnings):
    def fit(config):
        return train(data=config.data, stop_at=3 if config.data == 0.5 else None)[0]

    done = []
    for _ in range(2):
        with starts():
            for _index, each in enumerate(TRAININGS["data"][len(done) :]):
                done.append(fit(argparse.Namespace(**each)))
    assert done == undisturbed(TRAININGS["data"]) and not warnings()


def test_evidence_for_two_runs_is_refused_and_neither_is_touched(starts):
    def script(folds):
        for index, fold in enumerate(folds):
            with Guard() as guard:
                guard.resume(state={})
                stop_once(guard, index * fold)
                guard.step()

    with starts():
        script([0, 1])
    with (
        starts(),
        pytest.raises(PreemptError, match=r"has index .* in common with .*-0, but fold .* with .*-1"),
    ):
        script([1])
    assert recorded("job", "end", "outcome") == ["finished", "stopped"]


@pytest.mark.parametrize("skips", [False, True])
def test_a_script_that_asks_before_resume_whether_it_has_finished(starts, warnings, skips):
    def fit(seed):
        with Guard() as guard:
            if guard.finished:
                return
            torch.manual_seed(seed)
            guard.resume()
            while guard.steps < 4:
                stop_once(guard, 2 if seed == 3 else None)
                guard.step()
                steps.append(seed)

    steps = []
    for restart in range(2):
        with starts():
            list(map(fit, [3] if skips and restart else [1, 2, 3]))
    assert steps == [1] * 4 + [2] * 4 + [3] * 4
    assert len(list(Path("job").glob("*/run.json"))) == 3 and not warnings()


def test_a_failure_before_resume_goes_into_no_other_trainings_record(starts):
    with starts():
        train(1)
        train(2, stop_at=3)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # So it joins on entry.
    try:
        with starts(), pytest.raises(KeyError), Guard():
            raise KeyError
    finally:
        dist.destroy_process_group()
    assert recorded("job", "end", "outcome") == ["finished", "stopped"]


@pytest.mark.parametrize("stop", ["in the second", "between them"])
def test_a_skipped_stage(starts, warnings, stop):
    def stages():
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 1)
        if not Path("stage-1.pt").exists():
            train(model=model)
            torch.save(model.state_dict(), "stage-1.pt")
            if is_disturbed and stop == "between them":
                return None
        model.load_state_dict(torch.load("stage-1.pt"))
        return train(model=model, stop_at=3 if is_disturbed and stop == "in the second" else None)

    is_disturbed, found = False, []
    expected = stages()[0]
    Path("stage-1.pt").unlink()
    is_disturbed = True
    while not any(found):
        with starts():
            found.append(stages())
    assert found[-1] == (expected, 3 if stop == "in the second" else 0) and not warnings()


def test_a_seed_that_failed_does_not_hand_its_checkpoint_to_the_next(starts):
    with starts():
        torch.manual_seed(1)
        with pytest.raises(KeyError), Guard() as guard:
            guard.resume(model=torch.nn.Linear(2, 1))
            guard.step()
            guard.save()
            raise KeyError
        starts.new_process()
        assert train(2)[1] == 0


@pytest.mark.parametrize("draws", [False, True])
def test_stages_that_have_a_new_seed_on_each_start_keep_their_checkpoints(starts, tmp_path, draws):
    script = tmp_path / "draws.py"  # A file of its own, since we read the source to see a drawn seed.
    script.write_text(
        DRAWS_ITS_SEED if draws else "def stage(stop_at):\n    return train(None, stop_at=stop_at)\n"
    )
    stage, began = runpy.run_path(str(script), {"train": train})["stage"], []
    for _ in range(3):
        with starts():
            for stop_at in (None, 2, 3):
                began.append(stage(stop_at)[1])
    assert began == [0, 6, 2, 6, 6, 3]


def test_runs_with_no_evidence_go_by_order(starts):
    for _ in range(2):
        with starts():
            began = [train(seed, stop_at=stop_at)[1] for seed, stop_at in ((1, None), (2, 3))]
        forget_fingerprints()
    assert began == [6, 3]


@pytest.mark.parametrize("abandon", [False, True])
def test_a_home_made_search_is_refused_unless_it_may_abandon_a_run(starts, abandon):
    with starts():
        train(lr=0.1)
        train(lr=0.2, stop_at=3)
    with starts():
        if abandon:
            found = [train(lr=lr, abandon_unfinished=True) for lr in (0.03, 0.04)]
            assert found == [(each, 0) for each in undisturbed([{"lr": 0.03}, {"lr": 0.04}])]
        else:
            with pytest.raises(PreemptError, match="abandon_unfinished=true"):
                train(lr=0.03)
            assert recorded("job", "end", "outcome") == ["finished", "stopped"]


@pytest.mark.parametrize(("abandon", "began_at"), [(False, 3), (True, 0)])
def test_a_jobs_only_training_goes_on_whatever_its_arguments(starts, monkeypatch, abandon, began_at):
    began = []
    for tag in ("17", "4711"):
        monkeypatch.setattr("sys.argv", [sys.argv[0], "--tag", tag])
        with starts():
            began.append(train(stop_at=3 if tag == "17" else None, abandon_unfinished=abandon)[1])
    assert began == [began_at]


def test_an_agent_that_comes_back_with_another_hyperparameter_is_refused(starts, monkeypatch):
    for fraction in ("0.1", "0.25"):
        monkeypatch.setattr("sys.argv", [sys.argv[0], f"--dropout={fraction}"])
        refusal = pytest.raises(PreemptError, match=r"--dropout on the command line was 0\.1 and is 0\.25")
        with starts(), NO_ERROR if fraction == "0.1" else refusal:
            train(stop_at=3)


def test_a_dir_with_the_time_in_it_finds_its_run(starts):
    began = []
    for time_of_day in ("10-00-00", "10-45-07", "11-30-59"):
        with starts():
            for seed in (1, 2):
                folder = f"out/{datetime.date.today()}/{time_of_day}/{seed}"
                began.append(train(seed, dir=folder, stop_at=3 if seed == 2 else None)[1])
    assert began == [0, 6, 3, 6, 6]


def test_names_that_only_look_like_times_are_not_mixed_up(starts):
    names, done = ["split-70-15-15", "split-80-10-10"], {}
    for _ in range(2):
        with starts():
            for name in names[len(done) : len(done) + 1]:
                done[name] = train(name=name)[1]
    assert list(done.values()) == [0, 0]


def test_a_jobs_only_training_goes_on_if_a_helper_draws_its_seed(starts):
    began = []
    while len(began) < 2:
        with starts(), Guard() as guard:
            torch.manual_seed(34623595 + len(began))
            began.append(guard.resume(state={}) and guard.steps)
            stop_once(guard, 1)
            guard.step()
    assert began == [None, 1]


def test_a_named_folder_that_another_training_has_finished_is_refused(starts):
    with starts():
        train(name="run")
    with starts(), pytest.raises(PreemptError, match=r"the optimizer's lr was 0\.1 and is 0\.5 now"):
        train(name="run", lr=0.5)


def test_passing_over_a_finished_training_reads_few_other_runs(starts, monkeypatch):
    def script():
        for seed in range(12):
            train(seed, epochs=1, stop_at=1 if seed == 11 else None)

    with starts():
        script()
    reads, read = [], EarlierRun.read
    monkeypatch.setattr(EarlierRun, "read", lambda folder: reads.append(folder) or read(folder))
    with starts():
        script()
    assert 12 < len(reads) <= 12 * 9


def seeds_on_ranks(skips):
    dist.init_process_group("gloo")
    for seed in (2,) if skips else (1, 2):
        with Guard() as guard:  # The ranks meet here, before there is a seed or a model.
            torch.manual_seed(seed)
            state = {"weights": torch.randn(2)}
            guard.resume(state=state)
            while guard.steps < 4:
                state["weights"] += 1
                stop_once(guard, 2 if seed == 2 else None)
                guard.step()
        os.write(1, f"seed {seed}: {state['weights'].tolist()} in {guard.dir.name[-2:]}\n".encode())
    dist.destroy_process_group()


def test_all_ranks_go_to_the_run_that_rank_0_has_recognized(sandbox):
    # The argument is in the run's name, so both starts get the same one.
    command = calling(lambda: seeds_on_ranks(bool(internals.restarts())))
    for restart, code in enumerate([75, 0]):
        ranks = sandbox.ranks(*command, env=internals.restart_env(sandbox.folder / "job", restart))
        assert ranks.wait() == [code, code], ranks.output
    torch.manual_seed(2)
    weights = torch.randn(2) + 1 + 1 + 1 + 1
    assert ranks.output.count(f"seed 2: {weights.tolist()} in -1") == 2
    assert recorded(sandbox.folder, "start", "attempt") == [0, 0, 1]


def test_looking_at_the_script_keeps_none_of_its_objects_alive():
    loaded = torch.zeros(1)
    alive = weakref.ref(loaded)
    settings.around_the_guard()
    del loaded
    assert alive() is None


def test_no_text_and_no_unread_variable_is_written_down(starts, monkeypatch):
    monkeypatch.setenv("DATABASE", "hunter2")
    monkeypatch.setenv("NEVER" + "_NAMED".lower().upper(), "1")
    monkeypatch.setattr("sys.argv", ["train.py", "hunter2==", "--db=me:hunter2@db", "--pin", "987654"])
    config = {"webhook": "https://hooks.invalid/hunter2", "urls": ["hunter2"], "api_key": 987654}
    with starts(), Guard(dir="run") as guard:
        guard.resume(config=config, model=torch.nn.Linear(1, 1))
        guard.step()
    text = Path("run/run.json").read_text()
    assert "config.webhook" in text and not re.search("hunter2|987654|NEVER_NAMED", text)


def test_odd_objects_give_what_they_can(starts):
    with torch.device("meta"):
        huge = torch.nn.Linear(10**5, 10**5)
    config = {"sparse": torch.eye(2).to_sparse(), "history": list(range(99)), "depth": 3}
    config["self"] = config
    with Guard() as guard:
        objects = {"lazy": torch.nn.LazyLinear(2), "huge": huge}
        found = fingerprinting.at_resume(Fingerprint(), Config(), objects, None)
        guard.resume()
    assert found.identity["the size of huge"] == 10**10 + 10**5
    assert json.loads((guard.dir / "run.json").read_text())["fingerprint"]["arguments"]
    assert 3 in found.arguments.values()
