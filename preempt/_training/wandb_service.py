"""Once the job is told to stop, the death of wandb's service does not matter.

The service is a Go program, which unblocks SIGTERM and so cannot be shielded from Slurm. After its death
every call of wandb raises, in the step that we need to finish and in each `finally`. So while a guard is
open, we wrap the methods of wandb's run, config and summary, and swallow those errors.

With no notice, the errors stay as they are. Slurm signals children first, so the first error waits for one.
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
_CLASSES = ("wandb:Run", "wandb.sdk:Config", "wandb.sdk.wandb_summary:Summary")
_SPECIAL_METHODS = ("__exit__", "__setattr__", "__setitem__", "__getattr__", "__getitem__", "__contains__")
_HOOK_OF_WATCH = ("wandb.integration.torch.wandb_torch:TorchHistory", "log_tensor_stats")
_EMPTY_ANSWERS: dict[str, Callable[..., Any]] = {
    "keys": lambda _self: [],
    "items": lambda _self: [],
    "get": lambda _self, _key, default=None: default,
}
"""For a script that reads its summary. All other calls return None."""


class _ServicePatches(contextlib.ExitStack):
    def __init__(self, has_notice: Callable[[], bool]) -> None:
        super().__init__()
        self._has_notice = has_notice
        self.has_died = False
        self._first_error_at: float | None = None
        self.callback(when_imported("wandb", self._patch))

    def _patch(self, wandb: Any) -> None:
        if not hasattr(wandb, "init"):  # wandb's folder of runs passes for a package where there is no other.
            return
        self.enter_context(wrapped(wandb, "init", self._init))
        for class_name in _CLASSES:
            with contextlib.suppress(ImportError, AttributeError):
                self._wrap_class(pkgutil.resolve_name(class_name))
        # The hooks of `wandb.watch` log in the middle of a step, and not through the run's public methods.
        with contextlib.suppress(ImportError, AttributeError):
            self._wrap(pkgutil.resolve_name(_HOOK_OF_WATCH[0]), _HOOK_OF_WATCH[1])
        for name, member in list(vars(wandb).items()):  # Such as `wandb.log`, if a run has been started.
            if inspect.ismethod(member) and member.__self__ is wandb.run:
                self._wrap(wandb, name)

    def _wrap_class(self, kind: type) -> None:
        for name in dir(kind):
            member = inspect.getattr_static(kind, name)
            if inspect.isfunction(member) and (name in _SPECIAL_METHODS or not name.startswith("_")):
                self._wrap(kind, name)
            elif name == "step":  # The only property that asks the service.
                getter = functools.partial(self._call, lambda _run: 0, member.fget)
                self.enter_context(replaced(kind, name, property(getter)))

    def _wrap(self, owner: Any, name: str) -> None:
        instead = _EMPTY_ANSWERS.get(name, nothing)
        self.enter_context(wrapped(owner, name, functools.partial(self._call, instead)))

    def _init(self, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        def start_disabled(*_args: Any, **_kwargs: Any) -> Any:
            return stock(*args, **kwargs | {"mode": "disabled"})

        return self._call(start_disabled, stock, *args, **kwargs)

    def _call(self, instead: Any, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return stock(*args, **kwargs)
        except Exception as error:
            if not _is_a_lost_connection(error) or not self._wait_for_notice():
                raise
        if not self.has_died:
            log.info("wandb's service has ended with the job, so wandb's calls do nothing from here on")
        self.has_died = True
        return instead(*args, **kwargs)

    def _wait_for_notice(self) -> bool:
        self._first_error_at = self._first_error_at or time.monotonic()
        while not self._has_notice():
            if time.monotonic() > self._first_error_at + _NOTICE_WITHIN_S:
                return False
            time.sleep(0.02)
        return True

    def leave_guard(self) -> None:
        is_still_needed = self._has_notice() and "wandb" in sys.modules
        self._has_notice = lambda: is_still_needed  # The guard's function would keep a model alive.
        if is_still_needed:
            atexit.register(self._tear_down_quietly)
            self.callback(atexit.unregister, self._tear_down_quietly)
        else:
            self.close()

    def _tear_down_quietly(self) -> None:
        """Runs as Python exits, before wandb's own exit hook, which would print a traceback."""
        wandb = sys.modules["wandb"]
        with contextlib.suppress(Exception, SystemExit):
            if wandb.run is not None:
                wandb.run.step  # noqa: B018 (It asks the service, so we learn whether that is alive.)
            if self.has_died or wandb.run is None:
                wandb.teardown()


def _is_a_lost_connection(error: Exception) -> bool:
    """wandb raises the socket's error, or an internal one that is no `wandb.Error`."""
    is_internal = type(error).__module__.startswith("wandb.") and not isinstance(
        error, sys.modules["wandb"].Error
    )
    return is_internal or isinstance(error, ConnectionError)


_patches: _ServicePatches | None = None


def has_died() -> bool:
    return _patches is not None and _patches.has_died


@contextlib.contextmanager
def death_excused(has_notice: Callable[[], bool]) -> Iterator[None]:
    """Around a guard. After a notice it holds until the next guard, for a `wandb.finish()` further down."""
    global _patches
    if _patches is not None:
        _patches.close()
    patches = _patches = _ServicePatches(has_notice)
    try:
        yield
    finally:
        patches.leave_guard()
