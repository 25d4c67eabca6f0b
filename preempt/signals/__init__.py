"""The signal registry: one owner a signal, and any number of listeners."""

from __future__ import annotations

import signal
from collections.abc import Callable
from contextlib import AbstractContextManager

from preempt.config import signal_number
from preempt.errors import ConfigError
from preempt.signals._registry import Handler, registry

__all__ = ["claim", "owners", "subscribe"]


def owners() -> dict[signal.Signals, str]:
    """Who holds each signal.

    A claimed signal maps to its owner. INT, TERM, USR1 and USR2 also appear if someone set a handler
    with `signal.signal`, under that handler's name.
    """
    return registry.owners()


def claim(sig: signal.Signals | int | str, handler: Handler, *, owner: str) -> AbstractContextManager[None]:
    """Own `sig` from now until the returned context manager exits. Main thread only.

    `handler(signum, frame)` runs as with `signal.signal`. A second claim raises a `PreemptError` that
    names both claimants.
    """
    _check_callable("handler", handler)
    return registry.claim(signal_number(sig), handler, owner=owner)


def subscribe(sig: signal.Signals | int | str, fn: Callable[[int], object]) -> AbstractContextManager[None]:
    """Call `fn(signum)` for each `sig`, from now until the returned context manager exits.

    `fn` runs on a thread of ours, outside the handler, even while the main thread is in native code.
    The signal's owner or handler still runs; a signal that has neither no longer ends the process.
    """
    _check_callable("fn", fn)
    return registry.subscribe(signal_number(sig), fn)


def _check_callable(name: str, value: object) -> None:
    if not callable(value):
        raise ConfigError(f"{name}={value!r} is not callable. Give a function.")
