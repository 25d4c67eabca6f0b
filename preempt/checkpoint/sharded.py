"""DTensors, through `torch.distributed.checkpoint`. Imported only when there are any: it is slow to load."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import gc
import itertools
import pickle
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path, PosixPath
from typing import Any

import torch
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, SavePlan, WriteItem
from torch.distributed.checkpoint.storage import WriteResult
from torch.distributed.tensor import DTensor, Replicate, Shard, empty

from preempt import _torch_private as private
from preempt import _torch_versions
from preempt.checkpoint import storage
from preempt.checkpoint.arena import Arena
from preempt.checkpoint.codec import Sharded
from preempt.checkpoint.collective import describe
from preempt.checkpoint.digests import is_dense
from preempt.checkpoint.files import Writer, naming
from preempt.checkpoint.lazy_files import LazyFiles, is_stand_in
from preempt.checkpoint.manifest import SHARDED
from preempt.checkpoint.outline import TensorFiles
from preempt.errors import CheckpointError

_LAYOUTS = {str(value): value for value in vars(torch).values() if isinstance(value, torch.layout)}
_RECORDS = [
    f"torch.distributed.checkpoint.{name}" for name in ("metadata", "planner", "storage", "filesystem")
]


class _MetadataUnpickler(pickle.Unpickler):
    """The stock reader unpickles anything, which would undo `weights_only`."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch", "Size"):
            return torch.Size
        if module == "torch.serialization" and "layout" in name:  # The private function that finds a layout.
            return _LAYOUTS.__getitem__
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if module.startswith("pathlib") and name == "PosixPath":
            return PosixPath
        if module in _RECORDS and "." not in name:
            found = super().find_class(module, name)
            if dataclasses.is_dataclass(found) or isinstance(found, enum.EnumMeta):
                return found
        raise CheckpointError(f"the metadata of its shards refers to {module}.{name}, which is not loaded")


@contextlib.contextmanager
def _gc_paused() -> Iterator[None]:
    """DCP's metadata is so many small objects that making it would set off a collection of the whole heap."""
    with contextlib.ExitStack() as undo:
        if gc.isenabled():
            undo.callback(gc.enable)
            gc.disable()
        yield


def _unpickle(path: Path) -> Any:
    with path.open("rb") as file:
        return _MetadataUnpickler(file).load()


class _Reader(FileSystemReader):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.metadata_error: Exception | None = None
        """Some releases of DCP drop it, and say only that there is no metadata."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return _unpickle(Path(self.path) / ".metadata")
        except Exception as error:
            self.metadata_error = error
            raise

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> torch.futures.Future[None]:
        """Straight into the tensors. DCP's own reader makes two copies of each shard on the way."""
        if any(item.type is not LoadItemType.TENSOR for item in plan.items):  # DCP would unpickle that item.
            raise CheckpointError("the metadata of its shards names something that is no tensor")
        if not private.SHARD_PLACES.available():
            return super().read_data(plan, planner)
        find = functools.cache(lambda name: storage.require_name(Path(self.path, name)))
        with contextlib.closing(LazyFiles()) as files:
            for item in plan.items:
                name, span = private.where_shard_is(self.storage_data[item.storage_index])
                shard = files.open_tensor(find(name), span)
                for dim, (start, length) in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
                    if length != shard.shape[dim]:
                        shard = shard.narrow(dim, start, length)
                target = planner.resolve_tensor(item).detach()
                if is_stand_in(shard) and is_dense(target):
                    files.read_into(target, shard)
                else:
                    target.copy_(files.read(shard))
                planner.commit_tensor(item, target)
        done: torch.futures.Future[None] = torch.futures.Future()
        done.set_result(None)
        return done


def _report(writer: Writer, rank: int) -> Path:
    # A file, since on a thousand ranks these add up to more than the store carries.
    return writer.folder / SHARDED / f"report-{rank}"


def _is_writer(key: str, tensor: Any) -> bool:
    """Whether this rank is the one, among those with the same shard, that writes it."""
    # Replicas take turns. A wholly replicated tensor may be a metric that only the first rank keeps.
    mesh, whole = tensor.device_mesh, all(how.is_replicate() for how in tensor.placements)
    turn = 0 if whole else zlib.crc32(key.encode())
    if (coordinate := mesh.get_coordinate()) is None:
        return False
    return all(
        coordinate[i] == turn % mesh.size(i) for i, how in enumerate(tensor.placements) if how.is_replicate()
    )


class Shards(DefaultSavePlanner):
    """The shards that one rank writes.

    `dcp.save` would do, but it plans over the process group, so it has to run on the training thread, and
    takes a millisecond a tensor there. Here the ranks write on their own, and `index` joins their plans.
    """

    def __init__(self, tensors: dict[str, Any]) -> None:
        super().__init__(flatten_state_dict=False)
        self._tensors = {key: tensor for key, tensor in tensors.items() if _is_writer(key, tensor)}
        self._sizes = {key: tensor.numel() for key, tensor in tensors.items()}
        with torch.no_grad():
            self._data = {key: tensor.to_local().detach() for key, tensor in self._tensors.items()}
        self.bytes = sum(data.numel() * data.element_size() for data in self._data.values())

    def copy_to(self, arena: Arena) -> None:
        """Changes nothing if it raises `MemoryError`."""
        self._data = {key: arena.clone(data) for key, data in self._data.items()}

    def resolve_data(self, write_item: WriteItem) -> Any:
        return self._data[write_item.index.fqn]

    def write(self, writer: Writer, rank: int) -> None:
        self.set_up_planner(self._tensors)
        (writer.folder / SHARDED).mkdir(parents=True, exist_ok=True)
        plan, results = self.create_local_plan(), list[Any]()
        if private.SHARD_PLACES.available():
            with writer.open(f"{SHARDED}/__{rank}_0.distcp") as sink:
                sink.write_parts(self._parts(plan, sink.path.name, results))
        else:
            # Without copying ahead, DCP stays away from the GPU's streams, as a background thread must.
            files = FileSystemWriter(writer.folder / SHARDED, per_thread_copy_ahead=0)
            # It names a rank's file after the position of its plan.
            numbered = files.prepare_global_plan([*[SavePlan([])] * rank, plan])[rank]
            results = files.write_data(numbered, self).wait()
            for path in (writer.folder / SHARDED).glob(f"__{rank}_*"):
                writer.adopt(f"{SHARDED}/{path.name}")
        with naming(_report(writer, rank)):
            _report(writer, rank).write_bytes(pickle.dumps((plan.items, results, self._sizes)))

    def _parts(self, plan: SavePlan, file: str, results: list[Any]) -> Iterator[bytes | torch.Tensor]:
        """A file as DCP's writer makes it. That one keeps a host copy of every shard until it has ended."""
        files, offset = TensorFiles(), 0
        for item in plan.items:
            shard = self.resolve_data(item)
            if is_dense(shard) and shard.untyped_storage().nbytes() != shard.nbytes:
                shard = shard.clone()  # Else all of the storage that it views would be saved.
            parts = files.parts(shard)
            length = sum(map(len, parts))
            results.append(WriteResult(item.index, length, private.shard_place(file, offset, length)))
            offset += length
            yield from parts


@_gc_paused()
def index(writer: Writer, ranks: list[int]) -> None:
    """Write DCP's metadata, once `ranks` have written their shards."""
    items, results, sizes = zip(*(_unpickle(_report(writer, rank)) for rank in ranks), strict=True)
    missing = {key: size for part in sizes for key, size in part.items()}
    for item in itertools.chain(*items):
        missing[item.index.fqn] -= item.tensor_data.chunk.sizes.numel()
    if incomplete := [key for key, size in missing.items() if size > 0]:
        raise CheckpointError(f"the DTensor {incomplete[0]} is not tracked on all ranks of its mesh")
    planner = DefaultSavePlanner()
    planner.set_up_planner({}, is_coordinator=True)
    plans = [SavePlan(part, planner_data={i.index.fqn: (i.index.fqn,) for i in part}) for part in items]
    FileSystemWriter(writer.folder / SHARDED).finish(planner.create_global_plan(plans)[1], list(results))
    writer.adopt(f"{SHARDED}/.metadata")
    for rank in ranks:
        _report(writer, rank).unlink()


@_gc_paused()
def load(tensors: dict[str, Any], checkpoint: Path) -> None:
    """Fill each tensor with this rank's part of the one saved under its key. Not a collective."""
    reader = _Reader(checkpoint / SHARDED)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            _torch_versions.load_shards(tensors, reader)
    except CheckpointException as error:  # It is no `Exception`, so `run_together` would not pass it on.
        cause = reader.metadata_error or next(iter(error.failures.values()))[0]
        raise CheckpointError(describe(cause)) from cause


def blank(saved: Sharded, mesh: Any) -> torch.Tensor:
    """An empty tensor to load `saved` into: sharded as it was if `mesh` allows, and whole without a mesh."""
    if mesh is None:
        return torch.empty(saved.shape, dtype=saved.dtype, device="cpu")
    dims = saved.placements if len(saved.placements) == mesh.ndim else [None] * mesh.ndim
    placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
    return empty(saved.shape, dtype=saved.dtype, device_mesh=mesh, placements=placements)


def fits(shard: torch.Tensor, saved: Sharded, model: Any) -> bool:
    """Whether `model` is laid out as the tensor was of which this rank saved `shard`."""
    dims = tuple(getattr(how, "dim", None) for how in model.placements)
    return dims == saved.placements and shard.shape == model.detach().to_local().shape


def around(shard: torch.Tensor, model: Any) -> torch.Tensor:
    """A DTensor like `model`, with `shard` as this rank's part. Not a collective."""
    return DTensor.from_local(
        shard.to(model.device), model.device_mesh, model.placements, shape=model.shape, stride=model.stride()
    )


def split(whole: torch.Tensor, model: Any) -> torch.Tensor:
    """This rank's part of a tensor that was saved whole, laid out like `model`. Not a collective."""
    part: torch.Tensor = _torch_versions.split_locally(whole, model.device_mesh, model.placements)
    return part
