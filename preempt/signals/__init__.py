"""Share signals between a guard, your own code and other libraries.

Python keeps only one handler for each signal, so whoever calls `signal.signal` last silently replaces
all the others. This package gives each signal at most one owner (`claim`) and any number of listeners
(`subscribe`). `owners` shows who has which signal.
"""

# The private modules, in reading order:
#
#   _registry.py   keeps the owner and the listeners of each signal, and holds the Python handler.
#   _wakeup.py     carries each signal to a thread, so that a busy main thread cannot delay it.
#   _native.py     reads and sets the handlers that the kernel has, which Python may not know of.
#   _stops.py      says what each signal means to a job, and keeps the signals that come between two guards.
#   _workers.py    starts the workers of loaders and pools so that they survive Slurm's signals.
#   _shield.py     is the other half of that. It runs inside each worker.

from __future__ import annotations

import signal
from collections.abc import Callable
from contextlib import AbstractContextManager

from preempt.config import signal_number
from preempt.errors import ConfigError
from preempt.signals._registry import Handler, registry

__all__ = ["claim", "owners", "subscribe"]


def owners() -> dict[signal.Signals, str]:
    """Return who handles each signal in this process.

    Call it when a signal does not reach the code that you expect. Any rank may call it by itself, on any
    thread.

    Returns:
        The name of the owner of each claimed signal. SIGINT, SIGTERM, SIGUSR1 and SIGUSR2 also appear if
        someone has set a handler with `signal.signal`. Their value is then the dotted name of that handler.
    """
    return registry.owners()


def claim(sig: signal.Signals | int | str, handler: Handler, *, owner: str) -> AbstractContextManager[None]:
    """Become the only owner of a signal in this process.

    Use it in place of `signal.signal` if a conflict with another owner should be an error. Call it on the
    main thread of each rank that is to handle the signal. The claim holds from this call on.

    Args:
        sig: The signal, as a number or as a name such as `"USR1"`.
        handler: Is called as `handler(signum, frame)` on the main thread, just as with `signal.signal`.
        owner: The name that `owners` and error messages show for you.

    Returns:
        A context manager. Its exit ends the claim, and brings back the earlier handler.

    Raises:
        PreemptError: If the signal has an owner already, if this is not the main thread, if `sig` is not
            a signal that can be caught, or if `handler` is not callable.

    Example:
        Start a profiler on SIGUSR1::

            with preempt.signals.claim("USR1", start_profiler, owner="profiler"):
                train()
    """
    _check_callable("handler", handler)
    return registry.claim(signal_number(sig), handler, owner=owner)


def subscribe(sig: signal.Signals | int | str, fn: Callable[[int], object]) -> AbstractContextManager[None]:
    """Listen to a signal in this process, without taking it from its owner.

    Use it to learn of a signal that a guard owns, such as SIGTERM. Call it on each rank that is to listen.
    The subscription holds from this call on.

    The signal's owner or handler still runs. A signal that has neither no longer ends the process.

    Args:
        sig: The signal, as a number or as a name such as `"TERM"`.
        fn: Is called as `fn(signum)` on a background thread, even while the main thread is in native code.
            All listeners share that thread. An exception in `fn` is logged, and has no other effect.

    Returns:
        A context manager. Its exit ends the subscription.

    Raises:
        PreemptError: If `sig` is not a signal that can be caught, or if `fn` is not callable. Also if this
            is not the main thread, and nobody has claimed or subscribed to the signal yet.

    Example:
        Print a line when SIGTERM arrives::

            with preempt.signals.subscribe("TERM", lambda signum: print("SIGTERM has arrived")):
                train()
    """
    _check_callable("fn", fn)
    return registry.subscribe(signal_number(sig), fn)


def _check_callable(name: str, value: object) -> None:
    if not callable(value):
        raise ConfigError(f"{name}={value!r} is not callable. Give a function.")
