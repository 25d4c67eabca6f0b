"""An injector that follows a job through its starts, its commands and their retries, and numbers them."""

import dataclasses
from pathlib import Path

from benchmarks.chaos.injector import Attempt, Injector, saved_step
from tests.support.processes import free_port

RUNS = "preempt-runs"
_SLOW_STEP_S = 3


@dataclasses.dataclass
class Run(Attempt):
    """One run of one command. A retry is a new one, and so is a finished command that runs again."""

    fold: int = 0
    dir: Path | None = None
    """The run folder that its guard has taken."""
    resumed_at: int | None = None
    trained: int | None = None
    """How many steps it took, if it came to the end of its script."""


@dataclasses.dataclass
class Start:
    """One run of the batch script: a link of a chain, or what a submission or a requeue leads to."""

    job: str
    restarts: int
    runs: list[Run] = dataclasses.field(default_factory=list)
    codes: dict[int, int] = dataclasses.field(default_factory=dict)
    """The exit code of each fold's command, unless Slurm has ended the script first."""

    @property
    def is_preempted(self):
        return any("preemption" in run.names for run in self.runs)


class CombinedInjector(Injector):
    def __init__(self, plan, folder, disk):
        super().__init__(plan, None, disk)
        self.starts, self.cluster = [], None
        self._folder, self._planned = folder, list(plan["attempts"])

    def runs_of(self, fold):
        return [run for run in self.attempts if run.fold == fold]

    def _saved_step(self, fold):
        folders = [run.dir for run in self.runs_of(fold) if run.dir]
        return saved_step(folders[-1]) if folders else 0

    def release_children(self):
        """The faults that the child jobs so far were to sit through are over."""
        for path in self._folder.glob("child-*.id"):
            path.with_suffix(".go").touch()

    def note_saves(self, fold):
        """Note what the fold's runs have left, back to the last one that could save.

        A link of a chain may start while the link before it still saves, so only a resume settles that.
        """
        step = self._saved_step(fold)
        for run in reversed(self.runs_of(fold)):
            run.saved_after = step
            if run.resumed_at is not None:
                break
            run.saved_before = step

    def _answer(self, request):
        match request.get("news"):
            case "start":
                self.heal()
                self.starts.append(Start(request["job"], request["restarts"]))
                self.job = self.cluster.job(request["job"])
                return free_port()  # The ranks of the link before may still have theirs.
            case "exit":
                self._start_of(request).codes[int(request["fold"])] = int(request["code"])
            case "resumed" if request["rank"] == 0:
                run = self.attempts[request["attempt"]]
                run.dir = self._off_the_faulty_disk(Path(request["dir"]))
                self.note_saves(run.fold)
                run.resumed_at = request["step"]
            case "trained":
                self.attempts[request["attempt"]].trained = request["steps"]
            case None:
                # A command that begins in grace time must not get away by finishing in it.
                step_s = _SLOW_STEP_S if self._start_of(request).is_preempted else 0
                return self._obey(request) | {"step_s": step_s}
        return None

    def _off_the_faulty_disk(self, path):
        if self._disk is None or RUNS not in path.parts:
            return path
        return self._disk.backing.joinpath(*path.parts[path.parts.index(RUNS) :])

    def _start_of(self, request):
        key = request["job"], request["restarts"]
        (start,) = (each for each in self.starts if (each.job, each.restarts) == key)
        return start

    def _number(self, request):
        """A new run begins with another start, another fold, or a rank that has called before."""
        start, fold = self._start_of(request), request["fold"]
        if not start.runs or start.runs[-1].fold != fold or request["rank"] in start.runs[-1].ranks:
            self.heal()
            self.release_children()
            # A command that begins in grace time has its trouble already.
            strikes = [] if start.is_preempted else self._take_strikes(fold)
            start.runs.append(Run(self._saved_step(fold), strikes, fold=fold))
            self.attempts.append(start.runs[-1])
        return next(number for number, run in enumerate(self.attempts) if run is start.runs[-1])

    def _take_strikes(self, fold):
        is_a_rerun = bool(self.runs_of(fold + 1))
        for strikes in self._planned:
            if (strikes[0]["fold"], strikes[0].get("rerun", False)) == (fold, is_a_rerun):
                self._planned.remove(strikes)
                return strikes
        return []
