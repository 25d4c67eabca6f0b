"""Keeps the learning rate right when a run goes on with another number of steps.

That number changes with the ranks, the batch size and the accumulation, and when a new job extends the run.
A checkpoint notes how each scheduler was built. If the resumed script has built it otherwise, it was made
from the number of steps, and we step the new one to the place where the run stands (see `scheduler`).

A trainer tells us of that place. In a plain loop we do not know what else counts steps, so there we refuse
a schedule that moves with each step once an epoch has another number of them. How many batches make a step
shows only at the first step, so that refusal comes from a hook that runs just before the optimizer does.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from preempt._base.this_rank import rank_and_size
from preempt._data.rng import State
from preempt._data.scheduler import BuiltScheduler, innermost, unwrap
from preempt._torch import rank_device
from preempt.errors import PreemptError

_MOST_STEPS_AHEAD = 100_000
_EPOCHS_AHEAD = 300  # A plain loop need not tell us how many epochs it has.
_OTHER_LENGTH = "the script builds its schedule otherwise now"


@dataclasses.dataclass(frozen=True)
class EpochPlace:
    """Where a trainer's run stands, in the steps that it would have taken if its size had never changed."""

    steps: int
    steps_per_epoch: int


@dataclasses.dataclass(frozen=True)
class PassSize:
    """A plain loop's pass over its training loader, as it was saved and as it is now."""

    old_batches: int
    new_batches: int
    old_ranks: int
    passes: int
    """Those that all loaders had begun. A scheduler that is stepped for each epoch has counted no more."""
    ends_by_steps: bool
    """The script leaves its loops at a number of steps."""
    position: Callable[[], int]

    @property
    def change(self) -> str:
        if self.old_batches == self.new_batches:
            return f"{_OTHER_LENGTH}, perhaps for another number of batches in a step"
        return f"an epoch had {self.old_batches} batches and now has {self.new_batches}"


def refusal(change: str, problem: str) -> PreemptError:
    return PreemptError(
        f"{change}, and {problem}. The checkpoint is unchanged. Go on with the old number of ranks, batch "
        "size, accumulation and epochs, or set on_change='continue' to accept other learning rates."
    )


class Schedules:
    """The schedulers and optimizers of one training. If it `may_refuse`, `on_change` is "refuse"."""

    def __init__(self, *, may_refuse: bool) -> None:
        self._may_refuse = may_refuse
        self._schedulers: list[BuiltScheduler] = []
        self._optimizers: list[Any] = []
        self._is_accelerated = False
        self._saved: State | None = None  # From the checkpoint, until the schedulers have followed it.
        self._step, self._batches = -1, 0
        self._step_sizes: Counter[int] = Counter()  # How many steps have had each number of batches.
        self._rates_before_step: list[Any] = []
        self._hooks = contextlib.ExitStack()

    def note(self, objects: Iterable[Any]) -> None:
        """Pick the schedulers and optimizers from `objects`. A new one must not have been loaded yet."""
        known = {id(each.scheduler): each for each in self._schedulers}
        found: dict[int, BuiltScheduler] = {}
        optimizers = []
        for each in objects:
            scheduler = unwrap(each)
            if scheduler is not None and id(scheduler) not in found:
                found[id(scheduler)] = known.get(id(scheduler)) or BuiltScheduler(scheduler)
                optimizers.append(found[id(scheduler)].optimizer)
            elif hasattr(type(each), "register_step_pre_hook"):
                optimizers.append(innermost(each))
            self._is_accelerated |= type(each).__name__ == "AcceleratedScheduler"
        inner = {id(part) for each in found.values() for part in each.parts[1:]}
        self._schedulers = [each for address, each in found.items() if address not in inner]
        self._optimizers = [each for each in dict.fromkeys(optimizers) if each.param_groups]

    def on_batch(self, steps: int) -> None:
        """A batch is about to be trained on."""
        if steps != self._step:
            self._step_sizes[self._batches] += 1
            self._step, self._batches, self._rates_before_step = steps, 0, self._rates()
        self._batches += 1

    def _rates(self) -> list[Any]:
        return [optimizer.param_groups[0].get("lr") for optimizer in self._optimizers]

    def close(self) -> None:
        self._hooks.close()
        self._schedulers, self._optimizers = [], []

    # The keys of the state are stored.

    def state_dict(self) -> State:
        if self._saved is not None:
            return self._saved
        pairs = zip(self._rates_before_step, self._rates(), strict=False)
        sizes = self._step_sizes + Counter([self._batches])
        return {
            "schedulers": [[each.name, each.settings, each.first_rates] for each in self._schedulers],
            "last_rates": [[float(rate) for rate in pair if isinstance(rate, float)] for pair in pairs],
            "batches_per_step": max(filter(None, sizes), key=lambda size: (sizes[size], size), default=None),
        }

    def load_state_dict(self, saved: State) -> None:
        """`saved` is empty for a checkpoint of an earlier release. One of the `follow` methods comes next."""
        self._saved = saved
        self._step_sizes[saved.get("batches_per_step") or 0] += 1

    @property
    def has_to_follow(self) -> bool:
        return self._saved is not None

    def _take_saved(self, *, resized: bool) -> tuple[State, list[BuiltScheduler]]:
        """Also returns the schedulers that the script has built otherwise than the saved ones."""
        saved, self._saved = self._saved or {}, None
        records, rebuilt = list(saved.get("schedulers", [])), []
        for each in self._schedulers:
            record = next((record for record in records if record[0] == each.name), None)
            settings = None
            if record is not None:
                records.remove(record)
                # One that is built after the optimizer was loaded does not see the first rates.
                _, settings, each.first_rates = record
            if each.settings is None:
                continue
            if settings is None:
                is_rebuilt = resized or each.has_other_horizon()
            else:
                is_rebuilt = settings != each.settings
            if is_rebuilt:
                rebuilt.append(each)
        return saved, rebuilt

    # Following.

    def follow(self) -> None:
        """An epoch has its old steps, or the run is measured in steps. Each scheduler keeps its count."""
        for each in self._take_saved(resized=False)[1]:
            self._replay(each, each.count)

    def follow_trainer(
        self, old: EpochPlace, new: EpochPlace, epochs: float, is_per_step: Callable[[Any, int], bool]
    ) -> None:
        """The run is measured in `epochs`, and these now have another number of steps.

        `is_per_step` is given a scheduler and its count.
        """
        saved, rebuilt = self._take_saved(resized=True)
        change = f"an epoch had {old.steps_per_epoch} steps and now has {new.steps_per_epoch}"
        old_steps_left = math.ceil(epochs * old.steps_per_epoch) - old.steps
        moved = []
        for each in self._schedulers:
            per_step = not each.needs_metric and is_per_step(each.scheduler, each.count)
            if each in rebuilt and per_step:
                self._replay(each, round(each.count * new.steps / max(old.steps, 1)), change)
                moved.append(each.optimizer)
            elif each in rebuilt:
                self._replay(each, each.count, change)
            elif per_step and self._may_refuse and each.ends_within(old_steps_left):
                raise refusal(
                    change,
                    f"the {each.name} is built for a fixed number of steps, so it would no longer end with "
                    "the run. Build it from the trainer's number of steps, and it will follow",
                )
        self._refuse_a_jump(saved, change, old.steps_per_epoch / new.steps_per_epoch, but=moved)

    def follow_loop(self, size: PassSize) -> None:
        """For a plain loop over whole passes, at its first batch."""
        old, new = size.old_batches, size.new_batches
        saved, rebuilt = self._take_saved(resized=False)
        keeps_its_count = old == new or size.ends_by_steps or self._counts_for_all_ranks(size)
        for each in self._schedulers:
            is_per_batch = not each.needs_metric and (
                each.count > size.passes or each.count == self._step == 1
            )
            is_affected = is_per_batch and (each in rebuilt or not keeps_its_count)
            if is_affected and old != new and each.stays_level(min(_EPOCHS_AHEAD * new, _MOST_STEPS_AHEAD)):
                continue  # A warm-up that is over.
            if is_affected and self._may_refuse:
                self._refuse_other_steps(each, size, saved.get("batches_per_step"))
            if each in rebuilt:
                moves = is_per_batch and not (self._may_refuse or keeps_its_count)
                self._replay(each, each.count * new // old if moves else each.count, size.change)
        if old != new:
            self._refuse_a_jump(saved, size.change, old / new, but=[each.optimizer for each in rebuilt])

    def _counts_for_all_ranks(self, size: PassSize) -> bool:
        """Accelerate steps a scheduler once for each rank, so its count does not depend on their number."""
        ranks = rank_and_size()[1]
        difference = abs(size.old_batches * size.old_ranks - size.new_batches * ranks)
        return self._is_accelerated and difference < max(ranks, size.old_ranks)

    def _replay(self, scheduler: BuiltScheduler, count: int, change: str = _OTHER_LENGTH) -> None:
        is_alone = sum(each.optimizer is scheduler.optimizer for each in self._schedulers) == 1
        if scheduler.can_be_replayed(is_alone=is_alone):
            if scheduler.replay(count, scheduler.first_rates):
                return
            problem = f"the {scheduler.name} now ends before its step {count}, where the run stands"
        elif scheduler.stays_level(min(scheduler.count + 1, _MOST_STEPS_AHEAD)):
            return
        else:
            problem = f"the {scheduler.name} cannot follow, since other code changes its learning rate too"
        if self._may_refuse:
            raise refusal(change, problem)

    # What shows only at the first step.

    def _before_steps(self, optimizer: Any, check: Callable[[], bool]) -> None:
        """Call `check` before each of the optimizer's steps, until it returns True."""
        is_settled = False

        def hook(*_: Any) -> None:
            nonlocal is_settled
            if is_settled:
                return  # torch does not let a hook remove itself.
            if not rank_device.is_capturing():  # The check may read a rate that is a tensor on the device.
                is_settled = check()

        if hasattr(optimizer, "register_step_pre_hook"):
            self._hooks.callback(optimizer.register_step_pre_hook(hook).remove)

    def _refuse_other_steps(self, scheduler: BuiltScheduler, size: PassSize, per_step: int | None) -> None:
        """The script may make up for other ranks by another accumulation than the old `per_step` batches."""
        if per_step is None and size.old_batches == size.new_batches:
            return  # An earlier release has not noted it.
        old_steps = size.old_batches / (per_step or 1)
        needed = max(round(size.new_batches / old_steps), 1)
        problem = f"the {scheduler.name} counts steps, so it would no longer end with the run"
        if abs(size.new_batches / needed - old_steps) >= 1:
            raise refusal(size.change, problem)

        def check() -> bool:
            # The first step after a resume may have only the rest of an accumulation.
            ends_a_step = size.position() % needed == 0 or size.position() == size.new_batches
            if self._batches > needed or (self._batches < needed and not ends_a_step):
                raise refusal(size.change, problem)
            return True

        self._before_steps(scheduler.optimizer, check)

    def _refuse_a_jump(self, saved: State, change: str, stretch: float, but: list[Any]) -> None:
        """For a script that sets the rate by hand. If that goes by `step / total`, the rate now jumps."""
        for optimizer, rates in zip(self._optimizers, saved.get("last_rates", []), strict=False):
            if self._may_refuse and optimizer not in but and len(set(rates)) == 2:
                self._before_steps(optimizer, _jump_check(optimizer, *rates, stretch=stretch, change=change))


def _jump_check(
    optimizer: Any, before: float, last: float, *, stretch: float, change: str
) -> Callable[[], bool]:
    """The last step took the rate from `before` to `last`. A step now stands for `stretch` old ones."""
    allowed = 3 * max(stretch, 1) * abs(last - before) + 0.02 * abs(last)
    checks = 0

    def check() -> bool:
        nonlocal checks
        checks += 1
        now = float(optimizer.param_groups[0]["lr"])
        if abs(now - last) > allowed:
            raise refusal(
                change,
                f"the script's learning rate jumps from {last:.3g} to {now:.3g}, since it goes by the "
                "number of steps",
            )
        return now != last or checks == 2  # The script may set the rate after each step, and not before.

    return check
