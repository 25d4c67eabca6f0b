"""DTensors, through `torch.distributed.checkpoint`. Imported only when there are any: it is slow to load."""

from __future__ import annotations

import contextlib
import pickle
import warnings
from collections.abc import Iterator
from pathlib import Path, PosixPath
from typing import Any

import torch
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.state_dict_loader import load as dcp_load
from torch.distributed.checkpoint.state_dict_saver import save as dcp_save
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, empty

from preempt.checkpoint.codec import Sharded
from preempt.checkpoint.files import Writer
from preempt.checkpoint.manifest import SHARDED
from preempt.checkpoint.verdict import describe
from preempt.errors import CheckpointError


class _ThroughWriter(FileSystem):
    """Sends the files through our writer, to be hashed, and held back in a background save."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    @contextlib.contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[Any]:
        with self._writer.open(f"{SHARDED}/{Path(path).name.removesuffix('.tmp')}") as sink:
            yield sink

    def mkdir(self, path: Any) -> None:
        """The writer makes the folders that it needs."""

    def exists(self, path: Any) -> bool:
        return False

    def rename(self, path: Any, new_path: Any) -> None:
        """The metadata went to its final name at once: the whole folder is committed by a rename."""


class _MetadataUnpickler(pickle.Unpickler):
    """The stock reader unpickles anything, which would undo `weights_only`."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch", "Size") or (module, name) == ("torch.serialization", "_get_layout"):
            return super().find_class(module, name)
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if module.startswith("pathlib") and name == "PosixPath":
            return PosixPath
        is_record = module == "torch.distributed.checkpoint.metadata" and "." not in name
        if is_record or (module, name) == ("torch.distributed.checkpoint.filesystem", "_StorageInfo"):
            found = super().find_class(module, name)
            if isinstance(found, type) and found.__module__ == module:
                return found
        raise CheckpointError(f"the metadata of its shards refers to {module}.{name}, which is not loaded")


class _Reader(FileSystemReader):
    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        with (Path(self.path) / ".metadata").open("rb") as file:
            return _MetadataUnpickler(file).load()


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except CheckpointException as error:  # No `Exception`, and as long as all ranks' tracebacks.
        rank, (cause, _) = min(error.failures.items())
        where = f"the shards of rank {rank} failed: " if torch.distributed.is_initialized() else ""
        raise CheckpointError(where + describe(cause)) from cause


def save(tensors: dict[str, Any], writer: Writer, *, alone: bool) -> None:
    """Collective, on the default process group: each shard is written once, by a rank that has it."""
    storage = FileSystemWriter(SHARDED, sync_files=False)
    storage.fs = _ThroughWriter(writer)
    with _plain_errors():
        dcp_save(tensors, storage_writer=storage, no_dist=alone)


def load(tensors: dict[str, Any], checkpoint: Path) -> None:
    """Fill each tensor with this rank's part of the one saved under its key. Not a collective."""
    with _plain_errors():
        dcp_load(tensors, storage_reader=_Reader(checkpoint / SHARDED), no_dist=True)


def blank(saved: Sharded, mesh: Any) -> torch.Tensor:
    """An empty tensor to load `saved` into: sharded as it was if `mesh` allows, and whole without a mesh."""
    if mesh is None:
        return torch.empty(saved.shape, dtype=saved.dtype)
    dims = saved.placements if len(saved.placements) == mesh.ndim else [None] * mesh.ndim
    placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
    return empty(saved.shape, dtype=saved.dtype, device_mesh=mesh, placements=placements)


def split(whole: torch.Tensor, model: Any) -> torch.Tensor:
    """This rank's part of a tensor that was saved whole, laid out like `model`. Not a collective."""
    return distribute_tensor(whole, model.device_mesh, model.placements, src_data_rank=None)
