"""Guesses why two runs differ, and how to fix that. Pure functions over traces.

One object that is not restored soon changes the weights and all else. So these functions look only at the
first step that differs, and at the state just before the resumed attempt's first batch. They try the likely
causes in a fixed order, and return the first that fits.
"""

from __future__ import annotations

import dataclasses
import re

from preempt._tools.drill.compare import Change, Mismatch, Reference, TracedAttempt, differences
from preempt._tools.drill.trace import Event, Part, by_name

_NOUNS = {
    "model": "model",
    "weights": "trained tensor",
    "optimizer": "optimizer",
    "scheduler": "scheduler",
    "scaler": "GradScaler",
    "average": "moving average (EMA)",
    "copy": "module",
    "variable": "variable",
    "generator": "random generator",
}
_SEEDS = {
    "torch": "torch.manual_seed",
    "accelerator": "torch.manual_seed",
    "numpy": "numpy.random.seed",
    "python": "random.seed",
}


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    kind: str
    text: str
    fix: str


def of_resume(reference: Reference, mismatch: Mismatch) -> Diagnosis:
    """Why a resumed run differs, where two undisturbed runs are equal."""
    row, attempt = mismatch.row, mismatch.attempt
    setting = attempt.first(row["rank"])
    if not mismatch.changes:
        return Diagnosis(
            "own-position",
            "The resumed run takes more steps than the undisturbed one.",
            "Count with guard.steps, guard.epochs(n) and guard.batches(loader).enumerate().",
        )
    changes = _relevant_changes(reference, row)
    kinds = {change.part["kind"] for change in changes}
    lost = _not_restored(reference, setting, changes)
    overwritten = _wrong_before_first_batch(reference, attempt, row)
    # A variable such as a sum of losses also differs as a result of the other causes.
    has_other_cause = bool(overwritten) or "batches" in kinds
    only_variables = all(part["kind"] == "variable" for part in lost)
    if lost and not (only_variables and has_other_cause):
        return _untracked(lost, setting)
    if overwritten:
        return Diagnosis(
            "changed-after-resume",
            f"{_listed(overwritten)} is tracked, but is wrong before the first step: it is changed after "
            "resume(), or its load_state_dict() leaves something out.",
            "Call guard.resume() last, after all initialisation, and make load_state_dict() complete.",
        )
    if "batches" in kinds:
        return Diagnosis(
            "sample-order",
            "The batches differ: the data set or sampler keeps state that is not restored, or the loop "
            "around the batches starts over.",
            "Loop over guard.epochs(n), and give the data set state_dict() and load_state_dict().",
        )
    if "rng" in kinds:
        return Diagnosis(
            "rng",
            "The global random state differs: the script seeds it, or draws from it, after resume().",
            "Seed and build everything before guard.resume(), and draw each batch in the step that uses it.",
        )
    if not setting["saves_variables"]:
        return Diagnosis(
            "unknown",
            "Something that outlives a step is lost: perhaps the position of a loader, a batch that was "
            "fetched ahead, or work that comes after the step in the loop's body.",
            _how_to_track("", setting),
        )
    return Diagnosis(
        "unknown",
        "Something that the guard cannot see is lost: perhaps gradients that are kept across guard.step(), "
        "state inside another library, or a file that the script reads back.",
        "Call guard.step() once for each optimizer step, and give such state to guard.resume().",
    )


def of_repeat(reference: Reference, mismatch: Mismatch) -> Diagnosis:
    """Why two undisturbed runs differ."""
    row, changes = mismatch.row, _relevant_changes(reference, mismatch.row)
    keys = [change.key for change in mismatch.changes]
    if keys and all(re.search(r"time|clock|elapsed|sec|date|speed|path|dir", key, re.I) for key in keys):
        return Diagnosis(
            "clock",
            f"{_listed(keys)} looks like a time or a path.",
            f'Leave it out: --ignore "{keys[0]}".',
        )
    own = _names(changes, "generator")
    drawn = [change.key for change in changes if change.part["kind"] == "rng"]
    if not drawn and not own and any(change.key == "torch" for change in reference.changes(row)):
        drawn = ["torch"]  # Training does not draw from torch's generator, but the initial weights did.
    if drawn:
        calls = " and ".join(dict.fromkeys(f"{_SEEDS[name]}(seed)" for name in drawn))
        return Diagnosis(
            "unseeded", f"The random state of {_listed(drawn)} has no fixed seed.", f"Call {calls} first."
        )
    if own:
        return Diagnosis("unseeded", f"The generator {_listed(own)} has no fixed seed.", "Give it one.")
    if any(change.part["kind"] == "batches" for change in changes):
        return Diagnosis(
            "data-order",
            "The batches differ: the data or its order comes from an unseeded generator, a set or a "
            "folder's listing.",
            "Seed random and numpy.random too, and sort what you list.",
        )
    return Diagnosis(
        "nondeterministic",
        "An operation is not deterministic, or the script reads the clock, an unseeded generator, or a "
        "file that an earlier run has written.",
        "Seed torch, numpy.random and random, and call torch.use_deterministic_algorithms(True).",
    )


def untracked_but_harmless(reference: Reference, attempts: list[TracedAttempt]) -> list[str]:
    """Notes for an exact drill: what a stop loses, although that made no difference in these few steps."""
    lost: dict[str, Part] = {}
    for attempt in attempts:
        setting = attempt.rows[0]
        for row in attempt.rows[-2 * setting["size"] :]:
            for change in reference.changes(row):
                if change.key in reference.changing and _may_be_lost(change.part, setting):
                    lost[change.part["name"]] = change.part
    for first in reference.first_steps.values():
        lost.update({part["name"]: part for part in _idle_schedulers(reference, first)})
    return [
        f"The {_NOUNS[part['kind']]} `{name}` is {'ignored' if part['is_ignored'] else 'not tracked'}. That "
        "changed nothing else in these steps, but may later: track it, or raise --steps."
        for name, part in lost.items()
    ]


def _idle_schedulers(reference: Reference, first: Event) -> list[Part]:
    """Those that nothing saves, and that have not moved so far."""
    keys = [key for part in first["parts"] if part["role"] == "tracked" for key in part["values"]]
    if first["style"] != "guard" or any("last_epoch" in key for key in keys):
        return []
    schedulers = (part for part in first["parts"] if part["kind"] == "scheduler")
    idle = (part for part in schedulers if reference.changing.isdisjoint(part["values"]))
    return [part for part in idle if _may_be_lost(part, first)]


def _may_be_lost(part: Part, setting: Event) -> bool:
    """Whether it is a part of the script that the guard does not save."""
    is_untracked = part["role"] != "tracked" and part["kind"] != "rng"
    return is_untracked and (part["is_ignored"] or not setting["saves_variables"])


def _relevant_changes(reference: Reference, row: Event) -> list[Change]:
    """The changes in `row`, without generators that nothing draws from. Those may safely have no seed."""
    neighbours = (reference.parts(row, row["step"] + offset) for offset in (-1, 1))
    moving = {change.key for parts in neighbours for change in differences(parts, reference.parts(row))}
    changes = reference.changes(row)
    return [each for each in changes if each.part["kind"] not in ("rng", "generator") or each.key in moving]


def _not_restored(reference: Reference, setting: Event, changes: list[Change]) -> list[Part]:
    """The untracked parts that differ because they were not restored, and not as a result of another."""
    lost = [each for each in changes if each.key in reference.changing and _may_be_lost(each.part, setting)]
    if setting["style"] != "guard":
        # The script or its framework may have restored them. Wrong weights can result from any other
        # difference, but a wrong count or generator shows that its own object was not restored.
        lost = [change for change in lost if _is_independent(change)] or lost
    return list(by_name([_culprit(change) for change in lost]).values())


def _culprit(change: Change) -> Part:
    """Of a variable such as `trainer`, only the attribute that differs is lost."""
    if change.is_variable and not change.part["is_ignored"]:
        return {**change.part, "name": change.key}
    return change.part


def _is_independent(change: Change) -> bool:
    return change.part["kind"] == "generator" or re.fullmatch(r"\d+(\.0)?", change.expected or "") is not None


def _wrong_before_first_batch(reference: Reference, attempt: TracedAttempt, row: Event) -> list[str]:
    """The names of the tracked objects that were wrong as the attempt drew its first batch."""
    before = attempt.first(row["rank"]).get("before")
    if before is None:
        return []
    # Code at the end of an epoch may have moved a value on to what it is in the next step.
    then, following = (differences(reference.parts(row, attempt.resumed_at + n), before) for n in (0, 1))
    wrong_later = {change.key for change in following}
    return _names([change for change in then if change.key in wrong_later], "state")


def _untracked(lost: list[Part], setting: Event) -> Diagnosis:
    lost = sorted(lost, key=lambda part: list(_NOUNS).index(part["kind"]))[:4]
    named = [f"the {_NOUNS[part['kind']]} `{part['name']}`" for part in lost]
    subject = " and ".join(filter(None, [", ".join(named[:-1]), named[-1]]))
    verb, result = ("are", "they start") if len(lost) > 1 else ("is", "it starts")
    if all(part["is_ignored"] for part in lost):
        state, fix = "ignored", f"Remove preempt.ignore({lost[0]['name']}) from guard.resume()."
    else:
        state = "not tracked" if setting["style"] == "guard" else "not restored"
        fix = _how_to_track(", ".join(filter(None, map(_argument_for, lost))), setting)
    if lost[0]["kind"] == "variable" and not lost[0]["is_ignored"]:
        fix += f' If no result depends on it, drill with --ignore "{lost[0]["name"]}".'
    return Diagnosis(
        "own-rng" if lost[0]["kind"] == "generator" else f"untracked-{lost[0]['kind']}",
        f"T{subject[1:]} {verb} {state}, so {result} afresh after a stop.",
        fix,
    )


def _argument_for(part: Part) -> str | None:
    """None for a plain variable, which may hold a number. `resume()` could not set that."""
    name, keyword = part["name"], _keyword_for(part["name"])
    if part["kind"] == "generator":
        return f"{keyword}=preempt.per_rank({{'value': {name}}})"
    if part["kind"] == "weights":
        return f"{keyword}={{'value': {name}}}"
    return None if part["kind"] == "variable" else f"{keyword}={name}"


def _how_to_track(arguments: str, setting: Event) -> str:
    if setting["style"] == "self":
        return "Add it to what the script saves and loads by itself."
    by_default = 'Use track="all", which is the default'
    if setting["style"] == "adapter":
        return f"{by_default}, or add it to the trainer's checkpoint as the state of a callback."
    if not arguments:
        return f"{by_default}, or keep it in a dict that you give to guard.resume()."
    return f"{by_default}, or name it: guard.resume(..., {arguments})"


def _names(changes: list[Change], kind: str) -> list[str]:
    return list(dict.fromkeys(change.part["name"] for change in changes if change.part["kind"] == kind))


def _keyword_for(name: str) -> str:
    return str(next((word for word in reversed(re.findall(r"\w+", name)) if word.isidentifier()), "state"))


def _listed(names: list[str]) -> str:
    return ", ".join(names[:4])
