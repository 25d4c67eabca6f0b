"""Makes a short summary of one tensor, list, table, file or dataset. `data_summary` decides of which.

A summary is a list that begins with the length, and a digest of all values that are exact, such as integers
and texts. If there are floats, their scale and some sums of them follow. Those are compared with a tolerance,
since a GPU may have computed the data, and another GPU may round differently.

We read a few thousand values at most, from fixed positions. Summaries are stored in a run's fingerprint, so a
change to the numbers here would make every existing run look like another training.
"""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch.utils import data

from preempt._checkpoint.encoding.digests import stable_digest
from preempt._script.introspection import objects
from preempt._script.introspection.objects import is_a

SHORT = 8
"""A list or a dict up to this length is taken for a record with a few fields, and not for many samples."""
MOST_DEPTH = 5

_BLOCKS = 16
_BLOCK_LENGTH = 256
"""Of an array we read `_BLOCKS` runs of this many values."""
_ROWS = 32
"""How many samples of a list we read. With fewer, two neighbouring folds of one list could look alike."""
_MOST_LEAVES_PER_ROW = 16
_FILE_BLOCK = 4096
_RANDOM_SIGNS = np.random.RandomState(0).choice([-1.0, 1.0], (2, _BLOCKS * _BLOCK_LENGTH))


def is_a_dataset(value: Any) -> bool:
    """Whether it is a loader or a dataset of a library, or an object of the user's that gives samples."""
    if is_a(value, (data.DataLoader, data.Dataset, data.SubsetRandomSampler)) or is_hugging_face_dataset(
        value
    ):
        return True
    if is_a(value, (dict, tuple)):
        return False
    cls = type(value)
    is_indexed = hasattr(cls, "__getitem__") and hasattr(cls, "__len__") and not is_a(value, torch.nn.Module)
    is_data_module = hasattr(cls, "train_dataloader")
    return (is_indexed or is_data_module) and objects.is_users_class(cls)


def is_hugging_face_dataset(value: Any) -> bool:
    return any(cls.__module__ == "datasets.arrow_dataset" for cls in type(value).__mro__)


def _is_a_pandas_table(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and is_a(value, (pandas.DataFrame, pandas.Series))


def is_a_collection(value: Any) -> bool:
    """Whether it is a tensor, an array, a list or a table. A `Parameter` does not count."""
    if type(value) in (torch.Tensor, list, tuple, range):
        return True
    return is_a(value, np.ndarray) or _is_a_pandas_table(value)


def summarize(part: Any) -> list[Any] | None:
    """The summary of a dataset, a collection or the file at a path. None if there is nothing to summarize.

    This may raise any error, for example for a stream that has no length.
    """
    if is_a(part, (str, PurePath)):
        return _of_file(part)
    length = len(part)
    if length == 0:
        return None
    return [length, *_of_leaves(_sampled_leaves(part, length))]


def _sampled_leaves(part: Any, length: int) -> list[Any]:
    rows = sorted({(length - 1) * number // (_ROWS - 1) for number in range(_ROWS)})
    if is_hugging_face_dataset(part):
        return leaves_of(part.with_format("arrow")[rows].to_pylist())  # This format skips its transforms.
    if is_a_dataset(part):
        return []  # We never ask it for a sample. What it holds gets summaries of its own.
    if _is_a_pandas_table(part):
        return leaves_of(part.iloc[rows].to_numpy().tolist())
    if is_a(part, (torch.Tensor, np.ndarray)):
        return [part]
    if type(part[0]) is int and type(part[-1]) is int:
        # These may be indices. Two folds share most of theirs, so a few rows would not tell them apart.
        return [_sampled_numbers(part)]
    return leaves_of([part[row] for row in rows])


def _of_file(path: Any) -> list[Any] | None:
    """A digest of the file's second block.

    Its path may differ from node to node, and its first block may say when it was written.
    """
    if not os.path.isfile(path):
        return None
    with open(path, "rb") as file:
        file.seek(_FILE_BLOCK)
        block = file.read(_FILE_BLOCK)
    if len(block) < _FILE_BLOCK:
        return None
    return [1, f"{stable_digest(block):x}"]


def leaves_of(samples: Any) -> list[Any]:
    """The first few numbers, texts and arrays inside each of these samples."""
    found: list[Any] = []
    for sample in samples:
        found += itertools.islice(_walk(sample, 1), _MOST_LEAVES_PER_ROW)
    return found


def _walk(node: Any, depth: int) -> Iterator[Any]:
    if is_a(node, dict):
        node = list(itertools.islice(dict.values(node), 2 * SHORT))
    elif not is_a(node, (list, tuple)) and objects.is_users_class(type(node)):
        node = list(objects.attributes(node).values())

    if not is_a(node, (list, tuple)) or depth >= MOST_DEPTH:
        yield node
    elif len(node) > SHORT and type(node[0]) in (int, float) and type(node[-1]) is type(node[0]):
        # The first numbers are not enough, since the tokens of all rows may begin with the same prompt.
        yield _sampled_numbers(node)
    else:
        for item in node[:_ROWS]:
            yield from _walk(item, depth + 1)


def _positions(length: int) -> np.ndarray[Any, Any]:
    """The indices that we read. They lie in a few blocks, so that an array on the disk costs few reads."""
    if length <= _BLOCKS * _BLOCK_LENGTH:
        return np.arange(length)
    firsts = np.linspace(0, length - _BLOCK_LENGTH, _BLOCKS).astype(np.int64)
    return np.ravel(firsts[:, None] + np.arange(_BLOCK_LENGTH))


def _sampled_numbers(numbers: Any) -> np.ndarray[Any, Any]:
    """The items of a list at the `_positions`."""
    return np.array([numbers[index] for index in _positions(len(numbers)).tolist()])


def _sampled_values(leaf: Any) -> np.ndarray[Any, Any]:
    """The elements of a tensor, an array or a single number at the `_positions`, as a flat array."""
    if type(leaf) is not torch.Tensor:
        array = np.asarray(leaf)
        return np.asarray(array.flat[_positions(array.size)])
    positions = torch.from_numpy(_positions(leaf.numel())).to(leaf.device)
    values = leaf.detach().take(positions).cpu()
    if values.is_floating_point():
        values = values.double()  # NumPy has no bfloat16.
    return np.asarray(values.numpy())


def _of_leaves(leaves: list[Any]) -> list[Any]:
    """The digest of the exact values, followed by the `_sums` of the floats if there are any."""
    exact: list[Any] = []
    floats = []
    texts = []
    for leaf in leaves:
        if is_a(leaf, (str, PurePath)):
            texts.append(str(leaf)[:_FILE_BLOCK])
        elif type(leaf) is bytes:
            exact.append(leaf[:_FILE_BLOCK])
        elif type(leaf) in (torch.Tensor, bool, int, float) or is_a(leaf, (np.ndarray, np.generic)):
            values = _sampled_values(leaf)
            if values.dtype.kind == "f":
                floats.append(values)
            elif values.dtype.kind in "biu":  # Booleans and integers.
                exact.append(values.astype(np.int64).tobytes())
            elif values.dtype.kind in "OU":  # Objects and texts.
                few = values[:: 1 + len(values) // _ROWS]
                texts += [each[:_FILE_BLOCK] for each in few if is_a(each, str)]
    exact.append(_without_common_folder(texts))

    summary: list[Any] = [f"{stable_digest(exact):x}"]
    if floats:
        summary += _sums(np.concatenate(floats))
    return summary


def _without_common_folder(texts: list[str]) -> list[str]:
    """Remove the folder that all paths have in common, since each node may have its own copy of the files."""
    beginning = os.path.commonprefix([text for text in texts if "/" in text])  # noqa: RUF071
    folder = beginning.rpartition("/")[0]
    return [str(text).removeprefix(folder) for text in texts]


def _sums(values: np.ndarray[Any, Any]) -> list[float]:
    """The scale, the mean, and two sums with fixed random signs.

    Those sums differ for the same values in another order. The scale sets the tolerance of a comparison.
    """
    values = np.nan_to_num(values[_positions(len(values))].astype(np.float64), nan=0, posinf=0, neginf=0)
    mean = values.mean()
    scale = values.std() + abs(mean) / 10
    sums = (_RANDOM_SIGNS[:, : len(values)] * (values - mean)).sum(axis=1) / np.sqrt(len(values))
    return [float(f"{each:.6g}") for each in (scale, mean, *sums)]
