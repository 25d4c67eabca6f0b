"""Keeps a resumed script from writing again the files that it had written before its checkpoint.

On its way back, the script passes lines that have done their work already, such as the `torch.save` below a
finished fold. These lines would now write the loaded weights over the right ones, or add a row to a table a
second time. So until the script is back, we patch the common functions that write files:

- A call such as `torch.save` is left out.
- What the script writes through `open` goes to a temporary file. If that file is still open when the script
  is back, it is connected to the end of the real file.
- A call that would delete or rename a file is left out. The earlier attempt has made that call already, so
  the file that has this name now is a later one. If there is no such file, that is no error.

Files that are missing, or are newer than the checkpoint, are written as usual.
"""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
import errno
import functools
import inspect
import io
import os
import pathlib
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

from preempt._base.log import listed, log
from preempt._base.patches import wrapped
from preempt._script.introspection import frames
from preempt.errors import PreemptError

_MOST_REMOVALS = 10_000
"""A loop such as `while too_many_files(): remove_oldest()` would never end, since we keep the file."""


@dataclasses.dataclass(frozen=True)
class _DivertedFile:
    """A file object of the script's that writes to a temporary file."""

    file: IO[Any]
    path: str
    """The real file that the script has asked for."""
    flags: int
    """The flags for `os.open` that its mode stands for."""

    def connect_to_real_file(self) -> None:
        """Send all further writes to the end of the real file."""
        if self.file.closed:
            return
        self.file.flush()
        real = os.open(self.path, self.flags & ~os.O_TRUNC)
        os.lseek(real, 0, os.SEEK_END)
        os.dup2(real, self.file.fileno(), inheritable=False)
        os.close(real)


class EarlierFiles:
    """Protects the files that are older than `saved_at`, from its creation until `close`.

    Only calls from the script's code on the current thread are changed. In each patch, `stock` is the
    function that was replaced.
    """

    def __init__(self, saved_at: float) -> None:
        self._saved_at = saved_at
        self._owner = os.getpid(), threading.get_ident()
        self._protected: dict[str, None] = {}
        """The files that we have protected, in their order, for the log."""
        self._removals: Counter[str] = Counter()
        """The files that the script has asked to delete or to rename, and how often."""
        self._diverted: list[_DivertedFile] = []
        self._patches = contextlib.ExitStack()
        self._is_active = True
        self._patch(builtins, "open", self._open)
        self._patch(io, "open", self._open)
        self._patch(os, "remove", self._remove)
        self._patch(shutil, "rmtree", self._remove_tree)
        self._patch_os_functions(os)
        # In Python 3.10, `pathlib` calls `io.open` and the functions of `os` through its own references.
        accessor = getattr(pathlib, "_normal_accessor", None)
        if accessor is not None:
            self._patch(accessor, "open", self._open)
            self._patch_os_functions(accessor)
        # These functions do not write through `builtins.open`.
        self._patch(torch, "save", functools.partial(self._save, 1, "f"))
        self._patch(np, "savetxt", functools.partial(self._save, 0, "fname"))
        if "safetensors.torch" in sys.modules:
            save = functools.partial(self._save, 1, "filename")
            self._patch(sys.modules["safetensors.torch"], "serialize_file", save)

    def close(self) -> None:
        """Undo the patches, because the script is back. From now on its writes are new."""
        self._is_active = False
        self._patches.close()
        for diverted in self._diverted:
            diverted.connect_to_real_file()
        if self._protected:
            log.info("written before the stop, and left as they were: %s", listed(self._protected))

    def _patch(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self._patches.enter_context(wrapped(owner, name, wrapper))

    def _patch_os_functions(self, owner: Any) -> None:
        self._patch(owner, "replace", self._rename)
        self._patch(owner, "rename", self._rename)
        self._patch(owner, "unlink", self._remove)
        self._patch(owner, "rmdir", functools.partial(self._change_folder, errno.ENOTEMPTY))
        self._patch(owner, "mkdir", functools.partial(self._change_folder, errno.EEXIST))

    # The decisions.

    def _is_earlier(self, path: Any) -> bool:
        """Whether this is a regular file that was last written before the checkpoint."""
        try:
            found = os.stat(path)
        except OSError:
            return False
        return stat.S_ISREG(found.st_mode) and found.st_mtime <= self._saved_at

    def _is_repeated_call(self, path: Any) -> bool:
        """Whether the call that names this path comes from a line on the script's way back."""
        if not self._is_active or self._owner != (os.getpid(), threading.get_ident()):
            return False
        return isinstance(path, str | os.PathLike) and _is_called_by_the_script()

    def _skips_write(self, path: Any) -> bool:
        """Whether to keep a call from writing this file. If so, the file is noted for the log."""
        if not (self._is_repeated_call(path) and self._is_earlier(path)):
            return False
        self._protected[os.fspath(path)] = None
        return True

    def _skips_removal(self, path: Any) -> bool:
        """Whether to leave out a call that would delete or rename this file."""
        if not self._is_repeated_call(path):
            return False
        if os.path.islink(path) or not self._skips_write(path):
            # We do not protect this one. But if it is gone, the earlier attempt has removed it.
            return not os.path.lexists(path)
        real_path = os.path.realpath(path)
        self._removals[real_path] += 1
        if self._removals[real_path] > _MOST_REMOVALS:
            raise PreemptError(
                f"the resumed script tries again and again to delete {path}, on a line that had done its "
                "work before the checkpoint. Delete such files in a `for` loop over a list of them."
            )
        return True

    # The patches.

    def _open(self, stock: Any, file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        """Give the script a temporary file in place of an earlier file that it opens for writing."""
        # Mode "x" would fail on a file that the script believes it has deleted.
        if "x" in mode and self._is_repeated_call(file) and os.path.realpath(file) in self._removals:
            mode = mode.replace("x", "w")
        # With "r+" or "a+" the script may read the old contents, so it needs the real file.
        only_appends = "a" in mode and "+" not in mode
        is_write = "w" in mode or only_appends
        if not is_write or "opener" in options or not self._skips_write(file):
            return stock(file, mode, *args, **options)

        path = os.path.abspath(file)
        asked_flags = []

        def open_temporary_file(_path: Any, flags: int) -> int:
            asked_flags.append(flags)
            with tempfile.TemporaryFile(dir=os.path.dirname(path)) as temporary:
                return os.dup(temporary.fileno())

        opened = stock(file, mode, *args, **options, opener=open_temporary_file)
        self._diverted.append(_DivertedFile(opened, path, asked_flags[0]))
        return opened

    def _save(self, index: int, keyword: str, stock: Any, *args: Any, **options: Any) -> Any:
        """For a function that gets its path as the argument with this `index` or `keyword`."""
        path = args[index] if index < len(args) else options.get(keyword)
        if self._skips_write(path):
            return None
        return stock(*args, **options)

    def _rename(self, stock: Any, src: Any, dst: Any, **options: Any) -> Any:
        """Keep an earlier file from being renamed, and from being replaced by another file."""
        if options:  # The paths are relative to the descriptors of folders.
            return stock(src, dst, **options)
        if self._skips_removal(src):
            return None
        if os.path.isfile(src) and self._skips_write(dst):
            return os.unlink(src)  # The script has just written it, in order to replace `dst` in one step.
        return stock(src, dst)

    def _remove(self, stock: Any, path: Any, *, dir_fd: int | None = None) -> Any:
        """Keep an earlier file from being deleted."""
        whole = _whole_path(path, dir_fd)
        is_path_known = dir_fd is None or os.path.lexists(whole)  # There may be no /proc.
        if is_path_known and self._skips_removal(whole):
            return None
        return stock(path, dir_fd=dir_fd)

    def _remove_tree(self, stock: Any, path: Any, *args: Any, **options: Any) -> Any:
        """Only a missing folder is handled here. `rmtree` deletes each file through `_remove`."""
        if "dir_fd" not in options and self._is_repeated_call(path) and not os.path.lexists(path):
            return None
        return stock(path, *args, **options)

    def _change_folder(self, expected: int, stock: Any, path: Any, *args: Any, **options: Any) -> None:
        """For `rmdir` and `mkdir`. They give the `expected` errno if we have kept a file in the folder."""
        try:
            stock(path, *args, **options)
        except OSError as error:
            folder = os.path.realpath(_whole_path(path, options.get("dir_fd")))
            has_kept_files = any(kept.startswith(folder + os.sep) for kept in self._removals)
            is_our_doing = error.errno == expected and has_kept_files
            if not (is_our_doing and self._is_repeated_call(path)):
                raise


def _whole_path(path: Any, dir_fd: int | None) -> str:
    """The path of a file that may be named relative to a folder's descriptor, as `rmtree` names them."""
    if dir_fd is None:
        return os.fsdecode(path)
    return os.path.join(os.path.realpath(f"/proc/self/fd/{dir_fd}"), os.fsdecode(path))


def _is_called_by_the_script() -> bool:
    """False if `preempt` itself makes the call, for example in order to write the run's record."""
    frame = inspect.currentframe()
    while frame is not None and not frames.is_users(frame.f_globals):
        is_our_patch = frame.f_globals.get("__name__") in (__name__, wrapped.__module__)
        if frames.package_name(frame.f_globals) == "preempt" and not is_our_patch:
            return False
        frame = frame.f_back
    return True
