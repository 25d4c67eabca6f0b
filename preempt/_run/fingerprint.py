"""Describes a training in plain values. A run keeps the fingerprint of its training in `run.json`.

A fingerprint has two parts:

- The *identity* says what is trained, how, and on which data. A training may go on from a checkpoint only if
  its identity is equal to the stored one.
- The *context* is everything else that we can see: the arguments and the script's variables. It may change
  between two starts of one training. So it only serves to tell apart trainings that have equal identities.

Each part maps names to values. The names are phrases such as "the seed", so that an error can quote them.

Two fingerprints are compared only on the names that both have. A script that was edited, or that skips a
stage, has other variables than before, and is still the same training.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from preempt._base.data_match import is_same_data
from preempt._run import texts
from preempt._run.run_dir import IDENTITY

# Names in a fingerprint, or their beginnings. They are stored, so they must not change.
SEED = "the seed"
CALLS = "the calls that lead to the guard"
SIZE = "the size of "
OPTIMIZER = "the optimizer's "
TRIAL = "the trial's "

_UNKNOWN = "*"
"""Stands for a value that tells nothing. It is missing, or has differed between two starts of a training."""


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """The names of the fields are stored keys.

    In the methods that compare two fingerprints, `self` is the stored one and `now` is that of the training.
    """

    identity: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The models' sizes, the optimizers' settings, the seed if one was set, and a sweeper's parameters."""
    data: dict[str, list[Any]] = dataclasses.field(default_factory=dict)
    """The rest of the identity: summaries of the data, from `_script/identity/data_summary.py`."""
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The part of the context that a person has chosen."""
    variables: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The rest of the context."""
    ranks: int = 0
    """The number of ranks. It is 0 for a run that has no fingerprint, such as one of an earlier release."""
    initial_seed: int | None = None
    """The seed of torch's generator, even if the script has set none."""
    initial_weights: str = ""
    """A digest of the weights before training."""
    initial_rng: str = ""
    """A digest of torch's generator at `resume()`. A run has it only once it has taken a step."""
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The plain values that the tracked dicts had before training. See `_training/new_settings.py`."""

    @classmethod
    def read(cls, stored: Mapping[str, Any]) -> Fingerprint:
        """Return the fingerprint in the contents of a `run.json`. It is empty if they have none."""
        if "fingerprint" in stored:
            return cls(**stored["fingerprint"])
        return _of_release_0_2(stored.get("origin", {}).get("seen", {}))

    def write(self, folder: Path, **more: Any) -> None:
        """Put this fingerprint, and the keys in `more`, into the folder's `run.json`, if it has one."""
        with contextlib.suppress(OSError):  # A full disk must not cost the resume.
            stored = IDENTITY.read(folder)
            if stored:
                stored.pop("origin", None)  # Release 0.2 kept the user's texts there, and not their digests.
                IDENTITY.write(folder, {**stored, "fingerprint": vars(self), **more})

    @property
    def trial(self) -> dict[str, Any]:
        """The parameters that a sweeper has picked. It is empty if the training is not a sweep's trial."""
        return {name: value for name, value in self.identity.items() if name.startswith(TRIAL)}

    def extended(self, **parts: Mapping[str, Any]) -> Fingerprint:
        """Return a copy with more entries, as in `extended(arguments={"epochs": 3})`."""
        merged = {name: {**getattr(self, name), **entries} for name, entries in parts.items()}
        return dataclasses.replace(self, **merged)  # type: ignore[arg-type]

    # Comparing identities.

    def identity_changes(self, now: Fingerprint) -> Iterator[str]:
        """Yield a phrase for each thing in which the identity of `now` differs from this one."""
        has_other_world_size = self.ranks != now.ranks
        for name in _differing_names(self.identity, now.identity):
            if name.startswith(SIZE) and has_other_world_size:
                continue  # A rank may hold only its shard of the model.
            if name.startswith(OPTIMIZER) and self.has_loaded_weights(now):
                continue  # A script that loads its own checkpoint loads its learning rate too.
            yield _describe_change(name, self.identity[name], now.identity[name])
        yield from self._data_changes(now)

    def _data_changes(self, now: Fingerprint) -> Iterator[str]:
        for name, old_summary in self.data.items():
            new_summary = now.data.get(name, old_summary)
            old_length = old_summary[0]
            new_length = new_summary[0]
            if old_length != new_length:
                # Some scripts cut the data into one part for each rank, so its length follows the world size.
                if self.ranks == now.ranks:
                    yield f"the data in {name} had length {old_length} and has length {new_length} now"
            elif not is_same_data(old_summary, new_summary):
                yield f"the data in {name} is different"

    def has_loaded_weights(self, now: Fingerprint) -> bool:
        """Whether the script has loaded weights of its own.

        We conclude that if the same seed and the same arguments have led to other initial weights.
        """
        has_same_seed = self.initial_seed is not None and self.initial_seed == now.initial_seed
        if not has_same_seed or self.initial_weights == now.initial_weights:
            return False
        return not any(self.argument_changes(now))

    # Comparing contexts.

    def context_value(self, name: str) -> Any:
        """Return the value of an argument or a variable, or `_UNKNOWN` if this fingerprint lacks it.

        An option that is missing gives None instead, since to leave it off the command line is a choice.
        """
        if name in self.arguments:
            return self.arguments[name]
        if name in self.variables:
            return self.variables[name]
        if _is_an_option(name) and self.ranks > 0:
            return None
        return _UNKNOWN

    def argument_changes(self, now: Fingerprint, *, only_the_scripts: bool = False) -> Iterator[str]:
        """Yield a phrase for each argument in which `now` differs from this fingerprint.

        With `only_the_scripts`, the command line and the environment do not count.
        """
        for name in {**self.arguments, **now.arguments}:
            if only_the_scripts and _comes_from_outside(name):
                continue
            old_value = self.context_value(name)
            new_value = now.context_value(name)
            if _are_known_to_differ(old_value, new_value):
                yield _describe_change(name, old_value, new_value)
        # The stages of a script may share one function, and differ only in the model that they give it.
        has_other_calls = _are_known_to_differ(self.context_value(CALLS), now.context_value(CALLS))
        has_other_weights = _are_known_to_differ(self.initial_weights, now.initial_weights, unknown="")
        if has_other_calls and has_other_weights:
            yield "other code leads to the guard, with other weights"

    def has_other_hyperparameters(self, now: Fingerprint) -> bool:
        """Whether a fraction on the command line differs. No such number changes by itself with a requeue."""
        fractions = {name: value for name, value in self.arguments.items() if type(value) is float}
        return any(_is_an_option(name) for name in _differing_names(fractions, now.arguments))

    def has_other_variables(self, now: Fingerprint) -> bool:
        return any(_differing_names(self.variables, now.variables))

    def context_in_common(self, others: Iterable[Fingerprint]) -> list[set[str]]:
        """For each of `others`, return the names for which it has the same value as this fingerprint.

        Only the names that all of `others` know count. Otherwise the one with the most names would win.
        """
        others = list(others)
        names = {*self.arguments, *self.variables}
        for other in others:
            names.update(other.arguments)
        for other in others:
            names = {name for name in names if other.context_value(name) != _UNKNOWN}
        own_values = {name: self.context_value(name) for name in names}
        in_common = []
        for other in others:
            in_common.append({name for name in names if other.context_value(name) == own_values[name]})
        return in_common

    def without_what_varies(self, earlier: Fingerprint) -> Fingerprint:
        """Return a copy in which each value of the context that differs from `earlier` is `_UNKNOWN`.

        `earlier` is from another start of this very training, so such a value cannot tell trainings apart.
        """
        knows_options = earlier.ranks > 0
        return dataclasses.replace(
            self,
            arguments=_blank_out_changes(earlier.arguments, self.arguments, knows_options),
            variables=_blank_out_changes(earlier.variables, self.variables, knows_options),
        )


def as_stored(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` as a fingerprint holds them.

    Numbers stay readable. Anything else may hold a text such as a password, and becomes a digest.
    """
    stored = {}
    for name, value in values.items():
        if _stays_readable(value):
            stored[name] = value
        else:
            stored[name] = texts.steady_digest(str(value))
    return stored


def of_trial(parameters: Mapping[str, str]) -> dict[str, str]:
    """Return the part of an identity that a sweeper has picked. `parameters` has the `repr` of each value."""
    return {TRIAL + name: texts.digest(text) for name, text in parameters.items()}


def _stays_readable(value: Any) -> bool:
    if value is None:
        return True
    # A larger number may be a time. It goes through `steady_digest`, which leaves recent times out.
    return type(value) in (bool, int, float) and abs(value) < 10**9


def _is_an_option(name: str) -> bool:
    return name.endswith(texts.COMMAND_LINE)


def _comes_from_outside(name: str) -> bool:
    """Whether an argument is from the command line or the environment, and not from the script's code."""
    return _is_an_option(name) or name.startswith(("$", "args."))


def _are_known_to_differ(one: Any, other: Any, unknown: str = _UNKNOWN) -> bool:
    return one != other and unknown not in (one, other)


def _differing_names(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    """Yield the names that both have, with different values."""
    return (name for name, value in old.items() if new.get(name, value) != value)


def _blank_out_changes(old: dict[str, Any], new: dict[str, Any], knows_options: bool) -> dict[str, Any]:
    """Merge the values of two starts. With `knows_options`, an option that only one has is a change too."""
    merged = {**old, **new}
    for name in merged:
        is_in_both = name in old and name in new
        can_be_compared = is_in_both or (knows_options and _is_an_option(name))
        if can_be_compared and old.get(name) != new.get(name):
            merged[name] = _UNKNOWN
    return merged


def _describe_change(name: str, old: Any, new: Any) -> str:
    if isinstance(old, str) or isinstance(new, str):
        return f"{name} is different"  # A digest would tell the user nothing.
    return f"{name} was {old} and is {new} now"


def _of_release_0_2(seen: Mapping[str, Mapping[str, list[Any]]]) -> Fingerprint:
    """Convert what release 0.2 has stored, which is a list of all values that a run has seen for each name.

    We take only the few kinds of names that mean the same today.
    """

    def unchanged_values(kind: str) -> dict[str, Any]:
        return {name: values[0] for name, values in seen.get(kind, {}).items() if len(values) == 1}

    identity = {}
    seeds = list(unchanged_values("seed").values())
    if seeds:
        identity[SEED] = seeds[0]
    identity |= of_trial(unchanged_values("trial"))
    return Fingerprint(identity, arguments=unchanged_values("length"))
