"""Finds the script's data, so that its fingerprint differs for another dataset, fold or random split.

We never ask a dataset for a sample. That would run its random augmentation, move its generators, and open
files before the loader's workers are forked. Instead we look at the *parts* that it holds: its tensors,
arrays and lists, the indices of a `Subset`, and the files that it names. `summaries` makes a summary of each
part.
"""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import PurePath
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.utils import data

from preempt._script.identity import settings
from preempt._script.identity.summaries import (
    MOST_DEPTH,
    SHORT,
    is_a_collection,
    is_a_dataset,
    is_hugging_face_dataset,
    leaves_of,
    summarize,
)
from preempt._script.introspection import frames, objects, source
from preempt._script.introspection.objects import is_a

_MOST_PARTS = 24
"""For each variable."""
_MOST_VARIABLES = 48
"""For each frame."""
_DATA_ATTRIBUTES = {
    "dataset",
    "datasets",
    "indices",
    "tensors",
    "data",
    "targets",
    "labels",
    "samples",
    "sampler",
}
"""The attributes that hold data in the classes of torch and similar libraries. Others may hold caches."""

Address = tuple[int, str]
"""An object's id and the name of its class. It identifies the object without keeping it alive."""
Summaries = dict[Address, list[Any] | None]
"""The summaries that need not be made again. A part whose summary is None is left out."""


@dataclasses.dataclass(frozen=True)
class DataPart:
    """One tensor, list, file or dataset that a variable leads to."""

    address: Address
    summary: list[Any]
    is_likely_data: bool
    """Whether it is in a dataset, or the script cuts batches from it by hand."""


class TrainingData:
    """Collects the summaries of all that may be the training data.

    At `resume()` we do not know yet which variables the script will train on. So we summarize all candidates,
    and later note which of them a loader reads. Only those are part of the training's identity.

    A script may change its data as it trains. So we look only at places that every attempt passes before it
    trains: at `resume()`, and above the first loop.
    """

    def __init__(self) -> None:
        self._parts: dict[str, DataPart] = {}
        """By a name such as `loader.dataset.tensors.0 in main()`."""
        self._trained_on: set[str] = set()
        self._likely_data: set[str] = set()
        self._first_loader: Any = None
        """Kept from `note_loader` until `look_again`."""
        self._has_seen_a_loader = False
        self._has_seen_data = False
        """Whether a loader has shown us real samples, and not only indices."""
        self._has_looked_again = False

    def look_at_variables(self) -> None:
        """Summarize the data in the script's variables. Call this at `resume()`."""
        self._add(_parts_in_variables(self._known()))
        self._likely_data = {name for name, part in self._parts.items() if part.is_likely_data}

    def look_again(self) -> None:
        """Add the data that the script has loaded below `resume()`. Call this above the first loop."""
        self._add(_parts_in_variables(self._known()))
        loader = self._first_loader
        self._first_loader = None
        self._has_looked_again = True
        if loader is not None:
            self.look_at("the loader", loader)

    def look_at(self, name: str, value: Any) -> None:
        """Add data that is certain to be trained on."""
        self._add(_summarized_parts(name, value, self._known(), is_likely_data=True))
        self._note_trained_on(value)

    def note_loader(self, loader: Any) -> None:
        """The script trains on this loader, so the parts that it reads belong to the identity."""
        if not self._has_seen_a_loader and not self._has_looked_again:
            self._first_loader = loader
        self._has_seen_a_loader = True
        self._note_trained_on(loader)

    def summaries(self, *, only_trained_on: bool = False) -> dict[str, list[Any]]:
        """The summaries of all parts by their names, or of those that the script trains on."""
        if not only_trained_on:
            return {name: part.summary for name, part in self._parts.items()}
        trained_on = set(self._trained_on)
        if not self._has_seen_data:  # Then the script may train on any of the likely data.
            trained_on |= self._likely_data
        return {name: part.summary for name, part in self._parts.items() if name in trained_on}

    def _known(self) -> Summaries:
        """Leave out the parts that we have seen. One may have been loaded from the checkpoint since."""
        return dict.fromkeys(part.address for part in self._parts.values())

    def _add(self, parts: dict[str, DataPart]) -> None:
        self._parts = parts | self._parts  # If a name is taken already, its first summary stays.

    def _note_trained_on(self, loader: Any) -> None:
        addresses = _addresses_in(loader)
        self._trained_on |= {name for name, part in self._parts.items() if part.address in addresses}
        samples = loader.dataset if is_a(loader, data.DataLoader) else loader
        if samples is not None and type(samples) is not range:  # A range has only indices.
            self._has_seen_data = True


def _parts_in_variables(summaries: Summaries) -> dict[str, DataPart]:
    """The parts of all variables that may hold data, in the user's frames that lead here."""
    found: dict[str, DataPart] = {}
    for frame in frames.user_frames():
        candidates = [(name, value) for name, value in frames.variables(frame).items() if _may_be_data(value)]
        candidates.sort(key=lambda pair: not is_a_dataset(pair[1]))  # Datasets come first.
        for name, value in candidates[:_MOST_VARIABLES]:
            is_likely_data = is_a_dataset(value) or _is_cut_by_hand(name, value, frame)
            for path, part in _summarized_parts(
                name, value, summaries, is_likely_data=is_likely_data
            ).items():
                found.setdefault(settings.label(path, frame), part)
    return found


def _may_be_data(value: Any) -> bool:
    if is_a_collection(value) or is_a_dataset(value):
        return True
    return is_a(value, dict) and dict.__len__(value) <= SHORT  # As in `{"train": ..., "test": ...}`.


def _is_cut_by_hand(name: str, value: Any, frame: FrameType) -> bool:
    """Whether the variable is an array from which the script takes batches, as in `x[i : i + 64]`."""
    file = source.of_frame(frame)
    if not is_a(value, (torch.Tensor, np.ndarray)) or name not in file.only_indexed:
        return False
    # If it is assigned again further down, its value may be left over from an earlier training.
    stores = [node for node in file.nodes if isinstance(node, ast.Name) and source.is_store(node)]
    return not any(node.id == name and node.lineno > frames.line_of(frame) for node in stores)


def _summarized_parts(
    name: str, value: Any, summaries: Summaries, *, is_likely_data: bool
) -> dict[str, DataPart]:
    """The parts of one value, by their paths. Their summaries are also added to `summaries`."""
    found = {}
    for path, part in _parts(name, value):
        address = _address(part)
        if address not in summaries:
            summaries[address] = None
            with contextlib.suppress(Exception):  # It may be a stream with no length, or a closed file.
                summaries[address] = summarize(part)
        summary = summaries[address]
        if summary:
            found[path] = DataPart(address, summary, is_likely_data)
    return found


def _addresses_in(loader: Any) -> set[Address]:
    """The addresses of a loader's parts, and of the arrays that its parts or its batches were cut from."""
    parts = [part for _, part in _parts("", loader)]
    first_batches = [part[0] for part in parts if type(part) in (list, tuple) and part]
    found = {_address(part) for part in parts}
    for each in (*parts, *leaves_of(first_batches)):
        if is_a(each, torch.Tensor):
            found |= {_address(each), _address(each._base)}
        elif is_a(each, np.ndarray):
            found |= {_address(each), _address(each.base)}
    return found


def _address(part: Any) -> Address:
    return id(part), type(part).__name__


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The first few datasets, collections and paths in a value, each with its path."""
    return itertools.islice(_walk(name, value, 0), _MOST_PARTS)


def _walk(path: str, node: Any, depth: int) -> Iterator[tuple[str, Any]]:
    """Yield the node if it is a part, and then the parts inside it."""
    children: dict[Any, Any] = {}
    if is_a_dataset(node):
        # The length of a loader or a stream may count batches, and so depend on the number of ranks.
        if not is_a(node, (data.DataLoader, data.IterableDataset)):
            yield path, node
        if not is_hugging_face_dataset(node):
            children = _data_attributes(node)
    elif _is_short_list(node) and any(map(_holds_samples, node)):  # As in `(inputs, labels)`.
        children = dict(enumerate(node))
    elif is_a(node, dict):
        first_items = itertools.islice(dict.items(node), SHORT)
        children = {key: child for key, child in first_items if _holds_samples(child)}
    elif is_a(node, (str, PurePath)):
        if depth > 0:  # A text inside a dataset may name its file.
            yield path, node
    elif is_a_collection(node):
        yield path, node

    if depth < MOST_DEPTH:
        for key, child in children.items():
            yield from _walk(f"{path}.{key}", child, depth + 1)


def _is_short_list(value: Any) -> bool:
    return type(value) in (list, tuple) and len(value) <= SHORT


def _holds_samples(value: Any) -> bool:
    if _is_short_list(value):
        return False
    return is_a_dataset(value) or is_a_collection(value)


def _data_attributes(dataset: Any) -> dict[str, Any]:
    """The attributes of a dataset that may hold its data.

    These are the usual ones of libraries, and all that the user's source names. Those that the user's class
    changes as it gives samples are left out, since they are a cache or a position.
    """
    wanted = set(_DATA_ATTRIBUTES)
    changing: set[str] = set()
    for cls in type(dataset).__mro__:
        namespace = objects.namespace_of(cls)
        if frames.is_users(namespace):
            file = source.read(namespace.get("__file__", ""))
            wanted |= file.all_names
            changing |= file.attributes_written_by_loading
    wanted -= changing
    return {name: value for name, value in objects.attributes(dataset).items() if name in wanted}
