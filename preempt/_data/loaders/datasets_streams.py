"""The streams of Hugging Face `datasets`, whose `state_dict` is not always enough to go on from.

Such a stream is a series of stages, and its state holds their positions. A shuffle stage leaves its buffer
out of the state, so loading that state skips every sample that was in the buffer. We call a stream with such
a stage "lossy". `is_complete` tells whether a loader's state can be trusted, wherever in it the stream's
state lies. A pass that has no complete state is replayed.

Even a complete state needs care, since a stream looks at it only when it begins to iterate. `PatchedStream`
deals with that.

All the private names of `datasets` that we use are in this module, which never imports that package.
"""

from __future__ import annotations

import copy
import re
import sys
from collections.abc import Iterator
from typing import Any

from torch.utils.data import get_worker_info

from preempt._base import private_names
from preempt._data.loaders import parts

MODULE = "datasets.iterable_dataset"  # The package's name is not enough, since many projects have one too.

# The private attributes of a stream.
_LAST_STAGE = "_ex_iterable"
_LOADED_STATE = "_starting_state_dict"
_PREPARE = "_prepare_ex_iterable_for_iteration"  # The method that applies the loaded state as a pass begins.

_POSITION = "examples_iterable"  # The key of the stages' positions in a stream's state.
_KEYS_OF_A_STREAMS_STATE = (_POSITION, "shard_example_idx")
_NAME_OF_AN_ITERATOR = re.compile(r"(^|_)(it|iter|iterator)$")
# A stage that is not listed counts as lossy. So a new kind of stage may cost time, but never samples.
_STAGES_WITH_COMPLETE_STATE = {
    "ArrowExamplesIterable",
    "CyclingMultiSourcesExamplesIterable",
    "ExamplesIterable",
    "FilteredExamplesIterable",
    "FormattedExamplesIterable",
    "HorizontallyConcatenatedMultiSourcesExamplesIterable",
    "MappedExamplesIterable",
    "RandomlyCyclingMultiSourcesExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "RepeatExamplesIterable",
    "SelectColumnsIterable",
    "SkipExamplesIterable",
    "StepExamplesIterable",
    "TakeExamplesIterable",
    "VerticallyConcatenatedMultiSourcesExamplesIterable",
}


def find(holder: object) -> list[Any]:
    """Return the streams in a dataset or a loader. `holder` may be such a stream itself."""
    if MODULE not in sys.modules:
        return []
    return [part for _, part in parts.walk({"": holder}) if parts.is_from(part, MODULE, "IterableDataset")]


def is_complete(state: Any, streams: list[Any]) -> bool:
    """Return whether a loader with these `streams` can go on from `state` without losing samples."""
    if not _has_a_streams_state(state):
        return True  # The dataset keeps its position in a way of its own, and we trust that.
    if not streams:
        return False  # The state is from a stream that we cannot see, and that may be lossy.
    return not any(is_lossy(stream) for stream in streams)


def is_lossy(stream: Any) -> bool:
    """Return whether the stream's state may leave out samples that it has read but not handed out."""
    if not _has_private_names(stream):
        return True
    stages = _stages(getattr(stream, _LAST_STAGE))
    return any(type(stage).__name__ not in _STAGES_WITH_COMPLETE_STATE for stage in stages)


def continues_across_passes(holder: object) -> bool:
    """Return whether `holder` may read on in its streams from one pass to the next, and none is lossy."""
    return keeps_an_iterator(holder) and not any(is_lossy(stream) for stream in find(holder))


def keeps_an_iterator(holder: object) -> bool:
    """Return whether an attribute of `holder` is an iterator, or is still None but is named like one."""
    for name, value in parts.attributes(holder).items():
        if isinstance(value, Iterator):
            return True
        if value is None and _NAME_OF_AN_ITERATOR.search(name):
            return True
    return False


def rewound(state: Any) -> Any:
    """Return a copy of `state` in which every stream is at its start, as for a new pass."""
    if type(state) is dict:
        return {key: {} if key == _POSITION else rewound(value) for key, value in state.items()}
    if type(state) in (list, tuple):
        return type(state)(rewound(item) for item in state)
    return state


def _has_private_names(stream: Any) -> bool:
    return not private_names.missing(stream, (_LAST_STAGE, _LOADED_STATE, _PREPARE))


def _stages(stage: Any) -> Iterator[Any]:
    """Yield this stage, and all the stages that it reads from."""
    yield stage
    sources = [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", ())
    for source in sources:
        yield from _stages(source)


def _has_a_streams_state(state: Any) -> bool:
    """Return whether the state of a stream lies anywhere inside `state`."""
    if isinstance(state, dict):
        if any(key in state for key in _KEYS_OF_A_STREAMS_STATE):
            return True
        return any(_has_a_streams_state(value) for value in state.values())
    if isinstance(state, list | tuple):
        return any(_has_a_streams_state(item) for item in state)
    if isinstance(state, str | bytes):  # Some loaders hand their state over pickled, or as JSON.
        text = state if isinstance(state, bytes) else state.encode(errors="replace")
        return any(key.encode() in text for key in _KEYS_OF_A_STREAMS_STATE)
    return False


def patch(holder: object) -> list[PatchedStream]:
    """Patch each stream in a dataset or a loader, unless it is patched already or lacks the private names."""
    streams = [
        stream for stream in find(holder) if _PREPARE not in vars(stream) and _has_private_names(stream)
    ]
    return [PatchedStream(stream, continues=continues_across_passes(holder)) for stream in streams]


class PatchedStream:
    """Makes one stream use a loaded state exactly once, and tell its true position before it has begun.

    A stream that is left alone has three faults for our purpose. It starts from the loaded state again in
    every later pass that has the same epoch. It ignores a state from another epoch. And it reports the
    position of its last pass until it is asked for a sample. So we replace two of its methods until `close`.

    Args:
        stream: An `IterableDataset` of the package `datasets`.
        continues: The dataset around it may read on in it from one pass to the next.
    """

    def __init__(self, stream: Any, *, continues: bool) -> None:
        self._stream = stream
        self._continues = continues
        self._used_state: Any = None  # The loaded state from which the stream last began to iterate.
        self._has_begun = continues  # Whether the stream's own position belongs to this pass.
        self._is_resumed = False  # Whether this pass goes on from a loaded state.
        self._gives_nothing_next = False
        vars(stream).update({"state_dict": self.state_dict, _PREPARE: self.prepare})

    def begin_pass(self, *, resumed: bool) -> None:
        """Note that the loader begins a pass. If it is `resumed`, the stream gets a state for it."""
        if self._is_resumed and not self._continues:
            # If the last pass was resumed at its very end, it has not used its state.
            self.drop_loaded_state()
        self._has_begun = self._continues
        self._is_resumed = resumed
        self._gives_nothing_next = False

    def end_at_once(self) -> None:
        """Give no samples the next time, so that the dataset around the stream ends its last pass."""
        self._gives_nothing_next = not self._continues

    @property
    def is_lossy_and_not_begun(self) -> bool:
        """Whether the stream cannot be resumed in its middle, and this pass has not begun it anew."""
        return not self._has_begun and is_lossy(self._stream)

    def drop_loaded_state(self) -> None:
        setattr(self._stream, _LOADED_STATE, None)

    def close(self) -> None:
        """Give the stream its own methods back, and leave no state in it that it has used."""
        self.begin_pass(resumed=False)
        self._drop_state_if_used()
        for name in ("state_dict", _PREPARE):
            vars(self._stream).pop(name, None)

    def _drop_state_if_used(self) -> None:
        if getattr(self._stream, _LOADED_STATE) is self._used_state:
            self.drop_loaded_state()

    # The methods that the stream gets.

    def state_dict(self) -> Any:
        """Return the state from which the stream's next sample comes."""
        stream = self._stream
        loaded = getattr(stream, _LOADED_STATE)
        if loaded and loaded is not self._used_state:
            return copy.deepcopy(loaded)
        if self._has_begun:
            return type(stream).state_dict(stream)
        return {_POSITION: {}, "epoch": stream.epoch}

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        """Build the stages for a new iteration, from the loaded state if the stream has not used that yet."""
        stream = self._stream
        self._drop_state_if_used()
        loaded = getattr(stream, _LOADED_STATE)
        self._used_state = loaded
        self._has_begun = True
        has_position = loaded and loaded.get(_POSITION)
        if self._is_resumed and has_position:
            # The dataset around the stream may count the epochs, and may have set the next one already.
            stream.set_epoch(loaded["epoch"])
        if self._gives_nothing_next:
            stream = stream.take(0)
            self._gives_nothing_next = False

        original = getattr(type(stream), _PREPARE)
        try:
            return original(stream, *args, **kwargs)
        except (LookupError, TypeError):
            is_in_worker = get_worker_info() is not None
            if args or kwargs or not is_in_worker:
                raise
        # A worker loads its state twice: here into the stages of all shards, and later into those of its own
        # shards. A concatenation has more of the former, so the first load has failed. We can do without it.
        loaded = getattr(stream, _LOADED_STATE)
        setattr(stream, _LOADED_STATE, None)
        try:
            return original(stream)
        finally:
            setattr(stream, _LOADED_STATE, loaded)
