"""Acting on a module once the script has imported it, without importing it ourselves.

The start-up hook of `preempt run` loads this file in every Python, so it imports next to nothing.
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


def when_imported(name: str, action: Callable[[Any], object]) -> Callable[[], None]:
    """Call `action(module)` now if the module is there, and else right after its import.

    Returns a function that ends the waiting.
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
    """Our finder is in place only while something waits.

    Each change makes a new list, since an import on another thread may be going through the old one.
    """
    if not any(list(_waiting.values())):
        sys.meta_path = [each for each in sys.meta_path if each is not _finder]
    elif _finder not in sys.meta_path:
        sys.meta_path = [_finder, *sys.meta_path]


class _ImportFinder:
    def __init__(self) -> None:
        self._finding: set[str] = set()  # Another hook may ask all finders in turn, as we do.

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not _waiting.get(name) or name in self._finding:
            return None
        self._finding.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            specs = (each.find_spec(name, path, target) for each in finders)
            spec: Any = next(filter(None, specs), None)
        finally:
            self._finding.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _NotifyingLoader(name, spec.loader)
        return spec  # type: ignore[no-any-return]


class _NotifyingLoader:
    def __init__(self, name: str, loader: Any) -> None:
        self._name, self._loader = name, loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        actions = _waiting.pop(self._name, ())
        _update_finder()
        for action in actions:
            action(module)


_finder = _ImportFinder()
