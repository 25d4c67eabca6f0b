"""Sees that a training gets its own run's checkpoint, and says what that checkpoint overrides.

Rank 0 notes what the training starts from, and `RunFolder` picks the folder by that. A folder that the user
has named is never exchanged for another, so there a difference ends in a warning or a refusal.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from preempt._context import RunContext
from preempt._lifecycle.coordinator import Coordinator
from preempt._log import log
from preempt._run import (
    chain,
    earlier_runs,
    finished_marker,
    matching,
    origin,
    run_dir,
)
from preempt._run.folder import RunFolder
from preempt._run.origin import Facts, Kind, RunOrigin
from preempt._run.run import RunInfo
from preempt._scheduler import Job
from preempt._script import callers
from preempt.checkpoint.kinds import listed
from preempt.errors import PreemptError


@dataclasses.dataclass(frozen=True)
class TrainerSetup:
    """What an adapter knows of a training whose objects the framework loads, and we do not."""

    method: str
    model: Any
    length: Mapping[str, Any]
    hyperparameters: Mapping[str, Any]
    later_hyperparameters: Callable[[], Mapping[str, Any]]
    """Those that exist only once training is under way."""


class Identity:
    """For the training thread. Every rank calls all of its methods, and `claim` is collective."""

    def __init__(self, folder: RunFolder, coordinator: Coordinator, job: Job | None) -> None:
        self._folder, self._coordinator, self._job = folder, coordinator, job
        self._objects: Mapping[str, Any] = {}
        self._setup: TrainerSetup | None = None
        self._facts: Facts = {}
        self._origin = RunOrigin()
        self._lengths: dict[str, list[Any]] | None = None
        """What the run's earlier attempts were to run for, on every rank. None until `claim`."""
        self._waiting_lengths: list[dict[str, list[Any]]] = []
        """If the run has finished: the same for each of the job's unfinished runs."""
        self._length: dict[str, Any] = {}
        self._is_restored = self._has_stepped = self._suspects_own_checkpoint = False

    def claim(self, objects: Mapping[str, Any] | None, setup: TrainerSetup | None) -> None:
        """Settle the run's folder, before anything is loaded. `objects` is None if nobody called `resume`."""
        self._objects, self._setup = objects or {}, setup
        self._length = dict(setup.length) if setup else self._length

        def on_rank_0(ranks: list[Any]) -> dict[str, Any]:
            try:
                # Without `resume`, the script has gone by `guard.dir` or `guard.finished`, so they must hold.
                self._facts = self._gather_facts(len(ranks), of_callers_only=objects is None)
                run = self._folder.claim(self._facts)
                self._folder.adopt(run)
                self._origin = RunOrigin.read(self._folder.path())
                waiting = self._folder.waiting_runs() if run.finished_at is not None else []
                self._refuse_anothers_run(run, job_waits=bool(waiting))
                job = self._job
                if job and chain.is_link(job) and run.finished_at is not None and not waiting:
                    chain.refuse_if_fresh(job, finished_marker.written_at(self._folder.path()))
            except PreemptError as error:
                return {"error": str(error)}
            origins = [self._origin, *map(RunOrigin.read, waiting)]
            return {"run": vars(run), "lengths": [each.seen.get(Kind.LENGTH, {}) for each in origins]}

        reply = self._coordinator.exchange("resume()", None, on_rank_0)
        if "error" in reply:
            raise PreemptError(reply["error"])
        self._folder.adopt(RunInfo(**reply["run"]))
        self._lengths, *self._waiting_lengths = reply["lengths"]
        self._check_length()

    def _gather_facts(self, ranks: int, *, of_callers_only: bool) -> Facts:
        setup = self._setup
        facts: Facts = {}
        try:
            may_restart = run_dir.job_key(self._job) is not None
            facts |= origin.of_callers() if may_restart else origin.of_trial()
            if not of_callers_only:
                facts |= origin.of_code()
                facts |= origin.of_objects({"the model": setup.model} if setup else self._objects, ranks)
            if setup is not None:
                given = origin.plain_values("", setup.hyperparameters)
                facts[Kind.LENGTH] = dict(setup.length)
                facts[Kind.HYPERPARAMETER] = {name: v for name, v in given.items() if isinstance(v, float)}
                facts[Kind.VALUE] = {name: v for name, v in given.items() if not isinstance(v, float)}
        except Exception as error:  # These are the user's objects, and may do anything.
            log.warning("what this training starts from can be noted only in part: %r", error)
        return facts

    def _refuse_anothers_run(self, run: RunInfo, *, job_waits: bool) -> None:
        if self._folder.is_derived:
            return
        folder, facts = self._folder.path(), self._facts
        picked = {name: v for name, v in facts.get(Kind.TRIAL, {}).items() if name != callers.WANDB_RUN}
        # A subfolder is named for the swept values. The others may change, as they may in any run.
        swept = RunContext.current().subfolder
        found = [] if swept else matching.describe(self._origin, {Kind.TRIAL: picked}, Kind.TRIAL)
        if run.finished_at is not None:
            found += [] if job_waits else matching.firm_differences(self._origin, facts)
            if self._setup and (
                other := earlier_runs.better_fit(folder, facts, self._setup.method, self._job)
            ):
                found.append(f"it looks like the one in {other}")
        if found:
            raise PreemptError(
                f"{run.dir} holds another training's run: {listed(found, 3)}. This one would end with that "
                "one's weights. Give each training a name of its own, as in name=f'seed-{seed}'."
            )

    def on_restore(self, *, restored: bool) -> None:
        """The objects have been loaded, if there was a checkpoint."""
        self._is_restored = restored
        if self._folder.held is None:
            return
        first, facts = self._origin.first, self._facts
        if restored:
            self._warn_of_changes()
        if not restored and not self._folder.info().finished_at:
            self._suspects_own_checkpoint = self._setup is None and bool(_changes(first, facts, Kind.WEIGHTS))
            self._origin = RunOrigin(first=facts)  # Whatever is saved from now on stems from this start.
        start = run_dir.this_start(self._job).number
        self._origin = dataclasses.replace(self._origin, start=start, position=self._folder.position)
        self._note({**facts, Kind.LENGTH: self._length})
        if self._objects and self._folder.info().finished_at is None:
            self._folder.held.note_unfinished(holds_work=True)

    def _warn_of_changes(self) -> None:
        first, facts, folder = self._origin.first, self._facts, self._folder.path()
        for name, (then, now) in _changes(first, facts, Kind.SEED).items():
            log.warning(
                "%s is %s, but the run in %s began with %s. It goes on from its checkpoint. If this is "
                "another training, give it a name of its own.",
                *(name, now, folder, then),
            )
        if self._setup is not None:
            self._warn_of_changed_arguments(facts)
            return
        # A script that has loaded its own checkpoint brings other counters on each start.
        has_loaded = matching.has_loaded_weights(RunOrigin.of(first), facts)
        changes = _changes(first, facts, Kind.VALUE)
        loaded = origin.settings(self._objects) if changes else {}
        overridden = [
            f"{name} is {loaded[name]!r}, not {now!r}"
            for name, (then, now) in changes.items()
            if loaded.get(name, now) != now and (loaded[name] == then or not has_loaded)
        ]
        if overridden:
            log.warning(
                "the checkpoint overrides what has changed since the run began: %s. To apply a change, make "
                "it after guard.resume(). To start over, set another dir or name.",
                listed(overridden),
            )

    def _warn_of_changed_arguments(self, facts: Facts) -> None:
        changed = [
            f"{name} was {then!r} and is {now!r} now"
            for kind in (Kind.HYPERPARAMETER, Kind.VALUE)
            for name, (then, now) in _changes(self._origin.first, facts, kind).items()
        ]
        if changed:
            log.warning(
                "since the run in %s began, %s. It goes on from its checkpoint, which overrides the settings "
                "of optimizers and schedulers. To start over, set another dir or name.",
                *(self._folder.path(), listed(changed)),
            )

    def on_loop(self, argument: str, length: int, *, start: int = 0) -> None:
        """The script has asked for a loop of this length. The first one says how long the run is to be."""
        self._suspects_own_checkpoint &= not start
        if not self._length:
            self._length = {argument: length}
            if self._lengths is not None:
                self._check_length()
                self._note({Kind.LENGTH: self._length})
        if self._lengths is not None:
            self._warn_of_own_checkpoint()

    def _check_length(self) -> None:
        """A finished run has no loops, so a script that asks for more would be told that it is done."""
        run, earlier = self._folder.info(), RunOrigin(seen={Kind.LENGTH: self._lengths or {}})
        asked: Facts = {Kind.LENGTH: {name: length for name, length in self._length.items() if length}}
        found = matching.describe(earlier, asked, Kind.LENGTH, if_steady=True)
        if not found or run.finished_at is None:
            return
        finding = (
            f"this job has finished the run in {run.dir}, and trains no more in it, but {listed(found)}."
        )
        others = [RunOrigin(seen={Kind.LENGTH: each}) for each in self._waiting_lengths]
        # A script that was edited is on its way to an unfinished run, which is not of this length either.
        if not others or not all(each.differs(asked, Kind.LENGTH) for each in others):
            raise PreemptError(
                f"{finding} If this is another training, give it a name of its own. To extend that run, "
                "submit a new job with its dir."
            )
        if self._folder.held is not None:
            log.warning("%s To extend that run, submit a new job with its dir.", finding)

    def on_step(self, *, saves_itself: bool) -> None:
        if self._has_stepped:
            return
        self._has_stepped = True
        if self._folder.held is None:
            return
        if not saves_itself:
            self._warn_of_own_checkpoint()
        if saves_itself == bool(self._objects):  # The objects given to `resume` were a wrong guide to that.
            self._folder.held.note_unfinished(holds_work=not saves_itself)
        late = origin.of_trial() if Kind.TRIAL in self._facts else {}  # It may suggest more on the way.
        if self._setup is not None:
            late[Kind.HYPERPARAMETER] = origin.plain_values("", self._setup.later_hyperparameters())
            if self._is_restored and not _changes(self._origin.first, self._facts, Kind.HYPERPARAMETER):
                self._warn_of_changed_arguments(late)
        for kind, values in late.items() if not self._is_restored else ():
            self._origin.first[kind] = {**self._origin.first.get(kind, {}), **values}
        if any(late.values()):
            self._note(late)

    def _warn_of_own_checkpoint(self) -> None:
        if self._suspects_own_checkpoint:
            self._suspects_own_checkpoint = False
            log.warning(
                "%s has no checkpoint yet, so training counts from 0 again, but from other weights than the "
                "attempt before. If the script has loaded a checkpoint of its own, it now repeats epochs: "
                "pass the first one that is left, as in guard.epochs(n, start=epoch).",
                self._folder.path(),
            )

    def _note(self, facts: Facts) -> None:
        if self._folder.held is not None:
            self._origin.add(facts)
            self._origin.write(self._folder.path())


def _changes(first: Facts, facts: Facts, kind: Kind) -> dict[str, tuple[Any, Any]]:
    then = first.get(kind, {})
    return {
        name: (then[name], now) for name, now in facts.get(kind, {}).items() if then.get(name, now) != now
    }
