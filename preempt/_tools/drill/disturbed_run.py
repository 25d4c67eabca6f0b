"""Runs the command with the planned stops, and starts it again after each, as a requeue would.

Equal steps are not enough to show that a script resumes. A script that starts from zero after each stop has
the right bits too. So after each start, we also check that its stops have led to checkpoints, and that the
next attempts have gone on from those.
"""

from __future__ import annotations

import math

from preempt._run import history, record
from preempt._tools.drill import early_verdicts
from preempt._tools.drill.compare import Mismatch, ReferenceRun, TracedAttempt
from preempt._tools.drill.diagnose import Diagnosis
from preempt._tools.drill.early_verdicts import EarlyVerdict
from preempt._tools.drill.instructions import ProbeInstructions
from preempt._tools.drill.report import DrillReport, DrillStop
from preempt._tools.drill.runner import CommandResult, CommandRunner
from preempt._tools.drill.trace import Event, of_kind

DISTURBED = "disturbed"
"""The name of this run, and of its folder."""
_REQUEUE_S = 10


class DisturbedRun:
    """The run with the stops. It adds each stop, and the times that the stops took, to the report."""

    def __init__(
        self,
        runner: CommandRunner,
        instructions: ProbeInstructions,
        reference: ReferenceRun,
        report: DrillReport,
    ) -> None:
        self.attempts: list[TracedAttempt] = []
        """The attempts of all starts so far."""
        self._runner = runner
        self._instructions = instructions
        self._reference = reference
        self._report = report
        self._events: list[Event] = []

    def run(self, undisturbed_code: int | None) -> Mismatch | None:
        """Run to the end, or to the first step that differs, and return that difference.

        Plain variables are not compared yet. `undisturbed_code` is the exit code that the last start should
        have. Raise `EarlyVerdict` if the command fails or does not resume.
        """
        for result in self._runner.starts(DISTURBED, self._instructions):
            self._take_in(result)
            self._check_resumes(result)
            mismatch = self._reference.first_mismatch(self.attempts)
            if mismatch is not None:
                return mismatch
            if not self._needs_another_start(result, undisturbed_code):
                break
        if all(stop.resumed_at is None for stop in self._report.stops):
            raise EarlyVerdict("not_drilled", "no step was left to take after a stop. Raise --steps.")
        self._check_folder_stays()
        return None

    def _take_in(self, result: CommandResult) -> None:
        """Add the events and the stops of one start."""
        early_verdicts.check_state_was_readable(result)
        self._events += result.events
        self.attempts = self._reference.attempts(self._events)

        report = self._report
        report.stops += [self._describe_stop(fired, result) for fired in of_kind("fired", result.events)]
        times = [stop.signal_to_saved_s for stop in report.stops if stop.signal_to_saved_s is not None]
        if times:
            report.signal_to_saved_s = max(times)
            report.lead_s = recommended_lead_s(report.longest_step_s or 0.0, max(times))

    def _describe_stop(self, fired: Event, result: CommandResult) -> DrillStop:
        """Join the probe's event for a stop with what the guard has written in the run's record."""
        kind = self._instructions.stops[fired["index"]].kind
        stop = DrillStop(kind, fired["signal"], fired["training"], fired["step"], fired["rank"])
        stop.exit_code = result.code
        run_dir = self._runner.run_dir(DISTURBED, fired["training"])
        recorded = history.summarize(run_dir, record.read(run_dir)).attempts
        attempt = next((each for each in recorded if each.number == fired["attempt"]), None)
        if attempt is None:
            return stop
        if attempt is not recorded[-1]:
            # A wrapper script has restarted the training, so the command's exit code is a later attempt's.
            stop.exit_code = attempt.exit_code
        saved_for_our_signal = attempt.notice == stop.signal and (attempt.saved_step or 0) >= stop.step
        if saved_for_our_signal:
            stop.saved_step = attempt.saved_step
            # A script that saves by itself leaves no time in the record. We then count until its exit.
            stop.signal_to_saved_s = attempt.signal_to_saved_s or max(attempt.ended_at - fired["at"], 0.0)
        return stop

    def _check_resumes(self, result: CommandResult) -> None:
        """Check that each stop has led to a checkpoint, and that the next attempt has gone on from it."""
        for stop, fired in zip(self._report.stops, of_kind("fired", self._events), strict=True):
            stop.resumed_at = self._step_resumed_at(fired)
            # A kill leaves no time to save. A command that fell silent gets another message, later.
            if stop.kind == "SIGKILL" or result.code is None:
                continue
            if stop.saved_step is None:
                message = f"{stop.signal} at step {stop.step} led to no checkpoint."
                raise EarlyVerdict("resumes_badly", message, result)
            if stop.resumed_at is not None and stop.resumed_at < stop.saved_step:
                self._report.cause = Diagnosis(
                    "starts-over",
                    "The script does not load what was saved, or removes it when it starts.",
                    "Call guard.resume(), and leave the contents of guard.dir alone.",
                )
                message = (
                    f"the job stopped at step {stop.saved_step}, but went on from step {stop.resumed_at}."
                )
                raise EarlyVerdict("resumes_badly", message)

    def _step_resumed_at(self, fired: Event) -> int | None:
        """Return the step from which training went on after this stop, or None if it has not gone on yet."""
        of_training = [attempt for attempt in self.attempts if attempt.training == fired["training"]]
        for attempt in of_training:
            if attempt.number > fired["attempt"]:
                return attempt.resumed_at
        # A script that empties the run's folder at its start gets the same attempt number again. That attempt
        # then seems to have taken step 1 twice.
        first_steps = []
        for attempt in of_training:
            if attempt.number == fired["attempt"]:
                first_steps += [row for row in of_kind("step", attempt.rows) if row["step"] == 1]
        ranks = [row["rank"] for row in first_steps]
        if ranks.count(fired["rank"]) > 1:
            return 0
        return None

    def _needs_another_start(self, result: CommandResult, undisturbed_code: int | None) -> bool:
        """Return whether a stop has cut this start short. Raise `EarlyVerdict` if anything else has."""
        # A failure before the first stop says nothing about how the script resumes.
        verdict = "resumes_badly" if self._report.stops else "not_drilled"
        if result.code is None:
            raise EarlyVerdict(
                verdict, early_verdicts.timeout_message(result, self._runner.timeout_s), result
            )

        trainings = self._reference.trainings
        last_steps = {attempt.training: attempt.rows[-1]["step"] for attempt in self.attempts}
        unfinished = [name for name in trainings if last_steps.get(name, 0) < trainings[name].steps]
        has_other_code = result.code != undisturbed_code
        is_cut_short = bool(unfinished) or has_other_code
        if is_cut_short and result.has("fired"):
            return True

        ended_early_with_success = result.code == 0 and bool(unfinished)
        has_failed = has_other_code and not ended_early_with_success
        if has_failed and not result.has("limit"):  # A run that the probe has ended may have any exit code.
            when = "when it was started again" if self._report.stops else "in its second run"
            raise EarlyVerdict(verdict, early_verdicts.failure_message(result, when), result)
        if unfinished:
            name = unfinished[0]
            message = (
                f"the second run ended at step {last_steps.get(name, 0)}, "
                f"but undisturbed it reaches {trainings[name].steps}."
            )
            raise EarlyVerdict(verdict, message, result)
        return False

    def _check_folder_stays(self) -> None:
        """Check that the script chooses the same `dir` in each start.

        The drill overrides that option, so a folder with the time in its name would pass all other checks.
        """
        for training in self._reference.trainings:
            chosen = [
                attempt.rows[0]["real_dir"] for attempt in self.attempts if attempt.training == training
            ]
            distinct = list(dict.fromkeys(chosen))
            if len(distinct) > 1:
                self._report.cause = Diagnosis(
                    "folder-changes",
                    f"The script's own dir differs on each start: {distinct[0]}, then {distinct[1]}.",
                    "Leave dir unset, or name it after the job's id. If it does stay the same under Slurm, "
                    "drill with a fixed one.",
                )
                raise EarlyVerdict(
                    "resumes_badly",
                    "all steps are equal in the drill's folder, but a job would start from zero.",
                )


def recommended_lead_s(step_s: float, save_s: float) -> int:
    """Return twice the time of a step and a save, plus time for the requeue, rounded up to whole tens."""
    needed_s = 2 * (step_s + save_s) + _REQUEUE_S
    return 10 * math.ceil(needed_s / 10)
