"""The base classes for a framework that runs the training loop itself, such as Lightning.

In a plain script, the user opens a guard and calls `guard.step()`. With a trainer, two classes of ours do
that for the user:

- A `GuardedCallback` is the object that the user gives to the trainer. It holds the options, and opens a
  guard around each training.
- A `TrainerAdapter` lives inside that guard, on every rank. It tells the guard where the safe points are,
  and has the framework write its own files into our checkpoint folder and load them from there.

To support another framework, derive one class from each. Their docstrings say what to override and to call.
"Adding a framework" in `docs/internals.md` has all the steps.

Each framework has two adapters. The exact one resumes to the same bits, but needs names that the framework
does not document. The other uses public hooks only, and takes over if a version lacks any of those names.
`_transformers/public.py` is the shortest example.

A method that is marked "collective" must be called by every rank, at the same place in the training.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from preempt._base.launch_context import RunContext, environment
from preempt._base.patches import SharedPatches
from preempt._checkpoint.manager import Restored
from preempt._checkpoint.markers import Deferred, per_rank
from preempt._data import rng
from preempt._job.state import chain
from preempt._run import run_dir
from preempt._training.attempt import TrainerSetup
from preempt.config import Config, signal_number
from preempt.errors import ConfigError, PreemptError
from preempt.guard import Guard, attempt_of
from preempt.integrations import _modes
from preempt.signals._workers import shield_new_workers

_C = TypeVar("_C", bound="GuardedCallback")


class GuardedCallback:
    """Opens a guard around each training of the trainer that it is given to.

    No hook of a callback runs around a whole training, so the trainer's class has to be patched. A subclass
    also derives from the framework's own callback class, and does three things:

    1. It calls `_configure` in its constructor.
    2. It sets `_METHOD` and `_TRAINER_PATCHES`. The patches wrap the method that runs a training. With the
       helpers of `_base/patches.py`, this sends each call of `fit` to `guarded_fit(original, trainer)`::

           _TRAINER_PATCHES = SharedPatches(
               lambda stack: stack.enter_context(wrapped(Trainer, "fit", guarded_fit))
           )

    3. In that wrapper, it finds the trainer's callback with `_find_in`. If there is none, the wrapper only
       calls the original method. Otherwise it trains like this::

           with callback._next_training() as config:  # In the process that calls the trainer.
               with callback._guarding(config) as guard:  # In the process of each rank.
                   with MyAdapter(trainer, guard):
                       train()

    The two processes differ if the trainer starts its ranks itself, as Lightning's `ddp_spawn` does. The
    callback is then pickled, and prepares the new process as it is unpickled.
    """

    _METHOD: ClassVar[str]
    """The name of the trainer's method that runs a training, such as "fit". Messages and run names use it."""
    _TRAINER_PATCHES: ClassVar[SharedPatches]
    """The patches of the trainer's class. They are in force for as long as any callback exists."""

    _guard: Guard | None = None
    _is_guarding = False
    """Whether this callback's guard is open now."""
    _is_automatic = False
    """Whether `preempt run --auto` has added this callback, and not the user."""

    @classmethod
    def automatic(cls: type[_C]) -> _C:
        """Make the callback that `preempt run --auto` adds. It does nothing if the program has its own."""
        callback = cls()
        callback._is_automatic = True
        return callback

    @property
    def guard(self) -> Guard:
        """The guard of the latest training in this process.

        Use it from a hook, on any rank, for `request_stop()`, `dir` and so on.

        Raises:
            PreemptError: No training has begun in this process. A process that only spawns the ranks never
                has a guard.
        """
        if self._guard is None:
            raise PreemptError(
                f"callback.guard exists once trainer.{self._METHOD}() has begun, and only in the processes "
                "that train. Use it from a hook."
            )
        return self._guard

    def _configure(self, config: Config | Mapping[Any, Any] | None, options: Mapping[str, Any]) -> None:
        """Check and keep the user's options, and prepare this process. Call this in the constructor."""
        self._config = Config(config, **options)
        self._prepare_process()

    def _prepare_process(self) -> None:
        """Do what cannot wait for the guard, since the script may run for long before it trains."""
        self._TRAINER_PATCHES.hold(self)
        shield_new_workers([signal_number(self._config.signal)], holder=self)
        if self._config.chain:
            chain.join()
        _modes.apply_for_callback(self._config)

    def __getstate__(self) -> dict[str, Any]:
        # A guard belongs to its process, so a copy of the callback has none.
        return {**vars(self), "_guard": None, "_is_guarding": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._prepare_process()

    @classmethod
    def _find_in(cls: type[_C], callbacks: Iterable[object]) -> _C | None:
        """Return the one of a trainer's callbacks that is to guard it, or None if it has none of ours."""
        ours = [callback for callback in callbacks if isinstance(callback, cls)]
        if not ours:
            return None
        from_user = [callback for callback in ours if not callback._is_automatic]
        if len(from_user) > 1:
            raise ConfigError(
                f"this Trainer has {len(from_user)} PreemptCallbacks. Give it one, with all the options."
            )
        return from_user[0] if from_user else ours[0]

    @contextlib.contextmanager
    def _next_training(self) -> Iterator[Config]:
        """Prepare one training, and yield its options. Enter this before the trainer starts any rank.

        Inside the block, the environment tells the ranks that the trainer starts which runs this process has
        had already. They need that to choose the same folder.
        """
        # The options are read again, because the callback may have been made outside the job.
        config = Config(self._config)
        if config.sync == "independent":
            raise ConfigError(
                "sync=independent works only with a plain guard, because the ranks of a trainer all take the "
                "same steps. Unset it."
            )
        _modes.apply_for_callback(config)
        context = RunContext.current().to_env(method=self._METHOD, first_guard_at=run_dir.first_guard_at())
        with environment(context):
            yield config

    @contextlib.contextmanager
    def _guarding(self, config: Config) -> Iterator[Guard]:
        """Open the guard. Every rank enters this. After a stop, `Preempted` is raised out of the block."""
        with Guard(config) as self._guard:
            self._is_guarding = True
            try:
                yield self._guard
            finally:
                self._is_guarding = False


class TrainerAdapter(contextlib.ExitStack):
    """Connects one rank's trainer to its guard, for one training.

    Every rank makes one inside `GuardedCallback._guarding`, and trains inside its `with` block. An adapter
    is an `ExitStack`: give each patch to `enter_context`, and it is undone when the training ends.

    The framework does not know of the adapter, so the adapter must add itself to the trainer's callbacks, or
    patch the trainer. `_saved_model` expects the model in `trainer.model`. Override it if that is not so.

    A subclass sets `SHARED_KEY`, and overrides these methods:

    - `write` has the framework save its own files. The guard calls it on every rank, for each checkpoint.
    - `capture` supplies what those files leave out. Only an exact adapter needs it.
    - `describe_training` gives the settings that tell this training from others.
    - `watch_variables`, `_saved_parts` and `learned_state` name the trainer's objects.

    A subclass makes these calls from the framework's hooks, on every rank, in this order:

    1. `resume()`, once the process group is up. If that returns a checkpoint, have the framework load its
       files from that checkpoint's `path`.
    2. `watch_variables()`, once the model and the optimizers are built.
    3. `attempt.advance_to(step)`, if the framework's step count may be ahead of ours, as it is after the
       framework has loaded a checkpoint of the user's.
    4. `attempt.script.arrive()`, once the framework is back where it had stopped, or at once in a new run.
       That restores the user's variables. If `attempt.finished` is true, Slurm has started a finished job
       again, and the framework must take no more steps.
    5. `note_step()` after each optimizer step, and `safe_point()` wherever a resumed run could go on.
    6. `finish()`, after the last step.

    An exact adapter also takes each loader through `attempt.cursor`, calls `attempt.fix_buckets` before the
    first backward pass, and calls `attempt.save_before` ahead of a validation. It saves the random
    generators and the position in the data by itself, as `capture` shows.
    """

    SHARED_KEY: ClassVar[str]
    """The name under which `shared_state` is stored. It must not change after a release."""

    def __init__(self, trainer: Any, guard: Guard) -> None:
        super().__init__()
        self.trainer = trainer
        self.guard = guard
        self.attempt = attempt_of(guard)
        self.rank_state = Deferred()
        """What the framework's files leave out, saved for each rank. `capture` provides it, and after
        `resume` it is in `rank_state.saved`. An adapter on public hooks leaves it empty."""
        self.shared_state = Deferred(self._saved_model, self._saved_parts)
        """The same for large tensors. They are written only once if they are equal on all ranks."""
        self.validation_s: float | None = None
        """How long the longest validation has taken, or None before the first."""
        self._has_uncounted_step = False

    # Methods to override.

    def write(self, folder: Path) -> None:
        """Collective: have the framework write its files into `folder`, which becomes the checkpoint."""
        raise NotImplementedError

    def capture(self) -> None:
        """Call `provide` on `rank_state` and `shared_state`. This runs on every rank, right after `write`.

        The guard does not save the cursors or the global random generators for an adapter. So provide them::

            self.rank_state.provide({"cursor": self.cursor.state_dict(), "rng": rng.capture()})

        After a resume, put them back just before the first batch. Whatever the framework draws from the
        generators after that must be what it would have drawn without a stop::

            saved = self.rank_state.saved  # This is empty in a new run.
            if saved:
                self.cursor.load_state_dict(saved["cursor"])
                rng.restore(saved["rng"])
        """

    def describe_training(self) -> TrainerSetup:
        """Describe the coming training for the run's fingerprint, so that it finds its own checkpoints."""
        raise NotImplementedError

    def watch_variables(self) -> None:
        """Give the user's model and callbacks to `attempt.script.watch`, so that their changes are saved.

        It takes a dict from names to objects, such as `{"model": model, **by_class(callbacks)}`.
        """
        raise NotImplementedError

    def _saved_parts(self) -> list[Any]:
        """Return the modules and optimizers that the framework saves in its own files."""
        raise NotImplementedError

    def learned_state(self) -> dict[str, Any]:
        """Return the states of the model, optimizers and schedulers, for tools that compare two runs."""
        raise NotImplementedError

    # Methods to call.

    def resume(self) -> Restored | None:
        """Collective: return the run's newest checkpoint, or None. Call this once, before all other methods.

        This loads only `rank_state` and `shared_state`. The framework has yet to load its own files.
        """
        self.guard.on_checkpoint(self._save)
        # The script may yet split its data at random, and must get the same numbers as in the first attempt.
        with _preserving_rng():
            objects = {"trainer": per_rank(self.rank_state), self.SHARED_KEY: self.shared_state}
            return self.attempt.resume(objects, self.learned_state, self.describe_training())

    def note_step(self) -> None:
        """Note that the optimizer has stepped. The next `safe_point` or `finish` counts the step.

        This is separate from `safe_point`, because a trainer may have more to do before it can be saved.
        """
        self._has_uncounted_step = True

    def safe_point(self) -> None:
        """Collective: save if a save is due. If the ranks have agreed to stop, save and raise `Preempted`."""
        if self._has_uncounted_step:
            self._has_uncounted_step = False
            self.attempt.step()
        else:
            self.attempt.safe_point()

    def finish(self) -> None:
        """Collective: write the final checkpoint, and mark the run as finished."""
        steps = self.attempt.steps
        if self._has_uncounted_step:
            steps += 1
        self.attempt.advance_to(steps)
        self._has_uncounted_step = False
        self.attempt.finish()

    def time_validation(self, validate: Callable[[], Any]) -> Any:
        """Return `validate()`, and update `validation_s`. `attempt.save_before` needs that figure."""
        began_at = time.monotonic()
        result = validate()
        self.validation_s = max(self.validation_s or 0, time.monotonic() - began_at)
        return result

    def _weights_outside_model(self, optimizers: Iterable[Any]) -> dict[str, Any]:
        """Return the trained weights that are no part of the model, such as a loss's, by stored names."""
        model = self._saved_model()
        if model is None:
            return {}
        in_model = {id(weight) for weight in model.parameters()}
        trained = []
        for optimizer in optimizers:
            for group in getattr(optimizer, "param_groups", ()):
                trained.extend(group["params"])
        outside = [weight for weight in trained if id(weight) not in in_model]
        if len(outside) == len(trained):  # The optimizers train master copies, which the framework saves.
            return {}
        return {f"weight {number} beside the model": weight for number, weight in enumerate(outside)}

    # The guard calls these.

    def _saved_model(self) -> Any:
        """Return the module that the framework saves, or None if the weights that train are not in it."""
        model = getattr(self.trainer, "model_wrapped", self.trainer.model)
        if type(model).__module__.startswith("deepspeed."):  # DeepSpeed trains master copies.
            return None
        return model

    def _save(self, folder: Path) -> None:
        """Write the framework's part of a checkpoint. The guard stores our two states right after this."""
        # The user's save hooks may draw random numbers, which a run without this save would not draw.
        with _preserving_rng():
            self.write(folder)
        self.capture()


def by_class(callbacks: Iterable[object]) -> dict[str, object]:
    """Name each callback after its class. Unlike a position, that stays the same if others are added."""
    named: dict[str, object] = {}
    for callback in callbacks:
        name = type(callback).__name__
        while name in named:
            name += "+"
        named[name] = callback
    return named


@contextlib.contextmanager
def _preserving_rng() -> Iterator[None]:
    """Undo the draws that the block makes from the global random generators."""
    before = rng.capture()
    yield
    rng.restore(before)
