"""Short summaries of a script's data, which differ for another dataset, fold or random split.

We never ask a dataset for a sample. That would run its random augmentation, move its generators, and open
files before the loader's workers are forked. Instead we look at what it holds: its tensors, arrays and lists,
the indices of a `Subset`, and the files that it names. Of each we read a few thousand values at most.

A summary is a list: the length, and a digest of all that is exact. If there are floats, their scale and some
sums of them follow. These are compared with a tolerance, since a GPU may have computed the data.
"""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import itertools
import os
import sys
from collections.abc import Iterator
from pathlib import PurePath
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.utils import data

from preempt._checkpoint.digests import stable_digest
from preempt._script import frames, objects, settings, source
from preempt._script.objects import is_a

_BLOCKS, _BLOCK_LENGTH = 16, 256
_ROWS, _SHORT = 32, 8  # With fewer rows, two neighbouring folds of a list could look alike.
_MOST_DEPTH, _MOST_PARTS, _MOST_VARIABLES, _MOST_LEAVES = 5, 24, 48, 512
_FILE_BLOCK = 4096
_IN_LIBRARIES = {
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
"""The attributes that hold data in the classes of torch and its like. Others may hold caches."""
_SIGNS = np.random.RandomState(0).choice([-1.0, 1.0], (2, _BLOCKS * _BLOCK_LENGTH))

Summaries = dict[tuple[int, str], list[Any] | None]
"""Those that need not be made again, by the address of their part. None leaves the part out."""


@dataclasses.dataclass(frozen=True)
class DataPart:
    """One tensor, list or dataset in a variable."""

    address: tuple[int, str]
    """Tells which object it is, without keeping that object alive."""
    summary: list[Any]
    is_likely_data: bool
    """It is in a dataset, or the script cuts batches from it by hand."""


class TrainingData:
    """All that may be the training data. Only what a loader turns out to read is part of the identity.

    A script may change its data as it trains. So we look only at places that every attempt passes before it
    trains: at `resume()`, and above the first loop.
    """

    def __init__(self) -> None:
        self._parts: dict[str, DataPart] = {}
        self._trained_on: set[str] = set()
        self._likely_data: set[str] = set()
        self._first_loader: Any = None
        self._has_seen_a_loader = self._has_seen_data = self._has_looked_again = False

    def look_at_variables(self) -> None:
        """At `resume()`."""
        self._add(_of_variables(self._known()))
        self._likely_data = {name for name, part in self._parts.items() if part.is_likely_data}

    def look_again(self) -> None:
        """Above the first loop, for data that the script has loaded below `resume()`."""
        self._add(_of_variables(self._known()))
        loader, self._first_loader, self._has_looked_again = self._first_loader, None, True
        if loader is not None:
            self.look_at("the loader", loader)

    def look_at(self, name: str, value: Any) -> None:
        """Add data that is certain to be trained on."""
        self._add(_of_value(name, value, self._known()))
        self._note_parts_of(value)

    def note_loader(self, loader: Any) -> None:
        if not (self._has_seen_a_loader or self._has_looked_again):
            self._first_loader = loader
        self._has_seen_a_loader = True
        self._note_parts_of(loader)

    def summaries(self, *, only_trained_on: bool = False) -> dict[str, list[Any]]:
        """If no loader shows us its data, any likely data may be what the script trains on."""
        trained_on = self._trained_on if self._has_seen_data else self._trained_on | self._likely_data
        names = [name for name in self._parts if name in trained_on or not only_trained_on]
        return {name: self._parts[name].summary for name in names}

    def _known(self) -> Summaries:
        """We do not look at a part again, since it may have been loaded from the checkpoint meanwhile."""
        return dict.fromkeys(part.address for part in self._parts.values())

    def _add(self, parts: dict[str, DataPart]) -> None:
        self._parts = parts | self._parts

    def _note_parts_of(self, loader: Any) -> None:
        addresses = _addresses_in(loader)
        samples = loader.dataset if is_a(loader, data.DataLoader) else loader
        self._has_seen_data |= samples is not None and type(samples) is not range  # A range has only indices.
        self._trained_on |= {name for name, part in self._parts.items() if part.address in addresses}


def _of_variables(summaries: Summaries) -> dict[str, DataPart]:
    found: dict[str, DataPart] = {}
    for frame in frames.user_frames():
        values = [(name, value) for name, value in frames.variables(frame).items() if _may_be_data(value)]
        values.sort(key=lambda pair: not _is_a_dataset(pair[1]))
        for name, value in values[:_MOST_VARIABLES]:
            is_likely_data = _is_a_dataset(value) or _is_cut_by_hand(name, value, frame)
            for path, part in _of_value(name, value, summaries, is_likely_data=is_likely_data).items():
                found.setdefault(settings.label(path, frame), part)
    return found


def _is_cut_by_hand(name: str, value: Any, frame: FrameType) -> bool:
    """An array that is assigned again further down may be left over from an earlier training."""
    file = source.read(source.filename_of(frame))
    if not is_a(value, (torch.Tensor, np.ndarray)) or name not in file.only_indexed:
        return False
    stores = (node for node in file.nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    return not any(node.id == name and node.lineno > (frame.f_lineno or 0) for node in stores)


def _of_value(
    name: str, value: Any, summaries: Summaries, *, is_likely_data: bool = True
) -> dict[str, DataPart]:
    found = {}
    for path, part in _parts(name, value):
        address = _address(part)
        if address not in summaries:
            summaries[address] = None
            with contextlib.suppress(Exception):  # It may be a stream with no length, or a closed file.
                summaries[address] = _summary(part)
        if summary := summaries[address]:
            found[path] = DataPart(address, summary, is_likely_data)
    return found


def _addresses_in(loader: Any) -> set[tuple[int, str]]:
    """Those of the loader's parts, and of the tensors from which its batches were cut."""
    parts = [part for _, part in _parts("", loader)]
    firsts = [leaf for part in parts if type(part) in (list, tuple) for leaf in _leaves(part[:1])]
    views = [each for each in (*parts, *firsts) if is_a(each, (torch.Tensor, np.ndarray))]
    bases = [each._base if is_a(each, torch.Tensor) else each.base for each in views]
    return {_address(each) for each in (*parts, *views, *bases)}


def _address(part: Any) -> tuple[int, str]:
    return id(part), type(part).__name__


def _is_a_dataset(value: Any) -> bool:
    cls = type(value)
    if is_a(value, (data.DataLoader, data.Dataset, data.SubsetRandomSampler)) or _is_arrow(value):
        return True
    is_indexed = hasattr(cls, "__getitem__") and hasattr(cls, "__len__") and not is_a(value, torch.nn.Module)
    gives_samples = (is_indexed or hasattr(cls, "train_dataloader")) and not is_a(value, (dict, tuple))
    return gives_samples and frames.is_users(objects.namespace_of(cls))


def _is_arrow(value: Any) -> bool:
    """Whether it is a dataset of Hugging Face."""
    return any(cls.__module__ == "datasets.arrow_dataset" for cls in type(value).__mro__)


def _is_a_table(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and is_a(value, (pandas.DataFrame, pandas.Series))


def _is_a_collection(value: Any) -> bool:
    return type(value) in (torch.Tensor, list, tuple, range) or is_a(value, np.ndarray) or _is_a_table(value)


def _may_be_data(value: Any) -> bool:
    return (
        _is_a_collection(value)
        or _is_a_dataset(value)
        or (is_a(value, dict) and dict.__len__(value) <= _SHORT)
    )


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    def walk(path: str, node: Any, depth: int) -> Iterator[tuple[str, Any]]:
        inner: dict[Any, Any] = {}
        if _is_a_dataset(node):
            if not is_a(node, (data.DataLoader, data.IterableDataset)):  # Theirs may count batches.
                yield path, node
            inner = {} if _is_arrow(node) else _data_attributes(node)
        elif type(node) in (list, tuple) and len(node) <= _SHORT and any(map(_is_large, node)):
            inner = dict(enumerate(node))
        elif is_a(node, dict):
            inner = {key: each for key, each in itertools.islice(dict.items(node), _SHORT) if _is_large(each)}
        elif _is_a_collection(node) or (depth and is_a(node, (str, PurePath))):
            yield path, node
        for key, each in inner.items() if depth < _MOST_DEPTH else ():
            yield from walk(f"{path}.{key}", each, depth + 1)

    return itertools.islice(walk(name, value, 0), _MOST_PARTS)


def _is_large(value: Any) -> bool:
    is_short_list = type(value) in (list, tuple) and len(value) <= _SHORT
    return (_is_a_dataset(value) or _is_a_collection(value)) and not is_short_list


def _data_attributes(dataset: Any) -> dict[str, Any]:
    """Leaves out those that the user's class changes as it gives samples, such as a cache."""
    wanted, changing = set(_IN_LIBRARIES), set()
    for namespace in filter(frames.is_users, map(objects.namespace_of, type(dataset).__mro__)):
        file = source.read(namespace.get("__file__", ""))
        wanted |= file.all_names
        changing |= file.attributes_written_by_loading
    attributes = objects.attributes(dataset)
    return {name: attributes[name] for name in attributes if name in wanted and name not in changing}


def _summary(part: Any) -> list[Any] | None:
    if is_a(part, (str, PurePath)):
        return _of_file(part)
    length = len(part)
    if length == 0:
        return None
    rows = sorted({(length - 1) * number // (_ROWS - 1) for number in range(_ROWS)})
    if _is_arrow(part):
        leaves = _leaves(part.with_format("arrow")[rows].to_pylist())
    elif _is_a_dataset(part):
        leaves = []
    elif _is_a_table(part):
        leaves = _leaves(part.iloc[rows].to_numpy().tolist())
    elif is_a(part, (torch.Tensor, np.ndarray)):
        leaves = [part]
    elif type(part[0]) is int and type(part[-1]) is int:  # Two folds share most of their indices.
        leaves = [np.array([part[index] for index in _positions(length).tolist()])]
    else:
        leaves = _leaves([part[row] for row in rows])
    return [length, *_of_leaves(leaves)]


def _of_file(path: Any) -> list[Any] | None:
    """Its path may differ from node to node, and its first bytes may say when it was written."""
    if not os.path.isfile(path):
        return None
    with open(path, "rb") as file:
        file.seek(_FILE_BLOCK)
        block = file.read(_FILE_BLOCK)
    return [1, f"{stable_digest(block):x}"] if len(block) == _FILE_BLOCK else None


def _leaves(samples: Any) -> list[Any]:
    def walk(node: Any, depth: int) -> Iterator[Any]:
        if is_a(node, dict):
            node = list(itertools.islice(dict.values(node), 2 * _SHORT))
        elif not is_a(node, (list, tuple)) and frames.is_users(objects.namespace_of(type(node))):
            node = list(objects.attributes(node).values())
        if not is_a(node, (list, tuple)) or depth >= _MOST_DEPTH:
            yield node
        elif len(node) > _SHORT and type(node[0]) is type(node[-1]) in (int, float):
            # The tokens of all rows may begin with the same prompt.
            yield np.array([node[index] for index in _positions(len(node)).tolist()])
        else:
            for item in node[:_ROWS]:
                yield from walk(item, depth + 1)

    per_sample = _MOST_LEAVES // _ROWS
    return [leaf for sample in samples for leaf in itertools.islice(walk(sample, 1), per_sample)]


def _positions(length: int) -> np.ndarray[Any, Any]:
    """They lie in a few blocks, so that an array on the disk costs few reads."""
    if length <= _BLOCKS * _BLOCK_LENGTH:
        return np.arange(length)
    firsts = np.linspace(0, length - _BLOCK_LENGTH, _BLOCKS).astype(np.int64)
    return np.ravel(firsts[:, None] + np.arange(_BLOCK_LENGTH))


def _values_of(array: Any) -> np.ndarray[Any, Any]:
    if not is_a(array, torch.Tensor):
        return np.asarray(array.flat[_positions(array.size)])
    values = array.detach().take(torch.from_numpy(_positions(array.numel())).to(array.device)).cpu()
    return np.asarray((values.double() if values.is_floating_point() else values).numpy())


def _of_leaves(leaves: list[Any]) -> list[Any]:
    exact: list[Any] = []
    floats, texts = [], []
    for leaf in leaves:
        if is_a(leaf, (str, PurePath)):
            texts.append(str(leaf)[:_FILE_BLOCK])
        elif type(leaf) is bytes:
            exact.append(leaf[:_FILE_BLOCK])
        elif type(leaf) in (torch.Tensor, bool, int, float) or is_a(leaf, (np.ndarray, np.generic)):
            values = _values_of(leaf if type(leaf) is torch.Tensor else np.asarray(leaf))
            if values.dtype.kind == "f":
                floats.append(values)
            elif values.dtype.kind in "biu":
                exact.append(values.astype(np.int64).tobytes())
            elif values.dtype.kind in "OU":
                texts += [
                    each[:_FILE_BLOCK] for each in values[:: 1 + len(values) // _ROWS] if is_a(each, str)
                ]
    # A node may have its own copy of the files, so the folder that all paths have in common does not count.
    beginning = os.path.commonprefix([text for text in texts if "/" in text])  # noqa: RUF071
    folder = beginning.rpartition("/")[0]
    exact.append([str(text).removeprefix(folder) for text in texts])
    return [f"{stable_digest(exact):x}", *(_sums(np.concatenate(floats)) if floats else ())]


def _sums(values: np.ndarray[Any, Any]) -> list[float]:
    """The scale, the mean, and two sums with fixed random signs, which differ for values in another order."""
    values = np.nan_to_num(values[_positions(len(values))].astype(np.float64), nan=0, posinf=0, neginf=0)
    mean = values.mean()
    sums = (_SIGNS[:, : len(values)] * (values - mean)).sum(axis=1) / np.sqrt(len(values))
    return [float(f"{each:.6g}") for each in (values.std() + abs(mean) / 10, mean, *sums)]
