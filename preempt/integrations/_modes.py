"""The four modes: who gets the warning signal and SIGTERM, settled before the user's code runs."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Callable
from types import ModuleType
from typing import Any

from preempt._base import private_names
from preempt._base.import_hooks import when_imported
from preempt._base.log import log
from preempt._base.patches import wrapped
from preempt._base.this_rank import likely_rank
from preempt._job.ending import listener
from preempt._job.state.job import current_job
from preempt.config import Config, signal_number
from preempt.signals import _stops
from preempt.signals._registry import describe, is_custom, on_main_thread, registry

__all__: list[str] = []

_TO_LIGHTNING = ("hands_off", "lightning")
_mode = "managed"
_warning = signal.SIGUSR2
_applied: Config | None = None
_always_listen = False
_lightning_patches = contextlib.ExitStack()
"""They are in force while the mode is not `managed`."""


def apply_mode(config: Config, *, always_listen: bool = False) -> None:
    """Hand the signals to whom `config.mode` names. Every rank calls this; a second call changes nothing.

    It also holds for a Lightning that is imported later. In `managed` mode the guard takes the signals,
    and this keeps an early one for it, and listens in a batch job until its end. `always_listen` does the
    latter in Lightning's modes too, from now on.
    """
    global _mode, _warning, _applied, _always_listen
    _always_listen |= always_listen
    wanted = config.mode, signal_number(config.signal)
    changed = _applied is None or wanted != (_mode, _warning)
    (_mode, _warning), _applied = wanted, config
    if _mode != "managed" and changed:
        listener.stop()
    if on_main_thread():
        _set_handlers()
    listener.start(config, for_lightning=_always_listen)
    if not changed:
        return
    _lightning_patches.close()
    if _mode == "managed":
        return
    # Lightning's modules are patched as they are imported. Importing them ourselves would cost seconds.
    for name, patch in _PATCHES.items():
        _lightning_patches.callback(when_imported(name, patch))
    if likely_rank() == 0:
        log.info("signals: %s; mode=%s", _owners(), _mode)
        if _mode == "submitit" and not _is_submitits(signal.getsignal(_warning)):
            log.warning(
                "mode=submitit, but submitit does not hold %s here, so nothing will requeue this job. "
                "Launch it through submitit, or use mode=managed.",
                _warning.name,
            )


def apply_for_callback(config: Config) -> None:
    """As `apply_mode`, but `managed` sets no handler outside Slurm, where no warning comes unasked."""
    if config.mode != "managed":
        apply_mode(config)
    elif on_main_thread() and current_job() is not None:
        _defer_warning(signal_number(config.signal))
        listener.start(config)


def _defer_warning(warning: signal.Signals) -> None:
    if signal.getsignal(warning) is signal.SIG_DFL and warning != signal.SIGTERM:
        signal.signal(warning, _stops.defer)


def _set_handlers() -> None:
    if _mode == "managed":
        _defer_warning(_warning)
        return
    usual = (signal.SIGUSR2, signal.SIGUSR1, signal.SIGTERM, signal.SIGCONT, _warning)
    for signum in usual:
        handler = signal.getsignal(signum)
        if handler is _stops.defer or (_mode in _TO_LIGHTNING and _is_submitits(handler)):
            signal.signal(signum, signal.SIG_DFL)
    if _mode == "submitit":
        for handler in map(signal.getsignal, usual):
            if describe(handler).endswith(".checkpoint_and_try_requeue"):
                registry.replace_previous(_warning, handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [_warning])  # A launcher may have blocked it for a guard.


def _is_submitits(handler: object) -> bool:
    return is_custom(handler) and describe(handler).startswith("submitit.")


def _owners() -> str:
    """Lightning sets its handlers only when a Trainer runs, so the line names it in advance."""
    later = {"lightning": "Lightning", "hands_off": "your handler or else Lightning"}.get(_mode, "nobody")
    return _stops.describe_owners(_warning.name, later)


def _patch_environment(module: ModuleType) -> None:
    """Make the chosen signal the default of `SLURMEnvironment(requeue_signal=...)`."""

    def init(
        original: Any, environment: Any, /, auto_requeue: bool = True, requeue_signal: Any = None
    ) -> None:
        if requeue_signal is None and _mode in _TO_LIGHTNING:
            requeue_signal = _warning
        original(environment, auto_requeue, requeue_signal)
        environment._preempt_seen = True

    _lightning_patches.enter_context(wrapped(module.SLURMEnvironment, "__init__", init))


def _patch_connector(module: ModuleType) -> None:
    """Step in where a Trainer sets its handlers."""
    from preempt.integrations._lightning import private

    if missing := private.wrap_signal_setup(_lightning_patches, module, _register_handlers):
        loss = (
            f"a Trainer sets its signal handlers by its own rules, whatever mode={_mode} says: it takes "
            f"SIGTERM, and {_warning.name} only if that has no handler"
        )
        private_names.warn_of_missing("Lightning", missing, loss, f"Lightning {private.TESTED}")


def _patch_trainer(module: ModuleType) -> None:
    from preempt.integrations._lightning import auto_requeue, private

    choose, run = _in_a_job(auto_requeue.choose_checkpoint), _in_a_job(auto_requeue.run)
    if missing := private.wrap_runs(_lightning_patches, module, choose, run):
        loss = "a Trainer saves and requeues by its own rules: inside its handler, and not on SIGTERM"
        private_names.warn_of_missing("Lightning", missing, loss, f"Lightning {private.TESTED}")


def _in_a_job(wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """Use `wrapper(job, config, stock, ...)` only where Lightning has a Slurm job's signals."""

    def call(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if _mode in _TO_LIGHTNING and on_main_thread() and (job := current_job()):
            return wrapper(job, _applied, stock, *args, **kwargs)
        return stock(*args, **kwargs)

    return call


def _register_handlers(register: Callable[[Any], None], connector: Any) -> None:
    if _mode in _TO_LIGHTNING and on_main_thread():
        _give_warning_to_lightning(connector, register)
    elif _mode != "submitit":
        register(connector)


def _give_warning_to_lightning(connector: Any, register: Callable[[Any], None]) -> None:
    from preempt.integrations._lightning import private

    environment = private.cluster_environment(connector)
    made_earlier = not hasattr(environment, "_preempt_seen")
    if made_earlier and getattr(environment, "requeue_signal", None) == signal.SIGUSR1:
        environment.requeue_signal = _warning
    # Lightning backs off from any handler, even from the SIG_IGN with which `spawn` protects imports.
    before = signal.getsignal(_warning)
    displaced = registry.unclaimed_handler(_warning)  # Our listener does not count.
    if _mode == "hands_off" and is_custom(displaced):
        register(connector)
        return
    signal.signal(_warning, signal.SIG_DFL)
    register(connector)
    if signal.getsignal(_warning) is not signal.SIG_DFL:
        private.restore_at_teardown(connector, _warning, before)
        if is_custom(displaced) and likely_rank() == 0:
            log.warning(
                "mode=lightning gives %s to Lightning, so %s will not run. To keep it, use mode=hands_off.",
                _warning.name,
                describe(displaced),
            )
        return
    signal.signal(_warning, before or signal.SIG_DFL)
    if _mode == "lightning" and likely_rank() == 0:
        log.warning(
            "mode=lightning, but this Trainer does not take %s: it does so only under srun, with "
            "auto_requeue on and no other requeue_signal. Use mode=managed to be requeued anyway.",
            _warning.name,
        )


_PATCHES: dict[str, Callable[[ModuleType], None]] = {
    "lightning.fabric.plugins.environments.slurm": _patch_environment,
    "lightning_fabric.plugins.environments.slurm": _patch_environment,
    "lightning.pytorch.trainer.connectors.signal_connector": _patch_connector,
    "pytorch_lightning.trainer.connectors.signal_connector": _patch_connector,
    "lightning.pytorch.trainer.trainer": _patch_trainer,
    "pytorch_lightning.trainer.trainer": _patch_trainer,
}
