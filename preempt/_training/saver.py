"""Loads and saves an attempt's checkpoints, in the foreground or behind training.

`CheckpointManager` reads and writes the files. This module decides what goes into a checkpoint, what follows
when a save succeeds or fails, and when a periodic save is due.

Each save has a *kind*, which goes in the run's record:

- `stop`: the ranks have agreed to stop.
- `final`: training has finished.
- `asked`: `guard.save()`, a signal or `preempt save` has asked for it.
- `periodic`: nobody waits for it, so it is written in the background, and training goes on if it fails.

Only one save runs at a time. Each use of the manager first waits for the background save, if there is one.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

from preempt._base.log import listed, log, size_text
from preempt._base.notice import Notice
from preempt._checkpoint.disk.manifest import FINAL, MILESTONE
from preempt._checkpoint.manager import CheckpointManager, Restored, Saved
from preempt._checkpoint.tracking.deepspeed_engine import waiting_for_deepspeed
from preempt._checkpoint.tracking.tracked import Tracked
from preempt._job.state import identity
from preempt._ranks.gate import NEVER
from preempt._run import lock
from preempt._run.folder import RunFolder
from preempt._script.script import Script
from preempt._training.coordinator import RankCoordinator
from preempt._training.hooks import CommitHookRunner, SaveHooks
from preempt._training.reporting import OutcomeReporter, SavedWork
from preempt._training.save_schedule import SaveSchedule
from preempt._training.state import AttemptState
from preempt.errors import CheckpointError

INDEPENDENT_RANKS_KEY = "independent_ranks"
"""In the `info` of a manifest: the world size, if the ranks are independent."""

_MOST_FAILURES = 3
"""Training ends when this many periodic saves in a row have failed."""


class _OwnSaveRequest(NamedTuple):
    """The moment at which a save became due in a script that saves by itself."""

    step: int
    at: float


class Saver:
    """The loads and saves of one attempt.

    `load_newest` and `continue_from` come first. The methods that load or save are collective, and only the
    training thread calls them.
    """

    tracked: Tracked
    """The objects that each checkpoint holds. `load_newest` sets this, and the two attributes below."""
    _manager: CheckpointManager
    _loop_state: Callable[..., Any]
    """Returns the position of the guard's loops, and the state of the random generators."""

    def __init__(
        self,
        state: AttemptState,
        folder: RunFolder,
        script: Script,
        hooks: SaveHooks,
        coordinator: RankCoordinator,
        saved_work: SavedWork,
        reporter: OutcomeReporter,
    ) -> None:
        self._state = state
        self._folder = folder
        self._script = script
        self._coordinator = coordinator
        self._reporter = reporter
        self.saved_work = saved_work
        self.job_start = identity.this_start(state.job)
        """Which start of which job this is. A final checkpoint notes that."""
        self.is_busy = False
        """Whether the training thread is loading or saving, or is waiting for a background save."""
        self.error: CheckpointError | None = None
        """Set once training must not go on, because saves keep failing or the folder's lock is lost."""
        self.save_may_stay = False
        """Whether the save under way may never be pruned, because it is final, asked for, or a milestone."""

        self._lock: lock.Lock | None = None
        """The lock of the run's folder. Only rank 0 has it."""
        self._has_lost_the_lock = False
        self._has_final_checkpoint = False
        """Whether the checkpoint with which this job's training ends has been saved or loaded."""
        self._last_saved_point: int | None = None
        """The safe point at which the latest save began."""
        self._has_warned_of_slow_save = False

        self._schedule = SaveSchedule(state.config)
        self._background_save: Future[None] | None = None
        """Is done when the background save has ended and we have dealt with its result."""
        self._failures_in_a_row = 0
        self._last_success_at = time.monotonic()

        self._checkpoint_hooks = hooks.before_commit
        self._commit_hooks = CommitHookRunner(hooks.after_commit, folder)
        self._unfinished_commit_hooks: list[str] = []
        """The names of the checkpoints for which an earlier attempt's `on_commit` hooks were cut short."""

        self._own_save_request: _OwnSaveRequest | None = None
        self._script_has_read_save_due = False

    # Loading.

    def load_newest(self, tracked: Tracked, loop_state: Callable[..., Any]) -> Restored | None:
        """Load the newest good checkpoint into `tracked`, and return it. Return None if there is none."""
        state = self._state
        run = self._folder.info()
        self.tracked = tracked
        self._loop_state = loop_state
        checkpoints_folder = Path(run.dir)
        if state.is_independent:
            checkpoints_folder /= f"rank-{state.rank}"
            checkpoints_folder.mkdir(parents=True, exist_ok=True)
        if state.rank == 0:
            self._lock = lock.held(Path(run.dir))
            self._lock.on_loss(self._on_lost_lock)
        self.saved_work.on_loading(tracked, self._lock, run.save_s)
        self._manager = CheckpointManager(
            checkpoints_folder,
            self._coordinator.save_peers,
            keep=state.config.keep,
            check_owner=self._check_lock,
            in_use=self._commit_hooks.in_use,
        )
        with self._using_manager():
            return self._manager.restore(
                tracked, pickled=self._script.given.pickled, may_start_over=run.finished_at is not None
            )

    def continue_from(self, restored: Restored | None, least_step: int, *, is_finished: bool) -> int:
        """Set the step count to that of `restored`, but at least to `least_step`. Return that step."""
        run = self._folder.info()
        gate = self._state.gate
        if restored is not None:
            self._has_final_checkpoint = is_finished
        self.saved_work.on_resumed(restored, least_step)
        first_step = self.saved_work.first_step
        # We add, because a script that never calls `resume()` has counted its first step already.
        gate.set_steps(gate.steps + first_step)
        self._schedule.start(gate.steps, run.save_cost_s, run.save_s)
        if self._state.rank == 0:
            self._unfinished_commit_hooks = run.awaiting_hooks
        return first_step

    def load_again(self, names: Collection[str]) -> None:
        """Load some of the tracked objects once more. This comes before the first save of the attempt."""
        checkpoint = self.saved_work.checkpoint
        assert checkpoint is not None
        with self._using_manager():
            self._manager.load_again(checkpoint, self.tracked.only(names))

    # Saves in the foreground.

    def save(self, kind: str, notice: Notice | None = None) -> Saved:
        """Save now, and return when the checkpoint is committed. `notice` is the stop that asks for it."""
        time_left_s = math.inf
        if notice is not None:
            time_left_s = notice.at + self._state.config.lead_s - time.time()
        with self._using_manager(), self._collecting_contents(kind) as contents:
            saved = self._manager.save(self.tracked, **contents, within_s=time_left_s)
        self._on_committed(saved, kind, notice)
        return saved

    def save_on_request(self, notice: Notice) -> bool:
        """Save for a signal or a command, and return whether that worked. Training goes on either way."""
        try:
            path = self.save("asked").path
            # A command prints the path, so that folder must stay. After a signal, nobody learns the path.
            if notice.requests:
                self.keep(path, "preempt save")
        except CheckpointError as error:
            if self._state.rank == 0:
                log.warning("the save for %s failed, and training goes on: %s", notice.what, error)
            self._folder.answer_saves(notice, step=self._state.gate.steps, error=str(error))
            return False
        self._folder.answer_saves(notice, step=self._state.gate.steps, checkpoint=str(path))
        return True

    def save_at_the_end(self, kind: str) -> str | None:
        """Save after the last step. Return why that has failed, or None if it has worked.

        We do not raise, because the script would then lose its own outputs too.
        """
        try:
            self.save(kind)
        except CheckpointError as error:
            return str(error)
        self._has_final_checkpoint = kind == "final"
        return None

    def why_it_cannot_save(self) -> str | None:
        """Return why this rank cannot take part in a save, if it knows of a reason beforehand."""
        if self._has_lost_the_lock:
            return str(self.error)
        if not self._coordinator.is_group_destroyed:
            return None
        peers = self._coordinator.save_peers
        need_the_group = [name for name, item in self.tracked.items.items() if item.needs_process_group]
        if self._checkpoint_hooks and peers.size > 1:
            # Without the group, the hooks of each rank may think that they run on rank 0.
            need_the_group.append("the files of on_checkpoint")
        can_meet_without_the_group = peers.any_thread
        if can_meet_without_the_group and not need_the_group:
            return None
        what = listed(need_the_group) or "on several ranks"
        return (
            f"the process group has been destroyed, and saving {what} needs it. "
            "Call guard.finish() before destroy_process_group()"
        )

    # Periodic saves, which run in the background.

    def take_due_save(self) -> bool:
        """Return whether the clock calls for a periodic save. The answer is true once for each save.

        The thread `chores` calls this several times a second.
        """
        hooks_are_behind = bool(self._commit_hooks.in_use())
        return self._schedule.tick(self._state.gate.steps, put_off=hooks_are_behind)

    def next_scheduled_step(self, after: int) -> int:
        """Return the first step beyond `after` that the options ask to be saved, or else `NEVER`."""
        config = self._state.config
        steps = []
        for every in (config.save_every_steps, config.keep_every_steps):
            if every is not None:
                steps.append((after // every + 1) * every)
        return min(steps, default=NEVER)

    def save_in_background(self, *, even_if_saved: bool = False) -> None:
        """Copy the state, and write it behind training. Skip that if this safe point is saved already."""
        gate = self._state.gate
        if self._last_saved_point == gate.point and not even_if_saved:
            self._schedule.restart_interval()
            return
        with self._using_manager():
            if self.error is not None:
                raise self.error
            began = time.monotonic()
            with self._collecting_contents("periodic") as contents:
                writing = self._manager.save_in_background(self.tracked, **contents)
        self._schedule.on_begin(gate.steps, stall_s=time.monotonic() - began)
        # A future wakes its waiters before it runs its callbacks. So others wait for a second future.
        done: Future[None] = Future()
        self._background_save = done
        self.saved_work.on_background_save(done)
        writing.add_done_callback(lambda _: self._on_background_save_ended(writing, done))

    def _on_background_save_ended(self, writing: Future[Saved], done: Future[None]) -> None:
        """This runs on the thread of the save."""
        try:
            error = writing.exception()
            if error is None:
                self._on_committed(writing.result(), "periodic", None)
            # The other cases end training anyway: `WaitAborted` after a failure of the job, and a lost lock.
            elif isinstance(error, Exception) and not self._has_lost_the_lock:
                self._on_background_save_failed(error)
        finally:
            done.set_result(None)

    def _on_background_save_failed(self, error: Exception) -> None:
        """Warn of the failure. If saves keep failing, end training, since its work would be lost anyway."""
        self._failures_in_a_row += 1
        self._schedule.on_end(None)
        if self._failures_in_a_row >= _MOST_FAILURES and self._has_failed_for_long():
            self.error = CheckpointError(
                f"{self._failures_in_a_row} periodic saves in a row have failed: {error}"
            )
            self._state.gate.close()
        elif self._state.rank == 0:
            log.warning("a periodic save failed, and training goes on: %s", error)

    def _has_failed_for_long(self) -> bool:
        """If we choose to save often, an outage of the disk must not end the job any sooner for that."""
        config = self._state.config
        if not config.adapts_interval or config.save_every_s is None:
            return True
        return time.monotonic() - self._last_success_at >= _MOST_FAILURES * config.save_every_s

    def wait(self) -> None:
        """Wait for the background save, if there is one."""
        with self._using_manager():
            pass

    # A script that saves by itself. We only tell it when to save, and note that it has.

    def ask_for_own_save(self) -> None:
        """Make `guard.save_due` true until the next safe point."""
        steps = self._state.gate.steps
        self._own_save_request = _OwnSaveRequest(steps, time.monotonic())
        self._script_has_read_save_due = False
        self._schedule.on_begin(steps, stall_s=0.0)

    @property
    def awaits_own_save(self) -> bool:
        """Whether the script was due to save at the last safe point."""
        return self._own_save_request is not None

    def is_own_save_due(self) -> bool:
        """Answer `guard.save_due`, and remember that the script has asked."""
        self._script_has_read_save_due = True
        return self.awaits_own_save

    def end_own_save(self) -> None:
        """At the next safe point: if the script has read that a save was due, we assume that it has saved."""
        request = self._own_save_request
        if request is None:
            return
        self._own_save_request = None
        self._schedule.on_end(time.monotonic() - request.at)
        if self._script_has_read_save_due:
            self.saved_work.on_own_save(request.step)
            self._folder.record("own_save", step=request.step, **self._measurements())

    # What goes into a checkpoint.

    @contextlib.contextmanager
    def _collecting_contents(self, kind: str) -> Iterator[dict[str, Any]]:
        """Yield the manager's arguments for a save. The script's variables are captured during the block."""
        if self.error is not None and self._has_lost_the_lock:
            raise self.error
        state = self._state
        # An independent rank has come to the end of its own part only. Another rank may yet stop the job.
        ends_the_run = kind == "final" and not state.is_independent
        self._last_saved_point = state.gate.point
        info = self._manifest_info(kind, ends_the_run=ends_the_run)
        self.save_may_stay = kind == "asked" or FINAL in info or MILESTONE in info
        loop_state = self._loop_state(final=ends_the_run)
        variables_found_before = len(self._script.found)
        with (
            self._script.capturing(final=ends_the_run, must_save=kind in ("final", "stop")),
            waiting_for_deepspeed(),
        ):
            if state.rank == 0 and len(self._script.found) > variables_found_before:
                self._report_found_variables()
            hooks = list(self._checkpoint_hooks)
            yield {"step": state.gate.steps, "info": info, "private": loop_state, "hooks": hooks}

    def _manifest_info(self, kind: str, *, ends_the_run: bool) -> dict[str, Any]:
        """Return the notes that the checkpoint's manifest gets."""
        state = self._state
        info: dict[str, Any] = {}
        if self._is_milestone(state.gate.steps):
            info[MILESTONE] = True
        if state.is_independent:
            info[INDEPENDENT_RANKS_KEY] = state.size
        if ends_the_run:
            info[FINAL] = {"attempt": self._folder.info().attempt, "start": vars(self.job_start)}
        elif kind == "final" or self._has_final_checkpoint:
            # Without `attempt`, this checkpoint cannot stand in for the run's finished marker.
            info[FINAL] = {"start": vars(self.job_start)}
        return info

    def _is_milestone(self, step: int) -> bool:
        """Whether `keep_every_steps` asks for this step to be kept for good."""
        every = self._state.config.keep_every_steps
        if every is None or step <= 0:
            return False
        return step % every == 0

    def _report_found_variables(self) -> None:
        """Say which variables we save although the script has not given them to `resume()`."""
        names = []
        for name, class_name in self._script.found.items():
            names.append(f"{name} ({class_name})" if class_name else name)
        self._folder.record("found", names=names)
        log.info("the checkpoints also hold what the loops change: %s", listed(names, 20))

    # After a commit.

    def _on_committed(self, saved: Saved, kind: str, notice: Notice | None) -> None:
        """Tell everyone of the new checkpoint. After a background save, this runs on its thread."""
        state = self._state
        self.saved_work.on_committed(saved)
        self._failures_in_a_row = 0
        self._last_success_at = time.monotonic()
        self._schedule.on_end(saved.seconds)
        self._reporter.tell_supervisor()
        for observer in state.observers:
            observer.on_saved()
        independent_ranks = self._coordinator.independent_ranks
        if independent_ranks is not None and saved.step > self.saved_work.first_step:
            independent_ranks.tell_progress()

        is_milestone = self._is_milestone(saved.step)
        if state.rank == 0:
            self._record_save(saved, kind, notice)
            self._commit_hooks.submit(saved.path, is_milestone=is_milestone)
            self._log_save(saved)
        elif state.is_independent:  # Each independent rank has checkpoints of its own to upload.
            self._commit_hooks.submit(saved.path, is_milestone=is_milestone)

    def _record_save(self, saved: Saved, kind: str, notice: Notice | None) -> None:
        fields: dict[str, Any] = {
            "kind": kind,
            "step": saved.step,
            "checkpoint": saved.path.name,
            "bytes": saved.bytes,
            "seconds": saved.seconds,
        }
        if notice is not None:
            fields["signal_to_saved_s"] = max(time.time() - notice.at, saved.seconds)
        if self._commit_hooks.hooks:
            fields["on_commit"] = True
        self._folder.record("save", **fields, **self._measurements())

    def _measurements(self) -> dict[str, Any]:
        """Return what we have learned about the cost of saves and steps. The next attempt starts from it."""
        return {"cost_s": self._schedule.cost_s, "pace": self._state.pace.to_json()}

    def _log_save(self, saved: Saved) -> None:
        """Log the save, and warn once if such a save would not fit in the time after Slurm's warning."""
        log.info(
            "saved step %d (%s, %.1f s) to %s", saved.step, size_text(saved.bytes), saved.seconds, saved.path
        )
        lead_s = self._state.config.lead_s
        if saved.seconds <= lead_s or self._has_warned_of_slow_save:
            return
        self._has_warned_of_slow_save = True
        advised_minutes = 2 * saved.seconds // 60 + 1  # Twice the time of the save, rounded up.
        log.warning(
            "saving takes %.0f s but the warning comes %g s ahead, so the job may die mid-save. "
            "Set lead_s=%d.",
            saved.seconds,
            lead_s,
            60 * advised_minutes,
        )

    # The user's hooks.

    @property
    def has_checkpoint_hooks(self) -> bool:
        """Whether the script writes files of its own into each checkpoint, with `guard.on_checkpoint`."""
        return bool(self._checkpoint_hooks)

    def repeat_unfinished_commit_hooks(self) -> None:
        """Call the `on_commit` hooks again for the checkpoints at which an earlier attempt was cut short.

        We cannot do this at the resume, because the script may add its hooks after that.
        """
        while self._unfinished_commit_hooks:
            path = self._folder.path() / self._unfinished_commit_hooks.pop(0)
            if path.is_dir():
                self._commit_hooks.submit(path, is_milestone=True)

    def wait_for_commit_hooks(self, must_give_up: Callable[[], bool]) -> None:
        """Wait for the `on_commit` hooks, and then prune the checkpoints that were kept only for them."""
        if not self._commit_hooks.hooks:
            return
        with self._using_manager():
            self._commit_hooks.wait(must_give_up)
        if not self._state.stops:  # A stop must not wait for the disk once more.
            self._manager.prune()

    # The run's folder.

    def check_disk_space(self) -> None:
        """Check that the checkpoints of the tracked objects will fit on the disk."""
        self._manager.check_room(self.tracked)

    def keep(self, path: Path, label: str) -> None:
        """Never prune this checkpoint. `find_kept` finds it again by its `label`."""
        with self._using_manager():
            self._manager.keep(path, label)

    def find_kept(self, label: str) -> Path | None:
        """Return the newest checkpoint that was kept with this `label`, if there is one."""
        with self._using_manager():
            return self._manager.find_kept(label)

    def mark_finished(self, step: int) -> None:
        """Write the run's finished marker. If that fails, a later start goes by the checkpoints."""
        try:
            self._check_lock()
            self._folder.mark_finished(step)
        except (OSError, CheckpointError) as error:
            log.warning("the run could not be marked finished, and the script goes on: %s", error)

    def _check_lock(self) -> None:
        """Raise if another job has taken the run's folder."""
        if self._lock is not None:  # The other ranks have no lock. Rank 0 ends the job for them.
            self._lock.check()

    def _on_lost_lock(self, error: CheckpointError) -> None:
        """End training at its next safe point, and save nothing more. Any thread may call this."""
        self.error = error
        self._has_lost_the_lock = True
        self._state.gate.close()

    @contextlib.contextmanager
    def _using_manager(self) -> Iterator[None]:
        """Wrap each use of the manager. A background save keeps the manager until it has ended."""
        self.is_busy = True
        try:
            if self._background_save is not None:
                self._background_save.result()
                self._background_save = None
            yield
        finally:
            self.is_busy = False
            if self._background_save is None:
                self._schedule.restart_interval()

    def close(self) -> None:
        """Give a background save some time to end, and release the manager. This never raises."""
        state = self._state
        # A save is still running here only after a failure. With several ranks, it may wait for a dead one.
        patience_s = 1.0 if state.size > 1 else state.config.peer_timeout_s
        with contextlib.suppress(Exception):
            if self._background_save is not None:
                self._background_save.result(patience_s)
            self._manager.close()
