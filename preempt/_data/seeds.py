"""Random augmentation that depends on a batch's position, and not on what was loaded before it.

A worker's generators live in another process and run ahead of training, so they cannot be saved. For a
map-style dataset we seed them before each batch, from the loader's seed, the pass, the rank and the batch's
position. A resumed worker then makes the same batch without loading the earlier ones. A stream cannot jump to
a position: its persistent workers are seeded once a pass, or their generators travel in torchdata's state.

All this enters a worker as a `worker_init_fn` that wraps the user's. A wrapper around the dataset would be
simpler, but `get_worker_info().dataset` would then be the wrapper, and users' functions set attributes on it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils.data import get_worker_info

from preempt._base.log import log
from preempt._data import datasets_streams, owned, parts, rng, stored
from preempt._script import data
from preempt._torch import private_api as private

_MASK = (1 << 64) - 1
_GLOBAL_GENERATORS = {
    "random": parts.GLOBAL_GENERATORS[0],
    r"(np|numpy)\.random": parts.GLOBAL_GENERATORS[1],
    "torch": torch.default_generator,
}
_own_generators: list[Any] = []  # In a worker: those of its copy of the dataset.
_said_by_worker: set[str] = set()
_worker_init: list[WorkerInit] = []  # In a worker: the one that started it.


def _seed(generators: list[Any], numbers: tuple[int, ...]) -> None:
    # Python's hash of integers, unlike that of a string, is the same in every process.
    seed = hash(numbers) & _MASK
    rng.seed_host(seed)
    for number, generator in enumerate(generators):
        owned.seed_generator(generator, hash((seed, number)) & _MASK)


def _generators(dataset: object, collate_fn: object) -> dict[str, Any]:
    roots = {"dataset": dataset, "collate": collate_fn}
    # A stream of `datasets` only copies its generators, and all ranks must shuffle it alike to share it out.
    stages = (part for _, part in parts.walk(roots) if parts.is_from(part, datasets_streams.MODULE))
    fixed = {id(value) for stage in stages for value in parts.attributes(stage).values()}
    return {path: each for path, each in parts.generators(roots).items() if id(each) not in fixed}


class NewPassMessage:
    """Sent to a persistent worker before a pass over a stream: unpickling it calls `begin_pass` there."""

    def __init__(self, salt: int, earlier_passes: int) -> None:
        self._arguments = salt, earlier_passes

    def __reduce__(self) -> tuple[Callable[[int, int], None], tuple[int, int]]:
        return _begin_pass, self._arguments


def _begin_pass(salt: int, earlier_passes: int) -> None:
    _worker_init[0].begin_pass(salt, earlier_passes)


def _worker() -> Any:
    info = get_worker_info()
    assert info is not None
    return info


def warn_from_worker(text: str) -> None:
    """Once, and only from a loader's first worker."""
    if _worker().id == 0 and text not in _said_by_worker:
        _said_by_worker.add(text)
        log.warning("%s", text)


class SeedMessage:
    """Sent to a persistent worker before a pass: unpickling it seeds the worker from `numbers`."""

    def __init__(self, numbers: tuple[int, ...]) -> None:
        self._numbers = numbers

    def __reduce__(self) -> tuple[Callable[[tuple[int, ...]], None], tuple[tuple[int, ...]]]:
        return _seed_worker, (self._numbers,)


def _seed_worker(numbers: tuple[int, ...]) -> None:
    _seed(list(_generators(_worker().dataset, None).values()), (*numbers, _worker().id))


class WorkerInit:
    """Runs the user's `worker_init_fn`, which may give the dataset generators, and then finds them."""

    def __init__(self, loader: Any) -> None:
        self._fn, self._collate_fn = loader.worker_init_fn, loader.collate_fn

    def __call__(self, worker_id: int) -> None:
        if self._fn is not None:
            self._fn(worker_id)
        if get_worker_info() is None:
            return  # This loader's workers are threads, which share the generators of training.
        _worker_init[:] = [self]
        self.prepare(_worker().dataset)

    def prepare(self, dataset: Any) -> None:
        _own_generators[:] = _generators(dataset, self._collate_fn).values()

    def begin_pass(self, salt: int, earlier_passes: int) -> None:
        """In a persistent worker, before each pass over a stream but the first."""


class StreamWorkerInit(WorkerInit):
    """For a persistent worker over a stream with no state: seeds each pass, and keeps up its counters.

    A resumed worker has begun one pass, where an undisturbed one has been through many. That one beginning
    shows by how much a pass moves each counter, so we add the rest.

    Each generator is seeded from the pass and from its state at the worker's start. So those that began
    alike in all workers stay alike, which workers rely on if each takes its own part of one shuffled order.
    """

    def __init__(self, loader: Any, ranks: int, *, has_old_seeds: bool) -> None:
        super().__init__(loader)
        self._is_shared, self._has_old_seeds = ranks * loader.num_workers > 1, has_old_seeds

    def prepare(self, dataset: Any) -> None:
        generators = _generators(dataset, self._collate_fn)
        alike = [*generators.values(), *_GLOBAL_GENERATORS.values()]
        if self._has_old_seeds:
            _own_generators[:] = (
                each for path, each in generators.items() if not parts.leads_through_code(path)
            )
            alike = self._alike_with_old_seeds(dataset, generators)
        self._origins = [(generator, owned.digest_generator(generator)) for generator in alike]
        found = parts.counters({"dataset": dataset})
        self._counters = {path: (fields, name, fields[name]) for path, fields, name in found}
        self._strides: dict[str, int] = {}
        self._passes = 1
        private.wrap_fetch_in_worker(dataset, self._measuring)

    def _alike_with_old_seeds(self, dataset: Any, generators: dict[str, Any]) -> list[Any]:
        """A run that began under release 0.2 or earlier seeds all other generators apart in each worker."""
        code = list(parts.loading_code({"dataset": dataset})) if self._is_shared else []
        alike = [
            generator
            for path, generator in generators.items()
            if parts.leads_through_code(path)
            or data.shards_after_shuffling(code, attribute=path.rpartition(".")[2])
        ]
        for module, generator in _GLOBAL_GENERATORS.items() if self._fn else ():
            if data.shards_after_shuffling(code, module=module):
                alike.append(generator)
        return alike

    def _moves(self) -> dict[str, int]:
        counters = self._counters.items()
        return {
            path: own[name] - first for path, (own, name, first) in counters if type(own.get(name)) is int
        }

    def _measuring(self, fetch: private.Fetch, _has_ended: Callable[[], bool]) -> private.Fetch:
        def fetch_and_measure(index: Any) -> Any:
            try:
                return fetch(index)
            finally:
                self._strides = self._strides or self._moves()

        return fetch_and_measure if self._counters else fetch

    def begin_pass(self, salt: int, earlier_passes: int) -> None:
        if self._has_old_seeds:
            _seed(_own_generators, (_worker().seed, salt))
        for generator, origin in self._origins:
            owned.seed_generator(generator, hash((origin, earlier_passes)) & _MASK)
        for path, moved in self._moves().items():
            (fields, name, first), stride = self._counters[path], self._strides.get(path, 0)
            if moved == stride * self._passes:
                fields[name] = first + stride * earlier_passes
            else:
                warn_from_worker(
                    f"{path.replace(':', '.')} changes during a pass in persistent workers, where no "
                    "checkpoint reaches it, so a resumed run may shuffle as an earlier epoch did. Set "
                    "persistent_workers=False, or give the dataset state_dict and load_state_dict."
                )
        self._passes = earlier_passes + 1


class MapWorkerInit(WorkerInit):
    """Has the worker take `(index, salt, position)` in place of an index, and seed each batch from that."""

    def prepare(self, dataset: Any) -> None:
        super().prepare(dataset)
        private.wrap_fetch_in_worker(dataset, self._seeding)

    @staticmethod
    def _seeding(fetch: private.Fetch, _has_ended: Callable[[], bool]) -> private.Fetch:
        base = _worker().seed - _worker().id

        def seed_and_fetch(task: tuple[Any, int, int]) -> Any:
            index, salt, position = task
            _seed(_own_generators, (base, salt, position))
            return fetch(index)

        return seed_and_fetch


class StreamRequest(list[Any]):
    """What torch sends a worker to ask a stream for a batch, with the batch's place added."""

    def __init__(self, request: Iterable[Any], salt: int, position: int) -> None:
        super().__init__(request)
        self.salt, self.position = salt, position


class CountedWorkerInit(WorkerInit):
    """Has the worker seed each batch of a stream from its `StreamRequest`."""

    def prepare(self, dataset: Any) -> None:
        super().prepare(dataset)
        private.wrap_fetch_in_worker(dataset, self._seeding)

    @staticmethod
    def _seeding(fetch: private.Fetch, _has_ended: Callable[[], bool]) -> private.Fetch:
        base = _worker().seed - _worker().id

        def seed_and_fetch(request: StreamRequest) -> Any:
            _seed(_own_generators, (base, request.salt, request.position))
            return fetch(request)

        return seed_and_fetch


class StatefulWorkerInit(WorkerInit):
    """Adds two things to the state that torchdata fetches from a worker's dataset.

    One is the worker's global generators. The other is whether its share had run out: torchdata asks such
    a dataset for more after a resume, and one that starts over would give its share twice.
    """

    def __init__(self, loader: Any, *, from_last_pass: bool) -> None:
        """A state `from_last_pass` is that of the last batch. The worker runs on from it to the end."""
        super().__init__(loader)
        self._from_last_pass = from_last_pass

    def prepare(self, dataset: Any) -> None:
        self._streams = datasets_streams.follow(dataset)
        self._save = getattr(dataset, "state_dict", lambda: None)
        self._load = getattr(dataset, "load_state_dict", lambda _: None)
        self._done = self._was_done = False
        vars(dataset).update(state_dict=self._state_dict, load_state_dict=self._load_state_dict)
        private.wrap_fetch_in_worker(dataset, self._stopping)

    def begin_pass(self, salt: int, earlier_passes: int) -> None:
        for stream in self._streams:
            stream.begin_pass(resumed=False)

    def _state_dict(self) -> dict[str, Any]:
        # The generators are in a tuple, because torchdata takes dicts apart to compare them.
        state = {"dataset_state": self._save(), "ended": self._done, "rng": (rng.capture_host(),)}
        return stored.encode(stored.WORKER, state)

    def _load_state_dict(self, saved: dict[str, Any]) -> None:
        state = stored.decode(stored.WORKER, saved)
        if state["dataset_state"] is not None:
            self._load(state["dataset_state"])
        for stream in self._streams:
            stream.begin_pass(resumed=True)
            if self._from_last_pass:
                stream.end_at_once()
        rng.restore(state["rng"][0])
        self._was_done = state["ended"]

    def _stopping(self, fetch: private.Fetch, has_ended: Callable[[], bool]) -> private.Fetch:
        self._done, self._was_done = self._was_done, False

        def fetch_unless_done(index: Any) -> Any:
            if self._done or self._was_done:
                self._done, self._was_done = True, False
                raise StopIteration
            self._done = True  # It stays so if `fetch` raises StopIteration.
            batch = fetch(index)
            self._done = has_ended()
            return batch

        return fetch_unless_done


def holds_position(state: Any) -> bool:
    """Whether a `StatefulDataLoader`'s state has anything from the dataset or its iterator."""
    if not isinstance(state, dict):
        return False
    for key, value in state.items():
        if key in private.TORCHDATA_DATASET_KEYS:
            ours = stored.decode(stored.WORKER, value) if isinstance(value, dict) else {}
            if (ours["dataset_state"] if "rng" in ours else value) is not None:
                return True
        elif holds_position(value):
            return True
    return False


def seed_in_main_process(iterator: Any, loader: Any, salt: int, start: int, loaded_before: int) -> None:
    """Seed each batch as a worker would, for an iterator without workers that loads ahead of training.

    The first `loaded_before` batches had been loaded before the stop, so they must leave no trace now.
    """
    generators, isolated = list(_generators(loader.dataset, loader.collate_fn).values()), rng.IsolatedRng()
    if isolated.on_device is not None:
        generators.append(isolated.on_device)
    base, positions = private.base_seed(iterator), itertools.count(start)

    def seeding(fetch: private.Fetch) -> private.Fetch:
        def seed_and_fetch(index: Any, position: int) -> Any:
            _seed(generators, (base, salt, position))
            return fetch(index)

        def fetch_in_isolation(index: Any) -> Any:
            if (position := next(positions)) < start + loaded_before:
                return rng.undisturbed(isolated.call, seed_and_fetch, index, position)
            return isolated.call(seed_and_fetch, index, position)

        return fetch_in_isolation

    private.wrap_fetch(iterator, seeding)
