"""How each kind of tracked object gives its state, checks a saved one, and loads it."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from preempt import _torch_private as private
from preempt.checkpoint import tree
from preempt.checkpoint.codec import Sharded
from preempt.checkpoint.refill import refill
from preempt.errors import CheckpointError


def listed(items: Collection[Any], most: int = 5) -> str:
    shown = ", ".join(map(str, list(items)[:most]))
    return shown + (f" and {len(items) - most} more" if len(items) > most else "")


class Stateful:
    """Anything with `state_dict` and `load_state_dict`.

    A saved state is not checked: a replay buffer or a metric may well have grown other keys and shapes.
    """

    kind = "object"
    partitioned = False  # Whether the ranks hold disjoint parts, which `merge` can join.
    finds_devices = False  # Whether `load` moves tensors to where they belong.
    fills_in_place = False  # Whether `load` only copies into the tensors that `get` returned.

    def __init__(self, name: str, obj: Any) -> None:
        self.name, self.obj = name, obj

    def get(self) -> Any:
        return self.obj.state_dict()

    def peek(self) -> Any:
        """The state before training has started, if asking for it changes nothing."""
        # torchdata's loader would start its workers for this, and draw from the global RNG.
        return {} if isinstance(self.obj, torch.utils.data.DataLoader) else self.get()

    def weights(self) -> Iterable[tuple[str, torch.Tensor]]:
        """The tensors in it that can be trained, by name. Not a collective, as `get` may be."""
        return ()

    @property
    def picks_weights(self) -> bool:
        """Whether its state may leave out some of `weights`."""
        return False

    def saves(self, optimizer: Any) -> bool:
        """Whether its state is sure to include that of `optimizer`."""
        return False

    def saves_weights_of(self, optimizer: Any) -> bool:
        """The same for weights that are not among `weights`, such as master copies."""
        return False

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

    def part_of(self, whole: Any) -> Any:
        """What this rank needs of a merged state."""
        return whole

    def check(self, saved: Any, notes: dict[str, Any]) -> None:
        """Raise if `saved`, which is still encoded, does not fit. Changes nothing."""

    def load(self, saved: Any) -> None:
        self.obj.load_state_dict(saved)


class Dict(Stateful):
    kind = "dict"

    def __init__(self, name: str, obj: Any, others: Collection[Stateful]) -> None:
        super().__init__(name, obj)
        self._tracked = others

    def get(self) -> Any:
        return dict(self.obj)

    def _trained(self) -> dict[tree.Keys, Any]:
        return tree.find(self.get(), lambda leaf: _has_shape(leaf) and leaf.is_leaf and leaf.requires_grad)

    def weights(self) -> Iterable[tuple[str, torch.Tensor]]:
        with contextlib.suppress(RecursionError):  # The save will say that the dict contains itself.
            return [(tree.spell((self.name, *keys)), weight) for keys, weight in self._trained().items()]
        return ()

    def check(self, saved: Any, notes: dict[str, Any]) -> None:
        # Other tensors are simply replaced, but an optimizer holds on to these.
        if problems := _wrong_shapes(self.name, tree.find(saved, _has_shape), self._trained()):
            raise CheckpointError("; ".join(problems))

    def load(self, saved: Any) -> None:
        refill(self.obj, saved, [item.peek() for item in self._tracked])


class Module(Stateful):
    """A module, under the keys that it would have without DDP and `torch.compile` around any part of it."""

    kind = "module"
    finds_devices = fills_in_place = True

    def __init__(self, name: str, obj: Any) -> None:
        super().__init__(name, obj)
        self._can_check = private.LOAD_HOOKS.available()
        # These two only warn: where their names are gone, the code below finds nothing to do.
        private.LAYER_VERSIONS.available()
        for module in filter(private.is_compiled, obj.modules()):
            private.COMPILED_MODULE.available(OptimizedModule=module)

    def _plain_keys(self, keys: Collection[str]) -> dict[str, str]:
        wrappers = (nn.parallel.DistributedDataParallel, nn.DataParallel)
        # Not every child called "module" is a wrapper's: `AveragedModel` has one.
        added = {
            (*filter(None, path.split(".")), "module")
            for path, module in self.obj.named_modules(remove_duplicate=False)
            if isinstance(module, wrappers)
        }
        added = {tuple(part for part in path if part != private.COMPILED_CHILD) for path in added}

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

    @property
    def picks_weights(self) -> bool:
        return any(type(module).state_dict is not nn.Module.state_dict for module in self.obj.modules())

    def _adaptable(self) -> tuple[str, ...]:
        """The prefixes of layers with their own way to load, which may resize or rename what they get."""
        paths = [
            path
            for path, module in self.obj.named_modules(remove_duplicate=False)
            if type(module).load_state_dict is not nn.Module.load_state_dict
            or private.customizes_loading(module)
        ]
        return tuple(f"{path}." if path else "" for path in self._plain_keys(paths).values())

    def check(self, saved: Any, notes: dict[str, Any]) -> None:
        adaptable = self._adaptable() if self._can_check else ("",)
        live = {key: value for key, value in self.get().items() if not key.startswith(adaptable)}
        problems = _wrong_shapes(self.name, *({(k,): v for k, v in side.items()} for side in (saved, live)))
        if missing := [repr(key) for key in live if key not in saved]:
            problems.append(f"the checkpoint lacks {listed(missing)} of {self.name}")
        if extra := [repr(key) for key in saved if key not in live and not key.startswith(adaptable)]:
            problems.append(f"the checkpoint has {listed(extra)}, which {self.name} lacks")
        if problems:
            raise CheckpointError("; ".join(problems))

    def load(self, saved: Any) -> None:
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
    return isinstance(value, Sharded) or (isinstance(value, torch.Tensor) and not is_lazy(value))


def _wrong_shapes(name: str, saved: dict[tree.Keys, Any], live: dict[tree.Keys, Any]) -> list[str]:
    wrong = [
        f"{tree.spell((name, *keys))} has shape {tuple(saved[keys].shape)} in the checkpoint "
        f"and {tuple(value.shape)} now"
        for keys, value in live.items()
        if _has_shape(value) and _has_shape(saved.get(keys)) and tuple(value.shape) != saved[keys].shape
    ]
    return [listed(wrong, 3)] if wrong else []


def _parameters(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def parameters_of(optimizer: Any, name: str) -> list[tuple[str, torch.Tensor]]:
    return [(f"parameter {number} of {name}", each) for number, each in enumerate(_parameters(optimizer))]


class Optimizer(Stateful):
    """An optimizer, by its own `state_dict`.

    DCP's `get_state_dict` would give the state names instead of numbers, but it fills a fresh optimizer by
    running a step, which shifts Adam's bias correction for good.
    """

    kind = "optimizer"
    finds_devices = True

    def __init__(self, name: str, obj: Any, others: Collection[Stateful]) -> None:
        super().__init__(name, obj)
        self._tracked = others

    @property
    def _inner(self) -> Any:
        """The optimizer that holds the state. Accelerate and Lightning wrap it."""
        inner = self.obj
        while isinstance(getattr(inner, "optimizer", None), torch.optim.Optimizer):
            inner = inner.optimizer
        return inner

    def weights(self) -> Iterable[tuple[str, torch.Tensor]]:
        return parameters_of(self.obj, self.name)

    def saves(self, optimizer: Any) -> bool:
        return any(getattr(each, "state", None) is optimizer.state for each in (self.obj, self._inner))

    def describe(self) -> dict[str, Any]:
        groups = [group["params"] for group in self.obj.param_groups]
        shapes = [[None if is_lazy(p) else tuple(p.shape) for p in group] for group in groups]
        return {"class": type(self._inner).__name__, "shapes": shapes}

    def counterpart(self, keys: tree.Keys, live: dict[tree.Keys, Any]) -> Any:
        if keys not in live and keys[0] == "state" and keys[1:] and isinstance(index := keys[1], int):
            for group in self.obj.param_groups:
                if index < len(group["params"]):
                    return group["params"][index]
                index -= len(group["params"])
        return live.get(keys)

    def _parameter_name(self, index: int) -> str:
        wanted = _parameters(self.obj)[index]
        for item in self._tracked:
            if isinstance(item, Module):
                for key, parameter in item.obj.named_parameters():
                    if parameter is wanted:
                        return f"parameter {index} ({tree.spell((item.name, key))})"
        return f"parameter {index}"

    def check(self, saved: Any, notes: dict[str, Any]) -> None:
        live = self.describe()
        if live["class"] != notes["class"]:
            raise CheckpointError(
                f"{self.name} is {notes['class']} in the checkpoint and {live['class']} now"
            )
        then, now = ([len(group) for group in side["shapes"]] for side in (notes, live))
        if then != now:
            raise CheckpointError(
                f"the groups of {self.name} have {then} parameters in the checkpoint and {now} now"
                + " (build the optimizer with all its groups before resume())" * (len(then) > len(now))
            )
        shapes = ([shape for group in side["shapes"] for shape in group] for side in (notes, live))
        for index, (old, new) in enumerate(zip(*shapes, strict=True)):
            if old != new and None not in (old, new):
                raise CheckpointError(
                    f"{self._parameter_name(index)} of {self.name} has shape {old} in the checkpoint "
                    f"and {new} now"
                )

    def load(self, saved: Any) -> None:
        _load_optimizer(self.obj, saved)


def _load_optimizer(optimizer: Any, saved: dict[str, Any]) -> None:
    optimizer.load_state_dict(saved)
    if type(optimizer).load_state_dict is not torch.optim.Optimizer.load_state_dict:
        return
    # torch has cast all state to its parameter's dtype, which rounds the float32 moments of a bfloat16 model.
    for index, parameter in enumerate(_parameters(optimizer)):
        state = saved["state"].get(index)
        for key, value in state.items() if isinstance(state, dict) else ():
            loaded = optimizer.state[parameter].get(key)
            if torch.is_tensor(value) and torch.is_tensor(loaded) and loaded.dtype != value.dtype:
                optimizer.state[parameter][key] = value.to(loaded.device)


class Zero(Optimizer):
    """`ZeroRedundancyOptimizer`: this rank's part, numbered as in a plain optimizer, so that parts merge."""

    partitioned = True

    @property
    def _inner(self) -> Any:
        inner = [value for value in vars(self.obj).values() if isinstance(value, torch.optim.Optimizer)]
        if not inner:
            raise CheckpointError(
                f"{self.name} uses overlap_with_ddp=True, whose state cannot be loaded before training "
                "starts. Turn that off."
            )
        return inner[0]

    def _numbers(self) -> list[int]:
        """For each parameter of this rank's part, its number among all."""
        numbers = {id(parameter): i for i, parameter in enumerate(_parameters(self.obj))}
        return [numbers[id(parameter)] for parameter in _parameters(self._inner)]

    def get(self) -> Any:
        numbers, part = self._numbers(), self._inner.state_dict()
        # Schedulers change the outer groups, which reach the inner ones only with the next step.
        outer = torch.optim.Optimizer.state_dict(self.obj)["param_groups"]
        return {
            "state": {numbers[index]: state for index, state in part["state"].items()},
            "param_groups": [inner | group for inner, group in zip(part["param_groups"], outer, strict=True)],
        }

    def part_of(self, whole: Any) -> Any:
        return {**whole, "state": {n: whole["state"][n] for n in self._numbers() if n in whole["state"]}}

    def load(self, saved: Any) -> None:
        part = self._inner.state_dict()
        part["state"] = {i: saved["state"][n] for i, n in enumerate(self._numbers()) if n in saved["state"]}
        for outer, inner, group in zip(
            self.obj.param_groups, part["param_groups"], saved["param_groups"], strict=True
        ):
            options = {key: value for key, value in group.items() if key not in ("params", "param_names")}
            outer.update(options)
            inner.update(options)
        _load_optimizer(self._inner, part)


def merge(parts: list[dict[str, Any]]) -> dict[str, Any]:
    """The state of a whole optimizer, from those of its partitions."""
    return {**parts[0], "state": {index: state for part in parts for index, state in part["state"].items()}}
