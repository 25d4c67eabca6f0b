"""One `trainer.fit()`, under whichever launcher: the guard around it, and the processes that it starts."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from typing import Any

from preempt._lifecycle import attempt, catcher
from preempt._lifecycle.ending import Ending
from preempt.config import Config
from preempt.errors import Preempted
from preempt.guard import Guard
from preempt.integrations import _modes
from preempt.integrations._lightning import private, state
from preempt.integrations._lightning.fit import Fit
from preempt.integrations._patches import nothing, replaced
from preempt.integrations._repeats import apart
from preempt.launch.spawn import run_ranks

Work = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]
Call = Callable[[Any, Work], Any]
"""Lightning's own way to run some work: through the launcher, and with its handling of exceptions."""

_BLOCKED_ENV = "_PREEMPT_LIGHTNING_BLOCKED"
_STUCK_S = 3.0


def unguarded(stock: Call, trainer: Any, work: Work) -> Any:
    """Any other call in `managed` mode. Lightning must not requeue, or load another job's `hpc_ckpt_N`."""
    private.check(trainer)
    return stock(trainer, (functools.partial(_kept_out, trainer, work[0]), work[1], work[2]))


def _kept_out(trainer: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    with private.without_own_preemption(trainer):
        return function(*args, **kwargs)


def fit(stock: Call, trainer: Any, work: Work, callback: Any) -> Any:
    private.check(trainer)
    # A new Config: the callback may have been made outside the job.
    with apart(Config(callback._config), "fit") as config:
        _modes.apply_for_callback(config)
        if not private.spawns(trainer):
            return _guarded(stock, trainer, work, callback, config)
        # Not among the arguments, which Lightning takes apart in search of modules.
        function = functools.partial(_in_spawned_rank, trainer, callback, config, work[0])
        with private.spawning_with(trainer, functools.partial(run_ranks, config=config)):
            return stock(trainer, (function, work[1], work[2]))


def _in_spawned_rank(
    trainer: Any, callback: Any, config: Config, function: Any, /, *args: Any, **kwargs: Any
) -> Any:
    _modes.apply_for_callback(config)
    state.unshare_metrics(trainer)
    # Lightning handles exceptions in the parent alone, so the ranks' loggers would never be finalized.
    with private.replace(trainer, "launcher", None):
        return _guarded(private.stock_call(trainer), trainer, (function, args, kwargs), callback, config)


def _guarded(stock: Call, trainer: Any, work: Work, callback: Any, config: Config) -> Any:
    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            with Fit(trainer, guard, config, scripts.take_over):
                return work[0](*args, **kwargs)
        except BaseException as error:
            if not isinstance(error, Preempted) and config.mode == "managed" and trainer.world_size > 1:
                undo.enter_context(_without_collectives(trainer))
            raise

    scripts = _Scripts(trainer, config)
    with scripts.watched(), Guard(config) as guard, contextlib.ExitStack() as undo:
        callback._guard = guard
        undo.enter_context(replaced(callback, "_in_charge", True))
        try:
            return stock(trainer, (run, work[1], work[2]))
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


class _Scripts:
    """The other ranks, where `strategy="ddp"` starts them as children of this one."""

    def __init__(self, trainer: Any, config: Config) -> None:
        self._trainer, self._config = trainer, config
        self._muted = contextlib.ExitStack()
        self._in_trouble = False

    def take_over(self) -> None:
        """The ranks watch each other from here on, and may take their time to end."""
        if self._config.mode == "managed":
            self._muted = private.mute_observers()

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        if self._config.mode != "managed":
            yield
            return
        blocked = [int(signum) for signum in os.environ.pop(_BLOCKED_ENV, "").split()]
        attempt.observers.append(self._on_ending)
        try:
            with private.wrap_script_launch(self._trainer, self._launch):
                yield
        except BaseException:
            # The job ends with this process, and would take the others along in the middle of their exits.
            atexit.register(self._wait, _STUCK_S if self._in_trouble else self._config.peer_timeout_s)
            raise
        else:
            self._muted.close()
        finally:
            attempt.observers.remove(self._on_ending)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, blocked)

    def _launch(self, launch: Callable[[], None]) -> None:
        """Children inherit blocked signals, so one that comes during their imports waits for their guards."""
        spared = catcher.meanings(self._config.signal)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, spared)
        os.environ[_BLOCKED_ENV] = " ".join(str(signum) for signum in spared if signum not in mask)
        try:
            launch()
        finally:
            del os.environ[_BLOCKED_ENV]
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _on_ending(self, ending: Ending, hard: bool) -> None:
        self._in_trouble = ending.case.trouble is not None
        if hard:
            self._wait(0.5)

    def _wait(self, patience_s: float) -> None:
        deadline = time.monotonic() + patience_s
        for process in private.launched_scripts(self._trainer):
            try:
                process.wait(max(deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                process.kill()
