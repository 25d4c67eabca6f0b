"""State in and around a loader that no `state_dict` holds. It comes back, or a warning names it."""

import logging
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from preempt._checkpoint.encoding.digests import stable_digest
from preempt._data import gradients, python_generator
from preempt._data.cursor import Cursor
from tests.data.harness import Attempt, Noisy, assert_exact, seed
from tests.data.test_cursor import (
    Resumable,
    ShufflesInPlace,
    accelerated,
    epochs_of,
    generator,
    sampled,
    warnings_in,
)
from tests.data.test_progress import train

pytestmark = pytest.mark.filterwarnings("ignore:.*(set_vital|worker processes in total)")
PERSISTENT = {"num_workers": 1, "multiprocessing_context": "fork", "persistent_workers": True}
RNG = np.random.default_rng()


@pytest.fixture
def said(tmp_path):
    """The warnings so far, those of forked workers included."""
    handler, log = logging.FileHandler(tmp_path / "log"), logging.getLogger("preempt")
    handler.setLevel(logging.WARNING)
    log.addHandler(handler)
    yield lambda: (tmp_path / "log").read_text().splitlines()
    log.removeHandler(handler)
    handler.close()


def jitter():
    return RNG.random()


class UsesAGlobal(Noisy):
    def __init__(self, size):
        super().__init__(size)
        RNG.bit_generator.state = np.random.PCG64(0).state

    def __getitem__(self, index):
        return index + jitter()


class Transformed(Noisy):
    def __init__(self, size):
        super().__init__(size)
        rng = random.Random(0)
        self.transform = lambda value: value + rng.random()

    def __getitem__(self, index):
        return self.transform(index)


class CountsCalls(Noisy):
    def __init__(self, size):
        super().__init__(size)
        self.calls = 0

    def __getitem__(self, index):
        self.calls += 1
        return random.Random(self.calls).random()


class CountsPasses(IterableDataset):
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(range(100), 4))


class CountsAsItGoes(CountsPasses):
    def __iter__(self):
        for index in range(4):
            self.epoch += 1
            yield index + self.epoch


class SharesOutByAGlobal(IterableDataset):
    def __iter__(self):
        return iter(RNG.permutation(40)[get_worker_info().id :: 2].tolist())


class SharesOut(IterableDataset):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        return iter(self.rng.permutation(40)[get_worker_info().id :: 2].tolist())


class SharesOutByRandom(IterableDataset):
    def __iter__(self):
        order = random.sample(range(40), 40)
        return (each for index, each in enumerate(order) if index % 2 == get_worker_info().id)


class ShufflesItsShare(SharesOut):
    def __iter__(self):
        return iter(self.rng.permutation(range(get_worker_info().id, 40, 2)).tolist())


class Augments(SharesOut):
    def __iter__(self):
        order = random.Random(0).sample(range(40), 40)
        return (each + self.rng.random() for each in order[get_worker_info().id :: 2])


class SharesOutInHalves(SharesOut):
    def __iter__(self):
        return iter(np.array_split(self.rng.permutation(40), 2)[get_worker_info().id])


class Scaled(Noisy):
    def __init__(self, size):
        super().__init__(size)
        self.epoch, self.label = 0, ""

    def __getitem__(self, index):
        return index * self.epoch


@pytest.mark.parametrize(
    ("make", "points"),
    [
        (lambda: DataLoader(UsesAGlobal(4), 2), None),
        (lambda: DataLoader(UsesAGlobal(4), 2, **PERSISTENT), [3]),
        (lambda: DataLoader(Transformed(4), 2), None),
        (lambda: DataLoader(CountsCalls(4), 2, shuffle=True), None),
        (lambda: DataLoader(CountsPasses(), 2), None),
        (lambda: DataLoader(CountsPasses(), 2, **PERSISTENT), [5, 6]),
    ],
)
def test_generators_in_code_and_counters_come_back(make, points, said):
    assert_exact(epochs_of(make), points)
    assert not said()


def test_a_counter_that_the_script_sets_keeps_its_value(said):
    def script(run):
        loader = DataLoader(Scaled(2))
        for epoch in run.epochs(3):
            loader.dataset.epoch = epoch % 2
            for batch in run.batches(loader):
                run.note(batch)
                run.step()

    assert_exact(script)
    assert not said()


def test_persistent_workers_still_shuffle_alike_with_a_global_generator():
    cursor = Cursor(DataLoader(SharesOutByAGlobal(), 20, **{**PERSISTENT, "num_workers": 2}))
    first, second = (torch.cat(list(cursor.open())).tolist() for _ in range(2))
    cursor.close()
    assert first != second and sorted(first) == sorted(second) == list(range(40))


@pytest.mark.parametrize(
    ("kind", "init"),
    [(SharesOut, None), (SharesOutInHalves, None), (SharesOutByRandom, lambda _: random.seed(0))],
)
def test_persistent_workers_that_share_out_one_order_give_each_sample_once(kind, init, said):
    def script(run):
        loader = DataLoader(kind(), 20, worker_init_fn=init, **{**PERSISTENT, "num_workers": 2})
        for _ in run.epochs(3):
            for batch in run.batches(loader):
                seen.extend(batch.tolist())
                run.note(batch)
                run.step()

    seen = []
    whole = Attempt(stop_at="all").run(script)
    passes = {tuple(seen[start : start + 40]) for start in (0, 40, 80)}
    assert [sorted(each) for each in passes] == [list(range(40))] * 3
    assert Attempt(whole.checkpoints[3]).run(script).trace == whole.trace
    assert not said()


@pytest.mark.parametrize(
    ("kind", "init", "digest"),
    [
        (SharesOut, None, 1309726413336236829),
        (SharesOutByRandom, lambda _: random.seed(0), 3607482590567840191),
        (ShufflesItsShare, None, 2999111919852656384),
        (Augments, None, 4427579344579886264),
    ],
)
def test_a_run_from_release_0_2_keeps_its_workers_seeds(kind, init, digest):
    """The digests are those of the second and third passes under that release."""
    seed(0)
    cursor = Cursor(DataLoader(kind(), 20, worker_init_fn=init, **{**PERSISTENT, "num_workers": 2}))
    list(cursor.open())
    saved = cursor.state_dict(between=True)
    saved["birth"].pop("alike", None)
    cursor.load_state_dict(saved)
    found = stable_digest([list(cursor.open()) for _ in range(2)])
    cursor.close()
    assert found == digest


def test_a_count_that_only_persistent_workers_know_is_named(said):
    Attempt().run(epochs_of(lambda: DataLoader(CountsAsItGoes(), 2, **PERSISTENT)))
    (message,) = said()
    assert "dataset.epoch changes during a pass" in message


class ScaledStream(Resumable):
    factor = 1

    def __iter__(self):
        return (each * self.factor for each in super().__iter__())


@pytest.mark.parametrize(
    ("make", "name", "restarts"),
    [(lambda: Scaled(4), "epoch", True), (lambda: Scaled(4), "label", False), (ScaledStream, "factor", True)],
)
def test_persistent_workers_start_again_if_loading_reads_what_the_script_changed(
    make, name, restarts, caplog
):
    def script(run):
        loader = DataLoader(make(), 2, **PERSISTENT)
        for epoch in run.epochs(3):
            setattr(loader.dataset, name, epoch + 1)
            train(run, run.batches(loader))

    assert_exact(script, [2, 3, 5])
    assert (f"dataset.{name} has changed" in caplog.text) == restarts
    assert not warnings_in(caplog)


def rebuilding(make):
    def script(run):
        for _ in run.epochs(3):
            for _ in run.batches(make()):
                run.step()

    return script


def test_a_loader_that_is_built_anew_with_persistent_workers_is_named(said):
    Attempt().run(rebuilding(lambda: DataLoader(range(1), **PERSISTENT)))
    (message,) = said()
    assert "built anew and has persistent workers" in message


def test_a_new_sampler_that_took_over_an_old_ones_state_is_named(said):
    def script(run):
        loader = sampled(ShufflesInPlace())
        for epoch in run.epochs(4):
            loader = sampled(ShufflesInPlace()) if epoch == 2 else loader
            train(run, run.batches(loader))

    Attempt(Attempt(stop_at=4).run(script).checkpoints[0]).run(script)  # Between the first two epochs.
    (message,) = said()
    assert "took over the state" in message


@pytest.mark.parametrize(
    "make",
    [
        lambda kept: DataLoader(CountsPasses(), 2),
        lambda kept: DataLoader(Transformed(4), 2),
        lambda kept: DataLoader(kept, 2),
        lambda kept: sampled(ShufflesInPlace(), batch_size=3),
        lambda kept: DataLoader(Noisy(4), 2, shuffle=True, generator=generator()),
    ],
)
def test_only_data_from_before_the_epoch_goes_on_counting(make, said):
    def script(run):
        kept = CountsPasses()
        for _ in run.epochs(3):
            train(run, run.batches(make(kept)))

    saved = Attempt(stop_at=3).run(script).checkpoints[0]  # Between the first two epochs.
    again = Attempt(saved, stop_at=3).run(script).checkpoints[0]  # And between the next two.
    whole = Attempt().run(script).trace
    assert Attempt(saved).run(script).trace == Attempt(again).run(script).trace == whole
    assert not said()


def test_a_stream_that_is_built_ahead_for_each_epoch_counts_from_its_start(said):
    def script(run):
        loader = DataLoader(CountsPasses(), 2)
        for _ in run.epochs(2):
            train(run, run.batches(loader))
            loader = DataLoader(CountsPasses(), 2)

    assert_exact(script, [2])
    assert not said()


def test_a_stream_that_is_built_once_inside_an_epoch_is_named(said):
    def script(run):
        loader = None
        for _ in run.epochs(3):
            loader = DataLoader(CountsPasses(), 2) if loader is None else loader
            train(run, run.batches(loader))

    Attempt(Attempt(stop_at=3).run(script).checkpoints[0]).run(script)
    (message,) = said()
    assert "dataset.epoch started over" in message


def validating(make):
    def script(run):
        loader, validation = DataLoader(Noisy(4), 2, shuffle=True), make()
        for _ in run.epochs(3):
            for batch in run.batches(loader):
                run.note(batch)
                run.step()
            run.note(list(validation))

    return script


@pytest.mark.parametrize("kind", [Noisy, Transformed])
def test_augmentation_in_the_persistent_workers_of_another_loader_comes_back(kind, said):
    assert_exact(validating(lambda: DataLoader(kind(2), **PERSISTENT)), [2, 4])
    assert not said()


def test_it_differs_in_each_pass_and_each_worker():
    def script(run):
        loader = DataLoader(Noisy(2), **{**PERSISTENT, "num_workers": 2})
        for _ in range(2):
            draws.extend(batch[0, 1].item() for _ in range(2) for batch in loader)
            run.step()

    draws = []
    Attempt().run(script)
    assert len(set(draws)) == 8


class Draws(IterableDataset):
    def __iter__(self):
        yield random.random()


class SeedsItself(IterableDataset):
    def __iter__(self):
        random.seed(1)
        yield random.random()


@pytest.mark.parametrize(("kind", "warnings"), [(Draws, 1), (CountsPasses, 0), (SeedsItself, 0)])
def test_augmentation_in_the_persistent_workers_of_another_stream_is_named(kind, warnings, said):
    Attempt().run(validating(lambda: DataLoader(kind(), **PERSISTENT)))
    assert ["Draws draws random numbers" in message for message in said()] == [True] * warnings


def test_accelerates_stateful_validation_loader_does_not_shift_training():
    accelerated(DataLoader(range(2)), use_stateful_dataloader=True)  # Its imports draw random numbers.
    assert_exact(validating(lambda: accelerated(DataLoader(range(2)), use_stateful_dataloader=True)))


@pytest.mark.parametrize("sync", [False, True])
def test_an_accumulation_that_accelerate_carries_over_is_named_on_resume(sync, caplog):
    accelerate = pytest.importorskip("accelerate")
    plugin = accelerate.utils.GradientAccumulationPlugin(num_steps=2, sync_with_dataloader=sync)
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_plugin=plugin)
    objects = [accelerator.prepare(torch.optim.SGD([torch.ones(1, requires_grad=True)]))]
    gradients.restore(objects, gradients.capture(objects))
    assert ["sync_with_dataloader=False" in message for message in warnings_in(caplog)] == [True] * (not sync)


@pytest.mark.parametrize("has_block", [True, False])
def test_a_quick_copy_of_pythons_generator_is_its_whole_state(monkeypatch, has_block):
    assert python_generator._block is not None
    if not has_block:
        monkeypatch.setattr(python_generator, "_block", None)
    random.seed(1)
    random.gauss(0, 1)  # This leaves a second value in the generator.
    state, copy = random.getstate(), python_generator.copy()
    drawn = [random.gauss(0, 1) for _ in range(1000)]
    python_generator.put_back(copy)
    assert random.getstate() == state
    assert [random.gauss(0, 1) for _ in range(1000)] == drawn
