"""One loader's position, in a form that a checkpoint can hold."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from preempt._exact.loader_adapter import LoaderAdapter
from preempt._exact.owned import Owned
from preempt._exact.passes import Indexed, Pass, Setting, Streamed
from preempt._exact.rng import State
from preempt._exact.source import END
from preempt._log import log
from preempt.errors import ConfigError, PreemptError


def world() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    return (
        (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)
    )


def check_loader(loader: object) -> None:
    if isinstance(loader, str | bytes) or not (hasattr(loader, "__iter__") or hasattr(loader, "__getitem__")):
        raise ConfigError(f"cannot take batches from {loader!r:.80}. Pass a DataLoader or another iterable.")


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
    Going on draws nothing, so the caller may restore those (`rng.restore`) before or after `open`. The
    caller also holds `tap.steady_persistent_loaders()` and `signals._workers.shielding()` while it trains.
    """

    def __init__(
        self, loader: Any, *, name: str = "train", prefetched: bool = False, exact: bool = True
    ) -> None:
        check_loader(loader)
        self.name, self._prefetched = name, prefetched
        self.position = 0  # Batches of the newest pass that were handed out or skipped.
        self.passes = 0  # Passes begun, over all attempts.
        self.is_open = False
        self._epoch = 0
        self._born_before = False  # Whether persistent workers were there when the pass began.
        self._pass: Pass | None = None
        self._loaded: State | None = None
        self._carried: Any = None
        self._said: set[str] = set()
        self._tap: LoaderAdapter | None = None
        self._origin: dict[str, int] = {}  # Digests of the loader's own state as we first saw it.
        self.rebind(loader)

    def rebind(self, loader: Any) -> None:
        """Go on with a loader that was built anew."""
        self.close()
        self.loader = loader
        self._tap = tap = LoaderAdapter(loader)
        roots = {"loader": loader}
        if tap.core is not None:
            roots = {"generator": tap.core.generator, "sampler": tap.sampler}
            roots |= {"dataset": tap.dataset, "collate": tap.core.collate_fn}
        elif type(loader) in (list, tuple, range):
            roots = {}
        owned = Owned(roots, tap.sampler, tap.dataset)
        self._setting = Setting(self.name, tap, owned, world()[0], self._prefetched, self._say)
        # What a later loader starts with again is no sign that the script has left it alone.
        again = {path: value for path, value in self._origin.items() if owned.origin.get(path) != value}
        self._origin = again if self.passes else owned.origin
        self._pass = self._loaded = None
        if tap.workers and not getattr(tap.core, "in_order", True):
            self._say(
                logging.WARNING,
                "with in_order=False its order depends on timing, so a resumed run is not bit-exact, and may "
                "repeat or miss a few batches. Set in_order=True.",
            )

    def _say(self, level: int, text: str) -> None:
        if text not in self._said and (level > logging.INFO or not world()[0]):
            self._said.add(text)
            log.log(level, "loader %r: %s", self.name, text)

    def __len__(self) -> int:
        return len(self.loader)

    @property
    def resuming(self) -> bool:
        """Whether the next `open` goes on with a pass from a checkpoint."""
        return self._loaded is not None and self._loaded["pass"] is not None

    def open(self, epoch: int | None = None) -> Iterator[Any]:
        """Begin or go on with a pass. `epoch` goes to `set_epoch`; by default it counts the passes."""
        self.begin(epoch)
        return self._batches(self._pass)

    def _batches(self, current: Pass | None) -> Iterator[Any]:
        while self._pass is current and (batch := self.draw()) is not END:
            yield batch

    def begin(self, epoch: int | None = None) -> None:
        """`open`, for a caller that takes the batches from `draw`."""
        self.end()
        setting, tap = self._setting, self._setting.tap
        saved, self._loaded = self._loaded and self._loaded["pass"], None
        if saved is None:
            self._epoch = self.passes if epoch is None else epoch
            self.passes += 1
            self.position = 0
        self._born_before = tap.birth is not None
        tap.set_epoch(self._epoch)
        if tap.streams or tap.custom or not tap.transparent:
            self._pass = Streamed(setting, self.passes, self.position, saved, self._carried)
        else:
            self._pass = Indexed(setting, self.passes, self.position, saved)
        self._carried, self.is_open = None, True

    def draw(self) -> Any:
        """The next batch, or `END`."""
        if not self.is_open or self._pass is None:
            return END
        batch = self._pass.draw()
        if batch is END:
            self.end()
        else:
            self.position += 1
        return batch

    def end(self) -> None:
        """Give up the rest of the pass."""
        if self.is_open and self._pass is not None:
            self.is_open = False
            self._pass.end()

    def close(self) -> None:
        self.end()
        if self._tap is not None:
            self._tap.close()

    def state_dict(self, consumed: int | None = None, *, between: bool = False) -> State:
        """A snapshot of the newest pass after `consumed` batches; by default, of where the cursor stands."""
        tap, owned = self._setting.tap, self._setting.owned
        if self._loaded is not None:
            state = {**self._loaded, **({"pass": None} if between else {})}
            return {**state, "now": owned.prune([owned.capture()])[0]} if state["pass"] is None else state
        position = self.position if consumed is None else consumed
        if not 0 <= position <= self.position:
            raise PreemptError(f"loader {self.name!r} gave {self.position} batches, not consumed={consumed}")
        inside = None
        if self._pass is not None and not between and (self.is_open or consumed is not None):
            inside = dict(self._pass.state_dict(position))
        birth = tap.birth if inside is None or self._born_before else None
        marks = {key: mark for key in ("opened", "first") if (mark := (inside or {}).get(key))}
        now, *pruned = owned.prune([owned.capture(), *(mark["owned"] for mark in marks.values())])
        for (key, mark), part in zip(marks.items(), pruned, strict=True):
            inside = {**(inside or {}), key: {**mark, "owned": part}}
        return {
            "passes": self.passes,
            "epoch": self._epoch,
            "position": position,
            "size": self._size(),
            "pass": inside,
            "now": now,
            "origin": dict(self._origin),
            "birth": birth and {**birth, "owned": owned.prune([birth["owned"]])[0]},
            "carry": self._pass.carry() if inside is None and self._pass is not None else None,
        }

    def seek(self, epoch: int, position: int) -> None:
        """Have the next `open` go on at a place that a framework has worked out, with no snapshot of it."""
        place = {"epoch": epoch, "passes": epoch + 1, "position": position, "pass": {}}
        self.load_state_dict({**self.state_dict(between=True), **place})

    def _size(self) -> State:
        tap = self._setting.tap
        samples = None if tap.streams or not hasattr(tap.dataset, "__len__") else len(tap.dataset)
        return {"batches": tap.length(), "samples": samples, "ranks": world()[1], "workers": tap.workers}

    def load_state_dict(self, state: State, *, resized: bool = False, in_place: bool = True) -> None:
        """Take over a snapshot.

        Args:
            resized: The snapshot is rank 0's, from a job with another number of ranks.
            in_place: The script has only come back to where it stopped. If it has gone on instead, a
                generator that it has seeded anew for the next epoch keeps that seed.
        """
        self.close()
        tap, owned = self._setting.tap, self._setting.owned
        self.passes, self._epoch, self.position = state["passes"], state["epoch"], state["position"]
        old, new, inside = state["size"], self._size(), state["pass"]
        resized = resized or state.get("resized", False)
        if resized or (old["batches"], old["samples"]) != (new["batches"], new["samples"]):
            if inside is not None:
                inside = {}
                self.position = _same_fraction(self.position, old, new)
                if not resized:
                    self._say(
                        logging.WARNING,
                        f"its length changed from {_text(old)} to {_text(new)}, so the epoch goes on from "
                        f"the same fraction (batch {self.position}), and the run is no longer bit-exact",
                    )
            state = {**state, "now": {}, "birth": None, "carry": None, "origin": owned.origin}
        elif tap.streams and old["workers"] != new["workers"]:
            self._say(
                logging.WARNING,
                f"num_workers changed from {old['workers']} to {new['workers']}, which changes a stream's "
                "order, so samples may repeat or be missed in this epoch, and the run is no longer bit-exact",
            )
            state, inside = {**state, "carry": None}, inside and {}
        self._origin = state["origin"]
        untouched = {path for path, value in owned.origin.items() if self._origin.get(path) == value}
        force = in_place or inside is not None
        owned.restore({path: value for path, value in state["now"].items() if force or path in untouched})
        tap.birth, self._carried = state["birth"], state["carry"]
        self._loaded = {**state, "pass": inside, "position": self.position, "size": new, "resized": False}


def _same_fraction(position: int, old: State, new: State) -> int:
    if old["batches"] and new["batches"] is not None:
        return int(min(position * new["batches"] // old["batches"], new["batches"]))
    return int(position * old["ranks"] // new["ranks"])


def _text(size: State) -> str:
    return f"{size['batches']} batches" + (
        "" if size["samples"] is None else f" of {size['samples']} samples"
    )
