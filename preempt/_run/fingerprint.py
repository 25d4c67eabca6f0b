"""What a training is, in plain values. A run keeps the fingerprint of its training in `run.json`.

A fingerprint has two parts. The *identity* says what is trained, how, and on which data. A training may go
on from a checkpoint only if its identity is equal. The *context* is all else that we can see: the arguments
and the script's variables. It may change between two starts of one training, so it only serves to tell
trainings with equal identities apart.

Two fingerprints are compared on the names that both have. A script that was edited, or that skips a stage,
has other variables than before, and is still the same training.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from preempt._job.state.run_dir import IDENTITY
from preempt._run import texts

SEED, CALLS = "the seed", "the calls that lead to the guard"
SIZE, OPTIMIZER, TRIAL = "the size of ", "the optimizer's ", "the trial's "
"""How the names in an identity begin."""
_VARIES = "*"
"""Stands for a value that has differed between two starts of one training, and so tells nothing."""
_TOLERANCE = 0.02
"""Data that a GPU has computed is not the same to the last bit on each start."""


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """The names of the fields are stored keys."""

    identity: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The models' sizes, the optimizers' settings, the seed if one was set, and a sweeper's parameters."""
    data: dict[str, list[Any]] = dataclasses.field(default_factory=dict)
    """The rest of the identity: summaries of the data, from `_script/data_summary.py`."""
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The part of the context that a person has chosen."""
    variables: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The rest of the context."""
    ranks: int = 0
    """It is 0 for a run that has no fingerprint of its own, such as one of an earlier release."""
    initial_seed: int | None = None
    """Torch's, also if the script has set none."""
    initial_weights: str = ""
    initial_rng: str = ""
    """A digest of torch's generator at `resume()`. A run has it only once it has taken a step."""
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The plain values that the tracked dicts had before training. See `_training/new_settings.py`."""

    @classmethod
    def read(cls, stored: Mapping[str, Any]) -> Fingerprint:
        """From the contents of a `run.json`."""
        if "fingerprint" in stored:
            return cls(**stored["fingerprint"])
        return _of_release_0_2(stored.get("origin", {}).get("seen", {}))

    def write(self, folder: Path, **more: Any) -> None:
        with contextlib.suppress(OSError):  # A full disk must not cost the resume.
            if stored := IDENTITY.read(folder):
                stored.pop("origin", None)  # Release 0.2 kept texts there as they were.
                IDENTITY.write(folder, {**stored, "fingerprint": vars(self), **more})

    @property
    def trial(self) -> dict[str, Any]:
        return {name: value for name, value in self.identity.items() if name.startswith(TRIAL)}

    def identity_changes(self, now: Fingerprint) -> Iterator[str]:
        """A phrase for each thing in which the identity of `now` differs from this one."""
        is_resized = self.ranks != now.ranks
        for name in _differing(self.identity, now.identity):
            if name.startswith(SIZE) and is_resized:  # A rank may hold only its shard.
                continue
            if name.startswith(OPTIMIZER) and self.has_loaded_weights(now):  # It has loaded its rate too.
                continue
            yield _change(name, self.identity[name], now.identity[name])
        for name, then in self.data.items():
            summary = now.data.get(name, then)
            if then[0] != summary[0]:
                if not is_resized:  # Some scripts cut the data into one part for each rank.
                    yield f"the data in {name} had length {then[0]} and has length {summary[0]} now"
            elif not _is_same_data(then, summary):
                yield f"the data in {name} is different"

    def argument_changes(self, now: Fingerprint, *, only_the_scripts: bool = False) -> Iterator[str]:
        """With `only_the_scripts`, what the script was started with does not count."""
        for name in dict.fromkeys([*self.arguments, *now.arguments]):
            if only_the_scripts and (name.endswith(texts.COMMAND_LINE) or name.startswith(("$", "args."))):
                continue
            then, value = self.context_value(name), now.context_value(name)
            if then != value and _VARIES not in (then, value):
                yield _change(name, then, value)
        # The stages of a script may share one function, and differ only in the model that they give it.
        calls = {self.context_value(CALLS), now.context_value(CALLS)} - {_VARIES}
        weights = {self.initial_weights, now.initial_weights} - {""}
        if len(calls) == len(weights) == 2:
            yield "other code leads to the guard, with other weights"

    def has_other_hyperparameters(self, now: Fingerprint) -> bool:
        """Whether a fraction on the command line differs. No such number changes by itself with a requeue."""
        fractions = {name: value for name, value in self.arguments.items() if type(value) is float}
        return any(name.endswith(texts.COMMAND_LINE) for name in _differing(fractions, now.arguments))

    def has_other_variables(self, now: Fingerprint) -> bool:
        return any(_differing(self.variables, now.variables))

    def has_loaded_weights(self, now: Fingerprint) -> bool:
        """Whether the same seed and arguments have led to other weights, so the script has loaded its own."""
        has_same_seed = self.initial_seed is not None and self.initial_seed == now.initial_seed
        has_other_weights = self.initial_weights != now.initial_weights
        return has_same_seed and has_other_weights and not any(self.argument_changes(now))

    def context_value(self, name: str) -> Any:
        """An option that is left off the command line is a choice. Any other missing value is unknown."""
        is_option = name.endswith(texts.COMMAND_LINE) and self.ranks > 0
        return self.arguments.get(name, self.variables.get(name, None if is_option else _VARIES))

    def context_in_common(self, others: Iterable[Fingerprint]) -> list[set[str]]:
        """For each of `others`, the names whose value it shares with this one. All of them know these."""
        others = list(others)
        names = {*self.arguments, *self.variables, *(name for each in others for name in each.arguments)}
        known = [name for name in names if all(each.context_value(name) != _VARIES for each in others)]
        mine = {name: self.context_value(name) for name in known}
        return [{name for name in known if each.context_value(name) == mine[name]} for each in others]

    def without_what_varies(self, earlier: Fingerprint) -> Fingerprint:
        """`earlier` is from another start of this very training."""

        def steady(values: dict[str, Any], then: dict[str, Any]) -> dict[str, Any]:
            found = {**then, **values}
            for name in found:
                is_known_to_both = name in then and name in values
                is_option = name.endswith(texts.COMMAND_LINE) and earlier.ranks > 0
                if (is_known_to_both or is_option) and then.get(name) != values.get(name):
                    found[name] = _VARIES
            return found

        arguments, variables = (
            steady(self.arguments, earlier.arguments),
            steady(self.variables, earlier.variables),
        )
        return dataclasses.replace(self, arguments=arguments, variables=variables)

    def extended(self, **parts: Mapping[str, Any]) -> Fingerprint:
        """With more entries in the fields of these names."""
        merged = {name: {**getattr(self, name), **entries} for name, entries in parts.items()}
        return dataclasses.replace(self, **merged)  # type: ignore[arg-type]


def as_stored(values: Mapping[str, Any]) -> dict[str, Any]:
    """Numbers stay readable. All else may hold a text, and becomes a digest."""
    return {
        name: value if _is_readable(value) else texts.steady_digest(str(value))
        for name, value in values.items()
    }


def of_trial(parameters: Mapping[str, str]) -> dict[str, str]:
    """The part of an identity that a sweeper has picked. `parameters` has the `repr` of each value."""
    return {TRIAL + name: texts.digest(text) for name, text in parameters.items()}


def _is_readable(value: Any) -> bool:
    is_small_number = type(value) in (bool, int, float) and abs(value) < 10**9  # Larger ones are times.
    return value is None or is_small_number


def _differing(then: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    return (name for name, value in then.items() if now.get(name, value) != value)


def _change(name: str, then: Any, now: Any) -> str:
    if isinstance(then, str) or isinstance(now, str):
        return f"{name} is different"
    return f"{name} was {then} and is {now} now"


def _is_same_data(then: list[Any], now: list[Any]) -> bool:
    """A summary has the length, a digest of the exact parts, and the scale and some sums of the floats."""
    if then[:2] != now[:2] or len(then) != len(now):
        return False
    return all(abs(one - other) <= _TOLERANCE * then[2] for one, other in zip(then[2:], now[2:], strict=True))


def _of_release_0_2(seen: Mapping[str, Mapping[str, list[Any]]]) -> Fingerprint:
    """That release listed all values that a run had seen. We take those few that mean the same today."""

    def steady(kind: str) -> dict[str, Any]:
        return {name: values[0] for name, values in seen.get(kind, {}).items() if len(values) == 1}

    identity = dict(zip([SEED], steady("seed").values(), strict=False))
    identity |= of_trial(steady("trial"))
    return Fingerprint(identity, arguments=steady("length"))
