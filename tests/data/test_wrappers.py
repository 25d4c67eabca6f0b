"""A `DataLoader` inside a prefetcher or an endless generator resumes exactly, and loads little for it."""

import gc
import itertools
import queue
import random
import threading

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from preempt._checkpoint.encoding.digests import stable_digest
from preempt._data import rng
from preempt._data.cursor import Cursor
from tests.data.harness import Attempt, Noisy, assert_exact, noise, seed, through_a_file
from tests.data.test_cursor import (
    Resumable,
    ShufflesInPlace,
    accelerated,
    epochs_of,
    generator,
    on_fabric,
    warnings_in,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(set_vital|worker processes in total|srun)")
PERSISTENT = {"num_workers": 1, "multiprocessing_context": "fork", "persistent_workers": True}


class Prefetcher:
    """Holds one batch back, and fails on a loader that is empty."""

    def __init__(self, loader):
        self.loader = loader

    def prepare(self, batch):
        return batch * 2

    def __iter__(self):
        batches = iter(self.loader)
        held = self.prepare(next(batches))
        for batch in batches:
            following = self.prepare(batch)
            yield held
            held = following
        yield held


class Erases(Prefetcher):
    def prepare(self, batch):
        return batch + random.random()


class Limited(Prefetcher):
    def __iter__(self):
        yield from itertools.islice(self.loader, 5)


class Restarts:
    """Its own iterator."""

    def __init__(self, loader):
        self.loader, self.batches, self.laps = loader, None, 0

    def __iter__(self):
        return self

    def __next__(self):
        batch = None if self.batches is None else next(self.batches, None)
        if batch is None:
            self.batches, self.laps = iter(self.loader), self.laps + 1
            batch = next(self.batches)
        return batch + self.laps


def cycle(loader):
    while True:
        yield from loader


def cycle_with_epochs(loader, *, first=10):
    for epoch in itertools.count(first):
        loader.sampler.set_epoch(epoch)
        for batch in loader:
            yield epoch, batch


def numbered(batches):
    yield from enumerate(batches)


def averaged(loader):
    mean = 0.0
    for batch in cycle(loader):
        mean = 0.5 * mean + batch
        yield mean


def buffered(loader):
    held = []
    for batch in cycle(loader):
        held.append(batch)
        if len(held) == 3:
            yield held.pop(random.randrange(3))


def first_nine(loader):
    yield from itertools.islice(cycle(loader), 9)
    yield from cycle([torch.zeros(1)])


def twice(loader):
    while True:
        yield from zip(loader, loader, strict=True)


def shuffled(size=12, **options):
    return DataLoader(Noisy(size), 2, shuffle=True, **options)


def distributed(size=12):
    return DataLoader(Noisy(size), 2, sampler=DistributedSampler(range(size), 1, 0))


def until(make, steps=16):
    def script(run):
        for batch in run.batches(make(), until_step=steps):
            run.note(batch)
            run.step()

    return script


PER_EPOCH = {
    "prefetcher": lambda: Prefetcher(shuffled()),
    "draws numbers": lambda: Erases(shuffled(generator=generator())),
    "limit": lambda: Limited(shuffled()),
    "custom sampler": lambda: Prefetcher(DataLoader(Noisy(6), 1, sampler=ShufflesInPlace())),
    "stream": lambda: Prefetcher(DataLoader(Resumable(), 2)),
}
ENDLESS = {
    "cycle": lambda: cycle(shuffled(generator=generator())),
    "epochs": lambda: cycle_with_epochs(distributed()),
    "prefetcher inside": lambda: cycle(Erases(shuffled())),
    "prefetcher outside": lambda: Prefetcher(cycle(shuffled())),
    "class": lambda: Restarts(shuffled()),
    "stream": lambda: cycle(DataLoader(Resumable(), 2)),
    "accelerate": lambda: cycle(accelerated(distributed())),
    "fabric": lambda: cycle(on_fabric(distributed())),
    # These remember more than a shortcut brings back.
    "count of steps": lambda: numbered(cycle(shuffled())),
    "average": lambda: averaged(shuffled()),
    "shuffle buffer": lambda: buffered(shuffled()),
    "hidden count": lambda: first_nine(shuffled()),
    "two passes at once": lambda: twice(shuffled()),
}


@pytest.mark.parametrize("kind", PER_EPOCH)
@pytest.mark.soak_cases("limit", "custom sampler", keep_one_in=2)
def test_a_wrapper_resumes_exactly(kind, caplog):
    assert_exact(epochs_of(PER_EPOCH[kind]))
    assert not warnings_in(caplog)


@pytest.mark.parametrize("kind", ENDLESS)
@pytest.mark.soak_cases(
    "fabric", "accelerate", "class", "stream", "two passes at once", "count of steps", keep_one_in=3
)
def test_an_endless_wrapper_resumes_exactly(kind, caplog):
    ENDLESS[kind]()  # Imports draw random numbers.
    assert_exact(until(ENDLESS[kind]))
    assert not warnings_in(caplog)


def test_so_they_do_with_persistent_workers(caplog):
    assert_exact(epochs_of(lambda: Prefetcher(shuffled(**PERSISTENT))), points=[10, 5, 6])
    assert_exact(until(lambda: cycle(shuffled(**PERSISTENT))), points=[10, 11, 12])
    assert not warnings_in(caplog)


def loads_to_resume(wrap, make, step, use=lambda batch: None):
    """The samples that a run loads which is resumed at `step`, and takes one more."""

    def script(run):
        loaders.append(make(80))
        for batch in run.batches(wrap(loaders[-1]), until_step=step + 1):
            run.note(batch)
            use(batch)
            run.step()

    loaders = []
    (saved,) = Attempt(stop_at=step).run(script).checkpoints
    assert Attempt(saved).run(script).trace == Attempt().run(script).trace
    return loaders[1].dataset.loads


@pytest.mark.parametrize(
    ("wrap", "make"),
    [
        (Prefetcher, shuffled),
        (cycle, shuffled),
        (cycle_with_epochs, distributed),
        (Restarts, shuffled),
        (lambda loader: cycle(Prefetcher(loader)), shuffled),
        (lambda loader: Prefetcher(cycle(loader)), shuffled),
    ],
)
def test_only_a_few_batches_are_loaded_again(wrap, make):
    assert loads_to_resume(wrap, make, 4 * 40 + 30) <= 10


@pytest.mark.parametrize(
    ("wrap", "use"),
    [(lambda loader: cycle(Erases(loader)), lambda batch: None), (cycle, torch.Tensor.zero_)],
)
def test_at_most_one_inner_pass_is_loaded_again_if_no_batch_can_be_skipped(wrap, use):
    assert 60 < loads_to_resume(wrap, shuffled, 4 * 40 + 30, use) <= 80


def test_a_wrapper_that_is_made_for_each_epoch_resumes_exactly():
    def script(run):
        loader = shuffled(6, generator=generator())
        for _ in run.epochs(3):
            for index, batch in run.batches(numbered(loader)):
                if index == 2:
                    break
                run.note(batch)
                run.step()

    assert_exact(script)


def test_one_endless_generator_goes_on_from_epoch_to_epoch():
    def script(run):
        endless = cycle(shuffled(6))
        for _ in run.epochs(3):
            for index, batch in run.batches(endless).enumerate():
                if index == 4:
                    break
                run.note(batch)
                run.step()

    assert_exact(script)


def test_a_generator_can_be_read_on_after_the_guard_is_closed():
    endless = cycle(shuffled(6))
    Attempt().run(until(lambda: endless, steps=2))
    gc.collect()
    assert len(list(itertools.islice(endless, 5))) == 5


def test_the_scripts_set_epoch_reaches_the_sampler_inside():
    def script(run):
        wrapper = Prefetcher(distributed(6))
        for epoch in run.epochs(3):
            wrapper.loader.sampler.set_epoch(40 + epoch // 2)
            for batch in run.batches(wrapper):
                run.note(batch)
                assert wrapper.loader.sampler.epoch == 40 + epoch // 2
                run.step()

    assert_exact(script)


def test_a_framework_may_have_fetched_one_batch_more():
    def fit(saved=None):
        seed(0)
        cursor, trace, saves = Cursor(Prefetcher(shuffled(14)), prefetched=True), [], []
        if saved:
            cursor.load_state_dict(saved[0])
            rng.restore(saved[1])
        batches = cursor.open()
        first, batch = cursor.position, next(batches, None)
        while batch is not None:
            following = next(batches, None)
            trace.append((stable_digest(batch), noise()))
            saves.append(through_a_file((cursor.state_dict(first + len(trace)), rng.capture())))
            batch = following
        return [*trace, stable_digest(list(cursor.open()))], saves

    whole, saves = fit()
    assert [fit(saved)[0] for saved in saves] == [whole[done:] for done in range(1, 8)]


class InAThread(Prefetcher):
    def __iter__(self):
        batches, ready = iter(self.loader), queue.Queue()
        thread = threading.Thread(target=lambda: [*map(ready.put, batches), ready.put(None)])
        thread.start()
        thread.join(30)
        while (batch := ready.get(timeout=30)) is not None:
            yield batch


def test_a_loader_that_is_read_in_a_thread_is_replayed(caplog):
    assert_exact(epochs_of(lambda: InAThread(DataLoader(range(12), 2, shuffle=True))), points=[4, 6, 11])
    assert "replaying 5 batches" in caplog.text


def test_a_run_that_an_earlier_release_began_keeps_its_seeds(monkeypatch):
    script = epochs_of(lambda: Prefetcher(shuffled(6)))
    with monkeypatch.context() as patch:
        patch.setattr("preempt._data.loaders.wrappers.find_loader", lambda wrapper: None)
        earlier = Attempt(stop_at="all").run(script)
    assert Attempt().run(script).trace != earlier.trace
    for saved in earlier.checkpoints[3:5]:
        del saved[2]["loaders"]["train"]["looks_inside"]
        resumed = Attempt(saved, stop_at="first").run(script)
        assert resumed.trace == Attempt(resumed.checkpoints[0]).run(script).trace == earlier.trace
