"""The choices that a seed makes for one training script. `generator.py` turns them into its text."""

import dataclasses
import math
import random

HOMES = ("globals", "main", "trainer", "helper_module")
"""Where the state lives: module globals, locals of `main()`, attributes, or the globals of another module."""

EPOCH_LOOPS = ("guard_epochs", "range_epochs", "while_epochs")
SAMPLING_LOOPS = ("range_steps", "while_steps", "while_true")
"""These have no loader, and draw each batch from the data by themselves."""
# The loop that the manual teaches comes most often.
LOOPS = (*EPOCH_LOOPS, "guard_epochs", "until_step", *SAMPLING_LOOPS, "guard_epochs", "until_step")

COUNTING_ITERATIONS = ("enumerate", "enumerate_tqdm", "tqdm_enumerate", "method", "tqdm_method")
"""These give each batch an index. "method" stands for `guard.batches(loader).enumerate()`."""
ITERATIONS = ("plain", "tqdm", *COUNTING_ITERATIONS)

_USUAL_LOADERS = ("list", "shuffled", "workers", "distributed", "stream", "prefetching")
EPOCH_LOADERS = (*_USUAL_LOADERS, "index_array")
UNTIL_STEP_LOADERS = (*_USUAL_LOADERS, "endless", "endless", "endless")

SCHEDULES = ("scheduler_per_step", "scheduler_per_epoch", "plateau", "lr_by_position", "lr_drop")
AVERAGES = ("averaged_model", "ema_copy", "ema_dict")
METRICS = ("metric", "metric_collection")
REPLAYS = ("replay_deque", "replay_array")
OTHER_STATE = (
    "global_step",
    "scaler",
    "best_loss",
    "best_state",
    "history",
    "top_k",
    "numpy_generator",
    "torch_generator",
    "python_generator",
    "second_optimizer",
    "prefetched_batch",
    "unfrozen_layer",
    "timers",
    "epoch_sum",
    "monitor_module",
    "last_loss",
    "patience",  # It comes last, since its `break` would skip the lines of the others.
)
"""Each name here and above is a function in `state.py`."""

STOPS = ("first_step", "mid_epoch", "end_of_epoch", "last_step", "twice")
BATCHES_BEFORE_BREAK = 4


@dataclasses.dataclass(frozen=True)
class Plan:
    seed: int
    home: str
    loop: str
    iteration: str
    loader: str | None
    epochs: int
    """A loop over steps has no epochs. It evaluates this many times, at even intervals."""
    batches: int
    """The number of batches in an epoch."""
    accumulates: bool
    """Whether two batches make one step."""
    has_epoch_function: bool
    has_lines_below_step: bool
    break_after: str | None
    """A `break` below `guard.step()` ends the run after some "steps", or each epoch after some "batches"."""
    saves_after_batches: bool
    ends_inside_guard: bool
    """Whether the code after the loops is in the guard's block."""
    listed_share: float
    """The chance that an object other than the model and its optimizer is given to `resume()`."""
    stop: str
    state: tuple[str, ...] = ()

    @property
    def has_epochs(self):
        return self.loop in EPOCH_LOOPS

    @property
    def has_index(self):
        return self.iteration in COUNTING_ITERATIONS

    @property
    def position(self):
        """The script's expression for how far its loops have counted, or None if they do not count."""
        if self.has_index:
            return "epoch * BATCHES + i"
        if self.loop == "range_steps":
            return "t"
        return None

    def steps_after(self, epochs):
        """The number of steps in this many epochs, if nothing ends the run before."""
        if self.break_after == "batches":
            return epochs * BATCHES_BEFORE_BREAK
        if not (self.accumulates and self.has_epochs):
            return epochs * self.batches
        if self.has_index:  # The script then steps on an epoch's last batch, even if that one is alone.
            return epochs * math.ceil(self.batches / 2)
        return epochs * self.batches // 2

    def stop_steps(self, total):
        """The steps after which to stop. Take `total` from a run, since early stopping may shorten it."""
        chance = random.Random(f"stops {self.seed}")
        steps = range(1, total + 1)
        epoch_ends = {self.steps_after(epoch + 1) for epoch in range(self.epochs)}
        if self.stop == "first_step":
            return [1]
        if self.stop == "last_step":
            return [total]
        if self.stop == "twice":
            return sorted(chance.sample(steps, 2))
        if self.stop == "end_of_epoch":
            return [chance.choice([step for step in steps[:-1] if step in epoch_ends])]
        # After the first epoch, more of the state has changed.
        later_steps = steps[self.steps_after(1) :]
        return [chance.choice([step for step in later_steps if step not in epoch_ends])]


def choose(seed):
    """Seeds that follow one another take the loops in turn, so that a few dozen have them all."""
    chance = random.Random(f"plan {seed}")
    loop = LOOPS[seed % len(LOOPS)]
    has_epochs = loop in EPOCH_LOOPS
    iteration = _choose_iteration(chance, loop)
    accumulates = chance.random() < 0.25

    breaks = [None, None, None]
    if has_epochs:
        breaks.append("steps")
    if iteration in COUNTING_ITERATIONS and not accumulates:
        breaks.append("batches")
    break_after = "steps" if loop == "while_epochs" else chance.choice(breaks)

    plan = Plan(
        seed=seed,
        home=chance.choice(HOMES),
        loop=loop,
        iteration=iteration,
        loader=_choose_loader(chance, loop),
        epochs=chance.choice((3, 4)),
        batches=chance.choice((5, 6)),
        accumulates=accumulates,
        has_epoch_function=has_epochs and chance.random() < 0.35,
        has_lines_below_step=chance.random() < 0.5,
        break_after=break_after,
        saves_after_batches=has_epochs and chance.random() < 0.25,
        ends_inside_guard=chance.random() < 0.5,
        listed_share=chance.choice((0, 0, 0.5)),
        stop=chance.choices(STOPS, weights=(1, 3, 2, 1.5, 2.5))[0],
    )
    return dataclasses.replace(plan, state=_choose_state(chance, plan))


def _choose_iteration(chance, loop):
    if loop in EPOCH_LOOPS:
        return chance.choice(("plain", *ITERATIONS))
    if loop == "until_step":
        return chance.choice(("plain", "plain", "tqdm"))
    return "plain"


def _choose_loader(chance, loop):
    if loop in EPOCH_LOOPS:
        return chance.choice(EPOCH_LOADERS)
    if loop == "until_step":
        return chance.choice(UNTIL_STEP_LOADERS)
    return None


def _choose_state(chance, plan):
    chosen = []
    for alternatives, share in ((SCHEDULES, 0.85), (AVERAGES, 0.45), (METRICS, 0.3), (REPLAYS, 0.3)):
        if chance.random() < share:
            chosen.append(chance.choice([name for name in alternatives if _fits(name, plan)]))
    needs_counter = plan.loop in ("while_steps", "while_true") or plan.break_after == "steps"
    for name in OTHER_STATE:
        share = 0.6 if name == "prefetched_batch" else 0.25  # Only a few loops can have that one.
        is_needed = name == "global_step" and needs_counter
        if is_needed or (_fits(name, plan) and chance.random() < share):
            chosen.append(name)
    return tuple(chosen)


def _fits(name, plan):
    """Whether this kind of state makes sense in the plan's loop."""
    if name in ("lr_drop", "unfrozen_layer", "epoch_sum"):
        return plan.has_epochs
    if name == "lr_by_position":
        return plan.position is not None
    if name == "prefetched_batch":
        return plan.loop in SAMPLING_LOOPS
    if name == "last_loss":
        return not plan.has_epoch_function
    return True
