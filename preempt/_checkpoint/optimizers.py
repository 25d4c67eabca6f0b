"""How an optimizer gives its state, checks a saved one, and loads it."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from preempt._checkpoint import tree
from preempt._checkpoint.kinds import Module, Stateful, Tensors
from preempt._checkpoint.refill import Uses, is_sole_owner
from preempt._torch import private_api as private
from preempt.errors import CheckpointError


def _parameters(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Optimizer(Stateful):
    """An optimizer, by its own `state_dict`.

    DCP's `get_state_dict` would give the state names instead of numbers, but it fills a fresh optimizer by
    running a step, which shifts Adam's bias correction for good.
    """

    kind = "optimizer"
    open_levels = 2

    def __init__(self, name: str, obj: Any, others: Collection[Stateful]) -> None:
        super().__init__(name, obj)
        self._tracked = others
        self._first_options = self._tensor_options()

    @property
    def _inner(self) -> Any:
        """The optimizer that holds the state. Accelerate and Lightning wrap it."""
        inner = self.obj
        while isinstance(getattr(inner, "optimizer", None), torch.optim.Optimizer):
            inner = inner.optimizer
        return inner

    def weights(self) -> Iterable[tuple[str, torch.Tensor]]:
        return [(f"parameter {n} of {self.name}", each) for n, each in enumerate(_parameters(self.obj))]

    def saved_parts(self) -> Iterable[Any]:
        inner = [each for each in vars(self.obj).values() if isinstance(each, torch.optim.Optimizer)]
        return [self.obj, *inner]

    def describe(self) -> dict[str, Any]:
        groups = [group["params"] for group in self.obj.param_groups]
        shapes = [[None if is_lazy(p) else tuple(p.shape) for p in group] for group in groups]
        same = [at for at, now in self._tensor_options().items() if now is self._first_options.get(at)]
        return {"class": type(self._inner).__name__, "shapes": shapes, **({"in_place": same} if same else {})}

    def _tensor_options(self) -> dict[tuple[int, str], torch.Tensor]:
        """Such as an `lr` that a CUDA graph reads, by group and name."""
        groups = enumerate(getattr(self.obj, "param_groups", ()))
        return {
            (n, key): value for n, group in groups for key, value in group.items() if torch.is_tensor(value)
        }

    @property
    def _loads_as_torch_does(self) -> bool:
        return type(self._inner).load_state_dict is torch.optim.Optimizer.load_state_dict

    @property
    def keeps_what_it_loads(self) -> bool:  # type: ignore[override]
        return self._loads_as_torch_does

    def home(self, keys: tree.Keys) -> torch.device | None:
        if keys[:1] != ("state",):
            return torch.device("cpu")
        # torch itself knows where a step count belongs, and another class where any of its state does.
        parameter = self.counterpart(keys, {})
        is_moved = self._loads_as_torch_does and parameter is not None and keys[-1] != "step"
        return parameter.device if is_moved else None

    def overwritten(self, live: Tensors, uses: Uses) -> Tensors:
        state = (
            {keys: t for keys, t in live.items() if keys[0] == "state"} if self._loads_as_torch_does else {}
        )
        return {keys: tensor for keys, tensor in state.items() if is_sole_owner(tensor, uses)}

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

    def load(self, saved: Any, notes: dict[str, Any]) -> None:
        before = self._tensor_options()
        self._load(saved)
        for at, loaded in self._tensor_options().items():
            if (old := before.get(at)) is None:
                continue
            # The script or a CUDA graph may hold on to it. One that training replaces must not change.
            if at in notes.get("in_place", ()) and (old.shape, old.dtype) == (loaded.shape, loaded.dtype):
                old.detach().copy_(loaded)
                self.obj.param_groups[at[0]][at[1]] = old
            else:
                self.obj.param_groups[at[0]][at[1]] = loaded.to(old.device)

    def _load(self, saved: Any) -> None:
        _load_optimizer(self.obj, self._inner, saved)


def _load_optimizer(optimizer: Any, inner: Any, saved: dict[str, Any]) -> None:
    """torch casts all state to its parameter's dtype and device, which rounds a bfloat16 model's moments."""
    is_stock = type(inner).load_state_dict is torch.optim.Optimizer.load_state_dict
    if not (is_stock and getattr(optimizer, "state", ()) is inner.state and "state" in saved):
        optimizer.load_state_dict(saved)
        return
    states = {index: state for index, state in saved["state"].items() if isinstance(state, dict)}
    unlike = {
        (index, key): (parameter, value)
        for index, parameter in enumerate(_parameters(inner))
        for key, value in states.get(index, {}).items()
        if torch.is_tensor(value) and (value.dtype, value.device) != (parameter.dtype, parameter.device)
    }
    if optimizer is inner and not private.has_load_hooks(inner):  # Spare the memory of the casts.
        large = [at for at, (_, value) in unlike.items() if value.numel() > 1 and at[1] != "step"]
        saved = tree.replace(saved, {("state", *at): torch.empty(0) for at in large})
    optimizer.load_state_dict(saved)
    for (_, key), (parameter, value) in unlike.items():
        loaded = inner.state[parameter].get(key)
        if not torch.is_tensor(loaded):
            continue
        device = loaded.device if key == "step" else value.device
        if loaded.dtype != value.dtype or loaded.device != device or not loaded.numel():
            inner.state[parameter][key] = value.to(device)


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

    def _load(self, saved: Any) -> None:
        part = self._inner.state_dict()
        part["state"] = {i: saved["state"][n] for i, n in enumerate(self._numbers()) if n in saved["state"]}
        for outer, inner, group in zip(
            self.obj.param_groups, part["param_groups"], saved["param_groups"], strict=True
        ):
            options = {key: value for key, value in group.items() if key not in ("params", "param_names")}
            outer.update(options)
            inner.update(options)
        _load_optimizer(self._inner, self._inner, part)


def merge(parts: list[dict[str, Any]]) -> dict[str, Any]:
    """The state of a whole optimizer, from those of its partitions."""
    return {**parts[0], "state": {index: state for part in parts for index, state in part["state"].items()}}
