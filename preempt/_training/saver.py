"""When and how an attempt saves, in the foreground or behind training, and how far its saves have got."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from preempt._base.log import log, size_text
from preempt._base.notice import Failure, Notice
from preempt._base.outcome import AttemptProgress
from preempt._base.peers import Peers
from preempt._base.waits import waits
from preempt._checkpoint.deepspeed_writer import waiting_for_deepspeed
from preempt._checkpoint.kinds import listed
from preempt._checkpoint.manager import CheckpointManager, Restored, Saved
from preempt._checkpoint.manifest import FINAL, MILESTONE
from preempt._checkpoint.state import Tracked
from preempt._job.state import run_dir
from preempt._job.state.start import Start
from preempt._ranks.gate import NEVER
from preempt._ranks.independent import Independent
from preempt._run import finished_marker, lock, record
from preempt._run.folder import RunFolder
from preempt._script.script import Script
from preempt._training.commit_hooks import CommitHooks
from preempt._training.lifecycle import Lifecycle
from preempt._training.phases import Resumed, StopAgreed
from preempt._training.save_schedule import SaveSchedule
from preempt.errors import CheckpointError

_MAX_FAILURES = 3
_UNTRACKED = "untracked_optimizers"  # A stored key of release 0.2, beside those of the loops.
_RANKS = "independent_ranks"  # In a manifest's `info`.


@dataclasses.dataclass(frozen=True)
class SaveHooks:
    """The user's. More may come at any time."""

    before_commit: list[Callable[[Path], Any]] = dataclasses.field(default_factory=list)
    after_commit: list[Callable[[Path], Any]] = dataclasses.field(default_factory=list)


class Saver:
    """`restore` comes first. It and the saves are collective, and for the training thread."""

    def __init__(
        self,
        lifecycle: Lifecycle,
        folder: RunFolder,
        hooks: SaveHooks,
        script: Script,
        others: Callable[[], Independent | None],
    ) -> None:
        self._others, self._script = others, script
        self._lifecycle, self._folder, self._hooks = lifecycle, folder, hooks.before_commit
        self._schedule = SaveSchedule(lifecycle.config)
        self._commit_hooks = CommitHooks(
            hooks.after_commit, lambda path: folder.record("on_commit", checkpoint=path.name)
        )
        self._cut_short: list[str] = []
        """The checkpoints that an earlier attempt's `on_commit` hooks did not get through."""
        self._asked_at: tuple[int, float] | None = None
        """The step and the time at which a script that saves by itself was due to."""
        self._script_has_heard = False
        self._own_step = 0
        self._start = run_dir.this_start(lifecycle.job)
        self.first_step = self.saved_step = self._failures = 0
        self.checkpoint: Path | None = None
        self.save_s = 0.0
        self.is_busy = self._warned = False
        self.error: CheckpointError | None = None
        """Set once training must not go on: saves fail too often, or the folder is lost."""
        self._unsavable = False
        self._lock: lock.Lock | None = None
        self._pending: Future[None] | None = None
        self._worked_at = time.monotonic()
        self.may_stay = False
        """Whether the save under way is of a kind that is never pruned: final, asked for, or a milestone."""
        self._saved_point: int | None = None
        self._has_final = False
        """Whether the checkpoint with which this job's training ends has been saved or loaded."""

    def leave_saving_to_the_script(self) -> None:
        """At each safe point of such a script. If it has heard of a due save at the last, it has saved."""
        asked_at, self._asked_at = self._asked_at, None
        if asked_at is not None:
            self._schedule.on_end(time.monotonic() - asked_at[1])
        if asked_at is not None and self._script_has_heard:
            self._own_step = asked_at[0]
            self._folder.record("own_save", step=self._own_step, **self._learned())

    def ask_the_script(self) -> None:
        steps = self._lifecycle.gate.steps
        self._asked_at, self._script_has_heard = (steps, time.monotonic()), False
        self._schedule.on_begin(steps, 0.0)

    @property
    def script_is_saving(self) -> bool:
        return self._asked_at is not None

    def tell_the_script(self) -> bool:
        self._script_has_heard = True
        return self.script_is_saving

    def progress(self) -> AttemptProgress:
        run, steps = self._folder.agreed, self._lifecycle.gate.steps
        self_saved = bool((stop := self._lifecycle.event(StopAgreed)) and stop.self_saved)
        saved_step = steps if self_saved else max(self.saved_step, self._own_step)
        return AttemptProgress(
            step=steps,
            checkpoint=str(self.checkpoint) if self.checkpoint else None,
            saved_step=saved_step,
            progressed=saved_step > self.first_step
            or bool((others := self._others()) and others.any_progress),
            self_saved=self_saved,
            run_dir=run.dir if run and not (self._lock and self._lock.loss) else None,
            attempt=run.attempt if run else 0,
            resume_with=self._folder.how_to_resume(),
            token=run.token if run else "",
        )

    def stalls(self) -> int:
        """The attempts in a row, up to this one, that have saved no new step."""
        run = self._folder.agreed
        if run is None or self.progress().progressed:
            return 0
        earlier = 0 if run.last_resume is not None and self.first_step > run.last_resume else run.stalls
        # A background save may yet be committed. If not, the next attempt counts this one.
        return earlier + (self._pending is None or self._pending.done())

    def restore(self, tracked: Tracked, peers: Peers, loop_state: Callable[..., Any]) -> Restored | None:
        run, self._restoring_since = self._folder.info(), time.monotonic()
        self.tracked, self._peers, self._loop_state, self.save_s = tracked, peers, loop_state, run.save_s
        life, home = self._lifecycle, Path(run.dir)
        if life.independent:
            (home := home / f"rank-{life.rank}").mkdir(parents=True, exist_ok=True)
        if life.rank == 0:
            self._lock = lock.held(Path(run.dir))
            self._lock.on_loss(self._fail)
        self._manager = CheckpointManager(
            home,
            peers,
            keep=self._lifecycle.config.keep,
            check_owner=self._check_owner,
            in_use=self._commit_hooks.in_use,
        )
        with self._busy():
            restored = self._manager.restore(
                tracked, pickled=self._script.given.pickled, may_start_over=run.finished_at is not None
            )
        if restored is not None and (then := restored.info.get(_RANKS, life.size)) != life.size:
            raise CheckpointError(
                f"{run.dir} holds the places of {then} independent ranks, and this job has {life.size}, so "
                f"its shards would be others. Run it with {then}, or start a new run in another dir."
            )
        knows_saves = not (life.independent and life.rank)  # The record is rank 0's.
        expects_one = run.last_save is not None and run.finished_at is None and knows_saves
        if restored is None and expects_one and not _is_training_again(Path(run.dir)):
            gone = f"step {run.last_save} was saved in {run.dir}, but no checkpoint is there now"
            if run.last_save_is_ours:
                raise CheckpointError(
                    f"{gone}, and this job would train from zero again. See that its script removes no "
                    "step-* folder when it starts. To start over, submit a new job."
                )
            if peers.rank == 0:
                log.warning("%s, so training starts from zero", gone)
        self._unsaved_optimizers = restored.private.get(_UNTRACKED, []) if restored else []
        return restored

    def holds_result(self, restored: Restored | None) -> bool:
        """For a run that this job has marked finished: whether `restored` is what it finished with."""
        if restored is None or FINAL not in restored.info:
            return False
        if self._lifecycle.independent:  # The marker has only rank 0's step.
            return self._start.follows(Start(**restored.info[FINAL]["start"]))
        return restored.step == self._folder.info().finished_at

    def take_back_the_finish(self) -> None:
        """The run then goes on like any other that has been interrupted."""
        run = self._folder.info()
        self._folder.adopt(dataclasses.replace(run, finished_at=None))
        self._folder.record("final_lost", step=run.finished_at)
        if self._lifecycle.rank == 0:
            log.warning(
                "this job finished at step %d, but its final checkpoint is missing or damaged, so it trains "
                "the steps since its newest checkpoint again",
                run.finished_at,
            )

    def check_room(self) -> None:
        self._manager.check_room(self.tracked)

    def load_again(self, names: Collection[str]) -> None:
        """Before the first save of a resumed attempt."""
        assert self.checkpoint is not None
        with self._busy():
            self._manager.load_again(self.checkpoint, self.tracked.only(names))

    def refuse_dropped_optimizers(self) -> None:
        """Release 0.2 did not save an optimizer that was not tracked, and only noted its name."""
        names = [note["name"] for note in self._unsaved_optimizers if note["lasting"]]
        if names and not self._hooks and self._lifecycle.config.track == "all":
            raise CheckpointError(
                f"{self.checkpoint} lacks the work of {listed(names)}, which was not given to resume() when "
                "it was saved. Start a new run in another dir. If the script restores that work by itself, "
                "set track='named'."
            )

    def continue_from(self, restored: Restored | None) -> bool:
        """Set the step count, and return whether this job had finished already. Not collective."""
        run, gate = self._folder.info(), self._lifecycle.gate
        # A final checkpoint stands in for the marker if the last attempt was killed between the two.
        final = restored.info.get(FINAL, {}) if restored else {}
        finished = run.finished_at is not None or (
            final.get("attempt") == run.attempt - 1 and self._start.follows(Start(**final["start"]))
        )
        if restored is not None:
            self.checkpoint, self.saved_step, self._has_final = restored.path, restored.step, finished
        self_saved_step = 0 if self.tracked.items else run.self_saved_step
        shared_step = 0 if self._lifecycle.independent else max(run.finished_at or 0, self_saved_step)
        step = self.first_step = max(self.saved_step, shared_step)
        gate.set_steps(gate.steps + step)
        self._schedule.start(gate.steps, run.save_cost_s, run.save_s)
        self._cut_short = run.awaiting_hooks if self._lifecycle.rank == 0 else []
        if run.pace is not None:
            self._lifecycle.pace.load(run.pace)
        seconds = time.monotonic() - self._restoring_since
        self._folder.record("resume", step=step, checkpoint=restored and restored.path.name, seconds=seconds)
        if self._lifecycle.rank == 0 and finished:
            log.info("this job finished at step %d and was started again; nothing is left to do", step)
            self.mark_finished(step)  # So that a later training of this start does not take the run.
        elif self._lifecycle.rank == 0:
            finished_marker.remove(Path(run.dir))
            if restored is not None:
                log.info("resumed at step %d from %s", restored.step, restored.path)
        return finished

    def take_due_save(self) -> bool:
        """On rank 0, several times a second: whether it is time for a periodic save. True once for each."""
        return self._schedule.tick(self._lifecycle.gate.steps, put_off=bool(self._commit_hooks.in_use()))

    def next_scheduled_step(self, after: int) -> int:
        """The next step that the options ask to be saved."""
        config = self._lifecycle.config
        intervals = filter(None, (config.save_every_steps, config.keep_every_steps))
        return min(((after // every + 1) * every for every in intervals), default=NEVER)

    def save(self, kind: str, notice: Notice | None = None) -> Saved:
        """Save now. `kind` goes in the record: stop, final or asked."""
        left_s = notice.at + self._lifecycle.config.lead_s - time.time() if notice else math.inf
        with self._busy(), self._contents(kind) as contents:
            saved = self._manager.save(self.tracked, **contents, within_s=left_s)
        self._committed(saved, kind, notice)
        return saved

    def save_at_the_end(self, kind: str) -> str | None:
        """Return why the save has failed, if it has. An error would cost the script its own outputs too."""
        try:
            self.save(kind)
        except CheckpointError as error:
            return str(error)
        self._has_final = kind == "final"
        return None

    def obstacle(self, *, group_destroyed: bool) -> str | None:
        """Why this rank cannot take part in a save, if it knows that beforehand."""
        if self._unsavable:
            return str(self.error)
        needing = [name for name, item in self.tracked.items.items() if item.needs_process_group]
        if self._hooks and self._peers.size > 1:  # Without the group, each rank may take itself for rank 0.
            needing.append("the files of on_checkpoint")
        meets_in_the_store = self._peers.any_thread
        if group_destroyed and (needing or not meets_in_the_store):
            return (
                f"the process group has been destroyed, and saving {listed(needing) or 'on several ranks'} "
                "needs it. Call guard.finish() before destroy_process_group()"
            )
        return None

    def mark_finished(self, step: int) -> None:
        """Without the marker, a job that is started again goes by its checkpoints."""
        try:
            self._check_owner()
            self._folder.mark_finished(step)
        except (OSError, CheckpointError) as error:
            log.warning("the run could not be marked finished, and the script goes on: %s", error)

    def keep(self, path: Path, label: str) -> Path:
        with self._busy():
            self._manager.keep(path, label)
        return path

    def find_kept(self, label: str) -> Path | None:
        with self._busy():
            return self._manager.find_kept(label)

    def save_on_request(self, notice: Notice) -> bool:
        """Save for a signal or a command, and return whether it worked. Training goes on either way."""
        try:
            path = self.save("asked").path
            if notice.requests:  # The command prints the path. Nobody learns it from a signal.
                self.keep(path, "preempt save")
            answer = {"checkpoint": str(path)}
        except CheckpointError as error:
            answer = {"error": str(error)}
            if self._lifecycle.rank == 0:
                log.warning("the save for %s failed, and training goes on: %s", notice.what, error)
        self._folder.answer_saves(notice, step=self._lifecycle.gate.steps, **answer)
        return "checkpoint" in answer

    def save_in_background(self, *, even_if_saved: bool = False) -> None:
        """A periodic save, unless one has begun at this safe point already."""
        if self._saved_point == self._lifecycle.gate.point and not even_if_saved:
            self._schedule.restart()
            return
        with self._busy():
            if self.error is not None:
                raise self.error
            began = time.monotonic()
            with self._contents("periodic") as contents:
                future = self._manager.save_in_background(self.tracked, **contents)
        self._schedule.on_begin(self._lifecycle.gate.steps, time.monotonic() - began)
        done = self._pending = Future()
        future.add_done_callback(lambda _: self._collect(future, done))

    def wait(self) -> None:
        """Let a background save end."""
        with self._busy():
            pass

    def repeat_commit_hooks(self) -> None:
        """Not at the resume: a script may add its hooks after that."""
        while self._cut_short:
            if (path := self._folder.path() / self._cut_short.pop(0)).is_dir():
                self._commit_hooks.submit(path, is_milestone=True)

    def await_commit_hooks(self, is_requeued: Callable[[], bool]) -> None:
        """At the end of an attempt, for as long as the job can spare."""
        life, began = self._lifecycle, time.time()

        def give_up() -> bool:
            limit = began + waits.upload_s
            if (notice := life.notice) is not None:
                limit = max(began, notice.at) + life.config.lead_s / 4
            return time.time() > limit or is_requeued() or life.event(Failure) is not None

        self.repeat_commit_hooks()
        if self._commit_hooks.hooks and life.event(Resumed):
            with self._busy():
                self._commit_hooks.wait(give_up)
            if not life.notice:  # A stop must not wait for the disk once more.
                self._manager.prune()

    def close(self) -> None:
        life = self._lifecycle
        with contextlib.suppress(Exception):
            if self._pending is not None:
                self._pending.result(1.0 if life.size > 1 else life.config.peer_timeout_s)
            self._manager.close()

    def _check_owner(self) -> None:
        if self._lock is not None:  # An independent rank has none. Rank 0 ends the job for it.
            self._lock.check()

    def _fail(self, error: CheckpointError) -> None:
        """From any thread: end training at its next safe point, and save nothing more."""
        self.error, self._unsavable = error, True
        self._lifecycle.gate.close()

    def _collect(self, future: Future[Saved], done: Future[None]) -> None:
        try:
            error = future.exception()
            if error is None:
                self._committed(future.result(), "periodic", None)
            elif isinstance(error, Exception) and not self._unsavable:
                self._failures += 1
                self._schedule.on_end(None)
                if self._failures >= _MAX_FAILURES and self._has_failed_for_long():
                    text = f"{self._failures} periodic saves in a row have failed: {error}"
                    self.error = CheckpointError(text)
                    self._lifecycle.gate.close()
                elif self._lifecycle.rank == 0:
                    log.warning("a periodic save failed, and training goes on: %s", error)
        finally:
            done.set_result(None)

    def _has_failed_for_long(self) -> bool:
        """Saving more often than we were asked to must not make an outage of the disk fatal any sooner."""
        config = self._lifecycle.config
        patience_s = _MAX_FAILURES * (config.save_every_s or 0) if config.adapts_interval else 0
        return time.monotonic() - self._worked_at >= patience_s

    def _is_milestone(self, step: int) -> bool:
        every = self._lifecycle.config.keep_every_steps
        return every is not None and step > 0 and step % every == 0

    def _learned(self) -> dict[str, Any]:
        """For the record, from which the next attempt takes it."""
        return {"cost_s": self._schedule.cost_s, "pace": self._lifecycle.pace.to_json()}

    @contextlib.contextmanager
    def _contents(self, kind: str) -> Iterator[dict[str, Any]]:
        # An independent rank has come to the end of its own part only. Another may yet stop the job.
        final = kind == "final" and not self._lifecycle.independent
        if self.error is not None and self._unsavable:
            raise self.error
        gate, attempt = self._lifecycle.gate, self._folder.info().attempt
        self._saved_point = gate.point
        info: dict[str, Any] = {MILESTONE: True} if self._is_milestone(gate.steps) else {}
        if self._lifecycle.independent:
            info[_RANKS] = self._lifecycle.size
        if final:
            info[FINAL] = {"attempt": attempt, "start": vars(self._start)}
        elif kind == "final" or self._has_final:  # Without `attempt`, it does not stand in for the marker.
            info[FINAL] = {"start": vars(self._start)}
        self.may_stay = kind == "asked" or FINAL in info or MILESTONE in info
        private, known = self._loop_state(final=final), len(self._script.found)
        with (
            self._script.capturing(final=final, must_save=kind in ("final", "stop")),
            waiting_for_deepspeed(),
        ):
            if len(self._script.found) > known and self._lifecycle.rank == 0:
                self._tell_what_was_found()
            yield {"step": gate.steps, "info": info, "private": private, "hooks": list(self._hooks)}

    def _tell_what_was_found(self) -> None:
        found = [f"{name} ({cls})" if cls else name for name, cls in self._script.found.items()]
        self._folder.record("found", names=found)
        log.info("the checkpoints also hold what the loops change: %s", listed(found, 20))

    def _committed(self, saved: Saved, kind: str, notice: Notice | None) -> None:
        path, step, seconds, lead_s = saved.path, saved.step, saved.seconds, self._lifecycle.config.lead_s
        self.checkpoint, self.saved_step, self.save_s, self._failures = path, step, seconds, 0
        self._worked_at = time.monotonic()
        self._schedule.on_end(seconds)
        for observer in self._lifecycle.observers:
            observer.on_saved()
        if (others := self._others()) and step > self.first_step:
            others.tell_progress()
        if self._lifecycle.rank != 0:
            if self._lifecycle.independent:
                self._commit_hooks.submit(path, is_milestone=self._is_milestone(step))
            return
        timing = {"signal_to_saved_s": max(time.time() - notice.at, seconds)} if notice else {}
        facts = {"step": step, "checkpoint": path.name, "bytes": saved.bytes, "seconds": seconds}
        hooked = {"on_commit": True} if self._commit_hooks.hooks else {}
        self._folder.record("save", kind=kind, **facts, **timing, **hooked, **self._learned())
        self._commit_hooks.submit(path, is_milestone=self._is_milestone(step))
        log.info("saved step %d (%s, %.1f s) to %s", step, size_text(saved.bytes), seconds, path)
        if seconds > lead_s and not self._warned:
            self._warned = True
            log.warning(
                "saving takes %.0f s but the warning comes %g s ahead, so the job may die mid-save. "
                "Set lead_s=%d.",
                seconds,
                lead_s,
                60 * (2 * seconds // 60 + 1),
            )

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        """Around each use of the manager, which a background save keeps until it has ended."""
        self.is_busy = True
        try:
            if self._pending is not None:
                self._pending.result()
                self._pending = None
            yield
        finally:
            self.is_busy = False
            if self._pending is None:
                self._schedule.restart()


def _is_training_again(folder: Path) -> bool:
    """Whether an earlier attempt has found the final checkpoint lost, and nothing has been saved since."""
    events = [event["event"] for event in record.read(folder) if event["event"] in ("save", "final_lost")]
    return events[-1:] == ["final_lost"]
