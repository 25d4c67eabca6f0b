"""The drill's part inside the job: digests every step, and sends the signals."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from preempt._base.launch_context import RunContext
from preempt._base.notice import Cause, Notice
from preempt._base.outcome import Outcome
from preempt._checkpoint.state import Tracked
from preempt._data import rng
from preempt._job.supervisor import process_tree
from preempt._script.inspection import FoundState, Inspection
from preempt._tools.drill import digests, orders, reach, trace
from preempt._tools.drill.protection import entry
from preempt._tools.drill.trace import Part, make_part
from preempt._training.attempt import Attempt
from preempt._training.observers import Observer
from preempt._training.phases import Phase
from preempt.config import Config, given, signal_number
from preempt.errors import ChildFailed, PreemptError

_steps_taken, _guards_made = itertools.count(1), itertools.count()
_dir_of_name: dict[str, object] = {}


def make_attempt(config: Config, *rest: Any) -> Attempt:
    """Each guard of a drilled script calls this in place of `Attempt`."""
    folder, context = Path(os.environ[orders.ENV]), RunContext.current()
    if entry.has_escaped(folder):
        raise PreemptError(
            "a service outside the drill has started this process, so the drill cannot protect your files "
            "from it. Drill a command that starts the training itself, such as python or torchrun."
        )
    chosen, number = given(config).get("dir") or os.environ.get("PREEMPT_DIR"), next(_guards_made)
    real_dir = os.path.abspath(Path(context.cwd, chosen)) if chosen else None
    if config.name and _dir_of_name.setdefault(config.name, real_dir) != real_dir:
        # Only the `dir` that the drill has overridden kept this training from an earlier one.
        config = Config(config, name=f"{config.name}-{context.scope}{number}")
    attempt = Attempt(config, *rest)
    attempt.observe(Probe(attempt, folder, real_dir))
    return attempt


@functools.cache
def _first_step_time() -> float:
    """The first call comes at this process's first step."""
    return time.monotonic()


class Probe(Observer):
    every_step = True

    def __init__(self, attempt: Attempt, folder: Path, real_dir: str | None) -> None:
        self._attempt, self._folder, self._real_dir = attempt, folder, real_dir
        self._orders = orders.Orders.read(folder)
        self._trace = trace.TraceWriter(folder)
        # Chosen before the ranks meet, so that one that outlives a stop cannot go on to the next.
        unfired = (n for n in range(len(self._orders.stops)) if not orders.fired_marker(folder, n).exists())
        self._due = next(unfired, None)
        self._batches: dict[str, list[str]] = {}
        self._before: list[Part] | None = None
        self._reach = reach.Reach()
        self._weights: list[str] = []
        """Their digests at the last step."""
        self._epochs = 0
        self._epoch_began_at: int | None = None
        self._last_step: int | None = None
        """Known once the drill has ended the run."""
        self._stepped_at: float | None = None
        self._save_asked = False
        self._trace.add("open")

    def tell(self, event: str, **fields: Any) -> None:
        attempt = self._attempt
        number = attempt.run.attempt if self._training else 0
        self._trace.add(
            event, training=self._training, attempt=number, rank=attempt.rank, size=attempt.size, **fields
        )

    def on_epoch_start(self) -> None:
        if self._epoch_began_at != self._attempt.steps:  # An epoch with no step does not count.
            self._epochs += 1
        self._epoch_began_at = self._attempt.steps

    def on_batch(self, name: str, batch: Any) -> None:
        if self._stepped_at is None and self._before is None and self._attempt.steps:
            self._before = self._tracked_parts()
        self._batches.setdefault(name, []).append(digests.brief(batch))

    def on_step(self) -> None:
        began, step, limit = time.monotonic(), self._attempt.steps, self._limit()
        is_beyond = limit is not None and step > limit
        if not is_beyond:
            self._tell_step(None if self._stepped_at is None else began - self._stepped_at)
        is_last = self._has_gone_far_enough() if limit is None else step >= limit
        if is_last:
            self._last_step = step if limit is None else limit
            self._end_marker(0).touch()
            self.tell("beyond" if is_beyond else "limit")
            self._attempt.notify(Notice(Cause.REQUESTED, "the end of the drill", requeue=False))
        elif self._due is not None and limit is not None and step < limit - 1:
            self._disturb(self._due, step)
        self._stepped_at = time.monotonic()

    def _limit(self) -> int | None:
        """This training's last step. None while the first run has yet to find out."""
        if self._stepped_at is None and self._end_marker(-1).exists():
            return 0
        if self._orders.limits is not None:
            return self._orders.limits.get(self._training, 1)
        return self._last_step

    def _has_gone_far_enough(self) -> bool:
        """Call this once at each step of the first run. The steps of all its trainings count together."""
        taken, first_step_time = max(next(_steps_taken), self._attempt.steps), _first_step_time()
        if taken < self._orders.steps:
            return False
        is_at_a_bound = taken >= reach.MOST_STEPS or time.monotonic() - first_step_time >= reach.MOST_SECONDS
        return not self._orders.may_go_on or self._reach.is_enough or is_at_a_bound

    def on_exit(self, outcome: Outcome, *, forced: bool) -> None:
        error = sys.exc_info()[1]  # The one that is leaving the guard's block.
        if isinstance(error, PreemptError) and not isinstance(error, ChildFailed):
            with contextlib.suppress(PreemptError):  # The guard may have refused before it had a folder.
                self.tell("error", message=str(error))
        if self._stepped_at is not None and outcome.code == 0 and not forced:
            with contextlib.suppress(Exception):  # The process group may be gone.
                self.tell("final", step=self._attempt.steps, parts=self._read_tracked())

    @property
    def _training(self) -> str:
        joined = self._attempt.phase is not Phase.ENTERED
        return os.path.relpath(self._attempt.dir, self._folder / orders.JOB) if joined else ""

    def _end_marker(self, offset: int) -> Path:
        """Says that the drill has ended this attempt, or the one that is `offset` from it."""
        return self._attempt.dir / f".drill-ended-{self._attempt.run.attempt + offset}"

    def _tell_step(self, seconds: float | None) -> None:
        attempt = self._attempt
        inspection = Inspection(attempt.script, attempt.tracked or Tracked({}))
        tracked = self._tracked_parts()
        parts = tracked + _untracked_parts(inspection.findings)
        for name, batches in self._batches.items():
            parts.append(
                make_part(name, "tracked", "batches", {f"batches[{name!r}]": digests.brief(batches)})
            )
        for name, state in rng.capture().items():
            parts.append(make_part(f"{name} RNG", "hint", "rng", {name: digests.brief(state)}))
        weights = [digests.brief(weight) for weight in inspection.weights()]
        # In a script with no weights that we know, the tracked state stands in for them.
        learned = weights or [digests.brief([part["values"] for part in tracked])]
        row = {
            "step": attempt.steps,
            "has_weights": bool(weights),
            "has_learned": any(old != new for old, new in zip(self._weights, learned, strict=False)),
            "epochs": self._epochs,
        }
        self._reach.add({**row, "size": attempt.size})
        setting = self._setting(inspection) if seconds is None else {}
        self.tell("step", **row, parts=parts, seconds=seconds, **setting)
        self._batches, self._before, self._weights = {}, None, learned

    def _setting(self, inspection: Inspection) -> dict[str, Any]:
        """What only an attempt's first step tells."""
        attempt = self._attempt
        if attempt.saves_itself:
            style = "self"
        elif attempt.framework_state:
            style = "adapter"
        else:
            style = "hooks" if attempt.hooks.before_commit else "guard"
        return {
            "before": self._before,
            "style": style,
            "saves_variables": inspection.guard_saves_variables,
            "mode": attempt.config.mode,
            "lead_s": attempt.config.lead_s,
            "real_dir": self._real_dir,
        }

    def _tracked_parts(self) -> list[Part]:
        try:
            return self._read_tracked()
        except Exception as error:
            self.tell("blind", error=f"{type(error).__name__}: {error}")
            raise

    def _read_tracked(self) -> list[Part]:
        tracked, extra = self._attempt.tracked, self._attempt.framework_state
        items = tracked.items if tracked else {}
        # A loader's state tells how far it has prefetched. Its batches are compared instead.
        saved = {name: item.get() for name, item in items.items() if not isinstance(item.obj, DataLoader)}
        saved.update(extra() if extra and tracked else {})
        return [
            make_part(str(name), "tracked", "state", digests.values(name, state))
            for name, state in saved.items()
        ]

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


def _untracked_parts(findings: list[FoundState]) -> list[Part]:
    """One part for each variable."""
    parts: dict[tuple[str, str], Part] = {}
    for found in findings:
        # A loader may have drawn ahead from a generator. An ignored variable may differ, as the script says.
        only_explains = found.kind == "generator" or (found.kind == "variable" and found.is_ignored)
        role = "hint" if only_explains else "loose"
        new = make_part(found.variable, role, found.kind, {}, is_ignored=found.is_ignored)
        part = parts.setdefault((role, found.variable), new)
        with contextlib.suppress(Exception):  # Any object may raise when it is read. The drill then skips it.
            part["values"].update(digests.values(found.name, found.state))
    return list(parts.values())
