"""Every private or undocumented name that we use of torch, of the loaders built on it, and of its workers.

We use such names to make a resume exact, and to make it fast. Stopping, saving and resuming work without any
of them. They are all in this one file, so that there is one place to check when torch has a new release.

Each section below begins with a `TorchFeature`, which lists its names and says what is lost without them. The
functions that use those names follow. A caller asks `FEATURE.available()` first, and takes a public way if
the answer is no. A test checks that every private attribute in this file is listed in some feature.

Nothing here imports torch until it is called.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from preempt._base import private_names
from preempt._base.patches import Undo, replaced, wrapped

_ABSENT = object()
_TESTED = "a newer preempt-slurm, or a torch from 2.6 to 2.13"
"""What a warning about a missing name tells the user to install."""


@dataclass(frozen=True)
class TorchFeature:
    """A set of private names that are of use only together.

    Attributes:
        names: Each is `module:attribute.path`, or `object.attribute.path` for an object that is given to
            `available` or made by `examples`. `a|b` accepts either spelling.
        lost: What the user loses if a name is gone, for the warning. None if nothing is lost.
        examples: Makes small objects to look at, for attributes that only instances have.
    """

    names: tuple[str, ...]
    lost: str | None
    examples: Callable[[], dict[str, Any]] = dict

    def available(self, *, warn: bool = True, **objects: Any) -> bool:
        """Whether all names exist. With `warn`, rank 0 warns once of the first name that does not.

        `objects` are the objects with which names begin, as in `available(DDP=model)`.
        """
        objects |= self.examples()
        for name in self.names:
            module, _, path = name.rpartition(":")
            missing = private_names.missing(module or objects, [path])
            if not missing:
                continue
            if warn and self.lost:
                private_names.warn_of_missing(module or "this environment", missing, self.lost, _TESTED)
            return False
        return True


# A DataLoader's iterator.
#
# `iter(loader)` calls `loader._get_iterator()`. The iterator takes indices from `_index_sampler`, and a
# fetcher turns them into a batch. The fetcher is `_dataset_fetcher`, or there is one in each worker. A loader
# with persistent workers keeps its iterator in `_iterator`, and calls `_reset` on it to begin each later
# pass.
#
# That `_reset` sends the iterator's `_shared_seed` to each worker. Only data pipes use the field, and they
# overwrite it. So we put a message there, which runs our code in the workers as they unpickle it.


def _example_loader(loader_class: Any) -> Any:
    """Return a loader over an empty dataset, in which we can look for names."""
    import torch

    class Empty(torch.utils.data.IterableDataset[Any]):
        def __iter__(self) -> Iterator[Any]:
            return iter(())

    # Without a generator of its own, the loader would draw from the global one, and so change the training.
    return loader_class(Empty(), generator=torch.Generator())


def _loader_examples() -> dict[str, Any]:
    import torch

    loader = _example_loader(torch.utils.data.DataLoader)
    # An iterator draws its seed on the default device, and our generator is on the CPU.
    with torch.device("cpu"):
        return {"DataLoader": loader, "DataLoaderIter": iter(loader)}


_REPLAYED = "a resumed loader reads its epoch again up to where it stopped, and the run may not be bit-exact"

LOADER = TorchFeature(
    (
        "DataLoader._get_iterator",
        "DataLoader._iterator",
        "DataLoaderIter._reset",
        "DataLoaderIter._index_sampler",
        "DataLoaderIter._shared_seed",
        "DataLoaderIter._base_seed",
        "DataLoaderIter._dataset_fetcher",
        "DataLoaderIter._dataset_fetcher.fetch",
        "DataLoaderIter._dataset_fetcher.ended",
        "torch.utils.data:_DatasetKind",
        "torch.utils.data:_DatasetKind.create_fetcher",
        "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter",
        "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter._shutdown_workers",
    ),
    _REPLAYED,
    _loader_examples,
)
Fetch = Callable[[Any], Any]
"""A fetcher's method, which loads the batch for the indices that it is given."""


class IteratorOverride:
    """Makes `iter(loader)` return `make()`, within each `with` block of this object.

    This may run for every batch, so it writes to the loader's `__dict__` directly, and makes no `Undo`.
    """

    def __init__(self, loader: Any, make: Callable[[], Any]) -> None:
        # The last of these fields is torchdata's.
        self.fields = {"_get_iterator": make, "_iterator": None, "_initial_iter_for_state_dict": False}
        self.attributes = vars(loader)

    def __enter__(self) -> None:
        attributes = self.attributes
        self.before = {name: attributes[name] for name in self.fields if name in attributes}
        attributes.update(self.fields)

    def __exit__(self, *_: object) -> None:
        for name in self.fields:
            self.attributes.pop(name, None)
        self.attributes.update(self.before)


class RestartableIterator:
    """The base class of our iterators that a loader with persistent workers may keep.

    At its next `iter()`, such a loader does not ask for a new iterator, but restarts the one that it has.
    """

    def restart(self) -> None:
        """Begin the next pass."""
        raise NotImplementedError

    def _reset(self, loader: Any) -> None:
        self.restart()


def new_iterator(loader: Any) -> Any:
    """Return a new iterator, even within an `IteratorOverride`, or if the loader keeps a persistent one."""
    return type(loader)._get_iterator(loader)


def restart_iterator(iterator: Any, loader: Any, message: object) -> None:
    """Begin a pass over `loader`'s sampler in persistent workers. Each unpickles `message` first."""
    iterator._index_sampler = loader._index_sampler
    iterator._shared_seed = message
    iterator._reset(loader)


def send_before_later_passes(iterator: Any, message: object) -> None:
    """Have persistent workers that are about to start unpickle `message` before each pass but the first."""
    if getattr(iterator, "_shared_seed", _ABSENT) is None:
        iterator._shared_seed = message


def workers_iterator_class() -> Any:
    """Return the class of torch's iterators that have workers. Its `_reset(loader)` begins each pass."""
    return importlib.import_module("torch.utils.data.dataloader")._MultiProcessingDataLoaderIter


def reset_with_message(reset: Callable[..., None], iterator: Any, loader: Any, message: object) -> None:
    """Begin a pass in persistent workers, even their first, with `message` for each to unpickle.

    `reset` is the iterator's original `_reset`. It sends nothing to the workers if `first_iter` is true.
    """
    iterator._shared_seed = message
    reset(iterator, loader, first_iter=False)


def end_iterator(iterator: Any, loader: Any) -> None:
    """End the iterator's workers now. Garbage collection would do that only at some later time."""
    if loader._iterator is iterator:
        loader._iterator = None
    if hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()


def base_seed(iterator: Any) -> int:
    """Return the seed that the iterator has drawn, from which its workers derive their own."""
    return int(iterator._base_seed)


def wrap_fetch(iterator: Any, wrap: Callable[[Fetch], Fetch]) -> None:
    """Have an iterator without workers load its batches through `wrap(fetch)`."""
    iterator._dataset_fetcher.fetch = wrap(iterator._dataset_fetcher.fetch)


def wrap_fetch_in_worker(dataset: Any, wrap: Callable[[Fetch, Callable[[], bool]], Fetch]) -> None:
    """Have this worker load each pass over `dataset` through `wrap(fetch, has_ended)`."""

    def create_wrapped(create: Any, *args: Any) -> Any:
        fetcher = create(*args)
        # The dataset may run loaders of its own, whose fetchers we must leave alone.
        if any(arg is dataset for arg in args):
            fetcher.fetch = wrap(fetcher.fetch, lambda: fetcher.ended)
        return fetcher

    dataset_kind = importlib.import_module("torch.utils.data")._DatasetKind
    wrapped(dataset_kind, "create_fetcher", create_wrapped)


def stream_has_ended(iterator: Any) -> bool | None:
    """Whether an iterable dataset ran out as the iterator filled its newest batch. None if we cannot tell."""
    fetcher = getattr(iterator, "_dataset_fetcher", None)
    return getattr(fetcher, "ended", None)


def end_stream(iterator: Any) -> None:
    """Make an iterator without workers believe that its iterable dataset has run out."""
    iterator._dataset_fetcher.ended = True


ITERATOR_CLASS = TorchFeature(
    ("torch.utils.data.dataloader:_BaseDataLoaderIter",),
    "a resumed run is not bit-exact if its validation loader has persistent workers",
)


def iterator_class() -> Any:
    """Return the base class of all DataLoader iterators. Its `__init__(loader)` draws the workers' seed."""
    return importlib.import_module("torch.utils.data.dataloader")._BaseDataLoaderIter


# The loaders of torchdata, Fabric and Accelerate.


def torchdata_loader() -> Any:
    """Return the class `StatefulDataLoader`, or None if torchdata is not installed."""
    with contextlib.suppress(ImportError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return importlib.import_module("torchdata.stateful_dataloader").StatefulDataLoader
    return None


def _torchdata_examples() -> dict[str, Any]:
    import torch

    with warnings.catch_warnings(), torch.device("cpu"):
        warnings.simplefilter("ignore")
        loader = _example_loader(torchdata_loader())
        state = loader.state_dict()
    return {"StatefulDataLoader": loader, "loader_state": {**state, **state.get("fetcher_state", {})}}


TORCHDATA = TorchFeature(
    (
        "StatefulDataLoader._initial_iter_for_state_dict",
        "StatefulDataLoader.next_iter_state",
        "loader_state.dataset_state",
        "loader_state.dataset_iter_state",
    ),
    _REPLAYED,
    _torchdata_examples,
)
TORCHDATA_START_STATE = "next_iter_state"
"""The attribute of a `StatefulDataLoader` that holds the state from which its next iterator starts."""
TORCHDATA_DATASET_KEYS = ("dataset_state", "dataset_iter_state")
"""The keys under which a loader's state holds the states of its dataset and of the dataset's iterator."""


def has_early_iterator(loader: Any) -> bool:
    """Whether `state_dict()` has already made the iterator of a `StatefulDataLoader`'s next whole pass."""
    if not loader._initial_iter_for_state_dict:
        return False
    return not getattr(loader._iterator, "_num_yielded", 0)


def torchdata_state(iterator: Any) -> Any:
    """Return the iterator's `state_dict()`, without the message that `restart_iterator` has put there."""
    state = iterator.state_dict()
    main_snapshot = state.get("_snapshot", {}).get("_main_snapshot", {})
    is_a_real_seed = isinstance(main_snapshot.get("_shared_seed", 0), int)
    if not is_a_real_seed:
        main_snapshot["_shared_seed"] = None
    return state


def give_iterator(loader: Any, iterator: Any) -> None:
    """Tell a `StatefulDataLoader` its iterator. Without one, its `state_dict()` starts more workers."""
    loader._iterator = iterator


FABRIC = TorchFeature(
    ("FabricDataLoader._dataloader", "FabricDataLoader._num_iter_calls"),
    f"{_REPLAYED}. Its sampler's epochs also count from 0 again",
)


def inside_fabric(loader: Any) -> Any:
    """Return the `DataLoader` that Fabric's loader wraps."""
    return loader._dataloader


def set_fabric_epoch(loader: Any, epoch: int) -> None:
    """Set Fabric's count of passes. Fabric calls the sampler's `set_epoch` itself, with that count."""
    loader._num_iter_calls = epoch


ACCELERATE = TorchFeature(("AccelerateLoader.base_dataloader", "AccelerateLoader.skip_batches"), _REPLAYED)


def inside_accelerate(loader: Any) -> tuple[Any, int]:
    """Return the `DataLoader` that Accelerate's loader wraps, and how many of its batches are skipped."""
    return loader.base_dataloader, loader.skip_batches


_PREPARED = {
    "models": "_models",
    "optimizers": "_optimizers",
    "schedulers": "_schedulers",
    "loaders": "_dataloaders",
    "registered objects": "_custom_objects",
}
"""The lists in which an `Accelerator` keeps the objects that it has prepared."""
ACCELERATOR = TorchFeature(
    tuple(f"Accelerator.{name}" for name in _PREPARED.values()),
    "an Accelerator's checkpoint holds only what its save_state() writes, and a resume may not be exact",
)


def prepared(accelerator: Any, what: str) -> list[Any]:
    """Return the accelerator's own list of one kind of objects, such as "models". It is not a copy."""
    found: list[Any] = getattr(accelerator, _PREPARED[what])
    return found


# The fork server of multiprocessing.
#
# With the start method "forkserver", a worker is forked from a server process, which must survive a signal to
# the job too. All children of Python's one server would inherit its blocked signals, so we start our own.

FORK_SERVER = TorchFeature(
    (
        "multiprocessing.forkserver:ForkServer",
        "multiprocessing.forkserver:connect_to_new_process",
        "multiprocessing.forkserver:_forkserver",
        "multiprocessing.forkserver:_forkserver._preload_modules",
    ),
    "a signal to the whole job ends the fork server, and a loader that waits for its workers then fails. "
    "Use multiprocessing_context='spawn'",
)


@functools.cache
def _fork_server(key: object) -> Any:
    return importlib.import_module("multiprocessing.forkserver").ForkServer()


def own_fork_server(key: object) -> Undo:
    """Until the result is closed, start processes from a separate fork server. Each `key` has its own."""
    module: Any = importlib.import_module("multiprocessing.forkserver")
    server = _fork_server(key)
    server.set_forkserver_preload(module._forkserver._preload_modules)
    return replaced(module, "connect_to_new_process", server.connect_to_new_process)


# The gradient buckets of DDP.
#
# DDP's reducer sums the gradients in buckets. It begins with one layout of the buckets, and changes to
# another after the first backward pass. The layout decides in which order the floats are added. So the first
# step of a resumed run would differ from the same step of an uninterrupted run, unless we fix one layout for
# all steps.

_LAST_BITS = "a resumed run may differ in the last bits. find_unused_parameters=True avoids that"

DDP_BUCKETS = TorchFeature(
    (
        "DDP._use_python_reducer",
        "DDP._delay_all_reduce_all_params",
        "DDP._delay_all_reduce_params",
        "DDP._has_rebuilt_buckets",
        "DDP._comm_hooks",
        "DDP._get_ddp_logging_data",
        "DDP._build_params_for_reducer|_build_parameters_for_reducer",
        "DDP._build_debug_param_to_name_mapping",
        "DDP._ddp_init_helper",
        "DDP.reducer",
        "DDP.reducer.get_backward_stats",
        "DDP.reducer._push_all_rebuilt_params",
        "DDP.reducer._remove_autograd_hooks",
    ),
    _LAST_BITS,
)
DDP_STATIC_GRAPH = TorchFeature(
    (
        "DDP._static_graph_delay_allreduce_enqueued",
        "DDP.reducer._set_static_graph",
        "DDP.logger._set_static_graph",
    ),
    _LAST_BITS,
)


def has_joined(ddp: Any) -> bool:
    """Whether the model is under `join()`, which lets the ranks have different numbers of batches.

    The result is False if the name is gone. Such ranks are then only reported as being out of step.
    """
    join_config = getattr(ddp, "_join_config", None)
    return bool(getattr(join_config, "enable", False))


def has_buckets(ddp: Any) -> bool:
    """Whether the model uses buckets at all.

    Call this before `DDP_BUCKETS.available`, which would warn of missing names for a model that has none.
    """
    if getattr(ddp, "_use_python_reducer", False):
        return False
    return not getattr(ddp, "_delay_all_reduce_all_params", False)


def has_final_buckets(ddp: Any) -> bool:
    """Whether DDP has changed to the layout that it keeps for the rest of training."""
    return bool(ddp._has_rebuilt_buckets)


def has_run_backward(ddp: Any) -> bool:
    """Whether the reducer has seen a backward pass."""
    return any(ddp.reducer.get_backward_stats())


def can_replace_reducer(ddp: Any) -> bool:
    """Whether all that was registered with the reducer can be registered with a new one."""
    # A built-in communication hook shows in the logging data, but not in the list of hooks.
    has_builtin_hook = ddp._get_ddp_logging_data().get("comm_hook") and not ddp._comm_hooks
    if has_builtin_hook:
        return False
    # No feature can list this name, since only a parameter with an optimizer in the backward pass has it.
    if any(hasattr(parameter, "_in_backward_optimizers") for parameter in ddp.parameters()):
        return False
    return not (ddp.mixed_precision or ddp._delay_all_reduce_params)


def reverse_reducer(ddp: Any) -> None:
    """Replace the reducer by one that lists the parameters from last to first."""
    # The name of this method differs between releases.
    build = getattr(ddp, "_build_params_for_reducer", None) or ddp._build_parameters_for_reducer
    parameters, sparse = build()
    parameters = parameters[::-1]
    sparse = sparse[::-1]
    names = ddp._build_debug_param_to_name_mapping(parameters)
    old_reducer = ddp.reducer
    ddp._ddp_init_helper(parameters, sparse, names, ddp.static_graph)
    old_reducer._remove_autograd_hooks()
    ddp._has_rebuilt_buckets = False

    # Tell the new reducer all that the old one has been told.
    hooks = ddp._comm_hooks
    ddp._comm_hooks = []
    for hook, state in hooks:
        ddp.register_comm_hook(state, hook)
    if ddp.static_graph:
        ddp._static_graph_delay_allreduce_enqueued = False
        ddp.reducer._set_static_graph()
        ddp.logger._set_static_graph()


def keep_parameter_order(ddp: Any) -> None:
    """Tell DDP that the gradients came in the reducer's order. It then lays out its buckets for good."""
    ddp.reducer._push_all_rebuilt_params()


def fsdp_holds_gradients(module: Any) -> bool:
    """Whether FSDP2 keeps this module's gradients out of `.grad`. False if we cannot tell."""
    get_state = getattr(module, "_get_fsdp_state", None)
    if get_state is None:
        return False
    state = get_state()
    groups = getattr(state, "_fsdp_param_groups", None)
    if not groups:  # Some releases have only one group for each module.
        groups = [getattr(state, "_fsdp_param_group", None)]
    return not all(getattr(group, "reduce_grads", True) for group in groups)


# Process groups.

DEFAULT_STORE = TorchFeature(("torch.distributed.distributed_c10d:_get_default_store",), None)


def default_store() -> Any:
    """Return the key-value store of the default process group."""
    return importlib.import_module("torch.distributed.distributed_c10d")._get_default_store()


COLLECTIVE_COUNTS = TorchFeature(
    (
        "torch.distributed.distributed_c10d:_world",
        "torch.distributed.distributed_c10d:_world.pg_names",
        "torch.distributed:ProcessGroup._get_sequence_number_for_group",
    ),
    "ranks that wait in a collective for a rank that never joins it are found only by a timeout",
)


def named_groups() -> list[tuple[Any, str]]:
    """Return each process group of which this rank is a member, with its name."""
    groups = importlib.import_module("torch.distributed.distributed_c10d")._world.pg_names
    # Copy the items first, since the training thread may make or destroy a group while we go through them.
    return [(group, str(name)) for group, name in list(groups.items())]


def collectives_begun(group: Any) -> int:
    """Return how many collectives this rank has begun in a process group."""
    return int(group._get_sequence_number_for_group())


GROUP_TIMEOUT = TorchFeature(
    (
        "torch.distributed:ProcessGroup._device_types",
        "torch.distributed:ProcessGroup._get_backend",
        "torch.distributed:ProcessGroupGloo._Options._timeout",
    ),
    "a job that hangs is ended only by its group's own timeout, or by hang_timeout_s",
)


def group_timeout_s(group: Any) -> float:
    """Return a group's timeout.

    That is the longest among its backends, since we cannot tell which of them a collective runs on.
    """
    backends = [group._get_backend(device) for device in group._device_types]
    return float(max(backend.options._timeout.total_seconds() for backend in backends))


FLIGHT_RECORDER = TorchFeature(
    ("torch._C._distributed_c10d:_dump_fr_trace_json",),
    "ranks that wait in different Gloo collectives are found only by a timeout",
)


def flight_record() -> bytes:
    """Return the recent Gloo collectives of this rank from torch's flight recorder, as JSON."""
    return bytes(importlib.import_module("torch._C._distributed_c10d")._dump_fr_trace_json())


# Modules and checkpoint files.

COMPILED_MODULE = TorchFeature(
    ("OptimizedModule._orig_mod",), "a checkpoint of a compiled model loads only into a compiled model"
)
COMPILED_CHILD = "_orig_mod"
"""What `torch.compile` adds to the keys of a module's state."""


def is_compiled(module: Any) -> bool:
    """Whether `module` is the wrapper that `torch.compile` puts around a module."""
    return type(module).__module__.startswith("torch._dynamo.") and len(list(module.children())) == 1


def _module_examples() -> dict[str, Any]:
    from torch import nn

    return {"Module": nn.Module()}


LOAD_HOOKS = TorchFeature(
    ("Module._load_from_state_dict", "Module._load_state_dict_pre_hooks"),
    "a checkpoint that does not fit a model is noticed only while it is loaded",
    _module_examples,
)


def customizes_loading(module: Any) -> bool:
    """Whether a layer has code of its own that runs when a state is loaded into it."""
    defining_module = type(module)._load_from_state_dict.__module__
    if not defining_module.startswith("torch.nn."):
        return True
    if not module._load_state_dict_pre_hooks:
        return False
    # FSDP2 adds hooks too, but they neither resize nor rename anything. We know its modules by `reshard`.
    return not hasattr(module, "reshard")


def has_module_load_hooks(module: Any) -> bool:
    """Whether a module has hooks that run before or after `load_state_dict`. True if we cannot tell."""
    names = ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
    return any(getattr(module, name, True) for name in names)


def has_load_hooks(optimizer: Any) -> bool:
    """Whether an optimizer has hooks that run before or after `load_state_dict`. True if we cannot tell."""
    names = ("_optimizer_load_state_dict_pre_hooks", "_optimizer_load_state_dict_post_hooks")
    return any(getattr(optimizer, name, True) for name in names)


LAYER_VERSIONS = TorchFeature(
    ("state_dict._metadata",),
    "checkpoints do not record the versions of a model's layers, which a later torch may need to load them",
    lambda: {"state_dict": _module_examples()["Module"].state_dict()},
)


def layer_versions(state: object) -> Any:
    """Return the version of each layer that a module's `state_dict()` carries. None for any other dict."""
    return getattr(state, "_metadata", None)


def set_layer_versions(state: Any, versions: Any) -> None:
    """Attach a result of `layer_versions` to a state, where `load_state_dict` looks for it."""
    state._metadata = versions


def wrapped_tensors(tensor: Any) -> tuple[list[Any], Any] | None:
    """Return the tensors inside a tensor subclass, and its other fields. None if the class does not tell."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return None
    names, fields = tensor.__tensor_flatten__()
    return [getattr(tensor, name) for name in names], fields


# The loader behind `torch.load`.

LAZY_LOAD = TorchFeature(
    (
        "torch.serialization:_load",
        "torch.serialization:_open_zipfile_reader",
        "torch.serialization:_weights_only_unpickler",
    ),
    "a resume from a checkpoint of format 1 needs memory for a second copy of the state",
)


def load_from(file: Any, mapping: Any) -> Any:
    """Like `torch.load(file, "cpu", weights_only=True, mmap=True)`, with our own `mapping` of the file.

    Each storage in the result is a slice of `mapping`.
    """
    module = importlib.import_module("torch.serialization")
    with module._open_zipfile_reader(file) as archive:
        safe_unpickler = module._weights_only_unpickler
        return module._load(archive, "cpu", safe_unpickler, overall_storage=mapping, encoding="utf-8")
