"""Applies the option `mode`, which says who handles the warning signal and SIGTERM.

We, Lightning and submitit can each save and requeue a job, and only one of the three may act:

- `managed`: the guard has the signals. This is the default.
- `hands_off`: a handler of the user's has the warning, or else Lightning.
- `lightning`: Lightning has the warning, even if the user has set a handler.
- `submitit`: submitit has the signals.

The mode must be settled before the user's code runs. But Lightning sets its handlers only when a `Trainer`
runs, and may not even be imported yet. So outside `managed`, we patch Lightning's modules as they are
imported. The mode belongs to the whole process, as signal handlers do, so it is kept in global variables.
"""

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

_LIGHTNING_MODES = ("hands_off", "lightning")
"""The modes in which Lightning may have the signals."""

_mode = "managed"
_warning = signal.SIGUSR2
_applied_config: Config | None = None
_always_listen = False
_lightning_patches = contextlib.ExitStack()
"""These are in force while the mode is not `managed`."""


def apply_mode(config: Config, *, always_listen: bool = False) -> None:
    """Hand the signals to whom `config.mode` names. Every rank calls this. A second call changes nothing.

    In `managed` mode, the guard takes the signals when it opens. This only keeps a warning that comes earlier
    for it, and starts the listener that requeues a batch job after a SIGTERM outside the guard. With
    `always_listen`, that listener also runs in Lightning's modes from now on.
    """
    global _mode, _warning, _applied_config, _always_listen
    if always_listen:
        _always_listen = True
    warning = signal_number(config.signal)
    has_changed = _applied_config is None or (config.mode, warning) != (_mode, _warning)
    _mode = config.mode
    _warning = warning
    _applied_config = config

    if _mode != "managed" and has_changed:
        listener.stop()
    if on_main_thread():
        _set_handlers()
    listener.start(config, for_lightning=_always_listen)
    if not has_changed:
        return

    _lightning_patches.close()
    if _mode == "managed":
        return
    # Importing Lightning ourselves, only to patch it, would cost seconds.
    for module_name, patch in _PATCHES.items():
        _lightning_patches.callback(when_imported(module_name, patch))
    if likely_rank() == 0:
        _log_owners()


def apply_for_callback(config: Config) -> None:
    """Like `apply_mode`, but `managed` sets no handler outside Slurm, where no warning comes by itself."""
    if config.mode != "managed":
        apply_mode(config)
    elif on_main_thread() and current_job() is not None:
        _defer_warning(signal_number(config.signal))
        listener.start(config)


def _defer_warning(warning: signal.Signals) -> None:
    """Keep a warning for the next guard. With no handler, it would kill the process."""
    if signal.getsignal(warning) is signal.SIG_DFL and warning != signal.SIGTERM:
        signal.signal(warning, _stops.defer)


def _set_handlers() -> None:
    """Remove the handlers that would be in the way of the signals' owner."""
    if _mode == "managed":
        _defer_warning(_warning)
        return
    signals = (signal.SIGUSR2, signal.SIGUSR1, signal.SIGTERM, signal.SIGCONT, _warning)
    for signum in signals:
        handler = signal.getsignal(signum)
        is_in_lightnings_way = _mode in _LIGHTNING_MODES and _is_submitit_handler(handler)
        if handler is _stops.defer or is_in_lightnings_way:
            signal.signal(signum, signal.SIG_DFL)
    if _mode == "submitit":
        # submitit may have put its handler on another signal than our warning.
        for signum in signals:
            handler = signal.getsignal(signum)
            if describe(handler).endswith(".checkpoint_and_try_requeue"):
                registry.replace_previous(_warning, handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [_warning])  # A launcher may have blocked it for a guard.


def _is_submitit_handler(handler: object) -> bool:
    return is_custom(handler) and describe(handler).startswith("submitit.")


def _log_owners() -> None:
    """Log who has each signal, and warn if nobody will requeue the job."""
    # Lightning sets its handlers only when a Trainer runs, so the line names it in advance.
    future_owners = {"lightning": "Lightning", "hands_off": "your handler or else Lightning"}
    owners = _stops.describe_owners(_warning.name, future_owners.get(_mode, "nobody"))
    log.info("signals: %s; mode=%s", owners, _mode)
    if _mode == "submitit" and not _is_submitit_handler(signal.getsignal(_warning)):
        log.warning(
            "mode=submitit, but submitit does not hold %s here, so nothing will requeue this job. "
            "Launch it through submitit, or use mode=managed.",
            _warning.name,
        )


# The patches of Lightning. Each `_patch_` function gets one of its modules, once that is imported.


def _patch_environment(module: ModuleType) -> None:
    """Make our warning the default of `SLURMEnvironment(requeue_signal=...)`."""

    def init(
        original: Any, environment: Any, /, auto_requeue: bool = True, requeue_signal: Any = None
    ) -> None:
        if requeue_signal is None and _mode in _LIGHTNING_MODES:
            requeue_signal = _warning
        original(environment, auto_requeue, requeue_signal)
        environment._preempt_seen = True

    _lightning_patches.enter_context(wrapped(module.SLURMEnvironment, "__init__", init))


def _patch_connector(module: ModuleType) -> None:
    """Have a Trainer set its signal handlers through `_register_handlers`."""
    from preempt.integrations._lightning import private

    missing = private.wrap_signal_setup(_lightning_patches, module, _register_handlers)
    if missing:
        loss = (
            f"a Trainer sets its signal handlers by its own rules, whatever mode={_mode} says: it takes "
            f"SIGTERM, and {_warning.name} only if that has no handler"
        )
        private_names.warn_of_missing("Lightning", missing, loss, f"Lightning {private.TESTED}")


def _patch_trainer(module: ModuleType) -> None:
    """Have a Trainer choose its checkpoint, save and requeue through `auto_requeue`."""
    from preempt.integrations._lightning import auto_requeue, private

    choose = _only_in_a_job(auto_requeue.choose_checkpoint)
    run = _only_in_a_job(auto_requeue.run)
    missing = private.wrap_runs(_lightning_patches, module, choose, run)
    if missing:
        loss = "a Trainer saves and requeues by its own rules: inside its handler, and not on SIGTERM"
        private_names.warn_of_missing("Lightning", missing, loss, f"Lightning {private.TESTED}")


def _only_in_a_job(wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """Use `wrapper(job, config, original, ...)` only where Lightning has the signals of a Slurm job."""

    def call(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if _mode in _LIGHTNING_MODES and on_main_thread():
            job = current_job()
            if job:
                return wrapper(job, _applied_config, original, *args, **kwargs)
        return original(*args, **kwargs)

    return call


def _register_handlers(register: Callable[[Any], None], connector: Any) -> None:
    """Let Lightning set its handlers with `register`, unless the signals are submitit's."""
    if _mode in _LIGHTNING_MODES and on_main_thread():
        _give_warning_to_lightning(connector, register)
    elif _mode != "submitit":
        register(connector)


def _give_warning_to_lightning(connector: Any, register: Callable[[Any], None]) -> None:
    """Let Lightning set its handlers, and see to it that it takes the warning if the mode says so."""
    from preempt.integrations._lightning import private

    environment = private.cluster_environment(connector)
    was_made_unpatched = not hasattr(environment, "_preempt_seen")
    if was_made_unpatched and getattr(environment, "requeue_signal", None) == signal.SIGUSR1:
        environment.requeue_signal = _warning  # SIGUSR1 is only Lightning's default.

    previous_handler = signal.getsignal(_warning)
    users_handler = registry.unclaimed_handler(_warning)  # Our listener does not count.
    if _mode == "hands_off" and is_custom(users_handler):
        register(connector)
        return

    # Lightning leaves a signal alone if it has any handler, even the SIG_IGN with which `spawn` protects
    # imports.
    signal.signal(_warning, signal.SIG_DFL)
    register(connector)
    lightning_has_taken_it = signal.getsignal(_warning) is not signal.SIG_DFL
    if lightning_has_taken_it:
        private.restore_at_teardown(connector, _warning, previous_handler)
        if is_custom(users_handler) and likely_rank() == 0:
            log.warning(
                "mode=lightning gives %s to Lightning, so %s will not run. To keep it, use mode=hands_off.",
                _warning.name,
                describe(users_handler),
            )
        return

    signal.signal(_warning, previous_handler or signal.SIG_DFL)
    if _mode == "lightning" and likely_rank() == 0:
        log.warning(
            "mode=lightning, but this Trainer does not take %s: it does so only under srun, with "
            "auto_requeue on and no other requeue_signal. Use mode=managed to be requeued anyway.",
            _warning.name,
        )


# Lightning is published under two names, and each has its own copy of these modules.
_PATCHES: dict[str, Callable[[ModuleType], None]] = {
    "lightning.fabric.plugins.environments.slurm": _patch_environment,
    "lightning_fabric.plugins.environments.slurm": _patch_environment,
    "lightning.pytorch.trainer.connectors.signal_connector": _patch_connector,
    "pytorch_lightning.trainer.connectors.signal_connector": _patch_connector,
    "lightning.pytorch.trainer.trainer": _patch_trainer,
    "pytorch_lightning.trainer.trainer": _patch_trainer,
}
