"""How each kind of tracked object gives its state, checks a saved one, and loads it."""

from __future__ import annotations

import contextlib
from collections import OrderedDict, deque
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from preempt._checkpoint import tree
from preempt._checkpoint.codec import is_any_tensor
from preempt._checkpoint.digests import is_dense, memory_layout
from preempt._checkpoint.refill import Uses, address, long_containers, refill, written_into
from preempt._torch import private_api as private
from preempt.errors import CheckpointError

Tensors = dict[tree.Keys, Any]


def listed(items: Collection[Any], most: int = 5) -> str:
    shown = ", ".join(map(str, list(items)[:most]))
    return shown + (f" and {len(items) - most} more" if len(items) > most else "")


class Stateful:
    """Anything with `state_dict` and `load_state_dict`.

    A saved state is not checked: a replay buffer or a metric may well have grown other keys and shapes.
    """

    kind = "object"
    partitioned = False  # Whether the ranks hold disjoint parts, which `merge` can join.
    keeps_what_it_loads = False  # Whether the tensors that `load` is given become its own.
    fills_in_place = False  # Whether `load` only copies into the tensors that `get` returned.
    needs_process_group = False  # Whether saving it is a collective.
    open_levels = 0  # How many levels of its state `check` and `load` look into, while it is still encoded.
    loads_pickles = False  # Whether `read_files`, or its framework, unpickles without restrictions.

    def __init__(self, name: str, obj: Any) -> None:
        self.name, self.obj = name, obj

    def get(self) -> Any:
        return self.obj.state_dict()

    def peek(self) -> Any:
        """The state before training has started, if asking for it changes nothing."""
        # torchdata's loader would start its workers for this, and draw from the global RNG.
        return {} if isinstance(self.obj, torch.utils.data.DataLoader) else self.get()

    def parts(self) -> dict[str, Any]:
        """The models, optimizers and so on that it stands for, by name."""
        return {self.name: self.obj}

    def weights(self) -> Iterable[tuple[str, torch.Tensor]]:
        """The tensors in it that can be trained, by name. Not a collective, as `get` may be."""
        return ()

    def saved_parts(self) -> Iterable[Any]:
        """The modules, optimizers and states that it is sure to save. Not a collective."""
        return [self.peek()]

    def write_files(self, folder: Path) -> None:
        """Collective: save what only the object itself can, in its own format."""

    def read_files(self, folder: Path) -> None:
        """Collective: load that."""

    @property
    def shows_what_it_loaded(self) -> bool:
        """Loaders, samplers and streams keep a loaded state aside until their next pass begins."""
        return self.kind != "object" or not isinstance(self.obj, Iterable)

    def describe(self) -> dict[str, Any]:
        """What `check` needs to know beside the state."""
        return {}

    def counterpart(self, keys: tree.Keys, live: dict[tree.Keys, Any]) -> Any:
        """The live tensor that shows how the one saved at `keys` is to be sharded."""
        return live.get(keys)

    def home(self, keys: tree.Keys) -> torch.device | None:
        """The device for the tensor at `keys`, unless the checkpoint names one. None if `load` sees to it."""
        return torch.device("cpu")

    def overwritten(self, live: Tensors, uses: Uses) -> Tensors:
        """Those of its tensors whose values a load is sure to drop, so that the saved ones can be read there.

        `uses` counts how often the tracked states have each piece of memory.
        """
        return {}

    def make_room(self, notes: dict[str, Any], uses: Uses) -> None:
        """Before packed containers are read: let go of what the load is sure to replace."""

    def part_of(self, whole: Any) -> Any:
        """What this rank needs of a merged state."""
        return whole

    def check(self, saved: Any, notes: dict[str, Any]) -> None:
        """Raise if `saved`, which is still encoded, does not fit. Changes nothing."""

    def load(self, saved: Any, notes: dict[str, Any]) -> None:
        self.obj.load_state_dict(saved)

    def put(self, saved: Any, notes: dict[str, Any], uses: Uses) -> None:
        """`load`, for a kind that has to know which memory the tracked objects share."""
        self.load(saved, notes)


class Dict(Stateful):
    kind = "dict"

    def get(self) -> Any:
        return dict(self.obj)

    def saved_parts(self) -> Iterable[Any]:
        return [self.obj]

    def _trained(self) -> dict[tree.Keys, Any]:
        return tree.find(self.get(), _is_trainable, by_samples=True)

    def weights(self) -> Iterable[tuple[str, torch.Tensor]]:
        return [(tree.spell((self.name, *keys)), weight) for keys, weight in self._trained().items()]

    def check(self, saved: Any, notes: dict[str, Any]) -> None:
        # Other tensors are simply replaced, but an optimizer holds on to these.
        if problems := _wrong_shapes(self.name, tree.find(saved, _has_shape), self._trained()):
            raise CheckpointError("; ".join(problems))

    def overwritten(self, live: Tensors, uses: Uses) -> Tensors:
        addresses = set(written_into(self.obj, uses))
        return {keys: tensor for keys, tensor in live.items() if address(tensor) in addresses}

    def make_room(self, notes: dict[str, Any], uses: Uses) -> None:
        for place, container in list(long_containers(self.obj, uses)):
            is_replaced = isinstance(container, deque) or uses.has_its_items_alone(container)
            if is_replaced and place in notes.get("long", ()):
                container.clear()

    def describe(self) -> dict[str, Any]:
        with contextlib.suppress(RecursionError):  # A dict that contains itself.
            return {"long": [place for place, _ in long_containers(self.obj, Uses())]}
        return {}

    def put(self, saved: Any, notes: dict[str, Any], uses: Uses) -> None:
        refill(self.obj, saved, uses)


class Module(Stateful):
    """A module, under the keys that it would have without DDP and `torch.compile` around any part of it."""

    kind = "module"
    fills_in_place = True
    open_levels = 1

    def __init__(self, name: str, obj: Any) -> None:
        super().__init__(name, obj)
        self._can_check = private.LOAD_HOOKS.available()
        # These two only warn: where their names are gone, the code below finds nothing to do.
        private.LAYER_VERSIONS.available()
        for module in filter(private.is_compiled, obj.modules()):
            private.COMPILED_MODULE.available(OptimizedModule=module)

    def _wrappers(self) -> set[tuple[str, ...]]:
        """The paths of the children that DDP has added. `AveragedModel` has a "module" of its own."""
        kinds = (nn.parallel.DistributedDataParallel, nn.DataParallel)
        modules = self.obj.named_modules(remove_duplicate=False)
        paths = (f"{path}.module".split(".") for path, module in modules if isinstance(module, kinds))
        return {tuple(part for part in path if part not in ("", private.COMPILED_CHILD)) for path in paths}

    def _plain_keys(self, keys: Collection[str]) -> dict[str, str]:
        """Looking for wrappers is slow in a large model, so we do that only if a key may show one."""
        has_module = any("module" in key for key in keys)
        added = self._wrappers() if has_module else set()

        def plain(key: str) -> str:
            parts = tuple(part for part in key.split(".") if part != private.COMPILED_CHILD)
            return ".".join(
                part for i, part in enumerate(parts) if part != "module" or parts[: i + 1] not in added
            )

        return {key: plain(key) if added or private.COMPILED_CHILD in key else key for key in keys}

    def get(self) -> Any:
        state = self.obj.state_dict()
        plain: Any = OrderedDict((new, state[key]) for key, new in self._plain_keys(state).items())
        if versions := private.layer_versions(state):
            private.set_layer_versions(
                plain, {new: versions[key] for key, new in self._plain_keys(versions).items()}
            )
        return plain

    def weights(self) -> Iterable[tuple[str, torch.Tensor]]:
        found = dict(self.obj.named_parameters())
        return [(tree.spell((self.name, new)), found[key]) for key, new in self._plain_keys(found).items()]

    def saved_parts(self) -> Iterable[Any]:
        picks_weights = any(
            type(module).state_dict is not nn.Module.state_dict for module in self.obj.modules()
        )
        return self.get().values() if picks_weights else [self.obj]

    def _adaptable(self) -> tuple[str, ...]:
        """The prefixes of layers with their own way to load, which may resize or rename what they get."""
        if not self._can_check:
            return ("",)
        paths = [
            path
            for path, module in self.obj.named_modules(remove_duplicate=False)
            if type(module).load_state_dict is not nn.Module.load_state_dict
            or private.customizes_loading(module)
        ]
        return tuple(f"{path}." if path else "" for path in self._plain_keys(paths).values())

    def check(self, saved: Any, notes: dict[str, Any]) -> None:
        adaptable = self._adaptable()
        live = {key: value for key, value in self.get().items() if not key.startswith(adaptable)}
        problems = _wrong_shapes(self.name, *({(k,): v for k, v in side.items()} for side in (saved, live)))
        if missing := [repr(key) for key in live if key not in saved]:
            problems.append(f"the checkpoint lacks {listed(missing)} of {self.name}")
        if extra := [repr(key) for key in saved if key not in live and not key.startswith(adaptable)]:
            problems.append(f"the checkpoint has {listed(extra)}, which {self.name} lacks")
        if problems:
            raise CheckpointError("; ".join(problems))

    def home(self, keys: tree.Keys) -> torch.device | None:
        is_weight = len(keys) == 1 and not str(keys[0]).endswith("_extra_state")
        return None if is_weight else torch.device("cpu")

    def overwritten(self, live: Tensors, uses: Uses) -> Tensors:
        adaptable = self._adaptable()
        return {k: t for k, t in live.items() if self.home(k) is None and not k[0].startswith(adaptable)}

    def _has_already(self, saved: Any) -> bool:
        """Whether `saved` is made of the module's own tensors, and loading would run no code but torch's.

        `load_state_dict` would then change nothing, in a time that grows with the square of the layers.
        """
        if self._adaptable() or any(map(private.has_module_load_hooks, self.obj.modules())):
            return False
        own = dict(self.obj.named_parameters(remove_duplicate=False))
        own.update(self.obj.named_buffers(remove_duplicate=False))
        plain = {new: own[key] for key, new in self._plain_keys(own).items()}
        return all(_is_same_memory(value, plain.get(key)) for key, value in saved.items())

    def load(self, saved: Any, notes: dict[str, Any]) -> None:
        if self._has_already(saved):
            return
        paths = self._plain_keys([path for path, _ in self.obj.named_modules(remove_duplicate=False)])
        # Wrappers come before what they wrap, so the innermost of the modules with one plain path wins.
        wrapped = {plain: path for path, plain in paths.items()}

        def live_key(key: str) -> str:
            parts = key.split(".")
            depth = max(n for n in range(len(parts)) if ".".join(parts[:n]) in wrapped)
            return ".".join(filter(None, [wrapped[".".join(parts[:depth])], *parts[depth:]]))

        # A module's hooks may have renamed its keys, so the keys that it gives now come first.
        known = {plain: key for key, plain in self._plain_keys(self.obj.state_dict()).items()}
        state: Any = OrderedDict((known.get(key) or live_key(key), value) for key, value in saved.items())
        if versions := private.layer_versions(saved):
            known_versions = {path: versions[plain] for path, plain in paths.items() if plain in versions}
            private.set_layer_versions(state, known_versions)
        self.obj.load_state_dict(state)


def _has_shape(value: Any) -> bool:
    return is_any_tensor(value) and not is_lazy(value)


def _is_trainable(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad and value.is_leaf and not is_lazy(value)


def _is_same_memory(first: Any, second: Any) -> bool:
    if not (is_dense(first) and is_dense(second)):
        return False
    return memory_layout(first) == memory_layout(second)


def _wrong_shapes(name: str, saved: dict[tree.Keys, Any], live: dict[tree.Keys, Any]) -> list[str]:
    wrong = [
        f"{tree.spell((name, *keys))} has shape {tuple(saved[keys].shape)} in the checkpoint "
        f"and {tuple(value.shape)} now"
        for keys, value in live.items()
        if _has_shape(value) and _has_shape(saved.get(keys)) and tuple(value.shape) != saved[keys].shape
    ]
    return [listed(wrong, 3)] if wrong else []
