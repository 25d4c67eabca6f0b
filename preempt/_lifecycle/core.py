"""The lifecycle itself. `Guard` and the adapters supply its safe points and what to save."""

from __future__ import annotations

import contextlib
import importlib
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from preempt._exact.progress import Progress
from preempt._lifecycle import decision, stacks
from preempt._lifecycle.attempt import Attempt, on_open
from preempt._lifecycle.catcher import Catcher, describe_owners
from preempt._lifecycle.children import Children
from preempt._lifecycle.deadline import Deadline
from preempt._lifecycle.ending import Ending
from preempt._lifecycle.faults import Faults
from preempt._lifecycle.saver import Saver
from preempt._lifecycle.stop import Stop
from preempt._lifecycle.team import Folder, Team
from preempt._lifecycle.watchdog import Watchdog
from preempt._log import log
from preempt._run.requests import Mailbox
from preempt.checkpoint.manager import CheckpointManager
from preempt.checkpoint.state import Tracked
from preempt.config import DRILL_ENV, Config
from preempt.errors import CheckpointError, Preempted, PreemptError
from preempt.notice import FailureKind, Notice
from preempt.signals._registry import registry
from preempt.signals._workers import shielding
from preempt.sync import group
from preempt.sync.agreement import share
from preempt.sync.event_log import WaitAborted
from preempt.sync.gate import NEVER, Gate
from preempt.sync.peers import OutOfStep

if TYPE_CHECKING:
    from preempt.checkpoint.manager import Restored

_open_in: dict[int, Lifecycle] = {}
"""By pid, since a forked child may have a guard of its own."""


class Lifecycle:
    """One guard's life on one rank, from `open` to `close`. Its methods are for the training thread."""

    def __init__(self, config: Config, gate: Gate, hooks: list[Callable[[Path], Any]]) -> None:
        self.attempt = attempt = Attempt(config, gate)
        self.gate = gate
        self.hooks = hooks
        self.progress = Progress(self, exact=config.exact)
        self.tell_batch: Callable[[str, Any], None] = lambda _name, _batch: None
        self.folder = Folder(attempt)
        self.on_step: Callable[[], None] | None = None
        """If set, called at every step, before its safe point."""
        self.extra_state: Callable[[], Any] | None = None
        """For the drill: the state that an adapter saves by itself."""
        self.saver: Saver | None = None
        self._catcher = Catcher(config.signal, gate.close, attempt.notify, lambda: self._faults.abort())
        self.children = Children(self._catcher.signals, self._catcher.last_seen)
        self._faults: Faults = Faults(attempt, self._catcher, self.children)
        self._watchdog = Watchdog(attempt, self._catcher, self._faults)
        self._deadline: Deadline | None = None
        self._undo = contextlib.ExitStack()
        self._pid = os.getpid()
        self.stop: Stop | None = None
        self.saves_itself = self._warned_of_save = False
        self._error: PreemptError | None = None
        """Raised at a safe point. Training that it cut short has not finished, even if it was caught."""

    @property
    def steps(self) -> int:
        return self.gate.steps

    @property
    def finished(self) -> bool:
        if self.saver is None:
            return self.folder.plan().finished_at is not None
        return self.attempt.finished

    def on_batch(self, name: str, batch: Any) -> None:
        self.tell_batch(name, batch)

    # The start.

    def open(self) -> None:
        """Take the signals and start the timers. Collective if the process group is up."""
        attempt = self.attempt
        if _open_in.setdefault(self._pid, self) is not self:
            raise PreemptError("a guard is open already, and guards do not nest. Leave that one first.")
        try:
            if attempt.managed:
                self._catcher.install()
                self._undo.enter_context(shielding(self._catcher.signals))
                if attempt.channel is not None:
                    attempt.channel.arrive()
                    self._undo.callback(attempt.channel.leave)
            for hook in on_open:
                hook(attempt)
            self._watchdog.start()
            self._place_deadline()
            if os.environ.get(DRILL_ENV):  # The drill plugs in from above, and only when it runs.
                importlib.import_module("preempt._drill.probe").attach(self)
            if group.is_up():
                self._join()
        except BaseException:
            self._release(None)
            raise

    def resume(self, objects: Mapping[str, object], *, implied: bool = False) -> Restored | None:
        """Collective: track `objects`, and load the newest checkpoint into them."""
        if self.saver is not None:
            raise PreemptError(
                "guard.resume() comes once, with all the objects, before the first step, batch or save."
            )
        from preempt._exact.ddp import fix_buckets

        attempt, began, tracked = self.attempt, time.monotonic(), Tracked(objects)
        with self._collectively():
            team = self._join()
            plan = self.folder.plan()
            manager = CheckpointManager(Path(plan.dir), team.save_peers, keep=attempt.config.keep)
            saver = Saver(attempt, manager, tracked, self.progress.state_dict, self.hooks)
            team.peers.gather_and_broadcast("resume()", None, lambda _: None)
            restored = saver.restore()
        if implied and restored is not None and self.hooks:
            raise PreemptError(
                f"{restored.path} holds this run's earlier work, which nothing has loaded. "
                "Call guard.resume() first, and load your files from the folder that it returns."
            )
        fix_buckets(list(objects.values()))
        self.progress.begin([item.obj for item in tracked.items.values()])
        if restored is not None:
            self.progress.load_state_dict(restored.private, resized=restored.world_size != attempt.size)
        saver.take_up(restored, team.run, seconds=time.monotonic() - began)
        self.saver = saver
        self._watchdog.save_is_due, self._watchdog.training = saver.is_due, not attempt.finished
        self._place_deadline()
        self.gate.close()
        return restored

    def ready(self) -> None:
        """Collective the first time: resume, with no objects, if the user has not."""
        if self.saver is None:
            self.resume({}, implied=True)

    def _join(self) -> Team:
        attempt = self.attempt
        if self._faults.team is None:
            self._faults.team = Team(attempt, self.folder, self._faults.begin, self._watchdog.clock)
            if self._faults.team.liveness is not None:
                self._faults.team.liveness.own_failure = self._faults.own_failure
            plan = self.folder.plan()
            attempt.save_s = plan.save_s
            if attempt.rank == 0:
                attempt.mailbox = Mailbox(Path(plan.dir), plan.attempt)
                if attempt.managed:
                    log.info("signals: %s; run folder: %s", describe_owners(attempt.config.signal), plan.dir)
            self._place_deadline()
        return self._faults.team

    def _place_deadline(self) -> None:
        """One process has the timers. Which one is only a guess until the ranks have met."""
        wanted = self.attempt.managed and self.attempt.rank == 0 and not self.attempt.finished
        if wanted and self._deadline is None:
            self._deadline = Deadline(self.attempt, lambda: self._watchdog.step_s, self._too_late)
        elif not wanted and self._deadline is not None:
            self._deadline.stop()
            self._deadline = None

    def _too_late(self) -> None:
        what = "the ranks did not leave the guard" if self.stop else "no safe point came"
        self._faults.report(FailureKind.LATE, f"{what} in time after step {self.gate.steps}")

    # Safe points.

    def stepped(self) -> None:
        """The safe point after a step that the gate has counted, when it has found the gate closed."""
        self._check_running()
        if self.on_step is not None:
            self.on_step()
        every = self.attempt.config.save_every_steps
        due = every is not None and self.gate.steps % every == 0
        self._act(Notice(None, "save_every_steps", periodic=True) if due else None)

    def safe_point(self) -> None:
        """A safe point that is no step."""
        self._check_running()
        if not self.saves_itself:  # Their loop has not been told, so it has not saved.
            self.gate.extra += 1
            if self.gate.steps >= self.gate.limit:
                self._act(None)

    def should_stop(self) -> bool:
        """Like `stepped`, but leaves the saving and the leaving to the caller."""
        if self.stop is not None and self.stop.decided is None:
            return True
        self._check_running()
        self.saves_itself = True
        if self.on_step is not None:
            self.on_step()
        with self._collectively():
            notice = self._verdict(None)
        if notice is not None and notice.cause is not None:
            self._begin_stop(notice)
            self.attempt.self_saved = True
            self.progress.freeze()
        elif notice is not None and self.attempt.mailbox is not None:
            self.attempt.mailbox.answer_saves(
                notice.requests, error="this job saves by itself, with should_stop()"
            )
        self._rearm()
        return self.stop is not None

    def save(self) -> Path:
        """Collective: save now."""
        if self.progress.in_a_step and self.attempt.rank == 0 and not self._warned_of_save:
            self._warned_of_save = True
            log.warning(
                "guard.save() came between a batch and its guard.step(), so a run that resumes from it "
                "misses that step and is not exact. Call save() after step()."
            )
        with self._about_to_save() as saver:
            return saver.save("asked").path

    def save_ahead(self) -> None:
        """Collective: start a background save, so that what follows this safe point is free to drop."""
        with self._about_to_save() as saver:
            if saver.point != self.gate.point:
                saver.save_periodically()

    def anyone(self, topic: str, flag: bool) -> bool:
        """Collective: whether any rank's `flag` is set. A rank that is somewhere else gets named."""
        with self._collectively():
            return bool(
                self._join().peers.gather_and_broadcast(f"{topic} after step {self.gate.steps}", flag, any)
            )

    @contextlib.contextmanager
    def _about_to_save(self) -> Iterator[Saver]:
        if self.stop is not None and self.stop.decided is not None:
            self._raise(self.stop)
        self.ready()
        assert self.saver is not None
        with self._collectively():
            self._join().peers.gather_and_broadcast(
                f"save() after step {self.gate.steps}", None, lambda _: None
            )
            self._watchdog.saved_point = self.gate.point
            yield self.saver

    def _check_running(self) -> None:
        if self.stop is not None:
            self._raise(self.stop)
        self.ready()
        if self.attempt.finished:
            raise PreemptError(
                "this run has finished, so it takes no more steps. Slurm may start a finished job again: "
                "skip training if guard.finished is true."
            )
        if group.rank_and_size()[1] > self.attempt.size:
            raise PreemptError(
                "the process group was made after guard.resume(), so each rank would act by itself. "
                "Call init_process_group first."
            )

    def _verdict(self, scheduled: Notice | None) -> Notice | None:
        registry.reclaim()
        registry.flush()
        if self._faults.fault is not None:
            raise WaitAborted
        if self.saver is not None and self.saver.error is not None:
            raise self.saver.error
        return self._join().agreement.verdict(f"the safe point after step {self.gate.steps}", scheduled)

    def _act(self, scheduled: Notice | None) -> None:
        with self._collectively():
            notice = self._verdict(scheduled)
            if notice is not None:
                self._obey(notice)
        self._rearm()

    def _obey(self, notice: Notice) -> None:
        assert self.saver is not None
        if notice.cause is not None:
            stop = self._begin_stop(notice)
            try:
                self.saver.save("stop", notice)
            except CheckpointError as error:
                # Raising it would let an `except Exception` in the loop train on until the kill.
                self._faults.report(FailureKind.FAILED, f"the save failed: {error}")
                raise WaitAborted from None
            self._raise(stop)
        if notice.periodic:
            self.saver.save_periodically()
            return
        # A stop that comes during this save need not wait for another step and another save.
        saved = self.saver.save_on_request(notice)
        if saved and (late := share(self._join().peers, "the end of a save", self.attempt.notice)):
            self._raise(self._begin_stop(late))

    def _rearm(self) -> None:
        every = None if self.saves_itself else self.attempt.config.save_every_steps
        self.gate.reopen((self.gate.steps // every + 1) * every if every else NEVER, self._is_busy)

    def _is_busy(self) -> bool:
        registry.flush()
        failing = self._faults.fault is not None or (self.saver is not None and self.saver.error is not None)
        return bool(failing or self.stop or self.on_step or self._join().agreement.busy)

    # The end.

    def _begin_stop(self, notice: Notice) -> Stop:
        self._watchdog.training = False
        self.stop = Stop(self.attempt, self._join(), notice)
        self.gate.close()
        return self.stop

    def _raise(self, stop: Stop) -> NoReturn:
        self.gate.steps = stop.step  # A step after a swallowed stop does not count.
        with self._collectively():
            raise stop.exception(stop.decide())

    def finish(self) -> None:
        """Collective: the final save and the finished mark."""
        if self.stop is not None:
            self._raise(self.stop)
        if self._error is not None:
            raise self._error
        attempt = self.attempt
        if self.saver is None and self._faults.team is not None and self._faults.team.group_destroyed:
            attempt.finished = True  # Nothing was restored, so there is nothing to mark.
        if attempt.finished:
            return
        self.ready()
        if attempt.finished:
            return
        team, self._watchdog.training = self._join(), False
        assert self.saver is not None
        with self._collectively():
            self._faults.check_children()
            if self._faults.fault is not None:
                raise WaitAborted
            destroyed = team.group_destroyed
            if team.can_meet:
                destroyed = team.peers.gather_and_broadcast(
                    f"the end of training, after step {self.gate.steps}", destroyed, any
                )
            if destroyed:
                self.saver.wait()
            else:
                self.saver.save("final")
        attempt.finished = True
        self.gate.close()
        self._place_deadline()
        if team.run is not None:
            team.run.mark_finished(self.gate.steps)
            if notice := attempt.notice:
                log.info("training has finished, so %s stops nothing here", notice.what)
            if destroyed:
                log.warning(
                    "the process group was destroyed before the guard ended, so step %d is marked finished "
                    "but not saved. To save it, call guard.finish() first.",
                    self.gate.steps,
                )

    def close(self, error: BaseException | None) -> BaseException | None:
        """Collective: leave the block, over `error` if there is one. Returns what to raise."""
        if os.getpid() != self._pid:
            return error
        self._faults.leaving = True
        ending = None
        try:
            try:
                ending, error = self._leave(error)
            except WaitAborted:
                error = None
            except BaseException as raised:
                error = raised
            if ending is None and (self._faults.team or self._faults.fault or self.attempt.stops):
                error = self._faults.leave(error)
                ending = self._faults.ending()
        finally:
            self._release(ending)
        return error

    def _leave(self, error: BaseException | None) -> tuple[Ending | None, BaseException | None]:
        attempt = self.attempt
        registry.flush()
        if self._faults.fault is not None:
            return None, error
        if self.stop is not None and (error is None or isinstance(error, SystemExit)):
            ending = self.stop.leave()
            self._catcher.run_displaced()
            if isinstance(error, Preempted):
                error.code = ending.code  # A scancel may have come in between.
                return ending, error
            return ending, self.stop.exception(ending)
        # sys.exit(0) ends training, unless a signal handler called it in the middle of a step.
        clean = isinstance(error, SystemExit) and not error.code and attempt.managed
        if error is not None and (not clean or stacks.came_from_a_handler(error)):
            return None, error
        self.finish()
        done = Ending(decision.Case(None), attempt.progress(), 0, "finished")
        ending = self._join().part("the exit", lambda: attempt.settle(lambda: done))
        self._catcher.run_displaced()
        return ending, error

    def _release(self, ending: Ending | None) -> None:
        attempt, team = self.attempt, self._faults.team
        try:
            self._watchdog.stop()
            if self._deadline is not None:
                self._deadline.stop()
            if self.saver is not None:
                self.saver.close(patience_s=1.0 if attempt.size > 1 else attempt.config.peer_timeout_s)
            self.progress.close()
            if ending is not None:
                attempt.publish(ending)
            if ending is not None and ending.code != 0:
                self.children.end_at_exit()
            if ending is not None and ending.code == decision.AGAIN and team and team.run:
                team.run.expect_return()
            if team is not None:
                team.close()
        finally:
            self._undo.close()
            restartable = attempt.job is not None or attempt.channel is not None
            self._catcher.uninstall(
                absorb=ending is not None and self._expects_sigterm(ending),
                carry=restartable and ending is not None and ending.code == 0,
            )
            self._faults.close()
            self.gate.close()
            del _open_in[self._pid]

    def _expects_sigterm(self, ending: Ending) -> bool:
        """Whether a SIGTERM is on its way that would only replace the true exit code."""
        if ending.comes_back or (self.attempt.job is not None and signal.SIGTERM in self._catcher.last_seen):
            return True
        launched = "TORCHELASTIC_RUN_ID" in os.environ or multiprocessing.parent_process() is not None
        return launched and ending.code != 0 and self.attempt.size > 1

    @contextlib.contextmanager
    def _collectively(self) -> Iterator[None]:
        """Around anything that waits for other ranks: a fault ends the wait, and raises what it calls for."""
        try:
            yield
        except WaitAborted:
            raise self._faults.error() from None
        except PreemptError as error:
            if isinstance(error, OutOfStep) or (self.saver is not None and error is self.saver.error):
                self._error = error
            raise
