"""The functions that the user has given to `guard.on_checkpoint` and `guard.on_commit`.

The `on_checkpoint` hooks are part of a save, and the checkpoint manager calls them. The `on_commit` hooks
usually upload a checkpoint, which can take minutes. So they run on a thread, where they hold up neither a
step nor a requeue.
"""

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
from preempt._run.folder import RunFolder

Hook = Callable[[Path], Any]

_LONGEST_BACKLOG_S = 600.0
"""A checkpoint that has waited this long for the `on_commit` hooks is skipped when a newer one comes."""


@dataclasses.dataclass(frozen=True)
class SaveHooks:
    """The user's hooks. The guard may add more to these lists at any time."""

    before_commit: list[Hook] = dataclasses.field(default_factory=list)
    after_commit: list[Hook] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class _QueuedCheckpoint:
    path: Path
    is_milestone: bool
    """A milestone is never skipped."""
    queued_at: float


class CommitHookRunner:
    """Calls the `on_commit` hooks for one checkpoint after another, on a thread. Any thread may call it."""

    def __init__(self, hooks: list[Hook], folder: RunFolder) -> None:
        self.hooks = hooks
        self._folder = folder
        self._queue: collections.deque[_QueuedCheckpoint] = collections.deque()
        """The hooks are working on the first one. The thread runs only while the queue is not empty."""
        self._lock = threading.Lock()

    def in_use(self) -> list[Path]:
        """Return the checkpoints that the hooks still need, and that must not be pruned yet."""
        with self._lock:
            return [queued.path for queued in self._queue]

    def submit(self, path: Path, *, is_milestone: bool = False) -> None:
        """Have the hooks called with this checkpoint. This does not wait for them."""
        if not self.hooks:
            return
        with self._lock:
            now = time.monotonic()
            skipped = self._drop_backlog(now)
            self._queue.append(_QueuedCheckpoint(path, is_milestone, now))
            if len(self._queue) == 1:
                threads.start("commit", self._run)
        for queued in skipped:
            log.warning(
                "the on_commit hooks are slower than the saves, so they are not called for %s. To have them "
                "called for every checkpoint, save less often.",
                queued.path,
            )

    def _drop_backlog(self, now: float) -> list[_QueuedCheckpoint]:
        """Remove and return the checkpoints that have waited too long. Otherwise they would fill the disk."""
        dropped = []
        for queued in list(self._queue)[1:]:
            if now - queued.queued_at > _LONGEST_BACKLOG_S and not queued.is_milestone:
                self._queue.remove(queued)
                dropped.append(queued)
        return dropped

    def wait(self, must_give_up: Callable[[], bool]) -> None:
        """Wait until the hooks are done with all checkpoints, or until `must_give_up()` is true."""
        while paths := self.in_use():
            if must_give_up():
                log.warning("on_commit is not through with %s, and the job cannot wait for it", paths[-1])
                return
            time.sleep(0.02)

    def _run(self) -> None:
        while True:
            path = self.in_use()[0]
            for hook in list(self.hooks):
                try:
                    hook(path)
                except BaseException:  # This is the user's code, which may even call `sys.exit`.
                    log.exception("the on_commit hook failed for %s, and the job goes on", path)
            # The next attempt repeats the hooks for each checkpoint that lacks this entry.
            self._folder.record("on_commit", checkpoint=path.name)
            with self._lock:
                self._queue.popleft()
                if not self._queue:
                    return
