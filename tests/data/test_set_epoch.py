"""The guard calls `set_epoch` only where the script does not."""

import random

import pytest
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from tests.data.harness import Attempt, assert_exact, seed
from tests.data.test_cursor import accelerated, warnings_in

PERSISTENT = {"num_workers": 1, "multiprocessing_context": "fork", "persistent_workers": True}


class Seeded(IterableDataset):
    """Keeps its epoch under a name that does not tell."""

    key = 0

    def set_epoch(self, epoch):
        self.key = epoch

    def __iter__(self):
        return iter(random.Random(self.key).sample(range(100), 4))


class PassesItOn:
    """A batch sampler that is no `Sampler`."""

    def __init__(self, sampler):
        self.sampler = sampler

    def set_epoch(self, epoch):
        self.sampler.set_epoch(epoch)

    def __iter__(self):
        order = list(self.sampler)
        return iter([order[:4], order[4:]])


def distributed():
    return DistributedSampler(range(8), 1, 0)


def with_sampler():
    loader = DataLoader(range(8), 4, sampler=distributed())
    return loader, loader.sampler


def with_outer_sampler():
    loader = DataLoader(range(8), batch_sampler=PassesItOn(distributed()))
    return loader, loader.batch_sampler.sampler


def with_stream(**options):
    loader = DataLoader(Seeded(), 2, **options)
    return loader, loader.dataset


def with_accelerate():
    loader = accelerated(with_sampler()[0])
    return loader, loader


PARTS = {
    "sampler": with_sampler,
    "inner sampler": with_outer_sampler,
    "stream": with_stream,
    "accelerate": with_accelerate,
}
VALUES = {
    "offset": lambda epoch: 1000 + epoch,
    "halves": lambda epoch: epoch // 2,
    "zero": lambda epoch: 0,
    "in turns": lambda epoch: epoch % 2,
}


def training(make, before=None, after=None, seen=None):
    def script(run):
        loader, part = make()
        for epoch in run.epochs(4):
            if before:
                before(part, epoch)
            for batch in run.batches(loader):
                if seen is not None:
                    seen.append(batch.tolist())
                run.note(batch)
                run.step()
            if after:
                after(part, epoch)

    return script


def unguarded(make, before=None, after=None):
    seed(0)
    (loader, part), seen = make(), []
    for epoch in range(4):
        if before:
            before(part, epoch)
        seen += [batch.tolist() for batch in loader]
        if after:
            after(part, epoch)
    return seen


def assert_as_unguarded(make, before=None, after=None, points=None):
    seen = []
    Attempt().run(training(make, before, after, seen))
    assert seen == unguarded(make, before, after)
    assert_exact(training(make, before, after), points)


@pytest.mark.parametrize("value", VALUES)
@pytest.mark.parametrize("kind", PARTS)
@pytest.mark.soak_cases(*(f"{kind}-{value}" for kind in list(PARTS)[1:] for value in list(VALUES)[1:]))
def test_the_scripts_value_is_kept(kind, value, caplog):
    assert_as_unguarded(PARTS[kind], lambda part, epoch: part.set_epoch(VALUES[value](epoch)))
    assert not warnings_in(caplog)


def test_a_value_stays_until_the_script_sets_another():
    assert_as_unguarded(with_stream, lambda part, epoch: epoch % 2 or part.set_epoch(epoch=7 + epoch))


def test_a_call_at_the_end_of_an_epoch_outlasts_the_one_above_the_loops():
    def make():
        loader, sampler = with_sampler()
        sampler.set_epoch(50)
        return loader, sampler

    assert_as_unguarded(make, after=lambda part, epoch: part.set_epoch(51 + epoch))


def test_persistent_workers_keep_the_value_that_they_started_with():
    before = lambda part, epoch: part.set_epoch(9 + epoch)  # noqa: E731
    assert_as_unguarded(lambda: with_stream(**PERSISTENT), before, points=[2, 6])


@pytest.mark.parametrize("kind", ["sampler", "stream"])
def test_an_interrupted_pass_keeps_the_value_that_it_first_had(kind):
    def script(run):
        before = lambda part, _: part.set_epoch(100 + run.steps)  # noqa: E731
        training(PARTS[kind], before)(run)

    assert assert_exact(script).steps == 8


def test_a_call_from_before_the_guard_is_kept():
    def make():
        loader, sampler = with_sampler()
        sampler.set_epoch(1)
        return loader, sampler

    built, seen = make(), []
    Attempt().run(training(lambda: built, seen=seen))
    assert seen == unguarded(make)


@pytest.mark.parametrize("kind", PARTS)
def test_a_script_that_never_calls_it_gets_the_guards(kind):
    built = PARTS[kind]()
    for _ in range(2):  # The second guard must not take the first one's calls for the script's.
        seen = []
        Attempt().run(training(lambda: built, seen=seen))
        assert seen == unguarded(PARTS[kind], lambda part, epoch: part.set_epoch(epoch))


def test_the_classes_are_as_before_once_the_guard_is_closed():
    before = DistributedSampler.set_epoch, PassesItOn.set_epoch
    Attempt().run(training(with_outer_sampler))
    assert (DistributedSampler.set_epoch, PassesItOn.set_epoch) == before
