"""Optimizers and weights resume exactly, whether the script tracks all of them, some, or saves them itself.

Each script is a function of the guard, and returns its weights. `stop` is called last in each step.
"""

import copy
import logging
from pathlib import Path

import pytest
import torch
from torch import nn

from preempt import Guard, Preempted
from preempt._data.loops.progress import Progress
from preempt.errors import CheckpointError
from tests.checkpoint.helpers import batch, network, train

STEPS = 8


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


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


def tracking(*names, kind=torch.optim.AdamW, hook=False):
    def script(guard, stop):
        model = network()
        objects = {"model": model, "optimizer": kind(model.parameters(), lr=0.1), "first": model[0]}
        if "schedule" in names:
            objects["schedule"] = torch.optim.lr_scheduler.StepLR(objects["optimizer"], 1, 0.5)
        if hook:
            guard.on_checkpoint(lambda folder: (folder / "note").write_text("hello"))
        guard.resume(**{name: objects[name] for name in names})

        def step(number):
            train(model, objects["optimizer"], [number])
            if "schedule" in names:
                objects["schedule"].step()

        loop(guard, stop, step)
        return weights(model)

    return script


def a_second_optimizer_joins_late(guard, stop):
    model, critic = network(), nn.Linear(4, 1)
    first, second = torch.optim.Adam(model.parameters()), torch.optim.RMSprop(critic.parameters())
    guard.resume(model=model, optimizer=first, critic=critic)
    loop(guard, stop, lambda n: (train(model, first, [n]), n >= 3 and train(critic, second, [n])))
    return weights(critic)


def a_weight_beside_the_model(guard, stop):
    model, scale = network(), nn.Parameter(torch.ones(3))
    optimizer = torch.optim.SGD([*model.parameters(), scale], lr=0.1)
    guard.resume(model=model, optimizer=optimizer)
    loop(guard, stop, lambda n: (scale.sum().backward(), optimizer.step(), train(model, optimizer, [n])))
    return scale.tolist()


def a_copy_trains_and_the_original_is_tracked(guard, stop):
    student = copy.deepcopy(teacher := network())
    guard.resume(teacher=teacher, optimizer=(optimizer := torch.optim.SGD(student.parameters(), lr=0.1)))
    loop(guard, stop, lambda number: train(student, optimizer, [number]))
    return weights(student)


def a_loose_part_is_frozen_at_first(guard, stop):
    model, head = network(), nn.Linear(5, 1).requires_grad_(False)
    optimizer = torch.optim.SGD([*model.parameters(), *head.parameters()], lr=0.1)
    guard.resume(model=model, optimizer=optimizer)
    loop(guard, stop, lambda n: train(nn.Sequential(model, head.requires_grad_(n >= 2)), optimizer, [n]))
    return weights(head)


def many_rates_are_tried_first(guard, stop):
    guard.resume(model=(model := network()))
    for _ in range(6):
        train(twin := copy.deepcopy(model), torch.optim.Adam(twin.parameters()), [0])
    optimizer = torch.optim.Adam(model.parameters())
    loop(guard, stop, lambda number: train(model, optimizer, [number]))
    return weights(model)


def has_a_module_that_leaves_weights_out_of_its_state(guard, stop):
    class Picky(nn.Linear):
        def state_dict(self, **options):
            return {"weight": super().state_dict(**options)["weight"]}

        def load_state_dict(self, state):
            super().load_state_dict(state, strict=False)

    torch.manual_seed(0)
    optimizer = torch.optim.SGD((model := Picky(4, 2)).parameters(), lr=0.1)
    guard.resume(model=model, optimizer=optimizer)
    loop(guard, stop, lambda number: train(model, optimizer, [number]))
    return weights(model)


UNLISTED = {
    "a copy": a_copy_trains_and_the_original_is_tracked,
    "thawed": a_loose_part_is_frozen_at_first,
    "after a search": many_rates_are_tried_first,
    "nothing": tracking(),
    "no optimizer": tracking("model"),
    "no model": tracking("optimizer"),
    "half a model": tracking("first", "optimizer"),
    "state from the start": tracking("model", kind=torch.optim.Adagrad),
    "a scheduled rate": tracking("model", "schedule", kind=torch.optim.SGD),
    "a hook for other things": tracking("model", hook=True),
    "a late optimizer": a_second_optimizer_joins_late,
    "a loose weight": a_weight_beside_the_model,
    "a picky module": has_a_module_that_leaves_weights_out_of_its_state,
}


@pytest.mark.parametrize("stop_at", [1, 6])
@pytest.mark.parametrize("case", UNLISTED)
def test_what_is_not_listed_comes_back(case, stop_at, caplog):
    expected = attempt(UNLISTED[case], "calm")
    assert expected and stop_and_resume(UNLISTED[case], stop_at) == expected
    assert warnings_in(caplog) == []


def test_weights_that_are_not_listed_are_checked_for_nan(caplog):
    def script(guard, stop):
        model = network()
        guard.resume()
        loop(guard, stop, lambda _: model[0].weight.data.fill_(torch.nan))

    attempt(script)
    (warning,) = warnings_in(caplog)
    assert "has NaN or infinite values" in warning


def test_a_checkpoint_of_release_0_2_that_lacks_an_optimizer_is_refused(monkeypatch):
    note = {"name": "the AdamW over 101 parameters", "lasting": True}
    with monkeypatch.context() as patch, pytest.raises(Preempted):
        state_dict = Progress.state_dict
        patch.setattr(
            Progress, "state_dict", lambda *a, **k: state_dict(*a, **k) | {"untracked_optimizers": [note]}
        )
        patch.setenv("PREEMPT_TRACK", "named")
        attempt(tracking("model"), stop_at=3)
    with pytest.raises(CheckpointError, match="lacks the work of the AdamW"):
        attempt(tracking("model"))
    assert [path.name for path in Path("run").glob("step-*")] == ["step-3"]


# Scripts that track or save all that they need.


def saves_in_a_hook(guard, stop):
    optimizer = torch.optim.Adam((model := network()).parameters())
    if folder := guard.resume():
        for part, state in zip((model, optimizer), torch.load(folder / "mine.pt"), strict=True):
            part.load_state_dict(state)
    guard.on_checkpoint(lambda to: torch.save([model.state_dict(), optimizer.state_dict()], to / "mine.pt"))
    loop(guard, stop, lambda number: train(model, optimizer, [number]))
    return weights(model)


def saves_by_itself(guard, stop):
    optimizer = torch.optim.Adam((model := network()).parameters())
    done, mine = 0, guard.dir / "mine.pt"
    if mine.exists():
        done, *states = torch.load(mine)
        for part, state in zip((model, optimizer), states, strict=True):
            part.load_state_dict(state)
    while done < STEPS:
        train(model, optimizer, [done])
        stop(done := done + 1)
        if guard.should_stop():
            break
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
