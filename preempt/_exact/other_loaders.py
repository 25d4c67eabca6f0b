"""The `DataLoader`s whose iterators no cursor makes: those for validation, and those inside a `WebLoader`.

We do not know these loaders in advance, so we wrap methods of torch's classes while a guard is up.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from weakref import WeakValueDictionary

import torch

from preempt import _torch_private as private
from preempt._exact import hazards, webdataset_stages
from preempt._exact.patches import wrapped
from preempt.sync.group import rank_and_size

followed: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""By id: the loaders whose workers' seed a `Cursor` looks after."""


def check_steady_persistent_loaders() -> None:
    """Warn if `steady_persistent_loaders` has no effect. That one may run before the ranks are known."""
    private.ITERATOR_CLASS.available()


@contextlib.contextmanager
def steady_persistent_loaders() -> Iterator[None]:
    """Keep other loaders, for validation say, from moving torch's generator in their first pass alone.

    A resumed run has a first pass of its own, and one draw more or less would shift every later shuffle and
    dropout mask. A loader with persistent workers draws their seed in its first pass only. A loader that has
    been asked for its state, as Accelerate does in `prepare`, draws one in every pass but the first.
    """
    with contextlib.ExitStack() as undo:
        if private.ITERATOR_CLASS.available(warn=False):
            undo.enter_context(wrapped(private.iterator_class(), "__init__", _start_without_a_draw))
            if private.LOADER.available(warn=False):
                undo.enter_context(wrapped(private.iterator_class(), "_reset", _count_pass))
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
    init(iterator, loader, *args, **kwargs)
    generator.set_state(before)
    # The message would be part of an iterator's state.
    if not (rank_and_size()[0] or hasattr(iterator, "state_dict")):
        private.send_before_later_passes(iterator, hazards.DrawCheckMessage())


def _count_pass(reset: Any, iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
    reset(iterator, loader, *args, **kwargs)
    if loader.persistent_workers and id(loader) not in followed:
        webdataset_stages.count_pass(loader.dataset)


def _iterate_with_a_draw(iterate: Any, loader: Any) -> Any:
    if private.has_early_iterator(loader) and not loader.persistent_workers and id(loader) not in followed:
        torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
    return iterate(loader)
