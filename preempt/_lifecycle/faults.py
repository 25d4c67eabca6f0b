"""The way out when there can be no agreed stop: every rank ends, promptly, with the true reason."""

from __future__ import annotations

import contextlib
import dataclasses
import multiprocessing
import os
import sys
import threading
import time
from typing import NoReturn

from preempt import _threads
from preempt._lifecycle import decision, stacks
from preempt._lifecycle.attempt import Attempt
from preempt._lifecycle.catcher import Catcher
from preempt._lifecycle.children import Children
from preempt._lifecycle.ending import Ending
from preempt._lifecycle.team import Team
from preempt._log import log
from preempt._waits import waits
from preempt.errors import Aborted, PreemptError
from preempt.notice import Failure, FailureKind, merge
from preempt.signals._registry import registry
from preempt.sync import group

_ASKING_SLURM_S = 80.0  # All its timeouts and retries together.


class Faults:
    def __init__(self, attempt: Attempt, catcher: Catcher, children: Children) -> None:
        self._attempt = attempt
        self._catcher = catcher
        self._children = children
        self.team: Team | None = None
        self.fault: Failure | None = None
        self.leaving = False
        """The training thread is on its way out, so nothing more is raised into it."""
        self._fault_at = 0.0
        self._first = threading.Lock()
        self._ending: Ending | None = None
        self._settled = threading.Event()
        self._left = threading.Event()
        self._child_died: str | None = None
        self._raised_here = False
        self._threads: list[threading.Thread] = []

    def report(self, trouble: FailureKind, text: str) -> None:
        """End the job over something seen on this rank. Any thread; returns once the fault is known."""
        registry.flush()
        fault = Failure(trouble, text, self._attempt.rank, self._attempt.notice)
        if self.team is None or self.team.event_log is None or self.team.liveness is None:
            self.begin(fault)
        elif trouble in (FailureKind.HUNG, FailureKind.LATE):
            self.team.liveness.investigate(fault)
        else:
            self.team.event_log.report(fault, 0.3 if trouble is FailureKind.ABORTED else 1.5)

    def check_children(self) -> None:
        if self.fault is None and (deaths := self._children.deaths()):
            self._child_died = f"{self._me()} failed: {deaths}"
            self.report(FailureKind.FAILED, self._child_died)

    def own_failure(self) -> str | None:
        """The error over which this rank has left its group: a `finally` does that before we hear of it."""
        if self.team is None or not self.team.group_destroyed or (error := stacks.error_in_flight()) is None:
            return None
        return f"{self._me()} failed: {stacks.summary(error)}"

    def abort(self) -> None:
        """A second Ctrl-C."""
        _threads.start("abort", self._abort)

    def begin(self, fault: Failure) -> None:
        """The job's first fault is known. Any thread; does not block."""
        if self._first.acquire(blocking=False):
            self.fault, self._fault_at = fault, time.monotonic()
            self._attempt.gate.close()
            self._threads = [_threads.start("fault", lambda: self._see_out(fault))]
            if self._attempt.managed:
                self._threads.append(_threads.start("last-resort", lambda: self._last_resort(fault)))

    def error(self) -> BaseException:
        """What the training thread raises over the fault. Waits until the ending is settled."""
        self.leaving = True
        ending = self.ending()
        if ending.code == decision.FAILED and ending.detail == self._child_died:
            return PreemptError(ending.detail)
        return Aborted(ending.code, ending.detail)

    def ending(self) -> Ending:
        self._settled.wait()  # `_last_resort` bounds this.
        assert self._ending is not None
        return self._ending

    def leave(self, error: BaseException | None) -> BaseException:
        """The block is left over `error`, or over a fault. Returns what leaves it in the end."""
        self.leaving = True
        self.check_children()
        ours = error is None or isinstance(error, Aborted) or str(error) == self._child_died
        # Before the ranks have met, a peer that raised cannot be told from one that vanished.
        broken = self.team is not None and self._attempt.size > 1 and group.is_broken_collective(error)
        self._raised_here = not ours and not broken
        if self.fault is None and error is not None:
            trouble, text = FailureKind.FAILED, f"{self._me()} failed: {stacks.summary(error)}"
            if broken:
                # With a link, a roll call tells a vanished rank from a hung one.
                trouble = (
                    FailureKind.HUNG if self.team is not None and self.team.event_log else FailureKind.LOST
                )
                text = f"a collective failed on {self._me()}: {stacks.summary(error)}"
            self.report(trouble, text)
            self.begin(Failure(trouble, text))  # In case the ranks had parted already.
        ending = self.ending()
        if error is not None and self._raised_here and ending.detail != self._child_died:
            if ending.code == decision.FAILED or not self._attempt.managed:
                return error
            if not isinstance(error, SystemExit):
                log.error("%s failed while the job was stopping", self._me(), exc_info=error)
        elif self._attempt.size > 1:
            time.sleep(max(self._fault_at + waits.head_start_s - time.monotonic(), 0))
        return error if error is not None and ours else self.error()

    def close(self) -> None:
        """The guard has cleaned up."""
        self._left.set()
        for thread in self._threads:
            _threads.join(thread)

    def _see_out(self, fault: Failure) -> None:
        attempt = self._attempt
        try:
            if fault.trouble in (FailureKind.HUNG, FailureKind.LATE):
                log.error("%s is at:\n%s", self._me(), stacks.dump())
            if fault.trouble is FailureKind.ABORTED:
                self._abort()
            # A failure comes with what its rank knew. What a launcher sends after it is no preemption.
            notice = (
                fault.notice if fault.trouble is FailureKind.FAILED else merge([fault.notice, attempt.notice])
            )
            ending = attempt.settle(lambda: attempt.conclude(notice, fault))
            # The ending of a stop may have been settled just before the fault, and names none.
            self._ending = ending = dataclasses.replace(ending, detail=ending.detail or fault.text)
        except BaseException:
            log.exception("%s; and then the guard itself failed", fault.text)
            _exit(decision.FAILED)
        if (
            not (ending.detail.startswith(self._me()) and self._raised_here)
            and ending.detail != self._child_died
        ):
            log.error("%s%s", ending.detail, f" [seen by rank {attempt.rank}]" if attempt.size > 1 else "")
        self._settled.set()
        if attempt.managed or self._child_died:  # Else a handler of the user's may be at work.
            self._hurry(ending)

    def _hurry(self, ending: Ending) -> None:
        if self._left.wait(0 if self._child_died else waits.head_start_s):
            return
        self._catcher.interrupt(lambda: None if self._is_on_its_way_out() else self.error())
        if self._left.wait(waits.forced_exit_s - waits.head_start_s):
            return
        # Nobody waits for a lone rank, so once it has left its loop its teardown may take a while.
        if self._attempt.size == 1 and self.leaving and self._left.wait(self._attempt.config.peer_timeout_s):
            return
        if self._child_died == ending.detail:
            log.error("%s", ending.detail)
        elif error := stacks.error_in_flight():
            log.error("%s was still handling an error", self._me(), exc_info=error)
        self._die(ending)

    def _is_on_its_way_out(self) -> bool:
        """On the training thread: whether raising there now would only cut the user's teardown short."""
        return bool(self.leaving or self.own_failure()) or group.is_broken_collective(sys.exc_info()[1])

    def _last_resort(self, fault: Failure) -> None:
        """The way out writes to the shared disk, which may be the very thing that hangs."""
        if not self._left.wait(_ASKING_SLURM_S + self._attempt.config.peer_timeout_s):
            _exit(decision.FAILED if fault.trouble is FailureKind.FAILED else decision.AGAIN)

    def _abort(self) -> NoReturn:
        threading.Timer(1.0, os._exit, [decision.INTERRUPTED]).start()  # Should the disk hang.
        if self.fault is None:
            self.report(FailureKind.ABORTED, "a second Ctrl-C")
        attempt, fault = self._attempt, Failure(FailureKind.ABORTED, "a second Ctrl-C")
        ending = attempt.conclude(attempt.notice, fault)
        if attempt.rank == 0 and not attempt.settling:
            attempt.settle(lambda: ending)
            time.sleep(0.1 if attempt.size > 1 else 0)  # The others have yet to read it from our store.
        self._die(ending)

    def _die(self, ending: Ending) -> NoReturn:
        try:
            self._attempt.publish(ending, hard=True)
            for child in multiprocessing.active_children():
                if child.daemon:
                    child.terminate()
            self._children.end()
        finally:
            _exit(ending.code)

    def _me(self) -> str:
        return f"rank {self._attempt.rank} ({self._attempt.host})"


def _exit(code: int) -> NoReturn:
    threading.Timer(0.5, os._exit, [code]).start()  # The stuck thread may hold a stream's lock.
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(code)
