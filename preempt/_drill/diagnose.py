"""Guesses why two runs differ, and how to fix that. Pure functions over traces.

One object that is not restored soon changes the weights and all else. So these functions look only at the
first step that differs, and at the state just before the resumed attempt's first batch. They try the likely
causes in a fixed order, and return the first that fits. In a trace, an untracked object has the role "loose".
"""

from __future__ import annotations

import dataclasses
import re

from preempt._drill.compare import Change, Mismatch, Reference, TracedAttempt, differences
from preempt._drill.trace import Event, Part, by_name, only

_NOUNS = {
    "model": "model",
    "weights": "trained tensor",
    "optimizer": "optimizer",
    "scheduler": "scheduler",
    "scaler": "GradScaler",
    "average": "moving average (EMA)",
    "copy": "module",
    "object": "object",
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
    style = reference.first_steps.get(attempt.training, {}).get("style", "guard")
    if not mismatch.changes:
        return _own_loop("The resumed run takes more steps than the undisturbed one.")
    changes = _relevant_changes(reference, row)
    kinds = {change.part["kind"] for change in changes}
    lost = _not_restored(reference, attempt, row, changes)
    # After a stop at an epoch's end, an unwrapped loader may give the right batch while the loop's
    # counters are wrong. So it is also blamed when nothing else explains the difference.
    loaders = {part["kind"] for part in row["parts"]} & {"batches", "unwrapped"}
    explained = lost or "generator" in kinds or style != "guard"
    if "unwrapped" in kinds or (loaders == {"unwrapped"} and not explained):
        also = f" {_untracked(lost, style).text}" if lost else ""
        return Diagnosis(
            "unwrapped-loader",
            f"A DataLoader is not wrapped, so it starts over and the sample order changes.{also}",
            "Loop over guard.batches(loader), and over guard.epochs(n) around it.",
        )
    if lost:
        return _untracked(lost, style)
    if generators := _names(changes, "generator"):
        return Diagnosis(
            "own-rng",
            f"The script draws from its own random generator {_listed(generators)}, which is not restored.",
            _how_to_track(
                f"rngs=preempt.per_rank({{'{_keyword_for(generators[0])}': {generators[0]}}})", style
            ),
        )
    if overwritten := [
        part["name"]
        for part in _wrong_before_first_batch(reference, attempt, row) or []
        if part["role"] == "tracked"
    ]:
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
    restarted = _restarted(reference, attempt, row, changes)
    # A wrong learning rate points to a counter. Else one that starts again may well feed only a print.
    if (carried := _carried_over(reference, attempt, row)) and not any(
        "['lr']" in each.key for each in changes
    ):
        also = (
            f" {_listed(restarted)} also starts again, which matters if training reads it."
            if restarted
            else ""
        )
        return Diagnosis(
            "prefetched",
            f"{_listed(carried)} is left by one step for the next, as a prefetched batch is, and is not "
            f"restored.{also}",
            "Draw each batch at the top of the step that uses it, or keep it in a dict that guard.resume() "
            "tracks.",
        )
    if restarted:
        return _own_loop(f"The script's own {_listed(restarted)} starts from the beginning again.")
    return Diagnosis(
        "unknown",
        "Something that the drill cannot see is lost: perhaps gradients that are kept across guard.step(), "
        "a plain attribute, or work that comes after guard.step() in the loop's body.",
        "Call guard.step() last in the body, once an optimizer step, and track all that outlives a step.",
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
    if any(change.part["kind"] in ("batches", "unwrapped") for change in changes):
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
    """Notes for an exact drill: the untracked objects that made no difference in these few steps."""
    names: dict[str, Part] = {}
    for attempt in attempts:
        for row in attempt.rows[-2 * attempt.rows[0]["size"] :]:
            untracked = (change.part for change in reference.changes(row) if change.part["role"] == "loose")
            names.update({part["name"]: part for part in untracked})
    for first in reference.first_steps.values():
        keys = [key for part in first["parts"] if part["role"] == "tracked" for key in part["values"]]
        if first["style"] == "guard" and not any("last_epoch" in key for key in keys):
            last = reference.parts(first, reference.shapes[first["training"]][0])
            unchanged = (part for part in first["parts"] if part["kind"] == "scheduler" and part in last)
            names.update({part["name"]: part for part in unchanged})
    return [
        f"The {_NOUNS[part['kind']]} `{name}` is not tracked. That changed nothing in these steps, but may "
        "later: track it, or raise --steps."
        for name, part in names.items()
    ]


def wrong_totals(reference: Reference, attempts: list[TracedAttempt]) -> list[str]:
    """Notes for an exact drill: sums, counts and lists that grow as they should, but from a wrong start.

    A timer grows by other amounts in each run, so it is not among them.
    """
    notes: dict[str, str] = {}
    for attempt in attempts:
        rows = [row for row in only("step", attempt.rows) if row["rank"] == 0]
        changes = [{change.key: change for change in reference.changes(row)} for row in rows]
        for index, row in enumerate(rows[: max(len(rows) - 2, 1)]):
            for change in changes[index].values():
                # Over two steps, since one step may well take equally long in both runs.
                kind, later = change.part["kind"], changes[index + 1 : index + 3]
                alike = [_grow_alike(change, each.get(change.key)) for each in later]
                if kind in ("variable", "length") and alike and all(alike):
                    name = f"len({change.key})" if kind == "length" else change.key
                    text = f"`{name}` is {change.found} at step {row['step']}, not {change.expected}"
                    notes.setdefault(name, text)
    return [
        f"After a stop, {text}. Training is the same, but an epoch's average or whatever else comes from it "
        "is wrong. Keep it in a dict that guard.resume() tracks, or in the trainer's checkpoint."
        for text in notes.values()
    ]


def _grow_alike(first: Change, second: Change | None) -> bool:
    if second is None:
        return False
    try:
        a, b, c, d = (float(text or "") for each in (first, second) for text in (each.expected, each.found))
    except ValueError:  # A digest, and so no single number.
        return False
    if a > 1e9 and not a.is_integer():  # A reading of `time.time()`.
        return False
    return a != c and abs((c - a) - (d - b)) <= 1e-6 * min(max(abs(a), abs(c)), 1e3 * abs(c - a))


def _carried_over(reference: Reference, attempt: TracedAttempt, row: Event) -> list[str]:
    """The arrays that the script had when it resumed, and that the step before would have replaced."""
    then, earlier = (reference.parts(row, attempt.resumed_at - back) for back in (0, 1))
    steady = set(by_name(earlier)) - set(by_name([change.part for change in differences(earlier, then)]))
    wrong = differences(then, attempt.first(row["rank"]).get("at_resume", []))
    return [
        f"`{change.key}`"
        for change in wrong
        if change.part["kind"] == "variable"
        and str(change.found).startswith(("#", "["))
        and ("hint", change.part["name"]) not in steady
    ]


def _relevant_changes(reference: Reference, row: Event) -> list[Change]:
    """The changes in `row`, without generators that nothing draws from. Those may safely have no seed."""
    neighbours = (reference.parts(row, row["step"] + offset) for offset in (-1, 1))
    moving = {change.key for parts in neighbours for change in differences(parts, reference.parts(row))}
    changes = reference.changes(row)
    return [each for each in changes if each.part["kind"] not in ("rng", "generator") or each.key in moving]


def _not_restored(
    reference: Reference, attempt: TracedAttempt, row: Event, changes: list[Change]
) -> list[Part]:
    """The untracked objects that differ because they were not restored, and not as a result of another."""
    untracked = {change.part["name"]: change.part for change in changes if change.part["role"] == "loose"}
    wrong = _wrong_before_first_batch(reference, attempt, row)
    if wrong is not None:
        return [part for part in wrong if part["role"] == "loose" and part["name"] in untracked]
    if attempt.first(row["rank"])["style"] == "guard":
        return list(untracked.values())
    # The script or its framework may have restored the object. Wrong weights can result from any other
    # difference, but a wrong counter shows that its own object was not restored.
    counted = {change.part["name"] for change in changes if re.search(r"step'|epoch|_tracker", change.key)}
    if independent := [part for name, part in untracked.items() if name in counted]:
        return independent
    explained = {"generator", "unwrapped", "batches"} & {change.part["kind"] for change in changes}
    return [] if explained else list(untracked.values())


def _wrong_before_first_batch(reference: Reference, attempt: TracedAttempt, row: Event) -> list[Part] | None:
    """The parts that were wrong as the attempt drew its first batch, if the probe saw that."""
    before = attempt.first(row["rank"]).get("before")
    if before is None:
        return None
    # Code at the end of an epoch may have moved a value on to what it is in the next step.
    sides = (differences(reference.parts(row, attempt.resumed_at + n), before) for n in (0, 1))
    then, following = ({(change.part["role"], change.key): change for change in side} for side in sides)
    wrong = [change.part for key, change in then.items() if key in following]
    return [part for part in by_name(wrong).values() if part["kind"] != "batches"]


def _restarted(reference: Reference, attempt: TracedAttempt, row: Event, changes: list[Change]) -> list[str]:
    """The variables that started again: n steps after the resume, they have their value of step n."""
    anew = {
        change.key
        for change in differences(reference.parts(row, row["step"] - attempt.resumed_at), row["parts"])
    }
    return [f"`{name}`" for name in _names(changes, "variable") if name not in anew]


def _untracked(lost: list[Part], style: str) -> Diagnosis:
    lost = sorted(lost, key=lambda part: list(_NOUNS).index(part["kind"]))
    named = [f"the {_NOUNS[part['kind']]} `{part['name']}`" for part in lost[:4]]
    subject = " and ".join(filter(None, [", ".join(named[:-1]), named[-1]]))
    verb = f"{'are' if len(named) > 1 else 'is'} {'not tracked' if style == 'guard' else 'not restored'}"
    arguments = [
        f"{_keyword_for(part['name'])}="
        + (f"{{'value': {part['name']}}}" if part["kind"] == "weights" else part["name"])
        for part in lost[:4]
    ]
    return Diagnosis(
        f"untracked-{lost[0]['kind']}",
        f"T{subject[1:]} {verb}, so {'they start' if len(named) > 1 else 'it starts'} afresh after a stop.",
        _how_to_track(", ".join(arguments), style),
    )


def _own_loop(text: str) -> Diagnosis:
    return Diagnosis(
        "own-position",
        text,
        "Use guard.steps, guard.epochs(n) and guard.batches(loader).enumerate(), or keep the value in a "
        "dict that guard.resume() tracks.",
    )


def _how_to_track(arguments: str, style: str) -> str:
    if style == "self":
        return "Add it to what the script saves and loads by itself."
    if style == "adapter":
        return "Add it to the trainer's checkpoint, as the state of a callback."
    return f"Track it: guard.resume(..., {arguments})"


def _names(changes: list[Change], kind: str) -> list[str]:
    return list(dict.fromkeys(change.part["name"] for change in changes if change.part["kind"] == kind))


def _keyword_for(name: str) -> str:
    return str(next((word for word in reversed(re.findall(r"\w+", name)) if word.isidentifier()), "state"))


def _listed(names: list[str]) -> str:
    return ", ".join(names[:4])
