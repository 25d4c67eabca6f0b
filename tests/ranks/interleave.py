"""Runs real threads one at a time, and may switch between them at every line of the code under test."""

import random
import sys
import threading


class Deadlock(AssertionError):
    pass


class _Unwind(BaseException):
    pass


class Scheduler:
    """Picks the next thread at random, by weights that are fixed for a run, so some ranks race ahead."""

    def __init__(self, seed, is_traced):
        self._random = random.Random(seed)
        self._is_traced = is_traced
        self._stickiness = self._random.choice([0.3, 0.8, 0.95])
        self._actors = []
        self._error = None
        self._done = threading.Event()
        self._switches = self.timeouts = 0
        self._local = threading.local()

    def add(self, name, work, unless=lambda: False):
        """The thread stands still, wherever it is, while `unless()`."""
        actor = threading.Thread(target=lambda: self._act(actor, work), name=name, daemon=True)
        actor.turn, actor.ready, actor.ended = threading.Semaphore(0), lambda: True, False
        actor.unless, actor.may_time_out = unless, lambda: False
        actor.weight = self._random.choice([1, 5, 100])
        self._actors.append(actor)

    def run(self):
        for actor in self._actors:
            actor.start()
        self._pass_on()
        assert self._done.wait(60), "the scheduler itself is stuck"
        for actor in self._actors:
            actor.turn.release()
            actor.join(10)
        if self._error is not None:
            raise self._error

    def wait_until(self, ready, may_time_out=lambda: False):
        """Let others run, until `ready()`, or until no thread can run and `may_time_out()`."""
        me = threading.current_thread()
        if self._done.is_set():
            raise _Unwind
        me.ready, me.may_time_out = ready, may_time_out
        self._pass_on()
        me.turn.acquire()
        if self._done.is_set():
            raise _Unwind

    def _pass_on(self):
        self._switches += 1
        living = [actor for actor in self._actors if not actor.ended]
        tracing = sys.gettrace()
        sys.settrace(None)
        able = [actor for actor in living if actor.ready() and not actor.unless()]
        if not able and self.timeouts < 100:
            able = [actor for actor in living if actor.may_time_out()]
            self.timeouts += bool(able)
        sys.settrace(tracing)
        if living and (not able or self._switches > 200_000):
            self._error = self._error or Deadlock(f"{[actor.name for actor in living]} get nowhere")
        if self._error is not None or not living:
            self._done.set()
        else:
            self._random.choices(able, [actor.weight for actor in able])[0].turn.release()

    def _act(self, actor, work):
        actor.turn.acquire()
        try:
            if not self._done.is_set():
                sys.settrace(lambda frame, *_: self._on_line if self._is_traced(frame.f_code) else None)
                work()
        except _Unwind:
            pass
        except BaseException as error:
            self._error = self._error or error
        sys.settrace(None)
        actor.ended = True
        if not self._done.is_set():
            self._pass_on()

    def _on_line(self, _frame, event, _argument):
        if event == "line" and not self._done.is_set() and self._random.random() > self._stickiness:
            self.wait_until(lambda: True)
        return self._on_line


class Condition:
    """`threading.Condition`, waiting through the scheduler."""

    def __init__(self, scheduler, timeout_s, at_any_moment):
        self._timeout_s, self._early_timeouts = timeout_s, 3 * at_any_moment
        self._scheduler, self._owner, self._depth, self._notified = scheduler, None, 0, 0

    def __enter__(self):
        if self._owner not in (None, threading.current_thread()):
            self._scheduler.wait_until(lambda: self._owner is None)
        self._owner, self._depth = threading.current_thread(), self._depth + 1

    def __exit__(self, *_):
        self._depth -= 1
        self._owner = self._owner if self._depth else None

    def notify_all(self):
        self._notified += 1

    def wait(self, timeout_s):
        """Only a wait of `timeout_s` times out, so elsewhere a lost wake-up shows as a deadlock."""
        depth, seen, self._depth, self._owner = self._depth, self._notified, 0, None
        may_time_out = timeout_s == self._timeout_s
        is_early = may_time_out and self._early_timeouts > 0
        self._early_timeouts -= is_early
        self._scheduler.wait_until(
            lambda: (is_early or self._notified > seen) and self._owner is None,
            lambda: may_time_out and self._owner is None,
        )
        self._owner, self._depth = threading.current_thread(), depth
        return self._notified > seen
