"""The thread that does a rank's regular work on the disk.

It keeps the lock of the run's folder fresh, reads the requests of `preempt save` and `preempt stop`, and asks
for periodic saves. If no socket reaches the supervisor, it also reads the signals that the supervisor has
left in a folder. This is not done by the watchdog's thread, which must keep running when the disk hangs.
"""

from __future__ import annotations

from preempt._base.notice import Notice
from preempt._base.threads import Ticker
from preempt._base.waits import waits
from preempt._run.folder import RunFolder
from preempt._run.run import Run
from preempt._training.phases import Phase
from preempt._training.saver import Saver
from preempt._training.signal_handlers import SignalHandlers
from preempt._training.state import AttemptState
from preempt._training.timing import Throttle

_TICK_S = 0.1
_READ_REQUESTS_EVERY_S = 0.5
_RANK_0_READS_SIGNALS_EVERY_S = 0.25


class Chores:
    """The work of the thread `chores`."""

    def __init__(self, state: AttemptState, folder: RunFolder, signals: SignalHandlers, saver: Saver) -> None:
        self._state = state
        self._folder = folder
        self._signals = signals
        self._saver = saver
        self._signals_throttle = Throttle()
        self._lock_throttle = Throttle()
        self._requests_throttle = Throttle()

    def start(self) -> Ticker:
        """Start the thread, and return the object that stops it."""
        return Ticker("chores", _TICK_S, self._tick)

    def _tick(self) -> None:
        state = self._state
        held_run = self._folder.held  # Only rank 0 holds the run's folder.
        self._read_signals_from_the_disk()
        if held_run is not None or state.is_independent:
            self._ask_for_a_due_save()
        if held_run is not None and state.phase is not Phase.ENTERED:
            self._look_after_folder(held_run)

    def _read_signals_from_the_disk(self) -> None:
        """Take the signals of a supervisor that no socket reaches. The watchdog reads those of any other."""
        state = self._state
        if state.channel is None or state.channel.is_local:
            return
        # A notice on one rank stops all of them, so only rank 0 looks often. Each other rank looks once in as
        # many seconds as there are ranks. Together they then use the shared disk about once a second.
        interval_s = _RANK_0_READS_SIGNALS_EVERY_S if state.rank == 0 else state.size
        if self._signals_throttle.is_due(interval_s):
            self._signals.take_forwarded_signals()

    def _ask_for_a_due_save(self) -> None:
        if self._state.phase is Phase.RUNNING and self._saver.take_due_save():
            self._state.notify(Notice(None, "save_every_s", periodic=True))

    def _look_after_folder(self, held_run: Run) -> None:
        """Show other jobs that the folder is in use, and turn the requests of commands into notices."""
        if self._lock_throttle.is_due(waits.lock_beat_s):
            held_run.beat(self._state.gate.steps)
        if self._requests_throttle.is_due(_READ_REQUESTS_EVERY_S):
            for notice in held_run.mailbox.collect():
                self._state.notify(notice)
