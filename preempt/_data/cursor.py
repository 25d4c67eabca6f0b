"""One loader's position, in a form that a checkpoint can hold.

A `Cursor` counts the passes over a loader and the batches of the newest pass. The count alone is not enough
to go on: the order of a pass depends on the random state in which it began, and on state that the loader's
parts keep. So a cursor also saves those, and leaves the way back into a pass to `passes`. It notices when a
saved position no longer fits, because the length of the loader or the number of ranks has changed.
"""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

from preempt._base.log import log
from preempt._base.this_rank import rank_and_size
from preempt._checkpoint.digests import stable_digest
from preempt._data import parts, set_epoch, stored, webdataset_stages
from preempt._data.counted_pass import CountedPass
from preempt._data.loader_adapter import LoaderAdapter
from preempt._data.lookahead_pass import LookaheadPass
from preempt._data.passes import MapPass, Pass, PassContext, UnpatchedMapPass
from preempt._data.rng import State
from preempt._data.source import END
from preempt._data.stream_pass import StreamPass, find_state_holder
from preempt._data.wrapped_pass import WrappedPass
from preempt.errors import ConfigError, PreemptError

Lasting = Callable[[], Iterable[object]]
"""Returns the objects that the script's variables held when its loops began, and still hold."""


def check_loader(loader: object) -> None:
    if isinstance(loader, str | bytes) or not (hasattr(loader, "__iter__") or hasattr(loader, "__getitem__")):
        raise ConfigError(f"cannot take batches from {loader!r:.80}. Pass a DataLoader or another iterable.")


class SavedPass(NamedTuple):
    """What a cursor's state says of its newest pass. The order of the fields is stored."""

    batches: int | None
    samples: int | None
    ranks: int
    passes: int
    position: int | None
    """None if the pass is over."""

    @classmethod
    def of(cls, state: State) -> SavedPass:
        saved = stored.decode(stored.CURSOR, state)
        size, position = saved["size"], None if saved["open_pass"] is None else saved["position"]
        return cls(size["batches"], size["samples"], size["ranks"], saved["passes"], position)


class Cursor:
    """Iterates over one loader, says where it stands, and goes on from there in another process.

    It needs no `Progress`. A framework's callback uses it so:

        cursor = Cursor(loader, prefetched=True)  # True if the framework may fetch a batch ahead
        cursor.load_state_dict(saved)             # on resume, before the first pass
        batches = cursor.open(epoch)              # in the wrapper's `__iter__`; starts at `cursor.position`
        saved = cursor.state_dict(consumed=k)     # after k batches of this pass, the skipped ones included
        saved = cursor.state_dict(between=True)   # or: this pass is over, and the next `open` begins anew
        cursor.close()                            # ends the workers

    `open` goes on with a pass that was loaded as unfinished (`cursor.resuming`), even if no batch of it is
    left; otherwise it begins a new one, which draws from the global generators what the bare loader would.
    Going on draws nothing, so the caller may restore those (`rng.restore`) before or after `open`.

    With `exact=False` the loader is only iterated, and a pass is resumed by reading it again. Without
    `lasting`, all its parts are taken to last from one epoch to the next.
    """

    def __init__(
        self,
        loader: Any,
        *,
        name: str = "train",
        prefetched: bool = False,
        exact: bool = True,
        lasting: Lasting | None = None,
    ) -> None:
        check_loader(loader)
        self.name, self._prefetched, self._exact = name, prefetched, exact
        self._lasting, self._may_refuse = lasting, name.startswith("train")
        self._looks_inside = True  # Not in a run that an earlier release began, which has other seeds.
        self._inner: Cursor | None = None  # That of a `DataLoader` inside a wrapper.
        self.position = 0  # Batches of the newest pass that were handed out or skipped.
        self.passes = 0  # Passes begun, over all attempts.
        self.is_open = False
        self._epoch = 0
        self._had_workers = False  # Whether persistent workers had been started before the newest pass.
        self._pass: Pass | None = None
        self._draw: Callable[[], Any] = _no_batch
        self._loaded: State | None = None  # A loaded state, until the next pass begins.
        self._next_stream_state: Any = None
        self._log_once = functools.partial(_log_once, name, set())
        self._initial_digests: dict[str, int] = {}  # Of the loader's own state, in the first attempt.
        self._carried: dict[str, int] = {}  # The digests of what a load between two epochs has replaced.
        self._withheld_in = 0  # The epoch that followed that load.
        self._bind(loader)

    def rebind(self, loader: Any) -> None:
        """Go on with a loader that was built anew."""
        self.close()
        self._bind(loader)

    def _bind(self, loader: Any) -> None:
        self.loader = loader
        self._ranks = rank_and_size()[1]  # The final save may come after the process group is destroyed.
        self._adapter = adapter = LoaderAdapter(loader, exact=self._exact, looks_inside=self._looks_inside)
        self._owned = owned = adapter.find_owned_state()
        is_lasting = functools.partial(_is_lasting, self._lasting)
        self._context = PassContext(
            self.name, adapter, owned, rank_and_size()[0], self._prefetched, self._log_once, is_lasting
        )
        self._bind_inner(adapter.inner)
        # `load_state_dict` takes a value that has its initial digest for one that the script did not set.
        # If each new loader starts with the same value, the script does set it, so we forget that digest.
        fresh = owned.initial_digests
        kept = {path: digest for path, digest in self._initial_digests.items() if fresh.get(path) != digest}
        self._initial_digests = kept if self.passes else fresh
        self._pass = self._loaded = None
        self._withheld: set[str] = set()  # What a load between two epochs has left as it was built.
        self._is_checked = False

    def _check(self) -> None:
        """Before a loader's first pass: refuse, or else name, what will keep it from resuming exactly."""
        adapter, self._is_checked = self._adapter, True
        if not adapter.is_in_order and adapter.patched:
            self._log_once(logging.INFO, "in_order=False is ignored, since that order could not be resumed")
        elif not adapter.is_in_order:
            self._warn_on_rank_0(
                "with in_order=False its order depends on timing, so a resumed run may repeat or miss a few "
                "batches. Set in_order=True."
            )
        if type(self.loader) in (list, tuple, range):
            return
        unseeded = webdataset_stages.find_unseeded(adapter.stream)
        if unseeded and self._may_refuse and self._exact and not self.passes:
            raise ConfigError(f"loader {self.name!r}: {unseeded} To accept that instead, set exact=False.")
        if unseeded:
            self._warn_on_rank_0(unseeded)
        if webdataset_stages.may_shuffle_uncounted(adapter.stream):
            self._warn_on_rank_0(
                "its WebDataset may repeat inside persistent workers, where nobody counts the shuffles, so "
                "a run that is resumed after its first epoch is not bit-exact. Call with_epoch() on the "
                "WebLoader, or set persistent_workers=False."
            )

    def allow_refusals(self, allowed: bool) -> None:
        """Only a loader that trains is refused, and only in a new run."""
        self._may_refuse = allowed

    def _bind_inner(self, inner: LoaderAdapter | None) -> None:
        if inner is None:
            self._inner = None
        elif self._inner is None:
            # A wrapper may read ahead, so each batch is seeded by its position. A stream cannot be.
            self._inner = Cursor(
                inner.loader, name=self.name, prefetched=not inner.streams, lasting=self._lasting
            )
        elif self._inner.loader is not inner.loader:
            self._inner.rebind(inner.loader)

    def _warn_on_rank_0(self, text: str) -> None:
        if not rank_and_size()[0]:  # The ranks have loaders of one kind.
            self._log_once(logging.WARNING, text)

    def check_rebuilt(self, loader: Any) -> None:
        """Before `rebind`, for a script that resumes between two epochs with the next epoch's loader.

        We then give the new loader the old one's state, since we cannot tell that it is another.
        """
        if self._pass is None:
            return
        new = LoaderAdapter(loader, exact=False)
        if self._adapter.persistent and new.persistent and new.core is not self._adapter.core:
            self._warn_on_rank_0(
                "it is built anew and has persistent workers, so a run that stops between two epochs is not "
                "bit-exact. Build it once, or set persistent_workers=False."
            )
        carried, self._carried = self._carried, {}
        if carried and carried.items() & new.find_owned_state().initial_digests.items():
            self._warn_on_rank_0(
                "it is built anew for each epoch, but the first epoch after the stop took over the state of "
                "the one before, so the run is not bit-exact. Build it once."
            )

    def length(self) -> int | None:
        return self._adapter.length()

    def __len__(self) -> int:
        return len(self.loader)

    def was_resized_since(self, saved: SavedPass) -> bool:
        """Whether it has another length, and not only because the script gives each epoch its own."""
        size = self._size()
        if not saved.batches or not size["batches"] or saved.batches == size["batches"]:
            return False
        if saved.ranks != size["ranks"] or saved.position is not None:
            return True
        # A sampler that sorts by length makes a few batches more or less in each epoch.
        differs_much = abs(size["batches"] - saved.batches) > 0.2 * saved.batches
        return differs_much and saved.samples == size["samples"] and _is_lasting(self._lasting, self.loader)

    @property
    def can_skip(self) -> bool:
        """Whether a pass can be resumed at any batch without loading the earlier ones."""
        return isinstance(self._pass, MapPass)

    def undoer(self) -> Callable[[], None]:
        """A function that puts the global generators and the loader's own state back to what they are now."""
        return functools.partial(self._owned.rewind, self._owned.snapshot())

    @property
    def resuming(self) -> bool:
        """Whether the next `open` goes on with a pass from a checkpoint."""
        return self._loaded is not None and self._loaded["open_pass"] is not None

    def open(self, epoch: int | None = None) -> Iterator[Any]:
        """Begin or go on with a pass.

        `epoch` goes to `set_epoch`, unless the script calls that itself. By default it counts the passes.
        """
        self.begin(epoch)
        return self._batches(self._pass)

    def _batches(self, current: Pass | None) -> Iterator[Any]:
        while self._pass is current and (batch := self.draw()) is not END:
            yield batch

    def begin(self, epoch: int | None = None) -> None:
        """`open`, for a caller that takes the batches from `draw`."""
        self.end()
        if not self._is_checked:
            self._check()
        saved, self._loaded = self._loaded and self._loaded["open_pass"], None
        if saved is None:
            self._epoch = self.passes if epoch is None else epoch
            self.passes += 1
            self.position = 0
        if self._withheld and self._pass is not None and self._epoch > self._withheld_in:
            self._initial_digests |= {path: self._owned.initial_digests[path] for path in self._withheld}
            self._warn_on_rank_0(
                f"{min(self._withheld).replace(':', '.')} started over after the stop, since the data seemed "
                "to be built anew for each epoch, so the run is not bit-exact. Build it above the epochs "
                "loop, with no unused copy."
            )
        self._had_workers = self._adapter.worker_start_state is not None
        with self._adapter.epochs.while_loading():
            self._pass = self._make_pass(saved)
        self._next_stream_state, self.is_open, self._draw = None, True, self._draw_first

    def _make_pass(self, saved: State | None) -> Pass:
        adapter = self._adapter
        previous = None if self._pass is None else self._pass.state_for_replay()
        adapter.begin_pass(self.passes, self._epoch)
        if adapter.epochs.is_left_to_script:
            self._log_once(logging.INFO, "the script sets its epoch, so the guard does not call set_epoch")
        if adapter.persistent and adapter.patched:
            self._restart_workers_if_outdated()
        common = self._context, self.passes, self.position, saved
        if self._inner is not None:
            return WrappedPass(*common, self._inner, self._next_stream_state, self._pass)
        if adapter.counted is not None:
            return CountedPass(*common, self._next_stream_state)
        if adapter.looks_ahead and find_state_holder(adapter) is not None:
            return LookaheadPass(*common, self._next_stream_state, previous)
        if adapter.streams or adapter.custom or not adapter.transparent:
            return StreamPass(*common, self._next_stream_state, previous)
        return MapPass(*common) if adapter.patched else UnpatchedMapPass(*common)

    def _restart_workers_if_outdated(self) -> None:
        """Let the workers see a change that the script has made, since those of a resumed run will see it."""
        changed = self._adapter.find_changed_field()
        if changed is None or self._pass is None or self._adapter.iterator is None:
            return
        self._log_once(logging.INFO, f"{changed} has changed, so its persistent workers are started again")
        self._next_stream_state = self._pass.next_stream_state()
        self._adapter.close()
        # They start from what a checkpoint would hold, which leaves out the counters that the script sets.
        start = self._adapter.worker_start_state
        self._adapter.load_worker_start_state(
            start and {**start, "owned": self._owned.prune([start["owned"]])[0]}
        )

    def draw(self) -> Any:
        """The next batch, or `END`."""
        batch = self._draw()
        if batch is END:
            self.end()
        else:
            self.position += 1
        return batch

    def _draw_first(self) -> Any:
        """A loader whose `__iter__` is a generator begins its pass only now."""
        assert self._pass is not None
        self._draw = self._pass.draw
        with self._adapter.epochs.while_loading():
            return self._draw()

    def end(self) -> None:
        """Give up the rest of the pass."""
        if self.is_open and self._pass is not None:
            self.is_open, self._draw = False, _no_batch
            self._pass.watch_counters()
            self._pass.end()

    def close(self) -> None:
        self.end()
        self._adapter.close()
        if self._inner is not None:
            self._inner.close()

    def state_dict(self, consumed: int | None = None, *, between: bool = False) -> State:
        """A snapshot of the newest pass after `consumed` batches; by default, of where the cursor stands."""
        return stored.encode(stored.CURSOR, self._state(consumed, between))

    def _state(self, consumed: int | None, between: bool) -> State:
        owned = self._owned
        if self._loaded is not None:
            if self.resuming and not between:
                return self._loaded
            current = {
                "owned": owned.prune([owned.capture()])[0],
                "set_epoch_calls": self._adapter.epochs.capture(),
            }
            return {**self._loaded, **current, "open_pass": None}
        position = self.position if consumed is None else consumed
        if not 0 <= position <= self.position:
            raise PreemptError(f"loader {self.name!r} gave {self.position} batches, not consumed={consumed}")
        open_pass, next_stream_state = None, None
        if self._pass is not None and self.is_open:
            self._pass.watch_counters()
        if self._pass is not None and not between and (self.is_open or consumed is not None):
            open_pass = dict(self._pass.state_dict(position))
        elif self._pass is not None:
            next_stream_state = self._pass.next_stream_state()
        # A pass that started the persistent workers starts them again when it is resumed.
        start = self._adapter.worker_start_state if open_pass is None or self._had_workers else None
        snapshots = {key: at for key in ("at_iter", "at_first_item") if (at := (open_pass or {}).get(key))}
        now, *pruned = owned.prune([owned.capture(), *(at["owned"] for at in snapshots.values())])
        for (key, at), part in zip(snapshots.items(), pruned, strict=True):
            open_pass = {**(open_pass or {}), key: {**at, "owned": part}}
        digests = dict(self._initial_digests)
        if between and self._lasting and _is_of_one_epoch({"passes": self.passes, "epoch": self._epoch}):
            for path in owned.built_for_one_epoch(self._lasting()):  # As in `_bind`.
                digests.pop(path, None)
        return {
            "passes": self.passes,
            "epoch": self._epoch,
            "position": position,
            "size": self._size(),
            "open_pass": open_pass,
            "owned": now,
            "initial_digests": digests,
            "worker_start_state": start and {**start, "owned": owned.prune([start["owned"]])[0]},
            "next_stream_state": next_stream_state,
            "set_epoch_calls": self._adapter.epochs.capture(),
            "looks_inside": self._looks_inside,
        }

    def seek(self, epoch: int, position: int) -> None:
        """Have the next `open` go on at a place that a framework has worked out, with no snapshot of it."""
        place = {"epoch": epoch, "passes": epoch + 1, "position": position, "open_pass": {}}
        self.load_state_dict(stored.encode(stored.CURSOR, self._state(None, between=True) | place))

    def _size(self) -> State:
        adapter = self._adapter
        samples = None if adapter.streams or not hasattr(adapter.dataset, "__len__") else len(adapter.dataset)
        return {
            "batches": adapter.length(),
            "samples": samples,
            "ranks": self._ranks,
            "workers": adapter.workers,
        }

    def load_state_dict(
        self,
        state: State,
        *,
        resized: bool = False,
        in_place: bool = True,
        back_since: int = 0,
    ) -> None:
        """Take over a snapshot.

        Args:
            resized: The snapshot is rank 0's, from a job with another number of ranks.
            in_place: The script has only come back to where it stopped. If it has gone on instead, a
                generator that it has seeded anew for the next epoch keeps that seed.
            back_since: When it came back, on the clock of `set_epoch`. Its later calls are for the next pass.
        """
        self.close()
        saved = stored.decode(stored.CURSOR, state)
        self._looks_inside = saved.get("looks_inside", False)
        if self._inner is not None and not self._looks_inside:
            self._bind(self.loader)
        owned = self._owned
        self.passes, self._epoch, self.position = saved["passes"], saved["epoch"], saved["position"]
        old, new, open_pass = saved["size"], self._size(), saved["open_pass"]
        resized = resized or saved.get("resized", False)
        if resized or (old["batches"], old["samples"]) != (new["batches"], new["samples"]):
            if open_pass is not None:
                open_pass = {}
                self.position = _same_fraction(self.position, old, new)
                if not resized:
                    self._log_once(
                        logging.WARNING,
                        f"its length changed from {_text(old)} to {_text(new)}, so the epoch goes on from "
                        f"the same fraction (batch {self.position}), and the run is no longer bit-exact",
                    )
            saved |= {"owned": {}, "initial_digests": owned.initial_digests}
            saved |= {"worker_start_state": None, "next_stream_state": None}
        elif self._adapter.streams and old["workers"] != new["workers"]:
            self._log_once(
                logging.WARNING,
                f"num_workers changed from {old['workers']} to {new['workers']}, which changes a stream's "
                "order, so samples may repeat or be missed in this epoch, and the run is no longer bit-exact",
            )
            saved["next_stream_state"], open_pass = None, open_pass and {}
        self._initial_digests = first = saved["initial_digests"]
        untouched = owned.untouched(first)
        force = in_place or open_pass is not None
        if self._lasting and not force and _is_of_one_epoch(saved):
            # One epoch does not show whether the script builds its data anew for each.
            rebuilt = owned.built_for_one_epoch(self._lasting()) & untouched
            rebuilt |= owned.initial_digests.keys() - first.keys()
            self._withheld = rebuilt & saved["owned"].keys()
            self._withheld_in = self._epoch + 1
            untouched -= self._withheld
            self._initial_digests = {path: first[path] for path in first.keys() - self._withheld}
        taken = {path: value for path, value in saved["owned"].items() if force or path in untouched}
        epochs = self._adapter.epochs
        if open_pass is not None and "set_epoch_calls" not in saved:
            epochs.forget_presets()  # The release that began this pass set every part's epoch itself.
        epochs.load(saved.get("set_epoch_calls", {}), None if force else back_since)
        before = stable_digest(owned.capture())
        owned.load(taken)
        if stable_digest(owned.capture()) != before:
            epochs.repeat_new_calls()
        changed = (path for path, value in taken.items() if stable_digest(value) != first.get(path))
        self._carried = {} if force else {path: first[path] for path in changed}
        self._adapter.load_worker_start_state(saved["worker_start_state"])
        self._next_stream_state = saved["next_stream_state"]
        self._loaded = saved | {
            "open_pass": open_pass,
            "position": self.position,
            "size": new,
            "resized": False,
        }


class Cursors:
    """The cursors of one guard by name, and the saved states of loaders that the script has yet to use."""

    def __init__(self, *, exact: bool, lasting: Lasting | None) -> None:
        self._exact, self._lasting = exact, lasting
        self._cursors: dict[str, Cursor] = {}
        self._saved: dict[str, State] = {}
        self._back_since = 0
        self._undo = contextlib.ExitStack()
        self._undo.enter_context(set_epoch.watching())

    def __getitem__(self, name: str) -> Cursor:
        return self._cursors[name]

    def bind(self, name: str, loader: Any) -> Cursor:
        """The cursor of this name, over `loader`."""
        if name not in self._cursors:
            self._cursors[name] = Cursor(loader, name=name, exact=self._exact, lasting=self._lasting)
            self[name].allow_refusals(name not in self._saved)
        elif self[name].loader is not loader:
            self[name].check_rebuilt(loader)
            self[name].rebind(loader)
        return self[name]

    def restore(self, name: str, loader: Any, *, in_place: bool) -> Cursor:
        """`bind`, and load the saved state if the cursor has not had it yet."""
        cursor = self.bind(name, loader)
        if name in self._saved:
            cursor.load_state_dict(self._saved.pop(name), in_place=in_place, back_since=self._back_since)
        return cursor

    def begin_loops(self) -> None:
        """The script starts its first loop. It may have defined or imported samplers inside the guard."""
        set_epoch.watch_from_now()

    def resume_between_epochs(self) -> None:
        """The script is back between two epochs. Its calls of `set_epoch` from now on are for the next."""
        self._back_since = set_epoch.watch_from_now()

    def keep_for_later(self, name: str) -> None:
        """Have the next `restore` bring the cursor back to where it is now."""
        self._saved[name] = self[name].state_dict()

    def saved_mid_pass(self, name: str) -> bool:
        return (
            name in self._saved and stored.decode(stored.CURSOR, self._saved[name])["open_pass"] is not None
        )

    def state_dict(self, between: Collection[str]) -> dict[str, State]:
        """The loaders in `between` are saved as between two passes."""
        states = {name: cursor.state_dict(between=name in between) for name, cursor in self._cursors.items()}
        return states | self._saved

    def load_state_dict(self, states: dict[str, State]) -> None:
        self._saved = dict(states)
        self._back_since = set_epoch.watch_from_now()

    @staticmethod
    def resized(states: dict[str, State]) -> dict[str, State]:
        """`states`, marked as coming from a job with another number of ranks."""
        return {
            name: state | stored.encode(stored.CURSOR, {"resized": True}) for name, state in states.items()
        }

    def close(self) -> None:
        # Let go of the loaders too. Torch takes 5 s to end persistent workers from the garbage collector.
        with self._undo as undo:
            while self._cursors:
                undo.callback(self._cursors.popitem()[1].close)


def _is_lasting(lasting: Lasting | None, value: object) -> bool:
    return lasting is None or id(value) in parts.reachable_from(lasting())


def _no_batch() -> Any:
    return END


def _is_of_one_epoch(state: State) -> bool:
    return bool(state["passes"] == 1 or state["epoch"] == 0)


def _log_once(name: str, logged: set[str], level: int, text: str) -> None:
    if text not in logged and (level > logging.INFO or not rank_and_size()[0]):
        logged.add(text)
        log.log(level, "loader %r: %s", name, text)


def _same_fraction(position: int, old: State, new: State) -> int:
    if old["batches"] and new["batches"] is not None:
        return int(min(position * new["batches"] // old["batches"], new["batches"]))
    return int(position * old["ranks"] // new["ranks"])


def _text(size: State) -> str:
    return f"{size['batches']} batches" + (
        "" if size["samples"] is None else f" of {size['samples']} samples"
    )
