"""Every private or undocumented name that we use of torch, of the loaders built on it, and of its workers.

Such names buy exactness and speed. Stopping, saving and resuming need none of them. Each section below has a
`TorchFeature`, which lists its names and says what is lost without them, and then the functions that use
those names. A caller asks `FEATURE.available()` first, and takes a public way if the answer is no.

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


@dataclass(frozen=True)
class TorchFeature:
    """Names that are of use only together.

    Attributes:
        names: Each is `module:attribute.path`, or `object.attribute.path` for an object that is given to
            `available` or made by `examples`. `a|b` accepts either spelling.
        lost: The consequence if a name is gone. None if there is none.
        examples: Makes small objects to look at, for attributes that only instances have.
    """

    names: tuple[str, ...]
    lost: str | None
    examples: Callable[[], dict[str, Any]] = dict

    def available(self, *, warn: bool = True, **objects: Any) -> bool:
        """Whether all names exist. Rank 0 warns once of the first that does not."""
        objects |= self.examples()
        for name in self.names:
            module, _, path = name.rpartition(":")
            missing = private_names.missing(module or objects, [path])
            if missing and warn and self.lost:
                private_names.warn_of_missing(module or "this environment", missing, self.lost, _TESTED)
            if missing:
                return False
        return True


# A DataLoader's iterator.


def _example_loader(kind: Any) -> Any:
    import torch

    class Empty(torch.utils.data.IterableDataset[Any]):
        def __iter__(self) -> Iterator[Any]:
            return iter(())

    return kind(Empty(), generator=torch.Generator())  # Without a generator, it draws from the global one.


def _loader_examples() -> dict[str, Any]:
    import torch

    loader = _example_loader(torch.utils.data.DataLoader)
    with torch.device("cpu"):  # An iterator draws its seed on the default device, and the generator is here.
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


class IteratorOverride:
    """In each `with` block of this, `iter(loader)` returns `make()`. It is cheap enough for every batch."""

    def __init__(self, loader: Any, make: Callable[[], Any]) -> None:
        # The last of these fields is torchdata's.
        self.fields = {"_get_iterator": make, "_iterator": None, "_initial_iter_for_state_dict": False}
        self.own = vars(loader)

    def __enter__(self) -> None:
        own = self.own
        self.before = {name: own[name] for name in self.fields if name in own}
        own.update(self.fields)

    def __exit__(self, *_: object) -> None:
        for name in self.fields:
            self.own.pop(name, None)
        self.own.update(self.before)


class RestartableIterator:
    """A loader with persistent workers keeps its iterator, and restarts it at the next `iter()`."""

    def restart(self) -> None:
        raise NotImplementedError

    def _reset(self, loader: Any) -> None:
        self.restart()


def new_iterator(loader: Any) -> Any:
    """A new iterator, also inside an `IteratorOverride`, and also if the loader keeps a persistent one."""
    return type(loader)._get_iterator(loader)


def restart_iterator(iterator: Any, loader: Any, message: object) -> None:
    """Start a pass over `loader`'s sampler in persistent workers. Each unpickles `message` first."""
    iterator._index_sampler = loader._index_sampler
    iterator._shared_seed = message  # Only data pipes use this field, and they overwrite it.
    iterator._reset(loader)


def send_before_later_passes(iterator: Any, message: object) -> None:
    """Have persistent workers that are about to start unpickle `message` before each pass but the first."""
    if getattr(iterator, "_shared_seed", _ABSENT) is None:
        iterator._shared_seed = message


def workers_iterator_class() -> Any:
    """The class of torch's iterators that have workers. Its `_reset(loader)` begins each pass."""
    return importlib.import_module("torch.utils.data.dataloader")._MultiProcessingDataLoaderIter


def reset_with_message(reset: Callable[..., None], iterator: Any, loader: Any, message: object) -> None:
    """Begin a pass in persistent workers, even their first, with `message` for each to unpickle."""
    iterator._shared_seed = message
    reset(iterator, loader, first_iter=False)


def end_iterator(iterator: Any, loader: Any) -> None:
    """End the iterator's workers now. Garbage collection would do it at some later time."""
    if loader._iterator is iterator:
        loader._iterator = None
    if hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()


def base_seed(iterator: Any) -> int:
    return int(iterator._base_seed)


def wrap_fetch(iterator: Any, wrap: Callable[[Fetch], Fetch]) -> None:
    """Have an iterator without workers load its batches through `wrap(fetch)`."""
    iterator._dataset_fetcher.fetch = wrap(iterator._dataset_fetcher.fetch)


def wrap_fetch_in_worker(dataset: Any, wrap: Callable[[Fetch, Callable[[], bool]], Fetch]) -> None:
    """Have this worker load each pass over `dataset` through `wrap(fetch, has_ended)`."""

    def create_wrapped(create: Any, *args: Any) -> Any:
        fetcher = create(*args)
        if any(arg is dataset for arg in args):  # The dataset may run loaders of its own.
            fetcher.fetch = wrap(fetcher.fetch, lambda: fetcher.ended)
        return fetcher

    wrapped(importlib.import_module("torch.utils.data")._DatasetKind, "create_fetcher", create_wrapped)


def stream_has_ended(iterator: Any) -> bool | None:
    """Whether an iterable dataset ran out as the iterator filled its newest batch. None if we cannot tell."""
    return getattr(getattr(iterator, "_dataset_fetcher", None), "ended", None)


def end_stream(iterator: Any) -> None:
    iterator._dataset_fetcher.ended = True


ITERATOR_CLASS = TorchFeature(
    ("torch.utils.data.dataloader:_BaseDataLoaderIter",),
    "a resumed run is not bit-exact if its validation loader has persistent workers",
)


def iterator_class() -> Any:
    """The base class of all DataLoader iterators. Its `__init__(loader)` draws the workers' seed."""
    return importlib.import_module("torch.utils.data.dataloader")._BaseDataLoaderIter


# The loaders of torchdata, Fabric and Accelerate.


def torchdata_loader() -> Any:
    """The class `StatefulDataLoader`, or None if torchdata is not installed."""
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
"""The loader's field for the state that its next iterator starts from."""
TORCHDATA_DATASET_KEYS = ("dataset_state", "dataset_iter_state")
"""Where a loader's state has that of the dataset, and that of the dataset's iterator."""


def has_early_iterator(loader: Any) -> bool:
    """Whether `state_dict()` has already made the iterator of a `StatefulDataLoader`'s next whole pass."""
    return bool(loader._initial_iter_for_state_dict) and not getattr(loader._iterator, "_num_yielded", 0)


def torchdata_state(iterator: Any) -> Any:
    """The iterator's `state_dict()`, without the message of `restart_iterator`."""
    state = iterator.state_dict()
    main = state.get("_snapshot", {}).get("_main_snapshot", {})
    if not isinstance(main.get("_shared_seed", 0), int):
        main["_shared_seed"] = None
    return state


def give_iterator(loader: Any, iterator: Any) -> None:
    """Tell a `StatefulDataLoader` its iterator. Without one, its `state_dict()` starts more workers."""
    loader._iterator = iterator


FABRIC = TorchFeature(
    ("FabricDataLoader._dataloader", "FabricDataLoader._num_iter_calls"),
    f"{_REPLAYED}. Its sampler's epochs also count from 0 again",
)


def inside_fabric(loader: Any) -> Any:
    return loader._dataloader


def set_fabric_epoch(loader: Any, epoch: int) -> None:
    """Fabric calls the sampler's `set_epoch` itself, with the number of passes that it has counted."""
    loader._num_iter_calls = epoch


ACCELERATE = TorchFeature(("AccelerateLoader.base_dataloader", "AccelerateLoader.skip_batches"), _REPLAYED)


def inside_accelerate(loader: Any) -> tuple[Any, int]:
    """The `DataLoader` inside, and the number of its batches that Accelerate drops."""
    return loader.base_dataloader, loader.skip_batches


_PREPARED = {
    "models": "_models",
    "optimizers": "_optimizers",
    "schedulers": "_schedulers",
    "loaders": "_dataloaders",
    "registered objects": "_custom_objects",
}
ACCELERATOR = TorchFeature(
    tuple(f"Accelerator.{name}" for name in _PREPARED.values()),
    "an Accelerator's checkpoint holds only what its save_state() writes, and a resume may not be exact",
)


def prepared(accelerator: Any, what: str) -> list[Any]:
    """Its own list of the models, or of another kind of objects."""
    found: list[Any] = getattr(accelerator, _PREPARED[what])
    return found


# The fork server of multiprocessing.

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
    """Processes that start in the block come from a separate fork server, of which each `key` has one."""
    module: Any = importlib.import_module("multiprocessing.forkserver")
    server = _fork_server(key)
    server.set_forkserver_preload(module._forkserver._preload_modules)
    return replaced(module, "connect_to_new_process", server.connect_to_new_process)


# The gradient buckets of DDP.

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
    """Whether it is under `join()`. Without this name, uneven ranks are only found to be out of step."""
    return bool(getattr(getattr(ddp, "_join_config", None), "enable", False))


def has_buckets(ddp: Any) -> bool:
    """Safe to call before the probe, which a model without buckets would fail."""
    return not any(
        getattr(ddp, name, False) for name in ("_use_python_reducer", "_delay_all_reduce_all_params")
    )


def has_final_buckets(ddp: Any) -> bool:
    return bool(ddp._has_rebuilt_buckets)


def has_run_backward(ddp: Any) -> bool:
    return any(ddp.reducer.get_backward_stats())


def can_replace_reducer(ddp: Any) -> bool:
    """Whether all that was registered with the reducer can be registered with a new one."""
    builtin_hook = ddp._get_ddp_logging_data().get("comm_hook") and not ddp._comm_hooks
    # This name cannot be probed: only a parameter with an optimizer in the backward pass has it.
    in_backward = any(hasattr(parameter, "_in_backward_optimizers") for parameter in ddp.parameters())
    return not (builtin_hook or in_backward or ddp.mixed_precision or ddp._delay_all_reduce_params)


def reverse_reducer(ddp: Any) -> None:
    """Replace the reducer by one that lists the parameters from last to first."""
    build = getattr(ddp, "_build_params_for_reducer", None) or ddp._build_parameters_for_reducer
    parameters, sparse = build()
    parameters, sparse = parameters[::-1], sparse[::-1]
    names = ddp._build_debug_param_to_name_mapping(parameters)
    old = ddp.reducer
    ddp._ddp_init_helper(parameters, sparse, names, ddp.static_graph)
    old._remove_autograd_hooks()
    ddp._has_rebuilt_buckets = False
    hooks, ddp._comm_hooks = ddp._comm_hooks, []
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
    state = getattr(module, "_get_fsdp_state", lambda: None)()
    groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
    return not all(getattr(group, "reduce_grads", True) for group in groups)


# Process groups.

DEFAULT_STORE = TorchFeature(("torch.distributed.distributed_c10d:_get_default_store",), None)


def default_store() -> Any:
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
    groups = importlib.import_module("torch.distributed.distributed_c10d")._world.pg_names
    return [(group, str(name)) for group, name in list(groups.items())]


def collectives_begun(group: Any) -> int:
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
    """The longest among its backends, since we cannot tell which of them a collective is on."""
    backends = map(group._get_backend, group._device_types)
    return float(max(backend.options._timeout.total_seconds() for backend in backends))


FLIGHT_RECORDER = TorchFeature(
    ("torch._C._distributed_c10d:_dump_fr_trace_json",),
    "ranks that wait in different Gloo collectives are found only by a timeout",
)


def flight_record() -> bytes:
    """The recent Gloo collectives of this rank, as JSON."""
    return bytes(importlib.import_module("torch._C._distributed_c10d")._dump_fr_trace_json())


# Modules and checkpoint files.

COMPILED_MODULE = TorchFeature(
    ("OptimizedModule._orig_mod",), "a checkpoint of a compiled model loads only into a compiled model"
)
COMPILED_CHILD = "_orig_mod"
"""What `torch.compile` adds to the keys of a module's state."""


def is_compiled(module: Any) -> bool:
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
    if not type(module)._load_from_state_dict.__module__.startswith("torch.nn."):
        return True
    # FSDP2's hooks neither resize nor rename anything.
    return bool(module._load_state_dict_pre_hooks) and not hasattr(module, "reshard")


def has_module_load_hooks(module: Any) -> bool:
    """True if we cannot tell."""
    return any(getattr(module, f"_load_state_dict_{when}_hooks", True) for when in ("pre", "post"))


def has_load_hooks(optimizer: Any) -> bool:
    """True if we cannot tell."""
    return any(
        getattr(optimizer, f"_optimizer_load_state_dict_{when}_hooks", True) for when in ("pre", "post")
    )


LAYER_VERSIONS = TorchFeature(
    ("state_dict._metadata",),
    "checkpoints do not record the versions of a model's layers, which a later torch may need to load them",
    lambda: {"state_dict": _module_examples()["Module"].state_dict()},
)


def layer_versions(state: object) -> Any:
    """What a module's state says about each layer, by path; None for any other dict."""
    return getattr(state, "_metadata", None)


def set_layer_versions(state: Any, versions: Any) -> None:
    state._metadata = versions


def wrapped_tensors(tensor: Any) -> tuple[list[Any], Any] | None:
    """The tensors inside a subclass, and its other fields. None if the class does not tell."""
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
    """`torch.load(file, "cpu", weights_only=True, mmap=True)`, but each storage is a slice of `mapping`."""
    module = importlib.import_module("torch.serialization")
    with module._open_zipfile_reader(file) as archive:
        safe = module._weights_only_unpickler
        return module._load(archive, "cpu", safe, overall_storage=mapping, encoding="utf-8")
