"""After a restart, each of a job's trainings gets its own checkpoint, or says that it cannot tell."""

import argparse
import os
import random
import sys
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from preempt import Guard, PreemptError
from preempt._run import origin
from preempt._script import frames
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


def undisturbed(trainings):
    return [train(**each, dir=f"alone/{os.urandom(4).hex()}")[0] for each in trainings]


@pytest.mark.parametrize("processes", ["one", "one each"])
@pytest.mark.parametrize("skips", [True, False])
@pytest.mark.parametrize("what", TRAININGS)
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
    blind = argparse.Namespace(**{**vars(frames), "variables": lambda _frame: {}})
    monkeypatch.setattr("preempt._run.origin.frames", blind)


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


def test_trainings_that_nothing_tells_apart_go_by_order_with_a_warning(starts, warnings):
    def replicate(stop):
        with Guard() as guard:
            guard.resume(state={})
            while guard.steps < 3:
                stop_once(guard, *stop)
                guard.step()

    for _ in range(2):
        with starts():
            list(map(replicate, ([None], [2])))
    assert "nothing but the order tells it from" in warnings()


@pytest.mark.parametrize("what", TRAININGS)
def test_a_restart_between_two_trainings_starts_the_second_afresh(starts, warnings, what):
    first, second = TRAININGS[what][:2]
    with starts():
        train(**first)
    with starts():
        found = train(**second)
    assert found == (undisturbed([second])[0], 0)
    assert "this training is not the one in" in warnings()


@pytest.mark.parametrize("options", [{}, {"dir": "run"}])
def test_a_finished_run_is_not_passed_off_as_a_longer_one(starts, options, monkeypatch):
    hide_variables(monkeypatch)
    with starts():
        train(epochs=2, **options)
    with starts(), pytest.raises(PreemptError, match="the number of epochs was 2 and is 5 now"):
        train(epochs=5, **options)


@pytest.mark.parametrize("named", [False, True])
def test_a_script_that_is_edited_to_more_epochs_in_the_queue_goes_on(starts, warnings, named):
    began = []
    for epochs in (2, 4):
        with starts():
            for seed, stop_at in ((1, None), (2, 3)):
                weights, at = train(seed, epochs=epochs, stop_at=stop_at, dir=str(seed) if named else None)
                began.append(at)
    assert began == [0, 4, 3] and [weights] == undisturbed([{"seed": 2, "epochs": 4}])
    assert warnings().count("the number of epochs was 2 and is 4 now") == 1


def test_a_new_job_extends_a_finished_run(starts, warnings):
    train(epochs=2, dir="run")
    with starts():
        assert train(epochs=5, dir="run") == (undisturbed([{"epochs": 5}])[0], 4) and not warnings()


@pytest.mark.parametrize("options", [{}, {"dir": "run"}])
def test_an_unseeded_script_that_reloads_its_own_optimizer_stays_finished(starts, warnings, options):
    for lr in (0.1, 0.001):
        with starts(), Guard(**options) as guard:
            torch.seed()
            model = torch.nn.Linear(2, 1)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            optimizer.param_groups[0]["lr"] = lr
            guard.resume(model=model, optimizer=optimizer)
            assert guard.finished == (lr != 0.1)


def test_a_finished_run_that_differs_in_the_environment_alone_is_named(starts, warnings, monkeypatch):
    for pair in (("FOLD", "a"), ("FOLD", "b")):
        monkeypatch.setenv(*pair)
        with starts():
            train()
    assert "it differs from that run in FOLD" in warnings()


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
    def fit(index, fold):
        train(stop_at=3 if fold else None)

    def script(folds):
        for pair in enumerate(folds):
            fit(*pair)

    with starts():
        script([0, 1])
    with starts(), pytest.raises(PreemptError, match=r"index .* the finished run .* but fold .* unfinished"):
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


def test_a_skipped_stage(starts, warnings):
    def stages(stop_at):
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 1)
        if not Path("stage-1.pt").exists():
            train(model=model)
            torch.save(model.state_dict(), "stage-1.pt")
        model.load_state_dict(torch.load("stage-1.pt"))
        return train(model=model, stop_at=stop_at)

    expected = stages(None)[0]
    Path("stage-1.pt").unlink()
    for _ in range(2):
        with starts():
            found = stages(3)
    assert found == (expected, 3) and not warnings()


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


@pytest.mark.parametrize("seed", [lambda: None, lambda: random.SystemRandom().randrange(10**8)])
def test_stages_that_draw_a_new_seed_on_each_start_keep_their_checkpoints(starts, warnings, seed):
    began = []
    for _ in range(3):
        with starts():
            for stop_at in (None, 2, 3):
                began.append(train(seed(), stop_at=stop_at)[1])
    assert began == [0, 6, 2, 6, 6, 3]
    assert ("began with" in warnings()) if seed() is not None else not warnings()


def test_runs_with_no_evidence_go_by_order(starts, warnings):
    for _ in range(2):
        with starts():
            began = [train(seed, stop_at=stop_at)[1] for seed, stop_at in ((1, None), (2, 3))]
        forget_fingerprints()
    assert began == [6, 3] and "has noted only its order" in warnings()


@pytest.mark.parametrize("abandon", [False, True])
def test_a_home_made_search_is_refused_unless_it_may_abandon_a_run(starts, warnings, abandon):
    with starts():
        train(lr=0.1)
        train(lr=0.2, stop_at=3)
    with starts():
        if abandon:
            found = [train(lr=lr, abandon_unfinished=True) for lr in (0.03, 0.04)]
            assert found == [(each, 0) for each in undisturbed([{"lr": 0.03}, {"lr": 0.04}])]
            assert warnings().count("abandon_unfinished is set") == 1
        else:
            with pytest.raises(PreemptError, match="abandon_unfinished=true"):
                train(lr=0.03)
            assert recorded("job", "end", "outcome") == ["finished", "stopped"]


def test_an_agent_that_comes_back_with_other_arguments(starts, monkeypatch):
    with starts():
        train(stop_at=3)
    monkeypatch.setattr("sys.argv", [*sys.argv, "--lr=0.3"])
    with starts():
        with pytest.raises(PreemptError, match="abandon_unfinished=true"):
            train()
        monkeypatch.setenv("PREEMPT_ABANDON_UNFINISHED", "true")
        assert train()[1] == 0


def test_a_named_folder_that_another_training_has_finished_is_refused(starts):
    with starts():
        train(dir="run")
    with starts(), pytest.raises(PreemptError, match=r"optimizer\['lr'\] was 0.1 and is 0.5 now"):
        train(dir="run", lr=0.5)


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
    origin.of_callers()
    del loaded
    assert alive() is None


def test_no_secret_is_written_down(starts, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    monkeypatch.setenv("DATABASE", "hunter2")
    with starts(), Guard(dir="run") as guard:
        guard.resume(config={"api_key": "hunter2"})
    text = Path("run/run.json").read_text()
    assert "DATABASE" in text and "hunter2" not in text and "HF_TOKEN" not in text


def test_odd_objects_give_what_evidence_they_can():
    with torch.device("meta"):
        huge = torch.nn.Linear(10**5, 10**5)
    looped = {"sparse": torch.eye(2).to_sparse(), "history": list(range(99)), "began": 1.7e9, "depth": 3}
    looped["self"] = looped
    facts = origin.of_objects({"lazy": torch.nn.LazyLinear(2), "huge": huge, "looped": looped}, 1)
    assert facts["size"]["the size of huge"] == 10**10 + 10**5
    assert {name[-9:] for name in facts["value"]} == {"['depth']"}
