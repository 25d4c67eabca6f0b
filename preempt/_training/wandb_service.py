"""Keeps the death of wandb's service process from breaking a stop.

wandb does its work in a separate process, the *service*. That is a Go program, which unblocks SIGTERM, so we
cannot shield it from Slurm's signal. After its death every call of wandb raises: in the step that we need to
complete before the save, and in each `finally` clause.

So while a guard is open, we wrap the methods of wandb's run, config and summary. If such a call fails for a
lost connection and the job has been told to stop, it does nothing. With no notice of a stop, the error stays
as it is. Slurm signals children first, so the first such error waits a few seconds for a notice.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import inspect
import pkgutil
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from preempt._base.import_hooks import when_imported
from preempt._base.log import log
from preempt._base.patches import nothing, replaced, wrapped

_NOTICE_WITHIN_S = 3.0
"""How long after the service's first error a notice may come, for the error to be excused."""
_WRAPPED_CLASSES = ("wandb:Run", "wandb.sdk:Config", "wandb.sdk.wandb_summary:Summary")
_SPECIAL_METHODS = ("__exit__", "__setattr__", "__setitem__", "__getattr__", "__getitem__", "__contains__")
"""We wrap these methods of those classes, and all public ones."""
_WATCH_HOOK_CLASS = "wandb.integration.torch.wandb_torch:TorchHistory"
_WATCH_HOOK_METHOD = "log_tensor_stats"
_FALLBACKS: dict[str, Callable[..., Any]] = {
    "keys": lambda _self: [],
    "items": lambda _self: [],
    "get": lambda _self, _key, default=None: default,
}
"""What a script gets that reads its summary after the service has died. All other calls return None."""


class _ServicePatches(contextlib.ExitStack):
    """The wrappers around wandb's methods. Closing this object removes them."""

    def __init__(self, has_notice: Callable[[], bool]) -> None:
        super().__init__()
        self._has_notice = has_notice
        self.has_died = False
        """Whether an error of the service has been excused."""
        self._first_error_at: float | None = None
        self.callback(when_imported("wandb", self._patch))

    # Putting the wrappers in place.

    def _patch(self, wandb: Any) -> None:
        # If wandb is not installed, Python takes a folder of runs called `wandb` for a package.
        if not hasattr(wandb, "init"):
            return
        self.enter_context(wrapped(wandb, "init", self._init))
        for class_name in _WRAPPED_CLASSES:
            with contextlib.suppress(ImportError, AttributeError):
                self._wrap_class(pkgutil.resolve_name(class_name))
        # The hooks of `wandb.watch` log in the middle of a step, and not through the run's public methods.
        with contextlib.suppress(ImportError, AttributeError):
            self._wrap(pkgutil.resolve_name(_WATCH_HOOK_CLASS), _WATCH_HOOK_METHOD)
        # If a run has been started already, `wandb.log` and its kind are bound to the unwrapped methods.
        for name, member in list(vars(wandb).items()):
            if inspect.ismethod(member) and member.__self__ is wandb.run:
                self._wrap(wandb, name)

    def _wrap_class(self, cls: type) -> None:
        for name in dir(cls):
            member = inspect.getattr_static(cls, name)
            is_for_scripts = name in _SPECIAL_METHODS or not name.startswith("_")
            if inspect.isfunction(member) and is_for_scripts:
                self._wrap(cls, name)
            elif name == "step":  # This is the only property that asks the service.
                getter = functools.partial(self._call, lambda _run: 0, member.fget)
                self.enter_context(replaced(cls, name, property(getter)))

    def _wrap(self, owner: Any, name: str) -> None:
        fallback = _FALLBACKS.get(name, nothing)
        self.enter_context(wrapped(owner, name, functools.partial(self._call, fallback)))

    # The wrappers.

    def _init(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Wrap `wandb.init`. Without the service, the script gets a disabled run."""

        def start_disabled_run(*_args: Any, **_kwargs: Any) -> Any:
            return original(*args, **kwargs | {"mode": "disabled"})

        return self._call(start_disabled_run, original, *args, **kwargs)

    def _call(self, fallback: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call `original`. If the service has died with the job, call `fallback` with the same arguments."""
        try:
            return original(*args, **kwargs)
        except Exception as error:
            is_excused = _is_a_lost_connection(error) and self._wait_for_notice()
            if not is_excused:
                raise
        if not self.has_died:
            log.info("wandb's service has ended with the job, so wandb's calls do nothing from here on")
        self.has_died = True
        return fallback(*args, **kwargs)

    def _wait_for_notice(self) -> bool:
        """Return whether the job has been told to stop. Wait for that only after the first error."""
        if self._first_error_at is None:
            self._first_error_at = time.monotonic()
        while not self._has_notice():
            if time.monotonic() > self._first_error_at + _NOTICE_WITHIN_S:
                return False
            time.sleep(0.02)
        return True

    # After the guard.

    def leave_guard(self) -> None:
        """Remove the wrappers, unless the job is stopping and the script may yet call wandb."""
        is_still_needed = self._has_notice() and "wandb" in sys.modules
        self._has_notice = lambda: is_still_needed  # The guard's own function would keep the model alive.
        if is_still_needed:
            atexit.register(self._tear_down_quietly)
            self.callback(atexit.unregister, self._tear_down_quietly)
        else:
            self.close()

    def _tear_down_quietly(self) -> None:
        """Shut wandb down as Python exits, ahead of wandb's own exit hook, which would print a traceback."""
        wandb = sys.modules["wandb"]
        with contextlib.suppress(Exception, SystemExit):
            if wandb.run is not None:
                wandb.run.step  # noqa: B018 (It asks the service, so we learn whether that is alive.)
            if self.has_died or wandb.run is None:
                wandb.teardown()


def _is_a_lost_connection(error: Exception) -> bool:
    """For a dead service, wandb raises the socket's error, or an internal error that is no `wandb.Error`."""
    if isinstance(error, ConnectionError):
        return True
    is_from_wandb = type(error).__module__.startswith("wandb.")
    return is_from_wandb and not isinstance(error, sys.modules["wandb"].Error)


_patches: _ServicePatches | None = None
"""Those of this process's latest guard."""


def has_died() -> bool:
    """Whether wandb's service has died after a notice, so that calls of wandb do nothing."""
    return _patches is not None and _patches.has_died


@contextlib.contextmanager
def tolerating_its_death(has_notice: Callable[[], bool]) -> Iterator[None]:
    """Wrap a guard's block. `has_notice` returns whether the job has been told to stop.

    After a notice, the wrappers stay until the next guard, because `wandb.finish()` may come below the block.
    """
    global _patches
    if _patches is not None:
        _patches.close()
    patches = _ServicePatches(has_notice)
    _patches = patches
    try:
        yield
    finally:
        patches.leave_guard()
