"""Lets a new job change a value in a tracked dict, such as a config, which the checkpoint would override.

A value that training has never changed is a setting, and the script's new one applies. That is the same rule
as for the script's variables. A value that training has changed is state, and the checkpoint's applies.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from preempt._base.log import log
from preempt._checkpoint.kinds import listed
from preempt._run import texts
from preempt._run.fingerprint import as_stored
from preempt._script import settings

_PLAIN = (bool, int, float, str, type(None))


class NewSettings:
    """Each rank makes one before the checkpoint is loaded, and calls `apply` after that."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._objects = {name: each for name, each in objects.items() if isinstance(each, dict)}
        self._wanted = {path: value for path, value, _holder, _key in self._leaves()}

    def stored(self) -> dict[str, Any]:
        return as_stored(self._wanted)

    def apply(self, earlier: Mapping[str, Any]) -> None:
        """`earlier` is what `stored` has returned in the job that wrote the checkpoint."""
        wanted, applied = self.stored(), []
        for path, loaded, holder, key in self._leaves() if earlier else ():
            is_known = path in earlier and path in wanted
            if is_known and wanted[path] != earlier[path] == as_stored({path: loaded})[path]:
                holder[key] = self._wanted[path]
                applied.append(path)
        if applied:
            log.info("the script's new values apply to %s, which training has not changed", listed(applied))
        self._objects = {}

    def _leaves(self) -> Iterator[tuple[str, Any, Any, Any]]:
        for name, tracked in self._objects.items():
            for path, value, holder, key in settings.leaves(name, tracked):
                if type(value) in _PLAIN and holder is not None and not texts.is_secret(path):
                    yield path, value, holder, key
