"""One `trainer.fit()`, under whichever launcher: the guard around it, and the processes that it starts."""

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
from typing import Any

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
from preempt.integrations._lightning.fit import Fit
from preempt.integrations._trainers import GuardedCallback
from preempt.signals import _stops

Work = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]
"""The function that Lightning would run in each rank, and its arguments."""

_BLOCKED_ENV = "_PREEMPT_LIGHTNING_BLOCKED"
_STUCK_S = 3.0


def unguarded(trainer: Any, work: Work, config: Config) -> Any:
    """Any other call in `managed` mode. Lightning must not requeue, or load another job's `hpc_ckpt_N`."""
    function = functools.partial(_without_own_preemption, trainer, work[0])
    with supervising_spawned_ranks(trainer, config):
        return private.stock_call(trainer, function, *work[1:])


def _without_own_preemption(trainer: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    with private.without_own_preemption(trainer):
        return function(*args, **kwargs)


def fit(trainer: Any, work: Work, callback: GuardedCallback, config: Config) -> Any:
    if not spawns(trainer):
        return _guarded(trainer, work, callback, config)
    # Not among the arguments, which Lightning takes apart in search of modules.
    function = functools.partial(_in_spawned_rank, trainer, callback, config, work[0])
    with supervising_spawned_ranks(trainer, config):
        return private.stock_call(trainer, function, *work[1:])


def spawns(trainer: Any) -> bool:
    kinds = type(trainer.strategy.launcher).__mro__
    return any(kind.__module__.endswith(".launchers.multiprocessing") for kind in kinds)


@contextlib.contextmanager
def supervising_spawned_ranks(trainer: Any, config: Config) -> Iterator[None]:
    """Under `ddp_spawn` and `ddp_fork`, start the ranks as `preempt.spawn` does, and wait for them."""

    def start_processes(fn: Any, args: Any, nprocs: int, start_method: str, **_options: Any) -> Any:
        patch.close()  # A forked rank may start processes of its own.
        run_ranks(fn, args, nprocs, start_method, config)
        return types.SimpleNamespace(processes=[], join=lambda: True)

    with contextlib.ExitStack() as patch:
        if spawns(trainer):
            patch.enter_context(replaced(torch.multiprocessing, "start_processes", start_processes))
        yield


def _in_spawned_rank(
    trainer: Any, callback: GuardedCallback, config: Config, function: Any, /, *args: Any, **kwargs: Any
) -> Any:
    _modes.apply_for_callback(config)
    state.unshare_metrics(trainer)
    # Lightning handles exceptions in the parent alone, so the ranks' loggers would never be finalized.
    with private.replace(trainer, "launcher", None):
        return _guarded(trainer, (function, args, kwargs), callback, config)


def _guarded(trainer: Any, work: Work, callback: GuardedCallback, config: Config) -> Any:
    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            with Fit(trainer, guard, children.on_joined):
                return work[0](*args, **kwargs)
        except BaseException as error:
            if not isinstance(error, Preempted) and config.mode == "managed" and trainer.world_size > 1:
                undo.enter_context(_without_collectives(trainer))
            raise

    children = ChildRanks(trainer, config)
    with children.watched(), callback._guarding(config) as guard, contextlib.ExitStack() as undo:
        attempt_of(guard).observe(children)
        try:
            return private.stock_call(trainer, run, *work[1:])
        except Preempted:
            private.call_teardown_hooks(trainer)
            raise


@contextlib.contextmanager
def _without_collectives(trainer: Any) -> Iterator[None]:
    """For the `on_exception` hooks after a failure, when the other ranks are somewhere else."""
    with contextlib.ExitStack() as undo:
        for callback in trainer.checkpoint_callbacks:
            undo.enter_context(replaced(callback, "on_exception", nothing))
        undo.enter_context(replaced(trainer, "save_checkpoint", nothing))
        undo.enter_context(replaced(trainer.strategy, "barrier", nothing))
        yield


class ChildRanks(Observer):
    """The other ranks, where `strategy="ddp"` starts them as children of this one."""

    def __init__(self, trainer: Any, config: Config) -> None:
        self._trainer, self._config = trainer, config
        self._muted = contextlib.ExitStack()
        self._failed = False

    def on_joined(self) -> None:
        """The ranks watch each other from here on, and may take their time to end."""
        if self._config.mode == "managed":
            self._muted = private.mute_observers()

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        if self._config.mode != "managed":
            yield
            return
        blocked = [int(signum) for signum in os.environ.pop(_BLOCKED_ENV, "").split()]
        try:
            with private.wrap_script_launch(self._trainer, self._launch):
                yield
        except BaseException:
            # The job ends with this process, and would take the others along in the middle of their exits.
            atexit.register(self._wait, _STUCK_S if self._failed else self._config.peer_timeout_s)
            raise
        else:
            self._muted.close()
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, blocked)

    def _launch(self, launch: Callable[[], None]) -> None:
        """Children inherit blocked signals, so one that comes during their imports waits for their guards."""
        held_back = _stops.meanings(self._config.signal)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, held_back)
        os.environ[_BLOCKED_ENV] = " ".join(str(signum) for signum in held_back if signum not in mask)
        try:
            launch()
        finally:
            del os.environ[_BLOCKED_ENV]
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def on_exit(self, outcome: Outcome, *, forced: bool) -> None:
        self._failed = outcome.context.failure is not None
        if forced:
            self._wait(0.5)

    def _wait(self, patience_s: float) -> None:
        deadline = time.monotonic() + patience_s
        for process in private.launched_scripts(self._trainer):
            try:
                process.wait(max(deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                process.kill()
