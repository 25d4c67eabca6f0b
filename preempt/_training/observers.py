"""How adapters and tools follow an attempt."""

from __future__ import annotations

from typing import Any

from preempt._base.outcome import Outcome


class Observer:
    """Is told of one rank's events. Override what you need."""

    every_step = False
    """Whether to call `on_batch` and `on_step`. The gate then stays closed, which makes each step slower."""

    def on_open(self) -> None: ...

    def on_resumed(self) -> None: ...

    def on_epoch_start(self) -> None:
        """An epoch begins. In a script with no loop over epochs, each pass over the batches counts as one."""

    def on_batch(self, name: str, batch: Any) -> None: ...

    def on_step(self) -> None:
        """A step is counted, and its safe point comes next."""

    def on_saved(self) -> None:
        """A checkpoint is committed. After a background save, this runs on its thread."""

    def on_stop(self) -> bool:
        """A stop is agreed and saved. Returns whether the job may be requeued."""
        return True

    def before_requeue(self) -> None:
        """The script has left the guard's block after a stop. Slurm is asked for the requeue next."""

    def on_own_failure(self) -> None:
        """The job's first failure is this rank's."""

    def on_exit(self, outcome: Outcome, *, forced: bool) -> None:
        """The outcome is final. If `forced`, this runs on a thread, and the process ends right after."""


of_every_attempt: list[Observer] = []
"""For launchers, which do not make the guards of their process."""
