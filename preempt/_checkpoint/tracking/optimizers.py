"""The handlers for optimizers: `Optimizer` for an ordinary one, and `ZeroOptimizer` for torch's ZeRO.

An optimizer's state has the form `{"state": {parameter number: {...}}, "param_groups": [...]}`. Calling
`load_state_dict` with it is not enough for an exact resume. torch casts the state to the dtype of the
parameters, and it replaces options that are tensors, which a CUDA graph may still refer to. The handlers
undo both.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from preempt._checkpoint.encoding import tree
from preempt._checkpoint.tracking.aliasing import UseCounts, can_overwrite
from preempt._checkpoint.tracking.handlers import Module, Stateful, Tensors
from preempt._torch import private_api as private
from preempt.errors import CheckpointError


class Optimizer(Stateful):
    """The handler for an optimizer, which uses the optimizer's own `state_dict`.

    `get_state_dict` of `torch.distributed.checkpoint` would give the parameters names instead of numbers.
    But it fills a fresh optimizer by running a step, and that shifts Adam's bias correction for good.
    """

    kind = "optimizer"
    open_levels = 2

    def __init__(self, name: str, obj: Any, all_handlers: Collection[Stateful]) -> None:
        super().__init__(name, obj)
        self._all_handlers = all_handlers  # Only to find a parameter's name for a message.
        self._tensor_options_at_start = self._tensor_options()

    @property
    def _inner(self) -> Any:
        """The optimizer that really has the state. Accelerate and Lightning put a wrapper around it."""
        inner = self.obj
        while isinstance(getattr(inner, "optimizer", None), torch.optim.Optimizer):
            inner = inner.optimizer
        return inner

    @property
    def _uses_torchs_loading(self) -> bool:
        return type(self._inner).load_state_dict is torch.optim.Optimizer.load_state_dict

    @property
    def keeps_loaded_tensors(self) -> bool:  # type: ignore[override]
        return self._uses_torchs_loading

    def _tensor_options(self) -> dict[tuple[int, str], torch.Tensor]:
        """Return the options that are tensors, such as an `lr` for a CUDA graph, by group number and name."""
        return {
            (number, key): value
            for number, group in enumerate(getattr(self.obj, "param_groups", ()))
            for key, value in group.items()
            if torch.is_tensor(value)
        }

    def weights(self) -> Iterable[tuple[str, torch.Tensor]]:
        return [(f"parameter {n} of {self.name}", each) for n, each in enumerate(_parameters(self.obj))]

    def saved_parts(self) -> Iterable[Any]:
        return [self.obj, *optimizers_inside(self.obj)]

    def describe(self) -> dict[str, Any]:
        """Note the class, the shapes of the parameters, and the tensor options that were never replaced."""
        shapes = [
            [None if is_lazy(parameter) else tuple(parameter.shape) for parameter in group["params"]]
            for group in self.obj.param_groups
        ]
        at_start = self._tensor_options_at_start
        never_replaced = [
            place for place, now in self._tensor_options().items() if now is at_start.get(place)
        ]
        notes: dict[str, Any] = {"class": type(self._inner).__name__, "shapes": shapes}
        if never_replaced:
            notes["in_place"] = never_replaced
        return notes

    def check(self, saved: Any, notes: dict[str, Any]) -> None:
        """Raise unless the class, the groups and the parameters' shapes are those in the notes."""
        live = self.describe()
        if live["class"] != notes["class"]:
            raise CheckpointError(
                f"{self.name} is {notes['class']} in the checkpoint and {live['class']} now"
            )
        self._check_group_sizes(notes["shapes"], live["shapes"])
        self._check_shapes(notes["shapes"], live["shapes"])

    def _check_group_sizes(self, saved_groups: list[list[Any]], live_groups: list[list[Any]]) -> None:
        saved_sizes = [len(group) for group in saved_groups]
        live_sizes = [len(group) for group in live_groups]
        if saved_sizes == live_sizes:
            return
        problem = (
            f"the groups of {self.name} have {saved_sizes} parameters in the checkpoint and {live_sizes} now"
        )
        if len(saved_sizes) > len(live_sizes):
            problem += " (build the optimizer with all its groups before resume())"
        raise CheckpointError(problem)

    def _check_shapes(self, saved_groups: list[list[Any]], live_groups: list[list[Any]]) -> None:
        pairs = zip(itertools.chain(*saved_groups), itertools.chain(*live_groups), strict=True)
        for number, (saved_shape, live_shape) in enumerate(pairs):
            # The shape of a lazy parameter is None, and fits any other.
            if saved_shape != live_shape and None not in (saved_shape, live_shape):
                raise CheckpointError(
                    f"{self._parameter_name(number)} of {self.name} has shape {saved_shape} in the "
                    f"checkpoint and {live_shape} now"
                )

    def _parameter_name(self, number: int) -> str:
        """Name a parameter for a message, with its key if a tracked module has it."""
        wanted = _parameters(self.obj)[number]
        for handler in self._all_handlers:
            if not isinstance(handler, Module):
                continue
            for key, parameter in handler.obj.named_parameters():
                if parameter is wanted:
                    return f"parameter {number} ({tree.spell((handler.name, key))})"
        return f"parameter {number}"

    def layout_template(self, keys: tree.Keys, live: Tensors) -> Any:
        """A fresh optimizer has no state yet, so `exp_avg` and the like follow their parameter."""
        if keys in live:
            return live[keys]
        belongs_to_a_parameter = keys[0] == "state" and len(keys) > 1 and isinstance(keys[1], int)
        if belongs_to_a_parameter:
            # This runs for each tensor, so we do not build the list of all parameters.
            number = keys[1]
            for group in self.obj.param_groups:
                if number < len(group["params"]):
                    return group["params"][number]
                number -= len(group["params"])
        return None

    def home(self, keys: tree.Keys) -> torch.device | None:
        if keys[:1] != ("state",):
            return torch.device("cpu")
        # torch itself decides where a step count belongs. A class with its own `load_state_dict` decides
        # that for all of its state.
        if keys[-1] == "step" or not self._uses_torchs_loading:
            return None
        parameter = self.layout_template(keys, {})
        if parameter is None:
            return None
        device: torch.device = parameter.device
        return device

    def read_targets(self, live: Tensors, uses: UseCounts) -> Tensors:
        if not self._uses_torchs_loading:
            return {}
        return {
            keys: tensor
            for keys, tensor in live.items()
            if keys[0] == "state" and can_overwrite(tensor, uses)
        }

    def load(self, saved: Any, notes: dict[str, Any]) -> None:
        options_before = self._tensor_options()
        self._load_state(saved)
        self._keep_tensor_options(options_before, notes.get("in_place", ()))

    def _load_state(self, saved: Any) -> None:
        _load_without_casts(self.obj, self._inner, saved)

    def _keep_tensor_options(
        self, before: dict[tuple[int, str], torch.Tensor], never_replaced: Collection[tuple[int, str]]
    ) -> None:
        """Put back the tensor options that `load_state_dict` has replaced, with their loaded values.

        The script or a CUDA graph may refer to the tensor that the option had before the load. But if the
        training itself replaces that tensor, its value must not change, so the loaded one stays.
        """
        for place, loaded in self._tensor_options().items():
            old = before.get(place)
            if old is None:
                continue
            group_number, key = place
            group = self.obj.param_groups[group_number]
            if place in never_replaced and (old.shape, old.dtype) == (loaded.shape, loaded.dtype):
                old.detach().copy_(loaded)
                group[key] = old
            else:
                group[key] = loaded.to(old.device)


class ZeroOptimizer(Optimizer):
    """The handler for `ZeroRedundancyOptimizer`, of which each rank has the state of only some parameters.

    Each rank saves its own part. The parameters have the numbers that they would have in a plain optimizer,
    so `merge_partitions` can join the parts, and a job with another world size can divide them anew.
    """

    partitioned = True

    @property
    def _inner(self) -> Any:
        """The plain optimizer that has this rank's part."""
        inside = optimizers_inside(self.obj)
        if not inside:
            raise CheckpointError(
                f"{self.name} uses overlap_with_ddp=True, whose state cannot be loaded before training "
                "starts. Turn that off."
            )
        return inside[0]

    def _global_numbers(self) -> list[int]:
        """Return for each parameter of this rank's part its number among all parameters."""
        numbers = {id(parameter): number for number, parameter in enumerate(_parameters(self.obj))}
        return [numbers[id(parameter)] for parameter in _parameters(self._inner)]

    def get(self) -> Any:
        """Return this rank's part of the state, with the parameters under their global numbers."""
        global_numbers = self._global_numbers()
        part = self._inner.state_dict()
        # A scheduler changes the outer groups, and the inner ones get those changes only at the next step.
        outer_groups = torch.optim.Optimizer.state_dict(self.obj)["param_groups"]
        groups = zip(part["param_groups"], outer_groups, strict=True)
        return {
            "state": {global_numbers[local]: state for local, state in part["state"].items()},
            "param_groups": [inner | outer for inner, outer in groups],
        }

    def own_partition(self, whole: Any) -> Any:
        states = whole["state"]
        own_states = {number: states[number] for number in self._global_numbers() if number in states}
        return {**whole, "state": own_states}

    def _load_state(self, saved: Any) -> None:
        """Give this rank's part to the inner optimizer, and the options to both optimizers."""
        part = self._inner.state_dict()
        part["state"] = {
            local: saved["state"][number]
            for local, number in enumerate(self._global_numbers())
            if number in saved["state"]
        }
        groups = zip(self.obj.param_groups, part["param_groups"], saved["param_groups"], strict=True)
        for outer, inner, saved_group in groups:
            options = {
                key: value for key, value in saved_group.items() if key not in ("params", "param_names")
            }
            outer.update(options)
            inner.update(options)
        _load_without_casts(self._inner, self._inner, part)


def merge_partitions(parts: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the state of a whole optimizer, given the states that the ranks of a `ZeroOptimizer` saved."""
    states = {}
    for part in parts:
        states.update(part["state"])
    return {**parts[0], "state": states}


def optimizers_inside(obj: Any) -> list[torch.optim.Optimizer]:
    """Return the attributes of `obj` that are optimizers."""
    attributes = getattr(obj, "__dict__", {}).values()
    return [value for value in attributes if isinstance(value, torch.optim.Optimizer)]


def _parameters(optimizer: Any) -> list[torch.Tensor]:
    """Return an optimizer's parameters, in the order in which its `state_dict` numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _load_without_casts(optimizer: Any, inner: Any, saved: dict[str, Any]) -> None:
    """Call `optimizer.load_state_dict`, but keep the dtypes and devices of the saved tensors.

    torch casts each state tensor to the dtype and the device of its parameter. That would round the float32
    moments of a bfloat16 model. So after the load we put the saved tensors in the place of the cast ones.
    `inner` is the optimizer that has the state, which is `optimizer` itself unless that is a wrapper.
    """
    uses_torchs_loading = type(inner).load_state_dict is torch.optim.Optimizer.load_state_dict
    can_undo_casts = (
        uses_torchs_loading and getattr(optimizer, "state", ()) is inner.state and "state" in saved
    )
    if not can_undo_casts:
        optimizer.load_state_dict(saved)
        return

    would_be_cast = _tensors_unlike_their_parameters(inner, saved["state"])
    if optimizer is inner and not private.has_load_hooks(inner):
        # No other code sees the state during the load. So torch gets empty tensors, whose casts take no
        # memory.
        placeholders = {
            ("state", number, key): torch.empty(0)
            for (number, key), (_, value) in would_be_cast.items()
            if value.numel() > 1 and key != "step"
        }
        saved = tree.replace(saved, placeholders)
    optimizer.load_state_dict(saved)

    for (_, key), (parameter, value) in would_be_cast.items():
        loaded = inner.state[parameter].get(key)
        if not torch.is_tensor(loaded):
            continue
        device = loaded.device if key == "step" else value.device  # torch knows where a step count belongs.
        was_cast = loaded.dtype != value.dtype or loaded.device != device
        if was_cast or loaded.numel() == 0:  # An empty tensor may be one of our placeholders.
            inner.state[parameter][key] = value.to(device)


def _tensors_unlike_their_parameters(
    optimizer: Any, saved_states: dict[Any, Any]
) -> dict[tuple[int, Any], tuple[torch.Tensor, torch.Tensor]]:
    """Find the saved tensors whose dtype or device is not that of their parameter.

    Returns the parameter and the saved tensor, by the parameter's number and the tensor's key.
    """
    found = {}
    for number, parameter in enumerate(_parameters(optimizer)):
        state = saved_states.get(number)
        if not isinstance(state, dict):
            continue
        for key, value in state.items():
            if torch.is_tensor(value) and (value.dtype, value.device) != (parameter.dtype, parameter.device):
                found[number, key] = parameter, value
    return found
