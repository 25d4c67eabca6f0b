"""Acts on a module once the script has imported it, without importing it ourselves.

Importing torch or Lightning takes seconds, and the script may never need them. So we put a finder at the
front of `sys.meta_path`. It lets the other finders find the module, and then wraps the module's loader, which
calls our actions as soon as the module's code has run.

The start-up hook of `preempt run` loads this file by its path in every Python, from 3.8 on. So it imports
nothing of ours, and not even `typing`.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_waiting: dict[str, list[Callable[[Any], object]]] = {}
"""The actions that wait for an import, by the name of the module."""


def when_imported(name: str, action: Callable[[Any], object]) -> Callable[[], None]:
    """Call `action(module)` right after the module's import, or now if it has been imported already.

    Return a function that cancels the call, if it has not been made yet.
    """
    if sys.modules.get(name) is not None:
        action(sys.modules[name])
        return lambda: None

    def cancel() -> None:
        if action in _waiting.get(name, ()):
            _waiting[name].remove(action)
            _update_finder()

    _waiting.setdefault(name, []).append(action)
    _update_finder()
    return cancel


def _update_finder() -> None:
    """Add our finder to `sys.meta_path` if an action waits, and otherwise remove it.

    Each change makes a new list, since an import on another thread may be going through the old one.
    """
    is_needed = any(list(_waiting.values()))
    if not is_needed:
        sys.meta_path = [each for each in sys.meta_path if each is not _finder]
    elif _finder not in sys.meta_path:
        sys.meta_path = [_finder, *sys.meta_path]


class _ImportFinder:
    """Finds a module through the other finders, and gives it a `_NotifyingLoader`."""

    def __init__(self) -> None:
        self._finding: set[str] = set()
        """The modules that we are looking for. Without it, we and hooks like ours would recurse for ever."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not _waiting.get(name) or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = _ask_all_finders(name, path, target)
        finally:
            self._finding.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _NotifyingLoader(name, spec.loader)
        return spec  # type: ignore[no-any-return]


def _ask_all_finders(name: str, path: Sequence[str] | None, target: ModuleType | None) -> Any:
    """Return the first spec that a finder has for the module, or None."""
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
    for finder in finders:
        spec = finder.find_spec(name, path, target)
        if spec is not None:
            return spec
    return None


class _NotifyingLoader:
    """Stands in for a module's loader, and calls the waiting actions once the module's code has run."""

    def __init__(self, name: str, loader: Any) -> None:
        self._name = name
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        # Give the module its real loader back, so that no trace of ours stays in it.
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        actions = _waiting.pop(self._name, ())
        _update_finder()
        for action in actions:
            action(module)


_finder = _ImportFinder()
