"""Calls the `on_commit` hooks on a thread of rank 0, so that an upload holds up no step or requeue."""

from __future__ import annotations

import collections
import dataclasses
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from preempt._base import threads
from preempt._base.log import log

_BACKLOG_S = 600.0


@dataclasses.dataclass(frozen=True)
class _Commit:
    folder: Path
    is_milestone: bool
    at: float


class CommitHooks:
    """Any thread may call it. `on_done` is told of each folder that the hooks are through with."""

    def __init__(self, hooks: list[Callable[[Path], Any]], on_done: Callable[[Path], None]) -> None:
        self.hooks, self._on_done = hooks, on_done
        self._queue: collections.deque[_Commit] = collections.deque()
        """The first is the one that the hooks are at."""
        self._lock = threading.Lock()

    def in_use(self) -> list[Path]:
        """The checkpoints that must not be pruned yet."""
        with self._lock:
            return [each.folder for each in self._queue]

    def submit(self, folder: Path, *, is_milestone: bool = False) -> None:
        if not self.hooks:
            return
        with self._lock:
            now, waiting = time.monotonic(), list(self._queue)[1:]
            # Hooks that cannot keep up would fill the disk.
            late = [each for each in waiting if now - each.at > _BACKLOG_S and not each.is_milestone]
            for each in late:
                self._queue.remove(each)
            self._queue.append(_Commit(folder, is_milestone, now))
            if len(self._queue) == 1:
                threads.start("commit", self._run)
        for each in late:
            log.warning("on_commit is slower than the saves, so it passes over %s", each.folder)

    def wait(self, give_up: Callable[[], bool]) -> None:
        while (folders := self.in_use()) and not give_up():
            time.sleep(0.02)
        if folders:
            log.warning("on_commit is not through with %s, and the job cannot wait for it", folders[-1])

    def _run(self) -> None:
        more = True
        while more:
            folder = self.in_use()[0]
            for hook in list(self.hooks):
                try:
                    hook(folder)
                except BaseException:  # The user's code, which may even call sys.exit.
                    log.exception("the on_commit hook failed for %s, and the job goes on", folder)
            self._on_done(folder)
            with self._lock:
                self._queue.popleft()
                more = bool(self._queue)
