"""The streams of Hugging Face `datasets`, whose `state_dict` is not always enough to go on from.

A stream is a chain of stages, and its state is their positions. A shuffle stage leaves its buffer out, so
loading that state skips every sample that was in the buffer. `is_whole` tells such a state from one that can
be trusted, wherever in a loader's state it lies. A pass that has no whole state is replayed.

Even a whole state needs care, since a stream looks at it only as it begins to iterate. See `FollowedStream`.

All private names that we use of `datasets` are here. Nothing here imports it.
"""

from __future__ import annotations

import copy
import re
import sys
from collections.abc import Iterator
from typing import Any

from torch.utils.data import get_worker_info

from preempt._base import private_names
from preempt._data import parts

_STAGES, _START, _PREPARE = "_ex_iterable", "_starting_state_dict", "_prepare_ex_iterable_for_iteration"
MODULE = "datasets.iterable_dataset"  # Not just the package, since many projects have one of that name.
_ITERATOR = re.compile(r"(^|_)(it|iter|iterator)$")
_POSITION = "examples_iterable"
_SIGNS_OF_A_STATE = (_POSITION, "shard_example_idx")
# A stage that is not listed counts as lossy, so that a new one costs time and never samples.
_WHOLE_STAGES = {
    f"{kind}Iterable"
    for kind in (
        *("Examples", "ArrowExamples", "RebatchedArrowExamples", "FormattedExamples", "SelectColumns"),
        *("MappedExamples", "FilteredExamples", "SkipExamples", "TakeExamples", "StepExamples"),
        *("RepeatExamples", "CyclingMultiSourcesExamples", "RandomlyCyclingMultiSourcesExamples"),
        *("VerticallyConcatenatedMultiSourcesExamples", "HorizontallyConcatenatedMultiSourcesExamples"),
    )
}


def find(holder: object) -> list[Any]:
    """The streams in a dataset or a loader, which may be one itself."""
    if MODULE not in sys.modules:
        return []
    found = (part for _, part in parts.walk({"": holder}))
    return [part for part in found if parts.is_from(part, MODULE, "IterableDataset")]


def is_whole(state: Any, streams: list[Any]) -> bool:
    """Whether a loader with these `streams` can go on from `state`.

    A dataset that keeps its position in a way of its own is trusted, whatever streams it reads.
    """
    return not _mentions_a_stream(state) or (bool(streams) and not any(map(is_lossy, streams)))


def is_lossy(stream: Any) -> bool:
    if not _has_private_names(stream):
        return True
    return any(type(stage).__name__ not in _WHOLE_STAGES for stage in _stages(getattr(stream, _STAGES)))


def goes_on(holder: object) -> bool:
    """Whether `holder` may read on in its streams from one pass to the next, and their states are whole."""
    return keeps_an_iterator(holder) and not any(map(is_lossy, find(holder)))


def keeps_an_iterator(holder: object) -> bool:
    return any(
        isinstance(value, Iterator) or (value is None and _ITERATOR.search(name))
        for name, value in parts.attributes(holder).items()
    )


def _has_private_names(stream: Any) -> bool:
    return not private_names.missing(stream, (_STAGES, _START, _PREPARE))


def _stages(stage: Any) -> Iterator[Any]:
    yield stage
    for inner in [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", ()):
        yield from _stages(inner)


def _mentions_a_stream(state: Any) -> bool:
    if isinstance(state, dict):
        return any(sign in state for sign in _SIGNS_OF_A_STATE) or _mentions_a_stream(list(state.values()))
    if isinstance(state, list | tuple):
        return any(map(_mentions_a_stream, state))
    if isinstance(state, str | bytes):  # Some loaders hand their state over pickled, or as JSON.
        text = state if isinstance(state, bytes) else state.encode(errors="replace")
        return any(sign.encode() in text for sign in _SIGNS_OF_A_STATE)
    return False


def rewound(state: Any) -> Any:
    """`state` with every stream in it at its start, for a new pass."""
    if type(state) is dict:
        return {key: {} if key == _POSITION else rewound(value) for key, value in state.items()}
    return type(state)(map(rewound, state)) if type(state) in (list, tuple) else state


class FollowedStream:
    """Has one stream use a loaded state exactly once, and tell its true position before it has begun.

    Left alone, a stream starts from the loaded state again in every later pass that has the same epoch,
    ignores a state of another epoch, and reports its last pass's position until it is asked for a sample.
    """

    def __init__(self, stream: Any, *, goes_on: bool) -> None:
        self._stream, self._goes_on = stream, goes_on
        self._used: Any = None
        self._begun, self._resumed, self._empty = goes_on, False, False
        vars(stream).update({"state_dict": self.state_dict, _PREPARE: self.prepare})

    def begin_pass(self, *, resumed: bool) -> None:
        if self._resumed and not self._goes_on:  # A pass that was resumed at its end has not used its state.
            self.drop_loaded_state()
        self._begun, self._resumed, self._empty = self._goes_on, resumed, False

    def end_at_once(self) -> None:
        """Give no samples the next time, so that the dataset around the stream ends its last pass."""
        self._empty = not self._goes_on

    @property
    def is_left_over(self) -> bool:
        """Whether this pass has not begun the stream, which cannot be resumed in its middle."""
        return not self._begun and is_lossy(self._stream)

    def drop_loaded_state(self) -> None:
        setattr(self._stream, _START, None)

    def close(self) -> None:
        self.begin_pass(resumed=False)
        self._waiting()
        for name in ("state_dict", _PREPARE):
            vars(self._stream).pop(name, None)

    def state_dict(self) -> Any:
        stream = self._stream
        if (start := getattr(stream, _START)) and start is not self._used:
            return copy.deepcopy(start)
        return type(stream).state_dict(stream) if self._begun else {_POSITION: {}, "epoch": stream.epoch}

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        stream, self._used, self._begun = self._stream, self._waiting(), True
        if self._resumed and self._used and self._used.get(_POSITION):
            stream.set_epoch(self._used["epoch"])  # The dataset around the stream may count the epochs.
        if self._empty:
            stream, self._empty = stream.take(0), False
        stock = getattr(type(stream), _PREPARE)
        try:
            return stock(stream, *args, **kwargs)
        except (LookupError, TypeError):
            if args or kwargs or get_worker_info() is None:
                raise
        # A worker loads its state twice: here into the stages of all shards, which a concatenation has more
        # of, and then into those of its own.
        start = getattr(stream, _START)
        setattr(stream, _START, None)
        try:
            return stock(stream)
        finally:
            setattr(stream, _START, start)

    def _waiting(self) -> Any:
        """The loaded state that the stream has yet to use. One that it has used is dropped."""
        if getattr(self._stream, _START) is self._used:
            self.drop_loaded_state()
        return getattr(self._stream, _START)


def follow(holder: object) -> list[FollowedStream]:
    free = [stream for stream in find(holder) if _PREPARE not in vars(stream) and _has_private_names(stream)]
    return [FollowedStream(stream, goes_on=goes_on(holder)) for stream in free]
