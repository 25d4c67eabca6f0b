"""Keeps a resumed script from writing again the files that it had written before its checkpoint.

On its way back the script passes lines that have done their work, such as the `torch.save` below a finished
fold. They would now write the loaded weights over the right ones, or add a row a second time. So what they
write goes to a temporary file. A file that is still open when the script is back is connected to the real
one, at its end. Files that are missing, or are newer than the checkpoint, are written as usual.

A line that deletes or renames a file has done its work too. The file that has this name now is a later one,
so it stays. If there is none, that is no error.
"""

from __future__ import annotations

import builtins
import contextlib
import errno
import functools
import inspect
import io
import os
import shutil
import stat
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Callable
from typing import IO, Any

import numpy as np
import torch

from preempt._base.log import log
from preempt._base.patches import wrapped
from preempt._checkpoint.kinds import listed
from preempt._script import frames
from preempt.errors import PreemptError

_MOST_REMOVALS = 10_000


class EarlierFiles:
    """Making one begins to protect them, from the calls of this thread."""

    def __init__(self, saved_at: float) -> None:
        self._saved_at, self._caller = saved_at, (os.getpid(), threading.get_ident())
        self._spared: dict[str, None] = {}
        self._kept: Counter[str] = Counter()
        """The files that the script has asked to delete or to rename, and how often."""
        self._diverted: list[tuple[IO[Any], str, int]] = []
        self._patches = contextlib.ExitStack()
        self._is_active = True
        self._patch(builtins, "open", self._open)
        self._patch(io, "open", self._open)
        self._patch(os, "replace", self._rename)
        self._patch(os, "rename", self._rename)
        self._patch(os, "remove", self._remove)
        self._patch(os, "unlink", self._remove)
        self._patch(shutil, "rmtree", self._remove_tree)
        self._patch(os, "rmdir", functools.partial(self._change_folder, errno.ENOTEMPTY))
        self._patch(os, "mkdir", functools.partial(self._change_folder, errno.EEXIST))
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
            log.info("written before the stop, and left as they were: %s", listed(self._spared))

    def _patch(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self._patches.enter_context(wrapped(owner, name, wrapper))

    def _is_earlier(self, path: Any) -> bool:
        with contextlib.suppress(OSError):
            found = os.stat(path)
            return stat.S_ISREG(found.st_mode) and found.st_mtime <= self._saved_at
        return False

    def _is_repeated(self, path: Any) -> bool:
        """Whether the call that names this path comes from a line on the script's way back."""
        is_ours = self._is_active and self._caller == (os.getpid(), threading.get_ident())
        return is_ours and isinstance(path, str | os.PathLike) and _script_calls()

    def _spares(self, path: Any) -> bool:
        if not (self._is_repeated(path) and self._is_earlier(path)):
            return False
        self._spared[os.fspath(path)] = None
        return True

    def _keeps(self, path: Any) -> bool:
        """Whether to leave out a call that would delete or rename this."""
        if not self._is_repeated(path):
            return False
        if os.path.islink(path) or not self._spares(path):
            return not os.path.lexists(path)
        self._kept[os.path.realpath(path)] += 1
        if self._kept[os.path.realpath(path)] > _MOST_REMOVALS:
            raise PreemptError(
                f"the resumed script tries again and again to delete {path}, on a line that had done its "
                "work before the checkpoint. Delete such files in a `for` loop over a list of them."
            )
        return True

    def _open(self, stock: Any, file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        if "x" in mode and self._is_repeated(file) and os.path.realpath(file) in self._kept:
            mode = mode.replace("x", "w")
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
        if not options and self._keeps(src):
            return None
        if not options and os.path.isfile(src) and self._spares(dst):
            return os.unlink(src)  # The script has just written it, in order to replace a file in one step.
        return stock(src, dst, **options)

    def _remove(self, stock: Any, path: Any, *, dir_fd: int | None = None) -> Any:
        whole = _whole_path(path, dir_fd)
        is_known = dir_fd is None or os.path.lexists(whole)  # There may be no /proc.
        return None if is_known and self._keeps(whole) else stock(path, dir_fd=dir_fd)

    def _remove_tree(self, stock: Any, path: Any, *args: Any, **options: Any) -> Any:
        is_gone = "dir_fd" not in options and self._is_repeated(path) and not os.path.lexists(path)
        return None if is_gone else stock(path, *args, **options)

    def _change_folder(self, expected: int, stock: Any, path: Any, *args: Any, **options: Any) -> None:
        """A folder with a file that we have kept can neither be removed nor be made again."""
        try:
            stock(path, *args, **options)
        except OSError as error:
            folder = os.path.realpath(_whole_path(path, options.get("dir_fd")))
            has_kept_files = any(each.startswith(folder + os.sep) for each in self._kept)
            if not (error.errno == expected and has_kept_files and self._is_repeated(path)):
                raise


def _whole_path(path: Any, dir_fd: int | None) -> str:
    """`rmtree` names each file by the descriptor of its folder."""
    return os.path.join(
        "" if dir_fd is None else os.path.realpath(f"/proc/self/fd/{dir_fd}"), os.fsdecode(path)
    )


def _script_calls() -> bool:
    """False if the guard is the one that writes, as for its record."""
    frame = inspect.currentframe()
    while frame is not None and not frames.is_users(frame.f_globals):
        is_our_wrapper = frame.f_globals.get("__name__") in (__name__, wrapped.__module__)
        if frames.package_name(frame.f_globals) == "preempt" and not is_our_wrapper:
            return False
        frame = frame.f_back
    return True
