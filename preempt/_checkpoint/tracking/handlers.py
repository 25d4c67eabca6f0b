"""The base class of all handlers, and the handler for modules.

Each tracked object gets a handler, which knows how to take the object's state, how to check that a saved
state fits, and how to load it. Saving and loading only talk to handlers, so they need no special cases for
DDP, optimizers or frameworks.

A save calls `write_files`, `get` and `describe`. A resume calls `check` on all handlers first, and then for
each one `read_targets`, `release_old_items`, `restore` and `read_files`.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from preempt._base.log import listed
from preempt._checkpoint.encoding import tree
from preempt._checkpoint.encoding.codec import is_any_tensor
from preempt._checkpoint.encoding.digests import is_dense, memory_layout
from preempt._checkpoint.tracking.aliasing import UseCounts
from preempt._torch import private_api as private
from preempt.errors import CheckpointError

Tensors = dict[tree.Keys, Any]
"""The tensors of one object's state, by their keys."""


class Stateful:
    """The handler for any object with `state_dict` and `load_state_dict`, and the base of all handlers.

    This class does not check a saved state. A replay buffer or a metric may well have other keys and shapes
    after some training than at the start.

    Several methods take `notes`. That is a dict which is stored beside the object's state. It has the result
    of `describe`, the handler's `kind`, and the devices of the tensors.
    """

    kind = "object"
    """The name of the handler in a checkpoint. A state can only be loaded by a handler of the same kind."""
    partitioned = False
    """Whether each rank has a different part of one optimizer's state, as with ZeRO."""
    keeps_loaded_tensors = False
    """Whether the object keeps the very tensors that `load` is given, and does not copy them."""
    fills_in_place = False
    """Whether `load` only copies values into the tensors that `get` returns."""
    needs_process_group = False
    """Whether saving the object is a collective over torch's process group."""
    open_levels = 0
    """How many top levels of the state are never packed, because `check` and `load` need their keys."""
    loads_pickles = False
    """Whether `read_files`, or the object's framework, unpickles files without restrictions."""

    def __init__(self, name: str, obj: Any) -> None:
        self.name = name
        self.obj = obj

    # What the object consists of.

    def parts(self) -> dict[str, Any]:
        """Return the object by its name. An `Accelerator` gives its models and optimizers instead."""
        return {self.name: self.obj}

    def weights(self) -> Iterable[tuple[str, torch.Tensor]]:
        """Return the object's parameters with their names. Unlike `get`, this is never a collective."""
        return ()

    def saved_parts(self) -> Iterable[Any]:
        """Return the modules, optimizers and states that this handler is sure to save.

        The search for the script's variables leaves those out. This is never a collective.
        """
        return [self.peek()]

    # Saving.

    def get(self) -> Any:
        """Return the object's state, without copying its tensors. This is a collective for some objects."""
        return self.obj.state_dict()

    def peek(self) -> Any:
        """Return the state before training has started, or `{}` if asking for it would have side effects."""
        if isinstance(self.obj, torch.utils.data.DataLoader):
            # torchdata's loader would start its workers, and draw from the global random generator.
            return {}
        return self.get()

    def describe(self) -> dict[str, Any]:
        """Return the notes that a later `check` or `load` needs besides the state."""
        return {}

    def write_files(self, folder: Path) -> None:
        """Let the object save files in its own format into the staging folder. All ranks call this."""

    # Loading.

    def check(self, saved: Any, notes: dict[str, Any]) -> None:
        """Raise `CheckpointError` if `saved` does not fit the object. This changes nothing.

        `saved` is still encoded, and its tensors have not been read yet.
        """

    def own_partition(self, whole: Any) -> Any:
        """Return what this rank needs of a state that was merged from the parts of all ranks."""
        return whole

    def layout_template(self, keys: tree.Keys, live: Tensors) -> Any:
        """Return the live tensor whose sharding the saved tensor at `keys` should get, or None."""
        return live.get(keys)

    def home(self, keys: tree.Keys) -> torch.device | None:
        """Return the default device of the tensor at `keys`, or None if `load` moves the tensor by itself.

        The notes name a device only for the tensors that were somewhere else at the save.
        """
        return torch.device("cpu")

    def read_targets(self, live: Tensors, uses: UseCounts) -> Tensors:
        """Return those of the `live` tensors that the saved values can be read straight into.

        These are the tensors whose present values a load is sure to drop. Using them spares a second copy.
        """
        return {}

    def release_old_items(self, notes: dict[str, Any], uses: UseCounts) -> None:
        """Free the items that the load is sure to replace, before the saved long containers are read."""

    def restore(self, saved: Any, notes: dict[str, Any], uses: UseCounts) -> None:
        """Call `load`. A handler overrides this instead if it has to know which memory has aliases."""
        self.load(saved, notes)

    def load(self, saved: Any, notes: dict[str, Any]) -> None:
        """Give the decoded state to the object."""
        self.obj.load_state_dict(saved)

    def read_files(self, folder: Path) -> None:
        """Let the object load what `write_files` has saved. All ranks call this."""

    @property
    def shows_what_it_loaded(self) -> bool:
        """Whether `get` should return the loaded state right after a load, so that we can compare the two.

        Loaders, samplers and streams do not. They put a loaded state aside until their next pass begins.
        """
        is_source_of_data = self.kind == "object" and isinstance(self.obj, Iterable)
        return not is_source_of_data


class Module(Stateful):
    """The handler for an `nn.Module`.

    DDP adds "module." to the keys of a `state_dict`, and `torch.compile` adds a prefix of its own. We save
    the state under its plain keys, which it would have without those wrappers around any part of the module.
    So a script can add or remove the wrappers between two starts.
    """

    kind = "module"
    fills_in_place = True
    open_levels = 1

    def __init__(self, name: str, obj: Any) -> None:
        super().__init__(name, obj)
        self._can_see_load_hooks = private.LOAD_HOOKS.available()
        # These two are called only for their warnings. If torch has dropped the private names, the code
        # below simply finds no versions and no compiled modules.
        private.LAYER_VERSIONS.available()
        for module in filter(private.is_compiled, obj.modules()):
            private.COMPILED_MODULE.available(OptimizedModule=module)

    def get(self) -> Any:
        state = self.obj.state_dict()
        plain_state: Any = OrderedDict((plain, state[key]) for key, plain in self._plain_keys(state).items())
        versions = private.layer_versions(state)
        if versions:
            plain_versions = {plain: versions[key] for key, plain in self._plain_keys(versions).items()}
            private.set_layer_versions(plain_state, plain_versions)
        return plain_state

    def weights(self) -> Iterable[tuple[str, torch.Tensor]]:
        parameters = dict(self.obj.named_parameters())
        plain_keys = self._plain_keys(parameters)
        return [(tree.spell((self.name, plain)), parameters[key]) for key, plain in plain_keys.items()]

    def saved_parts(self) -> Iterable[Any]:
        # A layer with a `state_dict` method of its own may leave out some of its weights.
        if any(type(module).state_dict is not nn.Module.state_dict for module in self.obj.modules()):
            return list(self.get().values())
        return [self.obj]

    def check(self, saved: Any, notes: dict[str, Any]) -> None:
        """Raise if keys are missing or unexpected, or if shapes differ. The error names all of them."""
        unchecked = self._prefixes_with_custom_loading()
        live = {key: value for key, value in self.get().items() if not key.startswith(unchecked)}
        problems = wrong_shapes(
            self.name,
            {(key,): value for key, value in saved.items()},
            {(key,): value for key, value in live.items()},
        )
        missing = [repr(key) for key in live if key not in saved]
        if missing:
            problems.append(f"the checkpoint lacks {listed(missing)} of {self.name}")
        unexpected = [repr(key) for key in saved if key not in live and not key.startswith(unchecked)]
        if unexpected:
            problems.append(f"the checkpoint has {listed(unexpected)}, which {self.name} lacks")
        if problems:
            raise CheckpointError("; ".join(problems))

    def home(self, keys: tree.Keys) -> torch.device | None:
        # `load_state_dict` copies parameters and buffers to their devices, but passes extra state on as it
        # is.
        is_weight = len(keys) == 1 and not str(keys[0]).endswith("_extra_state")
        return None if is_weight else torch.device("cpu")

    def read_targets(self, live: Tensors, uses: UseCounts) -> Tensors:
        """Return the parameters and buffers, except in layers with their own code for loading."""
        custom = self._prefixes_with_custom_loading()
        return {
            keys: tensor
            for keys, tensor in live.items()
            if self.home(keys) is None and not keys[0].startswith(custom)
        }

    def load(self, saved: Any, notes: dict[str, Any]) -> None:
        if not self._is_loaded_already(saved):
            self.obj.load_state_dict(self._with_live_keys(saved))

    def _is_loaded_already(self, saved: Any) -> bool:
        """Return whether `saved` consists of the module's own tensors, and no hook needs to see the load.

        That is the usual case, since the values were read straight into those tensors. `load_state_dict`
        would then change nothing, and its time grows with the square of the number of layers.
        """
        if self._prefixes_with_custom_loading():
            return False
        if any(map(private.has_module_load_hooks, self.obj.modules())):
            return False
        own = dict(self.obj.named_parameters(remove_duplicate=False))
        own.update(self.obj.named_buffers(remove_duplicate=False))
        by_plain_key = {plain: own[key] for key, plain in self._plain_keys(own).items()}
        return all(_is_same_memory(value, by_plain_key.get(key)) for key, value in saved.items())

    def _with_live_keys(self, saved: Any) -> Any:
        """Return a saved state under the keys that the module expects with the wrappers that it has now."""
        plain_paths = self._plain_keys([path for path, _ in self.obj.named_modules(remove_duplicate=False)])
        # A wrapper and the module inside it have the same plain path. The inner one comes later, so it wins.
        live_paths = {plain: path for path, plain in plain_paths.items()}

        def derive_live_key(plain_key: str) -> str:
            """Find the deepest module that the key starts with, and put that module's live path there."""
            parts = plain_key.split(".")
            depth = max(n for n in range(len(parts)) if ".".join(parts[:n]) in live_paths)
            owner = live_paths[".".join(parts[:depth])]
            return ".".join(filter(None, [owner, *parts[depth:]]))  # The path of the root is empty.

        # A module's hooks may rename its keys. So we derive a key only if the module does not give it now.
        live_keys = {plain: key for key, plain in self._plain_keys(self.obj.state_dict()).items()}
        state: Any = OrderedDict(
            (live_keys.get(key) or derive_live_key(key), value) for key, value in saved.items()
        )
        versions = private.layer_versions(saved)
        if versions:
            live_versions = {
                path: versions[plain] for path, plain in plain_paths.items() if plain in versions
            }
            private.set_layer_versions(state, live_versions)
        return state

    def _prefixes_with_custom_loading(self) -> tuple[str, ...]:
        """Return the plain prefixes of the layers that have their own code for loading.

        Such code may resize or rename what it gets, so we cannot tell whether a state fits those layers.
        """
        if not self._can_see_load_hooks:
            return ("",)  # Every key starts with this.
        paths = [
            path
            for path, module in self.obj.named_modules(remove_duplicate=False)
            if type(module).load_state_dict is not nn.Module.load_state_dict
            or private.customizes_loading(module)
        ]
        return tuple(f"{path}." if path else "" for path in self._plain_keys(paths).values())

    def _plain_keys(self, keys: Collection[str]) -> dict[str, str]:
        """Return a dict from each of the module's keys or paths to its plain form."""
        # Looking for DDP is slow in a large model, so we do it only if a key may come from DDP.
        may_have_ddp = any("module" in key for key in keys)
        ddp_children = self._paths_inside_ddp() if may_have_ddp else set()

        def plain(key: str) -> str:
            parts = tuple(part for part in key.split(".") if part != private.COMPILED_CHILD)
            return ".".join(
                part for n, part in enumerate(parts) if part != "module" or parts[: n + 1] not in ddp_children
            )

        if ddp_children:
            return {key: plain(key) for key in keys}
        return {key: plain(key) if private.COMPILED_CHILD in key else key for key in keys}

    def _paths_inside_ddp(self) -> set[tuple[str, ...]]:
        """Return the path of each child named "module" that belongs to DDP or `DataParallel`.

        Removing every "module" from the keys would be wrong, since `AveragedModel` has such a child too.
        """
        wrappers = (nn.parallel.DistributedDataParallel, nn.DataParallel)
        paths = set()
        for path, module in self.obj.named_modules(remove_duplicate=False):
            if isinstance(module, wrappers):
                parts = f"{path}.module".split(".")
                paths.add(tuple(part for part in parts if part not in ("", private.COMPILED_CHILD)))
        return paths


def has_shape(value: Any) -> bool:
    """Return whether this is a tensor, or stands for one. A lazy parameter has no shape yet."""
    return is_any_tensor(value) and not is_lazy(value)


def wrong_shapes(name: str, saved: Tensors, live: Tensors) -> list[str]:
    """Return one text that names the tensors whose shapes differ, or an empty list if there are none."""
    wrong = []
    for keys, value in live.items():
        if not (has_shape(value) and has_shape(saved.get(keys))):
            continue
        live_shape = tuple(value.shape)
        saved_shape = tuple(saved[keys].shape)
        if live_shape != saved_shape:
            path = tree.spell((name, *keys))
            wrong.append(f"{path} has shape {saved_shape} in the checkpoint and {live_shape} now")
    return [listed(wrong, 3)] if wrong else []


def _is_same_memory(first: Any, second: Any) -> bool:
    if not (is_dense(first) and is_dense(second)):
        return False
    return memory_layout(first) == memory_layout(second)
