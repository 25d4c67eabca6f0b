"""Lets a new job change a value in a tracked dict, such as a config, which the checkpoint would override.

A value that training has never changed is a *setting*, so the script's new value applies. A value that
training has changed is *state*, so the checkpoint's value applies. The same holds for the script's variables.

To tell the two apart, the run's fingerprint stores the plain values that the dicts had before training. If
the checkpoint holds the same value as the fingerprint, training has not changed it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from preempt._base.log import listed, log
from preempt._run import texts
from preempt._run.fingerprint import as_stored
from preempt._script.identity import settings

_PLAIN_TYPES = (bool, int, float, str, type(None))


class _PlainValue(NamedTuple):
    """A plain value in a tracked dict. It is `container[key]`, and messages call it `path`."""

    path: str
    value: Any
    container: Any
    key: Any


class NewSettings:
    """The script's values in the tracked dicts. Make it before the load, and call `apply` after it."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._dicts = {name: each for name, each in objects.items() if isinstance(each, dict)}
        self._scripts_values = {found.path: found.value for found in self._plain_values()}

    def stored(self) -> dict[str, Any]:
        """Return the script's values in the form in which a fingerprint holds them."""
        return as_stored(self._scripts_values)

    def apply(self, earlier: Mapping[str, Any]) -> None:
        """Put the script's new settings back, after the checkpoint has been loaded over them.

        `earlier` is what `stored` returned in the job that wrote the checkpoint.
        """
        applied = self._restore_changed_settings(earlier) if earlier else []
        if applied:
            log.info("the script's new values apply to %s, which training has not changed", listed(applied))
        self._dicts = {}  # We must not keep the script's objects alive.

    def _restore_changed_settings(self, earlier: Mapping[str, Any]) -> list[str]:
        """Return the paths of the values that were put back."""
        current = self.stored()
        restored = []
        for loaded in self._plain_values():
            path = loaded.path
            if path not in earlier or path not in current:
                continue
            script_has_changed_it = current[path] != earlier[path]
            training_has_left_it = as_stored({path: loaded.value})[path] == earlier[path]
            if script_has_changed_it and training_has_left_it:
                loaded.container[loaded.key] = self._scripts_values[path]
                restored.append(path)
        return restored

    def _plain_values(self) -> Iterator[_PlainValue]:
        """Yield the values that can be replaced. Secrets are left out, as they must not be stored."""
        for name, tracked_dict in self._dicts.items():
            for path, value, container, key in settings.leaves(name, tracked_dict):
                is_replaceable = type(value) in _PLAIN_TYPES and container is not None
                if is_replaceable and not texts.is_secret(path):
                    yield _PlainValue(path, value, container, key)
