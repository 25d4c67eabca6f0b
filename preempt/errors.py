"""The exceptions that the library raises.

There are two families. `PreemptError` and its subclasses report that something is wrong. `Preempted` and
`Aborted` are subclasses of `SystemExit`: they end the process with a chosen exit code, and with no traceback.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from preempt._base.notice import Cause

if TYPE_CHECKING:  # Every Hydra app imports this module through our plug-in, so it must load quickly.
    from preempt._base.outcome import Outcome


class PreemptError(Exception):
    """The base class of the library's errors, such as a bad option or a checkpoint that cannot be loaded.

    The message says what is wrong and how to mend it. A stop is not an error, and raises `Preempted` instead.
    """


class ConfigError(PreemptError, ValueError):
    """An option or an argument has a value that cannot work."""


class CheckpointError(PreemptError):
    """A checkpoint could not be written, read, or fitted to the tracked objects."""


class ChildFailed(PreemptError):
    """A child process that was given to `guard.watch` has died."""


class Preempted(SystemExit):
    """Ends the script after a stop. Every rank gets it at the same step, once the checkpoint is saved.

    You normally do not catch it. It is a `SystemExit`, so `except Exception` lets it pass, `finally` clauses
    run, and Python exits with its code and prints no traceback. If you catch it inside the guard's block and
    go on, the guard raises it again.

    Attributes:
        code: The exit code. It is 75 if the job should run again, 130 after Ctrl-C, and 143 if the job was
            cancelled or stopped for good. It is 1 if the job has used up `max_requeues`, or keeps making no
            progress.
        step: The number of steps done.
        checkpoint: The folder of the newest checkpoint, or None if the guard has saved none.
        cause: What stopped the job. It is a string enum that equals "warning", "deadline", "terminated",
            "interrupted" or "requested".

    Example:
        ::

            try:
                with preempt.Guard() as guard:
                    train(guard)
            except preempt.Preempted as stop:
                print(f"stopped after step {stop.step}: {stop.cause}")
                raise
    """

    def __init__(self, code: int, step: int, checkpoint: Path | None, cause: Cause) -> None:
        super().__init__(code)
        self.step = step
        self.checkpoint = checkpoint
        self.cause = cause

    def __reduce__(self) -> tuple[type[Preempted], tuple[object, ...]]:
        """Support pickle, which would otherwise call the constructor with the code alone."""
        return type(self), (self.code, self.step, self.checkpoint, self.cause)

    def __str__(self) -> str:
        return f"stopped after step {self.step} ({self.cause}); exit code {self.code}"


def preempted_from(outcome: Outcome, step: int, cause: Cause) -> Preempted:
    """Return the `Preempted` that has the exit code and the checkpoint of `outcome`."""
    checkpoint = outcome.progress.checkpoint
    return Preempted(outcome.code, step, Path(checkpoint) if checkpoint else None, cause)


class Aborted(SystemExit):
    """Ends a rank because of a failure elsewhere, such as on another rank.

    That failure is in the log already. A traceback from this rank would only hide it.
    """

    def __init__(self, code: int, reason: str) -> None:
        super().__init__(code)
        self.reason = reason

    def __reduce__(self) -> tuple[type[Aborted], tuple[object, ...]]:
        """Support pickle, which would otherwise call the constructor with the code alone."""
        return type(self), (self.code, self.reason)

    def __str__(self) -> str:
        return self.reason
