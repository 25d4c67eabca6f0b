"""What the library raises."""

from __future__ import annotations

from pathlib import Path

from preempt._base.notice import Cause


class PreemptError(Exception):
    """Base of the library's errors."""


class ConfigError(PreemptError, ValueError):
    """An option or argument that cannot work."""


class CheckpointError(PreemptError):
    """A checkpoint could not be written, read, or fitted to the tracked objects."""


class ChildFailed(PreemptError):
    """A child process that the guard watches has died."""


class Preempted(SystemExit):
    """Raised on every rank at the agreed safe point, once the checkpoint is committed.

    It is a `SystemExit`, so `except Exception` lets it pass and Python prints no traceback.

    Attributes:
        code: The exit code: 75 for "run me again", 130, 143, or 1 at a requeue cap.
        step: The number of steps done.
        checkpoint: The newest committed checkpoint, if there is one.
        cause: What stopped the job, as a string enum.
    """

    def __init__(self, code: int, step: int, checkpoint: Path | None, cause: Cause) -> None:
        super().__init__(code)
        self.step = step
        self.checkpoint = checkpoint
        self.cause = cause

    def __reduce__(self) -> tuple[type[Preempted], tuple[object, ...]]:
        return type(self), (self.code, self.step, self.checkpoint, self.cause)

    def __str__(self) -> str:
        return f"stopped after step {self.step} ({self.cause}); exit code {self.code}"


class Aborted(SystemExit):
    """Ends a rank, without a traceback, over a failure that lies elsewhere and was logged already."""

    def __init__(self, code: int, reason: str) -> None:
        super().__init__(code)
        self.reason = reason

    def __reduce__(self) -> tuple[type[Aborted], tuple[object, ...]]:
        return type(self), (self.code, self.reason)

    def __str__(self) -> str:
        return self.reason
