"""Guesses why two runs differ, and how to fix that. It works on traces alone.

One object that is not restored soon changes the weights and everything else. So these functions look only at
the first step that differs, and at the state just before the resumed attempt's first batch. They try the
likely causes in a fixed order, and return the first that fits.

Many functions take `facts`. That is the first row of an attempt, which says how the script saves its state.
`Probe._facts_of_attempt` explains its fields.
"""

from __future__ import annotations

import dataclasses
import re

from preempt._tools.drill.compare import DigestChange, Mismatch, ReferenceRun, TracedAttempt, differences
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
"""What a message calls each kind of untracked object. Several objects are named in this order."""
_SEED_FUNCTIONS = {
    "torch": "torch.manual_seed",
    "accelerator": "torch.manual_seed",
    "numpy": "numpy.random.seed",
    "python": "random.seed",
}
"""The function that seeds each of the global random generators."""
_TIME_OR_PATH = re.compile(r"time|clock|elapsed|sec|date|speed|path|dir", re.IGNORECASE)
_MAX_NAMES = 4


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    """The likely cause of a bad verdict."""

    kind: str
    """A short code for programs, such as "untracked-scheduler"."""
    text: str
    fix: str


def why_resume_differs(reference: ReferenceRun, mismatch: Mismatch) -> Diagnosis:
    """Guess why a resumed run differs, although two undisturbed runs are equal."""
    row = mismatch.row
    facts = mismatch.attempt.first_row(row["rank"])
    if not mismatch.changes:
        return Diagnosis(
            "own-position",
            "The resumed run takes more steps than the undisturbed one.",
            "Count with guard.steps, guard.epochs(n) and guard.batches(loader).enumerate().",
        )
    changes = _relevant_changes(reference, row)
    kinds = {change.kind for change in changes}
    lost = _parts_not_restored(reference, facts, changes)
    overwritten = _wrong_before_first_batch(reference, mismatch.attempt, row)

    # A variable such as a sum of losses also differs as a result of the other causes, so those come first.
    has_other_cause = bool(overwritten) or "batches" in kinds
    if has_other_cause and all(part["kind"] == "variable" for part in lost):
        lost = []
    if lost:
        return _diagnose_lost_parts(lost, facts)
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
            "If you do not yet loop over guard.epochs(n), do so. Give a data set or sampler that keeps "
            "state the methods state_dict() and load_state_dict().",
        )
    if "rng" in kinds:
        return Diagnosis(
            "rng",
            "The global random state differs: the script seeds it, or draws from it, after resume().",
            "Seed and build everything before guard.resume(), and draw each batch in the step that uses it.",
        )
    return _diagnose_unknown_loss(facts)


def _diagnose_unknown_loss(facts: Event) -> Diagnosis:
    """Name the usual suspects, for a difference that no object in the trace explains."""
    if not facts["saves_variables"]:
        return Diagnosis(
            "unknown",
            "Something that outlives a step is lost: perhaps the position of a loader, a batch that was "
            "fetched ahead, or work that comes after the step in the loop's body.",
            _how_to_track([], facts),
        )
    return Diagnosis(
        "unknown",
        "Something that the guard cannot see is lost: perhaps gradients that are kept across guard.step(), "
        "state inside another library, or a file that the script reads back.",
        "Call guard.step() once for each optimizer step, and give such state to guard.resume().",
    )


def why_not_repeatable(reference: ReferenceRun, mismatch: Mismatch) -> Diagnosis:
    """Guess why two undisturbed runs differ."""
    keys = [change.key for change in mismatch.changes]
    if keys and all(_TIME_OR_PATH.search(key) for key in keys):
        return Diagnosis(
            "clock", f"{_listed(keys)} looks like a time or a path.", f'Leave it out: --ignore "{keys[0]}".'
        )

    changes = _relevant_changes(reference, mismatch.row)
    global_generators = [change.key for change in changes if change.kind == "rng"]
    if global_generators:
        return _diagnose_missing_seeds(global_generators)
    own_generators = _names_of_kind("generator", changes)
    if own_generators:
        return Diagnosis(
            "unseeded", f"The generator {_listed(own_generators)} has no fixed seed.", "Give it one."
        )
    if any(change.key == "torch" for change in reference.changes(mismatch.row)):
        # Training does not draw from torch's generator, but the initial weights were drawn from it.
        return _diagnose_missing_seeds(["torch"])
    if any(change.kind == "batches" for change in changes):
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


def _diagnose_missing_seeds(generators: list[str]) -> Diagnosis:
    """Tell the user to seed these global generators, which have names such as "torch" and "numpy"."""
    calls = dict.fromkeys(f"{_SEED_FUNCTIONS[name]}(seed)" for name in generators)
    return Diagnosis(
        "unseeded",
        f"The random state of {_listed(generators)} has no fixed seed.",
        f"Call {' and '.join(calls)} first.",
    )


def notes_on_unsaved_objects(reference: ReferenceRun, attempts: list[TracedAttempt]) -> list[str]:
    """Return a note for each object that a stop loses, although that made no difference so far."""
    lost: dict[str, Part] = {}
    for attempt in attempts:
        facts = attempt.rows[0]
        last_two_rows_of_each_rank = attempt.rows[-2 * facts["size"] :]
        for row in last_two_rows_of_each_rank:
            for change in reference.changes(row):
                if _is_lost_by_a_stop(reference, change, facts):
                    lost[change.part["name"]] = change.part
    for facts in reference.first_steps.values():
        for part in _unsaved_idle_schedulers(reference, facts):
            lost[part["name"]] = part

    notes = []
    for name, part in lost.items():
        state = "ignored" if part["is_ignored"] else "not tracked"
        notes.append(
            f"The {_NOUNS[part['kind']]} `{name}` is {state}. That changed nothing else in these steps, but "
            "may later: track it, or raise --steps."
        )
    return notes


def _unsaved_idle_schedulers(reference: ReferenceRun, facts: Event) -> list[Part]:
    """Return the schedulers that nothing saves, and that have not stepped so far.

    A scheduler that steps once an epoch may never do so in a short drill, so no comparison would show it.
    """
    if facts["style"] != "guard":
        return []
    schedulers = []
    for part in facts["parts"]:
        if part["role"] == "tracked" and any("last_epoch" in key for key in part["values"]):
            return []  # Some tracked object holds a scheduler's state.
        if part["kind"] == "scheduler":
            schedulers.append(part)
    idle = [part for part in schedulers if reference.changing_keys.isdisjoint(part["values"])]
    return [part for part in idle if _is_unsaved(part, facts)]


def _is_unsaved(part: Part, facts: Event) -> bool:
    """Return whether the part is an object of the script that the guard does not save."""
    if part["role"] == "tracked" or part["kind"] == "rng":
        return False
    return bool(part["is_ignored"] or not facts["saves_variables"])


def _is_lost_by_a_stop(reference: ReferenceRun, change: DigestChange, facts: Event) -> bool:
    """Return whether the change is in a value that training updates, and that the guard does not save."""
    return change.key in reference.changing_keys and _is_unsaved(change.part, facts)


def _relevant_changes(reference: ReferenceRun, row: Event) -> list[DigestChange]:
    """Return the changes in `row`, without the random generators that nothing draws from.

    Such a generator may safely have no seed. We recognise it by its state, which is the same in the steps
    before and after this one.
    """
    keys_in_use = set()
    for step in (row["step"] - 1, row["step"] + 1):
        keys_in_use |= {
            change.key for change in differences(reference.parts(row, step), reference.parts(row))
        }
    relevant = []
    for change in reference.changes(row):
        is_generator = change.kind in ("rng", "generator")
        if not is_generator or change.key in keys_in_use:
            relevant.append(change)
    return relevant


def _parts_not_restored(reference: ReferenceRun, facts: Event, changes: list[DigestChange]) -> list[Part]:
    """Return the untracked parts that differ because they were not restored, and not because of another."""
    lost = [change for change in changes if _is_lost_by_a_stop(reference, change, facts)]
    if facts["style"] != "guard":
        # The script or its framework may have restored them. Wrong weights can result from any other
        # difference, but a wrong count or generator shows that its own object was not restored.
        counts_and_generators = [change for change in lost if _is_count_or_generator(change)]
        if counts_and_generators:
            lost = counts_and_generators
    without_repeats = by_name([_part_to_name(change) for change in lost])
    return list(without_repeats.values())


def _part_to_name(change: DigestChange) -> Part:
    """Return the part to blame for a change. For a variable such as `trainer`, name only the attribute."""
    if change.is_variable and not change.part["is_ignored"]:
        return {**change.part, "name": change.key}
    return change.part


def _is_count_or_generator(change: DigestChange) -> bool:
    """Return whether the change is in a random generator, or in a whole number such as a step count."""
    if change.kind == "generator":
        return True
    return re.fullmatch(r"\d+(\.0)?", change.expected or "") is not None


def _wrong_before_first_batch(reference: ReferenceRun, attempt: TracedAttempt, row: Event) -> list[str]:
    """Return the names of the tracked objects that were wrong before the attempt's first batch."""
    state = attempt.first_row(row["rank"]).get("before")
    if state is None:
        return []
    # The state should be that of the saved step. But code at the end of an epoch may have moved a value on to
    # what it is in the next step. So a value is wrong only if it equals neither.
    unlike_saved_step = differences(reference.parts(row, attempt.resumed_at), state)
    unlike_next_step = {
        change.key for change in differences(reference.parts(row, attempt.resumed_at + 1), state)
    }
    return _names_of_kind("state", [change for change in unlike_saved_step if change.key in unlike_next_step])


def _diagnose_lost_parts(lost: list[Part], facts: Event) -> Diagnosis:
    """Name the most important of the objects that were not restored, and say how to save them."""
    lost = sorted(lost, key=lambda part: list(_NOUNS).index(part["kind"]))[:_MAX_NAMES]
    first = lost[0]
    if all(part["is_ignored"] for part in lost):
        state = "ignored"
        fix = f"Remove preempt.ignore({first['name']}) from guard.resume()."
    else:
        state = "not tracked" if facts["style"] == "guard" else "not restored"
        fix = _how_to_track(lost, facts)
    if first["kind"] == "variable" and not first["is_ignored"]:
        fix += f' If no result depends on it, drill with --ignore "{first["name"]}".'

    names = [f"{_NOUNS[part['kind']]} `{part['name']}`" for part in lost]
    if len(names) == 1:
        text = f"The {names[0]} is {state}, so it starts afresh after a stop."
    else:
        subject = f"The {', the '.join(names[:-1])} and the {names[-1]}"
        text = f"{subject} are {state}, so they start afresh after a stop."
    if first["kind"] == "generator":
        return Diagnosis("own-rng", text, fix)
    return Diagnosis(f"untracked-{first['kind']}", text, fix)


def _how_to_track(lost: list[Part], facts: Event) -> str:
    """Return advice on how to get these parts into the checkpoint. It depends on who saves the state."""
    if facts["style"] == "self":
        return "Add it to what the script saves and loads by itself."
    by_default = 'Use track="all", which is the default'
    if facts["style"] == "adapter":
        return f"{by_default}, or add it to the trainer's checkpoint as the state of a callback."
    # A plain variable may hold a number, which `resume()` could not set. So it cannot be an argument.
    arguments = [_resume_argument(part) for part in lost if part["kind"] != "variable"]
    if not arguments:
        return f"{by_default}, or keep it in a dict that you give to guard.resume()."
    return f"{by_default}, or name it: guard.resume(..., {', '.join(arguments)})"


def _resume_argument(part: Part) -> str:
    """Return the keyword argument of `resume()` that would track this part, as the user would type it."""
    name = part["name"]
    keyword = _keyword_for(name)
    if part["kind"] == "generator":
        return f"{keyword}=preempt.per_rank({{'value': {name}}})"
    if part["kind"] == "weights":
        return f"{keyword}={{'value': {name}}}"
    return f"{keyword}={name}"


def _keyword_for(expression: str) -> str:
    """Return the last identifier in an expression such as `self.schedulers[0]`, to serve as a keyword."""
    words: list[str] = re.findall(r"\w+", expression)
    for word in reversed(words):
        if word.isidentifier():
            return word
    return "state"


def _names_of_kind(kind: str, changes: list[DigestChange]) -> list[str]:
    """Return the names of the changed parts of one kind, each once."""
    return list(dict.fromkeys(change.part["name"] for change in changes if change.kind == kind))


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_MAX_NAMES])
