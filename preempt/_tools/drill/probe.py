"""The part of the drill that runs inside the user's command.

The drill names `make_attempt` in the command's environment, so each guard calls it, and gets a `Probe` as an
observer. At every step the probe writes the digests of the training state to the trace. It also sends the
signals of the planned stops, and ends the run at its last step.

The signals come from the probe, and not from the drill's own process, so that each arrives at a known step.
"""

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
from preempt._checkpoint.tracking.tracked import Tracked
from preempt._data import rng
from preempt._job.supervisor import process_tree
from preempt._script.inspection import FoundState, Inspection
from preempt._tools.drill import coverage
from preempt._tools.drill.digests import digest_of, digests_by_key
from preempt._tools.drill.instructions import (
    FOLDER_VARIABLE,
    JOB_FOLDER,
    PlannedStop,
    ProbeInstructions,
    fired_marker,
)
from preempt._tools.drill.protection import entry
from preempt._tools.drill.trace import Part, TraceWriter, make_part
from preempt._training.attempt import Attempt
from preempt._training.observers import Observer
from preempt._training.phases import Phase
from preempt.config import Config, given, signal_number
from preempt.errors import ChildFailed, PreemptError

# A script may run several trainings in one process. These three hold what their probes share.
_steps_taken = itertools.count(1)
_guards_made = itertools.count()
_first_dir_by_name: dict[str, str | None] = {}


def make_attempt(config: Config, *rest: Any) -> Attempt:
    """Return an `Attempt` that has a probe.

    Each guard of a drilled script calls this in place of `Attempt`.
    """
    folder = Path(os.environ[FOLDER_VARIABLE])
    context = RunContext.current()
    if entry.has_escaped(folder):
        raise PreemptError(
            "a service outside the drill has started this process, so the drill cannot protect your files "
            "from it. Drill a command that starts the training itself, such as python or torchrun."
        )
    guard_number = next(_guards_made)
    real_dir = _dir_without_the_drill(config, context)
    if config.name and _first_dir_by_name.setdefault(config.name, real_dir) != real_dir:
        # An earlier training had the same name in another `dir`. The drill overrides `dir`, so the two would
        # share one folder unless this one gets a new name.
        config = Config(config, name=f"{config.name}-{context.scope}{guard_number}")
    attempt = Attempt(config, *rest)
    attempt.observe(Probe(attempt, folder, real_dir))
    return attempt


def _dir_without_the_drill(config: Config, context: RunContext) -> str | None:
    """Return the absolute path of the `dir` that the user has chosen, or None if there is none."""
    chosen = given(config).get("dir") or os.environ.get("PREEMPT_DIR")
    if not chosen:
        return None
    return os.path.abspath(Path(context.cwd, chosen))


@functools.cache
def _first_step_time() -> float:
    """Return the time of the first call, which comes at this process's first step."""
    return time.monotonic()


class Probe(Observer):
    """Traces one attempt on one rank, and carries out the drill's instructions.

    `folder` is the drill run's.
    """

    every_step = True

    def __init__(self, attempt: Attempt, folder: Path, real_dir: str | None) -> None:
        self._attempt = attempt
        self._folder = folder
        self._real_dir = real_dir
        self._instructions = ProbeInstructions.read(folder)
        self._trace = TraceWriter(folder)
        # The stop is chosen now, before the ranks meet, so that all ranks choose the same one. If they chose
        # later, a rank that outlives one stop could go on to the next.
        self._next_stop = self._first_stop_not_fired()
        """The index of the stop that this attempt makes, or None if no stop is left for it."""
        self._has_asked_for_save = False

        self._batches: dict[str, list[str]] = {}
        """The digests of each loader's batches since the last step."""
        self._state_before_first_batch: list[Part] | None = None
        self._weights: list[str] = []
        """The digests of the weights at the last step."""
        self._coverage = coverage.TrainingCoverage()
        self._epochs = 0
        self._epoch_began_at_step: int | None = None
        self._last_step: int | None = None
        """The step at which the probe has ended the run, once it has."""
        self._stepped_at: float | None = None
        """The time of the last step. It is None until this attempt has taken one."""
        self._trace.add("open")

    def _first_stop_not_fired(self) -> int | None:
        """Return the index of the first planned stop that no earlier start has made, if there is one."""
        for index in range(len(self._instructions.stops)):
            if not fired_marker(self._folder, index).exists():
                return index
        return None

    # The attempt calls the next four methods.

    def on_epoch_start(self) -> None:
        """Count an epoch, so that the drill can run until the first one has ended."""
        if self._epoch_began_at_step != self._attempt.steps:  # An epoch with no step does not count.
            self._epochs += 1
        self._epoch_began_at_step = self._attempt.steps

    def on_batch(self, name: str, batch: Any) -> None:
        """Keep the digest of a batch from the loader `name`, for the next step's event."""
        is_first_batch = self._stepped_at is None and self._state_before_first_batch is None
        if is_first_batch and self._attempt.steps:
            # The attempt has resumed. This state shows whether the script has changed what was loaded.
            self._state_before_first_batch = self._tracked_parts_or_report()
        self._batches.setdefault(name, []).append(digest_of(batch))

    def on_step(self) -> None:
        """Trace the step that has just ended. Then end the run or send a signal, if one of those is due."""
        now = time.monotonic()
        step = self._attempt.steps
        limit = self._step_limit()
        if limit is None:
            self._trace_step(now)
            if self._has_gone_far_enough():
                self._end_run(step, "limit")
        elif step > limit:
            self._end_run(limit, "beyond")
        else:
            self._trace_step(now)
            if step == limit:
                self._end_run(limit, "limit")
            elif self._next_stop is not None and step < limit - 1:  # A stop must leave a step to compare.
                self._make_stop_if_due(self._next_stop, step)
        self._stepped_at = time.monotonic()  # The time for the digests is not counted as part of a step.

    def on_exit(self, outcome: Outcome, *, forced: bool) -> None:
        """Trace the guard's own error if it has raised one, or the final state if training has finished."""
        error = sys.exc_info()[1]  # This is the exception that is leaving the guard's block, if any.
        if isinstance(error, PreemptError) and not isinstance(error, ChildFailed):
            with contextlib.suppress(PreemptError):  # The guard may have refused before it had a folder.
                self._add_event("error", message=str(error))
        has_finished = outcome.code == 0 and not forced
        if has_finished and self._stepped_at is not None:
            with contextlib.suppress(Exception):  # The process group may be gone.
                self._add_event("final", step=self._attempt.steps, parts=self._tracked_parts())

    # Ending the run.

    def _step_limit(self) -> int | None:
        """Return this training's last step, or None while the first run has yet to find it."""
        if self._stepped_at is None and self._end_marker(self._attempt.run.attempt - 1).exists():
            return 0  # The drill has ended the previous attempt, and a wrapper has started it again.
        if self._instructions.limits is not None:
            return self._instructions.limits.get(self._training, 1)
        return self._last_step

    def _has_gone_far_enough(self) -> bool:
        """Return whether the first run may end. Call this once at each of its steps.

        The steps of all trainings in this process count together.
        """
        steps = max(next(_steps_taken), self._attempt.steps)
        began_at = _first_step_time()
        if steps < self._instructions.steps:
            return False
        if not self._instructions.may_go_on or self._coverage.is_enough:
            return True
        return (
            steps >= coverage.DEFAULT_MAX_STEPS or time.monotonic() - began_at >= coverage.DEFAULT_MAX_SECONDS
        )

    def _end_run(self, last_step: int, event: str) -> None:
        """Have the guard stop for good, and tell the drill so by an event of this kind."""
        self._last_step = last_step
        self._end_marker(self._attempt.run.attempt).touch()
        self._add_event(event)
        self._attempt.notify(Notice(Cause.REQUESTED, "the end of the drill", requeue=False))

    def _end_marker(self, attempt_number: int) -> Path:
        """Return the path of the file which says that the drill has ended the attempt with this number."""
        return self._attempt.dir / f".drill-ended-{attempt_number}"

    # Writing the trace.

    @property
    def _training(self) -> str:
        """The name of this training's folder. It is empty until the ranks have met and chosen one."""
        if self._attempt.phase is Phase.ENTERED:
            return ""
        return os.path.relpath(self._attempt.dir, self._folder / JOB_FOLDER)

    def _add_event(self, event: str, **fields: Any) -> None:
        """Write an event to the trace, with the fields that say who has written it."""
        attempt = self._attempt
        training = self._training
        number = attempt.run.attempt if training else 0
        self._trace.add(
            event, training=training, attempt=number, rank=attempt.rank, size=attempt.size, **fields
        )

    def _trace_step(self, ended_at: float) -> None:
        """Write the event for the step that has just ended."""
        attempt = self._attempt
        inspection = Inspection(attempt.script, attempt.tracked or Tracked({}))
        tracked = self._tracked_parts_or_report()
        parts = tracked + _untracked_parts(inspection.findings)
        for name, batches in self._batches.items():
            parts.append(make_part(name, "tracked", "batches", {f"batches[{name!r}]": digest_of(batches)}))
        for name, state in rng.capture().items():
            parts.append(make_part(f"{name} RNG", "hint", "rng", {name: digest_of(state)}))

        weights = [digest_of(weight) for weight in inspection.weights()]
        has_weights = bool(weights)
        if not has_weights:  # Then any change of the tracked state counts as learning.
            weights = [digest_of([part["values"] for part in tracked])]
        progress = {
            "step": attempt.steps,
            "has_weights": has_weights,
            "has_learned": any(old != new for old, new in zip(self._weights, weights, strict=False)),
            "epochs": self._epochs,
        }
        self._coverage.add({**progress, "size": attempt.size})

        if self._stepped_at is None:
            self._add_event(
                "step", **progress, parts=parts, seconds=None, **self._facts_of_attempt(inspection)
            )
        else:
            self._add_event("step", **progress, parts=parts, seconds=ended_at - self._stepped_at)
        self._batches = {}
        self._state_before_first_batch = None
        self._weights = weights

    def _facts_of_attempt(self, inspection: Inspection) -> dict[str, Any]:
        """Return the fields that only the first step of an attempt has."""
        attempt = self._attempt
        # The style says who saves the state, which decides what advice the drill gives.
        if attempt.saves_itself:
            style = "self"  # The script does, with its own code.
        elif attempt.framework_state:
            style = "adapter"  # Lightning or the Hugging Face Trainer does.
        elif attempt.hooks.before_commit:
            style = "hooks"  # The guard does, but the script's hooks add to the checkpoint.
        else:
            style = "guard"
        return {
            "before": self._state_before_first_batch,
            "style": style,
            "saves_variables": inspection.guard_saves_variables,
            "mode": attempt.config.mode,
            "lead_s": attempt.config.lead_s,
            "real_dir": self._real_dir,  # The folder that the guard would use outside the drill.
        }

    def _tracked_parts_or_report(self) -> list[Part]:
        """Return the tracked parts. If they cannot be read, tell the drill why before the error goes on."""
        try:
            return self._tracked_parts()
        except Exception as error:
            self._add_event("blind", error=f"{type(error).__name__}: {error}")
            raise

    def _tracked_parts(self) -> list[Part]:
        """Return a part for each object that was given to `resume()`, or that a framework saves."""
        tracked = self._attempt.tracked
        if not tracked:
            return []
        # A loader's state depends on how far it has prefetched, so we compare its batches instead.
        states = {
            name: item.get() for name, item in tracked.items.items() if not isinstance(item.obj, DataLoader)
        }
        read_framework_state = self._attempt.framework_state
        if read_framework_state:
            states.update(read_framework_state())
        return [
            make_part(str(name), "tracked", "state", digests_by_key(name, state))
            for name, state in states.items()
        ]

    # Making the stops.

    def _make_stop_if_due(self, index: int, step: int) -> None:
        """Send this rank's signal for the planned stop, if its step has come."""
        stop = self._instructions.stops[index]
        attempt = self._attempt
        is_chosen_rank = stop.rank % attempt.size == attempt.rank
        guard_has_the_signals = attempt.config.mode == "managed"
        # SIGTERM stands for a preemption, which reaches every rank and its children. The other stops reach
        # one rank only, and so test that the ranks agree.
        reaches_every_rank = guard_has_the_signals and stop.kind == "SIGTERM"
        if stop.training != self._training:
            return
        if not is_chosen_rank and not reaches_every_rank:
            return
        if step < stop.step:
            self._ask_for_save_before_kill(stop, step)
            return

        self._next_stop = None
        signum = self._signal_for(stop)
        if not is_chosen_rank:
            _signal_own_process_tree(signum)
            return
        fired_marker(self._folder, index).touch()
        if guard_has_the_signals or signum is signal.SIGKILL:
            self._add_event("fired", index=index, step=step, signal=signum.name)
            _signal_own_process_tree(signum)
        else:
            # The signals belong to other code, such as Lightning, which would ask the real Slurm for a
            # requeue.
            self._add_event("fired", index=index, step=step, signal="request_stop()")
            attempt.notify(Notice(Cause.REQUESTED, "request_stop()"))

    def _signal_for(self, stop: PlannedStop) -> signal.Signals:
        """Return the signal to send. The warning is the one that the script's guard waits for."""
        if stop.kind == "warning":
            return signal_number(self._attempt.config.signal)
        return signal.Signals[stop.kind]

    def _ask_for_save_before_kill(self, stop: PlannedStop, step: int) -> None:
        """Ask for a periodic save a few steps before a kill, so that the kill comes during or after it."""
        if stop.kind != "SIGKILL" or self._has_asked_for_save:
            return
        if 2 <= stop.step - step <= 4:
            self._has_asked_for_save = True
            self._attempt.notify(Notice(None, "the drill", periodic=True))


def _signal_own_process_tree(signum: int) -> None:
    """Send the signal to this process's descendants and then to the process itself, as Slurm does.

    SIGKILL goes only to this process. It stands for a crash, which leaves the descendants behind.
    """
    if signum != signal.SIGKILL:
        pids = [str(process.pid) for process in process_tree.descendants(os.getpid())]
        if pids:
            # The signal must come from another process, since a worker obeys a SIGTERM from its own parent.
            kill = ["/bin/sh", "-c", 'kill "$@"', "sh", f"-{int(signum)}", *pids]
            subprocess.run(kill, capture_output=True)
    os.kill(os.getpid(), signum)


def _untracked_parts(findings: list[FoundState]) -> list[Part]:
    """Return one part for each of the script's variables that leads to untracked state."""
    parts: dict[tuple[str, str], Part] = {}
    for found in findings:
        # Two kinds of state may rightly differ. A loader may have drawn ahead from a generator, and the
        # script has said that an ignored variable does not matter.
        is_ignored_variable = found.kind == "variable" and found.is_ignored
        role = "loose"
        if found.kind == "generator" or is_ignored_variable:
            role = "hint"
        empty_part = make_part(found.variable, role, found.kind, {}, is_ignored=found.is_ignored)
        part = parts.setdefault((role, found.variable), empty_part)
        with contextlib.suppress(Exception):  # Any object may raise when it is read. The drill then skips it.
            part["values"].update(digests_by_key(found.name, found.state))
    return list(parts.values())
