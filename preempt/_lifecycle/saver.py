"""When and how the lifecycle saves: in the foreground or behind training, and what a failure means."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from preempt._lifecycle.attempt import Attempt
from preempt._log import log, size_text
from preempt._run import finished_marker, run_dir
from preempt._run.run import Run
from preempt.checkpoint.manager import CheckpointManager, Restored, Saved
from preempt.checkpoint.state import Tracked
from preempt.errors import CheckpointError
from preempt.notice import Notice

_MAX_FAILURES = 3


class Saver:
    """Saving and restoring are collective, and for the training thread."""

    def __init__(
        self,
        attempt: Attempt,
        manager: CheckpointManager,
        tracked: Tracked,
        private: Callable[..., Any],
        hooks: list[Callable[[Path], Any]],
    ) -> None:
        self._attempt = attempt
        self._start = run_dir.this_start(attempt.job)
        self._manager = manager
        self.tracked = tracked
        self._private = private
        self._hooks = hooks
        self._pending: Future[None] | None = None
        self._failures = 0
        self._saved_at: float | None = None
        self._warned = False
        self.point: int | None = None
        """The safe point at which the latest save began."""
        self.error: CheckpointError | None = None
        """Set once periodic saves have failed too often to go on."""

    def restore(self) -> Restored | None:
        with self._busy():
            restored = self._manager.restore(self.tracked)
        plan = self._attempt.plan
        if restored is None and plan is not None and plan.last_save is not None and plan.finished_at is None:
            gone = f"step {plan.last_save} was saved in {plan.dir}, but no checkpoint is there now"
            if plan.last_save_is_ours:
                raise CheckpointError(
                    f"{gone}, and this job would train from zero again. See that its script removes no "
                    "step-* folder when it starts. To start over, submit a new job."
                )
            if self._attempt.rank == 0:
                log.warning("%s, so training starts from zero", gone)
        return restored

    def take_up(self, restored: Restored | None, run: Run | None, *, seconds: float) -> None:
        """Go on from what was restored. `run` is given on rank 0. Not collective."""
        attempt, plan = self._attempt, self._attempt.plan
        assert plan is not None
        # A final checkpoint stands in for the mark if the last attempt was killed between the two.
        final = restored.info.get("final", {}) if restored else {}
        unmarked = final.get("attempt") == plan.attempt - 1 and self._start.follows(
            finished_marker.Start(**final["start"])
        )
        attempt.finished = plan.finished_at is not None or unmarked
        if restored is not None:
            attempt.checkpoint, attempt.saved_step = restored.path, restored.step
        self_saved_step = 0 if self.tracked.items else plan.self_saved_step
        step = attempt.first_step = max(attempt.saved_step, plan.finished_at or 0, self_saved_step)
        attempt.gate.steps += step
        attempt.record("resume", step=step, checkpoint=restored and restored.path.name, seconds=seconds)
        if run is not None and attempt.finished:
            log.info("this job finished at step %d and was started again; nothing is left to do", step)
            run.mark_finished(step)
        elif run is not None:
            finished_marker.remove(run.dir)
            if restored is not None:
                log.info("resumed at step %d from %s", restored.step, restored.path)

    def is_due(self) -> bool:
        """Whether `save_every_s` has passed since the last save. True once for each."""
        interval_s = self._attempt.config.save_every_s
        if interval_s is None or self._saved_at is None or time.monotonic() - self._saved_at < interval_s:
            return False
        self._saved_at = None
        return True

    def save(self, kind: str, notice: Notice | None = None) -> Saved:
        """Save now. `kind` is stop, final or asked."""
        with self._busy():
            self._wait()
            saved = self._manager.save(self.tracked, **self._contents(final=kind == "final"))
        self._committed(saved, kind, notice)
        return saved

    def save_on_request(self, notice: Notice) -> bool:
        """Save for a signal or a command, and return whether it worked. Training goes on either way."""
        attempt = self._attempt
        try:
            answer = {"checkpoint": str(self.save("asked").path)}
        except CheckpointError as error:
            answer = {"error": str(error)}
            if attempt.rank == 0:
                log.warning("the save for %s failed, and training goes on: %s", notice.what, error)
        if attempt.mailbox is not None:
            attempt.mailbox.answer_saves(notice.requests, step=attempt.gate.steps, **answer)
        return "checkpoint" in answer

    def save_periodically(self) -> None:
        with self._busy():
            self._wait()
            if self.error is not None:
                raise self.error
            done: Future[None] = Future()
            future = self._manager.save_in_background(self.tracked, **self._contents(final=False))
        self._pending = done
        future.add_done_callback(lambda _: self._collect(future, done))

    def wait(self) -> None:
        """Let a background save end."""
        with self._busy():
            self._wait()

    def close(self, patience_s: float) -> None:
        with contextlib.suppress(Exception):
            self._wait(patience_s)
            self._manager.close()

    def _wait(self, timeout_s: float | None = None) -> None:
        if self._pending is not None:
            self._pending.result(timeout_s)
            self._pending = None

    def _collect(self, future: Future[Saved], done: Future[None]) -> None:
        try:
            error = future.exception()
            if error is None:
                self._committed(future.result(), "periodic", None)
            elif isinstance(error, Exception):
                self._failures += 1
                if self._failures >= _MAX_FAILURES:
                    self.error = CheckpointError(
                        f"{self._failures} periodic saves in a row have failed: {error}"
                    )
                    self._attempt.gate.close()
                elif self._attempt.rank == 0:
                    log.warning("a periodic save failed, and training goes on: %s", error)
        finally:
            self._saved_at = time.monotonic()
            done.set_result(None)

    def _contents(self, *, final: bool) -> dict[str, Any]:
        steps, self.point = self._attempt.gate.steps, self._attempt.gate.point
        plan = self._attempt.plan
        info = {"final": {"attempt": plan.attempt, "start": vars(self._start)}} if final and plan else {}
        return {
            "step": steps,
            "info": info,
            "private": self._private(final=final),
            "hooks": list(self._hooks),
        }

    def _committed(self, saved: Saved, kind: str, notice: Notice | None) -> None:
        attempt, lead_s = self._attempt, self._attempt.config.lead_s
        attempt.checkpoint, attempt.saved_step, attempt.save_s = saved.path, saved.step, saved.seconds
        self._failures = 0
        if attempt.rank != 0:
            return
        timing = {"signal_to_saved_s": max(time.time() - notice.at, saved.seconds)} if notice else {}
        facts = {
            "step": saved.step,
            "checkpoint": saved.path.name,
            "bytes": saved.bytes,
            "seconds": saved.seconds,
        }
        attempt.record("save", kind=kind, **facts, **timing)
        log.info(
            "saved step %d (%s, %.1f s) to %s", saved.step, size_text(saved.bytes), saved.seconds, saved.path
        )
        if saved.seconds > lead_s and not self._warned:
            self._warned = True
            log.warning(
                "saving takes %.0f s but the warning comes %g s ahead, so the job may die mid-save. "
                "Set lead_s=%d.",
                saved.seconds,
                lead_s,
                60 * (2 * saved.seconds // 60 + 1),
            )

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        self._attempt.saving = True
        try:
            yield
        finally:
            self._attempt.saving = False
            self._saved_at = time.monotonic() if self._pending is None else None
