"""Streams that do not know their own position, such as those of litdata and of MosaicML's `streaming`.

Such a dataset works out a position from the number of samples that training has used, so its `state_dict`
takes that number as an argument. Either the package's own loader counts the samples and has a plain
`state_dict`, or we count them for torch's `DataLoader`.

That state only leads back into the pass that it was taken in. The order of the next pass comes from a count
of the epochs, which we save beside it. We know these streams by the names below, and import no package.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

from torch.utils.data import IterableDataset

from preempt._base.this_rank import rank_and_size
from preempt._data import parts, plain
from preempt._data.rng import State

_SAMPLES_OF_THIS_RANK = ("num_samples_yielded", "num_workers", "batch_size")  # As in litdata.
_SAMPLES_OF_ALL_RANKS = ("num_samples", "from_beginning")  # As in MosaicML's streaming.
_EPOCH_COUNTS = ("current_epoch", "next_epoch")
# litdata's loader moves this on from wherever it stands when it loads a state, so we clear it first.
_WORKERS_TURN = "_worker_idx"


def required_arguments(value: object) -> tuple[str, ...]:
    """The names of the arguments that `value.state_dict()` needs."""
    kind: Any = type(value)
    return _required_arguments(kind)


@functools.lru_cache(maxsize=256)
def _required_arguments(kind: Any) -> tuple[str, ...]:
    for base in kind.__mro__:
        method = vars(base).get("state_dict")
        if not inspect.isfunction(method):
            continue
        parameters = list(inspect.signature(method).parameters.values())[1:]
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        only_passes_them_on = parameters and not named
        if not only_passes_them_on:
            return tuple(each.name for each in named if each.default is each.empty)
    return ()


class CountedStream:
    """Saves and loads the position of a `DataLoader` over such a stream."""

    def __init__(self, loader: Any, *, loader_counts: bool) -> None:
        self._loader, self._dataset = loader, loader.dataset
        self.loader_counts = loader_counts
        self._ranks = rank_and_size()[1]  # The final save may come after the process group is destroyed.

    @property
    def is_single(self) -> bool:
        """Whether the dataset is one stream of a kind that we know, and no mix of several."""
        return required_arguments(self._dataset) in (_SAMPLES_OF_THIS_RANK, _SAMPLES_OF_ALL_RANKS)

    @property
    def has_state(self) -> bool:
        return self.loader_counts or self.is_single

    @property
    def tells_position(self) -> bool:
        # The state of a mix adds up what its workers took from each stream, and cannot share that out again.
        return self.is_single or (self.loader_counts and self._loader.num_workers < 2)

    def state_after(self, batches: int) -> Any:
        """A loader that counts for itself can only tell the state after its newest batch."""
        dataset, samples = self._dataset, batches * (self._loader.batch_size or 1)
        if self.loader_counts:
            state = self._loader.state_dict()
        elif required_arguments(dataset) == _SAMPLES_OF_THIS_RANK:
            # The dataset shares out its samples by its own batch size, which torch's loader does not set.
            state = dataset.state_dict(samples, self._loader.num_workers, getattr(dataset, "batch_size", 1))
        else:
            ranks_with_same_samples = getattr(dataset, "replication", None) or 1
            state = dataset.state_dict(samples * self._ranks // ranks_with_same_samples, True)
        return plain.encode(state)

    def load(self, state: Any) -> None:
        holder = self._loader if self.loader_counts else self._dataset
        if _WORKERS_TURN in vars(holder):
            setattr(holder, _WORKERS_TURN, None)
        if self.loader_counts and "current_epoch" in state and hasattr(self._dataset, "set_epoch"):
            # litdata's dataset ignores this call once it has a state, and would save the wrong epoch.
            self._dataset.set_epoch(state["current_epoch"])
        holder.load_state_dict(plain.decode(state))

    def forget_position(self) -> None:
        """Have the next pass begin anew. litdata keeps a loaded position until a pass is read to its end."""
        if hasattr(self._dataset, "reset_state_dict"):
            self._dataset.reset_state_dict()
            if getattr(self._loader, "restore", False) is True:
                self._loader.restore = False

    def between_passes(self) -> State:
        """What the next pass begins from."""
        counts = {
            (path, name): getattr(part, name)
            for path, part in self._parts().items()
            for name in _EPOCH_COUNTS
            if type(getattr(part, name, None)) is int
        }
        return {"epoch_counts": counts, "loader_state": self.state_after(0) if self.loader_counts else None}

    def load_between_passes(self, state: State) -> None:
        if self.loader_counts and state["loader_state"] is not None:
            self.load(state["loader_state"])  # A mix of several streams may read on in each of them.
        self.forget_position()
        found = self._parts()
        for (path, name), count in state["epoch_counts"].items():
            if path in found:
                setattr(found[path], name, count)

    def _parts(self) -> dict[str, Any]:
        """The loader, the dataset, and the streams that it mixes."""
        found = parts.walk({"dataset": self._dataset})
        return {"loader": self._loader} | {
            path: part for path, part in found if issubclass(type(part), IterableDataset)
        }
