"""One pass over a loader, and the three ways back into it: skip indices, load a state, or replay."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import BatchSampler

from preempt._exact import plain, rng, seeds
from preempt._exact.loader_adapter import LoaderAdapter, is_stateful, is_torchdata
from preempt._exact.owned import Owned, is_stock
from preempt._exact.rng import State
from preempt._exact.source import END, Source, jump, read_past

_TORCHDATA = object()


@dataclass(frozen=True)
class Setting:
    """What all passes over one loader share."""

    name: str
    tap: LoaderAdapter
    owned: Owned
    rank: int
    prefetched: bool
    say: Callable[[int, str], None]  # Logs a sentence about this loader, once.


class Pass:
    """Yields a loader's batches from `start` on.

    `saved` is a `state_dict()` from `start`; or empty, to get there without one; or None for a new pass.
    Going back draws nothing from any generator, as seen from outside.
    """

    source: Source

    def __init__(self, setting: Setting, number: int, start: int, saved: State | None) -> None:
        self.setting, self.tap, self.owned = setting, setting.tap, setting.owned
        self.start, self.saved = start, saved
        self.salt = hash((number, setting.rank))

    def draw(self) -> Any:
        """The next batch, or `END`."""
        raise NotImplementedError

    def state_dict(self, position: int) -> State:
        return self.source.state_dict()

    def carry(self) -> Any:
        """What the dataset takes along into the next pass."""
        return None

    def end(self) -> None:
        self.source.end()
        self.source.items = iter(())
        if self.tap.workers and not self.tap.persistent:
            self.tap.close()

    @contextlib.contextmanager
    def opening(self, *, isolate: bool) -> Iterator[None]:
        """Make the source, in the random state in which this pass first began."""
        with contextlib.nullcontext() if self.saved is None else self.owned.fork_rng():
            if self.saved:
                self.owned.rewind(self.saved["opened"])
            self.source = Source(self.owned, isolate=isolate)
            yield

    def differs(self, what: str) -> None:
        self.setting.say(
            logging.WARNING,
            f"{what} than before the stop, so samples may repeat or be missed in this epoch, and the run is "
            "not bit-exact. Draw from the global generators, or from one that it keeps as an attribute.",
        )


class _Grouped:
    """A `BatchSampler`'s iterator that can skip samples without putting them in batches."""

    def __init__(self, sampler: BatchSampler) -> None:
        self._sampler = sampler
        self._samples: Iterator[Any] | None = None

    def __iter__(self) -> _Grouped:
        return self

    def __next__(self) -> list[Any]:
        if self._samples is None:
            self._samples = iter(self._sampler.sampler)
        batch = list(itertools.islice(self._samples, self._sampler.batch_size))
        if len(batch) < (self._sampler.batch_size if self._sampler.drop_last else 1):
            raise StopIteration
        return batch

    def preempt_jump(self, count: int) -> None:
        assert self._samples is not None
        jump(self._samples, count * self._sampler.batch_size)


class _Telling:
    """Our indices with the state of the sampler's iterator, so that `loader.state_dict()` still holds it."""

    def __init__(self, indices: Iterator[Any], stateful: Any) -> None:
        self._indices = indices
        self.state_dict, self.load_state_dict = stateful.state_dict, stateful.load_state_dict

    def __iter__(self) -> _Telling:
        return self

    def __next__(self) -> Any:
        return next(self._indices)


class _Indices:
    """What torch's iterator takes for its sampler."""

    def __init__(self, owner: Indexed) -> None:
        self._owner, self._sampler = owner, owner.tap.sampler
        self._resting = False

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        # torch calls this twice when it starts workers. A sampler that shuffles here must see both calls.
        items = _Grouped(self._sampler) if type(self._sampler) is BatchSampler else iter(self._sampler)
        if self._resting:
            return iter(())
        self._owner.source.items = items
        run = self._run(self._owner)
        return _Telling(run, items) if is_stateful(items) else run

    @staticmethod
    def _run(owner: Indexed) -> Iterator[Any]:
        owner.seek()
        draw, position, to_workers = owner.source.draw, owner.start, owner.tap.workers
        while (index := draw()) is not END:
            yield (index, owner.salt, position) if to_workers else index
            position += 1

    @contextlib.contextmanager
    def rest(self) -> Iterator[None]:
        self._resting = True
        try:
            yield
        finally:
            self._resting = False


class Indexed(Pass):
    """A map-style `DataLoader`: the sampler runs again, and no skipped sample is loaded."""

    def __init__(self, setting: Setting, number: int, start: int, saved: State | None) -> None:
        super().__init__(setting, number, start, saved)
        self._made = self._sought = False
        with self.tap.intercept(self._make):
            self._batches = iter(self.tap.loader)

    def _make(self) -> Any:
        self._made = True
        with self.opening(isolate=not is_stock(self.tap.sampler)):
            indices = _Indices(self)
            field = "sampler" if self.tap.core.batch_sampler is None else "batch_sampler"
            twin = self.tap.twin(**{field: indices}, worker_init_fn=seeds.IndexedWorkerInit(self.tap.core))
            iterator = self.tap.start(twin, self.owned, indices.rest)
            self.seek()
            if not self.tap.workers and (self.setting.prefetched or self.tap.looks_ahead):
                iterator._dataset_fetcher = seeds.SeededFetcher(
                    iterator, self.salt, self.start, self.source.ahead
                )
        return iterator

    def seek(self) -> None:
        if self.saved is not None and not self._sought:
            self._sought = True
            if not self.source.replay(self.saved, self.start, jump):
                self.differs("its sampler gives another order")

    def draw(self) -> Any:
        if self._made:
            return next(self._batches, END)
        with self.tap.intercept(self._make):  # A wrapper's `__iter__` is a generator, and starts only now.
            return next(self._batches, END)

    def state_dict(self, position: int) -> State:
        return super().state_dict(position) if self._made else dict(self.saved or {})

    def end(self) -> None:
        self._batches = iter(())
        if self._made:
            super().end()


class Streamed(Pass):
    """Any other iterable. It resumes through its own state if it has one, and is replayed if not."""

    def __init__(self, setting: Setting, number: int, start: int, saved: State | None, carried: Any) -> None:
        super().__init__(setting, number, start, saved)
        tap = self.tap
        self._keeper = self._find_keeper()
        self._earlier: State | None = None
        self._made = False
        direct = saved is not None and saved.get("own") is not None and self._keeper is not None
        self._state = plain.decode(saved["own"] if saved and direct else carried)
        self._carried = carried is not None and not direct
        self._direct = direct
        listed = type(tap.loader) in (list, tuple, range)
        in_workers = tap.workers and tap.transparent and not tap.custom
        with self.opening(isolate=not (listed or in_workers)), tap.intercept(self._make):
            if self._state is not None and self._keeper is not None and self._keeper is not _TORCHDATA:
                self._keeper.load_state_dict(self._state)
                if self._carried:
                    tap.set_epoch(tap.epoch)  # The state may hold the last one.
            self.source.items = iter(tap.loader)
            if saved and direct:
                self.source.adopt(saved, start)
            elif saved is not None:
                skip = jump if listed else functools.partial(read_past, setting.name, show=not setting.rank)
                if start and not listed:
                    setting.say(logging.INFO, f"replaying {start} batches, as {self._why_replay()}")
                if not self.source.replay(saved, start, skip):
                    self.differs("it gives other batches")

    def _find_keeper(self) -> Any:
        """What holds the position: an object with `state_dict`, torchdata's iterator, or None."""
        tap = self.tap
        if tap.core is None:
            return tap.loader if is_stateful(tap.loader) else None
        if tap.looks_ahead or not tap.streams:
            return None
        if tap.custom:
            return None
        if is_stateful(tap.dataset) and not tap.workers and not is_torchdata(tap.core):
            return tap.dataset
        if not (is_torchdata(tap.core) or is_stateful(tap.dataset)):
            return None
        return None if _stateful_loader() is None else _TORCHDATA

    def _why_replay(self) -> str:
        if not self.saved:
            return "the saved position cannot be used as it is"
        if self.tap.looks_ahead or (self.tap.core is not None and self.tap.custom):
            return f"a {type(self.tap.loader).__name__} does not tell where its dataset stands"
        if self.tap.workers and is_stateful(self.tap.dataset) and self._keeper is None:
            return "its state is in the workers. Install torchdata to resume at once."
        return "it has no saved state. Give the dataset state_dict and load_state_dict to resume at once."

    def _make(self) -> Any:
        self._made = True
        if not (self._direct and self.saved):
            return self._start()
        with self.owned.fork_rng():  # Under a wrapper this runs late, in the midst of the resumed pass.
            rng.restore(self.saved["opened"]["rng"])
            iterator = self._start()
        if self.saved["ran_out"]:  # While it filled a short last batch. Asked for more, it might start over.
            iterator._dataset_fetcher.ended = True
        return iterator

    def _start(self) -> Any:
        tap = self.tap
        if self._keeper is _TORCHDATA:
            return self._make_stateful()
        if not tap.persistent:
            return tap.start(tap.twin(), self.owned)
        # Persistent workers would go on with the generators as the last pass left them.
        twin = tap.twin(worker_init_fn=seeds.WorkerInit(tap.core))
        return tap.start(twin, self.owned, greeting=seeds.ReseedMessage(self.salt))

    def _make_stateful(self) -> Any:
        tap, core = self.tap, self.tap.core
        fields = {"worker_init_fn": seeds.StatefulWorkerInit(core), "next_iter_state": self._state}
        if is_torchdata(core):
            twin = tap.twin(**fields)
        else:
            twin = tap.twin(**fields, snapshot_every_n_steps=1)
            twin.__class__ = _stateful_loader()
        if self._carried and not tap.persistent:
            with self.owned.fork_rng():  # Making an iterator hands the dataset its state.
                twin._get_iterator()
            tap.set_epoch(tap.epoch)
        if self._state is None or self._carried:
            return tap.start(twin, self.owned)
        tap.close()
        tap.birth = tap.birth or ({**self.owned.mark(), "epoch": tap.epoch} if tap.persistent else None)
        with tap.in_first_epoch():
            tap.iterator = twin._get_iterator()
        return tap.iterator

    def draw(self) -> Any:
        if (
            self.setting.prefetched
            and self._keeper is not None
            and self.source.drawn
            and not self.source.ahead
        ):
            self._earlier = self._snapshot()
        if self._made or self.tap.core is None:
            batch = self.source.draw()
        else:
            with self.tap.intercept(self._make):
                batch = self.source.draw()
        if self._carried:
            self._carried = False
            if batch is END:  # The dataset took the state from the end of the last pass for a position.
                self._state = None
                rng.restore(self.source.opened["rng"])
                with self.opening(isolate=self.source.aside is not None), self.tap.intercept(self._make):
                    self.source.items = iter(self.tap.loader)
                    return self.source.draw()
        return batch

    def _own_state(self) -> Any:
        if self._keeper is not _TORCHDATA:
            state = None if self._keeper is None else self._keeper.state_dict()
        elif self.tap.iterator is None or not seeds.holds_position(state := self.tap.iterator.state_dict()):
            return None
        try:
            return plain.encode(state)
        except plain.NotPlain as error:
            self.setting.say(
                logging.WARNING,
                f"its state holds {error}, which a checkpoint cannot, so a resumed run will replay the "
                "epoch. Keep to dicts, lists, arrays, tensors, numbers and strings.",
            )
            return None

    def _snapshot(self) -> State:
        ran_out = getattr(getattr(self.tap.iterator, "_dataset_fetcher", None), "ended", False)
        own = self._own_state() if self.source.drawn else None
        return {**self.source.state_dict(), "own": own, "ran_out": ran_out}

    def state_dict(self, position: int) -> State:
        if self.saved and self.saved.get("own") is not None and position == self.start:
            return self.saved
        if position == self.source.drawn:
            return self._snapshot()
        state, earlier = self.source.state_dict(), self._earlier
        if earlier is None or earlier["own"] is None or position != earlier["drawn"]:
            return state
        aside = state["aside"] and {**state["aside"], "rng": earlier["aside"]["rng"]}
        return {**state, "own": earlier["own"], "ran_out": earlier["ran_out"], "aside": aside}

    def carry(self) -> Any:
        return None if self.tap.workers and not self.tap.persistent else self._own_state()


def _stateful_loader() -> Any:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            from torchdata.stateful_dataloader import StatefulDataLoader  # type: ignore[import-untyped]
    except ImportError:
        return None
    return StatefulDataLoader
