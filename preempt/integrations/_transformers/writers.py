"""Sends the Trainer's large files through our writer, which in a periodic save only copies them."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from preempt._base.patches import replaced
from preempt._checkpoint import safetensors_files
from preempt._checkpoint.files import write_file, write_parts

_SAVING_MODULES = ("transformers.modeling_utils", "peft.peft_model", "safetensors.torch")


@contextlib.contextmanager
def redirected(folder: Path) -> Iterator[None]:
    """The files appear only at the commit, so nothing in the block may read them."""

    def is_ours(path: Any) -> bool:
        return isinstance(path, str | os.PathLike) and Path(path).is_relative_to(folder)

    def save(obj: Any, path: Any = None, *args: Any, **kwargs: Any) -> None:
        if is_ours(path) and not (args or kwargs):
            return write_file(obj, path)
        return stock_save(obj, *([] if path is None else [path]), *args, **kwargs)

    def save_file(tensors: dict[str, Any], filename: Any, metadata: dict[str, str] | None = None) -> None:
        if is_ours(filename) and all(_is_plain(each) for each in tensors.values()):
            return write_parts(safetensors_files.parts(tensors, metadata), filename)
        return stock_save_file(tensors, filename, metadata)

    stock_save: Callable[..., None] = torch.save
    stock_save_file: Callable[..., None] = safetensors.torch.save_file
    with contextlib.ExitStack() as undo:
        undo.enter_context(replaced(torch, "save", save))
        for module in filter(None, map(sys.modules.get, _SAVING_MODULES)):
            for name in [name for name, value in vars(module).items() if value is stock_save_file]:
                undo.enter_context(replaced(module, name, save_file))
        yield


def _is_plain(tensor: Any) -> bool:
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return is_dense and tensor.is_contiguous() and not tensor.is_meta and "float4" not in str(tensor.dtype)
