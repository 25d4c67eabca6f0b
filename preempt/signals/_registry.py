"""The registry of signals: who owns each one, who listens to it, and which handler it had before.

A signal that someone has claimed or subscribed to has a *slot*, and its Python handler is
`Registry._handle`. Such a signal travels in two ways at once:

1. Python runs `_handle` on the main thread, and `_handle` calls the owner's handler. This can be late,
   because Python runs no handler while the main thread is in native code, such as a collective.
2. Python's C handler writes the signal's number to a pipe at once. The thread of `_wakeup.py` reads it, and
   `Registry._deliver` passes it to the listeners. This does not wait for the main thread.

Other libraries know nothing of the registry, and may set their own handler over ours. The registry notices
that, takes the signal back, and remembers the other handler, so that a guard can run it after its save.
"""

from __future__ import annotations

import dataclasses
import faulthandler
import functools
import os
import queue
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from preempt._base import threads
from preempt._base.log import log
from preempt._base.patches import Undo
from preempt.errors import PreemptError
from preempt.signals import _native
from preempt.signals._wakeup import Wakeup

Handler = Callable[[int, "FrameType | None"], object]
Listener = Callable[[int], object]

_ALWAYS_REPORTED = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
"""`owners` looks at these signals even if they have no slot."""


@dataclasses.dataclass(eq=False)
class _Claim:
    """One call of `Registry.claim`."""

    owner: str
    """The name to show. It is empty for a claim that `owners` should not show."""
    handler: Handler
    weak: bool
    """A weak claim gives way to any later claim or handler, and is never taken back."""


@dataclasses.dataclass(eq=False)
class _Subscription:
    """One call of `Registry.subscribe`."""

    listener: Listener
    urgent: bool
    """An urgent listener runs on the thread that reads the pipe, so no listener of the user's delays it."""


@dataclasses.dataclass
class _Slot:
    """All that the registry knows about one signal."""

    previous: Any
    """The Python handler that the signal had before. It runs while there is no claim."""
    native: bytes | None = None
    """The kernel's handler from before, if native code had set one that Python does not know of."""
    was_ignored: bool = False
    """Whether that native handler is SIG_IGN. A forked child then gets it too."""
    claims: list[_Claim] = dataclasses.field(default_factory=list)
    """The last claim gets the signal. All claims before it are weak."""
    subscriptions: list[_Subscription] = dataclasses.field(default_factory=list)
    displaced: list[Any] = dataclasses.field(default_factory=list)
    """The handlers that others have set over a claim, and from which we have taken the signal back."""
    warned: bool = False
    """Whether the user has been told of such a handler."""

    @property
    def is_owned(self) -> bool:
        """Whether the signal has a claim that is not weak."""
        return any(not claim.weak for claim in self.claims)


class Registry:
    """The slots of all signals. A process has one registry, which is `registry` below.

    Slots are made and removed on the main thread only, because Python sets handlers nowhere else.
    """

    def __init__(self) -> None:
        self._slots: dict[int, _Slot] = {}
        self._wakeup: Wakeup | None = None
        """The reader of the pipe. It exists while there is any slot."""
        self._listener_calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        """The calls that `_listener_thread` has yet to make. None ends that thread."""
        self._listener_thread: threading.Thread | None = None
        self._forking = threading.local()
        """In a thread that is forking, `blocked` has the signals that `before_fork` has blocked."""
        self._on_any: Listener | None = None
        self._on_overwritten: Callable[[], object] | None = None
        self._python_address = 0
        """The address of the C function that serves all of Python's handlers."""
        self._releasing = threading.RLock()
        """Keeps a thread from taking back a signal that the main thread has just released."""

    # Claims and subscriptions

    def claim(self, signum: int, handler: Handler, *, owner: str, weak: bool = False) -> Undo:
        """Run `handler` for `signum` until the result is closed. See `preempt.signals.claim`."""
        existing = self._slots.get(signum)
        if existing is not None and existing.is_owned:
            raise PreemptError(
                f"{owner} cannot claim {name(signum)}: {existing.claims[-1].owner} owns it. "
                "To listen without owning it, use preempt.signals.subscribe."
            )
        _require_main_thread(f"{owner} cannot claim {name(signum)}")
        if weak and not existing and _has_native_handler(signum):
            return Undo(lambda: None)

        slot = self._ensure_slot(signum)
        claim = _Claim(owner, handler, weak)
        replaced = signal.signal(signum, self._handle)
        if replaced != self._handle:  # Someone has set a handler since the slot was made.
            slot.previous = replaced
            slot.native = None
        slot.claims.append(claim)
        return Undo(lambda: self._release(signum, slot, slot.claims, claim))

    def subscribe(self, signum: int, listener: Listener, *, urgent: bool = False) -> Undo:
        """Call `listener` for `signum` until the result is closed. See `preempt.signals.subscribe`."""
        if signum not in self._slots:
            _require_main_thread(f"the first listener cannot subscribe to {name(signum)}")
        slot = self._ensure_slot(signum)
        subscription = _Subscription(listener, urgent)
        if not urgent and self._listener_thread is None:
            self._listener_calls = queue.SimpleQueue()
            call_listeners = functools.partial(_call_until_none, self._listener_calls)
            self._listener_thread = threads.start("listeners", call_listeners)
        slot.subscriptions.append(subscription)
        return Undo(lambda: self._release(signum, slot, slot.subscriptions, subscription))

    def monitor(self, on_any: Listener, on_overwritten: Callable[[], object]) -> Undo:
        """Let the open guard watch all signals. There is room for one monitor only.

        `on_any` is told of every signal that has a Python handler, whoever has set it. `on_overwritten` is
        called again and again while someone else's handler replaces that of an owned signal. The guard
        should then call `reclaim` on the main thread.

        Both run on a background thread, and only while some signal has a slot.
        """
        self._on_any = on_any
        self._on_overwritten = on_overwritten
        return Undo(self._end_monitor)

    def _end_monitor(self) -> None:
        self._on_any = None
        self._on_overwritten = None

    def replace_previous(self, signum: int, handler: Any) -> Any:
        """Set the handler that `signum` has when nobody claims it, and return the old one."""
        slot = self._slots.get(signum)
        if slot is None:
            return signal.signal(signum, handler) or signal.SIG_DFL
        previous = slot.previous
        slot.previous = handler
        slot.native = None
        return previous

    def _ensure_slot(self, signum: int) -> _Slot:
        """Return the slot of a signal. For a new slot, remember the old handler and install ours."""
        if signum in self._slots:
            return self._slots[signum]
        if self._wakeup is None:
            self._wakeup = Wakeup(self._deliver, self._check_for_overwrites)

        was_ignored = _is_ignored_natively(signum)
        native = None
        if was_ignored or _has_native_handler(signum):
            native = _native.save(signum)
        previous = signal.getsignal(signum) or signal.SIG_DFL  # None stands for a handler from C.
        slot = _Slot(previous, native, was_ignored)
        self._slots[signum] = slot
        signal.signal(signum, self._handle)
        self._python_address = _native.get_handler(signum)
        return slot

    def _release(self, signum: int, slot: _Slot, entries: list[Any], entry: _Claim | _Subscription) -> None:
        """Remove a claim or a subscription from `entries`. With the last one, the slot goes too."""
        if self._slots.get(signum) is not slot:
            return  # This is a forked child, which has forgotten the slots of its parent.
        self.flush()
        was_the_owner = isinstance(entry, _Claim) and not entry.weak
        if was_the_owner:
            self._reclaim_from_native_code()
        with self._releasing:
            entries.remove(entry)

        if not on_main_thread():
            return  # The slot stays, since only the main thread can set handlers.
        if was_the_owner:
            slot.displaced.clear()
            signal.signal(signum, self._handle)
        if not slot.claims and not slot.subscriptions:
            self._remove_slot(signum, slot)

    def _remove_slot(self, signum: int, slot: _Slot) -> None:
        """Give a signal its old handler back. After the last slot, end our threads."""
        if signal.getsignal(signum) == self._handle:
            native = slot.native
            if _native.get_handler(signum) != self._python_address:
                # Native code has taken the signal while nobody owned it, and may keep it.
                native = _native.save(signum)
            signal.signal(signum, slot.previous)
            if native is not None:
                _native.restore(signum, native)
        del self._slots[signum]

        if not self._slots and self._wakeup is not None:
            self._wakeup.close()
            self._listener_calls.put(None)
            threads.join(self._listener_thread)
            self._wakeup = None
            self._listener_thread = None

    # Questions

    def owners(self) -> dict[signal.Signals, str]:
        """Return who handles each signal. See `preempt.signals.owners`."""
        found = {}
        for member in signal.Signals:
            if member in _ALWAYS_REPORTED or member in self._slots:
                owner = self._owner_of(member)
                if owner is not None:
                    found[member] = owner
        return found

    def _owner_of(self, signum: int) -> str | None:
        handler = signal.getsignal(signum)
        slot = self._slots.get(signum)
        if slot and handler == self._handle:
            if slot.claims and slot.claims[-1].owner:
                return slot.claims[-1].owner
            handler = slot.previous
        return describe(handler) if is_custom(handler) else None

    def holds(self, signum: int, handler: Handler) -> bool:
        """Whether `handler` has claimed `signum`, and nobody has set another Python handler over it."""
        slot = self._slots.get(signum)
        if slot is None or not slot.claims:
            return False
        return slot.claims[-1].handler == handler and signal.getsignal(signum) == self._handle

    def is_claimed(self, signum: int) -> bool:
        """Whether `signum` has any claim, even a weak one."""
        return signum in self._slots and bool(self._slots[signum].claims)

    def unclaimed_handler(self, signum: int) -> Any:
        """Return the handler that `signum` runs when nobody claims it."""
        handler = signal.getsignal(signum)
        slot = self._slots.get(signum)
        if slot and handler == self._handle:
            return slot.previous
        return handler

    def displaced(self, signum: int) -> list[Any]:
        """Return the handlers that a claim keeps from running: the one before it, and any set since."""
        slot = self._slots.get(signum)
        if slot is None:
            return []
        return [handler for handler in (slot.previous, *slot.displaced) if is_custom(handler)]

    # Delivering a signal

    def _handle(self, signum: int, frame: FrameType | None) -> None:
        """The Python handler of every signal that has a slot."""
        slot = self._slots.get(signum)
        if slot is None or self._wakeup is None:
            # A handler that has replaced ours may pass the signal on to ours, even after the slot is gone.
            return
        self._wakeup.catch_up(signum)
        handler = slot.claims[-1].handler if slot.claims else slot.previous
        if callable(handler):
            handler(signum, frame)

    def _deliver(self, signum: int) -> None:
        """Pass a signal from the pipe to the monitor and the listeners. 0 only wakes the thread up."""
        on_any = self._on_any  # Read once, because the main thread may clear it at any time.
        if signum and on_any is not None:
            on_any(signum)
        slot = self._slots.get(signum)
        if slot is None:
            return
        for subscription in list(slot.subscriptions):
            call = functools.partial(subscription.listener, signum)
            if subscription.urgent:
                _call_and_log_errors(call)
            else:
                self._listener_calls.put(call)

    def flush(self) -> None:
        """Run the urgent listeners now, on this thread, for every signal that has arrived."""
        wakeup = self._wakeup
        if wakeup is not None:
            wakeup.drain()

    # Taking signals back

    def reclaim(self, *, warn: bool = True) -> None:
        """Take back each owned signal whose handler was replaced. Does nothing off the main thread."""
        if self._wakeup is None or not on_main_thread():
            return
        self._wakeup.retake()
        for signum, slot in self._overwritten():
            other = signal.signal(signum, self._handle)
            if other not in slot.displaced and other != slot.previous:
                slot.displaced.append(other)
            if warn:
                _warn_once(signum, slot, describe(other))
        self._reclaim_from_native_code()

    def _overwritten(self) -> list[tuple[int, _Slot]]:
        """Return the owned signals whose Python handler is no longer ours."""
        return [
            (signum, slot)
            for signum, slot in list(self._slots.items())
            if slot.is_owned and signal.getsignal(signum) != self._handle
        ]

    def _check_for_overwrites(self) -> None:
        """The thread that reads the pipe calls this about twice a second."""
        on_overwritten = self._on_overwritten
        if on_overwritten is None:
            return
        self._reclaim_from_native_code()
        if self._overwritten():
            on_overwritten()

    def _reclaim_from_native_code(self) -> None:
        """Take back each owned signal that native code has taken without Python's knowledge.

        Any thread can do this, so it need not wait for a safe point. Unlike a displaced Python handler,
        the native handler is not run after the save.
        """
        for signum, slot in list(self._slots.items()):
            with self._releasing:
                address = _native.get_handler(signum)
                if not self._was_taken_natively(signum, slot, address):
                    continue
                was_faulthandler = False
                if slot.native is None:
                    # If faulthandler kept its entry, a later `unregister` would put back a handler that is
                    # out of date by then. The call returns whether faulthandler had the signal.
                    unregister: Callable[[int], object] = faulthandler.unregister
                    was_faulthandler = bool(unregister(signum))
                _native.set_handler(signum, self._python_address)
                # The library that had set the saved handler may be the one that has just removed it.
                slot.native = None
            culprit = "faulthandler.register" if was_faulthandler else _native.describe(address)
            _warn_once(signum, slot, culprit)

    def _was_taken_natively(self, signum: int, slot: _Slot, address: int) -> bool:
        """Whether the kernel's handler, at `address`, is a stranger's while Python still names ours."""
        if address == self._python_address:
            return False
        if signal.getsignal(signum) != self._handle or not slot.is_owned:
            return False
        # `os.system` ignores SIGINT while its command runs, and puts the handler back by itself.
        return (signum, address) != (signal.SIGINT, signal.SIG_IGN)

    # Forks

    def before_fork(self) -> None:
        """Block our signals in the forking thread, until the child has dropped our handlers.

        Otherwise a child that is terminated at once would live on. It would also write the signal to the
        pipe that it shares with its parent, and the parent would take the signal for its own.
        """
        newly_blocked = set(self._slots)
        if newly_blocked:
            newly_blocked -= signal.pthread_sigmask(signal.SIG_BLOCK, newly_blocked)
        self._forking.blocked = newly_blocked

    def after_fork(self) -> None:
        """Unblock what `before_fork` has blocked."""
        blocked = vars(self._forking).pop("blocked", None)
        if blocked:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, blocked)

    def forget(self) -> None:
        """Drop all slots in a forked child, where none of the parent's owners and listeners may run."""
        for signum, slot in self._slots.items():
            if signal.getsignal(signum) != self._handle:
                continue
            handler = slot.previous
            if slot.claims and is_custom(handler):
                # A displaced handler must not run here either. submitit's would save a worker's stale state.
                handler = signal.SIG_DFL
            signal.signal(signum, handler)
            if slot.was_ignored:
                _native.set_handler(signum, signal.SIG_IGN)

        if self._wakeup is not None:
            self._wakeup.forget()
        self._slots = {}
        self._wakeup = None
        self._listener_thread = None
        self._releasing = threading.RLock()  # A thread of the parent may have held the old lock.
        self._end_monitor()
        self.after_fork()


def name(signum: int) -> str:
    """Return "SIGTERM" or the like, or "signal 40" for a signal that has no name."""
    try:
        return signal.Signals(signum).name
    except ValueError:
        return f"signal {signum}"


def is_custom(handler: object) -> bool:
    """Whether a program or a library has set this handler, and not Python or the system."""
    return callable(handler) and handler is not signal.default_int_handler


def describe(handler: object) -> str:
    """Return a handler's dotted name, such as "submitit.core.job_environment.SignalHandler.bypass"."""
    if isinstance(handler, signal.Handlers):
        return handler.name
    while isinstance(handler, functools.partial):
        handler = handler.func
    named: Any = handler if hasattr(handler, "__qualname__") else type(handler)
    return f"{named.__module__}.{named.__qualname__}"


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _require_main_thread(problem: str) -> None:
    """Raise an error that begins with `problem`, unless this is the main thread."""
    if not on_main_thread():
        thread = threading.current_thread().name
        raise PreemptError(f"{problem} on the thread {thread}: Python sets handlers on the main thread only.")


def _has_native_handler(signum: int) -> bool:
    """Whether the kernel has a handler function for `signum` although Python has none."""
    return not callable(signal.getsignal(signum)) and _native.is_function(_native.get_handler(signum))


def _is_ignored_natively(signum: int) -> bool:
    """Whether the kernel ignores `signum` although Python says SIG_DFL.

    The start-up hook of `preempt run` arranges this. The signal then cannot kill the process, and other
    libraries still see it as free to use.
    """
    return signal.getsignal(signum) is signal.SIG_DFL and _native.get_handler(signum) == signal.SIG_IGN


def _warn_once(signum: int, slot: _Slot, culprit: str) -> None:
    claims = list(slot.claims)  # A copy, because the main thread may release a claim meanwhile.
    if slot.warned or not claims:
        return
    slot.warned = True
    log.warning(
        "%s replaced the handler of %s, which %s owns and has taken back. "
        "To listen as well, use preempt.signals.subscribe.",
        culprit,
        name(signum),
        claims[-1].owner,
    )


def _call_and_log_errors(call: Callable[[], object]) -> None:
    try:
        call()
    except BaseException:  # Even a listener's `sys.exit` must not end the thread that serves the others.
        log.exception("a signal listener failed")


def _call_until_none(calls: queue.SimpleQueue[Callable[[], object] | None]) -> None:
    for call in iter(calls.get, None):
        _call_and_log_errors(call)


registry = Registry()
os.register_at_fork(
    before=registry.before_fork, after_in_parent=registry.after_fork, after_in_child=registry.forget
)
