"""Scenarios: what happens to a test's training job, on which rank and in which step.

A test writes events with `at`. An event's actions are functions of one argument, `me`, the `Rank` that runs
them. `encode` carries them to the job as one argument, lambdas included. jobs.py has an example.
"""

import ctypes
import dataclasses
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

from preempt._run import record
from tests.support import internals
from tests.support.processes import pack, unpack, wait_for


def say(text):
    os.write(1, f"{text}\n".encode())


def send(name, pid=None):
    os.kill(pid or os.getpid(), signal.Signals[f"SIG{name}"])


@dataclasses.dataclass(frozen=True)
class Event:
    place: object
    actions: tuple[Callable, ...]
    rank: int | None
    attempt: int | None
    training: int
    when: Callable | None


def at(place, *actions, rank=None, attempt=0, training=0, when=None):
    """Run `actions` in turn at `place`: the step in flight, counted from 1, or a name that the script gives.

    None stands for every rank, or every attempt. `when(me)` narrows a place down that comes several times.
    """
    return Event(place, actions, rank, attempt, training, when)


class Scenario(dict):
    """A job's events and settings. It survives plain pickle, with which launchers pass it to their ranks."""

    def __reduce__(self):
        return decode, (encode(**self),)


def encode(*events, **spec):
    """The argument that makes a training script run `events`."""
    return pack({"events": events, **spec})


def decode(text=None):
    """A script's scenario: from `JOB_SPEC`, or else from its first argument."""
    return Scenario(unpack(text or os.environ.get("JOB_SPEC") or sys.argv[1]))


@dataclasses.dataclass
class Rank:
    """What an action is given. Lightning's script also sets `trainer`, and Hugging Face's `control`."""

    spec: dict
    rank: int = 0
    size: int = 1
    guard: object = None
    training: int = 0
    trainer: object = None
    control: object = None

    def run(self, hook):
        """Call the function that the scenario has under the name `hook`, if it has one."""
        if hook in self.spec:
            self.spec[hook](self)

    def reach(self, place, *, together=False):
        """Run this rank's events at `place`. With `together`, the ranks that have some meet first."""
        events = [event for event in self.spec.get("events", ()) if self._is_due(event, place)]
        ranks = [each for each in range(self.size) if any(event.rank in (each, None) for event in events)]
        if together and self.rank in ranks and len(ranks) > 1:
            self._meet(f"{self.guard.run_id}-{self.guard.restarts}-{place}", ranks)
        for event in events:
            if event.rank in (self.rank, None):
                for action in event.actions:
                    action(self)

    def _is_due(self, event, place):
        if (event.place, event.training) != (place, self.training) or (event.when and not event.when(self)):
            return False
        # Reading `restarts` makes the ranks meet, which an event for every attempt must not cause.
        return event.attempt is None or event.attempt == (self.guard.restarts if self.guard else 0)

    def _meet(self, name, ranks):
        """Through files, since the next event may end the process that hosts the store."""
        Path("logs").mkdir(exist_ok=True)
        Path("logs", f"met-{name}-{self.rank}").touch()
        wait_for(
            lambda: all(Path("logs", f"met-{name}-{each}").exists() for each in ranks), "the other ranks"
        )


# Actions, and functions that make one.


def hold(me):
    """Say "holding", and stay until a stop is asked for, so that a test can place an outside event here."""
    say("holding")
    wait_for(lambda: internals.stop_was_asked(me.guard), "a reason to stop", 120)


def hang(_me):
    time.sleep(999)


def hang_in_native_code(_me):
    """As with NCCL, whose collectives do not fail when a peer exits: no signal handler runs any more."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    ctypes.CDLL(None).sleep(999)


def signals(*names):
    return lambda _me: [send(name) for name in names]


def raises(error):
    def action(_me):
        raise error

    return action


def says(text):
    return lambda _me: say(text)


def sleeps(seconds):
    """For slowness that is itself the subject. To place an event, wait for its cause."""
    return lambda _me: time.sleep(seconds)


def touches(name):
    return lambda _me: Path(name).touch()


def awaits_file(name):
    return lambda _me: wait_for(Path(name).exists, f"the file {name}", 120)


def awaits(condition):
    """`condition` is a function of the guard, as those in tests/support/internals.py are."""
    return lambda me: wait_for(lambda: condition(me.guard), condition.__name__, 120)


def awaits_save(step):
    def is_saved(guard):
        return any((event["event"], event.get("step")) == ("save", step) for event in record.read(guard.dir))

    return awaits(is_saved)
