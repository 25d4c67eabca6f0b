"""Random augmentation that depends on a batch's position, and not on what was loaded before it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils.data import get_worker_info

from preempt._exact import owned, rng

_MASK = (1 << 64) - 1
_RNG = "preempt.rng"
_own_generators: list[Any] = []  # In a worker: those of its copy of the dataset.


def _seed(generators: list[Any], *numbers: int) -> None:
    # Python's hash of integers, unlike that of a string, is the same in every process.
    seed = hash(numbers) & _MASK
    rng.seed_host(seed)
    for number, generator in enumerate(generators):
        owned.seed_generator(generator, hash((seed, number)) & _MASK)


def _generators(dataset: object, collate_fn: object) -> list[Any]:
    return list(owned.find_generators({"dataset": dataset, "collate": collate_fn}).values())


class Ticket:
    """Sent to a worker in place of `payload`: unpickling it seeds that worker and gives `payload`.

    A wrapper around the dataset could do the same, but `get_worker_info().dataset` would then be the
    wrapper, and users' `worker_init_fn`s set attributes on it.
    """

    __slots__ = ("_args",)

    def __init__(self, payload: Any, salt: int, position: int | None) -> None:
        """With no `position`, each worker gets a seed of its own for the whole pass."""
        self._args = payload, salt, position

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return _redeem, self._args


def _redeem(payload: Any, salt: int, position: int | None) -> Any:
    info = get_worker_info()
    assert info is not None
    if position is None:
        _seed(_own_generators, info.seed, salt)
    else:
        _seed(_own_generators, info.seed - info.id, salt, position)
    return payload


class WorkerInit:
    """Runs the user's `worker_init_fn`, which may give the dataset generators, and then finds them."""

    def __init__(self, loader: Any) -> None:
        self._fn, self._collate_fn = loader.worker_init_fn, loader.collate_fn

    def __call__(self, worker_id: int) -> None:
        if self._fn is not None:
            self._fn(worker_id)
        info = get_worker_info()
        assert info is not None
        self.prepare(info.dataset)

    def prepare(self, dataset: Any) -> None:
        _own_generators[:] = _generators(dataset, self._collate_fn)


class StatefulWorkerInit(WorkerInit):
    """Adds the worker's global generators to the state that torchdata fetches from its dataset."""

    def prepare(self, dataset: Any) -> None:
        save = getattr(dataset, "state_dict", lambda: None)
        load = getattr(dataset, "load_state_dict", lambda _: None)

        def load_both(state: dict[str, Any]) -> None:
            if state["own"] is not None:
                load(state["own"])
            rng.restore(state[_RNG][0])

        # In a tuple, because torchdata takes dicts apart to compare them, and cannot compare tensors.
        vars(dataset).update(
            state_dict=lambda: {"own": save(), _RNG: (rng.capture_host(),)}, load_state_dict=load_both
        )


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

    def __init__(self, iterator: Any, salt: int, position: int) -> None:
        self._fetcher = iterator._dataset_fetcher
        self._generators = _generators(self._fetcher.dataset, self._fetcher.collate_fn)
        self._numbers, self._position = (iterator._base_seed, salt), position
        self._aside = rng.Aside()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fetcher, name)

    def fetch(self, index: Any) -> Any:
        self._position += 1
        return self._aside.call(self._fetch, index)

    def _fetch(self, index: Any) -> Any:
        _seed(self._generators, *self._numbers, self._position - 1)
        return self._fetcher.fetch(index)
