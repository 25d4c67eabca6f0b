"""Keeps the `DataLoader`s that have no cursor from making a resumed run differ.

These are the loaders for validation, for example, and those inside a `WebLoader`. We do not know them in
advance, so we wrap methods of torch's classes while a guard is open. There are three problems to solve.

1. Some loaders draw from torch's global generator in some passes and not in others. A loader with persistent
   workers draws their seed in its first pass only. A `StatefulDataLoader` that has been asked for its state,
   as Accelerate does in `prepare`, draws a seed in every pass but the first. A resumed run has a first pass
   of its own, and one draw more or less would shift every later shuffle and dropout mask. So we make all
   passes draw alike.
2. The generators in persistent workers cannot be saved. So we seed them for each pass, from the step count.
   For a stream we must not do that, and we warn instead if its workers draw.
3. WebDataset counts its passes inside the workers. So we count them in the main process too.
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
from preempt._data import rng
from preempt._data.loaders import parts, seeds, webdataset_stages
from preempt._torch import private_api as private

_loaders_with_cursor: WeakValueDictionary[int, Any] = WeakValueDictionary()  # By id.
# For each iterator: the step at which its newest pass began, and how many of its passes began at that step.
_newest_passes: WeakKeyDictionary[Any, tuple[int, int]] = WeakKeyDictionary()
_FRESH_TWISTER = 624  # The position of a Mersenne twister that has been seeded, and has not drawn since.


def leave_to_cursor(loader: Any) -> None:
    """Have the patches leave this loader alone, because a `Cursor` looks after its seeds."""
    _loaders_with_cursor[id(loader)] = loader


def warn_if_loaders_cannot_be_steadied() -> None:
    """Warn if torch lacks a private name that `steady_persistent_loaders` needs.

    That function does not warn itself, since it may run before we know which rank this is.
    """
    private.ITERATOR_CLASS.available()


@contextlib.contextmanager
def steady_persistent_loaders(steps: Callable[[], int]) -> Iterator[None]:
    """Apply the patches while the block runs. `steps` returns the run's step count."""
    with contextlib.ExitStack() as undo:
        if private.ITERATOR_CLASS.available(warn=False):
            undo.enter_context(wrapped(private.iterator_class(), "__init__", _start_without_a_draw))
            if private.LOADER.available(warn=False):
                undo.enter_context(wrapped(private.iterator_class(), "_reset", _reset_and_count_pass))
                seeding = functools.partial(_reset_and_seed, steps)
                undo.enter_context(wrapped(private.workers_iterator_class(), "_reset", seeding))
        # Accelerate imports torchdata only when it needs it, which may be later than now.
        may_use_torchdata = "torchdata" in sys.modules or "accelerate" in sys.modules
        if may_use_torchdata and private.torchdata_loader() and private.TORCHDATA.available(warn=False):
            undo.enter_context(wrapped(private.torchdata_loader(), "__iter__", _iterate_with_a_draw))
        yield


def _is_persistent_without_cursor(loader: Any) -> bool:
    return bool(loader.persistent_workers) and id(loader) not in _loaders_with_cursor


# The wrappers. Each gets the original method as an argument, before those of the call.


def _start_without_a_draw(init: Any, iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
    """Construct an iterator, and undo its draw of a seed for persistent workers."""
    if not _is_persistent_without_cursor(loader):
        init(iterator, loader, *args, **kwargs)
        return
    generator = torch.default_generator if loader.generator is None else loader.generator
    before = generator.get_state()
    on_devices = rng.capture_accelerator()  # Under `set_default_device`, the seed is drawn there.
    init(iterator, loader, *args, **kwargs)
    generator.set_state(before)
    rng.restore(on_devices)

    if not isinstance(loader.dataset, IterableDataset) or rank_and_size()[0] != 0:
        return
    if not hasattr(iterator, "state_dict"):  # Otherwise our message would become a part of that state.
        private.send_before_later_passes(iterator, _DrawCheckMessage())


def _iterate_with_a_draw(iterate: Any, loader: Any) -> Any:
    """Begin a pass over a `StatefulDataLoader`. If its iterator exists already, draw as making one would."""
    would_not_draw = private.has_early_iterator(loader) and not loader.persistent_workers
    if would_not_draw and id(loader) not in _loaders_with_cursor:
        torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
    return iterate(loader)


def _reset_and_seed(
    steps: Callable[[], int], reset: Any, iterator: Any, loader: Any, *args: Any, **kwargs: Any
) -> None:
    """Begin a pass, and seed the persistent workers of a map-style dataset for it."""
    # The workers of a stream may rely on the seeds that they were given, so that they all shuffle alike.
    if not _is_persistent_without_cursor(loader) or isinstance(loader.dataset, IterableDataset):
        reset(iterator, loader, *args, **kwargs)
        return
    step = steps()
    last_step, passes_at_last_step = _newest_passes.get(iterator, (-1, 0))
    passes_at_step = passes_at_last_step + 1 if step == last_step else 1
    _newest_passes[iterator] = step, passes_at_step
    message = seeds.SeedMessage((torch.initial_seed(), rank_and_size()[0], step, passes_at_step))
    private.reset_with_message(reset, iterator, loader, message)


def _reset_and_count_pass(reset: Any, iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
    """Begin a pass, and count it in the main process's copy of a WebDataset."""
    reset(iterator, loader, *args, **kwargs)
    if _is_persistent_without_cursor(loader):
        webdataset_stages.count_pass(loader.dataset)


# The warning for a stream.


class _DrawCheckMessage:
    """Is sent to a stream's persistent workers before each later pass. Unpickling it runs the check there."""

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return _warn_if_drawn, ()


def _warn_if_drawn() -> None:
    """In the first worker, warn if the stream has drawn from a global generator that it does not seed."""
    info = get_worker_info()
    if info is None or info.id != 0:
        return
    if any(_may_seed(code) for code in parts.loading_code({"dataset": info.dataset})):
        return
    if _has_drawn_since_seeding():
        seeds.warn_from_worker(
            f"a loader over {type(info.dataset).__name__} draws random numbers in persistent workers that "
            "guard.batches() does not reach, so any augmentation differs after a stop. Set "
            "persistent_workers=False."
        )


def _has_drawn_since_seeding() -> bool:
    python_position = random.getstate()[1][-1]
    numpy_state: Any = np.random.get_state(legacy=False)
    numpy_position = numpy_state["state"].get("pos", _FRESH_TWISTER)
    if python_position != _FRESH_TWISTER or numpy_position != _FRESH_TWISTER:
        return True
    freshly_seeded = torch.Generator().manual_seed(torch.initial_seed())
    return not torch.equal(freshly_seeded.get_state(), torch.get_rng_state())


def _may_seed(code: types.CodeType) -> bool:
    """Return whether this code seems to seed a global generator itself."""
    names = set(code.co_names)
    return {"random", "seed"} <= names or {"torch", "manual_seed"} <= names
