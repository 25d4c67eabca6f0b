"""Which of a job's earlier runs belongs to the training that is about to begin. Plain values only.

A derived folder's name says which training of the job this is: the first, the second. After a restart that
is only a guess. The script may skip the seeds that it has done, or a sweeper may pick other trials. So the
facts of this training are compared with each run's `RunOrigin`.

Agreeing with a run is good evidence, and differing from it is weak: one and the same training may draw a new
seed on each start. Hence a training leaves the run at its position for another only if that one agrees with
it better, and for a new one only if it differs in what does not change by itself.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Sequence

from preempt._run.origin import RANKS, Facts, Kind, RunOrigin
from preempt.errors import PreemptError

_WEIGHTIEST_FIRST = (
    (Kind.SIZE, Kind.LENGTH, Kind.SEED, Kind.HYPERPARAMETER, Kind.VALUE, Kind.CODE),
    (Kind.ARGUMENT,),
    (Kind.VARIABLE,),
    # After the variables: if a script seeds once, whichever training comes first gets the same weights.
    (Kind.WEIGHTS, Kind.RNG),
    (Kind.ENVIRONMENT,),
)
_Shared = set[tuple[str, str]]


class RunState(enum.Enum):
    WAITING = "Unfinished, and to be gone on with."
    FINISHED = "In an earlier start of the job."
    FAILED = "In this start of the job, which has carried on."


@dataclasses.dataclass(frozen=True)
class EarlierRun:
    name: str
    state: RunState
    origin: RunOrigin


@dataclasses.dataclass(frozen=True)
class Match:
    name: str | None
    """None for a new run."""
    doubt: str = ""
    """What to tell the user, if the evidence does not settle it."""


def match(
    facts: Facts, position: str, runs: Sequence[EarlierRun], *, job_waits: bool, abandon: bool
) -> Match:
    """`runs` are those that this start has not come to yet, oldest first. One may be at `position`.

    `job_waits` if any run of the job is unfinished. A job has then hardly gone on to a new training.
    """
    if Kind.TRIAL in facts:
        return _match_trial(facts, runs)
    runs = [run for run in runs if Kind.TRIAL not in run.origin.first]
    here = next((run for run in runs if run.name == position), None)
    if here is not None and not here.origin.seen:
        is_sure = here.state is RunState.WAITING or len(runs) == 1
        return Match(position, "" if is_sure else "an earlier version of preempt has noted only its order")
    others = [run for run in runs if run is not here and run.origin.seen]
    others = [run for run in others if not firm_differences(run.origin, facts)]
    best = _best_fit(facts, [*filter(None, [here]), *(r for r in others if not _other_seed(r.origin, facts))])
    if best is None:
        return Match(None)
    if best.state is RunState.WAITING and not abandon:
        return Match(best.name)
    found = firm_differences(best.origin, facts)
    if abandon or not job_waits:
        found += _likely_differences(best.origin, facts)
    if found:
        return Match(None, f"this training is not the one in {best.name}: {'; '.join(found[:3])}")
    if best.state is not RunState.FINISHED:
        return Match(best.name)
    rivals = [run for run in others if run is not best and not fits_better(facts, best, run)]
    for rival in rivals:
        ours, theirs = _deciding_facts(facts, best, rival)
        if rival.state is RunState.WAITING and theirs - ours:
            raise PreemptError(
                f"this training has {_names(ours - theirs)} in common with the finished run {best.name}, but "
                f"{_names(theirs - ours)} with the unfinished {rival.name}. Give each training a name of its "
                "own. With one of these two, it goes on with that run."
            )
    if rivals:
        return Match(best.name, f"nothing but the order tells it from {rivals[0].name}")
    hints = [] if job_waits else _hints(best.origin, facts)
    return Match(best.name, f"it differs from that run in {', '.join(hints[:3])}" if hints else "")


def _match_trial(facts: Facts, runs: Sequence[EarlierRun]) -> Match:
    trial = facts[Kind.TRIAL]
    # A trial may train several times, and the best one again after the study.
    same = [run for run in runs if trial and run.origin.first.get(Kind.TRIAL) == trial]
    if best := _best_fit(facts, same):
        return Match(best.name)
    if len(runs) == 1 and not runs[0].origin.seen and runs[0].state is RunState.WAITING:
        return Match(runs[0].name, "an earlier version of preempt began it, and did not note for which trial")
    return Match(None)


def _best_fit(facts: Facts, runs: Sequence[EarlierRun]) -> EarlierRun | None:
    """The first one, unless another fits better."""
    best = None
    for run in runs:
        if best is None or fits_better(facts, run, best):
            best = run
    return best


def fits_better(facts: Facts, one: EarlierRun, other: EarlierRun) -> bool:
    ours, theirs = _deciding_facts(facts, one, other)
    return ours > theirs


def _deciding_facts(facts: Facts, one: EarlierRun, other: EarlierRun) -> tuple[_Shared, _Shared]:
    """What each run has in common with the training, at the first weight at which they differ in that."""
    for kinds in _WEIGHTIEST_FIRST:
        # What only one run knows of, such as the result of the training before it, says nothing.
        known = one.origin.names(kinds) & other.origin.names(kinds)
        ours, theirs = (run.origin.agrees(facts, kinds) & known for run in (one, other))
        if ours != theirs:
            return ours, theirs
    return set(), set()


def _names(shared: _Shared) -> str:
    return ", ".join(sorted(name for _, name in shared)[:3])


def firm_differences(origin: RunOrigin, facts: Facts) -> list[str]:
    """Those that no restart of one training brings about."""
    if RANKS in origin.differs(facts, Kind.SIZE):  # Sizes and learning rates may follow from that.
        return []
    # A script may take its learning rate from a checkpoint of its own.
    kinds = [Kind.SIZE] if has_loaded_weights(origin, facts) else [Kind.SIZE, Kind.HYPERPARAMETER]
    return [text for kind in kinds for text in describe(origin, facts, kind, if_steady=True)]


def _likely_differences(origin: RunOrigin, facts: Facts) -> list[str]:
    def of_numbers(kind: Kind, *, nested: bool) -> list[str]:
        values = facts.get(kind, {}).items()
        numbers = {name: v for name, v in values if not isinstance(v, str) and (nested or "[" not in name)}
        return describe(origin, {kind: numbers}, kind, if_steady=True)

    found = _other_seed(origin, facts)
    if RANKS in origin.differs(facts, Kind.SIZE):
        return found
    found += describe(origin, facts, Kind.LENGTH, if_steady=True)
    if not has_loaded_weights(origin, facts):
        found += of_numbers(Kind.ARGUMENT, nested=False)  # A whole config also tells of the node.
    if not origin.differs(facts, Kind.WEIGHTS):
        found += of_numbers(Kind.VALUE, nested=True)
    elif origin.differs(facts, Kind.CODE, if_steady=True):
        found.append("other code leads to it, and it starts from other weights")
    return found


def _hints(origin: RunOrigin, facts: Facts) -> list[str]:
    kinds = (Kind.ARGUMENT, Kind.VARIABLE, Kind.ENVIRONMENT)
    names = [name for kind in kinds for name in origin.differs(facts, kind)]
    hints = [name.partition(" in ")[0] for name in names if not name.startswith("line in ")]
    return hints + ["its initial weights"] * has_loaded_weights(origin, facts)


def _other_seed(origin: RunOrigin, facts: Facts) -> list[str]:
    return describe(origin, facts, Kind.SEED, if_steady=True)


def has_loaded_weights(origin: RunOrigin, facts: Facts) -> bool:
    """The same seed has given other weights."""
    return bool(origin.agrees(facts, [Kind.SEED]) and origin.differs(facts, Kind.WEIGHTS))


def describe(origin: RunOrigin, facts: Facts, kind: Kind, *, if_steady: bool = False) -> list[str]:
    return [
        f"{name} was {origin.seen[kind][name][0]} and is {facts[kind][name]} now"
        for name in origin.differs(facts, kind, if_steady=if_steady)
    ]
