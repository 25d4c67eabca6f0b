"""The drill's part inside the job: digests every step, and sends the signals."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from preempt._drill import digests, orders, trace, untracked_state
from preempt._drill.trace import Part
from preempt._drill.write_protection import WriteProtection
from preempt._exact import rng
from preempt._lifecycle import attempt as attempts
from preempt._run import run_dir
from preempt.config import DRILL_ENV, given, signal_number
from preempt.notice import Cause, Notice

if TYPE_CHECKING:
    from preempt._lifecycle.core import Lifecycle
    from preempt._lifecycle.ending import Ending

_current: dict[int, Probe] = {}
"""By pid, as DataLoader workers inherit it."""
_steps_taken = itertools.count(1)
_dir_of_name: dict[str, object] = {}


def attach(life: Lifecycle) -> None:
    folder = Path(os.environ[DRILL_ENV])
    probe = _current[os.getpid()] = Probe(life, folder)
    life.on_step, life.tell_batch = probe.on_step, probe.on_batch
    protection = _install(folder.parent)
    protection.real_dirs.update([os.path.realpath(probe.real_dir)] if probe.real_dir else [])
    protection.saves_itself = lambda: life.saves_itself
    protection.is_stopping = lambda: life.stop is not None
    protection.tell = lambda event, path: probe.tell(event, path=path)


@functools.cache
def _install(scratch: Path) -> WriteProtection:
    draw: Callable[[Any], Any] = _BaseDataLoaderIter.__next__

    def watched(iterator: Any) -> Any:
        batch = draw(iterator)
        if (probe := _current.get(os.getpid())) is not None:
            probe.on_any_batch(batch)
        return batch

    def on_ending(ending: Ending, hard: bool) -> None:
        if (probe := _current.pop(os.getpid(), None)) is not None and not hard and ending.code == 0:
            probe.on_finish()

    _BaseDataLoaderIter.__next__ = watched  # type: ignore[method-assign,assignment]
    attempts.observers.append(on_ending)
    return WriteProtection(scratch)


class Probe:
    def __init__(self, life: Lifecycle, folder: Path) -> None:
        self._life = life
        self._folder = folder
        self._orders = orders.Orders.read(folder)
        self._trace = trace.TraceWriter(folder)
        self._thread = threading.current_thread()
        # Chosen before the ranks meet, so that one that outlives a stop cannot go on to the next.
        unfired = (n for n in range(len(self._orders.stops)) if not orders.fired_marker(folder, n).exists())
        self._due = next(unfired, None)
        self._batches: dict[str, list[str]] = {}
        self._unwrapped: str | None = None
        self._before: list[Part] | None = None
        self._stepped_at: float | None = None
        self._save_asked = False
        config = life.attempt.config
        real = given(config).get("dir") or os.environ.get("PREEMPT_DIR")
        self.real_dir = os.path.abspath(Path(os.environ.get(run_dir.CWD_ENV, ""), real)) if real else None
        if config.name and _dir_of_name.setdefault(config.name, self.real_dir) != self.real_dir:
            # Only the `dir` that the drill has overridden kept this training from an earlier one.
            object.__setattr__(config, "name", f"{config.name}-{life.attempt.ordinal}")
        self._trace.add("open")

    def tell(self, event: str, **fields: Any) -> None:
        attempt = self._life.attempt
        number = attempt.plan.attempt if attempt.plan else 0
        self._trace.add(
            event, training=self._training, attempt=number, rank=attempt.rank, size=attempt.size, **fields
        )

    def on_batch(self, name: str, batch: Any) -> None:
        if self._stepped_at is None and self._before is None and self._life.steps:
            self._before = self._state()
        self._batches.setdefault(name, []).append(digests.brief(batch))

    def on_any_batch(self, batch: Any) -> None:
        """From any DataLoader. One that is drawn with gradients on, and not by the guard, is unwrapped."""
        if threading.current_thread() is not self._thread or not torch.is_grad_enabled():
            return
        if not any(".".join(_module(frame)[:2]) == "preempt._exact" for frame in untracked_state.frames()):
            self._unwrapped = digests.brief(batch)
            if self._stepped_at is None and self._life.saver is None:
                self._before = self._state()

    def on_step(self) -> None:
        life, began, limits = self._life, time.monotonic(), self._orders.limits
        step, taken = life.steps, next(_steps_taken)
        limit = self._orders.steps if limits is None else limits.get(self._training, 1)
        if self._stepped_at is None and self._end_marker(-1).exists():
            limit = 0
        if step <= limit:
            self._tell_step(None if self._stepped_at is None else began - self._stepped_at)
        if step >= limit or (limits is None and taken >= limit):
            self._end_marker(0).touch()
            self.tell("limit" if step <= limit else "beyond")
            life.attempt.notify(Notice(Cause.REQUESTED, "the end of the drill", requeue=False))
        elif self._due is not None and step < limit - 1:
            self._disturb(self._due, step)
        self._stepped_at = time.monotonic()

    def on_finish(self) -> None:
        if self._stepped_at is not None:
            with contextlib.suppress(Exception):  # The process group may be gone.
                self.tell("final", step=self._life.steps, parts=self._tracked()[0])

    @property
    def _training(self) -> str:
        plan = self._life.attempt.plan
        return os.path.relpath(plan.dir, self._folder / orders.JOB) if plan else ""

    def _end_marker(self, offset: int) -> Path:
        """Says that the drill has ended this attempt, or the one that is `offset` from it."""
        plan = self._life.folder.plan()
        return Path(plan.dir, f".drill-ended-{plan.attempt + offset}")

    def _tell_step(self, seconds: float | None) -> None:
        life, config, parts = self._life, self._life.attempt.config, self._state()
        for name, batches in self._batches.items():
            key = f"batches[{name!r}]"
            parts.append(
                Part(name=name, role="tracked", kind="batches", values={key: digests.brief(batches)})
            )
        if self._unwrapped is not None:
            parts.append(Part(name="", role="hint", kind="unwrapped", values={"batch": self._unwrapped}))
        for name, state in rng.capture().items():
            parts.append(
                Part(name=f"{name} RNG", role="hint", kind="rng", values={name: digests.brief(state)})
            )
        style = "self" if life.saves_itself else "adapter" if life.extra_state else "guard"
        first = {
            "before": self._before,
            "style": "hooks" if style == "guard" and life.hooks else style,
            "mode": config.mode,
            "lead_s": config.lead_s,
            "real_dir": self.real_dir,
        }
        self.tell("step", step=life.steps, parts=parts, seconds=seconds, **(first if seconds is None else {}))
        self._batches, self._unwrapped, self._before = {}, None, None

    def _state(self) -> list[Part]:
        try:
            parts, saved = self._tracked()
        except Exception as error:
            self.tell("blind", error=f"{type(error).__name__}: {error}")
            raise
        items = self._life.saver.tracked.items.values() if self._life.saver else ()
        return parts + untracked_state.look_around([item.obj for item in items], saved)

    def _tracked(self) -> tuple[list[Part], dict[str, Any]]:
        saver, extra = self._life.saver, self._life.extra_state
        items = saver.tracked.items if saver else {}
        # A loader's state tells how far it has prefetched. Its batches are compared instead.
        saved = {name: item.get() for name, item in items.items() if not isinstance(item.obj, DataLoader)}
        saved.update(extra() if extra and saver else {})
        parts = [
            Part(name=str(name), role="tracked", kind="state", values=digests.values(name, state))
            for name, state in saved.items()
        ]
        return parts, saved

    def _disturb(self, index: int, step: int) -> None:
        stop, attempt = self._orders.stops[index], self._life.attempt
        if stop.training != self._training or stop.rank != attempt.rank:
            return
        if step < stop.step:
            # So that the kill comes during a periodic save, or after one.
            if stop.kind == "SIGKILL" and not self._save_asked and 2 <= stop.step - step <= 4:
                self._save_asked = True
                attempt.notify(Notice(None, "the drill", periodic=True))
            return
        self._due = None
        orders.fired_marker(self._folder, index).touch()
        signum = signal_number(attempt.config.signal) if stop.kind == "warning" else signal.Signals[stop.kind]
        if attempt.managed or signum is signal.SIGKILL:
            self.tell("fired", index=index, step=step, signal=signum.name)
            os.kill(os.getpid(), signum)
        else:  # The signals belong to someone else, who would ask the real Slurm for a requeue.
            self.tell("fired", index=index, step=step, signal="request_stop()")
            attempt.notify(Notice(Cause.REQUESTED, "request_stop()"))


def _module(frame: Any) -> list[str]:
    return str(frame.f_globals.get("__name__")).split(".")
