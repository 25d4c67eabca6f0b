"""Our JSON files in a folder that the user writes to as well, perhaps under the very same names.

A script may well have its own `run.json` in its output folder, and we must never overwrite that. So we know
our file by the keys in it. If the name is taken by another file, ours becomes `preempt-run.json`. If that is
taken too, it gets the prefix once more, and so on.
"""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from preempt._base import storage_errors
from preempt._base.json_files import read_json, write_json

PREFIX = "preempt-"


class _OwnFile(NamedTuple):
    path: Path
    """Where our file is, or where it should be made."""
    data: dict[str, Any] | None
    """Its contents, or None if it does not exist yet."""


class OwnJson:
    """One kind of file of ours, which any folder may hold. All methods wait out faults of the file system."""

    def __init__(self, name: str, keys: Collection[str]) -> None:
        """A file counts as ours if it has all of `keys`, and also `format`."""
        self._name = name
        self._keys = {"format", *keys}

    def read(self, folder: Path) -> dict[str, Any] | None:
        """Return the contents of our file in `folder`, or None if there is none."""
        return storage_errors.retry(lambda: self._find(folder).data)

    def path(self, folder: Path) -> Path:
        """Return where our file in `folder` is, or would be made."""
        return storage_errors.retry(lambda: self._find(folder).path)

    def write(self, folder: Path, fields: dict[str, Any], *, durable: bool = True) -> None:
        data = {"format": 1, **fields}
        storage_errors.retry(lambda: write_json(self._find(folder).path, data, durable=durable))

    def remove(self, folder: Path) -> None:
        """Remove our file from `folder`, under every name that it has."""
        while self.read(folder) is not None:
            storage_errors.retry(lambda: self._find(folder).path.unlink())

    def _find(self, folder: Path) -> _OwnFile:
        plain = folder / self._name
        candidates = [plain]
        prefixed = folder / f"{PREFIX}{self._name}"
        while storage_errors.is_visible(prefixed):
            candidates.append(prefixed)
            prefixed = folder / f"{PREFIX}{prefixed.name}"
        # Try the longest name first. Once we have made way, we stay there even if the user's file is removed.
        for path in reversed(candidates):
            data = read_json(path, strict=True)
            if data is not None and data.keys() >= self._keys:
                return _OwnFile(path, data)
        if storage_errors.is_visible(plain):
            return _OwnFile(prefixed, None)
        return _OwnFile(plain, None)
