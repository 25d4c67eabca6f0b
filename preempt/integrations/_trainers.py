"""What the callbacks for Lightning and for the Hugging Face `Trainer` have in common.

A callback opens a guard around each training. Inside it, a `TrainerAdapter` supplies the safe points and
has the framework write its own files into our checkpoint. Each framework has two adapters: an exact one,
which needs private names, and one on public hooks, for a version that lacks any of those.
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
from preempt._checkpoint.marks import Deferred, per_rank
from preempt._data import rng
from preempt._job.state import chain, run_dir
from preempt.config import Config, signal_number
from preempt.errors import ConfigError, PreemptError
from preempt.guard import Guard, attempt_of
from preempt.integrations import _modes, _trainer_setup
from preempt.signals._workers import shield_new_workers

_C = TypeVar("_C", bound="GuardedCallback")


class GuardedCallback:
    """Opens a guard around each training of the trainer that it is given to."""

    _METHOD: ClassVar[str]
    """The trainer's method that is guarded."""
    _TRAINER_PATCHES: ClassVar[SharedPatches]
    """They have the trainer's class call us, since no hook of a callback runs around a whole training."""
    _guard: Guard | None = None
    _in_charge = _is_automatic = False

    @classmethod
    def automatic(cls: type[_C]) -> _C:
        """For `preempt run --auto`: one that gives way to a callback of the program's own."""
        callback = cls()
        callback._is_automatic = True
        return callback

    def _configure(self, config: Config | Mapping[Any, Any] | None, options: Mapping[str, Any]) -> None:
        self._config = Config(config, **options)
        self._prepare()

    def _prepare(self) -> None:
        self._TRAINER_PATCHES.hold(self)
        shield_new_workers([signal_number(self._config.signal)], holder=self)
        if self._config.chain:
            chain.join()
        _modes.apply_for_callback(self._config)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_guard": None, "_in_charge": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._prepare()

    @property
    def guard(self) -> Guard:
        """The guard of the latest training in this process: for `request_stop()`, `dir` and so on."""
        if self._guard is None:
            raise PreemptError(
                f"callback.guard exists once trainer.{self._METHOD}() has begun, and only in the processes "
                "that train. Use it from a hook."
            )
        return self._guard

    @classmethod
    def _among(cls: type[_C], callbacks: Iterable[object]) -> _C | None:
        ours = [each for each in callbacks if isinstance(each, cls)]
        ours = [each for each in ours if not each._is_automatic] or ours[:1]
        if len(ours) > 1:
            raise ConfigError(
                f"this Trainer has {len(ours)} PreemptCallbacks. Give it one, with all the options."
            )
        return ours[0] if ours else None

    @contextlib.contextmanager
    def _next_training(self) -> Iterator[Config]:
        """Yields its options. The ranks that a trainer spawns are told which runs this process has had."""
        config = Config(self._config)  # Anew: the callback may have been made outside the job.
        if config.sync == "independent":
            raise ConfigError(
                "sync=independent is for a plain guard, since a trainer's ranks share a pace. Unset it."
            )
        _modes.apply_for_callback(config)
        context = RunContext.current().to_env(method=self._METHOD, first_guard_at=run_dir.first_guard_at())
        with environment(context):
            yield config

    @contextlib.contextmanager
    def _guarding(self, config: Config) -> Iterator[Guard]:
        with Guard(config) as self._guard:
            self._in_charge = True
            try:
                yield self._guard
            finally:
                self._in_charge = False


class TrainerAdapter(contextlib.ExitStack):
    """Ties one rank's trainer to its guard for one training. Its patches end with its block."""

    SHARED_KEY: ClassVar[str]
    """The stored key of `shared`."""

    def __init__(self, trainer: Any, guard: Guard) -> None:
        super().__init__()
        self.trainer, self.guard, self.attempt = trainer, guard, attempt_of(guard)
        self.own = Deferred()
        """What the framework's files leave out, for each rank. An adapter on public hooks leaves it empty."""
        self.shared = Deferred(self._saved_model, self._saved_parts)
        """The same for large tensors, which are written once if all ranks hold them alike."""
        self.validation_s: float | None = None
        """The longest so far."""
        self._uncounted = False

    def _saved_model(self) -> Any:
        model = getattr(self.trainer, "model_wrapped", self.trainer.model)
        return None if type(model).__module__.startswith("deepspeed.") else model  # It trains master copies.

    def _saved_parts(self) -> list[Any]:
        """The modules and optimizers that the framework saves in its own files."""
        raise NotImplementedError

    def watch_variables(self) -> None:
        """Call this as training starts. From now on, what changes in the user's objects is saved."""
        raise NotImplementedError

    def _loose_weights(self, optimizers: Iterable[Any]) -> dict[str, Any]:
        """Those that train and are no part of the model, such as a loss's."""
        model = self._saved_model()
        if model is None:
            return {}
        in_model = set(map(id, model.parameters()))
        groups = (group for optimizer in optimizers for group in getattr(optimizer, "param_groups", ()))
        weights = [weight for group in groups for weight in group["params"]]
        if in_model.isdisjoint(map(id, weights)):  # They are master copies, which the framework saves.
            return {}
        loose = (weight for weight in weights if id(weight) not in in_model)
        return {f"weight {number} beside the model": weight for number, weight in enumerate(loose)}

    def write(self, folder: Path) -> None:
        """Collective: write the framework's files."""
        raise NotImplementedError

    def capture(self) -> None:
        """Provide `own` and `shared` for the save under way."""

    def learned(self) -> dict[str, Any]:
        """The states of the model, optimizers and schedulers, for tools that compare two runs."""
        raise NotImplementedError

    def resume(self) -> Restored | None:
        """Collective: find the run's newest checkpoint. The framework has yet to load its files."""
        self.guard.on_checkpoint(self._save)
        # The script may yet split its data at random, and must get the same numbers as in the first attempt.
        with _same_rng():
            objects = {"trainer": per_rank(self.own), self.SHARED_KEY: self.shared}
            return self.attempt.resume(objects, self.learned, _trainer_setup.describe(self.trainer))

    def note_step(self) -> None:
        """The optimizer has stepped. That is counted at the next safe point, unless training ends first."""
        self._uncounted = True

    def safe_point(self) -> None:
        is_step, self._uncounted = self._uncounted, False
        if is_step:
            self.attempt.step()
        else:
            self.attempt.safe_point()

    def finish(self) -> None:
        self.attempt.advance_to(self.attempt.steps + self._uncounted)
        self._uncounted = False
        self.attempt.finish()

    def time_validation(self, validate: Callable[[], Any]) -> Any:
        began = time.monotonic()
        result = validate()
        self.validation_s = max(self.validation_s or 0, time.monotonic() - began)
        return result

    def _save(self, folder: Path) -> None:
        with _same_rng():  # The user's hooks may draw numbers, which an undisturbed run would not.
            self.write(folder)
        self.capture()


def by_class(callbacks: Iterable[object]) -> dict[str, object]:
    """Names for the callbacks that stay the same if one of another class is added."""
    found: dict[str, object] = {}
    for callback in callbacks:
        name = type(callback).__name__
        while name in found:
            name += "+"
        found[name] = callback
    return found


@contextlib.contextmanager
def _same_rng() -> Iterator[None]:
    before = rng.capture()
    yield
    rng.restore(before)
