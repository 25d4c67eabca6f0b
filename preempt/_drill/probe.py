"""The drill's part inside the job: digests every step, and sends the signals."""

from __future__ import annotations

import contextlib
import itertools
import os
import signal
import subprocess
import threading
import time
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from preempt import _torch_private
from preempt._context import RunContext
from preempt._drill import digests, orders, trace, untracked_state
from preempt._drill.trace import Part
from preempt._drill.write_protection import WriteProtection
from preempt._exact import rng
from preempt._lifecycle.attempt import Attempt
from preempt._lifecycle.observers import Observer
from preempt._lifecycle.phases import Phase
from preempt._outcome import Outcome
from preempt.config import Config, given, signal_number
from preempt.launch import process_tree
from preempt.notice import Cause, Notice

_current: dict[int, Probe] = {}
"""By pid, as DataLoader workers inherit it."""
_protection: WriteProtection | None = None
_steps_taken, _guards_made = itertools.count(1), itertools.count()
_dir_of_name: dict[str, object] = {}


def make_attempt(config: Config, *rest: Any) -> Attempt:
    """Each guard of a drilled script calls this in place of `Attempt`."""
    global _protection
    folder, context = Path(os.environ[orders.ENV]), RunContext.current()
    chosen, number = given(config).get("dir") or os.environ.get("PREEMPT_DIR"), next(_guards_made)
    real_dir = os.path.abspath(Path(context.cwd, chosen)) if chosen else None
    if config.name and _dir_of_name.setdefault(config.name, real_dir) != real_dir:
        # Only the `dir` that the drill has overridden kept this training from an earlier one.
        config = Config(config, name=f"{config.name}-{context.scope}{number}")
    attempt = Attempt(config, *rest)
    probe = _current[os.getpid()] = Probe(attempt, folder, real_dir)
    attempt.observe(probe)
    if _protection is None:
        _protection = WriteProtection(folder.parent, attempt, real_dir, probe.tell)
        _watch_all_loaders()
    _protection.follow(attempt, real_dir, probe.tell)
    return attempt


def make_plain_attempt(config: Config, *rest: Any) -> Attempt:
    """The same for a script of our own, from which no file needs protecting."""
    attempt = Attempt(config, *rest)
    attempt.observe(Probe(attempt, Path(os.environ[orders.ENV]), None))
    return attempt


def _watch_all_loaders() -> None:
    """Only for the diagnosis of a loader that the guard does not wrap, so it may go without."""
    if not _torch_private.ITERATOR_CLASS.available(warn=False):
        return
    iterator_type = _torch_private.iterator_class()
    draw = iterator_type.__next__

    def watched(iterator: Any) -> Any:
        batch = draw(iterator)
        if (probe := _current.get(os.getpid())) is not None:
            probe.on_any_batch(batch)
        return batch

    iterator_type.__next__ = watched


class Probe(Observer):
    every_step = True

    def __init__(self, attempt: Attempt, folder: Path, real_dir: str | None) -> None:
        self._attempt, self._folder, self._real_dir = attempt, folder, real_dir
        self._orders = orders.Orders.read(folder)
        self._trace = trace.TraceWriter(folder)
        self._thread = threading.current_thread()
        # Chosen before the ranks meet, so that one that outlives a stop cannot go on to the next.
        unfired = (n for n in range(len(self._orders.stops)) if not orders.fired_marker(folder, n).exists())
        self._due = next(unfired, None)
        self._batches: dict[str, list[str]] = {}
        self._unwrapped: str | None = None
        self._before: list[Part] | None = None
        self._at_resume: list[Part] = []
        self._stepped_at: float | None = None
        self._save_asked = False
        self._trace.add("open")

    def tell(self, event: str, **fields: Any) -> None:
        attempt = self._attempt
        number = attempt.run.attempt if self._training else 0
        self._trace.add(
            event, training=self._training, attempt=number, rank=attempt.rank, size=attempt.size, **fields
        )

    def on_resumed(self) -> None:
        if self._attempt.steps and not self._attempt.framework_state:
            self._at_resume = [part for part in self._state() if part["kind"] == "variable"]

    def on_batch(self, name: str, batch: Any) -> None:
        if self._stepped_at is None and self._before is None and self._attempt.steps:
            self._before = self._state()
        self._batches.setdefault(name, []).append(digests.brief(batch))

    def on_any_batch(self, batch: Any) -> None:
        """From any DataLoader. One that is drawn with gradients on, and not by the guard, is unwrapped."""
        if threading.current_thread() is not self._thread or not torch.is_grad_enabled():
            return
        if not any(".".join(_module(frame)[:2]) == "preempt._exact" for frame in untracked_state.frames()):
            self._unwrapped = digests.brief(batch)
            if self._stepped_at is None and self._attempt.tracked is None:
                self._before = self._state()

    def on_step(self) -> None:
        attempt, began, limits = self._attempt, time.monotonic(), self._orders.limits
        step, taken = attempt.steps, next(_steps_taken)
        limit = self._orders.steps if limits is None else limits.get(self._training, 1)
        if self._stepped_at is None and self._end_marker(-1).exists():
            limit = 0
        if step <= limit:
            self._tell_step(None if self._stepped_at is None else began - self._stepped_at)
        if step >= limit or (limits is None and taken >= limit):
            self._end_marker(0).touch()
            self.tell("limit" if step <= limit else "beyond")
            attempt.notify(Notice(Cause.REQUESTED, "the end of the drill", requeue=False))
        elif self._due is not None and step < limit - 1:
            self._disturb(self._due, step)
        self._stepped_at = time.monotonic()

    def on_exit(self, outcome: Outcome, *, forced: bool) -> None:
        _current.pop(os.getpid(), None)
        if self._stepped_at is not None and outcome.code == 0 and not forced:
            with contextlib.suppress(Exception):  # The process group may be gone.
                self.tell("final", step=self._attempt.steps, parts=self._tracked()[0])

    @property
    def _training(self) -> str:
        joined = self._attempt.phase is not Phase.ENTERED
        return os.path.relpath(self._attempt.dir, self._folder / orders.JOB) if joined else ""

    def _end_marker(self, offset: int) -> Path:
        """Says that the drill has ended this attempt, or the one that is `offset` from it."""
        return self._attempt.dir / f".drill-ended-{self._attempt.run.attempt + offset}"

    def _tell_step(self, seconds: float | None) -> None:
        attempt, config, parts = self._attempt, self._attempt.config, self._state()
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
        style = "self" if attempt.saves_itself else "adapter" if attempt.framework_state else "guard"
        first = {
            "before": self._before,
            "at_resume": self._at_resume,
            "style": "hooks" if style == "guard" and attempt.hooks.before_commit else style,
            "mode": config.mode,
            "lead_s": config.lead_s,
            "real_dir": self._real_dir,
        }
        self.tell(
            "step", step=attempt.steps, parts=parts, seconds=seconds, **(first if seconds is None else {})
        )
        self._batches, self._unwrapped, self._before = {}, None, None

    def _state(self) -> list[Part]:
        try:
            parts, saved = self._tracked()
        except Exception as error:
            self.tell("blind", error=f"{type(error).__name__}: {error}")
            raise
        items = tracked.items.values() if (tracked := self._attempt.tracked) else ()
        return parts + untracked_state.look_around([item.obj for item in items], saved)

    def _tracked(self) -> tuple[list[Part], dict[str, Any]]:
        tracked, extra = self._attempt.tracked, self._attempt.framework_state
        items = tracked.items if tracked else {}
        # A loader's state tells how far it has prefetched. Its batches are compared instead.
        saved = {name: item.get() for name, item in items.items() if not isinstance(item.obj, DataLoader)}
        saved.update(extra() if extra and tracked else {})
        parts = [
            Part(name=str(name), role="tracked", kind="state", values=digests.values(name, state))
            for name, state in saved.items()
        ]
        return parts, saved

    def _disturb(self, index: int, step: int) -> None:
        stop, attempt = self._orders.stops[index], self._attempt
        chosen, managed = stop.rank % attempt.size == attempt.rank, attempt.config.mode == "managed"
        # A preemption reaches every rank's children. The other stops, on one rank, test the agreement.
        if stop.training != self._training or not (chosen or (managed and stop.kind == "SIGTERM")):
            return
        if step < stop.step:
            # So that the kill comes during a periodic save, or after one.
            if stop.kind == "SIGKILL" and not self._save_asked and 2 <= stop.step - step <= 4:
                self._save_asked = True
                attempt.notify(Notice(None, "the drill", periodic=True))
            return
        self._due = None
        signum = signal_number(attempt.config.signal) if stop.kind == "warning" else signal.Signals[stop.kind]
        if not chosen:
            return _signal_tree(signum)
        orders.fired_marker(self._folder, index).touch()
        if managed or signum is signal.SIGKILL:
            self.tell("fired", index=index, step=step, signal=signum.name)
            _signal_tree(signum)
        else:  # The signals belong to someone else, who would ask the real Slurm for a requeue.
            self.tell("fired", index=index, step=step, signal="request_stop()")
            attempt.notify(Notice(Cause.REQUESTED, "request_stop()"))


def _signal_tree(signum: int) -> None:
    """Children first, as Slurm does. SIGKILL stands for a crash, which leaves them behind."""
    if signum != signal.SIGKILL and (below := process_tree.descendants(os.getpid())):
        # From another process, since a worker obeys the SIGTERM of its owner.
        pids = [str(each.pid) for each in below]
        subprocess.run(["/bin/sh", "-c", 'kill "$@"', "sh", f"-{int(signum)}", *pids], capture_output=True)
    os.kill(os.getpid(), signum)


def _module(frame: Any) -> list[str]:
    return str(frame.f_globals.get("__name__")).split(".")
