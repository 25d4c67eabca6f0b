"""Seeds a loader's workers, so that a resumed run gets the same random augmentation.

A worker's generators live in another process and run ahead of training, so we cannot simply save them. What
we do instead depends on the dataset, and each case has a subclass of `WorkerInit`:

- For a map-style dataset, `MapWorkerInit` seeds the generators before each batch. The seed comes from the
  loader's seed, the pass, the rank and the batch's position. So a resumed worker makes the same batch without
  loading the earlier ones. `CountedWorkerInit` does the same for the streams of litdata and MosaicML.
- A stream with no state cannot jump to a position, and is replayed. If its workers are persistent,
  `StreamWorkerInit` seeds them once for each pass, so that the replay need not cover the earlier passes.
- For a stream with a state, `StatefulWorkerInit` adds the generators to the state that torchdata collects.

All this enters a worker as a `worker_init_fn` that wraps the script's own. A wrapper around the dataset would
be simpler. But `get_worker_info().dataset` would then be that wrapper, and scripts set attributes on it.

A persistent worker runs its `worker_init_fn` only once. To reach it before a later pass, we add an object to
the message with which torch restarts it. Unpickling that object calls a function in the worker.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.utils.data import get_worker_info

from preempt._base.log import log
from preempt._data import rng, stored
from preempt._data.loaders import datasets_streams, owned, parts
from preempt._script.introspection import data
from preempt._torch import private_api as private

_64_BITS = (1 << 64) - 1
# The global generators, each under a regular expression for the name that a script calls its module by.
_GLOBAL_GENERATORS = {
    "random": parts.GLOBAL_GENERATORS[0],
    r"(np|numpy)\.random": parts.GLOBAL_GENERATORS[1],
    "torch": torch.default_generator,
}

# These are filled only in a worker process.
_own_generators: list[Any] = []  # The generators in its copy of the dataset and of `collate_fn`.
_worker_init: list[WorkerInit] = []  # The one `WorkerInit` that has started it.
_warned_of: set[str] = set()


def _seed(generators: list[Any], numbers: tuple[int, ...]) -> None:
    """Seed the global generators and the given ones from `numbers`. This runs for every batch."""
    # Python's hash of integers, unlike that of a string, is the same in every process.
    seed = hash(numbers) & _64_BITS
    rng.seed_host(seed)
    for number, generator in enumerate(generators):
        owned.seed_generator(generator, hash((seed, number)) & _64_BITS)


def _generators_to_seed(dataset: object, collate_fn: object) -> dict[str, Any]:
    """Return the generators that the dataset and `collate_fn` hold or use, by path."""
    roots = {"dataset": dataset, "collate": collate_fn}
    # We leave out those of a `datasets` stream. It only draws from copies of them, and all ranks must shuffle
    # it alike to share it out.
    left_out: set[int] = set()
    for _, part in parts.walk(roots):
        if parts.is_from(part, datasets_streams.MODULE):
            left_out.update(id(value) for value in parts.attributes(part).values())
    return {
        path: generator
        for path, generator in parts.generators(roots).items()
        if id(generator) not in left_out
    }


def _worker_info() -> Any:
    info = get_worker_info()
    assert info is not None
    return info


def _loaders_seed() -> int:
    """Return the seed that torch has drawn for this worker's loader. It is the same in all its workers."""
    info = _worker_info()
    return int(info.seed - info.id)


def warn_from_worker(text: str) -> None:
    """Log a warning once, and only from a loader's first worker."""
    if _worker_info().id == 0 and text not in _warned_of:
        _warned_of.add(text)
        log.warning("%s", text)


# Messages to persistent workers.


class NewPassMessage:
    """Is sent to a persistent worker before a pass over a stream. Unpickling it calls `begin_pass` there."""

    def __init__(self, salt: int, earlier_passes: int) -> None:
        self._arguments = salt, earlier_passes

    def __reduce__(self) -> tuple[Callable[[int, int], None], tuple[int, int]]:
        return _begin_pass, self._arguments


def _begin_pass(salt: int, earlier_passes: int) -> None:
    _worker_init[0].begin_pass(salt, earlier_passes)


class SeedMessage:
    """Is sent to a persistent worker before a pass. Unpickling it seeds the worker from `numbers`."""

    def __init__(self, numbers: tuple[int, ...]) -> None:
        self._numbers = numbers

    def __reduce__(self) -> tuple[Callable[[tuple[int, ...]], None], tuple[tuple[int, ...]]]:
        return _seed_worker, (self._numbers,)


def _seed_worker(numbers: tuple[int, ...]) -> None:
    info = _worker_info()
    generators = list(_generators_to_seed(info.dataset, None).values())
    _seed(generators, (*numbers, info.id))


# What runs in a worker as it starts.


class WorkerInit:
    """A `worker_init_fn` that runs the script's own, which may give the dataset generators, and then ours."""

    def __init__(self, loader: Any) -> None:
        self._scripts_init = loader.worker_init_fn
        self._collate_fn = loader.collate_fn

    def __call__(self, worker_id: int) -> None:
        if self._scripts_init is not None:
            self._scripts_init(worker_id)
        if get_worker_info() is None:
            return  # This loader's workers are threads, which share their generators with training.
        _worker_init[:] = [self]
        self.prepare(_worker_info().dataset)

    def prepare(self, dataset: Any) -> None:
        """Set the worker up. `dataset` is the worker's own copy."""
        _own_generators[:] = _generators_to_seed(dataset, self._collate_fn).values()

    def begin_pass(self, salt: int, earlier_passes: int) -> None:
        """Prepare a persistent worker for a pass over a stream. The run's first pass has no such call."""


class MapWorkerInit(WorkerInit):
    """Has the worker take `(index, salt, position)` in place of an index, and seed each batch from that."""

    def prepare(self, dataset: Any) -> None:
        super().prepare(dataset)
        private.wrap_fetch_in_worker(dataset, self._seeding)

    @staticmethod
    def _seeding(fetch: private.Fetch, _has_ended: Callable[[], bool]) -> private.Fetch:
        # The worker's id must not count, since after a resume another worker may load the same batch.
        loaders_seed = _loaders_seed()

        def seed_and_fetch(task: tuple[Any, int, int]) -> Any:
            index, salt, position = task
            _seed(_own_generators, (loaders_seed, salt, position))
            return fetch(index)

        return seed_and_fetch


class StreamRequest(list[Any]):
    """The list that torch sends a worker to ask a stream for a batch, with what seeds that batch added."""

    def __init__(self, request: Iterable[Any], salt: int, position: int) -> None:
        super().__init__(request)
        self.salt = salt
        self.position = position


class CountedWorkerInit(WorkerInit):
    """Has the worker seed each batch of a stream from its `StreamRequest`."""

    def prepare(self, dataset: Any) -> None:
        super().prepare(dataset)
        private.wrap_fetch_in_worker(dataset, self._seeding)

    @staticmethod
    def _seeding(fetch: private.Fetch, _has_ended: Callable[[], bool]) -> private.Fetch:
        loaders_seed = _loaders_seed()

        def seed_and_fetch(request: StreamRequest) -> Any:
            _seed(_own_generators, (loaders_seed, request.salt, request.position))
            return fetch(request)

        return seed_and_fetch


class _PassCounter(NamedTuple):
    """An attribute in which a part of a stream may count its passes, and its value at the worker's start."""

    holder: dict[str, Any]
    name: str
    first_value: int


class StreamWorkerInit(WorkerInit):
    """For a persistent worker over a stream with no state. It seeds each pass, and keeps the counters right.

    A stream may count its passes, and shuffle by that count. But a resumed worker has begun only one pass,
    where a worker that never stopped has made many. That one beginning shows by how much a pass moves each
    counter (its "stride"), so we can add the rest.

    Each generator is seeded from the number of the pass and from its own state at the worker's start. So the
    generators that began alike in all workers stay alike. Workers rely on that if they all shuffle the data
    in the same way, and each takes its own part of the result.

    Args:
        loader: The `DataLoader`.
        ranks: The world size.
        has_old_seeds: The run began under release 0.2 or earlier, and must keep the seeds of that release.
    """

    def __init__(self, loader: Any, ranks: int, *, has_old_seeds: bool) -> None:
        super().__init__(loader)
        self._is_shared_out = ranks * loader.num_workers > 1
        self._has_old_seeds = has_old_seeds

    def prepare(self, dataset: Any) -> None:
        generators = _generators_to_seed(dataset, self._collate_fn)
        if self._has_old_seeds:
            _own_generators[:] = [
                generator for path, generator in generators.items() if not parts.leads_through_code(path)
            ]
            kept_alike = self._kept_alike_with_old_seeds(dataset, generators)
        else:
            kept_alike = [*generators.values(), *_GLOBAL_GENERATORS.values()]
        self._first_digests = [(generator, owned.digest_generator(generator)) for generator in kept_alike]

        self._counters = {
            path: _PassCounter(holder, name, holder[name])
            for path, holder, name in parts.counters({"dataset": dataset})
        }
        self._strides: dict[str, int] = {}  # By how much the beginning of a pass moves each counter.
        self._passes = 1  # The passes that the counters have counted.
        private.wrap_fetch_in_worker(dataset, self._measuring)

    def _kept_alike_with_old_seeds(self, dataset: Any, generators: dict[str, Any]) -> list[Any]:
        """Return the generators that such a run keeps alike. It gives all others a seed for each worker."""
        code = list(parts.loading_code({"dataset": dataset})) if self._is_shared_out else []
        kept_alike = []
        for path, generator in generators.items():
            attribute = path.rpartition(".")[2]
            if parts.leads_through_code(path) or data.shards_after_shuffling(code, attribute=attribute):
                kept_alike.append(generator)
        if self._scripts_init:  # Only such a function can have seeded the global generators alike.
            for module, generator in _GLOBAL_GENERATORS.items():
                if data.shards_after_shuffling(code, module=module):
                    kept_alike.append(generator)
        return kept_alike

    def _counter_changes(self) -> dict[str, int]:
        """Return how far each counter has moved since the worker's start."""
        return {
            path: holder[name] - first_value
            for path, (holder, name, first_value) in self._counters.items()
            if type(holder.get(name)) is int
        }

    def _measuring(self, fetch: private.Fetch, _has_ended: Callable[[], bool]) -> private.Fetch:
        """Wrap `fetch` so that it measures the strides at the worker's first batch."""

        def fetch_and_measure(index: Any) -> Any:
            try:
                return fetch(index)
            finally:
                if not self._strides:
                    self._strides = self._counter_changes()

        return fetch_and_measure if self._counters else fetch

    def begin_pass(self, salt: int, earlier_passes: int) -> None:
        if self._has_old_seeds:
            _seed(_own_generators, (_worker_info().seed, salt))
        for generator, first_digest in self._first_digests:
            owned.seed_generator(generator, hash((first_digest, earlier_passes)) & _64_BITS)
        for path, change in self._counter_changes().items():
            counter = self._counters[path]
            stride = self._strides.get(path, 0)
            if change == stride * self._passes:
                counter.holder[counter.name] = counter.first_value + stride * earlier_passes
            else:  # It counts something else than passes, such as samples.
                warn_from_worker(
                    f"{parts.readable(path)} changes during a pass in persistent workers, where no "
                    "checkpoint reaches it, so a resumed run may shuffle as an earlier epoch did. Set "
                    "persistent_workers=False, or give the dataset state_dict and load_state_dict."
                )
        self._passes = earlier_passes + 1


class StatefulWorkerInit(WorkerInit):
    """Adds two things to the state that torchdata fetches from a worker's dataset.

    One is the state of the worker's global generators. The other is whether the worker's share of the data
    had run out. torchdata asks such a worker for more after a resume, and a dataset that then starts over
    would give its share twice.

    Args:
        loader: The `DataLoader`.
        from_last_pass: The state to be loaded is from the last batch of the previous pass. The worker first
            runs on from there to the end of that pass.
    """

    def __init__(self, loader: Any, *, from_last_pass: bool) -> None:
        super().__init__(loader)
        self._from_last_pass = from_last_pass

    def prepare(self, dataset: Any) -> None:
        self._patched_streams = datasets_streams.patch(dataset)
        self._save = getattr(dataset, "state_dict", lambda: None)
        self._load = getattr(dataset, "load_state_dict", lambda _: None)
        self._is_done = False  # The worker's share of this pass has run out.
        self._loaded_as_done = False  # A loaded state says so, and no fetch has acted on that yet.
        vars(dataset).update(state_dict=self._state_dict, load_state_dict=self._load_state_dict)
        private.wrap_fetch_in_worker(dataset, self._stopping_when_done)

    def begin_pass(self, salt: int, earlier_passes: int) -> None:
        for stream in self._patched_streams:
            stream.begin_pass(resumed=False)

    def _state_dict(self) -> dict[str, Any]:
        # The generators' state is inside a tuple, because torchdata takes dicts apart to compare them.
        state = {"dataset_state": self._save(), "ended": self._is_done, "rng": (rng.capture_host(),)}
        return stored.encode(stored.WORKER, state)

    def _load_state_dict(self, saved: dict[str, Any]) -> None:
        state = stored.decode(stored.WORKER, saved)
        if state["dataset_state"] is not None:
            self._load(state["dataset_state"])
        for stream in self._patched_streams:
            stream.begin_pass(resumed=True)
            if self._from_last_pass:
                stream.end_at_once()
        rng.restore(state["rng"][0])
        self._loaded_as_done = state["ended"]

    def _stopping_when_done(self, fetch: private.Fetch, has_ended: Callable[[], bool]) -> private.Fetch:
        """Wrap the `fetch` of a new pass. The state may be loaded before or after this call."""
        self._is_done = self._loaded_as_done
        self._loaded_as_done = False

        def fetch_unless_done(index: Any) -> Any:
            if self._is_done or self._loaded_as_done:
                self._is_done = True
                self._loaded_as_done = False
                raise StopIteration
            self._is_done = True  # It stays true if `fetch` raises StopIteration.
            batch = fetch(index)
            self._is_done = has_ended()
            return batch

        return fetch_unless_done


# What runs in the main process.


def holds_position(state: Any) -> bool:
    """Return whether the state of a `StatefulDataLoader` has anything from the dataset or its iterator."""
    if not isinstance(state, dict):
        return False
    for key, value in state.items():
        if key in private.TORCHDATA_DATASET_KEYS:
            if _without_our_additions(value) is not None:
                return True
        elif holds_position(value):
            return True
    return False


def _without_our_additions(dataset_state: Any) -> Any:
    """Return the dataset's own state, also if `StatefulWorkerInit` has wrapped it."""
    if not isinstance(dataset_state, dict):
        return dataset_state
    ours = stored.decode(stored.WORKER, dataset_state)
    return ours["dataset_state"] if "rng" in ours else dataset_state


def seed_in_main_process(iterator: Any, loader: Any, salt: int, start: int, loaded_before: int) -> None:
    """Seed each batch as a worker would, for an iterator that has no workers but loads ahead of training.

    Args:
        iterator: torch's iterator.
        loader: Its `DataLoader`.
        salt: The number that sets this pass and rank apart from the others.
        start: The position of the iterator's first batch.
        loaded_before: How many of its first batches had been loaded before the stop. Loading them a second
            time must leave no trace in the global generators.
    """
    generators = list(_generators_to_seed(loader.dataset, loader.collate_fn).values())
    isolated = rng.IsolatedRng()  # Otherwise the seeds would reach training's generators too.
    if isolated.on_device is not None:
        generators.append(isolated.on_device)
    loaders_seed = private.base_seed(iterator)
    positions = itertools.count(start)

    def seeding(fetch: private.Fetch) -> private.Fetch:
        def seed_and_fetch(index: Any, position: int) -> Any:
            _seed(generators, (loaders_seed, salt, position))
            return fetch(index)

        def fetch_in_isolation(index: Any) -> Any:
            position = next(positions)
            if position < start + loaded_before:
                return rng.undisturbed(isolated.call, seed_and_fetch, index, position)
            return isolated.call(seed_and_fetch, index, position)

        return fetch_in_isolation

    private.wrap_fetch(iterator, seeding)
