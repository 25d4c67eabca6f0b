"""Work that no checkpoint holds is named, a resume that drops it is refused, and right scripts go on.

Each script is a function of the guard, and returns its weights. `stop` is called last in each step.
"""

import contextlib
import copy
import logging
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim.optimizer import _global_optimizer_pre_hooks

from preempt import Guard, Preempted
from preempt.checkpoint import sums
from preempt.errors import CheckpointError
from tests.checkpoint.helpers import batch, network, train

STEPS = 8


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not _global_optimizer_pre_hooks


def loop(guard, stop, step):
    while guard.steps < STEPS:
        step(guard.steps)
        stop(guard.steps + 1)
        guard.step()


def weights(model):
    return [each.tolist() for each in model.parameters()]


def attempt(script, folder="run", stop_at=None):
    with Guard(dir=folder) as guard:
        return script(guard, lambda step: step == stop_at and guard.request_stop())


def stop_and_resume(script, stop_at):
    with pytest.raises(Preempted):
        attempt(script, stop_at=stop_at)
    return attempt(script)


def warnings_in(caplog):
    return [text for name, level, text in caplog.record_tuples if name == "preempt" and level > logging.INFO]


def tracking(*names, kind=torch.optim.AdamW, seeds=None, hook=False):
    def script(guard, stop):
        model = network(next(seeds) if seeds else 0)
        objects = {"model": model, "optimizer": kind(model.parameters(), lr=0.1), "first": model[0]}
        if "schedule" in names:
            objects["schedule"] = torch.optim.lr_scheduler.StepLR(objects["optimizer"], 1, 0.5)
        if hook:
            guard.on_checkpoint(lambda folder: (folder / "note").write_text("hello"))
        if names:
            guard.resume(**{name: objects[name] for name in names})

        def step(number):
            train(model, objects["optimizer"], [number])
            if "schedule" in names:
                objects["schedule"].step()

        loop(guard, stop, step)

    return script


def a_second_optimizer_joins_late(guard, stop):
    model, critic = network(), nn.Linear(4, 1)
    first, second = torch.optim.Adam(model.parameters()), torch.optim.RMSprop(critic.parameters())
    guard.resume(model=model, optimizer=first, critic=critic)
    loop(guard, stop, lambda n: (train(model, first, [n]), n >= 3 and train(critic, second, [n])))


def a_weight_beside_the_model(guard, stop):
    model, scale = network(), nn.Parameter(torch.ones(3))
    optimizer = torch.optim.SGD([*model.parameters(), scale], lr=0.1)
    guard.resume(model=model, optimizer=optimizer)
    loop(guard, stop, lambda n: (scale.sum().backward(), optimizer.step(), train(model, optimizer, [n])))


def a_copy_trains_and_the_original_is_tracked(guard, stop):
    student = copy.deepcopy(teacher := network())
    guard.resume(teacher=teacher, optimizer=(optimizer := torch.optim.SGD(student.parameters(), lr=0.1)))
    loop(guard, stop, lambda number: train(student, optimizer, [number]))


def a_loose_part_is_frozen_at_first(guard, stop):
    model, head = network(), nn.Linear(5, 1).requires_grad_(False)
    optimizer = torch.optim.SGD([*model.parameters(), *head.parameters()], lr=0.1)
    guard.resume(model=model, optimizer=optimizer)
    loop(guard, stop, lambda n: train(nn.Sequential(model, head.requires_grad_(n >= 2)), optimizer, [n]))


def many_rates_are_tried_first(guard, stop):
    guard.resume(model=(model := network()))
    for _ in range(6):
        train(twin := copy.deepcopy(model), torch.optim.Adam(twin.parameters()), [0])
    optimizer = torch.optim.Adam(model.parameters())
    loop(guard, stop, lambda number: train(model, optimizer, [number]))


LOSSES = {
    "a copy": (a_copy_trains_and_the_original_is_tracked, "weights that the SGD"),
    "thawed": (a_loose_part_is_frozen_at_first, r"parameter 6 of shape \(1, 5\)"),
    "after a search": (many_rates_are_tried_first, "state of the Adam"),
    "no resume()": (tracking(), r"state of the AdamW over 101 parameters.*weights that"),
    "no optimizer": (tracking("model"), "the state of the AdamW over 101 parameters[.,] "),
    "no model": (tracking("optimizer"), r"weights that the AdamW .*parameter 0 of shape \(8, 4\)"),
    "half a model": (tracking("first", "optimizer"), r"\(parameter 2 of shape \(8,\)"),
    "state from the start": (tracking("model", kind=torch.optim.Adagrad), "state of the Adagrad"),
    "no state, no seed": (tracking(kind=torch.optim.SGD, seeds=iter(range(9))), "weights that the SGD"),
    "a scheduled rate": (tracking("model", "schedule", kind=torch.optim.SGD), "state of the SGD"),
    "a hook for other things": (tracking("model", hook=True), "state of the AdamW"),
    "a late optimizer": (a_second_optimizer_joins_late, "state of the RMSprop over 5 parameters"),
    "a loose weight": (a_weight_beside_the_model, r"parameter 6 of shape \(3,\)"),
}


@pytest.mark.parametrize("case", LOSSES)
def test_what_would_be_lost_is_named_once_and_its_resume_is_refused(case, caplog):
    script, name = LOSSES[case]
    with pytest.raises(Preempted):
        attempt(script, stop_at=6)
    (warning,) = warnings_in(caplog)
    assert re.search(name, warning)
    with pytest.raises(CheckpointError, match=f"resumed without .*{name}"):
        attempt(script)
    assert [path.name for path in Path("run").glob("step-*")] == ["step-6"]


def test_the_warning_comes_in_the_second_step(caplog):
    heard = []
    with Guard(dir="run") as guard:
        tracking("model")(guard, lambda _: heard.append(len(warnings_in(caplog))))
    assert heard == [0, *[1] * (STEPS - 1)]


@pytest.mark.parametrize("stop_at", [1, STEPS - 1, STEPS])
def test_a_stop_at_the_first_or_the_last_step_is_no_way_round(stop_at):
    with pytest.raises(CheckpointError, match="weights that the AdamW"):
        stop_and_resume(tracking(), stop_at)
    assert not Path("run/finished.json").exists()


def test_a_script_that_swallows_the_error_saves_nothing():
    def script(guard, stop):
        model = network()
        optimizer = torch.optim.Adam(model.parameters())
        guard.resume(model=model)
        for number in range(guard.steps, STEPS):
            with contextlib.suppress(Exception):
                train(model, optimizer, [number])
                stop(number + 1)
                guard.step()

    with pytest.raises(CheckpointError, match="state of the Adam"):
        stop_and_resume(script, 3)
    assert [path.name for path in Path("run").glob("step-*")] == ["step-3"]


def test_a_module_that_leaves_trained_weights_out_of_its_state_is_found_on_resume():
    class Picky(nn.Linear):
        def state_dict(self, **options):
            return {"weight": super().state_dict(**options)["weight"]}

        def load_state_dict(self, state):
            super().load_state_dict(state, strict=False)

    def script(guard, stop):
        torch.manual_seed(0)
        optimizer = torch.optim.SGD((model := Picky(4, 2)).parameters(), lr=0.1)
        guard.resume(model=model, optimizer=optimizer)
        loop(guard, stop, lambda number: train(model, optimizer, [number]))

    with pytest.raises(CheckpointError, match=r"model\['bias'\]"):
        stop_and_resume(script, 3)


# Scripts that are right.


def saves_in_a_hook(guard, stop):
    optimizer = torch.optim.Adam((model := network()).parameters())
    if folder := guard.resume():
        for part, state in zip((model, optimizer), torch.load(folder / "mine.pt"), strict=True):
            part.load_state_dict(state)
    guard.on_checkpoint(lambda to: torch.save([model.state_dict(), optimizer.state_dict()], to / "mine.pt"))
    loop(guard, stop, lambda number: train(model, optimizer, [number]))
    return weights(model)


def saves_by_itself(guard, stop, own_stops=True):
    optimizer = torch.optim.Adam((model := network()).parameters())
    done, mine = 0, guard.dir / "mine.pt"
    if mine.exists():
        done, *states = torch.load(mine)
        for part, state in zip((model, optimizer), states, strict=True):
            part.load_state_dict(state)
    try:
        while done < STEPS:
            train(model, optimizer, [done])
            stop(done := done + 1)
            if guard.should_stop() if own_stops else guard.step():
                break
    finally:
        torch.save([done, model.state_dict(), optimizer.state_dict()], mine)
    return weights(model)


def has_no_state(guard, stop):
    optimizer = torch.optim.SGD((model := network()).parameters(), lr=0.1)
    guard.resume(model=model)
    loop(guard, stop, lambda number: train(model, optimizer, [number]))
    return weights(model)


def has_an_inner_loop(guard, stop):
    optimizer, kept = torch.optim.Adam((model := network()).parameters()), []
    guard.resume(model=model, optimizer=optimizer)

    def step(number):
        twin = copy.deepcopy(model)
        kept[:] = [twin, torch.optim.Adam(twin.parameters(), lr=0.1)]
        train(*kept, [number, number + 1])
        for mine, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            mine.grad = (mine - theirs).detach()
        optimizer.step()

    loop(guard, stop, step)
    return weights(model)


def reuses_its_inner_optimizer(guard, stop):
    optimizer = torch.optim.Adam((model := network()).parameters())
    inner = torch.optim.SGD((twin := network(1)).parameters(), lr=0.1)
    noise = torch.zeros(6, 4, requires_grad=True)
    attack = torch.optim.Adam([noise], lr=0.1)
    guard.resume(model=model, optimizer=optimizer)

    def step(number):
        twin.load_state_dict(model.state_dict())
        noise.detach().zero_()
        attack.state.clear()
        for _ in range(2):
            inner.zero_grad(), attack.zero_grad()
            twin(batch(number) + noise).square().mean().backward()
            inner.step(), attack.step()
        for mine, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            mine.grad = (mine - theirs).detach()
        optimizer.step()

    loop(guard, stop, step)
    return weights(model)


def is_a_gan_with_an_average(guard, stop):
    halves = {"g": network(0), "d": network(1)}
    optimizers = {f"opt_{name}": torch.optim.Adam(half.parameters()) for name, half in halves.items()}
    average = torch.optim.swa_utils.AveragedModel(halves["g"])
    guard.resume(**halves, **optimizers, average=average)

    def step(number):
        for name in "dg"[: 1 + number % 2]:
            train(halves[name], optimizers[f"opt_{name}"], [number])
        average.update_parameters(halves["g"])
        probe = nn.Linear(4, 1)
        train(probe, torch.optim.Adam(probe.parameters()), [0, 1])

    loop(guard, stop, step)
    return weights(average), weights(halves["d"])


def searches_for_a_rate_and_saves_in_a_hook(guard, stop):
    """The search's optimizer has the name of the real one, and none of its state."""
    model = network()
    train(twin := copy.deepcopy(model), optimizer := torch.optim.Adam(twin.parameters()), [0])
    folder = guard.resume()
    train(twin, search := torch.optim.Adam(twin.parameters(), lr=1.0), [0, 1])
    optimizer = torch.optim.Adam(model.parameters(), lr=search.defaults["lr"] / 100)
    for part, state in zip((model, optimizer), torch.load(folder / "mine.pt"), strict=True) if folder else ():
        part.load_state_dict(state)
    guard.on_checkpoint(lambda to: torch.save([model.state_dict(), optimizer.state_dict()], to / "mine.pt"))
    guard.save()
    loop(guard, stop, lambda number: train(model, optimizer, [number]))
    return weights(model)


class Bundle:
    """Holds a model and its optimizer, and gives copies of their states."""

    def __init__(self):
        self.model = network()
        self.optimizers = {"main": torch.optim.Adam(self.model.parameters())}

    def state_dict(self):
        return copy.deepcopy([self.model.state_dict(), self.optimizers["main"].state_dict()])

    def load_state_dict(self, state):
        self.model.load_state_dict(state[0])
        self.optimizers["main"].load_state_dict(state[1])


def tracks_a_bundle(guard, stop):
    guard.resume(bundle=(bundle := Bundle()))
    loop(guard, stop, lambda number: train(bundle.model, bundle.optimizers["main"], [number]))
    return weights(bundle.model)


class Wrapper(torch.optim.Optimizer):
    def __init__(self, base):
        super().__init__(base.param_groups, {})
        self.base = base

    def step(self):
        self.base.step()

    def state_dict(self):
        return self.base.state_dict()

    def load_state_dict(self, state):
        self.base.load_state_dict(state)


def tracks_a_wrapper(guard, stop):
    optimizer = Wrapper(torch.optim.Adam((model := network()).parameters()))
    guard.resume(model=model, optimizer=optimizer)
    loop(guard, stop, lambda number: train(model, optimizer, [number]))
    return weights(model)


def warms_up_and_freezes(guard, stop):
    model, frozen, bias = network(), nn.Linear(4, 4).requires_grad_(False), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.Adam([*model.parameters(), *frozen.parameters(), bias])
    train(model, optimizer, [0])
    guard.resume(model=model, optimizer=optimizer, more={"bias": bias})

    def step(number):
        optimizer.zero_grad()
        (model(frozen(batch(number))) + bias).square().mean().backward()
        optimizer.step()

    loop(guard, stop, step)
    return weights(model)


def compiles_its_step(guard, stop):
    optimizer = torch.optim.Adam((model := network()).parameters())
    guard.resume(model=model, optimizer=optimizer)
    step = torch.compile(optimizer.step, backend="eager")
    loop(guard, stop, lambda number: (optimizer.zero_grad(), model(batch(number)).sum().backward(), step()))
    return weights(model)


@pytest.mark.parametrize("stop_at", [1, 5])
@pytest.mark.parametrize(
    "script",
    [
        *(saves_in_a_hook, saves_by_itself, has_no_state, has_an_inner_loop),
        *(reuses_its_inner_optimizer, is_a_gan_with_an_average, searches_for_a_rate_and_saves_in_a_hook),
        *(tracks_a_bundle, tracks_a_wrapper, warms_up_and_freezes),
        pytest.param(compiles_its_step, marks=pytest.mark.soak),
    ],
)
def test_a_script_that_loses_nothing_hears_nothing(script, stop_at, caplog):
    assert stop_and_resume(script, stop_at) == attempt(script, "calm")
    assert warnings_in(caplog) == []


def test_a_script_that_saves_on_its_way_out_goes_on_in_spite_of_the_warning():
    def script(guard, stop):
        return saves_by_itself(guard, stop, own_stops=False)

    assert stop_and_resume(script, 5) == attempt(script, "calm")


def test_a_script_that_is_stopped_before_its_own_first_save_starts_over(caplog):
    def script(guard, stop):
        optimizer = torch.optim.Adam((model := network()).parameters())
        for number in range(STEPS):
            train(model, optimizer, [number])
            stop(number + 1)
            guard.step()
        return weights(model)

    assert stop_and_resume(script, 5) == attempt(script, "calm")
    assert any("starts over, without the state of the Adam" in text for text in warnings_in(caplog))


def test_a_script_that_goes_back_to_an_older_checkpoint_of_its_own_goes_on():
    def script(guard, stop):
        parts = (model := network()), torch.optim.Adam(model.parameters())
        done, mine = 0, guard.dir / "mine.pt"
        if mine.exists():
            done, *states = torch.load(mine)
            for part, state in zip(parts, states, strict=True):
                part.load_state_dict(state)
        for number in range(done, 20):
            train(*parts, [number])
            if number == 0:
                torch.save([1, *(part.state_dict() for part in parts)], mine)
            stop(number + 1)
            guard.step()
        return weights(model)

    assert stop_and_resume(script, 18) == attempt(script, "calm")


def test_untracked_weights_of_a_stage_that_is_over_do_not_cost_the_final_save():
    def script(guard, stop):
        model, head = network(), nn.Linear(5, 1)
        first, second = torch.optim.Adam(head.parameters()), torch.optim.Adam(model.parameters())
        guard.resume(model=model, optimizer=second)
        stages = (nn.Sequential(model, head), first), (model, second)
        loop(guard, stop, lambda number: train(*stages[number >= 3], [number]))
        guard.finish()
        return weights(model)

    assert stop_and_resume(script, 5) == attempt(script, "calm")


def test_steps_in_which_nothing_is_new_read_no_tensor(monkeypatch):
    def script(guard, stop):
        optimizer = torch.optim.Adam((model := network()).parameters())
        inner = torch.optim.SGD((twin := network(1)).parameters())
        guard.resume(model=model, optimizer=optimizer)
        for number in range(64):
            twin.load_state_dict(model.state_dict())
            train(twin, inner, [number])
            train(probe := nn.Linear(4, 1), torch.optim.SGD(probe.parameters()), [number])
            train(model, optimizer, [number])
            guard.step()
        return set(reads)

    reads, local_data = [], sums.local_data
    with Guard(dir="run") as guard:
        monkeypatch.setattr(sums, "local_data", lambda each: reads.append(guard.steps) or local_data(each))
        assert script(guard, None) == {0, 1, 2, 4, 8, 16, 32}
