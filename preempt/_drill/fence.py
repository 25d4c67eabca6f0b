"""Keeps a drilled script from destroying the checkpoints that it writes by itself.

Where `torch.save` would replace a file from before the drill, nothing is written. A script that uses
`should_stop()` has to read its files back, so there the drill is given up instead. The files which such a
script creates are listed, and removed after each run, or the next run would resume from them.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from preempt.errors import PreemptError

_LIST = "to-remove.jsonl"
_KEPT = "created.jsonl"
"""New files of other scripts: they may be written again, and they stay."""


def clear(scratch: Path) -> None:
    """Remove what a script that saves by itself has created outside `scratch`."""
    for path in reversed(_listed(scratch / _LIST)):
        with contextlib.suppress(OSError):
            (os.rmdir if os.path.isdir(path) and not os.path.islink(path) else os.unlink)(path)
    (scratch / _LIST).unlink(missing_ok=True)


class Fence:
    """One for the life of a process, as an audit hook cannot be removed."""

    def __init__(self, scratch: Path) -> None:
        import torch

        self._scratch = scratch
        self._began = (scratch / "bin").stat().st_mtime
        self._checking = threading.local()
        self.saves_itself: Callable[[], bool] = lambda: False
        self.is_stopping: Callable[[], bool] = lambda: False
        self.tell: Callable[[str, str], None] = lambda _event, _path: None
        sys.addaudithook(self._audit)
        save = torch.save

        # torch opens its files in C++, where no audit hook sees it.
        @functools.wraps(save)
        def fenced(obj: Any, f: Any, *args: Any, **options: Any) -> None:
            if self._may_write(f):
                save(obj, f, *args, **options)

        vars(torch)["save"] = fenced

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event not in ("open", "os.rename", "os.remove", "os.mkdir", "shutil.rmtree"):
            return
        if not self.saves_itself() or getattr(self._checking, "on", False):
            return
        if event == "os.rename":
            self._may_write(args[1])
        elif event in ("os.remove", "shutil.rmtree"):
            if args[-1] in (-1, None) and (path := self._outside(args[0])):
                with contextlib.suppress(OSError):
                    if os.lstat(path).st_mtime < self._began:
                        self._refuse(path)
        elif event == "os.mkdir":
            if (path := self._outside(args[0])) and not os.path.lexists(path):
                self._may_write(path)
        # At other times, what is opened is a log or a cache.
        elif self.is_stopping() and args[2] & os.O_CREAT and not args[2] & os.O_APPEND:
            self._may_write(args[0])

    def _may_write(self, target: Any) -> bool:
        if (path := self._outside(target)) is None:
            return True
        self._checking.on = True
        try:
            if not os.path.exists(path):
                with (self._scratch / (_LIST if self.saves_itself() else _KEPT)).open("a") as file:
                    file.write(json.dumps(path) + "\n")
            elif os.path.isfile(path) and os.path.getsize(path):
                if path in (*_listed(self._scratch / _LIST), *_listed(self._scratch / _KEPT)):
                    return True
                if self.saves_itself():
                    self._refuse(path)
                self.tell("spared", path)
                return False
            return True
        finally:
            self._checking.on = False

    def _outside(self, target: Any) -> str | None:
        if not isinstance(target, str | bytes | os.PathLike):
            return None
        path = Path(os.path.realpath(os.fsdecode(target)))
        ours = path.is_relative_to(self._scratch) or any(
            part == "__pycache__" or part.startswith((".preempt-", ".launch-")) for part in path.parts
        )
        return None if ours else str(path)

    def _refuse(self, path: str) -> None:
        self.tell("refused", path)
        raise PreemptError(f"the drill does not let the script replace or remove {path}")


def _listed(path: Path) -> list[str]:
    try:
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]]
    except FileNotFoundError:
        return []
