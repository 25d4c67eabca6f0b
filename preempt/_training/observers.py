"""Lets adapters, trackers and tools follow what happens in an attempt."""

from __future__ import annotations

from typing import Any

from preempt._base.outcome import Outcome


class Observer:
    """Is told of the events on one rank.

    Derive from this class, override the methods that you need, and pass the object to `Attempt.observe`.
    The methods run on the training thread, unless their docstrings say otherwise.
    """

    every_step = False
    """Whether to call `on_batch` and `on_step`. The gate then stays closed, which makes each step slower."""

    def on_open(self) -> None:
        """The guard is being entered. The ranks have not met yet."""

    def on_resumed(self) -> None:
        """The newest checkpoint is loaded, or the run has none."""

    def on_epoch_start(self) -> None:
        """An epoch begins. In a script with no loop over epochs, each pass over the batches counts as one."""

    def on_batch(self, name: str, batch: Any) -> None:
        """The loader called `name` is about to give this batch to the script."""

    def on_step(self) -> None:
        """A step is counted, and its safe point comes next."""

    def on_saved(self) -> None:
        """A checkpoint is committed. After a background save, this runs on the thread of that save."""

    def on_stop(self) -> bool:
        """A stop is agreed and saved. Return whether the job may be requeued."""
        return True

    def before_requeue(self) -> None:
        """The script has left the guard's block after a stop. Slurm is asked for the requeue next."""

    def on_own_failure(self) -> None:
        """The job has failed, and its first failure was on this rank. `on_exit` is called next."""

    def on_exit(self, outcome: Outcome, *, forced: bool) -> None:
        """The outcome is final. If `forced`, this runs on a thread, and the process ends right after."""


of_every_attempt: list[Observer] = []
"""Observers that each new attempt in this process gets.

A launcher adds its observer here, because the script makes the guards and the launcher never sees them.
"""
