"""Opens the guard around one `trainer.fit()`, in each rank, and looks after the ranks that Lightning starts.

Lightning gets its ranks in three ways:

- srun, submitit or torchrun has started them all. Each opens its guard in `_fit_in_guard`.
- `strategy="ddp"` runs the script again for the other ranks, as children of rank 0. `ChildRanks` keeps
  signals and Lightning itself from killing them too early.
- `ddp_spawn` and `ddp_fork` start all ranks from a parent that does not train. That parent becomes their
  supervisor, as in `preempt.spawn`, and has no guard.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import signal
import subprocess
import time
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch.multiprocessing

from preempt._base.outcome import Outcome
from preempt._base.patches import nothing, replaced
from preempt._training.observers import Observer
from preempt._training.spawn import run_ranks
from preempt.config import Config
from preempt.errors import Preempted
from preempt.guard import attempt_of
from preempt.integrations import _modes
from preempt.integrations._lightning import private, state
from preempt.integrations._lightning.fit import ExactFit
from preempt.integrations._trainers import GuardedCallback
from preempt.signals import _stops

_BLOCKED_ENV = "_PREEMPT_LIGHTNING_BLOCKED"
"""Tells a child rank which signals it has inherited as blocked from us."""
_WAIT_AFTER_FAILURE_S = 3.0
"""How long the children get to exit after a failure. It is short, since they may be stuck in a collective."""
_WAIT_AT_FORCED_EXIT_S = 0.5


class RankCall(NamedTuple):
    """The function that Lightning would run in each rank, and its arguments."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def fit(trainer: Any, call: RankCall, callback: GuardedCallback, config: Config) -> Any:
    """Run a `fit` with a guard in each rank."""
    if not spawns_ranks(trainer):
        return _fit_in_guard(trainer, call, callback, config)
    # We bind our objects to the function, because Lightning takes the arguments apart in search of modules.
    function = functools.partial(_fit_in_spawned_rank, trainer, callback, config, call.function)
    with supervising_spawned_ranks(trainer, config):
        return private.launch_call(trainer, function, call.args, call.kwargs)


def _fit_in_spawned_rank(
    trainer: Any, callback: GuardedCallback, config: Config, function: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """The same in a new process of `ddp_spawn` or `ddp_fork`, which first has to be set up."""
    _modes.apply_for_callback(config)
    state.unshare_metrics(trainer)
    # Lightning handles exceptions in the parent alone, so the ranks' loggers would never be finalized. So the
    # rank goes through Lightning's handling once more, now with no launcher.
    with private.replace(trainer, "launcher", None):
        return _fit_in_guard(trainer, RankCall(function, args, kwargs), callback, config)


def _fit_in_guard(trainer: Any, call: RankCall, callback: GuardedCallback, config: Config) -> Any:
    """Do one rank's `fit`. Lightning's exception hooks run inside the guard, but outside the adapter."""

    def fit_with_adapter(*args: Any, **kwargs: Any) -> Any:
        try:
            with ExactFit(trainer, guard, children.on_joined):
                return call.function(*args, **kwargs)
        except BaseException as error:
            is_failure = not isinstance(error, Preempted)
            if is_failure and config.mode == "managed" and trainer.world_size > 1:
                patches.enter_context(_without_collectives(trainer))
            raise

    children = ChildRanks(trainer, config)
    with children.watched(), callback._guarding(config) as guard, contextlib.ExitStack() as patches:
        attempt_of(guard).observe(children)
        try:
            return private.launch_call(trainer, fit_with_adapter, call.args, call.kwargs)
        except Preempted:
            private.call_teardown_hooks(trainer)  # Lightning skips them after any exception.
            raise


@contextlib.contextmanager
def _without_collectives(trainer: Any) -> Iterator[None]:
    """Keep the `on_exception` hooks from waiting for the other ranks, which are elsewhere after a failure."""
    with contextlib.ExitStack() as patches:
        for callback in trainer.checkpoint_callbacks:
            patches.enter_context(replaced(callback, "on_exception", nothing))
        patches.enter_context(replaced(trainer, "save_checkpoint", nothing))
        patches.enter_context(replaced(trainer.strategy, "barrier", nothing))
        yield


def run_unguarded(trainer: Any, call: RankCall, config: Config) -> Any:
    """Run a call that has no guard, such as `test`, in `managed` mode.

    Even there, Lightning must not requeue the job, or load another job's `hpc_ckpt_N`.
    """
    function = functools.partial(_call_without_auto_requeue, trainer, call.function)
    with supervising_spawned_ranks(trainer, config):
        return private.launch_call(trainer, function, call.args, call.kwargs)


def _call_without_auto_requeue(trainer: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    with private.without_auto_requeue(trainer):
        return function(*args, **kwargs)


def spawns_ranks(trainer: Any) -> bool:
    """Return whether the strategy starts its ranks with `multiprocessing`, as `ddp_spawn` does."""
    classes = type(trainer.strategy.launcher).__mro__
    return any(cls.__module__.endswith(".launchers.multiprocessing") for cls in classes)


@contextlib.contextmanager
def supervising_spawned_ranks(trainer: Any, config: Config) -> Iterator[None]:
    """Under `ddp_spawn` and `ddp_fork`, start the ranks as `preempt.spawn` does, and wait for them."""

    def start_processes(fn: Any, args: Any, nprocs: int, start_method: str, **_options: Any) -> Any:
        patch.close()  # A forked rank may start processes of its own.
        run_ranks(fn, args, nprocs, start_method, config)
        # Lightning expects a context to join. The ranks have ended by now.
        return types.SimpleNamespace(processes=[], join=lambda: True)

    with contextlib.ExitStack() as patch:
        if spawns_ranks(trainer):
            patch.enter_context(replaced(torch.multiprocessing, "start_processes", start_processes))
        yield


class ChildRanks(Observer):
    """Looks after the other ranks, where `strategy="ddp"` starts them as children of rank 0.

    Every rank has one. It acts only in `managed` mode.
    """

    def __init__(self, trainer: Any, config: Config) -> None:
        self._trainer = trainer
        self._config = config
        self._paused_observers = contextlib.ExitStack()
        self._has_failed = False

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Enter this around the guard and the launch."""
        if self._config.mode != "managed":
            yield
            return
        blocked_by_parent = [int(signum) for signum in os.environ.pop(_BLOCKED_ENV, "").split()]
        try:
            with private.wrap_script_launch(self._trainer, self._launch_with_blocked_signals):
                yield
        except BaseException:
            # The job ends with this process, which would kill the other ranks in the middle of their exits.
            timeout_s = _WAIT_AFTER_FAILURE_S if self._has_failed else self._config.peer_timeout_s
            atexit.register(self._wait_or_kill, timeout_s)
            raise
        else:
            self._paused_observers.close()
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, blocked_by_parent)

    def on_joined(self) -> None:
        """Call this once the ranks have met. Their guards watch each other from then on.

        Lightning would kill all ranks when one exits with 75, although the others may need longer to end.
        """
        if self._config.mode == "managed":
            self._paused_observers = private.pause_child_observers()

    def on_exit(self, outcome: Outcome, *, forced: bool) -> None:
        self._has_failed = outcome.context.failure is not None
        if forced:  # No `atexit` function will run.
            self._wait_or_kill(_WAIT_AT_FORCED_EXIT_S)

    def _launch_with_blocked_signals(self, launch: Callable[[], None]) -> None:
        """Start the children with the stop signals blocked, so that one during their imports only waits."""
        stop_signals = _stops.meanings(self._config.signal)
        old_mask = signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals)
        os.environ[_BLOCKED_ENV] = " ".join(str(signum) for signum in stop_signals if signum not in old_mask)
        try:
            launch()
        finally:
            del os.environ[_BLOCKED_ENV]
            signal.pthread_sigmask(signal.SIG_SETMASK, old_mask)

    def _wait_or_kill(self, timeout_s: float) -> None:
        """Wait for the child ranks to exit, and kill those that have not when the time is up."""
        deadline = time.monotonic() + timeout_s
        for process in private.launched_scripts(self._trainer):
            try:
                process.wait(max(deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                process.kill()
