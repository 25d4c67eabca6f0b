"""One learning-rate scheduler, and how the script has built it.

Loading a checkpoint overrides all the attributes of a scheduler. That includes those which the script works
out from the length of the run, such as `T_max`. If the length has changed, it is not enough to set such an
attribute anew, since many schedulers compute each rate from the one before. So we keep a copy of the
scheduler as it was built, and we step it from there to the place where the run stands. We call that a
"replay".

We recognise a scheduler by its attributes, since DeepSpeed's do not derive from torch's class.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from preempt._data import rng
from preempt._script.introspection.source import may_change_something

_COUNT_NAMES = ("last_epoch", "last_batch_iteration")  # The second is DeepSpeed's.
_LENGTH_NAMES = ("T_max", "total_steps", "total_iters")
_PROBED_STEPS = sorted({int(1.25**power) for power in range(63)})  # From 1 to a million.
_MOST_INNER_SCHEDULERS = 100  # We look no further into a list, since it may be a long table of rates.


def unwrap(candidate: Any) -> Any:
    """Return the scheduler that `candidate` is, or that Accelerate or DeepSpeed holds in it. Else None."""
    if type(candidate).__module__.startswith("accelerate."):
        candidate = getattr(candidate, "scheduler", None)
    elif type(candidate).__name__ == "DeepSpeedEngine":
        candidate = candidate.lr_scheduler
    attributes = getattr(candidate, "__dict__", {})
    # We also test the class, since a `ChainedScheduler` has no count of its own.
    is_torchs = isinstance(candidate, torch.optim.lr_scheduler.LRScheduler)
    if not is_torchs and not attributes.keys() & _COUNT_NAMES:
        return None
    if hasattr(attributes.get("optimizer"), "param_groups") and hasattr(candidate, "step"):
        return candidate
    return None


def innermost(optimizer: Any) -> Any:
    """Return torch's optimizer from inside the wrappers of Accelerate, DeepSpeed and Lightning."""
    inner = getattr(optimizer, "optimizer", None)
    if inner is None or inner is optimizer:
        return optimizer
    return innermost(inner)


class BuiltScheduler:
    """A scheduler, with a copy of it as it was built. Make this before a checkpoint is loaded into it.

    Attributes:
        name: The name of the scheduler's class.
        optimizer: torch's optimizer whose rates it sets.
        parts: The scheduler and those inside it, as in a `SequentialLR`.
        first_rates: The learning rates before its first step.
        needs_metric: Its `step` needs an argument, as that of `ReduceLROnPlateau` does. We cannot step it.
        settings: Texts that change if the script builds it in another way. None if we cannot tell how it was
            built, because it needs a metric, or had been stepped or loaded before we saw it.
    """

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        self.name = type(scheduler).__name__
        self.optimizer = innermost(scheduler.optimizer)
        self.parts = _find_parts(scheduler)
        self._as_built = self._copy_attributes()
        self.first_rates = self.rates()
        self.needs_metric = _needs_an_argument(scheduler.step)
        self.settings: list[str] | None = None
        if self.count <= 0 and not self.needs_metric:
            self.settings = []
            for part in self.parts:
                self.settings.extend(_describe_settings(part))

    @property
    def count(self) -> int:
        """How often the scheduler has been stepped."""
        for part in self.parts:
            for name in _COUNT_NAMES:
                if name in vars(part):
                    return int(vars(part)[name])
        return 0

    def rates(self) -> list[float]:
        """Return each group's learning rate. It is 0 if the optimizer picks its own, as Adafactor does."""
        return [float(group.get("lr") or 0) for group in self.scheduler.optimizer.param_groups]

    def can_be_replayed(self, *, is_alone: bool) -> bool:
        """Return whether a replay gives the right rates. `is_alone` says that no other scheduler sets them.

        A replay would miss what other code has done to the rates. That does not matter for a `LambdaLR`,
        which computes each rate with no regard to the one before.
        """
        if isinstance(self.scheduler, torch.optim.lr_scheduler.LambdaLR):
            return True
        last_set_rates = vars(self.scheduler).get("_last_lr") or self.rates()
        return is_alone and [float(rate) for rate in last_set_rates] == self.rates()

    def was_built_for_other_length(self) -> bool:
        """Return whether a loaded checkpoint has overridden the number of steps that it was built for."""
        for part, as_built in zip(self.parts, self._as_built, strict=True):
            if any(vars(part).get(name) != as_built.get(name) for name in _LENGTH_NAMES):
                return True
        return False

    def replay(self, count: int, first_rates: list[float]) -> bool:
        """Step it from its start to `count`. If its schedule ends before that, undo this and return False."""
        undo = self._undoer()
        self._set(self._as_built, first_rates)
        self._take_steps(count - self.count)
        if self.count < count:
            undo()
        return self.count == count

    def stays_level(self, steps: int) -> bool:
        """Return whether its next `steps` leave the rates as they are, and these are not all 0."""
        rates_now = self.rates()
        with self._looking_ahead():
            return any(rates_now) and all(self.rates() == rates_now for _ in self._stepping(steps))

    def ends_within(self, steps: int) -> bool:
        """Return whether it lowers the rate in its next `steps`, and stops lowering it after those."""
        rate_now = sum(self.rates())
        with self._looking_ahead():
            taken = self._take_steps(steps)
            rate_at_end = sum(self.rates())
            taken += self._take_steps(self.count)
            goes_on_falling = 0 < sum(self.rates()) < rate_at_end and taken > steps + 1
        return rate_at_end < rate_now and not goes_on_falling

    def _take_steps(self, steps: int) -> int:
        """Step the scheduler up to `steps` times, and return how often that has worked."""
        return sum(1 for _ in self._stepping(steps))

    def _stepping(self, steps: int) -> Iterator[None]:
        """Step the scheduler, and yield after each step. This ends early if the schedule does."""
        # Beyond its end, `OneCycleLR` raises a ValueError, and a table of rates raises an IndexError.
        with warnings.catch_warnings(), contextlib.suppress(ValueError, IndexError):
            warnings.simplefilter("ignore")  # torch would warn that the optimizer has not stepped first.
            for _ in range(steps):
                self.scheduler.step()
                yield

    @contextlib.contextmanager
    def _looking_ahead(self) -> Iterator[None]:
        """Undo the steps that the scheduler takes in the block."""
        undo = self._undoer()
        try:
            yield
        finally:
            undo()

    def _undoer(self) -> Callable[[], None]:
        """Return a function that puts the scheduler and its optimizer's groups back to how they are now."""
        attributes = self._copy_attributes()
        rates = self.rates()
        groups = [dict(group) for group in self.scheduler.optimizer.param_groups]

        def undo() -> None:
            for group, before in zip(self.scheduler.optimizer.param_groups, groups, strict=True):
                group.update(before)  # Some schedulers also set the momentum.
            self._set(attributes, rates)

        return undo

    def _copy_attributes(self) -> list[dict[str, Any]]:
        return [_copy_containers(vars(part)) for part in self.parts]

    def _set(self, attributes: list[dict[str, Any]], rates: list[float]) -> None:
        """Give the parts these attributes, and the optimizer these rates."""
        for part, values in zip(self.parts, attributes, strict=True):
            vars(part).update(_copy_containers(values))
        for group, rate in zip(self.scheduler.optimizer.param_groups, rates, strict=False):
            if isinstance(group.get("lr"), torch.Tensor):
                group["lr"].fill_(rate)
            elif group.get("lr") is not None:
                group["lr"] = rate


def _needs_an_argument(method: Callable[..., Any]) -> bool:
    return any(
        parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        for parameter in inspect.signature(method).parameters.values()
    )


def _copy_containers(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return `attributes` with a shallow copy of each list and dict, which a step may change in place."""
    return {
        name: copy.copy(value) if isinstance(value, list | dict) else value
        for name, value in attributes.items()
    }


def _find_parts(scheduler: Any) -> list[Any]:
    """Return the scheduler, and then the schedulers inside it."""
    found = [scheduler]
    for part in found:  # The list grows while we go through it.
        for value in vars(part).values():
            candidates = value[:_MOST_INNER_SCHEDULERS] if isinstance(value, list | tuple) else [value]
            found += [candidate for candidate in candidates if unwrap(candidate) and candidate not in found]
    return found


def _describe_settings(scheduler: Any) -> Iterator[str]:
    """Yield a text for each of the scheduler's numbers. Checkpoints hold these texts, so they cannot change.

    Lists of floats are left out. They are learning rates, which belong to the optimizer.
    """
    for name, value in vars(scheduler).items():
        values = list(value) if isinstance(value, list | tuple | dict) else [value]
        if name == "lr_lambdas":
            distinct_functions = {id(function): function for function in values}
            for function in distinct_functions.values():
                yield _describe_curve(function)
            continue
        are_integers = bool(values) and all(type(item) is int for item in values)
        if type(value) in (int, float) or are_integers:
            yield f"{name}={values}"


def _describe_curve(function: Any) -> str:
    """Return some values of a `LambdaLR`'s function as text, or "" if it is constant or we must not call it.

    We cannot read the function's number of steps, since that may be in a closure or anywhere else.
    """
    if may_change_something(function):
        return ""

    def value_at(step: int) -> str:
        try:
            return f"{function(step):.6g}"
        except Exception:  # It is the script's function, and this step may lie beyond the end of the run.
            return ""

    values = rng.undisturbed(lambda: [value_at(step) for step in _PROBED_STEPS])
    return " ".join(values) if len(set(values)) > 1 else ""
