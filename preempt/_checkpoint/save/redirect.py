"""Sends the files of the Hugging Face `Trainer` and of Accelerate through our own writer.

They write with `torch.save` and safetensors' `save_file`. We replace both while they save. Our writer hashes
the bytes on their way to the disk, so no file has to be read again. In a periodic save it only copies the
tensors, and writes them later on another thread.
"""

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
from preempt._checkpoint.disk.files import write_file, write_parts
from preempt._checkpoint.formats import safetensors_files

_SAVING_MODULES = (
    "transformers.modeling_utils",
    "peft.peft_model",
    "accelerate.utils.other",
    "safetensors.torch",
)
"""These hold `save_file` under names of their own, so it has to be replaced in each."""


@contextlib.contextmanager
def redirected(folder: Path) -> Iterator[None]:
    """Redirect the writes into `folder`. The files appear only at the commit, so nothing may read them."""
    original_save: Callable[..., None] = torch.save
    original_save_file: Callable[..., None] = safetensors.torch.save_file

    def is_in_folder(path: Any) -> bool:
        return isinstance(path, str | os.PathLike) and Path(path).is_relative_to(folder)

    def save(obj: Any, path: Any = None, *args: Any, **kwargs: Any) -> None:
        has_options = bool(args or kwargs)
        if is_in_folder(path) and not has_options:
            write_file(obj, path)
        elif path is None:  # The caller has passed the file by keyword.
            original_save(obj, *args, **kwargs)
        else:
            original_save(obj, path, *args, **kwargs)

    def save_file(tensors: dict[str, Any], filename: Any, metadata: dict[str, str] | None = None) -> None:
        if is_in_folder(filename) and all(_is_plain(tensor) for tensor in tensors.values()):
            write_parts(safetensors_files.parts(tensors, metadata), filename)
        else:
            original_save_file(tensors, filename, metadata)

    with contextlib.ExitStack() as patches:
        patches.enter_context(replaced(torch, "save", save))
        for module_name in _SAVING_MODULES:
            module = sys.modules.get(module_name)
            if module is None:
                continue
            aliases = [name for name, value in vars(module).items() if value is original_save_file]
            for name in aliases:
                patches.enter_context(replaced(module, name, save_file))
        yield


def _is_plain(tensor: Any) -> bool:
    """Return whether our writer can store a tensor, which it does by taking its bytes as they are."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
        return False
    return tensor.is_contiguous() and not tensor.is_meta and "float4" not in str(tensor.dtype)
