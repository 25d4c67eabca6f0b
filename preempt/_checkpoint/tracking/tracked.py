"""The objects that a run tracks, and the choice of a handler for each of them."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from preempt._checkpoint.encoding import tree
from preempt._checkpoint.markers import Deferred, PerRank
from preempt._checkpoint.tracking.accelerator import AcceleratorHandler
from preempt._checkpoint.tracking.deepspeed_engine import DeepSpeedEngine, DeepSpeedOptimizer
from preempt._checkpoint.tracking.dicts import Dict
from preempt._checkpoint.tracking.fsdp1 import FullyShardedModule
from preempt._checkpoint.tracking.handlers import Module, Stateful
from preempt._checkpoint.tracking.optimizers import Optimizer, ZeroOptimizer


class Tracked:
    """The objects that `resume()` was given, each with its handler."""

    def __init__(self, objects: Mapping[str, object]) -> None:
        self.items: dict[str, Stateful] = {}
        """The handler of each object, by the object's name. A checkpoint must have exactly these names."""
        self.extras: dict[str, Stateful] = {}
        """Handlers for what the library adds, such as the script's variables. A checkpoint may lack them."""
        self.per_rank = {name for name, obj in objects.items() if isinstance(obj, PerRank)}
        """The names of the objects that have the `per_rank` marker."""
        given = {name: obj.obj if isinstance(obj, PerRank) else obj for name, obj in objects.items()}
        for name, obj in given.items():
            if obj is not None:  # A script may pass None for a scaler that is turned off.
                self.items[name] = _choose_handler(name, obj, self.items.values(), given.values())

    def add_extra(self, item: Stateful) -> None:
        self.extras[item.name] = item

    def is_saved_per_rank(self, handler: Stateful) -> bool:
        """Return whether each rank saves its own state of this object, without comparing it to rank 0's."""
        return handler.name in self.per_rank or handler.partitioned

    def only(self, names: Collection[str]) -> Tracked:
        """Return a `Tracked` with the same handlers for the objects of these names, and no others."""
        part = Tracked({})
        part.items = {name: handler for name, handler in self.items.items() if name in names}
        part.per_rank = self.per_rank
        return part

    def objects(self) -> dict[str, Any]:
        """Return the objects by name. An `Accelerator` is replaced by its models and optimizers."""
        found = {}
        for handler in self.items.values():
            found.update(handler.parts())
        return found

    def local_state(self) -> dict[str, Any]:
        """Return this rank's state of each object. The tensors in it are the objects' own, and no copies."""
        return {name: handler.get() for name, handler in self.items.items()}

    def tensors(self) -> Iterator[torch.Tensor]:
        """Yield the weights and the tensors in dicts, which show the rank's device. Not a collective."""
        for handler in self.items.values():
            yield from (weight for _, weight in handler.weights() if not is_lazy(weight))
            if handler.kind == "dict":
                yield from tree.find(handler.get(), torch.is_tensor, by_samples=True).values()

    def weights(self) -> dict[str, torch.Tensor]:
        """Return the tensors that are being trained, by name. Each tensor occurs once."""
        # Modules come first, since `model['fc.bias']` is a better name than "parameter 3 of optimizer".
        handlers = sorted((self.items | self.extras).values(), key=lambda handler: handler.kind != "module")
        by_id: dict[int, tuple[str, torch.Tensor]] = {}
        for handler in handlers:
            for name, weight in handler.weights():
                by_id.setdefault(id(weight), (name, weight))
        return {
            name: weight for name, weight in by_id.values() if weight.requires_grad or weight.grad is not None
        }


class DeferredHandler(Stateful):
    """The handler for a `Deferred`. It stands for a trainer, which saves its model in files of its own."""

    shows_what_it_loaded = False
    needs_process_group = True

    def __init__(self, name: str, obj: Any) -> None:
        super().__init__(name, obj)
        self.loads_pickles = obj.loads_pickles

    def saved_parts(self) -> Iterable[Any]:
        return self.obj.saved_parts()  # type: ignore[no-any-return]

    def weights(self) -> Iterable[tuple[str, torch.Tensor]]:
        model = self.obj.model()
        if not isinstance(model, nn.Module):
            return []
        return [(tree.spell(("model", key)), weight) for key, weight in model.named_parameters()]


def _choose_handler(
    name: str, obj: Any, all_handlers: Collection[Stateful], given: Collection[Any]
) -> Stateful:
    """Return the handler for a dict or for an object with a state. The special cases come first.

    `given` has all objects that were given to `resume()`. `all_handlers` is a live view, which will have
    their handlers once those have been made.
    """
    if isinstance(obj, Deferred):
        return DeferredHandler(name, obj)
    if isinstance(obj, _imported_class("accelerate", "Accelerator")):
        return AcceleratorHandler(name, obj)
    if isinstance(obj, _imported_class("deepspeed", "DeepSpeedEngine")):
        return DeepSpeedEngine(name, obj, given)
    if _is_optimizer_of_an_engine(obj, given):
        return DeepSpeedOptimizer(name, obj)
    if isinstance(obj, _imported_class("torch.distributed.optim", "ZeroRedundancyOptimizer")):
        return ZeroOptimizer(name, obj, all_handlers)
    if isinstance(obj, nn.Module):
        fsdp1 = _imported_class("torch.distributed.fsdp", "FullyShardedDataParallel")
        if any(isinstance(module, fsdp1) for module in obj.modules()):
            return FullyShardedModule(name, obj)
        return Module(name, obj)
    if isinstance(obj, torch.optim.Optimizer):
        return Optimizer(name, obj, all_handlers)
    if all(callable(getattr(obj, method, None)) for method in ("state_dict", "load_state_dict")):
        return Stateful(name, obj)
    return Dict(name, obj)


def _imported_class(module: str, name: str) -> Any:
    """Return a class for `isinstance`, or `()`, which matches nothing, if its module is not imported.

    Importing these modules is slow, and a script that has an instance has imported the module already.
    """
    return getattr(sys.modules.get(module), name, ())


def _is_optimizer_of_an_engine(obj: Any, given: Collection[Any]) -> bool:
    """Return whether `obj` is DeepSpeed's wrapper of an optimizer, and its engine is among `given`."""
    if not type(obj).__module__.startswith("deepspeed.runtime."):
        return False
    engine_class = _imported_class("deepspeed", "DeepSpeedEngine")
    return any(isinstance(each, engine_class) and each.optimizer is obj for each in given)
