"""Keeps the learning rate right when a run goes on with another number of steps.

That number changes with the ranks, the batch size and the gradient accumulation. It also changes when a new
job extends the run. A checkpoint notes how each scheduler was built. If the resumed script has built a
scheduler in another way ("rebuilt" it), then it was made from the number of steps. We step that new scheduler
to the place where the run stands (see `scheduler`), and we say that it "follows" the checkpoint.

Lightning and the `Trainer` tell us that place. In a plain loop we do not know what else counts steps. So
there we refuse a schedule that moves with each step, once an epoch has another number of steps. How many
batches make a step shows only at the first step. So some refusals come from a hook that runs just before the
optimizer.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from preempt._base.this_rank import rank_and_size
from preempt._data.learning_rate.scheduler import BuiltScheduler, innermost, unwrap
from preempt._data.rng import State
from preempt._torch import rank_device
from preempt.errors import PreemptError

# How far we step a scheduler ahead to see whether its rate still changes. A plain loop need not tell us how
# many epochs it has, so we assume a long run.
_EPOCHS_AHEAD = 300
_MOST_STEPS_AHEAD = 100_000
_REBUILT = "the script now builds its schedule in another way"


@dataclasses.dataclass(frozen=True)
class EpochPlace:
    """Where a trainer's run stands.

    Attributes:
        steps: The steps that the run would have taken by now, if all its epochs had had `steps_per_epoch`.
        steps_per_epoch: The optimizer steps in one epoch.
    """

    steps: int
    steps_per_epoch: int


@dataclasses.dataclass(frozen=True)
class PassSize:
    """A plain loop's pass over its training loader, as it was saved and as it is now.

    Attributes:
        old_batches: The batches in a pass before the stop.
        new_batches: The batches in a pass now.
        old_ranks: The world size before the stop.
        passes: The passes that all loaders had begun. A scheduler that is stepped once in each epoch cannot
            have a higher count.
        ends_by_steps: The script leaves its loops at a certain number of steps.
        position: Returns how many batches of the pass have been handed out.
    """

    old_batches: int
    new_batches: int
    old_ranks: int
    passes: int
    ends_by_steps: bool
    position: Callable[[], int]

    @property
    def change(self) -> str:
        """What has changed, as the first part of a `refusal`."""
        if self.old_batches == self.new_batches:
            return f"{_REBUILT}, perhaps for another number of batches in a step"
        return f"an epoch had {self.old_batches} batches and now has {self.new_batches}"


def refusal(change: str, problem: str) -> PreemptError:
    """Return the error for a `change` of the run's size that a learning rate cannot follow."""
    return PreemptError(
        f"{change}, and {problem}. The checkpoint is unchanged. Go on with the old number of ranks, batch "
        "size, accumulation and epochs, or set on_change='continue' to accept other learning rates."
    )


class Schedules:
    """The schedulers and optimizers of one training.

    Call `note` before the checkpoint is loaded into them, and `on_batch` for each batch. On resume, call
    `load_state_dict`, and then one of the `follow` methods once the schedulers have their saved state.

    Args:
        may_refuse: Raise if a learning rate cannot follow. It is true if `on_change` is "refuse".
    """

    def __init__(self, *, may_refuse: bool) -> None:
        self._may_refuse = may_refuse
        self._schedulers: list[BuiltScheduler] = []
        self._optimizers: list[Any] = []
        self._is_accelerated = False  # Whether Accelerate has wrapped a scheduler.
        self._saved: State | None = None  # From the checkpoint, until the schedulers have followed it.
        self._hooks = contextlib.ExitStack()

        self._step = -1  # The step count at the newest batch.
        self._batches = 0  # The batches that the step in progress has had.
        self._step_sizes: Counter[int] = Counter()  # How many steps have had each number of batches.
        self._rates_before_step: list[Any] = []

    def note(self, objects: Iterable[Any]) -> None:
        """Pick the schedulers and optimizers from `objects`. A new one must not have been loaded yet."""
        known = {id(built.scheduler): built for built in self._schedulers}
        found: dict[int, BuiltScheduler] = {}
        optimizers = []
        for obj in objects:
            scheduler = unwrap(obj)
            if scheduler is not None and id(scheduler) not in found:
                built = known.get(id(scheduler)) or BuiltScheduler(scheduler)
                found[id(scheduler)] = built
                optimizers.append(built.optimizer)
            elif hasattr(type(obj), "register_step_pre_hook"):
                optimizers.append(innermost(obj))
            if type(obj).__name__ == "AcceleratedScheduler":
                self._is_accelerated = True

        # A scheduler inside another one, as in a `SequentialLR`, is stepped by the outer one.
        inner_ids: set[int] = set()
        for built in found.values():
            inner_ids.update(id(part) for part in built.parts[1:])
        self._schedulers = [built for scheduler_id, built in found.items() if scheduler_id not in inner_ids]
        self._optimizers = [optimizer for optimizer in dict.fromkeys(optimizers) if optimizer.param_groups]

    def on_batch(self, steps: int) -> None:
        """Note that the script is about to train on a batch, at the step count `steps`."""
        if steps != self._step:
            self._step_sizes[self._batches] += 1
            self._step = steps
            self._batches = 0
            self._rates_before_step = self._rates()
        self._batches += 1

    def _rates(self) -> list[Any]:
        """Return the learning rate of each optimizer's first group. This runs for every step."""
        return [optimizer.param_groups[0].get("lr") for optimizer in self._optimizers]

    def close(self) -> None:
        """Remove our hooks, and let go of the script's objects."""
        self._hooks.close()
        self._schedulers = []
        self._optimizers = []

    # Saving and loading. Checkpoints hold the keys of this state as they are.

    def state_dict(self) -> State:
        if self._saved is not None:
            return self._saved  # The schedulers have not followed yet, so the next attempt must do that.
        # For each optimizer, its rate before and after the last step. Reading a tensor would wait for the
        # GPU.
        last_rates = []
        for pair in zip(self._rates_before_step, self._rates(), strict=False):
            last_rates.append([float(rate) for rate in pair if isinstance(rate, float)])
        return {
            "schedulers": [[built.name, built.settings, built.first_rates] for built in self._schedulers],
            "last_rates": last_rates,
            "batches_per_step": self._usual_batches_per_step(),
        }

    def _usual_batches_per_step(self) -> int | None:
        """Return the most common number of batches in a step, and the larger one if there is a tie."""
        steps_by_size = self._step_sizes + Counter([self._batches])
        sizes = [size for size in steps_by_size if size > 0]
        return max(sizes, key=lambda size: (steps_by_size[size], size), default=None)

    def load_state_dict(self, saved: State) -> None:
        """Keep `saved` for one of the `follow` methods. It is empty if an earlier release has saved it."""
        self._saved = saved
        self._step_sizes[saved.get("batches_per_step") or 0] += 1

    @property
    def has_to_follow(self) -> bool:
        """Whether a state is loaded, and none of the `follow` methods has been called since."""
        return self._saved is not None

    def _take_saved(self) -> State:
        saved = self._saved or {}
        self._saved = None
        return saved

    def _match_with_saved(self, saved: State, *, resized: bool) -> list[BuiltScheduler]:
        """Give each scheduler its saved first rates, and return those that the script has rebuilt.

        If the checkpoint does not say how one was built, it counts as rebuilt if the run is `resized`.
        """
        unmatched = list(saved.get("schedulers", []))
        rebuilt = []
        for built in self._schedulers:
            saved_settings = None
            record = _pop_record(unmatched, built.name)
            if record is not None:
                # A scheduler that is built after its optimizer was loaded has not seen the real first rates.
                _, saved_settings, built.first_rates = record
            if built.settings is None:
                continue
            if saved_settings is None:
                is_rebuilt = resized or built.was_built_for_other_length()
            else:
                is_rebuilt = saved_settings != built.settings
            if is_rebuilt:
                rebuilt.append(built)
        return rebuilt

    # Following the checkpoint.

    def follow(self) -> None:
        """Keep each scheduler's count. That is right if epochs keep their length, or steps end the run."""
        for built in self._match_with_saved(self._take_saved(), resized=False):
            self._replay(built, built.count)

    def follow_trainer(
        self, old: EpochPlace, new: EpochPlace, epochs: float, is_per_step: Callable[[Any, int], bool]
    ) -> None:
        """Follow in a trainer's run that is measured in epochs, which now have another number of steps.

        Args:
            old: Where the run stood with the old size.
            new: The same place with the new size.
            epochs: The length of the run.
            is_per_step: Takes a scheduler and its count, and says whether it is stepped at each step.
        """
        saved = self._take_saved()
        rebuilt = self._match_with_saved(saved, resized=True)
        change = f"an epoch had {old.steps_per_epoch} steps and now has {new.steps_per_epoch}"
        old_steps_left = math.ceil(epochs * old.steps_per_epoch) - old.steps
        moved_optimizers = []
        for built in self._schedulers:
            counts_steps = not built.needs_metric and is_per_step(built.scheduler, built.count)
            if built in rebuilt and counts_steps:
                self._replay(built, round(built.count * new.steps / max(old.steps, 1)), change)
                moved_optimizers.append(built.optimizer)
            elif built in rebuilt:
                self._replay(built, built.count, change)
            elif counts_steps and self._may_refuse and built.ends_within(old_steps_left):
                raise refusal(
                    change,
                    f"the {built.name} is built for a fixed number of steps, so it would no longer end with "
                    "the run. Build it from the trainer's number of steps, and it will follow",
                )
        stretch = old.steps_per_epoch / new.steps_per_epoch
        self._refuse_a_jump(saved, change, stretch, exempt=moved_optimizers)

    def follow_loop(self, size: PassSize) -> None:
        """Follow in a plain loop over whole passes. Call this at the loop's first batch."""
        saved = self._take_saved()
        rebuilt = self._match_with_saved(saved, resized=False)
        for built in self._schedulers:
            self._follow_in_loop(built, size, saved, is_rebuilt=built in rebuilt)
        if size.old_batches != size.new_batches:
            stretch = size.old_batches / size.new_batches
            self._refuse_a_jump(saved, size.change, stretch, exempt=[built.optimizer for built in rebuilt])

    def _follow_in_loop(
        self, built: BuiltScheduler, size: PassSize, saved: State, *, is_rebuilt: bool
    ) -> None:
        """Leave one scheduler as it is, move it, or refuse it."""
        is_resized = size.old_batches != size.new_batches
        count_still_fits = not is_resized or size.ends_by_steps or self._counts_for_all_ranks(size)
        counts_steps = self._counts_steps(built, size)
        is_affected = is_rebuilt or not count_still_fits
        if counts_steps and is_affected:
            steps_ahead = min(_EPOCHS_AHEAD * size.new_batches, _MOST_STEPS_AHEAD)
            if is_resized and built.stays_level(steps_ahead):
                return  # It is a warm-up that is over.
            if self._may_refuse:
                self._refuse_other_steps_per_epoch(built, size, saved.get("batches_per_step"))
        if not is_rebuilt:
            return
        count = built.count
        if counts_steps and not count_still_fits and not self._may_refuse:
            count = count * size.new_batches // size.old_batches  # The same fraction of the new schedule.
        self._replay(built, count, size.change)

    def _counts_steps(self, built: BuiltScheduler, size: PassSize) -> bool:
        """Return whether the script seems to step this scheduler at each step, and not once in each epoch."""
        if built.needs_metric:
            return False
        # After the run's very first step, the count is still no higher than the number of passes.
        return built.count > size.passes or built.count == self._step == 1

    def _counts_for_all_ranks(self, size: PassSize) -> bool:
        """Return whether the counts still fit because Accelerate steps a scheduler once for each rank."""
        ranks = rank_and_size()[1]
        difference = abs(size.old_batches * size.old_ranks - size.new_batches * ranks)
        return self._is_accelerated and difference < max(ranks, size.old_ranks)

    def _replay(self, built: BuiltScheduler, count: int, change: str = _REBUILT) -> None:
        """Step a rebuilt scheduler to `count`. If that fails, refuse, or else leave it as it was loaded."""
        on_same_optimizer = [other for other in self._schedulers if other.optimizer is built.optimizer]
        if built.can_be_replayed(is_alone=len(on_same_optimizer) == 1):
            if built.replay(count, built.first_rates):
                return
            problem = f"the {built.name} now ends before its step {count}, where the run stands"
        elif built.stays_level(min(built.count + 1, _MOST_STEPS_AHEAD)):
            return  # It no longer changes the rate, so it need not follow.
        else:
            problem = f"the {built.name} cannot follow, since other code changes its learning rate too"
        if self._may_refuse:
            raise refusal(change, problem)

    # Checks that must wait for the first step.

    def _check_before_steps(self, optimizer: Any, check: Callable[[], bool]) -> None:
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

    def _refuse_other_steps_per_epoch(
        self, built: BuiltScheduler, size: PassSize, old_batches_per_step: int | None
    ) -> None:
        """Refuse, unless the script keeps its steps per epoch by accumulating another number of batches."""
        if old_batches_per_step is None and size.old_batches == size.new_batches:
            return  # The checkpoint is from an earlier release, which did not note that number.
        old_steps = size.old_batches / (old_batches_per_step or 1)
        needed = max(round(size.new_batches / old_steps), 1)  # The batches that a step must have now.
        problem = f"the {built.name} counts steps, so it would no longer end with the run"
        if abs(size.new_batches / needed - old_steps) >= 1:  # No accumulation gives the old number of steps.
            raise refusal(size.change, problem)

        def check() -> bool:
            # The first step after a resume may have only the rest of an accumulation.
            ends_an_accumulation = size.position() % needed == 0 or size.position() == size.new_batches
            has_too_few = self._batches < needed and not ends_an_accumulation
            if self._batches > needed or has_too_few:
                raise refusal(size.change, problem)
            return True

        self._check_before_steps(built.optimizer, check)

    def _refuse_a_jump(self, saved: State, change: str, stretch: float, exempt: list[Any]) -> None:
        """Watch the optimizers that are not `exempt`, in case the script sets their rates by hand.

        If the script computes the rate from `step / total`, the rate jumps once `total` has changed.
        """
        if not self._may_refuse:
            return
        for optimizer, rates in zip(self._optimizers, saved.get("last_rates", []), strict=False):
            changed_in_last_step = len(set(rates)) == 2
            if changed_in_last_step and optimizer not in exempt:
                check = _make_jump_check(optimizer, *rates, stretch=stretch, change=change)
                self._check_before_steps(optimizer, check)


def _pop_record(records: list[Any], name: str) -> Any:
    """Remove and return the first saved record of a scheduler with this class name. None if there is none."""
    for index, record in enumerate(records):
        if record[0] == name:
            return records.pop(index)
    return None


def _make_jump_check(
    optimizer: Any, before: float, last: float, *, stretch: float, change: str
) -> Callable[[], bool]:
    """Return a check that refuses a rate which is much further from the saved one than a step would take it.

    The last step before the stop took the rate from `before` to `last`. One new step stands for `stretch` old
    ones. We allow three times the change that follows from this, plus 2% of the rate.
    """
    allowed = 3 * max(stretch, 1) * abs(last - before) + 0.02 * abs(last)
    checks = 0

    def check() -> bool:
        nonlocal checks
        checks += 1
        now = float(optimizer.param_groups[0]["lr"])
        if abs(now - last) > allowed:
            raise refusal(
                change,
                f"the script's learning rate jumps from {last:.3g} to {now:.3g}, since it depends on the "
                "number of steps",
            )
        # If the rate has not changed yet, the script may set it after each step. Then we check once more.
        return now != last or checks == 2

    return check
