"""Runs the drill from start to verdict.

The command first runs undisturbed, which gives the reference. It then runs with the planned stops, and is
started again after each, as a requeue would do. If all steps are equal, the verdict is "exact". If a step
differs after a stop, the command runs undisturbed once more, to tell a script that resumes badly from one
that is not repeatable at all. That run also shows which variables differ anyway, as timers do. Any check may
end the drill early by raising `_Verdict`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from preempt._run import history, record
from preempt._tools.drill import diagnose, reach
from preempt._tools.drill.compare import Mismatch, Reference, TracedAttempt
from preempt._tools.drill.diagnose import Diagnosis
from preempt._tools.drill.orders import Orders, PlannedStop
from preempt._tools.drill.reach import Reach
from preempt._tools.drill.report import Difference, Disturbance, DrillReport
from preempt._tools.drill.stage import Execution, Stage, scratch_folder
from preempt._tools.drill.trace import Event, Part, only
from preempt.config import Config
from preempt.errors import ConfigError

UNDISTURBED, DISTURBED, REPEATED = "undisturbed", "disturbed", "repeated"
MIN_STEPS = 3
# Samples and untracked objects are reported first, since the tracked state only follows from them.
_ORDER_OF_KEYS = {"batches": 0, "variable": 2, "state": 3}
# How the C library, torch and SQLite say that a write was refused.
_FAILED_WRITE = re.compile(
    "permission denied|read-?only|cross-device|value too large|not permitted|resource busy|cannot be opened|"
    "unable to open|input/output error",
    re.IGNORECASE,
)


@dataclasses.dataclass(frozen=True)
class Options:
    steps: int | None = None
    """None lets `reach` decide how far the runs go."""
    stops: int = 3
    seed: int = 0
    timeout_s: float = 180.0
    ignore: Sequence[str] = ()
    scratch: Path | None = None
    keep: bool = False
    protects_files: bool = True
    place: Callable[[Mapping[str, Reach], int, int], tuple[PlannedStop, ...]] = reach.place_stops


class _Verdict(Exception):
    """Ends the drill early."""

    def __init__(self, verdict: str, message: str, launch: Execution | None = None) -> None:
        self.verdict, self.message, self.launch = verdict, message, launch


def drill(
    command: Sequence[str],
    options: Options,
    watch: Callable[[str, Event], None],
    env: Mapping[str, str] = os.environ,
) -> DrillReport:
    """Calls `watch(run, event)` for each event of the trace as it comes, and for each launch and exit."""
    if not command:
        raise ConfigError(
            "there is nothing to drill. Give a command, as in: preempt drill -- python train.py"
        )
    if shutil.which(command[0]) is None:
        hint = f"Try: python {command[0]}" if command[0].endswith(".py") else "Check its name and PATH."
        raise ConfigError(f"{command[0]!r} is not a program that can be run. {hint}")
    Config()  # A bad PREEMPT_ variable fails here, and not as the job's error.
    with scratch_folder(options.scratch, keep=options.keep) as scratch:
        report = DrillReport(seed=options.seed, scratch=scratch if options.keep else None)
        stage = Stage(command, scratch, options.timeout_s, watch, env, protects_files=options.protects_files)
        try:
            with contextlib.closing(stage):
                _Drill(stage, options, report).run()
        except _Verdict as end:
            report.verdict, report.message = end.verdict, end.message
            report.output = end.launch.tail() if end.launch else None
            if stage.protection.advice and _FAILED_WRITE.search(report.output or ""):
                report.notes.append(stage.protection.advice)
    return report


def lead_for(step_s: float, save_s: float) -> int:
    """The `lead_s` to recommend: twice a step and a save, and 10 s for the requeue, rounded up."""
    return 10 * math.ceil((2 * (step_s + save_s) + 10) / 10)


class _Drill:
    def __init__(self, stage: Stage, options: Options, report: DrillReport) -> None:
        self._stage = stage
        self._options = options
        self._report = report

    def run(self) -> None:
        options, report = self._options, self._report
        orders = Orders(options.steps or reach.FEWEST_STEPS, may_go_on=options.steps is None)
        first = self._undisturbed(UNDISTURBED, orders)
        reference = self._reference = Reference(first.events, options.ignore)
        self._describe(first)
        stops = options.place(reference.trainings, options.stops, options.seed)
        if not stops:
            raise _Verdict(
                "not_drilled",
                f"the script took only {report.steps} step(s), and a drill needs {MIN_STEPS} in one guard.",
            )
        # One more step for a training that has finished, to see whether it goes on when it should not.
        limits = {
            name: each.steps + 1 if each.is_finished else each.steps
            for name, each in reference.trainings.items()
        }
        attempts, mismatch = self._disturbed(Orders(orders.steps, limits, stops), first.code)
        self._note_what_was_not_reached()
        unstopped = list(itertools.takewhile(lambda attempt: not attempt.number, attempts))
        reference.note_unsteady(unstopped)
        if mismatch is not None and mismatch.attempt in unstopped:
            self._report_not_repeatable(mismatch)
        elif reference.first_mismatch(attempts, variables=True) is None:
            self._report_no_difference(attempts)
        else:
            self._compare_with_repeat(attempts, Orders(orders.steps, limits))

    def _compare_with_repeat(self, attempts: list[TracedAttempt], orders: Orders) -> None:
        """Something differs after a stop. A second undisturbed run shows whether the stop is to blame."""
        reference = self._reference
        repeated = reference.attempts(self._undisturbed(REPEATED, orders).events)
        reference.note_unsteady(repeated)
        without_stops = reference.first_mismatch(repeated)
        mismatch = reference.first_mismatch(attempts, variables=True)
        if without_stops is not None:
            self._report_not_repeatable(without_stops)
        elif mismatch is None:
            self._report_no_difference(attempts)
        else:
            self._report_difference(
                mismatch, "resumes_badly", "the resumed run differs from the undisturbed one"
            )
            self._report.cause = diagnose.of_resume(reference, mismatch)

    def _report_not_repeatable(self, mismatch: Mismatch) -> None:
        self._report_difference(mismatch, "not_repeatable", "two runs differ with no stop at all")
        self._report.cause = diagnose.of_repeat(self._reference, mismatch)

    def _report_no_difference(self, attempts: list[TracedAttempt]) -> None:
        report, reference = self._report, self._reference
        report.notes += diagnose.untracked_but_harmless(reference, attempts)
        unsteady = sorted(reference.unsteady & reference.changing)
        if unsteady:
            keys = ", ".join(unsteady[:8])
            report.notes.append(f"These differ between runs with no stop, so they were not compared: {keys}.")
        if not self._has_learned_after_a_stop(attempts):
            has_learned = any(each.last_change for each in reference.trainings.values())
            when = "after a stop" if has_learned else f"in {report.steps} steps"
            raise _Verdict(
                "not_drilled",
                f"no weight changed {when}, so a lost state could not have shown. Set --steps to a number "
                "beyond the step at which learning starts.",
            )
        report.verdict = "exact"
        report.message = f"all {report.steps} steps equal the undisturbed run, bit for bit."

    def _has_learned_after_a_stop(self, attempts: list[TracedAttempt]) -> bool:
        for attempt in attempts:
            last_change = self._reference.trainings[attempt.training].last_change or 0
            if attempt.number and last_change > attempt.resumed_at:
                return True
        return False

    def _note_what_was_not_reached(self) -> None:
        resumed_at: dict[str, list[int]] = {}
        for stop in self._report.stops:
            if stop.resumed_at is not None:
                resumed_at.setdefault(stop.training, []).append(stop.resumed_at)
        self._report.not_reached = reach.not_reached(self._reference.trainings, resumed_at)

    def _undisturbed(self, run: str, orders: Orders) -> Execution:
        launch = next(self._stage.launches(run, orders))
        self._check_probe_events(launch)
        entered, steps = only("open", launch.events), only("step", launch.events)
        if launch.code is None:
            problem = self._timeout_message(launch)
        elif launch.code and not only("limit", launch.events):
            failure = f"the command failed with exit code {launch.code}, with nothing disturbing it."
            problem = _refusal(launch, "the guard refused the script") or failure
        elif not entered:
            problem = (
                "the command ended without entering a guard. Put the training inside "
                "`with preempt.Guard() as guard:`, or add the PreemptCallback."
            )
        elif not steps:
            problem = (
                "the script entered a guard, but took no step. Call guard.step() after each optimizer step."
            )
        else:
            return launch
        raise _Verdict("not_drilled", problem, launch)

    def _describe(self, launch: Execution) -> None:
        report, reference, rows = self._report, self._reference, only("step", launch.events)
        report.steps = sum(each.steps for each in reference.trainings.values())
        report.ranks = max(each.ranks for each in reference.trainings.values())
        parts = (part for row in rows for part in row["parts"] if self._is_worth_naming(part))
        names = ("sample order" if part["kind"] == "batches" else part["name"] for part in parts)
        report.compared = list(dict.fromkeys(names))
        report.longest_step_s = max((row["seconds"] or 0.0 for row in rows), default=None)
        report.configured_lead_s = min(first["lead_s"] for first in reference.first_steps.values())
        if not report.compared:
            raise _Verdict(
                "not_drilled", "there is no state to compare. Give the model and optimizer to guard.resume()."
            )
        for mode in {first["mode"] for first in reference.first_steps.values()} - {"managed"}:
            report.notes.append(
                f"With mode={mode} the signals are not the guard's, so request_stop() stood in for them, "
                "and their owner has not been drilled."
            )

    def _is_worth_naming(self, part: Part) -> bool:
        """Constants, such as the script's options, are not."""
        if part["role"] == "hint" or not part["values"]:
            return False
        return part["kind"] != "variable" or not self._reference.changing.isdisjoint(part["values"])

    def _disturbed(
        self, orders: Orders, usual_code: int | None
    ) -> tuple[list[TracedAttempt], Mismatch | None]:
        reference, events, attempts = self._reference, [], []
        for launch in self._stage.launches(DISTURBED, orders):
            self._check_probe_events(launch)
            events += launch.events
            attempts, fired = reference.attempts(events), only("fired", launch.events)
            self._report.stops += [self._disturbance(orders, event, launch) for event in fired]
            self._time_stops()
            self._check_resumes(attempts, only("fired", events), launch)
            if mismatch := reference.first_mismatch(attempts):
                return attempts, mismatch
            bad = "resumes_badly" if self._report.stops else "not_drilled"
            if launch.code is None:
                raise _Verdict(bad, self._timeout_message(launch), launch)
            reached = {attempt.training: attempt.rows[-1]["step"] for attempt in attempts}
            short = [name for name, each in reference.trainings.items() if reached.get(name, 0) < each.steps]
            if fired and (short or launch.code != usual_code):
                continue
            if launch.code != usual_code and (launch.code or not short) and not only("limit", launch.events):
                when = "when it was started again" if self._report.stops else "in its second run"
                failure = f"the command failed with exit code {launch.code} {when}."
                raise _Verdict(
                    bad, _refusal(launch, f"the guard refused the script {when}") or failure, launch
                )
            if short:
                name = short[0]
                expected = reference.trainings[name].steps
                ends = f"at step {reached.get(name, 0)}, but undisturbed it reaches {expected}"
                raise _Verdict(bad, f"the second run ended {ends}.", launch)
            break
        if not any(stop.resumed_at is not None for stop in self._report.stops):
            raise _Verdict("not_drilled", "no step was left to take after a stop. Raise --steps.")
        self._check_folder_stays(attempts)
        return attempts, None

    def _disturbance(self, orders: Orders, fired: Event, launch: Execution) -> Disturbance:
        kind, run_dir = orders.stops[fired["index"]].kind, self._stage.run_dir(DISTURBED, fired["training"])
        stop = Disturbance(kind, fired["signal"], fired["training"], fired["step"], fired["rank"])
        recorded = history.summarize(run_dir, record.read(run_dir)).attempts
        attempt = next((each for each in recorded if each.number == fired["attempt"]), None)
        stop.exit_code = launch.code if attempt is None or attempt is recorded[-1] else attempt.exit_code
        if attempt is not None and attempt.notice == stop.signal and (attempt.saved_step or 0) >= stop.step:
            stop.saved_step = attempt.saved_step
            stop.signal_to_saved_s = attempt.signal_to_saved_s or max(attempt.ended_at - fired["at"], 0.0)
        return stop

    def _time_stops(self) -> None:
        report = self._report
        if times := [stop.signal_to_saved_s for stop in report.stops if stop.signal_to_saved_s is not None]:
            report.signal_to_saved_s = max(times)
            report.lead_s = lead_for(report.longest_step_s or 0.0, max(times))

    def _check_resumes(self, attempts: list[TracedAttempt], fired: list[Event], launch: Execution) -> None:
        """Check that each stop led to a checkpoint, and that the next attempt went on from it.

        Comparing steps would not show this: a job that starts from zero each time has the right bits too.
        """
        for stop, event in zip(self._report.stops, fired, strict=True):
            later = (
                attempt
                for attempt in attempts
                if attempt.training == stop.training and attempt.number > event["attempt"]
            )
            anew = 0 if _started_from_zero(event, attempts) else None
            stop.resumed_at = next((attempt.resumed_at for attempt in later), anew)
            if stop.kind == "SIGKILL" or launch.code is None:
                continue
            if stop.saved_step is None:
                raise _Verdict(
                    "resumes_badly", f"{stop.signal} at step {stop.step} led to no checkpoint.", launch
                )
            if stop.resumed_at is not None and stop.resumed_at < stop.saved_step:
                self._report.cause = Diagnosis(
                    "starts-over",
                    "The script does not load what was saved, or removes it when it starts.",
                    "Call guard.resume(), and leave the contents of guard.dir alone.",
                )
                lost = f"stopped at step {stop.saved_step}, but went on from step {stop.resumed_at}"
                raise _Verdict("resumes_badly", f"the job {lost}.")

    def _check_probe_events(self, launch: Execution) -> None:
        for event in only("blind", launch.events):
            raise _Verdict("not_drilled", f"the tracked state could not be read: {event['error']}", launch)

    def _timeout_message(self, launch: Execution) -> str:
        steps, span = only("step", launch.events), f"{self._options.timeout_s:g} s"
        if only("fired", launch.events) or only("limit", launch.events):
            problem = f"the command had not ended {span} after it was told to stop"
        elif steps:
            problem = f"no step came for {span} after step {steps[-1]['step']}"
        elif launch.events:
            problem = f"the script entered a guard, but called no guard.step() in {span}"
        else:
            problem = f"no guard was entered in {span}"
        return f"{problem}, so it was ended. If it is only slow, raise --timeout."

    def _report_difference(self, mismatch: Mismatch, verdict: str, what: str) -> None:
        report, row = self._report, mismatch.row
        changes = sorted(mismatch.changes, key=lambda change: _ORDER_OF_KEYS.get(change.part["kind"], 1))
        keys = [change.key for change in changes] or ["steps"]
        values = (
            (changes[0].expected, changes[0].found) if changes else (str(row["step"] - 1), str(row["step"]))
        )
        report.difference = Difference(row["training"], row["step"], row["rank"], keys[0], keys, *values)
        when = "at its end, after" if row["event"] == "final" else "from"
        where = f" of {row['training']}" if len(self._reference.trainings) > 1 else ""
        rank = f" on rank {row['rank']}" if row["size"] > 1 else ""
        report.verdict, report.message = verdict, f"{what} {when} step {row['step']}{where}{rank}."

    def _check_folder_stays(self, attempts: list[TracedAttempt]) -> None:
        for training in self._reference.trainings:
            dirs = list(
                dict.fromkeys(
                    attempt.rows[0]["real_dir"] for attempt in attempts if attempt.training == training
                )
            )
            if len(dirs) > 1:
                self._report.cause = Diagnosis(
                    "folder-changes",
                    f"The script's own dir differs on each start: {dirs[0]}, then {dirs[1]}.",
                    "Leave dir unset, or name it after the job's id. If it does stay the same under Slurm, "
                    "drill with a fixed one.",
                )
                raise _Verdict(
                    "resumes_badly",
                    "all steps are equal in the drill's folder, but a job would start from zero.",
                )


def _refusal(launch: Execution, introduction: str) -> str | None:
    """The guard's own message, if it has ended the script with an error."""
    errors = only("error", launch.events)
    return f"{introduction}: {errors[0]['message']}" if errors else None


def _started_from_zero(fired: Event, attempts: list[TracedAttempt]) -> bool:
    """Whether the stopped attempt has two first steps, as when the next one has emptied the folder."""
    first_step = fired["training"], fired["attempt"], fired["rank"], 1
    rows = (row for attempt in attempts for row in only("step", attempt.rows))
    return sum((row["training"], row["attempt"], row["rank"], row["step"]) == first_step for row in rows) > 1
