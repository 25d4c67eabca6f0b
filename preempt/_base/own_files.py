"""Our files in a folder that the user writes to as well, perhaps under the very same names."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import Any

from preempt._base import storage_errors
from preempt._base.json_files import read_json, write_json

PREFIX = "preempt-"


class OwnJson:
    """A JSON file of ours, which is known by its `keys`. If its name is taken, it gets a prefix."""

    def __init__(self, name: str, keys: Collection[str]) -> None:
        self._name, self._keys = name, {"format", *keys}

    def read(self, folder: Path) -> dict[str, Any] | None:
        return storage_errors.retry(lambda: self._find(folder)[1])

    def path(self, folder: Path) -> Path:
        return storage_errors.retry(lambda: self._find(folder)[0])

    def write(self, folder: Path, fields: dict[str, Any], *, durable: bool = True) -> None:
        storage_errors.retry(
            lambda: write_json(self._find(folder)[0], {"format": 1, **fields}, durable=durable)
        )

    def remove(self, folder: Path) -> None:
        while self.read(folder) is not None:
            storage_errors.retry(lambda: self._find(folder)[0].unlink())

    def _find(self, folder: Path) -> tuple[Path, dict[str, Any] | None]:
        paths = [folder / self._name, folder / f"{PREFIX}{self._name}"]
        while storage_errors.is_visible(paths[-1]):
            paths.append(folder / f"{PREFIX}{paths[-1].name}")
        for path in reversed(paths[:-1]):  # Having made way, we stay there even if the user's file goes.
            if (data := read_json(path, strict=True)) is not None and data.keys() >= self._keys:
                return path, data
        return (paths[-1] if storage_errors.is_visible(paths[0]) else paths[0]), None
