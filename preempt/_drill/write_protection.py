"""Keeps a drilled script from destroying the checkpoints that it writes by itself.

Where `torch.save` would replace a file from before the drill, nothing is written. A script that uses
`should_stop()` has to read its files back, so there the drill is given up instead. The files which such a
script creates are listed, and removed after each run, or the next run would resume from them. Any script
is given up if it would destroy an older checkpoint, or an older file of its real run, in another way.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import os
import stat
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from preempt.errors import PreemptError

if TYPE_CHECKING:
    from preempt._lifecycle.attempt import Attempt

_LIST = "to-remove.jsonl"
_KEPT = "created.jsonl"
"""New files of other scripts: they may be written again, and they stay."""
_CHECKPOINTS = (".pt", ".pth", ".ckpt", ".safetensors")


def clear(scratch: Path) -> None:
    """Remove what a script that saves by itself has created outside `scratch`."""
    for path in reversed(_listed(scratch / _LIST)):
        with contextlib.suppress(OSError):
            (os.rmdir if os.path.isdir(path) and not os.path.islink(path) else os.unlink)(path)
    (scratch / _LIST).unlink(missing_ok=True)


class WriteProtection:
    """One for the life of a process, as an audit hook cannot be removed."""

    def __init__(
        self, scratch: Path, attempt: Attempt, real_dir: str | None, report: Callable[..., None]
    ) -> None:
        import torch

        self._scratch = scratch
        self._began = (scratch / "bin").stat().st_mtime
        self._checking = threading.local()
        self._real_dirs: set[str] = set()
        self.follow(attempt, real_dir, report)
        sys.addaudithook(self._audit)
        save = torch.save

        # torch opens its files in C++, where no audit hook sees it.
        @functools.wraps(save)
        def protected_save(obj: Any, f: Any, *args: Any, **options: Any) -> None:
            if self._may_write(f):
                save(obj, f, *args, **options)

        vars(torch)["save"] = protected_save

    def follow(self, attempt: Attempt, real_dir: str | None, report: Callable[..., None]) -> None:
        """Go by this guard from now on, and protect the folder that it has outside the drill."""
        self._attempt, self._report = attempt, report
        self._real_dirs.update([os.path.realpath(real_dir)] if real_dir else [])

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event not in ("open", "os.rename", "os.remove", "os.mkdir", "shutil.rmtree"):
            return
        if getattr(self._checking, "on", False):
            return
        for target in _destroyed(event, args):
            if (path := self._outside(target)) and self._must_stay(path, event):
                self._refuse(path)
        if not self._attempt.saves_itself:
            return
        if event == "os.rename":
            self._may_write(args[1])
        elif event == "os.mkdir":
            if (path := self._outside(args[0])) and not os.path.lexists(path):
                self._may_write(path)
        # At other times, what is opened is a log or a cache.
        elif (
            event == "open"
            and self._attempt.has_stopped
            and args[2] & os.O_CREAT
            and not args[2] & os.O_APPEND
        ):
            self._may_write(args[0])

    def _must_stay(self, path: str, event: str) -> bool:
        if not (self._attempt.saves_itself and event in ("os.remove", "shutil.rmtree")):
            return self._is_precious(path) and self._is_older(path)
        with contextlib.suppress(OSError):  # Even an empty one, which may be the script's own mark.
            if os.lstat(path).st_mtime < self._began:
                return True
        return self._is_older(path)

    def _is_precious(self, path: str) -> bool:
        return path.endswith(_CHECKPOINTS) or any(
            Path(path).is_relative_to(real) or Path(real).is_relative_to(path) for real in self._real_dirs
        )

    def _is_older(self, path: str) -> bool:
        """Whether it holds something from before the drill. A folder's own time says nothing of that."""
        below = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
        for each in itertools.chain([path], below):
            with contextlib.suppress(OSError):
                status = os.lstat(each)
                if status.st_size and status.st_mtime < self._began and not stat.S_ISDIR(status.st_mode):
                    return True
        return False

    def _may_write(self, target: Any) -> bool:
        if (path := self._outside(target)) is None:
            return True
        self._checking.on = True
        try:
            if not os.path.exists(path):
                with (self._scratch / (_LIST if self._attempt.saves_itself else _KEPT)).open("a") as file:
                    file.write(json.dumps(path) + "\n")
            elif os.path.isfile(path) and os.path.getsize(path):
                if path in (*_listed(self._scratch / _LIST), *_listed(self._scratch / _KEPT)):
                    return True
                if self._attempt.saves_itself:
                    self._refuse(path)
                self._report("spared", path=path)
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
        self._report("refused", path=path)
        raise PreemptError(f"the drill does not let the script replace or remove {path}")


def _destroyed(event: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The paths whose contents an audited call would replace, move or remove."""
    if event == "open":
        return args[:1] if args[2] & os.O_TRUNC else ()
    if event == "os.rename":
        return args[:2]
    # A path may be relative to a folder's descriptor, as within `rmtree`. Python 3.10 may give none.
    return args[:1] if event != "os.mkdir" and args[1:] in ((), (-1,), (None,)) else ()


def _listed(path: Path) -> list[str]:
    try:
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]]
    except FileNotFoundError:
        return []
