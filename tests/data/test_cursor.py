"""Every kind of loader, resumed mid-epoch."""

import logging
import random
import sys
import time

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader, IterableDataset, Sampler, get_worker_info

from preempt._checkpoint.encoding.digests import stable_digest
from preempt._data import rng
from preempt._data.cursor import Cursor
from preempt._data.passes import source
from tests.data.harness import Attempt, Noisy, assert_exact, noise, seed, through_a_file

pytestmark = pytest.mark.filterwarnings("ignore:.*(set_vital|worker processes in total)")


def stateful_loader(*args, **options):
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(*args, **options)


def generator():
    return torch.Generator().manual_seed(1)


class ShufflesInPlace(Sampler):
    def __init__(self):
        self.order, self.lengths, self.rng, self.passes = list(range(6)), [7] * 6, random.Random(0), 0

    def __iter__(self):
        self.passes += 1
        for _ in range(self.passes):
            self.rng.shuffle(self.order)
        return iter(self.order)

    def __len__(self):
        return 6


class DrawsAsItGoes(Sampler):
    def __iter__(self):
        for start in (0, 2, 4):
            pair = [start, start + 1] * 2
            random.shuffle(pair)
            np.random.shuffle(pair)
            yield [pair[index] for index in torch.randperm(4)]


class OwnGenerators(Noisy):
    def __init__(self, size):
        super().__init__(size)
        self.transforms = [np.random.default_rng(0), {"rng": random.Random(0)}, generator()]

    def __getitems__(self, indices):
        first, second, third = self.transforms
        return [(i, first.random(), second["rng"].random(), torch.rand((), generator=third)) for i in indices]


class Stream(IterableDataset):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        info = get_worker_info()
        offset = random.random() + self.epoch
        return (torch.tensor([i, offset, *noise()]) for i in range(7) if not info or i % 2 == info.id)


class Resumable(IterableDataset):
    """Starts over when it is exhausted, and counts its passes."""

    def __init__(self):
        self.at, self.passes, self.loads = 0, np.int64(0), 0

    def __iter__(self):
        info = get_worker_info()
        while self.at < (4 - info.id if info else 7):
            self.at += 1
            self.loads += 1
            yield torch.tensor([self.at, self.passes, *noise()])
        self.at, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"at": self.at, "passes": self.passes}

    def load_state_dict(self, state):
        self.at, self.passes = state["at"], state["passes"]


class KeepsItsLastPosition(Resumable):
    loaded = False

    def __iter__(self):
        self.at, self.loaded = self.at * self.loaded, False
        for self.at in range(self.at + 1, 7):  # noqa: B020
            yield self.at, self.passes

    def set_epoch(self, epoch):
        self.passes = epoch

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.loaded = True


class DropsBatches(DataLoader):
    def __iter__(self):
        return (batch for index, batch in enumerate(super().__iter__()) if index != 1)


def noisy_collate(samples):
    return torch.stack(samples), noise()


def sampled(sampler, **options):
    return DataLoader(Noisy(6), **{"batch_size": 2, "sampler": sampler, **options})


def accelerated(loader, **options):
    accelerate = pytest.importorskip("accelerate")
    config = accelerate.DataLoaderConfiguration(**options)
    return accelerate.Accelerator(cpu=True, dataloader_config=config).prepare(loader)


def on_fabric(loader):
    return pytest.importorskip("lightning.fabric").Fabric(accelerator="cpu").setup_dataloaders(loader)


def epochs_of(make):
    def script(run):
        loader = make()
        for _ in run.epochs(3):
            for index, batch in run.batches(loader).enumerate():
                run.note(index, batch)
                run.step()

    return script


IN_PROCESS = {
    "sequential": lambda: DataLoader(Noisy(5), batch_size=2),
    "drop_last": lambda: DataLoader(Noisy(7), batch_size=2, shuffle=True, drop_last=True),
    "unbatched": lambda: DataLoader(Noisy(3), batch_size=None, shuffle=True),
    "generator": lambda: DataLoader(Noisy(5), batch_size=2, shuffle=True, generator=generator()),
    "replacement": lambda: sampled(data.RandomSampler(range(6), True, 70, generator()), batch_size=24),
    "oversampled": lambda: sampled(data.RandomSampler(range(6), num_samples=20), batch_size=7),
    "weighted": lambda: sampled(data.WeightedRandomSampler([1.0] * 6, 6)),
    "subset": lambda: sampled(data.SubsetRandomSampler([5, 3, 1, 0, 2])),
    "distributed": lambda: sampled(data.DistributedSampler(range(6), 2, 1), batch_size=1),
    "in place": lambda: sampled(ShufflesInPlace()),
    "lazy batch sampler": lambda: DataLoader(Noisy(6), batch_sampler=DrawsAsItGoes()),
    "own generators": lambda: DataLoader(data.Subset(OwnGenerators(6), range(6)), batch_size=2),
    "subclass": lambda: DropsBatches(Noisy(8), batch_size=2, shuffle=True),
    "list": lambda: [1, 2, 3],
    "range": lambda: range(3),
    "tensor": lambda: torch.arange(3),
    "stream": lambda: DataLoader(Stream(), batch_size=3),
    "bare stream": Stream,
    "resumable": lambda: DataLoader(Resumable(), batch_size=2, drop_last=True),
    "bare resumable": Resumable,
    "keeps its position": lambda: DataLoader(KeepsItsLastPosition(), batch_size=2),
    "torchdata map": lambda: stateful_loader(Noisy(6), batch_size=2, shuffle=True),
    "torchdata stream": lambda: stateful_loader(Stream(), batch_size=3),
    "torchdata resumable": lambda: stateful_loader(Resumable(), batch_size=2, drop_last=True),
    "resumable with a short last batch": lambda: DataLoader(Resumable(), batch_size=3),
    "torchdata with a short last batch": lambda: stateful_loader(Resumable(), batch_size=3),
    "accelerate": lambda: accelerated(DataLoader(Noisy(6), batch_size=2, shuffle=True)),
    "accelerate seedable": lambda: accelerated(
        DataLoader(Noisy(6), batch_size=2, shuffle=True), use_seedable_sampler=True
    ),
    "accelerate stateful": lambda: accelerated(
        DataLoader(Noisy(6), batch_size=2, shuffle=True), use_stateful_dataloader=True
    ),
    "accelerate stream": lambda: accelerated(DataLoader(Stream(), batch_size=1)),
    "fabric": lambda: on_fabric(sampled(data.DistributedSampler(range(6), 1, 0))),
    "fabric stream": lambda: on_fabric(DataLoader(Stream(), batch_size=3)),
    "fabric resumable": lambda: on_fabric(DataLoader(Resumable(), batch_size=2, drop_last=True)),
}

WITH_WORKERS = {
    "shuffled": lambda **how: DataLoader(Noisy(8), 2, shuffle=True, collate_fn=noisy_collate, **how),
    "lazy batch sampler": lambda **how: DataLoader(OwnGenerators(6), batch_sampler=DrawsAsItGoes(), **how),
    "stream": lambda **how: DataLoader(Stream(), batch_size=2, **how),
    "resumable": lambda **how: DataLoader(Resumable(), batch_size=2, **how),
    "torchdata map": lambda **how: stateful_loader(Noisy(8), 2, shuffle=True, **how),
    "torchdata stream": lambda **how: stateful_loader(Stream(), batch_size=2, **how),
    "accelerate": lambda **how: accelerated(DataLoader(Noisy(8), 2, shuffle=True, **how)),
}


def warnings_in(caplog):
    return [r.message for r in caplog.records if r.levelno >= logging.WARNING and r.name == "preempt"]


@pytest.mark.parametrize("kind", IN_PROCESS)
@pytest.mark.soak_cases(keep_one_in=4)
def test_a_loader_resumes_exactly(kind, caplog):
    assert_exact(epochs_of(IN_PROCESS[kind]))
    assert not warnings_in(caplog)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("kind", WITH_WORKERS)
@pytest.mark.soak_cases(keep_one_in=3)
def test_a_loader_with_workers_resumes_exactly(kind, persistent, caplog):
    # Forked: torch cannot send a dataset's `torch.Generator` to a fork server's workers.
    how = {"num_workers": 2, "persistent_workers": persistent, "multiprocessing_context": "fork"}
    script = epochs_of(lambda: WITH_WORKERS[kind](**how))
    assert_exact(script, points=[7, 4] if persistent else [0])
    assert not warnings_in(caplog)


def test_a_validation_loader_with_persistent_workers_does_not_shift_training():
    def script(run):
        loader = DataLoader(Noisy(4), batch_size=2, shuffle=True)
        validation = DataLoader(range(2), num_workers=1, persistent_workers=True)
        for _ in run.epochs(3):
            for batch in run.batches(loader):
                run.note(batch)
                run.step()
            list(validation)

    assert_exact(script, points=[3])


def indices(batches):
    return [int(row[0]) for batch in batches for row in batch]


def resumed(make, after, *, into=None, resized=False):
    """A cursor over a new loader, loaded from one that has given `after` batches."""
    seed(0)
    first = Cursor(make())
    batches = first.open()
    seen = [next(batches) for _ in range(after)]
    second = Cursor((into or make)())
    second.load_state_dict(through_a_file(first.state_dict()), resized=resized)
    first.close()
    return seen, second


@pytest.mark.parametrize("kind", ["sequential", "generator", "resumable", "fabric", "accelerate"])
def test_skipped_samples_are_not_loaded_again(kind):
    _, cursor = resumed(IN_PROCESS[kind], 2)
    rest = indices(cursor.open())
    assert cursor.loader.dataset.loads == len(rest) + (kind == "resumable")


@pytest.mark.parametrize("sampler", [data.RandomSampler, data.SequentialSampler])
def test_skipping_runs_no_python_for_each_sample(sampler):
    _, cursor = resumed(lambda: DataLoader(range(10**5), 1000, sampler=sampler(range(10**5))), 99)
    calls = []
    sys.setprofile(lambda *event: calls.append(event[1]))
    try:
        cursor.begin()
    finally:
        sys.setprofile(None)
    assert len(calls) < 20_000
    assert len(cursor.draw()) == 1000


@pytest.mark.parametrize("kind", ["generator", "lazy batch sampler", "stream", "resumable", "list"])
def test_a_framework_may_have_fetched_one_batch_more(kind):
    def fit(saved=None):
        """Fetches a batch ahead, as Lightning does, and saves after each step."""
        seed(0)
        cursor, trace, saves = Cursor(IN_PROCESS[kind](), prefetched=True), [], []
        if saved:
            cursor.load_state_dict(saved[0])
            rng.restore(saved[1])
        batches = cursor.open()
        consumed, batch = cursor.position, next(batches, None)
        while batch is not None:
            following = next(batches, None)
            trace.append((stable_digest(batch), noise()))
            batch, consumed = following, consumed + 1
            saves.append(through_a_file((cursor.state_dict(consumed), rng.capture())))
        return [*trace, stable_digest(list(cursor.open()))], saves

    whole, saves = fit()
    assert len(saves) == 3
    for consumed, saved in enumerate(saves, 1):
        assert fit(saved)[0] == whole[consumed:], consumed


def remember_worker(worker_id):
    get_worker_info().dataset.size = 100 + worker_id


class ShowsItsSize(Noisy):
    def __getitem__(self, index):
        return self.size, *noise()


def test_workers_see_the_real_dataset_and_each_batch_has_its_own_draws():
    loader = DataLoader(
        ShowsItsSize(4), num_workers=2, persistent_workers=True, worker_init_fn=remember_worker
    )
    fields, cursor = dict(vars(loader)), Cursor(loader)
    batches = [[value.item() for value in batch] for _ in range(2) for batch in cursor.open()]
    workers = cursor._adapter.iterator._workers
    cursor.close()
    assert [batch[0] for batch in batches] == [100, 101] * 4
    assert len({value for batch in batches for value in batch[1:]}) == 24
    assert vars(loader) == fields
    assert not any(worker.is_alive() for worker in workers)


def test_the_number_of_workers_may_change_for_a_map_style_dataset():
    def make(workers):
        return lambda: DataLoader(Noisy(8), 2, shuffle=True, num_workers=workers)

    rest = [stable_digest(list(resumed(make(2), 1, into=make(n))[1].open())) for n in (1, 2)]
    assert rest[0] == rest[1]


@pytest.mark.parametrize("training_draws", [False, True])
def test_a_stream_and_training_never_share_or_repeat_numbers(training_draws):
    class Numbers:
        def __iter__(self):
            return (random.random() for _ in range(9))

    seed(0)
    cursor, numbers = Cursor(Numbers()), []
    for _ in range(3):
        for index, number in enumerate(cursor.open()):
            numbers += [number, random.random()] if training_draws and index else [number]
    if training_draws:
        assert len(set(numbers)) >= len(numbers) - 6  # The two sets part at the next power of two.
    else:
        seed(0)
        assert numbers == [random.random() for _ in range(27)]


def test_a_changed_length_goes_on_from_the_same_fraction(caplog):
    _, cursor = resumed(lambda: DataLoader(Noisy(8), 2), 2, into=lambda: DataLoader(Noisy(12), 2))
    assert indices(cursor.open()) == list(range(6, 12))
    (message,) = warnings_in(caplog)
    assert "from 4 batches of 8 samples to 6 batches of 12 samples" in message


def test_another_world_size_shares_out_the_rest_of_the_epoch():
    def make(ranks, rank):
        return lambda: DataLoader(Noisy(24), 2, sampler=data.DistributedSampler(range(24), ranks, rank))

    before = [index for rank in range(2) for index in indices(resumed(make(2, rank), 3)[0])]
    rests = [resumed(make(2, 0), 3, into=make(3, rank), resized=True)[1].open() for rank in range(3)]
    assert sorted(before + [index for rest in rests for index in indices(rest)]) == list(range(24))


def test_a_replay_shows_its_progress(caplog, monkeypatch):
    monkeypatch.setattr(source, "_REPORT_EVERY_S", 0)
    assert list(resumed(lambda: iter(range(5)), 3)[1].open()) == [3, 4]
    assert "replaying 3 batches, as it has no saved state" in caplog.text
    assert "replayed 3 of 3 batches" in caplog.text


def test_without_torchdata_a_stream_in_workers_is_replayed(caplog, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchdata.stateful_dataloader", None)
    assert_exact(epochs_of(lambda: DataLoader(Resumable(), 2, num_workers=1)), points=[3])
    assert "Install torchdata" in caplog.text


class Unseeded(Sampler):
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(1000), 1000))


class Unsavable(Resumable):
    def state_dict(self):
        return {"file": object()}


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: DataLoader(range(1000), 100, sampler=Unseeded()), "its sampler gives another order"),
        (lambda: DataLoader(Unsavable(), 2), "its state holds a value of type object"),
    ],
)
def test_what_cannot_be_exact_is_said_once(make, reason, caplog):
    list(resumed(make, 2)[1].open())
    (message,) = warnings_in(caplog)
    assert reason in message


class SlowAtFirst(Noisy):
    def __getitem__(self, index):
        time.sleep(0.3 if index == 0 else 0)
        return index


def test_batches_come_in_order_even_if_the_loader_does_not_ask_for_it(caplog):
    cursor = Cursor(DataLoader(SlowAtFirst(4), num_workers=2, in_order=False))
    assert [batch.item() for batch in cursor.open()] == [0, 1, 2, 3]
    assert not warnings_in(caplog)


def test_batches_out_of_order_are_reported_if_the_loader_is_not_patched(caplog):
    Attempt(exact=False).run(epochs_of(lambda: DataLoader(range(2), num_workers=1, in_order=False)))
    (message,) = warnings_in(caplog)
    assert "in_order=False" in message


class LoadsItsOwn(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return sum(DataLoader(range(index + 1))).item()


def test_a_dataset_in_a_worker_may_run_a_loader_of_its_own():
    cursor = Cursor(DataLoader(LoadsItsOwn(), num_workers=1))
    assert [batch.item() for batch in cursor.open()] == [0, 1, 3, 6]
