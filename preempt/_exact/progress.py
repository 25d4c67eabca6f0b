"""Where the user's loops stand: the epoch, each loader's position, and the random state."""

from __future__ import annotations

import contextlib
import operator
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any, Protocol

from preempt._exact import gradients, rng
from preempt._exact.cursor import Cursor, check_loader, world
from preempt._exact.ddp import fix_buckets
from preempt._exact.loader_adapter import steady_persistent_loaders
from preempt._exact.loops import Epochs, Loop, Place, ResumePoint, plan
from preempt._exact.source import END
from preempt._log import log
from preempt.errors import ConfigError, PreemptError

_EMPTY_LIMIT = 3  # A script may ask a finished run for the same batches a few times; only a loop goes on.


class Host(Protocol):
    """The guard, as the loops see it."""

    @property
    def steps(self) -> int: ...

    @property
    def finished(self) -> bool:
        """Whether Slurm has started a finished job again."""

    def ready(self) -> None:
        """Called when iteration starts: resumes, if the user has not."""

    def safe_point(self) -> None:
        """The safe point between two epochs. May call `state_dict()` and raise `Preempted`."""

    def on_batch(self, name: str, batch: Any) -> None:
        """A loop is about to hand out this batch."""


class Progress:
    """Runs the `epochs` and `batches` loops of one guard, and saves and restores where they stand.

    Make it when the guard is entered, and `close()` it on the way out.
    """

    def __init__(self, host: Host, *, exact: bool = True) -> None:
        self._host = host
        self._cursors: dict[str, Cursor] = {}
        self._loaded: dict[str, rng.State] = {}  # Of loaders that this attempt has not come back to yet.
        self._running: dict[str, Loop] = {}
        self._epochs, self._loops, self._in_epoch = Epochs(), 0, False
        self._ended: dict[str, int] = {}  # Loops that are over, outside any epoch.
        self._renewed: set[str] = set()  # Loaders that the script iterates anew in each epoch.
        self._counted = 0
        self._objects: list[Any] = []
        self._first_rng: rng.State = {}  # As it was at the first attempt's `resume()`.
        self._epoch_rng: rng.State = {}
        self._handed_at = -1  # The step count when the newest batch was handed out.
        self._accumulating_at = -1  # The step count at which a loop ended with batches that had no step.
        self._exit: Place | None = None  # Where the newest outermost loop was left.
        self._route: ResumePoint | None = None
        self._resumed: rng.State = {}
        self._held = self._started = self._skipping = False
        self._empty: Counter[tuple[str, int | None]] = Counter()
        self._undo = contextlib.ExitStack()
        self._undo.enter_context(steady_persistent_loaders())

    def epochs(self, n: int) -> Iterator[int]:
        return self._run_epochs(_count("epochs(n)", n))

    def batches(self, loader: Any, *, name: str = "train", until_step: int | None = None) -> Batches:
        check_loader(loader)
        if not isinstance(name, str):
            raise ConfigError(f"name={name!r} must be a string, such as 'train'")
        return Batches(self, loader, name, None if until_step is None else _count("until_step", until_step))

    def begin(self, objects: list[Any]) -> None:
        """Called at `resume()`, with what it tracks, before any `load_state_dict`."""
        self._objects, self._first_rng = objects, rng.capture()

    @property
    def in_a_step(self) -> bool:
        """Whether a running loop has handed out a batch since the last step."""
        return self._handed_at == self._host.steps and self._outermost() is not None

    def freeze(self) -> None:
        """The job is stopping (`should_stop()` said so): a `break` from now on gives up no batch or epoch."""
        self._held = True

    def close(self) -> None:
        self._held = True
        with self._undo:
            for cursor in self._cursors.values():
                self._undo.callback(cursor.close)

    def state_dict(self, *, final: bool = False) -> rng.State:
        """This rank's state. `final` marks the last save of a run, from which a longer one may go on."""
        if self._on_route():
            return dict(self._resumed)
        self._count_steps()
        steps, epochs, now = self._host.steps, self._epochs, rng.capture()
        outer = {loop.name for loop in self._running.values() if loop.epochs is None}
        loaders = {
            name: cursor.state_dict(between=name in self._renewed and not epochs.inside and name not in outer)
            for name, cursor in self._cursors.items()
        } | self._loaded
        place, astray = None, 0
        if (loop := self._outermost()) is not None:
            place = Place(steps, now, loop.name, loop.until_step, after=False)
        elif self._exit is not None and self._exit.steps == steps:
            place = self._exit
            if final and place.name is not None and place.consumed is not None:
                loaders[place.name] = self._cursors[place.name].state_dict(place.consumed)
            elif final and place.name is not None and place.until_step is None:
                place = replace(place, rng=now)  # What follows a whole pass would run in a longer job too.
        elif epochs.loose(steps) == 1 and epochs.loose_before in (None, 1):
            # One step an epoch, and a step comes last in its loop's body: the epoch is done.
            place, epochs = Place(steps, now), epochs.following(steps)
        elif epochs.inside:
            place, astray = Place(steps, self._epoch_rng), epochs.loose(steps)
            epochs = replace(epochs, inside=False, ended={})
        return {
            "steps": steps,
            "rng": now,
            "first_rng": self._first_rng,
            "epoch_rng": self._epoch_rng if epochs.inside else {},
            "gradients": gradients.capture(self._objects) if self._accumulating_at == steps else {},
            "epochs": asdict(replace(epochs, broken=False) if final else epochs),
            "ended": dict(self._ended),
            "loaders": loaders,
            "route": place and plan(place, epochs, self._ended, final=final).state_dict(),
            "astray": astray,
        }

    def load_state_dict(self, state: rng.State, *, resized: bool) -> None:
        rank = world()[0]
        if resized and rank:
            rng.branch(state["rng"], rank)
            now = rng.capture()
            route = state["route"] and {**state["route"], "place": {**state["route"]["place"], "rng": now}}
            state = {**state, "rng": now, "route": route}
        if resized:
            state = {
                **state,
                "gradients": {},
                "loaders": {name: {**at, "resized": True} for name, at in state["loaders"].items()},
            }
        # On the way back to a loop the script draws what it first drew, for a random split, say.
        self._first_rng = state["first_rng"]
        rng.restore(self._first_rng if state["route"] and not self._host.finished else state["rng"])
        self._resumed, self._loaded, self._ended = state, dict(state["loaders"]), dict(state["ended"])
        self._route = state["route"] and ResumePoint.from_state(state["route"])
        self._epochs = Epochs(**{**state["epochs"], "ended": dict(state["epochs"]["ended"])})
        if self._route is None:
            self._restore_gradients()
        if state["astray"] and not rank:
            log.warning(
                "epoch %d starts again, so %d of its steps are repeated and the run is not bit-exact: they "
                "were not taken in a `for` loop over guard.batches(loader)",
                self._epochs.number,
                state["astray"],
            )

    def _ready(self) -> bool:
        """Whether there is anything to do."""
        self._host.ready()
        if not self._started:
            self._started = True
            fix_buckets(())  # For a model that was wrapped after `resume()`.
        return not self._host.finished

    def _on_route(self) -> ResumePoint | None:
        if self._route is not None and self._route.place.steps != self._host.steps:
            self._route = None  # The script has gone on by another way.
        return self._route

    def _arrive(self) -> None:
        if (route := self._on_route()) is not None:
            rng.restore(route.place.rng)
            self._restore_gradients()
            self._exit, self._route = route.place, None

    def _restore_gradients(self) -> None:
        """Only on arrival: many a script calls `zero_grad()` above its loops."""
        if saved := self._resumed["gradients"]:
            gradients.restore(self._objects, saved)
            self._accumulating_at = self._host.steps

    def _outermost(self) -> Loop | None:
        return next((loop for loop in self._running.values() if loop.outermost), None)

    def _count_steps(self) -> None:
        if self._outermost() is not None:
            self._epochs.batched += self._host.steps - self._counted
        self._counted = self._host.steps

    def _run_epochs(self, n: int) -> Iterator[int]:
        if not self._ready():
            return
        ordinal, self._loops = self._loops, self._loops + 1
        if ordinal < self._epochs.loop:
            return
        if ordinal > self._epochs.loop:
            self._epochs = Epochs(ordinal)
        elif self._route is not None and self._route.place.name is None:
            self._arrive()
        while (epochs := self._epochs).loop == ordinal and epochs.number < n and not epochs.broken:
            if not epochs.inside:
                self._count_steps()
                epochs.inside, epochs.began_at, epochs.batched = True, self._host.steps, 0
                self._exit, self._route = None, None
                for loop in self._running.values():
                    loop.outermost = False
            elif self._on_route():
                rng.restore(self._resumed["epoch_rng"])
            self._in_epoch, self._epoch_rng, broken = True, rng.capture(), True
            try:
                yield epochs.number
                broken = False
            finally:
                if not self._held and self._epochs is epochs:
                    self._count_steps()
                    self._epochs = epochs.following(self._host.steps, broken=broken)
                    self._exit = Place(self._host.steps, rng.capture())
                    self._in_epoch, self._route = False, None
                    for loop in self._running.values():
                        loop.outermost = False
            if self._held:
                return
            if self._epochs.number < n:
                self._host.safe_point()

    def _cursor(self, batches: Batches, *, load: bool = True, in_place: bool = False) -> Cursor:
        cursor = self._cursors.get(batches.name)
        if cursor is None:
            cursor = self._cursors[batches.name] = Cursor(batches.loader, name=batches.name)
        elif cursor.loader is not batches.loader:
            cursor.rebind(batches.loader)
        if load and batches.name in self._loaded:
            cursor.load_state_dict(self._loaded.pop(batches.name), in_place=in_place)
        return cursor

    def _iterate(self, batches: Batches, numbered: bool) -> Iterator[Any]:
        name, until = batches.name, batches.until_step
        if not self._ready():
            self._empty[name, until] += 1
            if self._empty[name, until] > _EMPTY_LIMIT:
                raise PreemptError(
                    f"this run finished at step {self._host.steps}, so guard.batches() is empty, and the "
                    "loop around it would never end. Check guard.finished, or loop over guard.epochs()."
                )
            return iter(())
        if (stale := self._running.get(name)) is not None:
            self._leave(stale, None)
        if (route := self._on_route()) is not None and (detour := self._follow(route, batches, numbered)):
            return detour
        if until is not None and until <= self._host.steps:
            return iter(())
        cursor = self._cursor(batches)
        if not cursor.is_open:
            cursor.begin(self._epochs.number if self._in_epoch and until is None else None)
        if self._in_epoch and until is None and self._outermost() is None:
            self._renewed.add(name)
        elif until is not None:
            self._renewed.discard(name)
        began_at = -1 if cursor.position else self._host.steps
        loop = Loop(name, until, self._epochs if self._in_epoch else None, began_at)
        self._running[name] = loop
        running = self._run_batches(loop, cursor, numbered)
        next(running)  # Its `finally` must run even if it is dropped unused.
        return running

    def _follow(self, route: ResumePoint, batches: Batches, numbered: bool) -> Iterator[Any] | None:
        """What to give a loop that the script meets on its way back, unless it is to run."""
        place, name, until = route.place, batches.name, batches.until_step
        early = self._loops <= self._epochs.loop  # The place is in or after an `epochs` loop still to come.
        here = name == place.name and not early and self._in_epoch == self._epochs.inside
        unfinished = name in self._loaded and self._loaded[name]["pass"] is not None
        over = route.inside if self._in_epoch else route.outside
        if until is not None and until <= self._host.steps:
            last = here and place.until_step is not None and until >= place.until_step
            return self._skip(batches, load=last, arrive=last)
        if until is None and over.get(name):
            over[name] -= 1
            last = here and place.after and not over[name]
            return self._skip(batches, load=last or not (early or unfinished or here), arrive=last)
        if self._skipping and not unfinished:  # It is zipped with an empty one.
            return self._skip(batches, load=True, arrive=False)
        aside = early or (name == place.name and until is None and place.until_step is not None)
        if aside and (name == place.name or not unfinished):  # A look at a batch before training.
            looked_at = self._cursor(batches, load=False).open()
            return enumerate(looked_at) if numbered else looked_at
        # Here, and not at the first batch: what a loop's body draws before `next(iterator)` must count.
        rng.restore(place.rng)
        self._restore_gradients()
        return None

    def _skip(self, batches: Batches, *, load: bool, arrive: bool) -> Iterator[Any]:
        def nothing() -> Iterator[Any]:
            self._skipping = False
            if arrive:
                self._arrive()
            yield from ()

        if load:
            self._cursor(batches, in_place=True)
        self._skipping = True
        return nothing()

    def _run_batches(self, loop: Loop, cursor: Cursor, numbered: bool) -> Iterator[Any]:
        host, running, name, until = self._host, self._running, loop.name, loop.until_step
        consumed, handed_at, earlier_at = None, -1, -1
        try:
            yield None
            self._count_steps()
            self._route, self._resumed = None, {}
            loop.outermost = self._outermost() is None and (loop.epochs is self._epochs or not self._in_epoch)
            while until is None or host.steps < until:
                if running.get(name) is not loop:
                    raise PreemptError(
                        f"the loader {name!r} was started again while this loop still ran. Give each loader "
                        "its own name: guard.batches(loader, name=...)."
                    )
                batch = cursor.draw()
                if batch is END:
                    if until is None:
                        return
                    if not cursor.position:
                        raise PreemptError(
                            f"the loader {name!r} gave no batch at step {host.steps}, so until_step={until} "
                            "cannot be reached. Pass a loader that is not empty and can be iterated again."
                        )
                    cursor.begin()
                    continue
                host.on_batch(name, batch)
                earlier_at, handed_at = handed_at, host.steps
                self._handed_at = handed_at
                yield (cursor.position - 1, batch) if numbered else batch
                del batch
        except GeneratorExit:
            consumed = cursor.position - (handed_at == host.steps)
            handed_at = earlier_at  # A `break` or a `zip` has usually dropped the last batch unused.
            raise
        finally:
            if handed_at == host.steps:
                self._accumulating_at = handed_at
            if running.get(name) is loop and not self._held:
                self._leave(loop, consumed)

    def _leave(self, loop: Loop, consumed: int | None) -> None:
        self._count_steps()
        del self._running[loop.name]
        cursor, steps = self._cursors[loop.name], self._host.steps
        if self._on_route():  # It was dropped unused, and the script has yet to reach the interrupted loop.
            self._loaded[loop.name] = cursor.state_dict()
        if loop.until_step is None:
            cursor.end()
        if loop.outermost:
            self._exit = Place(steps, rng.capture(), loop.name, loop.until_step, consumed=consumed)
            if loop.until_step is None and (self._in_epoch or steps > loop.began_at):
                ended = self._epochs.ended if self._in_epoch else self._ended
                ended[loop.name] = ended.get(loop.name, 0) + 1


class Batches:
    """A loader's batches, from where the run stopped."""

    def __init__(self, progress: Progress, loader: Any, name: str, until_step: int | None) -> None:
        self._progress = progress
        self.loader, self.name, self.until_step = loader, name, until_step

    def __iter__(self) -> Iterator[Any]:
        return self._progress._iterate(self, numbered=False)

    def enumerate(self) -> Iterator[tuple[int, Any]]:
        """Pairs of a batch's index in its epoch and the batch. The built-in would count from 0 on resume."""
        return self._progress._iterate(self, numbered=True)

    def __len__(self) -> int:
        """The batches in a whole epoch, wherever the run stands."""
        return len(self.loader)


def _count(what: str, value: Any) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and operator.index(value) >= 0:
            return operator.index(value)
    raise ConfigError(f"{what} takes a whole number, 0 or more, not {value!r}")
