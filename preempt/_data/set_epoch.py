"""Calls `set_epoch` on a loader's parts, unless the script does that itself.

A part's attributes do not show whether the script has called it: the script may pass the same value twice,
and a class may keep the value under any name. The script also makes its first call before it shows us the
loader. So while a guard is open we wrap `set_epoch` in the classes of samplers, datasets and loaders, and
record the newest call for each object. Our own calls, and those that a loader makes on its own parts as a
pass begins, are left out.

The recorded calls are part of the loader's saved state. A resumed script may pass another value, or may not
call again in this epoch, so we repeat the saved call for it.
"""

from __future__ import annotations

import contextlib
import itertools
import re
import types
import weakref
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils import data

from preempt._base.patches import wrapped
from preempt._checkpoint.digests import stable_digest
from preempt._data import parts, plain

Calls = dict[str, Any]
"""By the path of a part: the encoded `(args, kwargs)` of the script's newest call, or None if not plain."""

_DATA_CLASS = re.compile("Sampler|Dataset|Loader")
_REPEATED = -1  # The time of a call that we have repeated from a saved state.


@dataclass
class _EpochRecord:
    """What we know about one object."""

    preset: int | None = None  # An epoch that it had been given before we watched it.
    arguments: Any = None
    called_at: int | None = None  # None if the script has not called it.


_records: dict[int, _EpochRecord] = {}
_clock = itertools.count()
_guards: list[object] = []
_patches = contextlib.ExitStack()
_watched: set[type] = set()
_searched: list[type] = []  # The direct subclasses of `object` so far, which Python lists oldest first.
_data_classes: list[type] = []  # Those of them that may be samplers, datasets or loaders.
_ignored: list[Collection[int] | None] = []  # The ids whose calls are not the script's. None stands for all.


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """Record the script's calls while the block runs."""
    _guards.append(object())
    try:
        watch_from_now()
        yield
    finally:
        _guards.pop()
        if not _guards:
            _patches.close()
            _watched.clear()
            _searched.clear()
            _data_classes.clear()
            for record in _records.values():
                record.called_at = None


def watch_from_now() -> int:
    """Also watch the classes that have been defined in the meantime. Returns the time on the calls' clock."""
    for kind in object.__subclasses__()[len(_searched) :]:
        _searched.append(kind)
        if _DATA_CLASS.search(kind.__name__) or {"set_epoch", "__iter__"} <= vars(kind).keys():
            _data_classes.append(kind)
    pending: list[type] = [data.Sampler, data.Dataset, data.DataLoader, *_data_classes]
    while pending:
        kind = pending.pop()
        _watch(kind)
        pending += type.__subclasses__(kind)
    return next(_clock)


def _watch(kind: type) -> None:
    if _guards and kind not in _watched and isinstance(vars(kind).get("set_epoch"), types.FunctionType):
        _watched.add(kind)
        _patches.enter_context(wrapped(kind, "set_epoch", _call_and_record))


def _call_and_record(original: Callable[..., Any], part: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(part, *args, **kwargs)
    if not any(ids is None or id(part) in ids for ids in _ignored):
        record = _record_of(part)
        record.called_at = next(_clock)
        try:
            record.arguments = plain.encode((args, kwargs))
        except plain.NotPlain:
            record.arguments = None
    return result


def _record_of(part: object) -> _EpochRecord:
    if id(part) not in _records:
        try:
            weakref.finalize(part, _records.pop, id(part), None)
        except TypeError:  # We would not learn of its end, after which another object may get its id.
            return _EpochRecord()
        _records[id(part)] = _EpochRecord()
    return _records[id(part)]


@contextlib.contextmanager
def _ignoring(ids: Collection[int] | None) -> Iterator[None]:
    _ignored.append(ids)
    try:
        yield
    finally:
        _ignored.pop()


def _preset_of(part: object) -> int | None:
    """The epoch of a part that we see for the first time, if it cannot be the one that it was built with."""
    epoch = getattr(part, "epoch", None)
    starts_at_zero = parts.is_from(part, ("torch.utils.data.distributed", "datasets.iterable_dataset"))
    highest_default = 0 if starts_at_zero else 1
    return epoch if type(epoch) is int and epoch > highest_default else None


class EpochSetter:
    """Sets the epoch of one loader's parts.

    Args:
        own: By path, the parts that may have a `set_epoch`, outermost first.
        inner: Those of a `DataLoader` inside, which gets its epochs from a cursor of its own.
    """

    def __init__(self, own: dict[str, Any], inner: dict[str, Any]) -> None:
        self.epoch = 0
        inner_ids = set(map(id, inner.values()))
        own = {path: part for path, part in own.items() if id(part) not in inner_ids}
        everything = own | {f"inner.{path}": part for path, part in inner.items()}
        self._parts = {
            path: part for path, part in everything.items() if callable(getattr(part, "set_epoch", None))
        }
        self._own = {path: part for path, part in self._parts.items() if path in own}
        for part in self._parts.values():
            for kind in type(part).__mro__:
                _watch(kind)
            if id(part) not in _records:
                _record_of(part).preset = _preset_of(part)
        self._records = {path: _record_of(part) for path, part in self._parts.items()}

    def while_loading(self) -> contextlib.AbstractContextManager[None]:
        """A loader may call `set_epoch` on its own parts in this block."""
        return _ignoring(set(map(id, self._own.values())))

    @property
    def is_left_to_script(self) -> bool:
        """Whether the script has chosen another epoch than ours for some part."""
        for record in self._records.values():
            if record.called_at is not None:
                args, kwargs = plain.decode(record.arguments) or ((), {})
                if [*args, *kwargs.values()] != [self.epoch]:
                    return True
            elif record.preset not in (None, self.epoch):
                return True
        return False

    def begin_pass(self, epoch: int) -> None:
        self.epoch = epoch
        # An outer part may pass our epoch on to the part that the script has set, so it gets none either.
        is_left_to_script = self.is_left_to_script
        with _ignoring(None):
            for path, part in self._own.items():
                # Accelerate's loaders set their parts' epoch in any case, from a count that a stop loses.
                is_wanted = not is_left_to_script or (path == "loader" and parts.is_from(part, "accelerate."))
                if is_wanted and self._records[path].called_at is None:
                    part.set_epoch(epoch)

    def repeat(self) -> None:
        """Set this pass's epoch again, after a loaded state has brought back that of the last pass."""
        self.begin_pass(self.epoch)
        self.repeat_new_calls()

    def repeat_new_calls(self) -> None:
        """Make the calls again that the script itself has made in this attempt."""
        self._make(self.capture(since=0))

    def capture(self, since: int = _REPEATED) -> Calls:
        """The script's calls, from the time `since` on."""
        return {
            path: record.arguments
            for path, record in self._records.items()
            if record.called_at is not None and record.called_at >= since
        }

    def restore(self, calls: Calls, epoch: int | None = None) -> None:
        """Go to a time at which the script's newest calls were `calls`, and our epoch was `epoch`."""
        has_same_calls = stable_digest(calls) == stable_digest(self.capture())
        if has_same_calls and epoch in (None, self.epoch):
            return
        self._replace_records(calls)
        self.begin_pass(self.epoch if epoch is None else epoch)
        self._make(calls)

    def load(self, saved: Calls, new_since: int | None) -> None:
        """Take over a checkpoint's calls, unless the script has made a new one from `new_since` on."""
        if new_since is not None and self.capture(new_since):
            return
        made = {path: stable_digest(arguments) for path, arguments in self.capture().items()}
        self._replace_records(saved)
        if any(made.get(path) != stable_digest(arguments) for path, arguments in saved.items()):
            self._make(saved)

    def forget_presets(self) -> None:
        for record in self._records.values():
            record.preset = None

    def _replace_records(self, calls: Calls) -> None:
        for path, record in self._records.items():
            record.arguments = calls.get(path)
            record.called_at = _REPEATED if path in calls else None

    def _make(self, calls: Calls) -> None:
        with _ignoring(None):
            for path, part in self._parts.items():
                if calls.get(path) is not None:
                    args, kwargs = plain.decode(calls[path])
                    part.set_epoch(*args, **kwargs)
