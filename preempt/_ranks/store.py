"""The process group's key-value store."""

from __future__ import annotations

import datetime
from typing import Any, Protocol

from preempt._torch import private_api as private
from preempt._torch.versions import new_connection


class Store(Protocol):
    """What we use of torch's store. Its own type stubs lack some of it."""

    @property
    def timeout(self) -> datetime.timedelta: ...
    def add(self, key: str, amount: int, /) -> int: ...
    def append(self, key: str, value: str, /) -> None: ...
    def check(self, keys: list[str], /) -> bool: ...
    def compare_set(self, key: str, expected: str, desired: str, /) -> bytes: ...
    def delete_key(self, key: str, /) -> bool: ...
    def get(self, key: str, /) -> bytes: ...
    def set(self, key: str, value: str, /) -> None: ...
    def set_timeout(self, timeout: datetime.timedelta, /) -> None: ...
    def wait(self, keys: list[str], timeout: datetime.timedelta, /) -> None: ...


def of_group() -> Store | None:
    """The default group's store, if there is one that further connections can be opened to."""
    dist = _distributed()
    try:
        # The public way is the newer one, which not every supported torch is known to have.
        inner = (
            private.default_store()
            if private.DEFAULT_STORE.available()
            else dist.group.WORLD.get_group_store()
        )
        found: Store = inner
        inner = _without_prefixes(inner)
    except (AttributeError, RuntimeError, ValueError):
        return None
    return found if isinstance(inner, dist.TCPStore | dist.FileStore) else None


def connect(shared: Store, prefix: str) -> Store:
    """A new connection to a store, for keys under `prefix`, which no other user of its server may have."""
    connection: Store = _distributed().PrefixStore(prefix, new_connection(_without_prefixes(shared)))
    return connection


def _without_prefixes(store: Any) -> Any:
    while isinstance(store, _distributed().PrefixStore):
        store = store.underlying_store
    return store


def _distributed() -> Any:
    import torch.distributed

    return torch.distributed
