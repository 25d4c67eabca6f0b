"""One learning-rate scheduler, and how the script has built it.

A checkpoint overrides all of a scheduler's attributes, also those that the script works out from the length
of the run, such as `T_max`. To set only such an attribute anew is not enough, since many schedulers compute
each rate from the one before. So we keep the scheduler as it was built, and step it from there to its place.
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
from preempt._script.source import may_change_something

_COUNTS = ("last_epoch", "last_batch_iteration")  # The second is DeepSpeed's.
_HORIZONS = ("T_max", "total_steps", "total_iters")
_PROBED_STEPS = sorted({int(1.25**power) for power in range(63)})  # From 1 to a million.


def unwrap(candidate: Any) -> Any:
    """The scheduler that this is, or that Accelerate or DeepSpeed holds in it. None for any other object."""
    if type(candidate).__module__.startswith("accelerate."):
        candidate = getattr(candidate, "scheduler", None)
    elif type(candidate).__name__ == "DeepSpeedEngine":
        candidate = candidate.lr_scheduler
    attributes = getattr(candidate, "__dict__", {})
    # A `ChainedScheduler` has no count of its own.
    has_count = isinstance(candidate, torch.optim.lr_scheduler.LRScheduler) or attributes.keys() & _COUNTS
    has_groups = has_count and hasattr(attributes.get("optimizer"), "param_groups")
    return candidate if has_groups and hasattr(candidate, "step") else None


def innermost(optimizer: Any) -> Any:
    """Accelerate, DeepSpeed and Lightning each wrap torch's optimizer."""
    inner = getattr(optimizer, "optimizer", None)
    return optimizer if inner is None or inner is optimizer else innermost(inner)


class BuiltScheduler:
    """Make it before a checkpoint is loaded into the scheduler."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler, self.name = scheduler, type(scheduler).__name__
        self.optimizer = innermost(scheduler.optimizer)
        self.parts = _parts(scheduler)
        self._as_built = self._copy_attributes()
        self.first_rates = self.rates()
        parameters = inspect.signature(scheduler.step).parameters.values()
        self.needs_metric = any(
            each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters
        )
        self.settings: list[str] | None = None
        """None if it had been stepped or loaded already, so that we cannot tell how it was built."""
        if self.count <= 0 and not self.needs_metric:
            self.settings = [text for part in self.parts for text in _settings(part)]

    @property
    def count(self) -> int:
        """How often it has been stepped."""
        counts = (vars(part)[name] for part in self.parts for name in _COUNTS if name in vars(part))
        return int(next(counts, 0))

    def rates(self) -> list[float]:
        """An optimizer that picks its own rate, such as Adafactor, counts as 0."""
        return [float(group.get("lr") or 0) for group in self.scheduler.optimizer.param_groups]

    def can_be_replayed(self, *, is_alone: bool) -> bool:
        """Not if others change the same rates, unless it sets them with no regard to the ones before."""
        own_rates = [float(rate) for rate in vars(self.scheduler).get("_last_lr") or self.rates()]
        is_lambda = isinstance(self.scheduler, torch.optim.lr_scheduler.LambdaLR)
        return is_lambda or (is_alone and own_rates == self.rates())

    def has_other_horizon(self) -> bool:
        """Whether a loaded checkpoint has overridden the number of steps that it was built for."""
        pairs = zip(self.parts, self._as_built, strict=True)
        return any(vars(part).get(name) != built.get(name) for part, built in pairs for name in _HORIZONS)

    def replay(self, count: int, first_rates: list[float]) -> bool:
        """Step it from its start to `count`. If it ends before that, change nothing and return False."""
        undo = self._undoer()
        self._set(self._as_built, first_rates)
        for _ in self._steps(count - self.count):
            pass
        if self.count < count:
            undo()
        return self.count == count

    def stays_level(self, steps: int) -> bool:
        """Whether its next `steps` leave the rates as they are, and above 0."""
        now = self.rates()
        with self._looking_ahead():
            return any(now) and all(self.rates() == now for _ in self._steps(steps))

    def ends_within(self, steps: int) -> bool:
        """Whether it lowers the rate in its next `steps`, and does not go on lowering it after those."""
        now = sum(self.rates())
        with self._looking_ahead():
            taken = sum(1 for _ in self._steps(steps))
            at_the_end = sum(self.rates())
            taken += sum(1 for _ in self._steps(self.count))
            goes_on_falling = 0 < sum(self.rates()) < at_the_end and taken > steps + 1
        return at_the_end < now and not goes_on_falling

    def _steps(self, steps: int) -> Iterator[None]:
        """Ends early if the scheduler does: `OneCycleLR` raises, and so does a table of rates."""
        with warnings.catch_warnings(), contextlib.suppress(ValueError, IndexError):
            warnings.simplefilter("ignore")  # That the optimizer has not stepped first.
            for _ in range(steps):
                self.scheduler.step()
                yield

    @contextlib.contextmanager
    def _looking_ahead(self) -> Iterator[None]:
        undo = self._undoer()
        try:
            yield
        finally:
            undo()

    def _undoer(self) -> Callable[[], None]:
        attributes, rates = self._copy_attributes(), self.rates()
        groups = [dict(group) for group in self.scheduler.optimizer.param_groups]

        def undo() -> None:
            for group, before in zip(self.scheduler.optimizer.param_groups, groups, strict=True):
                group.update(before)  # Some schedulers also set the momentum.
            self._set(attributes, rates)

        return undo

    def _copy_attributes(self) -> list[dict[str, Any]]:
        return [_copied(vars(part)) for part in self.parts]

    def _set(self, attributes: list[dict[str, Any]], rates: list[float]) -> None:
        for part, values in zip(self.parts, attributes, strict=True):
            vars(part).update(_copied(values))
        for group, rate in zip(self.scheduler.optimizer.param_groups, rates, strict=False):
            if isinstance(group.get("lr"), torch.Tensor):
                group["lr"].fill_(rate)
            elif group.get("lr") is not None:
                group["lr"] = rate


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    return {
        name: copy.copy(value) if isinstance(value, list | dict) else value
        for name, value in attributes.items()
    }


def _parts(scheduler: Any) -> list[Any]:
    """The scheduler, and those inside it, as in a `SequentialLR`."""
    found = [scheduler]
    for part in found:
        for value in vars(part).values():
            inner = filter(unwrap, value[:100] if isinstance(value, list | tuple) else [value])
            found += [each for each in inner if each not in found]
    return found


def _settings(scheduler: Any) -> Iterator[str]:
    """Its numbers as texts. The rates are left out, since they are the optimizer's."""
    for name, value in vars(scheduler).items():
        values = list(value) if isinstance(value, list | tuple | dict) else [value]
        if name == "lr_lambdas":
            yield from map(_curve, {id(each): each for each in values}.values())
        elif type(value) in (int, float) or (values and all(type(each) is int for each in values)):
            yield f"{name}={values}"


def _curve(function: Any) -> str:
    """Some values of a `LambdaLR`'s function. Its number of steps may be in a closure, or anywhere else."""
    if may_change_something(function):
        return ""

    def value_at(step: int) -> str:
        try:
            return f"{function(step):.6g}"
        except Exception:  # It is the user's function, and this step may lie beyond the run's end.
            return ""

    values = rng.undisturbed(lambda: [value_at(step) for step in _PROBED_STEPS])
    return " ".join(values) if len(set(values)) > 1 else ""
