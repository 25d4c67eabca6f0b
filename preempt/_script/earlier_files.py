"""Keeps a resumed script from writing again the files that it had written before its checkpoint.

On its way back the script passes lines that have done their work, such as the `torch.save` below a finished
fold. They would now write the loaded weights over the right ones, or add a row a second time. So what they
write goes to a temporary file. A file that is still open when the script is back is connected to the real
one, at its end. Files that are missing, or are newer than the checkpoint, are written as usual.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import inspect
import io
import os
import stat
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import IO, Any

import numpy as np
import torch

from preempt._log import log
from preempt._script import frames
from preempt.checkpoint.kinds import listed


class EarlierFiles:
    """Making one begins to protect them, from the calls of this thread."""

    def __init__(self, saved_at: float) -> None:
        self._saved_at, self._caller = saved_at, (os.getpid(), threading.get_ident())
        self._spared: dict[str, None] = {}
        self._diverted: list[tuple[IO[Any], str, int]] = []
        self._patches = contextlib.ExitStack()
        self._is_active = True
        self._patch(builtins, "open", self._open)
        self._patch(io, "open", self._open)
        self._patch(os, "replace", self._rename)
        self._patch(os, "rename", self._rename)
        # These do not look up Python's `open`.
        self._patch(torch, "save", functools.partial(self._save, 1, "f"))
        self._patch(np, "savetxt", functools.partial(self._save, 0, "fname"))
        if "safetensors.torch" in sys.modules:
            save = functools.partial(self._save, 1, "filename")
            self._patch(sys.modules["safetensors.torch"], "serialize_file", save)

    def close(self) -> None:
        self._is_active = False
        self._patches.close()
        for file, path, flags in self._diverted:
            if not file.closed:
                file.flush()
                real = os.open(path, flags & ~os.O_TRUNC)
                os.lseek(real, 0, os.SEEK_END)
                os.dup2(real, file.fileno(), inheritable=False)
                os.close(real)
        if self._spared:
            log.info("written before the stop, and not written again: %s", listed(self._spared))

    def _patch(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        stock = getattr(owner, name)
        setattr(owner, name, lambda *args, **options: wrapper(stock, *args, **options))
        self._patches.callback(setattr, owner, name, stock)

    def _is_earlier(self, path: Any) -> bool:
        with contextlib.suppress(OSError):
            found = os.stat(path)
            return stat.S_ISREG(found.st_mode) and found.st_mtime <= self._saved_at
        return False

    def _spares(self, path: Any) -> bool:
        is_ours = self._is_active and self._caller == (os.getpid(), threading.get_ident())
        if not (
            is_ours and isinstance(path, str | os.PathLike) and self._is_earlier(path) and _script_calls()
        ):
            return False
        self._spared[os.fspath(path)] = None
        return True

    def _open(self, stock: Any, file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        is_write = "w" in mode or ("a" in mode and "+" not in mode)
        if not (is_write and "opener" not in options and self._spares(file)):
            return stock(file, mode, *args, **options)
        path, asked = os.path.abspath(file), []

        def divert(_path: Any, flags: int) -> int:
            asked.append(flags)
            with tempfile.TemporaryFile(dir=os.path.dirname(path)) as temporary:
                return os.dup(temporary.fileno())

        opened = stock(file, mode, *args, **options, opener=divert)
        self._diverted.append((opened, path, asked[0]))
        return opened

    def _save(self, index: int, keyword: str, stock: Any, *args: Any, **options: Any) -> Any:
        path = args[index] if args[index:] else options.get(keyword)
        return None if self._spares(path) else stock(*args, **options)

    def _rename(self, stock: Any, src: Any, dst: Any, **options: Any) -> Any:
        """The script has just written `src`, in order to replace a file in one step."""
        if not options and os.path.isfile(src) and not self._is_earlier(src) and self._spares(dst):
            return os.unlink(src)
        return stock(src, dst, **options)


def _script_calls() -> bool:
    """False if the guard is the one that writes, as for its record."""
    frame = inspect.currentframe()
    while frame is not None and not frames.is_users(frame.f_globals):
        if frames.package_name(frame.f_globals) == "preempt" and frame.f_globals is not globals():
            return False
        frame = frame.f_back
    return True
