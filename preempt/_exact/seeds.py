"""Random augmentation that depends on a batch's position, and not on what was loaded before it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils.data import _DatasetKind, get_worker_info

from preempt._exact import owned, rng

_MASK = (1 << 64) - 1
_RNG = "preempt.rng"
_own_generators: list[Any] = []  # In a worker: those of its copy of the dataset.


def _seed(generators: list[Any], numbers: tuple[int, ...]) -> None:
    # Python's hash of integers, unlike that of a string, is the same in every process.
    seed = hash(numbers) & _MASK
    rng.seed_host(seed)
    for number, generator in enumerate(generators):
        owned.seed_generator(generator, hash((seed, number)) & _MASK)


def _generators(dataset: object, collate_fn: object) -> list[Any]:
    return list(owned.find_generators({"dataset": dataset, "collate": collate_fn}).values())


class ReseedMessage:
    """Sent to a persistent worker before a pass over a stream: unpickling it seeds that worker."""

    def __init__(self, salt: int) -> None:
        self._salt = salt

    def __reduce__(self) -> tuple[Callable[[int], None], tuple[int]]:
        return _seed_for_pass, (self._salt,)


def _seed_for_pass(salt: int) -> None:
    _seed(_own_generators, (_worker().seed, salt))


def _worker() -> Any:
    info = get_worker_info()
    assert info is not None
    return info


def _wrap_fetchers(dataset: Any, wrap: Callable[[Any], Callable[[Any], Any]]) -> None:
    """In a worker: each fetcher that is made for `dataset` gets `wrap(fetcher)` as its `fetch`.

    A wrapper around the dataset could do the same, but `get_worker_info().dataset` would then be the
    wrapper, and users' `worker_init_fn`s set attributes on it.
    """
    kinds: Any = _DatasetKind
    create = kinds.create_fetcher

    def create_wrapped(*args: Any) -> Any:
        fetcher = create(*args)
        if fetcher.dataset is dataset:  # The dataset may run loaders of its own.
            fetcher.fetch = wrap(fetcher)
        return fetcher

    kinds.create_fetcher = create_wrapped


class WorkerInit:
    """Runs the user's `worker_init_fn`, which may give the dataset generators, and then finds them."""

    def __init__(self, loader: Any) -> None:
        self._fn, self._collate_fn = loader.worker_init_fn, loader.collate_fn

    def __call__(self, worker_id: int) -> None:
        if self._fn is not None:
            self._fn(worker_id)
        self.prepare(_worker().dataset)

    def prepare(self, dataset: Any) -> None:
        _own_generators[:] = _generators(dataset, self._collate_fn)


class IndexedWorkerInit(WorkerInit):
    """Has the worker take `(index, salt, position)` in place of an index, and seed each batch from that."""

    def prepare(self, dataset: Any) -> None:
        super().prepare(dataset)
        _wrap_fetchers(dataset, self._seeding)

    @staticmethod
    def _seeding(fetcher: Any) -> Callable[[Any], Any]:
        fetch, base = fetcher.fetch, _worker().seed - _worker().id

        def seed_and_fetch(order: tuple[Any, int, int]) -> Any:
            index, salt, position = order
            _seed(_own_generators, (base, salt, position))
            return fetch(index)

        return seed_and_fetch


class StatefulWorkerInit(WorkerInit):
    """Adds two things to the state that torchdata fetches from a worker's dataset.

    One is the worker's global generators. The other is whether its share had run out: torchdata asks such
    a dataset for more after a resume, and one that starts over would give its share twice.
    """

    def prepare(self, dataset: Any) -> None:
        self._save = getattr(dataset, "state_dict", lambda: None)
        self._load = getattr(dataset, "load_state_dict", lambda _: None)
        self._done = self._was_done = False
        vars(dataset).update(state_dict=self._state_dict, load_state_dict=self._load_state_dict)
        _wrap_fetchers(dataset, self._stopping)

    def _state_dict(self) -> dict[str, Any]:
        # In a tuple, because torchdata takes dicts apart to compare them.
        return {"own": self._save(), "done": self._done, _RNG: (rng.capture_host(),)}

    def _load_state_dict(self, state: dict[str, Any]) -> None:
        if state["own"] is not None:
            self._load(state["own"])
        rng.restore(state[_RNG][0])
        self._was_done = state["done"]

    def _stopping(self, fetcher: Any) -> Callable[[Any], Any]:
        fetch = fetcher.fetch
        self._done, self._was_done = self._was_done, False

        def fetch_unless_done(index: Any) -> Any:
            if self._done or self._was_done:
                self._done, self._was_done = True, False
                raise StopIteration
            self._done = True  # If it raises StopIteration.
            batch = fetch(index)
            self._done = fetcher.ended
            return batch

        return fetch_unless_done


def holds_position(state: Any) -> bool:
    """Whether a `StatefulDataLoader`'s state has anything from the dataset or its iterator."""
    if not isinstance(state, dict):
        return False
    for key, value in state.items():
        if key in ("dataset_state", "dataset_iter_state"):
            if (value["own"] if isinstance(value, dict) and _RNG in value else value) is not None:
                return True
        elif holds_position(value):
            return True
    return False


class SeededFetcher:
    """Stands in for torch's fetcher where the main process loads batches ahead of training."""

    def __init__(self, iterator: Any, salt: int, position: int, again: int) -> None:
        """The first `again` batches had been loaded before the stop."""
        self._fetcher, self._new_from = iterator._dataset_fetcher, position + again
        self._generators = _generators(self._fetcher.dataset, self._fetcher.collate_fn)
        self._numbers, self._position = (iterator._base_seed, salt), position
        self._aside = rng.IsolatedRng()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fetcher, name)

    def fetch(self, index: Any) -> Any:
        self._position += 1
        if self._position <= self._new_from:
            return rng.undisturbed(self._aside.call, self._fetch, index)
        return self._aside.call(self._fetch, index)

    def _fetch(self, index: Any) -> Any:
        _seed(self._generators, (*self._numbers, self._position - 1))
        return self._fetcher.fetch(index)
