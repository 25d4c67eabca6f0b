"""Saves the data that the loops have made for a loader, such as pseudo-labels or the hardest samples.

A resumed script makes the interrupted epoch's loader again. But it does so with the weights from the
checkpoint, and not with those that the model had at that line. If the data comes from the model, it is now
different. A checkpoint cannot hold a loader, so it holds a *record* of the data inside it, and we put that
into the new loader.

A record is one of these lists. They are part of the checkpoint format.

- `[VALUE, value]` has plain data: a number, a text, an array, or a container of those.
- `[PARTS, records, summary]` is for a dataset, a sampler, a loader, or any other container. `records` has a
  record for some of its attributes or items. `summary` is from `summaries`, or None.

So what is too large to be saved has only a summary. If that differs after a resume, we refuse.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from preempt._base.data_match import is_same_data
from preempt._base.this_rank import rank_and_size
from preempt._checkpoint.encoding.digests import digest, is_dense
from preempt._checkpoint.encoding.tree import Keys
from preempt._script.identity import summaries
from preempt._script.introspection import objects
from preempt._script.introspection.objects import Category, is_a
from preempt._script.introspection.scopes import Scope
from preempt._script.state import checksums
from preempt._script.state.baseline import spell
from preempt._script.state.changes import Changes, left_to_the_loader
from preempt.errors import PreemptError

Record = list[Any]
_Recorder = Callable[[Any, int], Record | None]
VALUE = "value"
PARTS = "parts"
RUNNING = "the running loaders"
"""The path of a running loader is this and its name, since the script may not hold it in a variable."""

# These limits apply to each loader. They keep a copy of a large dataset out of each save.
_MOST_BYTES = 64 << 20
_MOST_OBJECTS = 20_000
_MOST_DEPTH = 12
_NUMBERS = frozenset({bool, int, float, type(None)})
_CONTAINERS = (list, tuple, dict)
_SIZE_SETTINGS = ("batch_size", "num_replicas")
"""If one of these differs, the user has resumed with another size, and the old data does not fit."""


class _TooLarge(Exception):
    """An attribute would take its loader over one of the limits."""


def records_of(changes: Changes, running: Mapping[str, Any]) -> dict[str, Any]:
    """The state for a checkpoint: the records of the loaders in variables, and of the `running` ones."""
    loaders = dict(in_variables(changes)) | {(RUNNING, name): each for name, each in running.items()}
    records = [(path, MadeData(changes).record(each)) for path, each in loaders.items()]
    return {"ranks": rank_and_size()[1], "records": [pair for pair in records if _has_data(pair[1])]}


def records_in(state: Mapping[str, Any] | None) -> dict[Keys, Record]:
    """The records in a state from `records_of`, by path. Another number of ranks shares out the data anew."""
    if not state or state["ranks"] != rank_and_size()[1]:
        return {}
    return dict(state["records"])


def _has_data(record: Record | None) -> bool:
    """Whether a record has more than settings. A new loader over an old dataset has not."""
    if record is None:
        return False
    if record[0] == VALUE:
        return type(record[1]) not in objects.ATOMS
    return record[2] is not None or any(map(_has_data, record[1].values()))


def in_variables(changes: Changes) -> Iterator[tuple[Keys, Any]]:
    """The loaders, datasets and samplers that the loops have put into variables, each with its path."""
    for node, change in changes.changed.items():
        found = {key: value for key, value in (change.entries or {}).items() if is_a(value, objects.DATA)}
        if found and type(change.obj) is Scope:
            found = {key: found[key] for key in found.keys() - change.obj.temporaries()}
        for key, value in found.items():
            yield (*node.path, key), value


class MadeData:
    """Makes the record of one loader, or applies it. `changes` tells what is older than the loops."""

    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self._baseline = changes.baseline
        self._bytes = 0
        self._objects = 0
        self._recorded: set[int] = set()
        """The ids of the holders that have a record. A loader and its sampler both hold the dataset."""

    def _is_old(self, obj: Any) -> bool:
        """Whether the script had this object, or its memory, when the loops started."""
        if id(obj) in self._changes.found:
            return True
        if is_a(obj, torch.Tensor):
            storage = checksums.storage_of(obj)
            owner = self._baseline.by_storage.get(storage) if storage else None
            base = owner.reference() if owner else None  # If it is gone, its address may be in use again.
            return base is not None and checksums.storage_of(base) == storage
        node = self._baseline.by_address.get(id(obj))
        return node is not None and node.is_sure_of(obj)

    def _is_holder(self, obj: Any) -> bool:
        """Whether it is a loader, a dataset or a sampler whose attributes we can read."""
        is_data = is_a(obj, objects.DATA) or summaries.is_a_dataset(obj)
        return is_data and objects.category_of(obj) is Category.OBJECT

    # Saving.

    def record(self, obj: Any, depth: int = 0) -> Record | None:
        """The record of a loader or of one of its attributes. None if there is nothing to save."""
        counts_before = self._bytes, self._objects
        try:
            if type(obj) in _CONTAINERS and len(obj) <= summaries.SHORT and not self._is_old(obj):
                # It may be `(inputs, labels)`. We save the labels even if the inputs are too large.
                return self._record_of_container(obj, depth, self.record)
            return self._record(obj, depth)
        except _TooLarge:
            self._bytes, self._objects = counts_before
            return [PARTS, {}, _summary(obj)]

    def _record(self, obj: Any, depth: int) -> Record | None:
        if type(obj) in _NUMBERS:
            return [VALUE, obj]
        if type(obj) is str:
            # A path may differ from node to node, so the resumed script keeps its own.
            return None if os.path.isabs(obj) else [VALUE, obj]
        if depth > _MOST_DEPTH or id(obj) in self._recorded or self._is_old(obj):
            return None
        if self._is_holder(obj):
            return self._record_of_holder(obj, depth)
        if type(obj) in _CONTAINERS:
            return self._record_of_container(obj, depth, self._record)
        if _is_plain_array(obj):
            self._count(checksums.size_of(obj))
            return [VALUE, _without_spare_memory(obj)]
        if summaries.is_a_collection(obj) or summaries.is_hugging_face_dataset(obj):
            return [PARTS, {}, _summary(obj)]
        return None

    def _record_of_holder(self, holder: Any, depth: int) -> Record:
        self._recorded.add(id(holder))
        rules = self._baseline.rules
        left_out = left_to_the_loader(holder, rules)
        records = {}
        for name, value in objects.entries(holder).items():
            if name not in left_out and not rules.ignored.has(name, value):
                records[name] = self.record(value, depth + 1)
        return [PARTS, {name: each for name, each in records.items() if each is not None}, None]

    def _record_of_container(self, container: Any, depth: int, record_of: _Recorder) -> Record | None:
        has_plain_keys = type(container) is not dict or objects.all_atoms(list(container))
        if depth > _MOST_DEPTH or not has_plain_keys:
            return None
        if _is_list_of_numbers(container):
            self._count(8 * len(container))
            return [VALUE, container]
        self._count(0, len(container))
        records = {key: record_of(item, depth + 1) for key, item in _items(container).items()}
        if all(each is not None and each[0] == VALUE for each in records.values()):
            values = {key: each[1] for key, each in records.items() if each is not None}
            return [VALUE, _like(container, values)]
        return [PARTS, {key: each for key, each in records.items() if each is not None}, _summary(container)]

    def _count(self, size: int, number_of_objects: int = 0) -> None:
        self._bytes += size
        self._objects += number_of_objects
        if self._bytes > _MOST_BYTES or self._objects > _MOST_OBJECTS:
            raise _TooLarge

    # Resuming.

    def restore(self, path: Keys, loader: Any, record: Record, *, may_refuse: bool) -> Any:
        """Return the loader with the data of its record. Nearly always it has that, and stays as it is.

        It is changed in place, unless it is a tuple or an array.

        Raises:
            PreemptError: If we `may_refuse`, and the data differs in a part that the record lacks.
        """
        pairs = list(self._pairs(path, loader, record))
        for where, live, saved in pairs:
            if where[-1] in _SIZE_SETTINGS and not _agrees(live, saved):
                return loader
        # A single number or text is no reason to act, since it may be the time or the process's id.
        data = [(live, saved) for where, live, saved in pairs if type(live) not in objects.ATOMS]
        if all(_agrees(live, saved) for live, saved in data):
            return loader

        loader = self._apply(loader, record)
        for where, live, saved in self._pairs(path, loader, record):
            if may_refuse and saved[0] == PARTS and not _agrees(live, saved):
                raise PreemptError(
                    f"the resumed script has made other data for {spell(where)} than it had before the stop. "
                    "That happens if the data comes from the model, whose weights are newer now. The "
                    "checkpoint lacks this data, since it is too large or is not plain values. Make the "
                    "dataset above the loops and assign to its attributes, so that all of it is saved. To go "
                    "on with the new data, set on_change='continue'."
                )
        return loader

    def _pairs(self, path: Keys, live: Any, record: Record) -> Iterator[tuple[Keys, Any, Record]]:
        """The path, the live value and the record of this object, and of all that the record has of it."""
        if record[0] == PARTS and self._is_old(live):
            return
        yield path, live, record
        if record[0] == PARTS:
            for key, part in self._parts_in(live, record).items():
                yield from self._pairs((*path, key), part, record[1][key])

    def _parts_in(self, live: Any, record: Record) -> dict[Any, Any]:
        """Those attributes or items of `live` for which a `PARTS` record has records."""
        parts = {}
        if self._is_holder(live):
            parts = objects.entries(live)
        elif type(live) in _CONTAINERS:
            parts = _items(live)
        return {key: parts[key] for key in record[1] if key in parts}

    def _apply(self, live: Any, record: Record) -> Any:
        """Return `live` with the record's data. It is changed in place if that is possible."""
        if record[0] == VALUE:
            if _agrees(live, record):
                return live
            value = _placed_like(record[1], live)
            if type(live) is list and type(value) is list and not self._is_old(live):
                live[:] = value  # The list may be the loader itself, or a variable may share it.
                return live
            return value
        if self._is_old(live):
            return live
        parts = {key: self._apply(part, record[1][key]) for key, part in self._parts_in(live, record).items()}
        if type(live) is tuple:
            return _like(live, _items(live) | parts)
        for key, part in parts.items():
            if type(live) is list:
                live[key] = part
            else:
                objects.put(live, key, part)
        return live


def _is_plain_array(obj: Any) -> bool:
    if type(obj) is torch.Tensor:
        return is_dense(obj)
    return (type(obj) is np.ndarray or is_a(obj, np.generic)) and obj.dtype.kind in "biuf"


def _is_list_of_numbers(obj: Any) -> bool:
    return type(obj) in (list, tuple) and _NUMBERS.issuperset(map(type, obj))


def _without_spare_memory(array: Any) -> Any:
    """torch saves a tensor's whole storage, so a part of a larger tensor is copied first."""
    if type(array) is not torch.Tensor:
        return array
    if array.untyped_storage().nbytes() > array.nbytes:
        return array.detach().clone()
    return array.detach()


def _items(container: Any) -> dict[Any, Any]:
    """The items of a list, a tuple or a dict, by their indices or keys."""
    if type(container) is dict:
        return container
    return dict(enumerate(container))


def _like(container: Any, items: dict[Any, Any]) -> Any:
    """A container of the same class with these `_items`."""
    if type(container) is dict:
        return items
    return type(container)(items.values())


def _placed_like(value: Any, live: Any) -> Any:
    """`value`, with each tensor on the device that the tensor in the same place of `live` is on."""
    if is_a(value, torch.Tensor) and is_a(live, torch.Tensor):
        return value.to(live.device)
    if type(value) not in _CONTAINERS or type(live) is not type(value) or not live:
        return value
    examples = _items(live)
    first = next(iter(examples.values()))
    return _like(
        value, {key: _placed_like(each, examples.get(key, first)) for key, each in _items(value).items()}
    )


def _summary(obj: Any) -> list[Any] | None:
    with contextlib.suppress(Exception):  # It may be a stream with no length.
        return summaries.summarize(obj)
    return None


def _agrees(live: Any, record: Record) -> bool:
    """Whether `live` has the value or the summary of a record."""
    if record[0] == VALUE:
        return _is_equal(live, record[1])
    if record[2] is None:
        return True
    return is_same_data(record[2], _summary(live) or [])


def _is_equal(live: Any, saved: Any) -> bool:
    if type(live) is not type(saved):
        return False
    if _is_plain_array(saved):
        return _is_plain_array(live) and digest(live) == digest(saved)
    if type(saved) not in _CONTAINERS:
        return objects.same_value(live, saved)
    if _is_list_of_numbers(saved) and _is_list_of_numbers(live):
        return bool(live == saved)
    live_items = _items(live)
    saved_items = _items(saved)
    if live_items.keys() != saved_items.keys():
        return False
    return all(_is_equal(item, saved_items[key]) for key, item in live_items.items())
