"""Who owns each signal, who listens, and what was there before.

Each signal that someone has claimed or subscribed to has a slot, and its Python handler is the registry's.
That handler runs on the main thread, and calls the owner's. Listeners do not wait for the main thread:
Python's C handler writes each signal's number to a pipe, and the thread of `Wakeup` delivers it from there.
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

_USUAL = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


@dataclasses.dataclass(eq=False)
class _Claim:
    owner: str
    """Empty for a claim that `owners` does not show."""
    handler: Handler
    weak: bool
    """Gives way to any other claim or handler."""


@dataclasses.dataclass(eq=False)
class _Subscription:
    listener: Listener
    urgent: bool
    """Runs on the delivering thread, where no slow listener of the user's can hold it up."""


@dataclasses.dataclass
class _Slot:
    previous: Any
    native: bytes | None = None
    """A handler that native code had set behind `previous`, which is all that Python knows of."""
    was_ignored: bool = False
    """That handler is SIG_IGN, so a forked child gets it too."""
    claims: list[_Claim] = dataclasses.field(default_factory=list)
    """The last one owns the signal; any before it are weak."""
    subscriptions: list[_Subscription] = dataclasses.field(default_factory=list)
    displaced: list[Any] = dataclasses.field(default_factory=list)
    warned: bool = False

    @property
    def is_owned(self) -> bool:
        return any(not claim.weak for claim in self.claims)


class Registry:
    """The process's one registry. Slots are made and removed on the main thread only."""

    def __init__(self) -> None:
        self._slots: dict[int, _Slot] = {}
        self._wakeup: Wakeup | None = None
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._caller: threading.Thread | None = None
        self._forking = threading.local()
        self._on_any: Listener | None = None
        self._on_overwritten: Callable[[], object] | None = None
        self._address = 0
        """Of the C function behind all of Python's handlers."""
        self._releasing = threading.RLock()
        """Else a thread might take a signal back that the main thread has just let go of."""

    def owners(self) -> dict[signal.Signals, str]:
        found = {}
        for member in signal.Signals:
            if member not in _USUAL and member not in self._slots:
                continue
            handler: Any = signal.getsignal(member)
            slot = self._slots.get(member)
            if slot and handler == self._handle:
                handler = (slot.claims[-1].owner if slot.claims else None) or slot.previous
            if isinstance(handler, str) or is_custom(handler):
                found[member] = handler if isinstance(handler, str) else describe(handler)
        return found

    def claim(self, signum: int, handler: Handler, *, owner: str, weak: bool = False) -> Undo:
        held = self._slots.get(signum)
        if held and held.claims and not held.claims[-1].weak:
            raise PreemptError(
                f"{owner} cannot claim {name(signum)}: {held.claims[-1].owner} owns it. "
                "To listen without owning it, use preempt.signals.subscribe."
            )
        _need_main_thread(f"{owner} cannot claim {name(signum)}")
        if weak and not held and _has_native_handler(signum):
            return Undo(lambda: None)
        slot, claim = self._slot(signum), _Claim(owner, handler, weak)
        if (current := signal.signal(signum, self._handle)) != self._handle:
            slot.previous, slot.native = current, None
        slot.claims.append(claim)
        return Undo(lambda: self._release(signum, slot, slot.claims, claim))

    def subscribe(self, signum: int, listener: Listener, *, urgent: bool = False) -> Undo:
        if signum not in self._slots:
            _need_main_thread(f"the first listener cannot subscribe to {name(signum)}")
        slot, subscription = self._slot(signum), _Subscription(listener, urgent)
        if not urgent and self._caller is None:
            self._calls = queue.SimpleQueue()
            self._caller = threads.start("listeners", functools.partial(_call_all, self._calls))
        slot.subscriptions.append(subscription)
        return Undo(lambda: self._release(signum, slot, slot.subscriptions, subscription))

    def monitor(self, on_any: Listener, on_overwritten: Callable[[], object]) -> Undo:
        """For the one guard. Both run on a thread, and only while some signal is claimed or subscribed to.

        `on_any` is told of every signal that has a Python handler, whoever set it. `on_overwritten` is
        called while someone else's handler has replaced that of a claimed signal: time to `reclaim`.
        """
        self._on_any, self._on_overwritten = on_any, on_overwritten
        return Undo(self._end_monitor)

    def _end_monitor(self) -> None:
        self._on_any = self._on_overwritten = None

    def holds(self, signum: int, handler: Handler) -> bool:
        """Whether `handler` is the one that `signum` runs now."""
        slot = self._slots.get(signum)
        claimed = slot is not None and bool(slot.claims) and slot.claims[-1].handler == handler
        return claimed and signal.getsignal(signum) == self._handle

    def is_claimed(self, signum: int) -> bool:
        return signum in self._slots and bool(self._slots[signum].claims)

    def unclaimed_handler(self, signum: int) -> Any:
        """The handler that `signum` runs when nobody claims it."""
        handler, slot = signal.getsignal(signum), self._slots.get(signum)
        return slot.previous if slot and handler == self._handle else handler

    def replace_previous(self, signum: int, handler: Any) -> Any:
        """Set the handler that `signum` has when nobody claims it, and return the old one."""
        if (slot := self._slots.get(signum)) is None:
            return signal.signal(signum, handler) or signal.SIG_DFL
        previous, slot.previous, slot.native = slot.previous, handler, None
        return previous

    def displaced(self, signum: int) -> list[Any]:
        """The handlers that a claim keeps from running: the one before it, and any set over it since."""
        slot = self._slots.get(signum)
        return [handler for handler in (slot.previous, *slot.displaced) if is_custom(handler)] if slot else []

    def flush(self) -> None:
        """Run the urgent listeners, now, for every signal that has arrived."""
        if wakeup := self._wakeup:
            wakeup.drain()

    def reclaim(self, *, warn: bool = True) -> None:
        """Take back each claimed signal whose handler was replaced. Does nothing off the main thread."""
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

    def _reclaim_from_native_code(self) -> None:
        """Any thread may do this, so it need not wait for a safe point. Such a handler never runs later."""
        for signum, slot in list(self._slots.items()):
            with self._releasing:
                address = _native.get_handler(signum)
                if address == self._address or signal.getsignal(signum) != self._handle or not slot.is_owned:
                    continue
                if (signum, address) == (signal.SIGINT, signal.SIG_IGN):
                    continue  # `os.system` does that while its command runs.
                # Else a later `unregister` would put back a handler that is out of date by then.
                unregister: Callable[[int], object] = faulthandler.unregister  # It says whether it had one.
                by_faulthandler = slot.native is None and unregister(signum)
                _native.set_handler(signum, self._address)
                slot.native = None  # Its owner may be the one who has just removed it.
            _warn_once(
                signum, slot, "faulthandler.register" if by_faulthandler else _native.describe(address)
            )

    def before_fork(self) -> None:
        # Else a child that is terminated at once would live on, and its parent would hear the signal.
        ours = set(self._slots)
        self._forking.blocked = ours - signal.pthread_sigmask(signal.SIG_BLOCK, ours) if ours else ours

    def after_fork(self) -> None:
        if blocked := vars(self._forking).pop("blocked", None):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, blocked)

    def forget(self) -> None:
        """In a forked child: none of the parent's handlers may run here."""
        for signum, slot in self._slots.items():
            if signal.getsignal(signum) == self._handle:
                # Nor may one that a claim displaced: submitit's would save a worker's stale state.
                kept_out = slot.claims and is_custom(slot.previous)
                signal.signal(signum, signal.SIG_DFL if kept_out else slot.previous)
                if slot.was_ignored:
                    _native.set_handler(signum, signal.SIG_IGN)
        if self._wakeup is not None:
            self._wakeup.forget()
        self._slots, self._wakeup, self._caller, self._releasing = {}, None, None, threading.RLock()
        self._end_monitor()
        self.after_fork()

    def _handle(self, signum: int, frame: FrameType | None) -> None:
        slot = self._slots.get(signum)
        # A handler that replaced ours may pass the signal on to it, even after we have gone.
        if slot is None or self._wakeup is None:
            return
        self._wakeup.catch_up(signum)
        handler = slot.claims[-1].handler if slot.claims else slot.previous
        if callable(handler):
            handler(signum, frame)

    def _deliver(self, signum: int) -> None:
        if signum and (on_any := self._on_any):
            on_any(signum)
        slot = self._slots.get(signum)
        for subscription in list(slot.subscriptions) if slot else ():
            call = functools.partial(subscription.listener, signum)
            if subscription.urgent:
                _call(call)
            else:
                self._calls.put(call)

    def _overwritten(self) -> list[tuple[int, _Slot]]:
        return [
            (signum, slot)
            for signum, slot in list(self._slots.items())
            if slot.is_owned and signal.getsignal(signum) != self._handle
        ]

    def _check_for_overwrites(self) -> None:
        if on_overwritten := self._on_overwritten:
            self._reclaim_from_native_code()
            if self._overwritten():
                on_overwritten()

    def _slot(self, signum: int) -> _Slot:
        if signum not in self._slots:
            self._wakeup = self._wakeup or Wakeup(self._deliver, self._check_for_overwrites)
            was_ignored = _is_ignored_natively(signum)
            native = _native.save(signum) if was_ignored or _has_native_handler(signum) else None
            slot = self._slots[signum] = _Slot(
                signal.getsignal(signum) or signal.SIG_DFL, native, was_ignored
            )
            signal.signal(signum, self._handle)
            self._address = _native.get_handler(signum)
            return slot
        return self._slots[signum]

    def _release(self, signum: int, slot: _Slot, entries: list[Any], entry: _Claim | _Subscription) -> None:
        if self._slots.get(signum) is not slot:
            return  # We are a forked child.
        self.flush()
        owned = isinstance(entry, _Claim) and not entry.weak
        if owned:
            self._reclaim_from_native_code()
        with self._releasing:
            entries.remove(entry)
        if not on_main_thread():
            return
        if owned:
            slot.displaced.clear()
            signal.signal(signum, self._handle)
        if slot.claims or slot.subscriptions:
            return
        if signal.getsignal(signum) == self._handle:
            # Native code may have taken a signal that nobody owned, and then keeps it.
            native = slot.native if _native.get_handler(signum) == self._address else _native.save(signum)
            signal.signal(signum, slot.previous)
            if native is not None:
                _native.restore(signum, native)
        del self._slots[signum]
        if not self._slots and self._wakeup is not None:
            self._wakeup.close()
            self._calls.put(None)
            threads.join(self._caller)
            self._wakeup = self._caller = None


def _has_native_handler(signum: int) -> bool:
    return not callable(signal.getsignal(signum)) and _native.is_function(_native.get_handler(signum))


def _is_ignored_natively(signum: int) -> bool:
    """The start-up hook of `preempt run` does that, so that other libraries take the signal for free."""
    return signal.getsignal(signum) is signal.SIG_DFL and _native.get_handler(signum) == signal.SIG_IGN


def _warn_once(signum: int, slot: _Slot, culprit: str) -> None:
    if not slot.warned and (claims := list(slot.claims)):
        slot.warned = True
        log.warning(
            "%s replaced the handler of %s, which %s owns and has taken back. "
            "To listen as well, use preempt.signals.subscribe.",
            culprit,
            name(signum),
            claims[-1].owner,
        )


def name(signum: int) -> str:
    try:
        return signal.Signals(signum).name
    except ValueError:
        return f"signal {signum}"


def is_custom(handler: object) -> bool:
    """Whether someone set this handler, rather than Python or the system."""
    return callable(handler) and handler is not signal.default_int_handler


def describe(handler: object) -> str:
    """A handler's dotted name, such as "submitit.core.job_environment.SignalHandler.bypass"."""
    if isinstance(handler, signal.Handlers):
        return handler.name
    while isinstance(handler, functools.partial):
        handler = handler.func
    named: Any = handler if hasattr(handler, "__qualname__") else type(handler)
    return f"{named.__module__}.{named.__qualname__}"


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _need_main_thread(problem: str) -> None:
    if not on_main_thread():
        thread = threading.current_thread().name
        raise PreemptError(f"{problem} on the thread {thread}: Python sets handlers on the main thread only.")


def _call(call: Callable[[], object]) -> None:
    try:
        call()
    except BaseException:
        log.exception("a signal listener failed")


def _call_all(calls: queue.SimpleQueue[Callable[[], object] | None]) -> None:
    for call in iter(calls.get, None):
        _call(call)


registry = Registry()
os.register_at_fork(
    before=registry.before_fork, after_in_parent=registry.after_fork, after_in_child=registry.forget
)
