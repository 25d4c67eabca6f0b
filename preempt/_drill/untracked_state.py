"""Finds state that the script holds but has not given to `guard.resume()`.

The search starts from the variables of the script's own stack frames, and follows attributes and small
containers a few levels down. An object that training changes, such as a model or an optimizer, gets the role
"loose", unless its tensors are also part of tracked state. Generators and small variables get the role
"hint", and only help to explain a difference.

The garbage collector would find the same objects, but not the names that the user knows them by.
"""

from __future__ import annotations

import contextlib
import itertools
import re
import sys
from collections import deque
from collections.abc import Collection, Iterator
from types import FrameType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from preempt._drill import digests
from preempt._drill.trace import Part

_LIBRARIES = sys.stdlib_module_names | {
    *("torch", "numpy", "preempt", "hydra", "omegaconf", "submitit", "accelerate", "transformers"),
    *("lightning", "pytorch_lightning", "lightning_fabric", "torchdata", "torchmetrics"),
    *("tqdm", "rich", "wandb", "mlflow", "pandas"),
}
_AVERAGE = re.compile(r"(?<![a-z])(ema|swa|shadow)(?![a-z])|MovingAverage|AveragedModel|EMA|Ema(?![a-z])")
_DEPTH = 3
_MAX_OBJECTS = 2000  # The search ends after this many.
_HINT_ELEMENTS = 1 << 17  # Anything larger is the data set, rather than a batch.


def frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def look_around(tracked: Collection[Any], saved: Any) -> list[Part]:
    """Digests of the script's untracked objects. `saved` is the state of the `tracked` ones."""
    held = [leaf for _, leaf in digests.leaves(saved)]
    covered = {_address(leaf) for leaf in held if isinstance(leaf, torch.Tensor)}
    found = list(_walk())
    known = {id(obj) for obj in (*tracked, *held)}
    optimized: set[int] = set()
    for _, obj in found:
        if _is(obj, torch.optim.Optimizer):
            optimized.update(id(each) for group in obj.param_groups for each in group["params"])
        elif _is(obj, DataLoader):  # The guard restores these with the loader.
            known.update(id(getattr(owner, "generator", None)) for owner in (obj, obj.sampler))
    parts = []
    # Modules first, so that a weight is known by its module's name and not by a loop's variable.
    for name, obj in sorted(found, key=lambda pair: not _is(pair[1], torch.nn.Module)):
        if id(obj) in known and type(obj) not in (int, float):
            continue
        with contextlib.suppress(Exception):  # Any object may raise when it is read. The drill then skips it.
            role, kind, state = _classify(name, obj, optimized, covered)
            if kind and (values := digests.values(name, state)):
                parts.append(Part(name=name, role=role, kind=kind, values=values))
    return parts


def _classify(name: str, obj: Any, optimized: set[int], covered: set[int]) -> tuple[str, str, Any]:
    def uncovered(tensor: torch.Tensor) -> bool:
        fresh = (address := _address(tensor)) not in covered
        covered.add(address)
        return fresh

    def unless_inside_another(state: Any) -> Any:
        tensors = [leaf for _, leaf in digests.leaves(state) if isinstance(leaf, torch.Tensor)]
        return {} if tensors and covered.issuperset(map(_address, tensors)) else state

    averages = bool(_AVERAGE.search(f"{name} {type(obj).__name__}"))
    if _is(obj, torch.nn.Module):
        # Not state_dict(), which may be a collective.
        tensors = itertools.chain(obj.named_parameters(), _persistent_buffers(obj))
        state = {key: tensor for key, tensor in tensors if uncovered(tensor)}
        trained = not optimized or any(id(tensor) in optimized for tensor in state.values())
        return "loose", "average" if averages else "model" if trained else "copy", state
    if _is(obj, torch.optim.Optimizer):
        return "loose", "optimizer", unless_inside_another(torch.optim.Optimizer.state_dict(obj))
    if _is(obj, torch.optim.lr_scheduler.LRScheduler):
        # A scheduler that the script rebuilds from last_epoch is correct, though its `_step_count` differs.
        return "loose", "scheduler", {k: v for k, v in obj.state_dict().items() if k != "_step_count"}
    if _is(obj, torch.amp.GradScaler):
        return "loose", "scaler", obj.state_dict()
    if _is(obj, digests.GENERATORS):
        return "hint", "generator", obj
    if _is(obj, torch.Tensor) and obj.is_leaf and obj.requires_grad:
        return "loose", "weights" if uncovered(obj) else "", obj
    if (
        _is_user_defined(obj)
        and not _is(obj, (Dataset, Sampler, DataLoader))
        and hasattr(type(obj), "state_dict")
    ):
        return "loose", "average" if averages else "object", unless_inside_another(obj.state_dict())
    if averages and (tensors_held := _tensors(obj)):
        return "loose", "average", {key: each for key, each in tensors_held.items() if uncovered(each)}
    if type(obj) in (list, deque):
        return "hint", "length", len(obj)
    small = _is(obj, (torch.Tensor, np.ndarray)) and np.prod(obj.shape) <= _HINT_ELEMENTS
    return "hint", "variable" if small or type(obj) in (int, float) else "", obj


def _walk() -> Iterator[tuple[str, Any]]:
    """Each object under the shortest name that the script has for it."""
    queue: deque[tuple[str, Any, int]] = deque()
    for frame in frames():
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES:
            scope = {**frame.f_globals, **frame.f_locals}
            queue.extend((name, obj, 0) for name, obj in scope.items() if not name.startswith("__"))
    names: set[str] = set()
    seen: set[int] = set()
    while queue and len(names) < _MAX_OBJECTS:
        name, obj, depth = queue.popleft()
        if name in names or id(obj) in seen or _is(obj, (type, ModuleType, str)):
            continue
        names.add(name)
        if type(obj) not in (int, float):  # Two variables with equal numbers may share one object.
            seen.add(id(obj))
        yield name, obj
        if depth < _DEPTH:
            queue.extend((name + suffix, child, depth + 1) for suffix, child in _children(obj))


def _children(obj: Any) -> list[tuple[str, Any]]:
    if type(obj) in (dict, list, tuple) and len(obj) <= 16:
        return [(f"[{key!r}]", child) for key, child in _items(obj) if type(key) in (int, str)]
    if _is(obj, DataLoader):
        return [(".dataset", obj.dataset), (".sampler", obj.sampler)]
    if _is_user_defined(obj) or type(obj).__name__ in ("SimpleNamespace", "Namespace"):
        with contextlib.suppress(Exception):
            internal = _module_internals if _is(obj, torch.nn.Module) else ()
            return [(f".{key}", child) for key, child in vars(obj).items() if key not in internal]
    return []


def _tensors(obj: Any) -> dict[Any, torch.Tensor]:
    items = _items(obj) if _is(obj, (dict, list, tuple)) else []
    return {key: item for key, item in items if _is(item, torch.Tensor)}


def _items(container: Any) -> list[tuple[Any, Any]]:
    return list(container.items() if isinstance(container, dict) else enumerate(container))


def _persistent_buffers(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    for key, buffer in module.named_buffers():
        path, _, name = key.rpartition(".")
        if name not in module.get_submodule(path)._non_persistent_buffers_set:
            yield key, buffer


def _address(tensor: torch.Tensor) -> int:
    try:
        return digests.local(tensor).data_ptr()
    except RuntimeError:
        return id(tensor)


def _is(obj: Any, kinds: type | tuple[type, ...]) -> bool:
    return issubclass(type(obj), kinds)  # isinstance() reads `__class__`, which would load a lazy proxy.


def _is_user_defined(obj: Any) -> bool:
    return str(type(obj).__module__).partition(".")[0] not in _LIBRARIES


_module_internals = frozenset(vars(torch.nn.Module()))
