"""Reasons why a loader will not resume exactly, which can be seen before any stop. Each has its fix."""

from __future__ import annotations

import dis
import itertools
import random
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from preempt import _torch_private as private
from preempt._exact import parts, webdataset_stages
from preempt._log import log

_FRESH_TWISTER = 624  # The position of a Mersenne twister that has been seeded, and has not drawn since.


def of_loader(loader: Any, core: Any) -> Iterator[str]:
    """`core` is the `DataLoader` that we know to be inside `loader`, or None."""
    if core is not None and core.num_workers and not getattr(core, "in_order", True):
        yield (
            "with in_order=False its order depends on timing, so a resumed run is not bit-exact, and may "
            "repeat or miss a few batches. Set in_order=True."
        )
    if type(loader) not in (list, tuple, range):
        yield from webdataset_stages.hazards(loader if core is None else core.dataset)


def of_waiting_gradients(objects: Iterable[Any], ranks: int) -> str | None:
    """What a checkpoint inside an accumulation cannot hold of the tracked `objects`."""
    for each in objects:
        if not getattr(getattr(each, "gradient_state", None), "sync_with_dataloader", True):
            return "Accelerate's sync_with_dataloader=False"
        for module in each.modules() if isinstance(each, torch.nn.Module) else ():
            if private.fsdp_holds_gradients(module):
                return "FSDP2's set_requires_gradient_sync(False)"
            if ranks > 2 and getattr(module, "gradient_as_bucket_view", False):
                return "DDP's gradient_as_bucket_view"
    return None


class DatasetChanges:
    """Notices that the script changes a dataset of which persistent workers have their own copies."""

    def __init__(self, dataset: Any, *, gets_epoch: bool) -> None:
        """If the dataset `gets_epoch` from us, we start a resumed run's workers in the first epoch."""
        self._roots, self._gets_epoch = {"dataset": dataset}, gets_epoch
        self._first: dict[str, Any] | None = None

    def at_pass(self) -> str | None:
        now = {
            path.replace(":", "."): own[name]
            for path, own, name in parts.fields(self._roots)
            if not (self._gets_epoch and ("epoch" in name or "seed" in name))
        }
        if self._first is None:
            self._first = now
        changed = next((path for path, value in self._first.items() if _differs(now.get(path), value)), None)
        return changed and (
            f"{changed} has changed since its persistent workers started. They do not see that, but those "
            "of a resumed run will, so it is not bit-exact. Set persistent_workers=False."
        )


def _differs(now: Any, first: Any) -> bool:
    return now is not None and repr(now) != repr(first)  # As text, since NaN differs from itself.


class DrawCheckMessage:
    """Sent to the persistent workers of a loader that no cursor follows, before each pass but the first.

    A worker that unpickles it warns if loading has drawn random numbers.
    """

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return _warn_if_drawn, ()


def _warn_if_drawn() -> None:
    if (info := get_worker_info()) is None or info.id or _said_by_worker:
        return
    if any(map(_seeds_a_global_generator, parts.loading_code({"dataset": info.dataset}))):
        return
    numpy_state: Any = np.random.get_state(legacy=False)
    positions = {random.getstate()[1][-1], numpy_state["state"].get("pos", _FRESH_TWISTER)}
    fresh = torch.Generator().manual_seed(torch.initial_seed())
    if positions != {_FRESH_TWISTER} or not torch.equal(fresh.get_state(), torch.get_rng_state()):
        warn_from_worker(
            f"a loader over {type(info.dataset).__name__} draws random numbers in persistent workers that "
            "guard.batches() does not reach, so any augmentation differs after a stop. Set "
            "persistent_workers=False."
        )


def _seeds_a_global_generator(code: types.CodeType) -> bool:
    loaded = (each.argval for each in dis.get_instructions(code) if each.opcode in dis.hasname)
    return any(pair in (("random", "seed"), ("torch", "manual_seed")) for pair in itertools.pairwise(loaded))


_said_by_worker: set[str] = set()


def warn_from_worker(text: str) -> None:
    """Once, and only from a loader's first worker."""
    if (info := get_worker_info()) is not None and info.id == 0 and text not in _said_by_worker:
        _said_by_worker.add(text)
        log.warning("%s", text)
