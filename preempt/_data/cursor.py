"""One loader's position, in a form that a checkpoint can hold.

A pass is one iteration over a loader, which is usually one epoch. A `Cursor` counts the passes, and the
batches of the newest pass. These counts alone are not enough to go on after a stop. The order of a pass also
depends on the random state in which the pass began, and on state that the loader's sampler and dataset keep
for themselves (see `owned`). So a cursor saves those too.

For each pass the cursor makes a `Pass` of the class that suits the loader, and that object finds the way back
into the middle of the pass. The cursor itself notices if a saved position no longer fits, because the length
of the loader or the number of ranks has changed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from preempt._base.this_rank import rank_and_size
from preempt._checkpoint.encoding.digests import stable_digest
from preempt._data import stored
from preempt._data.loaders import parts
from preempt._data.loaders.loader_adapter import LoaderAdapter
from preempt._data.loaders.loader_checks import LoaderLog, check_loader, check_order
from preempt._data.passes.base_pass import Pass, PassContext, PassStart
from preempt._data.passes.counted_pass import CountedPass
from preempt._data.passes.lookahead_pass import LookaheadPass
from preempt._data.passes.map_pass import MapPass, UnpatchedMapPass
from preempt._data.passes.source import END
from preempt._data.passes.stream_pass import StreamPass, find_state_holder
from preempt._data.passes.wrapped_pass import WrappedPass
from preempt._data.rng import State
from preempt.errors import PreemptError

LastingObjects = Callable[[], Iterable[object]]
"""A function that returns the objects that the script held when its loops began, and that it still holds.

A sampler or dataset that none of these objects leads to was built for one epoch only.
"""

# A sampler that sorts by length makes a few batches more or less in each epoch. Up to this fraction, we do
# not take such a difference for a new batch size.
_USUAL_CHANGE_OF_LENGTH = 0.2


class SavedPass(NamedTuple):
    """What a cursor's saved state says about its newest pass. Checkpoints hold the fields in this order."""

    batches: int | None
    """The length of the loader, if it has one."""
    samples: int | None
    """The length of its dataset, if that is map-style."""
    ranks: int
    passes: int
    """How many passes had begun."""
    position: int | None
    """The batches that were done in the newest pass, or None if that pass was over."""

    @classmethod
    def of(cls, state: State) -> SavedPass:
        """Read these facts from the result of `Cursor.state_dict`."""
        saved = stored.decode(stored.CURSOR, state)
        size = saved["size"]
        position = None if saved["open_pass"] is None else saved["position"]
        return cls(size["batches"], size["samples"], size["ranks"], saved["passes"], position)


class Cursor:
    """Iterates over one loader, says where it stands, and can go on from there in another process.

    It needs no `Progress`. The adapter for a framework uses it like this:

        cursor = Cursor(loader, prefetched=True)
        cursor.load_state_dict(saved)             # on resume, before the first pass
        batches = cursor.open(epoch)              # in the wrapper's `__iter__`; starts at `cursor.position`
        saved = cursor.state_dict(consumed=k)     # after k batches of this pass, the skipped ones included
        saved = cursor.state_dict(between=True)   # or: this pass is over, and the next `open` begins anew
        cursor.close()                            # ends the workers

    If the loaded state is from the middle of a pass, `open` goes on with that pass, even if no batch of it is
    left. That draws no random numbers, so the caller may call `rng.restore` before or after `open`. Otherwise
    `open` begins a new pass, and draws from the global generators what the bare loader would draw.

    Args:
        loader: A `DataLoader`, or any other iterable.
        name: The loader's name in messages.
        prefetched: The caller may fetch a batch before it has trained on the previous one.
        exact: If this is false, the loader is only iterated, and a pass is resumed by reading it again.
        lasting: Tells which objects the script keeps. Without it, we assume that it keeps all of them.

    Attributes:
        position: The batches of the newest pass that were handed out or skipped.
        passes: The passes that have begun, over all attempts.
        is_open: Whether the newest pass has begun and has not ended yet.
    """

    def __init__(
        self,
        loader: Any,
        *,
        name: str = "train",
        prefetched: bool = False,
        exact: bool = True,
        lasting: LastingObjects | None = None,
    ) -> None:
        check_loader(loader)
        self.name = name
        self.position = 0
        self.passes = 0
        self.is_open = False
        self._prefetched = prefetched
        self._exact = exact
        self._lasting = lasting
        self._log = LoaderLog(name)
        self._may_refuse = name.startswith("train")
        # Whether we look for a `DataLoader` inside a wrapper. That changes the seeds, so it is false in a
        # run that was begun by a release which did not look.
        self._looks_inside = True
        self._inner: Cursor | None = None  # The cursor of such a `DataLoader`.

        self._epoch = 0  # The value for `set_epoch` in the newest pass.
        self._had_workers = False  # Whether persistent workers had been started before the newest pass.
        self._pass: Pass | None = None
        self._draw: Callable[[], Any] = _no_batch  # What `draw` calls, so that it need not test anything.
        self._loaded: State | None = None  # A loaded state, until the next pass begins.
        self._next_stream_state: Any = None  # The state in which a stream is to begin its next pass.

        # By path: a digest of each piece of the loader's own state, as it was built in the first attempt.
        self._initial_digests: dict[str, int] = {}
        # The same digests for those pieces that a load between two epochs has replaced with saved values.
        self._replaced_digests: dict[str, int] = {}
        # The paths that such a load has left as they were built, and the epoch that came next.
        self._withheld: set[str] = set()
        self._withheld_in_epoch = 0
        self._bind(loader)

    # The loader.

    def rebind(self, loader: Any) -> None:
        """Go on with a loader that the script has built anew."""
        self.close()
        self._bind(loader)

    def _bind(self, loader: Any) -> None:
        self.loader = loader
        # We ask now, since the final save may come after the script has destroyed the process group.
        rank, self._ranks = rank_and_size()
        self._adapter = LoaderAdapter(loader, exact=self._exact, looks_inside=self._looks_inside)
        self._owned = self._adapter.find_owned_state()
        is_lasting = functools.partial(_is_lasting, self._lasting)
        self._context = PassContext(
            self.name, self._adapter, self._owned, rank, self._prefetched, self._log, is_lasting
        )
        self._bind_inner(self._adapter.inner)

        new_digests = self._owned.initial_digests
        if self.passes == 0:
            self._initial_digests = new_digests
        else:
            # `load_state_dict` assumes that the script has not set a value which has its initial digest. But
            # if each new loader starts with that same value, the script does set it. So we forget the digest.
            self._initial_digests = {
                path: digest
                for path, digest in self._initial_digests.items()
                if new_digests.get(path) != digest
            }
        self._pass = None
        self._loaded = None
        self._withheld = set()
        self._is_checked = False

    def _bind_inner(self, inner: LoaderAdapter | None) -> None:
        """Give the `DataLoader` inside a wrapper a cursor of its own."""
        if inner is None:
            self._inner = None
        elif self._inner is None:
            # A wrapper may read ahead, so each batch is seeded by its position. A stream's batches cannot be.
            prefetched = not inner.is_stream
            self._inner = Cursor(inner.loader, name=self.name, prefetched=prefetched, lasting=self._lasting)
        elif self._inner.loader is not inner.loader:
            self._inner.rebind(inner.loader)

    def allow_refusals(self, allowed: bool) -> None:
        """Say whether a loader that cannot be exact may be refused. That is only for training a new run."""
        self._may_refuse = allowed

    def check_rebuilt(self, loader: Any) -> None:
        """Warn if building the loader anew keeps a stop between two epochs from being exact.

        Call this before `rebind`. A script that resumes between two epochs shows us only the next epoch's
        loader. We cannot tell that it is another one, so we give it the state of the old one.
        """
        if self._pass is None:
            return
        old = self._adapter
        new = LoaderAdapter(loader, exact=False)
        both_are_persistent = old.has_persistent_workers and new.has_persistent_workers
        if both_are_persistent and new.dataloader is not old.dataloader:
            self._log.warning_on_rank_0(
                "it is built anew and has persistent workers, so a run that stops between two epochs is not "
                "bit-exact. Build it once, or set persistent_workers=False."
            )
        replaced = self._replaced_digests
        self._replaced_digests = {}
        # If the new loader starts with a value that our load has replaced, every epoch should start with it.
        if replaced and replaced.items() & new.find_owned_state().initial_digests.items():
            self._log.warning_on_rank_0(
                "it is built anew for each epoch, but the first epoch after the stop took over the state of "
                "the one before, so the run is not bit-exact. Build it once."
            )

    def length(self) -> int | None:
        """Return the number of batches in a pass, or None if the loader has no length."""
        return self._adapter.length()

    def __len__(self) -> int:
        return len(self.loader)

    def _size(self) -> State:
        """Return the numbers that must stay the same for a saved position to fit."""
        adapter = self._adapter
        has_samples = not adapter.is_stream and hasattr(adapter.dataset, "__len__")
        samples = len(adapter.dataset) if has_samples else None
        return {
            "batches": adapter.length(),
            "samples": samples,
            "ranks": self._ranks,
            "workers": adapter.workers,
        }

    def was_resized_since(self, saved: SavedPass) -> bool:
        """Return whether the loader has another length now, and not only because each epoch has its own."""
        size = self._size()
        if not saved.batches or not size["batches"]:
            return False  # We cannot tell.
        if saved.batches == size["batches"]:
            return False
        is_same_pass = saved.position is not None
        if is_same_pass or saved.ranks != size["ranks"]:
            return True
        differs_much = abs(size["batches"] - saved.batches) > _USUAL_CHANGE_OF_LENGTH * saved.batches
        has_same_data = saved.samples == size["samples"]
        return differs_much and has_same_data and _is_lasting(self._lasting, self.loader)

    @property
    def can_skip(self) -> bool:
        """Whether the newest pass can be resumed at any batch, without loading the earlier ones."""
        return isinstance(self._pass, MapPass)

    def undoer(self) -> Callable[[], None]:
        """Return a function that resets the global generators and the loader's own state to their present."""
        return functools.partial(self._owned.rewind, self._owned.snapshot())

    # Passes.

    @property
    def resuming(self) -> bool:
        """Whether the next `open` goes on with a pass from a checkpoint."""
        return self._loaded is not None and self._loaded["open_pass"] is not None

    def open(self, epoch: int | None = None) -> Iterator[Any]:
        """Begin a pass or go on with the loaded one, and return an iterator over its batches.

        `epoch` goes to `set_epoch`, unless the script calls that itself. By default it counts the passes.
        """
        self.begin(epoch)
        return self._batches(self._pass)

    def _batches(self, current: Pass | None) -> Iterator[Any]:
        """Yield the batches of the `current` pass, until that ends or another pass begins."""
        while self._pass is current and (batch := self.draw()) is not END:
            yield batch

    def begin(self, epoch: int | None = None) -> None:
        """Do what `open` does, for a caller that takes the batches from `draw`."""
        self.end()
        if not self._is_checked:
            self._is_checked = True
            may_refuse = self._may_refuse and self._exact and self.passes == 0
            check_order(self._adapter, self._log, may_refuse=may_refuse)

        saved_pass = None if self._loaded is None else self._loaded["open_pass"]
        self._loaded = None
        if saved_pass is None:
            self._epoch = self.passes if epoch is None else epoch
            self.passes += 1
            self.position = 0
        self._warn_if_withheld_wrongly()
        self._had_workers = self._adapter.worker_start_state is not None
        with self._adapter.epochs.while_loading():
            self._pass = self._make_pass(saved_pass)
        self._next_stream_state = None
        self.is_open = True
        self._draw = self._draw_first

    def _warn_if_withheld_wrongly(self) -> None:
        """Warn if data that seemed to be built for one epoch is used in a further one. See `_withhold`."""
        is_used_again = self._pass is not None and self._epoch > self._withheld_in_epoch
        if not (self._withheld and is_used_again):
            return
        self._initial_digests |= {path: self._owned.initial_digests[path] for path in self._withheld}
        self._log.warning_on_rank_0(
            f"{parts.readable(min(self._withheld))} started over after the stop, since the data seemed to be "
            "built anew for each epoch, so the run is not bit-exact. Build it above the epochs loop, with no "
            "unused copy."
        )

    def _make_pass(self, saved_pass: State | None) -> Pass:
        """Set the loader's epoch, and make a pass of the class that suits the loader."""
        adapter = self._adapter
        replay_state = None if self._pass is None else self._pass.state_for_replay()
        adapter.begin_pass(self.passes, self._epoch)
        if adapter.epochs.is_left_to_script:
            self._log.info("the script sets its epoch, so the guard does not call set_epoch")
        if adapter.has_persistent_workers and adapter.is_patched:
            self._restart_workers_if_outdated()

        context = self._context
        start = PassStart(self.passes, self.position, saved_pass)
        if self._inner is not None:
            return WrappedPass(context, start, self._inner, self._next_stream_state, self._pass)
        if adapter.counted is not None:
            return CountedPass(context, start, self._next_stream_state)
        if adapter.looks_ahead and find_state_holder(adapter) is not None:
            return LookaheadPass(context, start, self._next_stream_state, replay_state)
        if adapter.is_stream or adapter.has_own_iter or not adapter.passes_each_batch_on:
            return StreamPass(context, start, self._next_stream_state, replay_state)
        if adapter.is_patched:
            return MapPass(context, start)
        return UnpatchedMapPass(context, start)

    def _restart_workers_if_outdated(self) -> None:
        """End the persistent workers if the script has changed an attribute of the dataset.

        They keep their copy of the dataset, so they would not see the change. But the new workers of a
        resumed run would see it, and the two runs would differ.
        """
        adapter = self._adapter
        changed = adapter.find_changed_field()
        if changed is None:
            return
        if self._pass is None or adapter.iterator is None:
            return  # No workers are running yet.
        self._log.info(f"{changed} has changed, so its persistent workers are started again")
        self._next_stream_state = self._pass.next_stream_state()
        adapter.close()
        # They start from what a checkpoint would hold, which leaves out the counters that the script sets.
        adapter.load_worker_start_state(self._worker_start_state_to_save())

    def draw(self) -> Any:
        """Return the next batch, or `END`. This runs for every batch."""
        batch = self._draw()
        if batch is END:
            self.end()
        else:
            self.position += 1
        return batch

    def _draw_first(self) -> Any:
        """Draw the first batch. A loader whose `__iter__` is a generator begins its pass only now."""
        assert self._pass is not None
        self._draw = self._pass.draw
        with self._adapter.epochs.while_loading():
            return self._draw()

    def end(self) -> None:
        """Give up the rest of the pass. Persistent workers live on."""
        if self.is_open and self._pass is not None:
            self.is_open = False
            self._draw = _no_batch
            self._pass.note_changed_counters()
            self._pass.end()

    def close(self) -> None:
        """Give up the rest of the pass, and end all workers."""
        self.end()
        self._adapter.close()
        if self._inner is not None:
            self._inner.close()

    # Saving.

    def state_dict(self, consumed: int | None = None, *, between: bool = False) -> State:
        """Return the state from which `load_state_dict` goes on.

        Args:
            consumed: The batches of the newest pass that count as done. By default all that were handed out.
            between: The newest pass counts as over, so the next `open` will begin a new one.
        """
        return stored.encode(stored.CURSOR, self._state(consumed, between=between))

    def _state(self, consumed: int | None, *, between: bool) -> State:
        """Return the state under the names on the left side of `stored.CURSOR`."""
        if self._loaded is not None:
            return self._state_before_first_pass(self._loaded, between=between)
        position = self.position if consumed is None else consumed
        if not 0 <= position <= self.position:
            raise PreemptError(f"loader {self.name!r} gave {self.position} batches, not consumed={consumed}")

        open_pass = None
        next_stream_state = None
        if self._pass is not None:
            if self.is_open:
                self._pass.note_changed_counters()
            # With `consumed`, the caller wants to go on in the newest pass even if that has been ended.
            goes_on_in_pass = self.is_open or consumed is not None
            if goes_on_in_pass and not between:
                open_pass = dict(self._pass.state_dict(position))
            else:
                next_stream_state = self._pass.next_stream_state()
        owned_now = self._capture_and_prune(open_pass or {})
        # A pass that has started the persistent workers starts them again when it is resumed.
        restarts_workers = open_pass is not None and not self._had_workers
        return {
            "passes": self.passes,
            "epoch": self._epoch,
            "position": position,
            "size": self._size(),
            "open_pass": open_pass,
            "owned": owned_now,
            "initial_digests": self._initial_digests_to_save(between=between),
            "worker_start_state": None if restarts_workers else self._worker_start_state_to_save(),
            "next_stream_state": next_stream_state,
            "set_epoch_calls": self._adapter.epochs.capture(),
            "looks_inside": self._looks_inside,
        }

    def _state_before_first_pass(self, loaded: State, *, between: bool) -> State:
        """Return the state of a cursor that has been loaded, and has not begun a pass since."""
        if self.resuming and not between:
            return loaded
        return {
            **loaded,
            "owned": self._capture_and_prune({}),
            "set_epoch_calls": self._adapter.epochs.capture(),
            "open_pass": None,
        }

    def _capture_and_prune(self, open_pass: State) -> State:
        """Return the loader's present own state, and prune the snapshots in `open_pass` together with it.

        A value may be left out only if it is unchanged in all of them, so they cannot be pruned one by one.
        """
        keys = [key for key in ("at_iter", "at_first_item") if open_pass.get(key)]
        earlier_states = [open_pass[key]["owned"] for key in keys]
        now, *pruned_states = self._owned.prune([self._owned.capture(), *earlier_states])
        for key, pruned in zip(keys, pruned_states, strict=True):
            open_pass[key] = {**open_pass[key], "owned": pruned}
        return now

    def _worker_start_state_to_save(self) -> State | None:
        start = self._adapter.worker_start_state
        return None if start is None else self._owned.prune_snapshot(start)

    def _initial_digests_to_save(self, *, between: bool) -> dict[str, int]:
        digests = dict(self._initial_digests)
        if not between or self._lasting is None:
            return digests
        if self._has_seen_only_one_epoch():
            # The next epoch will build these parts anew, so we forget their digests, as `_bind` would then.
            for path in self._owned.built_for_one_epoch(self._lasting()):
                digests.pop(path, None)
        return digests

    def _has_seen_only_one_epoch(self) -> bool:
        """Return whether it is too early to have seen if the script builds its data anew for each epoch."""
        return self.passes == 1 or self._epoch == 0

    # Loading.

    def seek(self, epoch: int, position: int) -> None:
        """Have the next `open` go on at a place that a framework has worked out, and that has no snapshot."""
        place = {"epoch": epoch, "passes": epoch + 1, "position": position, "open_pass": {}}
        self.load_state_dict(stored.encode(stored.CURSOR, self._state(None, between=True) | place))

    def load_state_dict(
        self,
        state: State,
        *,
        resized: bool = False,
        in_place: bool = True,
        back_since: int = 0,
    ) -> None:
        """Take over a saved state. The next `open` goes on from it.

        Args:
            state: A result of `state_dict`.
            resized: The state is rank 0's, from a job with another number of ranks.
            in_place: The script has just come back to where it stopped, so it gets all the saved values. If
                this is false, the script has gone on into the next epoch, and what it has set for that
                epoch stays. For example, it may have seeded a generator anew.
            back_since: When the script came back, on the clock of `set_epoch`. The calls that it has made
                since are for the next pass.
        """
        self.close()
        saved = stored.decode(stored.CURSOR, state)
        self._looks_inside = saved.get("looks_inside", False)
        if self._inner is not None and not self._looks_inside:
            self._bind(self.loader)
        self.passes = saved["passes"]
        self._epoch = saved["epoch"]
        self.position = saved["position"]
        size = self._size()
        self._drop_what_does_not_fit(saved, size, resized=resized or saved.get("resized", False))

        is_mid_pass = saved["open_pass"] is not None
        takes_everything = in_place or is_mid_pass
        owned_values = self._choose_owned_values(saved, takes_everything=takes_everything)
        epochs = self._adapter.epochs
        if is_mid_pass and "set_epoch_calls" not in saved:
            epochs.forget_presets()  # The release that began this pass set the epoch of every part itself.
        epochs.load(saved.get("set_epoch_calls", {}), None if takes_everything else back_since)
        self._load_owned_values(owned_values)
        self._adapter.load_worker_start_state(saved["worker_start_state"])
        self._next_stream_state = saved["next_stream_state"]
        self._loaded = saved | {"position": self.position, "size": size, "resized": False}

    def _drop_what_does_not_fit(self, saved: State, size: State, *, resized: bool) -> None:
        """Change `saved` in place if the loader now has another `size`, and move the position to match.

        An `open_pass` that is an empty dict means that the pass goes on at its position with no snapshot.
        """
        old_size = saved["size"]
        is_mid_pass = saved["open_pass"] is not None
        has_other_length = old_size["batches"] != size["batches"] or old_size["samples"] != size["samples"]
        if resized or has_other_length:
            saved["owned"] = {}
            saved["initial_digests"] = self._owned.initial_digests
            saved["worker_start_state"] = None
            if is_mid_pass:
                self.position = _same_fraction(self.position, old_size, size)
            if is_mid_pass and not resized:  # A new number of ranks has its own warning.
                self._log.warning(
                    f"its length changed from {_describe_size(old_size)} to {_describe_size(size)}, so the "
                    f"epoch goes on from the same fraction (batch {self.position}), and the run is no longer "
                    "bit-exact"
                )
        elif self._adapter.is_stream and old_size["workers"] != size["workers"]:
            self._log.warning(
                f"num_workers changed from {old_size['workers']} to {size['workers']}, which changes a "
                "stream's order, so samples may repeat or be missed in this epoch, and the run is no longer "
                "bit-exact"
            )
        else:
            return
        saved["next_stream_state"] = None
        if is_mid_pass:
            saved["open_pass"] = {}

    def _choose_owned_values(self, saved: State, *, takes_everything: bool) -> State:
        """Return those saved values of the loader's own state that are to replace the present ones."""
        first_digests = saved["initial_digests"]
        self._initial_digests = first_digests
        self._replaced_digests = {}
        if takes_everything:
            return dict(saved["owned"])

        # The script has gone on into the next epoch. A value that differs from the one which the first
        # attempt began with was set for this epoch, so it stays.
        untouched = self._owned.untouched(first_digests)
        if self._lasting is not None and self._has_seen_only_one_epoch():
            untouched -= self._withhold(saved, untouched, self._lasting())
        values = {path: value for path, value in saved["owned"].items() if path in untouched}
        for path, value in values.items():
            if stable_digest(value) != first_digests[path]:
                self._replaced_digests[path] = first_digests[path]
        return values

    def _withhold(self, saved: State, untouched: set[str], lasting: Iterable[object]) -> set[str]:
        """Return the paths that keep their values because their parts seem to be built for each epoch.

        One epoch does not show whether the script builds its data anew for each. So we judge by whether the
        script held these parts when its loops began. `_warn_if_withheld_wrongly` checks that guess later.
        """
        first_digests = saved["initial_digests"]
        rebuilt = self._owned.built_for_one_epoch(lasting) & untouched
        rebuilt |= self._owned.initial_digests.keys() - first_digests.keys()
        self._withheld = rebuilt.intersection(saved["owned"])
        self._withheld_in_epoch = self._epoch + 1
        self._initial_digests = {path: first_digests[path] for path in first_digests.keys() - self._withheld}
        return self._withheld

    def _load_owned_values(self, values: State) -> None:
        before = stable_digest(self._owned.capture())
        self._owned.load(values)
        if stable_digest(self._owned.capture()) != before:
            # The saved values may have overwritten what the script's new calls of `set_epoch` have set.
            self._adapter.epochs.repeat_new_calls()


def _is_lasting(lasting: LastingObjects | None, value: object) -> bool:
    """Return whether the script keeps `value` from one epoch to the next."""
    return lasting is None or id(value) in parts.reachable_from(lasting())


def _no_batch() -> Any:
    return END


def _same_fraction(position: int, old_size: State, new_size: State) -> int:
    """Return the position at which a pass of the new size is as far along as the old pass was."""
    old_batches = old_size["batches"]
    new_batches = new_size["batches"]
    if old_batches and new_batches is not None:
        return int(min(position * new_batches // old_batches, new_batches))
    # A stream has no length. We assume that the ranks share it out, and that the batch size is the same.
    return int(position * old_size["ranks"] // new_size["ranks"])


def _describe_size(size: State) -> str:
    if size["samples"] is None:
        return f"{size['batches']} batches"
    return f"{size['batches']} batches of {size['samples']} samples"
