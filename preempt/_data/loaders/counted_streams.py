"""Streams that do not know their own position, such as those of litdata and of MosaicML's `streaming`.

Such a dataset works out its position from the number of samples that training has used, so its `state_dict`
takes that number as an argument. Somebody must therefore count the samples. The package's own loader does
that, and has an ordinary `state_dict`. For torch's `DataLoader`, we count them.

That state only leads back into the pass in which it was taken. The order of the next pass comes from a count
of the epochs, which we save beside it. We recognise these streams by the names below, and import neither
package.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

from torch.utils.data import IterableDataset

from preempt._base.this_rank import rank_and_size
from preempt._data import plain
from preempt._data.loaders import parts
from preempt._data.rng import State

# The arguments of the datasets' `state_dict`. litdata counts the samples of one rank, and MosaicML of all.
_LITDATA_ARGUMENTS = ("num_samples_yielded", "num_workers", "batch_size")
_MOSAICML_ARGUMENTS = ("num_samples", "from_beginning")
_EPOCH_COUNTS = ("current_epoch", "next_epoch")
# When litdata's loader loads a state, it moves this attribute on from wherever it stands. So we clear it
# first.
_NEXT_WORKER = "_worker_idx"


def required_arguments(value: object) -> tuple[str, ...]:
    """Return the names of the arguments that `value.state_dict()` needs."""
    kind: Any = type(value)
    return _required_arguments(kind)


@functools.lru_cache(maxsize=256)
def _required_arguments(kind: Any) -> tuple[str, ...]:
    for base in kind.__mro__:
        method = vars(base).get("state_dict")
        if not inspect.isfunction(method):
            continue
        parameters = list(inspect.signature(method).parameters.values())[1:]  # Without `self`.
        named = [
            parameter
            for parameter in parameters
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]
        if parameters and not named:
            continue  # It takes only `*args` or `**kwargs`, so it passes them on to a base class.
        return tuple(parameter.name for parameter in named if parameter.default is parameter.empty)
    return ()


class CountedStream:
    """Saves and loads the position of a `DataLoader` over such a stream.

    Args:
        loader: The `DataLoader`.
        loader_counts: It is the package's own loader, which counts the samples itself.
    """

    def __init__(self, loader: Any, *, loader_counts: bool) -> None:
        self.loader_counts = loader_counts
        self._loader = loader
        self._dataset = loader.dataset
        # We ask now, since the final save may come after the script has destroyed the process group.
        self._ranks = rank_and_size()[1]

    @property
    def is_single(self) -> bool:
        """Whether the dataset is one stream of a kind that we know, and not a mix of several."""
        return required_arguments(self._dataset) in (_LITDATA_ARGUMENTS, _MOSAICML_ARGUMENTS)

    @property
    def has_state(self) -> bool:
        """Whether we can get any state from the loader or the dataset."""
        return self.loader_counts or self.is_single

    @property
    def tells_position(self) -> bool:
        """Whether that state leads back into the middle of a pass."""
        if self.is_single:
            return True
        # The state of a mix adds up what its workers took from each stream, and cannot share that out again.
        return self.loader_counts and self._loader.num_workers < 2

    def state_after(self, batches: int) -> Any:
        """Return the state after this many batches. A loader that counts knows only its present state."""
        if self.loader_counts:
            return plain.encode(self._loader.state_dict())
        dataset = self._dataset
        samples = batches * (self._loader.batch_size or 1)
        if required_arguments(dataset) == _LITDATA_ARGUMENTS:
            # The dataset shares out its samples by its own batch size, which torch's loader does not set.
            state = dataset.state_dict(samples, self._loader.num_workers, getattr(dataset, "batch_size", 1))
        else:
            ranks_with_same_samples = getattr(dataset, "replication", None) or 1
            state = dataset.state_dict(samples * self._ranks // ranks_with_same_samples, True)
        return plain.encode(state)

    def load(self, state: Any) -> None:
        """Load a result of `state_after`, so that the next pass begins at that position."""
        holder = self._loader if self.loader_counts else self._dataset
        if _NEXT_WORKER in vars(holder):
            setattr(holder, _NEXT_WORKER, None)
        is_of_litdatas_loader = self.loader_counts and "current_epoch" in state
        if is_of_litdatas_loader and hasattr(self._dataset, "set_epoch"):
            # litdata's dataset ignores this call once it has a state, and would then save the wrong epoch.
            self._dataset.set_epoch(state["current_epoch"])
        holder.load_state_dict(plain.decode(state))

    def forget_position(self) -> None:
        """Have the next pass begin anew. litdata keeps a loaded position until a pass is read to its end."""
        if hasattr(self._dataset, "reset_state_dict"):
            self._dataset.reset_state_dict()
            if getattr(self._loader, "restore", False) is True:
                self._loader.restore = False

    def between_passes(self) -> State:
        """Return the state from which the next pass begins."""
        epoch_counts = {}
        for path, part in self._parts().items():
            for name in _EPOCH_COUNTS:
                count = getattr(part, name, None)
                if type(count) is int:
                    epoch_counts[path, name] = count
        loader_state = self.state_after(0) if self.loader_counts else None
        return {"epoch_counts": epoch_counts, "loader_state": loader_state}

    def load_between_passes(self, state: State) -> None:
        """Load a result of `between_passes`."""
        if self.loader_counts and state["loader_state"] is not None:
            self.load(state["loader_state"])  # A mix of several streams may read on in each of them.
        self.forget_position()
        parts_by_path = self._parts()
        for (path, name), count in state["epoch_counts"].items():
            if path in parts_by_path:
                setattr(parts_by_path[path], name, count)

    def _parts(self) -> dict[str, Any]:
        """Return the loader, the dataset, and the streams that the dataset mixes, by path."""
        found = {"loader": self._loader}
        for path, part in parts.walk({"dataset": self._dataset}):
            if issubclass(type(part), IterableDataset):
                found[path] = part
        return found
