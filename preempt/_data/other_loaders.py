"""The `DataLoader`s whose iterators no cursor makes: those for validation, and those inside a `WebLoader`.

We do not know these loaders in advance, so we wrap methods of torch's classes while a guard is up.
"""

from __future__ import annotations

import contextlib
import functools
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from preempt._base.patches import wrapped
from preempt._base.this_rank import rank_and_size
from preempt._data import parts, rng, seeds, webdataset_stages
from preempt._torch import private_api as private

followed: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""By id: the loaders whose workers' seed a `Cursor` looks after."""
_newest_passes: WeakKeyDictionary[Any, tuple[int, int]] = WeakKeyDictionary()
"""For an iterator: the step at which its newest pass began, and how many of its passes began at that step."""
_FRESH_TWISTER = 624  # The position of a Mersenne twister that has been seeded, and has not drawn since.


def check_steady_persistent_loaders() -> None:
    """Warn if `steady_persistent_loaders` has no effect. That one may run before the ranks are known."""
    private.ITERATOR_CLASS.available()


@contextlib.contextmanager
def steady_persistent_loaders(steps: Callable[[], int]) -> Iterator[None]:
    """Keep other loaders, for validation say, from moving torch's generator in their first pass alone.

    A resumed run has a first pass of its own, and one draw more or less would shift every later shuffle and
    dropout mask. A loader with persistent workers draws their seed in its first pass only. A loader that has
    been asked for its state, as Accelerate does in `prepare`, draws one in every pass but the first.

    The generators in persistent workers cannot be saved either, so we seed them for each pass from `steps()`.
    """
    with contextlib.ExitStack() as undo:
        if private.ITERATOR_CLASS.available(warn=False):
            undo.enter_context(wrapped(private.iterator_class(), "__init__", _start_without_a_draw))
            if private.LOADER.available(warn=False):
                undo.enter_context(wrapped(private.iterator_class(), "_reset", _count_pass))
                seeding = functools.partial(_seed_pass, steps)
                undo.enter_context(wrapped(private.workers_iterator_class(), "_reset", seeding))
        in_use = {"torchdata", "accelerate"} & sys.modules.keys()  # Accelerate imports torchdata late.
        if in_use and private.torchdata_loader() and private.TORCHDATA.available(warn=False):
            undo.enter_context(wrapped(private.torchdata_loader(), "__iter__", _iterate_with_a_draw))
        yield


def _start_without_a_draw(init: Any, iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
    if not loader.persistent_workers or id(loader) in followed:
        init(iterator, loader, *args, **kwargs)
        return
    generator = torch.default_generator if loader.generator is None else loader.generator
    before = generator.get_state()
    on_devices = rng.capture_accelerator()  # Under `set_default_device`, the seed is drawn there.
    init(iterator, loader, *args, **kwargs)
    generator.set_state(before)
    rng.restore(on_devices)
    # The message would be part of an iterator's state.
    if isinstance(loader.dataset, IterableDataset) and not (
        rank_and_size()[0] or hasattr(iterator, "state_dict")
    ):
        private.send_before_later_passes(iterator, _DrawCheckMessage())


def _seed_pass(
    steps: Callable[[], int], reset: Any, iterator: Any, loader: Any, *args: Any, **kwargs: Any
) -> None:
    # A stream's workers may rely on the seeds that they were given, to shuffle alike.
    if not loader.persistent_workers or id(loader) in followed or isinstance(loader.dataset, IterableDataset):
        reset(iterator, loader, *args, **kwargs)
        return
    step, passes = _newest_passes.get(iterator, (-1, 0))
    place = _newest_passes[iterator] = steps(), passes + 1 if step == steps() else 1
    message = seeds.SeedMessage((torch.initial_seed(), rank_and_size()[0], *place))
    private.reset_with_message(reset, iterator, loader, message)


class _DrawCheckMessage:
    """Sent to a stream's persistent workers before each pass but the first. It warns if they have drawn."""

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return _warn_if_drawn, ()


def _warn_if_drawn() -> None:
    info = get_worker_info()
    if info is None or info.id or any(map(_may_seed, parts.loading_code({"dataset": info.dataset}))):
        return
    numpy_state: Any = np.random.get_state(legacy=False)
    positions = {random.getstate()[1][-1], numpy_state["state"].get("pos", _FRESH_TWISTER)}
    fresh = torch.Generator().manual_seed(torch.initial_seed())
    if positions != {_FRESH_TWISTER} or not torch.equal(fresh.get_state(), torch.get_rng_state()):
        seeds.warn_from_worker(
            f"a loader over {type(info.dataset).__name__} draws random numbers in persistent workers that "
            "guard.batches() does not reach, so any augmentation differs after a stop. Set "
            "persistent_workers=False."
        )


def _may_seed(code: types.CodeType) -> bool:
    """Whether this code seems to seed a global generator itself."""
    names = set(code.co_names)
    return {"random", "seed"} <= names or {"torch", "manual_seed"} <= names


def _count_pass(reset: Any, iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
    reset(iterator, loader, *args, **kwargs)
    if loader.persistent_workers and id(loader) not in followed:
        webdataset_stages.count_pass(loader.dataset)


def _iterate_with_a_draw(iterate: Any, loader: Any) -> Any:
    if private.has_early_iterator(loader) and not loader.persistent_workers and id(loader) not in followed:
        torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
    return iterate(loader)
